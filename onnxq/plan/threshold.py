"""The threshold rule: one precision at or above a sensitivity, and another under it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from onnxq.graph.interface import Array
from onnxq.graph.layers import Layer
from onnxq.options.commands import SensitivityOptions
from onnxq.plan.sensitivity import Change, Ranking
from onnxq.spec import FLOAT_WIDTH
from onnxq.spec.plan import (
    FLOAT,
    LayerPlan,
    PerWeight,
    Plan,
    WeightBits,
    bits_per_weight,
    mean_bits,
    widths_used,
)
from onnxq.spec.targets import Scheme

Widths = tuple[int, int]  # the fewest and the most bits; FLOAT_WIDTH stands for float

DEFAULT_BITS = Scheme().target.weights.bits  # what a layer gets where no plan names it


@dataclass(frozen=True)
class Rule:
    threshold: float
    above: Widths | None  # None leaves those entries alone
    below: Widths | None


def with_plan(
    ranking: Ranking, layers: Mapping[str, Layer], options: SensitivityOptions, start: Plan | None
) -> Ranking:
    """With the plan that the options' threshold makes, from `start` if that is given."""
    values, (threshold, is_percentile) = ranking.values, options.require("threshold")
    if is_percentile:
        threshold = float(np.percentile(np.concatenate([*values.values()], axis=None), threshold))
    above, below = (options.low, options.high) if options.invert else (options.high, options.low)
    rule = Rule(threshold, None if options.only_below else above, below)
    plan, changes, left_alone = apply_rule(layers, values, rule, start)
    rows = tuple(
        replace(
            row,
            above=100 * float(np.mean(values[row.name] >= threshold)),
            bits=bits_text(plan.get(row.name, LayerPlan()).weight_bits),
        )
        for row in ranking.layers
    )
    ranking = replace(ranking, layers=rows, threshold=threshold, plan=plan, left_alone=left_alone)
    return ranking if start is None else replace(ranking, changes=changes)


def apply_rule(
    layers: Mapping[str, Layer], values: Mapping[str, Array], rule: Rule, start: Plan | None
) -> tuple[Plan, tuple[Change, ...], tuple[str, ...]]:
    """The plan, its changes, and the layers that would mix more precisions than a plan can hold.

    A width within its range stays, and any other moves to the nearest end of it.
    """
    plan = dict.fromkeys(layers, LayerPlan(DEFAULT_BITS)) if start is None else dict(start)
    changes, left_alone = [], []
    for name, layer in layers.items():
        entry = plan.get(name, LayerPlan())
        before = entry.weight_bits or DEFAULT_BITS
        old = bits_per_weight(layer, FLOAT_WIDTH if before == FLOAT else before)
        assert old is not None
        above = values[name] >= rule.threshold
        above = above if above.shape in ((), layer.weight.shape) else layer.spread(above)
        high, low = (np.clip(old, *ends) if ends else old for ends in (rule.above, rule.below))
        new = np.where(above, high, low)
        if (new == old).all():
            continue
        if (after := _simplest(layer, new)) is None:
            left_alone.append(name)
            continue
        # Float weights have float arithmetic. Once they are small, it is open again.
        reads = FLOAT if after == FLOAT else None if before == FLOAT else entry.input_bits
        plan[name] = LayerPlan(after, reads, entry.rounding)
        changes.append(Change(name, before, after, _like(layer, new != old, values[name])))
    return plan, tuple(changes), tuple(left_alone)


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


def bits_text(bits: WeightBits | None) -> str:
    if len(widths := sorted(widths_used(bits))) > 1:
        return f"{'/'.join(map(str, widths))} (mean {mean_bits(bits):.2f})"
    return str(widths[0] if widths else bits or DEFAULT_BITS)
