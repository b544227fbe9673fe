"""What `finetune` and `search` share: the beginning of a run, and the held-back score."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from onnxq.api.conversion import Conversion, check_paths, start_conversion
from onnxq.api.identity import changed_between, identity_of
from onnxq.api.inputs import open_samples
from onnxq.api.migration import migrate
from onnxq.api.outputs import Output
from onnxq.api.scheme import scheme_for
from onnxq.api.training_labels import check_task
from onnxq.data.labels import IGNORED
from onnxq.fit.gains import Gains
from onnxq.fit.samples import Samples, example_feed, float_shapes
from onnxq.fit.survey import survey
from onnxq.graph.pinning import pin_inputs, pin_outputs
from onnxq.graph.read import ModelSource, read_model
from onnxq.options.groups import SAMPLES
from onnxq.options.training import TrainingOptions
from onnxq.pipeline import Built, Job, Quantization
from onnxq.precision.defaults import Choices
from onnxq.precision.guard import Guard
from onnxq.progress import announce
from onnxq.runtime.session import RuntimeFailure, Session
from onnxq.train.checkpoint import (
    VERSION,
    Checkpoint,
    Score,
    another_run,
    is_checkpoint,
    read_checkpoint,
)
from onnxq.train.descent import Rates
from onnxq.train.fixed import FixedTrainer, Footing
from onnxq.train.loop import Course
from onnxq.train.objective import Aim, Objective, Teacher
from onnxq.train.rate import with_rate
from onnxq.train.stored_model import StoredGraph, StoredModel
from onnxq.verify.compare import Subject
from onnxq.verify.equivalence import Reference
from onnxq.verify.fidelity import real_rows

_LARGEST_BATCH, _SMALLEST_BATCH = 64, 8
_FEWEST_STEPS = 32  # in an epoch, where the data allows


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
    gains: Gains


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
    example, (seen, held_back) = example_feed(data), data.hold_back(seed)
    shapes = float_shapes(graph, example)
    read = partial(Samples.read, graph, shapes, batch_size=setup.piece, seed=seed)
    samples = read(seen.take(setup.calibration_samples), kinds=options.output_kind)
    job = Job(
        original,
        graph,
        example,
        shapes,
        samples,
        survey(graph, samples),
        scheme_for(options, original, graph, all_integer=True),
        options.effort != "fast",
        setup.metadata,
        Reference(original, data),
    )
    if held_back:
        samples = read(held_back.take(options.max_samples or SAMPLES), specs=samples.specs)
    guard = Guard(job, samples)
    reference = Subject.of(model, shipped)
    conversion = Conversion(job, options, setup.choices, reference, seen, held_back, guard)
    check_identity(conversion)
    return conversion


def plan_course(
    conversion: Conversion, options: TrainingOptions, checkpoint: Checkpoint | None = None
) -> Course:
    job, data, checkpoint = conversion.job, conversion.seen, checkpoint or Checkpoint()
    usual = min(max(len(data) // _FEWEST_STEPS, _SMALLEST_BATCH), _LARGEST_BATCH)
    batch_size = checkpoint.kept("batch_size", int, lambda: options.batch_size or usual)
    teacher = Teacher(job)
    aim = checkpoint.kept("aim", Aim, lambda: Aim.of(options.loss, job, data, teacher))
    objective = Objective(**vars(aim), teacher=teacher)
    if objective.labelled and not checkpoint.resumed:
        check_task(objective, data, piece_size(conversion), options.new_task)
    return Course(data, objective, batch_size, options.seed, checkpoint)


def fitted_start(checkpoint: Checkpoint, fit: Callable[[], Built]) -> Built:
    """The model that the run began with."""

    def fitted() -> _Fitted:
        built = fit()
        return _Fitted(built, tuple(built.errors[s] for s in built.placement.sites), built.gains)

    kept = checkpoint.kept("start", _Fitted, fitted)
    model, errors = kept.model, dict(zip(kept.model.placement.sites, kept.errors, strict=False))
    return Built(model.lowered, model.placement, model.encodings, errors, kept.gains)


def first_trainer(
    job: Job, start: Quantization, course: Course, options: TrainingOptions
) -> FixedTrainer:
    kept, rates = course.checkpoint.kept, Rates(options.lr, options.momentum, options.weight_decay)
    footing = kept("footing", Footing, lambda: Footing.of(job, start, course.objective))
    trainer = FixedTrainer.on(job, footing, course.objective, rates)
    lr = kept("lr", float, lambda: with_rate(trainer, course).lr)
    return replace(trainer, rates=replace(rates, lr=lr))


def piece_size(conversion: Conversion) -> int:
    """How many samples run together."""
    return max(conversion.job.samples.counts)


def held_back_score(
    conversion: Conversion, objective: Objective, quantization: Quantization
) -> Score:
    """Of the model as it would be written, on onnxruntime. One that cannot run is the worst."""
    total, weight, hits, decisions = 0.0, 0.0, 0, 0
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
        weight += objective.weight(lesson)
        if objective.labelled and objective.classes and labels is not None:
            first = real_rows(got[objective.outputs[0]], lesson.batch)
            hits += int(objective.classes.hits(first, labels).sum())
            decisions += int((labels != IGNORED).sum())
    if math.isnan(total):  # which would be neither better nor worse than another
        return Score(math.inf)
    return Score(total / (weight or 1), 100 * hits / decisions if decisions else None)
