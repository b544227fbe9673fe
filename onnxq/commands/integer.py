"""`onnxq finetune --integer`."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from os.path import realpath
from pathlib import Path

from onnxq.commands.identity import model_digest
from onnxq.commands.trained import Ending, deliver_trained
from onnxq.commands.training import (
    begin_run,
    fitted_start,
    held_back_score,
    plan_course,
    refuse_ignored,
)
from onnxq.errors import InputError
from onnxq.graph.read import ModelSource, read_model
from onnxq.job import Job
from onnxq.options.commands import FORM_OPTIONS, FinetuneOptions
from onnxq.pipeline import build
from onnxq.progress import announce
from onnxq.publish.outputs import Output
from onnxq.report.training import Trained
from onnxq.train.checkpoint import Score, Validator
from onnxq.train.integer.frames import NOTHING_SEEN, blank_state, check_layers, frame_of
from onnxq.train.integer.state_file import (
    STATE_FILE,
    STEP_FILE,
    Recipe,
    export_step,
    is_step,
    is_untrained,
)
from onnxq.train.integer.step import LARGEST_BATCH, build_step
from onnxq.train.integer.trainer import IntegerTrainer, integer_start, run_state
from onnxq.train.loop import TrainingRun, run_phase
from onnxq.train.qat import StartingPoint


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


def _train(model: ModelSource, options: FinetuneOptions) -> Trained:
    job, checkpoint = begin_run(model, options, _step_outputs(options.export_step))
    choices = job.choices
    check_layers(job, choices)
    course = plan_course(job, options, checkpoint)
    if course.objective.labelled:
        refuse_ignored(course.data)
    start = fitted_start(checkpoint, lambda: build(_trainable(job, course), choices.plan))
    score = partial(held_back_score, job, course.objective)
    first = checkpoint.kept("first_score", Score, lambda: score(start))

    announce("Building the training step")
    footing = checkpoint.kept(
        "origin",
        StartingPoint,
        lambda: integer_start(course, start, _recipe(model, job)),
    )
    trainer = IntegerTrainer(course, footing)
    watch = Validator(trainer.model_of, score, first)
    end = run_phase(trainer, course, options.epochs * course.steps_per_epoch, "Training", watch)

    def ending() -> Ending:
        return Ending(trainer.model_of(end.best) if end.best else start, choices)

    kind = partial(Trained, lr=trainer.lr)
    result = deliver_trained(kind, job, course, start, first, [end], ending)
    if (folder := options.export_step) is None:
        return result
    export_step(trainer.model.program, end.best or trainer.start(), folder)
    note = f"Wrote the training step and its state to {folder}."
    return replace(result, notes=(*result.notes, note))


def _trainable(job: Job, course: TrainingRun) -> Job:
    """The job, without its survey if lowering by that adds a node that the step cannot train.

    A step on blank numbers names an op that has no rule, before any time goes into fitting.
    """

    def tried(job: Job) -> Job:
        frame = frame_of(job, job.choices.plan)
        build_step(
            frame,
            blank_state(frame) | run_state(course.options, 0),
            job.example,
            course.objective,
            {},
        )
        return job

    with suppress(InputError):
        return tried(job)
    return tried(replace(job, statistics=NOTHING_SEEN))


def _recipe(model: ModelSource, job: Job) -> Recipe:
    plan, options = job.choices.plan, job.options
    form = options.model_dump(include=FORM_OPTIONS, exclude_defaults=True)
    return Recipe.model_validate(
        {
            "model": model_digest(read_model(model)),
            "options": form | {"input_shape": dict(options.input_shape)},
            "shapes": {name: values.shape for name, values in job.example.items()},
            "metadata": job.metadata,
            "layers": {
                name: (e.weight_bits, e.input_bits) for name, e in plan.items() if e.integer
            },
        }
    )
