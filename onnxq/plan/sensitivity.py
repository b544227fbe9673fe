"""The layers, ranked by the size of the loss's derivative with respect to their weights.

A threshold makes a plan of that: one precision at or above it, and another under it.
"""

import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Literal

import numpy as np
import onnx_graphsurgeon as gs
from scipy.special import softmax

from onnxq.calibrate.outputs import Watched, fisher_probe
from onnxq.calibrate.probed import Probed, Tensors
from onnxq.calibrate.samples import Samples, example_feed, float_shapes
from onnxq.calibrate.sensitivity import MEASURING, Nudged
from onnxq.data import Batch, Dataset
from onnxq.data.labels import IGNORED, LabelTally
from onnxq.errors import InputError
from onnxq.files import staged
from onnxq.graph.interface import Array
from onnxq.graph.layers import Layer, find_layers
from onnxq.graph.outputs import LEAST_PROBABILITY, OutputKind
from onnxq.options.commands import SensitivityOptions
from onnxq.progress import track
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
from onnxq.verify.fidelity import Classes, real_rows

Loss = Literal["cross-entropy", "mse", "fisher"]
Reduction = Literal["mean", "max", "min"]
Granularity = Literal["layer", "channel", "weight"]
Widths = tuple[int, int]  # the fewest and the most bits; FLOAT_WIDTH stands for float
Rule = tuple[Widths | None, Widths | None]  # at or above the threshold, and under it; None for any

DEFAULT_BITS = Scheme().target.weights.bits  # what a layer gets where no plan names it
_MEASURED_SAMPLES = 16  # each layer with no gradient costs a run on each of them
_NUDGE = 0.01  # of a weight's typical size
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
class Change:
    layer: str
    before: WeightBits
    after: WeightBits
    entries: Array  # true for each layer, channel or weight that changed, as the values are shaped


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


def rank_layers(graph: gs.Graph, data: Dataset, options: SensitivityOptions) -> Ranking:
    layers, shapes = find_layers(graph), float_shapes(graph, example_feed(data))
    samples = Samples.read(graph, shapes, data, 1, options.seed).described(
        graph, data, options.output_kind
    )
    model = Probed(graph, samples, sorted({layer.weight_tensor.name for layer in layers.values()}))
    if not (outputs := model.outputs):
        raise InputError("The model has no float output to take a derivative of.")
    first, reduction = next(iter(outputs.values())), options.reduce
    loss = _choose_loss(options.loss, first.values[0], next(data.batches(1)).labels)

    def seeds() -> Iterator[tuple[int, Tensors]]:
        for index, batch in enumerate(data.batches(1)):
            for seed in _output_gradients(loss, outputs, index, batch, samples.rng(index)):
                yield index, seed

    values = {name: _pooled(layer, np.float32(0), options.per) for name, layer in layers.items()}

    def keep(gradients: Iterable[Tensors]) -> None:
        found = _joined(gradients, reduction)
        for name, layer in layers.items():
            if (own := found.get(layer.weight_tensor.name)) is not None:
                values[name] = _pooled(layer, own, options.per)

    for segment in model.gradients(seeds(), "Taking gradients", len(data)):
        keep(segment)
    blocked = model.blocked_layers(layers.values())
    if stuck := [layers[name] for name in blocked]:
        few = track(islice(seeds(), _MEASURED_SAMPLES), MEASURING)
        keep(_measured(graph, samples.first(_MEASURED_SAMPLES), stuck, few))
    rows = [_row(layer, values[name], blocked.get(name)) for name, layer in layers.items()]
    ranked = tuple(sorted(rows, key=lambda row: -row.value))
    notes = () if loss == "fisher" else _label_notes(first, data)
    notes += tuple(data.unused(labels_used=data.labelled or not data.has_targets))
    return Ranking(loss, reduction, options.per, len(data), ranked, values, notes)


def _choose_loss(asked: Loss | Literal["auto"], first: Array, labels: Array | None) -> Loss:
    """`first` is a batch of the first output."""
    classified = labels is not None and _class_axis(first, labels) is not None
    if asked == "cross-entropy" and not classified:
        raise InputError(
            "--loss cross-entropy needs labels, and a first output that holds class scores. "
            "Add `labels` to the data, or use --loss fisher."
        )
    return asked if asked != "auto" else "cross-entropy" if classified else "fisher"


