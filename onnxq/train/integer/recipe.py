"""What a state holds besides its numbers, so that those stand for one model in every release."""

import hashlib
import io
import zipfile
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from onnxq.graph.interface import Array
from onnxq.pipeline import Quantization
from onnxq.scheme.encodings import Encodings
from onnxq.scheme.plan import LayerPlan, Plan
from onnxq.train.archive import read_archive, write_archive
from onnxq.train.checkpoint import State
from onnxq.train.integer.state import Frame
from onnxq.train.stored_model import load_model, plain_model

VERSION = 2
SEAL = ("state.version", "state.recipe", "state.model", "state.checksum")

_Width = Annotated[int, Field(ge=2, le=8)]
# How the names of the unchanging tensors end.
_FIXED = ("recipe", "model", "exponent", "weight_step", "zero_point")


class Recipe(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    model: str  # a hash of the float model
    options: dict[str, Any]  # those that decide the form of the quantized model
    shapes: dict[str, tuple[Annotated[int, Field(ge=1)], ...]]  # of one feed
    metadata: dict[str, str]
    layers: dict[str, tuple[_Width | tuple[_Width, ...], _Width]]  # weight bits, and input bits

    @property
    def plan(self) -> Plan:
        return {name: LayerPlan(*bits) for name, bits in self.layers.items()}

    def sealed(self, state: State, frame: Frame) -> State:
        """The state, with this recipe, its frame, and a checksum of all that no step changes."""
        seal: State = {
            "state.version": np.array(VERSION, np.int32),
            "state.recipe": np.frombuffer(self.model_dump_json().encode(), np.uint8),
            "state.model": _packed(frame),
        }
        state = seal | state | seal
        return state | {"state.checksum": checksum(state)}


def checksum(state: Mapping[str, np.ndarray]) -> np.ndarray:
    digest = hashlib.sha256()
    for name in sorted(name for name in state if name.endswith(_FIXED)):
        digest.update(name.encode() + state[name].astype("<i4").tobytes())
    return np.frombuffer(digest.digest(), np.uint8)


def model_in(state: State, most_bytes: int) -> Quantization:
    """The graph and the placement that a state was sealed with. The layers' weights are zeros."""
    record, _ = read_archive(io.BytesIO(state["state.model"].astype(np.uint8).data), most_bytes)
    return load_model(record, encoded=False)


def _packed(frame: Frame) -> Array:
    """Without the constants that only layers read, since the state's own tensors replace those."""
    layers = {layer.name: layer for layer in frame.layers.values()}
    replaced = {
        tensor.name
        for layer in layers.values()
        for tensor in layer.node.inputs[1:]
        if all(reader.name in layers for reader in tensor.outputs)
    }
    model, file = Quantization(frame.lowered, frame.placement, Encodings({}, {})), io.BytesIO()
    write_archive(file, plain_model(model, replaced), zipfile.ZIP_DEFLATED)
    return np.frombuffer(file.getvalue(), np.uint8)
