"""Keeps a uniform sample of each model's feeds. It needs only Python 3.8 and numpy.

Each feed gets a random key, and the lowest keys win. A winner is written at once, in a file named
after its key. So the folder is the whole state of the draw: threads and processes share it with no
lock, and it is a fair sample at any moment at which the program may die.
"""

from __future__ import annotations

import ctypes
import errno
import fnmatch
import functools
import hashlib
import json
import math
import os
import random
import shutil
import sys
import threading
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

MODELS = ".models.jsonl"  # in the output: a line for each model that was opened
FEED = "[0-9a-f]" * 16 + ".npz"
TALLY_BYTES = 256
SPARE_BYTES = 64 << 20  # of the disk, left for the program's own files
# IOBinding takes ONNX's number for a type, as well as numpy's type.
_TYPES = {1: "f4", 2: "u1", 3: "i1", 4: "u2", 5: "i2", 6: "i4", 7: "i8", 9: "?", 10: "f2", 11: "f8"}


def read_models(output: Path) -> dict[str, dict[str, Any]]:
    """The models by the names of their folders. Every process derives the same from the log."""
    models: dict[str, dict[str, Any]] = {}
    for line in (output / MODELS).read_bytes().splitlines():
        with suppress(ValueError):  # a line that a full disk cut short
            model = json.loads(line)
            if all(model["identity"] != known["identity"] for known in models.values()):
                name, number = model["stem"], 1
                while name.casefold() in map(str.casefold, models):
                    number += 1
                    name = f"{model['stem']}-{number}"
                models[name] = model
    return models


def file_identity(path: str) -> list[Any]:
    """The same through any link, and another once the file has been rewritten."""
    status = Path(path).stat()
    return [os.path.realpath(path), status.st_size, status.st_mtime_ns]


