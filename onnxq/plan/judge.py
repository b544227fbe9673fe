"""Judging a model against the aim and the user's limits, and saying where its error enters."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import onnx_graphsurgeon as gs

from onnxq.fit import FittedModel, quantizer_noise
from onnxq.graph.edit import all_nodes, producer, variables
from onnxq.graph.ops import Writes, op_of
from onnxq.graph.outputs import pinned_tensors
from onnxq.job import Job
from onnxq.options.groups import LimitOptions
from onnxq.plan.budget import Outcome
from onnxq.spec.model import QuantizedModel, Quantizer
from onnxq.spec.plan import Choices, Plan, has_narrow_weights, is_narrow
from onnxq.verify.compare import Comparison
from onnxq.verify.fidelity import Fidelity
from onnxq.verify.limits import Limits, Miss, aim_misses, sqnr_misses
from onnxq.verify.output_error import AIM_DB, PartError, worst


@dataclass(frozen=True)
class VerdictTuning:
    collapsed_db: float = 6.0
    narrow_collapsed_db: float = 3.0  # at fewer than 8 bits, which the user asked for
    wiped_out_db: float = 1.0  # a channel that is no better than its mean
    collapsed_kl: float = 1.0  # which nearly triples a language model's perplexity
    other_run_db: float = 0.5  # the written file runs in other batches, and in the original's types


TUNING = VerdictTuning()


@dataclass(frozen=True)
class Attempt:
    choices: Choices
    model: FittedModel
    parts: Sequence[PartError]
    misses: tuple[Miss, ...] = ()  # of the aim, or of the user's own limits

    @property
    def weakest(self) -> PartError:
        return worst(list(self.parts))


@dataclass(frozen=True)
class Selection:
    """The model that a strategy ends with, and what it has to say about it."""

    choices: Choices
    model: QuantizedModel
    weakest: PartError | None  # None without data
    notes: Sequence[str]
    failures: Sequence[str]
    judge_file: Callable[[Comparison], tuple[list[str], list[str]]]  # further notes and failures
    budget: Outcome | None = None


Build = Callable[[Job, Plan], FittedModel]
Strategy = Callable[[Job, Build], Selection]


def attempt(job: Job, build: Build, choices: Choices) -> Attempt:
    model, own, limits = build(job, choices.plan), job.options, Limits()
    if isinstance(own, LimitOptions):
        limits = Limits(None, own.min_sqnr, own.min_agreement, own.max_kl)
    parts = job.output_check.parts(model)
    misses = aim_misses(worst(parts)) if _is_aimed(job) else []
    # The output check also sees joined pieces, and holds random draws and discrete choices equal.
    if limits.min_sqnr is not None:
        misses += sqnr_misses(parts, limits.min_sqnr)
    has_float_output = any(getattr(t.dtype, "kind", "") == "f" for t in job.graph.outputs)
    if misses or pinned_tensors(job.graph) or not has_float_output:
        limits = replace(limits, min_sqnr=None)
    if limits:
        with job.trial(model) as written:
            misses += limits.missed_by(job.evaluation.fidelity(written))
    return Attempt(choices, model, parts, tuple(misses))


def select(job: Job, final: Attempt, budget: Outcome | None = None) -> Selection:
    """Its failures are what was missed, or else a collapse, with where the error comes from."""
    plan, weakest = final.choices.plan, final.weakest
    failures = [miss.message for miss in final.misses]
    if not _has_own_bar(job):
        failures = collapse_of(weakest, plan) + failures
    notes = []
    if failures:
        failures.append(_diagnosis(job, final))
    elif weakest.error_db < AIM_DB:
        notes.append(
            f"With these options, {weakest.text}, where the defaults aim at {AIM_DB:g} dB. "
            "Run `onnxq check` on your task's data."
        )

    def judge_file(found: Fidelity) -> tuple[list[str], list[str]]:
        """The same verdict on the file itself, beside the user's own model."""
        if failures or pinned_tensors(job.graph) or _has_own_bar(job):
            return [], []
        written = worst([part for output in found.outputs for part in output.parts])
        misses = aim_misses(written, AIM_DB - TUNING.other_run_db) if _is_aimed(job) else []
        return [], collapse_of(written, plan) + [miss.message for miss in misses]

    return Selection(final.choices, final.model, weakest, notes, failures, judge_file, budget)


