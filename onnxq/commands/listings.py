"""`onnxq inspect` and `onnxq targets`."""

from typing import Any

from onnxq.graph.interface import pin_inputs
from onnxq.graph.read import ModelSource, read_model
from onnxq.options.base import Options
from onnxq.options.config import resolve
from onnxq.options.groups import ShapeOptions
from onnxq.plan.preview import preview
from onnxq.report.listings import Inspected, Targets
from onnxq.spec.targets import TARGETS
from onnxq.verify.compare import Subject


def inspect(model: ModelSource, **options: Any) -> Inspected:
    """A float model's layers and costs, or a quantized model's bit widths and scales."""
    chosen = resolve(ShapeOptions, options)
    program = pin_inputs(read_model(model), dict(chosen.input_shape))
    return Inspected(**vars(preview(program)), bytes=Subject.of(model, program).bytes)


def targets(**options: Any) -> Targets:
    """The runtimes and devices that the `target` option can name."""
    resolve(Options, options)
    return Targets(tuple(TARGETS.values()))
