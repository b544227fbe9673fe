"""From a gradient to a tensor's next value: normalized descent, with momentum where it has one."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from onnxq.autodiff.tensor import Tensor
from onnxq.train import TUNING as SHARED
from onnxq.train.checkpoint import State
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


def _learners(structure: Structure, state: State, paced: list[str]) -> dict[str, _Learner]:
    found, paces = {MULTIPLIERS: _Learner(_MULTIPLIER_SIZE)}, _paces(structure, state, paced)
    # All layers' biases shift the outputs alike, so that their steps add up.
    bias = _BIAS_SIZE * SHARED.shallow_layers // max(len(paced), SHARED.shallow_layers)
    for key, layer in structure.layers.items():
        bits, weight = weight_fraction(state, key), state[f"{key}.weight"]
        size = max(round(np.abs(weight).mean() * paces.get(layer.name, 1)), 2**bits)
        found[f"{key}.weight"] = _Learner(size, max(bits - WEIGHT_FRACTION, 0))
        found[f"{key}.bias"] = _Learner(bias)
    return found


def _paces(structure: Structure, state: State, paced: list[str]) -> dict[str, float]:
    """Factors on the rate. As in float, they rise with depth, and are larger where depthwise."""
    growth = min(SHARED.lr_growth ** len(paced), SHARED.most_lr_growth)
    rises = growth ** (np.linspace(0, 1, len(paced)) - TUNING.full_rate_depth)
    depthwise = {layer.name for layer in structure.layers.values() if layer.depthwise}
    rate = max(int(state["state.learning_rate"]), 1) / 2**RATE_FRACTION
    most = max(SHARED.highest_weight_lr / rate, 1)
    return {
        name: min(rise * (SHARED.depthwise_lr_factor if name in depthwise else 1), most)
        for name, rise in zip(paced, rises, strict=True)
    }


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
        paced: list[str],
    ) -> None:
        """The `paced` layers, in order, get rates that suit their depth and kind."""
        self._noise, self._learners = noise, _learners(structure, state, paced)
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
