"""Finding the data in a file or a folder."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from onnxq.data.arrays import open_npz, read_npy, read_pb
from onnxq.data.feeds import LABEL_KEYS, from_python, match_keys, only_input, required
from onnxq.data.parts import Arrays, Part, arrange
from onnxq.data.stored import Spool, Stored, reading
from onnxq.data.values import bad_labels, label_rows
from onnxq.errors import InputError
from onnxq.graph.interface import InputSpec

IMAGES = "images"
# Also those that cannot be decoded: a message is better than a class that shrinks unseen.
_IMAGE_SUFFIXES = (
    ".jpg .jpeg .jpe .jfif .jif .pjpeg .pjp .png .apng .webp .bmp .dib .tif .tiff .gif .ppm .pgm "
    ".pbm .pnm .avif .heic .heif .jxl .jp2 .tga"
)
_KINDS = {".npz": ".npz", ".npy": ".npy", ".pb": ".pb"} | dict.fromkeys(
    _IMAGE_SUFFIXES.split(), IMAGES
)
_TEST_INPUT = re.compile(r"input_(\d+)\.pb", re.IGNORECASE)
_FORMS = "an .npz, an .npy, or a folder of those, of images or of test_data_set_*/input_*.pb"


def find_files(path: Path) -> tuple[str, list[Path]]:
    """The kind of data at a path, and its files. In a folder the commonest kind is the data."""
    with reading(path):
        path.stat()
        found = _walk(path) if path.is_dir() else [path] * path.is_file()
        kinds: dict[str, list[Path]] = defaultdict(list)
        for file in found:
            kind = _KINDS.get(file.suffix.lower())
            if kind and (kind != ".pb" or file == path or _TEST_INPUT.fullmatch(file.name)):
                kinds[kind].append(file)
    if not kinds:
        raise InputError(f"{path} holds no data in a known form. Give {_FORMS}.")
    return max(kinds.items(), key=lambda item: (len(item[1]), item[0] != IMAGES))


def folder_labels(root: Path, files: list[Path]) -> list[int] | None:
    """Each file's class, from its subfolder: the folder's number, or else its place when sorted."""
    depth = len(root.parts)
    if any(len(file.parts) < depth + 2 for file in files):
        return None
    folders = [file.parts[depth] for file in files]
    if all(re.fullmatch(r"\d{1,18}", name) for name in set(folders)):
        return [int(name) for name in folders]
    with reading(root):
        # A class with no samples still takes its place in the order.
        empty = {path.name for path in _entries(root) if path.is_dir() and not _entries(path)}
    classes = {name: index for index, name in enumerate(sorted({*folders, *empty}))}
    return [classes[name] for name in folders] if len(classes) > 1 else None


def array_parts(
    root: Path, kind: str, files: list[Path], inputs: list[InputSpec], spool: Spool
) -> Iterator[Part]:
    if kind == ".pb":
        found = (_test_data_set(group, inputs) for group in _by_folder(files))
    elif kind == ".npz":
        found = (_npz(file, inputs, spool, stacked=file == root) for file in files)
    elif groups := _named_by_input(files, inputs):
        found = (_named_npy(group, root, inputs, spool) for group in groups)
    else:
        return _npy_parts(root, files, inputs, spool)
    return (arrange(arrays, inputs) for arrays in found)


def _entries(folder: Path) -> list[Path]:
    """What a folder holds, apart from hidden files, with 2 before 10."""
    names = [entry.name for entry in os.scandir(folder)]
    shown = [name for name in names if not name.startswith(".") and name != "__MACOSX"]
    shown.sort(key=lambda name: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name))
    return [folder / name for name in shown]


def _walk(root: Path) -> Iterator[Path]:
    pending, seen = [root], set()
    while pending:
        path = pending.pop()
        if not path.is_dir():
            # A broken link is reported when it is read. Reading a pipe would never end.
            if path.is_file() or not path.exists():
                yield path
        elif (target := path.resolve()) not in seen:
            seen.add(target)
            pending += reversed(_entries(path))


def _by_folder(files: list[Path]) -> list[list[Path]]:
    groups: dict[Path, list[Path]] = defaultdict(list)
    for file in files:
        groups[file.parent].append(file)
    return list(groups.values())


def _npz(path: Path, inputs: list[InputSpec], spool: Spool, stacked: bool) -> Arrays:
    with open_npz(path, spool) as readers:
        keys, label_key = match_keys(readers, inputs, str(path))
        values = {name: readers[key]() for name, key in keys.items()}
        return Arrays(str(path), values, readers[label_key]() if label_key else None, stacked)


def _test_data_set(files: list[Path], inputs: list[InputSpec]) -> Arrays:
    """A tensor goes to the input that it names, or else to the one at its file's number."""
    names = [spec.name for spec in inputs]
    feed = {}
    for file in files:
        position = int(number[1]) if (number := _TEST_INPUT.fullmatch(file.name)) else 0
        name, value = read_pb(file, inputs, position)
        feed[names[position] if name not in names and position < len(names) else name] = value
    origin = files[0] if len(files) == 1 else files[0].parent
    return replace(from_python(feed, inputs, str(origin)), transient=True)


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


def _named_npy(paths: dict[str, Path], root: Path, inputs: list[InputSpec], spool: Spool) -> Arrays:
    """A file for each input, which is an .npz laid out on disk."""
    first, *others = paths.values()
    origin = " and ".join([str(first), *(str(file.relative_to(root)) for file in others[:3])])
    keys, label_key = match_keys(paths, inputs, origin)
    values: dict[str, Stored | list[Stored]] = {
        name: read_npy(paths[key], spool) for name, key in keys.items()
    }
    labels = read_npy(paths[label_key], spool) if label_key else None
    return Arrays(origin, values, labels, stacked=root in (first, first.parent))


def _npy_parts(
    root: Path, files: list[Path], inputs: list[InputSpec], spool: Spool
) -> Iterator[Part]:
    """Unnamed arrays, labelled by their subfolders or by a labels.npy beside them."""
    name, label_file = only_input(inputs, str(root)).name, root / "labels.npy"
    samples = [file for file in files if file != label_file]
    parts = (
        arrange(Arrays(str(file), {name: read_npy(file, spool)}, stacked=file == root), inputs)
        for file in samples
    )
    if len(samples) < len(files):
        yield from _with_labels(list(parts), read_npy(label_file, spool), str(label_file))
    elif classes := folder_labels(root, samples):
        for part, label in zip(parts, classes, strict=True):
            yield replace(part, labels=np.full((part.count, 1), label, np.int64))
    else:
        yield from parts


def _with_labels(parts: list[Part], stored: Stored, origin: str) -> Iterator[Part]:
    counts = [part.count for part in parts]
    labels = label_rows(stored, sum(counts))
    if labels is None:
        fault = bad_labels(stored, sum(counts), origin)
        yield from (replace(part, label_fault=fault) for part in parts)
        return
    for part, rows in zip(parts, np.split(labels, np.cumsum(counts)), strict=False):
        yield replace(part, labels=rows)
