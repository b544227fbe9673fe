"""The commands, and the options of each."""

from collections.abc import Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import model_validator

from onnxq.options.base import Options, flag_name, option
from onnxq.options.groups import (
    SAMPLES,
    BudgetOptions,
    ConversionOptions,
    DataOptions,
    FolderOutput,
    LimitOptions,
    MeasuringOptions,
    ModelOutput,
    OtherOutput,
    PlanFile,
    Repeated,
    SampleOptions,
    SchemeOptions,
    ShapeOptions,
    Threshold,
    WidthRange,
)
from onnxq.spec import FLOAT_WIDTH

# Besides the plan, these decide the form of the written model.
FORM_OPTIONS = {*SchemeOptions.model_fields, "input_shape"} - {"config", "plan"}
# All other options of `quantize` read samples, judge by them, or need calibrated scales.
_NEED_NO_DATA = {
    "bias_bits", "block_size", "config", "contrib_ops", "effort", "force", "input_shape",
    "keep_float", "output",
    "overwrite", "plan", "report", "save_plan", "scale_bits", "scales", "seed", "target",
    "weight_bits",
}  # fmt: skip


class TrainingOptions(ConversionOptions):
    epochs: int = option("Passes over the data.", "N", 3, ge=0, le=100_000)
    batch_size: int | None = option(
        "Samples in one step (default: 64, or fewer with little data).", "N", ge=1
    )
    lr: float | None = option(
        "The learning rate: a step's size, as a share of the weights' own.", "X", gt=0, le=1
    )
    momentum: float = option("The share of an update that carries on.", "X", 0.9, ge=0, lt=1)
    weight_decay: float = option(
        "Shrink the weights by this, times the learning rate, in each step.", "X", 0.0, ge=0, le=1
    )
    loss: Literal["auto", "cross-entropy", "mse", "kl", "distill"] = option(
        "auto learns any labels or targets; distill and kl learn the float model's outputs.",
        "auto|cross-entropy|mse|kl|distill",
        "auto",
    )
    train: Repeated = option(
        "Train only these layers: names or op types; * and ? match.", "PATTERN", ()
    )
    train_biases: bool = option(
        "Train only the biases, besides any layers that --train names.", default=False
    )
    new_task: bool = option(
        "Train on labels that the float model gets no better than by chance.", default=False
    )
    checkpoint: OtherOutput | None = option(
        "Keep the run's state here, and resume from it.", "FILE"
    )


class FinetuneOptions(TrainingOptions):
    integer: bool = option("Train in integer arithmetic, as a device can.", default=False)
    export_step: FolderOutput | None = option(
        "With --integer, write one training step and its state here.", "DIR"
    )
    state_size: Literal["auto", "full", "lean"] = option(
        "With --integer, lean holds one byte for each weight. auto does with --train and classes.",
        "auto|full|lean",
        "auto",
    )
    from_state: Path | None = option(
        "Write the model that a step's state holds, and train no further.", "FILE"
    )

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        if self.export_step and not self.integer:
            raise ValueError("--export-step writes the integer step. Add --integer.")
        if self.state_size != "auto" and not self.integer:
            raise ValueError("--state-size is that of the integer step. Add --integer.")
        if self.from_state and (self.export_step or self.checkpoint):
            raise ValueError(
                "--from-state does not train. Leave out --export-step and --checkpoint."
            )
        if self.from_state and self.report and self.data is None:
            raise ValueError("--report needs samples to measure the model on. Add --data.")
        return self


class SearchOptions(BudgetOptions, TrainingOptions):
    epochs: int = option(
        "Passes over the data. A search makes at least two.",
        "N",
        3,
        ge=1,
        le=100_000,
    )
    save_fractional: ModelOutput | None = option(
        "Also write the model at fractional widths.", "FILE"
    )


