"""A comparison's figures as text, beside the float model's."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import median

from onnxq.verify.baseline import BaselineChange
from onnxq.verify.compare import Comparison
from onnxq.verify.fidelity import OutputScore
from onnxq.verify.layers import LayerError, noisiest, stands_out

HEADERS = ("", "Float", "Quantized", "")
CHANGE_HEADERS = ("", "Baseline", "Now", "Limit", "")
LAYER_HEADERS = ("Layer", "Op", "Weights", "Weight bits", "Input bits", "Own SQNR", "Total SQNR")


def size_text(count: int) -> str:
    return f"{count / 1e6:.2f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"


def counts_text(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} × {count}" for name, count in counts.items())


def comparison_rows(found: Comparison) -> list[tuple[str, str, str, str]]:
    kernels = f"{found.integer_kernels} integer, {found.float_kernels} float"
    rows = [
        (
            "Size",
            size_text(found.float_bytes),
            size_text(found.bytes),
            f"{found.bytes / found.float_bytes:.2f} of float",
        ),
        (
            "Time, one thread",
            time_text(found.float_seconds),
            time_text(found.seconds),
            f"speed-up {found.speedup:.2f}×",
        ),
        ("Kernels", "", kernels, ""),
        *(row for output in found.outputs for row in _output_rows(output)),
    ]
    if found.kl is not None:
        rows.append(("KL divergence", "", f"{found.kl:.3g}", ""))
    if found.agreement is not None:
        rows.append(("Top-1 agreement", "", f"{found.agreement:.2f}%", ""))
    if found.top1 is not None and found.float_top1 is not None:
        change = f"{found.top1 - found.float_top1:+.2f} points"
        rows.append(("Top-1", f"{found.float_top1:.2f}%", f"{found.top1:.2f}%", change))
    if found.metric is not None and found.float_metric is not None:
        change = f"{found.metric - found.float_metric:+.4g}"
        rows.append(("Your metric", f"{found.float_metric:.5g}", f"{found.metric:.5g}", change))
    return rows


def change_rows(changes: Sequence[BaselineChange]) -> list[tuple[str, ...]]:
    return [(c.figure, *c.texts(), "REGRESSED" if c.regressed else "ok") for c in changes]


def layer_rows(layers: Sequence[LayerError]) -> list[tuple[str, ...]]:
    return [(layer.name, layer.op, f"{layer.weights:,}", *_findings(layer)) for layer in layers]


def entry_text(layers: Sequence[LayerError]) -> str:
    """Where the error enters, in a sentence."""
    known = [layer.sqnr_db for layer in layers if layer.sqnr_db is not None]
    worst = noisiest(layers)
    named = ", ".join(f"{la.name!r} ({decibel_text(la.sqnr_db)})" for la in worst)
    clear = len(known) == 1 or stands_out(worst[0], layers)
    lead = "Most error enters at" if clear else "No layer stands out. The noisiest is"
    text = f"{lead} {named}. The median layer has {decibel_text(median(known))}."
    left = len(layers) - len(known)
    return f"{text} {left} of {len(layers)} layers could not be measured." if left else text


def samples_text(found: Comparison) -> str:
    labelled = "labelled " if found.top1 is not None else ""
    return f"Measured on onnxruntime, on {found.samples} {labelled}samples"


def bits_text(bits: float | None) -> str:
    return "float" if bits is None else f"{bits:.3g}"


def decibel_text(sqnr_db: float | None) -> str:
    return "-" if sqnr_db is None else f"{sqnr_db:.1f} dB"


def time_text(seconds: float) -> str:
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} µs"


def _output_rows(output: OutputScore) -> Iterator[tuple[str, str, str, str]]:
    remark = f"{output.reshaped:.0f}% of batches had another shape" if output.reshaped else ""
    if output.equal is not None:
        yield f"Equal values of {output.name}", "", f"{output.equal:.2f}%", remark
    else:
        yield f"SQNR of {output.name}", "", decibel_text(output.sqnr_db), remark
    if output.channel:
        weakest = decibel_text(output.channel.sqnr_db)
        yield f"Weakest channel of {output.name}", "", weakest, "about its mean"


def _findings(layer: LayerError) -> tuple[str, ...]:
    if not layer.found:
        return "not found", "-", "-", "-"
    read = "dynamic" if layer.integer and not layer.input_bits else bits_text(layer.input_bits)
    errors = map(decibel_text, (layer.sqnr_db, layer.accumulated_sqnr_db))
    return bits_text(layer.weight_bits), read, *errors
