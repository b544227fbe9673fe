"""A chart's points are in percent of the plot, from its left and its top, to fit any width."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

Tone = Literal["main", "alert", "muted"]
_MOST_TICKS = 5
_MOST_DECADES = 8
_WIDEST_COLUMN = 4.0
_MARGIN = 0.08  # of the span, on each side of a curve


@dataclass(frozen=True)
class Point:
    y: float | None
    hint: str  # shown under the pointer
    tone: Tone = "main"
    x: float = 0.0  # on a curve; columns stand in their order


@dataclass(frozen=True)
class Chart:
    x_title: str
    y_title: str
    x_ticks: Sequence[tuple[float, str]]
    y_ticks: Sequence[tuple[float, str]]
    legend: Sequence[tuple[str, str]]  # a tone, or "dash", and what it means
    width: float = 0.0  # of a column or a dash
    columns: Sequence[Point] = ()
    dashes: Sequence[Point] = ()
    dots: Sequence[Point] = ()  # joined in their order
    backdrop: Sequence[Point] = ()  # a second curve, behind the dots


def layer_chart(
    y_title: str,
    columns: Sequence[Point],
    legend: Sequence[tuple[str, str]] = (),
    dashes: Sequence[Point] = (),
    unit: str = "",
    top: float | None = None,
) -> Chart:
    """One column per layer. A value above `top` fills the chart's height."""
    highest = top or max((point.y or 0 for point in columns), default=0) or 1
    step = _round_step(highest)
    ceiling = math.ceil(highest / step - 1e-9) * step
    slot = 100 / max(len(columns), 1)

    def marks(points: Sequence[Point]) -> list[Point]:
        return [
            replace(p, x=(index + 0.5) * slot, y=100 - 100 * min(p.y / ceiling, 1))
            for index, p in enumerate(points)
            if p.y is not None
        ]

    every = max(int(_round_step(len(columns) / 2 or 1)), 1)
    numbers = sorted({1, *range(every, len(columns) + 1, every)})
    levels = (index * step for index in range(round(ceiling / step) + 1))
    return Chart(
        "Layers, in the order that they run",
        y_title,
        [((number - 0.5) * slot, str(number)) for number in numbers],
        [(100 - 100 * level / ceiling, f"{level:g}{unit}") for level in levels],
        legend,
        min(0.75 * slot, _WIDEST_COLUMN),
        marks(columns),
        marks(dashes),
    )


def decade_chart(
    y_title: str, columns: Sequence[Point], legend: Sequence[tuple[str, str]]
) -> Chart:
    """A layer chart whose heights are logarithms, from a power of ten under the lowest value."""
    logs = [math.log10(p.y) if p.y and 0 < p.y < math.inf else None for p in columns]
    known = [log for log in logs if log is not None] or [0.0]
    floor = math.floor(max(min(known), max(known) - _MOST_DECADES) - 0.1)
    raised = [
        replace(point, y=None if log is None else max(log - floor, 0))
        for point, log in zip(columns, logs, strict=True)
    ]
    chart = layer_chart(y_title, raised, legend, top=math.ceil(max(known)) - floor)
    levels = [(y, float(label)) for y, label in chart.y_ticks]
    return replace(chart, y_ticks=[(y, f"{10 ** (n + floor):g}") for y, n in levels if n % 1 == 0])


def curve_chart(
    x_title: str,
    y_title: str,
    points: Sequence[Point],
    legend: Sequence[tuple[str, str]],
    backdrop: Sequence[Point] = (),
) -> Chart:
    """The points are joined in their order. One with no finite value is left out."""
    curves = [[p for p in c if p.y is not None and math.isfinite(p.y)] for c in (points, backdrop)]
    across, x_ticks = _axis([p.x for curve in curves for p in curve])
    up, y_ticks = _axis([p.y or 0 for curve in curves for p in curve])
    dots, behind = (
        [replace(p, x=across(p.x), y=100 - up(p.y or 0)) for p in curve] for curve in curves
    )
    from_top = [(100 - y, label) for y, label in y_ticks]
    return Chart(x_title, y_title, x_ticks, from_top, legend, dots=dots, backdrop=behind)


def _axis(values: Sequence[float]) -> tuple[Callable[[float], float], list[tuple[float, str]]]:
    """From a value to its place, and ticks at round values."""
    low, high = min(values, default=0), max(values, default=0)
    margin = _MARGIN * (high - low or abs(high) or 1)
    low, high = low - margin, high + margin
    step = _round_step(high - low)

    def place(value: float) -> float:
        return 100 * (value - low) / (high - low)

    levels = (n * step for n in range(math.ceil(low / step), math.floor(high / step) + 1))
    return place, [(place(level), f"{level:g}") for level in levels]


def _round_step(span: float) -> float:
    """1, 2 or 5 times a power of ten, that cuts `span` into few parts."""
    power = 10.0 ** math.floor(math.log10(span / _MOST_TICKS))
    return next(m * power for m in (1, 2, 5, 10, 20) if m * power * _MOST_TICKS >= span)
