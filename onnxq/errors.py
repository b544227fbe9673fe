"""The failures that users see, each with a message that names the cause and the remedy."""

import difflib
from collections.abc import Iterable, Sequence


class OnnxqError(Exception):
    """Base of every error that onnxq raises on purpose."""


class InputError(OnnxqError):
    """A model, data file or option that cannot be used. The command exits with 2."""


class LabelError(InputError):
    """Labels that cannot be used. A command that needs none goes on without them."""


class AccuracyError(OnnxqError):
    """An accuracy limit that was missed. The command exits with 1."""

    def __init__(self, message: str, result: object = None) -> None:
        super().__init__(message)
        self.result = result  # the figures of the model that was not written


def nearest(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the known name closest to a mistyped one, with a leading space."""
    matches = difflib.get_close_matches(word, list(known), n=1, cutoff=0)
    return f" Did you mean {matches[0]!r}?" if matches else ""


def first_few(names: Sequence[str], most: int) -> str:
    """Up to `most` of the names, and how many more there are."""
    rest = len(names) - most
    return ", ".join(names[:most]) + (f" and {rest} more" if rest > 0 else "")


def printable(text: str) -> str:
    """With control characters spelled out, so that a name cannot steer the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def brief(error: BaseException | str, limit: int = 300) -> str:
    """A library's error text on one short line."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= limit else text[:limit] + "..."
