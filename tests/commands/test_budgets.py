import json
import re

import numpy as np
import onnx
import pytest

import onnxq
from onnxq.cli import main
from onnxq.report.comparison import figure_rows
from tests.support import normal, run, text_model

SIZES = {"first": 32 * 64, "middle": 64 * 96, "head": 96 * 8}
DATA, EVAL = normal(48, 32), normal(400, 32)


def network(middle="Tanh"):
    return text_model(
        f"""g (float[N, 32] x) => (float[N, 8] y) {{
            [first] a = MatMul(x, u)
            b = {middle}(a)
            [middle] c = MatMul(b, v)
            d = Tanh(c)
            [head] y = MatMul(d, w)
        }}""",
        u=normal(32, 64, std=0.15),
        v=normal(64, 96, std=0.1),
        w=normal(96, 8, std=0.3),
    )


def widths(result):
    return {name: entry.weight_bits for name, entry in result.plan.items()}


def classes(model):
    return run(model, {"x": EVAL})[0].argmax(1)


@pytest.mark.parametrize("budget", [{"average_bits": 4}, {"size": "9kB"}, {"bitops": "4x4"}])
def test_the_saved_plan_replays_the_file(budget, tmp_path):
    plan = tmp_path / "plan.json"
    first = onnxq.quantize(network(), DATA, save_plan=plan, **budget)
    again = onnxq.quantize(network(), DATA, plan=plan, all_integer="bitops" in budget)
    assert first.model.SerializeToString() == again.model.SerializeToString()
    assert first.budget.reached <= first.budget.asked
    (chosen,) = (point for point in first.curve if point.chosen)
    assert chosen.megabytes == first.megabytes
    assert first.curve[0].error > chosen.error > first.curve[-1].error


def test_fixed_entries_stay_and_count(tmp_path):
    plan = tmp_path / "plan.json"
    plan.write_text('{"version": 1, "layers": {"first": {"weight_bits": 7}}}')
    result = onnxq.quantize(network(), DATA, average_bits=6.5, plan=plan, keep_float="head")
    # (2048 × 7 + 768 × 32 + 6144 × b) / 8960 is 6.4 at b = 3.
    assert widths(result) == {"first": 7, "middle": 3, "head": "float"}
    assert result.average_bits == pytest.approx(6.4)


def test_bit_choices_limit_the_widths():
    result = onnxq.quantize(network(), DATA, average_bits=5.5, bit_choices="4,8")
    assert widths(result) == {"first": 8, "middle": 4, "head": 8}


def test_bit_operations_choose_inputs_too():
    result = onnxq.quantize(network(), DATA, bitops="4x4")
    spent = sum(SIZES[n] * e.weight_bits * e.input_bits for n, e in result.plan.items())
    assert result.budget.asked == 4 * (8 * SIZES["first"] + 4 * (SIZES["middle"] + SIZES["head"]))
    assert spent == result.budget.reached <= result.budget.asked
    assert (result.plan["first"].input_bits, result.float_kernels) == (8, 0)
    assert result.plan["middle"].input_bits < 8


def test_a_size_is_a_hard_limit_to_the_byte(tmp_path):
    whole = onnxq.quantize(network(), DATA).bytes
    assert onnxq.quantize(network(), DATA, size=whole).bytes == whole
    onnxq.quantize(network(), DATA, tmp_path / "q.onnx", size=whole - 1)
    assert 0.9 * whole < (tmp_path / "q.onnx").stat().st_size < whole


@pytest.mark.parametrize(
    ("name", "amount"), [("average_bits", 1), ("size", "999B"), ("bitops", "1k")]
)
def test_a_budget_out_of_reach_names_one_within_it(name, amount, tmp_path):
    with pytest.raises(onnxq.InputError, match="cannot be met") as refusal:
        onnxq.quantize(network(), DATA, tmp_path / "q.onnx", **{name: amount})
    assert not list(tmp_path.iterdir())
    nearest = re.search(r" (\S+)\.$", str(refusal.value))[1]
    result = onnxq.quantize(network(), DATA, force=True, **{name: nearest})
    assert widths(result)["middle"] == 2


def test_a_missed_limit_does_not_break_the_budget():
    with pytest.raises(onnxq.AccuracyError, match="SQNR") as refusal:
        onnxq.quantize(network(), DATA, average_bits=3, min_sqnr=40)
    assert refusal.value.result.average_bits <= 3


def test_a_shared_weight_counts_once_and_gets_one_width():
    model = text_model(
        """g (float[N, 32] x) => (float[N, 32] y) {
            [one] a = MatMul(x, w)
            b = Tanh(a)
            [two] c = MatMul(b, w)
            d = Tanh(c)
            [own] y = MatMul(d, v)
        }""",
        w=normal(32, 32, std=0.2),
        v=normal(32, 32, seed=1, std=0.2),
    )
    bits = widths(result := onnxq.quantize(model, DATA, average_bits=4.5))
    assert bits["one"] == bits["two"]
    assert result.average_bits == (bits["one"] + bits["own"]) / 2 == 4.5


