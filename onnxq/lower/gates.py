"""Factors for each channel that pass through x × gate(x), as in HardSwish and SiLU.

The layer before writes f × x. A Mul takes the factors out again for the gate alone, whose input
needs little range. The product is then f times the activation, which the next weights make up for.
"""

from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.graph.edit import producer, readers, value_readers
from onnxq.graph.interface import Array
from onnxq.graph.ops import EXACT, IDLE_FLOOR
from onnxq.graph.trained import has_trained_weights
from onnxq.lower.lowering import TUNING, Lowering, deviation_of, is_known
from onnxq.numerics.channels import Channels
from onnxq.numerics.equalization import Equalization, Reader, best_equalization
from onnxq.place import size

# Below this the gate is shut, so the tensor's quantizer need not tell values apart there.
_SHUT = {"HardSwish": -3.0, "Sigmoid": -12.0}
_LEVELS = 256


def gate_ties(work: Lowering, node: gs.Node) -> list[gs.Tensor]:
    """The tensors that keep their factors at an integer HardSwish, or at the Sigmoid of a SiLU."""
    if node.name not in work.placement.reads or not _is_gate(work, node):
        return []
    return [*node.inputs, *node.outputs] if node.op == "HardSwish" else [*node.inputs]


def _is_gate(work: Lowering, node: gs.Node) -> bool:
    """Whether it is a HardSwish or a SiLU's Sigmoid, that alone reads what a layer writes."""
    if not work.scheme.gate_factors or node.op not in _SHUT or _seen_by(work, node) is None:
        return False
    (source,), (result,) = node.inputs, node.outputs
    if node.op == "HardSwish":
        return work.sole_reader(source) is not None
    product = work.sole_reader(result)
    gated = product is not None and product.op == "Mul" and product in readers(source)
    return gated and len(readers(source)) == 2 and not work.escapes(source)


def equalize_before_float_gates(work: Lowering) -> bool:
    """Bring the channels of an integer Conv to one range, and give a float gate their own again."""
    changed, placement = False, work.placement
    floats = (node for node in work.graph.nodes if node.name not in placement.reads)
    for gate in [node for node in floats if _is_gate(work, node)]:
        layer = work.editable(gate.inputs[0].inputs[0])
        if not layer or layer.output.name not in placement.quantized or has_trained_weights(layer):
            continue
        if not is_known(seen := work.statistics.outputs[layer.name]):
            continue
        # The layer after the gate is taken to make each channel count alike.
        weights, levels = np.ones((layer.channels, 1, 1)), 2.0**work.scheme.target.activations.bits
        energy = 1 / np.square(deviation_of(seen))
        low = np.maximum(seen.low, _SHUT[gate.op])
        reader = Reader(weights, energy, 1, low, seen.high, seen.variance, levels, np.inf)
        peaks = [seen.high, -TUNING.shut_share * low, TUNING.dormant_share * seen.early_absmax]
        best = best_equalization([reader], np.max(peaks, axis=0), work.leeway(seen.count))
        if is_worth_passing(work, [gate], best):
            work.set_operand(layer.node, 2, layer.bias * best.factors)
            work.set_operand(layer.node, 1, layer.scaled(outputs=best.factors))
            factors = layer.per_channel(best.factors)
            work.follow(layer.node, "Mul", 1 / factors)
            work.follow(layer.node, IDLE_FLOOR, _SHUT[gate.op] * factors)
            changed = True
    return changed


def gate_input(work: Lowering, gate: gs.Node, after: Reader) -> Reader:
    """The rounding before the gate, which reaches the next layer as that after it does."""
    seen = _seen_by(work, gate)
    assert seen is not None
    low = np.maximum(seen.low, _SHUT[gate.op])
    return replace(after, low=low, high=seen.high, weight_levels=np.inf)


def is_worth_passing(work: Lowering, gates: list[gs.Node], best: Equalization) -> bool:
    """Where a layer could be float instead, the factors must also pay for the time of their Mul."""
    if work.scheme.target.fully_integer:
        return best.noise_reduction >= TUNING.worth_a_gate
    sources = [gate.inputs[0] for gate in gates]
    made = sum(size(layer.output, work.shapes) for layer in work.layers.values())
    share = min(sum(size(tensor, work.shapes) for tensor in sources) / made, TUNING.dearest_gate)
    # On a branch that joins a shortcut, the shortcut dilutes the noise.
    bypassed = all(len(value_readers(source.inputs[0].inputs[0])) > 1 for source in sources)
    noise = best.noise * (TUNING.bypassed_share if bypassed else 1)
    return best.noise_reduction >= TUNING.worth_a_timed_gate and noise >= TUNING.gate_price * share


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
    gate.inputs[0] = work.add("Mul", kept, 1 / factors, **{EXACT: 1})
    if gate.op == "HardSwish":
        gate.op, gate.attrs, gate.outputs[0] = "HardSigmoid", {"alpha": 1 / 6}, work.variable()
        work.add("Mul", kept, gate.outputs[0], out=result)
    for tensor in (kept, *gate.inputs, *gate.outputs):
        work.shapes[tensor.name] = work.shapes[source.name]


def _seen_by(work: Lowering, gate: gs.Node) -> Channels | None:
    maker = producer(gate.inputs[0])
    return work.statistics.outputs.get(maker.name) if maker else None
