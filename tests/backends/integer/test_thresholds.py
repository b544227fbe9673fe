"""Thresholds against onnxruntime, at every sum near zero and at sums of every size."""

import numpy as np
import pytest

import onnxq
from onnxq.backends.integer.network import Wanted
from onnxq.backends.integer.source import find_pieces
from onnxq.numerics.qparams import QParams
from tests.support import run, text_model

LIMITS = np.iinfo(np.int32)
FUNCTIONS = {
    **{op: f"h = {op}(a)" for op in ("Tanh", "Elu", "HardSwish", "Softsign", "Exp", "Abs")},
    "silu": "s = Sigmoid(a)  h = Mul(a, s)",
    "bell": "s = Mul(a, a)  n = Neg(s)  h = Exp(n)",
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_sum_gets_the_code_that_onnxruntime_gives(name, tmp_path):
    rounding = f"{FUNCTIONS[name]}  c = QuantizeLinear(h, step, zero)"
    qparams = {"step": 2.0**-7, "zero": np.uint8(128)}
    model = text_model(
        f"""layers (float[N, 1] x) => (float[N, 1] y) {{
        q = QuantizeLinear(x, step, zero)  d = DequantizeLinear(q, step, zero)
        w = DequantizeLinear(codes, fine)  a = MatMul(d, w)  {rounding}
        e = DequantizeLinear(c, step, zero)  y = MatMul(e, w) }}""",
        fine=2.0**-10,
        codes=np.int8([[1]]),
        **qparams,
    )
    onnxq.export(model, tmp_path)
    (thresholds,), (codes,) = (
        np.load(next(tmp_path.glob(f"*.{key}.npy"))) for key in ("thresholds", "codes")
    )
    far = np.geomspace(2**20, LIMITS.max, 4096).astype(np.int64)
    sums = np.concatenate([np.arange(-(2**20), 2**20), far, -far - 1])
    alone = text_model(f"alone (float[N] a) => (uint8[N] c) {{ {rounding} }}", **qparams)
    (theirs,) = run(alone, {"a": sums.astype(np.float32) * np.float32(2.0**-17)})
    np.testing.assert_array_equal(codes[np.searchsorted(thresholds, sums, "right")], theirs)


def test_a_dip_of_three_sums_is_found():
    thresholds, codes = find_pieces(
        lambda sums: 9.499 + np.minimum(np.abs(sums - 123_456) * 0.0009, 0.9),
        Wanted.all_of(QParams(1)),
    )
    assert (thresholds.tolist(), codes.tolist()) == ([123_455, 123_458], [10, 9, 10])


def test_the_search_gives_up_on_noise():
    noise = np.random.default_rng(0)
    assert (
        find_pieces(lambda sums: noise.uniform(0, 255, len(sums)), Wanted.all_of(QParams(1)))
        is None
    )
