"""--metric, --lower-is-better, and a regressor's float targets."""

import json

import numpy as np
import onnx
import pytest

import onnxq
from onnxq.cli import main
from tests.support import normal, run, text_model

X = normal(200, 16)
SOURCE = """
import numpy as np
import onnxruntime

def error(outputs, targets):
    print("scoring")
    return np.abs(outputs["y"] - targets).mean()

def whole(model):
    data = np.load("eval.npz")
    y, = onnxruntime.InferenceSession(model).run(None, {"x": data["x"]})
    return np.abs(y - data["labels"]).mean()

def broken(outputs, labels):
    return outputs["logits"]

def short(outputs):
    return 1
"""


def regressor(noise=0.0, width=3):
    return text_model(
        f"""g (float[N, 16] x) => (float[N, {width}] y) {{
            h = MatMul(x, w)  r = Relu(h)  y = MatMul(r, v) }}""",
        w=normal(16, 64) + normal(16, 64, seed=1, std=noise),
        v=normal(64, width, std=0.1),
    )


def predict(model):
    return run(model, {"x": X})[0]


TARGETS = predict(regressor()) + normal(200, 3, std=0.5)
RISE = (
    np.abs(predict(regressor(0.2)) - TARGETS).mean() - np.abs(predict(regressor()) - TARGETS).mean()
)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, noise in {"float": 0, "near": 0.05, "far": 0.2}.items():
        onnx.save(regressor(noise), f"{name}.onnx")
    np.savez("eval.npz", x=X, labels=TARGETS)
    np.save("calib.npy", normal(64, 16, seed=1))
    (tmp_path / "own.py").write_text(SOURCE)

    def call(line):
        status, printed = main(line.split()), capsys.readouterr()
        text = " ".join((printed.out + printed.err).split())
        return status, json.loads(printed.out) if "--json" in line else text

    return call


@pytest.mark.parametrize("function", ["error", "whole"])
def test_an_error_may_rise_by_the_limit(command, function):
    line = f"check float.onnx far.onnx --data eval.npz --metric own.py:{function} --max-drop"
    status, result = command(f"{line} {RISE * 1.01} --lower-is-better --json")
    assert status == 0
    assert result["metric"] - result["float_metric"] == pytest.approx(RISE, rel=1e-4)
    status, text = command(f"{line} {RISE * 0.99} --lower-is-better")
    assert (status, "Your metric rose by" in text, "Top-1 was not" in text) == (1, True, False)
    assert command(f"{line} 0")[0] == 0


def test_a_baseline_keeps_the_direction(command):
    line = "--data eval.npz --metric own.py:error --baseline b.json"
    assert command(f"check float.onnx near.onnx {line} --lower-is-better --update-baseline")[0] == 0
    assert command(f"check float.onnx float.onnx {line} --lower-is-better")[0] == 0
    status, text = command(f"check float.onnx far.onnx {line} --lower-is-better")
    assert (status, "Your metric is" in text) == (1, True)
    status, text = command(f"check float.onnx far.onnx {line}")
    assert (status, "made with --lower-is-better" in text) == (2, True)


@pytest.mark.parametrize("metric", ["", "error", "whole"])
def test_the_smallest_model_stays_within_the_rise(command, metric):
    own = metric and f"--metric own.py:{metric} --lower-is-better"
    line = f"quantize float.onnx --data calib.npy -o out.onnx --eval eval.npz --max-drop 0.02 {own}"
    status, text = command(line)
    errors = [predict(model) - TARGETS for model in ("float.onnx", "out.onnx")]
    before, after = (np.abs(e).mean() if metric else np.sqrt(np.mean(e**2)) for e in errors)
    assert (status, "a rise of 0.02" in text) == (0, True)
    assert after - before <= 0.02
    assert f"{after - before:.4g}"[:6] in text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--metric own.py:broken", "--metric failed: KeyError: 'logits' (line 15"),
        ("--metric own.py:short", "must take (outputs, labels)"),
        ("--metric own.py:eror", "Did you mean 'error'"),
        ("--metric own.py", "Give FILE.py:FUNCTION"),
        ("--lower-is-better", "needs --metric"),
        ("--config c.toml", "cannot hold 'metric'"),
        ("--metric own.py:error --report own.py --overwrite", "own.py"),
    ],
)
def test_a_bad_metric_is_explained(command, tmp_path, options, message):
    (tmp_path / "c.toml").write_text('metric = "own.py:error"')
    status, text = command(f"check float.onnx far.onnx --data eval.npz {options}")
    assert (status, message in text) == (2, True)


