"""A last layer whose weights are skewed upwards is negated at narrow widths."""

import numpy as np
import pytest

import onnxq
from onnxq.lower import mirror
from tests.support import normal, op_types, run, sqnr, text_model
from tests.written import kernels

HEADS = {"Gemm": "y = Gemm(x, w, b)", "MatMul": "z = MatMul(x, w) y = Add(z, b)"}
DATA = {"x": normal(256, 128)}


def head(op="Gemm", sign=1):
    weights = np.random.default_rng(0).gamma(6, size=(128, 256)).astype(np.float32) - 6
    text = f"g (float[N,128] x) => (float[N,256] y) {{ {HEADS[op]} }}"
    return text_model(text, w=sign * weights / 30, b=normal(256, std=0.1))


def quantized(model, **options):
    return onnxq.quantize(model, DATA, force=True, **options).model


@pytest.mark.parametrize("op", HEADS)
def test_a_skewed_head_errs_less_and_keeps_its_kernel(op, monkeypatch):
    model, other = head(op), {"x": normal(64, 128, seed=1)}
    mirrored = quantized(model, weight_bits=2)
    monkeypatch.setattr(mirror, "is_better_mirrored", lambda _: False)
    plain = quantized(model, weight_bits=2)
    expected, better, worse = (run(each, other)[0] for each in (model, mirrored, plain))
    assert sqnr(expected, better) > sqnr(expected, worse) + 1
    assert kernels(mirrored) - kernels(plain) == {"Neg": 1}


@pytest.mark.parametrize(
    ("sign", "options"),
    [
        (-1, {"weight_bits": 2}),
        (1, {"weight_bits": 4}),
        (1, {"weight_bits": 2, "quantize_outputs": True}),
        (1, {"weight_bits": 2, "all_integer": True}),
    ],
)
def test_other_layers_stay(sign, options):
    assert "Neg" not in op_types(quantized(head(sign=sign), **options))


def test_a_mirrored_head_is_fitted_to_shifted_targets():
    targets = 3 * run(model := head(), DATA)[0] + 20
    tuned = onnxq.finetune(model, DATA | {"labels": targets}, weight_bits=3, epochs=1).model
    assert "Neg" in op_types(tuned) and np.square(run(tuned, DATA)[0] - targets).mean() < 1


def test_check_does_not_take_the_sign_for_an_error():
    written = quantized(model := head(), weight_bits=3)
    found = onnxq.check(model, written, DATA, layers=True)
    assert "Neg" in op_types(written)
    assert found.layers[0].sqnr_db == pytest.approx(found.sqnr_db, abs=1)
