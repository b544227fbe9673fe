"""The exported step's files, and the checks on a state that comes back."""

import zipfile
from pathlib import Path

import numpy as np
from pydantic import ValidationError

from onnxq.errors import InputError, brief
from onnxq.files import check_version, staged
from onnxq.graph.program import Program
from onnxq.train.checkpoint import State
from onnxq.train.integer.frames import blank_state
from onnxq.train.integer.recipe import VERSION, Recipe, checksum, structure_of
from onnxq.train.integer.state import Frame

_STEP, _STATE = "step.onnx", "state.npz"
# A state holds 8 bytes for each of a model's 4-byte weights, and padding may double the weights.
_GROWTH, _SPARE_BYTES = 16, 2**26


def export_paths(folder: Path | None) -> tuple[Path, ...]:
    """What must be writable for `export_step`."""
    if folder is None:
        return ()
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give --export-step a folder, or a new name.")
    return (folder / _STEP, folder / _STATE) if folder.exists() else (folder,)


def export_step(step: Program, state: State, folder: Path) -> None:
    try:
        folder.mkdir(exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {folder}: {error.strerror}.") from error
    with staged(folder / _STEP) as model, staged(folder / _STATE) as arrays:
        model.write_bytes(step.embedded().SerializeToString(deterministic=True))
        with arrays.open("wb") as file:
            np.savez(file, allow_pickle=False, **state)


def read_state(path: Path, model: Program) -> tuple[State, Recipe]:
    try:
        state = _arrays(path, _GROWTH * model.nbytes + _SPARE_BYTES)
    except OSError as error:
        raise InputError(f"Cannot read the state {path}: {error.strerror or error}.") from error
    except Exception as error:  # zipfile's errors share no base class
        raise _damaged(path, brief(error, 120)) from error
    for name in ("state.version", "state.recipe", "state.checksum"):
        if name not in state:
            raise _damaged(path, f"it lacks {name!r}")
    if floats := [name for name, values in state.items() if values.dtype.kind not in "iu"]:
        raise _damaged(path, f"{floats[0]!r} does not hold integers")
    if state["state.version"].size != 1:
        raise _damaged(path, "its version is not one number")
    check_version(f"The state {path}", state["state.version"].item(), VERSION)
    if not np.array_equal(checksum(state), state["state.checksum"]):
        raise _damaged(path, "its recipe, weight steps, exponents or zero points were changed")
    try:
        return state, Recipe.model_validate_json(state["state.recipe"].astype(np.uint8).tobytes())
    except ValidationError as error:
        raise _damaged(path, "its recipe cannot be read") from error


def check_state(path: Path, state: State, recipe: Recipe, frame: Frame) -> None:
    """Refuse a state that no run of this frame's step could have led to."""
    if recipe.structure != structure_of(frame):
        raise InputError(
            f"The state {path} comes from a version of onnxq that lays the model out otherwise. "
            "Use the one that exported it."
        )
    for name, like in blank_state(frame).items():
        if name not in state:
            raise _damaged(path, f"it lacks {name!r}")
        if (state[name].shape, state[name].dtype) != (like.shape, like.dtype):
            raise _damaged(path, f"{name!r} is not {like.dtype} of shape {like.shape}")
    for name, (low, high) in frame.limits().items():
        if ((state[name] < low) | (state[name] > high)).any():
            raise _damaged(path, f"{name!r} holds values out of its range")


def _arrays(path: Path, most_bytes: int) -> State:
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > most_bytes:
            raise ValueError("it is far too large for this model")
        state = {}
        for name in archive.namelist():
            with archive.open(name) as member:
                state[name.removesuffix(".npy")] = np.lib.format.read_array(member)
    return state


def _damaged(path: Path, cause: str) -> InputError:
    return InputError(
        f"{path} is damaged, or is no training state ({cause}). Save every next.* output of the "
        "step, unchanged, under the name of its state.* input."
    )
