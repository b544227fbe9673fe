"""Block-wise weights, as onnxruntime runs them."""

import json

import numpy as np
import onnx
import pytest

import onnxq
from onnxq.errors import InputError
from tests.support import normal, run, sqnr, text_model
from tests.written import FLOAT_KERNELS, kernels, values_of, weight

DB_PER_BIT = 6.02


def dense(columns=96, channels=64):
    text = f"""g (float[N, T, {columns}] x) => (float[N, T, {channels}] y) {{
        m = MatMul(x, w)
        y = Add(m, b)
    }}"""
    return text_model(text, w=weight(channels, columns).T, b=normal(channels, std=0.1))


def tied(words=200, width=64):
    """The export holds the table and its transpose."""
    text = f"""g (int64[N, T] ids) => (float[N, T, {words}] y) {{
        e = Gather(table, ids)
        m = ReduceMean<axes = [-1]>(e)
        c = Sub(e, m)
        y = MatMul(c, head)
    }}"""
    table = weight(words, width)
    return text_model(text, table=table, head=table.T.copy())


def stored_bytes(model):
    return sum(len(tensor.raw_data) for tensor in model.graph.initializer)


@pytest.mark.parametrize("contrib", [False, True])
@pytest.mark.parametrize("shape", [(96, 64), (77, 33)])
@pytest.mark.parametrize(("bits", "size"), [(2, 32), (2, 16), (3, 32), (4, 16), (6, 32), (8, 64)])
def test_a_product_runs_on_the_packed_kernel(bits, size, shape, contrib):
    model, feed = dense(*shape), {"x": normal(4, 16, shape[0])}
    result = onnxq.quantize(model, weight_bits=bits, block_size=size, contrib_ops=contrib)
    onnx.checker.check_model(result.model, full_check=True)
    found = kernels(result.model)
    assert found["MatMulNBits"] == 1
    assert not found.keys() & {*FLOAT_KERNELS, "DequantizeLinear"}
    assert (result.integer_kernels, result.float_kernels) == (1, 0)
    assert sqnr(run(model, feed)[0], run(result.model, feed)[0]) > DB_PER_BIT * bits - 8
    padded = (shape[0] + -shape[0] % size) * shape[1]
    assert stored_bytes(result.model) < padded * (bits + 1) / 8 + 5 * shape[1] + 200


@pytest.mark.parametrize("contrib", [False, True])
@pytest.mark.parametrize("width", [64, 75])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_a_tied_table_is_stored_once(bits, width, contrib):
    model, feed = tied(width=width), {"ids": np.arange(200).reshape(4, 50)}
    written = onnxq.quantize(model, weight_bits=bits, block_size=32, contrib_ops=contrib).model
    onnx.checker.check_model(written, full_check=True)
    assert stored_bytes(written) < 200 * (width + -width % 32) * (bits + 1) / 8 + 600
    assert kernels(written)["MatMulNBits"] == 1
    assert sqnr(run(model, feed)[0], run(written, feed)[0]) > DB_PER_BIT * bits - 10


def test_weights_that_two_products_share_stay_packed():
    text = "g (float[N, 64] x) => (float[N, 64] y) { a = MatMul(x, w) y = MatMul(a, w) }"
    written = onnxq.quantize(text_model(text, w=weight(64, 64)), weight_bits=4, block_size=32).model
    assert kernels(written)["MatMulNBits"] == 2
    assert stored_bytes(written) < 64 * 64 * 6 / 8


@pytest.mark.parametrize("scale_bits", [3, 12])
def test_scales_are_short_fixed_point(scale_bits):
    written = onnxq.quantize(dense(), weight_bits=4, block_size=16, scale_bits=scale_bits).model
    (dq,) = (node for node in written.graph.node if node.op_type == "DequantizeLinear")
    (scales,) = values_of(written, [dq.input[1]], {"x": normal(1, 1, 96)})
    multipliers = np.ldexp(np.frexp(scales)[0], min(scale_bits, 8))
    np.testing.assert_array_equal(multipliers, np.rint(multipliers))


