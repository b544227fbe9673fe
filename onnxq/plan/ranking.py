"""The layers in the order of their sensitivity, and the plan that a threshold makes of them."""

import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.calibrate.samples import Samples, example_feed, float_shapes
from onnxq.data import Dataset
from onnxq.files import staged
from onnxq.graph.interface import Array
from onnxq.graph.layers import Layer, find_layers
from onnxq.options.commands import SensitivityOptions
from onnxq.plan.sensitivity import Granularity, Loss, Reduction, pooled, weight_derivatives
from onnxq.plan.threshold import DEFAULT_BITS, Change, Rule, apply_rule, percentile
from onnxq.spec.plan import Plan, WeightBits, mean_bits, widths_used

_VERSION = {"onnxq.version": np.array(1)}


@dataclass(frozen=True)
class LayerSensitivity:
    name: str
    op: str
    weights: int
    value: float  # the mean over its weights
    largest: float  # of its entries: the layer itself, its channels or its weights
    largest_at: tuple[int, ...]  # that entry's index
    no_gradient: str | None  # the op with no rule, where the value is from measured forward error
    above: float | None = None  # percent of its entries that are at or above the threshold
    bits: str | None = None  # in the plan


@dataclass(frozen=True)
class Ranking:
    loss: Loss
    reduce: Reduction
    per: Granularity
    samples: int
    layers: tuple[LayerSensitivity, ...]  # the most sensitive first
    values: Mapping[str, Array]  # by layer: a scalar, one per channel, or in the weight's shape
    notes: tuple[str, ...]
    threshold: float | None = None  # as a value, also where it was given as a percentile
    plan: Plan | None = None
    changes: tuple[Change, ...] | None = None  # to the plan that was started from
    left_alone: tuple[str, ...] = ()  # layers that would mix more precisions than a plan can hold


def rank_layers(
    graph: gs.Graph, data: Dataset, options: SensitivityOptions, start: Plan | None
) -> Ranking:
    """With a threshold, it has a plan too, which is made from `start` if that is given."""
    layers, shapes = find_layers(graph), float_shapes(graph, example_feed(data))
    samples = Samples.read(graph, shapes, data, 1, options.seed, options.output_kind)

    found = weight_derivatives(graph, samples, data, options.loss, options.reduce)
    values = {name: pooled(layer, found.of[name], options.per) for name, layer in layers.items()}
    rows = [_row(layer, values[name], found.blocked.get(name)) for name, layer in layers.items()]
    ranked = tuple(sorted(rows, key=lambda row: -row.value))
    result = Ranking(
        found.loss, options.reduce, options.per, len(data), ranked, values, found.notes
    )
    return (
        _with_plan(result, layers, _rule(options, values), start) if options.threshold else result
    )


def bits_text(bits: WeightBits | None) -> str:
    if len(widths := sorted(widths_used(bits))) > 1:
        return f"{'/'.join(map(str, widths))} (mean {mean_bits(bits):.2f})"
    return str(widths[0] if widths else bits or DEFAULT_BITS)


def _row(layer: Layer, values: Array, cause: str | None) -> LayerSensitivity:
    where = tuple(int(index) for index in np.unravel_index(values.argmax(), values.shape))
    mean = float(values.mean(dtype=np.float64))
    return LayerSensitivity(
        layer.name, layer.op, layer.weight.size, mean, float(values[where]), where, cause
    )


def _rule(options: SensitivityOptions, values: Mapping[str, Array]) -> Rule:
    amount, is_percentile = options.require("threshold")
    above, below = (options.low, options.high) if options.invert else (options.high, options.low)
    threshold = percentile(values, amount) if is_percentile else amount
    return Rule(threshold, None if options.only_below else above, below)


def _with_plan(
    result: Ranking, layers: Mapping[str, Layer], rule: Rule, start: Plan | None
) -> Ranking:
    ruling = apply_rule(layers, result.values, rule, start)
    rows = tuple(
        replace(
            row,
            above=100 * float(np.mean(result.values[row.name] >= rule.threshold)),
            bits=bits_text(ruling.plan[row.name].weight_bits if row.name in ruling.plan else None),
        )
        for row in result.layers
    )
    return replace(
        result,
        layers=rows,
        threshold=rule.threshold,
        plan=ruling.plan,
        changes=None if start is None else ruling.changes,
        left_alone=ruling.left_alone,
    )


def save_values(values: Mapping[str, Array], path: Path) -> None:
    """Not with numpy.savez, which takes a layer called `file` for its own argument."""
    with staged(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name, array in {**_VERSION, **values}.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array)
