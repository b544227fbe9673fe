"""The groups of options that several commands share, and the kinds of value that they hold."""

import math
import os
import re
from collections.abc import Mapping, Set
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    field_validator,
    model_validator,
)

from onnxq.errors import InputError
from onnxq.external import function_file
from onnxq.options.base import Options, flag_name, option
from onnxq.spec import FLOAT_WIDTH, WIDE, WIDTHS, BlockSize

Bits = Annotated[int, Field(ge=WIDTHS[0], le=WIDTHS[-1])]
InputBits = Annotated[int, Field(ge=WIDTHS[0], le=WIDE)]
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


def _named(given: Any) -> tuple[tuple[str, Any], ...]:
    """VALUE or NAME=VALUE, once or in a list. Python may also give a mapping."""
    if isinstance(given, Mapping):
        return tuple(given.items())
    entries = given if isinstance(given, list | tuple) else [given]
    return tuple(str(entry).rpartition("=")[::2] for entry in entries)


def _shapes(given: Any) -> Any:
    if isinstance(given, Mapping):
        return _named(given)
    shapes = [
        (name, [None if size == "N" else size for size in text.split("x")])
        for name, text in _named(given)
    ]
    if not all(size is None or size.isdecimal() for _, sizes in shapes for size in sizes):
        raise ValueError("it should be like image=1x3x224x224")
    if len(dict(shapes)) < len(shapes):
        raise ValueError("it should name each input once")
    return shapes


