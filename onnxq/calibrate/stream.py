"""Running a graph one segment at a time over all batches, keeping only the live tensors."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import onnx_graphsurgeon as gs

from onnxq.backends.onnx.writer import Writer
from onnxq.calibrate.samples import Budget, Column, Samples, declare
from onnxq.graph.builder import Builder
from onnxq.graph.edit import constant, reads, variables
from onnxq.graph.interface import Array
from onnxq.runtime.session import Session, usable_cores
from onnxq.spec.model import Encodings, Lowered, Placement
from onnxq.spec.targets import Scheme

Result = TypeVar("Result")
Watcher = Callable[[int, Mapping[str, Array]], None]  # gets a batch's number and its tensors

_LIVE_BYTES = 288 * 2**20
_SEGMENT_WEIGHT_BYTES = 128 * 2**20  # a session holds its own copy of the weights
_WORKERS = min(usable_cores(), 4)  # each holds one batch's tensors


def over_batches(
    work: Callable[[int], Result], batches: int, in_order: bool = False
) -> list[Result]:
    pool = ThreadPoolExecutor(1 if in_order else _WORKERS)
    try:
        return list(pool.map(work, range(batches)))
    finally:
        pool.shutdown(cancel_futures=True)


class Stream:
    """Segments go through the emitter and run on the real kernels, so nothing is simulated."""

    def __init__(
        self, graph: gs.Graph, samples: Samples, writer: Callable[[Builder], Writer]
    ) -> None:
        self._graph, self._batches, self._writer = graph, samples.batches, writer
        self._template = Builder.beside(graph)
        self._budget, self._position = Budget(_LIVE_BYTES), 0
        self._last_read = {t.name: i for i, node in enumerate(graph.nodes) for t in reads(node)}
        self._declared = {value.name: value for value in samples.declared}
        # Coded tensors are held as codes.
        self.live = {
            name: samples.inputs.get(name, Column(self._budget)) for name in self._declared
        }

    def advance(
        self, stop: int, watched: Sequence[gs.Tensor] = (), watcher: Watcher | None = None
    ) -> None:
        """Run the nodes before position `stop`."""
        due, self._position = self._graph.nodes[self._position : stop], stop
        nodes = [node for node in due if not any(t.name in self._declared for t in node.outputs)]
        made = variables(tensor for node in nodes for tensor in node.outputs)
        needed = variables([*(tensor for node in nodes for tensor in reads(node)), *watched])
        given = list({t.name: t for t in needed if t.name in self.live}.values())
        kept = {
            t.name: Column(self._budget) for t in made if self._last_read.get(t.name, 0) >= stop
        }

        builder = self._template.branch()
        writer = self._writer(builder)
        for tensor in given:
            writer.resume(tensor)
        writer.write(nodes)
        names = {
            t.name: writer.stored(t)
            for t in [*given, *watched, *(t for t in made if t.name in kept)]
        }
        inputs = [
            self._declared.get(t.name) or declare(names[t.name], self.live[t.name][0])
            for t in given
        ]
        outputs = sorted(set(names.values()) - {value.name for value in inputs})
        threads = max(usable_cores() // min(_WORKERS, self._batches), 1)
        session = Session(builder.finish(inputs, outputs), threads) if outputs else None

        def run(batch: int) -> None:
            values = {names[tensor.name]: self.live[tensor.name][batch] for tensor in given}
            if session:
                values |= session.run(
                    {n: value for n, value in values.items() if value is not None}
                )
            for name, column in kept.items():
                column[batch] = values[names[name]]
            if watcher:
                watcher(batch, {tensor.name: values[names[tensor.name]] for tensor in watched})

        if session or watched:
            over_batches(run, self._batches, in_order=session is not None and session.random)
        still_read = {n: c for n, c in self.live.items() if self._last_read.get(n, 0) >= stop}
        self.live = still_read | kept


def float_stream(graph: gs.Graph, samples: Samples) -> Stream:
    """A stream in which nothing is quantized."""
    unquantized = Lowered(graph), Placement({}, {}), Encodings({}, {}), Scheme()
    return Stream(graph, samples, lambda builder: Writer(builder, *unquantized))


def watch_floats(
    graph: gs.Graph, samples: Samples, tensors: Sequence[gs.Tensor], watcher: Watcher
) -> None:
    """Show `watcher` each of the float graph's `tensors` once per batch, some at a time."""
    stream = float_stream(graph, samples)
    waiting = {tensor.name: tensor for tensor in tensors}
    start = 0
    for stop in _segment_ends(graph):
        ready = [*graph.inputs, *(t for node in graph.nodes[start:stop] for t in node.outputs)]
        stream.advance(stop, [waiting.pop(t.name) for t in ready if t.name in waiting], watcher)
        start = stop


def _segment_ends(graph: gs.Graph) -> Iterator[int]:
    held = 0
    for position, node in enumerate(graph.nodes):
        size = sum(values.nbytes for t in reads(node) if (values := constant(t)) is not None)
        if held and held + size > _SEGMENT_WEIGHT_BYTES:
            yield position
            held = 0
        held += size
    yield len(graph.nodes)
