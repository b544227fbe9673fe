"""Where windows and resizing take their values from, at the shapes of one run."""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.backends.integer.network import NotInteger
from onnxq.backends.integer.source import Source
from onnxq.graph.builder import Builder, tensor_info
from onnxq.graph.interface import Array
from onnxq.graph.windows import window_attributes, windows_of
from onnxq.runtime.session import Session

_WIDEST_FILTER = 4  # cubic


def window(source: Source, node: gs.Node, kernel: Sequence[int]) -> dict[str, Any]:
    """A convolution's or pool's attributes, with the padding that its output's shape needs."""
    sizes, counts = (source.shape(t)[2:] for t in (node.inputs[0], node.outputs[0]))
    if node.op == "ConvTranspose":
        sizes, counts = counts, sizes
    attributes = window_attributes(windows_of(node.attrs, sizes, counts, kernel))
    return {"kernel": attributes.pop("kernel_shape"), **attributes}


def pool_counts(source: Source, node: gs.Node, attributes: dict[str, Any]) -> Array:
    """What an AveragePool divides by: one number, or one for each output position."""
    given, made = (source.shape(t)[2:] for t in (node.inputs[0], node.outputs[0]))
    same = node.attrs.get("auto_pad", "").startswith("SAME")
    # With ceil_mode, a window may reach past the stated padding, and that part never counts.
    stated = attributes["pads"] if same else node.attrs.get("pads", [0] * 2 * len(given))
    counted = np.reshape(stated, (2, -1)) * node.attrs.get("count_include_pad", 0)
    counts = []
    for axis, size in enumerate(given):
        kernel, stride, dilation, begin = (
            attributes[key][axis] for key in ("kernel", "strides", "dilations", "pads")
        )
        places = np.arange(made[axis])[:, None] * stride + np.arange(kernel) * dilation - begin
        counts.append(((places >= -counted[0, axis]) & (places < size + counted[1, axis])).sum(1))
    total = np.maximum(reduce(np.multiply.outer, counts), 1)
    return total.reshape(-1)[:1] if (total == total.max()).all() else total


def resize_taps(source: Source, node: gs.Node) -> Iterator[tuple[int, Array, Array]]:
    """For each axis that a Resize changes: the indices that each output reads, and their weights.

    They are read off onnxruntime's answers to combs, whatever the node's modes. A comb's teeth
    are so far apart that an output sees only one: height 1 gives its weight, and i its index.
    """
    if node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise NotInteger(node)
    shape, builder = source.shape(node.inputs[0]), Builder(source.graph.import_domains)
    settings = (source.setting(node, index) for index in range(1, len(node.inputs)))
    builder.copy(node, ["x", *("" if values is None else values for values in settings)], ["y"])
    session = Session(builder.finish([tensor_info("x", np.float32, shape)], ["y"]), 1, plain=True)

    def answers(axis: int, lines: Array) -> Array:
        corner, found = (0,) * (len(shape) - 1), []
        for line in lines:
            probe = np.moveaxis(
                np.broadcast_to(line, (*np.delete(shape, axis), len(line))), -1, axis
            )
            resized = session.run({"x": np.ascontiguousarray(probe, np.float32)})["y"]
            found.append(np.moveaxis(resized, axis, -1)[corner].astype(np.float64))
        return np.stack(found, 1)

    for axis, (size, made) in enumerate(zip(shape, source.shape(node.outputs[0]), strict=True)):
        spacing = _WIDEST_FILTER * (size // max(made, 1) + 1 if node.attrs.get("antialias") else 1)
        combs = np.arange(size) % spacing == np.arange(min(spacing, size))[:, None]
        weights = answers(axis, combs)
        places = answers(axis, combs * np.arange(size)) / np.where(weights == 0, 1, weights)
        indices = np.clip(np.rint(places), 0, size - 1).astype(np.int32)
        if size != made or not np.allclose(
            (weights * (indices == np.arange(size)[:, None])).sum(1), 1
        ):
            yield axis, indices, weights
