"""The results that are lists: of layers, their sensitivity, the targets, and an export."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnxq.backends.c.source import source_files
from onnxq.backends.c.steps import Footprint
from onnxq.data import parts as axes
from onnxq.graph.program import Shape
from onnxq.numerics.qparams import as_fixed_point
from onnxq.plan.preview import FloatLayer, Input, Preview, QuantizedLayer
from onnxq.plan.sensitivity import DEFAULT_BITS, Change, LayerSensitivity, Ranking, bits_text
from onnxq.report.charts import Point, decade_chart
from onnxq.report.comparison import bits_section
from onnxq.report.document import (
    Bold,
    Document,
    Result,
    Section,
    Table,
    Verdict,
    attributes,
    counts_text,
    size_text,
)
from onnxq.report.quantize import no_gradient_lines
from onnxq.spec.plan import mean_bits
from onnxq.spec.targets import Target

_FLOAT_HEADERS = ("Layer", "Op", "Weights", "MACs", "Would keep float arithmetic, because")
_QUANTIZED_HEADERS = ("Layer", "Op", "Weights", "Weight bits", "Input bits")
_TARGET_HEADERS = ("Target", "For", "Activations", "Weights", "Scales", "Float layers", "Checked")
_WIDEST_MULTIPLIER = 2**16  # a longer M is a float's own digits
_MARKED, _LISTED_CHANNELS = 3, 16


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
    packed = ", packed" if target.packing and len(target.weight_widths) > 1 else ""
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
    if len(widths) > 2:
        return f"{min(widths)} to {max(widths)} bits"
    return f"{' or '.join(map(str, widths))} bits"


@dataclass(frozen=True)
class Exported(Result):
    output: Path
    manifest: dict[str, Any]  # as in manifest.json
    footprint: Footprint  # of the network in C

    @property
    def difference(self) -> int | None:
        """The most by which a layer's quantized values are off onnxruntime's. None without data."""
        layers = self.manifest["layers"]
        return max((layer["difference"] for layer in layers if "difference" in layer), default=None)

    def entries(self) -> dict[str, object]:
        return attributes(self, "output", "difference") | asdict(self.footprint) | self.manifest

    def document(self) -> Document:
        manifest, notes = self.manifest, []
        rows = []
        for layer in manifest["layers"]:
            output = f"{layer['dtype']} {layer['shape']}"
            rows.append((layer["name"], layer["op"], output, str(layer.get("difference", ""))))
        if not manifest["samples"]:
            notes.append("Give --data to add each layer's expected outputs, and a test program.")
        elif self.difference is not None:
            match = f"within {self.difference} LSB of" if self.difference else "bit for bit with"
            vectors = f"{manifest['samples']} test vector{'s' * (manifest['samples'] > 1)}"
            notes.append(f"On {vectors}, each layer is {match} onnxruntime.")
        for side in ("before", "after"):
            if ops := ", ".join(manifest[f"float_{side}"]):
                notes.append(f"Left to your code, in float, {side} the integer layers: {ops}.")
        table = Table(("Layer", "Op", "Output", "LSBs off onnxruntime"), rows, numeric=(3,))
        sources = source_files(manifest["header"].removesuffix(".h"), bool(manifest["samples"]))
        files = ", ".join([*sources, manifest["header"], "manifest.json"])
        written = f"{files} and the .npy files to {self.output}."
        return Document([Section([table]), Section(self._needs())], notes, [written])

    def _needs(self) -> list[str]:
        needs = self.footprint
        ports = needs.input_bytes + needs.output_bytes
        return [
            f"Flash: {size_text(needs.flash_bytes)} of weights and constants, without the code.",
            f"RAM: {size_text(needs.arena_bytes)} of arena, and {size_text(ports)} "
            "for the input and the output.",
            f"MACs: {needs.macs:,} for each run.",
        ]


@dataclass(frozen=True, kw_only=True)
class Sensitivity(Ranking, Result):
    saved: Path | None  # the file of the values
    output: Path | None  # and that of the plan

    def entries(self) -> dict[str, object]:
        return {
            **attributes(self, "loss", "reduce", "per", "samples", "threshold", "left_alone"),
            **attributes(self, "layers", "saved", "output", "notes"),
            "changes": self.changes and [self._change_entries(change) for change in self.changes],
        }

    def document(self) -> Document:
        sections = [self._chart()]
        notes = no_gradient_lines({n.name: n.no_gradient for n in self.layers if n.no_gradient})
        notes += self.notes
        notes += [] if self.threshold is None else [f"Threshold: {self.threshold:.6g}"]
        if self.plan is not None:
            planned = {name: entry.weight_bits for name, entry in self.plan.items()}
            bits = {name: mean_bits(planned.get(name) or DEFAULT_BITS) for name in self.values}
            sections.append(bits_section(list(bits), {name: (b, None) for name, b in bits.items()}))
            weights = [layer.weights for layer in self.layers]
            average = np.average([bits[layer.name] for layer in self.layers], weights=weights)
            notes.append(f"The plan has {average:.3g} bits per weight.")
        sections.append(self._ranking())
        if self.changes is not None:
            rows = [self._change_row(change) for change in self.changes]
            table = Table(("Changed", "From", "To", "Entries"), rows)
            sections.append(Section([table if rows else "No entry changed."], "Changes"))
        for name in self.left_alone:
            notes.append(f"{name} was left alone: one layer cannot mix those precisions.")
        verdict = Verdict("Measured", f"The most sensitive layer is {self.layers[0].name}")
        return Document(sections, notes, [self.saved, self.output], verdict)

    def _chart(self) -> Section:
        means = {layer.name: layer.value for layer in self.layers}
        marked = [layer.name for layer in self.layers[:_MARKED]]
        columns = [
            Point(means[name], f"{name}: {means[name]:.3g}", "alert" if name in marked else "main")
            for name in self.values
        ]
        legend = [("alert", "the most sensitive")]
        chart = decade_chart("Mean over the weights, on a log scale", columns, legend)
        return Section([chart], "Sensitivity by layer")

    def _ranking(self) -> Section:
        numbers = {name: number for number, name in enumerate(self.values, start=1)}
        rows = [
            {"Rank": str(rank), "#": str(numbers[layer.name])} | self._cells(layer)
            for rank, layer in enumerate(self.layers, start=1)
        ]
        numeric = [index for index, key in enumerate(rows[0]) if key not in ("Layer", "Op", "At")]
        table = Table(list(rows[0]), [list(row.values()) for row in rows], numeric, range(_MARKED))
        basis = f"The {self.reduce} of |d {self.loss} / d weight| over {self.samples} samples:"
        return Section([basis, table], "Ranking", "# is the layer's place in the charts.")

    def _cells(self, layer: LayerSensitivity) -> dict[str, str]:
        cells = {
            "Layer": layer.name,
            "Op": layer.op,
            "Weights": f"{layer.weights:,}",
            "Sensitivity": f"{'~' if layer.no_gradient else ''}{layer.value:.3g}",
        }
        if self.per != "layer":
            cells[f"Top {self.per}"] = f"{layer.largest:.3g}"
            cells["At"] = ",".join(map(str, layer.largest_at))
            if layer.above is not None:
                cells["At or above"] = f"{layer.above:.1f}%"
        return cells | ({"Bits": layer.bits} if layer.bits else {})

    def _change_entries(self, change: Change) -> dict[str, object]:
        return {
            "layer": change.layer,
            "before": bits_text(change.before),
            "after": bits_text(change.after),
            "entries": int(change.entries.sum()),
            "channels": np.flatnonzero(change.entries).tolist() if self.per == "channel" else None,
        }

    def _change_row(self, change: Change) -> tuple[str, ...]:
        changed = np.flatnonzero(change.entries)
        entries = f"{len(changed):,} of {change.entries.size:,} {self.per}s"
        if self.per == "channel" and len(changed) <= _LISTED_CHANNELS:
            entries += ": " + ", ".join(map(str, changed))
        before, after = bits_text(change.before), bits_text(change.after)
        return change.layer, before, after, "the layer" if self.per == "layer" else entries
