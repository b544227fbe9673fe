import json

import numpy as np
import onnx
import pytest

import onnxq
from tests.backends.integer.forms import MODELS, digits, quantized_demo
from tests.support import normal, op_types, run, sqnr, text_model


def run_by_the_metadata(model, feed):
    """As a user would, with nothing from onnxq."""
    record = json.loads(next(e.value for e in model.metadata_props if e.key == "onnxq.io"))
    assert record["version"] == 1
    for name, port in record["inputs"].items():
        integers, limits = (
            np.rint(feed[name] / port["scale"]) + port["zero_point"],
            np.iinfo(port["dtype"]),
        )
        feed = feed | {name: integers.clip(limits.min, limits.max).astype(port["dtype"])}
    for value, got in zip(model.graph.output, run(model, feed), strict=True):
        assert got.dtype.kind in "iu"
        port = record["outputs"].get(value.name, {"zero_point": 0, "scale": 1})
        yield (got.astype(np.int64) - port["zero_point"]) * port["scale"]


@pytest.mark.parametrize(("target", "kind"), [("onnxruntime", "UINT8"), ("npu-pow2", "INT8")])
def test_the_demo_model_takes_and_gives_integers(target, kind):
    model, data = quantized_demo(target=target, integer_io=True, all_integer=True), digits(64)
    types = {
        value.type.tensor_type.elem_type for value in [*model.graph.input, *model.graph.output]
    }
    assert types == {onnx.TensorProto.DataType.Value(kind)}
    assert (op_types(model)[0], op_types(model)[-1]) == ("DequantizeLinear", "QuantizeLinear")
    measured = sqnr(run(MODELS / "digits.onnx", data)[0], *run_by_the_metadata(model, data))
    assert measured > 20
    checked = onnxq.check(MODELS / "digits.onnx", model, data)
    assert checked.sqnr_db == pytest.approx(measured, abs=0.01)


@pytest.mark.parametrize("all_integer", [False, True])
def test_every_float_port_gets_integers_whatever_reads_it(all_integer):
    source = text_model(
        """ports (float[N, 8] x, float[N, 8] extra, float[N, 8] unused, int64[N] count)
            => (float[N, 8] y, float[N, 8] twin, float[N, 8] extra, float[N, 8] chosen,
                int64[N] counted) {
        g = Gemm(x, w)  t = Tanh(x)  s = Sub(t, extra)  a = Add(g, s)  y = Relu(a)  twin = Relu(y)
        counted = Neg(count)  n = Size(x)  some = Cast <to = 9> (n)
        chosen = If(some) <then_branch = one () => (float[N, 8] p) { p = Sin(x) },
                           else_branch = two () => (float[N, 8] q) { q = Cos(x) }> }""",
        w=normal(8, 8),
    )
    feed = {name: normal(12, 8, seed=i) for i, name in enumerate(["x", "extra", "unused"])}
    feed["count"] = np.arange(12)
    result = onnxq.quantize(source, feed, integer_io=True, all_integer=all_integer, effort="fast")
    onnx.checker.check_model(result.model, full_check=True)
    pairs = zip(run(source, feed), run_by_the_metadata(result.model, feed), strict=True)
    measured = [sqnr(expected, got) for expected, got in pairs]
    assert min(measured) > 30
    assert result.outputs[0].sqnr_db == pytest.approx(measured[0], abs=0.05)


def test_the_limits_see_the_rounding_of_an_input_that_a_float_layer_reads():
    sizes = np.float32([1e4, 1, 1, 1])
    source = text_model(
        "m (float[N, 4] x) => (float[N, 4] y) { y = Gemm(x, w) }", w=normal(4, 4) / sizes[:, None]
    )
    with pytest.raises(onnxq.AccuracyError):
        onnxq.quantize(source, normal(32, 4) * sizes, integer_io=True, min_sqnr=20, effort="fast")


def test_half_precision_ports_are_refused():
    text = "m (float16[N, 4] x) => (float16[N, 4] y) { y = Gemm(x, w) }"
    source = text_model(text, w=normal(4, 4).astype(np.float16))
    with pytest.raises(onnxq.InputError, match="'x' is float16"):
        onnxq.quantize(source, normal(8, 4), integer_io=True)


@pytest.mark.parametrize(
    ("text", "message"), [('{"version": 2}', "Upgrade onnxq"), ("[", "is damaged")]
)
def test_a_record_that_cannot_be_read_is_refused(text, message):
    model = onnx.ModelProto()
    model.CopyFrom(quantized_demo(target="onnxruntime", integer_io=True, all_integer=True))
    onnx.helper.set_model_props(model, {"onnxq.io": text})
    with pytest.raises(onnxq.InputError, match=message):
        onnxq.check(MODELS / "digits.onnx", model, digits(2))
