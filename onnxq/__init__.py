"""Turn a float ONNX model into a small, fast integer one, and measure what it lost."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from onnxq.errors import AccuracyError, InputError, OnnxqError

if TYPE_CHECKING:
    from onnxq.api.check import check
    from onnxq.api.demo import demo
    from onnxq.api.export import export
    from onnxq.api.finetune import finetune
    from onnxq.api.inspect import inspect
    from onnxq.api.quantize import quantize
    from onnxq.api.search import search
    from onnxq.api.sensitivity import sensitivity
    from onnxq.api.targets import targets

__version__ = "0.2.0"
__all__ = [
    "AccuracyError",
    "InputError",
    "OnnxqError",
    "check",
    "demo",
    "export",
    "finetune",
    "inspect",
    "quantize",
    "search",
    "sensitivity",
    "targets",
]


def __getattr__(name: str) -> Any:
    """The functions are imported on first use, so that the command starts quickly."""
    if name not in __all__:
        raise AttributeError(f"module 'onnxq' has no attribute {name!r}")
    return getattr(import_module(f"onnxq.api.{name}"), name)
