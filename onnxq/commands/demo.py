"""`onnxq demo`."""

from pathlib import Path
from typing import Any

import onnx

from onnxq.commands.check import check
from onnxq.commands.quantize import quantize
from onnxq.options.commands import DemoOptions
from onnxq.options.config import resolve
from onnxq.report.quantize import Demo

_MAX_DROP = 1.0


def demo(**options: Any) -> Demo:
    """Quantize the built-in digit classifier, and check it on digits that it has not seen."""
    resolve(DemoOptions, options)
    # They lie inside the package where it was installed from a wheel, and beside it in a checkout.
    package = Path(__file__).parents[1]
    models = package / "models" if (package / "models").is_dir() else package.parent / "models"
    model = models / "digits.onnx"
    quantized = quantize(model, models / "calib.npz")
    assert isinstance(quantized.model, onnx.ModelProto)
    checked = check(model, quantized.model, models / "eval.npz", max_drop=_MAX_DROP)
    return Demo(**vars(checked), quantized=quantized)
