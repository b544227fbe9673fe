"""What the results that set a quantized model beside the float one share, and that of `check`."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from onnxq.errors import first_few
from onnxq.report.charts import Point, layer_chart
from onnxq.report.document import (
    Document,
    Fact,
    Result,
    Section,
    Table,
    Verdict,
    attributes,
    counts_text,
    size_text,
)
from onnxq.spec import FLOAT_WIDTH
from onnxq.verify.baseline import BaselineChange
from onnxq.verify.compare import Comparison
from onnxq.verify.decoding import SPEEDUPS
from onnxq.verify.fidelity import RESHAPED
from onnxq.verify.figures import Measurement
from onnxq.verify.layers import Attribution, LayerError
from onnxq.verify.metrics import Sqnr

ALL_FIGURES = "All figures"
_HEADERS = ("#", "Layer", "Op", "Weights", "Weight bits", "Input bits", "Own SQNR", "Total SQNR")
_MOST_WITH_ONE_REASON = 4  # more layers share a line
_LOWEST_TOP = 8  # of the chart of bits
Row = tuple[str, str, str, str]  # a figure, the float model's, the quantized one's, and a remark


@dataclass(frozen=True, kw_only=True)
class Checked(Comparison, Result):
    """Any tool's quantized model, measured against the float one."""

    changes: tuple[BaselineChange, ...] = ()  # since the baseline
    baseline_written: Path | None = None
    layers: tuple[LayerError, ...] = ()  # with `layers` only

    def entries(self) -> dict[str, object]:
        asked = attributes(self, "notes", "baseline_written", "layers") | {
            "baseline": self.changes,
            "noisiest_layers": [layer.name for layer in Attribution(self.layers).noisiest],
        }
        return comparison_entries(self) | {key: value for key, value in asked.items() if value}

    def document(self, attribution: Attribution | None = None) -> Document:
        layers = attribution or Attribution(self.layers)
        reasons = {
            layer.name: f"it has float {'inputs' if layer.weight_bits else 'weights'} in the file"
            for layer in layers.layers
            if layer.found and not layer.integer
        }
        labelled = "labelled " if self.top1 is not None else ""
        samples = f"Measured on {self.runtime}, on {self.samples} {labelled}samples"
        first = [_baseline_section(self.changes)] if self.changes else []
        own = Document(first, self.notes, [self.baseline_written])
        stayed = float_section(self, reasons, {})
        return comparison_document(self, own, stayed, samples, figure_rows(self), layers)


def comparison_entries(found: Comparison) -> dict[str, object]:
    """A figure that does not apply is left out."""
    entries: dict[str, object] = {} if found.sqnr_db is None else {"sqnr_db": found.sqnr_db}
    for measured in [*found.figures, *found.running, *found.speedups]:
        if measured.figure.of_task or measured in found.running:
            entries[f"float_{measured.figure.name}"] = measured.float_value
        if not measured.output:
            entries[measured.figure.name] = measured.value
    return entries | {
        **attributes(found, "megabytes", "speedup", "integer_kernels", "float_kernels", "samples"),
        "float_megabytes": found.float_bytes / 1e6,
        "outputs": {
            o.name: {f.name: value for f, value in o.values.items()} for o in found.outputs
        },
        **attributes(found, "failures", "passed"),
    }


def comparison_document(
    found: Comparison,
    own: Document,
    stayed_float: Section,
    samples: str,
    rows: Sequence[Row],
    layers: Attribution,
    learned: bool = False,
) -> Document:
    """The command's `own` parts come first. What a layer has `learned` is not marked as error."""
    table = Table(("", "Float", "Quantized", ""), rows, numeric=(1, 2))
    bits = {la.name: (la.weight_bits, la.input_bits) for la in layers.layers if la.found}
    sections = [
        *own.sections,
        _error_section(layers, learned),
        *([bits_section([layer.name for layer in layers.layers], bits)] if bits else []),
        stayed_float,
        Section([f"{samples}:", table], ALL_FIGURES),
        *([_layer_table(layers, learned)] if layers.layers else []),
    ]
    entry = [entry_text(layers)] if layers.noisiest and not learned else []
    return Document(sections, [*own.notes, *entry], own.written, _verdict(found))


def figure_rows(found: Comparison) -> list[Row]:
    sizes = size_text(found.float_bytes), size_text(found.bytes)
    times = _time_text(found.float_seconds), _time_text(found.seconds)
    time = ("Time, one thread", *times, f"speed-up {found.speedup:.2f}×")
    return [
        ("Size", *sizes, f"{found.bytes / found.float_bytes:.2f} of float"),
        *(list(map(_running_row, found.running)) or [time]),
        ("Kernels", "", f"{found.integer_kernels} integer, {found.float_kernels} float", ""),
        *(_row(m) for m in found.figures if m.value or m.figure != RESHAPED),
    ]


def float_section(found: Comparison, reasons: Mapping[str, str], ops: Mapping[str, int]) -> Section:
    kernels = found.integer_kernels + found.float_kernels
    caption = (
        f"{found.runtime} runs {found.float_kernels or 'none'} of the {kernels} convolutions and "
        "matrix products in float."
    )
    layers = [Table(("Float arithmetic in", "Why"), _by_reason(reasons))] if reasons else []
    others = [f"Other ops in float: {counts_text(ops)}"] if ops else []
    return Section([*layers, *others], "What stayed float", caption)


