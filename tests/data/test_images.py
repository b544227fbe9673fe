import numpy as np
import pytest
from PIL import Image

from onnxq.data import Preprocess, images, open_data
from onnxq.errors import InputError
from tests.data.forms import IMAGE, PIXELS, at, contents, spec

RAW = Preprocess(pixel_scale=1)
PICTURE = PIXELS[0].transpose(1, 2, 0)
MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def read(folder, image, inputs, preprocess=RAW, **saving):
    image = image if isinstance(image, Image.Image) else Image.fromarray(image)
    image.save(folder / "a.png", **saving)
    (batch,) = open_data(folder, inputs, preprocess).batches(4)
    return batch.feed["x"]


def noise(height, width):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), dtype=np.uint8)


def test_the_layout_comes_from_the_model(tmp_path):
    for inputs, preprocess, expected in [
        ([spec("N", 6, 5, 3, dtype=np.uint8)], None, PICTURE[None]),
        ([spec(3, 6, 5, dtype=np.float16)], RAW, np.float16(PIXELS[0])),
        ([spec("N", "num_channels", "H", "W")], RAW, np.float32(PIXELS[:1])),
        ([spec(2, 3, None, None)], RAW, np.float32(PIXELS[[0, 0]])),
    ]:
        got = read(tmp_path, PICTURE, inputs, preprocess)
        np.testing.assert_array_equal(got, expected, strict=True)


def test_grey_palette_and_alpha_images_become_rgb(tmp_path):
    grey, palette = PICTURE[..., 0], Image.fromarray(PICTURE).quantize(8)
    colours = np.reshape(palette.getpalette(), (-1, 3))[np.asarray(palette)]
    for image, expected in [
        (grey, np.dstack([grey] * 3)),
        (grey.astype(np.uint16) * 257, np.dstack([grey] * 3)),
        (palette, colours),
        (np.dstack([PICTURE, grey]), PICTURE),
    ]:
        np.testing.assert_array_equal(read(tmp_path, image, [spec(6, 5, 3)]), expected)
    np.testing.assert_array_equal(read(tmp_path, grey, [spec(1, 6, 5)]), grey[None])


def test_an_image_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # to be shown a quarter turn clockwise
    got = read(tmp_path, np.rot90(PICTURE), [spec(6, 5, 3)], exif=exif)
    np.testing.assert_array_equal(got, PICTURE)


def test_mean_and_std_follow_the_channel_order_of_the_model(tmp_path):
    options = Preprocess.from_options(bgr=True, pixel_scale="1/2", mean="1,2,3", std=4)
    got = read(tmp_path, PICTURE, [spec(6, 5, 3)], options)
    np.testing.assert_allclose(got, (PICTURE[..., ::-1] / 2 - [1, 2, 3]) / 4)
    got = read(tmp_path, PICTURE, [spec(6, 5, 3)], Preprocess.from_options("imagenet", bgr=True))
    np.testing.assert_allclose(got, ((PICTURE / 255 - MEAN) / STD)[..., ::-1], atol=1e-5)


@pytest.mark.parametrize(
    ("options", "sides", "resized", "box"),
    [
        ({}, (20, 20), (30, 20), (5, 0, 25, 20)),
        ({"resize": 24}, (20, 20), (36, 24), (8, 2, 28, 22)),
        ({"resize": 24}, ("H", "W"), (36, 24), (0, 0, 36, 24)),
        ({"resize": "20x20"}, (20, 20), (20, 20), (0, 0, 20, 20)),
        ({"resize": 80, "crop": "10x30"}, ("H", "W"), (120, 80), (45, 35, 75, 45)),
        ({"crop": 20}, (20, 20), (60, 40), (20, 10, 40, 30)),
        ({}, (20, "W"), (30, 20), (0, 0, 30, 20)),
    ],
)
def test_sizes_equal_a_resize_and_then_a_crop(options, sides, resized, box, tmp_path):
    image = Image.fromarray(noise(40, 60))
    got = read(tmp_path, image, [spec(*sides, 3)], Preprocess(pixel_scale=1, **options))
    expected = image.resize(resized, Image.Resampling.BILINEAR).crop(box)
    np.testing.assert_allclose(got, np.asarray(expected), atol=1)


