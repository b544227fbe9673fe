"""Sensitivity: how much noise at an activation, or a change of weights, reaches the outputs.

The outputs get a random probe, whose gradient g is taken at each tensor. A change d then costs the
mean of (g·d)²: the noise that it adds to the outputs, relative to their power, which for a
classifier is twice the KL divergence. For independent errors only the mean of g² counts, and that
is the Fisher diagonal.

A tensor is blocked where an op with no gradient rule lies between it and the outputs. The fallback
is to change each blocked tensor in turn, run the model, and measure what the outputs do.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.calibrate.outputs import watch_outputs
from onnxq.calibrate.probed import Probed, Tensors
from onnxq.calibrate.samples import Samples
from onnxq.calibrate.tuning import TUNING
from onnxq.graph.builder import Builder, tensor_info
from onnxq.graph.edit import Editor, producer, readers
from onnxq.graph.interface import Array
from onnxq.graph.layers import Layer, layers_of
from onnxq.numerics.ranges import Histogram
from onnxq.progress import track
from onnxq.runtime.session import Session

MEASURING = "Measuring each layer's error"
_TINY = 1e-30


class Nudged:
    """The float model with more inputs, which rest at given values until they are changed.

    An input that rests at a scalar takes changes of any shape.
    """

    def __init__(
        self, builder: Builder, samples: Samples, resting: Tensors, also: Iterable[str] = ()
    ) -> None:
        inputs = [tensor_info(name, v.dtype, v.shape or None) for name, v in resting.items()]
        outputs = list(dict.fromkeys([*samples.watched, *also]))
        program = builder.finish([*samples.declared, *inputs], outputs)
        self._session, self._samples, self._resting = Session(program), samples, resting
        # From this session: another's rounding of floats would pass for an effect.
        self.still = [self._run(batch, {}, outputs) for batch in range(samples.batches)]

    @classmethod
    def at(cls, constants: Iterable[gs.Tensor], graph: gs.Graph, samples: Samples) -> "Nudged":
        return cls(Builder.holding(graph), samples, {t.name: t.values for t in constants})

    def moved(self, batch: int, changes: Mapping[str, Array]) -> Tensors:
        """What adding `changes` does to each watched tensor that keeps its shape."""
        changed = {name: np.asarray(self._resting[name] + by) for name, by in changes.items()}
        still, got = self.still[batch], self._run(batch, changed, self._samples.watched)
        return {n: got[n] - still[n] for n in got if got[n].shape == still[n].shape}

    def _run(self, batch: int, changed: Tensors, outputs: list[str]) -> Tensors:
        got = self._session.run(self._samples.feed(batch) | self._resting | changed, outputs)
        return {name: np.nan_to_num(values, posinf=0, neginf=0) for name, values in got.items()}


@dataclass(frozen=True)
class Fisher:
    of: Tensors  # one per channel, shaped to broadcast against the tensor
    blocked: dict[str, str]  # tensors with no gradient, and the op in the way


def gradient_fisher(graph: gs.Graph, tensors: Sequence[gs.Tensor], samples: Samples) -> Fisher:
    by_name = {tensor.name: tensor for tensor in tensors}
    if not tensors:
        return Fisher({}, {})
    model, seen = Probed(graph, affordable(samples), list(by_name)), dict[str, list[Array]]()
    for run in model.runs("Taking gradients"):
        for name, gradient in run.gradients.items():
            if gradient.size:
                seen.setdefault(name, []).append(_mean_square(gradient, by_name[name]))
    for name, values in seen.items():  # an axis whose size changes by batch holds no channels
        if len({value.shape for value in values}) > 1:
            seen[name] = [value.mean(keepdims=True) for value in values]
    means = {name: np.mean(values, axis=0) for name, values in seen.items()}
    usable = {name: mean for name, mean in means.items() if np.isfinite(mean).all() and mean.any()}
    return Fisher(usable, model.blocked)


def measured_fisher(
    graph: gs.Graph, tensors: Sequence[gs.Tensor], samples: Samples
) -> dict[str, float]:
    """The fallback for activations: one value for each tensor, from rounding it."""
    samples = samples.first(TUNING.measured_activation_samples)
    if not tensors or not (outputs := watch_outputs(graph, samples)):
        return {}
    builder, added = _with_added_inputs(graph, tensors)
    resting = dict.fromkeys(added.values(), np.zeros((), np.float32))
    model, fisher = Nudged(builder, samples, resting, also=added), {}
    for name in track(list(added), MEASURING):
        noise = injected = 0.0
        for batch, still in enumerate(model.still):
            error = _rounding_error(still[name])
            injected += float(np.vdot(error, error))
            moved = model.moved(batch, {added[name]: error})
            noise += sum(outputs[output].noise(batch, by) for output, by in moved.items())
        fisher[name] = noise / injected if injected > _TINY else 0.0
    return fisher


def _rounding_error(values: Array) -> Array:
    rms = np.linalg.norm(values) / np.sqrt(max(values.size, 1))
    scale = np.float32(rms / TUNING.measured_levels + _TINY)
    return np.rint(values / scale) * scale - values


def _with_added_inputs(
    graph: gs.Graph, tensors: Sequence[gs.Tensor]
) -> tuple[Builder, dict[str, str]]:
    """The graph with an input that is added to each tensor, and the names of those inputs."""
    builder = Builder.beside(graph)
    added = {tensor.name: builder.names.fresh("added") for tensor in tensors}
    fed = [tensor.name for tensor in graph.inputs if tensor.name in added]
    renamed = {name: builder.op("Add", name, added[name]) for name in fed}
    for node in graph.nodes:
        results = [builder.names.fresh("v") if t.name in added else t.name for t in node.outputs]
        builder.copy(node, [renamed.get(t.name) or builder.use(t) for t in node.inputs], results)
        for tensor, clean in zip(node.outputs, results, strict=True):
            if tensor.name in added:
                builder.op("Add", clean, added[tensor.name], out=tensor.name)
    return builder, added


def sensitive_histograms(
    graph: gs.Graph, tensors: Sequence[gs.Tensor], samples: Samples
) -> tuple[dict[str, Histogram], dict[str, str]]:
    """Histograms per batch in which each value counts by its own gradient, and what is blocked."""
    parts: dict[str, list[Histogram]] = {tensor.name: [] for tensor in tensors}
    model = Probed(graph, samples, list(parts), {name: name for name in parts})
    blocked, quota = model.blocked, samples.histogram_quota
    for run in model.runs("Weighing inputs"):
        for name, value in run.values.items():
            gradient = run.gradients.get(name, 0)
            squares = None if name in blocked else np.square(gradient, dtype=float)
            parts[name].append(Histogram.sampled(value, quota, run.rng, squares))
    measured = measured_fisher(graph, [t for t in tensors if t.name in blocked], samples)
    factors = {name: measured.get(name, 1) / samples.batches for name in parts}
    return {name: Histogram.joined(own, factors[name]) for name, own in parts.items()}, blocked


@dataclass(frozen=True)
class Trial:
    """One rounding of some of a layer's channels."""

    quantized: Array  # [groups, tried channels, columns]
    scales: Array  # [groups, tried channels, 1]
    shift: Array | None  # what is added to each bias, like `scales`; None where it is not corrected