def _output_gradients(
    loss: Loss, outputs: Mapping[str, Watched], index: int, batch: Batch, rng: np.random.Generator
) -> Iterator[Tensors]:
    """The loss's gradients at the outputs, for each sample. Only a fixed batch size has several."""
    values = {name: watched.values[index] for name, watched in outputs.items()}
    rows, first = batch.count + batch.padding, next(iter(values))
    if loss == "fisher" or batch.labels is None:
        seeds = {name: _probe(loss, watched, index, rng) for name, watched in outputs.items()}
    else:
        labels = batch.labels[np.arange(rows) % batch.count] if batch.padding else batch.labels
        seeds = {name: np.zeros_like(value) for name, value in values.items()}
        seeds[first] = label_gradient(loss, values[first], labels, outputs[first].spec.kind)
    if any(value.shape[:1] != (rows,) for value in values.values()):
        yield seeds
        return
    for chosen in np.eye(rows, dtype=np.float32)[: batch.count]:
        yield {name: (seed.T * chosen).T for name, seed in seeds.items()}


def _probe(loss: Loss, watched: Watched, index: int, rng: np.random.Generator) -> Array:
    """The distance to the model's own output has no gradient, so a random error stands in."""
    values = watched.values[index]
    if loss == "mse":
        return _mse_gradient(fisher_probe(values, OutputKind.OTHER, rng))
    if not (watched.spec.is_classes and values.size):
        return watched.probe(index, rng)
    direction = fisher_probe(watched.spec.rows(values), watched.spec.kind, rng)
    return watched.spec.from_rows(direction, values)


def label_gradient(loss: Loss, values: Array, labels: Array, kind: OutputKind) -> Array:
    """At an output, of the loss summed over the samples. The labels are classes, or targets."""
    if (axis := _class_axis(values, labels)) is None:
        if labels.size != values.size or labels.shape[:1] != values.shape[:1]:
            raise InputError(
                f"The targets have shape {labels.shape}, but the output has {values.shape}."
            )
        return _mse_gradient(values - labels.reshape(values.shape))
    labels, classes = labels.reshape(np.delete(values.shape, axis)), np.arange(values.shape[axis])
    if not np.isin(labels, [IGNORED, *classes]).all():
        raise InputError(f"Labels must be whole numbers from 0 to {classes[-1]}.")
    one_hot = np.moveaxis(labels[..., None] == classes, -1, axis).astype(np.float32)
    if loss == "mse":
        gradient = _mse_gradient(values - one_hot)
    elif kind is OutputKind.PROBABILITIES:
        gradient = -one_hot / np.maximum(values, LEAST_PROBABILITY)
    else:
        gradient = softmax(values, axis=axis) - one_hot
    return gradient.astype(np.float32) * np.expand_dims(labels != IGNORED, axis)


def _mse_gradient(errors: Array) -> Array:
    """Of each sample's mean squared error."""
    return (2 * errors / np.prod(errors.shape[1:])).astype(np.float32)


def _class_axis(values: Array, labels: Array) -> int | None:
    classes = Classes.of(values, labels)
    fits = classes and labels.size * values.shape[classes.axis or 0] == values.size
    return classes.axis if classes and fits else None


def _label_notes(first: Watched, data: Dataset) -> tuple[str, ...]:
    tally = LabelTally()
    for index, batch in enumerate(data.batches(1)):
        scores, labels = real_rows(first.values[index], batch), batch.labels
        classes = Classes.of(scores, labels)
        if classes and labels is not None and _class_axis(scores, labels):
            tally.add(classes.top(scores), labels, classes.log_probabilities(scores))
    fault = tally.fault()
    return (f"{fault} To rank the layers without labels, give --loss fisher.",) if fault else ()


def _joined(gradients: Iterable[Mapping[str, Array]], reduction: Reduction) -> dict[str, Array]:
    totals, counts = Tensors(), Counter[str]()
    join = {"mean": np.add, "max": np.maximum, "min": np.minimum}[reduction]
    for found in gradients:
        counts.update(found.keys())
        for name, gradient in found.items():
            size = np.abs(gradient, out=np.empty(np.shape(gradient), np.float32))
            if not np.isfinite(size.max()):  # as of a square root at zero
                np.nan_to_num(size, copy=False, posinf=0)
            totals[name] = join(totals[name], size, out=size) if name in totals else size
    return {n: total / counts[n] if reduction == "mean" else total for n, total in totals.items()}


