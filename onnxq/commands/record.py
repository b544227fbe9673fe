"""`onnxq record`, and `with onnxq.record(...)`."""

import os
import shutil
import signal
import subprocess
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from onnxq.errors import InputError
from onnxq.files import PathLike
from onnxq.options.commands import RecordOptions
from onnxq.options.config import resolve
from onnxq.recording.folder import recording
from onnxq.recording.recorder import Recorder
from onnxq.report.record import Recording

_FROM_KEYS = {"SIGINT", "SIGQUIT"}  # a terminal sends these to the program too
_PASSED_ON = {*_FROM_KEYS, "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"}


@contextmanager
def record(output: PathLike | None = None, **options: Any) -> Iterator[Recording]:
    """Keep a sample of what onnxruntime is fed inside the block, in child processes too."""
    from onnxruntime.capi import onnxruntime_inference_collection as sessions

    with (
        _recording(output=output, **options) as (result, control),
        Recorder(str(control)).patch(sessions),
    ):
        (control / "imported").touch()
        yield result
    for note in result.notes:
        warnings.warn(note, stacklevel=3)


def record_program(program: Sequence[str], **options: Any) -> Recording:
    """Run a command to its end, and keep a sample of what it feeds to onnxruntime."""
    if not program:
        raise InputError("The program is missing. End the command like `-- python app.py`.")
    if not shutil.which(program[0]):
        hint = " Put `python` before a script." if program[0].endswith(".py") else ""
        raise InputError(f"{program[0]!r} is not a program that can be run.{hint}")
    with _recording(**options) as (result, _):
        result.status = _run(program)
    return result


@contextmanager
def _recording(**options: Any) -> Iterator[tuple[Recording, Path]]:
    chosen = resolve(RecordOptions, options)
    result = Recording(chosen.require("output"))
    with (
        recording(result, chosen.max_samples, chosen.seed, chosen.overwrite) as control,
        _on_python_path(control),
    ):
        yield result, control


@contextmanager
def _on_python_path(control: Path) -> Iterator[None]:
    """An empty entry is never left behind: it would stand for the current folder."""
    os.environ["PYTHONPATH"] = os.pathsep.join(
        filter(None, [str(control), os.getenv("PYTHONPATH")])
    )
    try:
        yield
    finally:
        entries = os.environ.pop("PYTHONPATH", str(control)).split(os.pathsep)
        if others := [entry for entry in entries if entry != str(control)]:
            os.environ["PYTHONPATH"] = os.pathsep.join(others)


def _run(program: Sequence[str]) -> int:
    """The exit status, as a shell gives it. It is for the program to answer a signal."""
    try:
        process = subprocess.Popen(program, close_fds=False)
    except OSError as error:
        raise InputError(f"Cannot run {program[0]!r}: {error.strerror}.") from error

    def pass_on(number: int, _: object) -> None:
        if signal.Signals(number).name not in _FROM_KEYS or not _in_foreground():
            process.send_signal(number)

    with ExitStack() as stack:
        for name in _PASSED_ON & signal.Signals.__members__.keys():
            number = signal.Signals[name]
            stack.callback(signal.signal, number, signal.signal(number, pass_on))
        status = process.wait()
    return status if status >= 0 else 128 - status


def _in_foreground() -> bool:
    with suppress(OSError), Path("/dev/tty").open("rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return os.name == "nt"
