"""The rules for layers and pools, which work on four axes with the channels last."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
from numpy.typing import ArrayLike

from onnxq.backends.tflite.flatbuffer import Tensor
from onnxq.backends.tflite.moves import padded, taken
from onnxq.backends.tflite.source import NoForm, Source
from onnxq.backends.tflite.subgraph import Value, channels_last
from onnxq.graph.interface import Array
from onnxq.graph.layers import Layer, layers_of
from onnxq.graph.ops import op_of
from onnxq.graph.windows import Window, is_same, pool_divisors, windows_of
from onnxq.numerics.qparams import SMALLEST_SCALE, QParams

_NHWC = channels_last(4)
_ONE_ROW = Window(1, 1, 1, 1, 1)  # a signal is an image with one row
_LARGEST_WEIGHT, _LARGEST_BIAS = 127, 2**23


def convolution(source: Source, node: gs.Node) -> Value:
    layer = _layer(node)
    x, windows = _planar(source, node, layer.weight.shape[2:])
    kernel = [window.taps for window in windows]
    dilations = {"dilationHFactor": windows[0].dilation, "dilationWFactor": windows[1].dilation}
    order, options = _NHWC, _strides(windows) | dilations
    pointwise = all(w.taps == w.stride == 1 and w.size == w.count for w in windows)
    if pointwise and (x.order[0], x.order[-1]) == (0, 1):
        order = x.order  # each position is on its own, so rows and columns may have changed places
    tensor, options["padding"] = _with_padding(source, x, order, windows)
    if 1 < layer.groups == layer.input_channels:
        code, options["depthMultiplier"] = "DEPTHWISE_CONV_2D", layer.channels // layer.groups
        operands = _operands(source, layer, x, lambda rows: rows.T.reshape(1, *kernel, -1), axis=3)
    else:
        code = "CONV_2D"
        operands = _operands(source, layer, x, lambda rows: rows.reshape(len(rows), *kernel, -1))
    shape = np.take([x.shape[0], layer.channels, *(w.count for w in windows)], order).tolist()
    made = source.add(code, [tensor, *operands], shape, source.written(node), **options)
    return Value.of(made, order)


def transposed_convolution(source: Source, node: gs.Node) -> Value:
    layer = _layer(node)
    x, windows = _planar(source, node, layer.weight.shape[2:])

    def dense(rows: Array) -> Array:
        """TFLite has no groups and no dilations here, so zeros stand for them."""
        taps = [window.taps for window in windows]
        kernels = rows.reshape(layer.groups, -1, *taps, rows.shape[1] // layer.taps)
        shape = (*kernels.shape[:2], *(w.extent for w in windows), layer.groups, kernels.shape[-1])
        spread = np.zeros(shape, rows.dtype)
        for group, own in enumerate(kernels):
            spread[group, :, :: windows[0].dilation, :: windows[1].dilation, group] = own
        return spread.reshape(len(rows), *shape[2:4], -1)

    # Unless the padding is TFLite's own, all of the result is made, and then cut.
    same = is_same(windows)
    sizes = [w.size if same else w.before + w.size + max(w.after, 0) for w in windows]
    shape = [x.shape[0], *sizes, layer.channels]
    weights, bias = _operands(source, layer, x, dense)
    inputs: list[Any] = [shape, weights, source.arranged(x, _NHWC), bias]
    options = _strides(windows) | {"padding": "SAME" if same else "VALID"}
    made = source.add("TRANSPOSE_CONV", inputs, shape, source.written(node), **options)
    kept = {a: np.arange(w.size) + w.before * (not same) for a, w in enumerate(windows, start=2)}
    return taken(source, Value.of(made, _NHWC), kept)


def fully_connected(source: Source, node: gs.Node) -> Value:
    """Where each row lies together in memory, the weights take on its order: a Flatten is free."""
    layer, x = _layer(node), source.read(node)
    places = x.places.reshape(-1, layer.columns)
    starts = np.arange(len(places))[:, None] * layer.columns
    if (places - starts == places[0]).all() and places[0].max() < layer.columns:
        tensor, columns = x.tensor, np.argsort(places[0])
    else:
        tensor, columns = source.arranged(x, tuple(range(len(x.shape)))), np.arange(layer.columns)
    rows, qparams = len(places), source.written(node)
    weights, bias = _operands(source, layer, x, lambda matrix: matrix[:, columns])
    if weights.dtype == "int4":  # with a scale for each channel, TFLite Micro has only this kernel
        weights.shape = (layer.channels, 1, 1, layer.columns)
        inputs = [source.reshape(tensor, (1, 1, rows, layer.columns)), weights, bias]
        options = _strides([_ONE_ROW] * 2) | {"padding": "VALID"}
        made = source.add("CONV_2D", inputs, (1, 1, rows, layer.channels), qparams, **options)
        return Value.of(made)
    if tensor.shape[-1] != layer.columns:
        tensor = source.reshape(tensor, places.shape)
    inputs = [tensor, weights, bias]
    return Value.of(source.add("FULLY_CONNECTED", inputs, (rows, layer.channels), qparams))


def pool(source: Source, node: gs.Node) -> Value:
    if len(node.outputs) > 1:
        raise NoForm("it returns indices")
    x, windows = _planar(source, node)
    if any(window.dilation > 1 for window in windows):
        raise NoForm("it has dilations")
    shape = (x.shape[0], *(window.count for window in windows), x.shape[1])
    options = _strides(windows) | {"filterHeight": windows[0].taps, "filterWidth": windows[1].taps}
    if not op_of(node).averages:
        tensor, padding = _with_padding(source, x, _NHWC, windows, -np.inf)
        made = source.move("MAX_POOL_2D", tensor, shape, padding=padding, **options)
        return Value.of(made, _NHWC)
    divisors = pool_divisors(node.attrs, windows[4 - len(source.traced.shape(node.inputs[0])) :])
    if all(w.size == w.taps and w.count == 1 and not w.before for w in windows):
        inputs: list[Any] = [source.arranged(x, _NHWC), [1, 2]]
        made = source.add("MEAN", inputs, shape, source.written(node), keepDims=True)
        return Value.of(made, _NHWC)
    # AVERAGE_POOL_2D cannot change the scale, which would leave its result fewer values.
    if divisors.min() == divisors.max():
        weights = np.full((*(window.taps for window in windows), x.shape[1]), 1 / divisors.max())
        return _depthwise(source, x, windows, weights, 0, source.written(node))
    if node.attrs.get("count_include_pad"):
        raise NoForm("it counts its padding, but not all that its windows overhang")
    if is_same(windows):
        tensor = source.arranged(x, _NHWC)
        made = source.move("AVERAGE_POOL_2D", tensor, shape, padding="SAME", **options)
        return Value.of(made, _NHWC)
    # There is a window about each position, and those that the node has are kept.
    kept = {a: w.positions[(w.taps - 1) // 2] for a, w in enumerate(windows, start=2)}
    if any(centres[0] < 0 or centres[-1] >= x.shape[axis] for axis, centres in kept.items()):
        raise NoForm("the middle of a window lies in the padding")
    tensor, options = source.arranged(x, _NHWC), options | _strides([_ONE_ROW] * 2)
    made = source.move("AVERAGE_POOL_2D", tensor, tensor.shape, padding="SAME", **options)
    return taken(source, Value.of(made, _NHWC), kept)


def scaled(
    source: Source, x: Value, scale: ArrayLike, shift: ArrayLike, qparams: QParams | None
) -> Value:
    """`x × scale + shift` as a depthwise convolution, where each channel has a scale of its own."""
    factors, offsets, _ = np.broadcast_arrays(scale, shift, np.ones([1] * len(x.shape)))
    varying = [axis for axis, size in enumerate(factors.shape) if size > 1]
    if len(varying) > 1 or np.broadcast_shapes(factors.shape, x.shape) != x.shape or not x.shape:
        raise NoForm("its constants vary along more than one of its input's axes")
    order = x.order_ending(varying[0]) if varying else x.order
    turned = x.transposed(order)
    image = turned.reshaped((-1, *(1, 1, *turned.shape)[-3:])).transposed((0, 3, 1, 2))
    windows = [Window(size, size, 1, 1, 1) for size in image.shape[2:]]
    weights = np.broadcast_to(factors.reshape(-1), (1, 1, turned.shape[-1]))
    made = _depthwise(source, image, windows, weights, offsets.reshape(-1), qparams)
    return made.transposed(_NHWC).reshaped(turned.shape).transposed(np.argsort(order).tolist())


def _depthwise(
    source: Source,
    x: Value,
    windows: Sequence[Window],
    weights: Array,
    bias: ArrayLike,
    qparams: QParams | None,
) -> Value:
    """With [height, width, channels] real weights, which are exact if a channel's are alike."""
    offsets = np.broadcast_to(bias, weights.shape[-1])
    if x.qparams:
        least = np.maximum(np.abs(offsets) / (x.qparams.scale * _LARGEST_BIAS), SMALLEST_SCALE)
        scales = np.maximum(np.abs(weights).max((0, 1)) / _LARGEST_WEIGHT, least).astype(np.float32)
        sums = scales * np.float32(x.qparams.scale)
        operands = [
            Tensor.holding(np.rint(weights / scales).astype(np.int8)[None], scales=scales, axis=3),
            Tensor.holding(np.rint(offsets / sums).astype(np.int32), scales=sums),
        ]
    else:
        operands = [source.constant(weights[None], None), source.constant(offsets, None)]
    tensor, padding = _with_padding(source, x, _NHWC, windows)
    shape = (x.shape[0], *(window.count for window in windows), x.shape[1])
    options = _strides(windows) | {"padding": padding, "depthMultiplier": 1}
    made = source.add("DEPTHWISE_CONV_2D", [tensor, *operands], shape, qparams, **options)
    return Value.of(made, _NHWC)


