"""What to tell the user about a model for a compiler that takes the graph whole."""

from onnxq.errors import first_few
from onnxq.graph.edit import downstream, reads, variables
from onnxq.graph.interface import input_specs, shape_text
from onnxq.graph.layers import layers_of
from onnxq.graph.ops import op_of
from onnxq.job import Job
from onnxq.spec.model import QuantizedModel

_MOST_NAMED = 8


def device_notes(job: Job, model: QuantizedModel) -> list[str]:
    target, specs, notes = job.scheme.target, model.lowered.input_specs, []
    if not target.compiled:
        return []
    before, after = input_specs(job.source.interface), input_specs(job.original.proto)
    if free := sorted({s.shape[0] for s in after if s.shape and isinstance(s.shape[0], str)}):
        notes.append(
            f"The batch size {first_few([*map(repr, free)], _MOST_NAMED)} is free. Fix it as you "
            f"load the file on {target.name}, or nothing runs on the NPU."
        )
    elif pinned := [spec for spec in after if spec not in before]:
        shapes = ", ".join(f"{s.name}={shape_text(s.shape or ())}" for s in pinned)
        notes.append(
            f"The file takes only {shapes}. --input-shape gives it other sizes, or with a batch "
            "of N leaves that free."
        )
    if job.scheme.widens and (wide := sum(spec.wide for spec in specs.values())):
        notes.append(
            f"For accuracy, {wide} of the {len(specs)} layers have 16-bit activations. "
            "--save-plan lists them, and --activation-bits 8 allows none."
        )
    if left := _float_nodes(job, model):
        notes.append(
            f"The model is not all in integers. {target.name} may run these nodes in float, or "
            f"leave them to the CPU: {first_few(left, _MOST_NAMED)}."
        )
    return notes


def _float_nodes(job: Job, model: QuantizedModel) -> list[str]:
    """Those with weights or float operands. Arithmetic on sizes is folded by any compiler."""
    graph = model.lowered.graph
    floats = downstream(graph, graph.inputs) & job.shapes.keys()
    return [
        f"{node.op} {node.name!r}"
        for node in graph.nodes
        if node.name not in model.placement.reads
        and not op_of(node).shape_only
        and (layers_of(node) or any(tensor.name in floats for tensor in variables(reads(node))))
    ]
