"""The result of `finetune` and `search`."""

import math
from dataclasses import dataclass, replace

from onnxq.report.charts import Chart, Point, curve_chart
from onnxq.report.document import Block, Document, Section, Table, attributes
from onnxq.report.quantize import Quantized, model_document
from onnxq.spec.plan import Plan, mean_bits
from onnxq.train.verdict import TrainingHistory, WidthsByLayer
from onnxq.verify.layers import Attribution

_MOST_EPOCHS_DRAWN = 100
_AIMS = {
    "cross-entropy": "the labels",
    "kl": "the float model's class probabilities",
    "kl+mse": "the float model's outputs, read both as logits and as values",
    "mse": "the float model's outputs",
}


@dataclass(frozen=True, kw_only=True)
class Trained(Quantized, TrainingHistory):
    """A trained model, measured against the float one on the held-out samples."""

    def entries(self) -> dict[str, object]:
        run = attributes(self, "loss", "training_samples", "steps", "lr")
        losses = attributes(self, "epoch_losses", "scores", "first_score", "score")
        searched = {} if self.fractional_widths is None else attributes(self, "fractional_widths")
        return super().entries() | run | losses | searched

    def document(self, attribution: Attribution | None = None) -> Document:
        first = [_training_section(self)] if self.steps else []
        if self.fractional_widths:
            first.append(_widths_section(self.fractional_widths, self.plan))
        how = (
            f"Trained on {self.training_samples} samples" if self.score != self.first_score else ""
        )
        document = model_document(self, attribution, how, first)
        if not self.fractional_output:
            return document
        fractional = f"the model at fractional bit widths to {self.fractional_output}"
        return replace(document, written=[fractional, *document.written])


def _training_section(result: Trained) -> Section:
    caption = f"The loss is {result.loss}, against {_AIMS[result.loss]}."
    if lost := sum(not math.isfinite(score.loss) for score in result.scores):
        caption += f" {lost} of {len(result.scores)} checks had no finite loss, and are not drawn."
    rate = f", at --lr {result.lr:.2g}" if result.lr else ""
    first, last = result.epoch_losses[0], result.epoch_losses[-1]
    before, after = result.first_score, result.score
    name = "Held-out loss" if result.held_back else "Loss of the written model"
    rows = [(name, f"{before.loss:.4g}", f"{after.loss:.4g}")]
    if before.top1 is not None and after.top1 is not None:
        rows.append(("Top-1", f"{before.top1:.2f}%", f"{after.top1:.2f}%"))
    blocks: list[Block] = [
        f"Trained for {result.steps} steps on {result.training_samples} samples{rate}.",
        f"Loss ({result.loss}): {first:.4g} in the first epoch, {last:.4g} in the last.",
        _loss_chart(result),
        Table(("", "Before training", "After"), rows, (1, 2)),
    ]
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