@dataclass(frozen=True)
class LayerTrials:
    layer: Layer
    tried: Array  # channels within each group, evenly spread over `ranking` if there is one
    trials: list[Trial]
    ranking: Array | None = None  # a large layer's channels, the most sensitive first

    @property
    def stands_for(self) -> float:
        """How many channels each tried one stands for."""
        return self.layer.channels / self.layer.groups / len(self.tried)

    @property
    def constants(self) -> list[gs.Tensor]:
        """The weight, and the bias where the trials move it."""
        bias = [] if self.trials[0].shift is None else [self.layer.node.inputs[2]]
        return [self.layer.weight_tensor, *bias]

    def _tried_rows(self, like_weight: Array) -> Array:
        """Picked before they are laid out as rows, which copies them."""
        shape, order = self.layer.layout
        picked = like_weight.reshape(shape).transpose(order)[:, self.tried]
        return picked.reshape(*picked.shape[:2], -1)

    def changes(self) -> Iterator[tuple[Array, Array | None]]:
        """For each trial, what is added to the tried rows and to their biases."""
        rows = self._tried_rows(self.layer.weight)
        return ((one.quantized * one.scales - rows, one.shift) for one in self.trials)

    def whole_changes(self) -> Iterator[Tensors]:
        """The same by constant, with zeros in the channels that were not tried."""
        layer, names = self.layer, [tensor.name for tensor in self.constants]
        for change, shift in self.changes():
            rows = np.zeros_like(layer.rows())
            bias = np.zeros_like(rows[..., :1])
            rows[:, self.tried], bias[:, self.tried] = change, 0 if shift is None else shift
            yield dict(zip(names, (layer.from_rows(rows), bias.reshape(-1)), strict=False))

    def losses(self, gradients: Tensors) -> Array:
        """(g·d)² as [trials, tried channels], from the gradients at the constants."""
        own = [gradients.get(tensor.name) for tensor in self.constants]
        rows, effects = self._tried_rows(gradients[self.layer.weight_tensor.name]), []
        for change, shift in self.changes():
            effects.append(np.vecdot(rows, change))
            if shift is not None and own[1] is not None:
                effects[-1] += own[1].reshape(len(rows), -1)[:, self.tried] * shift[..., 0]
        return np.square(effects, dtype=np.float64).reshape(len(effects), -1) * self.stands_for


