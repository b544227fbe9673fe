"""The prepare stage: any float model in, a clean float graph with the same function out."""

from collections.abc import Iterator, Set

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.errors import InputError
from onnxq.graph.edit import Pass, all_nodes, constant, operand
from onnxq.graph.interface import Pins, pin_inputs, pin_outputs
from onnxq.graph.layers import Layer, find_layers, layers_of
from onnxq.graph.load import load_graph
from onnxq.graph.ops import op_of
from onnxq.graph.program import Program
from onnxq.graph.validate import malformed
from onnxq.prepare import constants, float_types, fold, fuse, layout, products, simplify, unfuse
from onnxq.prepare.opset import raise_opset, standardize
from onnxq.prepare.quantizers import check_improvable, norms_as_layers, read_quantizers
from onnxq.prepare.shapes import infer_shapes
from onnxq.progress import announce

# Groups of passes, in order. A group is repeated until it changes nothing, or for its number of
# rounds. Every pass keeps the model's function.
PASSES: list[tuple[int, list[Pass]]] = [
    # Clean up, and leave only standard ops in their usual spelling.
    (8, [
        constants.fold_constants,
        constants.take_known_branches,
        simplify.remove_no_ops,
        simplify.drop_idle_pool_attributes,
        simplify.list_all_pad_axes,
        simplify.list_all_resize_axes,
        simplify.simplify_reshapes,
        float_types.narrow_doubles,
        unfuse.unfuse_layers,
        unfuse.unfuse_transformers,
        products.einsums_as_matmuls,
        products.move_factors_after_matmuls,
    ]),
    # Recognize ops, before any of their constants is folded into a layer.
    (1, [
        fuse.fuse_layer_norms,
        fuse.fuse_softmaxes,
        fuse.fuse_activations,
        products.canonicalize_matmuls,
        products.canonicalize_gemms,
    ]),
    # Move Transposes out of the way. A Pad is folded first, lest one come between it and its Conv.
    (4, [layout.merge_transposes, fold.fold_pads, layout.push_transposes]),
    (1, [fuse.means_as_pools, simplify.transposes_as_reshapes, simplify.simplify_reshapes]),
    # Find the shared weights, before a fold makes their copies differ.
    (1, [
        constants.merge_equal_constants,
        constants.tie_transposed_weights,
        fold.fold_into_shared_weights,
    ]),
    # Fold constants into the layers.
    (4, [
        simplify.remove_no_ops,
        fold.fold_pads,
        fold.fold_after_layers,
        fold.fold_through_activations,
        fold.merge_affine_chains,
        fold.fold_before_layers,
    ]),
    (1, [norms_as_layers, constants.merge_equal_constants]),
]  # fmt: skip


def prepare_model(shipped: Program, input_shapes: Pins) -> tuple[Program, gs.Graph]:
    """The model with those shapes pinned, and its prepared graph, which has layers to quantize."""
    announce("Preparing the model")
    original = pin_inputs(shipped, input_shapes)
    graph = prepare(original)
    if not find_layers(graph):
        raise InputError(
            "The model has nothing to quantize: no Conv, ConvTranspose, Gemm, MatMul, embedding "
            "or recurrent layer with constant float weights."
        )
    return pin_outputs(original, graph) if input_shapes else original, graph


def prepare(program: Program) -> gs.Graph:
    """The model as a graph that is ready to quantize. The program is left untouched."""
    graph = load_standard(program)
    for _ in run_passes(graph, without=frozenset()):
        pass
    return graph


def load_standard(program: Program) -> gs.Graph:
    """The model in float32 and at an opset that can be written. These steps cannot be left out."""
    check_improvable(program.proto)
    graph = load_graph(standardize(program))
    float_types.widen_halves(graph)
    infer_shapes(graph)
    if raise_opset(graph):
        infer_shapes(graph)
    read_quantizers(graph)
    return graph


def run_passes(graph: gs.Graph, without: Set[str]) -> Iterator[str]:
    """Rewrite the graph, and pause with its name after each pass that changed it."""
    for rounds, passes in PASSES:
        for _ in range(rounds):
            changed = False
            for run in (run for run in passes if run.__name__ not in without):
                with np.errstate(all="ignore"):  # each pass checks its results for overflow
                    did = run(graph)
                if did:
                    changed = True
                    raise_opset(graph)  # for the ops that the pass wrote
                    yield run.__name__
            if not changed:
                break
            infer_shapes(graph)
        layers = [layer for node in all_nodes(graph) for layer in layers_of(node)]
        if wrong := next((layer for layer in layers if not _has_valid_shape(layer)), None):
            raise malformed(f"the weights of {wrong.name!r} do not fit a {wrong.op}")
    # A table may hold infinities that stand for a mask. A layer that multiplies may not.
    for layer in (layer for layer in layers if not op_of(layer.node).lookup):
        if not np.isfinite([layer.weight.min(), layer.weight.max()]).all():
            raise malformed(f"the weights of {layer.name!r} hold NaN or infinity")


def _has_valid_shape(layer: Layer) -> bool:
    shape, op = layer.weight.shape, op_of(layer.node)
    if not op.convolves:
        return op.lookup or layer.op == "MatMul" or len(shape) == (2 if op.product else 3)
    groups, bias = layer.node.attrs.get("group", 1), constant(operand(layer.node, 2))
    if len(shape) < 3 or not isinstance(groups, int) or groups < 1 or shape[0] % groups:
        return False
    return bias is None or (bias.shape == (layer.channels,) and bias.dtype == np.float32)
