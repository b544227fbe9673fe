"""The parts of a document that go layer by layer."""

from collections.abc import Mapping, Sequence
from statistics import median

from onnxq.report.charts import Point, layer_chart
from onnxq.report.document import Section, Table
from onnxq.spec import FLOAT_WIDTH
from onnxq.verify.layers import Attribution, LayerError

_HEADERS = ("#", "Layer", "Op", "Weights", "Weight bits", "Input bits", "Own SQNR", "Total SQNR")
_LOWEST_TOP = 8  # of the chart of bits


def layer_charts(found: Attribution, learned: bool) -> list[Section]:
    """What a layer has `learned` is no error, so none is then marked."""
    bits = {la.name: (la.weight_bits, la.input_bits) for la in found.layers if la.found}
    names = [layer.name for layer in found.layers]
    return [_error_section(found, learned), *([bits_section(names, bits)] if bits else [])]


def _error_section(found: Attribution, learned: bool) -> Section:
    title = "Distance from float by layer" if learned else "Error by layer"
    if not found.noisiest:
        return Section([], title, found.obstacle)
    columns = [
        Point(
            None if layer.sqnr_db is None else error_percent(layer.sqnr_db),
            f"{layer.name}: {_decibel_text(layer.sqnr_db)}",
            "alert" if layer in found.noisiest and not learned else "main",
        )
        for layer in found.layers
    ]
    top = min(max(point.value or 0 for point in columns), 100)
    if learned:
        chart = layer_chart("Distance, in percent of the layer's result", columns, (), (), "%", top)
        caption = "This counts what each layer has learned together with its rounding error."
    else:
        legend = [("alert", "the noisiest")]
        chart = layer_chart(
            "Error, in percent of the layer's result", columns, legend, (), "%", top
        )
        caption = "What each layer adds by itself, apart from the error that it is handed."
    return Section([chart], title, caption)


def bits_section(
    names: Sequence[str], bits: Mapping[str, tuple[float | None, int | None]]
) -> Section:
    """From the weight bits and input bits of the layers that have any. None stands for float."""
    columns, dashes = [], []
    for name in names:
        weights, inputs = bits.get(name, (None, None))
        hint = f"{name}: {_bits_text(weights)}" + (f", input {inputs}" if inputs else "")
        height = (weights or FLOAT_WIDTH) if name in bits else None
        columns.append(Point(height, hint, "muted" if height == FLOAT_WIDTH else "main"))
        dashes.append(Point(inputs, hint))
    widths = [width for pair in bits.values() for width in pair if width and width < FLOAT_WIDTH]
    legend = [("main", "weights")]
    legend += [("dash", "integer input")] if any(point.value for point in dashes) else []
    legend += [("muted", "float weights")] if any(p.tone == "muted" for p in columns) else []
    chart = layer_chart("Bits", columns, legend, dashes, top=max([_LOWEST_TOP, *widths]))
    return Section([chart], "Bits by layer")


def layer_table(found: Attribution, learned: bool) -> Section:
    rows = [
        (str(number), layer.name, layer.op, f"{layer.weights:,}", *_findings(layer))
        for number, layer in enumerate(found.layers, start=1)
    ]
    marked = [i for i, layer in enumerate(found.layers) if layer in found.noisiest and not learned]
    caption = "Own SQNR counts the layer's own error, and total SQNR all error up to its result."
    caption += " Both are against float, so they also count what was learned." if learned else ""
    return Section([Table(_HEADERS, rows, (0, 3, 4, 5, 6, 7), marked)], "Layers", caption)


def entry_text(found: Attribution) -> str:
    """Where the error enters, in a sentence."""
    known = [layer.sqnr_db for layer in found.layers if layer.sqnr_db is not None]
    named = ", ".join(f"{la.name!r} ({_decibel_text(la.sqnr_db)})" for la in found.noisiest)
    clear = len(known) == 1 or found.stands_out(found.noisiest[0])
    lead = "Most error enters at" if clear else "No layer stands out. The noisiest is"
    text = f"{lead} {named}. The median layer has {_decibel_text(median(known))}."
    left = len(found.layers) - len(known)
    return f"{text} {left} of {len(found.layers)} layers could not be measured." if left else text


def error_percent(sqnr_db: float) -> float:
    """The error's root mean square, over the signal's."""
    return 100 * 10 ** (-sqnr_db / 20)


def _findings(layer: LayerError) -> tuple[str, ...]:
    if not layer.found:
        return "not found", "-", "-", "-"
    read = "dynamic" if layer.integer and not layer.input_bits else _bits_text(layer.input_bits)
    errors = map(_decibel_text, (layer.sqnr_db, layer.accumulated_sqnr_db))
    return _bits_text(layer.weight_bits), read, *errors


def _bits_text(bits: float | None) -> str:
    return "float" if bits is None else f"{bits:.3g}"


def _decibel_text(sqnr_db: float | None) -> str:
    return "-" if sqnr_db is None else f"{sqnr_db:.1f} dB"
