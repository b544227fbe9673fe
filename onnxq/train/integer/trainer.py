"""The integer step, run by the training loop just as a device runs it."""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from onnxq.errors import InputError
from onnxq.graph.interface import Array, Feed, InputSpec
from onnxq.graph.layers import StoredOperand, find_layers
from onnxq.job import Job
from onnxq.options.commands import TrainingOptions
from onnxq.runtime.session import Session
from onnxq.spec.model import QuantizedModel
from onnxq.spec.plan import Choices, PerWeight
from onnxq.train.checkpoint import State
from onnxq.train.integer.builder import refusal
from onnxq.train.integer.fixed_point import TUNING
from onnxq.train.integer.state import RATE_FRACTION, RATES, Structure, model_of_state, model_state
from onnxq.train.integer.state_file import Recipe
from onnxq.train.integer.step import build_step, next_name
from onnxq.train.loop import TrainingRun
from onnxq.train.objective import TrainingBatch
from onnxq.train.qat import StartingPoint, measure_lr, starting_point


def check_layers(job: Job, choices: Choices) -> None:
    """Refuse the layers that cannot be trained in integers."""
    for name, layer in find_layers(job.graph).items():
        if isinstance(layer, StoredOperand):  # a stored constant, which does not train
            continue
        entry = choices.plan[name]
        if not entry.integer:
            raise refusal(layer.node, choices.reasons.get(name, "the plan leaves it in float"))
        if layer.op == "ConvTranspose":
            raise refusal(layer.node)
        if layer.batched:
            raise refusal(layer.node, "its weight is a stack of matrices")
        if isinstance(entry.weight_bits, PerWeight):
            raise refusal(layer.node, "the plan mixes two widths within its channels")


def integer_start(
    run: TrainingRun, fitted: QuantizedModel, recipe: Recipe | None = None
) -> StartingPoint:
    """With the first state, of which the step holds some numbers as constants."""
    start = starting_point(run, fitted)
    lr = run.options.lr or TUNING.rate_factor * measure_lr(run, start)
    structure = Structure(fitted.lowered, fitted.placement, run.job.scheme)
    state = run_state(run.options, lr) | model_state(structure, start.model.encodings)
    return replace(start, state=recipe.with_header(state, structure) if recipe else state)


def run_state(options: TrainingOptions, lr: float) -> State:
    """The part of the state that steers a run. A rate above zero never rounds to zero."""
    given = zip(RATES, (lr, options.momentum, options.weight_decay), strict=True)
    state = {
        f"state.{name}": np.array(math.ceil(rate * 2**RATE_FRACTION), np.int32)
        for name, rate in given
    }
    return state | {
        "state.seed": np.array(options.seed % 2**63, np.int64),
        "state.step": np.array(0, np.int64),
    }


class IntegerTrainer:
    def __init__(self, run: TrainingRun, origin: StartingPoint) -> None:
        self._structure = Structure(origin.model.lowered, origin.model.placement, run.job.scheme)
        self._start, self._objective = origin.state, run.objective
        self.lr = int(origin.state["state.learning_rate"]) / 2**RATE_FRACTION
        means = {name: stats.input_mean for name, stats in origin.stats.items()}
        self.model = build_step(self._structure, self._start, run.job.example, run.objective, means)
        self._session = Session(self.model.program, arena=True)

    def start(self) -> State:
        return self._start

    def step(
        self, state: State, batches: Iterable[TrainingBatch], lr_factor: float
    ) -> tuple[State, float]:
        rate = state["state.learning_rate"]
        scheduled = {"state.learning_rate": np.array(round(int(rate) * lr_factor), np.int32)}
        results = self._session.run(self._feed(list(batches)) | state | scheduled)
        following = {name: results[next_name(name)] for name in state}
        return following | {"state.learning_rate": rate}, float(results["loss"])

    def model_of(self, state: State) -> QuantizedModel:
        return model_of_state(self._structure, state)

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
