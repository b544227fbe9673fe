"""What a loaded graph keeps of the quantizers that its file came with.

An activation's quantizer is a `FAKE_QUANTIZE` node: a Clip whose result is rounded to multiples of
a scale. Weights are floats, and their node notes their scales. Both are called trained, whether
training or another tool's calibration chose them.
"""

from dataclasses import dataclass, replace

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.graph.edit import all_nodes
from onnxq.graph.interface import Array
from onnxq.graph.layers import Layer
from onnxq.graph.ops import NOTE, STEP, op_of
from onnxq.numerics.qparams import QParams, QuantSpec

_SCALES = f"{NOTE}scales"  # the attribute with a `_Scales` for each of a node's layers
_OFF_GRID = 0.01  # of a step: far more than float32 loses in a few folds
_SAME_SCALE = 2e-6


@dataclass(frozen=True)
class Grid:
    """The multiples of `scale`, from `low` to `high` times it."""

    scale: float
    low: int
    high: int

    @classmethod
    def of(cls, node: gs.Node) -> "Grid":
        scale = node.attrs[STEP]
        return cls(scale, *(round(bound.values.item() / scale) for bound in node.inputs[1:]))

    @property
    def bounds(self) -> tuple[float, float]:
        return self.low * self.scale, self.high * self.scale

    def clamped(self, least: float, most: float) -> "Grid":
        """Rounding to it is the same as clamping to those values, and then rounding to this one."""
        steps = np.rint(np.array([least, most], np.float32) / np.float32(self.scale))
        low, high = np.clip(steps, self.low, self.high)
        return replace(self, low=int(low), high=int(high))

    def qparams(self, usual: QuantSpec) -> QParams:
        """In the type of `usual`. Values start at its lowest, so that they take the fewest bits."""
        if usual.symmetric:
            return QParams(self.scale, 0, usual)
        low, high = min(self.low, 0), max(self.high, 0)
        spec = usual.with_bits(max((high - low).bit_length(), 2))
        return QParams(self.scale, spec.lowest - low, spec)


@dataclass(frozen=True, eq=False)
class _Scales:
    """Folds multiply a channel by a factor, and leave its largest quantized value as it was."""

    scales: Array
    peaks: Array


def note_scales(layer: Layer, scales: Array) -> None:
    """Note one scale, or one for each output channel, if the weights are multiples of them."""
    if scales.size in (1, layer.channels):
        scales = np.broadcast_to(scales.reshape(-1), layer.channels).astype(np.float32)
        if _is_on_grid(layer, scales):
            noted = _Scales(scales, np.rint(_absmax(layer) / scales))
            layer.node.attrs[_SCALES] = {**layer.node.attrs.get(_SCALES, {}), layer.name: noted}


def has_trained_weights(layer: Layer) -> bool:
    return layer.name in layer.node.attrs.get(_SCALES, ())


def trained_scales(layer: Layer) -> Array | None:
    """Each output channel's scale, times whatever was folded into it. None if it has none."""
    noted = layer.node.attrs.get(_SCALES, {}).get(layer.name)
    if noted is None or len(noted.peaks) != layer.channels:
        return None
    scales = _absmax(layer) / np.maximum(noted.peaks, 1)
    same = (scales == 0) | np.isclose(scales, noted.scales, rtol=_SAME_SCALE, atol=0)
    scales = np.where(same, noted.scales, scales)
    return scales if _is_on_grid(layer, scales) else None


def trained_values(layer: Layer, scales: Array) -> Array:
    """The quantized rows, less their zero point."""
    return np.rint(layer.rows() / scales.reshape(layer.groups, -1, 1))


def _absmax(layer: Layer) -> Array:
    return np.abs(layer.rows()).max(-1).reshape(-1)


def _is_on_grid(layer: Layer, scales: Array) -> bool:
    with np.errstate(all="ignore"):
        steps = layer.rows() / scales.reshape(layer.groups, -1, 1)
        return bool((scales > 0).all() and np.abs(steps - np.rint(steps)).max() < _OFF_GRID)


def without_rounding(graph: gs.Graph) -> gs.Graph:
    """The graph with only its quantizers' ranges. A value near a tie may round either way."""
    if not any(op_of(node).rounds for node in all_nodes(graph)):
        return graph
    smooth = graph.copy()
    for node in all_nodes(smooth):
        if op_of(node).rounds:
            node.op = "Clip"
    return smooth
