"""The integers that one step hands to the next, and the quantized model that they stand for."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.fit.layers import LayerForm, quantized_weights
from onnxq.graph.interface import Array
from onnxq.graph.layers import Layer, StoredOperand, find_layers
from onnxq.numerics.channels import Statistics
from onnxq.numerics.qparams import QParams
from onnxq.numerics.weights import PAIR_LIMIT, WeightQParams, tie
from onnxq.spec.model import Encodings, Lowered, Placement, QuantizedModel, QuantizedWeights
from onnxq.spec.plan import FLOAT, LayerPlan, Plan
from onnxq.spec.targets import Scheme
from onnxq.train.checkpoint import State
from onnxq.train.integer.fixed_point import LEARNED_MULTIPLIERS, SCALE_BITS, TUNING, fixed_point
from onnxq.train.trainable import Trainable

WEIGHT_FRACTION = 8  # the bits that a weight which learns has below its quantized value
OLD_FRACTION = 16  # that of every weight up to version 2, which did not record it
WEIGHT_TYPES = {0: np.int8, WEIGHT_FRACTION: np.int16, OLD_FRACTION: np.int32}  # by those bits
RATE_FRACTION = 24  # the learning rate, momentum and weight decay count in 2^-24
BIAS_BITS = 22  # of a layer's typical output, in the scale of its biases
RATES = ("learning_rate", "momentum", "weight_decay")
MULTIPLIERS = "state.grids.step"  # the M of each activation's scale
NOTHING_SEEN = Statistics({}, {}, 0)  # a state can be lowered again without data

_FLOAT_BITS = 24
_LARGEST_BIAS = 2**30
_BIAS_HEADROOM = 4  # bits that the largest bias may have beyond BIAS_BITS


@dataclass(frozen=True)
class Structure:
    """A quantized model without its numbers, which the state supplies."""

    lowered: Lowered
    placement: Placement
    scheme: Scheme

    @property
    def layers(self) -> dict[str, Layer]:
        """By the start of their names in the state."""
        every = find_layers(self.lowered.graph).values()
        found = (layer for layer in every if not isinstance(layer, StoredOperand))
        return {f"state.layer{number}": layer for number, layer in enumerate(found)}

    @property
    def scale_bits(self) -> int:
        """How many leading bits of a learned scale the model keeps."""
        form = self.scheme.scale_form
        return min({"pow2": 1, "fixed": form.bits}.get(form.scales, SCALE_BITS), SCALE_BITS)

    def weight_range(self, layer: Layer) -> tuple[Array, Array]:
        """The lowest and highest quantized weight of each channel."""
        half = 2 ** (layer.rows(self.lowered.weight_bits[layer.name])[..., 0].astype(np.int64) - 1)
        return np.maximum(-half, -127).reshape(-1), half.reshape(-1) - 1

    def limits(self, state: State) -> dict[str, tuple[Array | int, Array | int]]:
        """The range of each tensor that learns."""
        found: dict[str, tuple[Array | int, Array | int]] = {MULTIPLIERS: LEARNED_MULTIPLIERS}
        for key, layer in self.layers.items():
            unit = 2 ** weight_fraction(state, key)
            (low, high), slack = (c * unit for c in self.weight_range(layer)), (unit - 1) // 2
            uniform = (high == high[0]).all()
            found[f"{key}.weight"] = (
                (int(low[0]) - slack, int(high[0]) + slack)
                if uniform
                else (layer.per_weight(low - slack), layer.per_weight(high + slack))
            )
            found[f"{key}.bias"] = (-_LARGEST_BIAS, _LARGEST_BIAS)
        return found


def with_operands(graph: gs.Graph, plan: Plan) -> Plan:
    """A state lists only the layers that train. The other weights are stored in 8 bits."""
    found = (name for name, n in find_layers(graph).items() if isinstance(n, StoredOperand))
    return dict.fromkeys(found, LayerPlan(8, FLOAT)) | dict(plan)


def blank_state(structure: Structure) -> State:
    """The model's tensors, with the shapes that every state of this structure has."""
    layers = {
        layer.name: QuantizedWeights(
            np.zeros(layer.weight.shape, np.int8),
            np.ones(layer.channels, np.float32),
            structure.lowered.weight_bits[layer.name],
        )
        for layer in structure.layers.values()
    }
    activations = {
        quantizer: QParams(1.0, spec=quantizer.spec) for quantizer in structure.placement.quantizers
    }
    return model_state(structure, Encodings(activations, layers), Trainable())


def model_state(
    structure: Structure,
    encodings: Encodings,
    trains: Trainable,
    lean: bool = False,
    units: Mapping[str, Array] | None = None,
) -> State:
    """The part of the state that holds the model, at rest. Only what learns has a velocity.

    If it is `lean`, large layers of 8 bits learn without one, and without bits after the point.
    `units` has the layers whose channels count in units of their own, as powers of two.
    """
    activations = [encodings.activations[quantizer] for quantizer in structure.placement.quantizers]
    multipliers, exponents = fixed_point(np.array([q.scale for q in activations]), SCALE_BITS)
    state = {
        MULTIPLIERS: multipliers,
        "state.grids.exponent": exponents,
        "state.grids.zero_point": np.array([q.zero_point - q.spec.lowest for q in activations]),
    }
    state = {name: np.array(values, np.int32) for name, values in state.items()}
    learning = [MULTIPLIERS]
    for key, layer in structure.layers.items():
        qparams = encodings.activations[structure.placement.reads[layer.name][0]]
        large = lean and layer.weight.size > TUNING.lean_weights
        bare = large and bool((structure.lowered.weight_bits[layer.name] == 8).all())
        fraction = WEIGHT_FRACTION * (trains.weights(layer.name) and not bare)
        own = (units or {}).get(layer.name, np.ones(()))
        tensors = _layer_state(layer, encodings.layers[layer.name], qparams, fraction, own)
        for name, values in tensors.items():
            dtype = WEIGHT_TYPES[fraction] if name == "weight" else np.int32
            state[f"{key}.{name}"] = np.array(values, dtype)
        learning += [f"{key}.weight"] * bool(fraction) + [f"{key}.bias"] * trains.bias(layer.name)
    return state | {f"{name}_velocity": np.zeros_like(state[name]) for name in learning}


