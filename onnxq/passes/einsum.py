"""An Einsum that is a plain product with a constant, as a MatMul."""

import math
import re
import string

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.graph.edit import Editor, constant, rank, rewrite
from onnxq.graph.interface import Array

_MOST_REPEATED = 4096  # values, in a weight that is broadcast
_TERM = r"([a-zA-Z]*\.?[a-zA-Z]*)"
_EQUATION = re.compile(rf"{_TERM},{_TERM}(?:->{_TERM})?")


def einsums_as_matmuls(graph: gs.Graph) -> bool:
    return rewrite(graph, _replace)


def _replace(editor: Editor, node: gs.Node) -> bool:
    if node.op != "Einsum" or len(node.inputs) != 2:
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
    if not (summed and made) or weight.ndim != len(own) or _repeats(own) or _repeats(other):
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
        source = editor.add("Reshape", source, np.array([*leading, rows], np.int64))
    node.op, node.attrs = "MatMul", {}
    node.inputs = [source, editor.constant(ordered.reshape(rows, -1))]
    if result != kept + made:
        editor.follow(node, "Transpose", perm=_order(kept + made, result))
    if len(made) > 1:
        editor.follow(node, "Reshape", np.array([*leading, *columns], np.int64))
    return True


def _terms(node: gs.Node, slot: int) -> tuple[str, str, str] | None:
    """The labels of the operand at `slot`, the other one and the result.

    The other's ellipsis becomes a digit for each of its axes, or one dot where its rank is unknown.
    """
    equation = str(node.attrs["equation"]).replace(" ", "").replace("...", ".")
    if not (match := _EQUATION.fullmatch(equation)) or "." in match[1 + slot]:
        return None
    own, other, result = match[1 + slot], match[2 - slot], match[3]
    if result is None:  # the labels that occur once, in the order of their codes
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


def _repeats(labels: str) -> bool:
    return len(set(labels)) < len(labels)


def _order(labels: str, wanted: str) -> list[int]:
    return [labels.index(label) for label in wanted]
