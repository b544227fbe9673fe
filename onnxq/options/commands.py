"""The commands, and the options of each."""

from collections.abc import Set
from dataclasses import dataclass
from typing import Any, Self

from pydantic import model_validator

from onnxq.options.base import Options, option
from onnxq.options.groups import (
    BudgetOptions,
    ConversionOptions,
    DataOptions,
    LimitOptions,
    MeasuringOptions,
)
from onnxq.options.paths import FolderOutput, OtherOutput
from onnxq.options.sensitivity import SensitivityOptions
from onnxq.options.shapes import ShapeOptions
from onnxq.options.training import FinetuneOptions, SearchOptions


class QuantizeOptions(LimitOptions, BudgetOptions, ConversionOptions):
    BUDGETS = (*BudgetOptions.BUDGETS, "max_drop")

    max_drop: float | None = option(
        "A budget: the smallest model that loses at most this much on --eval.", "POINTS", ge=0
    )
    eval: Any = option("The samples that --max-drop is measured on.", "DATA")

    @property
    def sources(self) -> tuple[Any, ...]:
        return self.data, self.eval

    @classmethod
    def displaced(cls, direct: Set[str], configured: Set[str]) -> set[str]:
        lost = super().displaced(direct, configured)
        return lost | {"eval"} if "max_drop" in lost else lost

    @model_validator(mode="after")
    def _drop_with_its_data(self) -> Self:
        if self.max_drop is not None and self.eval is None:
            raise ValueError("--max-drop needs --eval: samples other than those in --data.")
        if self.max_drop is None and (self.eval is not None or self.metric):
            raise ValueError(f"{'metric' if self.metric else '--eval'} needs --max-drop.")
        return self


class CheckOptions(MeasuringOptions, LimitOptions, DataOptions):
    max_drop: float | None = option("The most top-1 points that may be lost.", "POINTS", ge=0)
    baseline: OtherOutput | None = option(
        "Fail if the figures are worse than this file allows.", "FILE"
    )
    update_baseline: bool = option("Write the figures to the baseline instead.", default=False)
    layers: bool = option("List the layers, and name those where the error enters.", default=False)


class InspectOptions(ShapeOptions):
    pass


class ExportOptions(ShapeOptions, DataOptions):
    output: FolderOutput | None = option("The folder to write.", "DIR")
    max_samples: int = option(
        "Write expected outputs for the first N samples.", "N", 2, ge=1, le=1024
    )
    prefix: str = option(
        "The C header's name, and the start of each name in it.",
        "NAME",
        "model",
        pattern=r"^[A-Za-z][A-Za-z0-9_]{0,31}$",
    )


class DemoOptions(Options):
    pass


@dataclass(frozen=True)
class Command:
    """`onnxq.api.NAME.NAME` does its work, and `onnxq.report.NAME.show` prints its result."""

    summary: str
    options: type[Options]
    models: tuple[str, ...] = ("MODEL",)
    writes_model: bool = False


COMMANDS = {
    "quantize": Command(
        "Write an integer model, and measure what it lost.", QuantizeOptions, writes_model=True
    ),
    "sensitivity": Command(
        "Rank the layers by their gradients, and turn a threshold into a plan.", SensitivityOptions
    ),
    "finetune": Command(
        "Train a quantized model at fixed widths.", FinetuneOptions, writes_model=True
    ),
    "search": Command(
        "Learn each layer's bits within a budget, by training.", SearchOptions, writes_model=True
    ),
    "check": Command(
        "Compare any tool's quantized model with the float one.",
        CheckOptions,
        ("FLOAT", "QUANTIZED"),
    ),
    "inspect": Command("List a model's layers, with their costs or their bits.", InspectOptions),
    "export": Command(
        "Write integer parameters and test vectors for firmware.", ExportOptions, ("QUANTIZED",)
    ),
    "targets": Command("List the runtimes and devices that --target can name.", Options, ()),
    "demo": Command("Quantize and check a small built-in model.", DemoOptions, ()),
}
