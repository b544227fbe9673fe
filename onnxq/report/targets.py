"""What `onnxq targets` prints."""

from rich.console import Console

from onnxq.commands.targets import Targets
from onnxq.report.terminal import say, table
from onnxq.spec.targets import Target

_HEADERS = ("Target", "For", "Activations", "Weights", "Steps", "Float layers", "Checked")


def show(out: Console, result: Targets) -> None:
    table(out, _HEADERS, map(_row, result.targets))
    say(out)
    say(out, f"Choose one with --target. The default is {result.targets[0].name}.")


def _row(target: Target) -> tuple[str, ...]:
    zero = ", zero point 0" if target.activations.symmetric else ""
    split = f"per {target.weights.granularity}"
    return (
        target.name,
        target.summary,
        f"{target.activations.dtype.__name__}{zero}, {_widths(target.input_widths)}",
        f"{split}, {_widths(target.weight_widths)}{', packed' * target.packing}",
        target.scales,
        "where faster" if target.float_layers else "only on request",
        "by running" if target.was_run else "by rule only",
    )


def _widths(widths: tuple[int, ...]) -> str:
    return f"{min(widths)} to {max(widths)} bits" if len(widths) > 1 else f"{widths[0]} bits"
