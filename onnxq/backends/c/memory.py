"""Where tensors lie: strided views of buffers, and the buffers' places in the arena."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

ALIGNMENT = 8  # of the arena and of all in it, for loads of 64 bits


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


@dataclass(eq=False)
class Buffer:
    size: int  # in bytes
    base: str = "arena"  # or "input", "output", or the name of a constant array
    offset: int = 0  # in bytes

    @property
    def end(self) -> int:
        return self.offset + self.size

    @property
    def in_arena(self) -> bool:
        return self.base == "arena"


@dataclass(frozen=True)
class View:
    """A tensor that fills a buffer, with its axes in any order. Strides count elements."""

    buffer: Buffer
    dtype: np.dtype[np.integer]
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(
        cls, dtype: np.dtype[np.integer], shape: Sequence[int], order: Sequence[int] = ()
    ) -> "View":
        """In a new buffer. `order` lists the axes from the outermost, and is ONNX's by default."""
        strides, count = [0] * len(shape), 1
        for axis in reversed(order or range(len(shape))):
            strides[axis], count = count, count * shape[axis]
        return cls(Buffer(count * dtype.itemsize), dtype, tuple(shape), tuple(strides))

    @property
    def order(self) -> list[int]:
        return sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis])

    def transposed(self, perm: Sequence[int]) -> "View":
        shape, strides = (tuple(sizes[a] for a in perm) for sizes in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def reshaped(self, shape: Sequence[int]) -> "View | None":
        """None where the values would have to move."""
        axes = [axis for axis in zip(self.shape, self.strides, strict=True) if axis[0] > 1]
        strides, left, stride = [], 1, 1  # `left` more values lie `stride` apart
        for size in reversed(shape if math.prod(shape) else [1] * len(shape)):
            while left % size:
                more, apart = axes.pop()
                if left > 1 and apart != left * stride:
                    return None
                left, stride = left * more, stride if left > 1 else apart
            strides.append(stride)
            left, stride = left // size, stride * size
        return replace(self, shape=tuple(shape), strides=tuple(strides[::-1]))

    def offset(self, index: Sequence[object]) -> str:
        """Of an element, from a C expression for each axis. The view broadcasts as in numpy."""
        axes = zip(reversed(index), reversed(self.shape), reversed(self.strides), strict=False)
        terms = [_times(str(at), stride) for at, size, stride in axes if size != 1 and at != 0]
        return " + ".join(terms[::-1]) or "0"


def _times(expression: str, factor: int) -> str:
    enclosed = expression if expression.isidentifier() else f"({expression})"
    return enclosed if factor == 1 else f"{enclosed} * {factor}"


class Arena:
    """Buffers that are never in use at the same step share their bytes."""

    def __init__(self, lifetimes: Mapping[Buffer, range]) -> None:
        self._placed: dict[Buffer, range] = {}
        # Largest first, since small buffers still find gaps later.
        for buffer in sorted(lifetimes, key=lambda buffer: -buffer.size):
            self.place(buffer, lifetimes[buffer])

    @property
    def size(self) -> int:
        return max((buffer.end for buffer in self._placed), default=0)

    def place(self, buffer: Buffer, steps: range) -> None:
        gaps = self._gaps(steps)
        buffer.offset = next(start for start, end in gaps if end - start >= buffer.size)
        self._placed[buffer] = steps

    def room(self, steps: range, limit: int) -> int:
        """The size of the largest buffer that would fit below `limit`."""
        return int(max(min(end, limit) - start for start, end in self._gaps(steps)))

    def _gaps(self, steps: range) -> Iterator[tuple[int, float]]:
        used = self._placed.items()
        live = (b for b, its in used if its.start < steps.stop and steps.start < its.stop)
        start = 0
        for buffer in sorted(live, key=lambda buffer: buffer.offset):
            yield start, buffer.offset
            start = max(start, round_up(buffer.end, ALIGNMENT))
        yield start, math.inf
