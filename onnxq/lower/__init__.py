"""The lower stage: passes that keep the float function, and suit a plan and a target."""

from collections.abc import Iterator, Set
from functools import partial

from onnxq.backends.onnx import write_onnx as write_onnx
from onnxq.calibrate.samples import Samples as Samples
from onnxq.calibrate.samples import float_shapes
from onnxq.calibrate.sensitivity import Fisher as Fisher
from onnxq.graph.interface import Feed as Feed
from onnxq.graph.interface import Shapes
from onnxq.graph.program import Program as Program
from onnxq.job import Job
from onnxq.lower.equalize import equalize
from onnxq.lower.normalize_outputs import normalize_outputs
from onnxq.lower.padding import pad_before_pools, pad_depthwise, pad_inputs
from onnxq.lower.transposed import transposed_as_conv
from onnxq.place.quantizers import place
from onnxq.prepare import load_standard as load_standard
from onnxq.prepare import run_passes as run_passes
from onnxq.spec.model import Lowered, Placement
from onnxq.spec.model import QuantizedModel as QuantizedModel
from onnxq.spec.model import Quantizer as Quantizer
from onnxq.spec.plan import Plan
from onnxq.spec.statistics import Statistics as Statistics
from onnxq.spec.targets import Scheme as Scheme
from onnxq.verify.equivalence import Reference as Reference


def lower(job: Job, plan: Plan) -> tuple[Lowered, Shapes]:
    """Also the shapes of the lowered graph. A pass that changes the results is left out."""
    start, passes = (
        partial(Lowered.of, job.graph, plan, job.scheme.target),
        partial(_run_passes, job),
    )
    if not list(passes(lowered := start(), frozenset())):
        return lowered, job.shapes
    if job.reference:
        lowered = job.reference.rewritten(start, passes, lambda low: low.graph, lowered)[0]
    return lowered, float_shapes(lowered.graph, job.example)


def lower_and_place(job: Job, plan: Plan) -> tuple[Lowered, Placement]:
    lowered, shapes = lower(job, plan)
    return lowered, place(lowered.graph, lowered.input_specs, shapes, job.scheme)


def _run_passes(job: Job, lowered: Lowered, without: Set[str]) -> Iterator[str]:
    """Pauses with its name after each pass that changed the graph."""
    target, shapes = job.scheme.target, dict(job.shapes)
    first = place(lowered.graph, lowered.input_specs, shapes, job.scheme)
    closed = set(first.quantized)
    if job.scheme.integer_io:
        closed |= {tensor.name for tensor in job.graph.inputs}
    passes = [partial(equalize, lowered, job.statistics, shapes, closed)]
    if not all(spec.is_classes for spec in job.samples.specs.values()):  # which share their unit
        passes.append(partial(normalize_outputs, lowered, job.statistics, job.scheme))
    if target.reshape_layers:
        passes += [
            partial(pad_depthwise, lowered, shapes),
            partial(transposed_as_conv, lowered, shapes),
            partial(pad_inputs, lowered, target.pairs_per_tap),
        ]
    passes.append(partial(pad_before_pools, lowered.graph, first.reads.keys(), target))
    return (run.func.__name__ for run in passes if run.func.__name__ not in without and run())
