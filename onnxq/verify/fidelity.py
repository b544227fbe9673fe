"""How close a model's outputs are to the float model's, summed as the batches go by."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxq.data import Batch, Dataset
from onnxq.data.labels import LabelTally, is_binary
from onnxq.errors import LabelError
from onnxq.graph.interface import Array
from onnxq.graph.outputs import OutputKind, OutputSpec, are_probabilities
from onnxq.verify.figures import Figure, Measurement
from onnxq.verify.metrics import (
    METRICS,
    BoxesKept,
    Compared,
    Files,
    Perplexity,
    Predictions,
    Specs,
    Sqnr,
)
from onnxq.verify.output_error import OutputError, PartError, kl_divergence, log_probabilities
from onnxq.verify.scorer import Scorer

_LOST = "has NaN or infinity where the float model has numbers"
_RETYPED = "is of a float type in only one of the models"

# What each output is measured by, beside its SQNR.
CHANNEL_SQNR = Figure(
    "channel_sqnr_db",
    "Weakest channel of {}",
    " dB",
    ".1f",
    tolerance=("channel_sqnr_db", 3.0),
    since=2,
    remark="about its mean",
)
EQUAL = Figure("equal", "Equal values of {}", "%", tolerance=("agreement_points", 1.0))
RESHAPED = Figure(
    "reshaped",
    "Batches with another shape of {}",
    "%",
    higher_is_better=False,
    tolerance=("reshaped_points", 5.0),
    since=2,
)


@dataclass(frozen=True)
class OutputScore:
    name: str
    sqnr_db: float | None  # for float outputs
    equal: float | None  # percent of values, for the others
    reshaped: float = 0.0  # percent of batches with another shape than float's; they are left out
    parts: tuple[PartError, ...] = ()  # of floats: the whole, its weakest channel, and others
    faults: tuple[str, ...] = ()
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

    @property
    def values(self) -> dict[Figure, float | None]:
        return {
            Sqnr.figure: self.sqnr_db,
            CHANNEL_SQNR: self.channel.sqnr_db if self.channel else None,
            EQUAL: self.equal,
            RESHAPED: self.reshaped,
        }


@dataclass(frozen=True)
class Fidelity:
    """A quantized model's accuracy, beside the float model's."""

    samples: int
    outputs: tuple[OutputScore, ...]
    measurements: tuple[Measurement, ...] = ()  # of the metrics that apply, the main one first
    label_note: str = ""  # why the data's labels were left out
    label_doubt: str = ""  # why they cannot be the float model's
    top1_doubt: str = ""  # why any model would score as well on them, even if they are
    text_doubt: str = ""  # why a decoder's tokens cannot be text that it knows
    learned_labels: bool = False  # they are this model's, as after training for a new task
    sure_of_classes: bool = False  # the model or the user shows that the first output holds them
    ragged: bool = False  # the model's sizes follow from values, as a detector's count of boxes
    no_boxes: bool = False  # the float model is a detector, and finds nothing in the data

    @property
    def main(self) -> Measurement | None:
        """The user's metric, else that of the labels, else what compares with the float model."""
        return next(iter(self.measurements), None)

    def measured(self, name: str) -> Measurement | None:
        return next((m for m in self.measurements if m.figure.name == name), None)

    @property
    def figures(self) -> list[Measurement]:
        """Each output's own figures, and then those of the whole model."""
        own = [
            Measurement(figure, value, output=output.name)
            for output in self.outputs
            for figure, value in output.values.items()
            if value is not None and (figure != RESHAPED or value or self.ragged)
        ]
        return own + [m for m in reversed(self.measurements) if not m.output]

    @property
    def faults(self) -> list[str]:
        """What is wrong with the outputs, whatever the limits."""
        found = [f"The output {o.name!r} {fault}." for o in self.outputs for fault in o.faults]
        return found + [o.reshaped_text for o in self.outputs if o.reshaped and not self.ragged]

    @property
    def sqnr_db(self) -> float | None:
        """Of the first float output."""
        return next((output.sqnr_db for output in self.outputs if output.sqnr_db is not None), None)

    @property
    def kl(self) -> float | None:
        return found.value if (found := self.measured("kl")) else None

    @property
    def agreement(self) -> float | None:
        return found.value if (found := self.measured("agreement")) else None

    @property
    def perplexity(self) -> float | None:
        return found.value if (found := self.measured("perplexity")) else None

    @property
    def float_perplexity(self) -> float | None:
        return found.float_value if (found := self.measured("perplexity")) else None

    @property
    def top1(self) -> float | None:
        return found.value if (found := self.measured("top1")) else None

    @property
    def float_top1(self) -> float | None:
        return found.float_value if (found := self.measured("top1")) else None

    @property
    def rmse(self) -> float | None:
        return found.value if (found := self.measured("rmse")) else None

    @property
    def float_rmse(self) -> float | None:
        return found.float_value if (found := self.measured("rmse")) else None

    @property
    def boxes_kept(self) -> float | None:
        return found.value if (found := self.measured("boxes_kept")) else None

    @property
    def metric(self) -> float | None:
        return found.value if (found := self.measured("metric")) else None

    @property
    def float_metric(self) -> float | None:
        return found.float_value if (found := self.measured("metric")) else None


