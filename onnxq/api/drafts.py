"""Where a model is written until it has been judged."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from onnxq.files import staged


@contextmanager
def throwaway(output: Path | None) -> Iterator[Path]:
    """A temporary path with the name of `output`, which a model with external data records."""
    with TemporaryDirectory(prefix="onnxq-") as folder:
        yield Path(folder) / (output.name if output else "model.onnx")


def drafted(output: Path | None) -> AbstractContextManager[Path]:
    """A path to write the model to. It becomes `output`, or without one is thrown away."""
    return staged(output) if output else throwaway(None)
