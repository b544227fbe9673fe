"""One training step as a standard ONNX model."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper

from onnxq.errors import InputError
from onnxq.fit.samples import float_shapes
from onnxq.graph.builder import Builder, tensor_info
from onnxq.graph.interface import Array, Feed, InputSpec
from onnxq.graph.program import Program
from onnxq.train.checkpoint import State
from onnxq.train.integer.loss import write_loss
from onnxq.train.integer.state import Frame
from onnxq.train.integer.tape import Tape
from onnxq.train.integer.tensors import Graph, Tensor
from onnxq.train.integer.update import updated
from onnxq.train.objective import Objective

STEP_NAME = "training step"
_OPSET = 18  # the first with BitwiseXor


@dataclass(frozen=True)
class StepModel:
    program: Program
    inputs: list[InputSpec]  # the model's own
    targets: list[InputSpec]


def next_name(name: str) -> str:
    return "next." + name.removeprefix("state.")


def build_step(
    frame: Frame, state: State, example: Feed, objective: Objective, means: Mapping[str, Array]
) -> StepModel:
    """For samples of the example's shape, in batches of any size."""
    tape, inputs = start_tape(frame, state, example)
    loss = write_loss(tape, objective)
    tape.run_backward()
    builder, following = tape.graph.builder, updated(tape, means)
    builder.op("Identity", loss.mean.name, out="loss")
    for name, values in state.items():
        made = following[name].name if name in following else name
        builder.op("Reshape", made, np.array(values.shape, np.int64), out=next_name(name))
    declared = [tensor_info(spec.name, spec.dtype, spec.shape) for spec in inputs + loss.targets]
    outputs = _described({next_name(name): values for name, values in state.items()})
    program = builder.finish(
        declared + _described(state), [tensor_info("loss", np.float32, []), *outputs]
    )
    program.proto.graph.name, program.proto.producer_name = STEP_NAME, "onnxq"
    return StepModel(program, inputs, loss.targets)


def start_tape(frame: Frame, state: State, example: Feed) -> tuple[Tape, list[InputSpec]]:
    model = frame.lowered.graph
    inputs = [_sampled_input(tensor.name, example) for tensor in model.inputs]
    opset = helper.make_opsetid("", max(model.opset, _OPSET))
    graph = Graph(Builder([opset], [spec.name for spec in inputs]))
    floats = {spec.name: Tensor(graph, spec.name, np.dtype(spec.dtype)) for spec in inputs}
    batch = graph.op("Shape", np.int64, inputs[0].name, end=1)
    tape = Tape(graph, frame, state, float_shapes(model, example), batch)
    tape.floats |= floats
    return tape, inputs


def _sampled_input(name: str, example: Feed) -> InputSpec:
    if name in ("labels", "loss") or name.startswith(("labels.", "state.", "next.")):
        raise InputError(
            f"The training step needs the name of the input {name!r}. Rename that input."
        )
    value = example.get(name)
    if not isinstance(value, np.ndarray) or not value.ndim:
        raise InputError(
            f"The input {name!r} has no first axis of samples, which integer training needs. "
            "Use finetune without --integer."
        )
    return InputSpec(name, value.dtype, ("batch", *value.shape[1:]))


def _described(tensors: Mapping[str, Array]) -> list[onnx.ValueInfoProto]:
    return [tensor_info(name, values.dtype, values.shape) for name, values in tensors.items()]
