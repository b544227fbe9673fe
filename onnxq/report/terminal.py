"""Lines and tables in which names from a model or a file stay text."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import IO

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from onnxq.errors import InputError, printable

_PIPE_WIDTH = 200


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """A reader that has gone changes no verdict. rich would exit with 1."""
        _discard(self.file)


def _discard(stream: IO[str]) -> None:
    """Send the rest of a broken stream nowhere, or Python tries it again at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def console(stderr: bool = False) -> Console:
    """In a pipe or a log, lines are not folded to the width of a terminal that is not there."""
    wide = None if Console(stderr=stderr).is_terminal else _PIPE_WIDTH
    return _Console(stderr=stderr, width=wide, markup=False, emoji=False, highlight=False)


@contextmanager
def standard_output() -> Iterator[Console]:
    try:
        yield console()
    except OSError as error:
        _discard(sys.stdout)
        raise InputError(
            f"Cannot write to standard output: {error.strerror}. Send it somewhere else."
        ) from error


def say(out: Console, text: str = "", style: str = "") -> None:
    out.print(Text(printable(text), style), soft_wrap=True)


def table(
    out: Console, headers: Sequence[str], rows: Iterable[Sequence[str]], numeric: Iterable[int] = ()
) -> None:
    right = set(numeric)
    columns = (
        Column(Text(header), justify="right" if index in right else "left", overflow="fold")
        for index, header in enumerate(headers)
    )
    qparams = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        qparams.add_row(*(Text(printable(cell)) for cell in row))
    out.print(qparams)
