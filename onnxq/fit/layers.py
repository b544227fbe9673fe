"""One layer's quantized weights, scales and bias, from what it reads and what it should give."""

from dataclasses import dataclass, replace

import numpy as np

from onnxq.graph.interface import Array
from onnxq.graph.layers import Layer, StoredOperand
from onnxq.graph.paging import paged, release_pages
from onnxq.graph.trained import has_trained_weights, trained_scales, trained_values
from onnxq.numerics.blocks import BlockQParams, round_blocks
from onnxq.numerics.gptq import BLAS, round_kernels
from onnxq.numerics.layer_fit import LayerSamples, fit_rows
from onnxq.numerics.qparams import QuantSpec
from onnxq.numerics.weights import (
    PAIR_LIMIT,
    WeightQParams,
    WeightRules,
    choose_weight_qparams,
    tie,
    widest_pairs,
)
from onnxq.runtime.session import usable_cores
from onnxq.spec.model import Lowered, QuantizedModel, QuantizedWeights
from onnxq.spec.targets import Scheme, Target

# Far inside int32, and small enough that the sum with the products is still exact in float32.
_LARGEST_BIAS = 2**23
_SPARE_BIAS = 2**29  # what int32 has room for, and trained scales or 16-bit inputs may need
# BLAS threads spin between calls. On small matrices, or on a busy machine, that is a loss.
_WORK_FOR_THREADS = 2e9
_BLAS_THREADS = max((library["num_threads"] for library in BLAS.info()), default=1)


def fits_to_data(layer: Layer, lowered: Lowered) -> bool:
    """Shared weights are rounded without data, so that every user gets the one stored copy.

    Only the users in `lowered.graph` count, which may be a body: the others follow it.
    Trained ones are kept, or failing that moved as little as can be.
    """
    users = layer.sharers
    plain = layer.weight_only is None and not layer.batched and len(lowered.sharers(layer)) == 1
    plain &= not layer.nested and len(users) == len(layer.weight_tensor.outputs)
    plain &= all(n.role == layer.role and n.name not in lowered.nearest for n in users)
    plain &= not lowered.weight_specs[layer.name].block_size
    return plain and not has_trained_weights(layer)


def trained_bits(layer: Layer, target: Target) -> int | None:
    """The fewest bits in which the target can hold the layer's trained weights, if it can."""
    if (scales := trained_scales(layer)) is None:
        return None
    values = trained_values(layer, scales)
    low, high = int(values.min(initial=0)), int(values.max(initial=0))
    if fitting := [n for n in target.weight_widths if max(-low, high + 1) <= 2 ** (n - 1)]:
        return min(fitting)
    # A negative factor of a BatchNormalization turns -128 into 128, which then becomes 127.
    as_uint8 = target.unsigned_weights and high - low < 256
    return 8 if max(-low, high) <= 128 or as_uint8 else None


def _keeps(layer: Layer, lowered: Lowered, target: Target) -> bool:
    """Whether the plan leaves room for its trained weights."""
    needed = trained_bits(layer, target)
    return needed is not None and needed <= lowered.weight_bits[layer.name].min()


