"""`onnxq search`."""

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import onnx

from onnxq.commands.trained import Ending, deliver_trained
from onnxq.commands.training import (
    begin_run,
    first_trainer,
    fitted_start,
    held_back_score,
    plan_course,
)
from onnxq.data import DataSource
from onnxq.errors import InputError
from onnxq.files import PathLike, staged
from onnxq.fit import FittedModel
from onnxq.graph.layers import find_layers
from onnxq.graph.read import ModelSource
from onnxq.graph.save import save_model
from onnxq.job import Job
from onnxq.options.commands import SearchOptions
from onnxq.options.config import resolve
from onnxq.pipeline import build
from onnxq.plan.allocator import Allocation, allocate
from onnxq.plan.budget import Budget
from onnxq.plan.outcome import outcome_of
from onnxq.plan.within_budget import allocate_bits, shrink_to_fit, written_size
from onnxq.publish.outputs import Output
from onnxq.report.training import Trained
from onnxq.spec.model import QuantizedModel
from onnxq.spec.plan import Choices
from onnxq.train import TUNING
from onnxq.train.checkpoint import Checkpoint, Score, State, Validator
from onnxq.train.fractional import (
    WIDTHS,
    AnnealingTrainer,
    FractionalTrainer,
    QParamsByWidth,
    SearchedWidth,
    SearchSpace,
    qparams_by_width,
)
from onnxq.train.loop import run_phase
from onnxq.train.objective import Objective
from onnxq.train.qat import QatTrainer, StartingPoint, starting_point

_FRACTIONAL_KEY, _FRACTIONAL_VERSION = "onnxq.fractional", 1


def search(
    model: ModelSource,
    data: DataSource | None = None,
    output: PathLike | None = None,
    **options: Any,
) -> Trained:
    """Learn each layer's widths within a budget, train at those, and measure the written file.

    The options are those of the command, with underscores. Without `output`, the result holds the
    model. Raises InputError for bad input.
    """
    chosen = resolve(SearchOptions, {"data": data, "output": output, **options})
    if chosen.budget is None:
        raise InputError("A search needs a budget: --average-bits, --size or --bitops.")
    job, checkpoint = begin_run(model, chosen, _fractional_outputs(chosen.save_fractional))
    course, kept = plan_course(job, chosen, checkpoint), checkpoint.kept
    share = kept("lasting_share", float, lambda: TUNING.lasting_share)

    @cache
    def fit() -> tuple[Allocation, FittedModel]:
        first = allocate_bits(job, chosen, chosen.bit_choices is None, share)
        return shrink_to_fit(job, first, lambda choices: build(job, choices.plan))

    allocation = kept("allocation", Allocation, lambda: fit()[0])
    start = fitted_start(checkpoint, lambda: fit()[1])
    dials = _dials(job, allocation.choices, allocation.budget, share)
    base = first_trainer(course, start)
    by_width = kept("by_width", QParamsByWidth, lambda: qparams_by_width(base, dials, start.fisher))
    per_epoch = course.steps_per_epoch
    searching, gliding, settling = kept(
        "steps", tuple[int, int, int], lambda: _phase_steps(chosen.epochs, per_epoch)
    )
    score = partial(_score, job, course.objective, allocation.budget)
    first = kept("first_score", Score, lambda: score(start))

    searcher = FractionalTrainer(base, dials, by_width, searching)
    found = run_phase(searcher, course, searching, "Searching widths", later=gliding + settling)
    if chosen.save_fractional:
        _save_fractional(searcher, found.state, chosen.save_fractional)

    rounded = kept("rounded", Choices, lambda: _rounded(job, searcher, found.state, allocation))
    glider = AnnealingTrainer(searcher, found.state, dials.widths_in(rounded.plan), gliding)
    glided = run_phase(
        glider, course, gliding, "Rounding widths", earlier=searching, later=settling
    )

    choices, trainer = _last_trainer(
        searcher, glided.state, rounded, allocation.choices, score, checkpoint
    )
    watch = Validator(trainer.model_of, score, first)
    end = run_phase(trainer, course, settling, "Training", watch, earlier=searching + gliding)

    def ending() -> Ending:
        final = trainer.model_of(end.best) if end.best else start
        own = choices if end.best else allocation.choices
        notes = trainer.notes()
        if own.plan != rounded.plan:
            notes.append(
                "The allocator's widths scored better than the searched ones, and were kept."
            )
        settled, size = replace(allocation, choices=own), written_size(job, final)
        outcome = outcome_of(job, settled, final, size)
        return Ending(final, own, notes, trainer.can_learn, outcome)

    kind = partial(
        Trained,
        lr=trainer.lr,
        fractional_widths=dials.by_layer(found.state[WIDTHS]),
        fractional_output=chosen.save_fractional,
    )
    return deliver_trained(kind, job, course, start, first, [found, glided, end], ending)


