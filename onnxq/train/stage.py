"""The training stage: start or resume a run, train in float or in integers, and select a model."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from onnxq.calibrate import calibrate, read_data
from onnxq.data.labels import IGNORED
from onnxq.errors import InputError
from onnxq.graph.program import Program
from onnxq.graph.read import ModelSource, read_model
from onnxq.job import Job
from onnxq.options.commands import FORM_OPTIONS, FinetuneOptions, SearchOptions, TrainingOptions
from onnxq.plan.defaults import scheme_for
from onnxq.plan.judge import Attempt, Build, Selection, Strategy, select
from onnxq.progress import announce
from onnxq.spec.plan import Choices
from onnxq.train.checkpoint import (
    LAST_PHASE,
    VERSION,
    Checkpoint,
    Score,
    Validator,
    check_identity,
    identity_of,
    model_digest,
    read_checkpoint,
)
from onnxq.train.integer.state import NOTHING_SEEN, blank_state, structure_of
from onnxq.train.integer.state_file import Recipe, export_step
from onnxq.train.integer.step import (
    IntegerTrainer,
    build_step,
    check_layers,
    integer_start,
    run_state,
)
from onnxq.train.loop import (
    Ending,
    FinishedRun,
    FittedStart,
    TrainingRun,
    WidthsByLayer,
    run_phase,
    start_run,
)
from onnxq.train.migration import migrate, migration_notes
from onnxq.train.objective import ignored_labels
from onnxq.train.qat import QatTrainer, StartingPoint, first_trainer
from onnxq.train.restore import with_pinned_shapes
from onnxq.train.search import search
from onnxq.train.stored import StoredGraph
from onnxq.train.verdict import ending_notes, judge_trained
from onnxq.verify.compare import Subject
from onnxq.verify.equivalence import Reference


@dataclass(frozen=True)
class _Setup:
    """What a job decided, for a run that is resumed."""

    graph: StoredGraph  # prepared
    choices: Choices
    metadata: Mapping[str, str]
    calibration_samples: int
    batch_size: int  # of calibration


def training_strategy(model: ModelSource, options: TrainingOptions) -> tuple[Strategy, Job | None]:
    """Also the job, if the checkpoint holds one. Refuses another run's checkpoint."""
    if (path := options.checkpoint) is None:
        return partial(_train, options=options, checkpoint=Checkpoint()), None
    shipped, (stored, arrays) = read_model(model), read_checkpoint(path)
    if stored:
        announce(f"Resuming from {path}")
    if stored and stored["version"] == VERSION:
        held = Checkpoint.holding(path, stored)
        job = _resumed_job(model, shipped, options, held)
        return partial(_train, options=options, checkpoint=held), job

    def train_anew(job: Job, build: Build) -> Selection:
        checkpoint = Checkpoint(path, identity_of(options, shipped, job))
        if stored:
            job, checkpoint = migrate(checkpoint, stored, arrays, job, options)
        count, batch_size = job.samples.count, max(job.samples.counts)
        checkpoint.keep("setup", _Setup(job.graph, job.choices, job.metadata, count, batch_size))
        return _train(job, build, options, checkpoint)

    return train_anew, None


def _resumed_job(
    model: ModelSource, shipped: Program, options: TrainingOptions, checkpoint: Checkpoint
) -> Job:
    # First without the data, which another model would not even take.
    check_identity(checkpoint.identity, identity_of(options, shipped), options)
    setup = checkpoint.stored("setup", _Setup)
    original = with_pinned_shapes(shipped, options, setup.graph)
    data, scheme = read_data(original, options), scheme_for(options, original, setup.graph)
    calibration = calibrate(setup.graph, data, options, setup.calibration_samples, setup.batch_size)
    calibration = replace(calibration, metadata=setup.metadata)
    source, reference = Subject.of(model, shipped), Reference(original, data)
    job = Job.of(calibration, options, scheme, setup.choices, source, reference)
    check_identity(checkpoint.identity, identity_of(options, shipped, job), options)
    return job


@dataclass(frozen=True, kw_only=True)
class TrainingHistory:
    loss: str
    training_samples: int
    steps: int
    lr: float  # given or measured
    epoch_losses: tuple[float, ...]  # on the training samples
    scores: tuple[Score, ...]  # of each check on the held-out samples
    first_score: Score  # of the model that training began with
    score: Score  # of the model that was kept
    loss_epochs: tuple[float, ...]  # how far the run was at each of `epoch_losses`
    score_epochs: tuple[float, ...]  # and at each of `scores`
    fractional_widths: WidthsByLayer | None  # of a search, before they were rounded
    fractional_output: Path | None


@dataclass(frozen=True, kw_only=True)
class TrainedSelection(Selection):
    history: TrainingHistory
    export: Callable[[], list[str]]  # writes what goes with an accepted model, and gives notes


def _train(job: Job, build: Build, options: TrainingOptions, checkpoint: Checkpoint) -> Selection:
    """Fit a model, train it, and select the best one on the held-out samples."""
    integer = isinstance(options, FinetuneOptions) and options.integer
    if integer:
        check_layers(job, job.choices)
    run = start_run(job, options, checkpoint)
    if isinstance(options, SearchOptions):
        finished = search(run, options, build)
    else:
        finished = (_finetune_in_integers if integer else _finetune)(run, build)
    checkpoint.flush()
    selection, history = _select(run, finished), _history(run, finished)
    return TrainedSelection(**vars(selection), history=history, export=finished.export)


