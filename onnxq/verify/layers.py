"""Where a quantized model's error enters, with each layer's bits."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import median

import numpy as np
import onnx_graphsurgeon as gs
import scipy  # it loads scipy.optimize, which is slow to import, on first use

from onnxq.backends import ONNX, backend_of
from onnxq.backends.onnx import IntegerIO
from onnxq.backends.onnx.pairs import load_written
from onnxq.backends.onnx.reader import StoredLayer, read_layers
from onnxq.calibrate.samples import Samples, choose_batch_size, example_feed, float_shapes
from onnxq.data import Dataset
from onnxq.errors import InputError
from onnxq.graph.edit import downstream, reads
from onnxq.graph.interface import Array
from onnxq.graph.layers import Layer, find_layers
from onnxq.graph.outputs import pinned_tensors
from onnxq.graph.program import Program, model_nodes
from onnxq.graph.read import ModelSource, read_model
from onnxq.prepare import prepare
from onnxq.progress import announce
from onnxq.verify import TUNING
from onnxq.verify.own_noise import LayerRuns, quantized_results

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
    if backend_of(quantized) is not ONNX:
        only = "Layers are compared only in ONNX files, and in the report of `onnxq quantize`."
        return Attribution((), only)
    try:
        graph = reference if isinstance(reference, gs.Graph) else prepare(read_model(reference))
        found = Attribution(tuple(_layer_errors(graph, read_model(quantized), data.shuffled(0))))
    except InputError as error:
        return Attribution((), f"The layers cannot be compared. {error}")
    unmatched = "No layer of the float model was found in the quantized one, in float or QDQ form."
    return found if found.noisiest else Attribution(found.layers, unmatched)


def _layer_errors(graph: gs.Graph, quantized: Program, data: Dataset) -> Iterator[LayerError]:
    announce("Matching the layers")
    layers, written = find_layers(graph), load_written(quantized)
    names = {node.name for node in model_nodes(quantized.proto)}
    stored = _find_counterparts(layers, list(read_layers(written)), names)
    example = example_feed(data)
    shapes = float_shapes(graph, example)
    nodes = {
        layer: stored[name].node
        for name, layer in layers.items()
        if name in stored and name == layer.node.name and layer.output.name in shapes
    }
    values = sum(math.prod(shapes[layer.output.name]) for layer in nodes)
    count = max(TUNING.layer_values // max(values, 1), TUNING.fewest_layer_samples)
    data = data.take(min(count, TUNING.most_layer_samples))
    samples = Samples.read(graph, shapes, data, choose_batch_size(graph, shapes, data), 0)
    ports = IntegerIO.of(quantized.proto)
    results = quantized_results(written, ports, nodes, shapes, example, samples)
    tapped = {layer.output.name: layer for layer in nodes if layer.output.name in results}
    sqnrs = LayerRuns(graph, samples, tapped, results).sqnrs()
    # Random draws and discrete choices differ between the models, which is no layer's own error.
    unequal = downstream(graph, pinned_tensors(graph), [layer.name for layer in tapped.values()])
    for name, layer in layers.items():
        row = LayerError(name, layer.op, layer.weight.size, name in stored)
        if entry := stored.get(name):
            input_bits = entry.input.spec.bits if entry.input else None
            row = replace(row, weight_bits=entry.bits, input_bits=input_bits, integer=entry.integer)
        own, total = sqnrs.get(layer, (None, None))
        reads_unequal = any(tensor.name in unequal for tensor in reads(layer.node))
        yield replace(row, sqnr_db=None if reads_unequal else own, accumulated_sqnr_db=total)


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
    wanted = [layer for name, layer in layers.items() if name not in found]
    return found | _by_weights(wanted, [entry for left in by_name.values() for entry in left])


def _by_weights(layers: list[Layer], stored: list[StoredLayer]) -> dict[str, StoredLayer]:
    """The best pairing as a whole, so that a layer with wrong weights gets what is left over."""
    likeness = np.full((len(layers), len(stored)), -1.0)
    corners = [  # a MatMul that became a Gemm may hold its weight transposed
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
    pairs = zip(*scipy.optimize.linear_sum_assignment(likeness, maximize=True), strict=True)
    return {layers[row].name: stored[column] for row, column in pairs if likeness[row, column] >= 0}


def _corner(values: Array) -> Array:
    rows = values.reshape(len(np.atleast_1d(values)), -1)[:_ROWS, :_COLUMNS].astype(np.float32)
    centred = rows - rows.mean(axis=1, keepdims=True)
    return np.nan_to_num(centred / (np.linalg.norm(centred, axis=1, keepdims=True) + 1e-30))
