"""The file formats that a quantized model is written in.

To add one, write a package beside onnx/, add a row to `BACKENDS`, and name it in a `Target`.
"""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import onnx_graphsurgeon as gs
from onnx import ModelProto
from onnx import load as load_proto

from onnxq.backends.onnx import load_onnx, timed_onnx, write_onnx
from onnxq.backends.tflite import check_tflite, write_tflite
from onnxq.backends.tflite.flatbuffer import IDENTIFIER
from onnxq.backends.tflite.reader import TFLiteFile
from onnxq.graph.interface import Feed
from onnxq.graph.program import Program
from onnxq.graph.read import ModelSource, model_files, read_model
from onnxq.runtime.litert import import_litert
from onnxq.runtime.session import count_kernels
from onnxq.spec.model import QuantizedModel
from onnxq.spec.targets import Scheme, Target


@dataclass(frozen=True)
class Backend:
    runtime: str  # that its files are measured on
    # Writes the model to the path, with the original's interface and the given metadata.
    write: Callable[[QuantizedModel, Scheme, Program, Mapping[str, str], Path], None]
    # These take a model's path, as the user gave it. ONNX's also take a protobuf.
    files: Callable[[Any], list[Path]]  # all that it consists of, with itself first
    read: Callable[[Any], Program]  # at least its interface and metadata, as ONNX states them
    held: Callable[[Path], ModelProto | bytes]  # what a Python caller gets in place of a file
    # A function from the float model's feed to float outputs, by name.
    load: Callable[[Path], Callable[[Feed], dict[str, Any]]]
    timed: Callable[[Path, Feed], Callable[[], object]]  # one run on one thread, with no other work
    kernels: Callable[[Path], tuple[int, int]]  # its integer products, and its float ones
    notes: Callable[[Path], list[str]] = lambda path: []  # how it is called otherwise than ONNX
    # These raise InputError: for a missing package, and for a graph that cannot be written.
    require: Callable[[], object] = lambda: None
    check: Callable[[gs.Graph, Scheme, Program], None] = lambda graph, scheme, original: None

    def size(self, path: Path) -> int:
        return sum(file.stat().st_size for file in self.files(path))


ONNX = Backend(
    "onnxruntime",
    write_onnx,
    model_files,
    read_model,
    load_proto,
    load_onnx,
    timed_onnx,
    count_kernels,
)


def _tflite(original: ModelProto | None = None) -> Backend:
    opened = partial(TFLiteFile, original=original)
    return Backend(
        "LiteRT",
        write_tflite,
        files=lambda path: [Path(path)],
        read=lambda path: opened(Path(path)).interface(),
        held=Path.read_bytes,
        load=lambda path: opened(path).run,
        timed=lambda path, feed: opened(path).timed(feed),
        kernels=lambda path: opened(path).kernels(),
        notes=lambda path: opened(path).notes(),
        require=import_litert,
        check=check_tflite,
    )


BACKENDS = {"onnx": ONNX, "tflite": _tflite()}  # by the suffix of their files


def backend_for(target: Target) -> Backend:
    return BACKENDS[target.backend]


def backend_of(source: ModelSource, original: ModelProto | None = None) -> Backend:
    """By what a file holds. What is wrong with one that cannot be read, ONNX's reader says.

    The `original` that it was made from tells how to call a file that does not say so itself.
    """
    if isinstance(source, str | os.PathLike) and Path(source).is_file():
        with suppress(OSError), Path(source).open("rb") as file:
            if file.read(4 + len(IDENTIFIER))[4:] == IDENTIFIER:
                return _tflite(original)
    return ONNX


def files_of(source: ModelSource) -> list[Path]:
    """Those of a model in any format."""
    return backend_of(source).files(source)
