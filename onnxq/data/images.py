"""Image files, decoded and prepared for a model's input each time that they are read."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from onnxq.data import limits
from onnxq.data.parts import Part
from onnxq.data.preprocess import Preprocess
from onnxq.data.stored import in_memory, reading
from onnxq.data.values import cast, check_values, is_free, show
from onnxq.errors import InputError, brief
from onnxq.graph.interface import Array, InputSpec

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_CHANNELS = re.compile(r"c|.*channel.*", re.IGNORECASE)
_PRESET_SIDE = 224
_DEEP_SCALE = 1e-3  # a smaller --pixel-scale is meant for values past 255
_DARKEST_WHITE = 64  # of 255: 16-bit pixels that all lie under it may be of 10 to 14 bits
# Up to this many files, all are tried at once. Beyond it, a broken one is found when it is drawn.
_TRIED_AT_ONCE = 2048


@dataclass(frozen=True)
class _Target:
    spec: InputSpec
    batched: bool
    channels: int
    channels_first: bool
    size: tuple[int | None, int | None]  # height and width, where they are set


def image_parts(
    files: list[Path], labels: list[int] | None, spec: InputSpec, preprocess: Preprocess
) -> Iterator[Part]:
    target = _target(spec, preprocess)
    _check_normalization(target, preprocess)
    joined = (spec.name,) if target.batched else ()
    first = spec.shape[0] if spec.shape and target.batched else None
    batch_size = first if isinstance(first, int) and first else None
    for index, file in enumerate(files):
        if len(files) <= _TRIED_AT_ONCE:
            _try(file)
        label = None if labels is None else np.array([[labels[index]]], np.int64)
        column = partial(_read, str(file), target, preprocess)
        yield Part(str(file), 1, {spec.name: column}, label, joined, batch_size)


def _target(spec: InputSpec, preprocess: Preprocess) -> _Target:
    shape = spec.shape or ()
    if not _MODES.keys() & set(shape[-3:]):
        # Some exporters leave the channels free, and only name their axis.
        shape = tuple(3 if _CHANNELS.fullmatch(str(size)) else size for size in shape)
    if spec.sequence or len(shape) not in {3, 4} or not _MODES.keys() & {shape[-3], shape[-1]}:
        raise InputError(
            f"The model's input {spec.name!r} has the shape {show(shape)}, which shows no image "
            "with 1, 3 or 4 channels. Give the data as arrays in an .npz."
        )
    channels_first = shape[-3] in _MODES
    channels, *sides = shape[-3:] if channels_first else (shape[-1], *shape[-3:-1])
    height, width = (side if isinstance(side, int) else None for side in sides)
    _check_size(preprocess, height, width)
    if crop := preprocess.crop:
        height, width = crop[0], crop[-1]
    elif preprocess.crop_fraction and all(map(is_free, sides)):
        height = width = _PRESET_SIDE
    return _Target(spec, len(shape) == 4, int(channels or 0), channels_first, (height, width))


def _check_size(preprocess: Preprocess, height: int | None, width: int | None) -> None:
    if size := preprocess.crop:
        option, wrong = "crop", height not in {None, size[0]} or width not in {None, size[-1]}
    elif size := preprocess.resize:
        option, short = "resize", (size[0] < (height or 0), size[-1] < (width or 0))
        wrong = any(short) if len(size) == 2 else all(short)
    else:
        return
    if wrong:
        raise InputError(
            f"--{option} {'x'.join(map(str, size))} cannot give the {height or '?'}x{width or '?'} "
            f"images that the model takes. Change --{option}, or leave it out."
        )


def _check_normalization(target: _Target, preprocess: Preprocess) -> None:
    name, dtype = target.spec.name, np.dtype(target.spec.dtype)
    statistics = (*(preprocess.mean or ()), *(preprocess.std or ()))
    if dtype.kind not in "iu" and not statistics and preprocess.pixel_scale is None:
        raise InputError(
            f"The model's input {name!r} is {dtype}, and nothing says how its images are "
            "normalized. Give --preprocess imagenet, or --pixel-scale (1 for 0..255, 1/255 for "
            "0..1) with any --mean and --std."
        )
    if preprocess.pixel_scale is None and any(0 < value < 1 for value in statistics):
        raise InputError(
            "--mean and --std look meant for pixels in 0..1, but pixels are 0..255. "
            "Add --pixel-scale 1/255, or --pixel-scale 1 to keep them so."
        )
    for option, values in (("mean", preprocess.mean), ("std", preprocess.std)):
        if values and len(values) not in {1, target.channels}:
            raise InputError(
                f"--{option} has {len(values)} values, but the model's input {name!r} has "
                f"{target.channels} channel(s). Give one value, or one for each channel."
            )


def _read(file: str, target: _Target, preprocess: Preprocess, _index: int) -> Array:
    with _opened(Path(file)) as image:
        deep = image.mode[0] in "IF" or any(";16" in str(tile.args) for tile in image.tile)
        deep &= image.format != "BMP"  # whose 16 bits are those of a whole pixel
        ImageOps.exif_transpose(image, in_place=True)
        upright = _deep(image, file, target, preprocess) if deep else image
        if upright.mode != "F":
            upright = upright.convert(_MODES[target.channels])
        pixels = np.atleast_3d(np.array(_fit(upright, target, preprocess), np.float32))
    if pixels.shape[-1] < target.channels:
        pixels = np.dstack([pixels, pixels, pixels, np.full_like(pixels, 255)][: target.channels])
    if preprocess.bgr and target.channels > 1:
        pixels = pixels[..., [2, 1, 0, 3][: target.channels]]
    # Whole planes normalize faster than interleaved pixels.
    planes = np.ascontiguousarray(pixels.transpose(2, 0, 1))
    with np.errstate(all="ignore"):
        planes *= np.float32(preprocess.pixel_scale or 1)
        planes -= np.array(preprocess.mean or [0], np.float32)[:, None, None]
        planes /= np.array(preprocess.std or [1], np.float32)[:, None, None]
    check_values(in_memory(planes), target.spec, f"{file}, once normalized,")
    values = cast(planes if target.channels_first else planes.transpose(1, 2, 0), target.spec)
    return values[None] if target.batched else values


def _deep(image: Image.Image, file: str, target: _Target, preprocess: Preprocess) -> Image.Image:
    """An image of over 8 bits, with all of its levels: as stored, or scaled to 0..255."""
    values, dtype = np.asarray(image, np.float32), np.dtype(target.spec.dtype)
    as_stored = (preprocess.pixel_scale or 1) < _DEEP_SCALE or image.mode == "F"
    as_stored |= dtype.kind in "iu" and dtype.itemsize == 2
    if image.mode[0] not in "IF":  # of colours, Pillow has kept only the high bytes
        if not as_stored and values[..., :3].max() >= _DARKEST_WHITE:
            return image
    elif as_stored:
        return Image.fromarray(values)
    elif not (values % 257).any() or _DARKEST_WHITE <= values.max() / 257 <= 255:
        scaled = values / 257
        return Image.fromarray(np.rint(scaled).astype(np.uint8) if dtype.kind in "iu" else scaled)
    raise InputError(
        f"{file} has 16 bits a channel, and would lose levels or be too dark as 0..255. For grey "
        "images, a --pixel-scale such as 1/4095 reads the stored values. Otherwise give arrays."
    )


def _fit(image: Image.Image, target: _Target, preprocess: Preprocess) -> Image.Image:
    """Resize and crop in one step, so that only the pixels that are kept are computed."""
    source = np.array([image.height, image.width])
    resized = _resized(source, target, preprocess)
    kept = np.array([side or whole for side, whole in zip(target.size, resized, strict=True)])
    _check_pixels(int(kept[0]), int(kept[1]))
    corner = np.round((resized - kept) / 2)
    (top, left), (bottom, right) = (edge * source / resized for edge in (corner, corner + kept))
    size = int(kept[1]), int(kept[0])
    return image.resize(size, Image.Resampling.BILINEAR, (left, top, right, bottom))


def _resized(source: Array, target: _Target, preprocess: Preprocess) -> Array:
    """The height and width before the crop. They always cover the final size."""
    wanted = np.array([side or 0 for side in target.size])
    cover = max(wanted / source)
    if preprocess.resize and len(preprocess.resize) == 2:
        return np.maximum(preprocess.resize, wanted)
    if preprocess.resize:
        scale = max(preprocess.resize[0] / min(source), cover)
    elif preprocess.crop_fraction and (source != wanted).any():
        scale = cover / preprocess.crop_fraction
    else:
        scale = max(1, cover) if preprocess.crop or not cover else cover
    return np.maximum(np.floor(source * scale + 1e-6), np.maximum(wanted, 1)).astype(np.int64)


def _try(file: Path) -> None:
    with _opened(file) as image:
        image.draft(None, (1, 1))  # a JPEG is then decoded at an eighth of its size
        image.load()


def _check_pixels(height: int, width: int) -> None:
    if height * width > limits.MAX_IMAGE_PIXELS:
        raise ValueError(
            f"{height}x{width} is past the limit of {limits.MAX_IMAGE_PIXELS:,} pixels"
        )


@contextmanager
def _opened(file: Path) -> Iterator[ImageFile.ImageFile]:
    with reading(file), file.open("rb") as handle, warnings.catch_warnings(action="ignore"):
        try:
            with Image.open(handle, formats=_FORMATS) as image:
                _check_pixels(image.height, image.width)
                yield image
        except InputError:
            raise
        except Exception as error:  # the decoders raise many unrelated types on damaged bytes
            unknown = isinstance(error, UnidentifiedImageError)
            cause = (
                f"it is broken, or none of {', '.join(_FORMATS)}" if unknown else brief(error, 120)
            )
            raise InputError(
                f"Cannot decode the image {file}: {cause}. Replace or remove it."
            ) from error
