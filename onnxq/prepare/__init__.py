"""The prepare stage: any float model in, a clean float graph with the same function out."""

from collections.abc import Callable, Iterator, Set

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.graph.edit import all_nodes, constant, operand
from onnxq.graph.layers import Layer, layers_of
from onnxq.graph.load import load_graph
from onnxq.graph.ops import op_of
from onnxq.graph.program import Program
from onnxq.graph.validate import malformed
from onnxq.prepare.activations import fuse_activations
from onnxq.prepare.affine import merge_affine_chains
from onnxq.prepare.constants import fold_constants, take_known_branches
from onnxq.prepare.duplicates import merge_equal_constants, tie_transposed_weights
from onnxq.prepare.float_types import narrow_doubles, widen_halves
from onnxq.prepare.fold_after import (
    fold_after_layers,
    fold_into_shared_weights,
    fold_through_activations,
)
from onnxq.prepare.fold_before import fold_before_layers, fold_pads
from onnxq.prepare.layout import merge_transposes, push_transposes
from onnxq.prepare.opset import LAYER_NORM_OPSET, raise_opset, standardize
from onnxq.prepare.plain_forms import plain_forms
from onnxq.prepare.products import einsums_as_matmuls, plain_gemms, plain_matmuls
from onnxq.prepare.reductions import fuse_layer_norms, fuse_softmaxes, means_as_pools
from onnxq.prepare.shapes import infer_shapes
from onnxq.prepare.simplify import remove_no_ops, simplify_reshapes, transposes_as_reshapes
from onnxq.prepare.unfuse import unfuse_layers, unfuse_transformers


def check_layers(graph: gs.Graph) -> None:
    for node in all_nodes(graph):
        for layer in layers_of(node):
            if not _has_valid_shape(layer):
                raise malformed(f"the weights of {layer.name!r} do not fit a {layer.op}")


def check_weights(graph: gs.Graph) -> None:
    """A table may hold infinities that stand for a mask. A layer that multiplies may not."""
    for node in all_nodes(graph):
        for layer in layers_of(node) if node.op != "Gather" else ():
            if not np.isfinite([layer.weight.min(), layer.weight.max()]).all():
                raise malformed(f"the weights of {layer.name!r} hold NaN or infinity")


def _has_valid_shape(layer: Layer) -> bool:
    shape = layer.weight.shape
    if layer.op in ("MatMul", "Gather"):
        return True
    if layer.op == "Gemm":
        return len(shape) == 2
    if not op_of(layer.node).product:
        return len(shape) == 3
    groups, bias = layer.node.attrs.get("group", 1), constant(operand(layer.node, 2))
    if len(shape) < 3 or not isinstance(groups, int) or groups < 1 or shape[0] % groups:
        return False
    return bias is None or (bias.shape == (layer.channels,) and bias.dtype == np.float32)


Pass = Callable[[gs.Graph], bool]

# Each stage is repeated until it changes nothing, or for as many rounds as it is given. Ops are
# recognised before any of their constants is folded into a layer.
STAGES: list[tuple[int, list[Pass]]] = [
    (
        8,
        [
            fold_constants,
            take_known_branches,
            remove_no_ops,
            plain_forms,
            simplify_reshapes,
            narrow_doubles,
            unfuse_layers,
            unfuse_transformers,
            einsums_as_matmuls,
        ],
    ),
    (1, [fuse_layer_norms, fuse_softmaxes, fuse_activations, plain_matmuls, plain_gemms]),
    (4, [merge_transposes, push_transposes]),
    (1, [means_as_pools, transposes_as_reshapes, simplify_reshapes]),
    # Before a fold makes the copies of a weight differ.
    (1, [merge_equal_constants, tie_transposed_weights, fold_into_shared_weights]),
    (
        4,
        [
            remove_no_ops,
            fold_pads,
            fold_after_layers,
            fold_through_activations,
            merge_affine_chains,
            fold_before_layers,
        ],
    ),
    (1, [merge_equal_constants]),
]


def prepare(program: Program, without: Set[str] = frozenset()) -> gs.Graph:
    """The model as a graph that is ready to quantize. The program is left untouched.

    `without` names the passes to leave out.
    """
    graph = load_standard(program)
    for _ in run_passes(graph, without):
        pass
    return graph


def load_standard(program: Program) -> gs.Graph:
    """The model in float32 and at an opset that can be written. These steps cannot be left out."""
    graph = load_graph(standardize(program))
    widen_halves(graph)
    infer_shapes(graph)
    # onnxruntime has LayerNormalization in every opset, and the standard has not.
    has_norm = any(node.op == "LayerNormalization" for node in all_nodes(graph))
    if raise_opset(graph, LAYER_NORM_OPSET) if has_norm else raise_opset(graph):
        infer_shapes(graph)
    return graph


def run_passes(graph: gs.Graph, without: Set[str]) -> Iterator[str]:
    """Rewrite the graph, and pause with its name after each pass that changed it."""
    for rounds, passes in STAGES:
        for _ in range(rounds):
            changed = False
            for run in (run for run in passes if run.__name__ not in without):
                with np.errstate(all="ignore"):  # each pass checks its results for overflow
                    did = run(graph)
                if did:
                    changed = True
                    yield run.__name__
            if not changed:
                break
            infer_shapes(graph)
        check_layers(graph)
    check_weights(graph)
