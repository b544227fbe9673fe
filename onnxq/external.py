"""Code from outside onnxq: the user's own functions, and the packages that extras install."""

import hashlib
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from onnxq.errors import InputError, brief, nearest

Function = Callable[..., Any]

# What each extra in pyproject.toml is for, and its packages.
_EXTRAS = {
    "Reading text": ("tokenizers",),
    "Reading audio": ("soundfile", "soxr"),
    "A TFLite file": ("ai_edge_litert", "flatbuffers"),
}


def import_extra(module: str) -> Any:
    """A module of a package that only an extra installs."""
    package = module.partition(".")[0]
    purpose, packages = next(item for item in _EXTRAS.items() if package in item[1])
    try:
        return import_module(module)
    except (ImportError, OSError) as error:  # an OSError is for a missing shared library
        raise InputError(
            f"{purpose} needs the package {package} ({brief(error, 120)}). Run "
            f'`pip install {" ".join(packages)}`, or `pip install ".[all]"` in onnxq\'s folder.'
        ) from error


def function_file(function: str | Function | None) -> Path | None:
    """The FILE.py of FILE.py:FUNCTION."""
    return Path(function.rpartition(":")[0]) if isinstance(function, str) else None


def load_function(function: str | Function, flag: str) -> Function:
    """The function that FILE.py:FUNCTION names. A callable is returned as it is.

    This runs the file. So the name must come from the command line or from a Python argument, and
    never from a model, a data file or a config.
    """
    if not isinstance(function, str):
        return function
    file, _, name = function.rpartition(":")
    if not file or not name.isidentifier():
        raise InputError(f"{flag} cannot be {function!r}. Give FILE.py:FUNCTION.")
    module = _module(Path(file), flag)
    if not callable(found := getattr(module, name, None)):
        own = [key for key, value in vars(module).items() if callable(value)]
        raise InputError(f"{file} has no function {name!r} for {flag}.{nearest(name, own)}")
    return found


@contextmanager
def users_code(doing: str) -> Iterator[None]:
    """Turn a failure into a message that starts with `doing`, and keep prints out of --json."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:
        # The first frame is this one, and the second is the caller's.
        frames = traceback.extract_tb(error.__traceback__)[2:]
        lines = [frame for frame in frames if frame.filename == frames[0].filename]
        place = f" (line {lines[-1].lineno} of {lines[-1].filename})" if lines else ""
        raise InputError(f"{doing}: {type(error).__name__}: {brief(error)}{place}.") from error


def _module(path: Path, flag: str) -> ModuleType:
    """A file runs once, however many of its functions are used, unless it has changed since."""
    try:
        source = path.read_bytes()
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise InputError(f"Cannot read {path}, which {flag} names: {cause}.") from error
    place = path.resolve()
    name = f"onnxq_user_{hashlib.sha256(bytes(place) + source).hexdigest()[:16]}"
    if name in sys.modules:
        return sys.modules[name]
    # It may import the files beside it. They come last, so that none replaces an installed package.
    if str(place.parent) not in sys.path:
        sys.path.append(str(place.parent))
    module = sys.modules[name] = ModuleType(name)  # where dataclasses and pickle look it up
    module.__file__ = str(place)
    try:
        with users_code(f"Cannot run {path}, which {flag} names"):
            exec(compile(source, path, "exec"), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    return module