def _layer(node: gs.Node) -> Layer:
    if not (layers := layers_of(node)):
        raise NoForm("its weights are not constant")
    if reason := layers[0].weight_only or (layers[0].batched and "it has a stack of matrices"):
        raise NoForm(reason)
    return layers[0]


def _operands(
    source: Source, layer: Layer, x: Value, arrange: Callable[[Array], Array], axis: int = 0
) -> tuple[Tensor, Tensor]:
    """The weights and the bias. `arrange` gets a row for each channel, and puts them on `axis`."""

    def stored(values: Array, **fields: Any) -> Tensor:
        return Tensor.holding(arrange(layer.rows(values).reshape(layer.channels, -1)), **fields)

    if (fitted := source.encodings.layers.get(layer.name)) is None:
        return stored(layer.weight, name=layer.name), source.constant(layer.bias, None)
    weights = stored(fitted.quantized, scales=fitted.scales, axis=axis, name=layer.name)
    bias = np.zeros(layer.channels, np.int32) if fitted.bias is None else fitted.bias
    if x.qparams is None:
        return source.add("DEQUANTIZE", [weights], weights.shape, None), source.constant(bias, None)
    if fitted.bits.max() <= min(source.target.stored_widths) and layer.op != "ConvTranspose":
        weights.dtype = "int4"
    return weights, Tensor.holding(bias, scales=fitted.scales * np.float32(x.qparams.scale))


