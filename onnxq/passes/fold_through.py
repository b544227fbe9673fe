"""Folding a BatchNormalization's factors back through a Relu or a pool, into the layer before.

Its channels then stay as even as it made them. Its signs and offsets are left for the next layer.
"""

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.graph.edit import Editor, rewrite, variables
from onnxq.graph.ops import op_of
from onnxq.passes.affine import affine_layer, affine_of, layer_rank, update_layer, write_affine
from onnxq.passes.fold_after import may_copy


def fold_through_activations(graph: gs.Graph) -> bool:
    return rewrite(graph, _fold)


def _fold(editor: Editor, node: gs.Node) -> bool:
    if (layer := affine_layer(node)) is None or not may_copy(layer):
        return False
    reader = editor.sole_reader(layer.output)
    while reader is not None and _passes_factors(reader):
        # A pool takes its channels on axis 1.
        if layer.channel_axis != 1 and not op_of(reader).elementwise:
            return False
        reader = editor.sole_reader(reader.outputs[0])
    axes = layer_rank(layer)
    if (norm := affine_of(reader, axes)) is None or not norm.has_batch_norm:
        return False
    if (terms := norm.along(layer.channel_axis, layer.channels, axes)) is None:
        return False
    factors = np.abs(terms[0]).astype(np.float32)
    if not update_layer(editor, layer, layer.scaled(outputs=factors), layer.bias * factors):
        return False
    signs = np.where(norm.scale < 0, -1.0, 1.0)
    write_affine(editor, norm, signs if signs.min() < 0 else None, norm.shift)
    return True


def _passes_factors(node: gs.Node) -> bool:
    # Pad and Resize may also move channels, or fill in a value of their own.
    alone = len(variables(node.inputs)) == len(variables(node.outputs)) == 1
    plain = len(node.inputs) == 1 or (node.op == "PRelu" and variables(node.inputs[:1]))
    return op_of(node).homogeneous and alone and bool(plain)
