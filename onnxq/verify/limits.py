"""The accuracy limits that a user can set."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from onnxq.errors import InputError
from onnxq.verify.fidelity import Fidelity
from onnxq.verify.output_error import AIM_DB, Health

SLACK = 1e-9  # percentages are ratios of whole numbers, and a limit that is just met is met
UNKNOWN_GAP_DB, _FAR_DB = 3.0, 30.0
_MOST_RESHAPED = 50.0  # percent of batches, where sizes follow from values


@dataclass(frozen=True)
class Miss:
    message: str
    gap_db: float  # roughly how much less noise would meet the limit


@dataclass(frozen=True)
class Limits:
    max_drop: float | None = None  # of the user's metric where there is one, else of top-1
    min_sqnr: float | None = None
    min_agreement: float | None = None

    def __bool__(self) -> bool:
        return self != Limits()

    def missed_by(self, found: Fidelity) -> list[Miss]:
        """A limit that cannot be measured is an error, never a pass."""
        misses = [Miss(fault, _FAR_DB) for fault in found.faults]
        if misses:
            return misses
        # Figures leave out the batches of another shape, and must rest on most of the data.
        judged = found.outputs if self.min_sqnr is not None else found.outputs[:1]
        if self and (found.metric is None or self != Limits(self.max_drop)):
            left_out = (o for o in judged if o.reshaped > _MOST_RESHAPED)
            if misses := [Miss(o.reshaped_text, UNKNOWN_GAP_DB) for o in left_out]:
                return misses
        if self.min_sqnr is not None:
            misses += _sqnr_misses(found, self.min_sqnr)
        if self.min_agreement is not None:
            misses += _agreement_misses(found, self.min_agreement)
        if self.max_drop is not None:
            misses += _drop_misses(found, self.max_drop)
        return misses


def _sqnr_misses(found: Fidelity, limit: float) -> list[Miss]:
    if found.weakest is None:
        raise InputError(
            "--min-sqnr needs a float output whose shape is the same in both models. "
            "Use --min-agreement, or leave the limit out."
        )
    silent = [  # where the float model gives only zeros, any noise is too much
        Miss(f"The output {o.name!r} has an SQNR of {o.sqnr_db:.1f} dB{_under(limit)}", _FAR_DB)
        for o in found.outputs
        if o.sqnr_db is not None and o.sqnr_db < limit and not sqnr_misses(o.parts, limit)
    ]
    return silent + sqnr_misses([part for o in found.outputs for part in o.parts], limit)


def sqnr_misses(parts: Iterable[Health], limit: float) -> list[Miss]:
    """One for each tensor that misses the limit, about its part that is furthest from it."""
    found: dict[str, Miss] = {}
    for part in parts:
        misses = [Miss(_sentence(part.text) + _under(limit), limit - part.harm_db)]
        if part.kl is not None:
            # Scores with a large common offset have a high SQNR, however wrong their softmax is.
            misses = [
                Miss(_sentence(replace(part, kl=None).text) + _under(limit), limit - part.sqnr_db),
                replace(misses[0], gap_db=min(limit, AIM_DB) - part.harm_db),
            ]
        for miss in misses:
            if miss.gap_db > found.get(part.tensor, Miss("", 0)).gap_db:
                found[part.tensor] = miss
    return list(found.values())


def aim_misses(health: Health, aim: float = AIM_DB) -> list[Miss]:
    if health.harm_db >= aim:
        return []
    text = f"{_sentence(health.text)}, short of the aim of {AIM_DB:g} dB."
    return [Miss(text, aim - health.harm_db)]


def check_labels_judge(found: Fidelity) -> None:
    """Refuse labels on which any model would pass."""
    if found.label_doubt:
        raise InputError(f"Top-1 cannot judge a model on these labels. {found.label_doubt}")


def _sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


def _under(limit: float) -> str:
    return f", under the limit of {limit:g} dB."


def _agreement_misses(found: Fidelity, limit: float) -> list[Miss]:
    if found.agreement is None:
        raise InputError(
            "--min-agreement needs a first output that holds classes. Use --min-sqnr, or if it "
            "does hold them, give --output-kind classes."
        )
    if found.agreement >= limit - SLACK:
        return []
    # Flipped choices grow about as the noise's amplitude does.
    gap = 20 * math.log10((100 - found.agreement) / max(100 - limit, 0.1))
    text = f"Top-1 agreement is {found.agreement:.2f}%, under the limit of {limit:g}%."
    return [Miss(text, min(max(gap, 1.0), 6.0))]


def _drop_misses(found: Fidelity, limit: float) -> list[Miss]:
    if found.metric is not None and found.float_metric is not None:
        drop = found.float_metric - found.metric
        text = f"The metric fell by {drop:.4g}"
    elif found.top1 is not None and found.float_top1 is not None:
        check_labels_judge(found)
        drop = found.float_top1 - found.top1
        text = f"Top-1 fell by {drop:.2f} points"
    else:
        raise InputError(
            "--max-drop needs labels, and a first output that holds their classes: a score for "
            "each class, or one score where the labels are 0 and 1. Without both, use "
            "--min-agreement or --min-sqnr."
        )
    missed = drop > limit + SLACK
    return [Miss(f"{text}, over the limit of {limit:g}.", UNKNOWN_GAP_DB)] if missed else []
