"""Sampling a layer's input patches, and the outputs that they give."""

import math
from collections.abc import Sequence
from functools import cache, partial

import numpy as np

from onnxq.calibrate.samples import Column, MemoryLimit, Samples
from onnxq.calibrate.stream import in_parallel
from onnxq.calibrate.tuning import TUNING
from onnxq.graph.interface import Array
from onnxq.graph.layers import Layer
from onnxq.graph.windows import Window, layer_windows, output_sizes
from onnxq.numerics.gptq import is_wide
from onnxq.numerics.layer_fit import LayerSamples
from onnxq.numerics.qparams import QParams

_LARGEST_VALUE = 1e15  # whose squares can still be summed in float32
_PIECES = 16  # in which a layer's patches become floats
_OUTPUT_BYTES = 80 * 2**20  # in memory; the rest goes to disk


class LayerOutputs:
    """The layers' float outputs at sampled positions, by layer and batch."""

    def __init__(self) -> None:
        self.shapes: dict[tuple[str, int], tuple[int, ...]] = {}
        self.positions: dict[tuple[str, int], Array] = {}
        self.values = Column(MemoryLimit(_OUTPUT_BYTES))

    def add(self, layer: Layer, batch: int, output: Array, positions: Array) -> None:
        key = layer.name, batch
        self.shapes[key], self.positions[key] = output.shape, positions
        self.values[key] = values_at(layer, output, positions)