@pytest.mark.parametrize("sides", [(224, 224), ("H", "W")])
def test_the_imagenet_preset_crops_only_what_is_not_cropped_yet(sides, tmp_path):
    preset, image = Preprocess.from_options("imagenet"), Image.fromarray(noise(375, 500))
    cropped = image.resize((341, 256), Image.Resampling.BILINEAR).crop((58, 16, 282, 240))
    for source, levels in ((image, 1.01), (cropped, 0.01)):
        got = read(tmp_path, source, [spec("N", *sides, 3)], preset)[0]
        np.testing.assert_allclose((got * STD + MEAN) * 255, np.asarray(cropped), atol=levels)


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        (["7/a", "10/deep/b"], [7, 10]),
        (["ant/a", "cat/b"], [0, 2]),
        (["ant/a", "b"], None),
    ],
)
def test_subfolders_give_labels(names, labels, tmp_path):
    (tmp_path / "bee").mkdir()
    for name in names:
        Image.fromarray(PICTURE).save(at(tmp_path, f"{name}.JPEG"))
    np.testing.assert_equal(contents(open_data(tmp_path, IMAGE, RAW))[1], labels)


def test_one_subfolder_is_not_a_class_and_arrays_are_not_preprocessed(tmp_path):
    Image.fromarray(PICTURE).save(at(tmp_path, "images/a.png"))
    data = open_data(tmp_path, IMAGE, RAW)
    assert (data.labelled, data.preprocess) == (False, RAW)
    data = open_data(PIXELS, IMAGE, Preprocess(pixel_scale=2))
    assert data.preprocess is None
    np.testing.assert_array_equal(contents(data)[0], PIXELS)


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (IMAGE, {}, "Give --preprocess imagenet"),
        (IMAGE, {"resize": 8, "bgr": True}, "Give --preprocess imagenet"),
        (IMAGE, {"mean": 0.5, "std": 0.5}, "Add --pixel-scale"),
        (IMAGE, {"mean": "1,2"}, "--mean has 2 values"),
        (IMAGE, {"pixel_scale": 1, "crop": 4}, "--crop 4 cannot give the 6x5"),
        (IMAGE, {"pixel_scale": 1, "resize": 4}, "--resize 4 cannot give"),
        (IMAGE, {"pixel_scale": 1, "letterbox": 6}, "--letterbox 6 cannot give the 6x5"),
        (IMAGE, {"pixel_scale": 1, "letterbox": "6x5", "crop": "6x5"}, "Leave out --resize"),
        (IMAGE, {"pixel_scale": 1, "pad_value": 0}, "--pad-value needs --letterbox"),
        (IMAGE, {"pixel_scale": 1, "letterbox": "6x5", "pad_value": "1,2"}, "has 2 values"),
        ([spec("N", 90)], {"pixel_scale": 1}, "no image"),
        ([spec("N", 3, 6, 5, dtype=np.uint8)], {"preset": "imagenet"}, "uint8 cannot hold"),
    ],
)
def test_options_that_do_not_suit_the_model_are_refused(inputs, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(tmp_path, PICTURE, inputs, Preprocess.from_options(**options))


def test_a_broken_or_huge_image_is_named_when_the_folder_is_opened(tmp_path, monkeypatch):
    path = tmp_path / "odd.jpg"
    Image.fromarray(noise(64, 64)).save(path)
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(InputError, match=r"odd\.jpg.*truncated"):
        open_data(tmp_path, IMAGE, RAW)
    monkeypatch.setattr(images, "MAX_IMAGE_PIXELS", 4000)
    with pytest.raises(InputError, match=r"odd\.jpg.*64x64 is past the limit"):
        open_data(tmp_path, IMAGE, RAW)


TWELVE_BITS = np.arange(30, dtype=np.uint16).reshape(6, 5) * 141


def test_16_bit_pixels_keep_their_levels(tmp_path):
    grey = [spec("N", 1, 6, 5)]
    stored = read(tmp_path, TWELVE_BITS, grey, Preprocess(pixel_scale=1 / 4095))
    np.testing.assert_allclose(stored[0, 0], TWELVE_BITS / 4095, rtol=1e-6)
    whole = read(tmp_path, TWELVE_BITS, [spec("N", 1, 6, 5, dtype=np.uint16)], None)
    np.testing.assert_array_equal(whole[0, 0], TWELVE_BITS)
    full_range = read(tmp_path, TWELVE_BITS * 16 + 1, grey)
    np.testing.assert_allclose(full_range[0, 0], (TWELVE_BITS * 16 + 1) / 257, rtol=1e-6)


def test_12_bits_in_16_are_not_read_as_a_black_picture(tmp_path):
    with pytest.raises(InputError, match="1/4095"):
        read(tmp_path, TWELVE_BITS, [spec("N", 1, 6, 5)])


def test_no_image_is_passed_over_for_its_suffix(tmp_path):
    for name, form in [("a.png", "PNG"), ("b.jfif", "JPEG"), ("c.TIF", "TIFF"), ("d.gif", "GIF")]:
        Image.fromarray(PICTURE).save(tmp_path / name, form)
    assert len(open_data(tmp_path, [spec("N", 3, 6, 5)], RAW)) == 4
    (tmp_path / "e.heic").write_bytes(b"ftypheic")
    with pytest.raises(InputError, match=r"e\.heic"):
        open_data(tmp_path, [spec("N", 3, 6, 5)], RAW)


@pytest.mark.parametrize(
    ("options", "sides", "size", "corner", "whole"),
    [
        ({"letterbox": 30}, (30, 30), (20, 30), (5, 0), (30, 30)),
        ({"letterbox": 91}, ("H", "W"), (61, 91), (15, 0), (91, 91)),
        ({"letterbox": "20x45"}, (20, 45), (20, 30), (0, 7), (20, 45)),
        ({"letterbox": 64, "multiple_of": 16}, ("H", "W"), (43, 64), (2, 0), (48, 64)),
        ({"letterbox": 64, "multiple_of": 16}, (64, 64), (43, 64), (10, 0), (64, 64)),
    ],
)
def test_a_letterbox_keeps_the_aspect_and_pads_evenly(
    options, sides, size, corner, whole, tmp_path
):
    image = Image.fromarray(noise(40, 60))
    expected = Image.new("RGB", whole[::-1], (114, 114, 114))
    expected.paste(image.resize(size[::-1], Image.Resampling.BILINEAR), corner[::-1])
    got = read(tmp_path, image, [spec(*sides, 3)], Preprocess(pixel_scale=1, **options))
    np.testing.assert_array_equal(got, np.asarray(expected))


@pytest.mark.parametrize(("value", "expected"), [(0, [-1, -1, -1]), ("2,4,127.5", [0, 1, 62.75])])
def test_the_pad_value_is_a_pixel_in_the_models_order(value, expected, tmp_path):
    options = Preprocess(letterbox=8, pad_value=value, bgr=True, mean=2, std=2)
    assert read(tmp_path, noise(2, 8), [spec(8, 8, 3)], options)[0, 0].tolist() == expected


@pytest.mark.parametrize(
    ("options", "sides", "size"),
    [
        ({"multiple_of": 32}, ("H", "W"), (32, 64)),
        ({"multiple_of": 128}, ("H", "W"), (128, 128)),
        ({"multiple_of": 32, "resize": 100}, ("H", "W"), (96, 160)),
        ({"multiple_of": 8}, (20, "W"), (20, 32)),
    ],
)
def test_free_sizes_are_rounded_to_the_nearest_multiple(options, sides, size, tmp_path):
    image = Image.fromarray(noise(40, 60))
    got = read(tmp_path, image, [spec(*sides, 3)], Preprocess(pixel_scale=1, **options))
    np.testing.assert_allclose(got, image.resize(size[::-1], Image.Resampling.BILINEAR), atol=1)


@pytest.mark.parametrize("suffix", [".jp2", ".tga", ".qoi", ".sgi", ".dds", ".dib"])
def test_rarer_formats_are_read(suffix, tmp_path):
    Image.fromarray(PICTURE).save(tmp_path / f"a{suffix}")
    np.testing.assert_array_equal(contents(open_data(tmp_path, IMAGE, RAW))[0], PIXELS[:1])


def test_every_format_that_pillow_decodes_by_itself_is_looked_for():
    others = {"BUFR", "GRIB", "HDF5", "MPEG", "EPS", "WMF"}
    known = Image.registered_extensions().items()
    suffixes = {suffix for suffix, name in known if name in Image.OPEN.keys() - others}
    assert suffixes <= set(images.IMAGE_SUFFIXES.split())


def test_postscript_is_never_run(tmp_path):
    Image.fromarray(PICTURE).save(tmp_path / "a.png", "EPS")
    with pytest.raises(InputError, match="no such format"):
        open_data(tmp_path, IMAGE, RAW)


def test_a_detectors_label_files_are_not_the_data(tmp_path):
    Image.fromarray(PICTURE).save(tmp_path / "a.png")
    for name in ("a.txt", "classes.txt"):
        (tmp_path / name).write_text("0 0.5 0.5 0.1 0.1")
    assert len(open_data(tmp_path, IMAGE, RAW)) == 1
