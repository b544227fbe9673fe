"""The phases of a search: learn the bit widths, round them, and train at whole ones."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from onnxq.fit import FittedModel
from onnxq.job import Job
from onnxq.options.commands import SearchOptions
from onnxq.plan.allocator import Allocation, allocate
from onnxq.plan.judge import Build
from onnxq.plan.within_budget import allocate_bits, outcome_of, shrink_to_fit, written_size
from onnxq.spec.model import QuantizedModel
from onnxq.spec.plan import Choices
from onnxq.train import TUNING
from onnxq.train.checkpoint import LAST_PHASE, Score, State, Validator
from onnxq.train.fractional import (
    INPUT,
    WEIGHTS,
    WIDTHS,
    AnnealingTrainer,
    FractionalTrainer,
    QParamsByWidth,
    SearchSpace,
    qparams_by_width,
)
from onnxq.train.loop import Ending, FinishedRun, TrainingRun, run_phase
from onnxq.train.qat import QatTrainer, StartingPoint, first_trainer, starting_point

_SEARCHING, _ROUNDING = "Searching widths", "Rounding widths"


def search(run: TrainingRun, options: SearchOptions, build: Build) -> FinishedRun:
    job, kept = run.job, run.checkpoint.kept
    share = kept("lasting_share", float, lambda: TUNING.lasting_share)

    @cache
    def fit() -> tuple[Allocation, FittedModel]:
        allocation = allocate_bits(job, options, share)
        return shrink_to_fit(job, allocation, lambda choices: build(job, choices.plan))

    first = kept("allocation", Allocation, lambda: fit()[0])
    start = run.fitted_start(lambda: fit()[1])
    base, space = first_trainer(run, start.model), _search_space(job, first, share)
    by_width = kept("by_width", QParamsByWidth, lambda: qparams_by_width(base, space, start.fisher))
    phases = kept("phases", dict[str, int], lambda: _phases(run))

    searcher = FractionalTrainer(run, base.origin, base.lr, space, by_width, phases[_SEARCHING])
    found = run_phase(run, searcher, phases, _SEARCHING, None)
    if options.save_fractional:
        searcher.save(found.state, options.save_fractional)

    rounded = kept("rounded", Choices, lambda: _rounded(searcher, found.state, first))
    goal = space.widths_in(rounded.plan)
    annealer = AnnealingTrainer(searcher, found.state, goal, phases[_ROUNDING])
    annealed = run_phase(run, annealer, phases, _ROUNDING, None)

    def origins() -> Iterator[tuple[Choices, StartingPoint]]:
        """With few samples, a fit may beat training, and the allocator may beat the search."""
        yield rounded, searcher.at_whole_widths(annealed.state, rounded.plan)
        yield first.choices, base.origin
        if rounded.plan != first.choices.plan:
            yield rounded, starting_point(run, build(job, rounded.plan))

    def score(model: QuantizedModel) -> Score:
        """Equal numbers are stored once, so training can add bytes. Past the limit, it loses."""
        too_large = first.budget.kind == "size" and written_size(job, model) > first.budget.limit
        return Score(math.inf) if too_large else run.score(model)

    def rank(offer: tuple[Choices, StartingPoint]) -> tuple[float, ...]:
        trainer = replace(base, origin=offer[1])
        return run.checkpoint.rank(trainer.start(), lambda state: score(trainer.model_of(state)))

    choices, origin = kept("best", tuple[Choices, StartingPoint], lambda: min(origins(), key=rank))
    trainer = replace(base, origin=origin)
    validator = Validator(lambda state: score(trainer.model_of(state)), start.score)
    end = run_phase(run, trainer, phases, LAST_PHASE, validator)

    def ending() -> Ending:
        model = trainer.model_of(end.best) if end.best else start.model
        own = choices if end.best else first.choices
        outcome = outcome_of(job, replace(first, choices=own), model)
        return Ending(model, own, trainer.backward.blocked, outcome, own.plan != rounded.plan)

    widths = space.by_layer(found.state[WIDTHS])
    return FinishedRun(
        start, [found, annealed, end], kept("ending", Ending, ending), base.lr, widths
    )


def _phases(run: TrainingRun) -> dict[str, int]:
    """The steps of each. The first and the last get a whole epoch at least."""
    epochs, per_epoch = run.options.epochs, run.steps_per_epoch
    searching = max(epochs // TUNING.searching_epochs, 1) * per_epoch
    left = max(epochs * per_epoch - searching, per_epoch)
    annealing = min(searching // 2, left - per_epoch)
    return {_SEARCHING: searching, _ROUNDING: annealing, LAST_PHASE: left - annealing}


def _search_space(job: Job, first: Allocation, lasting_share: float) -> SearchSpace:
    """What the user left open. Shared weights do not train, and keep the allocator's bit widths."""
    layers, given, budget = job.layers, job.choices, first.budget
    sides = {
        WEIGHTS: {n for n in given.open_weights if len(budget.widths) > 1 and not layers[n].shared},
        INPUT: given.open_inputs if len(budget.input_widths) > 1 else (),
    }
    searched = ((n, side) for n in layers for side in sides if n in sides[side])
    return SearchSpace(tuple(searched), first.choices.plan, budget, lasting_share)


def _rounded(searcher: FractionalTrainer, state: State, first: Allocation) -> Choices:
    space, job = searcher.space, searcher.run.job
    losses = space.rounding_losses(state[WIDTHS], first.losses)
    weights, inputs = frozenset(space.layers(WEIGHTS)), frozenset(space.layers(INPUT))
    job = replace(job, choices=replace(first.choices, open_weights=weights, open_inputs=inputs))
    choices = allocate(job, space.budget, losses)

    def with_searched_weights(trial: Choices) -> QuantizedModel:
        trainer = QatTrainer(searcher.run, searcher.at_whole_widths(state, trial.plan), 0)
        return trainer.model_of(trainer.start())

    allocation = Allocation(choices, space.budget, losses)
    return shrink_to_fit(job, allocation, with_searched_weights)[0].choices
