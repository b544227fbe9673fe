"""A document and progress in the terminal. Names from a model or a file stay text."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from rich import box
from rich import table as rich_table
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from onnxq.errors import InputError, printable
from onnxq.progress import listening
from onnxq.report.document import Bold, Document, Table

_PIPE_WIDTH = 200
_SECONDS_BETWEEN_LINES = 10.0


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """A reader that has gone changes no verdict. rich would exit with 1."""
        _discard(self.file)


def _discard(stream: IO[str]) -> None:
    """Send the rest of a broken stream nowhere, or Python tries it again at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def console(stream: IO[str]) -> Console:
    """In a pipe or a log, lines are not folded to the width of a terminal that is not there."""
    wide = None if Console(file=stream).is_terminal else _PIPE_WIDTH
    return _Console(file=stream, width=wide, markup=False, emoji=False, highlight=False)


@contextmanager
def standard_output() -> Iterator[Console]:
    try:
        yield console(sys.stdout)
    except OSError as error:
        _discard(sys.stdout)
        raise InputError(
            f"Cannot write to standard output: {error.strerror}. Send it somewhere else."
        ) from error


def show(out: Console, document: Document) -> None:
    for block in document.text_blocks():
        if isinstance(block, Table):
            out.print(_table(block))
        elif isinstance(block, Bold):
            _say(out, block.text, "bold")
        elif isinstance(block, str):
            _say(out, block)


def _say(out: Console, text: str, style: str = "") -> None:
    out.print(Text(printable(text), style), soft_wrap=True)


def _table(table: Table) -> rich_table.Table:
    drawn = rich_table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, header in enumerate(table.headers):
        right = index in table.numeric
        drawn.add_column(Text(header), justify="right" if right else "left", overflow="fold")
    for row in table.rows:
        drawn.add_row(*(Text(printable(cell)) for cell in row))
    return drawn


@contextmanager
def shown_progress(out: Console) -> Iterator[None]:
    """A bar on a terminal, and a line per stage in a log."""
    if not out.is_terminal:
        with listening(_Lines(out)):
            yield
        return
    label = TextColumn("{task.description}", markup=False)
    with Progress(
        label, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), console=out, transient=True
    ) as bar:
        task = bar.add_task("Starting", total=None)

        def move(stage: str, done: int, total: int | None) -> None:
            bar.tasks[0].total, bar.tasks[0].finished_time = total, None
            bar.update(task, description=printable(stage), completed=done)

        with listening(move):
            yield


class _Lines:
    def __init__(self, out: Console) -> None:
        self._out, self._stage, self._time = out, "", 0.0

    def __call__(self, stage: str, done: int, total: int | None) -> None:
        """A stage's text may go on after a colon, with figures that change at every step."""
        name = stage.partition(":")[0]
        if name != self._stage or time.monotonic() > self._time + _SECONDS_BETWEEN_LINES:
            _say(self._out, f"{stage} ({done} of {total})" if done and total else stage)
            self._stage, self._time = name, time.monotonic()
