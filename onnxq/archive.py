"""Zip files of arrays that come back from a user: checkpoints, training states and masks.

An archive is an .npz file, with or without a JSON record. Nothing in it is pickled.
"""

import json
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np

from onnxq.errors import brief
from onnxq.numerics import Array

RECORD = "run.json"
_ARRAY = "$array"  # in the record, {"$array": N} stands for the member N.npy


def write_archive(file: Path | IO[bytes], record: Any, compressed: bool = False) -> None:
    """`record` holds JSON values and arrays. An array that stands in it twice is stored once."""
    arrays: dict[int, tuple[int, Array]] = {}

    def numbered(array: Array) -> dict[str, int]:
        return {_ARRAY: arrays.setdefault(id(array), (len(arrays), array))[0]}

    def entry(name: str) -> zipfile.ZipInfo:  # undated, so that equal records give equal bytes
        info = zipfile.ZipInfo(name)
        info.compress_type = zipfile.ZIP_DEFLATED if compressed else zipfile.ZIP_STORED
        return info

    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(entry(RECORD), json.dumps(record, default=numbered, separators=(",", ":")))
        for number, array in arrays.values():
            with archive.open(entry(f"{number}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def read_archive(file: Path | IO[bytes], most_bytes: int) -> tuple[Any, dict[str, Array]]:
    """The record, or None if there is none, and every array by its name.

    Raises OSError if the file cannot be read, and ValueError if it is damaged.
    """
    try:
        with zipfile.ZipFile(file) as archive:
            if sum(member.file_size for member in archive.infolist()) > most_bytes:
                raise ValueError("its contents are far too large")
            names = archive.namelist()
            arrays = {n.removesuffix(".npy"): _read_array(archive, n) for n in names if n != RECORD}
            text = archive.read(RECORD) if RECORD in names else "null"

        def filled(entry: dict[str, Any]) -> Any:
            return arrays[str(entry[_ARRAY])] if entry.keys() == {_ARRAY} else entry

        return json.loads(text, object_hook=filled), arrays
    except OSError:
        raise
    except Exception as error:  # zipfile's errors share no base class
        raise ValueError(brief(error, 120)) from error


def member_names(path: Path) -> list[str]:
    """Empty for a file that is no archive."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.namelist()
    except Exception:  # as above
        return []


def _read_array(archive: zipfile.ZipFile, name: str) -> Array:
    """Memory fills only as data arrives, whatever shape the header claims."""
    with archive.open(name) as member:
        array: Array = np.lib.format.read_array(member, allow_pickle=False)
        if member.read(1):  # only at the end does zipfile verify the checksum
            raise ValueError(f"{name} is longer than its array")
        return array
