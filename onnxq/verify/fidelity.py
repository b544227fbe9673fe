"""How close a model's outputs are to the float model's, summed as the batches go by."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnxq.data import Batch
from onnxq.data.labels import IGNORED, LabelTally
from onnxq.errors import LabelError
from onnxq.graph.interface import Array
from onnxq.graph.output_kinds import OutputKind, OutputSpec, output_kind
from onnxq.verify.output_error import OutputError, PartError, log_probabilities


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


@dataclass(frozen=True)
class OutputScore:
    name: str
    sqnr_db: float | None  # for float outputs
    equal: float | None  # percent of values, for the others
    reshaped: float = 0.0  # percent of batches with another shape than float's; they are left out
    parts: tuple[PartError, ...] = ()  # of a float output: the whole, and its weakest channel
    lost_numbers: bool = False  # it has NaN or infinity where the float model has a number
    float_nan: bool = False  # the float model has NaN in it, or no finite value at all

    @property
    def reshaped_text(self) -> str:
        return (
            f"The output {self.name!r} has another shape than the float model's in "
            f"{self.reshaped:.0f}% of the batches."
        )

    @property
    def channel(self) -> PartError | None:
        return self.parts[1] if len(self.parts) > 1 else None


@dataclass(frozen=True)
class Fidelity:
    """`kl`, `agreement` and the top-1s are of the first output, where it holds classes."""

    samples: int
    outputs: tuple[OutputScore, ...]
    kl: float | None = None
    agreement: float | None = None
    float_top1: float | None = None
    top1: float | None = None
    decisions: int = 0  # how many choices of class were made
    lost: int = 0  # those that float got right and this model wrong
    gained: int = 0
    float_metric: float | None = None  # the user's own, where one was given
    metric: float | None = None
    label_fault: str = ""  # why the data's labels were left out
    label_doubt: str = ""  # why they cannot be the float model's
    learned_labels: bool = False  # they are this model's, though, as after training for a new task
    sure_of_classes: bool = False  # the model or the user shows that the first output holds them
    ragged: bool = False  # the model's sizes follow from values, as a detector's count of boxes

    @property
    def faults(self) -> list[str]:
        """What is wrong with the outputs, whatever the limits."""
        found = [
            f"The output {o.name!r} has NaN or infinity where the float model has numbers."
            for o in self.outputs
            if o.lost_numbers
        ]
        return found + [o.reshaped_text for o in self.outputs if o.reshaped and not self.ragged]

    @property
    def sqnr_db(self) -> float | None:
        """Of the first float output."""
        return next((output.sqnr_db for output in self.outputs if output.sqnr_db is not None), None)

    @property
    def weakest(self) -> OutputScore | None:
        scored = (output for output in self.outputs if output.sqnr_db is not None)
        return min(scored, key=lambda output: output.sqnr_db or 0.0, default=None)


def as_array(output: Any) -> Array:
    """A tensor as it is, ZipMap's dictionaries as rows, and a sequence as all of its values."""
    if isinstance(output, dict):
        return np.array([output[key] for key in sorted(output)])
    if isinstance(output, list) and output:
        parts = [as_array(item) for item in output]
        return np.stack(parts) if isinstance(output[0], dict) else np.concatenate(parts, axis=None)
    return np.zeros(0) if output is None else np.asarray(output)


def real_rows(output: Any, batch: Batch) -> Array:
    """The output without the rows that only filled a fixed batch size."""
    values = as_array(output)
    padded = batch.padding and values.shape[:1] == (batch.count + batch.padding,)
    return values[: batch.count] if padded else values


