"""Budgets: what each layer's bits cost, how much may be spent in all, and what came of it."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.backends.onnx.weights import UNPACK_BYTES
from onnxq.graph.edit import all_nodes, constant
from onnxq.graph.interface import Array
from onnxq.graph.layers import Layer, find_layers, is_bulky
from onnxq.spec.plan import FLOAT, LayerPlan, Plan, mean_bits, widths_used
from onnxq.verify.fidelity import Fidelity
from onnxq.verify.limits import Drop

Kind = Literal["average_bits", "size", "bitops"]


@dataclass(frozen=True)
class Budget:
    """Costs are weight bits in all, bytes, or bit operations, according to `kind`."""

    kind: Kind
    limit: int
    counts: Mapping[str, int]  # each layer's MACs for bit operations, and otherwise its weights
    widths: tuple[int, ...]  # that open weights may get, in rising order
    input_widths: tuple[int, ...] = ()  # and open inputs; only bit operations depend on them
    overhead: int = 0  # the bytes of a file that are not weights

    def cost(self, name: str, weight_bits: float, input_bits: float) -> float:
        """One layer's cost. It is linear in each width, but for the nodes that unpack weights."""
        bits = self.counts[name] * weight_bits
        if self.kind != "size":
            return bits * input_bits if self.kind == "bitops" else bits
        plain = self.counts[name]  # where packing would save nothing, weights stay int8
        return min(bits / 8 + UNPACK_BYTES, plain) if bits / 8 < plain else bits / 8

    def entry_cost(self, name: str, entry: LayerPlan) -> int:
        """Float counts as 32 bits."""
        bits = entry.weight_bits
        exact = self.cost(name, mean_bits(bits), mean_bits(entry.input_bits))
        if self.kind == "size" and (mixed := len(widths_used(bits))) > 1:
            # More nodes, and a mask or two bytes for each channel's place.
            places = 2 * len(bits) if isinstance(bits, tuple) else self.counts[name] / 8
            exact = min(exact + places + UNPACK_BYTES * mixed, self.counts[name])
        return math.ceil(round(exact, 4))

    def spent(self, plan: Plan) -> int:
        return self.overhead + sum(self.entry_cost(name, plan[name]) for name in self.counts)


@dataclass(frozen=True)
class CurvePoint:
    """One plan on the curve of size against error."""

    megabytes: float  # measured for a model that was built, and otherwise estimated
    average_bits: float
    error: float  # predicted, from the widths that were open; only its ratios mean something
    drop: float | None = None  # measured on the evaluation data, under `max_drop`
    bitops: int | None = None  # under a budget of them
    chosen: bool = False  # the model that was delivered


@dataclass(frozen=True)
class Outcome:
    kind: Kind | Literal["max_drop"]
    asked: float  # bits per weight, bytes, bit operations or points
    reached: float
    blocked: Mapping[str, str]  # the layers measured forward, and the op with no gradient rule
    curve: tuple[CurvePoint, ...]
    drop: Drop | None = None
    evaluated: Fidelity | None = None  # the delivered model on the evaluation data


def keepers(layers: Mapping[str, Layer], plan: Plan) -> dict[str, str]:
    """For each layer, the first one with the same weights at the same bits: one copy is stored."""
    first: dict[object, str] = {}
    found = {}
    for name, layer in layers.items():
        bits = plan[name].weight_bits
        layout = layer.layout if isinstance(bits, tuple) else None
        found[name] = first.setdefault((layer.weight_tensor.name, layout, bits), name)
    return found


def stored_weights(layers: Mapping[str, Layer], plan: Plan) -> dict[str, int]:
    """How many weights each layer stores: none, where an earlier one keeps the copy."""
    return {
        name: layers[name].weight.size if keeper == name else 0
        for name, keeper in keepers(layers, plan).items()
    }


def average_bits(layers: Mapping[str, Layer], plan: Plan, others: Collection[Array] = ()) -> float:
    """Of the layers' weights, and of `others` at their own width."""
    counts = stored_weights(layers, plan)
    bits = sum(count * mean_bits(plan[name].weight_bits) for name, count in counts.items())
    bits += 8 * sum(values.nbytes for values in others)
    return bits / (sum(counts.values()) + sum(values.size for values in others))


def stored_average_bits(graph: gs.Graph, plan: Plan) -> float:
    """Of every weight that the file stores, with the large float tensors that are no layer."""
    layers = find_layers(graph)
    planned = {(layer.node.name, layer.slot) for layer in layers.values()}
    counted = {n.weight_tensor.name for n in layers.values() if plan[n.name].weight_bits == FLOAT}
    others = {
        tensor.name: values
        for node in all_nodes(graph)
        for slot, tensor in enumerate(node.inputs)
        if (values := constant(tensor)) is not None
        and values.dtype.kind == "f"
        and is_bulky(values)
        and (node.name, slot) not in planned
        and tensor.name not in counted
    }
    # Some ops, such as LinearRegressor, hold their weights in attributes.
    held = (getattr(v, "values", v) for node in all_nodes(graph) for v in node.attrs.values())
    arrays = (np.asarray(v) for v in held if isinstance(v, np.ndarray | list))
    floats = (v.astype(np.float32) for v in arrays if v.dtype.kind == "f")
    listed = [values for values in floats if is_bulky(values, flat_too=True)]
    return average_bits(layers, plan, [*others.values(), *listed])