def gather_samples(
    layer: Layer,
    inputs: Column,
    samples: Samples,
    outputs: LayerOutputs | None = None,
    held: QParams | None = None,
    read: QParams | None = None,
) -> LayerSamples | None:
    """`inputs` holds floats, or values quantized with `held`. The layer rounds them with `read`."""
    quota, channels = patch_quota(layer, samples, correcting=True), layer.channels
    shape_for, windows_for = cache(partial(output_shape, layer)), cache(partial(_windows, layer))

    def gather(batch: int) -> tuple[Array, Array, bool]:
        tensor = inputs[batch]
        shape = shape_for(tensor.shape)
        aligned = outputs is not None and outputs.shapes[layer.name, batch] == shape
        if outputs and aligned:
            positions = outputs.positions[layer.name, batch]
        else:
            positions = draw_positions(
                layer, shape, quota, samples.rng(batch), samples.unpadded(batch)
            )
        zero = held.zero_point if held else 0
        patches = patches_at(layer, tensor, positions, zero, windows_for(tensor.shape))
        if read and read != held:
            patches = read.quantize(held.dequantize(patches) if held else patches)
        count = max(math.prod(shape) // channels, 1)
        sample = positions * samples.counts[batch] // count if len(shape) > 2 else positions
        return patches, sample, aligned

    patches, numbers, aligned = zip(*in_parallel(gather, range(samples.batches)), strict=True)
    if not any(part.size for part in patches):
        return None
    starts = np.cumsum([0, *map(len, patches)])
    values = _room_for(layer, starts[-1], layer.columns)
    wanted = None
    if outputs and all(aligned):
        wanted = _room_for(layer, starts[-1], channels // layer.groups)

    def fill(batches: range) -> bool:
        """Whether their values are usable."""
        own = by_group(layer, np.concatenate([patches[batch] for batch in batches]))
        own = rounding.dequantize(own) if (rounding := read or held) else own
        place = np.s_[:, starts[batches.start] : starts[batches.stop]]
        values[place], parts = own, [own]
        if outputs and wanted is not None:
            given = np.concatenate([outputs.values[layer.name, batch] for batch in batches])
            wanted[place] = by_group(layer, given[:, None])
            parts.append(given)
        return all(_is_usable(part) for part in parts if part.size)

    every, step = range(samples.batches), -(-samples.batches // _PIECES)
    if not all(in_parallel(fill, [every[first : first + step] for first in every[::step]])):
        return None
    changes = np.flatnonzero(np.diff(np.concatenate(numbers))) + 1
    firsts = np.union1d(changes, starts[starts < starts[-1]])
    return LayerSamples(values, wanted, firsts, layer.taps, samples.loss_hessians.get(layer.name))


def sampled_inputs(layer: Layer, models: Sequence[Column], samples: Samples) -> list[Array]:
    """A matrix product's input at the same positions in several models, as [positions, columns].

    The list is empty where there are no such positions, or their values are not usable.
    """
    count = min(TUNING.block_patches, TUNING.patch_values // layer.columns)

    def gather(batch: int) -> list[Array]:
        tensors = [inputs[batch] for inputs in models]
        if len({tensor.shape for tensor in tensors}) > 1:  # its size follows the values
            tensors = tensors[:1] * len(tensors)
        shape, quota = output_shape(layer, tensors[0].shape), -(-count // samples.batches)
        positions = draw_positions(layer, shape, quota, samples.rng(batch))
        return [values_at(layer, tensor, positions) for tensor in tensors]

    found = list(map(np.concatenate, zip(*map(gather, range(samples.batches)), strict=True)))
    return found if all(values.any() and _is_usable(values) for values in found) else []


def _is_usable(values: Array) -> bool:
    return bool(-_LARGEST_VALUE < values.min() <= values.max() < _LARGEST_VALUE)


def _room_for(layer: Layer, patches: int, width: int) -> Array:
    """[groups, patches, width]. Narrow rows lie column by column, where numpy's loops are long."""
    if layer.groups > 1:
        return np.empty((layer.groups, width, patches), np.float32).mT
    return np.empty((1, patches, width), np.float32)


def patch_quota(layer: Layer, samples: Samples, correcting: bool, narrow: bool = False) -> int:
    """Patches per batch: enough to estimate the columns' covariance, or only their means."""
    enough = layer.channel_axis == 1 and not narrow
    fewest, most = TUNING.convolution_patches if enough else TUNING.patches
    if enough and is_wide(layer.columns):  # its Hessian is in small blocks
        most = fewest
    fewest = TUNING.depthwise_patches if layer.depthwise else fewest
    wanted = min(max(TUNING.patches_per_column * layer.columns, fewest), most)
    wanted *= samples.patch_factor
    affordable = TUNING.patch_values // (layer.groups * layer.columns)
    count = max(min(wanted if correcting else TUNING.mean_patches, affordable), 256)
    return -(-count // samples.batches)


def position_count(layer: Layer, output_shape: tuple[int, ...]) -> int:
    return math.prod(output_shape) // layer.channels


def draw_positions(
    layer: Layer,
    output_shape: tuple[int, ...],
    wanted: int,
    rng: np.random.Generator,
    unpadded: Array | None = None,
) -> Array:
    """Sorted output positions, numbered over the batch and every axis but the channels."""
    if unpadded is not None and layer.channel_axis == -1 and output_shape[:-1] == unpadded.shape:
        return np.sort(rng.permutation(np.flatnonzero(unpadded))[:wanted])
    if (count := position_count(layer, output_shape)) <= wanted:
        return np.arange(count)
    return np.sort(rng.choice(count, wanted, replace=False))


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


def _windows(layer: Layer, input_shape: tuple[int, ...]) -> list[Window]:
    return [] if layer.channel_axis == -1 else layer_windows(layer, input_shape[2:])


def patches_at(
    layer: Layer, tensor: Array, positions: Array, zero: int = 0, windows: Sequence[Window] = ()
) -> Array:
    """[positions, taps, input channels]: what the layer reads for each, with `zero` as padding."""
    windows, sizes = windows or _windows(layer, tensor.shape), tensor.shape[2:]
    if all((w.taps, w.stride, w.before, w.count) == (1, 1, 0, w.size) for w in windows):
        return values_at(layer, tensor, positions)[:, None]
    counts = [w.count if layer.op == "Conv" else w.size for w in windows]
    sample, *places = np.unravel_index(positions, (len(tensor), *counts))
    kernel = [window.taps for window in windows]
    taps = np.unravel_index(np.arange(math.prod(kernel)), kernel)
    index, inside = np.zeros((len(positions), math.prod(kernel)), np.intp), np.True_
    for axis, (size, window) in enumerate(zip(sizes, windows, strict=True)):
        offset = taps[axis] * window.dilation - window.before
        if layer.op == "Conv":
            source = places[axis][:, None] * window.stride + offset
        else:  # only every stride-th position of a ConvTranspose meets a given tap
            source, remainder = np.divmod(places[axis][:, None] - offset, window.stride)
            inside = inside & (remainder == 0)
        inside = inside & (source >= 0) & (source < size)
        index = index * size + source
    flat = tensor.reshape(*tensor.shape[:2], math.prod(sizes)).mT
    if index.size > flat[..., 0].size:  # each position is read several times
        flat = flat.copy()
    patches = flat[sample[:, None], index * inside]
    patches[~inside] = zero
    return patches


def by_group(layer: Layer, patches: Array) -> Array:
    """[positions, taps, channels] as [groups, positions, columns], in the order of `Layer.rows`."""
    count, taps, channels = patches.shape
    split = patches.reshape(count, taps, layer.groups, channels // layer.groups)
    return split.transpose(2, 0, 1, 3).reshape(layer.groups, count, taps * split.shape[3])
