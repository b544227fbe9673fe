"""Reading an output as a choice among classes."""

from dataclasses import dataclass

import numpy as np

from onnxq.errors import LabelError
from onnxq.graph.interface import Array
from onnxq.graph.output_kinds import OutputKind, output_kind
from onnxq.verify.output_error import log_probabilities


@dataclass(frozen=True)
class Classes:
    axis: int | None  # None where the output holds the class numbers themselves
    probabilities: bool = False
    rank: int = 0  # of the output, before a Squeeze takes the first axis from a batch of one

    @classmethod
    def of(cls, output: Array, labels: Array | None) -> "Classes | None":
        """How to read the float model's output, if it holds classes at all."""
        if output.dtype.kind in "iubUO":
            return cls(None) if labels is None or labels.size == output.size else None
        wide = [axis for axis in range(1, output.ndim) if output.shape[axis] > 1]
        if len(wide) == 1:
            axes = wide
        elif labels is not None:  # one label per token or per pixel
            axes = [a for a in wide if output.size == labels.size * output.shape[a]]
            axes.sort(key=lambda a: -int(cls(a).hits(output, labels).sum()))  # where sizes tie
        else:
            axes = wide[-1:] if output_kind(output) is OutputKind.PROBABILITIES else []
        if not axes:
            return None
        kind = output_kind(np.moveaxis(output, axes[0], -1))
        return cls(axes[0], kind is OutputKind.PROBABILITIES, output.ndim)

    def last(self, output: Array) -> Array:
        """The output with its classes along the last axis."""
        return np.moveaxis(
            output.reshape((1,) * (self.rank - output.ndim) + output.shape), self.axis or 0, -1
        )

    def top(self, output: Array) -> Array:
        return (output if self.axis is None else self.last(output).argmax(-1)).reshape(-1)

    def hits(self, output: Array, labels: Array) -> Array:
        if (top := self.top(output)).size != labels.size:
            raise LabelError(
                f"{labels.size} labels do not fit an output of shape {output.shape}. "
                "Give one label for each row."
            )
        return top == labels.reshape(-1)

    def divergence(self, expected: Array, got: Array) -> Array:
        """KL(expected ‖ got) of each row."""
        kind = OutputKind.PROBABILITIES if self.probabilities else OutputKind.LOGITS
        p, q = (log_probabilities(self.last(v).astype(np.float64), kind) for v in (expected, got))
        return np.sum(np.exp(p) * np.where(np.isfinite(p), p - q, 0), axis=-1).reshape(-1)


def is_column(output: Array, labels: Array | None) -> bool:
    """Whether there is one score for each label, as a binary classifier gives."""
    single = output.dtype.kind == "f" and all(size == 1 for size in output.shape[1:])
    return single and labels is not None and output.size == labels.size


def as_two_classes(expected: Array, got: Array) -> tuple[Classes, Array, Array]:
    """Class 1's probabilities, or its logits if the float model leaves 0..1, with class 0's."""
    probabilities = bool(expected.min() >= 0 and expected.max() <= 1)
    before, after = (
        np.stack([1 - scores if probabilities else np.zeros_like(scores), scores], axis=1)
        for scores in (expected, got)
    )
    return Classes(1, probabilities), before, after
