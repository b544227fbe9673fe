"""Readers for the files that hold arrays: .npy, .npz and ONNX's .pb. Nothing is unpickled."""

import math
import re
import struct
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import onnx
from onnx import numpy_helper

from onnxq.data.feeds import (
    LABEL_KEYS,
    Files,
    feed_part,
    match_keys,
    only_input,
    required,
    spare_keys,
)
from onnxq.data.labels import bad_labels, label_rows, target_reader
from onnxq.data.parts import MAX_SAMPLE_BYTES, Part, Reader, Values, arrange
from onnxq.data.stored import BLOCK_BYTES, GIB, Spool, Stored, in_file, parsing
from onnxq.errors import InputError
from onnxq.graph.interface import Array, InputSpec

# Real samples pack to about a quarter of their size. A run of zeros packs to a thousandth.
MAX_PACKING_RATIO = 200
FREELY_UNPACKED_BYTES = GIB
TEST_INPUT = re.compile(r"input_(\d+)\.pb", re.IGNORECASE)
_ZIP_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the extra field
_TRANSPOSE_BYTES = 1 << 25


def npz_parts(files: Files) -> Iterator[Part]:
    for path in files.paths:
        with parsing(path, "an .npz file") as file, zipfile.ZipFile(file) as archive:
            _check_packing(archive, path, files.spool)
            members = {
                entry.filename[:-4]: partial(_member, archive, entry, file, path, files.spool)
                for entry in archive.infolist()
                if entry.filename.endswith(".npy")
            }
            part = _keyed(members, files.inputs, str(path), stacked=path == files.root)
        yield part


def npy_parts(files: Files) -> Iterable[Part]:
    """Arrays that are named after inputs, or else samples of the only input."""
    root, inputs = files.root, files.inputs
    if groups := _named_by_input(files.paths, inputs):
        return (_named_npy(group, files) for group in groups)
    name, label_file = only_input(inputs, str(root)).name, root / "labels.npy"
    parts = (
        arrange({name: _npy(path, files.spool)}, None, inputs, str(path), stacked=path == root)
        for path in files.paths
        if path != label_file
    )
    if label_file in files.paths:
        return _with_labels(list(parts), _npy(label_file, files.spool), str(label_file))
    return files.labelled(parts)


def pb_parts(files: Files) -> Iterator[Part]:
    """A feed for each folder. A tensor goes to the input that it names, or else by its number."""
    names = [spec.name for spec in files.inputs]
    feeds: dict[Path, list[Path]] = defaultdict(list)
    for path in files.paths:
        feeds[path.parent].append(path)
    for folder, paths in feeds.items():
        feed = {}
        for path in paths:
            position = int(number[1]) if (number := TEST_INPUT.fullmatch(path.name)) else 0
            name, value = _pb(path, files.inputs[min(position, len(names) - 1)])
            feed[names[position] if name not in names and position < len(names) else name] = value
        yield feed_part(feed, files.inputs, str(paths[0] if len(paths) == 1 else folder))


def _keyed(
    arrays: Mapping[str, Callable[[], Stored]], inputs: list[InputSpec], origin: str, stacked: bool
) -> Part:
    """Arrays that no input needs are never unpacked."""
    keys, label_key = match_keys(arrays, inputs, origin)
    values: Values = {name: arrays[key]() for name, key in keys.items()}
    part = arrange(values, arrays[label_key]() if label_key else None, inputs, origin, stacked)
    return replace(part, spare=spare_keys(arrays, keys, label_key))


def _named_by_input(files: list[Path], inputs: list[InputSpec]) -> list[dict[str, Path]]:
    """Each feed's files by input, where the files or their folders are named after inputs."""
    names = {spec.name for spec in inputs}
    by_file = [(file.parent, file.stem, file) for file in files]
    by_folder = [(file.parent.parent / file.name, file.parent.name, file) for file in files]
    for layout in (by_file, by_folder):
        found = {name for _, name, _ in layout}
        # Beside a lone input's file, any other file may be a sample too.
        clear = len(required(inputs)) > 1 or found <= {*names, *LABEL_KEYS}
        if found & names and clear and (layout is by_file or len(found) > 1):
            groups: dict[Path, dict[str, Path]] = defaultdict(dict)
            for feed, name, file in layout:
                groups[feed][name] = file
            return list(groups.values())
    return []


def _named_npy(paths: dict[str, Path], files: Files) -> Part:
    """A file for each input, which is an .npz laid out on disk."""
    first, *others = paths.values()
    origin = " and ".join([str(first), *(str(path.relative_to(files.root)) for path in others[:3])])
    arrays = {key: partial(_npy, path, files.spool) for key, path in paths.items()}
    return _keyed(arrays, files.inputs, origin, stacked=files.root in (first, first.parent))


def _with_labels(parts: list[Part], stored: Stored, origin: str) -> Iterator[Part]:
    """One array of labels, shared out among the parts."""
    total, start = sum(part.count for part in parts), 0
    labels, targets = label_rows(stored, total), target_reader(stored, total)
    for part in parts:
        yield replace(
            part,
            labels=None if labels is None else labels[start : start + part.count],
            label_fault=bad_labels(stored, total, origin) if labels is None else "",
            targets=targets and partial(_shifted, targets, start),
        )
        start += part.count


