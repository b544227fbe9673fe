"""The prepare stage: any float model in, a clean float graph with the same function out."""

from collections.abc import Callable, Iterator, Set

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.graph.edit import all_nodes
from onnxq.graph.load import load_graph
from onnxq.graph.program import Program
from onnxq.passes.activations import fuse_activations
from onnxq.passes.branches import take_known_branches
from onnxq.passes.constants import fold_constants
from onnxq.passes.double import narrow_doubles
from onnxq.passes.duplicates import merge_equal_constants, tie_transposed_weights
from onnxq.passes.einsum import einsums_as_matmuls
from onnxq.passes.fold_after import fold_after_layers, fold_into_shared_weights
from onnxq.passes.fold_before import fold_before_layers
from onnxq.passes.fold_pad import fold_pads
from onnxq.passes.fold_through import fold_through_activations
from onnxq.passes.gemm import plain_gemms
from onnxq.passes.global_pool import means_as_pools
from onnxq.passes.half import widen_halves
from onnxq.passes.layer_norm import fuse_layer_norms
from onnxq.passes.layout import push_transposes
from onnxq.passes.matmul import plain_matmuls
from onnxq.passes.merge_affine import merge_affine_chains
from onnxq.passes.no_ops import remove_no_ops
from onnxq.passes.opset import LAYER_NORM_OPSET, raise_opset
from onnxq.passes.plain_forms import plain_forms
from onnxq.passes.reshapes import simplify_reshapes, transposes_as_reshapes
from onnxq.passes.sanity import check_layers, check_weights
from onnxq.passes.shapes import infer_shapes
from onnxq.passes.softmax import fuse_softmaxes
from onnxq.passes.standardize import standardize
from onnxq.passes.transposes import merge_transposes
from onnxq.passes.unfuse import unfuse_layers
from onnxq.passes.unfuse_transformer import unfuse_transformers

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
