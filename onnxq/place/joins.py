"""Outputs that join values of unlike size, as a detector's boxes and scores are."""

from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.data import Dataset
from onnxq.graph.builder import as_program
from onnxq.graph.edit import nodes_after, value_readers, variables
from onnxq.graph.interface import Array
from onnxq.graph.ops import Kernel, op_of
from onnxq.runtime.session import Session
from onnxq.spec.targets import Scheme

_SAMPLES = 8
_MOST_UNEVEN = 16.0  # the widest part over the narrowest, which then keeps 4 bits
_MOST_FIXED = 32.0  # a part's peak over its deviation at one position, which is then 8 steps


def with_float_joins(scheme: Scheme, graph: gs.Graph, data: Dataset) -> Scheme:
    """Where one scale would wipe out a part of a float output, each part is dequantized first.

    The file then has floats at its end in any case, so boxes that need it are decoded in them too.
    """
    if not scheme.target.float_joins or scheme.quantize_outputs:
        return scheme
    joins = [n for n in graph.nodes if n.op == "Concat" and all(map(_moves, nodes_after(n)))]
    parts = [t.name for join in joins for t in variables(join.inputs) if t.dtype == np.float32]
    if not parts:
        return scheme
    session = Session(as_program(graph, list(dict.fromkeys(parts))))
    runs = [session.run(batch.feed) for batch in data.take(_SAMPLES).batches(1)]
    seen = {name: np.stack([run[name] for run in runs]) for name in parts}
    peaks = {name: np.abs(values).max(initial=0) for name, values in seen.items()}
    kept, coarse = set(scheme.float_nodes), set[str]()
    for join in joins:
        own = {t.name: peaks[t.name] for t in join.inputs if peaks.get(t.name)}
        if own and max(own.values()) > _MOST_UNEVEN * min(own.values()):
            kept.update(node.name for node in [join, *nodes_after(join)])
            coarse.update(name for name in own if _is_mostly_fixed(seen[name]))
    for node in reversed(graph.nodes):
        later = (reader for tensor in node.outputs for reader in value_readers(tensor))
        decodes = op_of(node).affine or node.op == "Pow" or _moves(node)
        if decodes and node.outputs[0].name in coarse and all(n.name in kept for n in later):
            kept.add(node.name)
            coarse.update(tensor.name for tensor in node.inputs)
    return replace(scheme, float_nodes=frozenset(kept))


def _is_mostly_fixed(samples: Array) -> bool:
    """Whether one scale would blur how the samples differ, as it does for offsets from a grid."""
    return len(samples) > 1 and np.abs(samples).max() > _MOST_FIXED * samples.std(0).mean()


def _moves(node: gs.Node) -> bool:
    return node.op == "Concat" or op_of(node).copies or op_of(node).kernel is Kernel.MOVES