def _phase_steps(epochs: int, per_epoch: int) -> tuple[int, int, int]:
    """Of searching, rounding and training. The first and the last get a whole epoch at least."""
    searching = max(epochs // TUNING.searching_epochs, 1) * per_epoch
    left = max(epochs * per_epoch - searching, per_epoch)
    gliding = min(searching // 2, left - per_epoch)
    return searching, gliding, left - gliding


def _dials(job: Job, choices: Choices, budget: Budget, share: float) -> SearchSpace:
    """The widths that the user left open. Shared weights do not train, and keep the allocator's."""
    layers, given = find_layers(job.graph), job.choices
    weights = {n for n in given.open_weights if len(budget.widths) > 1 and not layers[n].shared}
    inputs = given.open_inputs if len(budget.input_widths) > 1 else frozenset()
    sides = {"weight_bits": weights, "input_bits": inputs}
    dials = tuple(
        SearchedWidth(name, side) for name in layers for side in sides if name in sides[side]
    )
    return SearchSpace(dials, choices.plan, budget, share)


def _rounded(job: Job, searcher: FractionalTrainer, state: State, first: Allocation) -> Choices:
    dials, layers = searcher.space, find_layers(job.graph)
    losses = dials.rounding_losses(state[WIDTHS], first.losses)
    given = replace(
        first.choices,
        open_weights=frozenset(dials.layers("weight_bits")),
        open_inputs=frozenset(dials.layers("input_bits")),
    )
    choices = allocate(layers, given, dials.budget, losses)
    opened = replace(job, choices=given)

    def carried(trial: Choices) -> QuantizedModel:
        trainer = replace(searcher.base, origin=searcher.at_whole_widths(state, trial.plan))
        return trainer.model_of(trainer.start())

    return shrink_to_fit(opened, Allocation(choices, dials.budget, losses), carried)[0].choices


def _last_trainer(
    searcher: FractionalTrainer,
    state: State,
    rounded: Choices,
    first: Choices,
    score: Callable[[QuantizedModel], Score],
    checkpoint: Checkpoint,
) -> tuple[Choices, QatTrainer]:
    """What to go on from: the searched weights, a new fit at their widths, or the first model.

    With few samples, a fit may be better than training, and the allocator better than the search.
    """
    base = searcher.base

    def offers() -> Iterator[tuple[Choices, StartingPoint]]:
        yield rounded, searcher.at_whole_widths(state, rounded.plan)
        yield first, base.origin
        if rounded.plan != first.plan:
            yield rounded, starting_point(base.run, build(base.run.job, rounded.plan))

    def rank(offer: tuple[Choices, StartingPoint]) -> tuple[float, ...]:
        trainer = replace(base, origin=offer[1])
        return checkpoint.rank("Training", trainer.start(), lambda s: score(trainer.model_of(s)))

    choices, origin = checkpoint.kept(
        "last_origin", tuple[Choices, StartingPoint], lambda: min(offers(), key=rank)
    )
    return choices, replace(base, origin=origin)


def _score(job: Job, objective: Objective, budget: Budget, model: QuantizedModel) -> Score:
    """Equal numbers are stored once, so training can add a few bytes. Past the limit, it loses."""
    if budget.kind == "size" and written_size(job, model) > budget.limit:
        return Score(math.inf)
    return held_back_score(job, objective, model)


def _fractional_outputs(path: Path | None) -> list[Output]:
    def is_own(file: Path) -> bool:
        entries = onnx.load(file, "protobuf", load_external_data=False).metadata_props
        return any(entry.key == _FRACTIONAL_KEY for entry in entries)

    return [Output(path, "a model at fractional widths", is_own)] if path else []


def _save_fractional(searcher: FractionalTrainer, state: State, path: Path) -> None:
    job = searcher.base.run.job
    record = {"version": _FRACTIONAL_VERSION, "layers": searcher.space.by_layer(state[WIDTHS])}
    metadata = {**job.metadata, _FRACTIONAL_KEY: json.dumps(record)}
    with staged(path) as draft:
        save_model(searcher.fractional_graph(state), job.original, draft, metadata)
