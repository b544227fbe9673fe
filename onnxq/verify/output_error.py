"""One float output's error, judged for what the output holds."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import log_softmax

from onnxq.graph.interface import Array
from onnxq.graph.outputs import LEAST_PROBABILITY, MASKED_LOGIT, OutputKind, OutputSpec
from onnxq.numerics.channels import ChannelMoments
from onnxq.verify import TUNING, tokens

AIM_DB = 20.0
_AIM = 10 ** (-AIM_DB / 10)
# JSON has no infinity. These stand for identical outputs, and for ones that are not numbers.
_BEST_DB, _WORST_DB = 200.0, -200.0
_CONSTANT_SHARE = 1e-10  # a map whose samples make less of its variance is a constant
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

    def add(self, expected: Array, got: Array) -> None:
        if not (finite := np.isfinite(expected)).all():  # a mask's -inf is neither
            expected, got = expected[finite], got[finite]
        self.signal += float(np.square(expected, dtype=np.float64).sum())
        self.noise += float(np.square(np.subtract(expected, got, dtype=np.float64)).sum())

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


class OutputError:
    """Sums over batches. Where the float model has a mask or no number, there is no signal."""

    def __init__(self, name: str, spec: OutputSpec, noun: str = "output") -> None:
        self.whole = Noise()
        self._name, self._spec, self._label = name, spec, f"the {noun} {name!r}"
        classes = _TokenError if spec.tokens else _ClassError
        self._rows = classes(spec) if spec.is_classes else _ChannelError(spec)
        self._joined: dict[int, Noise] = defaultdict(Noise)
        self._floor = math.inf  # the lowest value beside a mask

    def add(self, expected: Array, got: Array, numbers: Array | None = None) -> None:
        """Where the output joins several things, `numbers` says which of them each value is of."""
        if not expected.size:
            return
        expected = self._without_masks(expected, got)
        rows = self._spec.rows(expected), self._spec.rows(got)
        count = max(
            (tokens.VALUES_AT_ONCE if self._spec.tokens else _VALUES_AT_ONCE) // rows[0].shape[1], 1
        )
        with np.errstate(invalid="ignore", over="ignore"):
            for start in range(0, len(rows[0]), count):
                piece = rows[0][start : start + count], rows[1][start : start + count]
                self.whole.add(*piece)
                self._rows.add(*piece)
            if isinstance(self._rows, _ChannelError):
                self._rows.add_samples(expected)
                for number in np.unique(numbers) if numbers is not None and numbers.ndim else ():
                    own = numbers == number
                    self._joined[int(number)].add(expected[own], got[own])

    def parts(self) -> list[PartError]:
        """The whole output, and where it holds values, its weakest channel and its joined parts."""
        ratio = self.whole.ratio
        whole = PartError(self._label, ratio, ratio)
        parts = [whole] if ratio == math.inf else self._rows.parts(whole)
        for number, noise in self._joined.items():
            label = f"part {number + 1} of {len(self._joined)} of {self._label}"
            parts.append(PartError(label, noise.ratio, noise.ratio))
        return [replace(part, tensor=self._name) for part in parts]

    def _without_masks(self, expected: Array, got: Array) -> Array:
        """A mask becomes -inf. Its noise is how far it has risen among the other values."""
        has_masks = self._spec.masked or self._spec.is_classes
        masked = expected <= (MASKED_LOGIT if has_masks else -np.inf)
        if not masked.any():
            return expected
        self._floor = float(expected.min(where=~masked, initial=self._floor))
        risen = got[masked & (got > self._floor)]
        self.whole.noise += float(np.square(risen - np.float64(self._floor)).sum())
        return np.where(masked, -np.inf, expected)


class _ChannelError:
    """Of values: each channel's noise, against what varies in it."""

    def __init__(self, spec: OutputSpec) -> None:
        self._spec, self._moments = spec, ChannelMoments()
        self._noise: Array | None = None
        self._first: Array | None = None  # one sample
        self._differences = np.zeros((2, 1))  # of the others from it: their squares, and how many

    def add(self, expected: Array, got: Array) -> None:
        if self._noise is None:
            self._noise = np.zeros(expected.shape[1])
        if len(self._noise) != expected.shape[1]:  # so those were no channels
            self._noise, self._moments = np.zeros(0), ChannelMoments()
            return
        if not (finite := np.isfinite(expected)).all():
            means = expected.sum(0, where=finite) / np.maximum(finite.sum(0), 1)
            expected, got = (np.where(finite, v, means.astype(v.dtype)) for v in (expected, got))
        self._moments.add(expected)
        self._noise += np.square(np.subtract(expected, got, dtype=np.float64)).sum(0)

    def add_samples(self, expected: Array) -> None:
        """A map that is the same in every sample is no signal, as a channel's mean is none."""
        if expected.ndim <= -min(self._spec.axes, default=-1):  # the first axis is not the samples'
            return
        if self._first is None:
            self._first, expected = expected[:1].copy(), expected[1:]
        if expected.size and expected.shape[1:] == self._first.shape[1:]:
            rows = self._spec.rows(expected - self._first)
            finite = np.isfinite(rows)
            sums = np.square(rows, dtype=np.float64).sum(0, where=finite), finite.sum(0)
            self._differences = self._differences + np.stack(sums)

    def parts(self, whole: PartError) -> list[PartError]:
        if self._noise is None or not self._moments.count:
            return [whole]
        signal, chance = self._moments.signal(self._spec.scores)
        squares, counts = self._differences
        varying = squares / np.maximum(2 * counts, 1)
        varying = np.maximum(varying, varying.mean()) if self._spec.scores else varying
        share = varying / signal * (counts >= TUNING.fewest_differences)
        mapped = (share > _CONSTANT_SHARE) & (share < TUNING.varying_share)
        # Among many features, a few may mostly tell the position. That makes the output no map.
        if len(share) > TUNING.few_channels and np.median(share) >= TUNING.varying_share:
            mapped[:] = False
        noise = self._noise / self._moments.count / np.where(mapped, varying, signal)
        index, count = int(np.argmax(noise / chance)), len(noise)
        leeway = chance[index] * min(max(count / TUNING.few_channels, 1), TUNING.most_leeway)
        label = f"channel {index} of {whole.part}" if count > 1 else whole.part
        label += ", about each position's mean," if mapped[index] else ", about its mean,"
        return [whole, PartError(label, float(noise[index]), float(noise[index] / leeway))]


