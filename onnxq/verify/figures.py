"""A measured number: how it is named and printed, and how far chance may have moved it."""

import math
from dataclasses import dataclass

Z_95 = 1.959964  # a two-sided 95% interval


@dataclass(frozen=True)
class Figure:
    """What a number is called, how it is printed, and which way is better."""

    name: str  # its key in JSON and in baselines
    title: str  # with {} for the output's name, where each output has its own
    unit: str = ""
    form: str = ".2f"
    higher_is_better: bool = True
    of_task: bool = False  # it scores each model on the task, and not one against the other
    # Its key among a baseline's tolerances, and the default. A key in _percent is relative.
    tolerance: tuple[str, float] | None = None
    since: int = 1  # the first version of the baseline file that has it
    remark: str = ""  # beside it in a table

    def text(self, value: float) -> str:
        return f"{value:{self.form}}{self.unit}"

    @property
    def worsened(self) -> str:
        return "fell" if self.higher_is_better else "rose"

    def difference_text(self, difference: float, sign: str = "") -> str:
        if self.unit == "%":
            return f"{difference:{sign}.2f} points"
        return f"{difference:{sign}.4g}{self.unit}"


@dataclass(frozen=True)
class Measurement:
    figure: Figure
    value: float
    float_value: float | None = None  # what the float model scores
    interval: tuple[float, float] | None = None  # 95%, of the drop
    output: str = ""

    @property
    def title(self) -> str:
        return self.figure.title.format(self.output)

    @property
    def drop(self) -> float:
        """How much worse than the float model this one is."""
        assert self.float_value is not None
        fall = self.float_value - self.value
        return fall if self.figure.higher_is_better else -fall


def share_interval(share: float, count: int) -> tuple[float, float]:
    """Wilson's interval, in percent."""
    pull = Z_95**2 / count
    centre = (share + pull / 2) / (1 + pull)
    margin = Z_95 * math.sqrt((share * (1 - share) + pull / 4) / count) / (1 + pull)
    return 100 * max(centre - margin, 0), 100 * min(centre + margin, 1)


def paired_interval(lost: float, gained: float, count: int) -> tuple[float, float]:
    """Of lost − gained, both shares of the same samples, in percent (Bonett and Price 2012)."""
    down, up = ((share * count + 1) / (count + 2) for share in (lost, gained))
    margin = Z_95 * math.sqrt((down + up - (down - up) ** 2) / (count + 2))
    return 100 * max(down - up - margin, -1), 100 * min(down - up + margin, 1)
