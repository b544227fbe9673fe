"""Records that hold arrays, as a zip of `run.json` and one .npy for each array."""

import json
import zipfile
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from functools import singledispatch
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np
from pydantic import ConfigDict, TypeAdapter

from onnxq.graph.interface import Array

Kind = TypeVar("Kind")

RECORD = "run.json"
_ARRAY = "$array"  # in the record, {"$array": N} stands for the member N.npy


@singledispatch
def plain(value: Any) -> Any:
    """The value as dicts, lists, numbers, text and arrays. A dataclass goes by its field names."""
    if is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, frozenset | tuple | list):
        return list(map(plain, sorted(value) if isinstance(value, frozenset) else value))
    return value.item() if isinstance(value, np.generic) else value


def typed(kind: type[Kind], stored: Any) -> Kind:
    """The way back from `plain`. Raises if `stored` is not of this kind."""
    config = ConfigDict(arbitrary_types_allowed=True)
    return TypeAdapter(tuple[kind], config=config).validate_python([stored])[0]  # type: ignore[valid-type]


def write_archive(file: Path | IO[bytes], record: Any, compression: int = 0) -> None:
    """`record` is plain. An array that stands in it several times is stored once."""
    arrays: dict[int, tuple[int, Array]] = {}

    def numbered(array: Array) -> dict[str, int]:
        return {_ARRAY: arrays.setdefault(id(array), (len(arrays), array))[0]}

    def entry(name: str) -> zipfile.ZipInfo:  # undated, so that equal records give equal bytes
        info = zipfile.ZipInfo(name)
        info.compress_type = compression
        return info

    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(entry(RECORD), json.dumps(record, default=numbered, separators=(",", ":")))
        for number, array in arrays.values():
            with archive.open(entry(f"{number}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def read_archive(file: Path | IO[bytes], most_bytes: int) -> tuple[Any, dict[str, Array]]:
    """The plain record, or None for an .npz, and every array by its member's name."""
    with zipfile.ZipFile(file) as archive:
        if sum(member.file_size for member in archive.infolist()) > most_bytes:
            raise ValueError("its contents are far too large")
        names = archive.namelist()
        arrays = {n.removesuffix(".npy"): _read_array(archive, n) for n in names if n != RECORD}
        text = archive.read(RECORD) if RECORD in names else "null"

    def filled(entry: dict[str, Any]) -> Any:
        return arrays[str(entry[_ARRAY])] if entry.keys() == {_ARRAY} else entry

    return json.loads(text, object_hook=filled), arrays


def _read_array(archive: zipfile.ZipFile, name: str) -> Array:
    with archive.open(name) as member:
        array: Array = np.lib.format.read_array(member, allow_pickle=False)
        if member.read(1):  # only at the end does zipfile verify the checksum
            raise ValueError(f"{name} is longer than its array")
        return array
