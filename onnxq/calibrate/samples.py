"""The calibration samples, read once and cut into batches that suit the model."""

import copy
import math
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from onnxq.autodiff.tracing import tracer
from onnxq.calibrate.specs import Kinds, output_specs
from onnxq.calibrate.tuning import TUNING
from onnxq.data import Batch, Dataset
from onnxq.data.stored import Spool, Stored
from onnxq.graph.builder import Builder, as_program, tensor_info, value_info
from onnxq.graph.decoder import MASK
from onnxq.graph.edit import all_nodes, all_tensors
from onnxq.graph.interface import Array, Feed, Shapes
from onnxq.graph.outputs import OutputSpec, pinned_tensors, watched_tensors
from onnxq.graph.program import Program
from onnxq.numerics.layer_fit import LossHessian
from onnxq.runtime.session import Session

_FEED_BYTES = 192 * 2**20  # in memory; the rest goes to disk
_KEPT_VALUES = 2**23
_FEWEST_UNSQUEEZED, _LARGEST_BUILT_IN = 4, 256  # batch sizes that a model may silently need


class MemoryLimit:
    """Bytes that several columns share."""

    def __init__(self, free_bytes: int) -> None:
        self._free, self._lock = free_bytes, threading.RLock()

    def take(self, size: int) -> bool:
        with self._lock:
            granted = size <= self._free
            self._free -= size * granted
            return granted


class Column:
    """Values by batch, in memory up to a limit and then on disk. Threads may share it."""

    def __init__(self, memory: MemoryLimit) -> None:
        self._memory, self._spool = memory, Spool()
        self._values: dict[Hashable, Any] = {}
        self._taken = taken = list[int]()
        weakref.finalize(self, lambda: memory.take(-sum(taken)))  # gives them back

    def __setitem__(self, batch: Hashable, value: Any) -> None:
        if not isinstance(value, np.ndarray) or value.dtype.hasobject or not value.size:
            self._values[batch] = value
        elif self._memory.take(value.nbytes):
            self._taken.append(value.nbytes)
            self._values[batch] = value
        else:
            self._values[batch] = self._spool.add([value.tobytes()], value.shape, value.dtype)

    def __getitem__(self, batch: Hashable) -> Any:
        value = self._values.get(batch)
        return value.whole() if isinstance(value, Stored) else value

    def picked(self, batches: Sequence[int]) -> "Column":
        """Those batches' values, numbered anew and not copied."""
        column = copy.copy(self)
        column._values = {index: self._values.get(batch) for index, batch in enumerate(batches)}
        return column

    def __len__(self) -> int:
        return len(self._values)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))


