"""Regions, and the activations, softmaxes and norms that are recognised in them."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from onnxq.prepare.fuse import fuse_activations, fuse_layer_norms, fuse_softmaxes
from onnxq.prepare.regions import elementwise_region, tabulate
from tests.prepare.checks import applied, declines, loaded, ops, prepared, written
from tests.support import normal, op_types, text_model

CONSTANTS = {
    **{f"k{n}": float(n) for n in (0, 1, 2, 3, 6, 8, 1000)},
    "half": 0.5,
    "sixth": 1 / 6,
    "fifth": 0.2,
    "root_half": 0.5**0.5,
    "cubic": 0.044715,
    "slope": (2 / np.pi) ** 0.5,
    "eps": 1e-3,
    "inf": np.inf,
    "gain": normal(8),
    "bias": normal(8, seed=1),
    "last": np.int64([-1]),
    "w": normal(8, 8),
}
RELU6 = "a = Add(x, k3) c = Clip(a, k0, k6)"
ERF_GELU = "d = Mul(x, root_half) e = Erf(d) a = Add(k1, e) m = Mul(a, x) y = Mul(m, half)"
TANH_GELU = """s = Mul(x, x) c = Mul(s, x) k = Mul(c, cubic) a = Add(x, k) i = Mul(slope, a)
    t = Tanh(i) p = Add(t, k1) h = Mul(half, p) y = Mul(x, h)"""
MEAN = "m = ReduceMean <axes = [-1]> (x) d = Sub(x, m)"
VARIANCE = f"{MEAN} q = Pow(d, k2) v = ReduceMean <axes = [2]> (q)"


def model(body, opset=14):
    return text_model(f"g (float[N,3,8] x) => (float[N,3,8] y) {{ {body} }}", opset, **CONSTANTS)


def region_of(body):
    graph = loaded(model(body))
    return graph, elementwise_region(graph.inputs[0], {tensor.name for tensor in graph.outputs})


def test_a_region_is_the_largest_group_that_ends_in_one_tensor():
    graph, region = region_of(
        "s = Sigmoid(x) m = Mul(x, s) a = Relu(m) b = Mul(m, gain) y = Add(a, b)"
    )
    assert (region.ops, region.output.name) == (["Sigmoid", "Mul"], "m")
    points = np.linspace(-4, 4, 6).reshape(2, 3)
    expected = points / (1 + np.exp(-points))
    np.testing.assert_allclose(tabulate(graph, region, points), expected, atol=1e-6)


def test_a_tensor_with_another_reader_has_no_region():
    assert region_of("r = Relu(x) m = MatMul(x, w) y = Add(r, m)")[1] is None


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (f"{RELU6} m = Mul(x, c) y = Div(m, k6)", "HardSwish"),
        (f"{RELU6} m = Mul(c, sixth) y = Mul(m, x)", "HardSwish"),
        ("a = Add(x, k3) r = Relu(a) c = Min(r, k6) m = Div(x, k6) y = Mul(m, c)", "HardSwish"),
        ("g = HardSigmoid <alpha = 0.166666667> (x) y = Mul(g, x)", "HardSwish"),
        (f"{RELU6} m = Mul(x, c) y = Mul(m, k2)", "HardSwish Mul"),
        (f"{RELU6} y = Div(c, k6)", "HardSigmoid"),
        ("m = Mul(x, fifth) a = Add(m, half) y = Clip(a, k0, k1)", "HardSigmoid"),
        ("n = Neg(x) e = Exp(n) a = Add(e, k1) y = Reciprocal(a)", "Sigmoid"),
        ("y = Max(k0, x)", "Relu"),
        ("y = Clip(x, k0, inf)", "Relu"),
        ("a = Min(x, k2) y = Relu(a)", "Clip"),
        (ERF_GELU, "Gelu"),
        (TANH_GELU, "Gelu"),
    ],
)
def test_spelled_out_activations_become_one_op(body, expected):
    applied(fuse_activations, model(body, opset=20))
    assert ops(prepared(model(body, opset=20))) == expected.split()


@pytest.mark.parametrize(
    "body",
    [
        "g = HardSigmoid(x) y = Mul(g, x)",
        "a = Add(x, k2) c = Clip(a, k0, k6) y = Mul(c, x)",
        f"{RELU6} late = Clip(x, , k1000) y = Mul(c, late)",
        "a = Add(x, k3) y = Clip(a, k0, k6)",
        "y = Max(x, gain)",
    ],
)
def test_functions_that_only_look_alike_stay(body):
    assert declines(fuse_activations, model(body))


@pytest.mark.parametrize(("body", "kernel"), [(ERF_GELU, "Gelu"), (TANH_GELU, "FastGelu")])
def test_onnxruntime_fuses_the_gelu_of_older_opsets(tmp_path, body, kernel):
    source = model(f"{body.replace('y =', 'g =')} y = MatMul(g, w)")
    applied(fuse_activations, source)
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "o.onnx"), 4
    ort.InferenceSession(written(prepared(source), source).SerializeToString(), options)
    assert op_types(onnx.load(tmp_path / "o.onnx")) == [kernel, "MatMul"]


@pytest.mark.parametrize(
    "body",
    [
        "e = Exp(x) s = ReduceSum(e, last) y = Div(e, s)",
        """m = ReduceMax <axes = [2], keepdims = 0> (x) u = Unsqueeze(m, last) d = Sub(x, u)
        e = Exp(d) s = ReduceSum(e, last) r = Reciprocal(s) y = Mul(e, r)""",
    ],
)
def test_a_spelled_out_softmax_becomes_one_op(body):
    assert ops(applied(fuse_softmaxes, model(body))) == ["Softmax"]


def test_a_softmax_with_an_epsilon_in_its_sum_stays():
    body = "e = Exp(x) s = ReduceSum(e, last) a = Add(s, eps) y = Div(e, a)"
    assert declines(fuse_softmaxes, model(body))


@pytest.mark.parametrize(
    "body",
    [
        f"{VARIANCE} e = Add(v, eps) s = Sqrt(e) y = Div(d, s)",
        f"{VARIANCE} e = Add(v, eps) s = Sqrt(e) n = Div(d, s) g = Mul(n, gain) y = Add(g, bias)",
        f"""{VARIANCE} e = Add(v, eps) s = Sqrt(e) r = Reciprocal(s) g = Mul(r, gain)
        a = Mul(x, g) b = Mul(m, g) c = Sub(bias, b) y = Add(a, c)""",
        f"""{MEAN} q = Mul(x, x) t = ReduceSum(q, last) p = Div(t, k8) mm = Mul(m, m) u = Sub(p, mm)
        v = Max(k0, u) e = Add(v, eps) s = Sqrt(e) r = Div(gain, s)
        n = Mul(d, r) y = Add(n, bias)""",
    ],
    ids=["bare", "torch", "keras", "flax"],
)
def test_a_spelled_out_layer_norm_becomes_one_op(body):
    graph = applied(fuse_layer_norms, model(body))
    assert (ops(graph), graph.opset) == (["LayerNormalization"], 17)


@pytest.mark.parametrize(
    "body",
    [
        f"{VARIANCE} s = Sqrt(v) e = Add(s, eps) y = Div(d, e)",
        f"{VARIANCE} e = Add(v, eps) s = Sqrt(e) y = Div(x, s)",
        f"{VARIANCE} e = Add(v, eps) s = Sqrt(e) y = Div(d, s)".replace("[2]", "[1]"),
    ],
)
def test_other_norms_stay_and_get_no_pool(body):
    assert ops(prepared(model(body))) == ops(loaded(model(body)))
