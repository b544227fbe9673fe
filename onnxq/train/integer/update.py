"""From a gradient to a tensor's next value: normalized descent, with momentum where it has one."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from onnxq.autodiff.tensor import Tensor
from onnxq.train import TUNING as SHARED
from onnxq.train.checkpoint import State
from onnxq.train.ending import head_of
from onnxq.train.integer.fixed_point import SCALE_BITS, TUNING, bit_length, power_of_two
from onnxq.train.integer.gradients import MEAN, RoundingNoise
from onnxq.train.integer.state import (
    BIAS_BITS,
    MULTIPLIERS,
    RATE_FRACTION,
    RATES,
    WEIGHT_FRACTION,
    Structure,
    weight_fraction,
)
from onnxq.train.loop import TrainingRun

Paces = Mapping[str, float]  # by layer, the factor on the learning rate

_LARGEST_VELOCITY = 2**18
_MOMENTUM_BITS = 12
_FRACTION = 28  # the bits that an update has below a parameter's last
_STEP_SIZE_BITS = 11
_LIFT = 2**30  # above zero, division rounds down
_BIAS_SIZE = 2 ** (BIAS_BITS - 1)
_MULTIPLIER_SIZE = 2 ** (SCALE_BITS - 3)


@dataclass(frozen=True)
class _Learner:
    size: int  # of its values, which a step is a share of
    coarse: int | None = None  # the bits of a weight that its decay leaves out. None for no decay.


def _learners(structure: Structure, state: State, paces: Paces) -> dict[str, _Learner]:
    found = {MULTIPLIERS: _Learner(_MULTIPLIER_SIZE)}
    # All layers' biases shift the outputs alike, so that their steps add up. And the deeper the
    # model, the more of a bias's gradient is rounding error that never averages out.
    bias = round(_BIAS_SIZE / max(len(paces) / SHARED.shallow_layers, 1) ** 2)
    for key, layer in structure.layers.items():
        bits, weight = weight_fraction(state, key), state[f"{key}.weight"]
        size = max(round(np.abs(weight).mean() * paces.get(layer.name, 1)), 2**bits)
        found[f"{key}.weight"] = _Learner(size, max(bits - WEIGHT_FRACTION, 0))
        found[f"{key}.bias"] = _Learner(bias)
    return found


def layer_paces(run: TrainingRun, structure: Structure, state: State) -> Paces:
    """Factors on the rate. They rise with depth, and are larger where depthwise, and at the end.

    Without labels the weights are nearly right, and a run of method 1 has one rate for all.
    """
    layers = [layer for layer in structure.layers.values() if run.trains.weights(layer.name)]
    if not (layers and run.objective.labelled and run.method >= 2):
        return {}
    growth = min(SHARED.lr_growth ** len(layers), TUNING.most_lr_growth)
    paces = growth ** (np.linspace(0, 1, len(layers)) - TUNING.full_rate_depth)
    paces *= [TUNING.depthwise_lr_factor if layer.depthwise else 1 for layer in layers]
    head = head_of(structure.lowered.graph, run.objective.outputs[0])
    if run.objective.classes and head and head.layer.name == layers[-1].name:
        # The measured rate falls with the depth. A head can bear more, if its classes are common.
        samples = len(run.data) / run.objective.class_count / TUNING.samples_per_head_factor
        paces[-1] *= max(min(len(layers) / TUNING.layers_per_head_factor, samples), 1)
    rate = max(int(state["state.learning_rate"]), 1) / 2**RATE_FRACTION
    most = max(SHARED.highest_weight_lr / rate, 1)
    return {layer.name: min(pace, most) for layer, pace in zip(layers, paces, strict=True)}


class Descent:
    """v ← m × v + direction, and x ← x − rate × (size × (1 − m) × v / MEAN + decay × x).

    The factors are worked out for all tensors at once, which keeps the graph small.
    """

    def __init__(
        self,
        structure: Structure,
        state: State,
        rates: Mapping[str, Tensor],
        noise: RoundingNoise,
        paces: Paces,
    ) -> None:
        self._noise, self._learners = noise, _learners(structure, state, paces)
        rate, momentum, decay = (rates[n].clip(0, 2**RATE_FRACTION).to(np.int64) for n in RATES)
        whole, learners = 2**_MOMENTUM_BITS, self._learners.values()
        momentum = (momentum // 2 ** (RATE_FRACTION - _MOMENTUM_BITS)).clip(0, whole - 1)
        carried = momentum * np.array([f"{name}_velocity" in state for name in self._learners])
        sizes = rate * (whole - carried) * np.array([each.size for each in learners])
        sizes //= MEAN * whole >> (_FRACTION - RATE_FRACTION)
        decays = np.array([0 if each.coarse is None else 2**each.coarse for each in learners])
        shrinks = rate * decay * decays // 2 ** (2 * RATE_FRACTION - _FRACTION)
        # Both factors keep their leading bits, so that their products fit int32.
        lengths = bit_length(sizes.op("Max", shrinks // 4).reshape(-1, 1), axis=1).reshape(-1)
        shifts = (lengths - _STEP_SIZE_BITS).clip(0, _FRACTION)
        dropped, units = power_of_two(shifts), power_of_two(_FRACTION - shifts)
        self._momentum = momentum.to(np.int32)
        self._factors = [
            factors.to(np.int32)
            for factors in (
                (sizes // dropped).clip(0, 2**_STEP_SIZE_BITS - 1),
                (shrinks + noise.scalar % dropped) // dropped,
                noise.scalar % units + _LIFT,
                units,
                rate.constant(_LIFT) // units,
            )
        ]

    def velocity(self, before: Tensor, direction: Tensor) -> Tensor:
        most = min(_LARGEST_VELOCITY, np.iinfo(before.dtype).max)
        carried = before.to(np.int32) * self._momentum // 2**_MOMENTUM_BITS
        return (carried + direction).clip(-most, most)

    def fall(
        self, name: str, values: Tensor, velocity: Tensor, matrix: tuple[Tensor, int] | None = None
    ) -> Tensor:
        """By how much the values fall. In a `matrix` of this shape, each is rounded by itself."""
        number = list(self._learners).index(name)
        size, shrink, noise, unit, lifted = (factors.take(number) for factors in self._factors)
        noise = self._noise.below(unit, *matrix, _LIFT) if matrix else noise
        change = velocity.to(np.int32) * size
        if (coarse := self._learners[name].coarse) is not None:
            change += values.to(np.int32) // 2**coarse * shrink
        return (change + noise) // unit - lifted