class _ClassError:
    """Of class scores: the KL divergence, against what the float model knows."""

    def __init__(self, spec: OutputSpec) -> None:
        self._spec, self._rows, self._divergence = spec, 0, 0.0
        self._information = 0.0  # the float model's divergence from a blind guess
        self._centred = Noise()  # of the scores about their row's mean
        self._means = np.zeros(4)  # of the rows, summed over the scores: 1, e, e² and (e − g)²

    def add(self, expected: Array, got: Array) -> None:
        usable = np.isfinite(expected.max(1))
        expected, got = expected[usable].astype(np.float64), got[usable].astype(np.float64)
        probabilities = self._spec.kind is OutputKind.PROBABILITIES
        p, q = (log_probabilities(values, probabilities) for values in (expected, got))
        open_ = np.isfinite(expected)
        counts = open_.sum(1, keepdims=True)
        self._rows += len(p)
        self._divergence += float(kl_divergence(p, q).sum())
        self._information += float(kl_divergence(p, -np.log(counts)).sum())
        # Softmax ignores what a row's scores have in common, however large that is.
        e, g = (values.sum(1, keepdims=True, where=open_) / counts for values in (expected, got))
        self._centred.add((expected - e)[open_], (got - g)[open_])
        self._means += [np.sum(counts * term) for term in (1, e, e**2, (e - g) ** 2)]

    def parts(self, whole: PartError) -> list[PartError]:
        if not self._rows:
            return [whole]
        # For small logits, this is noise over signal. A trained classifier bears more noise, since
        # most of it falls on classes that are far behind.
        error = max(self._divergence, 0) / max(self._information, 1e-30)
        # Among few samples, one close call can make most of a small divergence.
        if self._divergence <= TUNING.negligible_kl * self._rows:
            error = min(error, self._centred.ratio)
        # Sigmoids do not ignore a row's shared noise, so it must not miss the aim.
        if self._spec.may_be_multilabel and (shared := self._shared) > max(error, _AIM):
            return [PartError(f"{whole.part}, whose scores may be independent,", shared, shared)]
        return [replace(whole, error=error, kl=self._divergence / self._rows)]

    @property
    def _shared(self) -> float:
        count, total, squares, noise = self._means
        return Noise(self._centred.signal + float(squares - total**2 / count), float(noise)).ratio


class _TokenError(_ClassError):
    """The same several times sooner, which counts with a score for each word of a vocabulary."""

    def add(self, expected: Array, got: Array) -> None:
        if not np.isfinite(expected).all():
            super().add(expected, got)
            return
        scores = tokens.score_tokens(expected, got)
        self._rows += len(expected)
        self._divergence += float(scores.divergence.sum())
        self._information += float(np.sum(math.log(expected.shape[1]) - scores.entropy))
        signal, noise = (
            float(values.var(1, dtype=np.float32).sum()) * values.shape[1]
            for values in (expected, expected - got)
        )
        self._centred.signal += signal
        self._centred.noise += noise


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
