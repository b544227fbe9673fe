"""`onnxq search`."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from onnxq.api.budgets import allocate_bits, corrected, out_of_reach, written_size
from onnxq.api.conversion import Conversion, start_conversion
from onnxq.api.outcome import outcome_of
from onnxq.api.trained import Trained, deliver_trained
from onnxq.api.training import has_trainable_layer, held_back_score, plan_course
from onnxq.api.training_page import widths_section
from onnxq.data import DataSource
from onnxq.errors import InputError
from onnxq.files import PathLike, staged
from onnxq.graph.layers import find_layers
from onnxq.graph.read import ModelSource
from onnxq.graph.save import save_model
from onnxq.options.config import resolve
from onnxq.options.training import SearchOptions
from onnxq.page.content import Section
from onnxq.pipeline import Quantization, build
from onnxq.precision.allocator import Losses, allocate
from onnxq.precision.budget import Budget
from onnxq.precision.defaults import Choices
from onnxq.train.checkpoint import Score, State
from onnxq.train.descent import Rates
from onnxq.train.fixed import FixedTrainer
from onnxq.train.fractional import WIDTHS, FractionalTrainer
from onnxq.train.gliding import GlidingTrainer
from onnxq.train.ladders import Ladders
from onnxq.train.loop import Watch, train
from onnxq.train.objective import Objective
from onnxq.train.rate import with_rate
from onnxq.train.widths import Dial, Dials

Model = TypeVar("Model", bound=Quantization)
_SEARCHING_SHARE = 3  # one epoch in three
_FRACTIONAL_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Searched(Trained):
    fractional_widths: Mapping[str, Mapping[str, float]]  # by layer: weight_bits and input_bits
    fractional_output: Path | None

    def training_sections(self) -> list[Section]:
        widths = [widths_section(self)] if self.fractional_widths else []
        return [*super().training_sections(), *widths]

    def to_json(self) -> dict[str, object]:
        widths = {
            name: {side: round(width, 3) for side, width in sides.items()}
            for name, sides in self.fractional_widths.items()
        }
        return super().to_json() | {"fractional_widths": widths}


def search(
    model: ModelSource,
    data: DataSource | None = None,
    output: PathLike | None = None,
    **options: Any,
) -> Searched:
    """Learn each layer's widths within a budget, train at those, and measure the written file.

    The options are those of the command, with underscores. Without `output`, the result holds the
    model. Raises InputError for bad input.
    """
    chosen = resolve(SearchOptions, {"data": data, "output": output, **options})
    if chosen.budget is None:
        raise InputError("A search needs a budget: --average-bits, --size or --bitops.")
    files = (chosen.checkpoint, chosen.save_fractional)
    conversion = start_conversion(model, chosen, files, training=True)
    job, course = conversion.job, plan_course(conversion, chosen)
    rates = Rates(chosen.lr, chosen.momentum, chosen.weight_decay)

    share = course.objective.method.lasting_share
    allocation = allocate_bits(conversion, chosen, chosen.bit_choices is None, share)
    first_choices, start, budget = _within_budget(
        conversion,
        allocation.choices,
        allocation.budget,
        allocation.losses,
        lambda c: build(job, c.plan),
    )
    dials = _dials(conversion, first_choices, budget, share)
    base = with_rate(FixedTrainer.of(job, start, course.objective, rates), course)
    ladders = Ladders.of(job, start, base, _layers_on(dials, "input_bits"))
    searching, gliding, settling = _phase_steps(chosen.epochs, course.steps_per_epoch)
    searcher = FractionalTrainer(ladders, dials, searching)
    found = train(searcher, course, searching, "Searching widths", later=gliding + settling)
    if chosen.save_fractional:
        _save_fractional(searcher, found.state, chosen.save_fractional)

    rounded = _rounded(conversion, searcher, found.state, first_choices, allocation.losses)
    glider = GlidingTrainer(
        searcher, found.state, replace(dials, plan=rounded.plan).start(), gliding
    )
    glided = train(glider, course, gliding, "Rounding widths", earlier=searching, later=settling)

    score = partial(_score, conversion, course.objective, budget)
    choices, trainer = _best_footing(searcher, glided.state, rounded, first_choices, score)
    watch = Watch(trainer.quantization, score, score(start))
    end = train(trainer, course, settling, "Training", watch, earlier=searching + gliding)
    kept = (trainer.quantization(end.best), choices) if end.best else (start, first_choices)
    notes = trainer.notes()
    if kept[1].plan != rounded.plan:
        notes.append("The allocator's widths scored better than the searched ones, and were kept.")
    settled = replace(allocation, choices=kept[1])
    outcome = outcome_of(conversion, settled, kept[0], written_size(conversion, kept[0]))
    kind = partial(
        Searched,
        lr=trainer.lr,
        fractional_widths=dials.by_layer(found.state[WIDTHS]),
        fractional_output=chosen.save_fractional,
    )
    phases, can_learn = [found, glided, end], has_trainable_layer(trainer)
    return deliver_trained(
        kind, conversion, course, start, kept, watch.first, phases, notes, outcome, can_learn
    )


def _phase_steps(epochs: int, per_epoch: int) -> tuple[int, int, int]:
    """Of searching, rounding and training. The first and the last get a whole epoch at least."""
    searching = max(epochs // _SEARCHING_SHARE, 1) * per_epoch
    left = max(epochs * per_epoch - searching, per_epoch)
    gliding = min(searching // 2, left - per_epoch)
    return searching, gliding, left - gliding


def _dials(conversion: Conversion, choices: Choices, budget: Budget, share: float) -> Dials:
    """The widths that the user left open. Shared weights do not train, and keep the allocator's."""
    layers, given = find_layers(conversion.job.graph), conversion.choices
    weights = {n for n in given.open_weights if len(budget.widths) > 1 and not layers[n].shared}
    inputs = given.open_inputs if len(budget.input_widths) > 1 else frozenset()
    sides = {"weight_bits": weights, "input_bits": inputs}
    dials = tuple(Dial(name, side) for name in layers for side in sides if name in sides[side])
    return Dials(dials, choices.plan, budget, share)


