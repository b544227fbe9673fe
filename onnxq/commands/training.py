"""What `finetune` and `search` share: starting or resuming a run, and the held-out score."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from onnxq.backends.onnx.writer import emit
from onnxq.calibrate.samples import Samples, example_feed, float_shapes
from onnxq.calibrate.sensitivity import Fisher
from onnxq.calibrate.statistics import collect_statistics
from onnxq.commands.conversion import Conversion, check_paths, start_conversion
from onnxq.commands.identity import changed_between, identity_of
from onnxq.commands.inputs import open_samples, scheme_for
from onnxq.commands.migration import migrate
from onnxq.commands.outputs import Output
from onnxq.data import Dataset
from onnxq.data.labels import IGNORED, LabelTally
from onnxq.errors import InputError, LabelError
from onnxq.graph.interface import Array
from onnxq.graph.pinning import pin_inputs, pin_outputs
from onnxq.graph.read import ModelSource, read_model
from onnxq.job import Built, Job
from onnxq.options.commands import TrainingOptions
from onnxq.options.groups import SAMPLES
from onnxq.plan.defaults import Choices
from onnxq.plan.guard import OutputCheck
from onnxq.progress import announce
from onnxq.runtime.session import RuntimeFailure, Session
from onnxq.spec.model import QuantizedModel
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
) -> tuple[Conversion, Checkpoint]:
    """A new conversion, or the one that the checkpoint holds. Refuses another run's."""
    if (path := options.checkpoint) is None:
        return start_conversion(model, options, (*outputs,), training=True), Checkpoint()
    outputs = (Output(path, "a whole checkpoint", is_checkpoint), *outputs)
    check_paths(model, options, outputs)
    stored, arrays = read_checkpoint(path) if is_checkpoint(path) else (None, {})
    if stored:
        announce(f"Resuming from {path}")
    if stored and stored["version"] == VERSION:
        checkpoint = Checkpoint.holding(path, stored)
        return _resumed(model, options, checkpoint), checkpoint
    conversion, shipped = (
        start_conversion(model, options, outputs, training=True),
        read_model(model),
    )
    if stored:
        conversion, checkpoint = migrate(stored, arrays, conversion, options, shipped)
    else:
        checkpoint = Checkpoint(path, identity_of(options, shipped, conversion))
    job, choices = conversion.job, conversion.choices
    setup = _Setup(job.graph, choices, job.metadata, job.samples.count, piece_size(conversion))
    checkpoint.keep("setup", setup)
    return conversion, checkpoint


def _resumed(model: ModelSource, options: TrainingOptions, checkpoint: Checkpoint) -> Conversion:
    source, shipped, seed = options.require("data"), read_model(model), options.seed

    def check_identity(conversion: Conversion | None = None) -> None:
        identity = identity_of(options, shipped, conversion)
        if changed := changed_between(checkpoint.record.identity, identity, options):
            raise another_run(checkpoint.path, changed)

    check_identity()  # first, since another model would not even take the data
    setup = checkpoint.stored("setup", _Setup)
    graph, original = setup.graph, pin_inputs(shipped, dict(options.input_shape))
    original = pin_outputs(original, graph) if options.input_shape else original
    announce("Reading the data")
    data = open_samples(source, options, [original.proto], seed=seed, runnable=original).shuffled(
        seed
    )
    example, (seen, held_back) = example_feed(data), data.hold_out(seed)
    shapes = float_shapes(graph, example)
    read = partial(Samples.read, graph, shapes, batch_size=setup.piece, seed=seed)
    samples = read(seen.take(setup.calibration_samples), kinds=options.output_kind)
    job = Job(
        original,
        graph,
        example,
        shapes,
        samples,
        collect_statistics(graph, samples),
        scheme_for(options, original, graph, all_integer=True),
        options.effort != "fast",
        setup.metadata,
        Reference(original, data),
    )
    if held_back:
        samples = read(held_back.take(options.max_samples or SAMPLES), specs=samples.specs)
    guard = OutputCheck(job, samples)
    reference = Subject.of(model, shipped)
    conversion = Conversion(job, options, setup.choices, reference, seen, held_back, guard)
    check_identity(conversion)
    return conversion


def plan_course(
    conversion: Conversion, options: TrainingOptions, checkpoint: Checkpoint | None = None
) -> TrainingRun:
    job, data, checkpoint = conversion.job, conversion.seen, checkpoint or Checkpoint()
    usual = int(np.clip(len(data) // TUNING.steps_per_epoch, *TUNING.batch_sizes))
    batch_size = checkpoint.kept("batch_size", int, lambda: options.batch_size or usual)
    teacher = Teacher(job)
    aim = checkpoint.kept("aim", LossSpec, lambda: LossSpec.of(options.loss, job, data, teacher))
    objective = Objective(**vars(aim), teacher=teacher)
    if objective.labelled and not checkpoint.resumed:
        check_task(objective, data, options.new_task)
    return TrainingRun(job, options, data, objective, batch_size, checkpoint)


def fitted_start(checkpoint: Checkpoint, fit: Callable[[], Built]) -> Built:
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
    return Built(model.lowered, model.placement, model.encodings, errors, kept.gains)


def first_trainer(run: TrainingRun, fitted: QuantizedModel) -> QatTrainer:
    origin = run.checkpoint.kept("origin", StartingPoint, lambda: starting_point(run, fitted))
    lr = run.checkpoint.kept("lr", float, lambda: run.options.lr or measure_lr(run, origin))
    return QatTrainer(run, origin, lr)


def piece_size(conversion: Conversion) -> int:
    """How many samples run together."""
    return max(conversion.job.samples.counts)


def held_back_score(
    conversion: Conversion, objective: Objective, quantization: QuantizedModel
) -> Score:
    """Of the model as it would be written, on onnxruntime. One that cannot run is the worst."""
    total, weight, hits, decisions = 0.0, 0.0, 0, 0
    job = conversion.job
    model = emit(quantization, job.scheme).finish(job.samples.declared, objective.outputs)
    try:
        session = Session(model, arena=True)
    except RuntimeFailure:
        return Score(math.inf)
    for batch in objective.batches(conversion.judging):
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
