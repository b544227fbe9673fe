"""Arrays that are read a piece at a time, from memory, a file or a temporary file.

Files are read and never mapped, because mapped pages stay in a process's resident memory.
"""

import io
import math
import tempfile
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from onnxq.errors import InputError, brief
from onnxq.graph.interface import Array

GIB = 1 << 30
BLOCK_BYTES = 1 << 22
MAX_UNPACKED_BYTES = 64 * GIB


@dataclass(frozen=True, slots=True)
class Stored:
    """An array's shape and type, and a way to read any run of its values."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[int, int], Array]  # `count` values from `start`, in row-major order

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def whole(self) -> Array:
        return self.piece(self.shape, 0)

    def piece(self, shape: tuple[int, ...], index: int) -> Array:
        """The array cut into equal pieces of `shape`, and one of them."""
        size = math.prod(shape)
        return self.read(index * size, size).reshape(shape)

    def blocks(self, width: int = 1) -> Iterator[Array]:
        """All the values, a few megabytes at a time, as rows of `width`."""
        step = max(1, BLOCK_BYTES // max(1, width * self.dtype.itemsize)) * width
        for start in range(0, self.size, step):
            yield self.read(start, min(step, self.size - start)).reshape(-1, width)


@dataclass(frozen=True, slots=True)
class Pieces:
    """Reads an array's equal pieces by their numbers."""

    stored: Stored
    shape: tuple[int, ...]
    convert: Callable[[Array], Array] = np.asarray

    def __call__(self, index: int) -> Array:
        return self.convert(self.stored.piece(self.shape, index))

    def run(self, start: int, count: int) -> Array:
        """[count, *shape]: pieces that follow each other, in one read."""
        size = math.prod(self.shape)
        values = self.stored.read(start * size, count * size)
        return self.convert(values.reshape(count, *self.shape))


def in_memory(array: Array) -> Stored:
    # Flattening a transposed array would copy all of it.
    flat = array.reshape(-1) if array.flags.c_contiguous else None

    def read(start: int, count: int) -> Array:
        return (array.flat if flat is None else flat)[start : start + count]

    return Stored(array.shape, array.dtype, read)


def in_file(path: Path, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Stored:
    return Stored(shape, dtype, partial(_read_file, path, offset, dtype))


def lost_in_cast(values: Array, dtype: np.dtype) -> Array:
    """Where a cast changes a value by more than a float's rounding."""
    with np.errstate(all="ignore"):
        converted = values.astype(dtype)
        return converted != values if dtype.kind in "biu" else ~np.isfinite(converted)


class Spool:
    """One nameless temporary file, which the system removes however the process ends.

    Threads may use it at the same time.
    """

    def __init__(self) -> None:
        self._size = 0
        self._lock = threading.RLock()  # the chunks to add may be read from this same file

    def add(self, chunks: Iterable[bytes], shape: tuple[int, ...], dtype: np.dtype[Any]) -> Stored:
        with self._lock:
            offset = self._size
            for chunk in chunks:
                with _spooling():
                    self._file.seek(self._size)
                    self._size += self._file.write(chunk)
                    self._file.flush()
        return Stored(shape, dtype, partial(self._read, offset, dtype))

    def check_room(self, size: int, origin: str) -> None:
        if self._size + size > MAX_UNPACKED_BYTES:
            raise InputError(
                f"{origin} takes the unpacked data past the limit of "
                f"{MAX_UNPACKED_BYTES // GIB} GiB. "
                "Give fewer samples, or save them with numpy.savez, which is read in place."
            )

    @cached_property
    def _file(self) -> IO[bytes]:
        # Closing the bare file flushes nothing, so it cannot fail on a full disk.
        file = tempfile.TemporaryFile(prefix="onnxq-", buffering=0)  # noqa: SIM115
        weakref.finalize(self, file.close)
        return io.BufferedRandom(file)

    def _read(self, offset: int, dtype: np.dtype[Any], start: int, count: int) -> Array:
        with self._lock, _spooling():
            return _read_values(self._file, offset, dtype, start, count)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn the system's refusal to read `path` into a message."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read the data {path}: {error.strerror or error}.") from error


@contextmanager
def parsing(path: Path, kind: str) -> Iterator[IO[bytes]]:
    """The open file, which should be `kind`. Whatever fails in the block is taken for damage."""
    with reading(path), path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            yield file
        except InputError:
            raise
        except Exception as error:  # the parsers raise a dozen unrelated types on damaged bytes
            raise InputError(
                f"{path} is damaged or is not {kind} ({brief(error, 120)}). "
                "Save it again, or remove it."
            ) from error


def _read_file(path: Path, offset: int, dtype: np.dtype[Any], start: int, count: int) -> Array:
    with reading(path), path.open("rb") as file:
        return _read_values(file, offset, dtype, start, count)


def _read_values(file: Any, offset: int, dtype: np.dtype[Any], start: int, count: int) -> Array:
    values = np.empty(count, dtype)
    file.seek(offset + start * dtype.itemsize)
    if file.readinto(values.view(np.uint8)) != values.nbytes:
        raise OSError("it was cut short while in use")
    return values


@contextmanager
def _spooling() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot keep samples in the temporary folder: {error.strerror or error}. "
            "Set TMPDIR to a folder with room, or use fewer samples."
        ) from error
