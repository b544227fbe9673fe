"""The end of every command that writes a model: judge the written file, and keep or refuse it."""

import math
from dataclasses import replace
from pathlib import Path

import onnx

from onnxq.backends import ONNX, backend_for
from onnxq.errors import AccuracyError, first_few
from onnxq.graph.interface import input_specs
from onnxq.graph.layers import find_layers
from onnxq.graph.outputs import pinned_tensors
from onnxq.graph.program import Program
from onnxq.graph.read import has_quantizers
from onnxq.job import Job, drafted
from onnxq.options.commands import FinetuneOptions
from onnxq.options.groups import ConversionOptions
from onnxq.place import float_ops
from onnxq.plan.budget import stored_average_bits
from onnxq.plan.dynamic import gains_from_contrib_ops
from onnxq.plan.judge import Selection
from onnxq.plan.trained import trained_notes
from onnxq.publish.devices import device_notes
from onnxq.publish.outputs import check_outputs, weights_outputs
from onnxq.report.html import write_page
from onnxq.report.quantize import Quantized, Restored, Trained
from onnxq.spec.model import QuantizedModel
from onnxq.spec.plan import save_plan
from onnxq.spec.targets import Scheme, Target
from onnxq.train.restore import RestoredModel
from onnxq.train.verdict import TrainedSelection
from onnxq.verify.compare import Comparison, Subject
from onnxq.verify.layers import Attribution, attribute_errors

_LIMITS = ("max_drop", "min_sqnr", "min_agreement", "max_kl")
_MOST_NAMED = 5
_MANY_IN_BLOCKS = 2**24  # weights, from which the memory that their fusion wastes is felt
_SLOWER = 0.9  # past the noise of a timing


def publish(job: Job, selection: Selection, written: Subject, measured: Comparison) -> Quantized:
    """With failures and no `force`, nothing is kept and an AccuracyError carries the figures."""
    options, model, choices = job.options, selection.model, selection.choices
    draft = written.path
    assert draft is not None
    if options.output:
        check_outputs(weights_outputs(options.output, draft), (), options.overwrite)
    judged = _judged(job, selection, measured, written.backend.notes(draft))
    refused = not (judged.passed or options.force)
    from_state = isinstance(options, FinetuneOptions) and bool(options.from_state)
    trained = selection if isinstance(selection, TrainedSelection) else None
    in_float = choices.reasons.keys() - model.placement.reads  # a look-up may be in integers
    result = (Trained if trained else Quantized)(
        **vars(judged),
        **vars(trained.history) if trained else {},
        output=None if refused else options.output,
        model=None if options.output or refused else written.backend.held(draft),
        calibration_samples=0 if from_state else job.samples.count,
        held_back=len(job.held_out or ()),
        plan=choices.plan,
        average_bits=stored_average_bits(job.graph, choices.plan),
        weakest_part=selection.weakest,
        float_layers={n: choices.reasons[n] for n in choices.plan if n in in_float},
        float_ops=float_ops(model.lowered.graph, model.placement, job.shapes),
        budget=selection.budget,
        from_state=from_state,
    )
    if options.report:
        attribution = _attribution(job, model, draft) if result.samples else None
        write_page(options.report, result.document(attribution), options, [job.source.path])
    if refused:
        message = " ".join([*result.failures, "No file was written; --force writes it."])
        raise AccuracyError(message, result)
    if options.save_plan:
        save_plan(choices.plan, options.save_plan)
    return replace(result, notes=(*result.notes, *trained.export())) if trained else result


def publish_unmeasured(restored: RestoredModel) -> Restored:
    options, scheme, original = restored.options, restored.scheme, restored.original
    with drafted(options.output) as draft:
        backend = backend_for(scheme.target)
        backend.write(restored.model, scheme, original, restored.recipe.metadata, draft)
        if options.save_plan:
            save_plan(restored.recipe.plan, options.save_plan)
        notes = (*backend.notes(draft), *_shape_notes(scheme.target, original), *restored.notes)
        return Restored(options.output, None if options.output else backend.held(draft), notes)


def _attribution(job: Job, model: QuantizedModel, draft: Path) -> Attribution:
    """Layers are compared in an ONNX file. For another format, one with the same numbers serves."""
    if backend_for(job.scheme.target) is ONNX:
        return attribute_errors(job.graph, draft, job.judging)
    with drafted(None) as twin:
        ONNX.write(model, job.scheme, job.original, {}, twin)
        return attribute_errors(job.graph, twin, job.judging)


