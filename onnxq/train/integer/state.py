"""The integers that one step hands to the next, and the quantized model that they stand for."""

import math
from dataclasses import dataclass, replace

import numpy as np

from onnxq.fit.layers import LayerForm, quantized_weights
from onnxq.graph.interface import Array
from onnxq.graph.layers import Layer, StoredOperand, find_layers
from onnxq.numerics.qparams import QParams
from onnxq.numerics.weights import PAIR_LIMIT, WeightQParams
from onnxq.spec.model import Encodings, Lowered, Placement, QuantizedModel, QuantizedWeights
from onnxq.spec.targets import Scheme
from onnxq.train.checkpoint import State
from onnxq.train.integer.values import LEARNED_STEPS, STEP_BITS, fixed_point

WEIGHT_FRACTION = 16  # the bits that a weight has below its code
RATE_FRACTION = 24  # the learning rate, momentum and weight decay count in 2^-24
BIAS_BITS = 22  # of a layer's typical output, on the grid of its biases
RATES = ("learning_rate", "momentum", "weight_decay")

_FLOAT_BITS = 24
_OFF_CENTRE = 0.45  # of a code, at the start
_LARGEST_BIAS = 2**30
_BIAS_HEADROOM = 4  # bits that the largest bias may have beyond BIAS_BITS


@dataclass(frozen=True)
class Frame:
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
    def step_bits(self) -> int:
        """How many leading bits of a learned step the model keeps."""
        form = self.scheme.scale_form
        return min({"pow2": 1, "fixed": form.bits}.get(form.scales, STEP_BITS), STEP_BITS)

    def code_range(self, layer: Layer) -> tuple[Array, Array]:
        """The lowest and highest code of each channel."""
        half = 2 ** (layer.rows(self.lowered.weight_bits[layer.name])[..., 0].astype(np.int64) - 1)
        return np.maximum(-half, -127).reshape(-1), half.reshape(-1) - 1

    def limits(self) -> dict[str, tuple[Array | int, Array | int]]:
        """The range of each tensor that learns."""
        found: dict[str, tuple[Array | int, Array | int]] = {"state.grids.step": LEARNED_STEPS}
        for key, layer in self.layers.items():
            low, high = (c * 2**WEIGHT_FRACTION for c in self.code_range(layer))
            slack = 2 ** (WEIGHT_FRACTION - 1) - 1
            uniform = (high == high[0]).all()
            found[f"{key}.weight"] = (
                (int(low[0]) - slack, int(high[0]) + slack)
                if uniform
                else (layer.spread(low - slack), layer.spread(high + slack))
            )
            found[f"{key}.bias"] = (-_LARGEST_BIAS, _LARGEST_BIAS)
        return found


def model_state(frame: Frame, encodings: Encodings) -> State:
    """The part of the state that holds the model, at rest."""
    activations = [encodings.activations[quantizer] for quantizer in frame.placement.quantizers]
    steps, exponents = fixed_point(np.array([qparams.scale for qparams in activations]), STEP_BITS)
    state = {
        "state.grids.step": steps,
        "state.grids.exponent": exponents,
        "state.grids.zero_point": np.array(
            [qparams.zero_point - qparams.spec.lowest for qparams in activations]
        ),
    }
    for key, layer in frame.layers.items():
        qparams = encodings.activations[frame.placement.reads[layer.name][0]]
        own = _layer_state(layer, encodings.layers[layer.name], qparams)
        state |= {f"{key}.{name}": values for name, values in own.items()}
    state |= {f"{name}_velocity": np.zeros(state[name].shape) for name in frame.limits()}
    return {name: np.array(values, np.int32) for name, values in state.items()}


def _layer_state(layer: Layer, encoded: QuantizedWeights, qparams: QParams) -> State:
    sums = np.zeros(layer.channels) if encoded.bias is None else encoded.bias.astype(np.float64)
    bias = sums * encoded.scales * qparams.scale
    row = math.sqrt(np.square(encoded.weight(layer), dtype=np.float64).sum() / layer.channels)
    typical = max(
        row * qparams.scale * 2**qparams.spec.bits / 8, np.abs(bias).max() / 2**_BIAS_HEADROOM
    )
    exponent = round(math.log2(typical or 1.0)) - BIAS_BITS
    steps, exponents = fixed_point(encoded.scales, _FLOAT_BITS)
    # Weights that all began in the middle of their codes would all leave them in the same step.
    off_centre = layer.weight / layer.spread(encoded.scales) - encoded.quantized
    exact = encoded.quantized + np.clip(off_centre, -_OFF_CENTRE, _OFF_CENTRE)
    return {
        "weight": np.rint(exact * 2**WEIGHT_FRACTION),
        "weight_step": steps,
        "weight_exponent": exponents,
        "bias": np.rint(np.ldexp(bias, -exponent)),
        "bias_exponent": np.array(exponent),
    }


def weight_steps(state: State, key: str) -> Array:
    return np.ldexp(state[f"{key}.weight_step"].astype(np.float64), state[f"{key}.weight_exponent"])


def quantization_of(frame: Frame, state: State) -> QuantizedModel:
    encodings = Encodings({}, {})
    columns = (state[f"state.grids.{name}"].tolist() for name in ("step", "exponent", "zero_point"))
    for quantizer, step, exponent, zero in zip(frame.placement.quantizers, *columns, strict=True):
        unit = 2 ** max(step.bit_length() - frame.step_bits, 0)
        qparams = QParams(
            math.ldexp((step + unit // 2) // unit * unit, exponent), 0, quantizer.spec
        )
        encodings.activations[quantizer] = replace(qparams, zero_point=zero + qparams.spec.lowest)
    for key, layer in frame.layers.items():
        qparams = encodings.activations[frame.placement.reads[layer.name][0]]
        form = LayerForm.of(layer, frame.lowered, frame.scheme, qparams.scale)
        encodings.layers[layer.name] = _encoded(form, state, key)
    return QuantizedModel(frame.lowered, frame.placement, encodings)


def _encoded(form: LayerForm, state: State, key: str) -> QuantizedWeights:
    """The codes that the step last used, except in channels that came to break the pair rule."""
    layer, rules = form.layer, form.rules
    exact = layer.rows(state[f"{key}.weight"]) / 2**WEIGHT_FRACTION
    codes, steps = np.floor(exact + 0.5), weight_steps(state, key).reshape(layer.groups, -1, 1)

    def tied(values: Array) -> Array:
        return np.repeat(values.reshape(-1, rules.tied).max(1), rules.tied).reshape(steps.shape)

    def rounded_to(wanted: Array) -> tuple[Array, WeightQParams]:
        final = (steps if (wanted == steps).all() else rules.form.snap_layer(wanted)).astype(
            np.float32
        )
        lattice = WeightQParams(final, form.row_bits, np.ones((1, 1, 1), np.float32), rules.pairs)
        return lattice.nearest(np.where(final == steps, codes, exact) * steps), lattice

    def error(wanted: Array) -> Array:
        found, lattice = rounded_to(wanted)
        return tied(np.square(found * lattice.scales - exact * steps).sum(-1))

    chosen = steps
    if rules.pairs:  # such a channel clamps those pairs or widens its step, whichever costs less
        sums = np.abs(codes[..., :-1:2] + codes[..., 1::2]).max(-1, initial=PAIR_LIMIT)
        wider = steps * tied(sums) / PAIR_LIMIT
        chosen = np.where(error(wider) < error(steps), wider, steps)
    bias = np.ldexp(state[f"{key}.bias"].astype(np.float64), state[f"{key}.bias_exponent"])
    return quantized_weights(form, *rounded_to(chosen), bias)
