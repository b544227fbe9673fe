"""The training stage: start or resume a run, and go through the phases of finetune or search."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

from onnxq.calibrate.samples import Samples
from onnxq.calibrate.sensitivity import Fisher
from onnxq.errors import InputError
from onnxq.fit import FittedModel
from onnxq.graph.program import Program
from onnxq.graph.read import ModelSource, read_model
from onnxq.job import Job
from onnxq.lower import lower_and_place
from onnxq.options.commands import FORM_OPTIONS, SearchOptions, TrainingOptions
from onnxq.plan.budget import Allocation
from onnxq.plan.judge import Build, Selection, Strategy
from onnxq.plan.within_budget import (
    allocate_bits,
    fixes_all,
    may_mix_widths,
    outcome_of,
    shrink_to_fit,
    written_size,
)
from onnxq.progress import announce
from onnxq.spec.model import QuantizedModel
from onnxq.spec.plan import Choices
from onnxq.train import TUNING
from onnxq.train.checkpoint import (
    LAST_PHASE,
    VERSION,
    Checkpoint,
    Score,
    Validator,
    identity_of,
    model_digest,
    read_checkpoint,
)
from onnxq.train.fractional import WIDTHS, AnnealingTrainer, first_searcher
from onnxq.train.integer.state import NOTHING_SEEN, Structure, blank_state
from onnxq.train.integer.state_file import Recipe
from onnxq.train.integer.step import (
    IntegerTrainer,
    build_step,
    check_layers,
    integer_start,
    run_state,
)
from onnxq.train.loop import TrainingRun, run_phase, start_run, step_memory
from onnxq.train.migration import migrate
from onnxq.train.qat import QatTrainer, StartingPoint, first_trainer, starting_point
from onnxq.train.restore import Setup, resumed_job
from onnxq.train.stored import StoredModel
from onnxq.train.verdict import Ending, conclude
from onnxq.train.widths import nearest_to_plan, with_open_widths

_SEARCHING, _ROUNDING = "Searching widths", "Rounding widths"


def training_strategy(model: ModelSource, options: TrainingOptions) -> tuple[Strategy, Job | None]:
    """Also the job, if the checkpoint holds one. Refuses another run's checkpoint."""
    if (path := options.checkpoint) is None:
        return partial(_train, options=options, checkpoint=Checkpoint()), None
    shipped, (stored, arrays) = read_model(model), read_checkpoint(path)
    if stored:
        announce(f"Resuming from {path}")
    if stored and stored["version"] == VERSION:
        held = Checkpoint.holding(path, stored)
        job = resumed_job(model, shipped, options, held)
        return partial(_train, options=options, checkpoint=held), job

    def train_anew(job: Job, build: Build) -> Selection:
        checkpoint = Checkpoint(path, identity_of(options, shipped, job))
        if stored:
            job, checkpoint = migrate(checkpoint, stored, arrays, job, options)
        count, batch_size = job.samples.count, max(job.samples.counts)
        checkpoint.keep("setup", Setup(job.graph, job.choices, job.metadata, count, batch_size))
        return _train(job, build, options, checkpoint)

    return train_anew, None


def _train(job: Job, build: Build, options: TrainingOptions, checkpoint: Checkpoint) -> Selection:
    """Fit a model, train it, and select the best one on the held-out samples."""
    integer = job.trains_in_integers
    if integer and any(entry.wide for entry in job.choices.plan.values()):
        raise InputError("Training in integers has no 16-bit activations. Give 8 bits.")
    if integer:
        check_layers(job)
    run = start_run(job, options, checkpoint)
    if isinstance(options, SearchOptions):
        return _search(run, options, build)
    holding = _holding_what_it_can(run) if integer else run
    selection = _finetune(holding, build)
    if holding is run:
        return selection
    note = (
        f"Nothing held {', '.join(map(repr, run.objective.held))} to the float model, since an op "
        "on the way has no integer gradient. Check those outputs, or train without --integer."
    )
    return replace(selection, notes=[*selection.notes, note])


