"""What `finetune` and `search` share: the course, the held-back score and the result."""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import TypeVar

import numpy as np

from onnxq.api.attempts import failures_of
from onnxq.api.conversion import Conversion
from onnxq.api.delivery import Quantized, deliver
from onnxq.api.outcome import Outcome
from onnxq.api.training_notes import progress_notes
from onnxq.api.training_page import training_section
from onnxq.graph.layers import find_layers
from onnxq.graph.program import Program
from onnxq.options.base import flag_name
from onnxq.options.training import TrainingOptions
from onnxq.page.content import Section
from onnxq.pipeline import Built, Quantization
from onnxq.precision.defaults import Choices
from onnxq.precision.rescue import Attempt
from onnxq.progress import announce
from onnxq.runtime.session import RuntimeFailure, Session
from onnxq.scheme.plan import bits_per_weight
from onnxq.train.checkpoint import Checkpoint, Position, Score
from onnxq.train.fixed import FixedTrainer
from onnxq.train.loop import Course
from onnxq.train.objective import Objective
from onnxq.verify.fidelity import real_rows

Result = TypeVar("Result", bound="Trained")
_LARGEST_BATCH, _SMALLEST_BATCH = 64, 8
_FEWEST_STEPS = 32  # in an epoch, where the data allows


@dataclass(frozen=True, kw_only=True)
class Trained(Quantized):
    """A trained model, measured against the float one on the held-back samples."""

    loss: str
    training_samples: int
    steps: int
    lr: float | None = None  # given or measured
    epoch_losses: tuple[float, ...]  # on the training samples
    scores: tuple[Score, ...]  # of each held-back check
    first_score: Score  # of the model that training began with
    score: Score  # of the model that was kept
    loss_epochs: tuple[float, ...] = ()  # how far the run was at each of `epoch_losses`
    score_epochs: tuple[float, ...] = ()  # and at each of `scores`

    @property
    def _origin_text(self) -> str:
        if self.has_learned:
            return f"Trained on {self.training_samples} samples"
        return super()._origin_text

    @property
    def has_learned(self) -> bool:
        return self.score != self.first_score

    def training_sections(self) -> list[Section]:
        return [training_section(self)] if self.steps else []

    def to_json(self) -> dict[str, object]:
        def finite(loss: float) -> float | None:
            return round(loss, 6) if math.isfinite(loss) else None

        def shown(score: Score) -> dict[str, object]:
            return asdict(score) | {"loss": finite(score.loss)}

        return super().to_json() | {
            "loss": self.loss,
            "training_samples": self.training_samples,
            "steps": self.steps,
            "lr": self.lr,
            "epoch_losses": [finite(loss) for loss in self.epoch_losses],
            "scores": [shown(score) for score in self.scores],
            "first_score": shown(self.first_score),
            "score": shown(self.score),
        }


def plan_course(conversion: Conversion, options: TrainingOptions) -> Course:
    data = conversion.seen
    usual = min(max(len(data) // _FEWEST_STEPS, _SMALLEST_BATCH), _LARGEST_BATCH)
    checkpoint = Checkpoint()
    if options.checkpoint:
        checkpoint = Checkpoint.open(options.checkpoint, _identity(conversion, options))
        if options.checkpoint.exists():
            announce(f"Resuming from {options.checkpoint}")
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


def deliver_trained(
    kind: Callable[..., Result],
    conversion: Conversion,
    course: Course,
    start: Built,
    kept: tuple[Quantization, Choices],
    first: Score,
    phases: Sequence[Position],
    notes: Sequence[str] = (),
    budget: Outcome | None = None,
    can_learn: bool = True,
) -> Result:
    """If the kept model is ruined, the fitted `start` shows where the error comes from."""
    (quantization, choices), last = kept, phases[-1]
    size_limited = budget is not None and budget.kind == "size"
    notes = [*notes, *progress_notes(first, last, can_learn, size_limited)]
    health = conversion.guard.examine(quantization)
    failures = []
    if not course.objective.labelled:  # with labels, moving away from the float model is the aim
        failures = failures_of(conversion, Attempt(choices, start, health, ()))
    loss_epochs, score_epochs = _timeline(phases, course.steps_per_epoch)
    trained = partial(
        kind,
        loss=course.objective.loss,
        training_samples=len(course.data),
        steps=sum(phase.step for phase in phases),
        epoch_losses=tuple(loss for phase in phases for loss in phase.losses),
        scores=last.scores,
        first_score=first,
        score=last.best_score or first,
        loss_epochs=loss_epochs,
        score_epochs=score_epochs,
    )
    return deliver(trained, conversion, quantization, choices, health, notes, failures, budget)


def _timeline(
    phases: Sequence[Position], per_epoch: int
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The epochs done at each mean loss, and at each check. A phase may end within an epoch."""
    losses: list[float] = []
    checks: list[float] = []
    done = 0.0
    for phase in phases:
        length = phase.step / per_epoch
        apart = math.ceil(length / max(len(phase.scores), 1))  # checks are whole epochs apart
        losses += [done + min(n + 1, length) for n in range(len(phase.losses))]
        checks = [done + min((n + 1) * apart, length) for n in range(len(phase.scores))]
        done += length
    return tuple(losses), tuple(checks)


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
