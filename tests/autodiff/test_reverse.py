import numpy as np
import pytest

from onnxq.autodiff import Backprop, CustomGradient, backward, trace
from onnxq.autodiff.rules import each
from onnxq.errors import InputError
from onnxq.graph.builder import Builder, tensor_info
from onnxq.graph.load import load_graph
from onnxq.graph.read import read_model
from onnxq.runtime.session import Session
from tests.autodiff.checks import check_gradients, infos, new_builder, spaced
from tests.support import normal, text_model

X = spaced(2, 3)
ONES = np.ones((2, 3), np.float32)


def holding(body, opset=17, **constants):
    model = text_model(f"g (float[n, m] x) => (float[] y) {{ {body} }}", opset, **constants)
    model.graph.output[0].ClearField("type")
    return Builder.holding(load_graph(read_model(model)))


def differentiate(body, wrt, x=X, seed=ONES, overrides=None, **constants):
    builder = holding(body, **constants)
    backprop = Backprop(builder, infos({"x": x}), ["y"], wrt, overrides=overrides or {})
    return backprop.run({"x": x}, {"y": seed})[0], backprop.blocked


def test_readers_and_seeds_add_up():
    builder = holding("a = Mul(x, x) b = Tanh(a) y = Add(b, x)")
    check_gradients(builder, {"x": X / 2}, ["y", "a"])


def test_constants_and_activations_get_gradients():
    found, _ = differentiate("a = Mul(x, w) y = Mul(a, a)", ["w", "a", "y"], w=[1.0, 2.0, 3.0])
    np.testing.assert_allclose(found["a"], 2 * X * [1, 2, 3], rtol=1e-6)
    np.testing.assert_allclose(found["w"], (2 * X * X * [1, 2, 3]).sum(axis=0), rtol=1e-6)
    np.testing.assert_array_equal(found["y"], ONES)


def test_seed_may_be_computed_in_the_graph():
    builder, feed = holding("y = Sin(x)"), {"x": X}
    gradients, _ = backward(builder, {"y": "y"}, ["x"], trace(builder, infos(feed), feed))
    (found,) = Session(builder.finish(infos(feed), [gradients["x"]])).run(feed).values()
    np.testing.assert_allclose(found, np.sin(X) * np.cos(X), atol=1e-6)


def test_only_needed_gradients_are_built():
    builder, feed = holding("a = Sin(x) y = Exp(a)"), {"x": X}
    backward(builder, {"y": "seed"}, ["a"], trace(builder, infos(feed), feed))
    assert [node.op_type for node in builder.nodes] == ["Sin", "Exp", "Mul"]


def test_op_without_a_rule_blocks_only_what_lies_before_it():
    body = "a = Relu(x) b = Sinh(a) c = Mul(x, w) d = Add(b, c) y = Add(d, a)"
    found, blocked = differentiate(body, ["x", "a", "b", "w"], w=2.0)
    assert blocked == {"x": "Sinh", "a": "Sinh"}
    assert set(found) == {"b", "w"}


def test_branch_blocks_what_its_bodies_read():
    body = """a = Neg(x) y = If(c) <then_branch = t () => (float[n, m] p) { p = Relu(a) },
                                    else_branch = e () => (float[n, m] q) { q = Abs(a) }>"""
    assert differentiate(body, ["x", "a"], c=True) == ({}, {"x": "If", "a": "If"})


def test_sequence_blocks():
    body = "s = SequenceConstruct(x, x) y = SequenceAt(s, i)"
    assert differentiate(body, ["x"], i=1) == ({}, {"x": "SequenceAt"})


def test_form_without_a_rule_blocks():
    body = 'y = Einsum <equation = "ii->i"> (x)'
    assert differentiate(body, ["x"], normal(3, 3), ONES[0]) == ({}, {"x": "Einsum"})


def test_integers_masks_and_noise_carry_nothing_and_block_nothing():
    body = """h = Sinh(x) i = ArgMax(h) f = Cast <to = 1> (i) s = Shape(h) r = Reshape(x, s)
              n = RandomNormalLike(h) m = Greater(h, x) k = Cast <to = 1> (m) y = Sum(r, f, n, k)"""
    found, blocked = differentiate(body, ["x", "h", "i", "s", "m"])
    assert (set(found), blocked) == ({"x"}, {})
    np.testing.assert_array_equal(found["x"], ONES)


def test_gradient_crosses_half_precision():
    body = "h = Cast <to = 10> (x) p = Mul(h, h) y = Cast <to = 1> (p)"
    np.testing.assert_allclose(differentiate(body, ["x"])[0]["x"], 2 * X, rtol=1e-3)


