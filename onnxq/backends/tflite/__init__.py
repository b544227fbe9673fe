"""The TFLite backend: int8 tensors of fixed shape, with their channels last."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.backends.integer.network import TracedModel
from onnxq.backends.tflite.flatbuffer import pack
from onnxq.backends.tflite.moves import only_rearranges
from onnxq.backends.tflite.reader import Layout
from onnxq.backends.tflite.source import Source
from onnxq.backends.tflite.writer import RULES, listed, refusal, valued_nodes, write_graph
from onnxq.errors import InputError
from onnxq.graph.interface import Feed, input_specs
from onnxq.graph.layers import find_layers
from onnxq.graph.ops import op_of
from onnxq.graph.program import Program
from onnxq.numerics.qparams import QParams
from onnxq.place import place
from onnxq.prepare.fuse import fuse_spelled_gelus, squares_as_products
from onnxq.spec.model import Encodings, Lowered, QuantizedModel
from onnxq.spec.targets import Scheme

_INPUT_TYPES = (np.float32, np.uint8, np.int8)


def write_tflite(
    model: QuantizedModel,
    scheme: Scheme,
    original: Program,
    metadata: Mapping[str, str],
    path: Path,
) -> None:
    feed = _one_sample(original)
    source = Source(model, scheme.target, TracedModel(model.lowered.graph, feed, None), feed)
    inputs, outputs, turned = write_graph(source, scheme.integer_io)
    entries = {entry.key: entry.value for entry in original.proto.metadata_props}
    entries |= {**metadata, **Layout(channels_last=turned).to_metadata()}
    path.write_bytes(pack(inputs, outputs, source.made, entries))


def check_tflite(graph: gs.Graph, scheme: Scheme, original: Program) -> None:
    """Refuse what cannot be written, by writing the graph once with made-up scales."""
    graph = graph.copy()
    for rewrite in (fuse_spelled_gelus, squares_as_products):  # as lowering will
        rewrite(graph)
    nodes = valued_nodes(graph)
    if unknown := [(node, "") for node in nodes if node.op not in RULES]:
        raise refusal(unknown)
    traced = TracedModel(graph, feed := _one_sample(original), None)
    shapes = {name: seen.shape for name, seen in traced.seen.items() if seen.dtype == np.float32}
    layers = [name for name, layer in find_layers(graph).items() if layer.weight_only is None]
    specs = {n: scheme.target.activations for n in layers if n not in scheme.float_nodes}
    placement = place(graph, specs, shapes, scheme)
    encodings = Encodings(dict.fromkeys(placement.quantizers, QParams(1.0)), {})
    model = QuantizedModel(Lowered(graph), placement, encodings)
    write_graph(Source(model, scheme.target, traced, feed), scheme.integer_io)
    typed = (n for n in nodes if not (only_rearranges(n) or op_of(n).copies or n.op == "ArgMax"))
    allowed = {*placement.reads, *scheme.float_nodes}
    if floats := [(n, "") for n in typed if n.name not in allowed]:
        raise InputError(
            f"The file would not be fully integer, since TFLite has no integer kernel for "
            f"{listed(floats)}. To run such nodes in float, name them with --keep-float."
        )


def _one_sample(original: Program) -> Feed:
    """For its shapes alone."""
    feed = {}
    for spec in input_specs(original.proto):
        if spec.dtype not in _INPUT_TYPES or spec.sequence:
            raise InputError(
                f"onnxq writes TFLite inputs of float32, uint8 or int8, and {spec.name!r} is not "
                "one. Export the model with such inputs, or choose another target."
            )
        if (ones := spec.ones()) is None:
            raise InputError(
                f"A TFLite file has fixed shapes, and the input {spec.name!r} has none. Give it "
                "with --input-shape, as the ONNX model takes it."
            )
        feed[spec.name] = ones
    return feed
