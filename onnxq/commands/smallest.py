"""The smallest model that stays within a drop. The evaluation data only passes or fails models."""

import math
from dataclasses import dataclass, replace

from onnxq.commands.attempts import collapse_of, rescued
from onnxq.commands.budgets import Allocation, budget_for, losses_for, rounded_up
from onnxq.commands.conversion import Conversion
from onnxq.commands.inputs import open_samples
from onnxq.commands.outcome import Outcome, point_of
from onnxq.graph.layers import find_layers
from onnxq.options.commands import QuantizeOptions
from onnxq.plan.allocator import allocate, extreme_plan
from onnxq.plan.defaults import Choices
from onnxq.plan.fallback import Attempt, Tryer
from onnxq.spec.plan import FLOAT, Plan
from onnxq.verify.compare import Evaluation, Subject
from onnxq.verify.fidelity import Fidelity
from onnxq.verify.limits import SLACK, UNKNOWN_GAP_DB, Drop, Miss, check_labels_judge, drop_of
from onnxq.verify.output_error import worst

_PREVIEW = 64
_HALVINGS = 6  # of the range of sizes, which leaves about 2% between a pass and a failure


@dataclass(frozen=True)
class _Measured:
    plan: Plan
    size: int
    fidelity: Fidelity
    drop: Drop


class _Judge:
    """Builds plans, adds the drop to the limits that they may miss, and keeps a record."""

    def __init__(self, conversion: Conversion, options: QuantizeOptions, try_plan: Tryer) -> None:
        self._conversion, self._try_plan, self._metric = conversion, try_plan, options.metric
        original = conversion.job.original
        data = open_samples(options.eval, options, [original.proto], runnable=original)
        self._evaluation = Evaluation(conversion.reference, data, conversion.specs, options.metric)
        self.limit: float = options.require("max_drop")
        self.record: list[_Measured] = []
        if self._metric is None:  # what cannot be measured is refused before anything is built
            preview = replace(self._evaluation, data=data.shuffled(0).take(_PREVIEW))
            self._measure(conversion.reference, preview)

    def attempt(self, choices: Choices) -> Attempt:
        tried = self._try_plan(choices)
        with self._conversion.trial(tried.built) as written:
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


def smallest_within(
    conversion: Conversion, options: QuantizeOptions, try_plan: Tryer
) -> tuple[Attempt, Outcome]:
    judge, start = _Judge(conversion, options, try_plan), conversion.choices
    budget = budget_for(conversion, options)
    widest = replace(start, plan=extreme_plan(start, budget, widest=True))
    if options.bit_choices:  # float is not among them
        widest = replace(widest, open_weights=frozenset())
    best = rescued(conversion, widest, judge.attempt)
    losses = losses_for(conversion, budget, mixed=options.bit_choices is None)
    allocation = Allocation(start, budget, losses)
    floated = any(best.choices.plan[name].weight_bits == FLOAT for name in start.open_weights)
    if not best.misses and not floated:
        # The arithmetic that the widest model needed stays.
        opened = replace(best.choices, open_weights=start.open_weights)
        best = _bisect(conversion, replace(allocation, choices=opened), judge, best)

    final = judge.measured(best.choices.plan)
    assert final is not None
    curve = tuple(
        replace(
            point_of(conversion, allocation, measured.plan, measured.size),
            drop=measured.drop.points,
            chosen=measured is final,
        )
        for measured in sorted(judge.record, key=lambda measured: measured.size)
    )
    return best, Outcome(
        "max_drop",
        judge.limit,
        final.drop.points,
        losses.blocked,
        curve,
        final.drop,
        final.fidelity,
    )


def _bisect(conversion: Conversion, start: Allocation, judge: _Judge, best: Attempt) -> Attempt:
    """Each size gets the allocator's plan for it."""
    layers, budget = find_layers(conversion.job.graph), start.budget
    least = budget.spent(extreme_plan(start.choices, budget, widest=False))
    failing, passing = least, budget.spent(best.choices.plan)
    for step in range(_HALVINGS + 1):
        if step == _HALVINGS and failing > least:
            break
        size = math.isqrt(failing * passing) if step < _HALVINGS else least
        choices = allocate(layers, start.choices, replace(budget, limit=size), start.losses)
        if choices.plan == best.choices.plan:
            passing = budget.spent(choices.plan)
        elif judge.measured(choices.plan) or (tried := judge.attempt(choices)).misses:
            failing = size
        else:
            best, passing = tried, budget.spent(choices.plan)
    return best
