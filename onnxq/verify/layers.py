"""Where a quantized model's error enters, with each layer's bits."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from statistics import median

import onnx_graphsurgeon as gs

from onnxq.data import Dataset
from onnxq.emit.reader import StoredLayer, read_layers
from onnxq.emit.records import IntegerIO
from onnxq.fit.samples import choose_batch_size, example_feed, float_shapes
from onnxq.graph.edit import reads
from onnxq.graph.interface import Shapes
from onnxq.graph.layers import Layer, find_layers
from onnxq.graph.load import load_graph
from onnxq.graph.program import Program
from onnxq.graph.walk import model_nodes
from onnxq.graph.watch import pinned_tensors
from onnxq.progress import announce
from onnxq.verify.counterparts import find_counterparts
from onnxq.verify.output_error import Noise
from onnxq.verify.own_noise import noise_by_layer
from onnxq.verify.taps import Taps

_VALUES = 2**26  # of all layers' results, over the samples that are used
_FEWEST_SAMPLES, _MOST_SAMPLES = 8, 64
_MOST_NAMED, _NEAR_DB = 3, 10.0
_STANDING_OUT_DB = 3.0  # twice the median layer's noise


@dataclass(frozen=True)
class LayerError:
    name: str
    op: str
    weights: int
    found: bool  # in the quantized file; if not, nothing more is known
    weight_bits: float | None = None  # None for float
    input_bits: int | None = None  # None for float, or for a grid that is chosen at run time
    integer: bool = False  # in its arithmetic
    sqnr_db: float | None = None  # against its own error alone
    accumulated_sqnr_db: float | None = None  # against all error up to here

    def to_json(self) -> dict[str, object]:
        return {k: round(v, 2) if isinstance(v, float) else v for k, v in asdict(self).items()}


def noisiest(layers: Sequence[LayerError]) -> list[LayerError]:
    """The layer with the most error of its own, and the few near it that stand out too."""
    measured = [(layer.sqnr_db, layer) for layer in layers if layer.sqnr_db is not None]
    ranked = sorted(measured, key=lambda pair: pair[0])[:_MOST_NAMED]
    near = [layer for sqnr, layer in ranked if sqnr <= ranked[0][0] + _NEAR_DB]
    return near[:1] + [layer for layer in near[1:] if stands_out(layer, layers)]


def stands_out(layer: LayerError, layers: Sequence[LayerError]) -> bool:
    """Whether it has clearly more error of its own than the median layer."""
    known = [other.sqnr_db for other in layers if other.sqnr_db is not None]
    return layer.sqnr_db is not None and layer.sqnr_db <= median(known) - _STANDING_OUT_DB


def layer_errors(graph: gs.Graph, quantized: Program, data: Dataset) -> tuple[LayerError, ...]:
    """Every layer of the prepared float `graph`, in the order that they run."""
    announce("Matching the layers")
    layers, written = find_layers(graph), load_graph(quantized)
    names = {node.name for node in model_nodes(quantized.proto)}
    stored = find_counterparts(layers, list(read_layers(written)), names)
    data = data.shuffled(0)
    example = example_feed(data)
    shapes = float_shapes(graph, example)
    nodes = {
        layer: stored[name].node
        for name, layer in layers.items()
        if name in stored and name == layer.node.name and layer.output.name in shapes
    }
    taps = Taps(written, IntegerIO.of(quantized.proto), nodes, shapes, example)
    tapped = [layers[name] for name in taps.layers]
    data = data.take(_sample_count(tapped, shapes))
    batch_size = choose_batch_size(graph, shapes, data)
    own, accumulated = noise_by_layer(graph, tapped, taps, data, batch_size)
    for name in _after_choices(graph, tapped):
        own.pop(name, None)
    return tuple(
        _row(layer, stored.get(name), own.get(name), accumulated.get(name))
        for name, layer in layers.items()
    )


def _sample_count(layers: list[Layer], shapes: Shapes) -> int:
    values = sum(math.prod(shapes[layer.output.name]) for layer in layers)
    return min(max(_VALUES // max(values, 1), _FEWEST_SAMPLES), _MOST_SAMPLES)


def _after_choices(graph: gs.Graph, layers: list[Layer]) -> Iterator[str]:
    """The layers that read random draws or discrete choices, which differ between the models."""
    unequal, names = {t.name for t in pinned_tensors(graph)}, {layer.name for layer in layers}
    for node in graph.nodes:
        if any(tensor.name in unequal for tensor in reads(node)):
            if node.name in names:
                yield node.name
            else:
                unequal.update(tensor.name for tensor in node.outputs)


def _row(
    layer: Layer, stored: StoredLayer | None, own: Noise | None, accumulated: Noise | None
) -> LayerError:
    if stored is None:
        return LayerError(layer.name, layer.op, layer.weight.size, False)
    return LayerError(
        layer.name,
        layer.op,
        layer.weight.size,
        True,
        stored.bits,
        stored.input.bits if stored.input else None,
        stored.integer,
        own.sqnr_db if own else None,
        accumulated.sqnr_db if accumulated else None,
    )
