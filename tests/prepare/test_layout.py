"""Transposes of channels-last exports, and means as pools."""

import numpy as np
import pytest

from onnxq.prepare.fuse import means_as_pools
from onnxq.prepare.layout import merge_transposes, push_transposes
from tests.prepare.checks import applied, declines, ops, prepared
from tests.support import normal, text_model

FIRST, LAST = "Transpose <perm = [0, 3, 1, 2]>", "Transpose <perm = [0, 2, 3, 1]>"
CONSTANTS = {
    **{f"w{i}": normal(4, 4, 1, 1, seed=i) for i in range(3)},
    "m": normal(4, 4),
    "v": normal(4),
    "pads": np.int64([0, 1, 2, 0, 0, 0, 1, 0]),
    "gate": np.int64([-1, 1, 1, 4]),
    "one": np.int64([1]),
    "three": np.int64([3]),
}


def model(body, y="[A,B,C,D]"):
    return text_model(f"g (float[N,4,4,4] x) => (float{y} y) {{ {body} }}", **CONSTANTS)


@pytest.mark.parametrize(
    "between",
    [
        "s = Mul(a, v) b = PRelu(s, v)",
        "b = Pad(a, pads)",
        "r = Relu(a) b = Concat <axis = 1> (a, r)",
        "p, q = Split <axis = -2> (a) b = Add(p, q)",
        "b = Slice(a, one, three, one)",
        "r = ReduceMax <axes = [-1]> (a) b = Sub(a, r)",
    ],
)
def test_transposes_cancel_across_nodes_that_take_any_order(between):
    graph = applied(push_transposes, model(f"a = {LAST} (x) {between} y = {FIRST} (b)"))
    assert "Transpose" not in ops(graph)


def test_a_switch_that_adds_transposes_is_not_made():
    assert declines(push_transposes, model(f"a = {LAST} (x) r = Relu(x) y = Add(a, r)"))


def test_transposes_merge():
    graph = applied(merge_transposes, model(f"a = {LAST} (x) b = {LAST} (a) y = Relu(b)"))
    assert ops(graph) == ["Transpose", "Relu"]


def test_a_channels_last_network_keeps_transposes_only_at_its_ends():
    body = f"""p = Pad(x, pads) t0 = {FIRST} (p) c0 = Conv(t0, w0) u0 = {LAST} (c0)
        b0 = Add(u0, v) r0 = Relu(b0)
        mean = ReduceMean <axes = [1, 2], keepdims = 0> (r0) d = MatMul(mean, m) s = Sigmoid(d)
        g = Reshape(s, gate) e = Mul(r0, g)
        t1 = {FIRST} (e) c1 = Conv(t1, w1) u1 = {LAST} (c1) b1 = Mul(u1, v) sum = Add(b1, r0)
        t2 = {FIRST} (sum) c2 = Conv(t2, w2) u2 = {LAST} (c2) y = Add(u2, v)"""
    expected = "Conv Relu GlobalAveragePool Flatten Gemm Sigmoid Reshape Mul Conv Add Conv"
    assert ops(prepared(model(body))) == ["Transpose", *expected.split(), "Transpose"]


@pytest.mark.parametrize(
    ("settings", "y", "expected"),
    [("[2, 3]", "[N,4,1,1]", []), ("[-1, 2], keepdims = 0", "[N,4]", ["Flatten"])],
)
def test_a_mean_over_all_spatial_axes_is_a_pool(settings, y, expected):
    graph = applied(means_as_pools, model(f"y = ReduceMean <axes = {settings}> (x)", y))
    assert ops(graph) == ["GlobalAveragePool", *expected]


@pytest.mark.parametrize("axes", [[3], [1, 2], [1, 2, 3]])
def test_other_means_stay(axes):
    assert declines(means_as_pools, model(f"y = ReduceMean <axes = {axes}> (x)"))
