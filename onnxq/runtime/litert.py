"""A LiteRT interpreter whose failures are short messages."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnxq.errors import brief
from onnxq.external import import_extra
from onnxq.graph.interface import Array, Feed
from onnxq.numerics.qparams import QParams, QuantSpec
from onnxq.runtime.session import RuntimeFailure

_STDERR = 2
_UNLOADABLE = "Copy or convert it again, and give it as it was before Vela or another compiler."


@dataclass(frozen=True)
class Port:
    """An input or an output."""

    index: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    qparams: QParams | None

    @classmethod
    def of(cls, details: Mapping[str, Any]) -> "Port":
        dtype, (scale, zero) = np.dtype(details["dtype"]), details["quantization"]
        quantized = scale > 0 and dtype.kind in "iu"
        qparams = QParams(scale, zero, QuantSpec.stored_as(dtype, zero)) if quantized else None
        return cls(details["index"], tuple(details["shape"].tolist()), dtype, qparams)


def import_litert() -> Any:
    return import_extra("ai_edge_litert.interpreter")


class LiteRT:
    """A file on the CPU, on one thread, with the kernels that LiteRT picks by default."""

    def __init__(self, path: Path) -> None:
        module = import_litert()
        with _explained(f"load {path.name}", _UNLOADABLE), _without_log():
            self._interpreter = own = module.Interpreter(
                model_content=path.read_bytes(), num_threads=1
            )
            own.allocate_tensors()
            self.inputs, self.outputs = (_ports(own, side) for side in ("input", "output"))

    def run(self, feed: Feed) -> dict[str, Array]:
        with _explained("run the model", "Convert it again."):
            for name, port in self.inputs.items():
                self._interpreter.set_tensor(port.index, feed[name])
            self._interpreter.invoke()
        return {name: self._interpreter.get_tensor(p.index) for name, p in self.outputs.items()}


def _ports(interpreter: Any, side: str) -> dict[str, Port]:
    """Other tools keep the model's own names only in the signature."""
    getter, names = f"get_{side}_details", {}
    if len(interpreter.get_signature_list()) == 1:
        signed = getattr(interpreter.get_signature_runner(), getter)()
        names = {details["index"]: name for name, details in signed.items()}
    return {names.get(d["index"], d["name"]): Port.of(d) for d in getattr(interpreter, getter)()}


@contextmanager
def _explained(action: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, ValueError) as error:
        cause = brief(error, 400).rstrip(".")
        raise RuntimeFailure(f"LiteRT cannot {action}: {cause}. {remedy}") from error


@contextmanager
def _without_log() -> Iterator[None]:
    """It announces its kernels on the process's stderr, and has no setting against that."""
    saved = os.dup(_STDERR)
    try:
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), _STDERR)
        yield
    finally:
        os.dup2(saved, _STDERR)
        os.close(saved)
