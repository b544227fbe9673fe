"""A graph's outputs: which tensors to watch, the parts that they join, and what they hold."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import islice

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from scipy.special import logsumexp

from onnxq.graph.builder import Builder
from onnxq.graph.edit import (
    constants,
    downstream,
    nodes_after,
    nodes_inside,
    producer,
    readers,
    variables,
)
from onnxq.graph.interface import Array, Shapes
from onnxq.graph.layers import all_layers_of, layers_of
from onnxq.graph.ops import Kernel, op_of

# Probabilities are divided by and their logarithm is taken, so smaller ones count as this.
LEAST_PROBABILITY = 1e-12
MASKED_LOGIT = -9000.0  # masks are written as -10000, or lower
# No trained classifier's logits lie further apart: such values are sizes, positions or prices.
_WIDEST_LOGITS = 100.0
# The deviation of the rows' means, over that within the rows. Softmax ignores the mean, so training
# gives it no reason to move: classifiers stay under 1, and under 2 on their worst four rows.
_MOST_SHARED = 3.0
_FEWEST_ROWS = 8  # to tell how the columns differ
_LIKE_DEVIATION = 20.0  # the classes' deviations lie within this factor; a table's units do not
# A trained classifier's winner is this many times further from the mean than its loser.
_STANDING_OUT, _FEWEST_TO_STAND_OUT = 1.5, 16
_LARGEST_BESIDE_MASKS = 1000.0
_FEWEST_TOKENS = 32
MOST_PARTS = 16  # more are the steps of a sequence, not different things
_MOST_JOINS = 64


def pinned_tensors(graph: gs.Graph) -> list[gs.Tensor]:
    """Random draws, and discrete choices that quantization can flip.

    Both models are given the float model's. Otherwise a box in another place, or other noise,
    would look like an error.
    """
    floats = {t.name for t in graph.outputs if getattr(t.dtype, "kind", "") == "f"}
    read = (n for n in _deciders(graph) if any(t.outputs or t.name in floats for t in n.outputs))
    return [tensor for node in read for tensor in variables(node.outputs)]


def watched_tensors(
    graph: gs.Graph, shapes: Shapes, ignored: Collection[str] = ()
) -> list[gs.Tensor]:
    """The float outputs, and the last float tensors before every other output and every choice."""
    deciders = {node.name: node for node in _deciders(graph)}
    disturbed = _after_layers(graph, stops=set(deciders))
    waiting = [tensor for tensor in graph.outputs if tensor.name not in ignored]
    waiting += [tensor for node in deciders.values() for tensor in node.inputs]
    found: dict[str, gs.Tensor] = {}
    for tensor in waiting:
        if tensor.name in disturbed and tensor.name not in found:
            found[tensor.name] = tensor
            if tensor.name not in shapes and (maker := producer(tensor)) is not None:
                waiting += variables(maker.inputs)
    return [tensor for name, tensor in found.items() if name in shapes]


def _deciders(graph: gs.Graph) -> list[gs.Node]:
    disturbed = _after_layers(graph, stops=set())
    later = {node.name for node in graph.nodes if any(t.name in disturbed for t in node.inputs)}
    return [n for n in graph.nodes if op_of(n).random or (n.name in later and _chooses(n))]


def _chooses(node: gs.Node) -> bool:
    if (op := op_of(node)).chooses or not op.discrete:
        return op.chooses
    before, after = (getattr(t.dtype, "kind", "f") for t in (node.inputs[0], node.outputs[0]))
    if op.copies:
        return before not in "iu" and after in "iu"
    # A threshold on the model's scores. Before a layer, it is only part of an activation.
    return before == "f" and not any(map(_has_layer, nodes_after(node)))


def _has_layer(node: gs.Node) -> bool:
    return any(map(all_layers_of, [node, *nodes_inside(node)]))


def _after_layers(graph: gs.Graph, stops: set[str]) -> set[str]:
    """The tensors whose values depend on a layer, other than through the nodes in `stops`."""
    layers = (node for node in graph.nodes if node.name not in stops and _has_layer(node))
    return downstream(graph, (t for node in layers for t in variables(node.outputs)), stops)


@dataclass(frozen=True)
class OutputEnding:
    """What the graph tells about an output."""

    names: tuple[str, ...] = ()  # its own, and those of its copies in another type
    widths: frozenset[tuple[int, int]] = frozenset()  # each last layer's channels, and their axis
    joined: bool = False  # a Concat lies after those layers
    squashed: bool = False  # and a function whose results run from 0 to 1
    linear: bool = False  # nothing does but sums and moves
    picked_from: int | None = None  # the axis along which a node picks a class from it
    vocabulary: int = 0  # the rows of the longest embedding table before it


def ending_of(tensor: gs.Tensor) -> OutputEnding:
    def stops(node: gs.Node) -> bool:
        return op_of(node).shape_only or bool(layers_of(node))

    near = _nodes_before(tensor, stops)
    layers = [layer for node in near if op_of(node).product for layer in layers_of(node)]
    ops = {node.op: op_of(node) for node in near if not stops(node)}
    curved = {name for name, op in ops.items() if not (op.kernel is Kernel.MOVES or op.copies)}
    copies = [node.outputs[0].name for node in readers(tensor) if op_of(node).copies]
    pickers = (node for node in readers(tensor) if op_of(node).softmax or node.op == "ArgMax")
    axes = (node.attrs.get("axis", 0 if node.op == "ArgMax" else -1) for node in pickers)
    # A pixel shuffle turns channels into positions.
    pixels = math.prod(node.attrs["blocksize"] ** 2 for node in near if node.op == "DepthToSpace")
    lookups = (node for node in _nodes_before(tensor, lambda _: False) if op_of(node).lookup)
    tables = [values for node in lookups for values in constants(node.inputs[:1])]
    return OutputEnding(
        (tensor.name, *copies),
        frozenset((layer.channels // pixels, layer.channel_axis) for layer in layers),
        "Concat" in ops,
        any(op.squashes for op in ops.values()),
        bool(layers) and curved <= {"Add", "GlobalAveragePool"},
        next(axes, None),
        # A square table's rows cannot be told from its features.
        max((len(t) for t in tables if t.ndim == 2 and t.shape[0] != t.shape[1]), default=0),
    )


def _nodes_before(tensor: gs.Tensor, stops: Callable[[gs.Node], bool]) -> list[gs.Node]:
    """The nodes that lead to the tensor, up to and with those that stop the search."""
    found, waiting = dict[str, gs.Node](), [tensor]
    for reached in waiting:
        if (node := producer(reached)) is not None and node.name not in found:
            found[node.name] = node
            waiting += [] if stops(node) else variables(node.inputs)
    return list(found.values())


def mark_parts(builder: Builder, graph: gs.Graph) -> dict[str, str]:
    """Add nodes that put part numbers through the same Concats and moves as each output.

    Returns, by output, the tensor of its shape that holds each value's part.
    """
    marked = {}
    for output in graph.outputs:
        tree = list(islice(_tree(output), _MOST_JOINS))
        sources = list(dict.fromkeys(tensor.name for tensor in tree if not _joined(tensor)))
        if len(tree) < _MOST_JOINS and 1 < len(sources) <= MOST_PARTS:
            marked[output.name] = _numbered(builder, output, sources)
    return marked


def _joined(tensor: gs.Tensor) -> list[gs.Tensor]:
    """The tensors that this one only rearranges."""
    node = producer(tensor)
    if node is None or len(node.outputs) > 1:
        return []
    if node.op == "Concat":
        return list(node.inputs)
    moves = op_of(node).kernel is Kernel.MOVES and not op_of(node).homogeneous
    return node.inputs[:1] if moves or op_of(node).copies else []


def _tree(tensor: gs.Tensor) -> Iterator[gs.Tensor]:
    yield tensor
    for part in _joined(tensor):
        yield from _tree(part)


def _numbered(builder: Builder, tensor: gs.Tensor, sources: list[str]) -> str:
    if tensor.name in sources:
        number = onnx.numpy_helper.from_array(np.array([sources.index(tensor.name)], np.int32))
        return builder.op("ConstantOfShape", builder.op("Shape", builder.use(tensor)), value=number)
    (node,) = tensor.inputs
    numbers = [_numbered(builder, part, sources) for part in _joined(tensor)]
    if node.op == "Cast":
        return numbers[0]
    others = [builder.use(other) for other in node.inputs[len(numbers) :]]
    return builder.op(node.op, *numbers, *others, **node.attrs)


class OutputKind(Enum):
    LOGITS = auto()
    PROBABILITIES = auto()
    OTHER = auto()


@dataclass(frozen=True)
class OutputSpec:
    kind: OutputKind = OutputKind.OTHER  # classes only where something shows that they are
    axes: tuple[int, ...] = ()  # of the channels or classes, from the end; none for one channel
    scores: bool = False  # its channels that lie from 0 to 1 are in one unit
    may_be_classes: bool = False  # enough to report a top choice, though not to rely on it
    masked: bool = False  # its values under MASKED_LOGIT stand for positions that do not count
    may_be_multilabel: bool = False  # only its name says logits, which may be those of sigmoids
    tokens: bool = False  # a decoder's logits, with a row for each token

    @property
    def is_classes(self) -> bool:
        return self.kind is not OutputKind.OTHER

    def rows(self, values: Array) -> Array:
        """[positions, channels]."""
        moved = self._channels_last(values)
        return moved.reshape(-1, math.prod(moved.shape[moved.ndim - len(self.axes) :]))

    def from_rows(self, rows: Array, like: Array) -> Array:
        moved = rows.reshape(self._channels_last(like).shape)
        return np.moveaxis(moved, range(-len(self.axes), 0), self.axes).reshape(like.shape)

    def _channels_last(self, values: Array) -> Array:
        """With the first axis again, which a Squeeze takes from a batch of one."""
        padded = values.reshape((1,) * (-min(self.axes, default=0) - values.ndim) + values.shape)
        return np.moveaxis(padded, self.axes, range(-len(self.axes), 0))


TOKEN_LOGITS = OutputSpec(OutputKind.LOGITS, (-1,), may_be_classes=True, tokens=True)


def output_spec(ending: OutputEnding, batches: Sequence[Array], told: str = "auto") -> OutputSpec:
    """From the graph and some of the float model's batches. `told` is the user's word on it."""
    batches = [batch for batch in batches if batch.size]
    if not batches or batches[0].dtype.kind != "f":
        return OutputSpec()
    wide = _steady_axes(batches)
    plain = OutputSpec(OutputKind.OTHER, _channel_axes(ending, batches[0], wide), ending.squashed)
    plain = replace(plain, masked=_has_masks(plain, batches))
    if told == "values":
        return plain
    for axis in sorted(wide, key=lambda axis: axis not in plain.axes):
        rows = _rows(OutputSpec(axes=(axis,)), batches)
        if are_probabilities(rows):
            return OutputSpec(OutputKind.PROBABILITIES, (axis,), may_be_classes=True)
        if rows.max() <= 1e-3 and np.allclose(logsumexp(rows, -1), 0, atol=2e-3):
            return OutputSpec(OutputKind.LOGITS, (axis,), may_be_classes=True)
    # A score for each token that the model reads, however far all of them are shifted.
    tokens = -1 in wide and batches[0].shape[-1] == ending.vocabulary >= _FEWEST_TOKENS
    if tokens and batches[0].min() < 0:
        return OutputSpec(OutputKind.LOGITS, (-1,), may_be_classes=True)
    rank = batches[0].ndim
    picked = None if ending.picked_from is None else ending.picked_from % max(rank, 1) - rank
    axes = (picked,) if picked in wide and picked is not None else plain.axes[-1:]
    if told == "classes":
        axes = axes or tuple(wide[-1:])
    logits = OutputSpec(OutputKind.LOGITS, axes, may_be_classes=True)
    if not axes or told == "classes" or picked in wide:
        return logits if axes else plain
    rows = _rows(logits, batches)
    if len(plain.axes) > 1 or not _compete(rows):
        return plain
    if ending.linear and axes == (-1,) and _winners_stand_out(rows):
        return logits
    if any("logit" in name.lower() for name in ending.names):
        return replace(logits, may_be_multilabel=True)
    return replace(plain, may_be_classes=len(wide) == 1)


def _steady_axes(batches: Sequence[Array]) -> list[int]:
    """From the end: those after the first that are longer than 1, and the same in every batch."""
    first = max(batches, key=np.ndim)
    return [
        axis
        for axis in range(min(1 - first.ndim, -1), 0)
        if all(b.ndim >= -axis and b.shape[axis] == first.shape[axis] > 1 for b in batches)
    ]


def _channel_axes(ending: OutputEnding, values: Array, wide: list[int]) -> tuple[int, ...]:
    """Those that the last layers' channels became. Positions, as of pixels, are no channels."""
    widths = {width for width, _ in ending.widths}
    own = {(width, axis if axis < 0 else axis - values.ndim) for width, axis in ending.widths}
    exact = [axis for axis in wide if (values.shape[axis], axis) in own]
    if matching := exact or [axis for axis in wide if values.shape[axis] in widths]:
        return (matching[-1],)
    if values.ndim < 2 or (widths == {1} and not ending.joined):
        return ()
    for start in range(len(wide)):
        if math.prod(values.shape[axis] for axis in wide[start:]) in widths:
            return tuple(wide[start:])
    if values.ndim > 3 and values.shape[1] == 1 and not ending.joined:
        return ()
    return (min(wide, key=lambda axis: values.shape[axis]),) if wide else ()


