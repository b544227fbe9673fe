"""One training step as a standard ONNX model."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from onnxq.autodiff.tensor import Tensor, concat
from onnxq.calibrate.samples import float_shapes
from onnxq.errors import InputError
from onnxq.graph.builder import tensor_info
from onnxq.graph.interface import Array, Feed, InputSpec
from onnxq.graph.program import Program
from onnxq.train.checkpoint import State
from onnxq.train.integer.builder import StepBuilder
from onnxq.train.integer.fixed_point import (
    SCALE_BITS,
    absolute_maximum,
    bit_length,
    largest_divisor,
    power_of_two,
)
from onnxq.train.integer.gradients import merged
from onnxq.train.integer.layers import LayerState
from onnxq.train.integer.loss import write_loss
from onnxq.train.integer.state import (
    BIAS_BITS,
    MULTIPLIERS,
    RATE_FRACTION,
    RATES,
    WEIGHT_FRACTION,
    Structure,
)
from onnxq.train.objective import Objective

STEP_NAME = "training step"
LARGEST_BATCH = 4096  # up to which no sum can overflow

_MEAN = 2**8  # the mean magnitude of a normalized gradient
_LARGEST_GRADIENT = 2**13
_LARGEST_VELOCITY = 2**18
_PEAK_BITS = 12  # of a gradient on its way there
_MOMENTUM_BITS = 12
_FRACTION = 28  # the bits that an update has below a parameter's last
_STRIDE_BITS = 11
_COARSE_BITS = 8  # those of a weight that its decay leaves out
_BIAS_SIZE = 2 ** (BIAS_BITS - 1)
_MULTIPLIER_SIZE = 2 ** (SCALE_BITS - 3)


@dataclass(frozen=True)
class StepModel:
    program: Program
    inputs: list[InputSpec]  # the model's own
    targets: list[InputSpec]


def next_name(name: str) -> str:
    return "next." + name.removeprefix("state.")


def build_step(
    structure: Structure,
    state: State,
    example: Feed,
    objective: Objective,
    means: Mapping[str, Array],
) -> StepModel:
    """For samples of the example's shape, in batches of any size."""
    graph = structure.lowered.graph
    inputs = [_sampled_input(tensor.name, example) for tensor in graph.inputs]
    step = StepBuilder(structure, state, inputs, float_shapes(graph, example))
    loss, targets = write_loss(step, objective)
    step.write_backward()
    following = _updated(step, means)
    declared = [tensor_info(spec.name, spec.dtype, spec.shape) for spec in inputs + targets]
    outputs = [tensor_info(step.op("Identity", loss.name, out="loss"), np.float32, [])]
    for name, values in state.items():
        made = following[name].name if name in following else name
        step.op("Reshape", made, np.array(values.shape, np.int64), out=next_name(name))
        declared.append(tensor_info(name, values.dtype, values.shape))
        outputs.append(tensor_info(next_name(name), values.dtype, values.shape))
    program = step.finish(declared, outputs)
    program.proto.graph.name, program.proto.producer_name = STEP_NAME, "onnxq"
    return StepModel(program, inputs, targets)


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


def _updated(step: StepBuilder, means: Mapping[str, Array]) -> dict[str, Tensor]:
    """The next value of each tensor that changes. `means` holds each layer's mean input."""
    following, limits = {"state.step": step.stored("state.step") + 1}, step.structure.limits()

    def learn(name: str, direction: Tensor, size: int, shift: Tensor | int = 0) -> Tensor:
        moved, following[f"{name}_velocity"] = _descend(step, name, direction, size)
        following[name] = (moved - shift).clip(*(_as_stored(limit) for limit in limits[name]))
        return following[name]

    learn(MULTIPLIERS, _clip_directions(step), _MULTIPLIER_SIZE)
    for key, layer in step.structure.layers.items():
        weight, bias = f"{key}.weight", f"{key}.bias"
        if weight in step.gradients:
            own = LayerState(step, key, layer)
            mean = means.get(layer.name, np.zeros((layer.groups, layer.columns, 1)))
            size = max(round(np.abs(step.state[weight]).mean()), 2**WEIGHT_FRACTION)
            direction = normalized(own.centred_gradient(mean), layer.weight.size)
            shift = own.output_shift(mean, learn(weight, direction, size))
            learn(bias, normalized(step.gradients[bias], layer.channels), _BIAS_SIZE, shift)
    return following


def _as_stored(limit: Array | int) -> Array | int:
    return limit if isinstance(limit, int) else limit.reshape(len(limit), -1)


def normalized(gradient: Tensor, count: int) -> Tensor:
    """`count` sums of any size, as int32 with a mean magnitude of 256."""
    unit = power_of_two(bit_length(absolute_maximum(gradient)) - _PEAK_BITS)
    values = (gradient // unit).to(np.int32)
    width = largest_divisor(count, 2**_PEAK_BITS)
    total = abs(values).reshape(-1, width).sum([1], width << _PEAK_BITS).sum()
    # The factor has 10 bits after the point, and times a value it stays within int32.
    factor = gradient.constant(count * _MEAN * 2**10) // total.clip(count)
    return (values * factor // 2**10).clip(-_LARGEST_GRADIENT, _LARGEST_GRADIENT)


def _clip_directions(step: StepBuilder) -> Tensor:
    """Each bound is a tensor of one value, so its normalized gradient is its sign."""
    zero, count = step.batch.constant(0, np.int32), len(step.placement.quantizers)
    found = [step.clip_gradients.get(number) for number in range(count)]
    sums = [(merged(parts).wide().values if parts else zero).reshape(1) for parts in found]
    return concat(sums, 0).clip(-1, 1) * _MEAN


def _descend(step: StepBuilder, name: str, direction: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """v ← m × v + direction, and x ← x − rate × (size × (1 − m) × v / 256 + decay × x)."""
    rate, momentum, decay = (
        step.stored(f"state.{n}").clip(0, 2**RATE_FRACTION).to(np.int64) for n in RATES
    )
    whole = 2**_MOMENTUM_BITS
    momentum = (momentum // 2 ** (RATE_FRACTION - _MOMENTUM_BITS)).clip(0, whole - 1)
    kept = step.stored(f"{name}_velocity") * momentum // whole
    velocity = (kept + direction).clip(-_LARGEST_VELOCITY, _LARGEST_VELOCITY)
    stride = rate * (whole - momentum) * size // (_MEAN * whole >> (_FRACTION - RATE_FRACTION))
    values, noise = step.stored(name), step.noise.scalar
    shrink = rate * decay // 2 ** (2 * RATE_FRACTION - _FRACTION - _COARSE_BITS)
    # Both factors keep their leading bits, so that their products fit int32.
    shift = (bit_length(stride.op("Max", shrink // 4)) - _STRIDE_BITS).clip(0, _FRACTION)
    dropped, unit = power_of_two(shift), power_of_two(_FRACTION - shift)
    change = velocity * (stride // dropped).clip(0, 2**_STRIDE_BITS - 1)
    if name.endswith(".weight"):
        change += values // 2**_COARSE_BITS * ((shrink + noise % dropped) // dropped)
    lift = step.batch.constant(2**30)  # above zero, division rounds down
    return values - ((change + (lift + noise % unit)) // unit - lift // unit), velocity
