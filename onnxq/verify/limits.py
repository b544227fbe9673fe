"""The accuracy limits that a user can set, and how well the samples pin a drop down."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from onnxq.errors import InputError
from onnxq.verify.fidelity import Fidelity
from onnxq.verify.metrics import Agreement, BoxesKept
from onnxq.verify.output_error import AIM_DB, PartError, decibels

SLACK = 1e-9  # percentages are ratios of whole numbers, and a limit that is just met is met
UNKNOWN_GAP_DB, _FAR_DB = 3.0, 30.0
_MOST_RESHAPED = 50.0  # percent of batches, where sizes follow from values
_MEASURES = {"top1": "top-1", "rmse": "RMS error", "boxes_kept": "boxes kept"}


@dataclass(frozen=True)
class Drop:
    measure: str  # "top-1", "agreement", "boxes kept", "RMS error", "perplexity" or "metric"
    points: float  # percentage points, or the units of the targets or of the user's metric
    interval: tuple[float, float] | None  # 95%; the spread of the user's metric is not known
    samples: int
    direction: str = "drop"  # or "rise", where a lower figure is better

    def too_few_for(self, limit: float) -> bool:
        """Whether chance alone could hide a drop as large as the limit."""
        return self.interval is not None and (self.interval[1] - self.interval[0]) / 2 > limit


def drop_of(found: Fidelity) -> Drop:
    """Of the main metric. Without labels, agreement on certain classes or on boxes stands in."""
    main, stand_in = found.main, Agreement.figure if found.sure_of_classes else None
    if found.label_note and not (main and main.figure.of_task):
        raise InputError(found.label_note)
    if main and (main.figure.of_task or main.figure in (stand_in, BoxesKept.figure)):
        measure = _MEASURES.get(main.figure.name, main.figure.name)
        direction = "drop" if main.figure.higher_is_better else "rise"
        return Drop(measure, main.drop, main.interval, found.samples, direction)
    _check_has_boxes(found)
    raise InputError(
        "--max-drop needs a first output that holds classes, and neither the model nor labels "
        "show that it does. If it does, give --output-kind classes. Otherwise give float targets "
        "or --metric, or use --size with --min-sqnr."
    )


@dataclass(frozen=True)
class Miss:
    message: str
    gap_db: float  # roughly how much less noise would meet the limit


@dataclass(frozen=True)
class Limits:
    max_drop: float | None = None  # of the main metric
    min_sqnr: float | None = None
    min_agreement: float | None = None
    max_kl: float | None = None

    def __bool__(self) -> bool:
        return self != Limits()

    def missed_by(self, found: Fidelity) -> list[Miss]:
        """A limit that cannot be measured is an error, never a pass."""
        if misses := [Miss(fault, _FAR_DB) for fault in found.faults]:
            return misses
        # Figures leave out the batches of another shape, and must rest on most of the data.
        # The user's metric and the boxes leave out none.
        own = found.metric is not None or found.boxes_kept is not None
        drop, agreement = (self.max_drop if own else None), self.min_agreement
        if self != Limits(drop, None, None if found.boxes_kept is None else agreement):
            left_out = (o for o in found.outputs if o.reshaped > _MOST_RESHAPED)
            if misses := [Miss(o.reshaped_text, UNKNOWN_GAP_DB) for o in left_out]:
                return misses
        if self.min_sqnr is not None:
            misses += _sqnr_misses(found, self.min_sqnr)
        if self.min_agreement is not None:
            misses += _agreement_misses(found, self.min_agreement)
        if self.max_kl is not None:
            misses += _kl_misses(found, self.max_kl)
        if self.max_drop is not None:
            misses += _drop_misses(found, self.max_drop)
        return misses


def _sqnr_misses(found: Fidelity, limit: float) -> list[Miss]:
    if found.sqnr_db is None:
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


def sqnr_misses(parts: Iterable[PartError], limit: float) -> list[Miss]:
    """One for each tensor that misses the limit, about its part that is furthest from it."""
    found: dict[str, Miss] = {}
    for part in parts:
        # Scores with a large common offset have a high SQNR, however wrong their softmax is.
        as_classes = [(replace(part, kl=None, error=part.noise), limit), (part, min(limit, AIM_DB))]
        for judged, least in [(part, limit)] if part.kl is None else as_classes:
            if (gap := least - judged.error_db) > found.get(part.tensor, Miss("", 0)).gap_db:
                found[part.tensor] = Miss(_sentence(judged.text) + _under(limit), gap)
    return list(found.values())


def aim_misses(weakest: PartError, aim: float = AIM_DB) -> list[Miss]:
    if weakest.error_db >= aim:
        return []
    text = f"{_sentence(weakest.text)}, short of the aim of {AIM_DB:g} dB."
    return [Miss(text, aim - weakest.error_db)]


def check_labels_judge(found: Fidelity) -> None:
    """Refuse labels on which any model would pass."""
    if doubt := found.label_doubt or found.top1_doubt:
        raise InputError(f"Top-1 cannot judge a model on these labels. {doubt}")
    if found.text_doubt and found.main == found.measured("perplexity"):
        raise InputError(f"Perplexity cannot judge a model on this data. {found.text_doubt}")


def _check_has_boxes(found: Fidelity) -> None:
    if found.no_boxes:
        raise InputError(
            "The float model finds no box in these images, so there is none to keep. Check their "
            "pre-processing, and give images that show what it detects."
        )


def _sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


def _under(limit: float) -> str:
    return f", under the limit of {limit:g} dB."


def _agreement_misses(found: Fidelity, limit: float) -> list[Miss]:
    if found.agreement is None and found.boxes_kept is None:
        _check_has_boxes(found)
        raise InputError(
            "--min-agreement needs a first output that holds classes, and on these samples the "
            "float model's shows none. If it is a classifier, check that the samples are prepared "
            "as it takes them, and then give --output-kind classes. Otherwise use --min-sqnr."
        )
    # Every other output that is not float holds choices too.
    shares = {"Top-1 agreement": found.agreement} | {
        f"The share of equal values in {o.name!r}": o.equal for o in found.outputs[1:]
    }
    if found.boxes_kept is not None:  # the same boxes may come in another order
        shares = {"The share of boxes kept": found.boxes_kept}
    return [
        Miss(f"{name} is {share:.2f}%, under the limit of {limit:g}%.", _gap_db(share, limit))
        for name, share in shares.items()
        if share is not None and share < limit - SLACK
    ]


def _kl_misses(found: Fidelity, limit: float) -> list[Miss]:
    if (kl := found.measured("kl")) is None:
        raise InputError(
            "--max-kl needs a first output that holds class scores, or a decoder's logits. If it "
            "does, give --output-kind classes. Otherwise use --min-sqnr."
        )
    text = f"The {kl.title} is {kl.figure.text(kl.value)}, over the limit of {limit:g}."
    return [Miss(text, min(decibels(kl.value, limit), _FAR_DB))] if kl.value > limit else []


def _gap_db(agreement: float, limit: float) -> float:
    """Flipped choices grow about as the noise's amplitude does."""
    gap = 20 * math.log10((100 - agreement) / max(100 - limit, 0.1))
    return min(max(gap, 1.0), 6.0)


def _drop_misses(found: Fidelity, limit: float) -> list[Miss]:
    if not (main := found.main) or not (main.figure.of_task or main.figure == BoxesKept.figure):
        _check_has_boxes(found)
        raise InputError(
            found.label_note
            or "--max-drop needs labels, and a first output that holds their classes: a score for "
            "each class, or one score where the labels are 0 and 1. A regressor needs float "
            "targets. Otherwise use --metric, --min-agreement or --min-sqnr."
        )
    check_labels_judge(found)
    if main.drop <= limit + SLACK:
        return []
    text = f"{main.title} {main.figure.worsened} by {main.figure.difference_text(main.drop)}"
    return [Miss(f"{text}, over the limit of {limit:g}.", UNKNOWN_GAP_DB)]
