"""Reading and writing files. A failure leaves no half-written one, and no input is overwritten."""

import json
import os
import shutil
import stat
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from onnxq.errors import InputError, brief

PathLike = str | os.PathLike[str]


def check_writable(outputs: Iterable[Path], inputs: Iterable[object]) -> None:
    """Refuse, before any work, outputs that cannot be written or that would replace an input.

    Inputs that are not paths, such as arrays, are ignored.
    """
    sources = [Path(source) for source in inputs if isinstance(source, str | os.PathLike)]
    claimed: set[Path] = set()
    for path in outputs:
        with writing(path):
            if path.exists() and not path.is_file():
                raise InputError(f"{path} is not a regular file. Give the name of a file to write.")
            if path.exists() and any(_holds(source, path) for source in sources):
                raise InputError(f"{path} is an input. Choose another name for the output.")
            if _resolved(path) in claimed:
                raise InputError(f"{path} is given for two outputs. Give each its own name.")
            claimed.add(_resolved(path))
            tempfile.TemporaryFile(dir=_resolved(path).parent).close()


@contextmanager
def staged(path: PathLike) -> Iterator[Path]:
    """A draft path that becomes `path` when the block ends well, and is removed otherwise.

    Files written beside the draft move with it, and arrive first. Each keeps the permissions of
    the file that it replaces.
    """
    target = _resolved(path)
    with (
        writing(Path(path)),
        tempfile.TemporaryDirectory(prefix=".onnxq-", dir=target.parent) as folder,
    ):
        draft = Path(folder) / target.name
        yield draft
        written = sorted(Path(folder).iterdir(), key=lambda file: file == draft)
        for file in written:
            with file.open("r+b") as handle:
                os.fsync(handle.fileno())
        for file in written:
            if (place := target.with_name(file.name)).exists():
                shutil.copymode(place, file)
            file.replace(place)


def check_output_folder(folder: Path, inputs: Iterable[object], replaceable: set[str]) -> None:
    """Refuse a folder that is tied up with an input, or that holds other files than these."""
    with writing(folder):
        target = _resolved(folder)
        for source in (_resolved(s) for s in inputs if isinstance(s, str | os.PathLike)):
            if source.is_relative_to(target) or target.is_relative_to(source):
                raise InputError(f"{folder} overlaps the input {source}. Choose a new folder.")
        if Path.cwd().is_relative_to(target):
            raise InputError(f"{folder} is in use as the current folder. Choose a new one.")
        if target.exists() and not target.is_dir():
            raise InputError(f"{folder} is not a folder. Give the name of a folder to write.")
        for file in sorted(target.iterdir()) if target.exists() else ():
            if file.name not in replaceable or not file.is_file() or is_read_only(file):
                raise InputError(
                    f"{folder} holds {file.name}, which would be lost. Choose a new folder."
                )
        tempfile.TemporaryFile(dir=target.parent).close()


@contextmanager
def staged_folder(path: Path) -> Iterator[Path]:
    """A draft folder that takes the place of `path`, as a whole, when the block ends well."""
    target = _resolved(path)
    with (
        writing(path),
        tempfile.TemporaryDirectory(prefix=".onnxq-", dir=target.parent) as folder,
    ):
        draft, earlier = Path(folder) / "draft", Path(folder) / "earlier"
        draft.mkdir()
        yield draft
        try:
            if target.exists():
                shutil.copymode(target, draft)
                target.rename(earlier)
            draft.rename(target)
        finally:
            if earlier.exists() and not target.exists():
                earlier.rename(target)


def is_read_only(file: Path) -> bool:
    """The superuser may write anywhere, so the mode is read as well as tried."""
    return not (file.stat().st_mode & stat.S_IWUSR and os.access(file, os.W_OK))


def write_text(path: PathLike, text: str) -> None:
    with staged(path) as draft:
        draft.write_text(text, encoding="utf-8", newline="\n")


def read_text(path: PathLike, what: str) -> str:
    """A text file's contents, whatever its line ends, with or without a byte-order mark."""
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read the {what} {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"The {what} {path} is not UTF-8 text. Save it as UTF-8.") from error


def read_json(path: PathLike, what: str) -> object:
    try:
        return json.loads(read_text(path, what), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise InputError(f"The {what} {path} is not valid JSON: {brief(error)}.") from error


def check_version(subject: str, found: object, known: int, oldest: int | None = None) -> None:
    """Refuse a stored format of another version. `subject` starts the sentence."""
    if type(found) is int and found > known:
        raise InputError(
            f"{subject} has version {found}, and this onnxq reads version {known}. Upgrade onnxq."
        )
    if found not in range(oldest or known, known + 1) or isinstance(found, bool):
        raise InputError(f"{subject} has version {found!r}. It should be the plain number {known}.")


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """An entry that was pasted twice and edited once would otherwise be lost without a word."""
    counts = Counter(key for key, _ in pairs)
    if repeated := [key for key, count in counts.items() if count > 1]:
        raise ValueError(f"the key {repeated[0]!r} stands twice")
    return dict(pairs)


def _resolved(path: PathLike) -> Path:
    """Before Python 3.13, Path.resolve raises a RuntimeError on a loop of links."""
    return Path(os.path.realpath(path))


def _holds(source: Path, file: Path) -> bool:
    """Whether `file` is the source, or a data file in the source folder."""
    if source.is_dir():
        is_data = file.suffix.lower() not in {".onnx", ".json", ".html"}
        return is_data and _resolved(file).is_relative_to(_resolved(source))
    return source.exists() and source.samefile(file)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write into a message that names the path."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror or error}. "
            "Choose a folder that exists, is writable and has room."
        ) from error
