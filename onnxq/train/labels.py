"""What the data's labels are to the model's first output, and whether they can be trained on."""

from collections.abc import Iterable, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.data import Batch, Dataset
from onnxq.data.labels import IGNORED, LabelTally, is_binary
from onnxq.errors import LabelError
from onnxq.graph.interface import Array
from onnxq.graph.outputs import OutputKind, OutputSpec, ending_of
from onnxq.verify.fidelity import Classes, matches_each

_LARGEST_MEAN = 2**17  # in deviations: beside a larger one, the integer loss could not count errors
_CONSTANT_MEAN = 2**8  # what a channel that varies less is taken to have
_FINEST_SHARE = 1 / 32  # of the largest target: a few steps of an 8-bit output
_LEAST_CORRELATION = 0.25
_LEAST_PEAK = 0.8  # of a one-hot row, after label smoothing
_NEAR_A_WHOLE = 0.25  # how far from 1 the outputs of a model of shares may sum


def truth_of(batch: Batch) -> Array | None:
    """The labels as they came. Whole numbers may be a regressor's targets too."""
    return batch.labels if batch.targets is None else batch.targets


def are_binary(data: Dataset, output: Array, batch: Batch) -> bool:
    """Whether each score of the output has a label of 0 or 1."""
    every = (part.labels for part in data.parts if part.labels is not None)
    return matches_each(output, batch.labels) and all(map(is_binary, every))


def binary_classes(output: gs.Tensor, firsts: Sequence[Array]) -> Classes:
    """A layer's own scores are logits, also where a few samples leave them within 0 and 1."""
    within = all(values.min() >= 0 and values.max() <= 1 for values in firsts)
    return Classes(1, within and not ending_of(output).linear, binary=True)


def are_targets(data: Dataset, output: Array, batch: Batch) -> bool:
    """Whether the data gives the value that each of the output's should have."""
    named = data.parts[0].label_names
    return (
        matches_each(output, truth_of(batch)) and not named and not are_binary(data, output, batch)
    )


def are_class_rows(batches: Sequence[Batch], outputs: Sequence[Array], may_be_soft: bool) -> bool:
    """Whether float rows that sum to 1 name a class, and are no regressor's shares of a whole."""
    first = batches[0]
    if first.labels is None or first.targets is None or first.labels.size == first.targets.size:
        return False
    if all(_rows(batch).max(1).min() >= _LEAST_PEAK for batch in batches):
        return True
    totals = np.concatenate([values.reshape(len(values), -1).sum(1) for values in outputs])
    return may_be_soft and np.abs(totals - 1).mean() > _NEAR_A_WHOLE


def target_variances(
    answers: Iterable[tuple[Array, Array]], spec: OutputSpec, one_range: bool
) -> Array:
    """Of each channel's targets, given beside the model's outputs.

    Shares and scores are in one unit, and get one variance. Where the channels have `one_range` of
    8 bits, none counts as finer than that can show.
    """
    sums, reach = np.zeros((3, 1)), 0.0
    for outputs, targets in answers:
        if targets.size == outputs.size:  # or the loss refuses
            rows = spec.rows(targets.reshape(outputs.shape).astype(np.float64))
            counted = rows != IGNORED
            sums = sums + [(term * counted).sum(0) for term in (1, rows, rows * rows)]
            reach = np.abs(rows[counted]).max(initial=reach)
    mean, square = sums[1:] / np.maximum(sums[0], 1)
    variances = square - mean * mean
    variances = np.where(
        variances > square / _LARGEST_MEAN**2, variances, square / _CONSTANT_MEAN**2
    )
    usual = variances.mean() or 1.0
    if spec.scores or spec.kind is OutputKind.PROBABILITIES:
        return np.full_like(variances, usual)
    least = min(one_range * (reach * _FINEST_SHARE) ** 2, usual)
    return np.where(variances > 0, np.maximum(variances, least), usual)


def _rows(batch: Batch) -> Array:
    return np.asarray(truth_of(batch), np.float64).reshape(batch.count, -1)


def check_any_counts(data: Dataset) -> None:
    if all(part.labels is not None and (part.labels == IGNORED).all() for part in data.parts):
        raise LabelError(
            f"Every label in {data.origin} is {IGNORED}, which marks one to ignore. Give real "
            "labels, or use --loss distill."
        )


def check_targets_vary(data: Dataset) -> None:
    """Refuse targets that are the same for every sample."""
    batches = data.batches(1)
    first = _rows(next(batches))
    if len(data) > 1 and all(np.array_equal(_rows(batch), first) for batch in batches):
        raise LabelError(
            f"Every sample in {data.origin} has the same targets, so the model would only learn to "
            "ignore its input. Check the labels, or use --loss distill."
        )


def check_known(classes: Classes, answers: Iterable[tuple[Array, Array]]) -> None:
    """Refuse labels that would undo what the model knows, given its scores beside them."""
    tally, moments = LabelTally(), np.zeros((3, 3))
    for scores, labels in answers:
        if (top := classes.top(scores)).size == labels.size:  # or the loss refuses
            tally.add(top, labels, logs := classes.log_probabilities(scores))
            if logs.shape[1] == 2:
                terms = np.c_[np.ones(labels.size), logs[:, 1] - logs[:, 0], labels.ravel()]
                counted = terms[labels.ravel() != IGNORED]
                moments += counted.T @ counted
    if (fault := tally.fault() or tally.merged_classes()) and not _ranks(moments):
        raise LabelError(f"{fault} If the model is to learn other classes, give --new-task.")


def _ranks(moments: Array) -> bool:
    """Whether the log odds of two classes follow the labels, wherever the threshold has drifted."""
    if not (count := moments[0, 0]):
        return False
    (odds, both), (_, labels) = moments[1:, 1:] - np.outer(moments[0, 1:], moments[0, 1:]) / count
    least = max(_LEAST_CORRELATION, 3 / np.sqrt(count))
    return bool(both > 0 and both**2 > least**2 * odds * labels > 0)
