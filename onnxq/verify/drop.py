"""How much a model lost against the float one, and how well the samples pin that down."""

import math
from dataclasses import dataclass
from typing import Literal

from onnxq.errors import InputError
from onnxq.verify.fidelity import Fidelity

_Z = 1.959964  # a two-sided 95% interval


@dataclass(frozen=True)
class Drop:
    measure: Literal["top-1", "agreement", "metric"]
    points: float  # percentage points, or the units of the user's metric
    interval: tuple[float, float] | None  # 95%; the spread of the user's metric is not known
    samples: int

    def too_few_for(self, limit: float) -> bool:
        """Whether chance alone could hide a drop as large as the limit."""
        return self.interval is not None and (self.interval[1] - self.interval[0]) / 2 > limit


def drop_of(found: Fidelity) -> Drop:
    """Of the user's metric if there is one, of top-1 if there are labels, and else of agreement."""
    if found.metric is not None and found.float_metric is not None:
        return Drop("metric", found.float_metric - found.metric, None, found.samples)
    if found.agreement is None or (found.top1 is None and not found.sure_of_classes):
        raise InputError(
            "--max-drop needs a first output that holds classes, and neither the model nor labels "
            "show that it does. If it does, give --output-kind classes. Otherwise give `metric` in "
            "Python, or use --size with --min-sqnr."
        )
    # The pixels or tokens of one sample err together, so each sample counts once.
    count = min(found.samples, found.decisions)
    if found.top1 is None:
        flipped = 1 - found.agreement / 100
        return Drop("agreement", 100 * flipped, share_interval(flipped, count), found.samples)
    lost, gained = found.lost / found.decisions, found.gained / found.decisions
    return Drop("top-1", 100 * (lost - gained), paired_interval(lost, gained, count), found.samples)


def share_interval(share: float, count: int) -> tuple[float, float]:
    """Wilson's interval, in percent."""
    pull = _Z**2 / count
    centre = (share + pull / 2) / (1 + pull)
    reach = _Z * math.sqrt((share * (1 - share) + pull / 4) / count) / (1 + pull)
    return 100 * max(centre - reach, 0), 100 * min(centre + reach, 1)


def paired_interval(lost: float, gained: float, count: int) -> tuple[float, float]:
    """Of lost − gained, both shares of the same samples, in percent (Bonett and Price 2012)."""
    down, up = ((share * count + 1) / (count + 2) for share in (lost, gained))
    reach = _Z * math.sqrt((down + up - (down - up) ** 2) / (count + 2))
    return 100 * max(down - up - reach, -1), 100 * min(down - up + reach, 1)