def _only_batch_free(shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
    if None in shape[1:]:
        raise ValueError("only the first size may be N, as in image=Nx3x224x224")
    return shape


_Size = Annotated[int, Field(gt=0)]
_Shape = Annotated[tuple[_Size | None, ...], AfterValidator(_only_batch_free)]
_Shapes = Annotated[tuple[tuple[str, _Shape], ...], BeforeValidator(_shapes)]
_OutputKind = Literal["classes", "values", "auto"]
_OutputKinds = Annotated[tuple[tuple[str, _OutputKind], ...], BeforeValidator(_named)]

SAMPLES = 256

Repeated = Annotated[tuple[str, ...], BeforeValidator(lambda v: (v,) if isinstance(v, str) else v)]


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _column(value: Any) -> Any:
    return str(value) if type(value) is int else value


def _function(value: Any) -> Any:
    if not (isinstance(value, str) or callable(value)):
        raise ValueError("give FILE.py:FUNCTION, or in Python the function itself")
    return value


def _encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError as error:
        raise ValueError("it is no encoding of text, such as cp1252 or gbk") from error
    return name


Column = Annotated[str, BeforeValidator(_column), Field(min_length=1)]  # a name, or a number from 1
Columns = Annotated[tuple[Column, ...], BeforeValidator(_as_list), Field(max_length=2)]
Encoding = Annotated[str, AfterValidator(_encoding)]
# For external.load_function. Such an option must be in config._DIRECT_ONLY.
UserFunction = Annotated[Any, BeforeValidator(_function)]


class DataOptions(Options):
    data: Any = option(
        "Samples: a file or a folder of arrays, images, text, CSV or TSV tables, or sound.", "DATA"
    )
    transform: UserFunction | None = option(
        "Your function from a file's path to an array, a feed, or (feed, label).",
        "FILE.py:FUNCTION",
    )
    preprocess: str | None = option("A preset for images: imagenet.", "PRESET")
    resize: Any = option("Resize images: the shorter side, or HEIGHTxWIDTH.", "SIZE")
    crop: Any = option("Crop the centre of images: a side, or HEIGHTxWIDTH.", "SIZE")
    letterbox: Any = option("Fit images into a side or HEIGHTxWIDTH, and pad the rest.", "SIZE")
    pad_value: Any = option("The pixel value that --letterbox pads with (default: 114).", "R,G,B")
    multiple_of: Any = option("Round the free sizes of images or texts to a multiple of N.", "N")
    pixel_scale: Any = option("What 0..255 pixel values are multiplied by, such as 1/255.", "X")
    mean: Any = option("Subtracted from scaled pixels: one number, or one per channel.", "R,G,B")
    std: Any = option("What they are then divided by.", "R,G,B")
    bgr: bool = option("Order the channels blue, green, red.", default=False)
    tokenizer: Path | None = option("For text (default: tokenizer.json beside the model).", "FILE")
    max_tokens: Any = option("Cut texts to N tokens (default: the tokenizer's limit, or 512).", "N")
    text_column: Columns = option(
        "The table's column of text: a name, or a number from 1. Give two for pairs.", "COLUMN", ()
    )
    label_column: Column | None = option(
        "The table's column of labels (default: one named label or labels).", "COLUMN"
    )
    encoding: Encoding | None = option("Of text and tables that are not UTF-8: cp1252.", "NAME")
    sample_rate: Any = option("The rate at which the model takes sound, such as 16000.", "HZ")

    @property
    def sources(self) -> tuple[Any, ...]:
        """All the data that the command reads."""
        return (self.data,)

    @property
    def inputs(self) -> list[Any]:
        """The data and the other files that the options name, which no output may replace."""
        functions = (getattr(self, name, None) for name in ("transform", "metric"))
        return [*self.sources, self.config, self.tokenizer, *map(function_file, functions)]

    @property
    def reading(self) -> list[str]:
        """The options that were given and say how to read files."""
        names = [name for name in DataOptions.model_fields if name not in ("config", "data")]
        values = {name: getattr(self, name) for name in names}
        values["text_column"] = self.text_column or None
        return [name for name, v in values.items() if v is not None and v is not False]


class SampleOptions(DataOptions):
    max_samples: int | None = option(
        f"Calibrate on at most this many samples (default: {SAMPLES}, or more for a small "
        "model). Training still learns from all.",
        "N",
        ge=1,
    )
    seed: int = option("The seed of every random draw.", "N", 0, ge=0)


class SchemeOptions(Options):
    target: str = option("The runtime or device to write for.", "NAME", "onnxruntime")
    weight_bits: Bits | None = option(f"Bits per weight, {WIDTH_RANGE}, in every layer.", "N")
    block_size: BlockSize | None = option(
        "Weights that share a scale: 16 to 256, or 0 for a whole channel (default: by the model).",
        "N",
    )
    activation_bits: InputBits | None = option(
        f"Bits that each layer reads: {WIDTH_RANGE}, or {WIDE} where the target has that.", "N"
    )
    all_integer: bool = option("Leave no convolution or matrix product in float.", default=False)
    keep_float: Repeated = option(
        "Node names or op types to leave in float; * and ? match.", "PATTERN", ()
    )
    plan: PlanFile | None = option("Apply the bits in this plan.", "FILE")
    scales: Literal["fixed", "pow2", "float"] | None = option(
        "The form of every scale (default: fixed).", "fixed|pow2|float"
    )
    scale_bits: int = option("Bits of M in a fixed scale M × 2^-n.", "N", 12, ge=1, le=24)
    bias_bits: int | None = option(
        "Quantize each layer's biases to this many bits, on one scale.", "N", ge=2, le=32
    )
    quantize_outputs: bool = option("Quantize the model's outputs too.", default=False)
    integer_io: bool = option(
        "Give the model integer inputs and outputs, with scales in its metadata.", default=False
    )
    contrib_ops: bool = option(
        "Also write com.microsoft ops, which only onnxruntime runs, where they gain.", default=False
    )


class ShapeOptions(Options):
    input_shape: _Shapes = option(
        "Pin an input's dynamic sizes, as image=1x3x224x224. A batch of N stays free.",
        "NAME=SHAPE",
        (),
    )


class MeasuringOptions(Options):
    output_kind: _OutputKinds = option(
        "What the first output, or the named one, holds: class scores or plain values. By default "
        "it is classes only where the model or the labels show that.",
        "[NAME=]classes|values",
        (),
    )
    report: OtherOutput | None = option("Also write the result as one HTML page.", "FILE")
    overwrite: bool = option(
        "Let an output replace a file of another kind, or a read-only one.", default=False
    )


class ConversionOptions(MeasuringOptions, ShapeOptions, SchemeOptions, SampleOptions):
    output: ModelOutput | None = option("The file to write.", "FILE")
    save_plan: OtherOutput | None = option("Write the plan that was used.", "FILE")
    effort: Literal["normal", "fast"] = option(
        "fast rounds to nearest, on at most 32 samples.", "normal|fast", "normal"
    )
    force: bool = option(
        "Write the file even if a limit is missed, or the data looks wrong.", default=False
    )

    @model_validator(mode="before")
    @classmethod
    def _target_of_output(cls, given: Any) -> Any:
        """A format that has one target stands for it, as -o model.tflite does."""
        from onnxq.spec.targets import TARGETS  # it imports numpy, which --help does without

        suffix = Path(str(given.get("output", ""))).suffix.lower()
        named = [name for name, target in TARGETS.items() if f".{target.backend}" == suffix]
        return {"target": named[0], **given} if len(named) == 1 else given


class BudgetOptions(SchemeOptions):
    BUDGETS: ClassVar[tuple[str, ...]] = ("average_bits", "size", "bitops")

    average_bits: float | None = option(
        "A budget: weight bits, averaged over all weights.", "X", gt=0, le=32
    )
    size: FileSize | None = option("A budget: the file's size, such as 3.5MB.", "SIZE", gt=0)
    bitops: BitOperations | None = option(
        "A budget: MACs × weight bits × input bits, such as 4x4 or 30G.", "WxA|COUNT"
    )
    bit_choices: BitChoices | None = option("The widths that a budget may use.", "4,8")

    @property
    def budget(self) -> str | None:
        """The field of the budget that was given."""
        return next((name for name in self.BUDGETS if getattr(self, name) is not None), None)

    @classmethod
    def displaced(cls, direct: Set[str], configured: Set[str]) -> set[str]:
        groups = ({*cls.BUDGETS, "weight_bits"}, {"bitops", "activation_bits"})
        lost = {name for rivals in groups if rivals & direct for name in rivals - direct}
        budgets = set(cls.BUDGETS) & (direct | configured)
        return lost | {"bit_choices"} if budgets and budgets <= lost else lost

    @model_validator(mode="after")
    def _one_way_to_choose(self) -> Self:
        rivals = [*self.BUDGETS, "weight_bits", *(["activation_bits"] if self.bitops else [])]
        given = [flag_name(name) for name in rivals if getattr(self, name) is not None]
        if len(given) > 1:
            raise ValueError(f"{given[0]} and {given[1]} both choose the bits. Give only one.")
        if self.bit_choices and not self.budget:
            budgets = ", ".join(map(flag_name, self.BUDGETS))
            raise ValueError(f"--bit-choices needs a budget: one of {budgets}.")
        return self


class LimitOptions(Options):
    metric: UserFunction | None = option(
        "Your function from (outputs, labels) to a score, in place of top-1.", "FILE.py:FUNCTION"
    )
    lower_is_better: bool = option("--metric is an error, so limit its rise.", default=False)
    min_sqnr: float | None = option(
        "The lowest SQNR that any output, or any channel of one, may have.", "DB"
    )
    min_agreement: float | None = option(
        "The lowest top-1 agreement with float, or share of boxes kept.", "PERCENT", ge=0, le=100
    )
    max_kl: float | None = option(
        "The highest KL divergence from float, per sample or per token.", "NATS", gt=0
    )

    @model_validator(mode="after")
    def _direction_of_a_metric(self) -> Self:
        if self.lower_is_better and self.metric is None:
            raise ValueError("--lower-is-better needs --metric.")
        return self

    @field_validator("min_agreement")
    @classmethod
    def _in_percent(cls, value: float | None) -> float | None:
        if value is not None and 0 < value <= 1:
            raise ValueError(f"it is in percent, so write {100 * value:g} for {value:.1%}")
        return value
