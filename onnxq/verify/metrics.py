"""The metrics by which a quantized model is held against the float one.

To add one, subclass `Metric` and list the class in `METRICS`. It then shows in JSON, in the
terminal and in the report. Baselines keep it if its figure has a tolerance.
"""

import math
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar

import numpy as np

from onnxq.data.labels import IGNORED
from onnxq.graph.interface import Array
from onnxq.graph.outputs import OutputSpec
from onnxq.verify.boxes import box_reader, count_kept
from onnxq.verify.figures import Z_95, Figure, Measurement, paired_interval, share_interval
from onnxq.verify.output_error import Noise, OutputError, kl_divergence
from onnxq.verify.scorer import Scorer
from onnxq.verify.tokens import TokenScores

Outputs = dict[str, Array]
Specs = Mapping[str, OutputSpec]
Files = tuple[Path | None, Path | None]  # of the float model and the quantized one

_WORST_KL = 1e9  # of a row that is not numbers, since JSON has no infinity
_WORST_SQUARES = 1e80
_WORST_LOSS = 30.0  # of a token, in nats
# Of a blind guess's loss. A trained model has a third of it, and most of it on shuffled tokens.
_NEARLY_BLIND, _FEWEST_TOKENS = 0.8, 32
# Targets are not the model's if its correlation with them is within so many standard errors of 0,
# and its squared error is so many times that of their mean. A weak model's is about the same.
_CHANCE, _WORSE_THAN_MEAN, _FEWEST_TARGETS = 3.0, 1.2, 16


@dataclass(frozen=True)
class Predictions:
    """The first output, read as classes. Each row is a sample, a token or a pixel."""

    samples: int
    float_top: Array  # each row's top class
    top: Array
    # Both models' log-probabilities, [rows, classes]. None where the output holds class numbers.
    log_probabilities: tuple[Array, Array] | None
    labels: Array | None


@dataclass(frozen=True)
class Compared:
    """What the float model and the quantized one make of one batch."""

    samples: int
    expected: Outputs
    got: Outputs
    labels: Array | None = None
    classes: Predictions | None = None
    elements: Outputs = field(default_factory=dict)  # of a sequence: the element of each value
    targets: Array | None = None  # the labels as floats
    images: bool = False  # the models were fed images, or maps of features
    ragged: bool = False  # their sizes follow from values
    tokens: TokenScores | None = None  # of a decoder's logits
    caches: tuple[Outputs, Outputs] = ({}, {})  # its other outputs: the float model's, and these


@dataclass
class Metric(ABC):
    """Sees every batch once, and then gives one number."""

    figure: ClassVar[Figure]  # its name and its direction
    specs: Specs  # what each output holds
    scorer: Scorer | None  # the user's own, if there is one
    files: Files
    sums: Counter[str] = field(default_factory=Counter)  # over the batches so far

    @abstractmethod
    def update(self, batch: Compared) -> None: ...

    @abstractmethod
    def result(self) -> Measurement | None:
        """None where it does not apply to these outputs or this data."""


@dataclass
class UserMetric(Metric):
    """The function is called once per model with all samples, since few scores are a mean."""

    figure = Figure(
        "metric", "Your metric", form=".5g", of_task=True, tolerance=("metric_percent", 0.5)
    )
    batches: list[Compared] = field(default_factory=list)

    def update(self, batch: Compared) -> None:
        if self.scorer and not self.scorer.runs_model:
            truth = batch.targets if batch.labels is None else batch.labels
            before, after = batch.expected | batch.caches[0], batch.got | batch.caches[1]
            self.batches.append(Compared(batch.samples, before, after, truth))

    def result(self) -> Measurement | None:
        if not (scorer := self.scorer):
            return None
        if scorer.runs_model:
            before, after = map(scorer.of_file, self.files)
        else:
            before = self._score(scorer, [batch.expected for batch in self.batches])
            after = self._score(scorer, [batch.got for batch in self.batches])
        figure = replace(self.figure, higher_is_better=not scorer.lower_is_better)
        return Measurement(figure, after, before)

    def _score(self, scorer: Scorer, outputs: Sequence[Outputs]) -> float:
        joined = {name: _joined([batch[name] for batch in outputs]) for name in outputs[0]}
        labels = [batch.labels for batch in self.batches if batch.labels is not None]
        return scorer.score(joined, _joined(labels) if labels else None)


