"""The loss and its gradient, from tables of integers."""

import math

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.autodiff.tensor import Shape, Tensor, concat
from onnxq.data.labels import IGNORED
from onnxq.errors import InputError
from onnxq.graph.edit import producer
from onnxq.graph.interface import Array
from onnxq.graph.ops import op_of
from onnxq.train.ending import head_of
from onnxq.train.integer.builder import StepBuilder, refusal
from onnxq.train.integer.fixed_point import Activation, block_point, in_units, power_of_two, widened
from onnxq.train.integer.gradients import Gradient
from onnxq.train.integer.ops import write_forward
from onnxq.train.integer.state import channel_units
from onnxq.train.objective import Objective

_LOGIT_BITS = 8  # after the point
_ONE_BITS = 20  # a probability or a logarithm counts in 2^-20
_LOG_BITS = 12  # the leading bits of a number that choose its logarithm
_ERROR_BITS = 11  # of an output's root mean square
_LARGEST_ERROR = 2**15
_WEIGHT_BITS = 15  # of the factors on a channel's errors
_SHARE_BITS = 24

# exp(−d / 256), as far as it rounds to more than zero
_EXP = np.rint(2**_ONE_BITS * np.exp(-np.arange(15 << _LOGIT_BITS) / 2**_LOGIT_BITS))
# log(1 + i / 4096)
_LOG = np.rint(2**_ONE_BITS * np.log1p(np.arange(2**_LOG_BITS + 1) / 2**_LOG_BITS))


def write_loss(step: StepBuilder, objective: Objective) -> Tensor:
    """Run the model forward, and send the loss's gradient to its outputs. Returns the mean loss."""
    tensors = step.structure.lowered.graph.tensors()
    outputs = [tensors[name] for name in objective.outputs]
    if strange := [t.name for t in outputs if t.name not in step.shapes]:
        raise InputError(f"Integer training needs float32 outputs, and {strange[0]!r} is not one.")
    ends = [_logits(step, outputs[0], objective) if objective.classes else outputs[0], *outputs[1:]]
    write_forward(step, ends)
    terms, share = [], None  # of the labels that count
    for number, (output, end) in enumerate(zip(outputs, ends, strict=True)):
        if end.name not in step.activations:
            raise InputError(
                f"No layer leads to the output {output.name!r}, so it cannot be learned."
            )
        shape, name = step.shape(output), f"labels.{number}" if number else "labels"
        classes = None if number else objective.classes
        if objective.labelled and classes and classes.axis:
            rest = tuple(np.delete(shape, classes.axis - 1).tolist()) if shape else ()
            rest = shape if classes.binary else rest
            target = step.input(name, np.int64, rest if math.prod(rest) > 1 else ())
        else:
            target = step.input(name, np.float32, shape)
        if classes:
            terms.append(_divergence(step, step.activations[end.name], shape, target, objective))
        if output.name in objective.powers:
            terms.append(_squared_error(step, output, end, target, objective, share))
        if objective.labelled and not number:
            counted = (~target.equals(IGNORED)).sum()
            share = counted * 2**_SHARE_BITS // target.op("Size", dtype=np.int64)
    total = sum(terms[1:], terms[0]) / step.batch.reshape()
    return total if share is None else total * 2.0**_SHARE_BITS / share.clip(1)


def _logits(step: StepBuilder, output: gs.Tensor, objective: Objective) -> gs.Tensor:
    """The scores before any Softmax or Sigmoid at the model's end."""
    assert objective.classes and objective.classes.axis
    binary, node = objective.classes.binary, producer(output)
    one_row = binary or max(step.shape(output)) == math.prod(step.shape(output))
    while one_row and node is not None and op_of(node).reshapes:
        node = producer(node.inputs[0])
    if binary and node is not None and node.op == "Sigmoid":
        return node.inputs[0]
    if not binary and node is not None and op_of(node).softmax:
        shape, axis = step.shapes[node.inputs[0].name], node.attrs.get("axis", -1)
        if axis % len(shape) == objective.classes.axis or (one_row and shape[axis] > 1):
            return node.inputs[0]
    if node is not None and objective.classes.probabilities:
        raise refusal(
            node, "it gives probabilities, and is no Sigmoid, or Softmax over the classes"
        )
    return output


