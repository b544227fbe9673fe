"""Budgets: what each layer's bits cost, and the widths with the least loss within a limit."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise, product
from typing import Literal

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.backends.onnx.blocks import block_bytes
from onnxq.backends.onnx.packing import UNPACK_BYTES
from onnxq.graph.edit import all_nodes, constant
from onnxq.graph.interface import Array
from onnxq.graph.layers import Layer, find_layers, is_bulky
from onnxq.graph.ops import op_of
from onnxq.job import Job
from onnxq.plan.blocks import usual_block_size
from onnxq.spec.plan import FLOAT, Choices, LayerPlan, Plan, WeightBits, mean_bits, widths_used
from onnxq.verify.fidelity import Fidelity
from onnxq.verify.limits import Drop

Kind = Literal["average_bits", "size", "bitops"]
ByWidth = Mapping[int, float]

_HALVINGS = 64  # of the range of prices


@dataclass(frozen=True)
class Budget:
    """Costs are weight bits in all, bytes, or bit operations, according to `kind`."""

    kind: Kind
    limit: int
    counts: Mapping[str, int]  # each layer's MACs for bit operations, and otherwise its weights
    widths: tuple[int, ...]  # that open weights may get, in rising order
    input_widths: tuple[int, ...] = ()  # and open inputs; only bit operations depend on them
    overhead: int = 0  # the bytes of a file that are not weights
    block_widths: tuple[int, ...] = ()  # in place of `widths`, for block-wise layers
    block_size: int | None = None  # if the user gave one
    padded_rows: Mapping[str, int] = field(default_factory=dict)  # see `block_bytes`

    def with_bits(self, entry: LayerPlan, bits: WeightBits | None) -> LayerPlan:
        """Blocks of the usual size for their width get the usual size for the new one."""
        own, size = entry.weight_bits, entry.block_size
        if isinstance(own, int) and isinstance(bits, int) and size == usual_block_size(own):
            size = self.block_size or usual_block_size(bits)
        return replace(entry, weight_bits=bits, block_size=size)

    def cost(self, name: str, weight_bits: float, input_bits: float) -> float:
        """One layer's cost. It is linear in each width, but for the nodes that unpack weights."""
        bits = self.counts[name] * weight_bits
        if self.kind != "size":
            return bits * input_bits if self.kind == "bitops" else bits
        plain = self.counts[name]  # where packing would save nothing, weights stay int8
        return min(bits / 8 + UNPACK_BYTES, plain) if bits / 8 < plain else bits / 8

    def entry_cost(self, name: str, entry: LayerPlan) -> int:
        """Float counts as 32 bits."""
        bits = entry.weight_bits
        exact = self.cost(name, mean_bits(bits), mean_bits(entry.input_bits))
        if self.kind == "size" and entry.block_size and isinstance(bits, int) and exact:
            row = self.padded_rows.get(name, 0)
            exact = block_bytes(self.counts[name], bits, entry.block_size, row)
        if self.kind == "size" and (mixed := len(widths_used(bits))) > 1:
            # More nodes, and a mask or two bytes for each channel's place.
            places = 2 * len(bits) if isinstance(bits, tuple) else self.counts[name] / 8
            exact = min(exact + places + UNPACK_BYTES * mixed, self.counts[name])
        return math.ceil(round(exact, 4))

    def spent(self, plan: Plan) -> int:
        return self.overhead + sum(self.entry_cost(name, plan[name]) for name in self.counts)


def keepers(layers: Mapping[str, Layer], plan: Plan) -> dict[str, str]:
    """For each layer, the first one with the same weights at the same bits: one copy is stored."""
    first: dict[object, str] = {}
    found = {}
    for name, layer in layers.items():
        bits = plan[name].weight_bits
        size = plan[name].block_size
        layout = layer.layout if size or isinstance(bits, tuple) else None
        found[name] = first.setdefault((layer.weight_tensor.name, layout, bits, size), name)
    return found


def stored_weights(layers: Mapping[str, Layer], plan: Plan) -> dict[str, int]:
    """How many weights each layer stores: none, where an earlier one keeps the copy."""
    return {
        name: layers[name].weight.size if keeper == name else 0
        for name, keeper in keepers(layers, plan).items()
    }


def average_bits(layers: Mapping[str, Layer], plan: Plan, others: Collection[Array] = ()) -> float:
    """Of the layers' weights, and of `others` at their own width."""
    counts = stored_weights(layers, plan)
    bits = sum(count * mean_bits(plan[name].weight_bits) for name, count in counts.items())
    bits += 8 * sum(values.nbytes for values in others)
    return bits / (sum(counts.values()) + sum(values.size for values in others))