def _layer_state(
    layer: Layer, encoded: QuantizedWeights, qparams: QParams, fraction: int, units: Array
) -> State:
    sums = np.zeros(layer.channels) if encoded.bias is None else encoded.bias.astype(np.float64)
    bias = sums * encoded.scales * qparams.scale
    weight = encoded.weight(layer) / layer.per_weight(np.broadcast_to(units, layer.channels))
    row = math.sqrt(np.square(weight, dtype=np.float64).sum() / layer.channels)
    from_input = row * qparams.scale * 2**qparams.spec.bits / 8
    typical = max(from_input, np.abs(bias / units).max() / 2**_BIAS_HEADROOM)
    exponent = round(math.log2(typical or 1.0)) - BIAS_BITS + np.log2(units).astype(np.int64)
    multipliers, exponents = fixed_point(encoded.scales, _FLOAT_BITS)
    # Weights that all began in the middle of their intervals would all leave them in the same step.
    off_centre = layer.weight / layer.per_weight(encoded.scales) - encoded.quantized
    exact = encoded.quantized + np.clip(off_centre, -TUNING.off_centre, TUNING.off_centre)
    return {
        "weight": np.rint(exact * 2**fraction),
        "weight_fraction": np.array(fraction),
        "weight_step": multipliers,
        "weight_exponent": exponents,
        "bias": np.rint(np.ldexp(bias, -exponent)),
        "bias_exponent": np.array(exponent),
    }


def weight_fraction(state: State, key: str) -> int:
    return int(state.get(f"{key}.weight_fraction", OLD_FRACTION))


def channel_units(state: State, key: str) -> Array:
    """The step works on a layer's results over these, which its biases' exponents tell."""
    exponents = state[f"{key}.bias_exponent"]
    return np.asarray(np.exp2(exponents - exponents.max(), dtype=np.float64))


def weight_scales(state: State, key: str) -> Array:
    return np.ldexp(state[f"{key}.weight_step"].astype(np.float64), state[f"{key}.weight_exponent"])


def model_of_state(structure: Structure, state: State) -> QuantizedModel:
    encodings = Encodings({}, {})
    columns = (state[f"state.grids.{name}"].tolist() for name in ("step", "exponent", "zero_point"))
    for quantizer, m, exponent, zero in zip(structure.placement.quantizers, *columns, strict=True):
        unit, spec = 2 ** max(m.bit_length() - structure.scale_bits, 0), quantizer.spec
        scale = math.ldexp((m + unit // 2) // unit * unit, exponent)
        encodings.activations[quantizer] = QParams(scale, zero + spec.lowest, spec)
    for key, layer in structure.layers.items():
        qparams = encodings.activations[structure.placement.reads[layer.name][0]]
        form = LayerForm.of(layer, structure.lowered, structure.scheme, qparams.scale)
        encodings.layers[layer.name] = _encoded(form, state, key)
    return QuantizedModel(structure.lowered, structure.placement, encodings)


def _encoded(form: LayerForm, state: State, key: str) -> QuantizedWeights:
    """The weights that the step last used, except in channels that came to break the pair rule."""
    layer, rules = form.layer, form.rules
    exact = layer.rows(state[f"{key}.weight"]) / 2 ** weight_fraction(state, key)
    rounded, scales = np.floor(exact + 0.5), weight_scales(state, key).reshape(layer.groups, -1, 1)

    def rounded_to(wanted: Array) -> tuple[Array, WeightQParams]:
        snapped = scales if (wanted == scales).all() else rules.form.snap_layer(wanted)
        final = snapped.astype(np.float32)
        qparams = WeightQParams(final, form.row_bits, np.ones((1, 1, 1), np.float32), rules.pairs)
        return qparams.nearest(np.where(final == scales, rounded, exact) * scales), qparams

    def error(wanted: Array) -> Array:
        found, qparams = rounded_to(wanted)
        squares = np.square(found * qparams.scales - exact * scales)
        return tie(squares.sum(-1, keepdims=True), rules.tied, np.maximum)

    chosen = scales
    if rules.pairs:  # such a channel clamps those pairs or widens its scale, whichever costs less
        sums = np.abs(rounded[..., :-1:2] + rounded[..., 1::2]).max(-1, initial=PAIR_LIMIT)
        wider = scales * tie(sums[..., None], rules.tied, np.maximum) / PAIR_LIMIT
        chosen = np.where(error(wider) < error(scales), wider, scales)
    bias = np.ldexp(state[f"{key}.bias"].astype(np.float64), state[f"{key}.bias_exponent"])
    return quantized_weights(form, *rounded_to(chosen), bias)
