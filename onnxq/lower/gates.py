"""Factors for each channel that pass through x × gate(x), as in HardSwish and SiLU.

The layer before writes f × x. A Mul takes the factors out again for the gate alone, whose input
needs little range. The product is then f times the activation, which the next weights make up for.
"""

from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.graph.edit import producer, readers
from onnxq.graph.interface import Array
from onnxq.graph.ops import IDLE_FLOOR
from onnxq.lower.lowering import Lowering
from onnxq.numerics.channels import Channels
from onnxq.numerics.equalization import Reader

# Below this the gate is shut, so the tensor's quantizer need not tell values apart there.
_SHUT = {"HardSwish": -3.0, "Sigmoid": -12.0}
_LEVELS = 256


def gate_ties(work: Lowering, node: gs.Node) -> list[gs.Tensor]:
    """The tensors that keep their factors at a HardSwish, or at the Sigmoid of a SiLU."""
    if not work.scheme.target.gate_factors or node.op not in _SHUT:
        return []
    (source,), (result,) = node.inputs, node.outputs
    if node.name not in work.placement.reads or _seen_by(work, node) is None:
        return []
    if node.op == "HardSwish":
        return [source, result] if work.sole_reader(source) else []
    product = work.sole_reader(result)
    gated = product is not None and product.op == "Mul" and product in readers(source)
    return [source] if gated and len(readers(source)) == 2 and not work.escapes(source) else []


def gate_input(work: Lowering, gate: gs.Node, after: Reader) -> Reader:
    """The rounding before the gate, which reaches the next layer as that after it does."""
    seen = _seen_by(work, gate)
    assert seen is not None
    low = np.maximum(seen.low, _SHUT[gate.op])
    return replace(after, low=low, high=seen.high, weight_levels=np.inf)


def with_exact_inverse(factors: Array) -> Array:
    """The nearest in proportion whose inverses are 8-bit multiples of one scale."""
    steps = np.minimum(np.ceil((_LEVELS - 1) * factors.min() / factors), _LEVELS - 1)
    return (_LEVELS / steps).astype(np.float32)


def pass_through(work: Lowering, gate: gs.Node, factors: Array) -> None:
    """Rewrite a gate whose input now has these factors."""
    factors = work.layers[gate.inputs[0].inputs[0].name].per_channel(factors)
    (source,), (result,), users = gate.inputs, gate.outputs, readers(gate.inputs[0])
    kept = work.add(IDLE_FLOOR, source, _SHUT[gate.op] * factors)
    for user in users:
        user.inputs = [kept if tensor is source else tensor for tensor in user.inputs]
    gate.inputs[0] = work.add("Mul", kept, 1 / factors)
    if gate.op == "HardSwish":
        gate.op, gate.attrs, gate.outputs[0] = "HardSigmoid", {"alpha": 1 / 6}, work.variable()
        work.add("Mul", kept, gate.outputs[0], out=result)


def _seen_by(work: Lowering, gate: gs.Node) -> Channels | None:
    maker = producer(gate.inputs[0])
    return work.statistics.outputs.get(maker.name) if maker else None
