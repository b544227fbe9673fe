"""Sampling a layer's input patches, and the outputs that they give."""

import math
from collections.abc import Sequence

import numpy as np

from onnxq.calibrate.samples import Column, MemoryLimit, Samples
from onnxq.calibrate.stream import in_parallel
from onnxq.calibrate.tuning import TUNING
from onnxq.graph.interface import Array
from onnxq.graph.layers import Layer
from onnxq.graph.windows import layer_windows, output_sizes
from onnxq.numerics.gptq import LayerSamples
from onnxq.numerics.qparams import QParams

_LARGEST_VALUE = 1e15  # whose squares can still be summed in float32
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
    quota = patch_quota(layer, samples, correcting=True)

    def gather(batch: int) -> tuple[Array, Array, bool]:
        tensor = inputs[batch]
        shape = output_shape(layer, tensor.shape)
        aligned = outputs is not None and outputs.shapes[layer.name, batch] == shape
        if outputs and aligned:
            positions = outputs.positions[layer.name, batch]
        else:
            positions = draw_positions(layer, shape, quota, samples.rng(batch))
        patches = patches_at(layer, tensor, positions, held.zero_point if held else 0)
        count = max(position_count(layer, shape), 1)
        sample = positions * samples.counts[batch] // count if len(shape) > 2 else positions
        return patches, np.diff(sample, prepend=-1) > 0, aligned

    patches, firsts, aligned = zip(*in_parallel(gather, range(samples.batches)), strict=True)
    if not any(part.size for part in patches):
        return None
    ends = np.cumsum([len(part) for part in patches])
    values = _room_for(layer, ends[-1], layer.columns)
    wanted = None
    if outputs and all(aligned):
        wanted = _room_for(layer, ends[-1], layer.channels // layer.groups)

    def fill(batch: int) -> bool:
        """Whether the batch's values are usable. NaN is not."""
        if not len(patches[batch]):
            return True
        own, place = (
            by_group(layer, patches[batch]),
            np.s_[:, ends[batch] - len(patches[batch]) : ends[batch]],
        )
        own = held.dequantize(own) if held else own
        own = read.dequantize(read.quantize(own)) if read and read != held else own
        values[place], parts = own, [own]
        if outputs and wanted is not None:
            parts.append(by_group(layer, outputs.values[layer.name, batch][:, None]))
            wanted[place] = parts[-1]
        return all(map(_is_usable, parts))

    if not all(in_parallel(fill, range(samples.batches))):
        return None
    return LayerSamples(values, wanted, np.flatnonzero(np.concatenate(firsts)))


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


def patch_quota(layer: Layer, samples: Samples, correcting: bool) -> int:
    """Patches per batch: enough to estimate the columns' covariance, or only their means."""
    fewest, most = TUNING.convolution_patches if layer.channel_axis == 1 else TUNING.patches
    fewest = TUNING.depthwise_patches if layer.depthwise else fewest
    wanted = min(max(TUNING.patches_per_column * layer.columns, fewest), most)
    affordable = TUNING.patch_values // (layer.groups * layer.columns)
    count = max(min(wanted if correcting else TUNING.mean_patches, affordable), 256)
    return -(-count // samples.batches)


def position_count(layer: Layer, output_shape: tuple[int, ...]) -> int:
    return math.prod(output_shape) // layer.channels


def draw_positions(
    layer: Layer, output_shape: tuple[int, ...], wanted: int, rng: np.random.Generator
) -> Array:
    """Sorted output positions, numbered over the batch and every axis but the channels."""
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


def patches_at(layer: Layer, tensor: Array, positions: Array, zero: int = 0) -> Array:
    """[positions, taps, input channels]: what the layer reads for each, with `zero` as padding."""
    if layer.channel_axis == -1:
        return values_at(layer, tensor, positions)[:, None]
    sizes = tensor.shape[2:]
    windows = layer_windows(layer, sizes)
    sample, *places = np.unravel_index(positions, (len(tensor), *output_sizes(layer, sizes)))
    taps = np.unravel_index(np.arange(layer.taps), [w.taps for w in windows])
    index, inside = np.zeros((len(positions), layer.taps), np.intp), np.True_
    for axis, (size, window) in enumerate(zip(sizes, windows, strict=True)):
        offset = taps[axis] * window.dilation - window.before
        if layer.op == "Conv":
            source = places[axis][:, None] * window.stride + offset
        else:  # only every stride-th position of a ConvTranspose meets a given tap
            source, remainder = np.divmod(places[axis][:, None] - offset, window.stride)
            inside = inside & (remainder == 0)
        inside = inside & (source >= 0) & (source < size)
        index = index * size + np.clip(source, 0, size - 1)
    flat = tensor.reshape(*tensor.shape[:2], math.prod(tensor.shape[2:]))
    flat = (
        flat.mT.copy() if index.size > len(flat) * flat.shape[2] else flat.mT
    )  # read again and again
    patches = flat[sample[:, None], index]
    patches[~inside] = zero
    return patches


def by_group(layer: Layer, patches: Array) -> Array:
    """[positions, taps, channels] as [groups, positions, columns], in the order of `Layer.rows`."""
    count, taps, channels = patches.shape
    split = patches.reshape(count, taps, layer.groups, channels // layer.groups)
    return split.transpose(2, 0, 1, 3).reshape(layer.groups, count, taps * split.shape[3])
