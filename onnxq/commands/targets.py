"""`onnxq targets`."""

from typing import Any

from onnxq.options.base import Options
from onnxq.options.config import resolve
from onnxq.report.listings import Targets
from onnxq.spec.targets import TARGETS


def targets(**options: Any) -> Targets:
    """The profiles that the `target` option can name."""
    resolve(Options, options)
    return Targets(tuple(TARGETS.values()))
