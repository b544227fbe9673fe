"""Putting MatMul, Gemm and Einsum in plain form: an input times a matrix of weights, and a bias."""

import math
import re
import string

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.graph.edit import Editor, constant, node_pass, operand, producer, rank, variables
from onnxq.graph.interface import Array
from onnxq.graph.layers import layers_of

_MOST_REPEATED = 4096  # values, in a weight that is broadcast
_TERM = r"([a-zA-Z]*\.?[a-zA-Z]*)"
_EQUATION = re.compile(rf"{_TERM},{_TERM}(?:->{_TERM})?")


@node_pass("MatMul")
def move_factors_after_matmuls(editor: Editor, node: gs.Node) -> bool:
    """x × (W × k) = (x × W) × k, where W is shared and so k was not folded into it."""
    scaler = producer(node.inputs[1])
    if scaler is None or scaler.op not in ("Mul", "Div") or variables(scaler.inputs):
        return False
    weight, factor = scaler.inputs
    if scaler.op == "Mul" and not weight.shape:
        weight, factor = factor, weight
    if factor.shape:
        return False
    node.inputs[1] = weight
    editor.follow(node, scaler.op, factor)
    return True


@node_pass("MatMul")
def canonicalize_matmuls(editor: Editor, node: gs.Node) -> bool:
    """The weight becomes a matrix on the right, and a product of two matrices becomes a Gemm."""
    if not (layers := layers_of(node)) or constant(layers[0].input) is not None:
        return False
    given, axes = layers[0].weight_tensor, rank(layers[0].input) or 0
    if layers[0].slot == 0:
        if not axes:
            return False
        _move_weight_right(editor, node, axes)
    weight = node.inputs[1].values
    if weight.ndim == 1:
        editor.set_operand(node, 1, weight[:, None])
        editor.follow(node, "Squeeze", [-1])
    elif 2 < weight.ndim <= axes and set(weight.shape[:-2]) == {1}:
        editor.set_operand(node, 1, weight.reshape(weight.shape[-2:]))
    if axes == 2 and node.inputs[1].values.ndim == 2:
        node.op = "Gemm"
    return node.op == "Gemm" or node.inputs[1] is not given


def _move_weight_right(editor: Editor, node: gs.Node, axes: int) -> None:
    """W × X = (Xᵀ × Wᵀ)ᵀ. A vector is its own transpose."""
    weight, source = node.inputs[0].values, node.inputs[1]
    if axes > 1:
        source = editor.add("Transpose", source, perm=last_two_swapped(axes))
    node.inputs = [source, editor.constant(weight.mT) if weight.ndim > 1 else node.inputs[0]]
    if axes > 1 and weight.ndim > 1:
        editor.follow(node, "Transpose", perm=last_two_swapped(max(axes, weight.ndim)))


def last_two_swapped(axes: int) -> list[int]:
    return [*range(axes - 2), axes - 1, axes - 2]


@node_pass("Gemm")
def canonicalize_gemms(editor: Editor, node: gs.Node) -> bool:
    """The weight goes to the right, the factors into the constants, and an odd bias into an Add."""
    weight = constant(node.inputs[0])
    on_left = weight is not None and weight.dtype == np.float32 and weight.size > 0
    if swapped := on_left and constant(node.inputs[1]) is None:
        _swap_operands(editor, node)
    if not (layers := layers_of(node)) or not layers[0].weight_only:
        return swapped
    if node.attrs.pop("transA", 0):
        node.inputs[0] = editor.add("Transpose", node.inputs[0], perm=[1, 0])
    if (alpha := node.attrs.pop("alpha", 1)) != 1:
        editor.set_operand(node, 1, layers[0].weight * np.float32(alpha))
    bias, channels = _take_bias(editor, node), layers[0].channels
    rows = [(), (1,), (1, 1), (channels,), (1, channels)]
    if isinstance(bias, np.ndarray) and bias.shape in rows:
        editor.set_operand(node, 2, np.broadcast_to(bias.ravel(), channels).copy())
    elif bias is not None:
        editor.follow(node, "Add", bias)
    return True


