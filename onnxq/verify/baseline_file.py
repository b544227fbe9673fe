"""A model's figures as a JSON file to commit, with how much worse later models may be."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from onnxq.errors import InputError, nearest
from onnxq.files import check_version, read_json, write_text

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
