"""Where a convolution's kernel lies on its input, with `auto_pad` and `output_shape` worked out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxq.graph.layers import Layer


@dataclass(frozen=True)
class Window:
    """One entry per spatial axis."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    begins: tuple[int, ...]  # padding before the input; for a ConvTranspose, cut from the output
    output: tuple[int, ...]


def window_of(layer: Layer, spatial: Sequence[int]) -> Window:
    attrs, rank = layer.node.attrs, len(spatial)
    sizes, kernel = np.array(spatial), np.array(layer.weight.shape[2:])
    strides, dilations = (np.array(attrs.get(key, [1] * rank)) for key in ("strides", "dilations"))
    pads = np.array(attrs.get("pads", [0] * 2 * rank)).reshape(2, rank)
    extent, same = (kernel - 1) * dilations + 1, attrs.get("auto_pad", "").startswith("SAME")
    if layer.op == "Conv":
        output = -(-sizes // strides) if same else (sizes + pads.sum(0) - extent) // strides + 1
        wide, narrow = sizes, output
    else:
        full = (sizes - 1) * strides + extent + np.array(attrs.get("output_padding", 0))
        output = np.minimum(sizes * strides, full) if same else full - pads.sum(0)
        output = np.array(attrs.get("output_shape", output)[-rank:])
        wide, narrow = output, sizes
    begins = np.array(padding_before(attrs, ((narrow - 1) * strides + extent - wide).tolist()))
    return Window(*(tuple(v.tolist()) for v in (kernel, strides, dilations, begins, output)))


def padding_before(attrs: Mapping[str, Any], overhangs: Sequence[int]) -> list[int]:
    """A convolution's or pool's padding at the start of each spatial axis.

    `overhangs` says by how much all windows together are longer than the axis that they lie on:
    the input's, or for a ConvTranspose the output's.
    """
    mode, rank = attrs.get("auto_pad", "NOTSET"), len(overhangs)
    if not mode.startswith("SAME") and "output_shape" not in attrs:
        return attrs.get("pads", [0] * rank)[:rank]
    total = np.maximum(np.add(overhangs, attrs.get("output_padding", 0)), 0)
    return (total // 2 if mode == "SAME_UPPER" else total - total // 2).tolist()
