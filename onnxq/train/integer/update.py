"""From a step's gradients to the next state: normalized descent with momentum."""

from dataclasses import dataclass

import numpy as np

from onnxq.autodiff.tensor import Tensor, concat
from onnxq.train.integer.builder import StepBuilder
from onnxq.train.integer.fixed_point import SCALE_BITS, bit_length, power_of_two
from onnxq.train.integer.gradients import MEAN, Gradient, merged
from onnxq.train.integer.layers import LayerState
from onnxq.train.integer.state import (
    BIAS_BITS,
    MULTIPLIERS,
    RATE_FRACTION,
    RATES,
    WEIGHT_FRACTION,
    weight_fraction,
)

_LARGEST_VELOCITY = 2**18
_MOMENTUM_BITS = 12
_FRACTION = 28  # the bits that an update has below a parameter's last
_STEP_SIZE_BITS = 11
_BIAS_SIZE = 2 ** (BIAS_BITS - 1)
_MULTIPLIER_SIZE = 2 ** (SCALE_BITS - 3)


def updated(step: StepBuilder) -> dict[str, Tensor]:
    """The next value of each tensor that changes."""
    following = {"state.step": step.stored("state.step") + 1}
    descent, limits = _Descent(step), step.structure.limits(step.state)

    def learn(name: str, direction: Tensor, shift: Tensor | int = 0) -> Tensor:
        moved, following[f"{name}_velocity"] = descent.moved(name, direction)
        bounds = (b if isinstance(b, int) else b.reshape(len(b), -1) for b in limits[name])
        following[name] = (moved - shift).clip(*bounds)
        return following[name]

    learn(MULTIPLIERS, _clip_directions(step))
    for key, layer in step.structure.layers.items():
        weight, bias = f"{key}.weight", f"{key}.bias"
        shift: Tensor | int = 0
        if weight in step.directions:
            shift = LayerState(step, key, layer).output_shift(
                learn(weight, step.directions[weight])
            )
        if bias in step.directions:
            learn(bias, step.directions[bias], shift)
    return following


def _clip_directions(step: StepBuilder) -> Tensor:
    """Each bound is a tensor of one value, so its normalized gradient is its sign."""

    def total(parts: list[tuple[Tensor, Tensor]]) -> Tensor:
        if len(parts) > 1:
            return merged([Gradient.of_scalar(*part) for part in parts], ()).values.to(np.int64)
        return parts[0][0] if parts else step.batch.constant(0)

    found = (step.clip_gradients[number] for number in range(len(step.placement.quantizers)))
    return concat([total(parts).reshape(1) for parts in found], 0).clip(-1, 1).to(np.int32) * MEAN


@dataclass(frozen=True)
class _Learner:
    size: int  # of its values, which a step is a share of
    coarse: int | None = None  # the bits of a weight that its decay leaves out. None for no decay.


class _Descent:
    """v ← m × v + direction, and x ← x − rate × (size × (1 − m) × v / MEAN + decay × x).

    The factors are worked out for all tensors at once, which keeps the graph small.
    """

    def __init__(self, step: StepBuilder) -> None:
        self._step, self._learners = step, {MULTIPLIERS: _Learner(_MULTIPLIER_SIZE)}
        for key in step.structure.layers:
            bits, weight = weight_fraction(step.state, key), step.state[f"{key}.weight"]
            size = max(round(np.abs(weight).mean()), 2**bits)
            self._learners[f"{key}.weight"] = _Learner(size, max(bits - WEIGHT_FRACTION, 0))
            self._learners[f"{key}.bias"] = _Learner(_BIAS_SIZE)
        rate, momentum, decay = (
            step.stored(f"state.{name}").clip(0, 2**RATE_FRACTION).to(np.int64) for name in RATES
        )
        whole, learners, noise = 2**_MOMENTUM_BITS, self._learners.values(), step.noise.scalar
        momentum = (momentum // 2 ** (RATE_FRACTION - _MOMENTUM_BITS)).clip(0, whole - 1)
        sizes = rate * (whole - momentum) * np.array([each.size for each in learners])
        sizes //= MEAN * whole >> (_FRACTION - RATE_FRACTION)
        decays = np.array([0 if each.coarse is None else 2**each.coarse for each in learners])
        shrinks = rate * decay * decays // 2 ** (2 * RATE_FRACTION - _FRACTION)
        # Both factors keep their leading bits, so that their products fit int32.
        lengths = bit_length(sizes.op("Max", shrinks // 4).reshape(-1, 1), axis=1).reshape(-1)
        shifts = (lengths - _STEP_SIZE_BITS).clip(0, _FRACTION)
        dropped, units = power_of_two(shifts), power_of_two(_FRACTION - shifts)
        lift = rate.constant(2**30)  # above zero, division rounds down
        self._momentum = momentum.to(np.int32)
        self._factors = [
            factors.to(np.int32)
            for factors in (
                (sizes // dropped).clip(0, 2**_STEP_SIZE_BITS - 1),
                (shrinks + noise % dropped) // dropped,
                lift + noise % units,
                units,
                lift // units,
            )
        ]

    def moved(self, name: str, direction: Tensor) -> tuple[Tensor, Tensor]:
        """The tensor and its velocity."""
        step, number = self._step, list(self._learners).index(name)
        size, shrink, lift, unit, lifted = (factors.take(number) for factors in self._factors)
        names = name, f"{name}_velocity"
        values, velocity = (step.in_turn(each).to(np.int32) for each in names)
        most = min(_LARGEST_VELOCITY, np.iinfo(step.state[names[1]].dtype).max)
        velocity = (velocity * self._momentum // 2**_MOMENTUM_BITS + direction).clip(-most, most)
        change = velocity * size
        if (coarse := self._learners[name].coarse) is not None:
            change += values // 2**coarse * shrink
        return values - ((change + lift) // unit - lifted), velocity