@dataclass(frozen=True)
class LayerForm:
    """Everything that decides how one layer is stored."""

    layer: Layer
    bits: Array  # in the weight's shape
    rules: WeightRules
    input_scale: float | None  # None under float arithmetic
    bias_bits: int | None
    least_scale: float = 0.0
    trained_scales: Array | None = None  # where the weights keep their trained values
    largest_bias: int = _LARGEST_BIAS
    fixed_bias: bool = False  # the node keeps its own

    @classmethod
    def of(
        cls, layer: Layer, lowered: Lowered, scheme: Scheme, input_scale: float | None
    ) -> "LayerForm":
        """A shared weight keeps the rules of all its users, so that they get the same values."""
        users = [n for n in layer.sharers if n.name in lowered.weight_bits] if layer.shared else []
        crossed = len({n.layout for n in users if not isinstance(n, StoredOperand)}) > 1
        integer = [n for n in users or [layer] if n.name in lowered.input_specs]
        # Only 8-bit inputs can saturate a pair, and depthwise kernels do not add in pairs.
        pairing = [n for n in integer if lowered.input_specs[n.name].bits == 8 and not n.depthwise]
        on_kernels = integer if users or input_scale is not None else []
        spec = lowered.weight_specs[layer.name]
        one_scale = crossed or any(_has_one_scale(user, spec, scheme.target) for user in on_kernels)
        tied = layer.channels if one_scale else lowered.phases.get(layer.name, 1)
        bits, least = lowered.weight_bits[layer.name], 0.0
        rules = WeightRules(scheme.scale_form, bool(pairing) and not crossed, tied, spec)
        # No one order of rounding suits pairs on two axes.
        for user in pairing if crossed and bits.max() == spec.storage_bits else ():
            least = max(least, float(widest_pairs(user.rows()).max()) / (PAIR_LIMIT - 1))
        form = cls(layer, bits, rules, input_scale, scheme.bias_bits, least)
        if any(lowered.input_specs[user.name].wide for user in integer):
            form = replace(form, largest_bias=_SPARE_BIAS)
        form = replace(form, fixed_bias=layer.nested and scheme.float_bodies)
        if not _keeps(layer, lowered, scheme.target) or (scales := trained_scales(layer)) is None:
            return form
        if (tie(scales, tied, np.maximum) != scales).any():
            return form
        rules = replace(rules, pairs=bool(pairing))
        return replace(form, rules=rules, least_scale=0, trained_scales=scales)

    @classmethod
    def within(cls, model: QuantizedModel, layer: Layer, scheme: Scheme) -> "LayerForm":
        """At the scale of the input that the layer reads in this model."""
        read = model.encodings.input_qparams(model.placement, layer.name)
        return cls.of(layer, model.lowered, scheme, read.scale if read else None)

    @property
    def has_bias(self) -> bool:
        return self.layer.weight_only is None and not (self.layer.batched or self.fixed_bias)

    @property
    def row_bits(self) -> Array:
        rows = self.layer.rows(self.bits)
        return rows[..., :1] if (rows == rows[..., :1]).all() else rows

    def bias_shift(self, weights: QuantizedWeights) -> Array:
        """By how much their bias differs from the layer's own."""
        scale = weights.scales * self.input_scale if self.input_scale else 1
        return (0 if weights.bias is None else weights.bias * scale) - self.layer.bias

    def least_scales(self, bias: Array) -> Array | float:
        """The scales at which the bias fits the accumulator."""
        if self.input_scale is None or not self.has_bias:
            return self.least_scale
        sizes = np.abs(bias).reshape(self.layer.groups, -1, 1)
        return np.maximum(sizes / (self.input_scale * self.largest_bias), self.least_scale)


def _has_one_scale(layer: Layer, spec: QuantSpec, target: Target) -> bool:
    """In integers. A DQ has scales on one axis, and a grouped ConvTranspose channels on two."""
    scattered = layer.op == "ConvTranspose" and layer.groups > 1 and not target.reshape_layers
    return layer.batched or scattered or spec.granularity == "tensor"


def fit_layer(
    form: LayerForm, samples: LayerSamples | None = None, correcting: bool = False
) -> QuantizedWeights:
    """Without samples, each weight is rounded to the nearest value."""
    layer, rows = form.layer, form.layer.rows()
    bias = layer.bias if form.has_bias else np.zeros(layer.channels, np.float32)
    least = form.least_scales(bias)
    if form.trained_scales is not None:
        return _kept_weights(form, form.trained_scales, bias)
    if form.rules.spec.block_size:
        return quantized_weights(
            form, *round_blocks(rows[0], form.rules.spec, form.rules.form), bias
        )
    if samples is None:
        qparams = choose_weight_qparams(rows, form.row_bits, form.rules, least_scales=least)
        return quantized_weights(form, qparams.nearest(rows), qparams, bias)
    bias = bias.reshape(layer.groups, -1, 1)
    work = samples.inputs[0].size * (layer.columns + 2 * rows.shape[1])
    large = correcting and work > _WORK_FOR_THREADS
    with BLAS.limit(limits=min(usable_cores(), _BLAS_THREADS) if large else 1):
        fitted = fit_rows(rows, bias, form.row_bits, form.rules, samples, least, correcting)
    return quantized_weights(form, *fitted)


