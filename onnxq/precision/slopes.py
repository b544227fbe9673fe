"""The gradient of each sample's loss at the model's outputs."""

from collections.abc import Iterator, Mapping
from typing import Literal

import numpy as np

from onnxq.data import Batch
from onnxq.data.labels import IGNORED
from onnxq.errors import InputError
from onnxq.fit.outputs import Watched
from onnxq.gradient.probes import cross_entropy_gradient, fisher_probe, mse_gradient
from onnxq.graph.interface import Array
from onnxq.graph.output_kinds import OutputKind
from onnxq.verify.classes import Classes

Loss = Literal["cross-entropy", "mse", "fisher"]
Slopes = dict[str, Array]  # by output


def choose_loss(asked: Loss | Literal["auto"], first: Array, labels: Array | None) -> Loss:
    """`first` is a batch of the first output."""
    classified = labels is not None and _class_axis(first, labels) is not None
    if asked == "cross-entropy" and not classified:
        raise InputError(
            "--loss cross-entropy needs labels, and a first output that holds class scores. "
            "Add `labels` to the data, or use --loss fisher."
        )
    return asked if asked != "auto" else "cross-entropy" if classified else "fisher"


def sample_slopes(
    loss: Loss, outputs: Mapping[str, Watched], index: int, batch: Batch, rng: np.random.Generator
) -> Iterator[Slopes]:
    """One for each sample of a batch, which has several only if the model's batch size is fixed."""
    values = {name: watched.values[index] for name, watched in outputs.items()}
    rows, first = batch.count + batch.padding, next(iter(values))
    if loss == "fisher" or batch.labels is None:
        slopes = {name: _probe(loss, watched, index, rng) for name, watched in outputs.items()}
    else:
        labels = batch.labels[np.arange(rows) % batch.count] if batch.padding else batch.labels
        slopes = {name: np.zeros_like(value) for name, value in values.items()}
        slopes[first] = _from_labels(loss, values[first], labels, outputs[first].kind)
    if any(value.shape[:1] != (rows,) for value in values.values()):
        yield slopes
        return
    for chosen in np.eye(rows, dtype=np.float32)[: batch.count]:
        yield {name: (slope.T * chosen).T for name, slope in slopes.items()}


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
