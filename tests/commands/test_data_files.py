"""Every command takes every kind of file, and gives what the same samples in an .npz give."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import onnxq
from onnxq.cli import main
from tests.data.forms import WORDS, at, tokenizer, wav
from tests.support import normal, run, text_model
from tests.written import weight

COUNT = 24
FRAMES = np.int16(normal(COUNT, 80, std=5000))
LABELS = (FRAMES @ weight(80, 2)).argmax(1)
TRANSFORM = """
import numpy as np
def load(path):
    print("reading", path)
    return np.fromfile(path, "<i2") / 32768
"""


def dense():
    onnx.save(
        text_model("g (float[N,80] x) => (float[N,2] y) { y = MatMul(x, w) }", w=weight(80, 2)),
        at(Path("model"), "model.onnx"),
    )
    np.savez("same.npz", x=FRAMES / 32768, labels=LABELS)


def table():
    dense()
    np.savetxt("data.csv", np.column_stack([LABELS, FRAMES / 32768]), delimiter=";")
    return ["--data", "data.csv", "--label-column", "1"]


def in_classes(save, suffix):
    dense()
    order = np.argsort(LABELS, kind="stable")
    np.savez("same.npz", x=FRAMES[order] / 32768, labels=LABELS[order])
    for index, frames in enumerate(FRAMES):
        save(at(Path("data"), f"{LABELS[index]}/{index}{suffix}"), frames)
    return ["--data", "data"]


def sound():
    return [*in_classes(lambda path, x: wav(path, x, 8000), ".wav"), "--sample-rate", "8000"]


def transformed():
    Path("mine.py").write_text(TRANSFORM)
    return [*in_classes(lambda path, x: x.tofile(path), ".pcm"), "--transform", "mine.py:load"]


def text():
    model = text_model(
        """g (int64[N,5] input_ids) => (float[N,2] y) {
            e = Gather(table, input_ids) f = Flatten(e) y = MatMul(f, w) }""",
        table=normal(len(WORDS), 16),
        w=weight(80, 2),
    )
    onnx.save(model, at(Path("model"), "model.onnx"))
    tokenizer(Path("model"))
    words = np.random.default_rng(0).integers(4, 8, (COUNT, 3))
    ids = np.pad(words, [(0, 0), (1, 1)], constant_values=(1, 2))
    labels = run(model, {"input_ids": ids})[0].argmax(1)
    np.savez("same.npz", input_ids=ids, labels=labels)
    lines = [" ".join(WORDS[word] for word in row) for row in words]
    Path("data.tsv").write_text("".join(f"{a}\t{b}\n" for a, b in zip(lines, labels, strict=True)))
    return ["--data", "data.tsv", "--text-column", "1", "--label-column", "2"]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


MODEL, SAME = "model/model.onnx", ["--data", "same.npz"]


@pytest.mark.parametrize("kind", [table, sound, transformed, text])
def test_files_give_the_model_and_the_figures_of_their_arrays(kind, capsys):
    data = kind()
    for name, words in {"a.onnx": data, "b.onnx": SAME}.items():
        assert main(["quantize", MODEL, *words, "--all-integer", "-o", name, "--force"]) == 0
    assert onnx.load("a.onnx").graph == onnx.load("b.onnx").graph
    check = ["check", MODEL, "a.onnx", "--baseline", "base.json"]
    assert main([*check, *SAME, "--update-baseline"]) == 0
    capsys.readouterr()
    assert main([*check, *data, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["samples"] == COUNT


@pytest.mark.parametrize("kind", [transformed, text])
@pytest.mark.parametrize(
    "words",
    [
        "sensitivity",
        "finetune --epochs 1 --loss mse --checkpoint run.npz -o out.onnx --force",
        "search --epochs 1 --loss mse --average-bits 4 -o out.onnx --force",
    ],
)
def test_the_other_commands_take_them_too(words, kind, capsys):
    data = kind()
    command, *rest = words.split()
    for _ in range(1 + ("--checkpoint" in rest)):
        assert main([command, MODEL, *data, *rest]) == 0, capsys.readouterr().err


def test_the_samples_of_a_drop_are_read_in_the_same_way():
    text()
    options = {"text_column": 1, "max_drop": 1, "eval": "data.tsv", "metric": lambda *_: 1.0}
    assert onnxq.quantize(MODEL, "data.tsv", force=True, **options).model


def test_export_takes_them_and_the_model_remembers_its_sample_rate():
    data = sound()
    assert main(["quantize", MODEL, *data, "--all-integer", "-o", "a.onnx", "--force"]) == 0
    assert main(["check", MODEL, "a.onnx", "--data", "data"]) == 0
    assert main(["export", "a.onnx", "--data", "data", "-o", "firmware"]) == 0


def test_python_passes_the_function_itself():
    transformed()
    options = {"transform": lambda path: np.fromfile(path, "<i2") / 32768, "force": True}
    onnxq.quantize(MODEL, "data", report="page.html", **options)
    assert "Only Python can pass transform=" in Path("page.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("table", ["", "[quantize]\n"])
def test_neither_a_config_nor_a_model_can_name_code(table, capsys):
    data = sound()[:2]
    Path("mine.py").write_text("open('ran', 'w').close()")
    Path("q.toml").write_text(table + 'transform = "mine.py:load"')
    assert main(["quantize", MODEL, *data, "-o", "a.onnx", "--config", "q.toml"]) == 2
    assert "Type --transform in the command" in capsys.readouterr().err
    model = onnx.load(MODEL)
    record = {"onnxq.preprocess": '{"version": 2, "transform": "mine.py:load"}'}
    onnx.helper.set_model_props(model, record)
    with pytest.raises(onnxq.InputError, match=r"record onnxq\.preprocess"):
        onnxq.quantize(model, "data")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--transform mine.py:load --mean 0", "use --mean, since the data is read by --transform"),
        ("--text-column 1", "use --text-column, since the data is arrays"),
        ("--transform mine.py:load --report mine.py --overwrite", "mine.py is an input"),
        ("--encoding latin-99", "--encoding cannot be 'latin-99'"),
    ],
)
def test_options_that_cannot_be_heeded_are_refused(words, message, capsys):
    data = transformed()[:2] if "--transform" in words else SAME
    dense()
    assert main(["quantize", MODEL, *data, "-o", "a.onnx", *words.split()]) == 2
    assert message in capsys.readouterr().err


def regressor():
    """The model, with the same rows in a table that has float targets and in one that has none."""
    rows, w = normal(COUNT, 80), weight(80, 1)
    names = ",".join(f"f{column}" for column in range(80))
    form = {"delimiter": ",", "comments": ""}
    np.savetxt("priced.csv", np.hstack([rows @ w, rows]), header=f"price,{names}", **form)
    np.savetxt("bare.csv", rows, header=names, **form)
    return text_model("g (float[N,80] x) => (float[N,1] y) { y = MatMul(x, w) }", w=w)


@pytest.mark.parametrize("loss", ["auto", "fisher", "mse"])
def test_sensitivity_leaves_float_targets_out(loss):
    model = regressor()
    found = onnxq.sensitivity(model, "priced.csv", label_column="price", loss=loss)
    assert found.layers == onnxq.sensitivity(model, "bare.csv", loss=loss).layers
    assert "targets in priced.csv were not used" in found.notes[0]


def test_training_leaves_float_targets_out_only_when_told_to():
    model, options = regressor(), {"label_column": "price", "epochs": 1}
    assert onnxq.finetune(model, "priced.csv", **options).on_labels
    found = onnxq.finetune(model, "priced.csv", loss="distill", **options)
    assert found.model == onnxq.finetune(model, "bare.csv", epochs=1).model
    assert "targets in priced.csv were not used" in " ".join(found.notes)


@pytest.mark.parametrize("column", ["price", "1"])
def test_only_the_table_of_eval_needs_the_label_column(column):
    model, options = regressor(), {"label_column": column, "max_drop": 1, "effort": "fast"}
    assert onnxq.quantize(model, "bare.csv", eval="priced.csv", **options).passed
    with pytest.raises(onnxq.InputError, match=r"bare\.csv"):
        onnxq.quantize(model, "priced.csv", eval="bare.csv", **options)


def test_a_recording_does_not_go_through_the_transform():
    dense()
    with onnxq.record("recording") as recording:
        session = onnxruntime.InferenceSession(MODEL)
        for row in normal(COUNT, 1, 80):
            session.run(None, {"x": row})
    seen, feeds = [], recording.models[0].data

    def load(path):
        seen.append(path.name)
        return np.float32(FRAMES / 32768), LABELS

    options = {"transform": load, "effort": "fast"}
    assert onnxq.quantize(MODEL, feeds, eval="same.npz", max_drop=50, **options).passed
    assert seen == ["same.npz"]
    with pytest.raises(onnxq.InputError, match="Nothing would use --transform"):
        onnxq.quantize(MODEL, feeds, **options)
