"""Running one command, and turning its outcome into text and an exit status."""

import io
import json
import signal
import sys
from contextlib import suppress
from importlib import import_module
from typing import Any

from onnxq.cli.parser import parse
from onnxq.errors import AccuracyError, InputError, printable
from onnxq.options.commands import COMMANDS
from onnxq.options.config import resolve
from onnxq.options.groups import DataOptions

SUCCESS, MISSED_LIMIT, BAD_INPUT, INTERRUPTED = 0, 1, 2, 130


def main(arguments: list[str] | None = None) -> int:
    # A kill then unwinds as Ctrl-C does, and removes the temporary files.
    for name in {"SIGTERM", "SIGHUP", "SIGQUIT"} & signal.Signals.__members__.keys():
        if signal.getsignal(signal.Signals[name]) != signal.SIG_IGN:  # as under nohup
            signal.signal(signal.Signals[name], signal.default_int_handler)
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


def _run(command: str, models: list[str], **options: Any) -> int:
    as_json = options.pop("json")
    chosen = resolve(COMMANDS[command].options, options)
    # In Python, the result can hold the model. An exported step is a result of its own.
    if COMMANDS[command].writes_model and not getattr(chosen, "export_step", None):
        chosen.require("output")

    # Imported only now, so that --help and a mistyped option answer at once.
    from onnxq.report.progress import shown_progress
    from onnxq.report.terminal import console, standard_output

    function = getattr(import_module(f"onnxq.api.{command}"), command)
    try:
        with shown_progress(console(stderr=True)):
            result = function(*models, **options)
        message = " ".join(getattr(result, "failures", ()))
    except AccuracyError as error:
        result, message = error.result, str(error)
    with standard_output() as out:
        if result is not None and as_json:
            out.out(json.dumps(result.to_json()))
        elif result is not None:
            import_module(f"onnxq.report.{command}").show(out, result)
    if isinstance(chosen, DataOptions) and chosen.data is None and chosen.image_flags:
        _tell(f"Without --data, nothing used {', '.join(chosen.image_flags)}.")
    return _fail(message, MISSED_LIMIT) if message else SUCCESS


def _fail(message: str, status: int) -> int:
    _tell(message)
    return status


def _tell(message: str) -> None:
    with suppress(OSError):  # the terminal may be gone
        print(f"onnxq: {printable(message)}", file=sys.stderr)
