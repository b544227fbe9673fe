"""Preparing the folders that the recorder works in, and reading what it left there."""

import json
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from onnxq.errors import InputError
from onnxq.files import writing
from onnxq.recording.recorder import FEED, MODELS, TALLY_BYTES, file_identity, read_models

_COPIED = {"startup.py": "sitecustomize.py", "recorder.py": "recorder.py"}
_DRAFTS = ".*.draft"  # that a process left when it died


@dataclass(frozen=True)
class RecordedModel:
    model: Path
    data: Path  # the folder of its feeds
    runs: int
    feeds: int  # that were kept
    megabytes: float
    command: str | None  # that quantizes it, for a shell. None where it cannot work


@dataclass
class Recorded:
    """What a recording holds. It is filled in when the recording ends."""

    output: Path
    models: tuple[RecordedModel, ...] = ()
    notes: tuple[str, ...] = ()


@contextmanager
def recording(result: Recorded, max_samples: int, seed: int, overwrite: bool) -> Iterator[Path]:
    """The control folder: a Python that has it on its path records."""
    output = result.output.absolute()
    settings = {"output": str(output), "max_samples": max_samples, "seed": seed}
    owner = os.getpid()
    with writing(Path(tempfile.gettempdir())):
        control = Path(tempfile.mkdtemp(prefix="onnxq-"))
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, control, ignore_errors=True)
        with writing(control):
            (control / "tallies").mkdir()
            (control / "settings.json").write_text(json.dumps(settings))
            for source, name in _COPIED.items():
                shutil.copyfile(Path(__file__).with_name(source), control / name)
        with writing(result.output):
            _claim(result.output, overwrite)
        stack.callback(_read, result, output, control)
        try:
            yield control
        finally:
            if os.getpid() != owner:  # a forked child leaves the block, and its parent goes on
                stack.pop_all()


def _claim(output: Path, overwrite: bool) -> None:
    """Only the files of an earlier recording are ever removed. Hidden files are no data."""
    if output.exists() and not output.is_dir():
        raise InputError(f"{output} is not a folder. Give the name of a folder to write.")
    output.mkdir(parents=True, exist_ok=True)
    earlier = _recorded_files(output)
    for path in chain(output.glob("[!.]*"), output.glob("[!.]*/[!.]*")):
        if path not in earlier:
            raise InputError(f"{output} holds {path}, which is no recording. Choose a new folder.")
    if earlier and not overwrite:
        raise InputError(f"{output} holds a recording. Choose a new folder, or give --overwrite.")
    for path in sorted(earlier, reverse=True):
        if not path.is_dir():
            path.unlink()
        elif not any(path.iterdir()):
            path.rmdir()
    (output / MODELS).touch(exist_ok=False)


def _recorded_files(output: Path) -> set[Path]:
    if not (output / MODELS).exists():
        return set()
    files, models = {output / MODELS}, read_models(output)
    for path in output.iterdir():
        if path.name in models and path.is_dir() and not path.is_symlink():
            files |= {path, *path.glob(FEED)}
        elif path.suffix == ".onnx" and _was_bytes(models.get(path.stem)):
            files.add(path)
    return files


def _was_bytes(model: dict[str, Any] | None) -> bool:
    return model is not None and model["identity"] == model["stem"]


def _read(result: Recorded, output: Path, control: Path) -> None:
    if not (output / MODELS).exists():
        result.notes = (f"{result.output} was removed while the program ran.",)
        return
    for name, entry in read_models(output).items():
        model, feeds = Path(entry["path"]), list((output / name).glob(FEED))
        runs, faults = _tally(control / "tallies" / name)
        notes = [f"Feeds of {name} were left out: {fault}." for fault in faults]
        usable = _was_bytes(entry) or (
            model.exists() and file_identity(str(model)) == entry["identity"]
        )
        if not runs:
            notes.append(f"{_short(model)} was opened, but never run.")
        elif not usable:
            notes.append(
                f"{model} has been removed or changed since it was opened. "
                f"Give the model as it was to `onnxq quantize`, with the data in {output / name}."
            )
        data, size = _short(output / name), sum(map(_size, feeds))
        command = _command(_short(model), data) if feeds and usable else None
        result.models += (
            RecordedModel(model, output / name, runs, len(feeds), size / 1e6, command),
        )
        result.notes += tuple(notes)
    for draft in [
        *output.glob(_DRAFTS),
        *output.glob(f"[!.]*/{_DRAFTS}"),
    ]:  # of a process that died
        with suppress(OSError):
            draft.unlink()
    if not result.models:
        result.notes = (f"Nothing was recorded. {_why_nothing(control)}",)
    if not any(output.glob("[!.]*")):
        (output / MODELS).unlink()  # so that the next try needs no --overwrite


def _size(feed: Path) -> int:
    with suppress(FileNotFoundError):  # a process that outlives the program may just drop it
        return feed.stat().st_size
    return 0


def _tally(path: Path) -> tuple[int, list[str]]:
    """The runs of one model in all threads and processes, and why feeds were lost."""
    content = path.read_bytes() if path.exists() else b""
    records = [
        content[start : start + TALLY_BYTES].decode(errors="ignore").partition(" ")
        for start in range(0, len(content), TALLY_BYTES)
    ]
    faults = {fault.strip() for _, _, fault in records} - {""}
    return sum(int(count) for count, _, _ in records if count.isdigit()), sorted(faults)


def _why_nothing(control: Path) -> str:
    if (control / "imported").exists():
        return "The program imported onnxruntime, but no model was seen to open or to run."
    hidden = (
        "Python skips the recorder if it is run with -I, -E or -S, or if a script replaces "
        "PYTHONPATH or puts its own sitecustomize first."
    )
    if (control / "started").exists():
        return f"No Python that loaded the recorder imported onnxruntime. {hidden}"
    return f"No Python loaded the recorder, and only Python programs can be recorded. {hidden}"


def _short(path: Path) -> Path:
    """From the current folder, where it lies below that."""
    with suppress(ValueError, OSError):
        return path.relative_to(Path.cwd())
    return path


def _command(model: Path, data: Path) -> str:
    names = map(str, (model, data, f"{data.name}.int8.onnx"))
    source, samples, written = (f"./{name}" if name.startswith("-") else name for name in names)
    words = ["onnxq", "quantize", source, "--data", samples, "-o", written]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)
