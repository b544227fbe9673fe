"""The strategy where there is no data: small weights, and dynamic scales where they are faster.

Nothing can be measured, so the layers in which rounding is known to go wrong stay in float.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.errors import InputError
from onnxq.graph.edit import all_nodes, downstream, producer, variables
from onnxq.graph.layers import Layer, layers_of
from onnxq.graph.ops import op_of
from onnxq.graph.trained import has_trained_weights
from onnxq.job import Job
from onnxq.numerics.channels import Channels
from onnxq.place.arithmetic import faster_when_dynamic
from onnxq.plan.dynamic import dynamic_obstacle, usual_kind
from onnxq.plan.judge import Build, Selection
from onnxq.plan.trained import trained_inputs
from onnxq.spec.plan import DYNAMIC_PER_ROW, FLOAT, Choices, Dynamic, has_narrow_weights


@dataclass(frozen=True)
class CautionTuning:
    # A trained layer's results are of order 1. A first layer whose biases are this large takes a
    # large mean off its input, and rounding its weights would leave some of that mean behind.
    cancelling_bias: float = 10.0
    most_uneven: float = 16.0  # the widest channel over the median, which then keeps 4 bits


TUNING = CautionTuning()
_NEEDS_RANGE = "integer arithmetic needs the range of its activations, which only data gives"


def without_data(job: Job, build: Build) -> Selection:
    if not (target := job.scheme.target).float_layers:
        raise job.options.refusal(
            f"--target {target.name} needs a calibrated scale for every layer's input. Add --data."
        )
    choices = _dynamic_choices(job, _cautious_choices(job))
    model = build(job, choices.plan)
    return Selection(choices, model, None, _notes(job, choices), (), lambda _: ([], []))


def _cautious_choices(job: Job) -> Choices:
    """Float weights for the fragile layers, of those that the user left to onnxq."""
    choices = job.choices
    free = {
        name
        for name in choices.open_weights
        if (name in choices.open_arithmetic or choices.plan[name].input_bits == FLOAT)
        and not has_trained_weights(job.layers[name])
    }
    reasons = {name: why for name, why in _fragile_layers(job) if name in free}
    return choices.with_float(reasons, weights=True)


def _fragile_layers(job: Job) -> Iterator[tuple[str, str]]:
    for node in all_nodes(job.graph):
        for layer in _layers_before(node) if op_of(node).magnifies else ():
            yield layer.name, f"the {node.op} after it would magnify the rounding of its weights"
    later = downstream(job.graph, (layer.output for layer in job.layers.values()))
    for name, layer in job.layers.items():
        first = layer.weight_only is None and layer.input.name not in later
        if first and np.median(np.abs(layer.bias)) > TUNING.cancelling_bias:
            yield (
                name,
                "its biases point to an input far from zero, so its weights stay float",
            )


def _layers_before(node: gs.Node) -> Iterator[Layer]:
    """The layers whose results reach the node, directly or through a filter bank."""
    found, seen = [node], {node.name}
    for later in found:
        for maker in filter(None, map(producer, variables(later.inputs))):
            op, layers = op_of(maker), layers_of(maker)
            # After a softmax or an exponential, a logarithm only gives the logits back.
            ends = op.squashes or op.softmax or op.norm_axis or op.exponential
            if maker.name not in seen and not (ends or op.shape_only or op.lookup):
                seen.add(maker.name)
                yield from layers
                found += [maker] if all(layer.weight.min() >= 0 for layer in layers) else []


def _dynamic_choices(job: Job, choices: Choices) -> Choices:
    """Each layer that would get a calibrated scale gets a dynamic one, or float arithmetic."""
    target, reasons, wanted = job.scheme.target, dict[str, str](), dict[str, Dynamic]()
    integer = (job.layers[name] for name, entry in choices.plan.items() if entry.integer)
    bits, complete = trained_inputs(job.graph, job.shapes, job.scheme, integer)
    for name, entry in choices.plan.items():
        layer, is_open = job.layers[name], name in choices.open_arithmetic
        if name in complete and entry.input_bits == bits[name]:
            continue
        if entry.weight_bits == FLOAT or not (is_open or entry.integer) or layer.weight_only:
            continue
        if is_open and layer.shared and _has_outlier_channels(job.statistics.inputs[name]):
            reasons[name] = "its input is uneven, and shared weights cannot make up for that"
        elif not dynamic_obstacle(layer, job.scheme) and (is_open or entry.input_bits == 8):
            wanted[name] = usual_kind(layer)
        elif not is_open:
            raise InputError(
                f"The plan gives {name!r} an input of {entry.input_bits} bits, whose range needs "
                'data. Add --data, or set its input_bits to "float".'
            )
        elif entry.integer:
            reasons[name] = _NEEDS_RANGE
    by_row = {name: kind == DYNAMIC_PER_ROW for name, kind in wanted.items()}
    faster = faster_when_dynamic(job.layers, by_row, job.shapes, target)
    slower = sorted((wanted.keys() & choices.open_arithmetic) - faster)
    reasons |= dict.fromkeys(slower, "a dynamic scale would gain too little time here")
    return choices.with_float(reasons).with_dynamic({n: wanted[n] for n in wanted.keys() - slower})


def _has_outlier_channels(read: Channels) -> bool:
    return bool(read.absmax.max() > TUNING.most_uneven * np.median(read.absmax))


def _notes(job: Job, choices: Choices) -> list[str]:
    waiting = sum(why == _NEEDS_RANGE for why in choices.reasons.values())
    layers = "1 more layer" if waiting == 1 else f"{waiting} more layers"
    faster = f"run {layers} in integers, which is faster, " if waiting else ""
    notes = [
        "There was no data, so the accuracy was not measured. `onnxq check` measures it.",
        f"With --data, onnxq would {faster}fit the weights to your samples, which lowers their "
        "error, and refuse a model that has lost its accuracy.",
    ]
    if not waiting and all(map(has_trained_weights, job.layers.values())):
        return notes[:1]
    if has_narrow_weights(choices.plan, job.scheme.target):
        notes.append("Under 8 bits, weights lose much more without data than with it.")
    return notes