def _by_reason(reasons: Mapping[str, str]) -> list[tuple[str, str]]:
    layers, rows = defaultdict(list), []
    for name, reason in reasons.items():
        layers[reason].append(name)
    for reason, names in layers.items():
        many = len(names) > _MOST_WITH_ONE_REASON
        rows += [(first_few(names, 1), reason)] if many else [(name, reason) for name in names]
    return rows


def _running_row(measured: Measurement) -> Row:
    figure, value, before = measured.figure, measured.value, measured.float_value
    if not before:
        return measured.title, "", figure.text(value), ""
    ratio = (
        f"speed-up {value / before:.2f}×"
        if figure in SPEEDUPS
        else f"{value / before:.2f} of float"
    )
    return measured.title, figure.text(before), figure.text(value), ratio


def _baseline_section(changes: Sequence[BaselineChange]) -> Section:
    rows = [(c.figure, *c.texts(), "REGRESSED" if c.regressed else "ok") for c in changes]
    worse = [index for index, change in enumerate(changes) if change.regressed]
    table = Table(("", "Baseline", "Now", "Limit", ""), rows, (1, 2, 3), worse)
    return Section([table], "Against the baseline")


def _row(measured: Measurement) -> Row:
    figure, before = measured.figure, measured.float_value
    if not figure.of_task or before is None:
        return measured.title, "", figure.text(measured.value), figure.remark
    change = figure.difference_text(measured.value - before, "+")
    return measured.title, figure.text(before), figure.text(measured.value), change


def _verdict(found: Comparison) -> Verdict:
    smaller = _times(found.float_bytes / found.bytes, "smaller", "larger", "the same size")
    faster = _times(found.speedup, "faster", "slower", "the same speed")
    timed = "Time per token" if found.running else "Speed"
    facts = [
        Fact("Size", smaller, _bars(size_text, found.float_bytes, found.bytes)),
        Fact(
            f"{timed}, on one thread", faster, _bars(_time_text, found.float_seconds, found.seconds)
        ),
    ]
    summary = f"{smaller[0].upper()}{smaller[1:]}, {faster}"
    if found.main:
        facts.append(_accuracy(found.main))
        summary += f". {facts[-1].title}: {facts[-1].text}"
    if found.failures:
        return Verdict("Failed", found.failures[0], [*found.failures[1:], f"{summary}."], facts)
    if not found.samples:
        return Verdict("Not measured", summary, ["The accuracy is unknown."], facts)
    if found.has_limits:
        return Verdict("Passed", summary, ["Every limit was met."], facts)
    return Verdict("Measured", summary, ["No accuracy limit was set."], facts)


def _accuracy(main: Measurement) -> Fact:
    title, _, value, change = _row(main)
    if main.figure == Sqnr.figure:
        error = _error_percent(main.value)
        bars = [("Signal", "100%", 100.0), ("Error", f"{error:.3g}%", min(error, 100))]
        return Fact(title, value, bars)
    full = 100 if main.figure.unit == "%" else 0
    bars = _bars(main.figure.text, main.float_value or 0, main.value, full)
    return Fact(title, change or value, bars)


def _bars(
    text: Callable[[float], str], before: float, after: float, full: float = 0
) -> list[tuple[str, str, float]]:
    """A whole bar stands for the larger value, unless `full` is given."""
    full = full or max(abs(before), abs(after)) or 1
    values = {"Float": before, "Quantized": after}
    return [(label, text(value), 100 * abs(value) / full) for label, value in values.items()]


def _times(ratio: float, above: str, below: str, same: str) -> str:
    factor = f"{max(ratio, 1 / ratio):.1f}"
    return same if factor == "1.0" else f"{factor}× {above if ratio > 1 else below}"


def _time_text(seconds: float) -> str:
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} µs"


def _error_section(found: Attribution, learned: bool) -> Section:
    title = "Distance from float by layer" if learned else "Error by layer"
    if not found.noisiest:
        return Section([], title, found.obstacle)
    columns = [
        Point(
            None if layer.sqnr_db is None else _error_percent(layer.sqnr_db),
            f"{layer.name}: {_decibel_text(layer.sqnr_db)}",
            "alert" if layer in found.noisiest and not learned else "main",
        )
        for layer in found.layers
    ]
    top = min(max(point.y or 0 for point in columns), 100)
    measure, legend = ("Distance", []) if learned else ("Error", [("alert", "the noisiest")])
    chart = layer_chart(
        f"{measure}, in percent of the layer's result", columns, legend, (), "%", top
    )
    caption = "What each layer adds by itself, apart from the error that it is handed."
    if learned:
        caption = "This counts what each layer has learned together with its rounding error."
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
    legend += [("dash", "integer input")] if any(point.y for point in dashes) else []
    legend += [("muted", "float weights")] if any(p.tone == "muted" for p in columns) else []
    chart = layer_chart("Bits", columns, legend, dashes, top=max([_LOWEST_TOP, *widths]))
    return Section([chart], "Bits by layer")


def _layer_table(found: Attribution, learned: bool) -> Section:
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


def _error_percent(sqnr_db: float) -> float:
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
