"""What `onnxq sensitivity` prints."""

import numpy as np
from rich.console import Console

from onnxq.commands.sensitivity import Sensitivity, bits_text
from onnxq.commands.sensitivity_page import basis, ranking, remarks
from onnxq.plan.threshold import Change
from onnxq.report.terminal import say, table

_LISTED_CHANNELS = 16


def show(out: Console, result: Sensitivity) -> None:
    say(out, f"{basis(result)}:")
    ranked = ranking(result)
    table(out, ranked.headers, ranked.rows, ranked.numeric)
    say(out)
    for line in remarks(result):
        say(out, line)
    if result.changes:
        changes = [_change(result, change) for change in result.changes]
        table(out, ("Changed", "From", "To", "Entries"), changes)
    elif result.changes is not None:
        say(out, "No entry changed.")
    for name in result.left_alone:
        say(out, f"{name} was left alone: one layer cannot mix those precisions.")
    for path in (result.saved, result.output):
        if path:
            say(out, f"Wrote {path}", "bold")


def _change(result: Sensitivity, change: Change) -> tuple[str, str, str, str]:
    changed = np.flatnonzero(change.entries)
    entries = f"{len(changed):,} of {change.entries.size:,} {result.per}s"
    if result.per == "channel" and len(changed) <= _LISTED_CHANNELS:
        entries += ": " + ", ".join(map(str, changed))
    before, after = bits_text(change.before), bits_text(change.after)
    return change.layer, before, after, "the layer" if result.per == "layer" else entries
