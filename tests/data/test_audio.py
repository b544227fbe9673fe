import sys

import numpy as np
import pytest
import soundfile

from onnxq.data import Preprocess, open_data
from onnxq.errors import InputError
from tests.data.forms import at, contents, spec, wav

AT_8K = Preprocess(sample_rate=8000)
FRAMES = np.array([[0, 8192], [16384, -8192], [-32768, 0]])
MONO = [0.125, 0.125, -0.5]


def feed(folder, inputs):
    (batch,) = open_data(folder, inputs, AT_8K).batches(4)
    return {name: value.tolist() for name, value in batch.feed.items()}


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        (("N", "T"), [MONO]),
        ((None,), MONO),
        ((1, 1, "T"), [[MONO]]),
        (("batch", "channels", "samples"), [[MONO]]),
        (("N", 3, 1), [[[value] for value in MONO]]),
        (("N", 2, "T"), [[[0, 0.5, -1], [0.25, -0.25, 0]]]),
        (("N", 5), [[*MONO, 0, 0]]),
        (("N", 2), [MONO[:2]]),
    ],
)
def test_the_layout_comes_from_the_model(shape, expected, tmp_path):
    wav(tmp_path / "a.wav", FRAMES, 8000)
    assert feed(tmp_path, [spec(*shape)]) == {"x": expected}


def test_masks_lengths_and_16_bit_inputs(tmp_path):
    wav(tmp_path / "a.wav", FRAMES[:, 0], 8000)
    inputs = [
        spec("N", 4, dtype=np.int16),
        spec("N", 4, name="attention_mask", dtype=np.int32),
        spec("N", name="length", dtype=np.int64),
    ]
    expected = {"x": [[0, 16384, -32768, 0]], "attention_mask": [[1, 1, 1, 0]], "length": [3]}
    assert feed(tmp_path, inputs) == expected


@pytest.mark.parametrize("length", ["T", 2000])
@pytest.mark.parametrize("rate", [4000, 44100])
def test_resampling_keeps_a_tone_and_drops_what_would_alias(rate, length, tmp_path):
    time = np.arange(rate) / rate
    sound = 0.5 * np.sin(2 * np.pi * 440 * time) + 0.3 * np.sin(2 * np.pi * 6000 * time)
    soundfile.write(tmp_path / "a.flac", sound, rate, "PCM_24")
    (got,) = feed(tmp_path, [spec("N", length)])["x"]
    assert len(got) == (8000 if length == "T" else length)
    expected = 0.5 * np.sin(2 * np.pi * 440 * np.arange(len(got)) / 8000)
    np.testing.assert_allclose(got[300:7700], expected[300:7700], atol=1e-3)


def test_subfolders_give_labels_and_transcripts_are_passed_over(tmp_path):
    for name in ("no/é.WAV", "yes/a.wav"):
        wav(at(tmp_path, name), FRAMES, 8000)
    for name in "abc":
        at(tmp_path, f"{name}.txt").write_text("yes")
    data = open_data(tmp_path, [spec("N", "T")], AT_8K)
    assert (contents(data)[1].tolist(), data.preprocess) == ([0, 1], AT_8K)


@pytest.mark.parametrize(
    ("inputs", "preprocess", "message"),
    [
        ([spec("N", "T")], None, r"Give --sample-rate.*a\.wav has 8000"),
        ([spec("N", 80, 3000)], AT_8K, "is no waveform. Use --transform"),
        ([spec("N", "T"), spec(2, "N", 64, name="state")], AT_8K, "'x' and 'state'"),
    ],
)
def test_what_cannot_be_fed_is_refused(inputs, preprocess, message, tmp_path):
    with pytest.raises(InputError, match=message):
        open_data(wav(tmp_path / "a.wav", FRAMES, 8000), inputs, preprocess)


def test_broken_empty_and_infinite_files_are_named(tmp_path):
    at(tmp_path, "broken/a.wav").write_bytes(b"RIFF")
    wav(at(tmp_path, "empty/a.wav"), [], 16000)
    soundfile.write(at(tmp_path, "nan/a.wav"), [np.nan], 8000, "FLOAT")
    for name, message in {"broken": "is damaged", "empty": "no sound", "nan": "NaN"}.items():
        with pytest.raises(InputError, match=rf"a\.wav.*{message}"):
            feed(tmp_path / name, [spec("N", "T")])


def test_a_missing_package_is_named_with_its_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "soundfile", None)
    with pytest.raises(InputError, match="pip install soundfile soxr"):
        feed(wav(tmp_path / "a.wav", FRAMES, 8000), [spec("N", "T")])
