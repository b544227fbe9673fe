"""Adam in the eigenbases of a weight matrix's gradients, as in SOAP (Vyas et al. 2024).

A layer's inputs are correlated, and so are its outputs' gradients. Plain Adam then moves mostly
along a few steep directions. In these bases, every direction gets a step of its own size.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from onnxq.graph.interface import Array
from onnxq.train import TUNING
from onnxq.train.checkpoint import State

_CHANNELS, _COLUMNS = 1, 2  # the axes of rows
_LARGEST = 1e12  # so that a covariance stays finite


@dataclass(frozen=True)
class Eigenbases:
    """Of the rows that a state holds under `key`. Adam's moments are kept in these bases."""

    key: str
    sizes: dict[int, int]  # of the axes that are short enough to have one

    @classmethod
    def of(cls, key: str, rows: Array) -> Self:
        axes = (_CHANNELS, _COLUMNS) if len(rows) == 1 else ()
        return cls(key, {a: rows.shape[a] for a in axes if rows.shape[a] <= TUNING.largest_basis})

    def start(self) -> State:
        state = State()
        for axis, size in self.sizes.items():
            state[f"basis {axis} {self.key}"] = np.eye(size, dtype=np.float32)
            state[f"covariance {axis} {self.key}"] = np.zeros((size, size), np.float32)
        return state

    def entered(self, state: State, gradient: Array) -> Array:
        """The gradient in the bases. Changes `state`: they follow it, ever less often."""
        gradient, count = np.clip(gradient, -_LARGEST, _LARGEST, dtype=np.float32), state["count"]
        first, longest = TUNING.steps_between_bases
        due = count >= first and (count & (count - 1) == 0 or count % longest == 0)
        for axis in self.sizes:
            name, own = f"covariance {axis} {self.key}", np.moveaxis(gradient[0], axis - 1, 0)
            state[name] = np.float32(TUNING.covariance_decay) * state[name] + own @ own.T
            if due:
                self._renew(state, axis, np.linalg.eigh(state[name]).eigenvectors)
        for axis in self.sizes:
            gradient = _turned(gradient, state[f"basis {axis} {self.key}"], axis)
        return gradient

    def left(self, state: State, values: Array, power: int = 1) -> Array:
        """Back from the bases. Mean squares take a `power` of 2."""
        for axis in self.sizes:
            values = _turned(values, state[f"basis {axis} {self.key}"].T ** power, axis)
        return values

    def _renew(self, state: State, axis: int, basis: Array) -> None:
        change = state[f"basis {axis} {self.key}"].T @ basis
        state[f"basis {axis} {self.key}"] = np.ascontiguousarray(basis)
        for name, turn in ((f"mean {self.key}", change), (f"square {self.key}", change * change)):
            state[name] = _turned(state[name], turn, axis)


def _turned(rows: Array, basis: Array, axis: int) -> Array:
    return rows @ basis if axis == _COLUMNS else basis.T @ rows
