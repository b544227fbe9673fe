"""How images, text and sound become inputs, and the record of that in a model's metadata."""

import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from onnxq.errors import InputError, brief, nearest
from onnxq.files import check_version

METADATA_KEY = "onnxq.preprocess"
_VERSION = 2
# A record that has only these is written as version 1, which earlier releases read too.
_FIRST_FIELDS = {"resize", "crop", "crop_fraction", "pixel_scale", "mean", "std", "bgr"}
_PRESETS: dict[str, dict[str, Any]] = {
    "imagenet": {
        "crop_fraction": 0.875,
        "pixel_scale": 1 / 255,
        "mean": (0.485, 0.456, 0.406),
        "std": (0.229, 0.224, 0.225),
    }
}


def _size(value: Any) -> Any:
    sides = re.split(r"\s*[x×,]\s*", value.lower()) if isinstance(value, str) else value
    return sides if isinstance(sides, list | tuple) else [sides]


def _numbers(value: Any) -> Any:
    numbers = value.replace(",", " ").split() if isinstance(value, str) else value
    return numbers if isinstance(numbers, list | tuple) else [numbers]


def _fraction(value: Any) -> Any:
    if isinstance(value, str) and "/" in value:
        top, bottom = map(float, value.split("/"))
        return top / bottom if bottom else value
    return value


_Positive = Annotated[float, Field(gt=0)]
_Size = Annotated[
    tuple[Annotated[int, Field(gt=0, le=8192)], ...],
    Field(min_length=1, max_length=2),
    BeforeValidator(_size),
]
_PER_CHANNEL = Field(min_length=1, max_length=4)


class Preprocess(BaseModel):
    """How a model wants its samples. It holds only numbers, so a record can name no code.

    An image is resized and cropped or padded, and becomes (pixel × pixel_scale − mean) / std.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    resize: _Size | None = None  # the shorter side, or the height and the width
    crop: _Size | None = None  # the side of a square, or the height and the width
    # Without `resize`: the share of an image that the crop keeps, unless it has the final size.
    crop_fraction: Annotated[float, Field(ge=0.1, le=1)] | None = None
    pixel_scale: Annotated[_Positive, BeforeValidator(_fraction)] | None = None
    mean: Annotated[tuple[float, ...], _PER_CHANNEL, BeforeValidator(_numbers)] | None = None
    std: Annotated[tuple[_Positive, ...], _PER_CHANNEL, BeforeValidator(_numbers)] | None = None
    bgr: bool = False  # `mean` and `std` are in the model's order of channels
    letterbox: _Size | None = None  # the size to fit an image into, padding what is left
    pad_value: Annotated[tuple[float, ...], _PER_CHANNEL, BeforeValidator(_numbers)] | None = None
    multiple_of: Annotated[int, Field(gt=0, le=8192)] | None = None  # for the model's free sizes
    max_tokens: Annotated[int, Field(gt=0, le=2**24)] | None = None
    sample_rate: Annotated[int, Field(ge=1000, le=768_000)] | None = None

    @classmethod
    def from_options(cls, preset: str | None = None, **options: Any) -> Self | None:
        """The preset with the given options on top, or None where nothing was given.

        Options may be text as it is typed: "256", "480x640", "1/255" or "0.5,0.5,0.5".
        """
        if preset is not None and preset not in _PRESETS:
            raise InputError(f"There is no preprocessing {preset!r}.{nearest(preset, _PRESETS)}")
        fields = dict(_PRESETS[preset]) if preset else {}
        if preset and options.get("bgr"):
            fields |= {key: fields[key][::-1] for key in ("mean", "std")}
        fields |= {
            key: value for key, value in options.items() if value is not None and value is not False
        }
        try:
            return cls.model_validate(fields) if fields else None
        except ValidationError as error:
            fault = error.errors()[0]
            key = str(fault["loc"][0])
            raise InputError(
                f"--{key.replace('_', '-')} cannot be {fields[key]!r}. {fault['msg']}."
            ) from error

    def to_metadata(self) -> dict[str, str]:
        fields = self.model_dump(exclude_defaults=True)
        record = {"version": 1 if fields.keys() <= _FIRST_FIELDS else _VERSION} | fields
        return {METADATA_KEY: json.dumps(record, separators=(",", ":"))}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str]) -> Self | None:
        if METADATA_KEY not in metadata:
            return None
        try:
            record = json.loads(metadata[METADATA_KEY])
            if not isinstance(record, dict) or "version" not in record:
                raise ValueError("it has no version")
            check_version(f"The model's record {METADATA_KEY}", record.pop("version"), _VERSION, 1)
            return cls.model_validate(record)
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"Cannot use the model's record {METADATA_KEY}: {brief(error, 120)}. "
                "Give the options yourself."
            ) from error
