"""The exported step's files, and the checks on a state that comes back."""

import hashlib
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import onnx
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from onnxq.archive import read_archive, write_archive
from onnxq.errors import InputError, brief
from onnxq.files import check_version, staged
from onnxq.graph.interface import Array
from onnxq.graph.layers import find_layers
from onnxq.graph.program import Program
from onnxq.spec.model import Encodings, QuantizedModel
from onnxq.spec.plan import LayerPlan, Plan
from onnxq.train.checkpoint import State
from onnxq.train.integer.state import WEIGHT_TYPES, Structure, blank_state, weight_fraction
from onnxq.train.stored import load_model, plain_model

VERSION = 3
STEP_FILE, STATE_FILE = "step.onnx", "state.npz"
STEP_NAME = "training step"  # of its graph
# The arrays that describe a state, and that a step only hands on.
HEADER = ("state.version", "state.recipe", "state.model", "state.checksum")

_Bits = Annotated[int, Field(ge=2, le=8)]
# How the names of the unchanging tensors end.
_FIXED = ("recipe", "model", "exponent", "weight_step", "weight_fraction", "zero_point")
# A state holds 8 bytes for each of a model's 4-byte weights, and padding may double the weights.
_GROWTH, _SPARE_BYTES = 16, 2**26


class Recipe(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    model: str  # a hash of the float model
    options: dict[str, Any]  # those that decide the form of the quantized model
    shapes: dict[str, tuple[Annotated[int, Field(ge=1)], ...]]  # of one feed
    metadata: dict[str, str]
    layers: dict[str, tuple[_Bits | tuple[_Bits, ...], _Bits]]  # weight bits, and input bits
    structure: str = Field("", exclude=True)  # version 1 had this hash in place of the graph

    @property
    def plan(self) -> Plan:
        return {name: LayerPlan(*bits) for name, bits in self.layers.items()}

    def with_header(self, state: State, structure: Structure) -> State:
        """The state with this recipe, the structure, and a checksum of what no step changes."""
        header: State = {
            "state.version": np.array(VERSION, np.int32),
            "state.recipe": np.frombuffer(self.model_dump_json().encode(), np.uint8),
            "state.model": _packed(structure),
        }
        state = header | state | header
        return state | {"state.checksum": checksum(state)}


def checksum(state: Mapping[str, np.ndarray]) -> np.ndarray:
    digest = hashlib.sha256()
    for name in sorted(name for name in state if name.endswith(_FIXED)):
        digest.update(name.encode() + state[name].astype("<i4").tobytes())
    return np.frombuffer(digest.digest(), np.uint8)


def _packed(structure: Structure) -> Array:
    """Without the constants that only layers read, since the state's own tensors replace those."""
    layers = {layer.name: layer for layer in structure.layers.values()}
    replaced = {
        tensor.name
        for layer in layers.values()
        for tensor in layer.node.inputs[1:]
        if all(reader.name in layers for reader in tensor.outputs)
    }
    model = QuantizedModel(structure.lowered, structure.placement, Encodings({}, {}))
    file = io.BytesIO()
    write_archive(file, plain_model(model, replaced), compressed=True)
    return np.frombuffer(file.getvalue(), np.uint8)


def is_step(path: Path) -> bool:
    model = onnx.load(path, "protobuf", load_external_data=False)
    return (model.producer_name, model.graph.name) == ("onnxq", STEP_NAME)


def is_untrained(path: Path) -> bool:
    """Raises for most files that are no state."""
    with np.load(path) as state:
        return "state.recipe" in state and not state["state.step"].any()


def export_step(step: Program, state: State, folder: Path) -> None:
    try:
        folder.mkdir(exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {folder}: {error.strerror}.") from error
    with staged(folder / STEP_FILE) as model, staged(folder / STATE_FILE) as arrays:
        model.write_bytes(step.embedded().SerializeToString(deterministic=True))
        with arrays.open("wb") as file:
            np.savez(file, allow_pickle=False, **state)


def read_state(path: Path, model: Program) -> tuple[State, Recipe]:
    """Of any version up to this one, with all that no step changes as it was exported."""
    try:
        _, state = read_archive(path, _most_bytes(model))
    except OSError as error:
        raise InputError(f"Cannot read the state {path}: {error.strerror or error}.") from error
    except ValueError as error:
        raise _damaged(path, str(error)) from error
    for name in ("state.version", "state.recipe", "state.checksum"):
        if name not in state:
            raise _damaged(path, f"it lacks {name!r}")
    if floats := [name for name, values in state.items() if values.dtype.kind not in "iu"]:
        raise _damaged(path, f"{floats[0]!r} does not hold integers")
    if state["state.version"].size != 1:
        raise _damaged(path, "its version is not one number")
    check_version(f"The state {path}", state["state.version"].item(), VERSION, oldest=1)
    if not np.array_equal(checksum(state), state["state.checksum"]):
        raise _damaged(
            path, "its recipe, model, weight scales, exponents or zero points were changed"
        )
    try:
        return state, Recipe.model_validate_json(state["state.recipe"].astype(np.uint8).tobytes())
    except ValidationError as error:
        raise _damaged(path, "its recipe cannot be read") from error


def read_model_in(path: Path, state: State, model: Program) -> QuantizedModel:
    """The graph and the placement that a state was exported with. The layers' weights are zeros."""
    try:
        file = io.BytesIO(state["state.model"].astype(np.uint8).data)
        found = load_model(read_archive(file, _most_bytes(model))[0], encoded=False)
    except Exception as error:  # a wrong record's errors share no base class
        raise _damaged(path, f"its model cannot be read: {brief(error, 120)}") from error
    layers = find_layers(found.lowered.graph).values()
    if sum(layer.weight.size for layer in layers) > _most_bytes(model):
        raise _damaged(path, "its model is far too large")
    return found


def check_state(path: Path, state: State, structure: Structure) -> None:
    """Refuse a state that no run of this structure's step could have led to."""
    for name, like in blank_state(structure).items():
        key, _, part = name.rpartition(".")
        if part.endswith("_velocity") or (part == "weight_fraction" and name not in state):
            continue  # what does not learn has no velocity, and old states have no such entry
        if name not in state:
            raise _damaged(path, f"it lacks {name!r}")
        dtype = np.dtype(
            WEIGHT_TYPES.get(weight_fraction(state, key)) if part == "weight" else like.dtype
        )
        if part == "bias_exponent" and state[name].ndim:  # one for each channel
            like = state[f"{key}.bias"]
        if (state[name].shape, state[name].dtype) != (like.shape, dtype):
            raise _damaged(path, f"{name!r} is not {dtype} of shape {like.shape}")
    for name, (low, high) in structure.limits(state).items():
        if ((state[name] < low) | (state[name] > high)).any():
            raise _damaged(path, f"{name!r} holds values out of its range")


def _most_bytes(model: Program) -> int:
    return _GROWTH * model.nbytes + _SPARE_BYTES


def _damaged(path: Path, cause: str) -> InputError:
    return InputError(
        f"{path} is damaged, or is no training state ({cause}). Save every next.* output of the "
        "step, unchanged, under the name of its state.* input."
    )
