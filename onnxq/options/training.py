"""The options of the commands that train."""

from pathlib import Path
from typing import Literal, Self

from pydantic import model_validator

from onnxq.options.base import option
from onnxq.options.groups import BudgetOptions, ConversionOptions, SchemeOptions
from onnxq.options.paths import FolderOutput, ModelOutput, OtherOutput

# Besides the plan, these decide the form of the written model.
FORM_OPTIONS = {*SchemeOptions.model_fields, "input_shape"} - {"config", "plan"}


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
    loss: Literal["auto", "cross-entropy", "kl", "mse"] = option(
        "cross-entropy learns the labels; kl and mse learn the float model's outputs.",
        "auto|cross-entropy|kl|mse",
        "auto",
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
    from_state: Path | None = option(
        "Write the model that a step's state holds, and train no further.", "FILE"
    )

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        if self.export_step and not self.integer:
            raise ValueError("--export-step writes the integer step. Add --integer.")
        if self.from_state and (self.export_step or self.checkpoint):
            raise ValueError(
                "--from-state does not train. Leave out --export-step and --checkpoint."
            )
        if self.from_state and self.report and self.data is None:
            raise ValueError("--report needs samples to measure the model on. Add --data.")
        return self


class SearchOptions(BudgetOptions, TrainingOptions):
    epochs: int = option(
        "Passes over the data, of which each of the two phases gets at least one.",
        "N",
        3,
        ge=1,
        le=100_000,
    )
    save_fractional: ModelOutput | None = option(
        "Also write the model at fractional widths.", "FILE"
    )
