"""The size of the loss's derivative with respect to every weight, joined over samples."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Literal

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.autodiff.probes import cross_entropy_gradient, fisher_probe, mse_gradient
from onnxq.calibrate.outputs import Watched
from onnxq.calibrate.samples import Samples
from onnxq.calibrate.sensitivity import MEASURING, Nudged, Probed, Tensors
from onnxq.data import Batch, Dataset
from onnxq.data.labels import IGNORED, LabelTally
from onnxq.errors import InputError
from onnxq.graph.interface import Array
from onnxq.graph.layers import Layer, find_layers
from onnxq.graph.outputs import OutputKind
from onnxq.progress import track
from onnxq.verify.fidelity import Classes, real_rows

Loss = Literal["cross-entropy", "mse", "fisher"]
Reduction = Literal["mean", "max", "min"]
Granularity = Literal["layer", "channel", "weight"]

_JOINS: dict[Reduction, np.ufunc] = {"mean": np.add, "max": np.maximum, "min": np.minimum}
_MEASURED_SAMPLES = 16  # each layer with no gradient costs a run on each of them
_NUDGE = 0.01  # of a weight's typical size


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
        seeds[first] = _from_labels(loss, values[first], labels, outputs[first].kind)
    if any(value.shape[:1] != (rows,) for value in values.values()):
        yield seeds
        return
    for chosen in np.eye(rows, dtype=np.float32)[: batch.count]:
        yield {name: (seed.T * chosen).T for name, seed in seeds.items()}


def _probe(loss: Loss, watched: Watched, index: int, rng: np.random.Generator) -> Array:
    """The distance to the model's own output has no gradient, so a random error stands in."""
    values = watched.values[index]
    if loss == "mse":
        errors = fisher_probe(values, OutputKind.OTHER, rng)
        return mse_gradient(errors, np.zeros_like(errors))
    if not (watched.spec.is_classes and values.size):
        return watched.probe(index, rng)
    return watched.spec.from_rows(
        fisher_probe(watched.spec.rows(values), watched.kind, rng), values
    )


def _from_labels(loss: Loss, values: Array, labels: Array, kind: OutputKind) -> Array:
    axis = _class_axis(values, labels)
    if axis is None:
        return mse_gradient(values, labels)
    counted = np.expand_dims(labels.reshape(np.delete(values.shape, axis)) != IGNORED, axis)
    labels = np.where(labels == IGNORED, 0, labels)
    if loss == "cross-entropy":
        return cross_entropy_gradient(values, labels, kind, axis) * counted
    one_hot = -cross_entropy_gradient(np.ones_like(values), labels, OutputKind.PROBABILITIES, axis)
    return mse_gradient(values, one_hot) * counted


def _class_axis(values: Array, labels: Array) -> int | None:
    classes = Classes.of(values, labels)
    return (
        classes.axis
        if classes and labels.size * values.shape[classes.axis or 0] == values.size
        else None
    )


def _label_notes(first: Watched, data: Dataset) -> tuple[str, ...]:
    tally = LabelTally()
    for index, batch in enumerate(data.batches(1)):
        scores, labels = real_rows(first.values[index], batch), batch.labels
        classes = Classes.of(scores, labels)
        if classes and labels is not None and _class_axis(scores, labels):
            tally.add(classes.top(scores), labels, classes.log_probabilities(scores))
    fault = tally.fault()
    return (f"{fault} To rank the layers without labels, give --loss fisher.",) if fault else ()


@dataclass(frozen=True)
class Derivatives:
    loss: Loss
    of: dict[str, Array]  # by layer, in the weight's shape
    blocked: dict[str, str]  # the layers with one measured value, and the op with no gradient rule
    notes: tuple[str, ...]


def weight_derivatives(
    graph: gs.Graph,
    samples: Samples,
    data: Dataset,
    asked: Loss | Literal["auto"],
    reduction: Reduction,
) -> Derivatives:
    """`samples` holds `data` in batches of one."""
    layers = find_layers(graph)
    model = Probed(graph, samples, sorted({layer.weight_tensor.name for layer in layers.values()}))
    if not (outputs := model.outputs):
        raise InputError("The model has no float output to take a derivative of.")
    first = next(iter(outputs.values()))
    loss = _choose_loss(asked, first.values[0], next(data.batches(1)).labels)

    def seeds() -> Iterator[tuple[int, Tensors]]:
        for index, batch in enumerate(data.batches(1)):
            for seed in _output_gradients(loss, outputs, index, batch, samples.rng(index)):
                yield index, seed

    runs = track(seeds(), "Taking gradients", len(data))
    found = _joined((model.backprop.run(samples.feed(i), seed)[0] for i, seed in runs), reduction)
    blocked = model.blocked_layers(layers.values())
    if stuck := [layers[name] for name in blocked]:
        few = track(islice(seeds(), _MEASURED_SAMPLES), MEASURING)
        found |= _joined(_measured(graph, samples.first(_MEASURED_SAMPLES), stuck, few), reduction)
    values = {
        name: np.broadcast_to(
            found.get(layer.weight_tensor.name, np.float32(0)), layer.weight.shape
        )
        for name, layer in layers.items()
    }
    return Derivatives(loss, values, blocked, () if loss == "fisher" else _label_notes(first, data))


def pooled(layer: Layer, values: Array, per: Granularity) -> Array:
    """The mean over the weights of each channel, or of the layer."""
    if per == "weight":
        return values
    by_channel = layer.rows(values).mean(-1, dtype=np.float64).reshape(-1)
    return by_channel if per == "channel" else np.array(by_channel.mean())


def _joined(gradients: Iterable[Mapping[str, Array]], reduction: Reduction) -> dict[str, Array]:
    totals: dict[str, Array] = {}
    count = 0
    for found in gradients:
        count += 1
        for name, gradient in found.items():
            size = np.abs(gradient, out=np.empty(np.shape(gradient), np.float32))
            if not np.isfinite(size.max()):  # as of a square root at zero
                np.nan_to_num(size, copy=False, posinf=0)
            totals[name] = (
                _JOINS[reduction](totals[name], size, out=size) if name in totals else size
            )
    return {name: total / count if reduction == "mean" else total for name, total in totals.items()}


def _measured(
    graph: gs.Graph,
    samples: Samples,
    layers: Sequence[Layer],
    seeds: Iterable[tuple[int, Tensors]],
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
