"""Quasi-hyperbolic Adam (Ma and Yarats 2019), on the arrays of a state."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from onnxq.graph.interface import Array
from onnxq.train.checkpoint import State

# Runs are short, and after drift the gradient changes fast. So its size is soon forgotten, and a
# share of each step follows the newest gradient, where momentum alone would lag and overshoot.
_SQUARE_MEMORY, _NEWEST_SHARE = 0.95, 0.3
# Gradients this far below the others in their array are noise, and get no full step.
_NEGLIGIBLE = 1e-3
_TINY = 1e-30


@dataclass(frozen=True)
class Rates:
    lr: float | None  # None leaves it to the trainer
    momentum: float
    weight_decay: float


def with_moments(values: State) -> State:
    """The values, and for each the running means of its gradient and of that squared."""
    zeros = {
        f"{kind} {name}": np.zeros(array.shape, np.float32)
        for kind in ("mean", "square")
        for name, array in values.items()
    }
    return values | zeros | {"count": np.zeros((), np.int64)}


def observed(state: State, gradients: Mapping[str, Array], momentum: float) -> State:
    """The state, with one more step's gradients in its running means."""
    new = state | {"count": np.array(state["count"] + 1)}
    for name, gradient in gradients.items():
        mean, square = f"mean {name}", f"square {name}"
        gradient = _squarable(gradient)
        new[mean] = state[mean] + (1 - momentum) * (gradient - state[mean])
        new[square] = state[square] + (1 - _SQUARE_MEMORY) * (gradient * gradient - state[square])
    return new


def moments(state: State, name: str, momentum: float) -> tuple[Array, Array]:
    """The gradient's recent mean and root mean square."""
    count = int(state["count"])
    mean = state[f"mean {name}"] / (1 - momentum**count)
    return mean, np.sqrt(state[f"square {name}"] / (1 - _SQUARE_MEMORY**count))


def direction(state: State, name: str, gradient: Array, momentum: float) -> Array:
    """Uphill, with values of about 1 where the gradient is steady. `state` has observed it."""
    mean, size = moments(state, name, momentum)
    mean += _NEWEST_SHARE * (_squarable(gradient) - mean)
    return mean / (size + (_NEGLIGIBLE * size.mean() + _TINY))


def _squarable(gradient: Array) -> Array:
    return np.clip(gradient, -1e18, 1e18).astype(np.float32, copy=False)
