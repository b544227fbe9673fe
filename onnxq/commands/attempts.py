"""Building a plan, and judging the result against the user's limits."""

from dataclasses import replace

from onnxq.commands.conversion import Conversion
from onnxq.errors import InputError
from onnxq.job import build
from onnxq.plan.defaults import Choices
from onnxq.plan.fallback import Attempt, Tryer, blame, grid_damage, rescue
from onnxq.runtime.session import RuntimeFailure
from onnxq.spec.plan import Plan, is_narrow, widths_used
from onnxq.verify.fidelity import Fidelity
from onnxq.verify.limits import Limits, aim_misses, sqnr_misses
from onnxq.verify.output_error import AIM_DB, PartError, worst

RUINED_DB, _NARROW_COLLAPSED_DB = 6.0, 3.0
_WIPED_OUT_DB = 1.0  # a channel that is no better than its mean
_COLLAPSED_KL = 1.0  # which nearly triples a language model's perplexity
_OWN_BARS = ("min_sqnr", "max_drop")
_OTHER_RUN_DB = 0.5  # the written file runs in other batches, and in the original's types


def attempt(conversion: Conversion, limits: Limits, choices: Choices) -> Attempt:
    built = build(conversion.job, choices.plan)
    parts = conversion.guard.parts(built)
    misses = aim_misses(worst(parts)) if _is_aimed(conversion) else []
    # The guard also sees joined pieces, and holds random draws and discrete choices equal.
    if limits.min_sqnr is not None:
        misses += sqnr_misses(parts, limits.min_sqnr)
    unjudged = misses or conversion.pinned or not conversion.has_float_output
    if on_file := replace(limits, min_sqnr=None) if unjudged else limits:
        with conversion.trial(built) as written:
            found = conversion.evaluation.fidelity(written)
        misses += on_file.missed_by(found)
    return Attempt(choices, built, worst(parts), tuple(misses), parts)


def rescued(conversion: Conversion, choices: Choices, try_plan: Tryer) -> Attempt:
    try:
        first = try_plan(choices)
    except RuntimeFailure as error:  # the float model has run, so its optimizer is at fault
        if not choices.movable:
            raise InputError(
                "The float model runs, but its integer form does not. Leave the node in float "
                f"with --keep-float, or leave the arithmetic to onnxq. {error}"
            ) from error
        reason = "onnxruntime fails on a node near an integer layer of this model"
        first = try_plan(choices.with_float(dict.fromkeys(sorted(choices.movable), reason)))
    return rescue(conversion.job, first, try_plan, conversion.guard.samples)


def failures_of(conversion: Conversion, final: Attempt) -> list[str]:
    """What was missed, or else a collapse, with where the error comes from."""
    failures = [miss.message for miss in final.misses]
    if not _has_own_bar(conversion):
        failures = collapse_of(final.health, final.choices.plan) + failures
    return [*failures, _diagnosis(conversion, final)] if failures else []


def written_failures(conversion: Conversion, plan: Plan, found: Fidelity) -> list[str]:
    """The same verdict on the file itself, beside the user's own model."""
    if conversion.pinned or _has_own_bar(conversion):
        return []
    health = worst([part for output in found.outputs for part in output.parts])
    misses = aim_misses(health, AIM_DB - _OTHER_RUN_DB) if _is_aimed(conversion) else []
    return collapse_of(health, plan) + [miss.message for miss in misses]


def collapse_of(health: PartError, plan: Plan) -> list[str]:
    if is_narrow(plan):
        collapsed = health.error_db < _NARROW_COLLAPSED_DB
    else:
        wiped_out = health.kl is None and health.sqnr_db < _WIPED_OUT_DB
        collapsed = health.error_db < (AIM_DB / 2 if wiped_out else RUINED_DB)
    collapsed |= (health.kl or 0) > _COLLAPSED_KL
    return [f"The model is ruined: {health.text}."] if collapsed else []


def warnings_of(final: Attempt) -> list[str]:
    """For a model that is far from float, at widths or limits that the user chose."""
    if final.health.error_db >= AIM_DB:
        return []
    return [
        f"With these options, {final.health.text}, where the defaults aim at {AIM_DB:g} dB. "
        "Run `onnxq check` on your task's data."
    ]


def _is_aimed(conversion: Conversion) -> bool:
    """Whether the user left the accuracy to onnxq, which must then reach its aim or fail."""
    chosen = _has_own_bar(conversion) or getattr(conversion.options, "budget", None)
    return conversion.choices.all_open and not (chosen or conversion.job.scheme.quantize_outputs)


def _has_own_bar(conversion: Conversion) -> bool:
    return any(getattr(conversion.options, name, None) is not None for name in _OWN_BARS)


def _diagnosis(conversion: Conversion, final: Attempt) -> str:
    built, entries = final.built, final.choices.plan.values()
    if any(widths_used(entry.weight_bits) - {8} for entry in entries):
        return "Give more bits. `onnxq sensitivity` shows which layers need them."
    damage = grid_damage(conversion.job, built)
    ends = {
        built.placement.held(t.name)
        for t in built.lowered.graph.inputs + built.lowered.graph.outputs
    }
    noisiest = max(damage, key=lambda qparams: qparams.noise, default=None)
    if conversion.job.scheme.quantize_outputs and noisiest and noisiest.quantizer in ends:
        option = "--integer-io" if conversion.job.scheme.integer_io else "--quantize-outputs"
        name = noisiest.quantizer.tensors[0].name
        return f"Most error enters at the grid of {name!r}, which {option} asks for. Leave it out."
    shares = blame(damage)
    worst = [f"{name!r} ({share:.0%})" for name, share in list(shares.items())[:3] if share >= 0.01]
    remedy = "Give more bits or more typical samples, or leave layers in float with --keep-float."
    if not worst:
        return f"The error comes from rounding the weights. {remedy}"
    return f"Of the activations' rounding error, most enters at {', '.join(worst)}. {remedy}"
