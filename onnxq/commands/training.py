"""What `finetune` and `search` share: starting or resuming a run, and the held-out score."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxq.backends.onnx.writer import emit
from onnxq.calibrate import calibrate, read_data
from onnxq.calibrate.sensitivity import Fisher
from onnxq.commands.identity import changed_between, identity_of
from onnxq.commands.migration import migrate
from onnxq.data import Dataset
from onnxq.data.labels import IGNORED, LabelTally
from onnxq.errors import InputError, LabelError
from onnxq.fit import FittedModel
from onnxq.graph.interface import Array
from onnxq.graph.pinning import pin_inputs, pin_outputs
from onnxq.graph.read import ModelSource, read_model
from onnxq.job import Job
from onnxq.options.commands import TrainingOptions
from onnxq.pipeline import start_job
from onnxq.plan.scheme import scheme_for
from onnxq.progress import announce
from onnxq.publish.outputs import Output, check_paths
from onnxq.runtime.session import RuntimeFailure, Session
from onnxq.spec.model import QuantizedModel
from onnxq.spec.plan import Choices
from onnxq.train import TUNING
from onnxq.train.checkpoint import (
    VERSION,
    Checkpoint,
    Score,
    another_run,
    is_checkpoint,
    read_checkpoint,
)
from onnxq.train.loop import TrainingRun
from onnxq.train.objective import LossSpec, Objective, Teacher
from onnxq.train.qat import QatTrainer, StartingPoint, measure_lr, starting_point
from onnxq.train.stored import StoredGraph, StoredModel
from onnxq.verify.compare import Subject
from onnxq.verify.equivalence import Reference
from onnxq.verify.fidelity import real_rows

_TALLIED = 4096  # samples: a few for each of a thousand classes


def check_task(objective: Objective, data: Dataset, new_task: bool) -> None:
    """Refuse labels that would teach nothing, or undo what the model knows."""
    if all((labels == IGNORED).all() for labels in _labels(data)):
        raise LabelError(
            f"Every label in {data.origin} is {IGNORED}, which marks one to ignore. Give real "
            "labels, or use --loss kl or mse."
        )
    if new_task:
        return
    tally, name = LabelTally(), objective.outputs[0]
    for batch in objective.teacher.batches(data.take(_TALLIED), (name,)):
        assert objective.classes and batch.labels is not None
        scores = real_rows(batch.expected[name], batch)
        if (top := objective.classes.top(scores)).size == batch.labels.size:
            tally.add(top, batch.labels)  # the loss names labels that do not fit
    if fault := tally.fault():
        raise LabelError(f"{fault} If the model is to learn other classes, give --new-task.")


def refuse_ignored(data: Dataset) -> None:
    if any((labels == IGNORED).any() for labels in _labels(data)):
        raise InputError(
            f"{data.origin} marks labels to ignore with {IGNORED}, and the integer step counts "
            "every one. Give each position its class, or use finetune without --integer."
        )


def _labels(data: Dataset) -> Iterator[Array]:
    return (part.labels for part in data.parts if part.labels is not None)


@dataclass(frozen=True)
class _Setup:
    """What a conversion decided, for a run that is resumed."""

    graph: StoredGraph  # prepared
    choices: Choices
    metadata: Mapping[str, str]
    calibration_samples: int
    piece: int


@dataclass(frozen=True)
class _Fitted:
    model: StoredModel
    errors: tuple[float, ...]  # in the order of the sites
    gains: Fisher


def begin_run(
    model: ModelSource, options: TrainingOptions, outputs: Sequence[Output] = ()
) -> tuple[Job, Checkpoint]:
    """A new conversion, or the one that the checkpoint holds. Refuses another run's."""
    options.require("data")
    path = options.checkpoint
    kept = [Output(path, "a whole checkpoint", is_checkpoint)] if path else []
    check_paths(model, options, [*kept, *outputs])
    if path is None:
        return start_job(model, options), Checkpoint()
    stored, arrays = read_checkpoint(path) if is_checkpoint(path) else (None, {})
    if stored:
        announce(f"Resuming from {path}")
    if stored and stored["version"] == VERSION:
        checkpoint = Checkpoint.holding(path, stored)
        return _resumed(model, options, checkpoint), checkpoint
    job, shipped = start_job(model, options), read_model(model)
    if stored:
        job, checkpoint = migrate(stored, arrays, job, options, shipped)
    else:
        checkpoint = Checkpoint(path, identity_of(options, shipped, job))
    choices = job.choices
    setup = _Setup(job.graph, choices, job.metadata, job.samples.count, piece_size(job))
    checkpoint.keep("setup", setup)
    return job, checkpoint