def _rows(spec: OutputSpec, batches: Sequence[Array]) -> Array:
    return np.concatenate([spec.rows(batch) for batch in batches])


def _has_masks(spec: OutputSpec, batches: Sequence[Array]) -> bool:
    """Whether a channel has values far under its others, with none in between."""
    if all(batch.min() > MASKED_LOGIT for batch in batches):
        return False
    rows = _rows(spec, batches)
    low = rows <= MASKED_LOGIT
    mixed = low.any(0) & ~low.all(0)
    return bool(mixed.any() and np.abs(rows[~low]).max() < _LARGEST_BESIDE_MASKS)


def _compete(rows: Array) -> bool:
    """Whether the columns are in one unit, and more than one of them ever wins."""
    if len(rows) < _FEWEST_ROWS:
        return True
    deviations = rows[:, (rows > MASKED_LOGIT).all(0)].std(0)
    low, high = np.quantile(deviations if deviations.size else 1, [0.02, 0.98], method="nearest")
    return bool(high <= _LIKE_DEVIATION * low and np.ptp(rows.argmax(1)) > 0)


def _winners_stand_out(rows: Array) -> bool:
    if min(rows.shape[1], 2 * len(rows)) < _FEWEST_TO_STAND_OUT or not are_logits(rows):
        return False
    centred = rows - rows.mean(0)
    centred -= centred.mean(1, keepdims=True)
    return bool(np.median(centred.max(1) + _STANDING_OUT * centred.min(1)) > 0)


def are_probabilities(values: Array) -> bool:
    """Of classes along the last axis."""
    if not values.size or values.shape[-1] < 2 or values.min() < 0:
        return False
    return np.allclose(values.sum(axis=-1, dtype=np.float64), 1, atol=1e-3)


def are_logits(rows: Array) -> bool:
    """Whether [samples, classes] may be, going by the values alone."""
    if not np.isfinite(rows := rows.astype(np.float64)).all():
        return False
    scores = rows.min() >= 0 and rows.max() <= 1
    embeddings = np.allclose(np.linalg.norm(rows, axis=1), 1, atol=1e-3)
    wide = np.ptp(rows, axis=1).max() > _WIDEST_LOGITS
    move_together = rows.mean(axis=1).var() > _MOST_SHARED**2 * rows.var(axis=1).mean()
    return not (scores or embeddings or wide or move_together)