def _holding_what_it_can(run: TrainingRun) -> TrainingRun:
    """Outputs without labels are let go, if one of their ops has no integer gradient."""
    objective = run.objective
    try:
        if objective.held:
            _trainable_in_integers(run)
    except InputError:
        powers = {name: p for name, p in objective.powers.items() if name not in objective.held}
        return replace(
            run, objective=replace(objective, outputs=objective.outputs[:1], powers=powers)
        )
    return run


def _first_model(run: TrainingRun, fit: Callable[[], FittedModel]) -> tuple[FittedModel, Score]:
    """The model that a run begins with, and keeps if training does not beat it."""

    def parts() -> tuple[QuantizedModel, list[float], Fisher]:
        model = fit()
        return model, [model.errors[each] for each in model.placement.quantizers], model.fisher

    kept = run.checkpoint.kept
    model, listed, fisher = kept("fitted", tuple[StoredModel, list[float], Fisher], parts)
    errors = dict(zip(model.placement.quantizers, listed, strict=False))
    fitted = FittedModel(model.lowered, model.placement, model.encodings, errors, fisher)
    return fitted, kept("first_score", Score, lambda: run.score(fitted))


def _finetune(run: TrainingRun, build: Build) -> Selection:
    job, plan, kept = run.job, run.job.choices.plan, run.checkpoint.kept
    integer = job.trains_in_integers
    trainer: QatTrainer | IntegerTrainer
    if integer:
        fitted, first = _first_model(run, lambda: build(_trainable_in_integers(run), plan))
        announce("Building the training step")
        origin = kept("origin", StartingPoint, lambda: integer_start(run, fitted, _recipe(job)))
        trainer = IntegerTrainer(run, origin)
    else:
        fitted, first = _first_model(run, lambda: build(job, plan))
        trainer = first_trainer(run, fitted)
    validator = Validator(lambda state: run.score(trainer.model_of(state)), first)
    phases = {LAST_PHASE: run.options.epochs * run.steps_per_epoch}
    memory = step_memory(run, trainer) if run.options.epochs or integer else None
    end = run_phase(run, trainer, phases, LAST_PHASE, validator)

    def ending() -> Ending:
        best = trainer.model_of(end.best) if end.best else fitted
        blocked = trainer.backward.blocked if isinstance(trainer, QatTrainer) else {}
        return Ending(best, job.choices, trainer.lr, blocked, step_memory=memory)

    def export() -> list[str]:
        folder = getattr(run.options, "export_step", None)
        if folder is None or isinstance(trainer, QatTrainer):
            return []
        return trainer.export(end.best or trainer.start(), folder)

    selection = conclude(run, fitted, first, [end], kept("ending", Ending, ending))
    return replace(selection, export=export)


def _trainable_in_integers(run: TrainingRun) -> Job:
    """The job, without its statistics if lowering by those adds a node that cannot be trained.

    A step on blank numbers names an op that has no rule, before any time goes into fitting.
    """

    def tried(job: Job) -> Job:
        structure = Structure(*lower_and_place(job, job.choices.plan), job.scheme)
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


