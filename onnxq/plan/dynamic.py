"""Which layers can have dynamic scales, and those that start with them even where there is data."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, replace

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.graph.bodies import twin_layers
from onnxq.graph.edit import producer
from onnxq.graph.interface import Shapes
from onnxq.graph.layers import Layer, StoredOperand, layers_of
from onnxq.graph.ops import Kernel, op_of
from onnxq.graph.recurrent import has_integer_kernel, is_plain
from onnxq.graph.trained import has_trained_weights
from onnxq.numerics.channels import Statistics
from onnxq.place import size
from onnxq.place.arithmetic import recurrent_cost
from onnxq.prepare.regions import activation_before
from onnxq.spec.plan import DYNAMIC, DYNAMIC_PER_ROW, FLOAT, Choices, Dynamic, Plan
from onnxq.spec.targets import Scheme


@dataclass(frozen=True)
class DynamicTuning:
    # By how many times one neuron's weights stand out, times the layer's output channels: the more
    # of those it has, the less of its time a scale for each row takes.
    worth_row_scales: float = 3000.0
    worth_suggesting: float = 1.3  # the speed-up of an LSTM, for a note on --contrib-ops


TUNING = DynamicTuning()
FLOAT_IS_FASTER = "float is faster here, and more accurate"


def dynamic_obstacle(layer: Layer, scheme: Scheme) -> str | None:
    """Why the layer cannot have integer arithmetic at a dynamic scale."""
    node, recurrent = layer.node, op_of(layer.node).recurrent
    if layer.weight_only and (not recurrent or isinstance(layer, StoredOperand)):
        return layer.weight_only
    if not scheme.target.dynamic_scales:
        return f"the target {scheme.target.name} has no fast kernels for dynamic scales"
    if recurrent:
        whole = len(layers_of(node)) == 2 and not any(map(has_trained_weights, layers_of(node)))
        possible = whole and (has_integer_kernel(node, scheme.contrib_ops) or is_plain(node))
        return None if possible else f"this form of {node.op} has no integer kernel"
    if op_of(node).convolves or layer.batched:
        return "only a product with one matrix can have a dynamic scale"
    return None


def with_dynamic_layers(
    choices: Choices,
    graph: gs.Graph,
    layers: Mapping[str, Layer],
    undecided: Set[str],
    shapes: Shapes,
    statistics: Statistics | None,
    scheme: Scheme,
) -> Choices:
    """Recurrent layers have no other integer form. In a body, ranges move from run to run.

    `undecided` are the layers whose arithmetic the user left open.
    """
    able = {n for n in undecided if not (scheme.all_integer or dynamic_obstacle(layers[n], scheme))}
    leaders, wanted, slower = followers(graph, layers, statistics), dict[str, Dynamic](), []
    for name in (name for name in layers if name in able - leaders.keys()):
        layer = layers[name]
        if op_of(layer.node).recurrent:
            if not able >= {own.name for own in layers_of(layer.node)}:
                continue
            if _recurrent_speedup(layer.node, shapes, scheme) > 1:
                wanted[name] = DYNAMIC
            elif layer.input.name in shapes:
                slower.append(name)
        elif layer.nested and name in choices.movable:
            one_row = size(layer.input, shapes) == layer.columns
            wanted[name] = DYNAMIC if one_row else usual_kind(layer)
    following = {name for name in able if name in leaders}
    choices = replace(choices, open_arithmetic=choices.open_arithmetic | wanted.keys() | following)
    choices = choices.with_dynamic(wanted).with_float(dict.fromkeys(slower, FLOAT_IS_FASTER))
    return in_step(choices, leaders)


def followers(
    graph: gs.Graph, layers: Mapping[str, Layer], statistics: Statistics | None
) -> dict[str, str]:
    """The layers that take another's arithmetic: unseen twins, and each recurrent node's second."""
    second = (layer for layer in layers.values() if op_of(layer.node).recurrent and layer.slot == 2)
    firsts = {layer.name: layer.node.name for layer in second if layer.node.name in layers}
    return unseen_twins(graph, statistics) | firsts


def unseen_twins(graph: gs.Graph, statistics: Statistics | None) -> dict[str, str]:
    """The layers in a branch that no sample runs, each with its twin in the other branch."""
    seen = statistics.inputs if statistics else {}
    pairs = [pair for twins in twin_layers(graph) for pair in (twins, twins[::-1])]
    return {name: twin for name, twin in pairs if name not in seen and twin in seen}


def in_step(choices: Choices, leaders: Mapping[str, str]) -> Choices:
    """Each open follower gets its leader's dynamic scale, or else float arithmetic."""
    plan, own = choices.plan, choices.reasons
    free = (n for n in leaders if n in choices.open_arithmetic and plan[n].weight_bits != FLOAT)
    kinds = {name: plan[leaders[name]].dynamic for name in free}
    reasons = {n: own.get(leaders[n]) or own[n] for n, kind in kinds.items() if not kind}
    return choices.with_float(reasons).with_dynamic({n: kind for n, kind in kinds.items() if kind})


def gains_from_contrib_ops(
    layers: Mapping[str, Layer], plan: Plan, shapes: Shapes, scheme: Scheme
) -> bool:
    """Whether an LSTM would be much faster on onnxruntime's own kernel."""
    allowed = replace(scheme, contrib_ops=scheme.target.contrib_ops)
    return not scheme.all_integer and any(
        _recurrent_speedup(layer.node, shapes, allowed)
        > TUNING.worth_suggesting * max(_recurrent_speedup(layer.node, shapes, scheme), 1)
        for name, layer in layers.items()
        if op_of(layer.node).recurrent
        and plan[name].weight_bits != FLOAT
        and not dynamic_obstacle(layer, allowed)
    )


def _recurrent_speedup(node: gs.Node, shapes: Shapes, scheme: Scheme) -> float:
    if not (has_integer_kernel(node, scheme.contrib_ops) or is_plain(node)):
        return 0.0
    cost = recurrent_cost(node, shapes, scheme)
    return cost.in_float / cost.in_integers if node.inputs[0].name in shapes else 0.0


def usual_kind(layer: Layer) -> Dynamic:
    """From the graph and the weights alone."""
    return DYNAMIC_PER_ROW if _needs_row_scales(layer) else DYNAMIC


def _needs_row_scales(layer: Layer) -> bool:
    """Whether one token or padded position may dwarf the others. One scale for all is faster."""
    if _has_even_rows(layer.input):
        return False
    region = activation_before(layer.input)
    maker = region and producer(region.input)
    if not (maker and layers_of(maker) and _has_even_rows(layers_of(maker)[0].input)):
        return True
    # Inside a transformer's feed-forward block. Its huge values, if it has any, come from a few
    # neurons, which also have the largest weights.
    sizes = np.linalg.norm(layer.rows()[0], axis=0)
    return bool(sizes.max() * layer.channels > TUNING.worth_row_scales * np.median(sizes))


def _has_even_rows(tensor: gs.Tensor) -> bool:
    """After a normalization, and after attention, whose rows are averages of other rows."""
    maker = _computer_of(tensor)
    if maker is not None and maker.op == "MatMul" and not layers_of(maker):
        maker = _computer_of(maker.inputs[0])
        return maker is not None and op_of(maker).softmax
    return maker is not None and op_of(maker).norm_axis == -1


def _computer_of(tensor: gs.Tensor) -> gs.Node | None:
    """The node that computed the values, which others may since have moved."""
    maker = producer(tensor)
    while maker is not None and op_of(maker).kernel is Kernel.MOVES:
        maker = producer(maker.inputs[0])
    return maker
