"""Outputs that join values of unlike size, as a detector's boxes and scores are."""

from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.data import Dataset
from onnxq.graph.builder import as_program
from onnxq.graph.edit import nodes_after, variables
from onnxq.graph.ops import Kernel, op_of
from onnxq.runtime.session import Session
from onnxq.spec.targets import Scheme

_SAMPLES = 8
_MOST_UNEVEN = 16.0  # the widest part over the narrowest, which then keeps 4 bits


def with_float_joins(scheme: Scheme, graph: gs.Graph, data: Dataset) -> Scheme:
    """Where one scale would wipe out a part of a float output, each part is dequantized first."""
    if not scheme.target.float_joins or scheme.quantize_outputs:
        return scheme
    joins = [n for n in graph.nodes if n.op == "Concat" and all(map(_moves, nodes_after(n)))]
    parts = [t.name for join in joins for t in variables(join.inputs) if t.dtype == np.float32]
    if not parts:
        return scheme
    session = Session(as_program(graph, list(dict.fromkeys(parts))))
    runs = [session.run(batch.feed) for batch in data.take(_SAMPLES).batches(1)]
    peaks = {name: max(np.abs(run[name]).max(initial=0) for run in runs) for name in parts}
    kept = set(scheme.float_nodes)
    for join in joins:
        sizes = [peak for tensor in join.inputs if (peak := peaks.get(tensor.name))]
        if sizes and max(sizes) > _MOST_UNEVEN * min(sizes):
            kept.update(node.name for node in [join, *nodes_after(join)])
    return replace(scheme, float_nodes=frozenset(kept))


def _moves(node: gs.Node) -> bool:
    return node.op == "Concat" or op_of(node).copies or op_of(node).kernel is Kernel.MOVES
