"""`onnxq finetune`."""

from functools import partial
from typing import Any

from onnxq.commands.integer import finetune_in_integers
from onnxq.commands.restore import restore
from onnxq.commands.trained import Ending, deliver_trained
from onnxq.commands.training import (
    begin_run,
    first_trainer,
    fitted_start,
    held_back_score,
    plan_course,
)
from onnxq.data import DataSource
from onnxq.files import PathLike
from onnxq.graph.read import ModelSource
from onnxq.options.commands import FinetuneOptions
from onnxq.options.config import resolve
from onnxq.pipeline import build
from onnxq.report.quantize import Quantized, Restored
from onnxq.report.training import Trained
from onnxq.train.checkpoint import Score, Validator
from onnxq.train.loop import run_phase


def finetune(
    model: ModelSource,
    data: DataSource | None = None,
    output: PathLike | None = None,
    **options: Any,
) -> Trained | Quantized | Restored:
    """Quantize `model`, train it on `data` at fixed widths, and measure the written file.

    The options are those of the command, with underscores. Without `output`, the result holds the
    model. It is `Trained`, except with `from_state`. Raises InputError for bad input.
    """
    chosen = resolve(FinetuneOptions, {"data": data, "output": output, **options})
    if chosen.from_state:
        return restore(model, chosen)
    if chosen.integer:
        return finetune_in_integers(model, chosen)
    job, checkpoint = begin_run(model, chosen)
    choices = job.choices
    course = plan_course(job, chosen, checkpoint)
    start = fitted_start(checkpoint, lambda: build(job, choices.plan))
    trainer = first_trainer(course, start)
    score = partial(held_back_score, job, course.objective)
    first = checkpoint.kept("first_score", Score, lambda: score(start))
    watch = Validator(trainer.model_of, score, first)
    end = run_phase(trainer, course, chosen.epochs * course.steps_per_epoch, "Training", watch)

    def ending() -> Ending:
        kept = trainer.model_of(end.best) if end.best else start
        return Ending(kept, choices, trainer.notes(), trainer.can_learn)

    kind = partial(Trained, lr=trainer.lr)
    return deliver_trained(kind, job, course, start, first, [end], ending)
