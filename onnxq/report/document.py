"""The blocks that describe a result. All text is plain: the renderers escape it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any, Literal

from onnxq.report.charts import Chart

# The decimals that JSON keeps, by key. Other numbers are exact.
_DECIMALS = {
    **dict.fromkeys(("sqnr_db", "channel_sqnr_db", "accumulated_sqnr_db", "speedup"), 2),
    **dict.fromkeys(("cache_sqnr_db", "prompt_speedup", "decode_speedup"), 2),
    **dict.fromkeys(("top1", "float_top1", "agreement", "equal", "reshaped"), 2),
    **dict.fromkeys(("average_bits", "weight_bits", "input_bits"), 3),
    **dict.fromkeys(("kl", "loss", "epoch_losses"), 6),
}


@dataclass(frozen=True)
class Bold:
    text: str


@dataclass(frozen=True)
class Table:
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric: Sequence[int] = ()  # the columns that are aligned to the right
    marked: Sequence[int] = ()  # the rows that call for attention


Block = str | Bold | Table | Chart  # a str is a sentence


@dataclass(frozen=True)
class Section:
    """The terminal leaves out the title, the caption and the charts."""

    blocks: Sequence[Block]
    title: str = ""
    caption: str = ""


@dataclass(frozen=True)
class Fact:
    """A main figure, with bars that set it beside another."""

    title: str
    text: str
    bars: Sequence[tuple[str, str, float]]  # a label, a text, and a length in percent


@dataclass(frozen=True)
class Verdict:
    """The top of a page."""

    status: Literal["Passed", "Failed", "Measured", "Not measured"]  # Measured: with no limit set
    headline: str
    remarks: Sequence[str] = ()
    facts: Sequence[Fact] = ()


@dataclass(frozen=True)
class Document:
    """The notes and the written files are first on a page, and last in the terminal."""

    sections: Sequence[Section]
    notes: Sequence[str] = ()
    written: Sequence[Path | str | None] = ()
    verdict: Verdict | None = None

    @property
    def wrote(self) -> list[str]:
        return [f"Wrote {what}" for what in self.written if what]

    def text_blocks(self) -> Iterator[Block]:
        """What the terminal shows, with an empty line between the parts."""
        parts = [[b for b in s.blocks if not isinstance(b, Chart)] for s in self.sections]
        parts.append([*self.notes, *map(Bold, self.wrote)])
        for index, blocks in enumerate(filter(None, parts)):
            yield from ["", *blocks] if index else blocks


class Result(ABC):
    """What a command returns."""

    @abstractmethod
    def document(self) -> Document: ...

    @abstractmethod
    def entries(self) -> Mapping[str, object]:
        """The keys of the JSON, with values that may hold dataclasses, paths and other results."""

    def to_json(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {key: _plain(value, key) for key, value in self.entries().items()}


def _plain(value: Any, key: str) -> Any:
    if isinstance(value, Result):
        return value.to_json()
    if is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, Mapping):
        return {name: _plain(item, name) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, key) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, float) and key in _DECIMALS:
        return round(value, _DECIMALS[key])
    return str(value) if isinstance(value, Path) else value


def attributes(holder: object, *names: str) -> dict[str, object]:
    return {name: getattr(holder, name) for name in names}


def size_text(count: float) -> str:
    return f"{count / 1e6:.2f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"


def counts_text(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} × {count}" for name, count in counts.items())
