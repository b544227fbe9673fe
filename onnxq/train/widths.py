"""Real-valued widths under a budget: their cost, their steps, and their rounding."""

from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from onnxq.graph.interface import Array
from onnxq.plan.allocator import Losses
from onnxq.plan.budget import Budget
from onnxq.spec.plan import Plan, mean_bits

# Training makes up for much of the weights' rounding, which is the same in every sample, and for
# none of an input's. So a search counts only this share of what narrow weights lose.
LASTING_SHARE = 0.5
_HALVINGS = 40
_PRICE_REACH = 1e6  # how far the price is sought, to either side of the gradients' own size


class SearchedWidth(NamedTuple):
    """One width that is searched."""

    layer: str
    side: str  # "weight_bits" or "input_bits"


class Between(NamedTuple):
    """The width (1 − share) × lower + share × upper."""

    lower: int
    upper: int
    share: float


def between(width: float, allowed: tuple[int, ...]) -> Between:
    """The two neighbouring allowed widths. At the widest, they are it and the one below."""
    above = min(bisect_right(allowed, width), len(allowed) - 1)
    lower, upper = allowed[above - 1], allowed[above]
    return Between(lower, upper, (width - lower) / (upper - lower))


@dataclass(frozen=True)
class SearchSpace:
    """Widths are an array with one value for each dial. All other widths stay as in `plan`."""

    dials: tuple[SearchedWidth, ...]
    plan: Plan
    budget: Budget
    lasting_share: float = 1.0  # of the loss that narrow weights cause, beside narrow inputs

    def allowed(self, dial: SearchedWidth) -> tuple[int, ...]:
        return self.budget.widths if dial.side == "weight_bits" else self.budget.input_widths

    def start(self) -> Array:
        return np.array([self._planned(dial) for dial in self.dials], np.float64)

    def named(self, widths: Array) -> dict[SearchedWidth, float]:
        return dict(zip(self.dials, widths.tolist(), strict=True))

    def cost(self, widths: Array) -> float:
        named = self.named(widths)
        costs = (self.budget.cost(name, *self._both(name, named)) for name in self.budget.counts)
        return self.budget.overhead + sum(costs)

    def bit_costs(self, widths: Array) -> Array:
        """What one more bit would cost at each dial, up to a common factor."""
        named, costs = self.named(widths), []
        for name, side in self.dials:
            weight_bits, input_bits = self._both(name, named)
            other = input_bits if side == "weight_bits" else weight_bits
            costs.append(self.budget.counts[name] * (other if self.budget.kind == "bitops" else 1))
        return np.maximum(np.array(costs, np.float64), 1)

    def moved(self, widths: Array, mean: Array, size: Array, rate: float) -> Array:
        """One step down loss + price × cost, at the least price that keeps the budget.

        That is the step for the penalty κ × max(cost − budget, 0) with κ large enough, so κ needs
        no tuning. `mean` and `size` are the moments of the loss's gradient.
        """
        shares = np.where([d.side == "weight_bits" for d in self.dials], self.lasting_share, 1)
        mean, size = shares * mean, shares * size
        costs, free = self.bit_costs(widths), size > 0
        narrowest, widest = ([self.allowed(dial)[end] for dial in self.dials] for end in (0, -1))

        def at(price: float) -> Array:
            uphill = (mean + price * costs) / np.where(free, size + price * costs, 1)
            return np.clip(widths - rate * uphill * free, narrowest, widest)

        if not free.any() or self.cost(at(0)) <= self.budget.limit:
            return at(0)
        low, high = size.sum() / costs.sum() * np.array([1 / _PRICE_REACH, _PRICE_REACH])
        for _ in range(_HALVINGS):
            middle = np.sqrt(low * high)
            low, high = (
                (low, middle) if self.cost(at(middle)) <= self.budget.limit else (middle, high)
            )
        return at(high)

    def rounding_losses(self, widths: Array, measured: Losses) -> Losses:
        """What the allocator needs to round the widths.

        Where the search has settled, one more bit gains each dial just what it costs, and each bit
        divides a quantizer's noise by four. A blend has less noise than its width suggests, so many
        settle near a half. The losses that were `measured` before training decide those: the result
        is the geometric mean of the two estimates.
        """
        sides: dict[str, dict[str, dict[int, float]]] = {"weight_bits": {}, "input_bits": {}}
        for dial, width, cost in zip(self.dials, widths, self.bit_costs(widths), strict=True):
            known = (measured.weights if dial.side == "weight_bits" else measured.inputs)[
                dial.layer
            ]
            sides[dial.side][dial.layer] = {
                bits: np.sqrt(cost * 4 ** (width - bits) * max(known[bits], 0))
                for bits in self.allowed(dial)
            }
        return replace(measured, weights=sides["weight_bits"], inputs=sides["input_bits"])

    def by_layer(self, widths: Array) -> dict[str, dict[str, float]]:
        layers: dict[str, dict[str, float]] = {}
        for (name, side), width in self.named(widths).items():
            layers.setdefault(name, {})[side] = width
        return {name: layers[name] for name in self.plan if name in layers}

    def _both(self, name: str, named: Mapping[SearchedWidth, float]) -> list[float]:
        dials = (SearchedWidth(name, "weight_bits"), SearchedWidth(name, "input_bits"))
        return [named[dial] if dial in named else self._planned(dial) for dial in dials]

    def _planned(self, dial: SearchedWidth) -> float:
        return mean_bits(getattr(self.plan[dial.layer], dial.side))
