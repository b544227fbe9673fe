"""The file formats that a quantized model is written in.

To add one, write a package beside onnx/, add a row to `BACKENDS`, and name it in a `Target`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxq.backends.onnx import load_onnx, write_onnx
from onnxq.graph.interface import Feed
from onnxq.graph.program import Program
from onnxq.graph.save import model_bytes
from onnxq.spec.model import QuantizedModel
from onnxq.spec.targets import Scheme, Target


@dataclass(frozen=True)
class Backend:
    # Writes the model to the path, with the original's interface and the given metadata.
    write: Callable[[QuantizedModel, Scheme, Program, Mapping[str, str], Path], None]
    # The bytes of a written model, over all of its files.
    size: Callable[[Path], int]
    # A written model as a function from the float model's feed to float outputs, by name.
    load: Callable[[Path], Callable[[Feed], dict[str, Any]]]


BACKENDS = {"onnx": Backend(write_onnx, model_bytes, load_onnx)}


def backend_for(target: Target) -> Backend:
    return BACKENDS[target.backend]
