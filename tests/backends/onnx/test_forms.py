"""The written forms, by the kernels that onnxruntime picks for them."""

import json

import numpy as np
import pytest

from tests.support import normal, text_model
from tests.written import FLOAT_KERNELS, convert, kernels, noise, weight, wide_share

BLOCKS = {
    "relu6": "h = Clip(a, zero, six)",
    "hard_swish": "h = HardSwish(a)",
    "silu": "s = Sigmoid(a) h = Mul(a, s)",
    "leaky": "h = LeakyRelu<alpha=0.1>(a)",
    "squeeze_excite": """r = Relu(a) p = ReduceMean<axes=[2,3]>(r) e = Conv(p, u)
        s = HardSigmoid<alpha=0.16666667>(e) h = Mul(r, s)""",
    "residual": "b = Conv(a, u) s = Add(a, b) h = Relu(s)",
    "relu_beside_a_reader": "r = Relu(a) b = Conv(r, u) h = Add(a, b)",
    "max_pool": "r = Relu(a) h = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)",
    "average_pool": "h = AveragePool<kernel_shape=[2,2]>(a)",
    "concat": "p, q = Split<axis=1>(a) r = Relu(q) h = Concat<axis=1>(r, p)",
    "concat_of_layers": "p = Conv(a, half) q = Conv(a, half2) r = Relu(q) h = Concat<axis=1>(r, p)",
    "resize": 'h = Resize(a, "", twice)',
    "upsample": "h = ConvTranspose<strides=[2,2], pads=[1,1,1,1]>(a, up)",
}


def block_model(between):
    constants = {
        "u": weight(32, 32, 1, 1, seed=1),
        "half": weight(16, 32, 1, 1),
        "half2": weight(16, 32, 1, 1, seed=1),
        "up": weight(32, 32, 4, 4, fan_in=128),
        "zero": 0.0,
        "six": 6.0,
        "twice": [1.0, 1, 2, 2],
    }
    return text_model(
        "g (float[N,16,8,8] x) => (float[N,32,H,W] y) "
        f"{{ a = Conv(x, v) {between} y = Conv(h, w) }}",
        v=2 * weight(32, 16, 3, 3),
        w=weight(32, 32, 1, 1),
        **{name: values for name, values in constants.items() if name in between},
    )


@pytest.mark.parametrize("block", BLOCKS)
def test_blocks_stay_in_integers_from_end_to_end(block):
    result, db = convert(block_model(BLOCKS[block]), noise(2, 16, 8, 8), all_integer=True)
    ops = kernels(result.model)
    assert (ops["QuantizeLinear"], ops["DequantizeLinear"]) == (1, 1), ops
    assert db > 29


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("factor", [0.5, 2])
def test_a_resize_that_blends_values_loses_nothing(mode, factor):
    model = block_model(f'h = Resize<mode="{mode}">(a, "", twice)')
    model.graph.initializer[-1].raw_data = np.float32([1, 1, factor, factor]).tobytes()
    result, db = convert(model, noise(2, 16, 8, 8), all_integer=True)
    assert result.float_kernels == 0
    assert db > 31


def test_an_activation_that_has_no_integer_form_is_judged_by_its_output():
    gelu = "d = Div(a, root) e = Erf(d) f = Add(e, one) m = Mul(a, f) h = Mul(m, point5)"
    model = text_model(
        "g (float[N,16,8,8] x) => (float[N,32,6,6] y) "
        f"{{ a = Conv(x, v, b) {gelu} y = Conv(h, w) }}",
        v=8 * weight(32, 16, 3, 3),
        b=np.full(32, -12.0),
        w=weight(32, 32, 1, 1),
        root=2**0.5,
        one=1.0,
        point5=0.5,
    )
    result, _ = convert(model, noise(2, 16, 8, 8), all_integer=True)
    stored = {t.name: t.raw_data for t in result.model.graph.initializer}
    second = [node for node in result.model.graph.node if node.op_type == "QuantizeLinear"][1]
    lowest = -np.frombuffer(stored[second.input[1]], "f")[0] * stored[second.input[2]][0]
    assert -4.5 < lowest < -2
    assert kernels(result.model)["Gelu"] == 1


def test_a_float_layer_between_integer_ones_is_not_quantized_by_the_runtime(tmp_path):
    model = block_model("r = Relu(a) [middle] b = Conv(r, u) h = Relu(b)")
    plan = tmp_path / "plan.json"
    plan.write_text(json.dumps({"version": 1, "layers": {"middle": {"input_bits": "float"}}}))
    result, _ = convert(model, noise(2, 16, 8, 8), plan=plan, all_integer=True)
    assert (result.integer_kernels, result.float_kernels) == (2, 1)
    assert wide_share(result.model, model) < 0.06


