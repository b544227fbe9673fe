"""The ONNX backend: standard QuantizeLinear and DequantizeLinear nodes. It makes no decisions."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from onnxq.backends.onnx.records import IntegerIO, ShortBiases, expose_quantized
from onnxq.backends.onnx.writer import emit
from onnxq.graph.interface import Feed
from onnxq.graph.program import Program
from onnxq.graph.save import save_model
from onnxq.runtime.session import Session
from onnxq.spec.model import QuantizedModel
from onnxq.spec.targets import Scheme


def write_onnx(
    model: QuantizedModel,
    scheme: Scheme,
    original: Program,
    metadata: Mapping[str, str],
    path: Path,
) -> None:
    layers = model.encodings.layers
    scales = {name: e.short_bias_scale for name, e in layers.items() if e.short_bias_scale}
    builder, metadata = emit(model, scheme), dict(metadata)
    if scheme.bias_bits and scales:
        metadata |= ShortBiases(bits=scheme.bias_bits, steps=scales).to_metadata()
    if scheme.integer_io:
        original, ports = expose_quantized(builder, original)
        metadata |= ports.to_metadata()
    save_model(builder, original, path, metadata)


def load_onnx(model: Program | Path) -> Callable[[Feed], dict[str, Any]]:
    """The model as a function of float feeds, even if its inputs and outputs are integers."""
    session = Session(model, arena=True)
    ports = IntegerIO.read(session.metadata) or IntegerIO()
    return lambda feed: ports.decode(session.run(ports.encode(feed)))
