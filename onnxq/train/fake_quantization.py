"""The quantized model in float arithmetic, with every number that trains as an input."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.autodiff import Backprop, Call, CustomGradient, Tensor
from onnxq.calibrate.samples import Samples
from onnxq.graph.builder import Builder, Operand, tensor_info
from onnxq.graph.edit import nodes_inside, variables
from onnxq.graph.interface import Array
from onnxq.graph.layers import all_layers_of
from onnxq.graph.ops import Kernel, op_of
from onnxq.numerics.qparams import QParams
from onnxq.place.kernels import value_readers
from onnxq.spec.model import Placement, Quantizer
from onnxq.train.objective import LossNodes, Objective, TrainingBatch


@dataclass(frozen=True)
class Blend:
    """The quantizer (1 − share) × lower + share × upper. Without `upper`, just the one grid."""

    lower: QParams
    upper: QParams | None = None
    share: float = 0.0


@dataclass(frozen=True)
class FakeQuantValues:
    """Real values, already on their grids."""

    weights: Mapping[str, Array]
    biases: Mapping[str, Array]
    quantizers: Mapping[Quantizer, Blend]


@dataclass(frozen=True)
class GridInputs:
    step: str  # the gradient here is that of the step's logarithm, with both bounds moving along
    low: str
    high: str

    def feed(self, qparams: QParams) -> dict[str, Array]:
        step = np.float32(qparams.scale)
        low, high = qparams.dequantize(np.array([qparams.spec.lowest, qparams.spec.highest]))
        return {self.step: np.array(step), self.low: np.array(low), self.high: np.array(high)}


class FakeQuantGraph:
    """Written for the layers, biases and blends of `like`, and fed any setting of that form."""

    def __init__(
        self,
        graph: gs.Graph,
        placement: Placement,
        like: FakeQuantValues,
        given: Collection[str] = (),
    ) -> None:
        """The tensors in `given` are fed, and not computed."""
        self.builder, self._placement = Builder.beside(graph), placement
        fresh = self.builder.names.fresh
        self.weights = {name: fresh("weight") for name in like.weights}
        self.biases = {name: fresh("bias") for name in like.biases}
        self.shares = {
            quantizer: fresh("share") for quantizer, blend in like.quantizers.items() if blend.upper
        }
        self.activations = {
            quantizer: [
                GridInputs(fresh("step"), fresh("low"), fresh("high"))
                for _ in range(2 if blend.upper else 1)
            ]
            for quantizer, blend in like.quantizers.items()
        }
        self.overrides: dict[str, CustomGradient] = {}
        self._returned = {tensor.name for tensor in graph.outputs}
        self._branches: dict[tuple[str, Quantizer], str] = {}
        for node in graph.nodes:
            if not all(tensor.name in given for tensor in variables(node.outputs)):
                self._write(node)

    def feed(self, setting: FakeQuantValues) -> dict[str, Array]:
        feed = {self.weights[name]: values for name, values in setting.weights.items()}
        feed |= {self.biases[name]: values for name, values in setting.biases.items()}
        for quantizer, blend in setting.quantizers.items():
            feed |= self.activations[quantizer][0].feed(blend.lower)
            if blend.upper:
                feed |= self.activations[quantizer][1].feed(blend.upper)
                feed[self.shares[quantizer]] = np.array(blend.share, np.float32)
        return feed

    def _write(self, node: gs.Node) -> None:
        quantizers = self._placement.reads.get(node.name, {})
        inputs: list[Operand] = [
            self._read(tensor, quantizers.get(index)) for index, tensor in enumerate(node.inputs)
        ]
        for layer in all_layers_of(node):
            inputs[layer.slot] = self.weights.get(layer.name, inputs[layer.slot])
            if layer.name in self.biases:
                inputs[2:] = [self.biases[layer.name]]
        self._define_nested_weights(node)
        rounded = {
            tensor.name: self.builder.names.fresh("raw")
            for tensor in node.outputs
            if self._rounds(node, tensor)
        }
        if node.op == "Relu" and rounded:  # the quantizer's own clip does its work
            (name,) = rounded
            self._quantize(str(inputs[0]), self._placement.quantized[name], name, rectified=True)
            return
        self.builder.copy(node, inputs, [rounded.get(t.name, t.name) for t in node.outputs])
        for name, raw in rounded.items():
            self._quantize(raw, self._placement.quantized[name], name)

    def _rounds(self, node: gs.Node, tensor: gs.Tensor) -> bool:
        """Whether a coded output must be rounded here: not if it is already, or will be next."""
        quantized, reads = self._placement.quantized, self._placement.reads
        if (quantizer := quantized.get(tensor.name)) is None:
            return False
        moves = op_of(node).kernel is Kernel.MOVES and node.op != "Resize"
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

    def _quantize(
        self, source: str, quantizer: Quantizer, out: str, rectified: bool = False
    ) -> None:
        if quantizer not in self.shares:
            self._round(source, self.activations[quantizer][0], rectified, out)
            return
        lower, upper = (
            self._round(source, qparams, rectified) for qparams in self.activations[quantizer]
        )
        moved = self.builder.op("Mul", self.builder.op("Sub", upper, lower), self.shares[quantizer])
        self.builder.op("Add", lower, moved, out=out)

    def _round(self, source: str, qparams: GridInputs, rectified: bool, out: str = "") -> str:
        op = self.builder.op
        clipped = op("Clip", source, np.float32(0) if rectified else qparams.low, qparams.high)
        out = op("Mul", op("Round", op("Div", clipped, qparams.step)), qparams.step, out=out)
        self.overrides[out] = CustomGradient(
            [source, qparams.step], lambda c: _gradient(c, clipped)
        )
        return out

    def _define_nested_weights(self, node: gs.Node) -> None:
        """A body reads its weights from outside."""
        for inner in nodes_inside(node):
            for layer in all_layers_of(inner, nested=True):
                if layer.name in self.weights:
                    self.builder.substitutes[inner.name, layer.slot] = self.weights[layer.name]


def _gradient(c: Call, clipped_name: str) -> Tensor:
    """Straight through where x was not clipped. The step learns as in LSQ (Esser et al. 2020).

    dy/d(log step) is y − x inside the bounds, and y outside.
    """
    clipped = Tensor(c.y.builder, clipped_name)
    passed = c.g * c.inputs[0].equals(clipped)
    return passed if c.at == 0 else _dot(c.g, c.y) - _dot(passed, clipped)


def _dot(first: Tensor, second: Tensor) -> Tensor:
    """A MatMul with one column is ten times slower."""
    return first.reshape(1, -1).op("Gemm", second.reshape(1, -1), transB=1).reshape()


@dataclass(frozen=True)
class LossGradients:
    """Gradients summed over the samples. What no gradient reaches is left out."""

    loss: float  # the mean
    weights: dict[str, Array]
    biases: dict[str, Array]
    log_steps: dict[Quantizer, float]
    shares: dict[Quantizer, float]


class BackwardPass:
    def __init__(
        self,
        graph: gs.Graph,
        placement: Placement,
        like: FakeQuantValues,
        objective: Objective,
        samples: Samples,
    ) -> None:
        given = {value.name for value in samples.declared}
        self._model = model = FakeQuantGraph(graph, placement, like, given)
        self._loss = LossNodes.write(model.builder, objective)
        numbers = [tensor_info(name, np.float32, v.shape) for name, v in model.feed(like).items()]
        steps = [
            qparams.step
            for quantizer, activations in model.activations.items()
            if not quantizer.gate
            for qparams in activations
        ]
        self._backprop = Backprop(
            model.builder,
            [*samples.declared, *numbers, *self._loss.inputs],
            [self._loss.total],
            [*model.weights.values(), *model.biases.values(), *steps, *model.shares.values()],
            objective.outputs,
            overrides=model.overrides,
            arena=True,
        )

    @property
    def blocked(self) -> dict[str, str]:
        """The layers that no gradient reached, each with the op in the way."""
        ops = self._backprop.blocked
        return {layer: ops[name] for layer, name in self._model.weights.items() if name in ops}

    def find(self, setting: FakeQuantValues, batches: Iterable[TrainingBatch]) -> LossGradients:
        model, numbers = self._model, self._model.feed(setting)
        totals: dict[str, Array] = {}
        loss, count = 0.0, 0.0
        for batch in batches:
            feed = batch.feed | numbers | self._loss.feed(batch)
            gradients, outputs = self._backprop.run(feed, {self._loss.total: np.ones(())})
            totals |= {n: totals[n] + g if n in totals else g for n, g in gradients.items()}
            loss += self._loss.objective.measure(outputs, batch)
            count += self._loss.objective.weight(batch)
        totals = {name: total for name, total in totals.items() if np.isfinite(total).all()}
        return LossGradients(
            loss / (count or 1),
            {layer: totals[name] for layer, name in model.weights.items() if name in totals},
            {layer: totals[name] for layer, name in model.biases.items() if name in totals},
            {
                quantizer: sum(float(totals[qparams.step]) for qparams in activations)
                for quantizer, activations in model.activations.items()
                if all(qparams.step in totals for qparams in activations)
            },
            {
                quantizer: float(totals[name])
                for quantizer, name in model.shares.items()
                if name in totals
            },
        )
