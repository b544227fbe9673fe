"""Reading labels, and telling from the float model's answers whether its classes are theirs."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import accumulate
from operator import mul

import numpy as np

from onnxq.data.stored import Pieces, Stored, lost_in_cast
from onnxq.graph.interface import Array

IGNORED = -100  # the label of a position that does not count, as torch and Hugging Face mark it
_FEWEST = 8
# Cohen's kappa that counts as better than chance, with many labels and with few.
_LEAST_KAPPA, _LEAST_KAPPA_OF_FEW = 0.15, 0.3
# A class is misnumbered if it is hardly ever recognized, and mostly taken for one other.
_HARDLY, _MOSTLY, _FEWEST_OF_A_CLASS, _MISNUMBERED_SHARE = 0.05, 0.7, 5, 0.04
_IMBALANCED = 2 / 3  # the top-1 of guessing, past which a weak model's top choice shows little
# A class is merged into a label if it has this share of it, and the model gets the rest this right.
_MERGED_SHARE, _WELL_KNOWN, _FEWEST_CLASSES = 0.3, 0.9, 3
_REMEDY = (
    "Check the pre-processing, and that the classes are numbered as the model numbers them: "
    "folders count in sorted order, unless their names are numbers."
)


def is_binary(labels: Array) -> bool:
    return bool(np.isin(labels, (0, 1, IGNORED)).all())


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
    """A class for each token, pixel or score, as [count, 1, ...]. Masks stay in a small type."""
    stacked = len(stored.shape) > 2 and stored.shape[0] * stored.shape[1] == count
    if stored.dtype.kind not in "biuf" or len(stored.shape) < 2 or not stored.size:
        return None
    floats = stored.dtype.kind == "f"
    if floats and not all(map(is_binary, stored.blocks())):
        return None
    if stored.shape[0] != count and not stacked:
        return None
    sample = stored.shape[1 if stored.shape[0] == count else 2 :]
    return np.array(stored.whole(), np.int8 if floats else None).reshape(count, 1, *sample)


def label_rows(stored: Stored, count: int) -> Array | None:
    """The labels of samples that are single rows, as [count, 1, ...]."""
    if count == 1 and stored.shape[:1] != (1,):  # a lone sample's may lack the axis of samples
        stored = replace(stored, shape=(1, *stored.shape))
    labels = class_labels(stored, count)
    return _dense_labels(stored, count) if labels is None else labels[:, None]


def target_reader(stored: Stored, count: int) -> Callable[[int], Array] | None:
    """Each sample's values for a regressor. None unless the array is finite floats for each."""
    sizes = list(accumulate(stored.shape[:2], mul))
    if stored.dtype.kind != "f" or not stored.size or count not in (1, *sizes):
        return None
    if not all(np.isfinite(block).all() for block in stored.blocks()):
        return None
    return Pieces(stored, stored.shape[sizes.index(count) + 1 if count in sizes else 0 :])


def bad_labels(stored: Stored, count: int, origin: str) -> str:
    if stored.dtype.kind == "f" and not all(np.isfinite(block).all() for block in stored.blocks()):
        return (
            f"The labels in {origin} hold NaN or infinity. Write {IGNORED} for a label or target "
            "that is not known."
        )
    return (
        f"The labels in {origin} ({stored.dtype}, shape {list(stored.shape)}) do not give classes "
        f"for each of its {count} samples. Give whole numbers, one-hot rows or an integer for each "
        "token or pixel, or leave the labels out."
    )


@dataclass
class LabelTally:
    """The confusion matrix, summed as the batches go by."""

    _pairs: Counter[tuple[int, int]] = field(default_factory=Counter)  # (label, prediction)

    _confidence: Counter[str] = field(default_factory=Counter)  # sums, of the top probability

    def add(self, predicted: Array, labels: Array, log_probabilities: Array | None = None) -> None:
        """`log_probabilities` is [rows, classes]."""
        if predicted.dtype.kind not in "biu":
            return
        counted = labels.ravel() != IGNORED
        predicted, labels = predicted.ravel()[counted], labels.ravel()[counted]
        # One complex number holds both, and sorts far faster than rows do.
        pairs, counts = np.unique(labels + 1j * predicted, return_counts=True)
        for pair, count in zip(pairs, counts, strict=True):
            self._pairs[int(pair.real), int(pair.imag)] += int(count)
        if log_probabilities is not None:
            top, hits = np.exp(log_probabilities.max(1)[counted]), predicted == labels
            self._confidence.update(all=top.sum(), squared=top @ top, right=top @ hits)

    def __len__(self) -> int:
        return self._pairs.total()

    def fault(self) -> str:
        """Why these cannot be the model's own labels, with the remedy. Empty if they can."""
        if len(self) < _FEWEST:
            return ""
        if self._near_chance and not (self._chance > _IMBALANCED and self._is_surer_where_right):
            return f"{self._lead}, and guessing would get {self._chance:.1%}. {_REMEDY}"
        if taken := self._misnumbered(self._totals(0)):
            return f"{self._lead}, and takes the class {taken[0]} for {taken[1]}. {_REMEDY}"
        return ""

    def top1_fault(self) -> str:
        """Why a collapsed model would score as well on these labels, even if they are right."""
        if self and (self._near_chance if len(self) >= _FEWEST else not self._right):
            return f"{self._lead}, and so would a model that guesses. Use --min-sqnr, or more data."
        return ""

    def merged_classes(self) -> str:
        """A class that no label names, though the model finds it and knows all of the others."""
        labelled, predicted = self._totals(0), self._totals(1)
        if len(labelled) < max(_FEWEST_CLASSES, max(predicted, default=0) / 2):
            return ""  # the labels may well be a few of the model's classes
        for (label, other), count in self._pairs.items():
            many = max(_MERGED_SHARE * labelled[label], _MISNUMBERED_SHARE * len(self), _FEWEST)
            known = self._right * len(self) >= _WELL_KNOWN * (len(self) - count)
            if other not in labelled and count >= many and known:
                return (
                    f"{self._lead}, but {count} samples that it takes for the class {other} have "
                    f"the label {label}, and none has {other}. {_REMEDY}"
                )
        return ""

    def _totals(self, side: int) -> Counter[int]:
        """By label, or with 1 by prediction."""
        totals = Counter[int]()
        for pair, count in self._pairs.items():
            totals[pair[side]] += count
        return totals

    @property
    def _right(self) -> float:
        return sum(n for (label, other), n in self._pairs.items() if label == other) / len(self)

    @property
    def _lead(self) -> str:
        return f"The float model gets {self._right:.1%} of the labels right"

    @property
    def _chance(self) -> float:
        """Labels of a single class leave nothing to tell apart."""
        labelled, predicted = self._totals(0), self._totals(1)
        both = sum(count * predicted[label] for label, count in labelled.items())
        return both / len(self) ** 2 if len(labelled) > 1 else 0.0

    @property
    def _near_chance(self) -> bool:
        chance = self._chance
        luck = 2 * math.sqrt(chance / (1 - chance) / len(self))
        least_kappa = min(max(luck, _LEAST_KAPPA), _LEAST_KAPPA_OF_FEW)
        return self._right - chance < (1 - chance) * least_kappa

    @property
    def _is_surer_where_right(self) -> bool:
        """A weak model may always answer the common class, and still rank the samples well."""
        sums = (self._confidence[key] for key in ("all", "squared", "right"))
        mean, square, if_right = (total / len(self) for total in sums)
        variance = max(square - mean**2, 1e-12) * self._right * (1 - self._right)
        return if_right - mean * self._right > 2 * math.sqrt(variance / len(self))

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
