"""Sound files, decoded and resampled for a model's waveform input each time that they are read."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnxq.data.feeds import Files, required
from onnxq.data.parts import MAX_SAMPLE_BYTES, Part, cast, check_values, is_batched, row_shape, show
from onnxq.data.stored import GIB, in_memory, parsing
from onnxq.errors import InputError
from onnxq.external import import_extra
from onnxq.graph.decoder import MASK
from onnxq.graph.interface import Array, Feed, InputSpec

AUDIO_SUFFIXES = ".wav .wave .flac .ogg .oga .opus .mp3 .aif .aiff"
_LENGTH = re.compile(r"(.*_)?len(s|gths?)?", re.IGNORECASE)
_CHANNELS = re.compile(r"c|.*channel.*", re.IGNORECASE)
_MARGIN = 4096  # frames read past a cut, since the resampler looks ahead


@dataclass(frozen=True)
class _Waveform:
    """The input that takes sound, and how it wants it. Called with a file, it gives a feed."""

    spec: InputSpec
    helpers: list[InputSpec]  # masks and lengths
    rate: int
    length: int | None  # where the model fixes it
    channels: int
    channel_axis: int | None  # among the axes of one sample

    def __call__(self, path: Path) -> Feed:
        sound = self._sound(path)[: self.length]
        count, length = len(sound), self.length or len(sound)
        check_values(in_memory(sound), InputSpec(self.spec.name, sound.dtype, None), str(path))
        if np.dtype(self.spec.dtype) == np.int16:
            sound = np.clip(np.rint(sound * 2**15), -(2**15), 2**15 - 1)
        sound = np.pad(sound, [(0, length - count), (0, 0)])
        values = sound[:, 0] if self.channel_axis is None else sound.swapaxes(1, self.channel_axis)
        feed = {self.spec.name: cast(values[None] if is_batched(self.spec) else values, self.spec)}
        for spec in self.helpers:
            values = np.arange(length) < count if MASK.search(spec.name) else np.array([count])
            feed[spec.name] = cast(values, spec).reshape(row_shape(spec, len(values), "value"))
        return feed

    def _sound(self, path: Path) -> Array:
        """From -1 to 1, as [time, channels] at the model's rate."""
        with _opened(path) as file:
            own, frames = file.samplerate, file.frames
            if self.length:
                frames = min(frames, self.length * own // self.rate + _MARGIN)
            if frames * max(1, self.rate / own) * file.channels * 4 > MAX_SAMPLE_BYTES:
                raise InputError(
                    f"{path} is past the limit of {MAX_SAMPLE_BYTES // GIB} GiB for one sample. "
                    "Cut it into shorter files."
                )
            sound = file.read(frames, "float32", always_2d=True)
        if sound.shape[1] != self.channels:
            sound = sound.mean(axis=1, keepdims=True).repeat(self.channels, axis=1)
        if own != self.rate:
            sound = import_extra("soxr").resample(sound, own, self.rate)
        if not len(sound):
            raise InputError(f"{path} holds no sound. Remove it.")
        return sound


def audio_parts(files: Files) -> Iterable[Part]:
    specs = required(files.inputs)
    helpers = [s for s in specs if MASK.search(s.name) or _LENGTH.fullmatch(s.name)]
    spec, *others = [spec for spec in specs if spec not in helpers] or specs
    if others:
        raise InputError(
            f"The sound in {files.root} feeds one input, but the model has {spec.name!r} and "
            f"{others[0].name!r}. Use --transform to fill both."
        )
    layout = _layout(spec)
    files.try_each(_rate)
    if not (rate := files.preprocess.sample_rate):
        raise InputError(
            "Nothing says at which rate the model takes sound. Give --sample-rate, which is 16000 "
            f"for most speech models. {files.paths[0]} has {_rate(files.paths[0])}."
        )
    batched = specs if is_batched(spec) and all(helper.shape for helper in helpers) else []
    return files.one_sample_each(_Waveform(spec, helpers, rate, *layout), batched)


def _layout(spec: InputSpec) -> tuple[int | None, int, int | None]:
    """The fixed length, the channels and their axis."""
    axes = [None] if spec.shape is None else list(spec.shape[is_batched(spec) :])
    channels, axis = 1, None
    if len(axes) == 2:
        is_last = axes[0] not in (1, 2) and (axes[1] in (1, 2) or _CHANNELS.fullmatch(str(axes[1])))
        axis = 1 if is_last else 0
        channels = size if isinstance(size := axes.pop(axis), int) else 1
    holds_sound = np.dtype(spec.dtype).kind == "f" or spec.dtype == np.int16
    if len(axes) != 1 or channels not in (1, 2) or spec.sequence or not holds_sound:
        raise InputError(
            f"The model's input {spec.name!r} ({spec.dtype}, shape {show(spec.shape or ())}) is no "
            "waveform. Use --transform to compute what it takes, such as a spectrogram."
        )
    return axes[0] if isinstance(axes[0], int) else None, channels, axis


def _rate(path: Path) -> int:
    with _opened(path) as file:
        return file.samplerate


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    soundfile = import_extra("soundfile")
    with parsing(path, "a sound file"):
        try:
            with soundfile.SoundFile(path) as file:
                yield file
        except soundfile.LibsndfileError as error:
            raise ValueError(error.error_string.rstrip(".")) from error
