"""The results that are lists: of a model's layers, of the targets, and of an export."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from onnxq.data import parts as axes
from onnxq.graph.program import Shape
from onnxq.numerics.qparams import as_fixed_point
from onnxq.plan.preview import FloatLayer, Input, Preview, QuantizedLayer
from onnxq.report.document import (
    Bold,
    Document,
    Result,
    Section,
    Table,
    attributes,
    counts_text,
    size_text,
)
from onnxq.spec.targets import Target

_FLOAT_HEADERS = ("Layer", "Op", "Weights", "MACs", "Would keep float arithmetic, because")
_QUANTIZED_HEADERS = ("Layer", "Op", "Weights", "Weight bits", "Input bits")
_TARGET_HEADERS = ("Target", "For", "Activations", "Weights", "Scales", "Float layers", "Checked")
_WIDEST_MULTIPLIER = 2**16  # a longer M is a float's own digits


@dataclass(frozen=True)
class Inspected(Preview, Result):
    bytes: int

    @property
    def weights(self) -> int:
        return sum(layer.weights for layer in self.layers)

    @property
    def macs(self) -> int | None:
        return sum(row.macs or 0 for row in self.layers if isinstance(row, FloatLayer)) or None

    def entries(self) -> dict[str, object]:
        listed = attributes(self, "weights", "macs", "quantized", "inputs", "layers", "float_ops")
        return {"megabytes": self.bytes / 1e6} | listed

    def document(self) -> Document:
        macs = f", {self.macs:,} MACs" if self.macs else ""
        head = Bold(
            f"A {'quantized' if self.quantized else 'float'} model of {size_text(self.bytes)}: "
            f"{len(self.layers)} layers, {self.weights:,} weights{macs}."
        )
        rows = list(map(_layer_row, self.layers))
        table = Table(_FLOAT_HEADERS, rows, (2, 3))
        if self.quantized:
            table = Table((*_QUANTIZED_HEADERS, "Weight scales", "Input scale"), rows, (2, 3, 4))
        others = (
            "These ops would stay float, since they have no integer kernel or do not lie between "
            f"integer layers: {counts_text(self.float_ops)}"
        )
        sections = [Section([head, *map(_input_text, self.inputs)]), Section([table])]
        return Document(sections, [others] if self.float_ops else [])


def _input_text(entry: Input) -> str:
    guessed = entry.assumed_shape not in (None, entry.shape)
    counted = f", counted at {_shape_text(entry.assumed_shape)}" if guessed else ""
    return f"Input {entry.name}: {entry.dtype} {_shape_text(entry.shape)}{counted}"


def _shape_text(shape: Shape | None) -> str:
    return "of any shape" if shape is None else axes.show(shape)


def _layer_row(layer: FloatLayer | QuantizedLayer) -> tuple[str, ...]:
    named = layer.name, layer.op, f"{layer.weights:,}"
    if isinstance(layer, FloatLayer):
        return *named, "?" if layer.macs is None else f"{layer.macs:,}", layer.stays_float or ""
    return (
        *named,
        str(layer.weight_bits or "float"),
        str(layer.input_bits or ("dynamic" if layer.integer else "float")),
        " to ".join(f"{scale:.3g}" for scale in dict.fromkeys(layer.weight_steps or ())),
        "" if layer.input_scale is None else _scale_text(layer.input_scale),
    )


def _scale_text(scale: float) -> str:
    multiplier, shift = as_fixed_point(scale)
    fixed_point = f" = {multiplier} × 2^{-shift}" if multiplier < _WIDEST_MULTIPLIER else ""
    return f"{scale:.4g}{fixed_point}"


@dataclass(frozen=True)
class Targets(Result):
    targets: tuple[Target, ...]  # the default comes first

    def entries(self) -> dict[str, object]:
        return {"targets": list(map(_target_entries, self.targets))}

    def document(self) -> Document:
        table = Table(_TARGET_HEADERS, list(map(_target_row, self.targets)))
        choice = f"Choose one with --target. The default is {self.targets[0].name}."
        return Document([Section([table])], [choice])


def _target_entries(target: Target) -> dict[str, object]:
    return asdict(target) | {
        "activations": target.activations.dtype.__name__,
        "symmetric": target.activations.symmetric,
        "weights": target.weights.dtype.__name__,
        "per_channel": target.weights.granularity == "channel",
    }


def _target_row(target: Target) -> tuple[str, ...]:
    zero = ", zero point 0" if target.activations.symmetric else ""
    packed = ", packed" if target.packing else ""
    return (
        target.name,
        target.summary,
        f"{target.activations.dtype.__name__}{zero}, {_widths(target.input_widths)}",
        f"per {target.weights.granularity}, {_widths(target.weight_widths)}{packed}",
        target.scales,
        "where faster" if target.float_layers else "only on request",
        "by running" if target.was_run else "by rule only",
    )


def _widths(widths: tuple[int, ...]) -> str:
    return f"{min(widths)} to {max(widths)} bits" if len(widths) > 1 else f"{widths[0]} bits"


@dataclass(frozen=True)
class Exported(Result):
    output: Path
    manifest: dict[str, Any]  # as in manifest.json

    @property
    def difference(self) -> int | None:
        """The most by which a layer's quantized values are off onnxruntime's. None without data."""
        layers = self.manifest["layers"]
        return max((layer["difference"] for layer in layers if "difference" in layer), default=None)

    def entries(self) -> dict[str, object]:
        return attributes(self, "output", "difference") | self.manifest

    def document(self) -> Document:
        manifest, notes = self.manifest, []
        rows = [
            (
                row["name"],
                row["op"],
                f"{row['dtype']} {row['shape']}",
                str(row.get("difference", "")),
            )
            for row in manifest["layers"]
        ]
        if not manifest["samples"]:
            notes.append("Give --data to add each layer's expected outputs.")
        elif self.difference is not None:
            match = f"within {self.difference} LSB of" if self.difference else "bit for bit with"
            vectors = f"{manifest['samples']} test vector{'s' * (manifest['samples'] > 1)}"
            notes.append(f"On {vectors}, each layer is {match} onnxruntime.")
        for side in ("before", "after"):
            if ops := ", ".join(manifest[f"float_{side}"]):
                notes.append(f"Left to your code, in float, {side} the integer layers: {ops}.")
        table = Table(("Layer", "Op", "Output", "LSBs off onnxruntime"), rows, numeric=(3,))
        written = f"manifest.json, {manifest['header']} and the .npy files to {self.output}."
        return Document([Section([table])], notes, [written])
