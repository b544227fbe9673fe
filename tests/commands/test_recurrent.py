"""LSTM and GRU in integers, against onnxruntime's float kernels."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onnxq
from tests.support import normal, run, sqnr, text_model
from tests.written import convert, kernels, noise, weight

GATES = {"LSTM": 4, "GRU": 3}


def recurrent(op, size, attrs="", ways=1, operands="b", extra=""):
    """Its layers are called `cell` and `cell/R`."""
    rows, states = GATES[op] * size, ["last", "carry"][: 1 + (op == "LSTM")]
    results = "".join(f", float[{ways},N,{size}] {name}" for name in states)
    constants = {
        "w": weight(ways, rows, size, fan_in=size),
        "r": weight(ways, rows, size, seed=1, fan_in=size),
        "b": normal(ways, 2 * rows, std=0.3),
    }
    return text_model(
        f"""g (float[T,N,{size}] x {extra}) => (float[T,{ways},N,{size}] y {results}) {{
            [cell] y, {", ".join(states)} = {op}<hidden_size={size} {attrs}>(x, w, r, {operands})
        }}""",
        **constants,
    )


def with_plan(model, draw, layers, **options):
    with tempfile.TemporaryDirectory() as folder:
        plan = Path(folder) / "plan.json"
        entries = {name: {"input_bits": bits} for name, bits in layers.items()}
        plan.write_text(json.dumps({"version": 2, "layers": entries}))
        return convert(model, draw, 4, plan=plan, **options)


@settings(max_examples=14)
@given(
    form=st.sampled_from(["LSTM", "LSTM kernel", "GRU", "GRU linear_before_reset"]),
    way=st.sampled_from(["forward", "reverse", "bidirectional"]),
    bias=st.booleans(),
    started=st.booleans(),
)
def test_every_form_keeps_its_function(form, way, bias, started):
    op, _, variant = form.partition(" ")
    ways, attrs = 1 + (way == "bidirectional"), f', direction="{way}"'
    attrs += ", linear_before_reset=1" * (variant == "linear_before_reset")
    operands = ("b" if bias else '""') + (', "", h' + ", h" * (op == "LSTM")) * started
    model = recurrent(op, 17, attrs, ways, operands, f", float[{ways},N,17] h" * started)

    def draw(seed):
        return noise(5, 2, 17)(seed) | ({"h": normal(ways, 2, 17, seed=seed)} if started else {})

    layers = dict.fromkeys(["cell", "cell/R"], "dynamic")
    result, db = with_plan(model, draw, layers, contrib_ops=variant == "kernel")
    assert db > 32
    assert not kernels(result.model).keys() & {op, "MatMul", "MatMulInteger"}
    assert any(entry.domain for entry in result.model.opset_import) == (variant == "kernel")


def test_the_kernel_needs_the_option():
    model, draw = recurrent("LSTM", 128), noise(16, 1, 128)
    plain, _ = convert(model, draw, 8)
    assert kernels(plain.model)["LSTM"] == 1
    assert any("--contrib-ops" in note for note in plain.notes)
    result, db = convert(model, draw, 8, contrib_ops=True)
    assert db > 32
    assert kernels(result.model)["DynamicQuantizeLSTM"] == 1
    assert not any("--contrib-ops" in note for note in result.notes)
    assert [layer.integer for layer in onnxq.inspect(result.model).layers] == [True, True]


def test_a_wide_gru_gets_standard_integer_ops_and_falls_back_as_one():
    model, draw = recurrent("GRU", 384), noise(6, 1, 384)
    assert kernels(convert(model, draw, 4, effort="fast")[0].model)["Scan"] == 1
    result, db = convert(model, draw, 4, effort="fast", min_sqnr=50)
    assert kernels(result.model)["GRU"] == 1
    assert db > 50


def test_the_rounding_is_fitted_to_the_steps():
    def draw(seed):
        return {"x": normal(12, 4, 3, seed=seed) @ normal(3, 32) + 1}

    options = {"weight_bits": 4, "force": True}
    _, fitted = convert(recurrent("GRU", 32), draw, **options)
    _, nearest = convert(recurrent("GRU", 32), draw, effort="fast", **options)
    assert fitted > nearest + 4


def test_lengths_need_the_kernel():
    model = recurrent("LSTM", 16, operands="b, lengths", extra=", int32[N] lengths")
    layers = dict.fromkeys(["cell", "cell/R"], "dynamic")

    def draw(seed):
        return noise(5, 2, 16)(seed) | {"lengths": np.int32([5, 2])}

    with pytest.raises(onnxq.InputError, match="this form of LSTM"):
        with_plan(model, draw, layers)
    result, _ = with_plan(model, draw, layers, contrib_ops=True)
    assert sqnr(run(model, draw(9))[1], run(result.model, draw(9))[1]) > 30


@pytest.mark.parametrize(
    ("layers", "options", "message"),
    [
        ({"cell": "dynamic"}, {}, "run as one node"),
        ({"cell": "dynamic-per-row"}, {}, "a scale per row"),
        ({"cell": 8}, {}, "no integer LSTM"),
        ({}, {"contrib_ops": True, "target": "openvino"}, "does not run com.microsoft"),
    ],
)
def test_what_cannot_be_written_is_refused(layers, options, message):
    with pytest.raises(onnxq.InputError, match=message):
        with_plan(recurrent("LSTM", 16), noise(5, 2, 16), layers, **options)
