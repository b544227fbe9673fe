"""Fake quantization: the quantized model in float arithmetic, and the gradients of its loss."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from onnxq.autodiff import Backprop, Call, CustomGradient, Tensor
from onnxq.graph.builder import Builder, Operand, tensor_info
from onnxq.graph.edit import nodes_inside, value_readers, variables
from onnxq.graph.interface import Array
from onnxq.graph.layers import all_layers_of
from onnxq.graph.ops import Kernel, op_of
from onnxq.numerics.qparams import QParams
from onnxq.spec.model import Lowered, Placement, Quantizer
from onnxq.train.loop import TrainingRun
from onnxq.train.objective import TrainingBatch

_PROBE = 2  # its place among the inputs of a rounding


@dataclass(frozen=True)
class FakeQuantValues:
    """The numbers that train. Weights and biases are real values, already rounded."""

    weights: dict[str, Array] = field(default_factory=dict)
    biases: dict[str, Array] = field(default_factory=dict)
    # A quantizer with two qparams is the blend (1 − share) × lower + share × upper.
    quantizers: dict[Quantizer, list[QParams]] = field(default_factory=dict)
    shares: dict[Quantizer, float] = field(default_factory=dict)
    probed: tuple[Quantizer, ...] = ()  # those whose rounding noise a backward pass weighs


class FakeQuantGraph:
    """Takes the numbers that train as inputs, for any values of the same form as `like`."""

    def __init__(
        self,
        graph: gs.Graph,
        placement: Placement,
        like: FakeQuantValues,
        declared: Sequence[onnx.ValueInfoProto] = (),
    ) -> None:
        """The tensors in `declared` are fed, and not computed."""
        self.builder, self._placement = Builder.beside(graph), placement
        fresh = self.builder.names.fresh
        self.weights = {name: fresh("weight") for name in like.weights}
        self.biases = {name: fresh("bias") for name in like.biases}
        self.shares = {quantizer: fresh("share") for quantizer in like.shares}
        # Nothing reads a probe. What comes back in place of its gradient is its quantizer's noise.
        self.probes = {quantizer: fresh("probe") for quantizer in like.probed}
        self.activations = {  # for each qparams, the names of its scale and its two bounds
            quantizer: [[fresh("step"), fresh("low"), fresh("high")] for _ in each]
            for quantizer, each in like.quantizers.items()
        }
        numbers = self.feed(like).items()
        self.inputs = [*declared, *(tensor_info(n, np.float32, v.shape) for n, v in numbers)]
        self.overrides: dict[str, CustomGradient] = {}
        self._returned = {tensor.name for tensor in graph.outputs}
        self._branches: dict[tuple[str, Quantizer], str] = {}
        given = {value.name for value in declared}
        for node in graph.nodes:
            if not all(tensor.name in given for tensor in variables(node.outputs)):
                self._write(node)

    def feed(self, values: FakeQuantValues) -> dict[str, Array]:
        feed = {self.weights[name]: weight for name, weight in values.weights.items()}
        feed |= {self.biases[name]: bias for name, bias in values.biases.items()}
        for quantizer, each in values.quantizers.items():
            for names, qparams in zip(self.activations[quantizer], each, strict=True):
                ends = qparams.dequantize(np.array([qparams.spec.lowest, qparams.spec.highest]))
                numbers = (np.array(number, np.float32) for number in (qparams.scale, *ends))
                feed |= zip(names, numbers, strict=True)
        feed |= dict.fromkeys(self.probes.values(), np.zeros((), np.float32))
        return feed | {self.shares[q]: np.array(s, np.float32) for q, s in values.shares.items()}

    def _write(self, node: gs.Node) -> None:
        quantizers = self._placement.reads.get(node.name, {})
        inputs: list[Operand] = [
            self._read(tensor, quantizers.get(index)) for index, tensor in enumerate(node.inputs)
        ]
        for layer in all_layers_of(node):
            inputs[layer.slot] = self.weights.get(layer.name, inputs[layer.slot])
            if layer.name in self.biases:
                inputs[2:] = [self.biases[layer.name]]
        for inner in nodes_inside(node):  # a body reads its weights from outside
            for layer in all_layers_of(inner, nested=True):
                if layer.name in self.weights:
                    self.builder.substitutes[inner.name, layer.slot] = self.weights[layer.name]
        fresh = self.builder.names.fresh
        rounded = {t.name: fresh("raw") for t in node.outputs if self._rounds(node, t)}
        if node.op == "Relu" and rounded:  # the quantizer's own clip does its work
            (name,) = rounded
            self._quantize(str(inputs[0]), self._placement.quantized[name], name, relu=True)
            return
        self.builder.copy(node, inputs, [rounded.get(t.name, t.name) for t in node.outputs])
        for name, raw in rounded.items():
            self._quantize(raw, self._placement.quantized[name], name)

    def _rounds(self, node: gs.Node, tensor: gs.Tensor) -> bool:
        """Whether a quantized output is rounded here: not if it is already, or will be next."""
        quantized, reads = self._placement.quantized, self._placement.reads
        if (quantizer := quantized.get(tensor.name)) is None:
            return False
        moves = op_of(node).kernel is Kernel.MOVES and node.op != "Resize"  # which interpolates
        if moves and reads.get(node.name, {}).get(0) is quantizer:
            return False
        return tensor.name in self._returned or not all(
            op_of(reader).kernel is Kernel.CLAMPS
            and quantized.get(reader.outputs[0].name) is quantizer
            for reader in value_readers(tensor)
        )

    def _read(self, tensor: gs.Tensor, quantizer: Quantizer | None) -> str:
        name = self.builder.use(tensor)
        if quantizer is None or self._placement.quantized.get(name) is quantizer:
            return name
        if (name, quantizer) not in self._branches:
            self._branches[name, quantizer] = self.builder.names.fresh("read")
            self._quantize(name, quantizer, self._branches[name, quantizer])
        return self._branches[name, quantizer]

    def _quantize(self, source: str, quantizer: Quantizer, out: str, relu: bool = False) -> None:
        each, probe = self.activations[quantizer], self.probes.get(quantizer)
        if quantizer not in self.shares:
            self._round(source, each[0], relu, out, probe)
            return
        lower, upper = (self._round(source, names, relu) for names in each)
        moved = self.builder.op("Mul", self.builder.op("Sub", upper, lower), self.shares[quantizer])
        self.builder.op("Add", lower, moved, out=out)

    def _round(
        self, source: str, qparams: list[str], relu: bool, out: str = "", probe: str | None = None
    ) -> str:
        op, (scale, low, high) = self.builder.op, qparams
        clipped = op("Clip", source, np.float32(0) if relu else low, high)
        out = op("Mul", op("Round", op("Div", clipped, scale)), scale, out=out)
        inputs = [source, scale, *([probe] if probe else [])]
        self.overrides[out] = CustomGradient(inputs, partial(_lsq, clipped))
        return out


def _lsq(clipped_name: str, c: Call) -> Tensor:
    """The straight-through estimator for x, and LSQ (Esser et al. 2020) for the scale.

    The scale gets its logarithm's gradient, with both bounds moving along: dy/d(log scale) is y − x
    inside the bounds, and y outside. A probe gets Σ (gradient · (y − x))² over the samples.
    """
    clipped = Tensor(c.y.builder, clipped_name)
    if c.at == _PROBE:
        effects = (c.g * (c.y - c.inputs[0])).reshape(*c.y.shape[:1] or (1,), -1).sum([1])
        return _dot(effects, effects)
    passed = c.g * c.inputs[0].equals(clipped)
    return passed if c.at == 0 else _dot(c.g, c.y) - _dot(passed, clipped)


def _dot(first: Tensor, second: Tensor) -> Tensor:
    """A MatMul with one column is ten times slower."""
    return first.reshape(1, -1).op("Gemm", second.reshape(1, -1), transB=1).reshape()


@dataclass(frozen=True)
class LossGradients:
    """Summed over the samples. What does not learn, or no gradient reaches, is left out."""

    at: FakeQuantValues
    loss: float  # the mean
    weights: dict[str, Array]
    biases: dict[str, Array]
    log_scales: Array  # in the order of the placement's quantizers
    noises: dict[Quantizer, float]  # of the probed ones, weighted by the Fisher information

    @property
    def layers(self) -> list[str]:
        return list(self.weights | self.biases)


class BackwardPass:
    def __init__(
        self, run: TrainingRun, lowered: Lowered, placement: Placement, like: FakeQuantValues
    ) -> None:
        graph, trains = lowered.graph, run.trains
        self._model = model = FakeQuantGraph(graph, placement, like, run.job.samples.declared)
        self._objective, self._quantizers = run.objective, placement.quantizers
        self._targets, self._loss = run.objective.add_nodes(model.builder)
        ranges = trains.ranges(lowered, placement)
        learned = [name for layer, name in model.weights.items() if trains.weights(layer)]
        learned += [name for layer, name in model.biases.items() if trains.bias(layer)]
        learned += [n for q, each in model.activations.items() if q in ranges for n, _, _ in each]
        self._backprop = Backprop(
            model.builder,
            [*model.inputs, *(tensor_info(name, np.float32) for name in self._targets)],
            [self._loss],
            [*learned, *model.probes.values()],
            run.objective.outputs,
            overrides=model.overrides,
            arena=True,
        )

    @property
    def blocked(self) -> dict[str, str]:
        """The layers that no gradient reached, each with the op in the way."""
        ops, fed = (
            self._backprop.blocked,
            [*self._model.weights.items(), *self._model.biases.items()],
        )
        return {layer: ops[name] for layer, name in fed if name in ops}

    def run(self, values: FakeQuantValues, batches: Iterable[TrainingBatch]) -> LossGradients:
        model, numbers = self._model, self._model.feed(values)
        sums: dict[str, Array] = {}
        loss, count = 0.0, 0.0
        for batch in batches:
            targets = (np.asarray(each, np.float32) for each in self._objective.targets(batch))
            feed = batch.feed | numbers | dict(zip(self._targets, targets, strict=True))
            gradients, outputs = self._backprop.run(feed, {self._loss: np.ones(())})
            sums |= {name: sums[name] + g if name in sums else g for name, g in gradients.items()}
            loss += self._objective.measure(outputs, batch)
            count += self._objective.weight(batch)
        sums = {name: total for name, total in sums.items() if np.isfinite(total).all()}

        def reached(names: Mapping[str, str]) -> dict[str, Array]:
            return {layer: sums[name] for layer, name in names.items() if name in sums}

        def of_range(quantizer: Quantizer) -> float:
            scales = [scale for scale, _, _ in model.activations[quantizer]]
            return sum(float(sums[s]) for s in scales) if sums.keys() >= set(scales) else 0.0

        weights, biases = reached(model.weights), reached(model.biases)
        log_scales = np.array([of_range(quantizer) for quantizer in self._quantizers])
        noises = {key: float(sums.get(name, 0)) for key, name in model.probes.items()}
        return LossGradients(values, loss / (count or 1), weights, biases, log_scales, noises)