def _finetune(run: TrainingRun, build: Build) -> FinishedRun:
    start = run.fitted_start(lambda: build(run.job, run.job.choices.plan))
    return _train_all_epochs(run, start, first_trainer(run, start.model))


def _finetune_in_integers(run: TrainingRun, build: Build) -> FinishedRun:
    if run.objective.labelled and any(ignored.any() for ignored in ignored_labels(run.data)):
        raise InputError(
            f"{run.data.origin} marks labels to ignore with {IGNORED}, and the integer step counts "
            "every one. Give each position its class, or use finetune without --integer."
        )
    start = run.fitted_start(lambda: build(_trainable_in_integers(run), run.job.choices.plan))
    announce("Building the training step")
    origin = run.checkpoint.kept(
        "origin", StartingPoint, lambda: integer_start(run, start.model, _recipe(run.job))
    )
    trainer = IntegerTrainer(run, origin)
    finished = _train_all_epochs(run, start, trainer)

    def export() -> list[str]:
        if (folder := getattr(run.options, "export_step", None)) is None:
            return []
        export_step(trainer.program, finished.phases[-1].best or trainer.start(), folder)
        return [f"Wrote the training step and its state to {folder}."]

    return replace(finished, export=export)


def _train_all_epochs(
    run: TrainingRun, start: FittedStart, trainer: QatTrainer | IntegerTrainer
) -> FinishedRun:
    validator = Validator(lambda state: run.score(trainer.model_of(state)), start.score)
    phases = {LAST_PHASE: run.options.epochs * run.steps_per_epoch}
    end = run_phase(run, trainer, phases, LAST_PHASE, validator)

    def ending() -> Ending:
        best = trainer.model_of(end.best) if end.best else start.model
        blocked = trainer.backward.blocked if isinstance(trainer, QatTrainer) else {}
        return Ending(best, run.job.choices, blocked)

    return FinishedRun(start, [end], run.checkpoint.kept("ending", Ending, ending), trainer.lr)


def _trainable_in_integers(run: TrainingRun) -> Job:
    """The job, without its statistics if lowering by those adds a node that cannot be trained.

    A step on blank numbers names an op that has no rule, before any time goes into fitting.
    """

    def tried(job: Job) -> Job:
        structure = structure_of(job, job.choices.plan)
        state = blank_state(structure) | run_state(run.options, 0)
        build_step(run, structure, state, {})
        return job

    with suppress(InputError):
        return tried(run.job)
    return tried(replace(run.job, statistics=NOTHING_SEEN))


def _recipe(job: Job) -> Recipe:
    source, options = job.source.runnable, job.options
    form = options.model_dump(include=FORM_OPTIONS, exclude_defaults=True)
    layers = {n: (e.weight_bits, e.input_bits) for n, e in job.choices.plan.items() if e.integer}
    return Recipe.model_validate(
        {
            "model": model_digest(source if isinstance(source, Program) else read_model(source)),
            "options": form | {"input_shape": dict(options.input_shape)},
            "shapes": {name: values.shape for name, values in job.example.items()},
            "metadata": job.metadata,
            "layers": layers,
        }
    )


def _select(run: TrainingRun, finished: FinishedRun) -> Selection:
    """If the best model has collapsed, the fitted one shows where the error comes from."""
    start, ending, last = finished.start, finished.ending, finished.phases[-1]
    parts = run.job.output_check.parts(ending.model)
    selection = select(run.job, Attempt(ending.choices, start.fitted, parts), ending.budget)
    if run.objective.labelled:  # then the model is meant to move away from the float one
        judge = partial(judge_trained, ending.choices.plan)
        selection = replace(selection, failures=[], judge_file=judge)
    notes = [
        *([f"Resumed from {run.checkpoint.path}."] if run.checkpoint.resumed else []),
        *migration_notes(run.checkpoint, last.best_score or start.score),
        *ending_notes(ending, start.score, last),
    ]
    return replace(selection, model=ending.model, notes=notes)


def _history(run: TrainingRun, finished: FinishedRun) -> TrainingHistory:
    phases, last, per_epoch = finished.phases, finished.phases[-1], run.steps_per_epoch
    steps, loss_epochs = 0, list[float]()
    for phase in phases:  # which may end within an epoch
        ends = (min((epoch + 1) * per_epoch, phase.step) for epoch in range(len(phase.losses)))
        loss_epochs += [(steps + end) / per_epoch for end in ends]
        steps += phase.step
    return TrainingHistory(
        loss=run.objective.loss,
        training_samples=len(run.data),
        steps=steps,
        lr=finished.lr,
        epoch_losses=tuple(loss for phase in phases for loss in phase.losses),
        scores=last.scores,
        first_score=finished.start.score,
        score=last.best_score or finished.start.score,
        loss_epochs=tuple(loss_epochs),
        score_epochs=tuple((steps - last.step + step) / per_epoch for step in last.checks),
        fractional_widths=finished.fractional_widths,
        fractional_output=getattr(run.options, "save_fractional", None),
    )
