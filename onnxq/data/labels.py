"""Whether labels belong to a model, from how often the float model gets them right."""

import math
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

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
