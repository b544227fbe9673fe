"""`onnxq finetune` and `onnxq search`."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from os.path import realpath
from pathlib import Path
from typing import Any, cast

from onnxq.data import DataSource
from onnxq.errors import InputError
from onnxq.files import PathLike
from onnxq.graph.read import ModelSource
from onnxq.options.commands import FinetuneOptions, SearchOptions, TrainingOptions
from onnxq.options.config import resolve
from onnxq.pipeline import convert, resume
from onnxq.publish import publish_unmeasured
from onnxq.publish.outputs import FRACTIONAL, Kind, Output, check_format, check_paths
from onnxq.report.quantize import Quantized, Restored, Trained
from onnxq.train.integer.state_file import STATE_FILE, STEP_FILE, is_step, is_untrained
from onnxq.train.integer.step import LARGEST_BATCH
from onnxq.train.restore import restore, select_restored
from onnxq.train.stage import training_strategy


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
        restored = restore(model, chosen)
        check_format(restored.options)  # the state names the target
        if chosen.data is None:
            return publish_unmeasured(restored)
        job, selection = select_restored(restored)
        return resume(job, lambda job, build: selection)
    if chosen.integer and (chosen.batch_size or 0) > LARGEST_BATCH:
        raise InputError(f"Integer training takes a --batch-size of at most {LARGEST_BATCH}.")
    chosen.require("data")
    with _step_folder(chosen):
        check_paths(model, chosen, _step_outputs(chosen.export_step))
        return _train(model, chosen)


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
    check_paths(model, chosen, [(chosen.save_fractional, FRACTIONAL)])
    return _train(model, chosen)


def _train(model: ModelSource, options: TrainingOptions) -> Trained:
    strategy, job = training_strategy(model, options)
    return cast(Trained, resume(job, strategy) if job else convert(model, options, strategy))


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
        return [(folder, Kind("a folder", Path.is_dir))]
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give --export-step a folder, or a new name.")
    return [
        (folder / STEP_FILE, Kind("a training step", is_step)),
        (folder / STATE_FILE, Kind("an untrained state", is_untrained)),
    ]
