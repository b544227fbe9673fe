"""Opening whatever the user points at. A new kind of file is one reader and one row of KINDS."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from onnxq.data.arrays import TEST_INPUT, npy_parts, npz_parts, pb_parts
from onnxq.data.audio import AUDIO_SUFFIXES, audio_parts
from onnxq.data.dataset import Dataset, gather
from onnxq.data.feeds import FileOptions, Files, python_parts
from onnxq.data.images import IMAGE_SUFFIXES, image_parts
from onnxq.data.parts import Part
from onnxq.data.preprocess import Preprocess
from onnxq.data.stored import Spool, reading
from onnxq.data.tables import table_parts
from onnxq.data.text import text_parts
from onnxq.data.tokens import completed, in_short_rows
from onnxq.data.transform import transformed
from onnxq.errors import InputError, LabelError
from onnxq.files import PathLike
from onnxq.graph.decoder import Decoder
from onnxq.graph.interface import Array, InputSpec

DataSource = PathLike | Array | Mapping[str, Any] | Iterable[Any]


@dataclass(frozen=True)
class FileKind:
    name: str
    suffixes: str
    read: Callable[[Files], Iterable[Part]] | None = None  # None where it takes a transform
    options: str = ""  # those that the reader heeds
    companion: bool = False  # it often lies beside data, and is the data only if nothing else is


_IMAGE_OPTIONS = "preprocess resize crop letterbox pad_value multiple_of pixel_scale mean std bgr"
_TEXT_OPTIONS = "tokenizer max_tokens multiple_of encoding"
_TABLE_OPTIONS = "text_column label_column"
_OTHER = FileKind("files of an unknown kind", "")
# Of kinds that are equally common in a folder, the first here is the data.
KINDS = (
    FileKind("arrays", ".npz", npz_parts),
    FileKind("arrays", ".npy", npy_parts),
    FileKind("arrays", ".pb", pb_parts),
    FileKind("images", IMAGE_SUFFIXES, image_parts, _IMAGE_OPTIONS),
    FileKind("sound", AUDIO_SUFFIXES, audio_parts, "sample_rate"),
    _OTHER,
    FileKind("a table", ".csv .tsv .tab", table_parts, f"{_TABLE_OPTIONS} {_TEXT_OPTIONS}", True),
    FileKind("text", ".txt", text_parts, _TEXT_OPTIONS, companion=True),
    FileKind("notes", ".json .xml .yaml .yml .toml .md .html .ini .log", companion=True),
)
_NEVER_DATA = {".py", ".pyc", ".onnx"}  # in a folder
_RECORDING = ".models.jsonl"  # `onnxq record` writes it beside each model's folder of feeds
_FORMS = (
    "an .npz, an .npy, a .csv, a .tsv or a .txt, or a folder of those, of images, of sound "
    "files or of test_data_set_*/input_*.pb. --transform reads any other file"
)


def open_data(
    source: DataSource,
    inputs: list[InputSpec],
    preprocess: Preprocess | None = None,
    options: FileOptions | None = None,
    *,
    limit: int | None = None,
    seed: int = 0,
    needs_labels: bool = True,
    or_targets: bool = False,
    decoder: Decoder | None = None,
) -> Dataset:
    """The source's samples in their order, or with `limit` a random draw in a random order.

    All the arrays are checked here, drawn or not. `preprocess` and `options` apply to files only.
    Labels that are not classes are refused, or without `needs_labels` left out. With `or_targets`,
    a regressor's float labels will do. A `decoder` needs only tokens in the samples.
    """
    _check_inputs(inputs)
    limit = None if limit is None else max(1, limit)
    preprocess, options = preprocess or Preprocess(), options or FileOptions()
    inputs = list(decoder.inputs) if decoder else inputs

    def gathered(parts: Iterable[Part], origin: str, spool: Spool) -> Dataset:
        if decoder and decoder.takes_text:
            parts = in_short_rows(parts, decoder, preprocess.max_tokens)
        return gather(parts, origin, spool, limit, seed)

    if isinstance(source, str | os.PathLike):
        root, transform = Path(source), None if _is_recorded(source) else options.transform
        kind, paths = _find_files(source, transform is not None)
        classes = _classes(root, paths)
        files = Files(root, paths, classes, inputs, preprocess, options, Spool(), decoder)
        if transform is not None:
            data = transformed(files, transform, limit, seed)
        else:
            assert kind.read
            data = gathered(kind.read(files), str(root), files.spool)
            data = replace(data, preprocess=preprocess) if kind.options else data
    else:
        data = gathered(python_parts(source, inputs, "the data"), "the data", Spool())
    data = completed(data, decoder) if decoder else data
    if data.label_fault and needs_labels and not (or_targets and data.has_targets):
        raise LabelError(data.label_fault)
    return replace(data, needs_labels=needs_labels)


def heeded_options(source: object, has_transform: bool) -> tuple[str, list[str]]:
    """What kind of data the source is, and the options that act on it."""
    if not isinstance(source, str | os.PathLike):
        return "arrays in memory", []
    if has_transform and not _is_recorded(source):
        return "read by --transform", ["transform"]
    kind, _ = _find_files(source, any_kind=False)
    return kind.name, kind.options.split()


def _is_recorded(source: PathLike) -> bool:
    """A recording, or one model's folder in it, holds feeds as the model takes them."""
    with reading(Path(source)):
        folder = Path(os.path.realpath(source))
        return folder.is_dir() and any((p / _RECORDING).exists() for p in (folder, folder.parent))


def _check_inputs(inputs: list[InputSpec]) -> None:
    if not inputs:
        raise InputError("The model has no inputs, so there is nothing to feed the data to.")
    for spec in inputs:
        if spec.dtype is None and not spec.optional:
            raise InputError(
                f"The model's input {spec.name!r} is neither a tensor nor a sequence of tensors. "
                "Export the model with tensor inputs."
            )


def _find_files(source: PathLike, any_kind: bool) -> tuple[FileKind, list[Path]]:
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
            is_output = suffix == ".pb" and not (any_kind or TEST_INPUT.fullmatch(path.name))
            kind = kinds.get(suffix, _OTHER)
            if (any_kind or kind.read) and (
                path == root or not (is_output or suffix in _NEVER_DATA)
            ):
                found[kind].append(path)
    if not found:
        raise InputError(f"{root} holds no data in a known form. Give {_FORMS}.")
    best = max(found, key=lambda kind: (not kind.companion, len(found[kind]), -KINDS.index(kind)))
    return best, found[best]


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
