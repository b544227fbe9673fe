"""Which nodes have an integer kernel, and which of their operands it reads quantized."""

import math

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.graph.edit import (
    clamp_bounds,
    constant,
    constants,
    operand,
    pads_with_zeros,
    value_readers,
    variables,
)
from onnxq.graph.interface import Shapes
from onnxq.graph.ops import Kernel, op_of
from onnxq.prepare.affine import rounds_away
from onnxq.prepare.regions import elementwise_region
from onnxq.spec.targets import Scheme


def size(tensor: gs.Tensor, shapes: Shapes) -> int:
    return math.prod(shapes.get(tensor.name, (0,)))


def data_operands(node: gs.Node) -> list[int]:
    """The operands that an integer kernel reads quantized."""
    every = op_of(node).kernel is Kernel.COMPUTES
    return list(range(len(node.inputs))) if every else [0]


def integer_capable(graph: gs.Graph, shapes: Shapes, scheme: Scheme) -> set[str]:
    """The nodes, other than layers, that can run in integers."""
    returned = {tensor.name for tensor in graph.outputs}
    capable = {node.name for node in graph.nodes if _has_kernel(node, shapes, scheme, returned)}
    # A spelled-out activation runs whole in one arithmetic, or the runtime could not fuse it.
    for node in graph.nodes:
        if node.name in capable and op_of(node).elementwise:
            for tensor in variables(node.inputs):
                region = elementwise_region(tensor, returned)
                if region and len(value_readers(tensor)) > 1:
                    names = {member.name for member in region.nodes}
                    capable -= set() if names <= capable else names
    return capable


def keeps_own_layout(node: gs.Node) -> bool:
    """Whether it goes wrong with its channels last, as onnxruntime's integer layers have them."""
    if node.op == "Pad":
        return operand(node, 3) is not None
    if node.op != "Resize":
        return node.op == "CenterCropPad" and "axes" in node.attrs  # it is written out as a Pad
    mode, scales = node.attrs.get("mode", "nearest"), constant(operand(node, 2))
    if "axes" in node.attrs or mode == "nearest":
        return "axes" in node.attrs
    if scales is not None and scales.size:
        # The cubic kernel cannot shrink, and skips an axis that grows by less than one value.
        grows = ((scales == 1) | (scales >= 1.5)).all()
        return scales[1:2].tolist() != [1] or (mode == "cubic" and not grows)
    # The linear kernel keeps either the second axis or the last.
    before, after = ((tensor.shape or ()) for tensor in (node.inputs[0], node.outputs[0]))
    kept = [a is not None and a == b for a, b in zip(before, after, strict=False)]
    return mode == "cubic" or (len(kept) > 2 and kept[-1] and not kept[1])


def _has_kernel(node: gs.Node, shapes: Shapes, scheme: Scheme, returned: set[str]) -> bool:
    kernel = op_of(node).kernel
    ruled_out = node.op in scheme.target.float_ops or node.name in scheme.float_nodes
    if kernel is Kernel.FLOAT or ruled_out or keeps_own_layout(node):
        return False
    data = [node.inputs[index] for index in data_operands(node)]
    if not all(tensor.name in shapes for tensor in variables([*data, *node.outputs])):
        return False
    fixed = constants(data)
    if not variables(data) or not all(np.isfinite(values).all() for values in fixed):
        return False
    if kernel is Kernel.GATES:
        # The gate dictates its input's qparams, which would clip what other readers need.
        alone = len(value_readers(data[0])) == 1 and data[0].name not in returned
        rising = node.attrs.get("alpha", 0.2) > 0 and 0 <= node.attrs.get("beta", 0.5) <= 1
        return scheme.integer_gates and alone and rising
    if kernel is Kernel.CLAMPS:
        bounds = clamp_bounds(node)
        return bounds is not None and bounds[0] <= 0 <= bounds[1]
    match node.op:
        case "Mul":  # one scale would lose the small ones among several factors
            return all(values.size == 1 for values in fixed)
        case "Add":
            return not any(map(rounds_away, fixed))
        case "AveragePool":
            return "dilations" not in node.attrs
        case "Pad":
            return pads_with_zeros(node)
        case "Resize":  # the other modes blend values, and would have to round again
            picks = node.attrs.get("mode", "nearest") == "nearest"
            return picks and node.attrs.get("extrapolation_value", 0) == 0
    return True
