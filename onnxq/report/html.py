"""A document as one HTML page that needs no other file, no network and no script."""

import os
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.resources import files
from pathlib import Path

import jinja2

from onnxq.errors import printable
from onnxq.files import write_text
from onnxq.options.base import LEADING, Options, flag_name
from onnxq.options.commands import COMMANDS
from onnxq.report.document import Document
from onnxq.version import __version__


def write_page(
    path: Path, document: Document, options: Options, models: Sequence[Path | None]
) -> None:
    """The page is about the last of the command's models. A model in memory is None."""
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_shown,
    )
    source = files(__package__).joinpath("template.html").read_text(encoding="utf-8")
    words, remarks = command_line(options, models)
    page = environment.from_string(source).render(
        document=document,
        verdict=document.verdict,
        subject=models[-1].name if models[-1] else "a model in memory",
        words=words,
        command_remark=" ".join(remarks),
        version=__version__,
    )
    write_text(path, page + "\n")


def _shown(value: object) -> object:
    if type(value) is str:  # not the template's own markup, which is a subclass
        return printable(value)
    return round(value, 3) if isinstance(value, float) else value


def command_line(options: Options, models: Sequence[Path | None]) -> tuple[list[str], list[str]]:
    """The words that do the same again in a POSIX shell, and remarks on what they cannot say.

    A config's options are spelled out, since the file may change.
    """
    name, command = next((n, c) for n, c in COMMANDS.items() if c.options is type(options))
    given = {field: value for field, value in options.given.items() if field != "config"}
    if command.writes_model:
        given.setdefault("output", "OUT.onnx")
    paths = dict(zip(command.models, models, strict=True))
    unnamed = [stand_in for stand_in, path in paths.items() if path is None]
    words = [stand_in if path is None else _path_word(path) for stand_in, path in paths.items()]
    remarks = []
    for field, value in sorted(given.items(), key=lambda item: item[0] not in LEADING):
        if callable(value):
            remarks.append(f"Only Python can pass {field}=.")
        elif options.metavar(field) == "DATA" and not isinstance(value, str | os.PathLike):
            unnamed.append(field.upper())
            words += [flag_name(field), field.upper()]
        else:
            words += _option_words(options, field, value)
    if unnamed:
        remarks.insert(0, f"Python passed {', '.join(unnamed)} in memory: put files there.")
    return [*map(shlex.quote, ["onnxq", name, *words])], remarks


def _path_word(path: Path) -> str:
    return f"./{path}" if str(path).startswith("-") else str(path)


def _option_words(options: Options, name: str, value: object) -> Iterator[str]:
    flag, field = flag_name(name), type(options).model_fields[name]
    if field.annotation is bool:
        yield from [flag] if getattr(options, name) else []
        return
    separator = "," if "," in options.metavar(name) else "x"
    if isinstance(value, Mapping):
        value = [f"{key}={_text(item, separator)}" for key, item in value.items()]
    repeated = field.default == () and not isinstance(value, str)
    for item in value if repeated and isinstance(value, Iterable) else [value]:
        text = _text(item, separator)
        yield from [f"{flag}={text}"] if text.startswith("-") else [flag, text]


def _text(value: object, separator: str) -> str:
    if isinstance(value, Iterable) and not isinstance(value, str):
        return separator.join(_text(item, separator) for item in value)
    return str(value)