class SensitivityOptions(MeasuringOptions, SampleOptions):
    loss: Literal["auto", "cross-entropy", "mse", "fisher"] = option(
        "auto uses labels where there are any.", "auto|cross-entropy|mse|fisher", "auto"
    )
    reduce: Literal["mean", "max", "min"] = option(
        "How the samples' derivatives are joined.", "mean|max|min", "mean"
    )
    per: Literal["layer", "channel", "weight"] = option(
        "What gets one value, and one precision.", "layer|channel|weight", "layer"
    )
    save: OtherOutput | None = option("Write the values to this .npz file.", "FILE")
    threshold: Threshold | None = option("A value, or a percentile such as 90%.", "T")
    high: WidthRange | None = option(
        "The precision at or above the threshold: a width, or per layer float or 6-8.", "BITS"
    )
    low: WidthRange | None = option("The precision under it.", "BITS")
    invert: bool = option("Swap the two precisions.", default=False)
    from_: PlanFile | None = option("Start from this plan, and list what changes.", "FILE")
    only_below: bool = option("Change only entries under the threshold.", default=False)
    output: OtherOutput | None = option("The plan to write.", "FILE")
    force: bool = option("Go on even if the data looks wrong.", default=False)

    @model_validator(mode="after")
    def _whole_rule(self) -> Self:
        if self.threshold is None:
            for name in ("high", "low", "invert", "from_", "only_below", "output"):
                if getattr(self, name):
                    raise ValueError(f"{flag_name(name)} needs --threshold.")
            return self
        unused = ("low" if self.invert else "high") if self.only_below else None
        for name, widths in (("high", self.high), ("low", self.low)):
            if widths is None and name != unused:
                raise ValueError(f"--threshold needs --{name}.")
            if widths and self.per != "layer" and not widths[0] == widths[1] != FLOAT_WIDTH:
                raise ValueError(
                    f"With --per {self.per}, --{name} is one width. Float and ranges are for "
                    "whole layers."
                )
        if self.high and self.low and self.high[1] < self.low[0]:
            raise ValueError("--high has fewer bits than --low. To swap the two, give --invert.")
        return self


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

    def check_need_of_data(self) -> None:
        """Without data, refuse by name each option that needs some."""
        if self.data is not None:
            return
        fields = type(self).model_fields
        defaults = {name: fields[name].default for name in self.given}
        changed = (n for n, usual in defaults.items() if usual is None or getattr(self, n) != usual)
        needy = [flag_name(name) for name in changed if name not in _NEED_NO_DATA]
        needy += [f"--scales {self.scales}"] if self.scales in ("fixed", "pow2") else []
        if needy:
            them = "it" if len(needy) == 1 else "them"
            raise self.refusal(
                f"{', '.join(needy)} cannot work without samples. Add --data, or leave {them} out."
            )

    @model_validator(mode="after")
    def _drop_with_its_data(self) -> Self:
        if self.max_drop is not None and self.eval is None:
            raise ValueError("--max-drop needs --eval: samples other than those in --data.")
        if self.max_drop is None and (self.eval is not None or self.metric):
            raise ValueError(f"{'--metric' if self.metric else '--eval'} needs --max-drop.")
        return self


class CheckOptions(MeasuringOptions, LimitOptions, DataOptions):
    max_drop: float | None = option(
        "How much worse top-1, the RMS error or --metric may be.", "POINTS", ge=0
    )
    baseline: OtherOutput | None = option(
        "Fail if the figures are worse than this file allows.", "FILE"
    )
    update_baseline: bool = option("Write the figures to the baseline instead.", default=False)
    layers: bool = option("List the layers, and name those where the error enters.", default=False)
    force: bool = option("Go on even if the data looks wrong.", default=False)


class ExportOptions(ShapeOptions, DataOptions):
    output: FolderOutput | None = option("The folder to write.", "DIR")
    max_samples: int = option(
        "Write expected outputs for the first N samples.", "N", 2, ge=1, le=1024
    )
    prefix: str = option(
        "The start of each C file's name, and of each name in the headers.",
        "NAME",
        "model",
        pattern=r"^[A-Za-z][A-Za-z0-9_]{0,31}$",
    )


class RecordOptions(Options):
    output: FolderOutput | None = option("The folder to write, with one for each model.", "DIR")
    max_samples: int = option(
        "Keep at most this many feeds of each model.", "N", SAMPLES, ge=1, le=10_000
    )
    seed: int = option("The seed of the random draw.", "N", 0, ge=0)
    overwrite: bool = option("Replace an earlier recording in the folder.", default=False)


class DemoOptions(Options):
    pass


@dataclass(frozen=True)
class Command:
    """`onnxq.NAME` does its work, and gives a result that has a `document()`."""

    summary: str
    options: type[Options]
    models: tuple[str, ...] = ("MODEL",)
    writes_model: bool = False
    runs_program: bool = False  # which follows `--`


COMMANDS = {
    "quantize": Command(
        "Write an integer model, and measure what it lost.", QuantizeOptions, writes_model=True
    ),
    "record": Command(
        "Run a Python program, and keep what it feeds to onnxruntime as data.",
        RecordOptions,
        (),
        runs_program=True,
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
    "inspect": Command("List a model's layers, with their costs or their bits.", ShapeOptions),
    "export": Command(
        "Write the network as C99, and its integer parameters.",
        ExportOptions,
        ("QUANTIZED",),
    ),
    "targets": Command("List the runtimes and devices that --target can name.", Options, ()),
    "demo": Command("Quantize and check a small built-in model.", DemoOptions, ()),
}
