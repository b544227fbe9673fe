"""What `onnxq quantize` prints."""

from rich.console import Console

from onnxq.publish import Quantized
from onnxq.publish.budget_text import outcome_lines
from onnxq.report.terminal import say, table
from onnxq.verify.figures import HEADERS, comparison_rows, counts_text


def show(out: Console, result: Quantized) -> None:
    if result.float_layers:
        table(out, ("Float arithmetic in", "Why"), result.float_layers.items())
        say(out)
    if result.float_ops:
        say(out, f"Other ops in float: {counts_text(result.float_ops)}")
    for note in [*result.notes, *(outcome_lines(result.budget) if result.budget else ())]:
        say(out, note)
    if result.output:
        say(out, f"Wrote {result.output}", "bold")
    say(out, f"{result.samples_text}:")
    rows = comparison_rows(result)
    rows.insert(1, ("Bits per weight", "", f"{result.average_bits:.3g}", ""))
    weakest = result.weakest_part
    listed = (part for output in result.outputs for part in output.parts)
    if not any(p.part == weakest.part and abs(p.sqnr_db - weakest.sqnr_db) < 0.1 for p in listed):
        rows.append(("Weakest part", "", f"{weakest.sqnr_db:.1f} dB", weakest.part.rstrip(",")))
    table(out, HEADERS, rows, numeric=(1, 2))