def stored_average_bits(graph: gs.Graph, plan: Plan) -> float:
    """Of every weight that the file stores, with the large float tensors that are no layer."""
    layers = find_layers(graph)
    planned = {(layer.node.name, layer.slot) for layer in layers.values()}
    counted = {n.weight_tensor.name for n in layers.values() if plan[n.name].weight_bits == FLOAT}
    others = {
        tensor.name: values
        for node in all_nodes(graph)
        for slot, tensor in enumerate(node.inputs)
        if (values := constant(tensor)) is not None
        and values.dtype.kind == "f"
        and is_bulky(values)
        and not op_of(node).exact
        and (node.name, slot) not in planned
        and tensor.name not in counted
    }
    # Some ops, such as LinearRegressor, hold their weights in attributes.
    attributes = (value for node in all_nodes(graph) for value in node.attrs.values())
    held = (v.values if isinstance(v, gs.Constant) else v for v in attributes)
    arrays = (np.asarray(v) for v in held if isinstance(v, np.ndarray | list))
    floats = (v.astype(np.float32) for v in arrays if v.dtype.kind == "f")
    listed = [values for values in floats if is_bulky(values, flat_too=True)]
    return average_bits(layers, plan, [*others.values(), *listed])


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
    """The noise that each width would add to the outputs, weighted by the Fisher information.

    Only what is open to choice is listed. The losses of several layers are taken to add up.
    """

    weights: Mapping[str, ByWidth]
    inputs: Mapping[str, ByWidth]
    blocked: Mapping[str, str]  # the layers with no gradient, and the op in the way
    bands: Mapping[str, Bands] = field(default_factory=dict)  # the layers that may mix two widths

    def total(self, plan: Plan) -> float:
        return sum(self._of(name, entry) for name, entry in plan.items())

    def _of(self, name: str, entry: LayerPlan) -> float:
        weights, inputs = self.weights.get(name, {}), self.inputs.get(name, {})
        bits, read = entry.weight_bits, entry.input_bits
        loss = inputs[read] if inputs and isinstance(read, int) else 0.0
        if weights and isinstance(bits, tuple):
            shares = self.bands[name].shares if name in self.bands else None
            return loss + float(np.average([weights[width] for width in bits], weights=shares))
        return loss + (weights[bits] if weights and isinstance(bits, int) else 0.0)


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


@dataclass(frozen=True)
class Allocation:
    choices: Choices
    budget: Budget
    losses: Losses

    def point(self, job: Job, plan: Plan, size: int, drop: float | None = None) -> CurvePoint:
        """Where a plan of `size` bytes lies on the curve."""
        bitops = self.budget.spent(plan) if self.budget.kind == "bitops" else None
        bits, chosen = average_bits(job.layers, plan), plan == self.choices.plan
        return CurvePoint(size / 1e6, bits, self.losses.total(plan), drop, bitops, chosen)


def allocate(job: Job, budget: Budget, losses: Losses, limit: int | None = None) -> Choices:
    """Exactly the best plan, or the cheapest where none fits. Its widths are then closed.

    A `limit` stands in for the budget's own.
    """
    (plan,) = plans_within(job, budget, losses, [limit or budget.limit])
    return replace(job.choices, plan=plan, open_weights=frozenset(), open_inputs=frozenset())


def plans_within(
    job: Job, budget: Budget, losses: Losses, limits: Sequence[int], exact: bool = True
) -> Iterator[Plan]:
    """The best plan for each limit, or unless `exact` one that is nearly as good."""
    choices, plan = job.choices, job.choices.plan
    # Layers that store one copy of their weights get one width, or there would be two copies.
    groups = defaultdict(list)
    for name, keeper in keepers(job.layers, plan).items():
        groups[name if budget.kind == "bitops" else keeper].append(name)
    offers = [_offers(group, choices, budget, losses.bands.get(n)) for n, group in groups.items()]
    menus = [
        Menu(
            np.array([sum(budget.entry_cost(*item) for item in part.items()) for part in parts]),
            np.array([losses.total(part) for part in parts], np.float64),
        )
        for parts in offers
    ]
    for limit in limits:
        picked = zip(offers, best_picks(menus, limit - budget.overhead, exact), strict=True)
        yield {**plan, **{name: entry for parts, i in picked for name, entry in parts[i].items()}}


def extreme_plan(choices: Choices, budget: Budget, widest: bool) -> Plan:
    """Every open width at its widest, or at its narrowest."""
    return {name: _offers([name], choices, budget, None)[-widest][name] for name in choices.plan}


