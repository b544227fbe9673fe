"""The smallest model that stays within a drop. The evaluation data only passes or fails models."""

import math
import os
from dataclasses import dataclass, replace
from pathlib import Path

from onnxq.calibrate import open_samples
from onnxq.calibrate.plausibility import plausible
from onnxq.job import Job
from onnxq.options.commands import QuantizeOptions
from onnxq.plan.budget import Allocation, Budget, Losses, Outcome, allocate, extreme_plan
from onnxq.plan.fallback import with_fallback
from onnxq.plan.judge import Attempt, Build, Selection, attempt, collapse_of, select
from onnxq.plan.losses import estimate_losses
from onnxq.plan.within_budget import budget_for, may_mix_widths, rounded_up
from onnxq.spec.plan import FLOAT, Choices, Plan
from onnxq.verify.compare import Evaluation, Subject
from onnxq.verify.fidelity import Fidelity
from onnxq.verify.limits import SLACK, UNKNOWN_GAP_DB, Drop, Miss, check_labels_judge, drop_of
from onnxq.verify.output_error import worst
from onnxq.verify.scorer import Scorer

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

    def __init__(self, job: Job, build: Build, options: QuantizeOptions) -> None:
        self._job, self._build, self._metric = job, build, Scorer.of(options)
        original = job.original
        data = open_samples(
            options.eval, options, [original.proto], runnable=original, near=[original.path]
        )
        data = plausible(data, original, job.graph, options)
        self.doubt = data.doubt
        self._evaluation = Evaluation(job.source, data, job.specs, self._metric)
        self.limit: float = options.require("max_drop")
        self.record: list[_Measured] = []
        if self._metric is None:  # what cannot be measured is refused before anything is built
            preview = replace(self._evaluation, data=data.shuffled(0).take(_PREVIEW))
            self._measure(job.source, preview)

    def attempt(self, choices: Choices) -> Attempt:
        tried = attempt(self._job, self._build, choices)
        with self._job.trial(tried.model) as written:
            fidelity, drop = self._measure(written, self._evaluation)
        self.record.append(_Measured(choices.plan, written.bytes, fidelity, drop))
        faults = list(fidelity.faults)
        if self._metric is None:  # top-1 sees only the first output
            others = [part for part in tried.parts if part.tensor != tried.parts[0].tensor]
            faults += collapse_of(worst(others), choices.plan)
        if not drop.points <= self.limit + SLACK:  # NaN fails too
            least = min(measured.drop.points for measured in self.record)
            faults.append(
                f"No model stays within a {drop.direction} of {self.limit:g} in {drop.measure}. "
                f"The nearest that can be met is --max-drop {rounded_up(least)}."
            )
        return replace(tried, misses=(*tried.misses, *(Miss(f, UNKNOWN_GAP_DB) for f in faults)))

    def _measure(self, written: Subject, evaluation: Evaluation) -> tuple[Fidelity, Drop]:
        fidelity = evaluation.fidelity(written)
        check_labels_judge(fidelity)
        return fidelity, drop_of(fidelity)


def smallest_within(job: Job, build: Build, options: QuantizeOptions) -> Selection:
    """The strategy for --max-drop."""
    trials, start, budget = _Trials(job, build, options), job.choices, budget_for(job, options)
    widest = replace(start, plan=extreme_plan(start, budget, widest=True))
    if options.bit_choices:  # float is not among them
        widest = replace(widest, open_weights=frozenset())
    best = with_fallback(job, widest, trials.attempt)
    losses = estimate_losses(job, budget, mixed=may_mix_widths(job, options))
    in_float = any(best.choices.plan[name].weight_bits == FLOAT for name in start.open_weights)
    if not best.misses and not in_float:
        # The arithmetic that the widest model needed stays.
        opened = replace(best.choices, open_weights=start.open_weights)
        best = _bisect(replace(job, choices=opened), budget, losses, trials, best)

    allocation = Allocation(best.choices, budget, losses)
    by_size = sorted(trials.record, key=lambda measured: measured.size)
    curve = tuple(allocation.point(job, one.plan, one.size, one.drop.points) for one in by_size)
    final = next(one for one in trials.record if one.plan == best.choices.plan)
    figures = trials.limit, final.drop.points, losses.blocked, curve, final.drop, final.fidelity
    selection = select(job, best, Outcome("max_drop", *figures))
    notes = [_SAME_DATA] if _same(options.data, options.eval) else []
    notes += [trials.doubt] if trials.doubt not in ("", job.seen.doubt) else []
    return replace(selection, notes=[*notes, *selection.notes])


def _bisect(job: Job, budget: Budget, losses: Losses, trials: _Trials, best: Attempt) -> Attempt:
    """Each size gets the allocator's plan for it."""
    least = budget.spent(extreme_plan(job.choices, budget, widest=False))
    failing, passing = least, budget.spent(best.choices.plan)
    for step in range(_HALVINGS + 1):
        if step == _HALVINGS and failing > least:
            break
        size = math.isqrt(failing * passing) if step < _HALVINGS else least
        choices = allocate(job, budget, losses, size)
        known = any(measured.plan == choices.plan for measured in trials.record)
        if choices.plan == best.choices.plan:
            passing = budget.spent(choices.plan)
        elif known or (tried := trials.attempt(choices)).misses:
            failing = size
        else:
            best, passing = tried, budget.spent(choices.plan)
    return best


def _same(one: object, other: object) -> bool:
    if isinstance(one, str | os.PathLike) and isinstance(other, str | os.PathLike):
        return Path(one).samefile(other)
    return one is other
