"""The results of the commands that write a model."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx

from onnxq.plan.budget import CurvePoint, Outcome
from onnxq.report.charts import Chart, Point, curve_chart
from onnxq.report.comparison import (
    Checked,
    comparison_document,
    comparison_entries,
    figure_rows,
    float_section,
)
from onnxq.report.document import Bold, Document, Result, Section, Table, attributes, size_text
from onnxq.spec.plan import Plan, mean_bits, widths_used
from onnxq.train.verdict import TrainingHistory, WidthsByLayer
from onnxq.verify.compare import Comparison
from onnxq.verify.layers import Attribution
from onnxq.verify.limits import Drop
from onnxq.verify.output_error import PartError

_LEAST_ERROR = 1e-6  # a plan in float has none, and a logarithm needs some
_SAME_DB = 0.1
_MOST_EPOCHS_DRAWN = 100
_AIMS = {
    "kl": "the float model's class probabilities",
    "kl+mse": "the float model's outputs, read both as logits and as values",
    "mse": "the float model's outputs",
}


@dataclass(frozen=True, kw_only=True)
class Quantized(Comparison, Result):
    """A written model, measured against the float one."""

    output: Path | None  # None if no file was written
    model: onnx.ModelProto | bytes | None  # in place of a file, where no output was named
    calibration_samples: int
    held_back: int  # with none held out, the figures come from the calibration samples
    plan: Plan
    average_bits: float
    weakest_part: PartError | None  # None without data, like every figure of accuracy
    float_layers: Mapping[str, str]  # each with the reason
    float_ops: Mapping[str, int]  # how many of each other op stay float
    budget: Outcome | None = None
    from_state: bool = False  # a device trained it, so every sample here is held out

    @property
    def curve(self) -> tuple[CurvePoint, ...]:
        """With a budget: size against error, from the smallest plan up."""
        return self.budget.curve if self.budget else ()

    @property
    def learned_how(self) -> str:
        """Empty unless training has moved the weights from float on purpose."""
        return "Read from the state" if self.from_state else ""

    def entries(self) -> dict[str, object]:
        weakest = self.weakest_part
        part = weakest and {"name": weakest.part, "sqnr_db": weakest.sqnr_db}
        return comparison_entries(self) | {
            **attributes(self, "output", "calibration_samples", "held_back", "average_bits"),
            **({"weakest_part": part} if part else {"measured": False}),
            **attributes(self, "float_layers", "float_ops", "notes"),
            **({"budget": _budget_entries(self.budget)} if self.budget else {}),
        }

    def document(self, attribution: Attribution | None = None) -> Document:
        count = self.calibration_samples
        origin = self.learned_how or f"Calibrated on {count} sample{'s' * (count != 1)}"
        measured = f"{self.held_back} held-out samples" if self.held_back else "the same samples"
        heading = f"{origin}. Measured on {self.runtime}, on {measured}"
        if not self.samples:
            heading = "Not calibrated. Timed on onnxruntime, on a made-up input"
        rows = figure_rows(self)
        rows.insert(1, ("Bits per weight", "", f"{self.average_bits:.3g}", ""))
        weakest, parts = self.weakest_part, (p for output in self.outputs for p in output.parts)
        if weakest and not any(
            part.part == weakest.part and abs(part.sqnr_db - weakest.sqnr_db) < _SAME_DB
            for part in parts
        ):
            rows.append(("Weakest part", "", f"{weakest.sqnr_db:.1f} dB", weakest.part.rstrip(",")))
        curve = [_curve_section(self.curve)] if self.curve else []
        notes = [*(_budget_lines(self.budget) if self.budget else ()), *self.notes]
        if self.output is None and self.model is None:
            notes.append("No model was written; --force writes it.")
        return comparison_document(
            self,
            Document(curve, notes, [self.output]),
            float_section(self, self.float_layers, self.float_ops),
            heading,
            rows,
            _with_planned_bits(attribution or Attribution(), self.plan),
            learned=bool(self.learned_how),
        )


@dataclass(frozen=True, kw_only=True)
class Trained(Quantized, TrainingHistory):
    """A trained model, measured against the float one on the held-out samples."""

    @property
    def learned_how(self) -> str:
        moved = self.score != self.first_score
        return f"Trained on {self.training_samples} samples" if moved else ""

    def entries(self) -> dict[str, object]:
        run = attributes(
            self, "loss", "on_labels", "training_samples", "steps", "lr", "step_memory"
        )
        losses = attributes(self, "epoch_losses", "scores", "first_score", "score")
        searched = {} if self.fractional_widths is None else attributes(self, "fractional_widths")
        return super().entries() | run | losses | searched

    def document(self, attribution: Attribution | None = None) -> Document:
        rest = super().document(attribution)
        first = [_training_section(self)] if self.steps else []
        if memory := self.step_memory:
            size = size_text(memory.peak_bytes)
            first.append(
                Section([f"A step's peak memory is {size}, with {memory.samples} samples."])
            )
        if self.fractional_widths:
            first.append(_widths_section(self.fractional_widths, self.plan))
        path = self.fractional_output
        fractional = path and f"the model at fractional bit widths to {path}"
        return replace(rest, sections=[*first, *rest.sections], written=[fractional, *rest.written])


@dataclass(frozen=True)
class Restored(Result):
    """A model that was written with no data to measure it on."""

    output: Path | None
    model: onnx.ModelProto | bytes | None  # in place of a file, where no output was named
    notes: tuple[str, ...] = ()

    def entries(self) -> dict[str, object]:
        return {"output": self.output, "measured": False, "notes": self.notes}

    def document(self) -> Document:
        unmeasured = "The model was not measured. Add --data, or run `onnxq check`."
        return Document([], [*self.notes, unmeasured], [self.output])


@dataclass(frozen=True, kw_only=True)
class Demo(Checked):
    """The check on labelled digits, with the conversion that led to it."""

    quantized: Quantized

    def entries(self) -> dict[str, object]:
        return super().entries() | {"quantize": self.quantized}

    def document(self, attribution: Attribution | None = None) -> Document:
        runs = {
            "quantize digits.onnx --data calib.npz -o digits.int8.onnx": self.quantized.document(),
            "check digits.onnx digits.int8.onnx --data eval.npz --max-drop 1": super().document(),
        }
        return Document(
            [Section([Bold(f"onnxq {line}"), *run.text_blocks()]) for line, run in runs.items()]
        )


def no_gradient_lines(blocked: Mapping[str, str]) -> list[str]:
    """From the layers that no gradient reaches, each with the op that stops it."""
    return [
        f"There is no gradient rule for {op}, so {count} layer{' was' if count == 1 else 's were'} "
        "judged by measured forward error."
        for op, count in Counter(blocked.values()).items()
    ]


def _with_planned_bits(found: Attribution, plan: Plan) -> Attribution:
    """A file's quantized values show only the widest of a layer's several bit widths."""
    planned = ((layer, plan[layer.name].weight_bits) for layer in found.layers)
    layers = (
        replace(layer, weight_bits=mean_bits(bits)) if len(widths_used(bits)) > 1 else layer
        for layer, bits in planned
    )
    return replace(found, layers=tuple(layers))


def _budget_entries(outcome: Outcome) -> dict[str, object]:
    entries = attributes(outcome, "kind", "asked", "reached")
    if drop := outcome.drop:
        entries |= {"drop": drop, "eval_too_small": drop.too_few_for(outcome.asked)}
    return entries | {"no_gradient": outcome.blocked, "curve": outcome.curve}


def _budget_lines(outcome: Outcome) -> list[str]:
    asked, reached = outcome.asked, outcome.reached
    if outcome.drop:
        lines = _drop_lines(outcome.drop, asked)
    elif outcome.kind == "average_bits":
        lines = [f"Budget: {asked:.4g} bits per weight. Reached: {reached:.4g}."]
    else:
        unit = "bytes" if outcome.kind == "size" else "bit operations"
        lines = [f"Budget: {asked:,} {unit}. Reached: {reached:,} ({reached / max(asked, 1):.1%})."]
    return [*no_gradient_lines(outcome.blocked), *lines]


def _drop_lines(drop: Drop, limit: float) -> list[str]:
    budget = f"a {drop.direction} of {limit:g} in {drop.measure}"
    head = f"Budget: {budget}. Reached on {drop.samples} samples:"
    if drop.interval is None:
        return [
            f"{head} {drop.points:.4g}. Your metric was measured on those samples alone, and has "
            "no confidence interval."
        ]
    low, high = drop.interval
    form, unit = (".4g", "") if drop.measure in ("RMS error", "perplexity") else (".2f", " points")
    lines = [f"{head} {drop.points:{form}}{unit} (95% interval: {low:{form}} to {high:{form}})."]
    if drop.too_few_for(limit):
        lines.append(
            f"The evaluation data is too small to tell a {drop.direction} of {limit:g} from "
            "none. Four times the samples would halve the interval."
        )
    return lines


def _curve_section(curve: Sequence[CurvePoint]) -> Section:
    """Against bit operations where they are the budget, since those also narrow the inputs."""
    by_operations = all(point.bitops for point in curve)
    own = next((point.error for point in curve if point.chosen), 0.0)
    unit = own or max(point.error for point in curve) or 1.0
    points = [
        Point(
            10 * math.log10(max(point.error / unit, _LEAST_ERROR)),
            f"{size_text(point.megabytes * 1e6)}, {point.average_bits:.3g} bits per weight"
            + ("" if point.drop is None else f", measured drop {point.drop:.3g}"),
            "alert" if point.chosen else "main",
            (point.bitops or 0) / 1e9 if by_operations else point.megabytes,
        )
        for point in curve
    ]
    points.sort(key=lambda point: point.x)
    across = "Bit operations, in billions" if by_operations else "Size, in MB"
    legend = [("alert", "this model"), ("main", "other budgets")]
    caption = "The best bit widths for each budget, with the error predicted for fitted weights."
    chart = curve_chart(across, "Predicted error, in dB over this model's", points, legend)
    return Section([chart], "Size against error", caption)


def _training_section(result: Trained) -> Section:
    aim = "the labels" if result.on_labels else _AIMS[result.loss]
    caption = f"The loss is {result.loss}, against {aim}."
    if lost := sum(not math.isfinite(score.loss) for score in result.scores):
        caption += f" {lost} of {len(result.scores)} checks had no finite loss, and are not drawn."
    rate = f", at --lr {result.lr:.2g}" if result.lr else ""
    first, last = result.epoch_losses[0], result.epoch_losses[-1]
    before, after = result.first_score, result.score
    name = "Held-out loss" if result.held_back else "Loss of the written model"
    rows = [(name, f"{before.loss:.4g}", f"{after.loss:.4g}")]
    for title, figure in (("Top-1", "top1"), ("Agreement", "agreement")):
        if None not in (shares := (getattr(before, figure), getattr(after, figure))):
            rows.append((title, f"{shares[0]:.2f}%", f"{shares[1]:.2f}%"))
    blocks = (
        f"Trained for {result.steps} steps on {result.training_samples} samples{rate}.",
        f"Loss ({result.loss}): {first:.4g} in the first epoch, {last:.4g} in the last.",
        _loss_chart(result),
        Table(("", "Before training", "After"), rows, (1, 2)),
    )
    return Section(blocks, "Training", caption)


def _loss_chart(result: Trained) -> Chart:
    scores = (result.first_score, *result.scores)
    kept, checks = scores.index(result.score), []
    for index, (epoch, score) in enumerate(zip((0, *result.score_epochs), scores, strict=True)):
        when = f"After epoch {epoch:g}" if index else "Before"
        top1 = "" if score.top1 is None else f" (top-1 {score.top1:.1f}%)"
        hint = f"{when}: {score.loss:.4g}{top1}"
        checks.append(Point(score.loss, hint, "alert" if index == kept else "main", epoch))
    means = [
        Point(loss, f"Training, up to epoch {epoch:g}: {loss:.4g}", "muted", epoch)
        for epoch, loss in zip(result.loss_epochs, result.epoch_losses, strict=True)
    ]
    every = math.ceil(len(means) / _MOST_EPOCHS_DRAWN)
    legend = [
        ("muted", "training, mean of the epoch"),
        ("main", "held out" if result.held_back else "as it would be written"),
        ("alert", "this model"),
    ]
    return curve_chart("Epochs", f"Loss ({result.loss})", checks, legend, means[::every])


def _widths_section(widths: WidthsByLayer, plan: Plan) -> Section:
    rows = []
    for name, searched in widths.items():
        cells = [name]
        for side in ("weight_bits", "input_bits"):
            bits = getattr(plan[name], side)
            cells.append(bits if isinstance(bits, str) else f"{mean_bits(bits):.3g}")
            cells.append(f"{searched[side]:.2f}" if side in searched else "")
        rows.append(cells)
    table = Table(("Layer", "Weight bits", "Searched", "Input bits", "Searched"), rows, range(1, 5))
    caption = "The bit widths that were written, beside the fractional ones that the search found."
    return Section([table], "Searched widths", caption)