def _planar(
    source: Source, node: gs.Node, kernel: Sequence[int] = ()
) -> tuple[Value, list[Window]]:
    """The node's input with two spatial axes, and the window along each."""
    x, made = source.read(node), source.traced.shape(node.outputs[0])
    if len(x.shape) > 4:
        raise NoForm("it has more than two spatial axes")
    sides = (made[2:], x.shape[2:]) if node.op == "ConvTranspose" else (x.shape[2:], made[2:])
    windows = [_ONE_ROW, *windows_of(node.attrs, *sides, kernel)][-2:]
    return x.reshaped((*x.shape[:2], *(1, *x.shape[2:])[-2:])), windows


def _strides(windows: Sequence[Window]) -> dict[str, Any]:
    return {"strideH": windows[0].stride, "strideW": windows[1].stride}


def _with_padding(
    source: Source, x: Value, order: tuple[int, ...], windows: Sequence[Window], fill: float = 0.0
) -> tuple[Tensor, str]:
    """TFLite has SAME and VALID. Any other padding takes an operator of its own."""
    amounts = np.array([(0, 0), (0, 0), *((w.before, max(w.after, 0)) for w in windows)]).T
    if amounts.any() and is_same(windows):
        return source.arranged(x, order), "SAME"
    return padded(source, x, amounts, fill, order).tensor, "VALID"