def _judged(job: Job, selection: Selection, measured: Comparison, of_file: list[str]) -> Comparison:
    """The written file's figures, with what the strategy and they themselves have to say."""
    evaluated = selection.budget and selection.budget.evaluated
    if own := evaluated and evaluated.measured("metric"):
        # A metric may hold its own ground truth for the evaluation data, so it sees no other.
        measured = replace(measured, measurements=(own, *measured.measurements))
    remarks, faults = selection.judge_file(measured)
    labels = measured.label_note, "" if measured.learned_labels else measured.label_doubt
    standing = _standing_notes(job, selection.model, measured) + _contrib_notes(job)
    return replace(
        measured,
        notes=(
            *of_file,
            *standing,
            *selection.notes,
            *filter(None, (*labels, measured.text_doubt)),
            *remarks,
        ),
        failures=tuple(dict.fromkeys([*selection.failures, *faults, *measured.faults])),
        has_limits=any(getattr(job.options, limit, None) is not None for limit in _LIMITS),
    )


def _standing_notes(job: Job, model: QuantizedModel, measured: Comparison) -> list[str]:
    notes = [job.seen.doubt] if job.seen.doubt else []
    quantized = has_quantizers(job.original.proto)
    notes += trained_notes(model, job.scheme) if quantized else []
    if job.held_out is None and measured.samples:
        notes.append(
            "With under 16 samples, none was held out. These figures come from the samples that "
            "the model was made with, and flatter it: run `onnxq check` on other data."
        )
    if backend_for(target := job.scheme.target) is not ONNX:
        notes.append("The float model's time is onnxruntime's.")
    elif target != Scheme().target:
        notes.append(f"The time and kernels are onnxruntime's. On {target.name} they differ.")
    notes += device_notes(job, model)
    notes += _shape_notes(target, job.original) + _default_notes(job.original.proto)
    if not (model.lowered.input_specs or model.lowered.blocked):
        kept_wide = find_layers(model.lowered.graph).keys() - model.lowered.weight_bits
        small = "No" if kept_wide else "The weights are small, but no"
        notes.append(f"{small} layer uses integer arithmetic.")
    elif (
        model.lowered.input_specs
        and measured.speedup < _SLOWER
        and target == Scheme().target
        and not quantized
    ):
        notes.append(_slower_note(job.options))
    if pinned_tensors(job.graph) and measured.samples:
        notes.append(
            "The model draws random numbers or makes discrete choices, which can move an output "
            "without making it worse. The weakest part is measured with those held equal."
        )
    return notes


def _contrib_notes(job: Job) -> list[str]:
    plan, scheme = job.choices.plan, job.scheme
    blocked = sum(job.layers[name].weight.size for name, entry in plan.items() if entry.block_size)
    if gains_from_contrib_ops(job.layers, plan, job.shapes, scheme):
        gain = "the LSTM layers would run faster"
    elif blocked > _MANY_IN_BLOCKS and not scheme.contrib_ops:
        gain = "the model would load faster and take less memory"
    else:
        return []
    return [f"With --contrib-ops, {gain}, on a com.microsoft op that only onnxruntime has."]


def _shape_notes(target: Target, original: Program) -> list[str]:
    dynamic = [
        repr(spec.name)
        for spec in input_specs(original.proto)
        if spec.shape is None or not all(isinstance(size, int) for size in spec.shape)
    ]
    if target.dynamic_shapes or not dynamic or target.fully_integer:  # those have their own notes
        return []
    return [
        f"The target {target.name} wants fixed shapes with a batch of 1, and the shape of "
        f"{', '.join(dynamic)} is dynamic. Fix it with --input-shape."
    ]


def _default_notes(model: onnx.ModelProto) -> list[str]:
    """From IR 4 on, an input with an initializer may be fed, and that is its default."""
    sizes = {tensor.name: math.prod(tensor.dims) for tensor in model.graph.initializer}
    names = sorted((v.name for v in model.graph.input if v.name in sizes), key=sizes.__getitem__)
    if model.ir_version < 4 or not names:
        return []
    listed = first_few([repr(name) for name in names], _MOST_NAMED)
    return [
        f"Inputs with a default value are now constants, and cannot be fed: {listed}. To keep one "
        "as an input, remove its initializer and give it in the data."
    ]


def _slower_note(options: ConversionOptions) -> str:
    slower = "On this CPU it ran slower than float."
    if isinstance(options, FinetuneOptions) and (options.integer or options.from_state):
        return f"{slower} Training in integers keeps every layer in integer arithmetic."
    return (
        f"{slower} To keep the small weights with float arithmetic, give the layers an "
        'input_bits of "float" in a plan.'
    )
