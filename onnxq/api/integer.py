"""`onnxq finetune --integer`."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from os.path import realpath

from onnxq.api.conversion import Conversion, start_conversion
from onnxq.api.trained import Trained, deliver_trained
from onnxq.api.training import held_back_score, model_digest, plan_course
from onnxq.errors import InputError
from onnxq.graph.read import ModelSource, read_model
from onnxq.options.training import FORM_OPTIONS, FinetuneOptions
from onnxq.pipeline import build
from onnxq.progress import announce
from onnxq.train.descent import Rates
from onnxq.train.integer.frames import blank_state, check_layers, frame_of, restorable
from onnxq.train.integer.recipe import Recipe, structure_of
from onnxq.train.integer.state import RATE_FRACTION, Frame
from onnxq.train.integer.state_file import export_paths, export_step
from onnxq.train.integer.step import build_step
from onnxq.train.integer.tape import LARGEST_BATCH
from onnxq.train.integer.trainer import IntegerTrainer, first_state, run_state
from onnxq.train.loop import Watch, train


def finetune_in_integers(model: ModelSource, options: FinetuneOptions) -> Trained:
    if (options.batch_size or 0) > LARGEST_BATCH:
        raise InputError(f"Integer training takes a --batch-size of at most {LARGEST_BATCH}.")
    with _step_folder(options):
        return _train(model, options)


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


def _train(model: ModelSource, options: FinetuneOptions) -> Trained:
    outputs = (options.checkpoint, *export_paths(options.export_step))
    conversion = start_conversion(model, options, outputs, training=True)
    job, plan = conversion.job, conversion.choices.plan
    check_layers(job, conversion.choices)
    course = plan_course(conversion, options)
    rates = Rates(options.lr, options.momentum, options.weight_decay)
    # A step on blank numbers names an op that has no rule, before any time goes into fitting.
    frame = frame_of(job, plan)
    build_step(frame, blank_state(frame) | run_state(rates, 0), job.example, course.objective, {})
    recipe = _recipe(model, conversion, frame)

    start = build(restorable(job, plan), plan)
    announce("Building the training step")
    state = recipe.sealed(first_state(job, start, course, rates))
    trainer = IntegerTrainer(job, start, state, course.objective)
    score = partial(held_back_score, conversion, course.objective)
    watch = Watch(trainer.quantization, score, score(start))
    end = train(trainer, course, options.epochs * course.steps_per_epoch, "Training", watch)

    notes = []
    if options.export_step:
        export_step(trainer.model.program, end.best or state, options.export_step)
        notes.append(f"Wrote the training step and its state to {options.export_step}.")
    kept = trainer.quantization(end.best) if end.best else start
    kind = partial(Trained, lr=int(state["state.learning_rate"]) / 2**RATE_FRACTION)
    return deliver_trained(
        kind, conversion, course, start, (kept, conversion.choices), watch.first, [end], notes
    )


def _recipe(model: ModelSource, conversion: Conversion, frame: Frame) -> Recipe:
    job, plan, options = conversion.job, conversion.choices.plan, conversion.options
    form = options.model_dump(include=FORM_OPTIONS, exclude_defaults=True)
    return Recipe.model_validate(
        {
            "model": model_digest(read_model(model)),
            "options": form | {"input_shape": dict(options.input_shape)},
            "shapes": {name: values.shape for name, values in job.example.items()},
            "metadata": job.metadata,
            "layers": {name: (entry.weight_bits, entry.input_bits) for name, entry in plan.items()},
            "structure": structure_of(frame),
        }
    )
