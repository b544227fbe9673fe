"""`onnxq finetune --from-state`: the model that a device has trained."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from onnxq.api.conversion import Conversion, check_paths, prepare_model
from onnxq.api.delivery import Quantized, deliver
from onnxq.api.drafts import drafted
from onnxq.api.inputs import open_samples
from onnxq.api.scheme import scheme_for
from onnxq.api.standing_notes import shape_notes
from onnxq.api.state_verdict import judge_state
from onnxq.api.training import model_digest
from onnxq.errors import InputError
from onnxq.fit.samples import Samples, choose_batch_size, float_shapes
from onnxq.graph.interface import input_specs
from onnxq.graph.layers import find_layers
from onnxq.graph.program import Program
from onnxq.graph.read import ModelSource, read_model
from onnxq.options.base import flag_name
from onnxq.options.groups import SAMPLES, ConversionOptions
from onnxq.options.training import FORM_OPTIONS, FinetuneOptions, TrainingOptions
from onnxq.pipeline import Job, Quantization, write
from onnxq.precision.defaults import Choices
from onnxq.precision.guard import Guard
from onnxq.progress import announce
from onnxq.runtime.session import RuntimeFailure
from onnxq.scheme.plan import Plan
from onnxq.scheme.plan_file import load_plan, save_plan
from onnxq.train.checkpoint import State
from onnxq.train.integer.frames import NOTHING_SEEN, frame_of
from onnxq.train.integer.recipe import Recipe
from onnxq.train.integer.state import quantization_of
from onnxq.train.integer.state_file import check_state, read_state
from onnxq.verify.compare import Subject

_TRAINING_OPTIONS = TrainingOptions.model_fields.keys() - ConversionOptions.model_fields.keys()
_FITTING_OPTIONS = {"effort", "max_samples"}


@dataclass(frozen=True)
class Restored:
    """A model that was written with no data to measure it on."""

    output: Path | None
    model: onnx.ModelProto | None  # in place of a file, where no output was named
    notes: tuple[str, ...] = ()

    def to_json(self) -> dict[str, object]:
        output = None if self.output is None else str(self.output)
        return {"output": output, "measured": False, "notes": list(self.notes)}


@dataclass(frozen=True, kw_only=True)
class RestoredAndMeasured(Quantized):
    """No sample is calibrated on, so all count as held back."""

    @property
    def samples_text(self) -> str:
        return f"Read from the state. Measured on onnxruntime, on all {self.samples} samples"

    @property
    def has_learned(self) -> bool:
        return True


def restore(model: ModelSource, options: FinetuneOptions) -> Quantized | Restored:
    path = options.require("from_state")
    check_paths(model, options, other_inputs=(path,))
    shipped = read_model(model)
    state, recipe = read_state(path, shipped)
    if recipe.model != model_digest(shipped):
        raise InputError(
            f"The state {path} comes from another model. Give the float model that "
            "--export-step was run on."
        )
    options = _as_exported(options, recipe)
    job = _job_without_data(shipped, options, recipe)
    quantization = _quantization(job, options, state, recipe)
    notes = _unused_notes(options)
    if options.data is None:
        with drafted(options.output) as draft:
            write(job, quantization, draft)
            if options.save_plan:
                save_plan(recipe.plan, options.save_plan)
            in_memory = None if options.output else onnx.load(draft)
            return Restored(options.output, in_memory, (*shape_notes(job), *notes))
    conversion = _measuring(job, options, recipe, Subject.of(model, shipped))
    try:
        health = conversion.guard.examine(quantization)
    except RuntimeFailure as error:  # the float model has just run on these samples
        raise InputError(
            f"The state {path} holds a model that cannot run, as after training that diverged. "
            f"Train again with a lower state.learning_rate. {error}"
        ) from error
    judge = partial(judge_state, recipe.plan, health)
    return deliver(
        RestoredAndMeasured,
        conversion,
        quantization,
        conversion.choices,
        health,
        notes,
        judge=judge,
    )


def _unused_notes(options: FinetuneOptions) -> list[str]:
    unused = sorted((_TRAINING_OPTIONS | _FITTING_OPTIONS) & options.model_fields_set)
    flags = ", ".join(map(flag_name, unused))
    return [f"--from-state neither fits nor trains, so nothing used {flags}."] if unused else []


def _measuring(
    job: Job, options: FinetuneOptions, recipe: Recipe, reference: Subject
) -> Conversion:
    """A conversion that judges on all of the data. Images are read as they were for the export."""
    announce("Reading the data")
    recorded = onnx.ModelProto()
    onnx.helper.set_model_props(recorded, dict(recipe.metadata))
    data = open_samples(options.data, options, [job.original.proto, recorded])
    drawn = data.shuffled(options.seed).take(SAMPLES)
    batch_size = choose_batch_size(job.graph, job.shapes, drawn)
    guard = Guard(job, Samples.read(job.graph, job.shapes, drawn, batch_size, options.seed))
    choices = Choices(recipe.plan, {}, frozenset(), frozenset())
    return Conversion(job, options, choices, reference, data, data, guard)


def _as_exported(options: FinetuneOptions, recipe: Recipe) -> FinetuneOptions:
    """The options of the export. Those that the user gave again must agree."""
    exported = FinetuneOptions.checked(recipe.options)
    for name in sorted(FORM_OPTIONS & options.model_fields_set):
        if getattr(options, name) != getattr(exported, name):
            raise _conflict(options, name)
    return options.model_copy(update={name: getattr(exported, name) for name in FORM_OPTIONS})


def _job_without_data(shipped: Program, options: FinetuneOptions, recipe: Recipe) -> Job:
    original, graph = prepare_model(shipped, options)
    specs = input_specs(original.proto)
    example = {spec.name: np.zeros(recipe.shapes.get(spec.name, ()), spec.dtype) for spec in specs}
    shapes, samples = float_shapes(graph, example), Samples({}, [], (), [], options.seed)
    scheme = scheme_for(options, original, graph, all_integer=True)
    return Job(
        original, graph, example, shapes, samples, NOTHING_SEEN, scheme, False, recipe.metadata
    )


def _quantization(job: Job, options: FinetuneOptions, state: State, recipe: Recipe) -> Quantization:
    layers, path = find_layers(job.graph), options.require("from_state")
    if list(layers) != list(recipe.layers):
        raise InputError(f"The state {path} names other layers. Use the onnxq that exported it.")
    if options.plan and not _agrees(load_plan(options.plan, layers), recipe.plan):
        raise _conflict(options, "plan")
    frame = frame_of(job, recipe.plan)
    check_state(path, state, recipe, frame)
    return quantization_of(frame, state)


def _agrees(given: Plan, exported: Plan) -> bool:
    return all(
        entry.weight_bits in (None, exported[name].weight_bits)
        and entry.input_bits in (None, exported[name].input_bits)
        for name, entry in given.items()
    )


def _conflict(options: FinetuneOptions, name: str) -> InputError:
    return InputError(
        f"The state {options.from_state} was not exported with this {flag_name(name)}. "
        "Leave the option out: the state records it."
    )
