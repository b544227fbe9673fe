"""The widths with the least loss within a budget."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from onnxq.graph.interface import Array
from onnxq.graph.layers import Layer
from onnxq.precision.budget import Budget, keepers
from onnxq.precision.defaults import Choices
from onnxq.precision.knapsack import Menu, best_picks
from onnxq.scheme.plan import LayerPlan, Plan

ByWidth = Mapping[int, float]


@dataclass(frozen=True)
class Bands:
    """A layer's channels, in bands of falling sensitivity."""

    band: Array  # of each channel, from 0
    shares: Array  # each channel's part of the layer's loss

    def between(self, low: int, high: int) -> list[tuple[int, ...]]:
        """Widths by channel, with ever more bands at the higher one."""
        cuts = range(1, self.band.max() + 1)
        return [tuple(np.where(self.band < cut, high, low).tolist()) for cut in cuts]


@dataclass(frozen=True)
class Losses:
    """The noise that each width would add to the outputs, in the units of a gain.

    Only what is open to choice is listed. The losses of several layers are taken to add up.
    """

    weights: Mapping[str, ByWidth]
    inputs: Mapping[str, ByWidth]
    blocked: Mapping[str, str]  # the layers with no gradient, and the op in the way
    bands: Mapping[str, Bands] = field(default_factory=dict)  # the layers that may mix two widths

    def of(self, name: str, entry: LayerPlan) -> float:
        if isinstance(entry.weight_bits, tuple) and name in self.bands:
            losses = list(map(self.weights[name].__getitem__, entry.weight_bits))
            return float(self.bands[name].shares @ losses)
        sides = ((self.weights, entry.weight_bits), (self.inputs, entry.input_bits))
        return sum(
            side[name][bits] for side, bits in sides if name in side and isinstance(bits, int)
        )

    def discounted(self, share: float) -> "Losses":
        """With this share of the weights' losses."""
        weights = {n: {b: share * x for b, x in own.items()} for n, own in self.weights.items()}
        return replace(self, weights=weights)

    def total(self, plan: Plan) -> float:
        return sum(self.of(name, entry) for name, entry in plan.items())


def allocate(
    layers: Mapping[str, Layer], choices: Choices, budget: Budget, losses: Losses
) -> Choices:
    """Exactly the best plan, or the cheapest where none fits. Its widths are then closed."""
    plan = dict(choices.plan)
    offers = [
        _offers(group, choices, budget, losses.bands.get(group[0]))
        for group in _groups(layers, choices, budget)
    ]
    menus = [
        Menu(
            np.array([sum(budget.entry_cost(*item) for item in part.items()) for part in parts]),
            np.array([losses.total(part) for part in parts], np.float64),
        )
        for parts in offers
    ]
    for parts, pick in zip(offers, best_picks(menus, budget.limit - budget.overhead), strict=True):
        plan |= parts[pick]
    return replace(choices, plan=plan, open_weights=frozenset(), open_inputs=frozenset())


def extreme_plan(choices: Choices, budget: Budget, widest: bool) -> Plan:
    """Every open width at its widest, or at its narrowest."""
    return {name: _offers([name], choices, budget)[-widest][name] for name in choices.plan}


def _groups(layers: Mapping[str, Layer], choices: Choices, budget: Budget) -> list[list[str]]:
    """Layers that store one copy of their weights get one width, or there would be two copies."""
    if budget.kind == "bitops":
        return [[name] for name in layers]
    groups = defaultdict(list)
    for name, keeper in keepers(layers, choices.plan).items():
        groups[keeper].append(name)
    return list(groups.values())


def _offers(
    group: list[str], choices: Choices, budget: Budget, bands: Bands | None = None
) -> list[Plan]:
    """The entries that the group may get. Without bands, from the narrowest to the widest."""
    plan, first = choices.plan, group[0]
    weights = [plan[first].weight_bits]
    if choices.open_weights >= set(group):
        mixed = [bits for pair in pairwise(budget.widths) if bands for bits in bands.between(*pair)]
        weights = [*budget.widths, *mixed]
    inputs = budget.input_widths if first in choices.open_inputs else ()
    return [
        {
            name: replace(plan[name], weight_bits=bits, input_bits=read or plan[name].input_bits)
            for name in group
        }
        for bits in weights
        for read in inputs or [0]
    ]
