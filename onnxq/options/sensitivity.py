"""The options of `onnxq sensitivity`."""

from typing import Literal, Self

from pydantic import model_validator

from onnxq.options.amounts import Threshold, WidthRange
from onnxq.options.base import flag_name, option
from onnxq.options.groups import MeasuringOptions, SampleOptions
from onnxq.options.paths import OtherOutput, PlanFile
from onnxq.scheme.widths import FLOAT_WIDTH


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