def collapse_of(weakest: PartError, plan: Plan) -> list[str]:
    if is_narrow(plan):
        collapsed = weakest.error_db < TUNING.narrow_collapsed_db
    else:
        wiped_out = weakest.kl is None and weakest.sqnr_db < TUNING.wiped_out_db
        collapsed = weakest.error_db < (AIM_DB / 2 if wiped_out else TUNING.collapsed_db)
    collapsed |= (weakest.kl or 0) > TUNING.collapsed_kl
    return [f"The accuracy has collapsed: {weakest.text}."] if collapsed else []


def _is_aimed(job: Job) -> bool:
    """Whether the user left the accuracy to onnxq, which must then reach its aim or fail."""
    chosen = _has_own_bar(job) or getattr(job.options, "budget", None)
    return job.choices.all_open and not (chosen or job.scheme.quantize_outputs)


def _has_own_bar(job: Job) -> bool:
    return any(getattr(job.options, name, None) is not None for name in ("min_sqnr", "max_drop"))


def _diagnosis(job: Job, final: Attempt) -> str:
    model, graph = final.model, final.model.lowered.graph
    if has_narrow_weights(final.choices.plan, job.scheme.target):
        return "Give more bits. `onnxq sensitivity` shows which layers need them."
    noises = attribute_noise(job, model)
    ends = {model.placement.held(tensor.name) for tensor in graph.inputs + graph.outputs}
    noisiest = max(noises, key=lambda entry: entry.noise, default=None)
    if job.scheme.quantize_outputs and noisiest and noisiest.quantizer in ends:
        option = "--integer-io" if job.scheme.integer_io else "--quantize-outputs"
        name = noisiest.quantizer.tensors[0].name
        return f"Most error enters where {option} quantizes {name!r}. Leave that option out."
    last = noisiest and noisiest.quantizer in ends and producer(noisiest.quantizer.tensors[0])
    if last and job.scheme.target.compiled:
        return (
            f"Most error enters where the result of {last.name!r} gets one scale. Return its "
            f"parts as outputs of their own, or give --keep-float {last.name!r}."
        )
    shares = layer_shares(noises)
    worst = [f"{name!r} ({share:.0%})" for name, share in list(shares.items())[:3] if share >= 0.01]
    remedy = "Give more bits or more typical samples, or leave layers in float with --keep-float."
    if not worst:
        return f"The error comes from rounding the weights. {remedy}"
    return f"Of the activations' rounding error, most enters at {', '.join(worst)}. {remedy}"


@dataclass(frozen=True)
class LayerNoise:
    """Of rounding an activation. It stays while any of its layers is integer."""

    layers: frozenset[str]
    noise: float


@dataclass(frozen=True)
class QuantizerNoise(LayerNoise):
    quantizer: Quantizer


def attribute_noise(job: Job, model: FittedModel) -> list[QuantizerNoise]:
    """To the layers that read a quantizer or must write it. Failing those, to the one before it."""
    placement, noise = model.placement, quantizer_noise(model, job.samples, job.thorough)
    owners: dict[Quantizer, set[str]] = defaultdict(set)
    for node in all_nodes(model.lowered.graph):
        if node.name in model.lowered.input_specs and node.name in placement.reads:
            owners[placement.reads[node.name][0]].add(node.name)
            if op_of(node).writes is Writes.QUANTIZED:
                owners[placement.quantized[node.outputs[0].name]].add(node.name)
    owners |= {q: _layer_before(q.tensors[0], model) for q in noise if q not in owners}
    if job.scheme.widens:  # what a layer reads has 16 bits only if the layer before writes them
        owners = {q: own | _layer_before(q.tensors[0], model) for q, own in owners.items()}
    return [
        QuantizerNoise(frozenset(layers), noise[q], q) for q, layers in owners.items() if q in noise
    ]


def _layer_before(tensor: gs.Tensor, model: FittedModel) -> set[str]:
    while (node := producer(tensor)) is not None and variables(node.inputs):
        if node.name in model.lowered.input_specs:
            return {node.name}
        inputs = variables(node.inputs)
        tensor = next((t for t in inputs if t.name in model.placement.quantized), inputs[0])
    return set()


def layer_shares(noises: Sequence[LayerNoise]) -> dict[str, float]:
    """Each layer's share of the activations' noise, largest first."""
    total, shares = sum(entry.noise for entry in noises) or 1.0, dict[str, float]()
    for entry in noises:
        for name in sorted(entry.layers):
            shares[name] = shares.get(name, 0.0) + entry.noise / total / len(entry.layers)
    return dict(sorted(shares.items(), key=lambda item: -item[1]))
