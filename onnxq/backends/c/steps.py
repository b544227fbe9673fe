"""A network as a list of kernel calls on buffers that have their places."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from onnxq.backends.c.layers import LAYERS, Layer
from onnxq.backends.c.memory import ALIGNMENT, Arena, Buffer, View, round_up
from onnxq.backends.c.parameters import rescaling
from onnxq.backends.integer.extract import Network
from onnxq.backends.integer.network import Operation
from onnxq.backends.integer.reference import evaluate
from onnxq.graph.interface import Array

# Each output is made from the inputs at its own position, and so may overwrite one.
_ELEMENTWISE = ("Add", "Mul", "Rescale", "Table", "Thresholds", "Clip")
_LITERALS = ("input_zero_points", "output_zero_point", "clamp")  # arrays that the code spells out
# For tiles, the arena grows beyond its tensors by this share of them, or by this many bytes.
_SCRATCH_SHARE, _SCRATCH_BYTES = 1 / 16, 3072


@dataclass
class Step:
    """One C function. A Reshape stands for a copy."""

    name: str
    operation: Operation
    inputs: Sequence[View]
    output: View
    add: Operation | None = None  # which is fused into a layer, and reads the second input
    layer: Layer | None = None
    scratch: Buffer | None = None
    rescale: str = ""  # the C function
    constants: dict[str, Array] = field(default_factory=dict)


@dataclass(frozen=True)
class Footprint:
    """What the network needs, without its code and its stack."""

    flash_bytes: int
    arena_bytes: int
    input_bytes: int
    output_bytes: int
    macs: int


@dataclass(frozen=True)
class Schedule:
    steps: Sequence[Step]
    inputs: Mapping[Operation, View]
    outputs: Sequence[View]
    tensors: Mapping[str, Array]  # the constant ones, by their names in C
    footprint: Footprint


def schedule(network: Network) -> Schedule:
    sources = [operation for operation in network.operations if operation.op == "Input"]
    results = [result.operation for result in network.results.values()]
    inputs, outputs = _in_a_row("input", sources), _in_a_row("output", results)
    planner = _Planner(network.operations, list(zip(results, outputs, strict=True)))
    planner.views.update(zip(sources, inputs, strict=True))
    steps = planner.plan()
    arena_bytes = _place(steps)
    for step in steps:
        _gather_constants(step)
    arrays = [*planner.tensors.values(), *(v for step in steps for v in step.constants.values())]
    footprint = Footprint(
        sum(values.nbytes for values in arrays),
        arena_bytes + ALIGNMENT - 1,  # the caller's arena may lie at any address
        max((view.buffer.end for view in inputs), default=0),
        max((view.buffer.end for view in outputs), default=0),
        sum(map(_macs, steps)),
    )
    ports = dict(zip(sources, inputs, strict=True))
    return Schedule(steps, ports, outputs, planner.tensors, footprint)


def _in_a_row(base: str, operations: Iterable[Operation]) -> list[View]:
    views, end = [], 0
    for operation in operations:
        view = View.of(operation.dtype, operation.shape)
        view.buffer.base, view.buffer.offset = base, round_up(end, view.dtype.itemsize)
        end = view.buffer.end
        views.append(view)
    return views


class _Planner:
    """Chooses each tensor's layout and buffer, and which operations share a step."""

    def __init__(
        self, operations: Sequence[Operation], results: Sequence[tuple[Operation, View]]
    ) -> None:
        self.results, self.views = results, dict[Operation, View]()
        self.tensors, self.steps = dict[str, Array](), list[Step]()
        # What each operation that has to run reads, from the last to the first.
        self.reads: dict[Operation, tuple[Operation, ...]] = {}
        self.uses = Counter(operation for operation, _ in results)
        for operation in reversed(operations):
            if self.uses[operation]:
                self.reads[operation] = _needed(operation)
                self.uses.update(self.reads[operation])
        self.fused = dict(filter(None, map(self._layer_before, self.reads)))
        self.unread = Counter[Buffer]()  # how many reads of each buffer are still to come

    def plan(self) -> list[Step]:
        for operation in reversed(self.reads):
            if operation in self.fused.values():
                continue
            wanted = [view for result, view in self.results if result is operation]
            view = self.views[operation] = self._view(operation, next(iter(wanted), None))
            self.unread[view.buffer] += self.uses[operation] - len(wanted)
            for place in wanted:
                if place is not view:
                    self._copy(operation, view, place)
        return self.steps

    def _layer_before(self, add: Operation) -> tuple[Operation, Operation] | None:
        """An Add and the last layer that only it reads, whose output then needs no buffer."""
        if add.op != "Add" or any(given.shape != add.shape for given in add.inputs):
            return None
        layers = [given for given in add.inputs if given.op in LAYERS and self.uses[given] == 1]
        return (add, min(layers, key=list(self.reads).index)) if layers else None

    def _view(self, operation: Operation, place: View | None) -> View:
        layer = self.fused.get(operation)
        read = self.reads[operation]
        if layer:
            read = (*self.reads[layer], *(given for given in read if given is not layer))
        inputs = [self.views[given] for given in read]
        self.unread.subtract(view.buffer for view in inputs)
        match operation.op:
            case "Input":
                return self.views[operation]
            case "Constant":
                view = View.of(operation.dtype, operation.shape)
                view.buffer.base = f"tensor{len(self.tensors)}"
                self.tensors[view.buffer.base] = evaluate(operation, [])
                return view
            case "Transpose":
                return inputs[0].transposed(operation.attributes["perm"])
            case "Reshape":
                x = replace(inputs[0], dtype=operation.dtype)
                if unmoved := x.reshaped(operation.shape):
                    return unmoved
                view = place or View.of(x.dtype, operation.shape)
                self._copy(operation, x, view)
                return view
        view = (
            place
            or self._overwritten(operation, inputs)
            or View.of(operation.dtype, operation.shape, _order(layer or operation, inputs))
        )
        self._add_step(layer or operation, inputs, view, operation if layer else None)
        return view

    def _overwritten(self, operation: Operation, inputs: Sequence[View]) -> View | None:
        """An input that nothing else needs, and that the output can take the place of."""
        if operation.op not in _ELEMENTWISE:
            return None
        for view in inputs[operation in self.fused :]:
            alike = (view.shape, view.dtype.itemsize) == (operation.shape, operation.dtype.itemsize)
            alone = sum(other.buffer is view.buffer for other in inputs) == 1
            if alike and alone and view.buffer.in_arena and not self.unread[view.buffer]:
                return replace(view, dtype=operation.dtype)
        return None

    def _copy(self, operation: Operation, source: View, target: View) -> None:
        """To a target in ONNX's order."""
        alike = replace(View.of(target.dtype, source.shape), buffer=target.buffer)
        self._add_step(replace(operation, op="Reshape", arrays={}), [source], alike)

    def _add_step(
        self,
        operation: Operation,
        inputs: Sequence[View],
        output: View,
        add: Operation | None = None,
    ) -> None:
        if output.buffer.size:
            self.steps.append(Step(f"step{len(self.steps)}", operation, inputs, output, add))


