"""The parts of a page that go layer by layer."""

from collections.abc import Mapping, Sequence

from onnxq.page.charts import Point, layer_chart
from onnxq.page.content import Section, Table
from onnxq.spec import FLOAT_WIDTH
from onnxq.verify import figures
from onnxq.verify.layers import LayerError, noisiest

_WIDEST = 8


def error_section(layers: Sequence[LayerError], obstacle: str, learned: bool = False) -> Section:
    """What a layer has `learned` is no error, so none is then marked."""
    title = "Distance from float by layer" if learned else "Error by layer"
    if not (worst := noisiest(layers)):
        return Section(title, obstacle)
    columns = [
        Point(
            None if layer.sqnr_db is None else error_percent(layer.sqnr_db),
            f"{layer.name}: {figures.decibel_text(layer.sqnr_db)}",
            "alert" if layer in worst and not learned else "main",
        )
        for layer in layers
    ]
    top = min(max(point.value or 0 for point in columns), 100)
    if learned:
        chart = layer_chart("Distance, in percent of the layer's result", columns, (), (), "%", top)
        lead = "This counts what each layer has learned together with its rounding error."
        return Section(title, lead, chart)
    legend = [("alert", "the noisiest")]
    chart = layer_chart("Error, in percent of the layer's result", columns, legend, (), "%", top)
    lead = "What each layer adds by itself, apart from the error that it is handed."
    return Section(title, f"{lead} {figures.entry_text(layers)}", chart)


def bits_section(
    names: Sequence[str], bits: Mapping[str, tuple[float | None, int | None]]
) -> Section:
    """From the weight bits and input bits of the layers that have any. None stands for float."""
    columns, dashes = [], []
    for name in names:
        weights, inputs = bits.get(name, (None, None))
        hint = f"{name}: {figures.bits_text(weights)}" + (f", input {inputs}" if inputs else "")
        height = (weights or FLOAT_WIDTH) if name in bits else None
        columns.append(Point(height, hint, "muted" if height == FLOAT_WIDTH else "main"))
        dashes.append(Point(inputs, hint))
    widths = [width for pair in bits.values() for width in pair if width and width < FLOAT_WIDTH]
    legend = [("main", "weights")]
    legend += [("dash", "integer input")] if any(point.value for point in dashes) else []
    legend += [("muted", "float weights")] if any(p.tone == "muted" for p in columns) else []
    chart = layer_chart("Bits", columns, legend, dashes, top=max([_WIDEST, *widths]))
    return Section("Bits by layer", chart=chart)


def layers_section(layers: Sequence[LayerError], learned: bool = False) -> Section:
    rows = [(str(number), *row) for number, row in enumerate(figures.layer_rows(layers), start=1)]
    worst = [] if learned else noisiest(layers)
    marked = [index for index, layer in enumerate(layers) if layer in worst]
    table = Table(("#", *figures.LAYER_HEADERS), rows, (0, 3, 4, 5, 6, 7), marked)
    lead = "Own SQNR counts the layer's own error, and total SQNR all error up to its result."
    lead += " Both are against float, so they also count what was learned." if learned else ""
    return Section("Layers", lead, table=table)


def error_percent(sqnr_db: float) -> float:
    """The error's root mean square, over the signal's."""
    return 100 * 10 ** (-sqnr_db / 20)
