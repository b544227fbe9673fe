"""Image files, decoded and prepared for a model's input each time that they are read."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from onnxq.data.feeds import Files, only_input
from onnxq.data.parts import Part, cast, check_values, is_free, show
from onnxq.data.preprocess import Preprocess
from onnxq.data.stored import in_memory, parsing
from onnxq.errors import InputError
from onnxq.graph.interface import Array, Feed, InputSpec

MAX_IMAGE_PIXELS = 150_000_000
# Also some that need a plugin: a message is better than a class that shrinks unseen.
IMAGE_SUFFIXES = (
    ".jpg .jpeg .jpe .jfif .jif .pjpeg .pjp .png .apng .webp .bmp .dib .tif .tiff .gif .ppm .pgm "
    ".pbm .pnm .pfm .avif .avifs .heic .heif .jxl .jp2 .j2k .j2c .jpc .jpf .jpx .tga .icb .vda "
    ".vst .qoi .psd .ico .icns .cur .pcx .dcx .dds .blp .fit .fits .fli .flc .ftc .ftu .gbr .im "
    ".iim .msp .mpo .pcd .pxr .bw .rgb .rgba .sgi .ras .xbm .xpm"
)
# Pillow draws these by running Ghostscript or Windows on the file, and data must run no code.
_PROGRAMS = {"EPS", "WMF"}
_PAD_VALUE = 114  # YOLO's grey
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_CHANNELS = re.compile(r"c|.*channel.*", re.IGNORECASE)
_PRESET_SIDE = 224
_DEEP_SCALE = 1e-3  # a smaller --pixel-scale is meant for values past 255
_DARKEST_WHITE = 64  # of 255: 16-bit pixels that all lie under it may be of 10 to 14 bits


@dataclass(frozen=True)
class _ImageInput:
    """The input that takes images, and how it wants them. Called with a file, it gives a feed."""

    spec: InputSpec
    preprocess: Preprocess
    batched: bool
    channels: int
    channels_first: bool
    size: tuple[int | None, int | None]  # height and width, where they are set

    def __call__(self, path: Path) -> Feed:
        planes = _normalized(_pixels(path, self), self.preprocess)
        check_values(in_memory(planes), self.spec, f"{path}, once normalized,")
        values = cast(planes if self.channels_first else planes.transpose(1, 2, 0), self.spec)
        return {self.spec.name: values[None] if self.batched else values}


def image_parts(files: Files) -> Iterable[Part]:
    spec = only_input(files.inputs, str(files.root))
    target = _image_input(spec, files.preprocess)
    _check_normalization(target)
    files.try_each(_try)
    return files.one_sample_each(target, [spec] if target.batched else [])


def _image_input(spec: InputSpec, preprocess: Preprocess) -> _ImageInput:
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
    elif preprocess.crop_fraction and all(map(is_free, sides)) and not preprocess.letterbox:
        height = width = _PRESET_SIDE
    batched, size = len(shape) == 4, (height, width)
    return _ImageInput(spec, preprocess, batched, int(channels or 0), channels_first, size)


def _check_size(preprocess: Preprocess, height: int | None, width: int | None) -> None:
    if preprocess.letterbox and (preprocess.resize or preprocess.crop):
        raise InputError("--letterbox sets the size itself. Leave out --resize and --crop.")
    if preprocess.pad_value and not preprocess.letterbox:
        raise InputError("--pad-value needs --letterbox, since nothing else pads an image.")
    if size := preprocess.crop or preprocess.letterbox:
        option = "crop" if preprocess.crop else "letterbox"
        wrong = height not in {None, size[0]} or width not in {None, size[-1]}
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


def _check_normalization(target: _ImageInput) -> None:
    name, dtype, preprocess = target.spec.name, np.dtype(target.spec.dtype), target.preprocess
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
    given = {"mean": preprocess.mean, "std": preprocess.std, "pad-value": preprocess.pad_value}
    for option, values in given.items():
        if values and len(values) not in {1, target.channels}:
            raise InputError(
                f"--{option} has {len(values)} values, but the model's input {name!r} has "
                f"{target.channels} channel(s). Give one value, or one for each channel."
            )


def _pixels(path: Path, target: _ImageInput) -> Array:
    """The image at its final size, as [height, width, channels] in the model's order."""
    with _opened(path) as image:
        deep = image.mode[0] in "IF" or any(";16" in str(tile.args) for tile in image.tile)
        deep &= image.format != "BMP"  # whose 16 bits are those of a whole pixel
        ImageOps.exif_transpose(image, in_place=True)
        upright = _deep(image, path, target) if deep else image
        if upright.mode != "F":
            upright = upright.convert(_MODES[target.channels])
        sized = (
            _inside(upright, box) if (box := target.preprocess.letterbox) else _fit(upright, target)
        )
        pixels = np.atleast_3d(np.array(sized, np.float32))
    if pixels.shape[-1] < target.channels:
        pixels = np.dstack([pixels, pixels, pixels, np.full_like(pixels, 255)][: target.channels])
    if target.preprocess.bgr and target.channels > 1:
        pixels = pixels[..., [2, 1, 0, 3][: target.channels]]
    return _padded(pixels, box, target) if box else pixels


