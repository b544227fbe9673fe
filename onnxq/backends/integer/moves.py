"""The operations that only move or pick codes. ONNX's many come down to five."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.backends.integer.geometry import resize_taps, window
from onnxq.backends.integer.network import NotInteger, Operation
from onnxq.backends.integer.source import Source
from onnxq.graph.interface import Array


def is_move(node: gs.Node) -> bool:
    return node.op in _RULES


def only_picks(node: gs.Node) -> bool:
    """Whether it is a move that makes up no values, and so needs no grid."""
    blends = node.op == "Resize" and node.attrs.get("mode", "nearest") != "nearest"
    return is_move(node) and node.op != "Pad" and not blends


def moved(source: Source, tensor: gs.Tensor, codes: Operation) -> Operation:
    """What the node that makes `tensor` does to the codes of its first input."""
    return _RULES[tensor.inputs[0].op](source, tensor.inputs[0], tensor, codes)


def _then(codes: Operation, op: str, shape: Any, **attributes: Any) -> Operation:
    return Operation(op, (codes,), tuple(map(int, shape)), codes.qparams, attributes)


def _take(codes: Operation, indices: Mapping[int, Array]) -> Operation:
    shape = tuple(
        len(indices[axis]) if axis in indices else size for axis, size in enumerate(codes.shape)
    )
    arrays = {f"indices_{axis}": picked.astype(np.int32) for axis, picked in indices.items()}
    return Operation("Take", (codes,), shape, codes.qparams, {"axes": list(indices)}, arrays)


def _transposed(codes: Operation, perm: list[int]) -> Operation:
    return _then(codes, "Transpose", [codes.shape[axis] for axis in perm], perm=perm)


def _reshape(source: Source, node: gs.Node, tensor: gs.Tensor, codes: Operation) -> Operation:
    return _then(codes, "Reshape", source.shape(tensor))


def _transpose(source: Source, node: gs.Node, tensor: gs.Tensor, codes: Operation) -> Operation:
    return _transposed(codes, node.attrs.get("perm", list(range(len(codes.shape)))[::-1]))


def _depth_to_space(
    source: Source, node: gs.Node, tensor: gs.Tensor, codes: Operation
) -> Operation:
    (batch, channels, *sides), block = codes.shape, node.attrs["blocksize"]
    depth = channels // block**2
    if node.attrs.get("mode", "DCR") == "DCR":
        apart, perm = (batch, block, block, depth, *sides), [0, 3, 4, 1, 5, 2]
    else:
        apart, perm = (batch, depth, block, block, *sides), [0, 1, 4, 2, 5, 3]
    return _reshape(source, node, tensor, _transposed(_then(codes, "Reshape", apart), perm))


def _slice(source: Source, node: gs.Node, tensor: gs.Tensor, codes: Operation) -> Operation:
    starts, _, axes, steps = (source.setting(node, index) for index in range(1, 5))
    assert starts is not None
    indices = {}
    for index, start in enumerate(starts.tolist()):
        axis = index if axes is None else int(axes[index]) % len(codes.shape)
        step, size = 1 if steps is None else int(steps[index]), codes.shape[axis]
        first = min(max(start + size * (start < 0), 0), size - 1)
        indices[axis] = first + step * np.arange(source.shape(tensor)[axis])
    return _take(codes, indices)


def _split(source: Source, node: gs.Node, tensor: gs.Tensor, codes: Operation) -> Operation:
    source.setting(node, 1)  # refuses sizes that depend on the sample
    axis = node.attrs.get("axis", 0) % len(codes.shape)
    earlier = node.outputs[: [t.name for t in node.outputs].index(tensor.name)]
    first = sum(source.shape(part)[axis] for part in earlier)
    return _take(codes, {axis: first + np.arange(source.shape(tensor)[axis])})


def _gather(source: Source, node: gs.Node, tensor: gs.Tensor, codes: Operation) -> Operation:
    axis, indices = node.attrs.get("axis", 0) % len(codes.shape), source.setting(node, 1)
    if indices is None:
        raise NotInteger(node)
    return _reshape(
        source, node, tensor, _take(codes, {axis: indices.reshape(-1) % codes.shape[axis]})
    )


def _nearest(source: Source, node: gs.Node, tensor: gs.Tensor, codes: Operation) -> Operation:
    taps = resize_taps(source, node)
    return _take(codes, {axis: indices[weights > 0] for axis, indices, weights in taps})


def _max_pool(source: Source, node: gs.Node, tensor: gs.Tensor, codes: Operation) -> Operation:
    kernel = node.attrs.get("kernel_shape", codes.shape[2:])
    return _then(codes, "MaxPool", source.shape(tensor), **window(source, node, kernel))


def _pad(source: Source, node: gs.Node, tensor: gs.Tensor, codes: Operation) -> Operation:
    given, fill, axes = (source.setting(node, index) for index in (1, 2, 3))
    assert given is not None and codes.qparams is not None
    pads = np.zeros((2, len(codes.shape)), np.int64)
    pads[:, slice(None) if axes is None else axes] = given.reshape(2, -1)
    cuts, pads, mode = np.maximum(-pads, 0), np.maximum(pads, 0), node.attrs.get("mode", "constant")
    indices = {
        axis: np.arange(cuts[0, axis], size - cuts[1, axis])
        for axis, size in enumerate(codes.shape)
        if cuts[:, axis].any() or (mode != "constant" and pads[:, axis].any())
    }
    if mode != "constant":
        return _take(codes, {a: np.pad(kept, pads[:, a], mode) for a, kept in indices.items()})
    fill = np.zeros((), source.seen[tensor.name].dtype) if fill is None else fill
    code = (codes.qparams.quantize(fill) if fill.dtype.kind == "f" else fill).item()
    kept = _take(codes, indices) if indices else codes
    return _then(kept, "Pad", source.shape(tensor), pads=pads.reshape(-1).tolist(), fill=code)


_RULES: dict[str, Callable[[Source, gs.Node, gs.Tensor, Operation], Operation]] = {
    **dict.fromkeys(["Reshape", "Flatten", "Squeeze", "Unsqueeze"], _reshape),
    **dict.fromkeys(["MaxPool", "GlobalMaxPool"], _max_pool),
    "Transpose": _transpose,
    "DepthToSpace": _depth_to_space,
    "Slice": _slice,
    "Split": _split,
    "Gather": _gather,
    "Resize": _nearest,
    "Pad": _pad,
}