class TargetError(Metric):
    """A regressor's root mean square error: its first output against the data's float targets."""

    figure = Figure(
        "rmse",
        "RMS error",
        form=".5g",
        higher_is_better=False,
        of_task=True,
        tolerance=("metric_percent", 0.5),
        since=2,
    )

    def update(self, batch: Compared) -> None:
        if (given := batch.labels if batch.targets is None else batch.targets) is None:
            return
        targets, name = given.astype(np.float64).squeeze(), next(iter(batch.expected))
        outputs = [batch.expected[name].squeeze(), batch.got[name].squeeze()]
        as_classes = batch.classes and batch.classes.labels is not None
        if as_classes or any(v.shape != targets.shape or v.dtype.kind != "f" for v in outputs):
            self.sums["unfit"] += 1
            return
        counted = targets != IGNORED
        targets, outputs = targets * counted, [np.where(counted, v, 0) for v in outputs]
        rows = batch.samples if targets.size % batch.samples == 0 else 1
        before, after = (np.square(v - targets).reshape(rows, -1).sum(1) for v in outputs)
        after = np.nan_to_num(after, nan=_WORST_SQUARES, posinf=_WORST_SQUARES)
        totals = {"before": before, "after": after, "spread": np.square(after - before)}
        totals |= {"targets": targets, "squares": targets**2, "outputs": outputs[0]}
        totals |= {"products": targets * outputs[0]}
        self.sums.update({key: values.sum().item() for key, values in totals.items()})
        self.sums.update(rows=rows, values=int(counted.sum()))
        self.sums["graded"] += not np.isin(targets, (0, 1)).all()

    def result(self) -> Measurement | None:
        sums = self.sums
        # Zeros and ones alone mark classes, or a mask.
        if sums["unfit"] or not sums["graded"] or self._unrelated():
            return None
        before, after = (math.sqrt(sums[key] / sums["values"]) for key in ("before", "after"))
        # The values of one sample err together. A difference of squares is the rise times the sum.
        variance = max(sums["spread"] - (sums["after"] - sums["before"]) ** 2 / sums["rows"], 0)
        margin = Z_95 * math.sqrt(variance) / sums["values"] / (before + after or 1)
        interval = after - before - margin, after - before + margin
        return Measurement(self.figure, after, before, interval)

    def _unrelated(self) -> bool:
        """Whether neither model follows the targets, so that any model would pass."""
        count = self.sums["values"]
        keys = ("targets", "outputs", "squares", "products", "before")
        target, output, square, product, error = (self.sums[key] / count for key in keys)
        variance, covariance = square - target**2, product - target * output
        own_variance = error - (output - target) ** 2 - variance + 2 * covariance
        chance = _CHANCE * math.sqrt(max(variance * own_variance, 0) / count)
        worse = min(error, self.sums["after"] / count) > _WORSE_THAN_MEAN * variance
        return count >= _FEWEST_TARGETS and worse and covariance < chance