@pytest.mark.parametrize("floor", [-np.inf, np.finfo(np.float32).min])
@pytest.mark.parametrize("masking", ["a = Add(x, bias)", "a = Where(keep, x, floor)"])
@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax"])
def test_masked_softmax_has_finite_gradients(floor, masking, op):
    keep = np.array([True, True, False])
    constants = {"keep": keep, "floor": floor, "bias": np.where(keep, 0, floor)}
    seed = normal(2, 3) * keep
    found, _ = differentiate(f"{masking} y = {op}(a)", ["x"], seed=seed, **constants)
    unmasked, _ = differentiate(f"y = {op}(x)", ["x"], X[:, :2].copy(), seed[:, :2])
    np.testing.assert_allclose(found["x"], np.pad(unmasked["x"], [(0, 0), (0, 1)]), atol=1e-6)


def test_mask_that_is_scaled_to_the_lowest_float_has_no_gradient():
    body = "hidden = Relu(drop) bias = Mul(hidden, floor) a = Add(x, bias) y = Softmax(a)"
    constants = {"drop": [0.0, 0.0, 1.0], "floor": np.finfo(np.float32).min}
    found, blocked = differentiate(body, ["x", "hidden"], seed=100 * X, **constants)
    assert (list(found), blocked) == (["x"], {})


@pytest.mark.parametrize("body", ["y = Sqrt(x)", "y = LpNormalization(x)", "y = Pow(x, zero)"])
def test_gradient_is_finite_at_zero(body):
    assert np.isfinite(differentiate(body, ["x"], 0 * ONES, zero=0.0)[0]["x"]).all()


@pytest.mark.parametrize("opset", [14, 17])
def test_tied_maxima_count_once(opset):
    builder, x = new_builder(opset), np.ones((1, 1, 5, 5), np.float32)
    builder.op("MaxPool", "x", out="y", kernel_shape=[3, 3])
    backprop = Backprop(builder, infos({"x": x}), ["y"], ["x"])
    assert backprop.run({"x": x}, {"y": np.ones((1, 1, 3, 3))})[0]["x"].sum() == 9


def test_override_replaces_a_rule():
    found, blocked = differentiate(
        "y = Sinh(x)", ["x"], overrides={"y": CustomGradient(["x"], lambda c: c.g * c.x)}
    )
    assert not blocked
    np.testing.assert_array_equal(found["x"], X)


def test_override_skips_the_nodes_inside():
    body = "a = Div(x, scale) b = Sinh(a) y = Mul(b, scale)"
    found, _ = differentiate(
        body, ["x", "a"], overrides={"y": CustomGradient(["x"], lambda c: c.g)}, scale=0.5
    )
    assert list(found) == ["x"]
    np.testing.assert_array_equal(found["x"], ONES)
    rule = each(lambda c: c.g * (c.x > 0), lambda c: (c.g * c.inputs[0]).sum())
    found, _ = differentiate(
        body, ["x", "scale"], overrides={"y": CustomGradient(["x", "scale"], rule)}, scale=0.5
    )
    np.testing.assert_array_equal(found["x"], X > 0)
    np.testing.assert_allclose(found["scale"], X.sum(), rtol=1e-5)


def test_backprop_follows_the_feed_shape_and_leaves_the_builder_alone():
    builder = holding("y = ReduceSumSquare <keepdims = 0> (x)")
    backprop = Backprop(builder, infos({"x": X}), ["y"], ["x"], also=["y"])
    for rows in (1, 2, 3, 4, 5, 1):
        x = normal(rows, 3)
        found, values = backprop.run({"x": x}, {"y": np.float32(1)})
        np.testing.assert_allclose(found["x"], 2 * x)
        np.testing.assert_allclose(values["y"], np.sum(x * x), rtol=1e-5)
    assert (len(builder.nodes), builder.constants) == (1, {})


def test_backprop_follows_bounds_that_come_from_the_data():
    body = """r = Reshape(x, flat) i = ArgMax(r) j = Add(i, one) y = Slice(r, i, j)"""
    backprop = Backprop(holding(body, flat=[-1], one=[1]), infos({"x": X}), ["y"], ["x"])
    for x in (X, -X):
        found, _ = backprop.run({"x": x}, {"y": np.ones(1)})
        np.testing.assert_array_equal(found["x"], x == x.max())


def test_backprop_can_start_in_the_middle():
    backprop = Backprop(holding("a = Sinh(x) y = Mul(a, a)"), infos({"a": X}), ["y"], ["a"])
    np.testing.assert_array_equal(backprop.run({"a": X}, {"y": ONES})[0]["a"], 2 * X)


def test_bad_seeds_are_refused():
    with pytest.raises(InputError, match=r"with shape \(2, 3\)"):
        differentiate("y = Relu(x)", ["x"], seed=ONES[0])
    with pytest.raises(InputError, match="Did you mean 'y'"):
        Backprop(holding("y = Relu(x)"), infos({"x": X}), ["yy"], ["x"]).run({"x": X}, {})


def test_trace_gives_types_shapes_and_small_values():
    builder, x = holding("s = Shape(x) r = Reshape(x, s) y = Greater(r, x)"), normal(30, 40)
    examples = trace(builder, [tensor_info("x", np.float32)], {"x": x})
    assert (examples["y"].dtype, examples["y"].shape, examples["y"].values) == (bool, x.shape, None)
    assert examples["s"].values.tolist() == [30, 40]
