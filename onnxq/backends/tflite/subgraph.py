"""Adding operators, on values whose layout in memory is settled only when an operator reads them.

A Reshape or a Transpose writes nothing. So channels stay last from one layer to the next, a
model's own Transposes around its layers vanish, and a Gemm can take a Flatten into its weights.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from onnxq.backends.tflite.flatbuffer import Operator, Tensor
from onnxq.graph.interface import Array
from onnxq.numerics.qparams import QParams

Order = tuple[int, ...]  # an ONNX tensor's axes, from the outermost in memory to the innermost

_MOST_AXES = 5  # of a TRANSPOSE on every runtime


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1) if rank > 2 else tuple(range(rank))


def port_order(rank: int, turned: bool) -> Order:
    return channels_last(rank) if turned else tuple(range(rank))


@lru_cache(maxsize=8)
def _counted(size: int) -> Array:
    return np.arange(size, dtype=np.int32)


def _is_in_order(places: Array) -> bool:
    return np.array_equal(places.reshape(-1), _counted(places.size))


@dataclass(frozen=True, eq=False)
class Value:
    """An ONNX tensor, as a view of a TFLite one."""

    tensor: Tensor
    places: Array  # in the ONNX shape: where in `tensor` each value lies
    order: Order  # the one that is cheapest to have

    @classmethod
    def of(cls, tensor: Tensor, order: Order | None = None) -> "Value":
        order = order or tuple(range(len(tensor.shape)))
        places = _counted(math.prod(tensor.shape)).reshape(tensor.shape)
        return cls(tensor, places.transpose(np.argsort(order).astype(int)), order)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.places.shape

    @property
    def qparams(self) -> QParams | None:
        return self.tensor.qparams

    def order_ending(self, axis: int) -> Order:
        axis %= len(self.shape)
        return (*(other for other in self.order if other != axis), axis)

    def reshaped(self, shape: Sequence[int]) -> "Value":
        if (places := self.places.reshape(shape)).shape == self.shape:
            return self
        own = tuple(range(places.ndim))
        steps = [places.take(1, a).min() if places.shape[a] > 1 else np.inf for a in own]
        orders = own, channels_last(places.ndim), tuple(sorted(own, key=lambda a: -steps[a]))
        free = (order for order in orders if _is_in_order(places.transpose(order)))
        return Value(self.tensor, places, next(free, own))

    def transposed(self, perm: Sequence[int]) -> "Value":
        order = tuple(list(perm).index(axis) for axis in self.order)
        return Value(self.tensor, self.places.transpose(perm), order)


class Subgraph:
    def __init__(self) -> None:
        self.made: list[Tensor] = []  # in the order that their operators run
        self._converted: dict[tuple[Tensor, QParams | None], Tensor] = {}
        self._arranged: dict[tuple[Value, Order], Tensor] = {}

    def add(
        self,
        code: str,
        inputs: Sequence[Tensor | ArrayLike],
        shape: Sequence[int],
        qparams: QParams | None,
        **options: Any,
    ) -> Tensor:
        """An operator's result, which is float without qparams. Other inputs become int32."""
        operands = [
            x if isinstance(x, Tensor) else Tensor.holding(np.asarray(x, np.int32)) for x in inputs
        ]
        dtype, maker = "int8" if qparams else "float32", Operator(code, operands, options)
        self.made.append(Tensor(tuple(map(int, shape)), dtype, qparams, maker=maker))
        return self.made[-1]

    def move(
        self, code: str, x: Tensor, shape: Sequence[int], *more: Tensor | ArrayLike, **options: Any
    ) -> Tensor:
        """The result of an operator that keeps its input's type and qparams."""
        result = self.add(code, [x, *more], shape, x.qparams, **options)
        result.dtype = x.dtype
        return result

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        return self.move("RESHAPE", x, shape, shape, newShape=list(shape))

    def constant(self, values: ArrayLike, qparams: QParams | None) -> Tensor:
        floats = np.asarray(values, np.float32)
        stored = np.asarray(qparams.quantize(floats)) if qparams else floats
        return Tensor.holding(stored, qparams=qparams)

    def converted(self, x: Value, qparams: QParams | None) -> Value:
        """With these qparams, or as floats."""
        if x.qparams == qparams:
            return x
        if (key := (tensor := x.tensor, qparams)) not in self._converted:
            if tensor.values is not None:
                self._converted[key] = self.constant(tensor.values, qparams)
            else:
                code = "QUANTIZE" if qparams else "DEQUANTIZE"
                self._converted[key] = self.add(code, [tensor], tensor.shape, qparams)
        return replace(x, tensor=self._converted[key])

    def arranged(self, x: Value, order: Order) -> Tensor:
        """A tensor that has the value's axes in this order."""
        if (key := (x, order)) not in self._arranged:
            self._arranged[key] = self._picked(x.tensor, x.places.transpose(order))
        return self._arranged[key]

    def _picked(self, x: Tensor, places: Array) -> Tensor:
        def shaped(tensor: Tensor, shape: Sequence[int]) -> Tensor:
            return tensor if tensor.shape == tuple(shape) else self.reshape(tensor, shape)

        if x.values is not None:
            values = np.asarray(x.values.reshape(-1)[places])
            return Tensor.holding(values, qparams=x.qparams)
        if _is_in_order(places):
            return shaped(x, places.shape)
        if found := _as_transpose(places, x.shape):
            shape, perm = found
            x = self.move("TRANSPOSE", shaped(x, shape), np.take(shape, perm).tolist(), perm)
        else:
            x = self.move("GATHER", shaped(x, [places.size]), [places.size], places.reshape(-1))
        return shaped(x, places.shape)


def _as_transpose(places: Array, own: Sequence[int]) -> tuple[list[int], list[int]] | None:
    """The shape and the permutation of one TRANSPOSE that gives this order, if there is one."""
    rest, axes = places.reshape(-1), list[tuple[int, int]]()  # each axis's step and size
    while len(rest) > 1:
        breaks = np.flatnonzero(np.diff(rest) != rest[1])
        axes.insert(0, (int(rest[1]), int(breaks[0]) + 1 if len(breaks) else len(rest)))
        rest = rest[:: axes[0][1]]
    if own[0] == 1 and len(axes) < _MOST_AXES:  # NPUs want the batch in front
        axes.insert(0, (places.size, 1))
    stored = sorted(axes, reverse=True)
    shape, perm = [size for _, size in stored], [stored.index(axis) for axis in axes]
    if len(axes) > _MOST_AXES or math.prod(shape) != places.size or len(set(axes)) < len(axes):
        return None
    found = _counted(places.size).reshape(shape).transpose(perm)
    return (shape, perm) if np.array_equal(found.reshape(-1), places.reshape(-1)) else None
