"""Where a quantized model's error enters, with each layer's bits."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from statistics import median

import numpy as np
import onnx_graphsurgeon as gs
from scipy.optimize import linear_sum_assignment

from onnxq.backends.onnx import IntegerIO
from onnxq.backends.onnx.reader import StoredLayer, read_layers
from onnxq.calibrate.samples import choose_batch_size, example_feed, float_shapes
from onnxq.data import Dataset
from onnxq.errors import InputError
from onnxq.graph.edit import reads
from onnxq.graph.interface import Array, Shapes
from onnxq.graph.layers import Layer, find_layers
from onnxq.graph.load import load_graph
from onnxq.graph.outputs import pinned_tensors
from onnxq.graph.program import Program, model_nodes
from onnxq.graph.read import ModelSource, read_model
from onnxq.prepare import prepare
from onnxq.progress import announce
from onnxq.verify import TUNING
from onnxq.verify.output_error import Noise
from onnxq.verify.own_noise import Taps, noise_by_layer

_ROWS, _COLUMNS = 32, 256  # a corner of a weight is enough to know it by
_MOST_NAMED, _NEAR_DB = 3, 10.0
_STANDING_OUT_DB = 3.0  # twice the median layer's noise


@dataclass(frozen=True)
class LayerError:
    name: str
    op: str
    weights: int
    found: bool  # in the quantized file; if not, nothing more is known
    weight_bits: float | None = None  # None for float
    input_bits: int | None = None  # None for float, or for a scale that is chosen at run time
    integer: bool = False  # in its arithmetic
    sqnr_db: float | None = None  # against its own error alone
    accumulated_sqnr_db: float | None = None  # against all error up to here


@dataclass(frozen=True)
class Attribution:
    """Where the error enters."""

    layers: tuple[LayerError, ...] = ()
    obstacle: str = ""  # why no layer's error could be measured

    @cached_property
    def noisiest(self) -> list[LayerError]:
        """The layer with the most error of its own, and the few near it that stand out too."""
        measured = [(layer.sqnr_db, layer) for layer in self.layers if layer.sqnr_db is not None]
        ranked = sorted(measured, key=lambda pair: pair[0])[:_MOST_NAMED]
        near = [layer for sqnr, layer in ranked if sqnr <= ranked[0][0] + _NEAR_DB]
        return near[:1] + [layer for layer in near[1:] if self.stands_out(layer)]

    def stands_out(self, layer: LayerError) -> bool:
        """Whether it has clearly more error of its own than the median layer."""
        known = [other.sqnr_db for other in self.layers if other.sqnr_db is not None]
        return layer.sqnr_db is not None and layer.sqnr_db <= median(known) - _STANDING_OUT_DB


def attribute_errors(
    reference: ModelSource | gs.Graph, quantized: ModelSource, data: Dataset
) -> Attribution:
    """Every layer of the float model, or of its prepared graph, in the order that they run."""
    try:
        graph = reference if isinstance(reference, gs.Graph) else prepare(read_model(reference))
        found = Attribution(_layer_errors(graph, read_model(quantized), data))
    except InputError as error:
        return Attribution((), f"The layers cannot be compared. {error}")
    unmatched = "No layer of the float model was found in the quantized one, in float or QDQ form."
    return found if found.noisiest else Attribution(found.layers, unmatched)


def _layer_errors(graph: gs.Graph, quantized: Program, data: Dataset) -> tuple[LayerError, ...]:
    announce("Matching the layers")
    layers, written = find_layers(graph), load_graph(quantized)
    names = {node.name for node in model_nodes(quantized.proto)}
    stored = _find_counterparts(layers, list(read_layers(written)), names)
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
    return min(
        max(TUNING.layer_values // max(values, 1), TUNING.fewest_layer_samples),
        TUNING.most_layer_samples,
    )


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
        stored.input.spec.bits if stored.input else None,
        stored.integer,
        own.sqnr_db if own else None,
        accumulated.sqnr_db if accumulated else None,
    )


def _find_counterparts(
    layers: Mapping[str, Layer], stored: Sequence[StoredLayer], written_names: Set[str]
) -> dict[str, StoredLayer]:
    """By node name, and else by the likeness of the weights.

    `written_names` are the names that stand in the file. Those that loading made up depend on the
    order of the nodes, which tools change.
    """
    by_name: dict[str, list[StoredLayer]] = defaultdict(list)
    for entry in stored:
        by_name[entry.node.name].append(entry)
    found = {}
    for name, layer in layers.items():
        if layer.node.name in written_names and by_name[layer.node.name]:
            found[name] = by_name[layer.node.name].pop(0)

    # Sorted, since a MatMul that became a Gemm may hold its weight transposed.
    wanted: dict[tuple[int, ...], list[Layer]] = defaultdict(list)
    offered: dict[tuple[int, ...], list[StoredLayer]] = defaultdict(list)
    for layer in (layer for name, layer in layers.items() if name not in found):
        wanted[tuple(sorted(layer.weight.shape))].append(layer)
    for entry in (entry for entries in by_name.values() for entry in entries):
        offered[tuple(sorted(entry.values.shape))].append(entry)
    for sizes in wanted.keys() & offered.keys():
        found |= _by_weights(wanted[sizes], offered[sizes])
    return found


def _by_weights(layers: list[Layer], stored: list[StoredLayer]) -> dict[str, StoredLayer]:
    """The best pairing as a whole, so that a layer with wrong weights gets what is left over."""
    likeness = np.full((len(layers), len(stored)), -1.0)
    corners = [
        (index, values.shape, _corner(values))
        for index, entry in enumerate(stored)
        for values in ([entry.values, entry.values.T] if entry.values.ndim == 2 else [entry.values])
    ]
    for row, layer in enumerate(layers):
        own = _corner(layer.weight)
        for column, shape, corner in corners:
            if shape == layer.weight.shape:
                # Each row's correlation, less its sign: a BatchNorm can scale a row by any number.
                score = np.abs(np.sum(own * corner, axis=1)).mean()
                likeness[row, column] = max(likeness[row, column], score)
    pairs = zip(*linear_sum_assignment(likeness, maximize=True), strict=True)
    return {layers[row].name: stored[column] for row, column in pairs if likeness[row, column] >= 0}


def _corner(values: Array) -> Array:
    rows = values.reshape(len(np.atleast_1d(values)), -1)[:_ROWS, :_COLUMNS].astype(np.float32)
    centred = rows - rows.mean(axis=1, keepdims=True)
    return np.nan_to_num(centred / (np.linalg.norm(centred, axis=1, keepdims=True) + 1e-30))
