"""Reverse mode from ONNX graph to ONNX graph. `rules.py` has the gradient of each op."""

from onnxq.autodiff.reverse import Backprop, CustomGradient, backward
from onnxq.autodiff.tensor import Call, Tensor
from onnxq.autodiff.tracing import trace

__all__ = ["Backprop", "Call", "CustomGradient", "Tensor", "backward", "trace"]