def _inside(image: Image.Image, box: tuple[int, ...]) -> Image.Image:
    """As large as fits into the box with its aspect kept."""
    scale = min(box[0] / image.height, box[-1] / image.width)
    width, height = (max(1, round(side * scale)) for side in image.size)
    return image.resize((width, height), Image.Resampling.BILINEAR)


def _padded(pixels: Array, box: tuple[int, ...], target: _ImageInput) -> Array:
    """In the centre of the box. With --multiple-of, a free side is padded only to the next one."""
    (height, width, channels), multiple = pixels.shape, target.preprocess.multiple_of
    rows, columns = (
        side + -side % multiple if multiple and not fixed else whole
        for side, whole, fixed in zip((height, width), (box[0], box[-1]), target.size, strict=True)
    )
    padded = np.full(
        (rows, columns, channels), target.preprocess.pad_value or _PAD_VALUE, np.float32
    )
    top, left = (rows - height) // 2, (columns - width) // 2
    padded[top : top + height, left : left + width] = pixels
    return padded


def _normalized(pixels: Array, preprocess: Preprocess) -> Array:
    """With the channels first, since whole planes normalize faster than interleaved pixels."""
    planes = np.ascontiguousarray(pixels.transpose(2, 0, 1))
    with np.errstate(all="ignore"):
        planes *= np.float32(preprocess.pixel_scale or 1)
        planes -= np.array(preprocess.mean or [0], np.float32)[:, None, None]
        planes /= np.array(preprocess.std or [1], np.float32)[:, None, None]
    return planes


def _deep(image: Image.Image, path: Path, target: _ImageInput) -> Image.Image:
    """An image of over 8 bits, with all of its levels: as stored, or scaled to 0..255."""
    values, dtype = np.asarray(image, np.float32), np.dtype(target.spec.dtype)
    as_stored = (target.preprocess.pixel_scale or 1) < _DEEP_SCALE or image.mode == "F"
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
        f"{path} has 16 bits a channel, and would lose levels or be too dark as 0..255. For grey "
        "images, a --pixel-scale such as 1/4095 reads the stored values. Otherwise give arrays."
    )


def _fit(image: Image.Image, target: _ImageInput) -> Image.Image:
    """Resize and crop in one step, so that only the pixels that are kept are computed."""
    source = np.array([image.height, image.width])
    resized = _resized(source, target)
    kept = np.array([side or whole for side, whole in zip(target.size, resized, strict=True)])
    corner = np.round((resized - kept) / 2)
    (top, left), (bottom, right) = (edge * source / resized for edge in (corner, corner + kept))
    multiple = target.preprocess.multiple_of or 1
    height, width = (
        fixed or max(1, round(int(side) / multiple)) * multiple
        for side, fixed in zip(kept, target.size, strict=True)
    )
    _check_pixels(height, width)
    return image.resize((width, height), Image.Resampling.BILINEAR, (left, top, right, bottom))


def _resized(source: Array, target: _ImageInput) -> Array:
    """The height and width before the crop. They always cover the final size."""
    wanted, preprocess = np.array([side or 0 for side in target.size]), target.preprocess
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


def _try(path: Path) -> None:
    with _opened(path) as image:
        image.draft(None, (1, 1))  # a JPEG is then decoded at an eighth of its size
        image.load()


def _check_pixels(height: int, width: int) -> None:
    if height * width > MAX_IMAGE_PIXELS:
        raise ValueError(f"{height}x{width} is past the limit of {MAX_IMAGE_PIXELS:,} pixels")


@contextmanager
def _opened(path: Path) -> Iterator[ImageFile.ImageFile]:
    with parsing(path, "an image") as file:
        Image.init()
        try:
            image = Image.open(file, formats=[name for name in Image.ID if name not in _PROGRAMS])
        except UnidentifiedImageError as error:
            raise ValueError("Pillow knows no such format") from error
        _check_pixels(image.height, image.width)
        yield image
