"""The groups of options that several commands share."""

from collections.abc import Callable, Mapping, Set
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, field_validator, model_validator

from onnxq.options.base import Options, flag_name, option
from onnxq.options.values import (
    WIDTH_RANGE,
    BitChoices,
    BitOperations,
    Bits,
    FileSize,
    ModelOutput,
    OtherOutput,
    PlanFile,
    ShapeOptions,
)

SAMPLES = 256
IMAGE_OPTIONS = ("resize", "crop", "pixel_scale", "mean", "std", "bgr")  # on top of a preset
Repeated = Annotated[tuple[str, ...], BeforeValidator(lambda v: (v,) if isinstance(v, str) else v)]


class DataOptions(Options):
    data: Any = option("Samples: an .npz or .npy file, or a folder of arrays or images.", "DATA")
    preprocess: str | None = option("A preset for images: imagenet.", "PRESET")
    resize: Any = option("Resize images: the shorter side, or HEIGHTxWIDTH.", "SIZE")
    crop: Any = option("Crop the centre of images: a side, or HEIGHTxWIDTH.", "SIZE")
    pixel_scale: Any = option("What 0..255 pixel values are multiplied by, such as 1/255.", "X")
    mean: Any = option("Subtracted from scaled pixels: one number, or one per channel.", "R,G,B")
    std: Any = option("What they are then divided by.", "R,G,B")
    bgr: bool = option("Order the channels blue, green, red.", default=False)

    @property
    def sources(self) -> tuple[Any, ...]:
        """All the data that the command reads."""
        return (self.data,)

    @property
    def image_flags(self) -> list[str]:
        """The options that were given and act only on image files."""
        values = {name: getattr(self, name) for name in ("preprocess", *IMAGE_OPTIONS)}
        return [flag_name(name) for name, v in values.items() if v is not None and v is not False]


class SampleOptions(DataOptions):
    max_samples: int | None = option(
        f"Calibrate on at most this many samples (default: {SAMPLES}, or more to quantize a small "
        "model). Training still learns from all.",
        "N",
        ge=1,
    )
    seed: int = option("The seed of every random draw.", "N", 0, ge=0)


class SchemeOptions(Options):
    target: str = option("The runtime or device to write for.", "NAME", "onnxruntime")
    weight_bits: Bits | None = option(f"Bits per weight, {WIDTH_RANGE}, in every layer.", "N")
    activation_bits: Bits | None = option(f"Bits that each layer reads, {WIDTH_RANGE}.", "N")
    all_integer: bool = option("Leave no convolution or matrix product in float.", default=False)
    keep_float: Repeated = option(
        "Node names or op types to leave in float; * and ? match.", "PATTERN", ()
    )
    plan: PlanFile | None = option("Apply the bits in this plan.", "FILE")
    scales: Literal["fixed", "pow2", "float"] | None = option(
        "The form of every step (default: fixed).", "fixed|pow2|float"
    )
    scale_bits: int = option("Bits of M in a fixed step M × 2^-n.", "N", 12, ge=1, le=24)
    bias_bits: int | None = option(
        "Put each layer's biases on one grid of this many bits.", "N", ge=2, le=32
    )
    quantize_outputs: bool = option("Put the model's outputs on a grid too.", default=False)
    integer_io: bool = option(
        "Give the model integer inputs and outputs, with scales in its metadata.", default=False
    )


def _output_kinds(given: Any) -> Any:
    """KIND or NAME=KIND, once or in a list. Python may also give a mapping."""
    if isinstance(given, Mapping):
        return tuple(given.items())
    entries = given if isinstance(given, list | tuple) else [given]
    return tuple(str(entry).rpartition("=")[::2] for entry in entries)


OutputKinds = Annotated[
    tuple[tuple[str, Literal["classes", "values", "auto"]], ...], BeforeValidator(_output_kinds)
]


class MeasuringOptions(Options):
    output_kind: OutputKinds = option(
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
    force: bool = option("Write the file even if an accuracy limit is missed.", default=False)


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
    metric: Callable[..., Any] | None = None  # in place of top-1; see verify/metric.py
    min_sqnr: float | None = option(
        "The lowest SQNR that any output, or any channel of one, may have.", "DB"
    )
    min_agreement: float | None = option(
        "The lowest top-1 agreement with float.", "PERCENT", ge=0, le=100
    )

    @field_validator("min_agreement")
    @classmethod
    def _in_percent(cls, value: float | None) -> float | None:
        if value is not None and 0 < value <= 1:
            raise ValueError(f"it is in percent, so write {100 * value:g} for {value:.1%}")
        return value
