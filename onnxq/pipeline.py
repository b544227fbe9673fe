"""Every stage of a conversion, from the user's files to the published model."""

from onnxq.calibrate import calibrate, read_data
from onnxq.fit import FittedModel, fit
from onnxq.graph.read import ModelSource, read_model
from onnxq.job import Job
from onnxq.lower import lower
from onnxq.options.groups import ConversionOptions
from onnxq.place import place
from onnxq.plan.defaults import default_choices
from onnxq.plan.judge import Selection, Strategy
from onnxq.plan.scheme import scheme_for
from onnxq.prepare import prepare_model
from onnxq.progress import announce
from onnxq.publish import publish
from onnxq.publish.outputs import drafted
from onnxq.report.quantize import Quantized
from onnxq.spec.plan import Plan
from onnxq.verify.compare import Subject
from onnxq.verify.equivalence import Reference


def convert(model: ModelSource, options: ConversionOptions, strategy: Strategy) -> Quantized:
    """The strategy builds plans, judges them on held-out samples, and selects one model."""
    job = start_job(model, options)
    return deliver(job, strategy(job, build))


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


def deliver(job: Job, selection: Selection) -> Quantized:
    with drafted(job.options.output) as draft:
        announce("Writing the model")
        job.write(selection.model, draft)
        measured = job.evaluation.compare(Subject.of(draft, backend=job.backend))
        return publish(job, selection, draft, measured)
