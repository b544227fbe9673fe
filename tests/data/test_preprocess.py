import pytest

from onnxq.data import Preprocess
from onnxq.errors import InputError


def test_no_options_and_no_record_give_none():
    assert Preprocess.from_options(None, resize=None, bgr=False) is None
    assert Preprocess.from_metadata({"author": "someone"}) is None


def test_options_override_the_preset_and_survive_the_metadata():
    options = Preprocess.from_options("imagenet", resize="48x64", crop=32, mean=0, std=None)
    assert (options.resize, options.crop, options.mean) == ((48, 64), (32,), (0,))
    assert (options.pixel_scale, options.std) == (1 / 255, (0.229, 0.224, 0.225))
    assert Preprocess.from_metadata(options.to_metadata()) == options


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"preset": "imagnet"}, "Did you mean 'imagenet'"),
        ({"resize": "big"}, "--resize cannot be 'big'"),
        ({"crop": 0}, "--crop cannot be 0"),
        ({"crop": "1x2x3"}, "--crop"),
        ({"pixel_scale": "1/0"}, "--pixel-scale"),
        ({"pixel_scale": "1/2/3"}, "--pixel-scale"),
        ({"mean": "nan"}, "--mean"),
        ({"std": [1, 0, 1]}, "--std"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(InputError, match=message):
        Preprocess.from_options(**options)


@pytest.mark.parametrize("record", ["", "[]", '{"version": 3}', '{"version": 1, "flip": true}'])
def test_a_record_that_is_not_understood_is_refused(record):
    with pytest.raises(InputError, match=r"onnxq\.preprocess"):
        Preprocess.from_metadata({"onnxq.preprocess": record})


def test_a_later_record_asks_for_an_upgrade():
    with pytest.raises(InputError, match="Upgrade onnxq"):
        Preprocess.from_metadata({"onnxq.preprocess": '{"version": 3}'})


def test_only_a_record_with_newer_options_has_the_newer_version():
    old = {"onnxq.preprocess": '{"version":1,"resize":[256],"pixel_scale":0.5,"bgr":true}'}
    assert Preprocess.from_metadata(old).to_metadata() == old
    new = Preprocess.from_options(letterbox="640", pad_value=0)
    assert new.to_metadata() == {
        "onnxq.preprocess": '{"version":2,"letterbox":[640],"pad_value":[0.0]}'
    }
    assert Preprocess.from_metadata(new.to_metadata()) == new