@dataclass
class Tally:
    specs: Mapping[str, OutputSpec] = field(default_factory=dict)
    samples: int = 0
    classes: Classes | None = None
    _errors: dict[str, OutputError] = field(default_factory=dict)
    _by_output: dict[str, Counter[str]] = field(default_factory=dict)
    _sums: Counter[str] = field(default_factory=Counter)
    _labels: tuple[LabelTally, ...] = field(default_factory=lambda: (LabelTally(), LabelTally()))
    # A lone score per sample is kept, since only all of them show whether it is a probability.
    _columns: list[Array] = field(default_factory=list)  # each is (expected, got, labels)

    def add(self, expected: dict[str, Array], got: dict[str, Array], batch: Batch) -> None:
        for name, values in expected.items():
            self._by_output.setdefault(name, Counter()).update(_differences(values, got[name]))
            if values.dtype.kind == "f" and values.shape == got[name].shape:
                error = OutputError(name, self.specs.get(name, OutputSpec()))
                self._errors.setdefault(name, error).add(values, got[name])
        first = next(iter(expected))
        if not self.samples:
            self.classes = _classes(expected[first], self.specs.get(first), batch.labels)
        self.samples += batch.count
        if not expected[first].size or expected[first].shape != got[first].shape:
            return
        if self.classes:
            self._add_choices(self.classes, expected[first], got[first], batch.labels)
        elif batch.labels is not None and is_column(expected[first], batch.labels):
            self._columns.append(
                np.stack([v.ravel() for v in (expected[first], got[first], batch.labels)])
            )

    def total(self) -> Fidelity:
        if self._columns:
            expected, got, labels = np.concatenate(self._columns, axis=1)
            if np.isin(labels, (0, 1, IGNORED)).all():
                self._add_choices(*as_two_classes(expected, got), labels)
        sums, self._columns = self._sums, []

        def mean(key: str, count: str, unit: float = 100) -> float | None:
            return unit * sums[key] / sums[count] if key in sums and sums[count] else None

        outputs = tuple(
            _score(n, found, self._errors.get(n)) for n, found in self._by_output.items()
        )
        first = self.specs.get(outputs[0].name, OutputSpec())
        return Fidelity(
            self.samples,
            outputs,
            mean("kl", "choices", 1),
            mean("agreed", "choices"),
            mean("float_hits", "labels"),
            mean("hits", "labels"),
            sums["labels"] or sums["choices"],
            sums["lost"],
            sums["gained"],
            label_doubt=self._labels[0].fault(),
            learned_labels=not self._labels[1].fault(),
            sure_of_classes=first.is_classes or outputs[0].equal is not None,
        )

    def _add_choices(
        self, classes: Classes, expected: Array, got: Array, labels: Array | None
    ) -> None:
        tops = classes.top(expected), classes.top(got)
        sums: dict[str, Any] = {"choices": tops[0].size, "agreed": int(np.sum(tops[0] == tops[1]))}
        if classes.axis is not None:
            with np.errstate(invalid="ignore"):
                divergence = classes.divergence(expected, got)
            sums["kl"] = float(np.nan_to_num(divergence, nan=1e9, posinf=1e9).sum())
        if labels is not None:
            before, after = classes.hits(expected, labels), classes.hits(got, labels)
            counted = {
                "labels": labels != IGNORED,
                "float_hits": before,
                "hits": after,
                "lost": before & ~after,
                "gained": after & ~before,
            }
            sums |= {key: int(hits.sum()) for key, hits in counted.items()}
            for tally, top in zip(self._labels, tops, strict=True):
                tally.add(top, labels)
        self._sums.update(sums)


def _classes(output: Array, spec: OutputSpec | None, labels: Array | None) -> Classes | None:
    if labels is not None or output.dtype.kind != "f":
        return Classes.of(output, labels)
    if spec is None or not spec.may_be_classes:
        return None
    rank = max(output.ndim, -spec.axes[0])
    return Classes(rank + spec.axes[0], spec.kind is OutputKind.PROBABILITIES, rank)


def _differences(expected: Array, got: Array) -> dict[str, int]:
    if expected.shape != got.shape:
        return {"batches": 1, "reshaped": 1}
    batches = int(expected.size > 0)  # two empty results show nothing
    if expected.dtype.kind != "f":
        return {"batches": batches, "values": expected.size, "equal": int(np.sum(expected == got))}
    finite = np.isfinite(expected)
    return {
        "batches": batches,
        "finite": int(finite.any()),
        "float_nan": int(np.isnan(expected).any()),
        "lost": int(
            not np.isfinite(got).all(where=finite) or np.isnan(got[np.isinf(expected)]).any()
        ),
    }


def _score(name: str, sums: Counter[str], error: OutputError | None) -> OutputScore:
    return OutputScore(
        name,
        error.whole.sqnr_db if error else None,
        100 * sums["equal"] / sums["values"] if sums["values"] else None,
        100 * sums["reshaped"] / max(sums["batches"], 1),
        tuple(error.parts()) if error else (),
        sums["lost"] > 0,
        sums["float_nan"] > 0 or bool(error and sums["batches"] and not sums["finite"]),
    )