class Top1(Metric):
    """The percentage of labels that a model gets right."""

    figure = Figure("top1", "Top-1", "%", of_task=True, tolerance=("top1_points", 0.5))

    def update(self, batch: Compared) -> None:
        if (rows := batch.classes) and rows.labels is not None:
            before, after = rows.float_top == rows.labels, rows.top == rows.labels
            self.sums.update(samples=rows.samples, labels=int(np.sum(rows.labels != IGNORED)))
            for key, hits in {"before": before, "after": after, "both": before & after}.items():
                self.sums[key] += int(hits.sum())

    def result(self) -> Measurement | None:
        if not (count := self.sums["labels"]):
            return None
        before, after, both = (self.sums[key] for key in ("before", "after", "both"))
        lost, gained = (before - both) / count, (after - both) / count
        # The pixels or tokens of one sample err together, so each sample counts once.
        interval = paired_interval(lost, gained, min(self.sums["samples"], count))
        return Measurement(self.figure, 100 * after / count, 100 * before / count, interval)


class BoxesKept(Metric):
    """The percentage of a detector's boxes that it still finds, in the same class and place."""

    figure = Figure(
        "boxes_kept", "Boxes kept", "%", tolerance=("agreement_points", 1.0), since=2,
        remark="of the float model's",
    )  # fmt: skip

    def update(self, batch: Compared) -> None:
        outputs = batch.expected.values()
        self.sums["images"] += batch.images
        if self.sums["unfit"] or not batch.images or not all(values.size for values in outputs):
            return
        same_form = all(v.ndim == batch.got[name].ndim for name, v in batch.expected.items())
        if not (same_form and (read := box_reader(batch.expected, batch.samples, batch.ragged))):
            self.sums["unfit"] += 1
            return
        with np.errstate(all="ignore"):
            for boxes, kept in map(count_kept, read(batch.expected), read(batch.got)):
                self.sums.update(boxes=boxes, kept=kept)

    @property
    def found_none(self) -> bool:
        """Whether the float model is a detector, and has no box in any image."""
        return bool(self.sums["images"]) and not (self.sums["unfit"] or self.sums["boxes"])

    def result(self) -> Measurement | None:
        if self.sums["unfit"] or not (boxes := self.sums["boxes"]):
            return None
        kept = self.sums["kept"] / boxes
        return Measurement(self.figure, 100 * kept, 100.0, share_interval(1 - kept, boxes))


class Agreement(Metric):
    """The percentage of top classes that are the float model's."""

    figure = Figure("agreement", "Top-1 agreement", "%", tolerance=("agreement_points", 1.0))

    def update(self, batch: Compared) -> None:
        if rows := batch.classes:
            agreed = int(np.sum(rows.top == rows.float_top))
            self.sums.update(samples=rows.samples, rows=rows.top.size, agreed=agreed)

    def result(self) -> Measurement | None:
        if not (rows := self.sums["rows"]):
            return None
        interval = share_interval(1 - self.sums["agreed"] / rows, min(self.sums["samples"], rows))
        return Measurement(self.figure, 100 * self.sums["agreed"] / rows, 100.0, interval)


class KLDivergence(Metric):
    """The mean over the rows, from the float model's class probabilities."""

    figure = Figure("kl", "KL divergence", form=".3g", higher_is_better=False)

    def update(self, batch: Compared) -> None:
        if batch.classes and batch.classes.log_probabilities and not batch.tokens:
            self._add(kl_divergence(*batch.classes.log_probabilities))

    def _add(self, by_row: Array) -> None:
        total = np.nan_to_num(by_row, nan=_WORST_KL, posinf=_WORST_KL).sum().item()
        self.sums.update(rows=by_row.size, total=total)

    def result(self) -> Measurement | None:
        rows = self.sums["rows"]
        return Measurement(self.figure, self.sums["total"] / rows, 0.0) if rows else None


class TokenDivergence(KLDivergence):
    """A text has so many tokens that this is steady enough for a baseline."""

    figure = replace(
        KLDivergence.figure, title="KL per token", tolerance=("kl_percent", 10.0), since=3
    )

    def update(self, batch: Compared) -> None:
        if batch.tokens:
            self._add(batch.tokens.divergence)