def fidelity_of(
    batches: Iterable[Compared],
    specs: Specs,
    scorer: Scorer | None = None,
    files: Files = (None, None),
) -> Fidelity:
    """Show every batch to every metric, and look for faults in the outputs and in the labels."""
    metrics = [metric(specs, scorer, files) for metric in METRICS]
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    samples, float_labels, labels = 0, LabelTally(), LabelTally()
    for batch in batches:
        samples += batch.samples
        for metric in metrics:
            metric.update(batch)
        for name, expected in batch.expected.items():
            counts[name].update(_differences(expected, batch.got[name]))
        if (rows := batch.classes) and rows.labels is not None:
            before, after = rows.log_probabilities or (None, None)
            float_labels.add(rows.float_top, rows.labels, before)
            labels.add(rows.top, rows.labels, after)
    (errors,) = (metric.errors for metric in metrics if isinstance(metric, Sqnr))
    outputs = tuple(_score(name, found, errors.get(name)) for name, found in counts.items())
    first = specs.get(outputs[0].name, OutputSpec())
    return Fidelity(
        samples,
        outputs,
        tuple(result for metric in metrics if (result := metric.result())),
        label_doubt=float_labels.fault(),
        top1_doubt=float_labels.top1_fault(),
        text_doubt="".join(metric.doubt for metric in metrics if isinstance(metric, Perplexity)),
        learned_labels=not labels.fault(),
        sure_of_classes=first.is_classes or outputs[0].equal is not None,
        no_boxes=any(isinstance(metric, BoxesKept) and metric.found_none for metric in metrics),
    )


def _differences(expected: Array, got: Array) -> dict[str, int]:
    if expected.shape != got.shape:
        return {"batches": 1, "reshaped": 1}
    batches = int(expected.size > 0)  # two empty results show nothing
    if batches and (expected.dtype.kind == "f") != (got.dtype.kind == "f"):
        return {"batches": 1, _RETYPED: 1}
    if expected.dtype.kind != "f":
        return {"batches": batches, "values": expected.size, "equal": int(np.sum(expected == got))}
    finite = np.isfinite(expected)
    lost = not np.isfinite(got).all(where=finite) or np.isnan(got[np.isinf(expected)]).any()
    has_nan = np.isnan(expected).any()
    return {"batches": batches, "finite": int(finite.any()), "nan": int(has_nan), _LOST: int(lost)}


def _score(name: str, sums: Counter[str], error: OutputError | None) -> OutputScore:
    return OutputScore(
        name,
        error.whole.sqnr_db if error else None,
        100 * sums["equal"] / sums["values"] if sums["values"] else None,
        100 * sums["reshaped"] / max(sums["batches"], 1),
        tuple(error.parts()) if error else (),
        tuple(fault for fault in (_LOST, _RETYPED) if sums[fault]),
        sums["nan"] > 0 or bool(error and sums["batches"] and not sums["finite"]),
    )