def trial_losses(
    graph: gs.Graph, layers: Sequence[LayerTrials], samples: Samples
) -> tuple[Tensors, dict[str, str]]:
    """Each layer's losses as [trials, tried channels], and the op in the way of blocked layers.

    Channels round independently, so their losses add up. A blocked layer is measured whole, as one
    channel. Edits `graph`.
    """
    editor = Editor(graph)
    for one in layers:  # a bias of its own, to take a gradient at
        if one.trials[0].shift is not None:
            editor.set_operand(one.layer.node, 2, one.layer.bias)
    model = Probed(graph, samples, sorted({t.name for one in layers for t in one.constants}))
    if not (model.outputs and layers):
        return {}, {}
    totals, runs = Tensors(), Counter[str]()
    for run in model.runs("Weighing the weights' rounding", TUNING.weight_probes):
        for one in (one for one in layers if one.layer.weight_tensor.name in run.gradients):
            totals[one.layer.name] = totals.get(one.layer.name, 0) + one.losses(run.gradients)
            runs[one.layer.name] += 1
    blocked = model.blocked_layers(one.layer for one in layers)
    measured = _measured_losses(graph, [n for n in layers if n.layer.name in blocked], samples)
    return {name: total / runs[name] for name, total in totals.items()} | measured, blocked


def _measured_losses(graph: gs.Graph, layers: Sequence[LayerTrials], samples: Samples) -> Tensors:
    """The fallback for weights: the same measure, from the outputs' real change."""
    samples = samples.first(TUNING.measured_weight_samples)
    if not layers:
        return {}
    outputs = watch_outputs(graph, samples)
    model = Nudged.at((tensor for one in layers for tensor in one.constants), graph, samples)

    def loss(changes: Tensors) -> float:
        total = 0.0
        for batch in range(samples.batches):
            rng = samples.rng(batch)
            for name, moved in model.moved(batch, changes).items():
                for _ in range(TUNING.measured_probes):  # a probe's rows are independent
                    effects = np.atleast_1d(outputs[name].probe(batch, rng) * moved).sum(-1)
                    total += float(np.sum(effects**2))
        return total / samples.batches / TUNING.measured_probes

    return {
        one.layer.name: one.stands_for * np.array([[loss(each)] for each in one.whole_changes()])
        for one in track(layers, MEASURING)
    }


def affordable(samples: Samples) -> Samples:
    """Large samples hold many positions, so few do. Each new shape needs a new backward pass."""
    fewest, most = TUNING.gradient_samples
    if samples.values <= TUNING.small_model_values:
        most = TUNING.small_model_gradient_samples
    count = min(max(TUNING.gradient_values // max(samples.values, 1), fewest), most)
    samples, shapes = samples.first(count), set()
    for batch in range(samples.batches):
        shapes.add(tuple(getattr(value, "shape", ()) for value in samples.feed(batch).values()))
        if len(shapes) > TUNING.gradient_shapes:
            return samples.first(sum(samples.counts[:batch]))
    return samples


def _mean_square(gradient: Array, tensor: gs.Tensor) -> Array:
    """Per channel, with the other axes kept at size 1."""
    if gradient.ndim < 2:
        return np.full((1,) * gradient.ndim, np.mean(np.square(gradient)))
    neighbours = [node for node in [producer(tensor), *readers(tensor)] if node is not None]
    axes = [layer.channel_axis for node in neighbours for layer in layers_of(node)]
    axis = (axes[0] if axes else 1 if gradient.ndim > 3 else -1) % gradient.ndim
    labels = list(range(gradient.ndim))
    total = np.einsum(gradient, labels, gradient, labels, [axis])
    shape = [-1 if a == axis else 1 for a in labels]
    return (total * (total.size / gradient.size)).reshape(shape)