def _shifted(read: Reader, start: int, index: int) -> Any:
    return read(start + index)


def _npy(path: Path, spool: Spool) -> Stored:
    with parsing(path, "an .npy file") as file:
        shape, by_column, dtype = _header(file, path.stat().st_size, path)
        stored = in_file(path, file.tell(), shape, dtype)
    return _by_row(stored, spool, path) if by_column else stored


def _pb(path: Path, spec: InputSpec) -> tuple[str, Any]:
    """The name and value in a file of ONNX's test data: an array, a list of them, or None."""
    with parsing(path, "a .pb file") as file:
        if path.stat().st_size > MAX_SAMPLE_BYTES:
            raise InputError(f"{path} is larger than the 2 GiB that a .pb file can hold.")
        content = file.read()
        if spec.optional:
            optional = onnx.OptionalProto.FromString(content)
            if optional.HasField("tensor_value"):
                return optional.name, _tensor(optional.tensor_value)
            present = optional.HasField("sequence_value")
            return optional.name, _tensors(optional.sequence_value) if present else None
        if spec.sequence:
            sequence = onnx.SequenceProto.FromString(content)
            return sequence.name, _tensors(sequence)
        tensor = onnx.TensorProto.FromString(content)
        return tensor.name, _tensor(tensor)


def _tensors(sequence: onnx.SequenceProto) -> list[Array]:
    return [_tensor(tensor) for tensor in sequence.tensor_values]


def _tensor(tensor: onnx.TensorProto) -> Array:
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        raise ValueError("its values are in another file")
    return numpy_helper.to_array(tensor)


def _check_packing(archive: zipfile.ZipFile, path: Path, spool: Spool) -> None:
    entries = archive.infolist()
    unpacked = sum(entry.file_size for entry in entries)
    allowed = max(FREELY_UNPACKED_BYTES, MAX_PACKING_RATIO * path.stat().st_size)
    if unpacked > allowed:
        raise InputError(
            f"{path} unpacks to {unpacked / GIB:.1f} GiB, past the limit of "
            f"{MAX_PACKING_RATIO} times its size. If it holds real samples, save them "
            "with numpy.savez."
        )
    spool.check_room(sum(entry.file_size for entry in entries if entry.compress_type), str(path))


def _member(
    archive: zipfile.ZipFile, entry: zipfile.ZipInfo, file: IO[bytes], path: Path, spool: Spool
) -> Stored:
    # zipfile bounds the memory that it unpacks into only for numpy's own two methods.
    if entry.compress_type not in {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}:
        raise ValueError("it is packed in a way that numpy does not write")
    with archive.open(entry) as member:
        shape, by_column, dtype = _header(member, entry.file_size, path)
        start = member.tell()
        chunks = _chunks(member, entry.file_size - start)
        if entry.compress_type:
            stored = spool.add(chunks, shape, dtype)
        else:
            for _ in chunks:  # reading to the end verifies the checksum
                pass
            file.seek(entry.header_offset)
            start += _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size)))
            stored = in_file(path, entry.header_offset + start, shape, dtype)
    return _by_row(stored, spool, path) if by_column else stored


def _chunks(member: IO[bytes], size: int) -> Iterator[bytes]:
    while chunk := member.read(BLOCK_BYTES):
        size -= len(chunk)
        yield chunk
    if size:
        raise ValueError("an array is cut short")


def _header(file: IO[bytes], size: int, path: Path) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """An .npy header's shape, whether the values lie column by column, and their type."""
    major, _ = np.lib.format.read_magic(file)
    read = (
        np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    )
    shape, by_column, dtype = read(file)
    if dtype.hasobject:
        raise InputError(
            f"{path} holds pickled Python objects, which are never loaded. Save plain arrays. "
            "Samples of different sizes go in a folder, one file each."
        )
    if min(shape, default=0) < 0 or not dtype.itemsize or dtype.subdtype:
        raise ValueError("its header is not valid")
    needed, found = math.prod(shape) * dtype.itemsize, size - file.tell()
    if needed != found:
        raise ValueError(f"its header declares {needed} bytes of values, and {found} follow")
    return shape, by_column and len(shape) > 1 and needed > 0, dtype


def _by_row(stored: Stored, spool: Spool, path: Path) -> Stored:
    """A copy in row-major order of an array that was saved in Fortran order."""
    spool.check_room(stored.size * stored.dtype.itemsize, str(path))
    count, *inner = stored.shape
    width = math.prod(inner)
    step = max(1, _TRANSPOSE_BYTES // (width * stored.dtype.itemsize))
    transposed = replace(stored, shape=(width, count))

    def rows(start: int) -> bytes:
        stop = min(start + step, count)
        if count * stored.dtype.itemsize < BLOCK_BYTES // 64:
            # Columns this short cost less to read whole than to seek through.
            runs = [block[:, start:stop].copy() for block in transposed.blocks(count)]
        else:
            runs = [stored.read(column * count + start, stop - start) for column in range(width)]
        return np.concatenate(runs).reshape(*inner[::-1], -1).tobytes(order="F")

    return spool.add(map(rows, range(0, count, step)), stored.shape, stored.dtype)
