"""The lower stage: passes that keep the float function, and suit a plan and a target."""

from collections.abc import Callable, Iterator, Set
from functools import partial

from onnxq.backends.onnx.blocks import needed_opset
from onnxq.calibrate.samples import float_shapes
from onnxq.graph.edit import tidy
from onnxq.graph.interface import Shapes
from onnxq.job import Job
from onnxq.lower.compilers import (
    bound_masks,
    fuse_gelus,
    limit_opset,
    pools_as_convs,
    state_norm_defaults,
    untie_weights,
)
from onnxq.lower.equalize import equalize, normalize_outputs
from onnxq.lower.lowering import Lowering
from onnxq.lower.reshaping import pad_before_pools, pad_depthwise, pad_inputs, transposed_as_conv
from onnxq.place import place
from onnxq.prepare.opset import raise_opset
from onnxq.spec.model import Lowered, Placement
from onnxq.spec.plan import Plan

_WIDE_OPSET = 21  # the first whose Q and DQ have 16 bits

# In order: each pass, which returns whether it changed the graph, and the jobs that it is for.
PASSES: list[tuple[Callable[[Lowering], bool], Callable[[Job], bool]]] = [
    (bound_masks, lambda job: job.scheme.target.compiled),
    (untie_weights, lambda job: job.scheme.target.compiled),
    (state_norm_defaults, lambda job: job.scheme.target.compiled),
    (fuse_gelus, lambda job: job.scheme.target.fully_integer),
    (equalize, lambda job: True),
    # The scores of classes share their unit already.
    (normalize_outputs, lambda job: not all(s.is_classes for s in job.samples.specs.values())),
    (pad_depthwise, lambda job: job.scheme.target.reshape_layers),
    (transposed_as_conv, lambda job: job.scheme.target.reshape_layers),
    (pad_inputs, lambda job: job.scheme.target.reshape_layers),
    (pad_before_pools, lambda job: True),
    (pools_as_convs, lambda job: not job.scheme.target.global_pools),
    (limit_opset, lambda job: True),
]


def lower(job: Job, plan: Plan) -> tuple[Lowered, Shapes]:
    """The lowered graph and its shapes. A pass that changes the results is left out."""
    start = partial(_unlowered, job, plan)
    passes = partial(_run_passes, job)
    if not list(passes(lowered := start(), frozenset())):
        return lowered, job.shapes
    if job.reference:  # the job of a stored state has none
        lowered = job.reference.rewritten(start, passes, lambda low: low.graph, lowered)
    return lowered, float_shapes(lowered.graph, job.example)


def lower_and_place(job: Job, plan: Plan) -> tuple[Lowered, Placement]:
    lowered, shapes = lower(job, plan)
    return lowered, place(lowered.graph, lowered.input_specs, shapes, job.scheme)


def _unlowered(job: Job, plan: Plan) -> Lowered:
    """The graph under the plan, at an opset that has the types of its quantized values."""
    lowered = Lowered.of(job.graph, plan, job.scheme.target)
    needs = (
        needed_opset(job.layers[name], lowered.weight_specs[name], job.scheme)
        for name in lowered.blocked
    )
    wide = any(spec.wide for spec in lowered.input_specs.values())
    raise_opset(lowered.graph, max([_WIDE_OPSET if wide else 0, *needs]))
    return lowered


def _run_passes(job: Job, lowered: Lowered, without: Set[str]) -> Iterator[str]:
    """Pauses with its name after each pass that changed the graph."""
    work = Lowering(lowered, job.shapes, job.statistics, job.scheme)
    for run, suits in PASSES:
        if suits(job) and run.__name__ not in without and run(work):
            tidy(lowered.graph)
            yield run.__name__
