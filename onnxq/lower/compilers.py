"""Rewrites for the compilers of NPUs, which run every op in integers."""

from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto

from onnxq.errors import InputError
from onnxq.graph.edit import constant, producer, tidy, upstream, variables
from onnxq.graph.interface import fixed_sizes
from onnxq.graph.ops import op_of
from onnxq.lower.lowering import Lowering
from onnxq.prepare.fuse import fuse_spelled_gelus, spell_gelu, squares_as_products
from onnxq.prepare.opset import lower_opset

_MASKED, _BOUND = -(2.0**13), -128.0  # what counts as a mask, and a value that masks as well
_LARGEST_KERNEL = 7  # along each side, as in the Convs that Rockchip's compiler makes itself


def bound_masks(work: Lowering) -> bool:
    """Bring the huge values that mask attention scores near enough to share a scale with them."""

    def is_product(tensor: gs.Tensor) -> bool:
        return (maker := producer(tensor)) is not None and op_of(maker).product

    scores = [node.inputs[0].name for node in work.graph.nodes if op_of(node).softmax]
    changed = False
    for node in upstream(work.graph, scores, stops=is_product):
        for slot, values in enumerate(map(constant, node.inputs)):
            if values is not None and values.dtype == np.float32 and (values <= _MASKED).any():
                work.set_operand(node, slot, np.where(values <= _MASKED, _BOUND, values))
                if node.op == "Where" and not values.ndim and variables(node.inputs[1:]):
                    _add_mask(work, node, slot)
                changed = True
    return changed


def _add_mask(work: Lowering, where: gs.Node, slot: int) -> None:
    """Rockchip's compiler fails on a Where before a Softmax."""
    condition, scores = where.inputs[0], where.inputs[3 - slot]
    masked = condition if slot == 1 else work.add("Not", condition)
    mask = work.add("Mul", work.add("Cast", masked, to=TensorProto.FLOAT), _BOUND)
    work.add("Add", scores, mask, out=where.outputs[0])


def multiply_squares(work: Lowering) -> bool:
    return squares_as_products(work.graph)


def fuse_gelus(work: Lowering) -> bool:
    return "Gelu" in work.scheme.target.integer_kernels and fuse_spelled_gelus(work.graph)


def limit_opset(work: Lowering) -> bool:
    """Write a newer model in the newest opset that the target reads."""
    target = work.scheme.target
    if target.newest_opset is None or work.graph.opset <= target.newest_opset:
        return False
    for node in (node for node in work.nodes() if node.op == "Gelu"):
        source, attrs = node.inputs[0], node.attrs
        spell_gelu(work, source, work.detach(node), **attrs)
    tidy(work.graph)
    if node := lower_opset(work.graph, target.newest_opset):
        raise InputError(
            f"The target {target.name} reads no opset past {target.newest_opset}, and the "
            f"{node.op} {node.name!r} needs one. Export the model with an older opset."
        )
    return True


def state_norm_defaults(work: Lowering) -> bool:
    """Rockchip's compiler fails on a LayerNormalization that leaves its attributes out."""
    norms = [node for node in work.graph.nodes if node.op == "LayerNormalization"]
    for node in norms:
        node.attrs = {"axis": -1, "epsilon": 1e-5} | node.attrs
    return bool(norms)


def untie_weights(work: Lowering) -> bool:
    """A compiler lays a weight out once, so layers that read it along other axes get a copy."""
    crossed = [n for n in work.integer_layers if any(u.layout != n.layout for u in n.sharers)]
    for layer in crossed:
        work.set_operand(layer.node, layer.slot, layer.weight)
    return bool(crossed)


def pools_as_convs(work: Lowering) -> bool:
    """Each integer pool over a whole image becomes depthwise Convs, with scales of their own."""
    changed = False
    for node in list(work.graph.nodes):
        sizes = fixed_sizes((node.inputs[0].shape or ())[1:]) if op_of(node).averages else None
        if sizes is None or len(sizes) != 3 or node.name not in work.placement.reads:
            continue
        channels, *sides = sizes.tolist()
        whole = node.attrs.get("kernel_shape", sides) == sides
        padded = any(node.attrs.get("pads", ())) or "SAME" in node.attrs.get("auto_pad", "")
        if whole and not padded and (kernels := _kernels(sides)):
            source, output = node.inputs[0], work.detach(node)
            for kernel in kernels[:-1]:
                source = _mean(work, source, channels, kernel, strides=kernel)
            _mean(work, source, channels, kernels[-1], out=output)
            changed = True
    return changed


def _kernels(sides: list[int]) -> list[list[int]]:
    """Small windows that, one after the other, cover the sides exactly. Empty if there are none."""
    kernels = []
    while max(sides) > 1:
        kernel = [max(k for k in range(1, _LARGEST_KERNEL + 1) if side % k == 0) for side in sides]
        if max(kernel) == 1:
            return []
        kernels.append(kernel)
        sides = [side // k for side, k in zip(sides, kernel, strict=True)]
    return kernels


def _mean(
    work: Lowering, source: gs.Tensor, channels: int, kernel: list[int], **rest: Any
) -> gs.Tensor:
    weight = np.full((channels, 1, *kernel), 1 / np.prod(kernel), np.float32)
    result = work.add("Conv", source, weight, group=channels, **rest)
    name, lowered, target = result.inputs[0].name, work.lowered, work.scheme.target
    lowered.weight_bits[name] = np.broadcast_to(np.uint8(target.weights.bits), weight.shape)
    lowered.weight_specs[name], lowered.input_specs[name] = target.weights, target.activations
    return result
