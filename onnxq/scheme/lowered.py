"""A float graph in the shape that the target wants, with the plan carried over to it."""

from dataclasses import dataclass, field

import onnx_graphsurgeon as gs

from onnxq.graph.edit import all_nodes
from onnxq.graph.interface import Array
from onnxq.graph.layers import find_layers
from onnxq.scheme.plan import Plan, bits_per_weight


@dataclass(frozen=True)
class Lowered:
    """Lowering passes edit the graph and these tables together."""

    graph: gs.Graph
    weight_bits: dict[str, Array]  # per weight, for each layer whose weights are quantized
    input_bits: dict[str, int]  # for each layer with integer arithmetic
    # Where one channel of the model became several in a row, how many.
    phases: dict[str, int] = field(default_factory=dict)
    nearest: frozenset[str] = frozenset()  # the layers whose weights are rounded without data

    @classmethod
    def of(cls, graph: gs.Graph, plan: Plan) -> "Lowered":
        """A copy of the graph that shares its weights, under a plan with every choice made."""
        nearest = frozenset(name for name, entry in plan.items() if entry.rounding)
        lowered = cls(_copied(graph), {}, {}, nearest=nearest)
        for name, layer in find_layers(lowered.graph).items():
            if (bits := bits_per_weight(layer, plan[name].weight_bits)) is not None:
                lowered.weight_bits[name] = bits
            if isinstance(width := plan[name].input_bits, int):
                lowered.input_bits[name] = width
        return lowered


def _copied(graph: gs.Graph) -> gs.Graph:
    """`graph.copy()` gives each body constants of its own, which hides that a weight is shared."""
    copy, first = graph.copy(), dict[str, gs.Constant]()
    for node in all_nodes(copy):
        for slot, tensor in enumerate(node.inputs):
            if (
                isinstance(tensor, gs.Constant)
                and first.setdefault(tensor.name, tensor) is not tensor
            ):
                node.inputs[slot] = first[tensor.name]
    return copy