@dataclass(frozen=True)
class Classes:
    """Where an output has its classes, and in which form."""

    axis: int | None  # None where the output holds the class numbers themselves
    probabilities: bool = False
    rank: int = 0  # of the output, before a Squeeze takes the first axis from a batch of one
    binary: bool = False  # each value is a row of its own: the score of class 1 against class 0

    @classmethod
    def of(cls, output: Array, labels: Array | None) -> "Classes | None":
        """How to read the float model's output, if it holds classes at all."""
        if output.dtype.kind in "iubUO":
            return cls(None) if labels is None or labels.size == output.size else None
        if matches_each(output, labels):
            return None
        wide = [axis for axis in range(1, output.ndim) if output.shape[axis] > 1]
        if len(wide) == 1:
            axes = wide
        elif labels is not None:  # one label per token or per pixel
            axes = [a for a in wide if output.size == labels.size * output.shape[a]]
            axes.sort(key=lambda a: -int(cls(a).hits(output, labels).sum()))  # where sizes tie
        else:
            axes = wide[-1:] if wide and are_probabilities(output) else []
        if not axes:
            return None
        return cls(axes[0], are_probabilities(np.moveaxis(output, axes[0], -1)), output.ndim)

    def last(self, output: Array) -> Array:
        """The output with its classes along the last axis."""
        if self.binary:
            ones = output.reshape(-1)
            return np.stack([1 - ones if self.probabilities else np.zeros_like(ones), ones], -1)
        unsqueezed = output.reshape((1,) * (self.rank - output.ndim) + output.shape)
        return np.moveaxis(unsqueezed, self.axis or 0, -1)

    def top(self, output: Array) -> Array:
        return (output if self.axis is None else self.last(output).argmax(-1)).reshape(-1)

    def hits(self, output: Array, labels: Array) -> Array:
        if (top := self.top(output)).size != labels.size:
            raise LabelError(
                f"{labels.size} labels do not fit an output of shape {output.shape}. "
                "Give one label for each row."
            )
        return top == labels.reshape(-1)

    def log_probabilities(self, output: Array) -> Array:
        """[rows, classes]."""
        scores = self.last(output)
        return log_probabilities(scores, self.probabilities).reshape(-1, scores.shape[-1])

    def divergence(self, expected: Array, got: Array) -> Array:
        """KL(expected ‖ got) of each row."""
        return kl_divergence(self.log_probabilities(expected), self.log_probabilities(got))

    def predictions(
        self, samples: int, expected: Array, got: Array, labels: Array | None
    ) -> Predictions:
        if labels is not None:
            self.hits(expected, labels)  # refuses labels that do not fit
            labels = labels.reshape(-1)
        scored = self.axis is not None
        logs = (self.log_probabilities(expected), self.log_probabilities(got)) if scored else None
        return Predictions(samples, self.top(expected), self.top(got), logs, labels)


def with_classes(
    batches: Iterable[Compared], specs: Specs, data: Dataset | None
) -> Iterator[Compared]:
    """Add the first output's predictions, where the first batch shows that it holds classes.

    The labels are read as classes only if their `data` is given. Lone scores come last, as a batch
    of their own, since only all of them show whether they are probabilities.
    """
    classes, columns = None, []
    for index, batch in enumerate(batches):
        first, labels = next(iter(batch.expected)), None if data is None else batch.labels
        expected, got = batch.expected[first], batch.got[first]
        if index == 0:
            classes = _classes(expected, specs.get(first), labels)
            if data and classes and classes.axis is not None:
                data.check_labels(classes.last(expected).shape[-1])
        comparable = expected.size and expected.shape == got.shape
        if batch.tokens and labels is None:
            before, after = batch.tokens.tops
            batch = replace(batch, classes=Predictions(batch.samples, before, after, None, None))
        elif comparable and classes:
            rows = classes.predictions(batch.samples, expected, got, labels)
            batch = replace(batch, classes=rows)
        elif comparable and labels is not None and _scores_labels(expected, labels):
            columns.append(np.stack([expected.ravel(), got.ravel(), labels.ravel()]))
        yield batch
    if columns and (binary := _as_two_classes(*np.concatenate(columns, axis=1))):
        yield Compared(0, {}, {}, classes=binary)


def matches_each(output: Array, labels: Array | None) -> bool:
    """Whether there is one label for each value, as for a binary classifier or a regressor."""
    floats = output.dtype.kind == "f"
    return floats and labels is not None and output.squeeze().shape == labels.squeeze().shape


def _scores_labels(output: Array, labels: Array) -> bool:
    """One score for each sample, or a row of them. Whole maps would be too much to keep."""
    return matches_each(output, labels) and sum(size > 1 for size in output.shape[1:]) <= 1


def _as_two_classes(expected: Array, got: Array, labels: Array) -> Predictions | None:
    """The scores are class 1's probabilities, or its logits if the float model's leave 0..1."""
    if not is_binary(labels):
        return None
    probabilities = bool(expected.min() >= 0 and expected.max() <= 1)
    return Classes(1, probabilities, binary=True).predictions(len(labels), expected, got, labels)


def _classes(output: Array, spec: OutputSpec | None, labels: Array | None) -> Classes | None:
    if labels is not None or output.dtype.kind != "f":
        return Classes.of(output, labels)
    if spec is None or not spec.may_be_classes:
        return None
    rank = max(output.ndim, -spec.axes[0])
    return Classes(rank + spec.axes[0], spec.kind is OutputKind.PROBABILITIES, rank)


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
