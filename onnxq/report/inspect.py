"""What `onnxq inspect` prints."""

from rich.console import Console

from onnxq.commands.inspect import FloatLayer, Input, Inspected, QuantizedLayer
from onnxq.data import parts as axes
from onnxq.graph.interface import Shape
from onnxq.numerics.qparams import as_fixed_point
from onnxq.report.terminal import say, table
from onnxq.verify.figures import counts_text, size_text

_FLOAT_HEADERS = ("Layer", "Op", "Weights", "MACs", "Would keep float arithmetic, because")
_QUANTIZED_HEADERS = (
    "Layer",
    "Op",
    "Weights",
    "Weight bits",
    "Input bits",
    "Weight steps",
    "Input step",
)
_WIDEST_MULTIPLIER = 2**16  # a longer M is a float's own digits


def show(out: Console, result: Inspected) -> None:
    macs = f", {result.macs:,} MACs" if result.macs else ""
    kind = "A quantized" if result.quantized else "A float"
    say(
        out,
        f"{kind} model of {size_text(result.bytes)}: {len(result.layers)} layers, "
        f"{result.weights:,} weights{macs}.",
        "bold",
    )
    for entry in result.inputs:
        say(out, _input_text(entry))
    say(out)
    rows = [
        _float_row(row) if isinstance(row, FloatLayer) else _quantized_row(row)
        for row in result.layers
    ]
    if result.quantized:
        table(out, _QUANTIZED_HEADERS, rows, numeric=(2, 3, 4))
    else:
        table(out, _FLOAT_HEADERS, rows, numeric=(2, 3))
    if result.float_ops:
        say(out)
        say(
            out,
            "These ops would stay float, since they have no integer kernel or do not lie between "
            f"integer layers: {counts_text(result.float_ops)}",
        )


def _input_text(entry: Input) -> str:
    guessed = entry.assumed_shape not in (None, entry.shape)
    counted = f", counted at {_shape_text(entry.assumed_shape)}" if guessed else ""
    return f"Input {entry.name}: {entry.dtype} {_shape_text(entry.shape)}{counted}"


def _shape_text(shape: Shape | None) -> str:
    return "of any shape" if shape is None else axes.show(shape)


def _float_row(layer: FloatLayer) -> tuple[str, ...]:
    macs = "?" if layer.macs is None else f"{layer.macs:,}"
    return layer.name, layer.op, f"{layer.weights:,}", macs, layer.stays_float or ""


def _quantized_row(layer: QuantizedLayer) -> tuple[str, ...]:
    steps = " to ".join(f"{step:.3g}" for step in dict.fromkeys(layer.weight_steps or ()))
    bits = (
        str(layer.weight_bits or "float"),
        str(layer.input_bits or ("dynamic" if layer.integer else "float")),
    )
    return layer.name, layer.op, f"{layer.weights:,}", *bits, steps, _step_text(layer.input_scale)


def _step_text(step: float | None) -> str:
    if step is None:
        return ""
    multiplier, shift = as_fixed_point(step)
    return (
        f"{step:.4g} = {multiplier} × 2^{-shift}"
        if multiplier < _WIDEST_MULTIPLIER
        else f"{step:.4g}"
    )
