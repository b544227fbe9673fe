"""What a checkpoint must agree with: only what the user gave, which no release changes."""

import hashlib
from collections.abc import Mapping

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.graph.layers import find_layers
from onnxq.graph.program import Program
from onnxq.job import Job
from onnxq.options.base import flag_name
from onnxq.options.commands import TrainingOptions
from onnxq.spec.plan import LayerPlan, Plan, bits_per_weight
from onnxq.spec.plan_file import load_plan

_PERMISSIONS = ("force", "overwrite", "new_task")  # they allow a result, and do not change it


def identity_of(
    options: TrainingOptions, shipped: Program, job: Job | None = None
) -> dict[str, str]:
    """By the names that a user knows. Without a conversion, the data and the plan are left out."""
    identity = {
        flag_name(name): repr(value)
        for name, value in options
        if options.metavar(name) not in ("FILE", "DIR", "DATA") and name not in _PERMISSIONS
    } | {"model": model_digest(shipped)}
    if job:
        graph = job.graph
        given = options.plan and load_plan(options.plan, find_layers(graph))
        identity["plan"] = plan_digest(graph, given) if given else "none"
        identity["data"] = job.seen.fingerprint() + job.judging.fingerprint()
    return identity


def changed_between(
    stored: Mapping[str, str], identity: Mapping[str, str], options: TrainingOptions
) -> list[str]:
    """An option that is newer than the checkpoint counts as having had its default."""
    defaults = {
        flag_name(n): repr(field.default) for n, field in type(options).model_fields.items()
    }
    names = {**identity, **{name: "" for name in stored if name.startswith("--")}}
    return [name for name in names if identity.get(name) != stored.get(name, defaults.get(name))]


def model_digest(model: Program) -> str:
    digest = hashlib.sha256(model.proto.SerializeToString(deterministic=True))
    for values in model.weights.values():
        digest.update(np.ascontiguousarray(values).data)
    return digest.hexdigest()


def plan_digest(graph: gs.Graph, plan: Plan) -> str:
    digest = hashlib.sha256()
    for name, layer in find_layers(graph).items():
        entry = plan.get(name, LayerPlan())
        bits = bits_per_weight(layer, entry.weight_bits)
        digest.update(repr(entry.input_bits).encode() + (b"" if bits is None else bits.tobytes()))
        digest.update((entry.rounding or "").encode())
    return digest.hexdigest()
