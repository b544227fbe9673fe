"""A written TFLite file, seen as the float model is: by names, in floats, with channels first."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto, helper

from onnxq.backends.onnx import MetadataEntry
from onnxq.backends.tflite.flatbuffer import schema
from onnxq.backends.tflite.subgraph import Order, port_order
from onnxq.errors import first_few
from onnxq.graph.builder import tensor_info
from onnxq.graph.interface import Feed, input_specs, port_spec
from onnxq.graph.program import Program, Shape
from onnxq.runtime.litert import LiteRT, Port
from onnxq.runtime.session import RuntimeFailure

_MOST_NAMED = 12
# The operators that count as kernels, and where each has its input.
_PRODUCTS = {
    "BATCH_MATMUL": 0,
    "CONV_2D": 0,
    "DEPTHWISE_CONV_2D": 0,
    "FULLY_CONNECTED": 0,
    "TRANSPOSE_CONV": 2,
}


class Layout(MetadataEntry):
    """The inputs and outputs whose second axis in the ONNX model is their last one in the file."""

    KEY = "onnxq.layout"
    channels_last: list[str]


class TFLiteFile:
    def __init__(self, path: Path, original: ModelProto | None = None) -> None:
        self._runtime = runtime = LiteRT(path)  # first, since it refuses a damaged file
        self._model = model = schema().ModelT.InitFromPackedBuf(path.read_bytes())
        stored = ((e.name, model.buffers[e.buffer].data) for e in model.metadata or ())
        self._metadata = {
            name.decode(errors="replace"): bytes(content).decode(errors="replace")
            for name, content in stored
            if name and content is not None
        }
        layout, wanted = Layout.read(self._metadata), dict[str, Shape | None]()
        if original and not layout:  # another tool's file, or one that has lost its metadata
            inputs = {spec.name: spec.shape for spec in input_specs(original)}
            outputs = {value.name: port_spec(value).shape for value in original.graph.output}
            runtime.inputs = _renamed(runtime.inputs, inputs)
            runtime.outputs, wanted = _renamed(runtime.outputs, outputs), inputs | outputs
        self._ports = runtime.inputs | runtime.outputs
        guessed = [name for name, p in self._ports.items() if _seems_turned(p, wanted.get(name))]
        self._turned = layout.channels_last if layout else guessed

    def interface(self) -> Program:
        """A model without nodes, which takes and gives what `run` does."""
        inputs, outputs = (
            [
                tensor_info(name, np.float32 if port.qparams else port.dtype, self._shape(name))
                for name, port in side.items()
            ]
            for side in (self._runtime.inputs, self._runtime.outputs)
        )
        model = helper.make_model(helper.make_graph([], "graph", inputs, outputs))
        helper.set_model_props(model, self._metadata)
        return Program(model, {})

    def run(self, feed: Feed) -> dict[str, Any]:
        runs = [self._runtime.run(piece) for piece in self._pieces(feed)]
        results = {}
        for name, port in self._runtime.outputs.items():
            inverse = np.argsort(self._order(name)).astype(int)
            parts = [run[name].transpose(inverse) for run in runs]
            values = (
                np.concatenate([np.atleast_1d(p) for p in parts]) if len(runs) > 1 else parts[0]
            )
            results[name] = port.qparams.dequantize(values) if port.qparams else values
        return results

    def timed(self, feed: Feed) -> Callable[[], object]:
        pieces = self._pieces(feed)
        return lambda: [self._runtime.run(piece) for piece in pieces]

    def kernels(self) -> tuple[int, int]:
        """How many convolutions and matrix products are in integers, and in float."""
        fb, graph = schema(), self._model.subgraphs[0]
        slots = {getattr(fb.BuiltinOperator, code): slot for code, slot in _PRODUCTS.items()}
        codes = [max(c.builtinCode, c.deprecatedBuiltinCode) for c in self._model.operatorCodes]
        floats = [
            graph.tensors[operator.inputs[slots[code]]].type == fb.TensorType.FLOAT32
            for operator in graph.operators
            if (code := codes[operator.opcodeIndex]) in slots
        ]
        return floats.count(False), floats.count(True)

    def notes(self) -> list[str]:
        shapes = [
            f"{name!r} is {'x'.join(map(str, port.shape)) or 'a scalar'}"
            + " with its channels last" * (name in self._turned)
            for name, port in self._ports.items()
        ]
        notes = [f"The file has fixed shapes: {first_few(shapes, _MOST_NAMED)}."]
        if any(t.type == schema().TensorType.INT4 for t in self._model.subgraphs[0].tensors):
            notes.append("Vela cannot read int4 weights. For an Ethos-U, give at least 5 bits.")
        return notes

    def _order(self, name: str) -> Order:
        return port_order(len(self._ports[name].shape), name in self._turned)

    def _shape(self, name: str) -> list[int]:
        return [self._ports[name].shape[axis] for axis in np.argsort(self._order(name))]

    def _pieces(self, feed: Feed) -> list[Feed]:
        """As the file takes them. It has one batch size, so a larger batch takes several runs."""
        split = {}
        for name, port in self._runtime.inputs.items():
            values, shape = np.asarray(feed[name]), self._shape(name)
            if list(values.shape[1:]) != shape[1:] or values.size % np.prod(shape):
                raise RuntimeFailure(
                    f"The TFLite file takes {name!r} in the shape {shape}, and a sample has "
                    f"{list(values.shape)}. Give samples of the size that it was written for."
                )
            values = port.qparams.quantize(values) if port.qparams else values.astype(port.dtype)
            split[name] = [
                piece.transpose(self._order(name)) for piece in values.reshape(-1, *shape)
            ]
        runs = max(map(len, split.values()))
        return [{n: pieces[i % len(pieces)] for n, pieces in split.items()} for i in range(runs)]


def _fits(port: Port, shape: Shape | None, turned: bool) -> bool:
    """Whether it may stand for a tensor of the ONNX model, whatever their batch sizes."""
    if shape is None or len(shape) != len(port.shape):
        return shape is None
    sizes = zip((shape[axis] for axis in port_order(len(shape), turned)), port.shape, strict=True)
    return all(size == own or not isinstance(size, int) for size, own in list(sizes)[1:])


def _seems_turned(port: Port, shape: Shape | None) -> bool:
    """Where the sizes do not tell, it has its channels last if it has an image's four axes."""
    plain, turned = _fits(port, shape, False), _fits(port, shape, True)
    return len(port.shape) == 4 if plain == turned else turned


def _renamed(ports: dict[str, Port], shapes: Mapping[str, Shape | None]) -> dict[str, Port]:
    """Converters make up names. The ONNX model's take their place, if the shapes leave no doubt."""

    def candidates(port: Port) -> list[str]:
        free = (name for name in shapes if name not in ports)
        return [n for n in free if _fits(port, shapes[n], False) or _fits(port, shapes[n], True)]

    found = [[name] if name in shapes else candidates(port) for name, port in ports.items()]
    named = {own[0]: p for own, p in zip(found, ports.values(), strict=True) if len(own) == 1}
    return named if len(named) == len(ports) else ports
