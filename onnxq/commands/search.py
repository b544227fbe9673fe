"""`onnxq search`."""

from pathlib import Path
from typing import Any

import onnx

from onnxq.data import DataSource
from onnxq.errors import InputError
from onnxq.files import PathLike
from onnxq.graph.read import ModelSource
from onnxq.options.commands import SearchOptions
from onnxq.options.config import resolve
from onnxq.pipeline import convert_with_training
from onnxq.publish.outputs import Output, check_paths
from onnxq.report.training import Trained
from onnxq.train.search import FRACTIONAL_KEY


def search(
    model: ModelSource,
    data: DataSource | None = None,
    output: PathLike | None = None,
    **options: Any,
) -> Trained:
    """Learn each layer's bit widths within a budget, train at those, and measure the written file.

    The options are those of the command, with underscores. Without `output`, the result holds the
    model. Raises InputError for bad input.
    """
    chosen = resolve(SearchOptions, {"data": data, "output": output, **options})
    if chosen.budget is None:
        raise InputError("A search needs a budget: --average-bits, --size or --bitops.")
    chosen.require("data")
    check_paths(model, chosen, _fractional_outputs(chosen.save_fractional))
    return convert_with_training(model, chosen)


def _fractional_outputs(path: Path | None) -> list[Output]:
    def is_own(file: Path) -> bool:
        entries = onnx.load(file, "protobuf", load_external_data=False).metadata_props
        return any(entry.key == FRACTIONAL_KEY for entry in entries)

    return [Output(path, "a model at fractional widths", is_own)] if path else []
