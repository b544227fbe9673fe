"""A sensitivity result as text and tables, for the terminal and for the report."""

from pathlib import Path
from typing import TYPE_CHECKING

from onnxq.page.charts import Point, decade_chart
from onnxq.page.content import Command, Page, Section, Table, Verdict
from onnxq.page.layers import bits_section
from onnxq.plan.threshold import DEFAULT_BITS
from onnxq.publish.budget_text import blocked_lines
from onnxq.spec.plan import Plan, mean_bits

if TYPE_CHECKING:
    from onnxq.commands.sensitivity import LayerSensitivity, Sensitivity

_MARKED = 3


def basis(result: "Sensitivity") -> str:
    return f"The {result.reduce} of |d {result.loss} / d weight| over {result.samples} samples"


def ranking(result: "Sensitivity") -> Table:
    rows = [_cells(result, rank, layer) for rank, layer in enumerate(result.layers, start=1)]
    numeric = [index for index, key in enumerate(rows[0]) if key not in ("Layer", "Op", "At")]
    return Table(list(rows[0]), [list(row.values()) for row in rows], numeric, range(_MARKED))


def remarks(result: "Sensitivity") -> list[str]:
    lines = blocked_lines({n.name: n.no_gradient for n in result.layers if n.no_gradient})
    return lines if result.threshold is None else [*lines, f"Threshold: {result.threshold:.6g}"]


def sensitivity_page(result: "Sensitivity", model: Path | None, command: Command) -> Page:
    ranks = {layer.name: rank for rank, layer in enumerate(result.layers)}
    in_order = [result.layers[ranks[name]] for name in result.values]
    columns = [
        Point(n.value, f"{n.name}: {n.value:.3g}", "alert" if ranks[n.name] < _MARKED else "main")
        for n in in_order
    ]
    chart = decade_chart(
        "Mean over the weights, on a log scale", columns, [("alert", "the most sensitive")]
    )
    sections = [Section("Sensitivity by layer", f"{basis(result)}.", chart)]
    notes = remarks(result)
    if result.plan is not None:
        bits = {layer.name: _planned(result.plan, layer.name) for layer in in_order}
        sections.append(bits_section(list(bits), {name: (b, None) for name, b in bits.items()}))
        total = sum(layer.weights * bits[layer.name] for layer in in_order)
        average = total / sum(layer.weights for layer in in_order)
        notes.append(f"The plan has {average:.3g} bits per weight.")
    if result.changes is not None:
        notes.append(f"Changed: {', '.join(c.layer for c in result.changes) or 'nothing'}.")
    notes += [f"Wrote {path}." for path in (result.saved, result.output) if path]
    verdict = Verdict("Measured", f"The most sensitive layer is {result.layers[0].name}", notes)
    return Page(model, verdict, (), [*sections, _ranking_section(result)], command)


def _ranking_section(result: "Sensitivity") -> Section:
    """On a page, # is the number that the charts give a layer."""
    ranked = ranking(result)
    numbers = {name: str(number) for number, name in enumerate(result.values, start=1)}
    rows = [
        (rank, numbers[layer.name], *cells)
        for layer, (rank, *cells) in zip(result.layers, ranked.rows, strict=True)
    ]
    numeric = (0, *(index + 1 for index in ranked.numeric))
    table = Table(("Rank", *ranked.headers), rows, numeric, ranked.marked)
    return Section("Ranking", "# is the layer's place in the charts.", table=table)


def _planned(plan: Plan, name: str) -> float:
    bits = plan[name].weight_bits if name in plan else None
    return DEFAULT_BITS if bits is None else mean_bits(bits)


def _cells(result: "Sensitivity", rank: int, layer: "LayerSensitivity") -> dict[str, str]:
    cells = {
        "#": str(rank),
        "Layer": layer.name,
        "Op": layer.op,
        "Weights": f"{layer.weights:,}",
        "Sensitivity": f"{'~' if layer.no_gradient else ''}{layer.value:.3g}",
    }
    if result.per != "layer":
        cells[f"Top {result.per}"] = f"{layer.largest:.3g}"
        cells["At"] = ",".join(map(str, layer.largest_at))
        if layer.above is not None:
            cells["At or above"] = f"{layer.above:.1f}%"
    return cells | ({"Bits": layer.bits} if layer.bits else {})