@pytest.mark.parametrize("leading", ["N,T", "2,12"])
def test_a_matmul_with_a_bias_runs_in_integers_whether_or_not_its_shapes_are_known(leading):
    model = text_model(
        f"g (float[{leading},64] x) => (float[{leading},64] y) "
        f"{{ m = MatMul(x, w) y = Add(m, b) }}",
        w=weight(64, 64),
        b=normal(64),
    )
    result, db = convert(model, noise(2, 12, 64))
    assert (result.integer_kernels, result.float_kernels) == (1, 0)
    assert db > 35


@pytest.mark.parametrize(
    "reader",
    [
        "i = ArgMax<axis=1, keepdims=0>(x) h = Gather(w, i)",
        "u = Mul(w, x) h = MatMul(x, u)",
    ],
)
def test_a_body_may_share_its_weight_with_an_earlier_node(reader):
    model = text_model(
        f"""g (float[64,64] x, bool flag) => (float[64,64] y) {{ {reader} y = If(flag) <
            then_branch = t () => (float[64,64] a) {{ a = MatMul(h, w) }},
            else_branch = e () => (float[64,64] b) {{ b = Neg(h) }}> }}""",
        w=weight(64, 64),
    )
    _, db = convert(model, lambda seed: {"x": normal(64, 64, seed=seed), "flag": np.array(True)})
    assert db > 30


@pytest.mark.parametrize(
    ("product", "left", "right"),
    [
        ("d = MatMul(a, b)", (64, 4), (4, 64)),
        ("d = Gemm(a, b)", (64, 4), (4, 64)),
        ("c = Conv(a, b) d = Squeeze(c)", (1, 4, 64), (64, 4, 1)),
    ],
)
def test_a_product_of_constants_may_be_too_large_to_fold(product, left, right):
    model = text_model(
        f"g (float[N,64] x) => (float[N,64] y) {{ {product} y = MatMul(x, d) }}",
        a=weight(*left),
        b=weight(*right),
    )
    result, db = convert(model, noise(4, 64))
    assert list(result.float_layers.values()) == ["its input is a constant"]
    assert db > 35


ATTENTION = text_model(
    """g (int64[N,T] ids) => (float[N,T,64] y) {
        e = Gather(table, ids) h = LayerNormalization(e, gain, b)
        q = MatMul(h, wq) k = MatMul(h, wk) kt = Transpose<perm=[0,2,1]>(k)
        s = MatMul(q, kt) p = Softmax(s) m = MatMul(p, h) o = MatMul(m, wo) y = Add(o, b) }""",
    table=normal(200, 64) * np.geomspace(0.01, 10, 200)[:, None],
    gain=np.ones(64),
    b=normal(64, std=0.3),
    **{name: weight(64, 64, seed=i) / 3 for i, name in enumerate(["wq", "wk", "wo"])},
)


@pytest.mark.parametrize(("all_integer", "in_float"), [(False, 2), (True, 0)])
def test_transformers_get_static_integer_products_and_an_int8_table(all_integer, in_float):
    def draw(seed):
        return {"ids": np.random.default_rng(seed).integers(0, 200, (2, 12))}

    result, db = convert(ATTENTION, draw, all_integer=all_integer)
    ops = kernels(result.model)
    assert sum(ops[op] for op in FLOAT_KERNELS) == in_float
    assert result.integer_kernels == 5 - in_float
    assert not any("Dynamic" in op for op in ops)
    assert wide_share(result.model, ATTENTION) < 0.05
    assert db > 30


def test_a_symmetric_target_reads_activations_and_weights_only_through_a_dq():
    model = block_model(
        """s = Shape(a) [wide] c = ConvTranspose <group = 2> (a, half)
        t = Transpose <perm = [0,1,3,2]> (c) h = Reshape(t, s)"""
    )
    next(t for t in model.graph.initializer if t.name == "half").dims[:2] = [32, 16]
    for size in model.graph.input[0].type.tensor_type.shape.dim[2:]:
        size.dim_param = "S"
    result, db = convert(model, noise(2, 16, 8, 8), target="int8-symmetric")
    nodes = result.model.graph.node
    makers = {node.output[0]: node.op_type for node in nodes}
    reading = {n.op_type for n in nodes if "QuantizeLinear" in map(makers.get, n.input)}
    assert reading == {"DequantizeLinear"}
    assert [makers[n.input[1]] for n in nodes if n.name == "wide"] == ["DequantizeLinear"]
    assert db > 30


@pytest.mark.parametrize("clamp", ["Relu(a)", "Clip(a, zero, six)"])
def test_a_gemm_stays_in_integers_before_a_float_clamp(clamp):
    model = text_model(
        f"g (float[N,64] x) => (float[N,64] y) {{ a = Gemm(x, w) r = {clamp} y = Sub(r, x) }}",
        w=weight(64, 64),
        **{name: value for name, value in {"zero": 0.0, "six": 6.0}.items() if name in clamp},
    )
    result, db = convert(model, noise(2, 64), all_integer=True)
    assert (result.integer_kernels, result.float_kernels) == (1, 0)
    assert db > 30