def _search(run: TrainingRun, options: SearchOptions, build: Build) -> Selection:
    """Learn the bit widths, round them, and train at whole ones."""
    if starts_at_plan := fixes_all(run.job, options):
        run = replace(run, job=with_open_widths(run.job))
    job, kept = run.job, run.checkpoint.kept
    share = kept("lasting_share", float, lambda: 1.0)  # 0.2.0 allocated with less

    @cache
    def fit() -> tuple[Allocation, FittedModel]:
        allocation = allocate_bits(job, options, share)
        allocation = nearest_to_plan(job, allocation) if starts_at_plan else allocation
        return shrink_to_fit(job, allocation, lambda choices: build(job, choices.plan))

    first = kept("allocation", Allocation, lambda: fit()[0])
    fitted, first_score = _first_model(run, lambda: fit()[1])
    base, phases = first_trainer(run, fitted), kept("phases", dict[str, int], lambda: _phases(run))

    mixes = may_mix_widths(job, options)
    searcher = first_searcher(base, first, fitted.fisher, phases[_SEARCHING], mixes)
    memory = step_memory(run, searcher)
    found = run_phase(run, searcher, phases, _SEARCHING, None)
    if options.save_fractional:
        searcher.save(found.state, options.save_fractional)

    rounded = kept("rounded", Choices, lambda: searcher.rounded(found.state, first))
    goal = searcher.space.widths_in(rounded.plan)
    annealer = AnnealingTrainer(searcher, found.state, goal, phases[_ROUNDING])
    annealed = run_phase(run, annealer, phases, _ROUNDING, None)

    def origins() -> Iterator[tuple[Choices, StartingPoint]]:
        """With few samples, a fit may beat training, and the allocator may beat the search."""
        if not run.keeps_rounding:
            yield rounded, searcher.at_whole_widths(annealed.state, rounded.plan)
        yield first.choices, base.origin
        samples, trained = _ample_samples(job), run.objective.labelled
        refitted = searcher.refitted(annealed.state, rounded.plan, samples)
        yield rounded, starting_point(run, refitted, trained)

    def score(model: QuantizedModel) -> Score:
        """Equal numbers are stored once, so training can add bytes. Past the limit, it loses."""
        too_large = first.budget.kind == "size" and written_size(job, model) > first.budget.limit
        return Score(math.inf) if too_large else run.score(model)

    def rank(offer: tuple[Choices, StartingPoint]) -> tuple[float, ...]:
        trainer = replace(base, origin=offer[1])
        found = run.checkpoint.rank(trainer.start(), lambda state: score(trainer.model_of(state)))
        doubted = run.keeps_rounding and offer[1] is not base.origin
        return tuple(part * (TUNING.clear_win if doubted else 1) for part in found)

    choices, origin = kept("best", tuple[Choices, StartingPoint], lambda: min(origins(), key=rank))
    trainer = replace(base, origin=origin)
    validator = Validator(lambda state: score(trainer.model_of(state)), first_score, True)
    end = run_phase(run, trainer, phases, LAST_PHASE, validator)

    def ending() -> Ending:
        model = trainer.model_of(end.best) if end.best else fitted
        own = choices if end.best else first.choices
        outcome = outcome_of(job, replace(first, choices=own), model)
        lost, widths = own.plan != rounded.plan, searcher.space.by_layer(found.state[WIDTHS])
        return Ending(model, own, base.lr, trainer.backward.blocked, outcome, lost, widths, memory)

    ended = kept("ending", Ending, ending)
    return conclude(run, fitted, first_score, [found, annealed, end], ended)


def _ample_samples(job: Job) -> Samples:
    """A fit of narrow weights learns a few samples by heart."""
    own, (least, most) = job.samples, TUNING.refitting_factors
    if job.fits_sparingly or own.count == len(job.seen):
        return own
    affordable = TUNING.refitting_values // max(own.values * own.count, 1)
    data = job.seen.take(min(max(affordable, least), most) * own.count)
    samples = Samples.read(job.graph, job.shapes, data, max(own.counts), own.seed, specs=own.specs)
    return replace(samples, patch_factor=samples.count // own.count)


def _phases(run: TrainingRun) -> dict[str, int]:
    """The steps of each. The first gets an epoch at least, and so do the other two together.

    Where the weights keep their rounding, no steps improve on the fit at the searched widths.
    """
    epochs, per_epoch = run.options.epochs, run.steps_per_epoch
    searching = max(epochs // TUNING.searching_epochs, 1) * per_epoch
    left = max(epochs * per_epoch - searching, per_epoch)
    if run.keeps_rounding:
        return {_SEARCHING: searching, _ROUNDING: 0, LAST_PHASE: 0}
    annealing = min(searching if run.takes_long_steps else searching // 2, left - per_epoch)
    if run.relies_on_refit:
        annealing = left - max(int((searching + left) * TUNING.last_phase_share), 1)
    return {_SEARCHING: searching, _ROUNDING: annealing, LAST_PHASE: left - annealing}
