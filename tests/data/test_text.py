import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxq.data import FileOptions, Preprocess, open_data
from onnxq.errors import InputError
from tests.data.forms import WORDS, at, contents, spec, tokenizer

BERT = ("input_ids", "attention_mask", "token_type_ids", "position_ids")


def inputs(*shape, names=BERT, dtype=np.int64):
    return [spec(*shape, name=name, dtype=dtype) for name in names]


def feeds(folder, text, specs, preprocess=None, name="a.txt", settings=None, **options):
    at(folder, name).write_bytes(text if isinstance(text, bytes) else text.encode())
    options = FileOptions(tokenizer=tokenizer(folder, **settings or {}), **options)
    batches = open_data(folder / name, specs, preprocess, options).batches(1)
    return [{name: value.tolist() for name, value in batch.feed.items()} for batch in batches]


def test_masks_types_and_positions_are_filled_in(tmp_path):
    table = "first,second\ngood film,very bad\n"
    (feed,) = feeds(tmp_path, table, inputs("N", 8), name="a.csv", text_columns=("first", "second"))
    assert feed == {
        "input_ids": [[1, 4, 6, 2, 7, 5, 2, 3]],
        "attention_mask": [[1, 1, 1, 1, 1, 1, 1, 0]],
        "token_type_ids": [[0, 0, 0, 0, 1, 1, 1, 0]],
        "position_ids": [[0, 1, 2, 3, 4, 5, 6, 7]],
    }


@given(
    lines=st.lists(st.lists(st.integers(4, 9), min_size=1, max_size=40), min_size=1, max_size=4),
    fixed=st.none() | st.integers(3, 40),
    most=st.none() | st.integers(3, 40),
)
def test_a_line_is_cut_and_padded_but_keeps_its_special_tokens(
    lines, fixed, most, tmp_path_factory
):
    text = "\n\n".join(" ".join(WORDS[word] for word in line) for line in lines)
    folder, specs = tmp_path_factory.mktemp("text"), inputs("batch", fixed)
    limit = min(fixed or 512, most or 512)
    found = feeds(folder, text, specs, Preprocess(max_tokens=most))
    for line, feed in zip(lines, found, strict=True):
        ids = [1, *line[: limit - 2], 2]
        padding = (fixed or min(32 if len(ids) <= 32 else 64, limit)) - len(ids)
        assert feed["input_ids"] == [ids + [3] * padding]
        assert feed["attention_mask"] == [[1] * len(ids) + [0] * padding]


def test_without_a_mask_nothing_is_padded(tmp_path):
    assert feeds(tmp_path, "bad\n", inputs("N", "T", names=["x"])) == [{"x": [[1, 5, 2]]}]
    assert feeds(tmp_path, "bad\n", inputs("T", names=["x"])) == [{"x": [1, 5, 2]}]


def test_the_tokenizers_own_limit_and_padding_hold(tmp_path):
    padding = {"strategy": "BatchLongest", "direction": "Left", "pad_id": 9}
    settings = {"padding": padding, "truncation": {"max_length": 4}}
    short, long = feeds(tmp_path, "bad\nvery good film", inputs(1, "T"), settings=settings)
    assert (short["input_ids"], short["position_ids"]) == ([[9, 1, 5, 2]], [[0, 0, 1, 2]])
    assert long["input_ids"] == [[1, 7, 4, 2]]


def test_inputs_keep_their_own_names_and_types(tmp_path):
    specs = inputs("N", "T", names=["input_word_ids:0", "segment_ids:0"], dtype=np.int32)
    specs.append(spec("N", "T", name="input_mask:0", dtype=bool))
    (feed,) = feeds(tmp_path, "bad", specs, Preprocess(multiple_of=4))
    assert list(feed.values()) == [[[1, 5, 2, 3]], [[0] * 4], [[True, True, True, False]]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(encoding, end, tmp_path):
    text, specs = f"café{end} {end}bad{end}".encode(encoding), inputs("N", "T", names=["x"])
    if encoding == "cp1252":
        with pytest.raises(InputError, match=r"Line 1 of .*--encoding cp1252"):
            feeds(tmp_path, text, specs)
    found = feeds(tmp_path, text, specs, encoding="cp1252" if encoding != "utf-8" else None)
    assert found == [{"x": [[1, 8, 2]]}, {"x": [[1, 5, 2]]}]


def test_a_model_of_strings_needs_no_tokenizer_and_subfolders_give_labels(tmp_path):
    at(tmp_path, "neg/a.txt").write_text("bad\ndull")
    at(tmp_path, "pos/a.txt").write_text("good")
    values, labels = contents(open_data(tmp_path, [spec("N", 1, dtype=object)]))
    assert (values.tolist(), labels.tolist()) == ([["bad"], ["dull"], ["good"]], [0, 0, 1])


@pytest.mark.parametrize("model", ["model.onnx", "onnx/model.onnx"])
def test_the_tokenizer_is_found_beside_the_model(model, tmp_path):
    (text := tmp_path / "a.txt").write_text("bad")
    options = FileOptions(model_files=(tmp_path / "repository" / model,))
    with pytest.raises(InputError, match="give --tokenizer"):
        open_data(text, inputs("N", 3), None, options)
    tokenizer(tmp_path / "repository")
    values, _ = contents(open_data(text, inputs("N", 3), None, options), name="input_ids")
    assert values.tolist() == [[1, 5, 2]]


@pytest.mark.parametrize(
    ("specs", "settings", "message"),
    [
        (inputs("N", "T", names=["past", "input_ids"]), {}, "cannot fill the input 'past'"),
        (inputs("T", "N"), {}, r"needs \[batch, tokens\]"),
        (inputs("N", 1), {}, "tokenizer"),
        (inputs("N", "T"), {"model": 3}, r"is not a tokenizer\.json"),
        (inputs("N", "T"), {"truncation": [1]}, r"is not a tokenizer\.json"),
    ],
)
def test_what_cannot_be_fed_is_refused(specs, settings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        feeds(tmp_path, "bad", specs, settings=settings)


def test_a_missing_package_is_named_with_its_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(InputError, match="pip install tokenizers"):
        feeds(tmp_path, "bad", inputs("N", "T"))
