"""The threshold rule: one precision at or above a sensitivity, and another under it."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from onnxq.graph.interface import Array
from onnxq.graph.layers import Layer
from onnxq.spec import FLOAT_WIDTH
from onnxq.spec.plan import FLOAT, LayerPlan, PerWeight, Plan, WeightBits, bits_per_weight
from onnxq.spec.targets import Scheme

Widths = tuple[int, int]  # the fewest and the most bits; FLOAT_WIDTH stands for float

DEFAULT_BITS = Scheme().target.weights.bits  # what a layer gets where no plan names it


@dataclass(frozen=True)
class Rule:
    threshold: float
    above: Widths | None  # None leaves those entries alone
    below: Widths | None


@dataclass(frozen=True)
class Change:
    layer: str
    before: WeightBits
    after: WeightBits
    entries: Array  # true for each layer, channel or weight that changed, as the values are shaped


@dataclass(frozen=True)
class Ruling:
    plan: Plan
    changes: tuple[Change, ...]
    left_alone: tuple[str, ...]  # the layers that would mix more precisions than a plan can hold


def percentile(values: Mapping[str, Array], percent: float) -> float:
    return float(np.percentile(np.concatenate(list(values.values()), axis=None), percent))


def apply_rule(
    layers: Mapping[str, Layer], values: Mapping[str, Array], rule: Rule, start: Plan | None
) -> Ruling:
    """A width within its range stays, and any other moves to the nearest end of it."""
    plan = dict.fromkeys(layers, LayerPlan(DEFAULT_BITS)) if start is None else dict(start)
    changes, left_alone = [], []
    for name, layer in layers.items():
        entry = plan.get(name, LayerPlan())
        before = entry.weight_bits or DEFAULT_BITS
        old = bits_per_weight(layer, FLOAT_WIDTH if before == FLOAT else before)
        assert old is not None
        above = _per_weight(layer, values[name] >= rule.threshold)
        new = np.where(above, _within(old, rule.above), _within(old, rule.below))
        if (new == old).all():
            continue
        if (after := _simplest(layer, new)) is None:
            left_alone.append(name)
            continue
        # Float weights have float arithmetic. Once they are small, it is open again.
        reads = FLOAT if after == FLOAT else None if before == FLOAT else entry.input_bits
        plan[name] = LayerPlan(after, reads, entry.rounding)
        changes.append(Change(name, before, after, _like(layer, new != old, values[name])))
    return Ruling(plan, tuple(changes), tuple(left_alone))


def _within(bits: Array, widths: Widths | None) -> Array:
    return bits if widths is None else np.clip(bits, *widths)


def _per_weight(layer: Layer, marks: Array) -> Array:
    return marks if marks.shape in ((), layer.weight.shape) else layer.spread(marks)


def _like(layer: Layer, marks: Array, values: Array) -> Array:
    """Marks on weights, as marks on the entries that hold them."""
    if values.shape == marks.shape:
        return marks
    return layer.rows(marks).any(-1).reshape(-1) if values.ndim else np.array(marks.any())


def _simplest(layer: Layer, bits: Array) -> WeightBits | None:
    """A plan's entry for these widths, one per weight, if there is one."""
    fewest, most = int(bits.min()), int(bits.max())
    if most == FLOAT_WIDTH:
        return FLOAT if fewest == most else None
    if fewest == most:
        return most
    rows = layer.rows(bits).reshape(layer.channels, -1)
    if (rows == rows[:, :1]).all():
        return tuple(rows[:, 0].tolist())
    two = ((bits == fewest) | (bits == most)).all()
    return PerWeight(most, fewest, bits == most) if two else None