def _needed(operation: Operation) -> tuple[Operation, ...]:
    """The inputs, less empty parts and a Pad that only gives a Conv more channels of zeros."""
    if operation.op == "Concat":
        return tuple(part for part in operation.inputs if all(part.shape)) or operation.inputs
    if operation.op == "Conv" and (pad := operation.inputs[0]).op == "Pad":
        (x,), zero = pad.inputs, operation.arrays["input_zero_points"][0]
        added = pad.attributes["pads"][len(pad.shape) + 1]
        plain = operation.attributes["groups"] == 1 and pad.attributes["fill"] == zero
        if plain and sum(pad.attributes["pads"]) == added < pad.shape[1]:
            return (x,)
    return operation.inputs


def _order(operation: Operation, inputs: Sequence[View]) -> list[int]:
    """Layers read and write channels last, and other operations keep their input's layout."""
    rank = len(operation.shape)
    if operation.op in LAYERS:
        return [] if operation.op == "Gemm" else [0, *range(2, rank), 1]
    largest = max(inputs, key=lambda view: math.prod(view.shape))
    return largest.order if len(largest.shape) == rank else []


def _place(steps: Sequence[Step]) -> int:
    """Give the tensors their offsets, and each layer the best tile that fits between them."""
    lifetimes: dict[Buffer, range] = {}
    for index, step in enumerate(steps):
        for buffer in (view.buffer for view in (*step.inputs, step.output) if view.buffer.in_arena):
            first = lifetimes[buffer].start if buffer in lifetimes else index
            lifetimes[buffer] = range(first, index + 1)
    arena = Arena(lifetimes)
    limit = arena.size + max(int(arena.size * _SCRATCH_SHARE), _SCRATCH_BYTES)
    for index, step in enumerate(steps):
        if step.operation.op in LAYERS:
            during, residual = range(index, index + 1), step.inputs[1] if step.add else None
            layer = Layer.of(step.operation, step.inputs[0], step.output, residual)
            step.layer = layer.tiled(arena.room(during, max(limit, arena.size)))
            step.scratch = Buffer(sum(step.layer.scratch))
            arena.place(step.scratch, during)
    return arena.size


def _gather_constants(step: Step) -> None:
    operation = step.operation
    arrays = {key: values for key, values in operation.arrays.items() if key not in _LITERALS}
    if operation.op == "Add":
        arrays = {}
    elif "shifts" in arrays:
        step.rescale, scaling = rescaling(operation)
        arrays |= scaling
    if step.layer:
        channels, keys = step.layer.y.shape[1], arrays.keys() & {"bias", "multipliers", "shifts"}
        arrays = step.layer.constants({k: np.resize(arrays[k], channels) for k in sorted(keys)})
    step.constants = arrays


def _macs(step: Step) -> int:
    if layer := step.layer:
        shape = (layer.x if layer.transposed else layer.y).shape
        return layer.weights.size * math.prod(shape) // shape[1]
    products = step.operation.op == "MatMul"
    return math.prod(step.output.shape) * step.inputs[0].shape[-1] if products else 0
