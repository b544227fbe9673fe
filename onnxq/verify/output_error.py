"""One float output's error, judged for what the output holds."""

import math
from dataclasses import dataclass, field, replace

import numpy as np
from scipy.special import log_softmax

from onnxq.graph.interface import Array
from onnxq.graph.outputs import LEAST_PROBABILITY, MASKED_LOGIT, OutputKind, OutputSpec
from onnxq.numerics.channels import ChannelMoments

AIM_DB = 20.0
# JSON has no infinity. These stand for identical outputs, and for ones that are not numbers.
_BEST_DB, _WORST_DB = 200.0, -200.0
# Up to this many channels, each is held to a limit in full. More are used together, as features
# are, and the weakest may have that many times the noise, up to a ceiling.
_FEW_CHANNELS, _MOST_LEEWAY = 16, 8.0
_NEGLIGIBLE_KL = 0.02
# A channel is judged about each position's mean if its samples differ by a share of its variance
# between these. Under the first it is a constant map.
_CONSTANT_SHARE, _VARYING_SHARE = 1e-10, 0.1
_FEWEST_DIFFERENCES = 64
_VALUES_AT_ONCE = 2**22


def decibels(signal: float, noise: float) -> float:
    if noise == 0:
        return _BEST_DB
    ratio = signal / noise
    return min(max(10 * math.log10(ratio), _WORST_DB), _BEST_DB) if ratio > 0 else _WORST_DB


@dataclass
class Noise:
    """Powers, summed over batches."""

    signal: float = 0.0
    noise: float = 0.0

    def add(self, expected: Array, got: Array) -> "Noise":
        if not (finite := np.isfinite(expected)).all():  # a mask's -inf is neither
            expected, got = expected[finite], got[finite]
        self.signal += float(np.square(expected, dtype=np.float64).sum())
        self.noise += float(np.square(np.subtract(expected, got, dtype=np.float64)).sum())
        return self

    @property
    def ratio(self) -> float:
        """Noise over signal. A signal of zeros has no scale to judge by."""
        if not math.isfinite(self.noise):
            return math.inf
        return self.noise / self.signal if self.signal else 0.0

    @property
    def sqnr_db(self) -> float:
        return decibels(self.signal, self.noise)


@dataclass(frozen=True)
class PartError:
    """How far one part of an output is from float: the whole of it, a joined piece or a channel."""

    part: str
    noise: float  # over its signal; a channel's is taken about its mean
    error: float = 0.0  # the same, as it counts against the aim
    kl: float | None = None  # where the part holds classes
    tensor: str = ""

    @property
    def error_db(self) -> float:
        return decibels(1.0, self.error)

    @property
    def sqnr_db(self) -> float:
        return decibels(1.0, self.noise)

    @property
    def text(self) -> str:
        if self.kl is None:
            return f"{self.part} has an SQNR of {self.sqnr_db:.1f} dB"
        return (
            f"{self.part} has a KL divergence of {self.kl:.3g} from float, which counts as "
            f"{self.error_db:.1f} dB"
        )