def test_a_branch_that_no_sample_takes_is_not_starved():
    model = text_model(
        """g (float[N, 32] x) => (float[N, 32] y) {
            top = ReduceMax<keepdims=0>(x)
            usual = Less(top, limit)
            y = If(usual) <
                then_branch = t () => (float[N, 32] a) { [taken] a = MatMul(x, w) },
                else_branch = e () => (float[N, 32] b) { [idle] b = MatMul(x, v) }>
        }""",
        limit=np.float32(100),
        w=normal(32, 32),
        v=normal(32, 32, seed=1),
    )
    result = onnxq.quantize(model, DATA, average_bits=5)
    assert widths(result) == {"taken": 5, "idle": 5}
    assert set(result.budget.blocked.values()) == {"If"}


def test_the_drop_holds_on_the_written_file_and_is_shown(tmp_path, capsys):
    model, out = network("Asinh"), tmp_path / "q.onnx"
    onnx.save(model, tmp_path / "m.onnx")
    np.savez(tmp_path / "d.npz", x=DATA)
    np.savez(tmp_path / "e.npz", x=EVAL)
    command = ["quantize", str(tmp_path / "m.onnx"), "--data", str(tmp_path / "d.npz")]
    command += ["--eval", str(tmp_path / "e.npz"), "--effort", "fast", "-o", str(out)]

    assert main([*command, "--max-drop", "12", "--output-kind", "classes", "--json"]) == 0
    budget = json.loads(capsys.readouterr().out)["budget"]
    flipped = 100 * np.mean(classes(model) != classes(out))
    assert budget["drop"]["measure"] == "agreement"
    assert budget["drop"]["interval"][0] < flipped == pytest.approx(budget["reached"])
    assert flipped <= 12
    assert (budget["eval_too_small"], budget["no_gradient"]) == (False, {"first": "Asinh"})
    smaller = [p for p in budget["curve"] if p["megabytes"] < out.stat().st_size / 1e6]
    assert smaller
    assert all(point["drop"] > 12 for point in smaller)

    np.savez(tmp_path / "e.npz", x=EVAL[:10], labels=classes(model)[:10])
    assert main([*command, "--max-drop", "1"]) == 0
    text = capsys.readouterr().out
    assert all(part in text for part in ("in top-1", "95% interval", "too small", "Asinh"))


def test_evaluating_on_the_calibration_data_is_pointed_out():
    result = onnxq.quantize(
        network(), DATA, max_drop=50, eval=DATA, output_kind="classes", bit_choices=8
    )
    assert any("--eval is the calibration data" in note for note in result.notes)


def test_the_users_metric_decides():
    (expected,) = run(network(), {"x": EVAL})

    def closeness(outputs, labels):
        return -float(np.abs(outputs["y"] - expected).mean())

    result = onnxq.quantize(network(), DATA, max_drop=0.2, eval=EVAL, metric=closeness)
    (got,) = run(result.model, {"x": EVAL})
    assert 0.1 < np.abs(got - expected).mean() <= 0.2
    assert result.budget.drop.measure == "metric"
    assert result.float_metric - result.metric == result.budget.drop.points
    assert result.metric == pytest.approx(closeness({"y": got}, None), rel=1e-3)
    assert "Your metric" in [row[0] for row in figure_rows(result)]


def test_a_drop_out_of_reach_names_the_nearest(tmp_path):
    options = {"eval": EVAL, "bit_choices": 2, "all_integer": True, "output_kind": "classes"}
    with pytest.raises(onnxq.AccuracyError, match="nearest") as refusal:
        onnxq.quantize(network(), DATA, tmp_path / "q.onnx", max_drop=1, **options)
    assert not list(tmp_path.iterdir())
    nearest = re.search(r"--max-drop ([\d.]*\d)", str(refusal.value))[1]
    assert onnxq.quantize(network(), DATA, max_drop=nearest, **options).passed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"average_bits": 4, "size": "1MB"}, "--average-bits and --size both"),
        ({"average_bits": 4, "weight_bits": 4}, "--weight-bits both"),
        ({"bitops": "4x4", "activation_bits": 4}, "--activation-bits both"),
        ({"size": "1MB", "max_drop": 1, "eval": EVAL}, "--size and --max-drop both"),
        ({"bit_choices": "4,8"}, "needs a budget"),
        ({"max_drop": 1}, "needs --eval"),
        ({"eval": EVAL}, "needs --max-drop"),
        ({"size": "big"}, "--size cannot be"),
        ({"size": 0}, "--size cannot be"),
        ({"bitops": "9x4"}, "such as 4x4"),
        ({"average_bits": 4, "bit_choices": "1,8"}, "--bit-choices cannot be"),
        ({"average_bits": 8, "bit_choices": "4,8", "target": "int8-symmetric"}, "does not have"),
        ({"average_bits": 4, "target": "int8-symmetric"}, "--average-bits 8"),
    ],
)
def test_options_that_do_not_go_together(options, message):
    with pytest.raises(onnxq.InputError, match=message):
        onnxq.quantize(network(), DATA, **options)
