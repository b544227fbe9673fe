"""Thresholds against onnxruntime, at every sum near zero and at sums of every size."""

import numpy as np
import pytest

import onnxq
from onnxq.backends.integer.functions import find_pieces
from onnxq.backends.integer.network import OutputRange
from onnxq.numerics.qparams import QParams
from tests.support import run, text_model

LIMITS = np.iinfo(np.int32)
FUNCTIONS = {
    **{op: f"h = {op}(a)" for op in ("Tanh", "Elu", "HardSwish", "Softsign", "Exp", "Abs")},
    "silu": "s = Sigmoid(a)  h = Mul(a, s)",
    "bell": "s = Mul(a, a)  n = Neg(s)  h = Exp(n)",
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_sum_gets_the_value_that_onnxruntime_gives(name, tmp_path):
    rounding = f"{FUNCTIONS[name]}  c = QuantizeLinear(h, scale, zero)"
    qparams = {"scale": 2.0**-7, "zero": np.uint8(128)}
    model = text_model(
        f"""layers (float[N, 1] x) => (float[N, 1] y) {{
        q = QuantizeLinear(x, scale, zero)  d = DequantizeLinear(q, scale, zero)
        w = DequantizeLinear(values, fine)  a = MatMul(d, w)  {rounding}
        e = DequantizeLinear(c, scale, zero)  y = MatMul(e, w) }}""",
        fine=2.0**-10,
        values=np.int8([[1]]),
        **qparams,
    )
    onnxq.export(model, tmp_path)
    (thresholds,), (values,) = (
        np.load(next(tmp_path.glob(f"*.{key}.npy"))) for key in ("thresholds", "codes")
    )
    far = np.geomspace(2**20, LIMITS.max, 4096).astype(np.int64)
    sums = np.concatenate([np.arange(-(2**20), 2**20), far, -far - 1])
    alone = text_model(f"alone (float[N] a) => (uint8[N] c) {{ {rounding} }}", **qparams)
    (theirs,) = run(alone, {"a": sums.astype(np.float32) * np.float32(2.0**-17)})
    np.testing.assert_array_equal(values[np.searchsorted(thresholds, sums, "right")], theirs)


def test_a_dip_of_three_sums_is_found():
    thresholds, values = find_pieces(
        lambda sums: 9.499 + np.minimum(np.abs(sums - 123_456) * 0.0009, 0.9),
        OutputRange.all_of(QParams(1)),
    )
    assert (thresholds.tolist(), values.tolist()) == ([123_455, 123_458], [10, 9, 10])


def test_the_search_gives_up_on_noise():
    noise = np.random.default_rng(0)
    assert (
        find_pieces(lambda sums: noise.uniform(0, 255, len(sums)), OutputRange.all_of(QParams(1)))
        is None
    )