@dataclass
class OutputError:
    """Sums over batches. Positions that the float model masks, or has no number at, are left out."""

    name: str
    spec: OutputSpec
    noun: str = "output"
    whole: Noise = field(default_factory=Noise)
    _moments: ChannelMoments = field(default_factory=ChannelMoments)
    _by_channel: Array | None = None
    _centred: Noise = field(default_factory=Noise)
    _rows: int = 0
    _divergence: float = 0.0
    _information: float = 0.0  # the float model's divergence from a blind guess
    _shifts: Array = field(default_factory=lambda: np.zeros(3))  # scores, their sum, shared noise
    _joined: dict[int, Noise] = field(default_factory=dict)
    _floor: float = math.inf  # the lowest value beside a mask
    _first: Array | None = None  # a sample, and by channel how the others differ from it:
    _differences: Array = field(default_factory=lambda: np.zeros((2, 1)))  # squared, and how many

    @property
    def label(self) -> str:
        return f"the {self.noun} {self.name!r}"

    def add(self, expected: Array, got: Array, numbers: Array | None = None) -> None:
        """Where the output joins several things, `numbers` says which of them each value is of."""
        if not expected.size:
            return
        expected = self._without_masks(expected, got)
        if numbers is not None and numbers.ndim and not self.spec.is_classes:
            for number in np.unique(numbers).tolist():
                own = numbers == number
                self._joined.setdefault(number, Noise()).add(expected[own], got[own])
        rows = self.spec.rows(expected), self.spec.rows(got)
        count = max(_VALUES_AT_ONCE // rows[0].shape[1], 1)
        with np.errstate(invalid="ignore", over="ignore"):
            if not self.spec.is_classes:
                self._add_positions(expected)
            for start in range(0, len(rows[0]), count):
                piece = rows[0][start : start + count], rows[1][start : start + count]
                self.whole.add(*piece)
                (self._add_classes if self.spec.is_classes else self._add_channels)(*piece)

    def _without_masks(self, expected: Array, got: Array) -> Array:
        """A mask becomes -inf. It is no signal, and its noise is how far it rises among the rest."""
        masked = expected <= (MASKED_LOGIT if self.spec.masked or self.spec.is_classes else -np.inf)
        if not masked.any():
            return expected
        self._floor = float(expected.min(where=~masked, initial=self._floor))
        risen = got[masked & (got > self._floor)]
        self.whole.noise += float(np.square(risen - np.float64(self._floor)).sum())
        return np.where(masked, -np.inf, expected)

    def parts(self) -> list[PartError]:
        """The whole output, and where it holds values, its weakest channel and its joined parts."""
        return [replace(part, tensor=self.name) for part in self._parts()]

    def _parts(self) -> list[PartError]:
        noise = self.whole.ratio
        if noise == math.inf:
            return [PartError(self.label, noise, noise)]
        if self._shifted > max(self._lost, 10 ** (-AIM_DB / 10)):
            label = f"{self.label}, whose scores may be independent,"
            return [PartError(label, self._shifted, self._shifted)]
        if self._rows:
            return [PartError(self.label, noise, self._lost, self._divergence / self._rows)]
        joined = (
            PartError(f"part {number + 1} of {len(self._joined)} of {self.label}", n.ratio, n.ratio)
            for number, n in self._joined.items()
        )
        return [PartError(self.label, noise, noise), *self._weakest_channel(), *joined]

    @property
    def _lost(self) -> float:
        """For small logits, this is noise over signal. A trained classifier bears more noise, since
        most of it falls on classes that are far behind.
        """
        lost = max(self._divergence, 0) / max(self._information, 1e-30)
        # Among few samples, one close call can make most of a small divergence.
        small = self._divergence <= _NEGLIGIBLE_KL * self._rows
        return min(lost, self._centred.ratio) if small else lost

    @property
    def _shifted(self) -> float:
        """The noise that a row's scores share, over their variance. Only a softmax excuses it."""
        count, total, noise = self._shifts
        variation = self.whole.signal - total**2 / max(count, 1)
        return noise / variation if variation > 0 else 0.0

    def _weakest_channel(self) -> list[PartError]:
        if self._by_channel is None or not self._moments.count:
            return []
        signal, chance = self._moments.signal(self.spec.scores)
        squares, counts = self._differences
        varying = squares / np.maximum(2 * counts, 1)
        varying = np.maximum(varying, varying.mean()) if self.spec.scores else varying
        share = varying / signal * (counts >= _FEWEST_DIFFERENCES)
        mapped = (share > _CONSTANT_SHARE) & (share < _VARYING_SHARE)
        noise = self._by_channel / self._moments.count / np.where(mapped, varying, signal)
        index, count = int(np.argmax(noise / chance)), len(noise)
        leeway = chance[index] * min(max(count / _FEW_CHANNELS, 1), _MOST_LEEWAY)
        label = f"channel {index} of {self.label}" if count > 1 else self.label
        label += ", about each position's mean," if mapped[index] else ", about its mean,"
        return [PartError(label, float(noise[index]), float(noise[index] / leeway))]

    def _add_positions(self, expected: Array) -> None:
        """A map that is the same in every sample is no signal, as a channel's mean is none."""
        if expected.ndim <= -min(self.spec.axes, default=-1):  # its first axis is not the samples'
            return
        if self._first is None:
            self._first, expected = expected[:1].copy(), expected[1:]
        if expected.size and expected.shape[1:] == self._first.shape[1:]:
            rows = self.spec.rows(expected - self._first)
            finite = np.isfinite(rows)
            sums = np.square(rows, dtype=np.float64).sum(0, where=finite), finite.sum(0)
            self._differences = self._differences + np.stack(sums)

    def _add_channels(self, expected: Array, got: Array) -> None:
        if self._by_channel is None:
            self._by_channel = np.zeros(expected.shape[1])
        if len(self._by_channel) != expected.shape[1]:  # so those were no channels
            self._by_channel, self._moments = np.zeros(0), ChannelMoments()
            return
        if not (finite := np.isfinite(expected)).all():
            means = expected.sum(0, where=finite) / np.maximum(finite.sum(0), 1)
            expected, got = (np.where(finite, v, means.astype(v.dtype)) for v in (expected, got))
        self._moments.add(expected)
        self._by_channel += np.square(np.subtract(expected, got, dtype=np.float64)).sum(0)

    def _add_classes(self, expected: Array, got: Array) -> None:
        usable = np.isfinite(expected.max(1))
        expected, got = expected[usable].astype(np.float64), got[usable].astype(np.float64)
        probabilities = self.spec.kind is OutputKind.PROBABILITIES
        p, q = (log_probabilities(values, probabilities) for values in (expected, got))
        open_ = expected > MASKED_LOGIT
        counts = np.maximum(open_.sum(1, keepdims=True), 1)
        self._rows += len(p)
        self._divergence += float(kl_divergence(p, q).sum())
        self._information += float(kl_divergence(p, -np.log(counts)).sum())
        # Softmax ignores what a row's scores have in common, however large that is.
        means = [v.sum(1, keepdims=True, where=open_) / counts for v in (expected, got)]
        self._centred.add((expected - means[0])[open_], (got - means[1])[open_])
        if self.spec.may_be_multilabel:
            self._shifts += [np.sum(counts * v) for v in (1, means[0], (means[0] - means[1]) ** 2)]


def log_probabilities(scores: Array, probabilities: bool) -> Array:
    """From probabilities or from logits, with the classes along the last axis."""
    scores = scores.astype(np.float64, copy=False)
    with np.errstate(invalid="ignore", over="ignore"):
        if probabilities:
            return np.log(np.maximum(scores, LEAST_PROBABILITY))
        return log_softmax(scores, axis=-1)


def kl_divergence(p: Array, q: Array) -> Array:
    """KL(p ‖ q) of each row of log-probabilities. A class that `p` rules out adds nothing."""
    with np.errstate(invalid="ignore", over="ignore"):
        weights = np.exp(p)
        return np.sum(weights * np.where(weights == 0, 0, p - q), axis=-1)


def worst(parts: list[PartError]) -> PartError:
    return max(parts, key=lambda part: part.error, default=PartError("the output", 0.0))
