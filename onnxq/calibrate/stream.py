"""Running a graph one segment at a time over all batches, keeping only the live tensors."""

from collections import deque
from collections.abc import Callable, Container, Iterable, Mapping, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import TypeVar

import onnx_graphsurgeon as gs

from onnxq.backends.onnx.writer import Writer
from onnxq.calibrate.samples import Column, MemoryLimit, Samples, declare
from onnxq.graph.builder import Builder
from onnxq.graph.edit import constant, reads, variables
from onnxq.graph.interface import Array
from onnxq.graph.layers import Layer
from onnxq.runtime.session import Session, usable_cores
from onnxq.spec.model import Encodings, Lowered, Placement, QuantizedModel
from onnxq.spec.targets import Scheme

Item = TypeVar("Item")
Result = TypeVar("Result")
Watcher = Callable[[int, Mapping[str, Array]], None]  # gets a batch's number and its tensors

_LIVE_BYTES = 288 * 2**20  # in memory; the rest goes to disk
_SEGMENT_WEIGHT_BYTES = 128 * 2**20  # a session holds its own copy of the weights
_SEGMENT_OUTPUTS = 1000  # the runtime takes more than linear time over a long segment
_WORKERS = 4  # at most, since each holds one batch's tensors


def in_parallel(
    work: Callable[[Item], Result], items: Sequence[Item], in_order: bool = False
) -> list[Result]:
    if in_order or (workers := _workers(items)) < 2:
        return list(map(work, items))
    waiting, results = iter(enumerate(items)), dict[int, Result]()

    def drain(_: int) -> None:
        """A future for each item would cost more than a small one's work."""
        try:
            for index, item in waiting:
                results[index] = work(item)
        finally:
            deque(waiting, 0)  # after an error or an interrupt, the other threads stop too

    with ThreadPoolExecutor(workers - 1) as pool:
        others = pool.map(drain, range(1, workers))
        drain(0)
        deque(others, 0)
    return [results[index] for index in range(len(items))]


def _workers(items: Sized) -> int:
    return max(min(usable_cores(), _WORKERS, len(items)), 1)


@dataclass(frozen=True)
class Segment:
    nodes: Sequence[gs.Node]
    given: Mapping[str, Column]  # the tensors from before it, by batch


