"""The float fallback: float arithmetic where it buys most accuracy, and then float weights."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count

import numpy as np

from onnxq.calibrate.samples import Samples
from onnxq.errors import InputError
from onnxq.graph.interface import Array
from onnxq.graph.layers import find_layers
from onnxq.job import Job
from onnxq.plan.defaults import arithmetic_choice
from onnxq.plan.judge import Attempt, Build, Damage, Selection, attempt, blame, grid_damage, select
from onnxq.plan.losses import rounding_losses
from onnxq.runtime.session import RuntimeFailure
from onnxq.spec.plan import Choices, widths_used
from onnxq.verify.output_error import AIM_DB

_PLENTY_DB = 28.0
_MARGIN_DB = 1.0
_LUCK_DB = 8.0
_ROUNDS = 3
_LONGEST_STRIDE_DB = 30.0  # estimates are linear, and say little of a larger change
# The dB that a doubling of the time must buy: short of the aim, and past it.
_NEEDY_RATE, _CONTENT_RATE = 6.0, 120.0
_LEAST_GAIN_DB, _LEAST_CONTENT_GAIN_DB = 0.5, 1.5
# What 8-bit weights are taken to leave, until a second build shows it: 33 dB, or 15% of the noise.
_WEIGHT_NOISE, _WEIGHT_SHARE = 5e-4, 0.15
_MISLED_BY, _GRID_SHARE = 4.0, 0.3
_NOTABLE_SHARE = 0.1  # of the noise, for a remedy to be worth a build
_PRICES = np.geomspace(1e-3, 1e4, 43)  # of all the noise, in units of the float model's time


Attempter = Callable[[Choices], Attempt]


def default_strategy(job: Job, build: Build) -> Selection:
    return select(job, with_fallback(job, job.choices, partial(attempt, job, build)))


@dataclass(frozen=True)
class _Option:
    floated: frozenset[str]
    share: float  # of the grids' noise, that is left
    speedup: float


def with_fallback(job: Job, choices: Choices, try_plan: Attempter) -> Attempt:
    """Go on for as long as something is missed, and then take what accuracy comes cheap."""
    first, samples = _first_attempt(choices, try_plan), job.judging_samples
    best = first
    for done in count():
        # The margin grows, so that estimates that fall short cost few builds.
        gap = min(
            best.shortfall_db + _MARGIN_DB * 2 ** min(max(done - 1, 0), 8), _LONGEST_STRIDE_DB
        )
        if not best.misses or (better := _remedied(job, best, gap, samples)) is None:
            break
        best = try_plan(better)
    # With narrow weights the noise is what the user asked for, and arithmetic does little about it.
    narrow = any(widths_used(entry.weight_bits) - {8} for entry in first.choices.plan.values())
    # A few samples can flatter a model, by about this much.
    aim = AIM_DB + max(_LUCK_DB / np.sqrt(samples.count) - 1, 0)
    # Without gradients at hand, looking for a bargain would cost more than the fit did.
    costly = not job.thorough or bool(best.model.fisher.blocked) or best is not first
    content = best.weakest.error_db >= (aim if costly else _PLENTY_DB)
    if best.misses or narrow or content or not best.choices.movable:
        return best
    return _bargains(job, best, try_plan, aim)


def _first_attempt(choices: Choices, try_plan: Attempter) -> Attempt:
    try:
        return try_plan(choices)
    except RuntimeFailure as error:  # the float model has run, so its optimizer is at fault
        if not choices.movable:
            raise InputError(
                "The float model runs, but its integer form does not. Leave the node in float "
                f"with --keep-float, or leave the arithmetic to onnxq. {error}"
            ) from error
        reason = "onnxruntime fails on a node near an integer layer of this model"
        return try_plan(choices.with_float(dict.fromkeys(sorted(choices.movable), reason)))


def _remedied(job: Job, last: Attempt, gap_db: float, samples: Samples) -> Choices | None:
    """The choices that should cut the noise by `gap_db`, at the least cost. None if all are spent.

    Plain rounding costs nothing, float arithmetic costs time, and float weights cost bytes too.
    """
    choices, movable = last.choices, last.choices.movable
    damage = grid_damage(job, last.model) if movable else []
    losses = rounding_losses(job, last.model, samples)
    of_grids = sum(qparams.noise for qparams in damage)
    # A fit also makes up for earlier layers. That is no error, and plain rounding bounds the rest.
    noise = {name: float(pair.min()) for name, pair in losses.items()}
    # The fit minimizes a layer's absolute error. Before a logarithm, that ruins its small values.
    as_fitted = sum(fitted for fitted, _ in losses.values())
    misled = [
        name
        for name, (fitted, nearest) in losses.items()
        if fitted > max(_MISLED_BY * nearest, _NOTABLE_SHARE * as_fitted)
    ]
    excess = sum(float(np.ptp(losses[name])) for name in misled)
    if excess < max(as_fitted / 2, of_grids):
        misled, excess = [], 0.0
    total = of_grids + sum(noise.values()) + excess
    allowed = total * 10 ** (-gap_db / 10)
    # Where weights must go to float in any case, the grids keep a share of what is allowed.
    room = allowed - sum(noise.values())
    room = room if room > _NOTABLE_SHARE * allowed else _GRID_SHARE * allowed
    choices = choices.with_nearest(misled)
    free = {
        name: loss
        for name, loss in noise.items()
        if name in choices.open_weights and (name in movable or not choices.plan[name].integer)
    }
    if movable and (of_grids > room or not any(free.values())):
        options = _options(job, choices, movable, damage)
        enough = (o for o in options if o.floated and o.share * of_grids <= room)
        floated = next(enough).floated if of_grids > room else frozenset(movable)
        return choices.with_float(_reasons(floated, damage))
    if misled or not free:
        return choices if misled else None
    kept = sum(noise.values()) - sum(free.values())
    names = _fewest(job, free, allowed - kept - of_grids)
    reasons = {
        name: f"rounding its weights made {free[name] / total:.0%} of the error, so they stay float"
        if free[name] >= 0.01 * total > 0
        else "the accuracy needs its weights in float"
        for name in names
    }
    return choices.with_float(reasons, weights=True)


def _fewest(job: Job, noise: Mapping[str, float], allowed: float) -> list[str]:
    """As few layers as leave no more than `allowed` of the noise, and of those the smallest."""
    sizes = {name: layer.weight.size for name, layer in find_layers(job.graph).items()}
    if not any(noise.values()):
        return list(noise)

    def needed(rank: Callable[[str], float]) -> list[str]:
        names = sorted(noise, key=rank)
        spared = np.cumsum([noise[name] for name in names]) <= max(allowed, 0)
        return names[min(int(spared.sum()), len(names) - 1) :]

    picks = needed(noise.__getitem__), needed(lambda name: noise[name] / sizes[name])
    return min(picks, key=lambda names: (len(names), sum(sizes[name] for name in names)))


def _bargains(job: Job, first: Attempt, try_plan: Attempter, aim: float) -> Attempt:
    damage = grid_damage(job, first.model)
    options = _options(job, first.choices, first.choices.movable, damage)
    current, best = options[0], first
    grid_share = 1 - min(_WEIGHT_SHARE, _WEIGHT_NOISE / max(first.weakest.noise, 1e-30))
    for _ in range(_ROUNDS):
        later = [option for option in options if option.floated > current.floated]
        left = 1 - grid_share + grid_share * np.array([current.share, *(o.share for o in later)])
        gains = 10 * np.log10(left[0] / left[1:])
        if (chosen := _pick(later, gains, current, aim - best.weakest.error_db)) is None:
            break
        tried = try_plan(first.choices.with_float(_reasons(chosen.floated, damage)))
        if tried.misses or tried.weakest.error >= best.weakest.error:
            break
        removed = 1 - tried.weakest.error / max(first.weakest.error, 1e-30)
        grid_share = float(np.clip(removed / max(1 - chosen.share, 1e-3), 0.2, 0.9999))
        current, best = chosen, tried
        if best.weakest.error_db >= aim:
            break
    return best


def _pick(later: list[_Option], gains: Array, current: _Option, missing: float) -> _Option | None:
    """The fastest option that should gain the `missing` decibels, or else the best bargain."""
    if not later:
        return None
    if missing > 0:
        for option, gain in zip(later, gains, strict=True):
            if gain >= missing + _MARGIN_DB and option.speedup >= 1:
                return option
    rate, least = (
        (_NEEDY_RATE, _LEAST_GAIN_DB) if missing > 0 else (_CONTENT_RATE, _LEAST_CONTENT_GAIN_DB)
    )
    profits = gains - rate * np.log2([current.speedup / option.speedup for option in later])
    index = int(np.argmax(profits))
    return later[index] if profits[index] > 0 and gains[index] >= least else None


def _options(
    job: Job, choices: Choices, movable: set[str], damage: Sequence[Damage]
) -> list[_Option]:
    """The best splits as noise gets dearer: from the present one to none integer."""
    choice = arithmetic_choice(job.graph, job.shapes, job.scheme, choices)
    total = sum(qparams.noise for qparams in damage) or 1.0
    options: dict[frozenset[str], _Option] = {}
    for price in [0.0, *_PRICES]:
        split = choice.best(
            [(g.layers, price * choice.float_time * g.noise / total) for g in damage]
        )
        floated = frozenset(movable - split.integer) if price else frozenset()
        left = sum(
            qparams.noise
            for qparams in damage
            if not qparams.layers <= floated or not qparams.layers
        )
        options.setdefault(floated, _Option(floated, left / total, split.speedup))
    # With every open layer in float, what noise is left is not theirs to remove.
    last = options.pop(frozenset(movable), _Option(frozenset(movable), 0.0, 1.0))
    options[last.floated] = replace(last, share=0.0)
    return list(options.values())


def _reasons(floated: frozenset[str], damage: Sequence[Damage]) -> dict[str, str]:
    shares = blame(damage)
    return {
        name: f"rounding its activations made {shares[name]:.0%} of the error"
        if shares.get(name, 0) >= 0.01
        else "integers would buy too little speed for their error"
        for name in sorted(floated)
    }
