"""What the data's labels are to the model's first output, and whether they can be trained on."""

from collections.abc import Iterable, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.data import Batch, Dataset
from onnxq.data.labels import IGNORED, LabelTally, is_binary
from onnxq.errors import LabelError
from onnxq.graph.interface import Array
from onnxq.graph.outputs import ending_of
from onnxq.verify.fidelity import Classes, matches_each

_LARGEST_MEAN = 2**8  # in deviations: beside a larger one, the integer loss could not count errors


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


def target_power(batches: Iterable[Batch]) -> float:
    """The variance, so that the loss is the share of it that the model leaves unexplained."""
    values = np.concatenate([np.asarray(truth_of(b)) for b in batches], axis=None).astype(
        np.float64
    )
    counted = values[values != IGNORED]
    return (
        float(max(counted.var(), (counted.mean() / _LARGEST_MEAN) ** 2)) if counted.any() else 1.0
    )


def check_any_counts(data: Dataset) -> None:
    if all(part.labels is not None and (part.labels == IGNORED).all() for part in data.parts):
        raise LabelError(
            f"Every label in {data.origin} is {IGNORED}, which marks one to ignore. Give real "
            "labels, or use --loss distill."
        )


def check_known(classes: Classes, answers: Iterable[tuple[Array, Array]]) -> None:
    """Refuse labels that would undo what the model knows, given its scores beside them."""
    tally = LabelTally()
    for scores, labels in answers:
        if (top := classes.top(scores)).size == labels.size:  # or the loss refuses
            tally.add(top, labels, classes.log_probabilities(scores))
    if fault := tally.fault() or tally.merged_classes():
        raise LabelError(f"{fault} If the model is to learn other classes, give --new-task.")