class Recorder:
    """`control` is a temporary folder with the settings. Recording ends when it is removed."""

    def __init__(self, control: str) -> None:
        self.control = Path(control)
        settings = json.loads((self.control / "settings.json").read_bytes())
        self.output = Path(settings["output"])
        self.max_samples, self.seed = settings["max_samples"], settings["seed"]
        self.attribute = f"_{self.control.name}"  # of sessions and bindings, for this recorder
        self.streams: dict[tuple[str, int, int], Stream] = {}
        self.warned = False

    def patch(self, sessions: Any) -> ExitStack:
        """Wrap the methods in onnxruntime's module of sessions. Closing the result undoes it."""
        session, binding, bind = sessions.Session, sessions.IOBinding, self._bind
        watchers: list[tuple[type, str, Callable[..., Any]]] = [
            (sessions.InferenceSession, "__init__", self._opened),
            (session, "run", self._run),
            (session, "run_async", self._run),
            (session, "run_with_ort_values", self._run_with_ort_values),
            (session, "run_with_iobinding", self._run_with_iobinding),
            (binding, "bind_cpu_input", lambda b, name, arr_on_cpu: bind(b, name, arr_on_cpu)),
            (binding, "bind_ortvalue_input", lambda b, name, ortvalue: bind(b, name, ortvalue)),
            (binding, "bind_input", self._bind_input),
            (binding, "clear_binding_inputs", lambda b: self._bound(b).clear),
        ]
        undo = ExitStack()
        for owner, name, watch in watchers:
            if method := vars(owner).get(name):  # an old onnxruntime lacks some
                setattr(owner, name, self._watched(method, watch))
                undo.callback(setattr, owner, name, method)
        return undo

    def _watched(self, method: Callable[..., Any], watch: Callable[..., Any]) -> Callable[..., Any]:
        """`watch` sees the arguments first, and returns what to do if the call goes well."""

        @functools.wraps(method)
        def watched(*args: Any, **kwargs: Any) -> Any:
            finish = self._guarded(watch, *args, **kwargs)
            result = method(*args, **kwargs)
            if finish:
                self._guarded(finish)
            return result

        return watched

    def _guarded(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """No failure of ours may reach the program."""
        try:
            return step(*args, **kwargs)
        except Exception as error:
            if not self.warned and os.path.exists(self.control):  # noqa: PTH110, never raises
                self.warned = True
                with suppress(Exception):
                    sys.stderr.write(f"onnxq: Some feeds are not recorded: {error}.\n")
            return None

    def _opened(self, session: Any, /, *_: Any, **__: Any) -> Callable[[], object]:
        """The model is noted now: by the first run, a relative path may lead elsewhere."""
        vars(session).pop(self.attribute, None)
        return lambda: self._name(session)

    def _run(self, session: Any, output_names: Any, input_feed: Any, *_: Any, **__: Any) -> Any:
        if not (name := self._name(session)):
            return None
        place = name, os.getpid(), threading.get_ident()
        if place not in self.streams:
            self.streams[place] = Stream(self, name)
        return self.streams[place].offer(session, input_feed)

    def _run_with_ort_values(
        self, session: Any, output_names: Any, input_dict_ort_values: Any, run_options: Any = None
    ) -> Any:
        return self._run(session, output_names, input_dict_ort_values)

    def _run_with_iobinding(self, session: Any, iobinding: Any, run_options: Any = None) -> Any:
        return self._run(session, None, self._bound(iobinding))

    def _bound(self, binding: Any) -> dict[str, Any]:
        return vars(binding).setdefault(self.attribute, {})

    def _bind(self, binding: Any, name: str, value: Any) -> Callable[[], None]:
        """Like onnxruntime, read a contiguous array at each run, and copy any other at once."""
        value = np.asarray(value, order="C") if isinstance(value, np.ndarray) else value
        return lambda: self._bound(binding).update({name: value})

    def _bind_input(self, binding: Any, name: str, *where: Any, **named: Any) -> Callable[[], None]:
        return self._bind(binding, name, functools.partial(_at_address, *where, **named))

    def _name(self, session: Any) -> str | None:
        """The name of the folder for a session's feeds. A failure is not tried again."""
        if self.attribute not in vars(session):
            vars(session)[self.attribute] = self._guarded(self._register, session)
        return vars(session)[self.attribute]

    def _register(self, session: Any) -> str:
        self.control.stat()  # fails once the recording has ended
        identity: object
        if content := session._model_bytes:
            identity = stem = hashlib.sha256(content).hexdigest()[:12]
            path = self.output / f"{stem}.onnx"
            if not path.exists():
                with _written(path, len(content)) as draft:
                    draft.write_bytes(content)
        else:
            path = Path(os.fsdecode(session._model_path)).absolute()
            identity, stem = file_identity(str(path)), path.stem.strip(".") or "model"
        for _ in range(2):
            for name, model in read_models(self.output).items():
                if model["identity"] == identity:
                    return name
            entry = {"stem": stem, "path": str(path), "identity": identity}
            _append(self.output / MODELS, f"\n{json.dumps(entry)}".encode())
        raise OSError(f"cannot write {self.output / MODELS}")


class Stream:
    """The feeds that one thread of one process gives to one model.

    Its tally is a record of a fixed size in a shared file: the count of feeds, and why any was
    lost. That is rewritten after each run, so it is right after a crash, and needs no new space.
    """

    def __init__(self, recorder: Recorder, name: str) -> None:
        self.folder, self.max_samples = recorder.output / name, recorder.max_samples
        self.tally = recorder.control / "tallies" / name
        self.offset = _append(self.tally, b"0".ljust(TALLY_BYTES))
        self.random = random.Random(f"{recorder.seed} {self.offset}")
        self.threshold = 1 << 64  # no key at or above this can win. It only ever falls
        self.count, self.fault = 0, ""

    def offer(self, session: Any, feed: Any) -> Callable[[], None]:
        """Copy a winner before the run, which may change it, and keep it if the run succeeds."""
        key, arrays, fault = self.random.getrandbits(64), None, ""
        if key < self.threshold:
            try:
                arrays = _arrays(session, feed)
            except Exception as error:
                fault = str(error) or type(error).__name__

        def finish() -> None:
            self.count += 1
            self.fault = self.fault or fault
            self._write_tally()  # fails once the recording has ended
            if arrays is not None:
                try:
                    self._keep(key, arrays)
                except OSError as error:
                    self.fault = f"they could not be written ({error.strerror})"
                    self._write_tally()

        return finish

    def _write_tally(self) -> None:
        # A file that stayed open might be closed by the program, and its number given to another.
        file = os.open(self.tally, os.O_WRONLY)
        try:
            os.lseek(file, self.offset, os.SEEK_SET)
            line = f"{self.count} {' '.join(self.fault.split())}".encode(errors="replace")
            os.write(file, line[:TALLY_BYTES].ljust(TALLY_BYTES))
        finally:
            os.close(file)

    def _keep(self, key: int, arrays: dict[str, Any]) -> None:
        self.folder.mkdir(exist_ok=True)
        size = sum(array.nbytes for array in arrays.values())
        with _written(self.folder / f"{key:016x}.npz", size) as draft:
            _save(draft, arrays)
        kept = sorted(fnmatch.filter(os.listdir(self.folder), FEED))  # noqa: PTH208, glob is slow
        for name in kept[self.max_samples :]:
            (self.folder / name).unlink(missing_ok=True)
        if len(kept) >= self.max_samples:
            self.threshold = int(kept[self.max_samples - 1][:16], 16)


def _arrays(session: Any, feed: Any) -> dict[str, Any]:
    """A copy of a feed, in the form that --data takes. The error says why there is none."""
    arrays = {}
    for spec in session.get_inputs():
        value = feed.get(spec.name)
        if value is None and spec.type.startswith("optional"):
            continue
        if value is None:
            raise ValueError(f"{spec.name!r} was bound before the recording began")
        array = _array(value, spec)
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise ValueError(f"{spec.name!r} held NaN or infinity")
        arrays[spec.name] = array
    return arrays


def _array(value: Any, spec: Any) -> Any:
    if callable(value):
        value = value()
    elif hasattr(value, "is_tensor"):  # an OrtValue
        value = value.numpy()
    if "map(" in spec.type:
        raise ValueError(f"{spec.name!r} is a map, not a tensor")
    if "seq(" in spec.type and len({np.shape(element) for element in value}) != 1:
        raise ValueError(f"{spec.name!r} was a sequence with no one shape for its elements")
    array = np.array(value, order="C")
    if array.dtype.kind == "S":
        return np.char.decode(array, "utf-8")
    return array.astype(str) if array.dtype.hasobject else array


def _at_address(
    device_type: str, device_id: int, element_type: Any, shape: Any, buffer_ptr: int
) -> Any:
    if device_type != "cpu":
        raise ValueError(f"an input was bound by its address on {device_type}, not on the CPU")
    dtype = np.dtype(_TYPES.get(element_type, element_type))
    content = ctypes.string_at(buffer_ptr, math.prod(shape) * dtype.itemsize)
    return np.frombuffer(content, dtype).reshape(shape)


def _save(path: Path, arrays: dict[str, Any]) -> None:
    """As numpy.savez, which would pickle, and would take an input named `file` for its own."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


@contextmanager
def _written(path: Path, size: int) -> Iterator[Path]:
    """A hidden draft that becomes `path`, so that no crash leaves half a file."""
    if shutil.disk_usage(path.parent).free < size + SPARE_BYTES:
        raise OSError(errno.ENOSPC, "the disk is nearly full")
    draft = path.with_name(f".{os.getpid()}-{threading.get_ident()}.draft")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _append(path: Path, content: bytes) -> int:
    """Add to a file that others add to as well, in one write. Returns where it came to lie."""
    with path.open("ab", buffering=0) as file:
        file.write(content)
        return file.tell() - len(content)
