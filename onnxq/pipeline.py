"""Every stage of a conversion, from the user's files to the published model."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from onnxq.calibrate import calibrate, read_data
from onnxq.fit import FittedModel, fit
from onnxq.graph.read import ModelSource, read_model
from onnxq.job import Job
from onnxq.lower import lower
from onnxq.options.commands import FinetuneOptions, TrainingOptions
from onnxq.options.groups import ConversionOptions
from onnxq.place import place
from onnxq.plan.defaults import default_choices
from onnxq.plan.judge import Selection, Strategy
from onnxq.plan.scheme import scheme_for
from onnxq.prepare import prepare_model
from onnxq.progress import announce
from onnxq.publish import Published, publish, publish_unmeasured
from onnxq.publish.outputs import drafted
from onnxq.report.quantize import Quantized, Restored
from onnxq.report.training import Trained
from onnxq.spec.plan import Plan
from onnxq.train.restore import restore, select_restored
from onnxq.train.stage import start_or_resume, train
from onnxq.verify.compare import Subject
from onnxq.verify.equivalence import Reference


def convert(model: ModelSource, options: ConversionOptions, strategy: Strategy) -> Quantized:
    """The strategy builds plans, judges them on held-out samples, and selects one model."""
    job = start_job(model, options)
    return deliver(job, strategy(job, build), Quantized)


def convert_with_training(model: ModelSource, options: TrainingOptions) -> Trained:
    """Training selects the model. A checkpoint stands in for all that a run has done before."""
    job, checkpoint = start_or_resume(model, options, start_job)
    trained = train(job, options, checkpoint, build)
    result = deliver(job, trained.selection, partial(Trained, **vars(trained.history)))
    return replace(result, notes=(*result.notes, *trained.export()))


def convert_state(model: ModelSource, options: FinetuneOptions) -> Quantized | Restored:
    """A device has trained the model, so it is only written, and measured if there is data."""
    restored = restore(model, options)
    if options.data is None:
        return publish_unmeasured(restored)
    return deliver(*select_restored(restored), Quantized)


def start_job(model: ModelSource, options: ConversionOptions) -> Job:
    shipped = read_model(model)
    original, graph = prepare_model(shipped, dict(options.input_shape))
    data = read_data(original, options)
    reference = Reference(original, data)
    graph = reference.faithful_graph(graph)  # without any pass that changed the results
    scheme = scheme_for(options, original, graph)
    calibration = calibrate(graph, data, options)
    choices = default_choices(calibration, scheme, options)
    return Job.of(calibration, options, scheme, choices, Subject.of(model, shipped), reference)


def build(job: Job, plan: Plan) -> FittedModel:
    """The same job and plan always give the same model."""
    lowered, shapes = lower(job, plan)
    placement = place(lowered.graph, lowered.input_specs, shapes, job.scheme)
    return fit(lowered, placement, job.samples, job.scheme, job.thorough)


def deliver(job: Job, selection: Selection, kind: Callable[..., Published]) -> Published:
    with drafted(job.options.output) as draft:
        announce("Writing the model")
        job.write(selection.model, draft)
        measured = job.evaluation.compare(Subject.of(draft, backend=job.backend))
        return publish(job, selection, draft, measured, kind)
