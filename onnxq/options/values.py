"""The kinds of value that options hold: amounts, paths and shapes."""

import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field

from onnxq.errors import InputError
from onnxq.options.base import Options, option
from onnxq.spec import FLOAT_WIDTH, WIDTHS

Bits = Annotated[int, Field(ge=WIDTHS[0], le=WIDTHS[-1])]
WIDTH_RANGE = f"{WIDTHS[0]} to {WIDTHS[-1]}"

_WIDTH = f"({'|'.join(map(str, WIDTHS))})"  # as a pattern
_FACTORS = {"": 1, "K": 10**3, "M": 10**6, "G": 10**9, "T": 10**12}


def _bit_operations(value: Any) -> Any:
    text = str(value).strip().upper()
    if pair := re.fullmatch(f"{_WIDTH}[X×]{_WIDTH}", text):
        return int(pair[1]), int(pair[2])
    if count := re.fullmatch(r"(\d{1,30}(?:\.\d*)?(?:E\+?\d\d?)?) ?([KMGT]?)", text):
        return round(float(count[1]) * _FACTORS[count[2]])
    raise ValueError(f"give two widths from {WIDTH_RANGE}, such as 4x4, or a count, such as 30G")


def _with_unit(value: Any) -> Any:
    """No model is under 1000 bytes and worth a budget, so such a number has lost its unit."""
    if re.fullmatch(r"\d{1,3}(\.\d*)?|\.\d+", text := str(value).strip()):
        raise ValueError(f"a bare number counts bytes, so add a unit, as in {text}MB or {text}kB")
    return value


def _threshold(value: Any) -> Any:
    text = str(value).strip()
    is_percentile = text.endswith("%")
    try:
        amount = float(text.removesuffix("%"))
    except ValueError:
        amount = math.nan
    if not 0 <= amount <= (100 if is_percentile else math.inf):
        raise ValueError("give a number that is not negative, or a percentile from 0% to 100%")
    return amount, is_percentile


def _width_range(value: Any) -> Any:
    if value == "float":
        return FLOAT_WIDTH, FLOAT_WIDTH
    ends = re.fullmatch(f"{_WIDTH}(?:-{_WIDTH})?", str(value).strip())
    if not ends or int(ends[1]) > int(ends[2] or ends[1]):
        raise ValueError(f"give a width from {WIDTH_RANGE}, a range such as 6-8, or float")
    return int(ends[1]), int(ends[2] or ends[1])


def _listed(value: Any) -> Any:
    return value.split(",") if isinstance(value, str) else [value] if type(value) is int else value


BitOperations = Annotated[tuple[int, int] | int, BeforeValidator(_bit_operations)]
BitChoices = Annotated[tuple[Bits, ...], BeforeValidator(_listed), Field(min_length=1)]
FileSize = Annotated[ByteSize, BeforeValidator(_with_unit)]
# A value, and whether it is a percentile.
Threshold = Annotated[tuple[float, bool], BeforeValidator(_threshold)]
# The fewest and the most bits.
WidthRange = Annotated[tuple[int, int], BeforeValidator(_width_range)]


def _names_a_file(value: Any) -> Any:
    if isinstance(value, str) and value.endswith(("/", os.sep)):
        raise ValueError("that names a folder, so add the name of the file to write")
    return value


def _names_no_model(path: Path) -> Path:
    if any(name.lower().endswith(".onnx") for name in (path.name, os.path.realpath(path))):
        raise ValueError("it is no model, so give it a name that does not end in .onnx")
    return path


def _plan_on_disk(value: Any) -> Any:
    if isinstance(value, Mapping):
        raise InputError(
            "A plan is given as the path of its file. Write one with save_plan=, or with the "
            "output= of sensitivity."
        )
    return value


ModelOutput = Annotated[Path, BeforeValidator(_names_a_file)]
OtherOutput = Annotated[ModelOutput, AfterValidator(_names_no_model)]
FolderOutput = Annotated[Path, AfterValidator(_names_no_model)]
PlanFile = Annotated[Path, BeforeValidator(_plan_on_disk)]


def _parse(given: Any) -> Any:
    """NAME=1x3x224x224, once or in a list. Python may also give a mapping."""
    if isinstance(given, Mapping):
        return tuple(given.items())
    entries = given if isinstance(given, list | tuple) else [given]
    parts = (str(entry).rpartition("=") for entry in entries)
    shapes = {name: sizes.split("x") for name, _, sizes in parts}
    if not all(size.isdecimal() for sizes in shapes.values() for size in sizes):
        raise ValueError("it should be like image=1x3x224x224")
    if len(shapes) < len(entries):
        raise ValueError("it should name each input once")
    return tuple(shapes.items())


_Size = Annotated[int, Field(gt=0)]
_Shapes = Annotated[tuple[tuple[str, tuple[_Size, ...]], ...], BeforeValidator(_parse)]


class ShapeOptions(Options):
    input_shape: _Shapes = option(
        "Pin an input's dynamic sizes, as image=1x3x224x224.", "NAME=SHAPE", ()
    )
