"""Turn a float ONNX model into a small, fast integer one, and measure what it lost."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from onnxq.errors import AccuracyError, InputError, OnnxqError
from onnxq.version import __version__ as __version__

if TYPE_CHECKING:
    from onnxq.commands.check import check
    from onnxq.commands.demo import demo
    from onnxq.commands.export import export
    from onnxq.commands.listings import inspect, targets
    from onnxq.commands.quantize import quantize
    from onnxq.commands.record import record
    from onnxq.commands.sensitivity import sensitivity
    from onnxq.commands.training import finetune, search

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
    "record",
    "search",
    "sensitivity",
    "targets",
]
_SHARED_MODULES = {
    "finetune": "training",
    "search": "training",
    "inspect": "listings",
    "targets": "listings",
}


def __getattr__(name: str) -> Any:
    """The functions are imported on first use, so that the command starts quickly."""
    if name not in __all__:
        raise AttributeError(f"module 'onnxq' has no attribute {name!r}")
    return getattr(import_module(f"onnxq.commands.{_SHARED_MODULES.get(name, name)}"), name)
