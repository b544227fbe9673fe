"""Gains: how much noise at a tensor reaches the outputs.

A tensor's gain, times its squared error summed over a batch, is the noise that it adds to the
outputs, relative to their power. For a classifier it is twice the KL divergence.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.autodiff import Backprop
from onnxq.calibrate.outputs import watch_outputs
from onnxq.calibrate.samples import Samples
from onnxq.graph.builder import Builder, tensor_info
from onnxq.graph.edit import producer, readers
from onnxq.graph.interface import Array
from onnxq.graph.layers import find_layers, layers_of
from onnxq.progress import track
from onnxq.runtime.session import Session

_TINY = 1e-30
_FEWEST_SAMPLES, _MOST_SAMPLES, _MOST_SHAPES = 3, 32, 3
_GRADIENT_VALUES = 2**29
_LARGEST_MODEL = 512 * 2**20  # the backward pass holds several copies of the weights at once
_MEASURING_SAMPLES = 2  # each tensor with no gradient costs a run on them
_MEASURING_LEVELS = 16  # steps per RMS in the rounding that is injected


@dataclass(frozen=True)
class Fisher:
    of: dict[str, Array]  # one per channel, shaped to broadcast against the tensor
    blocked: dict[str, str]  # tensors with no gradient, and the op in the way


def gradient_fisher(graph: gs.Graph, tensors: Sequence[gs.Tensor], samples: Samples) -> Fisher:
    by_name = {tensor.name: tensor for tensor in tensors}
    weights = sum(layer.weight.nbytes for layer in find_layers(graph).values())
    if weights > _LARGEST_MODEL or not tensors:
        return Fisher({}, dict.fromkeys(by_name, "the model's size"))
    samples = _affordable(samples)
    outputs = watch_outputs(graph, samples)
    backprop = Backprop(Builder.holding(graph), samples.declared, list(outputs), list(by_name))
    seen: dict[str, list[Array]] = {}
    for batch in track(range(samples.batches), "Taking gradients"):
        rng = samples.rng(batch)
        probes = {name: watched.probe(batch, rng) for name, watched in outputs.items()}
        gradients, _ = backprop.run(samples.feed(batch), probes)
        for name, gradient in gradients.items():
            if gradient.size:
                seen.setdefault(name, []).append(_mean_square(gradient, by_name[name]))
    means = {name: _averaged(values) for name, values in seen.items()}
    usable = {name: gain for name, gain in means.items() if np.isfinite(gain).all() and gain.any()}
    return Fisher(usable, backprop.blocked)


def _affordable(samples: Samples) -> Samples:
    """Large samples hold many positions, so few do. Each new shape needs a new backward pass."""
    count = min(max(_GRADIENT_VALUES // max(samples.values, 1), _FEWEST_SAMPLES), _MOST_SAMPLES)
    samples, shapes = samples.first(count), set()
    for batch in range(samples.batches):
        shapes.add(tuple(getattr(value, "shape", ()) for value in samples.feed(batch).values()))
        if len(shapes) > _MOST_SHAPES:
            return samples.first(sum(samples.counts[:batch]))
    return samples


def measured_fisher(
    graph: gs.Graph, tensors: Sequence[gs.Tensor], samples: Samples
) -> dict[str, float]:
    """For tensors with no gradient: round each in turn, and see what the outputs do."""
    samples = samples.first(_MEASURING_SAMPLES)
    if not tensors or not (outputs := watch_outputs(graph, samples)):
        return {}
    builder, switch, errors = _with_switched_rounding(graph, [tensor.name for tensor in tensors])
    inputs = [*samples.declared, tensor_info(switch, np.int64, ())]
    session = Session(builder.finish(inputs, [*outputs, *errors.values()]))
    feeds = [samples.feed(batch) for batch in range(samples.batches)]
    fisher = {}
    for number, tensor in enumerate(track(tensors, "Measuring each layer's error")):
        runs = [session.run(feed | {switch: np.array(number, np.int64)}) for feed in feeds]
        injected = np.mean([run[errors[tensor.name]] for run in runs])
        noise = np.mean(
            [sum(w.noise(i, run[n]) for n, w in outputs.items()) for i, run in enumerate(runs)]
        )
        fisher[tensor.name] = float(noise / injected) if injected > _TINY else 0.0
    return fisher


def _with_switched_rounding(
    graph: gs.Graph, names: list[str]
) -> tuple[Builder, str, dict[str, str]]:
    """The graph with an input that picks the tensor to round, and each one's squared error."""
    builder = Builder.beside(graph)
    switch = builder.names.fresh("switch")
    numbers = {name: number for number, name in enumerate(names)}
    errors: dict[str, str] = {}
    renamed: dict[str, str] = {}

    def disturb(name: str, clean: str, out: str) -> str:
        power = builder.op("ReduceMean", builder.op("Mul", clean, clean), keepdims=0)
        rms = builder.op("Add", builder.op("Sqrt", power), np.float32(_TINY))
        step = builder.op("Div", rms, np.float32(_MEASURING_LEVELS))
        rounded = builder.op("Mul", builder.op("Round", builder.op("Div", clean, step)), step)
        error = builder.op("Sub", rounded, clean)
        errors[name] = builder.op("ReduceSumSquare", error, keepdims=0)
        chosen = builder.op("Equal", switch, np.int64(numbers[name]))
        return builder.op("Where", chosen, rounded, clean, out=out)

    for tensor in graph.inputs:
        if tensor.name in numbers:
            renamed[tensor.name] = disturb(tensor.name, tensor.name, "")
    for node in graph.nodes:
        results = [builder.names.fresh("v") if t.name in numbers else t.name for t in node.outputs]
        builder.copy(node, [renamed.get(t.name) or builder.use(t) for t in node.inputs], results)
        for tensor, clean in zip(node.outputs, results, strict=True):
            if tensor.name in numbers:
                disturb(tensor.name, clean, tensor.name)
    return builder, switch, errors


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


def _averaged(values: list[Array]) -> Array:
    """Over batches. An axis whose size changes between them holds no channels."""
    if len({value.shape for value in values}) > 1:
        values = [value.mean(keepdims=True) for value in values]
    return np.mean(values, axis=0)
