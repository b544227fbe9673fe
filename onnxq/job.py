"""From a float graph and a plan to a quantized model: lower, place, fit, emit."""

from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import onnx_graphsurgeon as gs

from onnxq.backends.onnx import write_onnx
from onnxq.calibrate.samples import Samples, float_shapes
from onnxq.calibrate.sensitivity import Fisher
from onnxq.fit import fit
from onnxq.graph.interface import Feed, Shapes
from onnxq.graph.program import Program
from onnxq.lower.equalize import equalize
from onnxq.lower.normalize_outputs import normalize_outputs
from onnxq.lower.padding import pad_before_pools, pad_depthwise, pad_inputs
from onnxq.lower.transposed import transposed_as_conv
from onnxq.place.quantizers import place
from onnxq.prepare import load_standard, run_passes
from onnxq.spec.model import Lowered, Placement, QuantizedModel, Quantizer
from onnxq.spec.plan import Plan
from onnxq.spec.statistics import Statistics
from onnxq.spec.targets import Scheme
from onnxq.verify.equivalence import Reference


@dataclass(frozen=True)
class Job:
    """What stays the same while plans are tried."""

    original: Program
    graph: gs.Graph  # prepared
    example: Feed
    shapes: Shapes  # on the example
    samples: Samples
    statistics: Statistics
    scheme: Scheme
    thorough: bool
    metadata: Mapping[str, str]
    reference: Reference | None = None  # what each lowered graph must still compute


@dataclass(frozen=True)
class Built(QuantizedModel):
    errors: dict[
        Quantizer, float
    ]  # each grid's squared error per batch, times its gain if it has one
    fisher: Fisher


def build(job: Job, plan: Plan) -> Built:
    """The same job and plan always give the same result."""
    lowered, placement = lower_and_place(job, plan)
    encodings, errors, fisher = fit(lowered, placement, job.samples, job.scheme, job.thorough)
    return Built(lowered, placement, encodings, errors, fisher)


def faithful_graph(
    original: Program, prepared: gs.Graph, reference: Reference
) -> tuple[gs.Graph, frozenset[str]]:
    """The prepared graph, made again without any pass that changed its results, and their names."""
    start = partial(load_standard, original)
    return reference.rewritten(start, run_passes, lambda graph: graph, prepared)


def lower_and_place(job: Job, plan: Plan) -> tuple[Lowered, Placement]:
    lowered, shapes = Lowered.of(job.graph, plan, job.scheme.target), job.shapes
    if list(_run_lowerings(job, lowered, frozenset())):
        if job.reference:
            start, passes = (
                partial(Lowered.of, job.graph, plan, job.scheme.target),
                partial(_run_lowerings, job),
            )
            lowered, _ = job.reference.rewritten(start, passes, lambda low: low.graph, lowered)
        shapes = float_shapes(lowered.graph, job.example)
    return lowered, place(lowered.graph, lowered.input_specs, shapes, job.scheme)


def _run_lowerings(job: Job, lowered: Lowered, without: Set[str]) -> Iterator[str]:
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


def write(job: Job, model: QuantizedModel, path: Path) -> None:
    write_onnx(model, job.scheme, job.original, job.metadata, path)
