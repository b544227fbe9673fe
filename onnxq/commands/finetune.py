"""`onnxq finetune`."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from os.path import realpath
from pathlib import Path
from typing import Any

from onnxq.data import DataSource
from onnxq.errors import InputError
from onnxq.files import PathLike
from onnxq.graph.read import ModelSource
from onnxq.options.commands import FinetuneOptions
from onnxq.options.config import resolve
from onnxq.pipeline import convert_state, convert_with_training
from onnxq.publish.outputs import Output, check_paths
from onnxq.report.quantize import Quantized, Restored
from onnxq.report.training import Trained
from onnxq.train.integer.state_file import STATE_FILE, STEP_FILE, is_step, is_untrained
from onnxq.train.integer.step import LARGEST_BATCH


def finetune(
    model: ModelSource,
    data: DataSource | None = None,
    output: PathLike | None = None,
    **options: Any,
) -> Trained | Quantized | Restored:
    """Quantize `model`, train it on `data` at fixed bit widths, and measure the written file.

    The options are those of the command, with underscores. Without `output`, the result holds the
    model. It is `Trained`, except with `from_state`. Raises InputError for bad input.
    """
    chosen = resolve(FinetuneOptions, {"data": data, "output": output, **options})
    if chosen.from_state:
        check_paths(model, chosen, other_inputs=(chosen.from_state,))
        return convert_state(model, chosen)
    if chosen.integer and (chosen.batch_size or 0) > LARGEST_BATCH:
        raise InputError(f"Integer training takes a --batch-size of at most {LARGEST_BATCH}.")
    chosen.require("data")
    with _step_folder(chosen):
        check_paths(model, chosen, _step_outputs(chosen.export_step))
        return convert_with_training(model, chosen)


@contextmanager
def _step_folder(options: FinetuneOptions) -> Iterator[None]:
    """Makes the step's folder early if other outputs go there, and removes it if none arrives."""
    folder = options.export_step
    others = (options.output, options.report, options.save_plan, options.checkpoint)
    parents = {realpath(path.parent) for path in others if path}
    if folder is None or folder.exists() or realpath(folder) not in parents:
        yield
        return
    with suppress(OSError):  # the check of the outputs names the cause
        folder.mkdir()
    try:
        yield
    finally:
        with suppress(OSError):
            folder.rmdir()


def _step_outputs(folder: Path | None) -> list[Output]:
    if folder is None:
        return []
    if not folder.exists():
        return [Output(folder, "a folder", Path.is_dir)]
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give --export-step a folder, or a new name.")
    return [
        Output(folder / STEP_FILE, "a training step", is_step),
        Output(folder / STATE_FILE, "an untrained state", is_untrained),
    ]
