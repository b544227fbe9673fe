"""`onnxq finetune`."""

from functools import partial
from typing import Any

from onnxq.api.conversion import start_conversion
from onnxq.api.delivery import Quantized
from onnxq.api.integer import finetune_in_integers
from onnxq.api.restore import Restored, restore
from onnxq.api.trained import Trained, deliver_trained
from onnxq.api.training import has_trainable_layer, held_back_score, plan_course
from onnxq.data import DataSource
from onnxq.files import PathLike
from onnxq.graph.read import ModelSource
from onnxq.options.config import resolve
from onnxq.options.training import FinetuneOptions
from onnxq.pipeline import build
from onnxq.train.descent import Rates
from onnxq.train.fixed import FixedTrainer
from onnxq.train.loop import Watch, train
from onnxq.train.rate import with_rate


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
    conversion = start_conversion(model, chosen, (chosen.checkpoint,), training=True)
    course = plan_course(conversion, chosen)
    start = build(conversion.job, conversion.choices.plan)
    rates = Rates(chosen.lr, chosen.momentum, chosen.weight_decay)
    trainer = with_rate(FixedTrainer.of(conversion.job, start, course.objective, rates), course)
    score = partial(held_back_score, conversion, course.objective)
    watch = Watch(trainer.quantization, score, score(start))
    end = train(trainer, course, chosen.epochs * course.steps_per_epoch, "Training", watch)
    kept = trainer.quantization(end.best) if end.best else start
    return deliver_trained(
        partial(Trained, lr=trainer.lr),
        conversion,
        course,
        start,
        (kept, conversion.choices),
        watch.first,
        [end],
        trainer.notes(),
        can_learn=has_trainable_layer(trainer),
    )