def _swap_operands(editor: Editor, node: gs.Node) -> None:
    """W × X = (Xᵀ × Wᵀ)ᵀ."""
    if (bias := _take_bias(editor, node)) is not None:
        editor.follow(node, "Add", bias)
    node.inputs = node.inputs[::-1]
    flags = node.attrs.get("transA", 0), node.attrs.get("transB", 0)
    node.attrs.update(transA=int(not flags[1]), transB=int(not flags[0]))
    editor.follow(node, "Transpose", perm=[1, 0])


def _take_bias(editor: Editor, node: gs.Node) -> gs.Tensor | Array | None:
    """Remove the bias from the node, and return it times beta."""
    bias, beta = operand(node, 2), np.array(node.attrs.pop("beta", 1), np.float32)
    node.inputs = node.inputs[:2]
    if bias is None or beta == 0:
        return None
    if (values := constant(bias)) is not None:
        return np.asarray(values * beta)
    return bias if beta == 1 else editor.add("Mul", bias, beta)


@node_pass("Einsum")
def einsums_as_matmuls(editor: Editor, node: gs.Node) -> bool:
    if len(node.inputs) != 2:
        return False
    slot = int(constant(node.inputs[1]) is not None)
    source, weight = node.inputs[1 - slot], constant(node.inputs[slot])
    if weight is None or weight.dtype != np.float32 or not weight.size:
        return False
    if (terms := _terms(node, slot)) is None:
        return False
    own, other, result = terms
    summed = "".join(label for label in other if label in own)
    kept = "".join(label for label in other if label not in own)
    made = "".join(label for label in result if label in own)
    # No axis may be repeated, be summed in one operand alone, or pair the two up.
    repeats = any(len(set(labels)) < len(labels) for labels in (own, other))
    if repeats or not (summed and made) or weight.ndim != len(own):
        return False
    if sorted(own) != sorted(summed + made) or sorted(result) != sorted(kept + made):
        return False
    if "." in other and (len(own), other, result) != (2, kept + summed, kept + made):
        return False

    sizes = dict(zip(other, source.shape or (), strict=False))
    ordered = _matched(weight.transpose(_order(own, summed + made)), [sizes.get(x) for x in summed])
    if ordered is None:
        return False
    rows, columns = math.prod(ordered.shape[: len(summed)]), ordered.shape[len(summed) :]
    leading = [0] * len(kept)
    if other != kept + summed:
        source = editor.add("Transpose", source, perm=_order(other, kept + summed))
    if len(summed) > 1:
        source = editor.add("Reshape", source, [*leading, rows])
    node.op, node.attrs = "MatMul", {}
    node.inputs = [source, editor.constant(ordered.reshape(rows, -1))]
    if result != kept + made:
        editor.follow(node, "Transpose", perm=_order(kept + made, result))
    if len(made) > 1:
        editor.follow(node, "Reshape", [*leading, *columns])
    return True


def _terms(node: gs.Node, slot: int) -> tuple[str, str, str] | None:
    """The labels of the operand at `slot`, the other one and the result.

    The other's ellipsis becomes a digit for each of its axes, or one dot where its rank is unknown.
    """
    equation = str(node.attrs["equation"]).replace(" ", "").replace("...", ".")
    if not (match := _EQUATION.fullmatch(equation)) or "." in match[1 + slot]:
        return None
    own, other, result = match[1 + slot], match[2 - slot], match[3]
    if result is None:  # the labels that occur once, sorted
        result = "".join(sorted(x for x in own + other if (own + other).count(x) == 1))
    if (axes := rank(node.inputs[1 - slot])) is not None:
        digits = string.digits[: axes - len(other) + 1]
        other, result = other.replace(".", digits), result.replace(".", digits)
    return (own, other, result) if axes in (None, len(other)) else None


def _matched(weight: Array, sizes: list[int | str | None]) -> Array | None:
    """The weight with these sizes on its first axes: Einsum broadcasts, and MatMul does not."""
    for axis, size in enumerate(sizes):
        if size == 1:
            weight = weight.sum(axis, keepdims=True)
        elif weight.shape[axis] == 1:
            if not isinstance(size, int) or not 0 < size * weight.size <= _MOST_REPEATED:
                return None
            weight = weight.repeat(size, axis)
    return weight


def _order(labels: str, wanted: str) -> list[int]:
    return [labels.index(label) for label in wanted]
