"""One layer's quantized weights, scales and bias, from what it reads and what it should give."""

from dataclasses import dataclass

import numpy as np
from threadpoolctl import ThreadpoolController

from onnxq.calibrate.patches import (
    by_group,
    draw_positions,
    output_shape,
    patches_at,
    patches_wanted,
    position_count,
)
from onnxq.calibrate.samples import Column, Samples
from onnxq.calibrate.statistics import Targets
from onnxq.calibrate.stream import over_batches
from onnxq.graph.interface import Array
from onnxq.graph.layers import Layer, StoredOperand
from onnxq.numerics.qparams import QParams, QuantSpec
from onnxq.numerics.regression import LayerSamples, fit_rows
from onnxq.numerics.weights import PAIR_LIMIT, WeightQParams, WeightRules, choose_weight_qparams
from onnxq.spec.model import Lowered, QuantizedWeights
from onnxq.spec.targets import Scheme, Target

_LARGEST_VALUE = 1e15


def fits_to_data(layer: Layer) -> bool:
    """Shared weights are rounded without data, so that every user gets the one stored copy."""
    return layer.weight_only is None and not layer.batched and not layer.shared


def gather_samples(
    layer: Layer,
    inputs: Column,
    samples: Samples,
    targets: Targets | None = None,
    held_on: QParams | None = None,
    read_on: QParams | None = None,
) -> LayerSamples | None:
    """`inputs` holds codes of `held_on`, or floats. The layer sees them rounded to `read_on`."""
    quota = -(-patches_wanted(layer, correcting=True) // samples.batches)

    def gather(batch: int) -> tuple[Array, Array, bool]:
        tensor = inputs[batch]
        shape = output_shape(layer, tensor.shape)
        count = position_count(layer, shape)
        aligned = targets is not None and targets.shapes[batch] == shape
        drawn = targets.positions[batch] if targets and aligned else None
        positions = draw_positions(count, quota, samples.rng(batch)) if drawn is None else drawn
        patches = patches_at(layer, tensor, positions, held_on.zero_point if held_on else 0)
        sample = positions * samples.counts[batch] // max(count, 1) if len(shape) > 2 else positions
        return patches, np.diff(sample, prepend=-1) > 0, aligned

    patches, firsts, aligned = zip(*over_batches(gather, samples.batches), strict=True)
    if not any(part.size for part in patches):
        return None
    values = np.ascontiguousarray(by_group(layer, np.concatenate(patches)))  # as bytes, if coded
    del patches
    values = held_on.dequantize(values) if held_on else values
    values = (
        read_on.dequantize(read_on.quantize(values)) if read_on and read_on != held_on else values
    )
    outputs = None
    if targets and all(aligned):
        stacked = np.concatenate([targets.values[batch] for batch in range(samples.batches)])
        outputs = by_group(layer, stacked[:, None])
    if not all(_squarable(array) for array in (values, outputs) if array is not None):
        return None
    return LayerSamples(values, outputs, np.flatnonzero(np.concatenate(firsts)))


def _squarable(values: Array) -> bool:
    """Whether sums of squares stay finite in float32. False for NaN too."""
    return bool(values.min() > -_LARGEST_VALUE and values.max() < _LARGEST_VALUE)


# Far inside int32, and small enough that the sum with the products is still exact in float32.
_LARGEST_BIAS_CODE = 2**23
# BLAS threads spin between calls. On small matrices, or on a busy machine, that is a loss.
_WORK_FOR_THREADS = 1e10
_BLAS = ThreadpoolController()


@dataclass(frozen=True)
class LayerForm:
    """Everything that decides how one layer is stored."""

    layer: Layer
    bits: Array  # in the weight's shape
    rules: WeightRules
    input_scale: float | None  # None under float arithmetic
    bias_bits: int | None
    least_scale: float = 0.0

    @classmethod
    def of(
        cls, layer: Layer, lowered: Lowered, scheme: Scheme, input_scale: float | None
    ) -> "LayerForm":
        """A shared weight keeps the rules of all its users, so that they get the same codes."""
        users = [n for n in layer.sharers if n.name in lowered.weight_bits] if layer.shared else []
        crossed = len({n.layout for n in users if not isinstance(n, StoredOperand)}) > 1
        integer = [n for n in users or [layer] if n.name in lowered.input_specs]
        # Narrower input codes cannot saturate a pair, and depthwise kernels do not add in pairs.
        pairing = [n for n in integer if not (lowered.input_specs[n.name].narrow or n.depthwise)]
        on_kernels = integer if users or input_scale is not None else []
        spec = lowered.weight_specs[layer.name]
        one_step = crossed or any(_has_one_step(user, spec, scheme.target) for user in on_kernels)
        tied = layer.channels if one_step else lowered.phases.get(layer.name, 1)
        bits, least = lowered.weight_bits[layer.name], 0.0
        rules = WeightRules(scheme.scale_form, bool(pairing) and not crossed, tied, spec)
        if (
            crossed and bits.max() == spec.storage_bits
        ):  # no one order of rounding suits pairs on two axes
            least = max((_widest_pair(user) for user in pairing), default=0) / (PAIR_LIMIT - 1)
        return cls(layer, bits, rules, input_scale, scheme.bias_bits, least)

    @property
    def has_bias(self) -> bool:
        return self.layer.weight_only is None and not self.layer.batched

    @property
    def row_bits(self) -> Array:
        rows = self.layer.rows(self.bits)
        return rows[..., :1] if (rows == rows[..., :1]).all() else rows

    def least_scales(self, bias: Array) -> Array | float:
        """The steps at which the bias fits the accumulator."""
        if self.input_scale is None or not self.has_bias:
            return self.least_scale
        sizes = np.abs(bias).reshape(self.layer.groups, -1, 1)
        return np.maximum(sizes / (self.input_scale * _LARGEST_BIAS_CODE), self.least_scale)


def _has_one_step(layer: Layer, spec: QuantSpec, target: Target) -> bool:
    """In integers. A DQ has steps on one axis, and a grouped ConvTranspose channels on two."""
    scattered = layer.op == "ConvTranspose" and layer.groups > 1 and not target.reshape_layers
    return layer.batched or scattered or spec.granularity == "tensor"


def _widest_pair(layer: Layer) -> float:
    rows = layer.rows()
    return float(np.abs(rows[..., :-1:2] + rows[..., 1::2]).max(initial=0))


def fit_layer(form: LayerForm, evidence: LayerSamples | None, correcting: bool) -> QuantizedWeights:
    """Without evidence, each weight is rounded to the nearest code."""
    layer, rows = form.layer, form.layer.rows()
    bias = layer.bias if form.has_bias else np.zeros(layer.channels, np.float32)
    least = form.least_scales(bias)
    if evidence is None:
        lattice = choose_weight_qparams(rows, form.row_bits, form.rules, least_scales=least)
        return quantized_weights(form, lattice.nearest(rows), lattice, bias)
    bias = bias.reshape(layer.groups, -1, 1)
    large = correcting and evidence.inputs.size * layer.columns > _WORK_FOR_THREADS
    with _BLAS.limit(limits=None if large else 1):
        fitted = fit_rows(rows, bias, form.row_bits, form.rules, evidence, least, correcting)
    return quantized_weights(form, fitted.codes, fitted.lattice, fitted.bias)


def quantized_weights(
    form: LayerForm, codes: Array, lattice: WeightQParams, bias: Array
) -> QuantizedWeights:
    """Codes as rows, and a real-valued bias, in the form that the emitter takes."""
    steps, bias = lattice.scales.reshape(-1), bias.reshape(-1).astype(np.float64)
    short_step = None
    if form.bias_bits is not None and form.has_bias:
        short_step = float(
            form.rules.form.snap(np.abs(bias).max() / (2 ** (form.bias_bits - 1) - 1))
        )
        bias = np.rint(bias / short_step) * short_step
    if form.input_scale is None:
        stored = bias.astype(np.float32)
    else:
        sums = np.rint(bias / (steps * np.float32(form.input_scale)))
        stored = np.clip(sums, -(2**30), 2**30).astype(np.int32)
    # A Gemm runs in integers only with a bias; a MatMul would need a node for one.
    wanted = form.has_bias and (form.layer.op != "MatMul" or stored.any())
    strides = lattice.strides.max(-1).reshape(-1) if lattice.bits.shape[-1] > 1 else None
    weight_codes = form.layer.from_rows(codes.astype(form.rules.spec.dtype))
    return QuantizedWeights(
        weight_codes, steps, form.bits, stored if wanted else None, strides, short_step
    )
