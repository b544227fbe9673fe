"""What every float trainer does to a model's layers and grids: read them off a state, and learn."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxq.fit.codes import LayerForm
from onnxq.graph.interface import Array
from onnxq.numerics.grid import Grid
from onnxq.numerics.lattice import Lattice
from onnxq.numerics.steps import StepForm
from onnxq.scheme.encodings import LayerCodes
from onnxq.scheme.placement import Site
from onnxq.train.checkpoint import State
from onnxq.train.descent import Rates, direction, observed
from onnxq.train.simulate import Setting
from onnxq.train.slopes import Slopes
from onnxq.train.weights import Numbers, Scale, encode, first_numbers, nearly, within_reach

RANGES = "ranges"  # in a state: the logarithm of the factor by which each site's range has grown
_WIDEST_LOG = 5.0  # of a gain or such a factor
# Gains and ranges are few and see every sample, so they take longer steps than weights. An offset
# moves all of a channel's outputs the same way, and takes shorter ones.
_GAIN_PACE, _OFFSET_PACE, _RANGE_PACE = 2.0, 0.7, 3.0


@dataclass(frozen=True)
class Learner:
    """One layer."""

    form: LayerForm
    fitted: LayerCodes
    scale: Scale

    @classmethod
    def of(cls, form: LayerForm, fitted: LayerCodes, scale: Scale | None) -> "Learner":
        """Only a layer that has a bias can be centred."""
        layer = form.layer
        if scale is None or fitted.bias is None:
            centre = np.zeros((layer.groups, layer.columns, 1), np.float32)
            scale = Scale(centre, np.zeros_like(layer.rows()[..., :1]))
        return cls(form, fitted, scale)

    @property
    def keys(self) -> list[str]:
        return [f"{part} {self.form.layer.name}" for part in ("latent", "gain", "offset")]

    def numbers(self, state: State) -> Numbers:
        return Numbers(*(state[key] for key in self.keys))

    def start(self, leeway: float) -> State:
        numbers = first_numbers(self.form, self.fitted, self.scale.centre, leeway)
        return dict(zip(self.keys, vars(numbers).values(), strict=True))

    def codes(self, state: State, form: LayerForm, lattice: Lattice) -> LayerCodes:
        biased = self.fitted.bias is not None
        return encode(form, lattice, self.numbers(state), self.scale.centre, biased)

    def centred(self, slopes: Slopes) -> tuple[Array, Array]:
        """The gradients of the real weights, as rows, and of the offset."""
        layer = self.form.layer
        rows = layer.rows(slopes.weights[layer.name])
        bias = slopes.biases.get(layer.name, np.zeros(layer.channels, np.float32))
        offset = bias.reshape(layer.groups, -1, 1)
        return rows - offset * self.scale.centre.mT, offset

    def gradients(self, setting: Setting, slopes: Slopes) -> dict[str, Array]:
        layer, tied = self.form.layer, self.form.rules.tied
        rows, offset = self.centred(slopes)
        gain = np.einsum("gcw,gcw->gc", rows, layer.rows(setting.weights[layer.name]))
        gain = np.repeat(gain.reshape(-1, tied).sum(1), tied).reshape(offset.shape)
        return dict(zip(self.keys, (rows, gain, offset), strict=True))

    def move(self, state: State, shares: Sequence[Array]) -> Numbers:
        """A weight's step is a share of its channel's RMS, and an offset's of its output's."""
        size = np.sqrt(np.square(self.numbers(state).latent).mean(-1, keepdims=True))
        latent, gain, offset = shares
        return Numbers(size * latent, _GAIN_PACE * gain, _OFFSET_PACE * self.scale.spread * offset)

    def moved(
        self,
        state: State,
        uphill: Callable[[str], Array],
        lattice: Lattice,
        lr: float,
        decay: float,
    ) -> State:
        old = self.numbers(state)
        move = self.move(state, [-lr * uphill(key) for key in self.keys])
        new = (
            within_reach(old.latent + move.latent, lattice),
            np.clip(old.gain + move.gain - lr * decay, -_WIDEST_LOG, _WIDEST_LOG),
            old.offset + move.offset,
        )
        return dict(zip(self.keys, new, strict=True))


def grown(grid: Grid, log_factor: float, form: StepForm) -> Grid:
    if not log_factor:
        return grid
    return replace(grid, step=float(form.snap(nearly(grid.step * np.exp(log_factor), form))))


def learn(
    state: State,
    learners: Sequence[tuple[Learner, Lattice]],
    sites: Sequence[Site],
    setting: Setting,
    slopes: Slopes,
    rates: Rates,
    lr: float,
    others: Mapping[str, Array],
) -> State:
    """One step for the layers and the ranges. The `others` gradients are only recorded."""
    # A weight that several layers share is stored once, and must stay the same in all.
    moving = [
        (learner, lattice)
        for learner, lattice in learners
        if learner.form.layer.name in slopes.weights and not learner.form.layer.shared
    ]
    gradients = {RANGES: np.array([slopes.log_steps.get(site, 0.0) for site in sites]), **others}
    for learner, _ in moving:
        gradients |= learner.gradients(setting, slopes)
    state = observed(state, gradients, rates.momentum)

    def uphill(key: str) -> Array:
        return direction(state, key, gradients[key], rates.momentum)

    for learner, lattice in moving:
        state |= learner.moved(state, uphill, lattice, lr, rates.weight_decay)
    if sites:
        ranges = state[RANGES] - _RANGE_PACE * lr * uphill(RANGES)
        state[RANGES] = np.clip(ranges, -_WIDEST_LOG, _WIDEST_LOG)
    return state
