"""The result of `sensitivity`."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from onnxq.plan.sensitivity import DEFAULT_BITS, Change, LayerSensitivity, Ranking, bits_text
from onnxq.report.charts import Point, decade_chart
from onnxq.report.document import Document, Result, Section, Table, Verdict, attributes
from onnxq.report.layers import bits_section
from onnxq.report.quantize import no_gradient_lines
from onnxq.spec.plan import Plan, mean_bits

_MARKED, _LISTED_CHANNELS = 3, 16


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
            bits = {name: _planned_bits(self.plan, name) for name in self.values}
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


def _planned_bits(plan: Plan, name: str) -> float:
    bits = plan[name].weight_bits if name in plan else None
    return DEFAULT_BITS if bits is None else mean_bits(bits)