class Perplexity(Metric):
    """Of a decoder, on the next token at each place in the text."""

    figure = Figure(
        "perplexity",
        "Perplexity",
        higher_is_better=False,
        of_task=True,
        tolerance=("perplexity_percent", 1.0),
        since=3,
    )

    def update(self, batch: Compared) -> None:
        if batch.tokens:
            before, after = np.nan_to_num(batch.tokens.losses, nan=_WORST_KL)
            totals = {"before": before, "after": after, "spread": np.square(after - before)}
            self.sums.update({key: values.sum().item() for key, values in totals.items()})
            blind = len(before) * math.log(batch.tokens.vocabulary)
            self.sums.update({"tokens": len(before), "blind": blind})

    @property
    def doubt(self) -> str:
        """Why the text cannot be what the float model reads."""
        if (
            self.sums["tokens"] < _FEWEST_TOKENS
            or self.sums["before"] < _NEARLY_BLIND * self.sums["blind"]
        ):
            return ""
        return (
            "The float model predicts these tokens hardly better than a guess. Check that they "
            "come from real text, and from the model's own tokenizer."
        )

    def result(self) -> Measurement | None:
        if not (count := self.sums["tokens"]):
            return None
        before, after, spread = (self.sums[key] / count for key in ("before", "after", "spread"))
        margin = Z_95 * math.sqrt(max(spread - (after - before) ** 2, 0) / count)
        losses = np.minimum([before, after, after - margin, after + margin], _WORST_LOSS)
        own, value, low, high = np.exp(losses).tolist()
        return Measurement(self.figure, value, own, (low - own, high - own))


@dataclass
class CacheSqnr(Metric):
    """Of the one among a decoder's caches that has the lowest."""

    figure = Figure(
        "cache_sqnr_db", "SQNR of the caches", " dB", ".1f", tolerance=("sqnr_db", 1.0), since=3
    )
    noises: defaultdict[str, Noise] = field(default_factory=lambda: defaultdict(Noise))

    def update(self, batch: Compared) -> None:
        before, after = batch.caches
        for name in (name for name in before if before[name].shape == after[name].shape):
            self.noises[name].add(before[name], after[name])

    def result(self) -> Measurement | None:
        figure = replace(self.figure, remark=f"the lowest of {len(self.noises)}")
        lowest = min((noise.sqnr_db for noise in self.noises.values()), default=None)
        return None if lowest is None else Measurement(figure, lowest)


@dataclass
class Sqnr(Metric):
    """Signal over quantization noise. The result is that of the float output with the lowest."""

    figure = Figure("sqnr_db", "SQNR of {}", " dB", ".1f", tolerance=("sqnr_db", 1.0))
    errors: dict[str, OutputError] = field(default_factory=dict)

    def update(self, batch: Compared) -> None:
        for name, expected in batch.expected.items():
            got = batch.got[name]
            if expected.dtype.kind == got.dtype.kind == "f" and expected.shape == got.shape:
                error = OutputError(name, self.specs.get(name, OutputSpec()))
                error = self.errors.setdefault(name, error)
                error.add(expected, got, batch.elements.get(name))

    def result(self) -> Measurement | None:
        each = (Measurement(self.figure, e.whole.sqnr_db, output=n) for n, e in self.errors.items())
        return min(each, key=lambda measurement: measurement.value, default=None)


# The first that applies is the main one: `--max-drop` limits it, and a report leads with it.
METRICS: tuple[type[Metric], ...] = (
    UserMetric,
    TargetError,
    Top1,
    Perplexity,
    BoxesKept,
    Agreement,
    KLDivergence,
    TokenDivergence,
    Sqnr,
    CacheSqnr,
)


def _joined(batches: Sequence[Array]) -> Array | list[Array]:
    """A copy as one array along the first axis, or as a list where the other sizes differ."""
    if len({batch.shape[1:] for batch in batches}) > 1:
        return [batch.copy() for batch in batches]
    return np.concatenate([np.atleast_1d(batch) for batch in batches])
