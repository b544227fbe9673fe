"""The smallest model that stays within a drop. The evaluation data only passes or fails models."""

import math
import os
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from onnxq.calibrate import open_samples
from onnxq.graph.layers import find_layers
from onnxq.job import Job
from onnxq.options.commands import QuantizeOptions
from onnxq.plan.allocator import Allocation, allocate, extreme_plan
from onnxq.plan.fallback import Attempter, with_fallback
from onnxq.plan.judge import Attempt, Build, Selection, attempt, collapse_of, select
from onnxq.plan.outcome import Outcome, point_of
from onnxq.plan.within_budget import budget_for, losses_for, rounded_up
from onnxq.spec.plan import FLOAT, Choices, Plan
from onnxq.verify.compare import Evaluation, Subject
from onnxq.verify.fidelity import Fidelity
from onnxq.verify.limits import SLACK, UNKNOWN_GAP_DB, Drop, Miss, check_labels_judge, drop_of
from onnxq.verify.output_error import worst

_SAME_DATA = "--eval is the calibration data, which flatters the model. Give other samples."
_PREVIEW = 64
_HALVINGS = 6  # of the range of sizes, which leaves about 2% between a pass and a failure


@dataclass(frozen=True)
class _Measured:
    plan: Plan
    size: int
    fidelity: Fidelity
    drop: Drop


class _Trials:
    """Builds plans, adds the drop to the limits that they may miss, and keeps a record."""

    def __init__(self, job: Job, options: QuantizeOptions, try_plan: Attempter) -> None:
        self._job, self._try_plan, self._metric = job, try_plan, options.metric
        original = job.original
        data = open_samples(options.eval, options, [original.proto], runnable=original)
        self._evaluation = Evaluation(job.source, data, job.specs, options.metric)
        self.limit: float = options.require("max_drop")
        self.record: list[_Measured] = []
        if self._metric is None:  # what cannot be measured is refused before anything is built
            preview = replace(self._evaluation, data=data.shuffled(0).take(_PREVIEW))
            self._measure(job.source, preview)

    def attempt(self, choices: Choices) -> Attempt:
        tried = self._try_plan(choices)
        with self._job.trial(tried.model) as written:
            fidelity, drop = self._measure(written, self._evaluation)
        self.record.append(_Measured(choices.plan, written.bytes, fidelity, drop))
        faults = fidelity.faults
        if self._metric is None:  # top-1 sees only the first output
            others = [part for part in tried.parts if part.tensor != tried.parts[0].tensor]
            faults += collapse_of(worst(others), choices.plan)
        tried = replace(tried, misses=(*tried.misses, *(Miss(f, UNKNOWN_GAP_DB) for f in faults)))
        if drop.points <= self.limit + SLACK:
            return tried
        least = min(measured.drop.points for measured in self.record)
        text = (
            f"No model stays within a drop of {self.limit:g} in {drop.measure}. "
            f"The nearest that can be met is --max-drop {rounded_up(least)}."
        )
        return replace(tried, misses=(*tried.misses, Miss(text, UNKNOWN_GAP_DB)))

    def _measure(self, written: Subject, evaluation: Evaluation) -> tuple[Fidelity, Drop]:
        fidelity = evaluation.fidelity(written)
        check_labels_judge(fidelity)
        return fidelity, drop_of(fidelity)

    def measured(self, plan: Plan) -> _Measured | None:
        return next((measured for measured in self.record if measured.plan == plan), None)


def smallest_within(job: Job, build: Build, options: QuantizeOptions) -> Selection:
    """The strategy for --max-drop."""
    trials, start = _Trials(job, options, partial(attempt, job, build)), job.choices
    budget = budget_for(job, options)
    widest = replace(start, plan=extreme_plan(start, budget, widest=True))
    if options.bit_choices:  # float is not among them
        widest = replace(widest, open_weights=frozenset())
    best = with_fallback(job, widest, trials.attempt)
    losses = losses_for(job, budget, mixed=options.bit_choices is None)
    allocation = Allocation(start, budget, losses)
    floated = any(best.choices.plan[name].weight_bits == FLOAT for name in start.open_weights)
    if not best.misses and not floated:
        # The arithmetic that the widest model needed stays.
        opened = replace(best.choices, open_weights=start.open_weights)
        best = _bisect(job, replace(allocation, choices=opened), trials, best)

    final = trials.measured(best.choices.plan)
    assert final is not None
    curve = tuple(
        replace(
            point_of(job, allocation, measured.plan, measured.size),
            drop=measured.drop.points,
            chosen=measured is final,
        )
        for measured in sorted(trials.record, key=lambda measured: measured.size)
    )
    outcome = Outcome(
        "max_drop",
        trials.limit,
        final.drop.points,
        losses.blocked,
        curve,
        final.drop,
        final.fidelity,
    )
    selection = select(job, best, outcome)
    notes = [_SAME_DATA] if _same(options.data, options.eval) else []
    return replace(selection, notes=[*notes, *selection.notes])


def _bisect(job: Job, start: Allocation, trials: _Trials, best: Attempt) -> Attempt:
    """Each size gets the allocator's plan for it."""
    layers, budget = find_layers(job.graph), start.budget
    least = budget.spent(extreme_plan(start.choices, budget, widest=False))
    failing, passing = least, budget.spent(best.choices.plan)
    for step in range(_HALVINGS + 1):
        if step == _HALVINGS and failing > least:
            break
        size = math.isqrt(failing * passing) if step < _HALVINGS else least
        choices = allocate(layers, start.choices, replace(budget, limit=size), start.losses)
        if choices.plan == best.choices.plan:
            passing = budget.spent(choices.plan)
        elif trials.measured(choices.plan) or (tried := trials.attempt(choices)).misses:
            failing = size
        else:
            best, passing = tried, budget.spent(choices.plan)
    return best


def _same(one: object, other: object) -> bool:
    if isinstance(one, str | os.PathLike) and isinstance(other, str | os.PathLike):
        return Path(one).samefile(other)
    return one is other
