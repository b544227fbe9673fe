"""The usual forms of a model's image input, and pictures to try a model on."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxq.graph.interface import Array

_SMALLEST_SIDE = 8
_OVERSHOOT, _FILLED = 0.05, 0.7  # as shares of a form's range. Resizing can overshoot it.
_MOST_CORRELATION = 0.02  # of noise, beyond what chance gives


@dataclass(frozen=True)
class PixelForm:
    """Pixels from 0 to 255 become (pixel − mean) / std."""

    name: str
    options: str  # that read images in this form
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def encode(self, pixels: Array) -> Array:
        mean, std = self._terms(pixels)
        return (pixels - mean) / std

    def decode(self, images: Array) -> Array:
        mean, std = self._terms(images)
        return images * std + mean

    def _terms(self, images: Array) -> tuple[Array, Array]:
        shape = (-1, 1, 1) if channel_axis(images) == 1 else (-1,)
        mean, std = (np.array(terms, np.float32).reshape(shape) for terms in (self.mean, self.std))
        return mean, std


_IMAGENET_MEAN = (123.68, 116.28, 103.53)
_FORMS = (
    PixelForm("pixels from 0 to 1", "--pixel-scale 1/255", (0,), (255,)),
    PixelForm(
        "pixels from -1 to 1", "--pixel-scale 1/255 --mean 0.5 --std 0.5", (127.5,), (127.5,)
    ),
    PixelForm(
        "pixels from 0 to 1, less ImageNet's mean and over its deviation",
        "--preprocess imagenet",
        _IMAGENET_MEAN,
        (58.4, 57.12, 57.38),
    ),
    PixelForm("pixels from 0 to 255", "--pixel-scale 1", (0,), (1,)),
    PixelForm(
        "pixels from 0 to 255, less ImageNet's mean",
        "--pixel-scale 1 --mean 123.68,116.28,103.53",
        _IMAGENET_MEAN,
        (1,),
    ),
)


def channel_axis(images: Array) -> int | None:
    """None unless the array can be a batch of grey or colour images."""
    for axis, sides in ((1, images.shape[2:]), (3, images.shape[1:3])):
        if images.ndim == 4 and images.shape[axis] in (1, 3) and min(sides) >= _SMALLEST_SIDE:
            return axis
    return None


def forms_for(images: Array) -> list[PixelForm]:
    axis = channel_axis(images)
    return [form for form in _FORMS if len(form.mean) <= images.shape[axis]] if axis else []


def form_of(batches: Sequence[Array]) -> PixelForm | None:
    """The form whose range the images stay in, and nearly fill."""
    for form in forms_for(batches[0]):
        ends = [end(form.decode(batch)) / 255 for batch in batches for end in (np.min, np.max)]
        if min(ends) >= -_OVERSHOOT and max(ends) <= 1 + _OVERSHOOT and np.ptp(ends) >= _FILLED:
            return form
    return None


def pictures(like: Array, smoothness: float, seed: int) -> Array:
    """Random pixels with a photograph's brightness, contrast and spectrum. They show nothing."""
    axis = channel_axis(like) or 1
    count, channels, *sides = np.moveaxis(like, axis, 1).shape
    random = np.random.default_rng(seed)
    brightness = random.standard_normal((count, 1, *sides), np.float32)
    colour = 0.35 * random.standard_normal((count, channels, *sides), np.float32)
    frequency = np.hypot(np.fft.fftfreq(sides[0])[:, None], np.fft.rfftfreq(sides[1]))
    spectrum = np.fft.rfft2(brightness + colour) / (frequency + 1 / max(sides)) ** smoothness
    values = np.fft.irfft2(spectrum, sides).astype(np.float32)
    return np.moveaxis(np.clip(115 + 64 * values / values.std(), 0, 255), 1, axis)


def is_noise(batches: Sequence[Array]) -> bool:
    """Whether no pixel says anything about its neighbours, or about the next image."""
    if not (axis := channel_axis(batches[0])):
        return False
    alike = [batch for batch in batches if batch.shape[1:] == batches[0].shape[1:]]
    values = np.moveaxis(np.concatenate(alike, dtype=np.float32), axis, 0)
    values -= values.mean((1, 2, 3), keepdims=True)
    limit = (_MOST_CORRELATION + 5 / np.sqrt(values.size)) * values.var()
    rows = (np.moveaxis(values, along, 0) for along in (3, 2, 1))
    return all(abs((row[1:] * row[:-1]).mean()) < limit for row in rows if len(row) > 1)
