"""Where a run stands, and the file that lets it go on from there.

The file is a zip of `run.json` and one .npy for each array.
"""

import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from pydantic import BaseModel, ConfigDict

from onnxq.errors import InputError, brief
from onnxq.files import staged, unknown_version
from onnxq.graph.interface import Array
from onnxq.train.method import Method

State = dict[str, Array]

_VERSION = 2
# Version 1 had one method, and did not record it.
_FIRST_METHOD = Method(lasting_share=1, finest_logit_step=0, logits_as_values=False)
_RECORD = "run.json"
_LARGEST_RECORD = 2**24  # bytes
_AFRESH = "Delete it, or give --checkpoint another file, to start afresh."


@dataclass(frozen=True)
class Score:
    """A written model on the held-back samples."""

    loss: float
    top1: float | None = None  # percent, where labels are learned


@dataclass(frozen=True)
class Position:
    step: int
    state: State
    losses: tuple[float, ...] = ()  # the mean of each epoch so far
    scores: tuple[Score, ...] = ()
    best: State | None = None  # None until a state beats the model that training began with
    best_score: Score | None = None


class _Header(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")
    version: int


class _Phase(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants", extra="forbid")
    step: int
    losses: tuple[float, ...]
    scores: tuple[Score, ...]
    best_score: Score | None


class _Record(_Header):
    identity: dict[str, str]
    phases: dict[str, _Phase]
    method: Method = _FIRST_METHOD


@dataclass(frozen=True)
class Checkpoint:
    """Without a path, nothing is kept."""

    path: Path | None = None
    identity: Mapping[str, str] = field(default_factory=dict)  # what must not change, by name
    method: Method = field(default_factory=Method)
    _stored: Mapping[str, _Phase] = field(default_factory=dict)
    _positions: dict[str, Position] = field(default_factory=dict)

    @classmethod
    def open(cls, path: Path, identity: Mapping[str, str]) -> "Checkpoint":
        """Refuses a file that another run wrote."""
        if not path.exists():
            return cls(path, identity)
        record = _read_record(path)
        names = {**identity, **record.identity}
        if changed := [name for name in names if identity.get(name) != record.identity.get(name)]:
            raise InputError(
                f"The checkpoint {path} is from a run with different {', '.join(changed)}. "
                f"Repeat that run's command to resume it. {_AFRESH}"
            )
        return cls(path, identity, record.method, record.phases)

    @property
    def resumed(self) -> bool:
        return bool(self._stored)

    def position(self, phase: str, like: State, steps: int) -> Position | None:
        """Where the phase stood. Its arrays must have the names, types and shapes of `like`."""
        if self.path is None or (stored := self._stored.get(phase)) is None:
            return None
        if not 0 < stored.step <= steps or not stored.losses:
            raise _damaged(self.path, f"{phase} stands at step {stored.step} of {steps}")
        state = _read_state(self.path, f"{phase}/state", like)
        best = _read_state(self.path, f"{phase}/best", like) if stored.best_score else None
        self._positions[phase] = Position(state=state, best=best, **dict(stored))
        return self._positions[phase]

    def save(self, phase: str, position: Position) -> None:
        if self.path is None:
            return
        self._positions[phase] = position
        phases = {
            name: _Phase(**{key: getattr(at, key) for key in _Phase.model_fields})
            for name, at in self._positions.items()
        }
        record = _Record(
            version=_VERSION, identity=dict(self.identity), phases=phases, method=self.method
        )
        with staged(self.path) as draft, zipfile.ZipFile(draft, "w") as archive:
            archive.writestr(zipfile.ZipInfo(_RECORD), record.model_dump_json())
            for name, at in self._positions.items():
                _write_state(archive, f"{name}/state", at.state)
                _write_state(archive, f"{name}/best", at.best or {})


def _write_state(archive: zipfile.ZipFile, folder: str, state: State) -> None:
    """Arrays go by number, since their names are the model's and may hold any text."""
    for number, name in enumerate(sorted(state)):
        with archive.open(f"{folder}/{number}.npy", "w", force_zip64=True) as member:
            np.lib.format.write_array(member, np.array(state[name], order="C"), (1, 0), False)


def _read_record(path: Path) -> _Record:
    try:
        with zipfile.ZipFile(path) as archive, archive.open(_RECORD) as member:
            text = member.read(_LARGEST_RECORD)
        version = _Header.model_validate_json(text).version
        if version in (1, _VERSION):
            return _Record.model_validate_json(text)
    except Exception as error:  # zipfile's errors share no base class
        raise _damaged(path, brief(error, 120)) from error
    raise unknown_version(f"The checkpoint {path}", version, _VERSION)


def _read_state(path: Path, folder: str, like: State) -> State:
    try:
        with zipfile.ZipFile(path) as archive:
            found = {
                name: _read_array(archive, f"{folder}/{number}.npy", np.asarray(like[name]))
                for number, name in enumerate(sorted(like))
            }
    except Exception as error:  # zipfile's errors share no base class
        raise _damaged(path, brief(error, 120)) from error
    return {name: found[name] for name in like}


def _read_array(archive: zipfile.ZipFile, name: str, like: Array) -> Array:
    """Reads no more than `like` holds, whatever the file declares."""
    with archive.open(name) as member:
        np.lib.format.read_magic(member)
        if np.lib.format.read_array_header_1_0(member) != (like.shape, False, like.dtype):
            raise ValueError(f"{name} has the wrong shape or type")
        # Asking for one byte more reaches the end, where zipfile verifies the checksum.
        return np.frombuffer(member.read(like.nbytes + 1), like.dtype).reshape(like.shape).copy()


def _damaged(path: Path, cause: str) -> InputError:
    return InputError(f"{path} is damaged, or is no checkpoint ({cause}). {_AFRESH}")
