"""What `onnxq search` prints."""

from rich.console import Console

from onnxq.commands.search import Searched
from onnxq.commands.training_page import widths_table
from onnxq.report import finetune
from onnxq.report.terminal import say, table


def show(out: Console, result: Searched) -> None:
    if result.fractional_widths:
        widths = widths_table(result)
        table(out, widths.headers, widths.rows, widths.numeric)
        say(out)
    if result.fractional_output:
        say(out, f"Wrote the model at fractional widths to {result.fractional_output}")
    finetune.show(out, result)
