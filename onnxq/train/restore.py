"""Going on from a stored file: a checkpoint's job, and the model in a device's integer state."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import onnx
import onnx_graphsurgeon as gs

from onnxq.calibrate import Calibration, calibrate, open_samples, read_data
from onnxq.calibrate.samples import Samples, choose_batch_size, example_feed, float_shapes
from onnxq.calibrate.specs import check_kinds
from onnxq.errors import InputError
from onnxq.graph.interface import pin_inputs, pin_outputs
from onnxq.graph.layers import find_layers
from onnxq.graph.program import Program
from onnxq.graph.read import ModelSource, read_model
from onnxq.job import Job
from onnxq.options.base import flag_name
from onnxq.options.commands import FORM_OPTIONS, FinetuneOptions, TrainingOptions
from onnxq.options.groups import SAMPLES, ConversionOptions
from onnxq.plan.defaults import scheme_for
from onnxq.plan.judge import Selection
from onnxq.prepare import prepare
from onnxq.progress import announce
from onnxq.runtime.session import RuntimeFailure
from onnxq.spec.model import QuantizedModel
from onnxq.spec.plan import Choices, Plan, load_plan
from onnxq.spec.targets import Scheme
from onnxq.train.checkpoint import Checkpoint, check_identity, identity_of, model_digest
from onnxq.train.integer.state import NOTHING_SEEN, Structure, model_of_state, with_operands
from onnxq.train.integer.state_file import Recipe, check_state, read_model_in, read_state
from onnxq.train.loop import method_of
from onnxq.train.migration import STATE_NOTE, calibrate_as_before, migrate_state
from onnxq.train.stored import StoredGraph
from onnxq.train.verdict import judge_state
from onnxq.verify.compare import Subject
from onnxq.verify.equivalence import Reference
from onnxq.verify.output_error import worst

_TRAINING_OPTIONS = TrainingOptions.model_fields.keys() - ConversionOptions.model_fields.keys()
_FITTING_OPTIONS = {"effort", "max_samples", "state_size"}


@dataclass(frozen=True)
class Setup:
    """What a job decided, for a run that is resumed."""

    graph: StoredGraph  # prepared
    choices: Choices
    metadata: Mapping[str, str]
    calibration_samples: int
    batch_size: int  # of calibration


def resumed_job(
    model: ModelSource, shipped: Program, options: TrainingOptions, checkpoint: Checkpoint
) -> Job:
    # First without the data, which another model would not even take.
    check_identity(checkpoint.identity, identity_of(options, shipped), options)
    setup = checkpoint.stored("setup", Setup)
    original = _with_pinned_shapes(shipped, options, setup.graph)
    data, scheme = read_data(original, options), scheme_for(options, original, setup.graph)
    split = calibrate if method_of(checkpoint) >= 3 else calibrate_as_before
    calibration = split(setup.graph, data, options, setup.calibration_samples, setup.batch_size)
    calibration = replace(calibration, metadata=setup.metadata)
    source, reference = Subject.of(model, shipped), Reference(original, data)
    job = Job.of(calibration, options, scheme, setup.choices, source, reference)
    check_identity(checkpoint.identity, identity_of(options, shipped, job), options)
    return job


@dataclass(frozen=True)
class RestoredModel:
    """All that a backend needs to write it. No data has been read."""

    model: QuantizedModel
    scheme: Scheme
    original: Program
    recipe: Recipe
    source: Subject
    options: FinetuneOptions  # with those of the export filled in
    trained: bool  # whether any step was taken
    notes: list[str]


def restore(source: ModelSource, options: FinetuneOptions) -> RestoredModel:
    path, shipped, notes = options.require("from_state"), read_model(source), []
    state, recipe = read_state(path, shipped)
    if recipe.model != model_digest(shipped):
        raise InputError(
            f"The state {path} comes from another model. Give the float model that "
            "--export-step was run on."
        )
    if state["state.version"] == 1:
        state, notes = migrate_state(path, state, recipe, shipped), [STATE_NOTE]
    if unused := sorted((_TRAINING_OPTIONS | _FITTING_OPTIONS) & options.model_fields_set):
        flags = ", ".join(map(flag_name, unused))
        notes.append(f"--from-state neither fits nor trains, so nothing used {flags}.")
    options, stored = _as_exported(options, recipe), read_model_in(path, state, shipped)
    original = _with_pinned_shapes(shipped, options, stored.lowered.graph)
    scheme = scheme_for(options, original, stored.lowered.graph)
    check_state(path, state, structure := Structure(stored.lowered, stored.placement, scheme))
    if options.plan:
        given = load_plan(options.plan, find_layers(prepare(original)))
        if not _agrees(given, recipe.plan):
            raise _conflict(options, "plan")
    model, trained = model_of_state(structure, state), bool(state["state.step"].any())
    subject = Subject.of(source, shipped)
    return RestoredModel(model, scheme, original, recipe, subject, options, trained, notes)


def _with_pinned_shapes(shipped: Program, options: TrainingOptions, graph: gs.Graph) -> Program:
    """The user's model with the shapes that the options pin, given a graph that was stored."""
    original = pin_inputs(shipped, dict(options.input_shape))
    return pin_outputs(original, graph) if options.input_shape else original