class Stream:
    """Segments are written and run on the real kernels, so nothing is simulated.

    The model's encodings may still grow: a layer needs its own only when the stream passes it.
    """

    def __init__(
        self, model: QuantizedModel, scheme: Scheme, samples: Samples, skipped: int = 0
    ) -> None:
        """It runs the batches of `samples`, but for the first `skipped`."""
        self._graph = graph = model.lowered.graph
        self._model, self._batches = model, range(skipped, samples.batches)
        self._scheme = replace(scheme, target=replace(scheme.target, packing=False))
        self._positions = {node.name: position for position, node in enumerate(graph.nodes)}
        self._names = Builder.beside(graph).names  # shared, so that no segment reuses one
        self._memory, self._position = MemoryLimit(_LIVE_BYTES), 0
        self._last_read = {t.name: i for i, node in enumerate(graph.nodes) for t in reads(node)}
        self._declared = {value.name: value for value in samples.declared}
        # A quantized tensor is held as integers.
        self._live = {n: samples.inputs.get(n, Column(self._memory)) for n in self._declared}

    @classmethod
    def of_floats(cls, graph: gs.Graph, samples: Samples, skipped: int = 0) -> "Stream":
        model = QuantizedModel(Lowered(graph), Placement({}, {}), Encodings({}, {}))
        return cls(model, Scheme(), samples, skipped)

    def segment(self, stop: int) -> Segment:
        """The nodes from here up to position `stop`."""
        nodes = self._graph.nodes[self._position : stop]
        touched = {tensor.name for node in nodes for tensor in [*reads(node), *node.outputs]}
        return Segment(nodes, {n: column for n, column in self._live.items() if n in touched})

    def input_of(self, layer: Layer, batches: int = 0) -> Column:
        """Run up to the layer. Layers must be asked for in the graph's order.

        With more `batches` than the stream has run so far, the others catch up and stay in it.
        """
        self.advance(self._positions[layer.name])
        if late := range(self._batches.stop, batches):
            self._run(0, self._position, late)
            self._batches = range(self._batches.start, batches)
        return self._live[layer.input.name]

    def inputs_of(self, node: gs.Node) -> dict[str, Column]:
        """Run up to the node, for all that it and its bodies read."""
        self.advance(self._positions[node.name])
        return {tensor.name: self._live[tensor.name] for tensor in variables(reads(node))}

    def outputs_of(self, node: gs.Node) -> dict[str, Column]:
        """Run up to and with the node. Later nodes read what is then written into the columns."""
        stop, names = self._positions[node.name] + 1, [t.name for t in variables(node.outputs)]
        self._last_read |= {name: max(self._last_read.get(name, 0), stop) for name in names}
        self.advance(stop)
        return {name: self._live[name] for name in names if name in self._live}

    def advance(
        self, stop: int, watched: Sequence[gs.Tensor] = (), watcher: Watcher | None = None
    ) -> None:
        """Run the nodes before position `stop`."""
        start, self._position = self._position, stop
        self._run(start, stop, self._batches, watched, watcher)

    def _run(
        self,
        start: int,
        stop: int,
        batches: range,
        watched: Sequence[gs.Tensor] = (),
        watcher: Watcher | None = None,
    ) -> None:
        due = self._graph.nodes[start:stop]
        nodes = [node for node in due if not any(t.name in self._declared for t in node.outputs)]
        made = {t.name: t for t in variables(tensor for node in nodes for tensor in node.outputs)}
        needed = variables([*(tensor for node in nodes for tensor in reads(node)), *watched])
        earlier = (t for t in needed if t.name in self._live and t.name not in made)
        given = list({tensor.name: tensor for tensor in earlier}.values())
        lasting = [tensor for name, tensor in made.items() if self._last_read.get(name, 0) >= stop]
        kept = {
            tensor.name: self._live.get(tensor.name, Column(self._memory)) for tensor in lasting
        }

        builder = Builder(self._graph.import_domains)
        builder.names = self._names
        writer = Writer(builder, self._model, self._scheme)
        for tensor in given:
            writer.resume(tensor)
        writer.write(nodes)
        names = {tensor.name: writer.stored(tensor) for tensor in [*given, *watched, *lasting]}
        inputs = [
            self._declared.get(t.name) or declare(names[t.name], self._live[t.name][batches[0]])
            for t in given
        ]
        outputs = sorted(set(names.values()) - {value.name for value in inputs})
        threads = usable_cores() // _workers(batches)
        program, as_written = builder.finish(inputs, outputs), self._scheme.target.as_written
        opened = partial(Session, arena=True, as_written=as_written, planned=False)
        session = opened(program, threads) if outputs else None

        def run(batch: int) -> None:
            values = {names[tensor.name]: self._live[tensor.name][batch] for tensor in given}
            if session:
                values |= session.run({n: v for n, v in values.items() if v is not None})
            for name, column in kept.items():
                column[batch] = deepcopy(values[names[name]])  # or it would hold the whole arena
            if watcher:
                watcher(batch, {tensor.name: values[names[tensor.name]] for tensor in watched})

        if session or watched:
            in_parallel(run, batches, in_order=session is not None and session.random)
        for name in [n for n in self._live if self._last_read.get(n, 0) < stop]:
            if name not in self._declared:  # late batches start from the inputs
                del self._live[name]
        self._live |= kept


def segment_stops(graph: gs.Graph, watched: Container[str] = ()) -> list[int]:
    """Where to cut the graph, so that no session holds many weights or gives many tensors."""
    stops, held, outputs = [], 0, 0
    for position, node in enumerate(graph.nodes):
        size = sum(values.nbytes for t in reads(node) if (values := constant(t)) is not None)
        if (held and held + size > _SEGMENT_WEIGHT_BYTES) or outputs >= _SEGMENT_OUTPUTS:
            stops.append(position)
            held = outputs = 0
        held += size
        outputs += sum(tensor.name in watched for tensor in node.outputs)
    return [*stops, len(graph.nodes)]


def watch_floats(
    graph: gs.Graph,
    samples: Samples,
    names: Iterable[str],
    watcher: Watcher,
    kept: list[Segment] | None = None,
    skipped: int = 0,
) -> None:
    """Show `watcher` each of the float graph's named tensors once per batch, some at a time.

    Each segment is added to `kept`, so that it can be run again.
    """
    stream, wanted = Stream.of_floats(graph, samples, skipped), set(names)
    ready = [tensor for tensor in graph.inputs if tensor.name in wanted]
    for start, stop in pairwise([0, *segment_stops(graph, wanted)]):
        if kept is not None:
            kept.append(stream.segment(stop))
        made = (tensor for node in graph.nodes[start:stop] for tensor in node.outputs)
        stream.advance(stop, ready + [t for t in made if t.name in wanted], watcher)
        ready = []
