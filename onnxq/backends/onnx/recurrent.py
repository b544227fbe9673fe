"""An LSTM or a GRU with integer products, whose input scales the runtime works out.

In standard ONNX, one product takes all steps' inputs at once, and a Scan does the rest.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import onnx_graphsurgeon as gs
from onnx import helper

from onnxq.autodiff.tensor import Tensor, concat
from onnxq.backends.onnx.dynamic import DynamicWriter
from onnxq.backends.onnx.pairs import Typed, as_signed
from onnxq.backends.onnx.weights import WeightWriter
from onnxq.graph.builder import Builder, tensor_info
from onnxq.graph.layers import Layer, layers_of
from onnxq.graph.ops import CONTRIB_DOMAIN
from onnxq.graph.recurrent import has_integer_kernel
from onnxq.numerics.qparams import QuantSpec
from onnxq.spec.model import DynamicInput, QuantizedWeights

_OPERANDS = 8  # of an LSTM: X, W, R, B, the lengths, the two initial states and the peepholes
_READ = DynamicInput(QuantSpec(dynamic=True), -np.inf)


class RecurrentWriter:
    def __init__(
        self,
        builder: Builder,
        weights: WeightWriter,
        dynamic: DynamicWriter,
        encodings: Mapping[str, QuantizedWeights],
        contrib_ops: bool,
    ) -> None:
        self._builder, self._weights, self._dynamic = builder, weights, dynamic
        self._encodings, self._contrib_ops = encodings, contrib_ops

    def write(self, node: gs.Node, operands: Sequence[str], results: Sequence[str]) -> None:
        """`operands` and `results` name the node's own, as floats."""
        padded = [*operands, *[""] * (_OPERANDS - len(operands))]
        if has_integer_kernel(node, self._contrib_ops):
            self._kernel(node, padded, results)
            return
        way = node.attrs.get("direction", "forward")
        backwards = [False, True] if way == "bidirectional" else [way == "reverse"]
        scans = [self._scan(node, padded, *direction) for direction in enumerate(backwards)]
        for name, parts, axis in zip(results, zip(*scans, strict=True), (1, 0, 0), strict=False):
            if name:
                stacked = [part.op("Unsqueeze", np.array([axis])).name for part in parts]
                self._builder.op("Concat", *stacked, axis=axis, out=name)

    def _kernel(self, node: gs.Node, operands: list[str], results: Sequence[str]) -> None:
        builder, layers, guard = self._builder, layers_of(node), self._weights.guard
        encodings = [self._encodings[layer.name] for layer in layers]
        matrices = list(map(self._weights.matrix, layers, encodings))
        own = {key: value for key, value in node.attrs.items() if key != "layout"}
        own["hidden_size"] = _hidden_size(node)
        fused = gs.Node("DynamicQuantizeLSTM", node.name, own, domain=CONTRIB_DOMAIN)

        def write(typed: Typed, names: Sequence[str] = ()) -> list[str]:
            (first, zero), (second, _) = map(typed, matrices)
            scales = [weights.scales.reshape(layers[0].groups, -1) for weights in encodings]
            qparams = [each for own in scales for each in (own, np.full(own.shape, zero))]
            names = names or [name and builder.names.fresh("v") for name in results]
            builder.copy(fused, [operands[0], first, second, *operands[3:], *qparams], names)
            return list(filter(None, names))

        if any(map(guard.guards, encodings)):
            guard.either(write, list(filter(None, results)), np.float32)
        else:
            write(as_signed, results)

    def _scan(self, node: gs.Node, operands: list[str], way: int, backwards: bool) -> list[Tensor]:
        """One direction: every step's result, and then the last states."""
        builder, size, (forward, recurrent) = self._builder, _hidden_size(node), layers_of(node)
        source, _, _, bias, _, *initial = (Tensor(builder, name) for name in operands[:7])
        rows, index = forward.channels // forward.groups, np.int64(way)
        biases = _split(bias.op("Gather", index), [rows, rows]) if bias.name else [None, None]
        sizes = concat([source.op("Shape").op("Gather", np.array([1])), source.constant([size])], 0)
        count = 2 if node.op == "LSTM" else 1
        states = [s.op("Gather", index) if s.name else sizes.op("ConstantOfShape") for s in initial]
        projected = self._product(forward, way, biases[0], source, slice(None))

        inputs = [builder.names.fresh("s") for _ in range(count + 1)]
        with builder.apart() as nodes:
            step = _lstm_step if node.op == "LSTM" else _gru_step
            product = partial(self._product, recurrent, way, biases[1])
            made = step(node, product, *(Tensor(builder, name) for name in inputs))
            outputs = [tensor.name for tensor in (*made, made[0].op("Identity"))]
        taken, given = (
            [tensor_info(n, np.float32, [None, None]) for n in side] for side in (inputs, outputs)
        )
        *last, every = [builder.names.fresh("s") for _ in outputs]
        builder.node(
            "Scan",
            [tensor.name for tensor in (*states[:count], projected)],
            [*last, every],
            body=helper.make_graph(nodes, "step", taken, given),
            num_scan_inputs=1,
            scan_input_directions=[int(backwards)],
            scan_output_directions=[int(backwards)],
        )
        return [Tensor(builder, name) for name in (every, *last)]

    def _product(
        self, layer: Layer, way: int, bias: Tensor | None, source: Tensor, rows: slice
    ) -> Tensor:
        """With some rows of one direction's weights. The runtime picks them when it loads."""
        weights = self._encodings[layer.name]
        start, stop, _ = rows.indices(layer.channels // layer.groups)
        bounds = [np.array([bound]) for bound in (start, stop, -1)]
        matrix = Tensor(self._builder, self._weights.matrix(layer, weights))
        matrix = matrix.op("Gather", np.int64(way)).op("Slice", *bounds)
        own = replace(weights, scales=weights.scales.reshape(layer.groups, -1)[way, rows])
        result = Tensor(self._builder, self._builder.names.fresh("v"))
        name = "" if way or start else layer.name
        self._dynamic.product(name, source.name, _READ, matrix.name, own, result.name)
        return result + bias.op("Slice", *bounds) if bias else result


def _hidden_size(node: gs.Node) -> int:
    return layers_of(node)[1].columns


def _lstm_step(
    node: gs.Node, product: partial[Tensor], hidden: Tensor, cell: Tensor, projected: Tensor
) -> list[Tensor]:
    size = _hidden_size(node)
    gates, candidate = _split(product(hidden, slice(None)) + projected, [3 * size, size])
    enter, leave, keep = _split(gates.op("Sigmoid"), [size] * 3)
    cell = keep * cell + enter * candidate.op("Tanh")
    return [leave * cell.op("Tanh"), cell]


def _gru_step(
    node: gs.Node, product: partial[Tensor], hidden: Tensor, projected: Tensor
) -> list[Tensor]:
    size = _hidden_size(node)
    gates, candidate = _split(projected, [2 * size, size])
    if node.attrs.get("linear_before_reset"):
        recurrent, carried = _split(product(hidden, slice(None)), [2 * size, size])
        update, reset = _split((gates + recurrent).op("Sigmoid"), [size] * 2)
        carried = reset * carried
    else:
        recurrent = product(hidden, slice(2 * size))
        update, reset = _split((gates + recurrent).op("Sigmoid"), [size] * 2)
        carried = product(reset * hidden, slice(2 * size, None))
    candidate = (candidate + carried).op("Tanh")
    return [candidate + update * (hidden - candidate)]


def _split(tensor: Tensor, sizes: list[int]) -> list[Tensor]:
    builder = tensor.builder
    names = [builder.names.fresh("v") for _ in sizes]
    builder.node("Split", [tensor.name, np.array(sizes)], names, axis=-1)
    return [Tensor(builder, name) for name in names]
