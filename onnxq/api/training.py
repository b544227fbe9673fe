"""What `finetune` and `search` share: the course and the held-back score."""

import hashlib
import math

import numpy as np

from onnxq.api.conversion import Conversion
from onnxq.graph.layers import find_layers
from onnxq.graph.program import Program
from onnxq.options.base import flag_name
from onnxq.options.training import TrainingOptions
from onnxq.pipeline import Quantization
from onnxq.progress import announce
from onnxq.runtime.session import RuntimeFailure, Session
from onnxq.scheme.plan import bits_per_weight
from onnxq.train.checkpoint import Checkpoint, Score
from onnxq.train.fixed import FixedTrainer
from onnxq.train.loop import Course
from onnxq.train.objective import Objective
from onnxq.verify.fidelity import real_rows

_LARGEST_BATCH, _SMALLEST_BATCH = 64, 8
_FEWEST_STEPS = 32  # in an epoch, where the data allows


def plan_course(conversion: Conversion, options: TrainingOptions) -> Course:
    data = conversion.seen
    usual = min(max(len(data) // _FEWEST_STEPS, _SMALLEST_BATCH), _LARGEST_BATCH)
    checkpoint = Checkpoint()
    if options.checkpoint:
        checkpoint = Checkpoint.open(options.checkpoint, _identity(conversion, options))
    if checkpoint.resumed:
        announce(f"Resuming from {checkpoint.path}")
    objective = Objective.of(options.loss, conversion.job, data, checkpoint.method)
    return Course(data, objective, options.batch_size or usual, options.seed, checkpoint)


def piece_size(conversion: Conversion) -> int:
    """How many samples run together."""
    return max(conversion.job.samples.counts)


def held_back_score(
    conversion: Conversion, objective: Objective, quantization: Quantization
) -> Score:
    """Of the model as it would be written, on onnxruntime. One that cannot run is the worst."""
    total, hits, decisions = 0.0, 0, 0
    job = conversion.job
    model = quantization.emitted(job.scheme).finish(job.samples.declared, objective.outputs)
    try:
        session = Session(model, arena=True)
    except RuntimeFailure:
        return Score(math.inf)
    for lesson in objective.lessons(conversion.judging, piece_size(conversion)):
        try:
            got, labels = session.run(lesson.batch.feed), lesson.batch.labels
        except RuntimeFailure:  # a diverged run's steps can be past a kernel's range
            return Score(math.inf)
        total += objective.measure(got, lesson)
        if objective.labelled and objective.classes and labels is not None:
            first = real_rows(got[objective.outputs[0]], lesson.batch)
            hits += int(objective.classes.hits(first, labels).sum())
            decisions += labels.size
    if math.isnan(total):  # which would be neither better nor worse than another
        return Score(math.inf)
    return Score(total / len(conversion.judging), 100 * hits / decisions if decisions else None)


def has_trainable_layer(trainer: FixedTrainer) -> bool:
    return len(trainer.learners) > len(trainer.finder.blocked)


def model_digest(model: Program) -> str:
    digest = hashlib.sha256(model.proto.SerializeToString(deterministic=True))
    for values in model.weights.values():
        digest.update(np.ascontiguousarray(values).data)
    return digest.hexdigest()


def _identity(conversion: Conversion, options: TrainingOptions) -> dict[str, str]:
    """All that decides the result, by the name that a user knows it by. Paths do not."""
    plan = hashlib.sha256()
    for name, layer in find_layers(conversion.job.graph).items():
        entry = conversion.choices.plan[name]
        bits = bits_per_weight(layer, entry.weight_bits)
        plan.update(repr(entry.input_bits).encode() + (b"" if bits is None else bits.tobytes()))
    settings = {
        flag_name(name): repr(value)
        for name, value in options
        if options.metavar(name) not in ("FILE", "DIR", "DATA") and name != "force"
    }
    return settings | {
        "model": model_digest(conversion.job.original),
        "data": conversion.seen.fingerprint() + conversion.judging.fingerprint(),
        "plan": plan.hexdigest(),
    }