def fit_without_data(form: LayerForm, input_mean: Array | None) -> QuantizedWeights:
    """`input_mean` is of each channel, where the model states it. The bias then makes up for it."""
    layer, rows = form.layer, form.layer.rows()
    if not form.has_bias or form.rules.spec.block_size:
        return fit_layer(form)
    least = form.least_scales(layer.bias)
    qparams = choose_weight_qparams(rows, form.row_bits, form.rules, least_scales=least)
    if layer.op == "Conv" and layer.taps > 1 and not layer.shared and qparams.bits.shape[-1] == 1:
        quantized = round_kernels(rows, qparams, layer.weight.shape[2:])
    else:
        quantized = qparams.nearest(rows)
    bias = layer.bias
    # A MatMul would need a node for a new bias, and a ConvTranspose's results get unequal taps.
    takes_bias = layer.op != "ConvTranspose" and (layer.op != "MatMul" or bias.any())
    if input_mean is not None and takes_bias:
        means = np.tile(input_mean.reshape(layer.groups, -1), layer.taps).astype(np.float32)
        bias = bias + ((rows - quantized * qparams.scales) @ means[..., None]).reshape(-1)
    return quantized_weights(form, quantized, qparams, bias)


def _kept_weights(form: LayerForm, scales: Array, bias: Array) -> QuantizedWeights:
    layer, rules = form.layer, form.rules
    # A channel whose bias would overflow is all but dead, and gets a scale at which it fits.
    least = replace(form, largest_bias=_SPARE_BIAS).least_scales(bias)
    scales = tie(np.maximum(scales.reshape(layer.groups, -1, 1), least), rules.tied, np.maximum)
    qparams = rules.qparams(scales.astype(np.float32), form.row_bits)
    values = trained_values(layer, qparams.scales)
    weights = quantized_weights(form, values.clip(-128, 127), qparams, bias)
    if np.abs(values).max() > 128:
        centred = layer.from_rows(values.astype(np.int16))
        return replace(weights, quantized=centred, zero_point=-int(values.min(initial=0)))
    users = (user for user in layer.sharers if rules.pairs and not isinstance(user, StoredOperand))
    widest = (widest_pairs(user.rows(weights.quantized).astype(np.int16)).max() for user in users)
    return replace(weights, saturates=bool(max(widest, default=0) > PAIR_LIMIT))


def quantized_weights(
    form: LayerForm, quantized: Array, qparams: WeightQParams | BlockQParams, bias: Array
) -> QuantizedWeights:
    """Quantized rows, and a real-valued bias, in the form that a backend takes."""
    scales = qparams.scales.reshape(-1)
    kept, short = _stored_bias(form, scales, bias)
    if isinstance(qparams, BlockQParams):
        weight = paged(form.layer.from_rows(quantized))
        qparams = BlockQParams(paged(qparams.scales), paged(qparams.zero_points), qparams.spec)
        release_pages()
        return QuantizedWeights(
            weight, qparams.scales, form.bits, kept, None, short, blocks=qparams
        )
    strides = qparams.strides.max(-1).reshape(-1) if qparams.bits.shape[-1] > 1 else None
    weight = form.layer.from_rows(quantized.astype(form.rules.spec.dtype))
    return QuantizedWeights(weight, scales, form.bits, kept, strides, short)


def follow(
    form: LayerForm, leader: LayerForm, weights: QuantizedWeights
) -> QuantizedWeights | None:
    """The leader's fitted weights for another layer that reads them, if they suit its form."""
    if form.rules != leader.rules or not np.array_equal(form.bits, leader.bits):
        return None
    if not form.has_bias:
        return replace(weights, bias=None, short_bias_scale=None)
    bias, short = _stored_bias(form, weights.scales, form.layer.bias + leader.bias_shift(weights))
    return replace(weights, bias=bias, short_bias_scale=short)


def _stored_bias(form: LayerForm, scales: Array, bias: Array) -> tuple[Array | None, float | None]:
    """And the scale that `bias_bits` rounded it to."""
    bias, short = bias.reshape(-1).astype(np.float64), None
    if form.bias_bits is not None and form.has_bias:
        short = float(form.rules.form.snap(np.abs(bias).max() / (2 ** (form.bias_bits - 1) - 1)))
        bias = np.rint(bias / short) * short
    if form.input_scale is None:
        stored = bias.astype(np.float32)
    else:
        sums = np.rint(bias / (scales * np.float32(form.input_scale)))
        stored = np.clip(sums, -(2**30), 2**30).astype(np.int32)
    # A Gemm runs in integers only with a bias; a MatMul would need a node for one.
    wanted = form.has_bias and (form.layer.op != "MatMul" or stored.any())
    return stored if wanted else None, short
