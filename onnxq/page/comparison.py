"""The page that sets a quantized model beside the float one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from onnxq.page.content import Bar, Command, Page, Section, Table, Tile, Verdict
from onnxq.page.layers import bits_section, error_percent, error_section, layers_section
from onnxq.verify import figures
from onnxq.verify.baseline import BaselineChange
from onnxq.verify.compare import Comparison
from onnxq.verify.layers import LayerError


@dataclass(frozen=True)
class Findings:
    comparison: Comparison
    failures: Sequence[str]
    judged: bool  # whether there was any limit to miss
    notes: Sequence[str]
    layers: Sequence[LayerError]
    obstacle: str  # why the layers' errors are not known, if they are not
    float_layers: Mapping[str, str]  # each with the reason
    float_ops: Mapping[str, int] = field(default_factory=dict)
    sections: Sequence[Section] = ()  # the command's own, which come first
    learned: bool = False  # training moved the layers from float on purpose


def comparison_page(findings: Findings, model: Path | None, command: Command) -> Page:
    found, layers = findings.comparison, findings.layers
    bits = {la.name: (la.weight_bits, la.input_bits) for la in layers if la.found}
    rows = Table(figures.HEADERS, figures.comparison_rows(found), numeric=(1, 2))
    sections = [
        *findings.sections,
        error_section(layers, findings.obstacle, findings.learned),
        *([bits_section([layer.name for layer in layers], bits)] if bits else []),
        _float_section(found, findings.float_layers, findings.float_ops),
        Section("All figures", table=rows),
        *([layers_section(layers, findings.learned)] if layers else []),
    ]
    return Page(model, _verdict(findings), _tiles(found), sections, command)


def baseline_section(changes: Sequence[BaselineChange]) -> Section:
    worse = [index for index, change in enumerate(changes) if change.regressed]
    table = Table(figures.CHANGE_HEADERS, figures.change_rows(changes), (1, 2, 3), worse)
    return Section("Against the baseline", table=table)


def _verdict(findings: Findings) -> Verdict:
    summary = _headline(findings.comparison)
    summary = summary[0].upper() + summary[1:]
    if findings.failures:
        first, *others = findings.failures
        return Verdict("Failed", first, [*others, f"{summary}.", *findings.notes])
    if findings.judged:
        return Verdict("Passed", summary, ["Every limit was met.", *findings.notes])
    return Verdict("Measured", summary, [*findings.notes, "No accuracy limit was set."])


def _headline(found: Comparison) -> str:
    size, speed = _size_change(found), _speed_change(found)
    if found.metric is not None and found.float_metric is not None:
        return f"{size}, {speed}, your metric {found.metric - found.float_metric:+.4g}"
    if found.top1 is not None and found.float_top1 is not None:
        return f"{size}, {speed}, top-1 {found.top1 - found.float_top1:+.2f} points"
    if found.agreement is not None:
        return f"{size}, {speed}, {found.agreement:.1f}% top-1 agreement"
    weakest = found.measured("sqnr_db")
    return f"{size}, {speed}, {weakest.value:.1f} dB SQNR" if weakest else f"{size}, {speed}"


def _tiles(found: Comparison) -> list[Tile]:
    sizes = [(figures.size_text(n), n) for n in (found.float_bytes, found.bytes)]
    times = [(figures.time_text(s), s) for s in (found.float_seconds, found.seconds)]
    return [
        Tile("Size", _size_change(found), _pair(sizes)),
        Tile("Speed, on one thread", _speed_change(found), _pair(times)),
        *_accuracy_tiles(found),
    ]


def _float_section(
    found: Comparison, reasons: Mapping[str, str], ops: Mapping[str, int]
) -> Section:
    kernels = found.integer_kernels + found.float_kernels
    lead = (
        f"onnxruntime runs {found.float_kernels or 'none'} of the {kernels} convolutions and "
        "matrix products in float."
    )
    lead += f" Other ops in float: {figures.counts_text(ops)}." if ops else ""
    table = Table(("Layer", "Why"), list(reasons.items())) if reasons else None
    return Section("What stayed float", lead, table=table)


def _accuracy_tiles(found: Comparison) -> list[Tile]:
    if found.metric is not None and found.float_metric is not None:
        bars = _pair([(f"{score:.5g}", abs(score)) for score in (found.float_metric, found.metric)])
        return [Tile("Your metric", f"{found.metric - found.float_metric:+.4g}", bars)]
    if found.top1 is not None and found.float_top1 is not None:
        bars = _pair([(f"{share:.2f}%", share) for share in (found.float_top1, found.top1)])
        return [Tile("Top-1 accuracy", f"{found.top1 - found.float_top1:+.2f} points", bars, 100)]
    if found.agreement is not None:
        bars = _pair([(f"{share:.2f}%", share) for share in (100, found.agreement)])
        return [Tile("Top-1 agreement with float", f"{found.agreement:.2f}%", bars, 100)]
    if (weakest := found.measured("sqnr_db")) is None:
        return []
    sqnr = weakest.value
    bars = [
        Bar("Signal", "100%", 100),
        Bar("Error", f"{error_percent(sqnr):.3g}%", error_percent(sqnr)),
    ]
    return [Tile(weakest.title, figures.decibel_text(sqnr), bars)]


def _pair(values: Sequence[tuple[str, float]]) -> list[Bar]:
    return [Bar(label, *pair) for label, pair in zip(("Float", "Quantized"), values, strict=True)]


def _size_change(found: Comparison) -> str:
    return _times(found.float_bytes / found.bytes, "smaller", "larger", "the same size")


def _speed_change(found: Comparison) -> str:
    return _times(found.speedup, "faster", "slower", "the same speed")


def _times(ratio: float, above: str, below: str, same: str) -> str:
    factor = f"{max(ratio, 1 / ratio):.1f}"
    return same if factor == "1.0" else f"{factor}× {above if ratio > 1 else below}"
