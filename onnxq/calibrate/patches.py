"""Sampling a layer's input patches, and the outputs that they give."""

import math

import numpy as np

from onnxq.graph.interface import Array
from onnxq.graph.layers import Layer
from onnxq.graph.windows import layer_windows, output_sizes

_PATCH_VALUES = 48 * 2**20


def patches_wanted(layer: Layer, correcting: bool) -> int:
    """Enough to estimate the columns' covariance, or only their means."""
    least = 2048 if layer.depthwise else 4096
    wanted = min(max(16 * layer.columns, least), 12288) if correcting else 1024
    return max(min(wanted, _PATCH_VALUES // (layer.groups * layer.columns)), 256)


def position_count(layer: Layer, output_shape: tuple[int, ...]) -> int:
    return math.prod(output_shape) // layer.channels


def draw_positions(count: int, wanted: int, rng: np.random.Generator) -> Array:
    """Sorted output positions, numbered over the batch and every axis but the channels."""
    return (
        np.arange(count) if count <= wanted else np.sort(rng.choice(count, wanted, replace=False))
    )


def output_shape(layer: Layer, input_shape: tuple[int, ...]) -> tuple[int, ...]:
    if layer.channel_axis == -1:
        return (*input_shape[:-1], layer.channels)
    return (input_shape[0], layer.channels, *output_sizes(layer, input_shape[2:]))


def values_at(layer: Layer, tensor: Array, positions: Array) -> Array:
    """[positions, channels] of a layer's output."""
    if layer.channel_axis == -1:
        return tensor.reshape(-1, tensor.shape[-1])[positions]
    flat = tensor.reshape(*tensor.shape[:2], math.prod(tensor.shape[2:]))
    sample, place = np.divmod(positions, max(flat.shape[2], 1))
    return flat[sample, :, place]


def patches_at(layer: Layer, tensor: Array, positions: Array, zero: int = 0) -> Array:
    """[positions, taps, input channels]: what the layer reads for each, with `zero` as padding."""
    if layer.channel_axis == -1:
        return values_at(layer, tensor, positions)[:, None]
    windows = layer_windows(layer, tensor.shape[2:])
    sample, *places = np.unravel_index(
        positions, (len(tensor), *output_sizes(layer, tensor.shape[2:]))
    )
    taps = np.unravel_index(np.arange(layer.taps), [w.taps for w in windows])
    index, inside = np.zeros((len(positions), layer.taps), np.intp), np.True_
    for axis, (size, window) in enumerate(zip(tensor.shape[2:], windows, strict=True)):
        reach = taps[axis] * window.dilation - window.before
        if layer.op == "Conv":
            source = places[axis][:, None] * window.stride + reach
        else:  # only every stride-th position of a ConvTranspose meets a given tap
            source, remainder = np.divmod(places[axis][:, None] - reach, window.stride)
            inside = inside & (remainder == 0)
        inside = inside & (source >= 0) & (source < size)
        index = index * size + np.clip(source, 0, size - 1)
    flat = tensor.reshape(*tensor.shape[:2], math.prod(tensor.shape[2:]))
    patches = flat[sample[:, None], :, index]
    patches[~inside] = zero
    return patches


def by_group(layer: Layer, patches: Array) -> Array:
    """[positions, taps, channels] as [groups, positions, columns], in the order of `Layer.rows`."""
    count, taps, channels = patches.shape
    split = patches.reshape(count, taps, layer.groups, channels // layer.groups)
    return split.transpose(2, 0, 1, 3).reshape(layer.groups, count, -1)
