"""What became of a budget."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from onnxq.graph.layers import find_layers
from onnxq.job import Job
from onnxq.plan.allocator import Allocation, allocate, extreme_plan
from onnxq.plan.budget import Budget, Kind, average_bits, stored_weights
from onnxq.spec.model import QuantizedModel
from onnxq.spec.plan import Plan
from onnxq.verify.fidelity import Fidelity
from onnxq.verify.limits import Drop

_CURVE_POINTS = 12


@dataclass(frozen=True)
class CurvePoint:
    """One plan on the curve of size against error."""

    megabytes: float  # measured for a model that was built, and otherwise estimated
    average_bits: float
    error: float  # predicted, from the widths that were open; only its ratios mean something
    drop: float | None = None  # measured on the evaluation data, under `max_drop`
    bitops: int | None = None  # under a budget of them
    chosen: bool = False  # the model that was delivered


@dataclass(frozen=True)
class Outcome:
    kind: Kind | Literal["max_drop"]
    asked: float  # bits per weight, bytes, bit operations or points
    reached: float
    blocked: Mapping[str, str]  # the layers measured forward, and the op with no gradient rule
    curve: tuple[CurvePoint, ...]
    drop: Drop | None = None
    evaluated: Fidelity | None = None  # the delivered model on the evaluation data


def outcome_of(job: Job, allocation: Allocation, final: QuantizedModel, size: int) -> Outcome:
    """For a model of `size` bytes, built on the allocation's choices."""
    budget, plan = allocation.budget, allocation.choices.plan
    layers, start = find_layers(job.graph), job.choices
    sizes = Budget("size", 0, stored_weights(find_layers(final.lowered.graph), start.plan), ())
    ends = [budget.spent(extreme_plan(start, budget, widest)) for widest in (False, True)]
    plans = [
        allocate(layers, start, replace(budget, limit=round(limit)), allocation.losses).plan
        for limit in np.geomspace(max(ends[0], 1), max(ends[1], 1), _CURVE_POINTS)
    ]
    points = {
        point_of(job, allocation, other, size + sizes.spent(other) - sizes.spent(plan))
        for other in plans
    }
    chosen = point_of(job, allocation, plan, size)
    curve = [*(points - {chosen}), replace(chosen, chosen=True)]
    curve.sort(key=lambda point: (point.megabytes, point.error))
    unit = sum(budget.counts.values()) if budget.kind == "average_bits" else 0
    spent = size if budget.kind == "size" else budget.spent(plan)
    asked, reached = (round(n / unit, 4) if unit else n for n in (budget.limit, spent))
    return Outcome(budget.kind, asked, reached, allocation.losses.blocked, tuple(curve))


def point_of(job: Job, allocation: Allocation, plan: Plan, size: int) -> CurvePoint:
    budget = allocation.budget
    return CurvePoint(
        size / 1e6,
        average_bits(find_layers(job.graph), plan),
        allocation.losses.total(plan),
        bitops=budget.spent(plan) if budget.kind == "bitops" else None,
    )
