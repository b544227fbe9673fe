"""The fallback: dynamic scales or float arithmetic where they buy most, and then float weights.

Where the scheme widens, 16-bit activations take the place of float arithmetic, and weights stay.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count

import numpy as np

from onnxq.errors import InputError
from onnxq.graph.interface import Array
from onnxq.job import Job
from onnxq.plan.defaults import arithmetic_choice
from onnxq.plan.dynamic import followers, in_step
from onnxq.plan.input_noise import InputNoise, input_noises
from onnxq.plan.judge import (
    Attempt,
    Build,
    Selection,
    attempt,
    layer_shares,
    select,
)
from onnxq.plan.losses import rounding_losses
from onnxq.runtime.session import RuntimeFailure
from onnxq.spec.plan import FLOAT, Choices, Dynamic, has_narrow_weights
from onnxq.verify.output_error import AIM_DB


@dataclass(frozen=True)
class FallbackTuning:
    ample_db: float = 28.0  # past this, no speed is traded for accuracy
    margin_db: float = 1.0  # asked for on top of what is missing
    sampling_error_db: float = 8.0  # by how much a single sample can flatter a model
    rounds: int = 3  # of trading speed for accuracy, once nothing is missed
    longest_stride_db: float = 30.0  # estimates are linear, and say little of a larger change
    # The dB that a doubling of the time must buy, and the least gain that is worth a build.
    short_of_aim: tuple[float, float] = (6.0, 0.5)
    past_aim: tuple[float, float] = (120.0, 1.5)
    # Some layers are as fast in float, but 16 bits always cost time, so less is asked of them.
    past_aim_wide: tuple[float, float] = (30.0, 1.5)
    least_gain_db: float = 0.5  # that a slower model must show, to be kept
    # What 8-bit weights are taken to leave, until a build shows it: 33 dB, or 15% of the noise.
    weight_noise: float = 5e-4
    weight_share: float = 0.15
    worse_than_nearest: float = 4.0  # times the error, at which a layer's fit is given up
    activation_share: float = 0.3  # of the allowed noise, where weights go to float in any case
    notable_share: float = 0.1  # of the noise, for a remedy to be worth a build


TUNING = FallbackTuning()
_PRICES = np.geomspace(1e-3, 1e4, 43)  # of all the noise, in units of the float model's time

Attempter = Callable[[Choices], Attempt]


def default_strategy(job: Job, build: Build) -> Selection:
    """The default plan, with as little float as the aim and the limits need."""
    return select(job, with_fallback(job, job.choices, partial(attempt, job, build)))


@dataclass(frozen=True)
class _Split:
    """Of the layers, between integer and float arithmetic."""

    in_float: frozenset[str]
    dynamic: frozenset[tuple[str, Dynamic]]  # the integer layers that get a finer scale
    share: float  # of the activations' noise, that is left
    speedup: float


def with_fallback(job: Job, choices: Choices, try_plan: Attempter) -> Attempt:
    """Go on for as long as something is missed, and then take what accuracy comes cheap."""
    first = best = _first_attempt(job, choices, try_plan)
    for done in count():
        # The margin grows, so that estimates that fall short cost few builds.
        margin = TUNING.margin_db * 2 ** min(max(done - 1, 0), 8)
        shortfall = max((miss.gap_db for miss in best.misses), default=0.0)
        gap = min(shortfall + margin, TUNING.longest_stride_db)
        if not best.misses or (better := _remedied(job, best, gap)) is None:
            break
        best = try_plan(better)
    # With narrow weights the noise is what the user asked for, and arithmetic does little about it.
    narrow = has_narrow_weights(first.choices.plan, job.scheme.target)
    # A few samples can flatter a model, by about this much.
    aim = AIM_DB + max(TUNING.sampling_error_db / np.sqrt(job.judging_samples.count) - 1, 0)
    # Without gradients at hand, looking for cheap accuracy would cost more than the fit did.
    costly = not job.thorough or bool(best.model.fisher.blocked) or best is not first
    ample = best.weakest.error_db >= (aim if costly else TUNING.ample_db)
    if best.misses or narrow or ample or not best.choices.movable:
        return best
    return _trade_speed_for_accuracy(job, best, try_plan, aim)


def _first_attempt(job: Job, choices: Choices, try_plan: Attempter) -> Attempt:
    try:
        return try_plan(choices)
    except RuntimeFailure as error:  # the float model has run, so its optimizer is at fault
        if job.scheme.widens or not choices.movable:
            raise InputError(
                "The float model runs, but its integer form does not. Leave the node in float "
                f"with --keep-float, or leave the arithmetic to onnxq. {error}"
            ) from error
        reason = "onnxruntime fails on a node near an integer layer of this model"
        return try_plan(choices.with_float(dict.fromkeys(sorted(choices.movable), reason)))


def _remedied(job: Job, last: Attempt, gap_db: float) -> Choices | None:
    """The choices that should cut the noise by `gap_db`, at the least cost. None if all are spent.

    Plain rounding costs nothing, float arithmetic costs time, and float weights cost bytes too.
    """
    choices, movable = last.choices, _leading(job, last.choices)
    noises = input_noises(job, last, with_finer=True) if movable else []
    losses = rounding_losses(job, last.model)
    of_activations = sum(entry.noise for entry in noises)
    # A fit also makes up for earlier layers. That is no error, and plain rounding bounds the rest.
    noise = {name: float(pair.min()) for name, pair in losses.items()}
    # The fit minimizes a layer's absolute error. Before a logarithm, that spoils its small values.
    as_fitted = sum(fitted for fitted, _ in losses.values())
    misfitted = [
        name
        for name, (fitted, nearest) in losses.items()
        if fitted > max(TUNING.worse_than_nearest * nearest, TUNING.notable_share * as_fitted)
    ]
    excess = sum(float(np.ptp(losses[name])) for name in misfitted)
    if excess < max(as_fitted / 2, of_activations):
        misfitted, excess = [], 0.0
    total = of_activations + sum(noise.values()) + excess
    allowed = total * 10 ** (-gap_db / 10)
    # Where weights must go to float in any case, the activations keep a share of what is allowed.
    room = allowed - sum(noise.values())
    room = room if room > TUNING.notable_share * allowed else TUNING.activation_share * allowed
    choices = choices.with_nearest(misfitted)
    free = {
        name: loss
        for name, loss in noise.items()
        if name in choices.open_weights
        and not job.scheme.widens
        and (name in movable or choices.plan[name].input_bits == FLOAT)
    }
    if movable and (of_activations > room or not any(free.values())):
        splits = _splits(job, choices, noises)
        enough = (o for o in splits[1:] if o.share * of_activations <= room)
        return _moved(job, choices, next(enough) if of_activations > room else splits[-1], noises)
    if misfitted or not free:
        return choices if misfitted else None
    kept = sum(noise.values()) - sum(free.values())
    names = _fewest(job, free, allowed - kept - of_activations)
    reasons = {
        name: f"rounding its weights made {free[name] / total:.0%} of the error, so they stay float"
        if free[name] >= 0.01 * total > 0
        else "the accuracy needs its weights in float"
        for name in names
    }
    return in_step(choices.with_float(reasons, weights=True), _followers(job))


def _followers(job: Job) -> dict[str, str]:
    return followers(job.graph, job.layers, job.statistics)


def _leading(job: Job, choices: Choices) -> frozenset[str]:
    """The movable layers, but for those that only follow another."""
    return choices.movable.difference(_followers(job))


def _fewest(job: Job, noise: Mapping[str, float], allowed: float) -> list[str]:
    """As few layers as leave no more than `allowed` of the noise, and of those the smallest."""
    sizes = {name: layer.weight.size for name, layer in job.layers.items()}
    if not any(noise.values()):
        return list(noise)

    def needed(rank: Callable[[str], float]) -> list[str]:
        names = sorted(noise, key=rank)
        spared = np.cumsum([noise[name] for name in names]) <= max(allowed, 0)
        return names[min(int(spared.sum()), len(names) - 1) :]

    picks = needed(noise.__getitem__), needed(lambda name: noise[name] / sizes[name])
    return min(picks, key=lambda names: (len(names), sum(sizes[name] for name in names)))


def _trade_speed_for_accuracy(job: Job, first: Attempt, try_plan: Attempter, aim: float) -> Attempt:
    # Past the aim, a layer moves only where float costs next to nothing, which no scale can beat.
    noises = input_noises(job, first, with_finer=first.weakest.error_db < aim)
    splits = _splits(job, first.choices, noises)
    current, best = splits[0], first
    of_weights = TUNING.weight_noise / max(first.weakest.noise, 1e-30)
    share = 1 - min(TUNING.weight_share, of_weights)  # of the noise, that the activations make
    for _ in range(TUNING.rounds):
        later = [o for o in splits[splits.index(current) + 1 :] if o.in_float >= current.in_float]
        left = 1 - share + share * np.array([current.share, *(o.share for o in later)])
        benefits_db = 10 * np.log10(left[0] / left[1:])
        missing = aim - best.weakest.error_db
        if (chosen := _pick(later, benefits_db, current, missing, job.scheme.widens)) is None:
            break
        tried = try_plan(_moved(job, first.choices, chosen, noises))
        # Where the weights make the noise, the estimate promises more than a build gives.
        if tried.misses or tried.weakest.error_db < best.weakest.error_db + TUNING.least_gain_db:
            break
        removed = 1 - tried.weakest.error / max(first.weakest.error, 1e-30)
        share = float(np.clip(removed / max(1 - chosen.share, 1e-3), 0.2, 0.9999))
        current, best = chosen, tried
        if best.weakest.error_db >= aim:
            break
    return best


def _pick(
    later: list[_Split], benefits_db: Array, current: _Split, missing: float, wide: bool
) -> _Split | None:
    """The fastest split that should gain the `missing` decibels, or else the best trade."""
    if not later:
        return None
    for split, benefit_db in zip(later, benefits_db, strict=True):
        if missing > 0 and benefit_db >= missing + TUNING.margin_db and split.speedup >= 1:
            return split
    past_aim = TUNING.past_aim_wide if wide else TUNING.past_aim
    rate, least = TUNING.short_of_aim if missing > 0 else past_aim
    profits = benefits_db - rate * np.log2([current.speedup / split.speedup for split in later])
    index = int(np.argmax(profits))
    return later[index] if profits[index] > 0 and benefits_db[index] >= least else None


def _splits(job: Job, choices: Choices, noises: Sequence[InputNoise]) -> list[_Split]:
    """The best splits as noise gets dearer: from the present one to none integer."""
    choice = arithmetic_choice(job.graph, job.shapes, job.scheme, choices)
    total, movable = sum(entry.noise for entry in noises) or 1.0, _leading(job, choices)
    splits: dict[object, _Split] = {}
    for price in np.array([0.0, *_PRICES]) * choice.float_time / total:
        ways = [(entry.layers, entry.best(price)) for entry in noises]
        cut = choice.best([(layers, price * way.noise + way.time) for layers, way in ways])
        in_float = movable - cut.integer if price else frozenset()
        left = [(layers, way) for layers, way in ways if not (layers and layers <= in_float)]
        dynamic = frozenset((n, w.kind) for own, w in left for n in own - in_float if w.kind)
        time = 1 / cut.speedup + sum(way.time for _, way in left) / choice.float_time
        share = sum(way.noise for _, way in left) / total
        splits.setdefault((in_float, dynamic), _Split(in_float, dynamic, share, 1 / time))
    # With every open layer in float, what noise is left is not theirs to remove.
    last = splits.pop((movable, frozenset()), None)
    return [*splits.values(), _Split(movable, frozenset(), 0.0, last.speedup if last else 1.0)]


def _moved(job: Job, choices: Choices, split: _Split, noises: Sequence[InputNoise]) -> Choices:
    if job.scheme.widens:
        return choices.with_wide(split.in_float)
    shares = layer_shares(noises)
    reasons = {
        name: f"rounding its activations made {shares[name]:.0%} of the error"
        if shares.get(name, 0) >= 0.01
        else "integers would buy too little speed for their error"
        for name in sorted(split.in_float)
    }
    return in_step(choices.with_dynamic(dict(split.dynamic)).with_float(reasons), _followers(job))
