"""Keeping a very large model's weights on disk, so that memory holds only those in use."""

import mmap
import tempfile
import weakref
from pathlib import Path
from typing import IO

import numpy as np

from onnxq.errors import InputError
from onnxq.graph.interface import Array

LARGE_FILE = 256 * 2**20
_LARGE_ARRAY = 2**20
_ALIGNMENT = 64

_model_maps: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()
# Many rewritten weights share one temporary file, which goes when the last of them does.
_spills: weakref.WeakKeyDictionary[mmap.mmap, IO[bytes]] = weakref.WeakKeyDictionary()


def mapped(file: Path) -> memoryview:
    """A weights file's bytes. While any is in use, rewritten weights go to disk too."""
    with file.open("rb") as handle:
        pages = mmap.mmap(handle.fileno(), 0, access=mmap.ACCESS_READ)
    _model_maps.add(pages)
    return memoryview(pages)


def paged(values: Array) -> Array:
    """A rewritten or quantized weight, moved to a temporary file if the model's own are mapped."""
    if values.nbytes < _LARGE_ARRAY or values.dtype.hasobject or not _model_maps:
        return values
    try:
        roomy = (m for m, file in _spills.items() if len(m) - file.tell() >= values.nbytes)
        pages = next(roomy, None) or _new_spill(max(values.nbytes, LARGE_FILE))
        file = _spills[pages]
        start = file.tell()
        np.ascontiguousarray(values).view(np.uint8).tofile(file)
        file.seek(-file.tell() % _ALIGNMENT, 1)
    except OSError as error:
        raise InputError(
            f"There is no room for weights in {tempfile.gettempdir()}. "
            "Set TMPDIR to a folder with more room."
        ) from error
    return np.frombuffer(pages, values.dtype, values.size, start).reshape(values.shape)


def _new_spill(size: int) -> mmap.mmap:
    file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
    file.truncate(size)
    pages = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
    _spills[pages] = file
    weakref.finalize(pages, file.close)
    return pages


def release_pages() -> None:
    """Give back the memory of all mapped weights. They are read again where they are needed."""
    if hasattr(mmap, "MADV_DONTNEED"):  # Windows trims mapped pages by itself
        for pages in [*_model_maps, *_spills]:
            pages.madvise(mmap.MADV_DONTNEED)
