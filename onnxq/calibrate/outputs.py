"""The float model's watched tensors on some samples, and how much an error in each value counts."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
import onnx_graphsurgeon as gs
from scipy.special import softmax

from onnxq.calibrate.samples import Column, MemoryLimit, Samples
from onnxq.calibrate.stream import Segment, segment_stops, watch_floats
from onnxq.graph.builder import Builder
from onnxq.graph.interface import Array
from onnxq.graph.outputs import LEAST_PROBABILITY, OutputKind, OutputSpec, mark_parts
from onnxq.numerics.channels import ChannelMoments
from onnxq.runtime.session import Session

_SILENT = 1e-30
_OUTPUT_BYTES = 128 * 2**20  # in memory; the rest goes to disk


@dataclass(frozen=True)
class Watched:
    values: Column  # by batch, with whatever is not finite as 0
    parts: list[Array]  # by batch: the part that each value belongs to
    spec: OutputSpec

    def noise(self, batch: int, error: Array) -> float:
        """The mean square of a probe along the error. Other shapes cannot be compared."""
        if error.shape != self.values[batch].shape:
            return 0.0
        return float(np.square(error * self._weights(batch), dtype=np.float64).sum())

    def probe(self, batch: int, rng: np.random.Generator) -> Array:
        """A random direction: for classes the Fisher one, else all parts and channels alike."""
        values = self.values[batch]
        if not (self.spec.is_classes and values.size):
            return fisher_probe(values, OutputKind.OTHER, rng) * self._weights(batch)
        rows, kind = self.spec.rows(values), self.spec.kind
        if kind is OutputKind.LOGITS and rows.shape[-1] > 1 and not self.spec.tokens:
            # The top logit is put no further than 1 ahead, as if every sample were a close call.
            # Otherwise the few samples that the model is unsure of would decide every sensitivity.
            # A text has close calls enough.
            rows = np.minimum(rows, np.partition(rows, -2, axis=-1)[..., -2:-1] + 1)
        direction = fisher_probe(rows, kind, rng)
        return self.spec.from_rows(direction / np.float32(len(rows) ** 0.5), values)

    def _weights(self, batch: int) -> Array:
        """Half of an error counts against its part's energy, and half against its channel's."""
        values, squares = self.values[batch], self._by_part[self.parts[batch]]
        if self._by_channel is not None and values.size:
            shape = self.spec.rows(values).shape
            own, share = (
                self.spec.from_rows(np.broadcast_to(terms, shape), values)
                for terms in self._by_channel
            )
            squares = squares + share * (own - squares)
        return np.sqrt(squares * len(self.values)).astype(np.float32)

    @cached_property
    def _by_part(self) -> Array:
        count = 1 + max(int(numbers.max(initial=0)) for numbers in self.parts)
        energy = np.zeros(count)
        for values, parts in zip(self.values, self.parts, strict=True):
            squares = np.square(values, dtype=np.float64).ravel()
            energy += np.bincount(parts.ravel(), squares, count) if count > 1 else squares.sum()
        return np.divide(1, energy, out=np.zeros_like(energy), where=energy > _SILENT)

    @cached_property
    def _by_channel(self) -> tuple[Array, Array] | None:
        """Each channel's weight, and its share: less where few values show its variance."""
        rows, moments = [self.spec.rows(v) for v in self.values if v.size], ChannelMoments()
        if self.spec.is_classes or len({batch.shape[1] for batch in rows}) != 1:
            return None
        for batch in rows:
            moments.add(batch)
        signal, chance = moments.signal(self.spec.scores)
        return 1 / (signal * moments.count * len(signal)), np.isfinite(signal) / (2 * chance)


def fisher_probe(values: Array, kind: OutputKind, rng: np.random.Generator) -> Array:
    """A random vector v with mean zero whose covariance is each row's Fisher matrix.

    For a small change d of the output, the mean of (v·d)² is then twice the KL divergence. For
    an output of no known kind it is the squared length of d.
    """
    signs = rng.choice(np.array([-1, 1], np.float32), values.shape)
    if kind is OutputKind.OTHER:
        return signs
    if kind is OutputKind.PROBABILITIES:  # diag(1/p)
        return (signs / np.sqrt(np.maximum(values, LEAST_PROBABILITY))).astype(np.float32)
    p = softmax(values, axis=-1)  # diag(p) − p·pᵀ
    spread = np.sqrt(p) * signs
    return (spread - p * spread.sum(axis=-1, keepdims=True)).astype(np.float32)


def float_outputs(
    graph: gs.Graph, samples: Samples, finite: bool = False, kept: list[Segment] | None = None
) -> dict[str, tuple[Column, list[Array]]]:
    """Each watched tensor's values by batch, and the part of it that each value belongs to.

    A large model runs in segments, which are added to `kept`.
    """
    if not samples.watched:
        return {}
    memory, whole = MemoryLimit(_OUTPUT_BYTES), [np.zeros((), np.intp)] * samples.batches
    found = {name: (Column(memory), list(whole)) for name in samples.watched}
    builder = Builder.holding(graph)
    marked = {mark: name for name, mark in mark_parts(builder, graph).items() if name in found}

    def keep(batch: int, run: Mapping[str, Array]) -> None:
        for name, values in run.items():
            if name in marked:
                found[marked[name]][1][batch] = values
            elif finite and not np.isfinite(values).all():
                found[name][0][batch] = np.nan_to_num(values, posinf=0, neginf=0)
            else:
                found[name][0][batch] = values

    cached = {} if marked else samples.outputs
    known = kept is None and len(cached) >= samples.batches
    if large := len(segment_stops(graph)) > 1 and not known:
        watch_floats(graph, samples, found, keep, kept)
    if at_once := [*marked] if large else [*found, *marked]:
        session = cache(lambda: Session(builder.finish(samples.declared, at_once)))
        for batch in range(samples.batches):
            keep(batch, cached.get(batch) or session().run(samples.feed(batch)))
    return found


def watch_outputs(
    graph: gs.Graph, samples: Samples, kept: list[Segment] | None = None
) -> dict[str, Watched]:
    found = float_outputs(graph, samples, True, kept)
    return {name: Watched(*own, samples.specs[name]) for name, own in found.items()}
