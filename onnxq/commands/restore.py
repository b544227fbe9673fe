"""`onnxq finetune --from-state`: the model that a device has trained."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx
import onnx_graphsurgeon as gs

from onnxq.calibrate import open_samples
from onnxq.calibrate.samples import Samples, choose_batch_size, example_feed, float_shapes
from onnxq.calibrate.specs import check_kinds
from onnxq.commands.identity import model_digest
from onnxq.commands.migration import STATE_NOTE, FirstRecipe, bare_job, sealed_anew
from onnxq.commands.state_verdict import judge_state
from onnxq.errors import InputError
from onnxq.graph.layers import find_layers
from onnxq.graph.pinning import pin_inputs, pin_outputs
from onnxq.graph.program import Program
from onnxq.graph.read import ModelSource, read_model
from onnxq.job import Job
from onnxq.options.base import flag_name
from onnxq.options.commands import FORM_OPTIONS, FinetuneOptions, TrainingOptions
from onnxq.options.groups import SAMPLES, ConversionOptions
from onnxq.pipeline import deliver
from onnxq.plan.judge import Selection
from onnxq.prepare import prepare
from onnxq.progress import announce
from onnxq.publish import shape_notes
from onnxq.publish.outputs import check_paths, drafted
from onnxq.report.quantize import Quantized, Restored
from onnxq.runtime.session import RuntimeFailure
from onnxq.spec.plan import Choices, Plan
from onnxq.spec.plan_file import load_plan, save_plan
from onnxq.train.checkpoint import State
from onnxq.train.integer.frames import with_operands
from onnxq.train.integer.state import Frame, quantization_of
from onnxq.train.integer.state_file import (
    VERSION,
    Recipe,
    check_state,
    read_model_in,
    read_recipe,
    read_state,
)
from onnxq.verify.compare import Subject
from onnxq.verify.equivalence import Reference
from onnxq.verify.output_check import OutputCheck

_TRAINING_OPTIONS = TrainingOptions.model_fields.keys() - ConversionOptions.model_fields.keys()
_FITTING_OPTIONS = {"effort", "max_samples"}


def restore(model: ModelSource, options: FinetuneOptions) -> Quantized | Restored:
    path = options.require("from_state")
    check_paths(model, options, other_inputs=(path,))
    shipped = read_model(model)
    state, recipe, notes = _read(path, shipped)
    options = _as_exported(options, recipe)
    stored = read_model_in(path, state, shipped)
    job = _job_without_data(shipped, options, recipe, stored.lowered.graph)
    frame = Frame(stored.lowered, stored.placement, job.scheme)
    check_state(path, state, frame)
    if options.plan:
        given = load_plan(options.plan, find_layers(prepare(job.original)))
        if not _agrees(given, recipe.plan):
            raise _conflict(options, "plan")
    quantization = quantization_of(frame, state)
    notes += _unused_notes(options)
    if options.data is None:
        with drafted(options.output) as draft:
            job.write(quantization, draft)
            if options.save_plan:
                save_plan(recipe.plan, options.save_plan)
            in_memory = None if options.output else onnx.load(draft)
            return Restored(options.output, in_memory, (*shape_notes(job), *notes))
    job = _measuring(job, options, recipe, Subject.of(model, shipped))
    try:
        health = job.output_check.examine(quantization)
    except RuntimeFailure as error:  # the float model has just run on these samples
        raise InputError(
            f"The state {path} holds a model that cannot run, as after training that diverged. "
            f"Train again with a lower state.learning_rate. {error}"
        ) from error
    judge = partial(judge_state, recipe.plan, health, trained=bool(state["state.step"].any()))
    selection = Selection(
        job.choices,
        quantization,
        health,
        notes,
        [],
        judge,
        None,
        partial(Quantized, from_state=True),
    )
    return deliver(job, selection)


def _read(path: Path, shipped: Program) -> tuple[State, Recipe, list[str]]:
    state = read_state(path, shipped)
    recipe = read_recipe(path, state, Recipe if state["state.version"] == VERSION else FirstRecipe)
    if recipe.model != model_digest(shipped):
        raise InputError(
            f"The state {path} comes from another model. Give the float model that "
            "--export-step was run on."
        )
    if isinstance(recipe, FirstRecipe):
        return sealed_anew(path, state, recipe, shipped), recipe, [STATE_NOTE]
    return state, recipe, []


def _unused_notes(options: FinetuneOptions) -> list[str]:
    unused = sorted((_TRAINING_OPTIONS | _FITTING_OPTIONS) & options.model_fields_set)
    flags = ", ".join(map(flag_name, unused))
    return [f"--from-state neither fits nor trains, so nothing used {flags}."] if unused else []


def _measuring(job: Job, options: FinetuneOptions, recipe: Recipe, reference: Subject) -> Job:
    """A conversion that judges on all of the data. Images are read as they were for the export."""
    announce("Reading the data")
    recorded = onnx.ModelProto()
    onnx.helper.set_model_props(recorded, dict(recipe.metadata))
    data = open_samples(options.data, options, [job.original.proto, recorded])
    check_kinds(options.output_kind, job.original.proto)
    equivalence = Reference(job.original, data)
    graph = equivalence.faithful_graph(prepare(job.original))
    plan = with_operands(graph, recipe.plan)
    if find_layers(graph).keys() != plan.keys():
        raise InputError(
            "This onnxq finds other layers in the model than the state has, so it cannot compare "
            "the two. Leave out --data, and run `onnxq check` on the result."
        )
    job = replace(job, graph=graph, shapes=float_shapes(graph, example_feed(data)))
    drawn = data.shuffled(options.seed).take(SAMPLES)
    batch_size = choose_batch_size(job.graph, job.shapes, drawn)
    samples = Samples.read(graph, job.shapes, drawn, batch_size, options.seed, options.output_kind)
    choices = Choices(plan, {}, frozenset(), frozenset())
    return replace(
        job,
        options=options,
        choices=choices,
        source=reference,
        seen=data,
        held_out=data,
        judging_samples=samples,
        output_check=OutputCheck(graph, samples, job.scheme),
    )


def _as_exported(options: FinetuneOptions, recipe: Recipe) -> FinetuneOptions:
    """The options of the export. Those that the user gave again must agree."""
    exported = FinetuneOptions.checked(recipe.options)
    for name in sorted(FORM_OPTIONS & options.model_fields_set):
        if getattr(options, name) != getattr(exported, name):
            raise _conflict(options, name)
    return options.model_copy(update={name: getattr(exported, name) for name in FORM_OPTIONS})


def _job_without_data(
    shipped: Program, options: FinetuneOptions, recipe: Recipe, graph: gs.Graph
) -> Job:
    """Enough to write the model, given the state's own graph."""
    original = pin_inputs(shipped, dict(options.input_shape))
    original = pin_outputs(original, graph) if options.input_shape else original
    return bare_job(options, original, graph, {}, {}, recipe.metadata)


def _agrees(given: Plan, exported: Plan) -> bool:
    return all(
        name in exported
        and entry.weight_bits in (None, exported[name].weight_bits)
        and entry.input_bits in (None, exported[name].input_bits)
        for name, entry in given.items()
    )


def _conflict(options: FinetuneOptions, name: str) -> InputError:
    return InputError(
        f"The state {options.from_state} was not exported with this {flag_name(name)}. "
        "Leave the option out: the state records it."
    )
