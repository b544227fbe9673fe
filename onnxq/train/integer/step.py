"""One training step as a standard ONNX model, and the trainer that runs it as a device does."""

import copy
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from onnx import numpy_helper

from onnxq.calibrate.samples import float_shapes
from onnxq.data.labels import IGNORED
from onnxq.errors import InputError
from onnxq.graph.builder import tensor_info
from onnxq.graph.edit import value_readers
from onnxq.graph.interface import Array, Feed, input_specs
from onnxq.graph.layers import StoredOperand, find_layers
from onnxq.graph.program import Program
from onnxq.job import Job
from onnxq.options.commands import TrainingOptions
from onnxq.runtime.session import Session
from onnxq.spec.model import QuantizedModel
from onnxq.spec.plan import PerWeight
from onnxq.train.checkpoint import State
from onnxq.train.ending import head_of
from onnxq.train.integer.builder import StepBuilder, refusal
from onnxq.train.integer.fixed_point import TUNING
from onnxq.train.integer.loss import write_loss
from onnxq.train.integer.state import (
    RATE_FRACTION,
    RATES,
    Structure,
    model_of_state,
    model_state,
)
from onnxq.train.integer.state_file import STEP_NAME, Recipe, export_step
from onnxq.train.integer.update import layer_paces
from onnxq.train.loop import TrainingRun
from onnxq.train.objective import TrainingBatch
from onnxq.train.qat import QatTrainer, StartingPoint, measure_lr, starting_point
from onnxq.verify.fidelity import real_rows

LARGEST_BATCH = 4096  # up to which no sum can overflow


def check_layers(job: Job) -> None:
    """Refuse the layers that cannot be trained in integers."""
    for name, layer in find_layers(job.graph).items():
        if isinstance(layer, StoredOperand):  # a stored constant, which does not train
            continue
        entry = job.choices.plan[name]
        if not entry.integer:
            raise refusal(layer.node, job.choices.reasons.get(name, "the plan leaves it in float"))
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
    in_float = QatTrainer(run, start, lr)
    begun = in_float.model_of(in_float.start())
    structure = Structure(fitted.lowered, fitted.placement, run.job.scheme)
    own = model_state(
        structure, begun.encodings, run.trains, _is_lean(run), _head_units(run, structure)
    )
    state = run_state(run.options, lr) | own
    return replace(start, state=recipe.with_header(state, structure) if recipe else state)


def _is_lean(run: TrainingRun) -> bool:
    """Weights that move in whole steps add noise, which classes bear far better than values do."""
    asked = getattr(run.options, "state_size", "full")
    suits = run.trains.layers is not None and run.objective.loss == "cross-entropy"
    return suits if asked == "auto" else asked == "lean"


def _head_units(run: TrainingRun, structure: Structure) -> dict[str, Array]:
    """Channels in far different units could share neither a gradient's 8 bits nor a step's size."""
    found, graph = {}, structure.lowered.graph
    for output, emphasis in run.objective.emphasis.items():
        head, tensor = head_of(graph, output), graph.tensors()[output]
        if not (head and head.direct and head.private) or value_readers(tensor):
            continue
        made = [head.layer.output, *(node.outputs[0] for node in head.between)]
        wide = not any(each.name in structure.placement.quantized for each in made)
        if wide and emphasis.shape == (head.layer.channels,):
            found[head.layer.name] = np.exp2(np.rint(np.log2(emphasis.min() / emphasis) / 2))
    return found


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
        self._start, self._example = origin.state, run.job.example
        self._outputs, self._held = run.objective.outputs, run.objective.held
        self.lr = int(origin.state["state.learning_rate"]) / 2**RATE_FRACTION
        means = {name: stats.input_mean for name, stats in origin.stats.items()}
        self.program = build_step(run, self._structure, self._start, means)
        self._inputs = input_specs(self.program.proto)  # the model's, the targets, and the state

    @cached_property
    def _session(self) -> Session:
        return Session(self.program, arena=True)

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

    def export(self, state: State, folder: Path) -> list[str]:
        """Write the step and this state, and give the notes. A device may lack held outputs."""
        proto, last = (
            copy.deepcopy(self.program.proto),
            len(self._structure.lowered.graph.inputs) + len(self._outputs),
        )
        optional = self._inputs[last - len(self._held) : last]
        for spec in optional:
            ignored = np.full(
                [n if isinstance(n, int) else 1 for n in spec.shape or ()], IGNORED, np.float32
            )
            proto.graph.initializer.append(numpy_helper.from_array(ignored, spec.name))
        export_step(Program(proto, self.program.weights), state, folder)
        notes = [f"Wrote the training step and its state to {folder}."]
        return notes + [
            f"The step holds {output!r} only if {spec.name} gives it the float model's values."
            for output, spec in zip(self._held, optional, strict=True)
        ]

    def _feed(self, batches: list[TrainingBatch]) -> Feed:
        """One batch, without the rows that filled a fixed batch size."""
        feed = {}
        for name in (tensor.name for tensor in self._structure.lowered.graph.inputs):
            parts, shape = [x.feed[name][: x.count] for x in batches], self._example[name].shape[1:]
            if other := next((p.shape[1:] for p in parts if p.shape[1:] != shape), None):
                raise InputError(
                    f"Integer training needs samples of one shape, and {name!r} has both "
                    f"{shape} and {other}. Resize them, or use finetune without --integer."
                )
            feed[name] = np.concatenate(parts)
        for output, spec in zip(self._outputs, self._inputs[len(feed) :], strict=False):
            parts = [real_rows(x.expected.get(output, x.labels), x) for x in batches]
            sizes = [size if isinstance(size, int) else -1 for size in spec.shape or ()]
            feed[spec.name] = np.concatenate(parts, axis=None).astype(spec.dtype).reshape(sizes)
        return feed


def next_name(name: str) -> str:
    return "next." + name.removeprefix("state.")


def build_step(
    run: TrainingRun, structure: Structure, state: State, means: Mapping[str, Array]
) -> Program:
    """For samples of the shape of the job's example, in batches of any size."""
    graph, example = structure.lowered.graph, run.job.example
    inputs = {t.name: _checked_input(t.name, example.get(t.name)) for t in graph.inputs}
    shapes, paces = float_shapes(graph, example), layer_paces(run, structure, state)
    step = StepBuilder(structure, state, inputs, shapes, run.trains, means, paces)
    loss = write_loss(step, run.objective)
    step.write_backward()
    outputs = [tensor_info(step.op("Identity", loss.name, out="loss"), np.float32, [])]
    for name, values in state.items():
        made = step.following[name].name if name in step.following else name
        # What is only handed on is copied last, when little else is held.
        shape = np.array(values.shape, np.int64)
        late = name not in step.following and values.ndim
        step.op(
            "Reshape", made, (step.awaited() + shape).name if late else shape, out=next_name(name)
        )
        step.inputs.append(tensor_info(name, values.dtype, values.shape))
        outputs.append(tensor_info(next_name(name), values.dtype, values.shape))
    program = step.finish(step.inputs, outputs)
    program.proto.graph.name, program.proto.producer_name = STEP_NAME, "onnxq"
    return program


def _checked_input(name: str, value: Any) -> Array:
    if name in ("labels", "loss") or name.startswith(("labels.", "state.", "next.")):
        raise InputError(
            f"The training step needs the name of the input {name!r}. Rename that input."
        )
    if not isinstance(value, np.ndarray) or not value.ndim:
        raise InputError(
            f"The input {name!r} has no first axis of samples, which integer training needs. "
            "Use finetune without --integer."
        )
    return value
