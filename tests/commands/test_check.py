import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxq
from onnxq.cli import main
from tests.support import normal, run, sqnr, text_model
from tests.verify.models import LAYERS, network, samples, write_files


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    write_files(tmp_path)
    monkeypatch.chdir(tmp_path)


def check(model, *options):
    return main(["check", "float.onnx", model, "--data", "eval.npz", *options])


def test_figures_are_those_of_plain_onnxruntime(capsys):
    assert check("bad.onnx", "--json") == 0
    found, data = json.loads(capsys.readouterr().out), samples()
    expected, got = (run(model, data)[0] for model in (network(), "bad.onnx"))
    assert found["sqnr_db"] == pytest.approx(sqnr(expected, got), abs=0.01)
    assert found["top1"] == pytest.approx(100 * (got.argmax(1) == data["labels"]).mean(), abs=0.01)
    assert found["megabytes"] == Path("bad.onnx").stat().st_size / 1e6
    assert not {"layers", "baseline"} & found.keys()


def test_a_baseline_is_written_then_held_then_moved(capsys):
    assert check("good.onnx", "--baseline", "b.json", "--update-baseline") == 0
    first = Path("b.json").read_bytes()
    assert check("good.onnx", "--baseline", "b.json") == 0
    capsys.readouterr()
    assert check("bad.onnx", "--baseline", "b.json") == 1
    printed = capsys.readouterr()
    assert "REGRESSED" in printed.out
    assert "SQNR of y is" in printed.err
    assert Path("b.json").read_bytes() == first
    assert check("bad.onnx", "--baseline", "b.json", "--update-baseline") == 0
    assert check("bad.onnx", "--baseline", "b.json") == 0


def test_a_model_that_misses_a_limit_does_not_become_the_baseline(capsys):
    assert check("bad.onnx", "--baseline", "b.json", "--update-baseline", "--max-drop", "1") == 1
    assert "was not written" in capsys.readouterr().err
    assert not Path("b.json").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--baseline none.json", "There is no baseline none.json"),
        ("--update-baseline", "--baseline is missing"),
        ("--baseline good.onnx --update-baseline", "does not end in .onnx"),
        ("--baseline other.json --update-baseline", "is not a baseline"),
        ("--baseline other.json --report other.json", "is an input"),
        ("--baseline b.json --update-baseline --report b.json", "two outputs"),
        ("--report eval.npz", "is an input"),
        ("--report nowhere/page.html", "Cannot write"),
    ],
)
def test_bad_input_is_refused_before_any_work(capsys, options, message):
    Path("other.json").write_text('{"name": "something else"}')
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert check("good.onnx", *options.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_layers_name_the_damage(capsys):
    assert check("bad.onnx", "--layers") == 0
    assert "Most error enters at 'project' (" in capsys.readouterr().out
    found = onnxq.check("float.onnx", "bad.onnx", "eval.npz", layers=True).to_json()
    assert [layer["name"] for layer in found["layers"]] == LAYERS
    assert found["noisiest_layers"] == ["project"]


def test_layers_that_cannot_be_found_are_an_error_but_leave_the_report(capsys):
    unrelated = text_model(
        "g (float[N, 3, 8, 8] x) => (float[N, 10] y) { f = Flatten(x) y = Slice(f, a, b, axis) }",
        a=[0], b=[10], axis=[1],
    )  # fmt: skip
    onnx.save(unrelated, "other.onnx")
    assert check("other.onnx", "--layers") == 2
    assert "No layer of the float model was found" in capsys.readouterr().err
    assert check("other.onnx", "--report", "page.html") == 0
    assert "No layer of the float model was found" in Path("page.html").read_text("utf-8")


def test_labels_that_do_not_fit_give_no_baseline():
    data = samples()
    data["labels"] = np.arange(len(data["labels"])) % 10 + 1
    models, update = ("float.onnx", "good.onnx"), {"baseline": "b.json", "update_baseline": True}
    with pytest.raises(onnxq.InputError, match="outside the model's 10 classes"):
        onnxq.check(*models, data, **update)
    assert not Path("b.json").exists()
    for limit in ("min_sqnr", "min_agreement"):
        result = onnxq.check(*models, data, **{limit: 20})
        assert result.passed and "Top-1 was not measured" in result.notes[0]
    targets = normal(len(data["labels"]), 4)  # no classes, and so no top-1 is lost
    assert onnxq.check(*models, data | {"labels": targets}, **update).baseline_written
