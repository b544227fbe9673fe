"""Opening whatever the user points at. A new kind of file is one reader and one row of KINDS."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from onnxq.data.arrays import TEST_INPUT, npy_parts, npz_parts, pb_parts
from onnxq.data.dataset import Dataset, gather
from onnxq.data.feeds import Files, python_parts
from onnxq.data.images import IMAGE_SUFFIXES, image_parts
from onnxq.data.parts import Part
from onnxq.data.preprocess import Preprocess
from onnxq.data.stored import Spool, reading
from onnxq.errors import InputError, LabelError
from onnxq.files import PathLike
from onnxq.graph.interface import Array, InputSpec

DataSource = PathLike | Array | Mapping[str, Any] | Iterable[Any]


@dataclass(frozen=True)
class FileKind:
    suffixes: str
    read: Callable[[Files], Iterable[Part]]
    preprocessed: bool = False  # whether the reader heeds `Preprocess`


# Of kinds that are equally common in a folder, the first here is the data.
KINDS = (
    FileKind(".npz", npz_parts),
    FileKind(".npy", npy_parts),
    FileKind(".pb", pb_parts),
    FileKind(IMAGE_SUFFIXES, image_parts, preprocessed=True),
)
_FORMS = "an .npz, an .npy, or a folder of those, of images or of test_data_set_*/input_*.pb"


def open_data(
    source: DataSource,
    inputs: list[InputSpec],
    preprocess: Preprocess | None = None,
    *,
    limit: int | None = None,
    seed: int = 0,
    needs_labels: bool = True,
) -> Dataset:
    """The source's samples in their order, or with `limit` a random draw in a random order.

    All the arrays are checked here, drawn or not. `preprocess` applies to image files only.
    Labels that cannot be read are refused, or without `needs_labels` left out.
    """
    _check_inputs(inputs)
    spool, applied = Spool(), None
    if isinstance(source, str | os.PathLike):
        kind, paths = _find_files(source)
        root, preprocess = Path(source), preprocess or Preprocess()
        parts = kind.read(Files(root, paths, _classes(root, paths), inputs, preprocess, spool))
        origin, applied = str(root), preprocess if kind.preprocessed else None
    else:
        origin = "the data"
        parts = python_parts(source, inputs, origin)
    data = gather(parts, origin, spool, None if limit is None else max(1, limit), seed)
    if data.label_fault and needs_labels:
        raise LabelError(data.label_fault)
    return replace(data, preprocess=applied, needs_labels=needs_labels)


def is_preprocessed(source: object) -> bool:
    return isinstance(source, str | os.PathLike) and _find_files(source)[0].preprocessed


def _check_inputs(inputs: list[InputSpec]) -> None:
    if not inputs:
        raise InputError("The model has no inputs, so there is nothing to feed the data to.")
    for spec in inputs:
        if spec.dtype is None and not spec.optional:
            raise InputError(
                f"The model's input {spec.name!r} is neither a tensor nor a sequence of tensors. "
                "Export the model with tensor inputs."
            )


def _find_files(source: PathLike) -> tuple[FileKind, list[Path]]:
    """The kind of data at a path, and its files. In a folder the commonest kind is the data."""
    if not os.fspath(source):
        raise InputError("The path of the data is empty. Give a file or a folder.")
    root = Path(source)
    kinds = {suffix: kind for kind in KINDS for suffix in kind.suffixes.split()}
    found: dict[FileKind, list[Path]] = defaultdict(list)
    with reading(root):
        root.stat()
        for path in _walk(root):
            suffix = path.suffix.lower()
            is_output = suffix == ".pb" and path != root and not TEST_INPUT.fullmatch(path.name)
            if suffix in kinds and not is_output:
                found[kinds[suffix]].append(path)
    if not found:
        raise InputError(f"{root} holds no data in a known form. Give {_FORMS}.")
    commonest = max(KINDS, key=lambda kind: len(found[kind]))
    return commonest, found[commonest]


def _classes(root: Path, files: list[Path]) -> list[int] | None:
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
