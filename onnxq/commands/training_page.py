"""A training run as text, tables and a chart, for the terminal and for the report."""

import math
from typing import TYPE_CHECKING

from onnxq.page.charts import Chart, Point, curve_chart
from onnxq.page.content import Section, Table
from onnxq.spec.plan import mean_bits
from onnxq.train.checkpoint import Score

if TYPE_CHECKING:
    from onnxq.commands.search import Searched
    from onnxq.commands.trained import Trained

_MOST_EPOCHS_DRAWN = 100
_WIDTH_HEADERS = ("Layer", "Weight bits", "Searched", "Input bits", "Searched")
_AIMS = {
    "cross-entropy": "the labels",
    "kl": "the float model's class probabilities",
    "kl+mse": "the float model's outputs, read both as logits and as values",
    "mse": "the float model's outputs",
}


def run_text(result: "Trained") -> str:
    rate = f", at --lr {result.lr:.2g}" if result.lr else ""
    return f"Trained for {result.steps} steps on {result.training_samples} samples{rate}."


def score_name(result: "Trained") -> str:
    return "Held-back loss" if result.held_back else "Loss of the written model"


def score_text(score: Score) -> str:
    return f"{score.loss:.4g}" + ("" if score.top1 is None else f" (top-1 {score.top1:.1f}%)")


def training_section(result: "Trained") -> Section:
    lead = f"{run_text(result)} The loss is {result.loss}, against {_AIMS[result.loss]}."
    if lost := sum(not math.isfinite(score.loss) for score in result.scores):
        lead += f" {lost} of {len(result.scores)} checks had no finite loss, and are not drawn."
    before, after = result.first_score, result.score
    rows = [(score_name(result), f"{before.loss:.4g}", f"{after.loss:.4g}")]
    if before.top1 is not None and after.top1 is not None:
        rows.append(("Top-1", f"{before.top1:.2f}%", f"{after.top1:.2f}%"))
    table = Table(("", "Before training", "After"), rows, (1, 2))
    return Section("Training", lead, _loss_chart(result), table)


def widths_table(result: "Searched") -> Table:
    rows = [_width_row(result, name) for name in result.fractional_widths]
    return Table(_WIDTH_HEADERS, rows, (1, 2, 3, 4))


def widths_section(result: "Searched") -> Section:
    lead = "The widths that were written, beside the fractional ones that the search ended at."
    return Section("Searched widths", lead, table=widths_table(result))


def _loss_chart(result: "Trained") -> Chart:
    scores = (result.first_score, *result.scores)
    kept = scores.index(result.score)
    checks = [
        Point(
            score.loss,
            f"After epoch {epoch:g}: {score_text(score)}"
            if index
            else f"Before: {score_text(score)}",
            "alert" if index == kept else "main",
            epoch,
        )
        for index, (epoch, score) in enumerate(zip((0, *result.score_epochs), scores, strict=True))
    ]
    means = [
        Point(loss, f"Training, up to epoch {epoch:g}: {loss:.4g}", "muted", epoch)
        for epoch, loss in zip(result.loss_epochs, result.epoch_losses, strict=True)
    ]
    every = math.ceil(len(means) / _MOST_EPOCHS_DRAWN)
    legend = [
        ("muted", "training, mean of the epoch"),
        ("main", "held back" if result.held_back else "as it would be written"),
        ("alert", "this model"),
    ]
    return curve_chart("Epochs", f"Loss ({result.loss})", checks, legend, means[::every])


def _width_row(result: "Searched", name: str) -> list[str]:
    cells, searched = [name], result.fractional_widths[name]
    for side in ("weight_bits", "input_bits"):
        bits = getattr(result.plan[name], side)
        cells.append(bits if isinstance(bits, str) else f"{mean_bits(bits):.3g}")
        cells.append(f"{searched[side]:.2f}" if side in searched else "")
    return cells
