"""Every stage of a conversion, from the user's files to the published model."""

from onnxq.backends import backend_for
from onnxq.calibrate import calibrate, estimate, read_data
from onnxq.calibrate.plausibility import plausible
from onnxq.fit import FittedModel, fit
from onnxq.graph.read import ModelSource, read_model
from onnxq.job import Job
from onnxq.lower import lower
from onnxq.options.groups import ConversionOptions
from onnxq.place import place
from onnxq.plan.defaults import default_choices, scheme_for, with_fixed_shapes
from onnxq.plan.judge import Strategy
from onnxq.prepare import prepare_model
from onnxq.publish import publish
from onnxq.report.quantize import Quantized
from onnxq.spec.plan import Plan
from onnxq.verify.compare import Subject
from onnxq.verify.equivalence import Reference


def convert(model: ModelSource, options: ConversionOptions, strategy: Strategy) -> Quantized:
    shipped = read_model(model)
    options = with_fixed_shapes(options, shipped)
    original, graph = prepare_model(shipped, dict(options.input_shape))
    data = read_data(original, options)  # made-up inputs, where the user gave none
    reference = Reference(original, data)
    graph = reference.faithful_graph(graph)  # without any pass that changed the results
    data = plausible(data, original, graph, options)  # not noise, nor pixels in the wrong scale

    scheme = scheme_for(options, original, graph)
    backend_for(scheme.target).check(graph, scheme, original)  # an op with no form in the file
    given = options.data is not None
    calibration = calibrate(graph, data, options) if given else estimate(graph, original, data)
    choices = default_choices(calibration, scheme, options)
    job = Job.of(calibration, options, scheme, choices, Subject.of(model, shipped), reference)

    # The fallback, a budget or training. Each builds plans, and judges them on held-out samples.
    selection = strategy(job, build)

    with job.draft(selection.model) as written:
        return publish(job, selection, written, job.evaluation.compare(written))


def build(job: Job, plan: Plan) -> FittedModel:
    """The same job and plan always give the same model."""
    lowered, shapes = lower(job, plan)
    placement = place(lowered.graph, lowered.input_specs, shapes, job.scheme)
    return fit(lowered, placement, job.samples, job.scheme, job.thorough, shapes)


def resume(job: Job, strategy: Strategy) -> Quantized:
    """A job that a checkpoint or a device's state holds is not prepared and planned again."""
    selection = strategy(job, build)
    with job.draft(selection.model) as written:
        return publish(job, selection, written, job.evaluation.compare(written))