def _measured(
    graph: gs.Graph, samples: Samples, layers: Sequence[Layer], seeds: Iterable[tuple[int, Tensors]]
) -> Iterator[dict[str, Array]]:
    """Move all of a layer's weights at random. The loss moves by about that × one derivative."""
    tensors = {layer.weight_tensor.name: layer.weight_tensor for layer in layers}
    model, rng = Nudged.at(tensors.values(), graph, samples), samples.rng()
    for index, seed in seeds:
        found = {}
        for name, tensor in tensors.items():
            size = np.float32(_NUDGE * (np.abs(tensor.values).mean() or 1))
            change = rng.choice([-size, size], tensor.values.shape)
            moved = model.moved(index, {name: change})
            effect = sum(np.vdot(seed[output], values) for output, values in moved.items())
            found[name] = np.array(effect / (size * np.sqrt(change.size)))
        yield found


def _pooled(layer: Layer, derivatives: Array | np.float32, per: Granularity) -> Array:
    """The layer's own, or their mean over the weights of each channel or of the layer."""
    values = np.broadcast_to(derivatives, layer.weight.shape)
    if per == "weight":
        return values
    by_channel = layer.rows(values).mean(-1, dtype=np.float64).reshape(-1)
    return by_channel if per == "channel" else np.array(by_channel.mean())


def _row(layer: Layer, values: Array, cause: str | None) -> LayerSensitivity:
    where = tuple(int(index) for index in np.unravel_index(values.argmax(), values.shape))
    mean, largest = float(values.mean(dtype=np.float64)), float(values[where])
    return LayerSensitivity(layer.name, layer.op, layer.weight.size, mean, largest, where, cause)


def save_values(values: Mapping[str, Array], path: Path) -> None:
    """Not with numpy.savez, which takes a layer called `file` for its own argument."""
    with staged(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name, array in {**_VERSION, **values}.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array)


def with_plan(
    ranking: Ranking, layers: Mapping[str, Layer], options: SensitivityOptions, start: Plan | None
) -> Ranking:
    """With the plan that the options' threshold makes, from `start` if that is given."""
    values, (threshold, is_percentile) = ranking.values, options.require("threshold")
    if is_percentile:
        threshold = float(np.percentile(np.concatenate([*values.values()], axis=None), threshold))
    above = {name: own >= threshold for name, own in values.items()}
    over, under = (options.low, options.high) if options.invert else (options.high, options.low)
    rule = None if options.only_below else over, under
    plan, changes, left_alone = apply_rule(layers, above, rule, start)
    bits = {name: bits_text(plan.get(name, LayerPlan()).weight_bits) for name in layers}
    rows = tuple(
        replace(row, above=100 * float(above[row.name].mean()), bits=bits[row.name])
        for row in ranking.layers
    )
    ranking = replace(ranking, layers=rows, threshold=threshold, plan=plan, left_alone=left_alone)
    return ranking if start is None else replace(ranking, changes=changes)


def apply_rule(
    layers: Mapping[str, Layer], above: Mapping[str, Array], rule: Rule, start: Plan | None
) -> tuple[Plan, tuple[Change, ...], tuple[str, ...]]:
    """The plan, its changes, and the layers that would mix more precisions than a plan can hold.

    `above` marks each layer, channel or weight that reaches the threshold. A width within its range
    stays, and any other moves to the nearest end of it.
    """
    plan = dict.fromkeys(layers, LayerPlan(DEFAULT_BITS)) if start is None else dict(start)
    changes, left_alone = [], []
    for name, layer in layers.items():
        entry = plan.get(name, LayerPlan())
        before = entry.weight_bits or DEFAULT_BITS
        old = bits_per_weight(layer, FLOAT_WIDTH if before == FLOAT else before)
        assert old is not None
        marks = above[name]
        by_weight = marks if marks.shape in ((), layer.weight.shape) else layer.per_weight(marks)
        over, under = (np.clip(old, *widths) if widths else old for widths in rule)
        new = np.where(by_weight, over, under)
        if (new == old).all():
            continue
        if (after := _simplest(layer, new)) is None:
            left_alone.append(name)
            continue
        # Float weights have float arithmetic. Once they are small, it is open again.
        reads = FLOAT if after == FLOAT else None if before == FLOAT else entry.input_bits
        size = entry.block_size if isinstance(after, int) else None
        plan[name] = LayerPlan(after, reads, entry.rounding, size)
        changes.append(Change(name, before, after, _like(layer, new != old, marks)))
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
