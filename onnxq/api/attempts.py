"""Building a plan, and judging the result against the user's limits."""

from dataclasses import replace

from onnxq.api.conversion import Conversion
from onnxq.pipeline import Quantization, build
from onnxq.precision.damage import grid_damage
from onnxq.precision.defaults import Choices
from onnxq.precision.guard import Health
from onnxq.precision.rescue import AIM_DB, RUINED_DB, Attempt, blame
from onnxq.scheme.plan import is_narrow
from onnxq.verify.compare import measure_fidelity
from onnxq.verify.limits import Limits, Miss


def attempt(conversion: Conversion, limits: Limits, choices: Choices) -> Attempt:
    built = build(conversion.job, choices.plan)
    health = conversion.guard.examine(built)
    return Attempt(choices, built, health, _misses(conversion, limits, built, health))


def failures_of(conversion: Conversion, final: Attempt) -> list[str]:
    """The limits that were missed, and ruin at 8 bits, with where the error comes from."""
    failures = [miss.message for miss in final.misses]
    # A waveform's phase moves with any change: that is no ruin while a new draw moves it far more.
    beyond_chance = final.health.noise > final.health.chance / 3
    if not is_narrow(final.choices.plan) and final.health.sqnr_db < RUINED_DB and beyond_chance:
        failures.append(
            f"The model is ruined: {final.health.part} has an SQNR of {final.health.sqnr_db:.1f} "
            "dB."
        )
    return [*failures, _diagnosis(conversion, final)] if failures else []


def warnings_of(final: Attempt) -> list[str]:
    """For a model that is written, though an output is far from float."""
    if final.health.harm_db >= AIM_DB:
        return []
    return [
        f"The SQNR of {final.health.part} is only {final.health.sqnr_db:.1f} dB. Run `onnxq check` "
        f"on your task's data, or give --min-sqnr {AIM_DB:g}."
    ]


def _misses(
    conversion: Conversion, limits: Limits, built: Quantization, health: Health
) -> tuple[Miss, ...]:
    # The guard sees every float output, and besides that each part, with random draws held equal.
    misses = []
    if limits.min_sqnr is not None and (gap := limits.min_sqnr - health.sqnr_db) > 0:
        text = (
            f"The SQNR of {health.part} is {health.sqnr_db:.1f} dB, under the limit of "
            f"{limits.min_sqnr:g} dB."
        )
        misses.append(Miss(text, gap))
    if others := replace(limits, min_sqnr=None):
        with conversion.trial(built) as written:
            misses += others.missed_by(
                measure_fidelity(conversion.reference, written, conversion.judging)
            )
    return tuple(misses)


def _diagnosis(conversion: Conversion, final: Attempt) -> str:
    built = final.built
    damage = grid_damage(conversion.job, built)
    ends = {
        built.placement.held(t.name)
        for t in built.lowered.graph.inputs + built.lowered.graph.outputs
    }
    noisiest = max(damage, key=lambda grid: grid.noise, default=None)
    if conversion.job.scheme.quantize_outputs and noisiest and noisiest.site in ends:
        option = "--integer-io" if conversion.job.scheme.integer_io else "--quantize-outputs"
        name = noisiest.site.tensors[0].name
        return f"Most error enters at the grid of {name!r}, which {option} asks for. Leave it out."
    shares = blame(damage)
    worst = [f"{name!r} ({share:.0%})" for name, share in list(shares.items())[:3] if share >= 0.01]
    remedy = "Give more bits or more typical samples, or leave layers in float with --keep-float."
    if not worst:
        return f"The error comes from rounding the weights. {remedy}"
    return f"Of the activations' rounding error, most enters at {', '.join(worst)}. {remedy}"
