"""The lower stage: passes that keep the float function, and suit a plan and a target."""

from collections.abc import Callable, Iterator, Sequence, Set
from functools import partial

import onnx_graphsurgeon as gs

from onnxq.backends.onnx.blocks import needed_opset
from onnxq.backends.onnx.packing import opset_for_unpacking
from onnxq.calibrate.bodies import example_shapes
from onnxq.graph.bodies import twin_layers
from onnxq.graph.edit import Editor, tidy
from onnxq.graph.interface import Shapes
from onnxq.graph.layers import find_layers
from onnxq.graph.program import is_large
from onnxq.job import Job
from onnxq.lower.compilers import (
    bound_masks,
    fuse_gelus,
    limit_opset,
    multiply_squares,
    pools_as_convs,
    state_norm_defaults,
    untie_weights,
)
from onnxq.lower.equalize import equalize, normalize_outputs
from onnxq.lower.gates import equalize_before_float_gates
from onnxq.lower.lowering import Lowering
from onnxq.lower.mirror import may_mirror, mirror_last_layers
from onnxq.lower.reshaping import pad_before_pools, pad_depthwise, pad_inputs, transposed_as_conv
from onnxq.lower.windows import simplify_windows
from onnxq.place import place
from onnxq.prepare.constants import merge_equal_constants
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
    (multiply_squares, lambda job: job.scheme.target.fully_integer),
    (equalize, lambda job: True),
    (equalize_before_float_gates, lambda job: True),
    # The scores of classes share their unit already.
    (normalize_outputs, lambda job: not all(s.is_classes for s in job.samples.specs.values())),
    (mirror_last_layers, may_mirror),
    (pad_depthwise, lambda job: job.scheme.target.reshape_layers),
    (transposed_as_conv, lambda job: job.scheme.target.reshape_layers),
    (pad_inputs, lambda job: job.scheme.target.reshape_layers),
    (simplify_windows, lambda job: job.scheme.target.compiled),
    (pad_before_pools, lambda job: True),
    (pools_as_convs, lambda job: not job.scheme.target.global_pools),
    (limit_opset, lambda job: True),
]


def lower(job: Job, plan: Plan) -> tuple[Lowered, Shapes]:
    """The lowered graph and its shapes. A pass that changes the results is left out."""
    start = partial(_unlowered, job, plan)
    for twins in (_seen_twins(job), []):  # without them, where the branches would come to differ
        passes = partial(_run_passes, job, twins)
        changed = list(passes(lowered := start(), frozenset()))
        layers = find_layers(lowered.graph) if twins else {}
        if all(layers[one].weight_tensor is layers[other].weight_tensor for one, other in twins):
            break
    if not changed:
        return lowered, job.shapes
    if job.reference:  # the job of a stored state has none
        lowered = job.reference.rewritten(start, passes, lambda low: low.graph, lowered)
    shapes = example_shapes(lowered.graph, job.example)
    return lowered, {**job.shapes, **shapes}  # the example may not run every body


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
    unpacking = opset_for_unpacking(lowered) if job.scheme.target.packing else 0
    raise_opset(lowered.graph, max([_WIDE_OPSET if wide else 0, unpacking, *needs]))
    return lowered


def _seen_twins(job: Job) -> list[tuple[str, str]]:
    """Those with weights that are worth keeping shared, unless a branch has no samples."""
    twins = [pair for pair in twin_layers(job.graph) if is_large(job.layers[pair[0]].weight)]
    seen = all(job.layers[name].output.name in job.shapes for pair in twins for name in pair)
    return twins if seen and not job.scheme.float_bodies else []


def _separate(graph: gs.Graph, twins: Sequence[tuple[str, str]]) -> None:
    """Give the second of each pair its own constant, so that a pass may change either."""
    layers, editor, copies = find_layers(graph), Editor(graph), dict[str, gs.Constant]()
    for layer in (layers[name] for _, name in twins):
        own = gs.Constant(editor.names.fresh("c"), layer.weight)
        layer.node.inputs[layer.slot] = copies.setdefault(layer.weight_tensor.name, own)


def _run_passes(
    job: Job, twins: Sequence[tuple[str, str]], lowered: Lowered, without: Set[str]
) -> Iterator[str]:
    """Pauses with its name after each pass that changed the graph."""
    if twins:
        _separate(lowered.graph, twins)
    works = Lowering.of_scopes(lowered, job.shapes, job.statistics, job.scheme)
    for run, suits in PASSES:
        if suits(job) and run.__name__ not in without and sum(map(run, works)):
            tidy(lowered.graph)
            yield run.__name__
    if twins:
        merge_equal_constants(lowered.graph)
