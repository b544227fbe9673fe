"""Made-up inputs. They serve to run a model, for its shapes and its time, and never to fit it."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from onnxq.graph.interface import Array, Feed, InputSpec
from onnxq.graph.layers import Layer
from onnxq.graph.program import Shape

LARGEST_FEED = 2**27  # values in one input
_IMAGE_SIDE, _OTHER_SIZE = 224, 64
_WAVEFORM = 16384
# For a deep U-Net, the usual widths of an attention head, and one step of a decoder.
_OTHER_SIDES = (256, 128, 96, 80, 1, _WAVEFORM)
_FEEDS = 4


def assumed_shapes(specs: Sequence[InputSpec], side: int | None = None) -> list[tuple[int, ...]]:
    """A free first axis is taken as 1, a decoder's cache as empty, and any other as `side`."""
    named: dict[str, int] = {}

    def size(declared: int | str | None, axis: int, image: bool) -> int:
        if isinstance(declared, int):
            return declared
        if _is_past(declared):
            return 0
        if image and axis == 1 and re.fullmatch(r"(?i)c|.*channels?", declared or ""):
            return 3
        guess = (side or (_IMAGE_SIDE if image else _OTHER_SIZE)) if axis else 1
        return named.setdefault(declared, guess) if declared else guess

    def sizes(shape: Shape) -> tuple[int, ...]:
        if len(shape) == 1 and side == _WAVEFORM and not isinstance(shape[0], int):
            return (side,)
        image = len(shape) == 4 and not any(map(_is_past, shape))
        return tuple(size(declared, axis, image) for axis, declared in enumerate(shape))

    return [sizes(spec.shape or ()) for spec in specs]


def with_known_channels(spec: InputSpec, layers: Iterable[Layer]) -> InputSpec:
    """A layer that reads an input fixes its channels, even where the model leaves them free."""
    for layer in layers:
        shape = list(spec.shape or [None] * layer.weight.ndim)
        plain = layer.weight_only is None and layer.channel_axis < len(shape)
        if plain and layer.input.name == spec.name:
            shape[layer.channel_axis] = layer.columns if layer.batched else layer.input_channels
            return replace(spec, shape=tuple(shape))
    return spec


def _is_past(size: int | str | None) -> bool:
    return isinstance(size, str) and bool(re.fullmatch(r"past\w*", size))


def made_up_feeds(specs: Sequence[InputSpec]) -> Iterator[list[Feed]]:
    """A few feeds at a time, the likeliest first: a model may need other sizes or other numbers."""
    rng, needed = np.random.default_rng(0), [spec for spec in specs if spec.needed]
    for side, integers in itertools.product((None, *_OTHER_SIDES), ("varied", "ones", "lengths")):
        shapes = assumed_shapes(needed, side)
        if all(math.prod(shape) <= LARGEST_FEED // _FEEDS for shape in shapes):
            length = max((max(shape[1:], default=1) for shape in shapes), default=1)
            whole = length if integers == "lengths" else 1
            yield [
                {
                    spec.name: _values(spec, shape, rng, whole, integers == "varied")
                    for spec, shape in zip(needed, shapes, strict=True)
                }
                for _ in range(_FEEDS)
            ]


def _values(
    spec: InputSpec, shape: tuple[int, ...], rng: np.random.Generator, length: int, varied: bool
) -> Array | list[Array]:
    """Floats from 0 to 1 suit most functions, and 0 and 1 are valid as masks and as indices."""
    dtype, draw = spec.dtype or np.dtype(np.float32), np.asarray(rng.random(shape))
    if dtype.kind in "OSU":
        values = np.full(shape, "text")
    elif dtype.kind not in "biu":
        values = draw
    elif len(shape) < 2:
        values = np.full(shape, length)
    else:
        values = draw < (0.75 if varied else 1)
    return [values.astype(dtype)] if spec.sequence else values.astype(dtype)
