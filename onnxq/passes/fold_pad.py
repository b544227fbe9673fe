"""Folding a Pad with zeros into the Conv that reads it."""

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.graph.edit import (
    Editor,
    constant,
    operand,
    pads_with_zeros,
    producer,
    rank,
    rewrite,
    variables,
)
from onnxq.graph.interface import Array


def fold_pads(graph: gs.Graph) -> bool:
    return rewrite(graph, _fold)


def _fold(editor: Editor, node: gs.Node) -> bool:
    if node.op != "Conv" or node.attrs.get("auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        return False
    pad = producer(node.inputs[0])
    if pad is None or pad.op != "Pad" or (added := _spatial_zeros(pad)) is None:
        return False
    own = node.attrs.get("pads", [0] * len(added))
    if not isinstance(own, list) or len(own) != len(added):
        return False
    node.attrs.pop("auto_pad", None)
    node.attrs["pads"] = [a + b for a, b in zip(own, added, strict=True)]
    node.inputs[0] = pad.inputs[0]
    return True


def _spatial_zeros(pad: gs.Node) -> list[int] | None:
    """The Pad's widths in the form that a Conv takes, if it only adds zeros on spatial axes."""
    if pad.attrs.get("mode", "constant") != "constant" or variables(pad.inputs[1:]):
        return None
    if (widths := pad_widths(pad)) is None or not pads_with_zeros(pad):
        return None
    if widths.shape[1] < 3 or widths[:, :2].any() or widths.min() < 0:
        return None
    return widths[:, 2:].ravel().tolist()


def pad_widths(pad: gs.Node) -> Array | None:
    """A Pad's constant widths as [before or after, axis], if it lists every axis."""
    widths = constant(operand(pad, 1))
    if widths is None or widths.dtype != np.int64 or operand(pad, 3) is not None:
        return None
    axes = rank(pad.inputs[0]) or widths.size // 2
    return widths.reshape(2, axes) if widths.shape == (2 * axes,) else None