def select_restored(restored: RestoredModel) -> tuple[Job, Selection]:
    """With a job that measures it on all of the user's data."""
    job = _measuring_job(restored)
    try:
        weakest = worst(job.output_check.parts(restored.model))
    except RuntimeFailure as error:  # the float model has just run on these samples
        raise InputError(
            f"The state {restored.options.from_state} holds a model that cannot run, as after "
            f"training that diverged. Train again with a lower state.learning_rate. {error}"
        ) from error
    judge = partial(judge_state, restored.recipe.plan, weakest, trained=restored.trained)
    return job, Selection(job.choices, restored.model, weakest, restored.notes, [], judge)


def _measuring_job(restored: RestoredModel) -> Job:
    original, options, metadata = restored.original, restored.options, restored.recipe.metadata
    announce("Reading the data")
    recorded = onnx.ModelProto()  # so that images are read as they were for the export
    onnx.helper.set_model_props(recorded, metadata)
    data = open_samples(options.data, options, [original.proto, recorded], near=[original.path])
    check_kinds(options.output_kind, original.proto)
    reference = Reference(original, data)
    graph = reference.faithful_graph(prepare(original))
    plan = with_operands(graph, restored.recipe.plan)
    if find_layers(graph).keys() != plan.keys():
        raise InputError(
            "This onnxq finds other layers in the model than the state has, so it cannot compare "
            "the two. Leave out --data, and run `onnxq check` on the result."
        )
    example, drawn = example_feed(data), data.shuffled(options.seed).take(SAMPLES)
    shapes = float_shapes(graph, example)
    batch_size = choose_batch_size(graph, shapes, drawn)
    samples = Samples.read(graph, shapes, drawn, batch_size, options.seed)
    samples = samples.described(graph, drawn, options.output_kind)
    calibration = Calibration(
        graph, example, shapes, data, data, data, samples, samples, NOTHING_SEEN, metadata
    )
    choices = Choices(plan, {}, frozenset(), frozenset())
    return Job.of(calibration, options, restored.scheme, choices, restored.source, reference)


def _as_exported(options: FinetuneOptions, recipe: Recipe) -> FinetuneOptions:
    """The options of the export. Those that the user gave again must agree."""
    exported = FinetuneOptions.checked(recipe.options)
    for name in sorted(FORM_OPTIONS & options.model_fields_set):
        if getattr(options, name) != getattr(exported, name):
            raise _conflict(options, name)
    return options.model_copy(update={name: getattr(exported, name) for name in FORM_OPTIONS})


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
