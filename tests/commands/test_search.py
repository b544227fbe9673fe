import json

import numpy as np
import onnx
import pytest

import onnxq
from onnxq.cli import main
from onnxq.spec.plan import LayerPlan, save_plan
from tests.support import normal, run, sqnr, text_model
from tests.train.tasks import classifier, labelled, top1

MACS = {"first": 216 * 16, "second": 576 * 16, "last": 128}


def test_the_command_keeps_a_budget_of_bit_operations(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(classifier(), "model.onnx")
    np.savez("train.npz", **labelled(256))
    line = "search model.onnx --data train.npz -o out.onnx --bitops 3x3 --new-task"
    assert main([*line.split(), "--save-plan", "plan.json", "--save-fractional", "f.onnx"]) == 0
    assert "Searched" in capsys.readouterr().out
    unseen = labelled(200, seed=1)
    assert top1("out.onnx", unseen) > 90 and top1("f.onnx", unseen) > 70

    def bit_operations(widths):
        return sum(MACS[name] * weights * inputs for name, (weights, inputs) in widths.items())

    limit = bit_operations({"first": (3, 8), "second": (3, 3), "last": (3, 3)})
    plan = onnxq.finetune("model.onnx", "train.npz", plan="plan.json", epochs=0, new_task=True).plan
    assert (
        0.8 * limit
        < bit_operations({n: (e.weight_bits, e.input_bits) for n, e in plan.items()})
        <= limit
    )
    recorded = {entry.key: entry.value for entry in onnx.load("f.onnx").metadata_props}
    layers = json.loads(recorded["onnxq.fractional"])["layers"]
    searched = {
        n: (sides["weight_bits"], sides.get("input_bits", 8)) for n, sides in layers.items()
    }
    assert bit_operations(searched) <= limit
    assert any(width % 1 for pair in searched.values() for width in pair)


def test_a_plan_and_the_bit_choices_limit_the_search(tmp_path):
    save_plan({"last": LayerPlan(8)}, tmp_path / "plan.json")
    options = {"average_bits": 5.6, "bit_choices": "4,8", "plan": tmp_path / "plan.json"}
    result = onnxq.search(
        classifier(), labelled(48), new_task=True, epochs=1, activation_bits=5, **options
    )
    bits = {name: entry.weight_bits for name, entry in result.plan.items()}
    assert bits == {"first": 8, "second": 4, "last": 8}
    assert result.plan["second"].input_bits == 5 and list(result.fractional_widths) == [
        "first",
        "second",
    ]
    assert result.steps == 2 * 6, "each phase sees every sample"


def uneven_model():
    """Half of the channels of `wide` hardly matter, and nothing of `idle` does."""
    text = """net (float[N,32] x) => (float[N,4] y) {
        [wide] a = Gemm(x, w1)
        [idle] c = Gemm(x, w2)
        s = Add(a, c)
        r = Tanh(s)
        [last] y = Gemm(r, w3) }"""
    w3 = normal(32, 4) * np.repeat([1, 0.02], 16)[:, None]
    return text_model(text, w1=normal(32, 32, std=0.2), w2=normal(32, 32, std=0.002, seed=1), w3=w3)


@pytest.mark.parametrize("start", [(4, 4, 4), (2, 6, 2), (8, 8, 8)])
def test_a_full_plan_is_where_the_search_starts(start, tmp_path):
    names, data = ("wide", "idle", "last"), {"x": normal(256, 32)}
    save_plan({n: LayerPlan(b, 8) for n, b in zip(names, start, strict=True)}, tmp_path / "p.json")
    result = onnxq.search(uneven_model(), data, average_bits=4, plan=tmp_path / "p.json")
    allocated = onnxq.quantize(uneven_model(), data, average_bits=4, all_integer=True)
    assert result.average_bits <= 4 and result.plan["idle"].weight_bits == 2
    assert result.fractional_widths["wide"]["weight_bits"] > 5
    assert result.score.loss < 0.5 * result.first_score.loss
    unseen = {"x": normal(500, 32, seed=1)}
    expected, *got = (run(m, unseen)[0] for m in (uneven_model(), result.model, allocated.model))
    assert sqnr(expected, got[0]) > sqnr(expected, got[1]) - 0.5


def test_the_channels_that_matter_get_more_bits(tmp_path):
    """The budget leaves 2.5 bits for `wide`."""
    x = normal(2048, 32)
    data = {"x": x, "labels": run(uneven_model(), {"x": x})[0].argmax(1)}
    save_plan({"idle": LayerPlan(2), "last": LayerPlan(8, 8)}, plan := tmp_path / "plan.json")
    bits = onnxq.search(uneven_model(), data, bitops=45056, plan=plan).plan["wide"].weight_bits
    assert bits == (3,) * 16 + (2,) * 16


def test_a_size_is_a_hard_limit(tmp_path):
    text = """net (float[N,64] x) => (float[N,4] y) {
        a = Gemm(x, w1, b1)
        r = Relu(a)
        c = Gemm(r, w2, b1)
        s = Relu(c)
        y = Gemm(s, w3, b3) }"""
    weights = {
        "w1": normal(64, 64, std=0.2),
        "w2": normal(64, 64, seed=1, std=0.2),
        "w3": normal(64, 4),
    }
    model = text_model(text, b1=normal(64), b3=normal(4), **weights)
    given = {
        "data": {"x": normal(48, 64), "labels": np.arange(48) % 4},
        "epochs": 1,
        "new_task": True,
        "effort": "fast",
    }
    limit = 9000
    for _ in range(2):
        onnxq.search(model, output=tmp_path / "out.onnx", size=limit, **given)
        size = (tmp_path / "out.onnx").stat().st_size
        assert 0.9 * limit < size <= limit
        limit = size - 1


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "needs a budget"), ({"average_bits": 1.5}, "nearest that can is --average-bits 2")],
)
def test_a_missing_or_impossible_budget_is_refused(options, message, tmp_path):
    with pytest.raises(onnxq.InputError, match=message):
        onnxq.search(classifier(), labelled(16), tmp_path / "out.onnx", new_task=True, **options)
    assert not list(tmp_path.iterdir())