@dataclass(frozen=True)
class Samples:
    """Feeds, together with the float model's random draws and discrete choices on each."""

    inputs: dict[str, Column]
    declared: list[onnx.ValueInfoProto]  # of all those: a graph is cut where they are given
    counts: tuple[int, ...]  # the samples in each batch
    watched: list[str]  # the tensors by which a quantized model is judged
    seed: int
    values: int = 0  # how many the model computes for one sample
    specs: Mapping[str, OutputSpec] = field(default_factory=dict)  # of the watched tensors
    patch_factor: int = 1  # a layer is fitted on this many times the usual patches
    # By layer. Where training has measured one, the weights are rounded for that loss.
    loss_hessians: Mapping[str, LossHessian] = field(default_factory=dict)
    # A cache of the watched tensors by batch, which copies share. Any float pass may add to it.
    outputs: dict[int, dict[str, Array]] = field(default_factory=dict, compare=False)
    mask: str | None = None  # the input whose zeros mark padding that no output depends on
    # What `observe` keeps between plans. A copy, as `first` makes, starts with none.
    observations: dict[Hashable, Any] = field(default_factory=dict, init=False, compare=False)

    @classmethod
    def read(
        cls,
        graph: gs.Graph,
        shapes: Shapes,
        data: Dataset,
        batch_size: int,
        seed: int,
        specs: Mapping[str, OutputSpec] | None = None,
    ) -> "Samples":
        """`specs` are those of other samples, so that all of a run's are judged alike."""
        memory, inputs, counts = MemoryLimit(_FEED_BYTES), dict[str, Column](), []
        pinned = [tensor.name for tensor in pinned_tensors(graph)]
        session = Session(as_program(graph, pinned)) if pinned else None
        for index, batch in enumerate(data.batches(batch_size)):
            for name, value in (batch.feed | (session.run(batch.feed) if session else {})).items():
                inputs.setdefault(name, Column(memory))[index] = value
            counts.append(batch.count)
        declared = [value_info(tensor) for tensor in graph.inputs]
        declared += [declare(name, inputs[name][0]) for name in pinned]
        watched = [tensor.name for tensor in watched_tensors(graph, shapes, data.cache_outputs)]
        values = computed_values(graph, shapes)
        return cls(inputs, declared, tuple(counts), watched, seed, values, specs or {})

    def described(self, graph: gs.Graph, data: Dataset, kinds: Kinds = ()) -> "Samples":
        """With what the watched tensors hold, and any padding. `data` is what was read."""
        if not self.watched:
            return self
        session = cache(lambda: Session(Builder.holding(graph).finish(self.declared, self.watched)))

        def runs() -> Iterator[tuple[Batch, dict[str, Array]]]:
            for index, batch in enumerate(data.batches(max(self.counts))):
                if index not in self.outputs:
                    self.outputs[index] = session().run(self.feed(index))
                yield batch, self.outputs[index]

        tensors = {tensor.name: tensor for tensor in all_tensors(graph)}
        specs = output_specs([tensors[n] for n in self.watched], runs(), kinds, data.decoder)
        return replace(self, specs=specs, mask=_padding_mask(session, self.feed(0)))

    @classmethod
    def of_feed(cls, graph: gs.Graph, feed: Feed) -> "Samples":
        """Only to be run: nothing is watched."""
        inputs = {name: Column(MemoryLimit(sys.maxsize)) for name in feed}
        for name, column in inputs.items():
            column[0] = feed[name]
        return cls(inputs, [value_info(tensor) for tensor in graph.inputs], (1,), [], 0)

    @property
    def batches(self) -> int:
        return len(self.counts)

    @property
    def count(self) -> int:
        return sum(self.counts)

    @property
    def histogram_quota(self) -> int:
        """How many of a tensor's values to sample from each batch."""
        return max(TUNING.histogram_values // self.batches, 256)

    def keeps_outputs(self, graph: gs.Graph, shapes: Shapes) -> bool:
        """Whether the watched tensors suit `outputs`: they are small, and alike in every run."""
        if any(node.op == "Dropout" for node in all_nodes(graph)):  # one that is left still draws
            return False
        values = sum(math.prod(shapes[name]) for name in self.watched)
        return values * self.count <= _KEPT_VALUES

    def feed(self, batch: int) -> Feed:
        values = {name: column[batch] for name, column in self.inputs.items()}
        return {name: value for name, value in values.items() if value is not None}

    def unpadded(self, batch: int) -> Array | None:
        """[samples, tokens]: the positions that count, where some do not."""
        return None if self.mask is None else self.inputs[self.mask][batch] != 0

    def first(self, count: int) -> "Samples":
        """The batches that hold the first `count` samples."""
        batches = np.searchsorted(np.cumsum(self.counts), count) + 1
        return replace(self, counts=self.counts[:batches])

    def rng(self, *purpose: int) -> np.random.Generator:
        return np.random.default_rng([self.seed % 2**64, *purpose])


def _padding_mask(session: Callable[[], Session], feed: Feed) -> str | None:
    """A mask is told by its name, and believed if other values under its zeros change nothing."""
    arrays = {name: values for name, values in feed.items() if isinstance(values, np.ndarray)}
    masks = (name for name, values in arrays.items() if MASK.search(name) and values.ndim == 2)
    if (mask := next(masks, None)) is None:
        return None
    padded, changed = arrays.pop(mask) == 0, {}
    for name, values in arrays.items():
        if values.shape[:2] == padded.shape and padded.any() and not padded.all():
            changed[name] = values.copy()
            changed[name][padded] = np.resize(values[~padded], values[padded].shape)
    if all(np.array_equal(values, feed[name]) for name, values in changed.items()):
        return None
    outputs, found = session().run(feed), session().run(feed | changed)
    return mask if all(np.array_equal(found[n], outputs[n]) for n in outputs) else None


def declare(name: str, value: Array | list[Array]) -> onnx.ValueInfoProto:
    """An input that takes values like this one, in any size."""
    if isinstance(value, list):
        dtype = value[0].dtype if value else np.dtype(np.float32)
        element = onnx.helper.np_dtype_to_tensor_dtype(dtype)
        return onnx.helper.make_tensor_sequence_value_info(name, element, None)
    return tensor_info(name, value.dtype, [None] * value.ndim)


def example_feed(data: Dataset) -> Feed:
    """One sample. The largest of the first few, since an empty one says nothing of costs."""
    return max((batch.feed for batch in data.take(8).batches(1)), key=values_in)


def float_shapes(
    graph: gs.Graph, feed: Feed, declared: Sequence[onnx.ValueInfoProto] = ()
) -> Shapes:
    """Outside its bodies."""
    inputs = declared or [value_info(tensor) for tensor in graph.inputs]
    floats = {t.name for node in graph.nodes for t in node.outputs if t.dtype == np.float32}
    examples = tracer(Builder.holding(graph), inputs, floats)(feed)
    return {name: seen.shape for name, seen in examples.items() if seen.dtype == np.float32}


def choose_batch_size(graph: gs.Graph, shapes: Shapes, data: Dataset) -> int:
    """From the model's size alone, so that a conversion is the same on every machine."""
    size = min(
        -(-TUNING.batch_values // max(computed_values(graph, shapes), 1)), TUNING.largest_batch
    )
    return size if size > 1 and takes_batches(as_program(graph), data) else 1


def in_runnable_batches(data: Dataset, model: Program | Path) -> Dataset:
    """Some models declare a dynamic batch, but squeeze one of 1 away or have a size built in."""
    session, shipped = Session(model, plain=True), min(data.parts[0].count, _LARGEST_BUILT_IN)
    trials = (data, *map(data.in_batches_of, (_FEWEST_UNSQUEEZED, shipped)))
    return next((trial for trial in trials if session.takes(next(trial.batches(1)).feed)), data)


def takes_batches(model: Program | Path, data: Dataset) -> bool:
    """Some models declare a dynamic batch, but have a batch of 1 built into a Reshape."""
    pair = next(data.batches(2))
    return pair.count != 2 or Session(model, plain=True).takes(pair.feed)


def values_in(feed: Feed) -> int:
    return sum(value.size for value in feed.values() if isinstance(value, np.ndarray))


def computed_values(graph: gs.Graph, shapes: Shapes) -> int:
    names = (tensor.name for node in all_nodes(graph) for tensor in node.outputs)
    return sum(math.prod(shapes[name]) for name in names if name in shapes)
