"""Gradients of the float model, one segment at a time, so that memory follows the segment."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from operator import itemgetter

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.autodiff import Backprop
from onnxq.calibrate.outputs import watch_outputs
from onnxq.calibrate.samples import Column, MemoryLimit, Samples, declare
from onnxq.calibrate.stream import Segment, Stream
from onnxq.graph.builder import Builder
from onnxq.graph.edit import all_tensors, downstream, reads
from onnxq.graph.interface import Array
from onnxq.graph.layers import Layer
from onnxq.progress import announce

Tensors = dict[str, Array]

_CARRIED_BYTES = 128 * 2**20  # in memory; the rest goes to disk


@dataclass(frozen=True)
class Run:
    """What one backward pass found in one segment. Each tensor is in the runs of one segment."""

    segment: int
    batch: int
    gradients: Tensors
    values: Tensors  # of the tensors that were asked for with those
    rng: np.random.Generator  # the pass's own


class Probed:
    """The float model with a backward pass from its watched outputs to some tensors.

    The forward pass keeps the tensors between the segments. All backward passes then go through the
    last segment, and what reaches its inputs is kept for the one before.
    """

    def __init__(
        self,
        graph: gs.Graph,
        samples: Samples,
        names: Sequence[str],
        values: Mapping[str, str] | None = None,
    ) -> None:
        """`values` names the tensor to give with each gradient: itself, or one that makes it."""
        self._segments: list[Segment] = []
        self.outputs = watch_outputs(graph, samples, self._segments)
        self.blocked: dict[str, str] = {}  # the op in the way of each tensor, so far
        if not self._segments:
            self._segments.append(Stream.of_floats(graph, samples).segment(len(graph.nodes)))
        self._graph, self._samples, self._names = graph, samples, names
        self._values = values or {}

    def runs(self, stage: str, fewest: int = 1) -> Iterator[Run]:
        """Of random probes. Each batch gets as many."""
        samples = self._samples
        count = samples.batches * -(-fewest // samples.batches)
        rngs = [samples.rng(run) for run in range(count)]
        batches = [run * samples.batches // count for run in range(count)]
        probes = (
            (batch, {name: watched.probe(batch, rng) for name, watched in self.outputs.items()})
            for batch, rng in zip(batches, rngs, strict=True)
        )
        for segment, number, gradients, values in self._passes(probes, stage, count):
            yield Run(segment, batches[number], gradients, values, rngs[number])

    def gradients(
        self, seeds: Iterable[tuple[int, Tensors]], stage: str, count: int
    ) -> Iterator[Iterator[Tensors]]:
        """By segment, from about `count` given gradients at the outputs, each with its batch."""
        for _, passes in groupby(self._passes(seeds, stage, count), key=itemgetter(0)):
            yield (gradients for _, _, gradients, _ in passes)

    def blocked_layers(self, layers: Iterable[Layer]) -> dict[str, str]:
        causes = {layer.name: self.blocked.get(layer.weight_tensor.name) for layer in layers}
        return {name: cause for name, cause in causes.items() if cause}

    def _passes(
        self, seeds: Iterable[tuple[int, Tensors]], stage: str, count: int
    ) -> Iterator[tuple[int, int, Tensors, Tensors]]:
        wanted, homes = set(self._names), self._homes()
        varying = downstream(self._graph, (t for t in all_tensors(self._graph) if t.name in wanted))
        carried = defaultdict[str, Column](partial(Column, MemoryLimit(_CARRIED_BYTES)))
        stopped, batches = dict[str, str](), list[int]()
        for done, (index, segment) in enumerate(reversed(list(enumerate(self._segments)))):
            own = {name for name, home in homes.items() if home == index}
            read = {tensor.name for node in segment.nodes for tensor in reads(node)}
            handed = sorted((read & varying) - own)
            asked = [name for name in self._names if name in own]
            if done and not (asked or handed):
                continue
            arriving = {name: carried.pop(name) for name in sorted(own & set(carried))}
            seeded = list(arriving) if done else [name for name in self.outputs if name in own]
            backprop = self._backprop(segment, seeded, asked, handed, stopped)
            passes = ((batch, {}) for batch in list(batches)) if done else seeds
            for number, (batch, seed) in enumerate(passes):
                announce(stage, done * count + number, len(self._segments) * count)
                batches += [] if done else [batch]
                seed = seed or {name: column[number] for name, column in arriving.items()}
                feed = {n: v for n, c in segment.given.items() if (v := c[batch]) is not None}
                gradients, values = backprop.run(feed, seed)
                for name, part in [*gradients.items(), *seed.items()]:
                    if name not in own:
                        so_far = carried[name][number]
                        carried[name][number] = part if so_far is None else so_far + part
                stopped |= backprop.blocked
                self.blocked |= {name: stopped[name] for name in asked if name in stopped}
                yield index, number, {n: gradients[n] for n in asked if n in gradients}, values

    def _homes(self) -> dict[str, int]:
        """For each tensor, the first segment that has it. Only there is its gradient whole."""
        homes: dict[str, int] = {}
        for index, segment in enumerate(self._segments):
            for tensor in (t for node in segment.nodes for t in [*reads(node), *node.outputs]):
                homes.setdefault(tensor.name, index)
        return homes

    def _backprop(
        self,
        segment: Segment,
        seeds: list[str],
        asked: list[str],
        handed: list[str],
        blocked: dict[str, str],
    ) -> Backprop:
        builder = Builder.beside(self._graph)
        for node in segment.nodes:
            builder.copy(node)
        declared = {value.name: value for value in self._samples.declared}
        inputs = [declared.get(name) or declare(name, c[0]) for name, c in segment.given.items()]
        also = list(dict.fromkeys(self._values[name] for name in asked if name in self._values))
        arena = len(self._segments) == 1  # what is carried between segments would hold each one's
        wrt = [*asked, *handed]
        return Backprop(builder, inputs, seeds, wrt, also, arena=arena, blocked=blocked)
