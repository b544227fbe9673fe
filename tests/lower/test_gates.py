import json

import numpy as np
import onnx
import pytest

import onnxq
from tests.support import normal, run, sqnr, text_model
from tests.written import kernels, weight

GATES = {"silu": "s = Sigmoid(a) h = Mul(a, s)", "hardswish": "h = HardSwish(a)"}
CHANNELS = 72  # which an integer depthwise layer pads
SAMPLES, UNSEEN = normal(96, 16, 8, 8), {"x": normal(16, 16, 8, 8, seed=1)}


def block(gate, spread):
    """An inverted bottleneck, whose widest channel is `spread` times its narrowest."""
    sizes = np.geomspace(30 / spread, 30, CHANNELS).astype(np.float32)[:, None, None, None]
    return text_model(
        f"""g (float[N,16,8,8] x) => (float[N,16,6,6] y) {{
            [wide] a = Conv(x, v) {GATES[gate]}
            [depth] d = Conv<group={CHANNELS}>(h, k) [narrow] y = Conv(d, u) }}""",
        v=weight(CHANNELS, 16, 1, 1) * sizes,
        k=weight(CHANNELS, 1, 3, 3, seed=1) / sizes,
        u=weight(16, CHANNELS, 1, 1, seed=2),
    )


@pytest.fixture
def converted(tmp_path):
    """With these input bits for the depthwise layer: the written model, and its SQNR."""

    def convert(model, depth_bits, **options):
        bits = {"wide": 8, "depth": depth_bits, "narrow": 8}
        layers = {name: {"input_bits": value} for name, value in bits.items()}
        (plan := tmp_path / "plan.json").write_text(json.dumps({"version": 1, "layers": layers}))
        written = onnxq.quantize(model, SAMPLES, plan=plan, force=True, **options).model
        return written, sqnr(run(model, UNSEEN)[0], run(written, UNSEEN)[0])

    return convert


@pytest.mark.parametrize("gate", GATES)
def test_factors_pass_an_integer_gate_for_one_more_kernel(gate, converted):
    model = block(gate, spread=300)
    (written, db), (plain, plain_db) = converted(model, 8), converted(model, 8, all_integer=True)
    assert db > plain_db + 10
    assert kernels(written) - kernels(plain) == {"QLinearMul": 1}
    assert any(tensor.dims == [80, 1, 3, 3] for tensor in written.graph.initializer)


@pytest.mark.parametrize("gate", GATES)
def test_factors_are_undone_before_a_float_gate(gate, converted):
    model = block(gate, spread=300)
    written, db = converted(model, "float")
    assert db > converted(model, "float", activation_bits=8)[1] + 6
    assert kernels(written)["QLinearConv"] == 2
    assert not kernels(written).keys() & {"Max", "Sum"}


@pytest.mark.parametrize("gate", GATES)
def test_the_layers_of_such_a_model_are_still_exported(gate, converted, tmp_path):
    written, _ = converted(block(gate, spread=300), 8, quantize_outputs=True)
    onnx.save(written, tmp_path / "model.onnx")
    onnxq.export(tmp_path / "model.onnx", output=tmp_path / "firmware")
    assert (tmp_path / "firmware" / "model.c").exists()


def test_even_channels_get_no_factors_and_a_float_silu_no_copy(converted):
    model = block("silu", spread=1)
    assert kernels(converted(model, 8)[0])["QLinearMul"] == 1
    found = kernels(converted(model, "float")[0])
    assert found["QuickGelu"] == 1
    assert not found.keys() & {"Mul", "Sum"}


def test_a_float_silu_takes_the_channels_that_padding_adds(converted):
    model = text_model(
        f"""g (float[N,16,8,8] x) => (float[N,16,6,6] y) {{
            [wide] b = Conv(x, v) [depth] a = Conv<group={CHANNELS}>(b, k)
            {GATES["silu"]} [narrow] y = Conv(h, u) }}""",
        v=weight(CHANNELS, 16, 1, 1),
        k=weight(CHANNELS, 1, 3, 3, seed=1),
        u=weight(16, CHANNELS, 1, 1, seed=2),
    )
    written, db = converted(model, 8, keep_float=["Sigmoid"])
    assert db > 28
    assert any(tensor.dims == [80, 1, 3, 3] for tensor in written.graph.initializer)


def test_factors_after_a_float_squeeze_excite_go_into_its_gate():
    sizes = np.geomspace(0.02, 50, 32).astype(np.float32)
    model = text_model(
        """g (float[N,32,8,8] x) => (float[N,16,8,8] y) {
            p = GlobalAveragePool(x) s = Sigmoid(p) h = Mul(x, s) y = Conv(h, u) }""",
        u=weight(16, 32, 1, 1) / sizes[:, None, None],
    )
    x = normal(96, 32, 8, 8) * sizes[:, None, None]
    written = onnxq.quantize(model, x[16:], all_integer=True).model
    assert sqnr(run(model, {"x": x[:16]})[0], run(written, {"x": x[:16]})[0]) > 28
    gate = next(node.output[0] for node in written.graph.node if node.op_type == "Sigmoid")
    first = next(node for node in written.graph.node if node.op_type == "Mul")
    assert gate in first.input
    assert "x" not in first.input
