"""Decoders and transformers with block-wise weights, through the commands."""

import numpy as np
import onnx
import pytest

import onnxq
from onnxq.errors import InputError
from onnxq.graph.builder import as_program
from onnxq.graph.load import load_graph
from onnxq.graph.read import read_model
from onnxq.prepare.opset import raise_opset
from tests import decoders
from tests.decoders import token_logs, token_rows
from tests.support import normal, run, sqnr, text_model
from tests.written import kernels, weight

IDS = token_rows(32, 32)
HEADS = {decoders.genai_decoder: 2}


def divergence(make, written):
    ids, heads = token_rows(16, 32, seed=1), HEADS.get(make, decoders.HEADS)
    p, q = (token_logs(model, ids, heads) for model in (make(), written))
    return (np.exp(p) * (p - q)).sum(-1).mean()


def block_sizes(result):
    return {entry.block_size for entry in result.plan.values()}


@pytest.mark.parametrize("make", [decoders.genai_decoder, decoders.torch_decoder])
def test_the_fit_beats_plain_rounding(make):
    fitted, plain = (
        onnxq.quantize(make(), IDS, weight_bits=4, effort=e) for e in ("normal", "fast")
    )
    assert block_sizes(fitted) == {32}
    assert not fitted.float_layers
    assert divergence(make, fitted.model) < 0.8 * divergence(make, plain.model)


@pytest.mark.parametrize("make", decoders.DECODERS[:3])
def test_a_vocabulary_in_a_basis_of_its_own(make, monkeypatch):
    monkeypatch.setattr("onnxq.fit.blocks.scores_a_vocabulary", lambda layer: layer.channels == 48)
    written = onnxq.quantize(make(), IDS, block_size=32).model
    shapes = [(t.data_type, *t.dims) for t in written.graph.initializer]
    assert shapes.count((onnx.TensorProto.FLOAT16, 64, 64)) == 2
    assert shapes.count((onnx.TensorProto.UINT8, 48, 2, 32)) == 1
    assert divergence(make, written) < 2e-3


def test_which_models_get_blocks_without_data():
    assert block_sizes(onnxq.quantize(decoders.torch_decoder())) == {64}
    assert block_sizes(onnxq.quantize(decoders.torch_decoder(), block_size=0)) == {None}
    assert block_sizes(onnxq.quantize(decoders.torch_decoder(), target="openvino")) == {None}
    encoder = decoders.cacheless_model(causal=False)
    assert block_sizes(onnxq.quantize(encoder)) == {None}
    assert block_sizes(onnxq.quantize(encoder, weight_bits=4)) == {None}


def test_an_outlier_channel_is_smoothed_into_the_norm():
    text = """g (float[N, T, 64] x) => (float[M, 64] y) {
        n = LayerNormalization(x, gain) r = Reshape(n, rows) y = Gemm(r, w)
    }"""
    gain = np.where(np.arange(64) % 32 == 0, 60.0, 1.0)
    model = text_model(text, gain=gain, rows=np.int64([-1, 64]), w=weight(64, 64) / gain[:, None])
    written = onnxq.quantize(model, {"x": normal(32, 8, 64)}, block_size=32).model
    assert "Mul" not in kernels(written)
    feed = {"x": normal(4, 8, 64)}
    assert sqnr(run(model, feed)[0], run(written, feed)[0]) > 36


@pytest.mark.parametrize("make", [decoders.genai_decoder, decoders.torch_decoder])
def test_the_other_commands_on_a_written_decoder(make, tmp_path):
    source, out = tmp_path / "model.onnx", tmp_path / "q4.onnx"
    onnx.save(make(), source, save_as_external_data=True, location="weights")
    result = onnxq.quantize(
        source, IDS, out, weight_bits=4, effort="fast", report=tmp_path / "r.html"
    )
    assert result.bytes == out.stat().st_size + (tmp_path / "q4.onnx.data").stat().st_size
    listed = {layer.name: layer for layer in onnxq.inspect(out).layers}
    assert listed.keys() == result.plan.keys()
    assert {layer.weight_bits for layer in listed.values()} == {4}
    with pytest.raises(InputError, match="--all-integer"):
        onnxq.export(out, tmp_path / "firmware")
    with pytest.raises(InputError, match="read floats"):
        onnxq.finetune(source, IDS, block_size=32)


def test_raising_the_opset_keeps_each_op():
    text = """g (float[2, 4, 6, 6] x, float[2, 3, 3, 2] grid)
        => (float[2, 2, 1, 6] a, float[2, 2, 1, 6] b, float[2, 4, 3, 3] c, float[2, 3, 3, 2] d) {
        m = ReduceMean<axes = [2]>(x)
        a, b = Split<axis = 1>(m)
        c = GridSample<mode = "bicubic">(x, grid)
        d = DFT(grid)
    }"""
    model, feed = text_model(text), {"x": normal(2, 4, 6, 6), "grid": normal(2, 3, 3, 2)}
    graph = load_graph(read_model(model))
    assert raise_opset(graph, 21)
    for expected, got in zip(
        run(model, feed), run(as_program(graph).embedded(), feed), strict=True
    ):
        np.testing.assert_allclose(got, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (decoders.merged_decoder, {"weight_bits": 2, "force": True}),
        (decoders.torch_decoder, {"weight_bits": 3, "scales": "float", "bias_bits": 8}),
        (decoders.torch_decoder, {"weight_bits": 4, "quantize_outputs": True}),
    ],
)
def test_blocks_stay_packed_beside_other_options(make, options):
    result = onnxq.quantize(make(), IDS, **options)
    assert block_sizes(result) == {32}
    assert result.integer_kernels == sum("Gather" not in name for name in result.plan)


def test_a_huge_model_is_measured_apart_with_the_same_result(monkeypatch):
    usual = onnxq.quantize(decoders.torch_decoder(1), IDS, weight_bits=4, effort="fast")
    monkeypatch.setattr("onnxq.verify.compare.Evaluation._is_huge", True)
    apart = onnxq.quantize(decoders.torch_decoder(1), IDS, weight_bits=4, effort="fast")
    assert apart.measurements == usual.measurements
    assert [m.figure for m in apart.running] == [m.figure for m in usual.running]
