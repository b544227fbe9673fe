"""Matrix products whose input scale the runtime works out, in standard ops that it fuses."""

import numpy as np
from onnx import TensorProto

from onnxq.backends.onnx.pairs import PairGuard
from onnxq.graph.builder import Builder
from onnxq.spec.model import DynamicInput, QuantizedWeights

_AXES_AS_INPUT = 18  # the opset from which ReduceMax takes them so
_SMALLEST_PEAK = 1e-30
# Of the largest value, the share that the negative tail of an activation such as Gelu may take.
_TAIL_SHARE = 0.25
_LONGEST_TAIL = 0.4  # HardSwish has 0.375


class DynamicWriter:
    def __init__(self, builder: Builder, guard: PairGuard) -> None:
        self._builder, self._guard = builder, guard
        self._quantized: dict[tuple[str, DynamicInput], tuple[list[str], str | None]] = {}

    def product(
        self,
        name: str,
        source: str,
        read: DynamicInput,
        matrix: str,
        weights: QuantizedWeights,
        out: str,
    ) -> None:
        """`matrix` has the quantized weights, with a column for each output channel."""
        op, scales, bias = self._builder.op, weights.scales, weights.bias
        (integers, scale, zero_point), peaks = self._quantize(source, read)

        def multiplied(values: str, zero: np.integer) -> str:
            own = [zero] if zero else []
            return op("MatMulInteger", integers, values, zero_point, *own, name=name)

        sums = self._guard.write(multiplied, matrix, weights, np.int32)
        result = op("Cast", sums, to=TensorProto.FLOAT)
        steps = [("Mul", op("Mul", scale, scales)), ("Mul", peaks), ("Add", bias)]
        *first, last = [(kind, operand) for kind, operand in steps if operand is not None]
        for kind, operand in first:
            result = op(kind, result, operand)
        op(last[0], result, last[1], out=out)

    def _quantize(self, source: str, read: DynamicInput) -> tuple[list[str], str | None]:
        """The integers, their scale and zero point, and what each row was divided by.

        DynamicQuantizeLinear has one scale, so rows get their own by being brought to one size.
        """
        if (source, read) not in self._quantized:
            builder = self._builder
            peaks = self._peaks(source, read.lowest) if read.spec.granularity == "row" else None
            even = builder.op("Div", source, peaks) if peaks else source
            names = [builder.names.fresh("d") for _ in range(3)]
            builder.node("DynamicQuantizeLinear", [even], names)
            self._quantized[source, read] = names, peaks
        return self._quantized[source, read]

    def _peaks(self, source: str, lowest: float) -> str:
        """Each row's largest magnitude. Values that are hardly ever negative need no Abs."""
        op, least = self._builder.op, _SMALLEST_PEAK
        if lowest > -_LONGEST_TAIL:
            least = max(-lowest / _TAIL_SHARE, least)
        else:
            source = op("Abs", source)
        if self._builder.opset >= _AXES_AS_INPUT:
            return op("Max", op("ReduceMax", source, np.array([-1])), np.float32(least))
        return op("Max", op("ReduceMax", source, axes=[-1]), np.float32(least))
