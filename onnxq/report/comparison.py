"""What the results that set a quantized model beside the float one share, and that of `check`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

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
from onnxq.report.layers import entry_text, error_percent, layer_charts, layer_table
from onnxq.verify.baseline import BaselineChange
from onnxq.verify.compare import Comparison
from onnxq.verify.fidelity import RESHAPED
from onnxq.verify.layers import Attribution, LayerError
from onnxq.verify.metrics import Measurement, Sqnr

ALL_FIGURES = "All figures"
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
        samples = f"Measured on onnxruntime, on {self.samples} {labelled}samples"
        first = [_baseline_section(self.changes)] if self.changes else []
        own = Document(first, self.notes, [self.baseline_written])
        stayed = float_section(self, reasons, {})
        return comparison_document(self, own, stayed, samples, figure_rows(self), layers)


def comparison_entries(found: Comparison) -> dict[str, object]:
    """A figure that does not apply is left out."""
    entries: dict[str, object] = {} if found.sqnr_db is None else {"sqnr_db": found.sqnr_db}
    for measured in found.figures:
        if measured.figure.of_task:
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
    """What is the command's `own` comes first. Training moves a layer that has `learned`."""
    table = Table(("", "Float", "Quantized", ""), rows, numeric=(1, 2))
    sections = [
        *own.sections,
        *layer_charts(layers, learned),
        stayed_float,
        Section([f"{samples}:", table], ALL_FIGURES),
        *([layer_table(layers, learned)] if layers.layers else []),
    ]
    entry = [entry_text(layers)] if layers.noisiest and not learned else []
    return Document(sections, [*own.notes, *entry], own.written, _verdict(found))


def figure_rows(found: Comparison) -> list[Row]:
    sizes = size_text(found.float_bytes), size_text(found.bytes)
    times = _time_text(found.float_seconds), _time_text(found.seconds)
    return [
        ("Size", *sizes, f"{found.bytes / found.float_bytes:.2f} of float"),
        ("Time, one thread", *times, f"speed-up {found.speedup:.2f}×"),
        ("Kernels", "", f"{found.integer_kernels} integer, {found.float_kernels} float", ""),
        *(_row(m) for m in found.figures if m.value or m.figure != RESHAPED),
    ]


def float_section(found: Comparison, reasons: Mapping[str, str], ops: Mapping[str, int]) -> Section:
    kernels = found.integer_kernels + found.float_kernels
    caption = (
        f"onnxruntime runs {found.float_kernels or 'none'} of the {kernels} convolutions and "
        "matrix products in float."
    )
    layers = [Table(("Float arithmetic in", "Why"), list(reasons.items()))] if reasons else []
    others = [f"Other ops in float: {counts_text(ops)}"] if ops else []
    return Section([*layers, *others], "What stayed float", caption)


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
    facts = [
        Fact("Size", smaller, _bars(size_text, found.float_bytes, found.bytes)),
        Fact("Speed, on one thread", faster, _bars(_time_text, found.float_seconds, found.seconds)),
    ]
    summary = f"{smaller[0].upper()}{smaller[1:]}, {faster}"
    if found.main:
        facts.append(_accuracy(found.main))
        summary += f". {facts[-1].title}: {facts[-1].text}"
    if found.failures:
        return Verdict("Failed", found.failures[0], [*found.failures[1:], f"{summary}."], facts)
    if found.has_limits:
        return Verdict("Passed", summary, ["Every limit was met."], facts)
    return Verdict("Measured", summary, ["No accuracy limit was set."], facts)


def _accuracy(main: Measurement) -> Fact:
    title, _, value, change = _row(main)
    if main.figure == Sqnr.figure:
        error = error_percent(main.value)
        bars = [("Signal", "100%", 100.0), ("Error", f"{error:.3g}%", min(error, 100))]
        return Fact(title, value, bars)
    full = 100 if main.figure.unit == "%" else 0
    return Fact(
        title, change or value, _bars(main.figure.text, main.float_value or 0, main.value, full)
    )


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
