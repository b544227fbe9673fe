"""Real-valued bit widths under a budget: where they start, how they move, and how they round."""

from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from onnxq.graph.interface import Array
from onnxq.job import Job
from onnxq.plan.budget import Allocation, Budget, ByWidth, Losses, allocate
from onnxq.plan.defaults import complete_plan
from onnxq.spec.plan import FLOAT, Plan, mean_bits

WEIGHTS, INPUT = "weight_bits", "input_bits"  # the sides of a layer, as a plan names them
_HALVINGS = 40
_PRICE_REACH = 1e6  # how far the price is sought, to either side of the losses' own size


def between(width: float, allowed: tuple[int, ...]) -> tuple[int, int, float]:
    """The two neighbouring allowed bit widths, and the share of the way from lower to upper."""
    above = min(bisect_right(allowed, width), len(allowed) - 1)  # the widest is an upper one
    lower, upper = allowed[above - 1], allowed[above]
    return lower, upper, (width - lower) / (upper - lower)


@dataclass(frozen=True)
class SearchSpace:
    """`widths` is always an array with a value for each of `searched`. The rest is as in `plan`."""

    searched: tuple[tuple[str, str], ...]  # each a layer and one of its sides
    plan: Plan
    budget: Budget

    @classmethod
    def of(cls, job: Job, plan: Plan, budget: Budget) -> Self:
        """All that the user left open."""
        sides = {
            WEIGHTS: job.choices.open_weights if len(budget.widths) > 1 else (),
            INPUT: job.choices.open_inputs if len(budget.input_widths) > 1 else (),
        }
        return cls(tuple((n, s) for n in job.layers for s in sides if n in sides[s]), plan, budget)

    def layers(self, side: str) -> list[str]:
        return [name for name, own in self.searched if own == side]

    def allowed(self, side: str) -> tuple[int, ...]:
        return self.budget.widths if side == WEIGHTS else self.budget.input_widths

    def widths_in(self, plan: Plan) -> Array:
        return np.array([mean_bits(getattr(plan[n], side)) for n, side in self.searched], float)

    def by_layer(self, widths: Array) -> dict[str, dict[str, float]]:
        layers: dict[str, dict[str, float]] = {}
        for (name, side), width in zip(self.searched, widths.tolist(), strict=True):
            layers.setdefault(name, {})[side] = width
        return {name: layers[name] for name in self.plan if name in layers}

    def cost(self, widths: Array) -> float:
        found = self.by_layer(widths)
        costs = (self.budget.cost(name, *self._both(name, found)) for name in self.budget.counts)
        return self.budget.overhead + sum(costs)

    def bit_costs(self, widths: Array) -> Array:
        """What one more bit would cost for each, up to a common factor."""
        found, costs = self.by_layer(widths), []
        for name, side in self.searched:
            weight_bits, input_bits = self._both(name, found)
            other = input_bits if side == WEIGHTS else weight_bits
            costs.append(self.budget.counts[name] * (other if self.budget.kind == "bitops" else 1))
        return np.maximum(np.array(costs, np.float64), 1)

    def moved(self, widths: Array, noises: Array, reach: float) -> Array:
        """Up to `reach` bits nearer to the least loss + price × cost, at the least price that fits.

        The loss is Σ noise × 4^-width, since each bit halves a quantizer's step.
        """
        gains, free = noises * 4**-widths / self.bit_costs(widths), noises > 0
        narrowest, widest = ([self.allowed(s)[end] for _, s in self.searched] for end in (0, -1))
        if not free.any():
            return widths

        def at(price: float) -> Array:
            wanted = np.log2(np.where(free, gains / price, 1)) / 2
            return np.clip(widths + np.clip(wanted, -reach, reach), narrowest, widest)

        low, high = gains[free].min() / _PRICE_REACH, gains.max() * _PRICE_REACH
        for _ in range(_HALVINGS):
            middle = np.sqrt(low * high)
            fits = self.cost(at(middle)) <= self.budget.limit
            low, high = (low, middle) if fits else (middle, high)
        return at(high)

    def implied_losses(self, widths: Array) -> dict[str, dict[str, ByWidth]]:
        """By side and layer, those at which one more bit would gain just what it costs."""
        sides: dict[str, dict[str, ByWidth]] = {WEIGHTS: {}, INPUT: {}}
        costs = self.bit_costs(widths)
        for (name, side), width, cost in zip(self.searched, widths, costs, strict=True):
            sides[side][name] = {bits: cost * 4 ** (width - bits) for bits in self.allowed(side)}
        return sides

    def rounding_losses(self, widths: Array, measured: Losses, trust: float) -> Losses:
        """What the allocator needs to round the bit widths.

        The search saw the trained model, but only as noise. The losses that were `measured` before
        training come from real roundings, at each width. The result is a geometric mean of both, in
        which the search has the weight `trust`.
        """
        implied = self.implied_losses(widths)
        weights, inputs = (
            {
                name: {b: x**trust * max(known[name][b], 0) ** (1 - trust) for b, x in by.items()}
                for name, by in implied[side].items()
            }
            for side, known in ((WEIGHTS, measured.weights), (INPUT, measured.inputs))
        )
        return replace(measured, weights=weights, inputs=inputs)

    def _both(self, name: str, found: Mapping[str, Mapping[str, float]]) -> list[float]:
        own, entry = found.get(name, {}), self.plan[name]
        return [own.get(side) or mean_bits(getattr(entry, side)) for side in (WEIGHTS, INPUT)]


def with_open_widths(job: Job) -> Job:
    """The job, with the widths open that would be so without its plan. Floats stay."""
    plan, bits = job.choices.plan, job.options.activation_bits
    usual = complete_plan(job.graph, job.shapes, job.scheme, activation_bits=bits)
    weights = frozenset(n for n in usual.open_weights if plan[n].weight_bits != FLOAT)
    inputs = frozenset(n for n in usual.open_inputs if plan[n].integer and not plan[n].wide)
    return replace(job, choices=replace(job.choices, open_weights=weights, open_inputs=inputs))


def nearest_to_plan(job: Job, allocation: Allocation) -> Allocation:
    """The job's own widths, all raised or lowered alike until they just meet the budget."""
    space = SearchSpace.of(job, job.choices.plan, allocation.budget)
    implied = space.implied_losses(space.widths_in(space.plan))
    losses = Losses(implied[WEIGHTS], implied[INPUT], {})
    return replace(allocation, choices=allocate(job, space.budget, losses))
