"""The smallest model that stays within a drop. Nothing is fitted to the evaluation data."""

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
_BUILDS = 4  # of narrow models
_CLOSE = 1.03  # sizes within this factor are not worth another build
_LEAST_STEP = 0.15  # of the range of sizes that is left, since a few samples make a drop uneven
_TINY = 1e-30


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
        self._evaluation = Evaluation(job.source, data, job.evaluation.specs, self._metric)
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
        best = _search(replace(job, choices=opened), budget, losses, trials, best)

    allocation = Allocation(best.choices, budget, losses)
    by_size = sorted(trials.record, key=lambda measured: measured.size)
    curve = tuple(allocation.point(job, one.plan, one.size, one.drop.points) for one in by_size)
    final = next(one for one in trials.record if one.plan == best.choices.plan)
    figures = trials.limit, final.drop.points, losses.blocked, curve, final.drop, final.fidelity
    selection = select(job, best, Outcome("max_drop", *figures))
    notes = [_SAME_DATA] if _same(options.data, options.eval) else []
    notes += [trials.doubt] if trials.doubt not in ("", job.seen.doubt) else []
    return replace(selection, notes=[*notes, *selection.notes])


@dataclass(frozen=True)
class _Point:
    size: int  # as the budget counts it
    loss: float  # predicted
    drop: float = math.nan  # measured, unless the model was not built or failed for another reason


def _search(job: Job, budget: Budget, losses: Losses, trials: _Trials, best: Attempt) -> Attempt:
    """Each size gets the allocator's plan for it."""

    def point(plan: Plan) -> _Point:
        drops = (one.drop.points for one in trials.record if one.plan == plan)
        return _Point(budget.spent(plan), max(losses.total(plan), _TINY), next(drops, math.nan))

    least = failing = point(extreme_plan(job.choices, budget, widest=False))
    widest = passing = point(best.choices.plan)
    last = len(trials.record) + _BUILDS
    while len(trials.record) < last and passing.size > failing.size * _CLOSE:
        size = _next_size(failing, passing, widest if failing is least else failing, trials.limit)
        ending = len(trials.record) == last - 1 or size <= least.size * _CLOSE
        if ending and failing is least and passing.drop <= trials.limit / 2:
            size = least.size  # nothing has failed, or come near to it
        choices = allocate(job, budget, losses, size)
        known = any(measured.plan == choices.plan for measured in trials.record)
        if choices.plan == best.choices.plan:
            passing = replace(passing, size=min(size, budget.spent(choices.plan)))
        elif known or (tried := trials.attempt(choices)).misses:
            failing = replace(point(choices.plan), size=size)
        else:
            best, passing = tried, point(choices.plan)
    return best


def _next_size(failing: _Point, passing: _Point, other: _Point, limit: float) -> int:
    """Where the drop should reach the limit, or else halfway.

    The drop is taken to be linear in the loss, from `passing` to `other`, and the loss to be a
    power of the size.
    """
    share = 0.5
    slope = (other.drop - passing.drop) / (other.loss - passing.loss or math.nan)
    if slope > 0 and failing.loss > passing.loss and not failing.drop <= limit:
        loss = passing.loss + max(limit - passing.drop, 0) / slope
        share = math.log(loss / passing.loss) / math.log(failing.loss / passing.loss)
    share = min(max(share, _LEAST_STEP), 1 - _LEAST_STEP)
    return int(passing.size * (failing.size / passing.size) ** share)


def _same(one: object, other: object) -> bool:
    if isinstance(one, str | os.PathLike) and isinstance(other, str | os.PathLike):
        return Path(one).samefile(other)
    return one is other
