"""A quantized graph, with what one run of it shows."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.autodiff.tracing import Example, trace
from onnxq.backends.integer.network import NotInteger, Operation, Sum, Wanted
from onnxq.backends.onnx.reader import Constants, stated_qparams
from onnxq.backends.onnx.records import ShortBiases
from onnxq.graph.builder import Builder, value_info
from onnxq.graph.edit import operand, producer, reads
from onnxq.graph.interface import Array, Feed
from onnxq.graph.ops import op_of
from onnxq.numerics.qparams import QParams


@dataclass(frozen=True)
class Source:
    graph: gs.Graph
    constants: Constants
    seen: Mapping[str, Example]
    fed: set[str]  # the tensors that depend on the inputs' values, and not only on their shapes
    short_biases: ShortBiases | None
    # What has been read so far: the model's integer tensors, and its float ones as codes or sums.
    codes: dict[str, Operation] = field(default_factory=dict)
    rounded: dict[tuple[str, Wanted], Operation] = field(default_factory=dict)
    accumulators: dict[str, Sum | None] = field(default_factory=dict)

    @classmethod
    def of(cls, graph: gs.Graph, feed: Feed, short_biases: ShortBiases | None) -> "Source":
        seen = trace(Builder.holding(graph), [value_info(t) for t in graph.inputs], feed)
        return cls(graph, Constants(graph), seen, downstream(graph, graph.inputs), short_biases)

    def shape(self, tensor: gs.Tensor) -> tuple[int, ...]:
        return self.seen[tensor.name].shape

    def setting(self, node: gs.Node, index: int) -> Array | None:
        """An operand that is the same for every sample, such as a Slice's bounds."""
        if (tensor := operand(node, index)) is None:
            return None
        if tensor.name in self.fed:
            raise NotInteger(node)
        return self.constants[tensor] if tensor in self.constants else self.seen[tensor.name].values

    def qparams(self, node: gs.Node) -> QParams:
        """Of a Q or a DQ."""
        qparams = stated_qparams(node, self.constants)
        if (
            qparams is None
            or qparams.spec.bits != 8
            or np.prod(self.shape(node.inputs[1])) != 1
            or not 0 < qparams.scale < np.inf
        ):
            raise NotInteger(node)
        return qparams

    def dequantized(self, tensor: gs.Tensor) -> tuple[Operation, QParams]:
        """The codes behind a DQ, and the grid that it reads them on."""
        node = producer(tensor)
        if node is None or node.op != "DequantizeLinear":
            raise NotInteger(node)
        codes, qparams = node.inputs[0], self.qparams(node)
        if codes.name not in self.codes and codes in self.constants:
            values = {"values": self.constants[codes]}
            self.codes[codes.name] = Operation(
                "Constant", (), self.shape(codes), qparams, {}, values
            )
        if codes.name not in self.codes:
            raise NotInteger(producer(codes))
        return self.codes[codes.name], qparams


def downstream(graph: gs.Graph, starts: Iterable[gs.Tensor]) -> set[str]:
    """The tensors whose values depend on those of `starts`, which are among them."""
    found = {tensor.name for tensor in starts}
    for node in graph.nodes:
        if not op_of(node).shape_only and any(tensor.name in found for tensor in reads(node)):
            found.update(tensor.name for tensor in node.outputs if tensor.name)
    return found


def upstream(
    graph: gs.Graph, ends: Iterable[str], stops: Callable[[gs.Tensor], bool] = lambda _: False
) -> list[gs.Node]:
    """The nodes that lead to the values of `ends`, in the order that they run."""
    needed, found = set(ends), []
    for node in reversed(graph.nodes):
        if not op_of(node).shape_only and any(
            t.name in needed and not stops(t) for t in node.outputs
        ):
            needed.update(tensor.name for tensor in reads(node))
            found.append(node)
    return found[::-1]


_PROBES_PER_OCTAVE = 32
_MOST_PROBES = 2**20
_FLOAT_NOISE = 2.0**-13  # in codes: a few last bits of a float32 that is worth 256 of them


def find_pieces(function: Callable[[Array], Array], wanted: Wanted) -> tuple[Array, Array] | None:
    """The first argument of each piece but the first, and the code of each piece.

    `function` gives values in steps of the grid. An interval is halved while a code may change in
    it: while its three probes, widened by their own spread, reach a rounding boundary. That finds
    the dip at a minimum, and codes that flicker with float32's last bit. None if it does not end.
    """

    def code(values: Array) -> Array:
        return np.clip(np.rint(values) + wanted.qparams.zero_point, wanted.low, wanted.high)

    sizes = np.rint(np.geomspace(1, 2**31, 31 * _PROBES_PER_OCTAVE)).astype(np.int64)
    edges = np.unique([-sizes, sizes - 1])
    probes, values = [edges], [function(edges)]
    # Each interval is a column: its two ends, and the values there.
    ends, at_ends = (np.stack([row[:-1], row[1:]]) for row in (edges, values[0]))
    while (wide := ends[1] - ends[0] > 1).any():
        if sum(map(len, probes)) > _MOST_PROBES:
            return None
        ends, at_ends = ends[:, wide], at_ends[:, wide]
        probes.append(ends.sum(0) // 2)
        values.append(function(probes[-1]))
        three = np.stack([ends[0], probes[-1], ends[1]])
        at_three = np.stack([at_ends[0], values[-1], at_ends[1]])
        least, most = at_three.min(0), at_three.max(0)
        margin = np.where(least < most, most - least + _FLOAT_NOISE, 0)
        unsure = code(least - margin) != code(most + margin)
        ends, at_ends = (np.hstack([t[:2, unsure], t[1:, unsure]]) for t in (three, at_three))
    arguments = np.concatenate(probes)
    order = np.argsort(arguments)
    arguments, codes = arguments[order], code(np.concatenate(values)[order])
    changes = np.flatnonzero(np.diff(codes)) + 1
    return arguments[changes].astype(np.int32), codes[[0, *changes]].astype(
        wanted.qparams.spec.dtype
    )