def _layers_on(dials: Dials, side: str) -> frozenset[str]:
    return frozenset(dial.layer for dial in dials.dials if dial.side == side)


def _rounded(
    conversion: Conversion,
    searcher: FractionalTrainer,
    state: State,
    first: Choices,
    measured: Losses,
) -> Choices:
    dials, layers = searcher.dials, find_layers(conversion.job.graph)
    losses = dials.rounding_losses(state[WIDTHS], measured)
    given = replace(
        first,
        open_weights=_layers_on(dials, "weight_bits"),
        open_inputs=_layers_on(dials, "input_bits"),
    )
    choices = allocate(layers, given, dials.budget, losses)
    opened = replace(conversion, choices=given)

    def carried(trial: Choices) -> Quantization:
        return searcher.at_whole_widths(state, trial.plan).first_model()

    return _within_budget(opened, choices, dials.budget, losses, carried)[0]


def _best_footing(
    searcher: FractionalTrainer,
    state: State,
    rounded: Choices,
    first: Choices,
    score: Callable[[Quantization], Score],
) -> tuple[Choices, FixedTrainer]:
    """What to go on from: the searched weights, a new fit at their widths, or the first model.

    With few samples, a fit may be better than training, and the allocator better than the search.
    """
    base = searcher.ladders.base

    def footings() -> Iterator[tuple[Choices, FixedTrainer]]:
        yield rounded, searcher.at_whole_widths(state, rounded.plan)
        yield first, base
        if rounded.plan != first.plan:
            fitted = build(base.job, rounded.plan)
            yield rounded, FixedTrainer.of(base.job, fitted, base.objective, base.rates)

    return min(footings(), key=lambda footing: score(footing[1].first_model()).loss)


def _within_budget(
    conversion: Conversion,
    choices: Choices,
    budget: Budget,
    losses: Losses,
    make: Callable[[Choices], Model],
) -> tuple[Choices, Model, Budget]:
    """The model for these choices, or for narrower ones if its file is too large."""
    while True:
        model = make(choices)
        if budget.kind != "size" or (size := written_size(conversion, model)) <= budget.limit:
            return choices, model, budget
        budget = corrected(budget, choices.plan, size)
        narrower = allocate(find_layers(conversion.job.graph), conversion.choices, budget, losses)
        if narrower.plan == choices.plan:
            raise out_of_reach(conversion, budget, size)
        choices = narrower


def _score(
    conversion: Conversion, objective: Objective, budget: Budget, model: Quantization
) -> Score:
    """Equal numbers are stored once, so training can add a few bytes. Past the limit, it loses."""
    if budget.kind == "size" and written_size(conversion, model) > budget.limit:
        return Score(math.inf)
    return held_back_score(conversion, objective, model)


def _save_fractional(searcher: FractionalTrainer, state: State, path: Path) -> None:
    job = searcher.ladders.base.job
    record = {"version": _FRACTIONAL_VERSION, "layers": searcher.dials.by_layer(state[WIDTHS])}
    metadata = {**job.metadata, "onnxq.fractional": json.dumps(record)}
    with staged(path) as draft:
        save_model(searcher.as_it_stands(state), job.original, draft, metadata)