def _divergence(
    step: StepBuilder, scores: Activation, shape: Shape, target: Tensor, objective: Objective
) -> Tensor:
    """Σ t·(log t − log p) over the samples. For a label's t, that is the cross-entropy."""
    assert objective.classes and objective.classes.axis
    axis, one = objective.classes.axis, 2**_ONE_BITS
    binary = objective.classes.binary
    if binary:
        rows = (math.prod(shape), 2, 1)
    else:
        rows = (math.prod(shape[: axis - 1]), shape[axis - 1], math.prod(shape[axis:]))

    def by_class(values: Tensor, total: int | None = None) -> Tensor:
        """A lone score stands against a logit of 0, or against the rest of the `total`."""
        if binary:
            ones = values.reshape(-1, 1)
            values = concat([total - ones if total else ones * 0, ones], 1)
        return values.reshape(-1, *rows)

    got, surprise = softmax(by_class(widened([scores], scores.shape, -_LOGIT_BITS).centred()))
    if objective.labelled:
        hot = _one_hot(target.reshape(-1, rows[0], 1, rows[2]), rows[1])
        got, wanted = got * hot.sum([2]), hot * one
    elif objective.classes.probabilities:
        wanted = by_class(in_units(target, -_ONE_BITS).to(np.int64).clip(0, one), one)
        surprise += logarithm(wanted.clip(1, one))
    else:
        wanted, own = softmax(by_class(in_units(target, -_LOGIT_BITS).to(np.int64)))
        surprise -= own
    places, errors = rows[0] * rows[2], (got - wanted).to(np.int32)
    errors = (errors.take(1, axis=2) if binary else errors).reshape(-1, *scores.shape)
    step.send(scores, Gradient(errors, errors.constant(-_ONE_BITS), one).times(1 / places))
    row_losses = (wanted * surprise.clip(-(2**30), 2**30)).sum([2]) // one
    return row_losses.sum().to(np.float32) * (1 / one / places)


def _one_hot(labels: Tensor, classes: int) -> Tensor:
    """None for an ignored label. Any other that is no class makes the run fail."""
    every, counted = labels.constant(np.arange(classes)), (~labels.equals(IGNORED)).to(np.int64)
    checked = every.take((abs(labels) + (labels < 0).to(np.int64) * classes) * counted)
    return checked.equals(every.reshape(-1, 1)).to(np.int64) * counted


def softmax(logits: Tensor) -> tuple[Tensor, Tensor]:
    """p and −log p along axis 2."""
    gaps = logits.reduce("Max", [2]) - logits
    weights = logits.constant(_EXP).take(gaps.clip(0, len(_EXP) - 1))
    total = weights.sum([2])
    surprise = gaps * 2 ** (_ONE_BITS - _LOGIT_BITS) + logarithm(total)
    return (weights * 2**_ONE_BITS + total // 2) // total, surprise


def logarithm(values: Tensor) -> Tensor:
    """Of positive numbers below 2^48, which like the result count in 2^-20."""
    exponent = values * 0
    for stride in (32, 16, 8, 4, 2, 1):
        exponent += (values >= power_of_two(exponent + stride)).to(np.int64) * stride
    leading = (values * 2 ** (_LOG_BITS + 1) // power_of_two(exponent) + 1) // 2 - 2**_LOG_BITS
    return values.constant(_LOG).take(leading) + (exponent - _ONE_BITS) * int(_LOG[-1])


def _squared_error(
    step: StepBuilder,
    output: gs.Tensor,
    end: gs.Tensor,
    target: Tensor,
    objective: Objective,
    share: Tensor | None,
) -> Tensor:
    """Weighted as in float, and summed over the samples. A held output counts for this `share`."""
    value, units = step.activations[end.name], _channel_units(step, output)
    weights = objective.emphasis.get(output.name, 1) / objective.powers[output.name] * units**2
    exponent, size = round(-math.log2(weights.min()) / 2) - _ERROR_BITS, math.prod(value.shape)
    got = widened([value], value.shape, exponent).integers
    errors = (got - in_units(target, exponent, units)).clip(-_LARGEST_ERROR, _LARGEST_ERROR)
    errors *= ~target.equals(IGNORED) if objective.labelled else 1
    whole, shift = block_point(weights, _WEIGHT_BITS)
    factors = errors.constant(whole) if share is None else share * whole // 2**_SHARE_BITS
    gradient = Gradient(errors, errors.constant(exponent), _LARGEST_ERROR)
    step.send(value, gradient.times(2.0 ** (shift + 1) / size, factors, 2**_WEIGHT_BITS))
    squares = (errors * errors).to(np.int64) * factors // size
    return squares.sum().to(np.float32) * 2.0 ** (2 * exponent + shift)


def _channel_units(step: StepBuilder, output: gs.Tensor) -> Array:
    """Those that the step counts an output's values in, shaped to broadcast against a sample."""
    head = head_of(step.structure.lowered.graph, output.name)
    for key, layer in step.structure.layers.items():
        if head and layer.name == head.layer.name and (own := channel_units(step.state, key)).ndim:
            return np.resize(own, step.shape(output))
    return np.ones(())
