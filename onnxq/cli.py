"""The command line: parse, call the command, print."""

import argparse
import atexit
import gc
import io
import json
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import onnxq
from onnxq.errors import AccuracyError, InputError, nearest, printable
from onnxq.options.base import LEADING, Options, flag_name
from onnxq.options.commands import COMMANDS
from onnxq.options.config import resolve
from onnxq.options.groups import DataOptions

SUCCESS, MISSED_LIMIT, BAD_INPUT, INTERRUPTED = 0, 1, 2, 130
_SHORT_FLAGS = {"output": ["-o"]}
_EXITS = "Exit status: 0 for success, 1 for a missed accuracy limit, 2 for bad input."


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[:1].upper()}{message[1:]}. See `{self.prog} --help`.")


def parse(arguments: list[str] | None) -> argparse.Namespace:
    """Only the options that were typed, as text: their types and defaults are the API's."""
    parser = _Parser(
        prog="onnxq",
        description="Turn a float ONNX model into a small, fast integer one, and see what it lost.",
        epilog=_EXITS,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"onnxq {onnxq.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        program = ["-- PROGRAM [ARGUMENT ...]"] if command.runs_program else []
        own = commands.add_parser(
            name,
            help=command.summary,
            description=command.summary,
            usage=" ".join(["%(prog)s", *command.models, "[options]", *program]),
            epilog="The exit status is the program's." if program else _EXITS,
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
        )
        own.set_defaults(models=[], json=False)
        for model in command.models:
            own.add_argument("models", action="append", metavar=model, help="An .onnx file.")
        _add_options(own, command.options)
        own.add_argument("--json", action="store_true", help="Print one JSON object.")
    words = sys.argv[1:] if arguments is None else arguments
    given = argparse.Namespace()
    if words and words[0] in COMMANDS and COMMANDS[words[0]].runs_program:
        end = [*words, "--"].index("--")
        words, given.program = words[:end], words[end + 1 :]
    parsed, unknown = parser.parse_known_args(_with_negatives_joined(words), given)
    if unknown:
        hint = _hint(unknown[0], parsed)
        raise InputError(f"`onnxq {parsed.command}` does not take {unknown[0]!r}.{hint}")
    return parsed


def _with_negatives_joined(words: list[str]) -> list[str]:
    """argparse takes a value such as -1,-1,-1 for an option, unless = joins it to its own."""
    joined: list[str] = []
    for word in words:
        if joined and re.fullmatch(r"--[a-z-]+", joined[-1]) and re.match(r"-\.?\d", word):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def _hint(word: str, parsed: argparse.Namespace) -> str:
    fields = COMMANDS[parsed.command].options.model_fields
    if "program" in parsed and not word.startswith("-"):
        return " Put `--` before the program."
    if word.startswith("-"):
        return nearest(word, map(flag_name, fields))
    meant = "output" if word.lower().endswith(".onnx") else "data"
    if meant in fields and meant not in parsed:
        return f" Did you mean `{flag_name(meant)} {word}`?"
    return ""


def _add_options(parser: argparse.ArgumentParser, options: type[Options]) -> None:
    fields = options.model_fields
    for name in sorted(fields, key=lambda name: (name not in LEADING, name == "config")):
        field, flags = fields[name], [*_SHORT_FLAGS.get(name, []), flag_name(name)]
        text = (field.description or "").replace("%", "%%")
        if field.annotation is bool:
            parser.add_argument(*flags, action="store_true", help=text)
            negation = flag_name(f"no_{name}")
            parser.add_argument(negation, dest=name, action="store_false", help=argparse.SUPPRESS)
        else:
            text += "" if field.default in (None, ()) else f" Default: {field.default}."
            action, metavar = "append" if field.default == () else "store", options.metavar(name)
            parser.add_argument(*flags, dest=name, action=action, metavar=metavar, help=text)


def main(arguments: list[str] | None = None) -> int:
    # A kill then unwinds as Ctrl-C does, and removes the temporary files.
    for name in {"SIGTERM", "SIGHUP", "SIGQUIT"} & signal.Signals.__members__.keys():
        if signal.getsignal(signal.Signals[name]) != signal.SIG_IGN:  # as under nohup
            signal.signal(signal.Signals[name], signal.default_int_handler)
    atexit.register(gc.freeze)  # a last search for garbage would only delay the exit
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack × or a name's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return _run(**vars(parse(arguments)))
    except InputError as error:
        return _fail(str(error), BAD_INPUT)
    except MemoryError:
        return _fail("Out of memory. Use smaller inputs, or a lower --max-samples.", BAD_INPUT)
    except KeyboardInterrupt:
        return _fail("Interrupted.", INTERRUPTED)
    finally:
        gc.unfreeze()


def _run(command: str, models: list[str], **options: Any) -> int:
    as_json = options.pop("json")
    if COMMANDS[command].runs_program:
        return _record(options.pop("program"), options, as_json)
    chosen = resolve(COMMANDS[command].options, options)
    # In Python, the result can hold the model. An exported step is a result of its own.
    if COMMANDS[command].writes_model and not getattr(chosen, "export_step", None):
        chosen.require("output")

    # Imported only now, so that --help and a mistyped option answer at once.
    with _never_garbage():
        from onnxq.report.terminal import console, show, shown_progress, standard_output

        function = getattr(onnxq, command)
    try:
        with shown_progress(console(sys.stderr)):
            result = function(*models, **options)
        message = " ".join(getattr(result, "failures", ()))
    except AccuracyError as error:
        result, message = error.result, str(error)
    with standard_output() as out:
        if result is not None and as_json:
            out.out(json.dumps(result.to_json()))
        elif result is not None:
            show(out, result.document())
    if isinstance(chosen, DataOptions) and chosen.data is None and chosen.reading:
        _tell(f"Without --data, nothing used {', '.join(map(flag_name, chosen.reading))}.")
    return _fail(message, MISSED_LIMIT) if message else SUCCESS


@contextmanager
def _never_garbage() -> Iterator[None]:
    """Searching the imported modules for garbage would take a third of a short command's time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _record(program: list[str], options: dict[str, Any], as_json: bool) -> int:
    """Standard output and the exit status are the program's."""
    from onnxq.commands.record import record_program
    from onnxq.report.terminal import console, show

    result = record_program(program, **options)
    with suppress(OSError):  # the terminal may be gone
        if as_json:
            console(sys.stderr).out(json.dumps(result.to_json()))
        else:
            show(console(sys.stderr), result.document())
    return result.status


def _fail(message: str, status: int) -> int:
    _tell(message)
    return status


def _tell(message: str) -> None:
    with suppress(OSError):  # the terminal may be gone
        print(f"onnxq: {printable(message)}", file=sys.stderr)
