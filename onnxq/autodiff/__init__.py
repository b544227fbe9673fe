"""Reverse mode from ONNX graph to ONNX graph."""

from onnxq.autodiff.backprop import Backprop
from onnxq.autodiff.reverse import Fused, Gradients, backward, straight_through
from onnxq.autodiff.tracing import Example, trace
from onnxq.autodiff.value import Rule, Step, Value, each

__all__ = [
    "Backprop",
    "Example",
    "Fused",
    "Gradients",
    "Rule",
    "Step",
    "Value",
    "backward",
    "each",
    "straight_through",
    "trace",
]
