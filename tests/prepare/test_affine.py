"""Folding and merging BatchNormalization and constant Mul, Add, Sub and Div."""

import numpy as np
import pytest

from onnxq.prepare.fold import (
    fold_after_layers,
    fold_before_layers,
    fold_through_activations,
    merge_affine_chains,
)
from tests.prepare.checks import applied, declines, ops
from tests.support import normal, text_model

EVEN, UNEVEN = np.float32([0.5, -1.5, 1, 0.8]), np.float32([0.01, -5, 1, 0])
CONSTANTS = {
    "kernel": normal(4, 4, 3),
    "grouped": normal(4, 2, 3),
    "matrix": normal(4, 4),
    "v": EVEN,
    "column": EVEN[:, None],
    "uneven": UNEVEN,
    "uneven_column": UNEVEN[:, None],
    "variance": np.abs(EVEN),
    "two": 2.0,
    "half": 0.5,
    "far": 1000.0,
    "deep": np.ones((1, 1, 1, 1)),
    "axis": np.int64([1]),
}
NORM = "BatchNormalization({}, v, v, v, variance)"


def model(body, outputs="float[A,B,C] y"):
    """Both the second and the last axis have 4 entries, so that a mix-up of the two shows."""
    return text_model(f"g (float[N,4,4] x) => ({outputs}) {{ {body} }}", **CONSTANTS)


@pytest.mark.parametrize(
    "layer",
    [
        "Conv(x, kernel)",
        "Conv <group = 2> (x, grouped, v)",
        "ConvTranspose <group = 2> (x, grouped)",
    ],
)
def test_a_whole_chain_folds_into_a_convolution(layer):
    body = (
        f"c = {layer} a = Add(c, column) n = {NORM.format('a')} s = Sub(two, n) y = Div(s, column)"
    )
    assert len(applied(fold_after_layers, model(body)).nodes) == 1


def test_a_matmul_takes_its_bias_as_a_third_input():
    (node,) = applied(fold_after_layers, model("m = MatMul(x, matrix) y = Add(v, m)")).nodes
    np.testing.assert_array_equal(node.inputs[2].values, EVEN)


def test_the_channel_is_followed_through_moved_axes():
    body = f"""m = MatMul(x, matrix) u = Unsqueeze(m, axis) s = Squeeze(u, axis)
        t = Transpose <perm = [0, 2, 1]> (s) y = {NORM.format("t")}"""
    assert "BatchNormalization" not in ops(applied(fold_after_layers, model(body)))


@pytest.mark.parametrize(
    "body",
    [
        f"m = MatMul(x, matrix) y = {NORM.format('m')}",
        "m = MatMul(x, matrix) y = Mul(m, column)",
        "c = Conv <pads = [1, 1]> (x, kernel) y = Add(c, v)",
        "c = Conv(x, kernel) y = Div(two, c)",
        "c = Conv(x, kernel) y = Div(c, uneven_column)",
        "c = Conv(x, kernel) y = Mul(c, deep)",
        "c = Conv(x, kernel) m = Mul(c, two) y = Add(c, m)",
        "a = MatMul(x, matrix) m = Mul(a, two) y = MatMul(m, matrix)",
    ],
)
def test_what_cannot_fold_backward_stays(body):
    assert declines(fold_after_layers, model(body))


def test_a_layer_that_is_an_output_keeps_its_values():
    body = f"c = Conv(x, kernel) y = {NORM.format('c')}"
    assert declines(fold_after_layers, model(body, "float[A,B,C] c, float[A,B,C] y"))


def test_a_shared_weight_is_copied_for_a_batch_norm():
    body = f"c = Conv <pads = [1, 1]> (x, kernel) n = {NORM.format('c')} y = Conv(n, kernel)"
    assert ops(applied(fold_after_layers, model(body))) == ["Conv", "Conv"]


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        ("Conv <group = 2> (a, grouped)", "Conv"),
        ("Conv <pads = [1, 1]> (a, kernel)", "Add Conv"),
        ('Conv <auto_pad = "SAME_LOWER"> (a, kernel)', "Add Conv"),
        ("ConvTranspose <group = 2> (a, grouped)", "Add ConvTranspose"),
    ],
)
@pytest.mark.parametrize("chain", ["m = Mul(x, two) a = Add(m, half)", f"a = {NORM.format('x')}"])
def test_an_offset_folds_forward_only_without_padding(chain, layer, expected):
    assert ops(applied(fold_before_layers, model(f"{chain} y = {layer}"))) == expected.split()


def test_a_scalar_chain_folds_forward_into_a_matmul():
    body = "r = Relu(x) m = Mul(r, two) a = Add(m, far) y = MatMul(a, matrix)"
    assert ops(applied(fold_before_layers, model(body))) == ["Relu", "MatMul"]


@pytest.mark.parametrize(
    "body",
    [
        "m = Mul(x, uneven_column) y = Conv(m, kernel)",
        "m = Mul(x, v) y = MatMul(m, matrix)",
        "m = Mul(x, v) y = Conv(m, kernel)",
        "m = Sub(x, far) y = Conv(m, kernel)",
        "m = Mul(x, two) p = MatMul(m, matrix) y = Add(p, m)",
    ],
)
def test_what_would_hurt_a_quantizer_or_be_wrong_does_not_fold_forward(body):
    assert declines(fold_before_layers, model(body))


@pytest.mark.parametrize(
    "between", ["Relu(c)", "PRelu(c, column)", "MaxPool <kernel_shape = [2]> (c)"]
)
def test_uneven_factors_fold_back_through_an_activation(between):
    body = f"c = Conv(x, kernel, v) r = {between} y = BatchNormalization(r, uneven, v, v, variance)"
    assert ops(applied(fold_through_activations, model(body)))[2:] == ["Mul", "Add"]


def test_factors_do_not_pass_through_a_curved_activation():
    body = f"c = Conv(x, kernel) r = Tanh(c) y = {NORM.format('r')}"
    assert declines(fold_through_activations, model(body))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("a = Mul(x, two) b = Add(a, v) c = Div(b, v) y = Sub(half, c)", "Mul Add"),
        ("a = Mul(x, two) b = Mul(a, half) y = Relu(b)", "Relu"),
        (f"a = {NORM.format('x')} b = Mul(a, column) y = Add(b, column)", "BatchNormalization"),
    ],
)
def test_chains_merge(body, expected):
    assert ops(applied(merge_affine_chains, model(body))) == expected.split()


@pytest.mark.parametrize(
    "body",
    [
        "y = Mul(x, deep)",
        "a = Mul(x, v) y = Mul(a, column)",
        "a = Mul(x, two) b = Div(a, far) y = Floor(b)",
    ],
)
def test_chains_that_would_grow_or_round_otherwise_stay(body):
    assert declines(merge_affine_chains, model(body))
