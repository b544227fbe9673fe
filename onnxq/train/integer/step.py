"""One training step as a standard ONNX model."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper

from onnxq.calibrate.samples import float_shapes
from onnxq.errors import InputError
from onnxq.graph.builder import Builder, tensor_info
from onnxq.graph.interface import Array, Feed, InputSpec
from onnxq.graph.program import Program
from onnxq.train.checkpoint import State
from onnxq.train.integer.layers import Centre
from onnxq.train.integer.loss import write_loss
from onnxq.train.integer.state import BIAS_BITS, RATE_FRACTION, RATES, WEIGHT_FRACTION, Frame
from onnxq.train.integer.tape import Tape, merged
from onnxq.train.integer.tensors import Graph, Tensor, largest_divisor
from onnxq.train.integer.values import STEP_BITS
from onnxq.train.objective import Objective

_MEAN = 2**8  # the mean magnitude of a gradient on its grid
_LARGEST_GRADIENT = 2**13
_LARGEST_VELOCITY = 2**18
_PEAK_BITS = 12  # of a gradient on its way there
_MOMENTUM_BITS = 12
_FRACTION = 28  # the bits that an update has below a parameter's last
_STRIDE_BITS = 11
_COARSE_BITS = 8  # those of a weight that its decay leaves out
_BIAS_SIZE = 2 ** (BIAS_BITS - 1)
_STEP_SIZE = 2 ** (STEP_BITS - 3)


def updated(tape: Tape, means: Mapping[str, Array]) -> dict[str, Tensor]:
    """The next value of each tensor that changes. `means` holds each layer's mean input."""
    following, limits = {"state.step": tape.stored("state.step") + 1}, tape.frame.limits()

    def learn(name: str, direction: Tensor, size: int, shift: Tensor | int = 0) -> Tensor:
        moved, following[f"{name}_velocity"] = _descend(tape, name, direction, size)
        following[name] = (moved - shift).clip(*(_as_stored(limit) for limit in limits[name]))
        return following[name]

    learn("state.grids.step", _clip_directions(tape), _STEP_SIZE)
    for key, layer in tape.frame.layers.items():
        weight, bias = f"{key}.weight", f"{key}.bias"
        if weight in tape.gradients:
            zeros = np.zeros((layer.groups, layer.columns, 1))
            centre = Centre(tape, key, layer, means.get(layer.name, zeros))
            size = max(round(np.abs(tape.state[weight]).mean()), 2**WEIGHT_FRACTION)
            direction = normalized(centre.gradient(), layer.weight.size)
            shift = centre.shift(learn(weight, direction, size))
            learn(bias, normalized(tape.gradients[bias], layer.channels), _BIAS_SIZE, shift)
    return following


def _as_stored(limit: Array | int) -> Array | int:
    return limit if isinstance(limit, int) else limit.reshape(len(limit), -1)


def normalized(gradient: Tensor, count: int) -> Tensor:
    """`count` sums of any size, as int32 on a grid where their mean magnitude is 256."""
    unit = (gradient.peak().bit_length() - _PEAK_BITS).power_of_two()
    codes = (gradient // unit).to(np.int32)
    width = largest_divisor(count, 2**_PEAK_BITS)
    total = abs(codes).reshape(-1, width).sum([1], width << _PEAK_BITS).sum()
    # The gain has 10 bits after the point, and times a code it stays within int32.
    gain = gradient.graph.constant(count * _MEAN * 2**10) // total.clip(count)
    return (codes * gain // 2**10).clip(-_LARGEST_GRADIENT, _LARGEST_GRADIENT)


def _clip_directions(tape: Tape) -> Tensor:
    """Each bound is a tensor of one value, so its normalized gradient is its sign."""
    zero, count = tape.graph.constant(0, np.int32), len(tape.frame.placement.quantizers)
    found = [tape.clip_gradients.get(number) for number in range(count)]
    sums = [(merged(parts).wide().values if parts else zero).reshape(1) for parts in found]
    return sums[0].op("Concat", *sums[1:], axis=0).clip(-1, 1) * _MEAN


def _descend(tape: Tape, name: str, direction: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """v ← m × v + direction, and x ← x − rate × (size × (1 − m) × v / 256 + decay × x)."""
    rate, momentum, decay = (
        tape.stored(f"state.{n}").clip(0, 2**RATE_FRACTION).to(np.int64) for n in RATES
    )
    whole = 2**_MOMENTUM_BITS
    momentum = (momentum // 2 ** (RATE_FRACTION - _MOMENTUM_BITS)).clip(0, whole - 1)
    kept = tape.stored(f"{name}_velocity") * momentum // whole
    velocity = (kept + direction).clip(-_LARGEST_VELOCITY, _LARGEST_VELOCITY)
    stride = rate * (whole - momentum) * size // (_MEAN * whole >> (_FRACTION - RATE_FRACTION))
    values, noise = tape.stored(name), tape.noise.scalar
    shrink = rate * decay // 2 ** (2 * RATE_FRACTION - _FRACTION - _COARSE_BITS)
    # Both factors keep their leading bits, so that their products fit int32.
    shift = (stride.op("Max", shrink // 4).bit_length() - _STRIDE_BITS).clip(0, _FRACTION)
    dropped, unit = shift.power_of_two(), (_FRACTION - shift).power_of_two()
    change = velocity * (stride // dropped).clip(0, 2**_STRIDE_BITS - 1)
    if name.endswith(".weight"):
        change += values // 2**_COARSE_BITS * ((shrink + noise % dropped) // dropped)
    lift = tape.graph.constant(2**30)  # above zero, division rounds down
    return values - ((change + (lift + noise % unit)) // unit - lift // unit), velocity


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
