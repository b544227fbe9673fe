"""What `onnxq finetune` prints."""

from rich.console import Console

from onnxq.commands.restore import Restored
from onnxq.commands.trained import Trained
from onnxq.commands.training_page import run_text, score_name, score_text
from onnxq.publish import Quantized
from onnxq.report import quantize
from onnxq.report.terminal import say


def show(out: Console, result: Quantized | Restored) -> None:
    if isinstance(result, Restored):
        for note in result.notes:
            say(out, note)
        say(out, f"Wrote {result.output}", "bold")
        say(out, "It was not measured. Add --data, or run `onnxq check`.")
        return
    if isinstance(result, Trained) and result.steps:
        first, last = result.epoch_losses[0], result.epoch_losses[-1]
        say(out, run_text(result))
        say(out, f"Loss ({result.loss}): {first:.4g} in the first epoch, {last:.4g} in the last.")
        before, after = score_text(result.first_score), score_text(result.score)
        say(out, f"{score_name(result)}: {before} before, {after} after.")
    quantize.show(out, result)
