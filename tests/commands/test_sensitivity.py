import json

import numpy as np
import onnx
import pytest
from scipy.special import softmax

import onnxq
from onnxq.cli import main
from tests.support import normal, run, sqnr, text_model

V, W = normal(64, 96, std=0.1), normal(96, 5, std=0.2)
X, LABELS = normal(10, 64), np.arange(10) % 5


def network(middle="Tanh", batch="N"):
    return text_model(
        f"""g (float[{batch}, 64] x) => (float[{batch}, 5] y) {{
            [file] a = MatMul(x, v)
            h = {middle}(a)
            [head] y = MatMul(h, w)
        }}""",
        v=V,
        w=W,
    )


def by_hand(loss="cross-entropy", middle="Tanh"):
    """[samples, *weight shape] for both layers."""
    hidden, target = (np.tanh if middle == "Tanh" else np.arcsinh)(X @ V), np.eye(5)[LABELS]
    out = hidden @ W
    slope = softmax(out, 1) - target if loss == "cross-entropy" else 2 * (out - target) / 5
    inner = slope @ W.T * (1 - hidden**2 if middle == "Tanh" else 1 / np.cosh(hidden))
    return {
        "file": np.abs(X[:, :, None] * inner[:, None]),
        "head": np.abs(hidden[:, :, None] * slope[:, None]),
    }


@pytest.mark.parametrize(
    ("loss", "reduce", "batch"),
    [("cross-entropy", "mean", "N"), ("cross-entropy", "min", 4), ("mse", "max", "N")],
)
def test_each_weights_value_is_its_derivative_sample_by_sample(loss, reduce, batch):
    found = onnxq.sensitivity(
        network(batch=batch), (X, LABELS), loss=loss, reduce=reduce, per="weight"
    )
    for name, values in by_hand(loss).items():
        expected = getattr(values, reduce)(0)
        np.testing.assert_allclose(found.values[name], expected, rtol=1e-3, atol=1e-6)


def test_channels_and_layers_take_the_mean_and_are_saved(tmp_path):
    found = onnxq.sensitivity(network(), (X, LABELS), per="channel", save=tmp_path / "s.npz")
    assert (found.loss, [row.name for row in found.layers]) == ("cross-entropy", ["head", "file"])
    with np.load(tmp_path / "s.npz") as saved:
        for row in found.layers:
            expected = by_hand()[row.name].mean((0, 1))
            np.testing.assert_allclose(saved[row.name], expected, rtol=1e-3)
            assert row.value == pytest.approx(expected.mean(), rel=1e-3)
            assert row.largest_at == (expected.argmax(),)


def test_without_labels_a_probe_stands_in_for_them():
    found = onnxq.sensitivity(network(), X)
    assert found.loss == "fisher"
    assert found.values["head"] == pytest.approx(by_hand()["head"].mean(), rel=0.5)
    assert onnxq.sensitivity(network(), X, loss="mse").values["file"] > 0
    with pytest.raises(onnxq.InputError, match="needs labels"):
        onnxq.sensitivity(network(), X, loss="cross-entropy")


@pytest.mark.parametrize(
    ("shift", "loss", "noted"), [(0, "auto", False), (1, "auto", True), (1, "fisher", False)]
)
def test_labels_that_the_model_gets_by_chance_are_named(shift, loss, noted):
    x = normal(40, 64)
    labels = (run(network(), {"x": x})[0].argmax(1) + shift) % 5
    said = " ".join(onnxq.sensitivity(network(), (x, labels), loss=loss).to_json()["notes"])
    assert ("gets 0.0% of the labels right" in said) == noted


def test_an_op_with_no_rule_is_named_and_measured_past():
    found = onnxq.sensitivity(network("Asinh"), (X, LABELS), threshold="50%", high=8, low=4)
    assert {row.name: row.no_gradient for row in found.layers} == {"file": "Asinh", "head": None}
    assert found.values["file"] == pytest.approx(by_hand(middle="Asinh")["file"].mean(), rel=1)
    assert {n: e.weight_bits for n, e in found.plan.items()} == {"file": 4, "head": 8}


@pytest.mark.parametrize("per", ["channel", "weight"])
def test_a_finer_plan_lies_between_its_two_widths(per, tmp_path):
    plan, data = tmp_path / "plan.json", normal(64, 64)
    onnxq.sensitivity(network(), data, plan, per=per, threshold="90%", high=8, low=3)
    mixed, low, high = (
        onnxq.quantize(network(), data, all_integer=True, **options)
        for options in ({"plan": plan}, {"weight_bits": 3}, {})
    )
    feed = {"x": normal(200, 64)}
    scores = [sqnr(run(network(), feed), run(r.model, feed)) for r in (low, mixed, high)]
    assert scores == sorted(scores)
    assert low.bytes < mixed.bytes < high.bytes
    assert mixed.float_kernels == 0


def test_the_command_lists_what_it_changed_in_a_plan(tmp_path, capsys):
    onnx.save(network(), tmp_path / "m.onnx")
    np.savez(tmp_path / "d.npz", x=X, labels=LABELS)
    old, new = tmp_path / "old.json", tmp_path / "new.json"
    layers = {"file": {"weight_bits": 5, "input_bits": 6}, "head": {"weight_bits": 5}}
    old.write_text(json.dumps({"version": 1, "layers": layers}))
    command = ["sensitivity", str(tmp_path / "m.onnx"), "--data", str(tmp_path / "d.npz")]
    command += ["--from", str(old), "--threshold", "50%", "--high", "6-8", "--low", "3"]

    assert main([*command, "--only-below", "--invert", "--json", "-o", str(new)]) == 0
    (change,) = json.loads(capsys.readouterr().out)["changes"]
    assert (change["layer"], change["before"], change["after"]) == ("file", "5", "6")
    layers["file"]["weight_bits"] = 6
    assert json.loads(new.read_text())["layers"] == layers

    assert main(command) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["file", "5", "3", "the", "layer"] in lines
    assert main([*command, "-o", str(old)]) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"high": 8}, "--high needs --threshold"),
        ({"from_": "p.json"}, "--from needs --threshold"),
        ({"threshold": 1, "high": 8}, "needs --low"),
        ({"threshold": "101%", "high": 8, "low": 4}, "percentile"),
        ({"threshold": "nan", "high": 8, "low": 4}, "percentile"),
        ({"threshold": 1, "high": "8-6", "low": 4}, "a range such as"),
        ({"threshold": 1, "high": 3, "low": 8}, "--invert"),
        ({"threshold": 1, "high": "float", "low": 4, "per": "channel"}, "whole layers"),
        ({"threshold": 1, "high": 8, "low": "2-4", "per": "weight"}, "whole layers"),
    ],
)
def test_half_a_rule_is_refused(options, message):
    with pytest.raises(onnxq.InputError, match=message):
        onnxq.sensitivity(network(), X, **options)
