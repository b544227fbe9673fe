"""Reading class labels, and telling from the float model's answers whether they are its own."""

import math
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from onnxq.data.stored import Stored, lost_in_cast
from onnxq.graph.interface import Array

IGNORED = -100  # the label of a position that does not count, as torch and Hugging Face mark it
_FEWEST = 8
# Cohen's kappa that counts as better than chance, with many labels and with few.
_LEAST_KAPPA, _LEAST_KAPPA_OF_FEW = 0.15, 0.3
# A class is misnumbered if it is hardly ever recognized, and mostly taken for one other.
_HARDLY, _MOSTLY, _FEWEST_OF_A_CLASS, _MISNUMBERED_SHARE = 0.05, 0.7, 5, 0.04
_REMEDY = (
    "Check the pre-processing, and that the classes are numbered as the model numbers them: "
    "folders count in sorted order, unless their names are numbers."
)


def class_labels(stored: Stored, count: int) -> Array | None:
    """One class number for each of `count` samples, from a row, a column or one-hot rows.

    None where the array is none of those.
    """
    one_hot = len(stored.shape) > 1 and stored.size == count * stored.shape[-1] > count
    if not count or stored.dtype.kind not in "biuf" or not (one_hot or stored.size == count):
        return None
    found = []
    for block in stored.blocks(stored.size // count):
        if one_hot:
            total = block.sum(axis=1, dtype=np.float64)
            if block.min() < 0 or not np.allclose(total, 1, atol=0.01):
                return None
        elif lost_in_cast(block, np.dtype(np.int64)).any():
            return None
        found.append(block.argmax(axis=1) if one_hot else block[:, 0])
    return np.concatenate(found).astype(np.int64)


def _dense_labels(stored: Stored, count: int) -> Array | None:
    """A class for each token or pixel, as [count, 1, ...]. The stored type keeps masks small."""
    stacked = len(stored.shape) > 2 and stored.shape[0] * stored.shape[1] == count
    if stored.dtype.kind not in "biu" or len(stored.shape) < 2 or not stored.size:
        return None
    if stored.shape[0] != count and not stacked:
        return None
    sample = stored.shape[1 if stored.shape[0] == count else 2 :]
    return np.array(stored.whole()).reshape(count, 1, *sample)


def label_rows(stored: Stored, count: int) -> Array | None:
    """The labels of samples that are single rows, as [count, 1, ...]."""
    labels = class_labels(stored, count)
    return _dense_labels(stored, count) if labels is None else labels[:, None]


def bad_labels(stored: Stored, count: int, origin: str) -> str:
    return (
        f"The labels in {origin} ({stored.dtype}, shape {list(stored.shape)}) do not give classes "
        f"for each of its {count} samples. Give whole numbers, one-hot rows or an integer for each "
        "token or pixel, or leave the labels out."
    )


@dataclass
class LabelTally:
    """The confusion matrix, summed as the batches go by."""

    _pairs: Counter[tuple[int, int]] = field(default_factory=Counter)  # (label, prediction)

    def add(self, predicted: Array, labels: Array) -> None:
        if predicted.dtype.kind in "biu":
            counted = labels.ravel() != IGNORED
            # One complex number holds both, and sorts far faster than rows do.
            pairs = labels.ravel()[counted] + 1j * predicted.ravel()[counted]
            for pair, count in zip(*np.unique(pairs, return_counts=True), strict=True):
                self._pairs[int(pair.real), int(pair.imag)] += int(count)

    def __len__(self) -> int:
        return self._pairs.total()

    def fault(self) -> str:
        """Why top-1 on these labels would mean nothing, with the remedy. Empty if they are fine."""
        total, labelled, predicted = self._pairs.total(), Counter[int](), Counter[int]()
        if total < _FEWEST:
            return ""
        for (label, prediction), count in self._pairs.items():
            labelled[label] += count
            predicted[prediction] += count
        right = sum(self._pairs[label, label] for label in labelled) / total
        lead = f"The float model gets {right:.1%} of the labels right"
        # Labels of a single class leave nothing to tell apart.
        chance = sum(n * predicted[label] for label, n in labelled.items()) / total**2
        chance = chance if len(labelled) > 1 else 0.0
        luck = 2 * math.sqrt(chance / (1 - chance) / total)
        if right - chance < (1 - chance) * min(max(luck, _LEAST_KAPPA), _LEAST_KAPPA_OF_FEW):
            return f"{lead}, and guessing would get {chance:.1%}. {_REMEDY}"
        if taken := self._misnumbered(labelled):
            return f"{lead}, and takes the class {taken[0]} for {taken[1]}. {_REMEDY}"
        return ""

    def _misnumbered(self, labelled: Counter[int]) -> tuple[int, int] | None:
        """A missing folder shifts only the classes after it, and those stay far over chance."""

        def unrecognized(label: int) -> bool:
            return self._pairs[label, label] <= _HARDLY * labelled[label]

        shifted = {
            (label, other): count
            for (label, other), count in sorted(self._pairs.items())
            if count >= max(_MOSTLY * labelled[label], _FEWEST_OF_A_CLASS)
            and unrecognized(label)
            and unrecognized(other)
        }
        enough = sum(shifted.values()) >= _MISNUMBERED_SHARE * labelled.total()
        return next(iter(shifted)) if enough else None
