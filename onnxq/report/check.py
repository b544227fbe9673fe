"""What `onnxq check` prints."""

from rich.console import Console

from onnxq.commands.check import Checked
from onnxq.report.terminal import say, table
from onnxq.verify import figures


def show(out: Console, result: Checked) -> None:
    if result.layers:
        table(out, figures.LAYER_HEADERS, figures.layer_rows(result.layers), numeric=range(2, 7))
        say(out)
        say(out, figures.entry_text(result.layers), "bold")
        say(out)
    for note in result.notes:
        say(out, note)
    say(out, f"{figures.samples_text(result)}:")
    table(out, figures.HEADERS, figures.comparison_rows(result), numeric=(1, 2))
    if result.changes:
        say(out)
        table(out, figures.CHANGE_HEADERS, figures.change_rows(result.changes), numeric=(1, 2, 3))
    if result.baseline_written:
        say(out, f"Wrote {result.baseline_written}", "bold")