def _offers(group: list[str], choices: Choices, budget: Budget, bands: Bands | None) -> list[Plan]:
    """The entries that the group may get. Without bands, from the narrowest to the widest."""
    plan, first = choices.plan, group[0]
    weights = [plan[first].weight_bits]
    if choices.open_weights >= set(group) and plan[first].block_size:
        weights = [*budget.block_widths]
    elif choices.open_weights >= set(group):
        mixed = [bits for pair in pairwise(budget.widths) if bands for bits in bands.between(*pair)]
        weights = [*budget.widths, *mixed]
    inputs = budget.input_widths if first in choices.open_inputs else ()
    return [
        {
            n: replace(budget.with_bits(plan[n], bits), input_bits=read or plan[n].input_bits)
            for n in group
        }
        for bits, read in product(weights, inputs or [0])
    ]


@dataclass(frozen=True)
class Menu:
    costs: Array  # int64
    losses: Array  # float64


def best_picks(menus: Sequence[Menu], limit: int, exact: bool = True) -> list[int]:
    """The index of each menu's option. Where nothing fits the limit, the cheapest ones.

    This is the multiple-choice knapsack. It is solved exactly, with costs as whole numbers: a
    solver's tolerances would let a plan pass a limit of billions by a little.
    """
    limit = max(limit, sum(int(menu.costs.min()) for menu in menus))
    best = [int(np.lexsort((menu.costs, menu.losses))[0]) for menu in menus]
    if _total(menus, best)[0] <= limit:
        return best
    price, picks = _price(menus, limit)
    start = _topped_up(menus, picks, limit)
    if not exact:
        return start
    # At any price, loss = bound + Σ regrets + price × what is left unspent. So nothing with more
    # regret than the gap between that bound and a known answer can beat that answer.
    priced = [menu.losses + price * menu.costs for menu in menus]
    least = sum(float(values.min()) for values in priced)
    gap = _total(menus, start)[1] - (least - price * limit) + 1e-12 * abs(least)
    return _search(menus, [values - values.min() for values in priced], gap, limit)


def _search(menus: Sequence[Menu], regrets: Sequence[Array], gap: float, limit: int) -> list[int]:
    """Menu by menu, keep the partial answers that no other beats in both cost and loss."""
    allowed = [np.flatnonzero(regret <= gap) for regret in regrets]
    reserved = sum(int(menu.costs[a].min()) for menu, a in zip(menus, allowed, strict=True))
    cost, loss, regret = np.zeros(1, np.int64), np.zeros(1), np.zeros(1)
    trail = []
    for menu, own, options in zip(menus, regrets, allowed, strict=True):
        reserved -= int(menu.costs[options].min())
        cost, loss, regret = (
            np.add.outer(so_far, more[options]).ravel()
            for so_far, more in ((cost, menu.costs), (loss, menu.losses), (regret, own))
        )
        kept = np.flatnonzero((regret <= gap) & (cost <= limit - reserved))
        kept = kept[np.lexsort((loss[kept], cost[kept]))]
        kept = kept[loss[kept] < np.minimum.accumulate(np.append(np.inf, loss[kept][:-1]))]
        cost, loss, regret = cost[kept], loss[kept], regret[kept]
        trail.append(kept)
    state, picks = len(cost) - 1, []
    for kept, options in zip(reversed(trail), reversed(allowed), strict=True):
        state, option = divmod(int(kept[state]), len(options))
        picks.append(int(options[option]))
    return picks[::-1]


def _price(menus: Sequence[Menu], limit: int) -> tuple[float, list[int]]:
    """The least loss per unit of cost at which the best options fit the limit, and those."""
    longest = max(len(menu.costs) for menu in menus)  # the others repeat their options
    costs = np.array([np.resize(menu.costs, longest) for menu in menus])
    losses = np.array([np.resize(menu.losses, longest) for menu in menus])
    extra = costs - costs.min(1, keepdims=True)

    def picks(price: float) -> Array:
        return np.argmin(losses + price * extra, axis=1)

    high = 2 * float(np.ptp(losses, axis=1).max())
    low = high * 1e-40
    for _ in range(_HALVINGS):
        middle = float(np.sqrt(low) * np.sqrt(high))
        fits = costs[np.arange(len(menus)), picks(middle)].sum() <= limit
        low, high = (low, middle) if fits else (middle, high)
    return high, picks(high).tolist()


def _topped_up(menus: Sequence[Menu], picks: list[int], limit: int) -> list[int]:
    """Spend what is left, menu by menu."""
    spare, better = limit - _total(menus, picks)[0], []
    for menu, pick in zip(menus, picks, strict=True):
        extra = menu.costs - menu.costs[pick]
        better.append(int(np.argmin(np.where(extra <= spare, menu.losses, np.inf))))
        spare -= int(extra[better[-1]])
    return better


def _total(menus: Sequence[Menu], picks: Sequence[int]) -> tuple[int, float]:
    chosen = list(zip(menus, picks, strict=True))
    return sum(int(m.costs[p]) for m, p in chosen), sum(float(m.losses[p]) for m, p in chosen)
