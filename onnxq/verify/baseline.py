"""Holding a model to the figures of an earlier one, which a JSON file keeps."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from onnxq.data import Dataset
from onnxq.errors import InputError, nearest
from onnxq.files import check_version, read_json, write_text
from onnxq.verify.compare import Comparison, Subject
from onnxq.verify.limits import SLACK

VERSION: Literal[2] = 2  # which added the weakest channels, and the batches of another shape
_Tolerance = Annotated[float, Field(ge=0)]
_Count = Annotated[int, Field(gt=0, lt=2**53, strict=False)]  # some tools write 1000.0
_Percent = Annotated[float, Field(ge=0, le=100)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, frozen=True)


class Data(_Strict):
    samples: _Count
    sha256: str


class Figures(_Strict):
    bytes: _Count
    top1: _Percent | None = None
    agreement: _Percent | None = None
    metric: float | None = None
    sqnr_db: dict[str, float] = {}  # by output
    channel_sqnr_db: dict[str, float] = {}
    equal: dict[str, _Percent] = {}
    reshaped: dict[str, _Percent] = {}


class Tolerances(_Strict):
    size_percent: _Tolerance = 1.0
    top1_points: _Tolerance = 0.5
    agreement_points: _Tolerance = 1.0
    metric_percent: _Tolerance = 0.5
    sqnr_db: _Tolerance = 1.0
    channel_sqnr_db: _Tolerance = 3.0
    reshaped_points: _Tolerance = 5.0


class Record(_Strict):
    version: Literal[1, 2]
    data: Data
    figures: Figures
    tolerances: Tolerances = Tolerances()


def load_record(path: Path) -> Record:
    content = read_json(path, "baseline")
    if not isinstance(content, dict) or "version" not in content:
        raise InputError(f"{path} is not a baseline. Give a file that --update-baseline wrote.")
    check_version(f"The baseline {path}", content["version"], VERSION, oldest=1)
    try:
        return Record.model_validate(content)
    except ValidationError as error:
        raise InputError(f"The baseline {path} {_fault(error)}") from error


def save_record(record: Record, path: Path) -> None:
    fields = record.model_dump()
    fields["figures"] = record.figures.model_dump(exclude_defaults=True)
    write_text(path, json.dumps(fields, indent=2, ensure_ascii=False) + "\n")


def _fault(error: ValidationError) -> str:
    faults = error.errors()
    fault = next((f for f in faults if f["type"] == "extra_forbidden"), faults[0])
    *outer, key = map(str, fault["loc"])
    where, remedy = ".".join([*outer, key]), "Correct it, or delete it and write a new one."
    if fault["type"] == "extra_forbidden":
        owner: Any = Record.model_fields[outer[0]].annotation if outer else Record
        return f"has the unknown key {where!r}.{nearest(key, owner.model_fields)}"
    if fault["type"] == "missing":
        return f"lacks {where!r}. {remedy}"
    cause = fault["msg"].replace("Input should", "it should").partition(" or instance of")[0]
    return f"has a wrong {where!r}: {cause}. {remedy}"


_DIGITS = 4
_SIZE, _METRIC = "Size", "Your metric"
_REWRITE = "or rewrite the baseline with --update-baseline."


@dataclass(frozen=True)
class Change:
    """One figure, then and now."""

    figure: str
    unit: str
    baseline: float
    now: float
    limit: float  # the worst value that passes
    regressed: bool

    def texts(self) -> tuple[str, ...]:
        """The baseline, the present value and the limit."""
        form = {_SIZE: ",.0f", _METRIC: ".6g"}.get(self.figure, ".2f")
        return tuple(f"{v:{form}}{self.unit}" for v in (self.baseline, self.now, self.limit))

    @property
    def message(self) -> str:
        baseline, now, limit = self.texts()
        return f"{self.figure} is {now}: the baseline has {baseline}, and allows {limit}."


@dataclass(frozen=True)
class Baseline:
    path: Path
    record: Record

    @classmethod
    def read(cls, path: Path, data: Dataset) -> "Baseline":
        """Figures from other data say nothing of a regression, so that is an error."""
        if not path.exists():
            raise InputError(f"There is no baseline {path}. Write it with --update-baseline.")
        record, now = load_record(path), _identity(data)
        if now != record.data:
            how = f"it has {now.samples} samples, not {record.data.samples}"
            how = (
                how if now.samples != record.data.samples else "its values, labels or order differ"
            )
            raise InputError(
                f"The evaluation data is not that of the baseline {path}: {how}. "
                f"Give the same data, {_REWRITE}"
            )
        return cls(path, record)

    def check_fits(self, model: Subject, has_metric: bool) -> None:
        """What can be told before anything is measured."""
        figures = self.record.figures
        if (figures.metric is not None) != has_metric:
            raise InputError(
                f"The baseline {self.path} was made {'without' if has_metric else 'with'} a "
                f"metric of your own. Check it in the same way, {_REWRITE}"
            )
        kept = figures.sqnr_db.keys() | figures.equal.keys() | figures.reshaped.keys()
        outputs = {value.name for value in model.interface.graph.output}
        if kept - outputs or (outputs - kept and not model.ragged):
            raise InputError(
                f"The baseline {self.path} is of the outputs {sorted(kept)}, and these models have "
                f"{sorted(outputs)}. Give the baseline's own models, {_REWRITE}"
            )

    def changes(self, found: Comparison) -> tuple[Change, ...]:
        """A figure that only one side has cannot be checked, and that is an error."""
        allowed, figures = self.record.tolerances, _figures(found)
        if self.record.version == 1:  # it knew fewer figures, and no classes per token or pixel
            unknown: dict[str, object] = {"channel_sqnr_db": {}, "reshaped": {}}
            unknown |= {"agreement": None} if self.record.figures.agreement is None else {}
            figures = figures.model_copy(update=unknown)
        now = {change.figure: change.now for change in _unchanged(figures, allowed)}
        then = {change.figure: change for change in _unchanged(self.record.figures, allowed)}
        if lost := [name for name in then if name not in now]:
            raise InputError(
                f"{lost[0]} is in the baseline {self.path}, but cannot be measured on these "
                f"models. Give models with the same outputs, {_REWRITE}"
            )
        if new := [name for name in now if name not in then]:
            raise InputError(
                f"{new[0]} is missing from the baseline {self.path}. Put it back, {_REWRITE}"
            )
        return tuple(_moved(change, now[name]) for name, change in then.items())


def write_baseline(path: Path, data: Dataset, found: Comparison, tolerances: Tolerances) -> None:
    identity, figures = _identity(data), _figures(found)
    if not (figures.sqnr_db or figures.equal or figures.metric is not None):
        raise InputError(
            "No output has the same shape in both models, so there is no accuracy to keep in a "
            "baseline. Pass a metric of your own in Python."
        )
    save_record(
        Record(version=VERSION, data=identity, figures=figures, tolerances=tolerances), path
    )


def _identity(data: Dataset) -> Data:
    return Data(samples=len(data), sha256=data.fingerprint())


def _figures(found: Comparison) -> Figures:
    def short(value: float | None) -> float | None:
        return None if value is None else round(value, _DIGITS)

    return Figures(
        bytes=found.bytes,
        top1=short(found.top1),
        agreement=short(found.agreement),
        metric=found.metric,
        sqnr_db={o.name: round(o.sqnr_db, _DIGITS) for o in found.outputs if o.sqnr_db is not None},
        channel_sqnr_db={
            o.name: round(o.channel.sqnr_db, _DIGITS) for o in found.outputs if o.channel
        },
        reshaped={o.name: round(o.reshaped, _DIGITS) for o in found.outputs if found.ragged},
        equal={o.name: round(o.equal, _DIGITS) for o in found.outputs if o.equal is not None},
    )


def _unchanged(figures: Figures, allowed: Tolerances) -> Iterator[Change]:
    """Each figure, with its limit."""
    points = allowed.agreement_points
    margins = [
        (_SIZE, " bytes", figures.bytes, figures.bytes * allowed.size_percent // 100),
        ("Top-1", "%", figures.top1, -allowed.top1_points),
        (_METRIC, "", figures.metric, -abs(figures.metric or 0) * allowed.metric_percent / 100),
        ("Top-1 agreement", "%", figures.agreement, -points),
        *((f"SQNR of {o}", " dB", db, -allowed.sqnr_db) for o, db in figures.sqnr_db.items()),
        *((f"Equal values of {o}", "%", share, -points) for o, share in figures.equal.items()),
        *(
            (f"Weakest channel of {o}", " dB", db, -allowed.channel_sqnr_db)
            for o, db in figures.channel_sqnr_db.items()
        ),
        *(
            (f"Batches with the shape of {o}", "%", 100 - share, -allowed.reshaped_points)
            for o, share in figures.reshaped.items()
        ),
    ]
    for name, unit, value, margin in margins:
        if value is not None:
            yield Change(name, unit, value, value, value + margin, False)


def _moved(then: Change, now: float) -> Change:
    excess = now - then.limit if then.figure == _SIZE else then.limit - now
    regressed = excess > min(abs(then.baseline), 1) * SLACK
    return Change(then.figure, then.unit, then.baseline, now, then.limit, regressed)
