"""A model's frame before it is fitted, and the layers that no frame can hold."""

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.graph.layers import StoredOperand, find_layers
from onnxq.job import Job
from onnxq.lower import lower_and_place
from onnxq.numerics.channels import Statistics
from onnxq.numerics.qparams import QParams
from onnxq.spec.model import Encodings, QuantizedWeights
from onnxq.spec.plan import FLOAT, Choices, LayerPlan, PerWeight, Plan
from onnxq.train.checkpoint import State
from onnxq.train.integer.builder import refusal
from onnxq.train.integer.state import Frame, model_state

NOTHING_SEEN = Statistics({}, {}, 0)


def frame_of(job: Job, plan: Plan) -> Frame:
    return Frame(*lower_and_place(job, with_operands(job.graph, plan)), job.scheme)


def with_operands(graph: gs.Graph, plan: Plan) -> Plan:
    """A state lists only the layers that train. The others lie on their nodes' 8-bit grids."""
    found = (name for name, n in find_layers(graph).items() if isinstance(n, StoredOperand))
    return dict.fromkeys(found, LayerPlan(8, FLOAT)) | dict(plan)


def blank_state(frame: Frame) -> State:
    """The model's tensors, with the shapes that every state of this frame has."""
    layers = {
        layer.name: QuantizedWeights(
            np.zeros(layer.weight.shape, np.int8),
            np.ones(layer.channels, np.float32),
            frame.lowered.weight_bits[layer.name],
        )
        for layer in frame.layers.values()
    }
    activations = {
        quantizer: QParams(1.0, spec=quantizer.spec) for quantizer in frame.placement.quantizers
    }
    return model_state(frame, Encodings(activations, layers))


def check_layers(job: Job, choices: Choices) -> None:
    for name, layer in find_layers(job.graph).items():
        if isinstance(layer, StoredOperand):  # a constant on its node's grid, which does not train
            continue
        entry = choices.plan[name]
        if not entry.integer:
            raise refusal(layer.node, choices.reasons.get(name, "the plan leaves it in float"))
        if layer.op == "ConvTranspose":
            raise refusal(layer.node)
        if layer.batched:
            raise refusal(layer.node, "its weight is a stack of matrices")
        if isinstance(entry.weight_bits, PerWeight):
            raise refusal(layer.node, "the plan mixes two widths within its channels")
