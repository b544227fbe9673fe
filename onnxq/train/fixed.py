"""Training at fixed widths, in float arithmetic."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from onnxq.fit.codes import LayerForm
from onnxq.graph.interface import Array
from onnxq.graph.layers import find_layers
from onnxq.numerics.grid import Grid
from onnxq.numerics.lattice import Lattice
from onnxq.pipeline import Job, Quantization
from onnxq.scheme.encodings import Encodings
from onnxq.scheme.lowered import Lowered
from onnxq.scheme.placement import Placement, Site
from onnxq.train.checkpoint import State
from onnxq.train.descent import Rates, with_moments
from onnxq.train.headroom import roomy_grids
from onnxq.train.objective import Lesson, Objective
from onnxq.train.simulate import Blend, Setting
from onnxq.train.slopes import SlopeFinder
from onnxq.train.stored_model import StoredModel
from onnxq.train.student import RANGES, Learner, grown, learn
from onnxq.train.weights import Scale, lattice_of, measure_scales, real_bias

# The fit chose its codes to imitate the float model, so a few noisy steps must not undo them.
_IMITATING_LEEWAY = 0.5


@dataclass(frozen=True)
class Footing:
    """What a trainer's states count from."""

    model: StoredModel
    scales: Mapping[str, Scale]

    @classmethod
    def of(cls, job: Job, start: Quantization, objective: Objective) -> "Footing":
        encodings = replace(start.encodings, grids=roomy_grids(start, objective, job.scheme.steps))
        model = Quantization(start.lowered, start.placement, encodings)
        return cls(model, measure_scales(start.lowered, job.samples))


@dataclass(frozen=True)
class FixedTrainer:
    job: Job
    objective: Objective
    rates: Rates
    lowered: Lowered
    placement: Placement
    learners: Mapping[str, Learner]
    # What the state's gains and ranges are factors of.
    lattices: Mapping[str, Lattice]
    grids: Mapping[Site, Grid]
    first: State  # of the layers

    @classmethod
    def of(
        cls, job: Job, start: Quantization, objective: Objective, rates: Rates
    ) -> "FixedTrainer":
        """A trainer whose first state is the model `start`."""
        return cls.on(job, Footing.of(job, start, objective), objective, rates)

    @classmethod
    def on(cls, job: Job, footing: Footing, objective: Objective, rates: Rates) -> "FixedTrainer":
        start, scales = footing.model, footing.scales
        lowered, placement, encodings = start.lowered, start.placement, start.encodings
        layers, grids = find_layers(lowered.graph), encodings.grids
        learners, lattices = {}, {}
        first: dict[str, Array] = {}
        for name, fitted in encodings.layers.items():
            grid = encodings.input_grid(placement, name)
            form = LayerForm.of(layers[name], lowered, job.scheme, grid.step if grid else None)
            learners[name] = Learner.of(form, fitted, scales.get(name))
            lattices[name] = lattice_of(form, fitted)
            first |= learners[name].start(1.0 if objective.labelled else _IMITATING_LEEWAY)
        return cls(job, objective, rates, lowered, placement, learners, lattices, grids, first)

    @property
    def footing(self) -> Footing:
        """A trainer on it reads every state as this one does, but may begin with another."""
        layers = {
            name: replace(each.fitted, steps=self.lattices[name].steps.ravel(), bits=each.form.bits)
            for name, each in self.learners.items()
        }
        model = Quantization(self.lowered, self.placement, Encodings(dict(self.grids), layers))
        return Footing(model, {name: each.scale for name, each in self.learners.items()})

    @property
    def piece(self) -> int:
        return max(self.job.samples.counts)

    @cached_property
    def finder(self) -> SlopeFinder:
        like = self.setting(self.start())
        graph, samples = self.lowered.graph, self.job.samples
        return SlopeFinder(graph, self.placement, like, self.objective, samples)

    @property
    def lr(self) -> float:
        assert self.rates.lr is not None, "with_rate chooses one"
        return self.rates.lr

    @property
    def can_learn(self) -> bool:
        """Whether a gradient has reached any quantized weight."""
        return len(self.learners) > len(self.finder.blocked)

    def notes(self) -> list[str]:
        if not (blocked := self.finder.blocked):
            return []
        return [
            f"{len(blocked)} of {len(self.learners)} layers keep their fitted weights, since no "
            f"gradient passes {', '.join(sorted(set(blocked.values())))}."
        ]

    def start(self) -> State:
        return with_moments(self.first | {RANGES: np.zeros(len(self.grids), np.float32)})

    def step(self, state: State, lessons: Iterable[Lesson], pace: float) -> tuple[State, float]:
        setting = self.setting(state)
        slopes = self.finder.find(setting, lessons)
        layers = [(learner, self.lattices[name]) for name, learner in self.learners.items()]
        lr = pace * self.lr
        return learn(state, layers, [*self.grids], setting, slopes, self.rates, lr, {}), slopes.loss

    def quantization(self, state: State) -> Quantization:
        steps, ranges = self.job.scheme.steps, state[RANGES].tolist()
        grids = zip(self.grids.items(), ranges, strict=True)
        encodings = Encodings({site: grown(grid, by, steps) for (site, grid), by in grids}, {})
        for name, learner in self.learners.items():
            grid = encodings.input_grid(self.placement, name)
            form = replace(learner.form, input_step=grid.step if grid else None)
            encodings.layers[name] = learner.codes(state, form, self.lattices[name])
        return Quantization(self.lowered, self.placement, encodings)

    def first_model(self) -> Quantization:
        return self.quantization(self.start())

    def setting(self, state: State) -> Setting:
        """The real values of the very codes that would be written."""
        encodings = self.quantization(state).encodings
        weights, biases = {}, {}
        for name, encoded in encodings.layers.items():
            weights[name] = encoded.weight(self.learners[name].form.layer)
            grid = encodings.input_grid(self.placement, name)
            if self.learners[name].fitted.bias is not None:
                biases[name] = real_bias(encoded, grid.step if grid else None)
        return Setting(weights, biases, {site: Blend(g) for site, g in encodings.grids.items()})