@pytest.mark.parametrize("form", [np.asarray, np.ravel, np.round])
def test_a_regressor_is_judged_on_its_targets(form):
    models = regressor(width=1), regressor(0.2, width=1)
    targets = predict(models[0]) + normal(200, 1, std=0.5)
    result = onnxq.check(*models, (X, form(targets)), max_drop=0.01)
    errors = [np.sqrt(np.mean((predict(m) - form(targets).reshape(-1, 1)) ** 2)) for m in models]
    assert [result.float_rmse, result.rmse] == pytest.approx(errors, rel=1e-5)
    assert result.failures[0].startswith("RMS error rose by")
    assert (result.notes, result.top1) == ((), None)
    low, high = result.main.interval
    assert 0 < low < errors[1] - errors[0] < high


def test_a_regressors_baseline_holds_its_error_and_its_targets(tmp_path):
    def check(noise, targets, **options):
        models = regressor(), regressor(noise)
        return onnxq.check(*models, (X, targets), baseline=tmp_path / "b.json", **options)

    check(0.05, TARGETS, update_baseline=True)
    assert check(0.05, TARGETS).passed
    assert any(text.startswith("RMS error is") for text in check(0.2, TARGETS).failures)
    with pytest.raises(onnxq.InputError, match="not that of the baseline"):
        check(0.05, TARGETS + 1)


@pytest.mark.parametrize("targets", [TARGETS[:, :2], normal(200, 3, seed=5)])
def test_targets_of_another_shape_or_of_other_samples_judge_nothing(targets):
    data = (X, targets)
    assert onnxq.check(regressor(), regressor(0.2), data).rmse is None
    with pytest.raises(onnxq.InputError, match="first output's shape"):
        onnxq.check(regressor(), regressor(0.2), data, max_drop=1)
    with pytest.raises(onnxq.InputError, match="first output's shape"):
        onnxq.quantize(regressor(), X, max_drop=1, eval=data)


def table(path, labels):
    rows = [",".join(map(str, [*x, label])) for x, label in zip(X, labels, strict=True)]
    path.write_text("\n".join([",".join([*"abcdefghijklmnop", "label"]), *rows]))
    return path


@pytest.mark.parametrize(
    ("width", "labels", "shape"),
    [(1, X[:, 0], (200, 1)), (1, np.arange(200), (200, 1)), (3, np.arange(200) % 3, (200,))],
)
def test_a_tables_labels_have_the_shape_of_a_column_of_results(tmp_path, width, labels, shape):
    seen = []

    def metric(outputs, given):
        seen.append(given)
        return 1

    model = regressor(width=width)
    onnxq.check(model, model, table(tmp_path / "t.csv", labels), metric=metric)
    assert seen[0].shape == shape
    assert seen[0].ravel() == pytest.approx(labels)
    onnxq.check(model, model, (X, labels), metric=metric)
    assert seen[-1].shape == (200,)


def test_a_baseline_refuses_another_metric(tmp_path):
    path = tmp_path / "b.json"

    def check(score, **options):
        models = regressor(), regressor(0.05)
        return onnxq.check(*models, X, metric=lambda *_: score, baseline=path, **options)

    check(2, update_baseline=True)
    assert check(2.009).passed
    for score in (2.011, 1.989):
        with pytest.raises(onnxq.InputError, match="another metric or another float model"):
            check(score)
    old = json.loads(path.read_text()) | {"version": 1}
    del old["float_metric"], old["figures"]["channel_sqnr_db"]
    path.write_text(json.dumps(old))
    assert check(3).passed


@pytest.mark.parametrize(("width", "names"), [(3, ["cat", "fox"]), (1, ["yes"])])
def test_names_that_lack_a_class_are_not_numbered(tmp_path, width, names):
    model, data = regressor(width=width), table(tmp_path / "t.csv", np.resize(names, 200))
    result = onnxq.check(model, model, data)
    assert (result.top1, "name only" in result.notes[0]) == (None, True)
    for options in ({"max_drop": 1}, {"metric": lambda *_: 1}):
        with pytest.raises(onnxq.InputError, match=r"name only .* Give class numbers"):
            onnxq.check(model, model, data, **options)
    whole = table(tmp_path / "t.csv", np.resize([*names, "dog"], 200))
    assert onnxq.check(model, model, whole).top1 is not None


def test_agreement_without_classes_points_to_the_samples_too():
    model = regressor(width=1)
    with pytest.raises(onnxq.InputError, match="check that the samples are prepared"):
        onnxq.check(model, model, X, min_agreement=99)