def test_a_saved_plan_replays_its_blocks(tmp_path):
    plan = tmp_path / "plan.json"
    first = onnxq.quantize(dense(), weight_bits=4, block_size=16, save_plan=plan)
    saved = json.loads(plan.read_text())
    assert (saved["version"], *(e["block_size"] for e in saved["layers"].values())) == (3, 16)
    assert onnxq.quantize(dense(), plan=plan).model == first.model


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"block_size": 48}, "power of two"),
        ({"block_size": 32, "target": "openvino"}, "no kernels for block-wise"),
        ({"block_size": 32, "all_integer": True}, "read floats"),
    ],
)
def test_what_cannot_have_blocks_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        onnxq.quantize(dense(), {"x": normal(16, 4, 96)}, **options)


def test_a_large_model_gives_the_same_file_from_disk(tmp_path, monkeypatch):
    """Its weights are mapped, read in place, and go to temporary files once they are quantized."""
    source, data = tmp_path / "model.onnx", {"ids": np.arange(320).reshape(32, 10) % 200}
    onnx.save(tied(), source, save_as_external_data=True)
    usual = onnxq.quantize(source, data, weight_bits=4, block_size=32).model
    for name in (
        "graph.paging.LARGE_FILE",
        "graph.paging._LARGE_ARRAY",
        "runtime.session.LARGE_FILE",
    ):
        monkeypatch.setattr(f"onnxq.{name}", 64)
    assert onnxq.quantize(source, data, weight_bits=4, block_size=32).model == usual


@pytest.mark.parametrize("shape", ["N, 64", "N, T, 64", "3, 64", "1, 3, 64"])
@pytest.mark.parametrize(
    "after",
    [
        "r = Relu(m)",
        "r = Clip(m, low, high)",
        "a = Add(m, b) r = Relu(a)",
        "r = Add(m, x)",
        "r = Mul(m, high)",
    ],
)
def test_no_op_after_a_product_keeps_it_from_the_packed_kernel(after, shape):
    text = f"g (float[{shape}] x) => (float[{shape}] y) {{ m = MatMul(x, w) {after} y = Tanh(r) }}"
    model = text_model(text, w=weight(64, 64), b=normal(64), low=-1.0, high=2.0)
    found = kernels(onnxq.quantize(model, weight_bits=4, block_size=32).model)
    assert (found["MatMulNBits"], found["DequantizeLinear"]) == (1, 0)


def test_inspect_counts_no_padding_in_a_table():
    written = onnxq.quantize(tied(width=75), weight_bits=4, block_size=32).model
    assert [layer.weights for layer in onnxq.inspect(written).layers] == [200 * 75] * 2


def test_the_weights_file_never_replaces_that_of_the_float_model(tmp_path):
    source, weights = tmp_path / "float.onnx", tmp_path / "model.onnx.data"
    onnx.save(dense(), source, save_as_external_data=True, location=weights.name)
    before = weights.read_bytes()
    with pytest.raises(InputError, match=r"model\.onnx\.data is an input"):
        onnxq.quantize(source, output=tmp_path / "model.onnx", block_size=32, overwrite=True)
    assert weights.read_bytes() == before
    assert sorted(tmp_path.iterdir()) == [source, weights]


def test_a_replaced_model_takes_only_its_own_weights_file_with_it(tmp_path):
    source, output = tmp_path / "float.onnx", tmp_path / "q.onnx"
    weights = tmp_path / "q.onnx.data"
    onnx.save(dense(), source, save_as_external_data=True, location="float.data")
    for size in (32, 32, 0, 32):
        onnxq.quantize(source, output=output, block_size=size)
        assert weights.exists() == bool(size)
    weights.unlink()
    onnx.save(dense(), output, save_as_external_data=True, location=weights.name)
    onnxq.quantize(source, output=output, overwrite=True)
    assert weights.exists()


@pytest.mark.parametrize("bits", [3, 4])
def test_check_finds_the_error_of_weights_that_are_unpacked_at_load(bits):
    written = onnxq.quantize(tied(), weight_bits=bits, block_size=32).model
    ids = np.arange(200).reshape(4, 50)
    head = onnxq.check(tied(), written, ids, layers=True).layers[-1]
    assert head.sqnr_db == pytest.approx(DB_PER_BIT * bits - 3, abs=4)