def _resumed(model: ModelSource, options: TrainingOptions, checkpoint: Checkpoint) -> Job:
    shipped = read_model(model)

    def check_identity(job: Job | None = None) -> None:
        identity = identity_of(options, shipped, job)
        if changed := changed_between(checkpoint.record.identity, identity, options):
            raise another_run(checkpoint.path, changed)

    check_identity()  # first, since another model would not even take the data
    setup = checkpoint.stored("setup", _Setup)
    graph, original = setup.graph, pin_inputs(shipped, dict(options.input_shape))
    original = pin_outputs(original, graph) if options.input_shape else original
    data = read_data(original, options)
    calibration = calibrate(graph, data, options, setup.calibration_samples, setup.piece)
    job = Job.of(
        replace(calibration, metadata=setup.metadata),
        options,
        scheme_for(options, original, graph),
        setup.choices,
        Subject.of(model, shipped),
        Reference(original, data),
    )
    check_identity(job)
    return job


def plan_course(
    job: Job, options: TrainingOptions, checkpoint: Checkpoint | None = None
) -> TrainingRun:
    data, checkpoint = job.seen, checkpoint or Checkpoint()
    usual = int(np.clip(len(data) // TUNING.steps_per_epoch, *TUNING.batch_sizes))
    batch_size = checkpoint.kept("batch_size", int, lambda: options.batch_size or usual)
    teacher = Teacher(job)
    aim = checkpoint.kept("aim", LossSpec, lambda: LossSpec.of(options.loss, job, data, teacher))
    objective = Objective(**vars(aim), teacher=teacher)
    if objective.labelled and not checkpoint.resumed:
        check_task(objective, data, options.new_task)
    return TrainingRun(job, options, data, objective, batch_size, checkpoint)


def fitted_start(checkpoint: Checkpoint, fit: Callable[[], FittedModel]) -> FittedModel:
    """The model that the run began with."""

    def fitted() -> _Fitted:
        built = fit()
        return _Fitted(
            built, tuple(built.errors[s] for s in built.placement.quantizers), built.fisher
        )

    kept = checkpoint.kept("start", _Fitted, fitted)
    model, errors = (
        kept.model,
        dict(zip(kept.model.placement.quantizers, kept.errors, strict=False)),
    )
    return FittedModel(model.lowered, model.placement, model.encodings, errors, kept.gains)


def first_trainer(run: TrainingRun, fitted: QuantizedModel) -> QatTrainer:
    origin = run.checkpoint.kept("origin", StartingPoint, lambda: starting_point(run, fitted))
    lr = run.checkpoint.kept("lr", float, lambda: run.options.lr or measure_lr(run, origin))
    return QatTrainer(run, origin, lr)


def piece_size(job: Job) -> int:
    """How many samples run together."""
    return max(job.samples.counts)


def held_back_score(job: Job, objective: Objective, quantization: QuantizedModel) -> Score:
    """Of the model as it would be written, on onnxruntime. One that cannot run is the worst."""
    total, weight, hits, decisions = 0.0, 0.0, 0, 0
    model = emit(quantization, job.scheme).finish(job.samples.declared, objective.outputs)
    try:
        session = Session(model, arena=True)
    except RuntimeFailure:
        return Score(math.inf)
    for batch in objective.batches(job.judging):
        try:
            got, labels = session.run(batch.feed), batch.labels
        except RuntimeFailure:  # a diverged run's steps can be past a kernel's range
            return Score(math.inf)
        total += objective.measure(got, batch)
        weight += objective.weight(batch)
        if objective.labelled and objective.classes and labels is not None:
            first = real_rows(got[objective.outputs[0]], batch)
            hits += int(objective.classes.hits(first, labels).sum())
            decisions += int((labels != IGNORED).sum())
    if math.isnan(total):  # which would be neither better nor worse than another
        return Score(math.inf)
    return Score(total / (weight or 1), 100 * hits / decisions if decisions else None)
