"""The integer step, run by the training loop just as a device runs it."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from onnxq.errors import InputError
from onnxq.graph.interface import Array, Feed, InputSpec
from onnxq.job import Job
from onnxq.runtime.session import Session
from onnxq.spec.model import QuantizedModel
from onnxq.train.checkpoint import State
from onnxq.train.integer.state import RATE_FRACTION, RATES, Frame, model_state, quantization_of
from onnxq.train.integer.state_file import Recipe
from onnxq.train.integer.step import build_step, next_name
from onnxq.train.loop import TrainingRun
from onnxq.train.objective import Objective, TrainingBatch
from onnxq.train.parameters import Rates, Scale
from onnxq.train.qat import Footing, QatTrainer, with_rate

_BOLDNESS = 2.5  # the default learning rate, as a multiple of float training's


@dataclass(frozen=True)
class IntegerFooting(Footing):
    """With the first state, of which the step holds some numbers as constants."""

    at_rest: State  # without its velocities

    @classmethod
    def at(
        cls, model: QuantizedModel, scales: Mapping[str, Scale], state: State
    ) -> "IntegerFooting":
        return cls(model, scales, {n: v for n, v in state.items() if not n.endswith("_velocity")})

    @property
    def start(self) -> State:
        learning = (n for n in self.at_rest if n.endswith((".weight", ".bias", ".grids.step")))
        return self.at_rest | {f"{n}_velocity": np.zeros_like(self.at_rest[n]) for n in learning}


def first_footing(
    job: Job, start: QuantizedModel, course: TrainingRun, rates: Rates, recipe: Recipe | None = None
) -> IntegerFooting:
    footing = Footing.of(job, start, course.objective)
    if rates.lr is None:
        usual = with_rate(QatTrainer.on(job, footing, course.objective, rates), course).lr
        rates = replace(rates, lr=_BOLDNESS * usual)
    frame = Frame(start.lowered, start.placement, job.scheme)
    state = run_state(rates, course.seed) | model_state(frame, footing.model.encodings)
    state = recipe.sealed(state, frame) if recipe else state
    return IntegerFooting.at(footing.model, footing.scales, state)


def run_state(rates: Rates, seed: int) -> State:
    """The part of the state that steers a run. A rate above zero never rounds to zero."""
    given = zip(RATES, (rates.lr or 0, rates.momentum, rates.weight_decay), strict=True)
    state = {
        f"state.{name}": np.array(math.ceil(rate * 2**RATE_FRACTION), np.int32)
        for name, rate in given
    }
    return state | {
        "state.seed": np.array(seed % 2**63, np.int64),
        "state.step": np.array(0, np.int64),
    }


class IntegerTrainer:
    def __init__(self, job: Job, footing: IntegerFooting, objective: Objective) -> None:
        self._frame = Frame(footing.model.lowered, footing.model.placement, job.scheme)
        self._start, self._objective = footing.start, objective
        means = {name: scale.centre for name, scale in footing.scales.items()}
        self.model = build_step(self._frame, self._start, job.example, objective, means)
        self.piece = max(job.samples.counts)
        self._session = Session(self.model.program, arena=True)

    def start(self) -> State:
        return self._start

    def step(
        self, state: State, batches: Iterable[TrainingBatch], lr_factor: float
    ) -> tuple[State, float]:
        rate = state["state.learning_rate"]
        paced = {"state.learning_rate": np.array(round(int(rate) * lr_factor), np.int32)}
        results = self._session.run(self._feed(list(batches)) | state | paced)
        following = {name: results[next_name(name)] for name in state}
        return following | {"state.learning_rate": rate}, float(results["loss"])

    def quantization(self, state: State) -> QuantizedModel:
        return quantization_of(self._frame, state)

    def _feed(self, batches: list[TrainingBatch]) -> Feed:
        """One batch, without the rows that filled a fixed batch size."""
        feed = {
            spec.name: _joined(spec, [x.feed[spec.name][: x.count] for x in batches])
            for spec in self.model.inputs
        }
        for spec, output in zip(self.model.targets, self._objective.outputs, strict=True):
            parts = [np.asarray(x.expected.get(output, x.labels), spec.dtype) for x in batches]
            feed[spec.name] = np.concatenate(parts).reshape(-1, *_sample_shape(spec))
        return feed


def _joined(spec: InputSpec, parts: list[Array]) -> Array:
    if other := next((p.shape[1:] for p in parts if p.shape[1:] != _sample_shape(spec)), None):
        raise InputError(
            f"Integer training needs samples of one shape, and {spec.name!r} has both "
            f"{_sample_shape(spec)} and {other}. Resize them, or use finetune without --integer."
        )
    return np.concatenate(parts)


def _sample_shape(spec: InputSpec) -> tuple[int, ...]:
    return tuple(size for size in (spec.shape or ())[1:] if isinstance(size, int))
