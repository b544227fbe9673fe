import numpy as np
import pytest

import onnxq
from onnxq.calibrate import stream
from tests.support import normal, run, sqnr, text_model
from tests.written import DIGITS, DIGITS_EVAL, digits, weight

MLP = text_model(
    """g (float[N,96] x) => (float[N,64] y) {
        a = Gemm<transB=1>(x, w0, b) r = Relu(a) c = Gemm<transB=1>(r, w1, b) s = Relu(c)
        y = Gemm<transB=1>(s, w2) }""",
    w0=weight(96, 96),
    w1=weight(96, 96, seed=1),
    w2=weight(64, 96),
    b=normal(96, std=0.3),
)


def plain_mlp(calibration, x, bits):
    """Min/max ranges and nearest rounding, with the weights' scales that the pair rule allows."""
    stored = {t.name: np.frombuffer(t.raw_data, "f").reshape(t.dims) for t in MLP.graph.initializer}
    for name in ("w0", "w1", "w2"):
        w, top = stored[name], 2 ** (bits - 1) - 1
        scales = np.maximum(abs(w).max(1) / top, abs(w[:, ::2] + w[:, 1::2]).max(1) / 128)[:, None]
        low, high = min(calibration.min(), 0), calibration.max()
        scale = (high - low) / 255
        x = np.rint(np.clip(x, low, high) / scale) * scale @ (np.rint(w / scales) * scales).T
        if name != "w2":
            x, calibration = (np.maximum(v + stored["b"], 0) for v in (x, calibration @ w.T))
    return x


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("count", [1, 8, 32])
def test_few_samples_do_no_worse_than_plain_rounding(count, bits):
    seen, unseen = normal(count, 96), normal(512, 96)
    (expected,) = run(MLP, {"x": unseen})
    model = onnxq.quantize(MLP, seen, weight_bits=bits, all_integer=True, force=True).model
    plain = sqnr(expected, plain_mlp(seen, unseen, bits))
    assert sqnr(expected, run(model, {"x": unseen})[0]) > plain - 0.5


@pytest.mark.parametrize(("count", "gain"), [(1, -0.5), (8, 1), (32, 3)])
def test_the_fit_of_a_real_network_beats_nearest_rounding(count, gain):
    unseen = digits(DIGITS_EVAL, 200)
    (expected,) = run(DIGITS, unseen)
    fitted, nearest = (
        sqnr(
            expected,
            run(onnxq.quantize(DIGITS, digits(count=count), weight_bits=4, effort=e).model, unseen)[
                0
            ],
        )
        for e in ("normal", "fast")
    )
    assert fitted > nearest + gain


def test_spilling_to_disk_and_cutting_into_segments_change_nothing(monkeypatch):
    data = normal(64, 96)
    expected = onnxq.quantize(MLP, data).model
    monkeypatch.setattr(stream, "_LIVE_BYTES", 0)
    monkeypatch.setattr(stream, "_WORKERS", 1)
    assert onnxq.quantize(MLP, data).model == expected
    monkeypatch.setattr(stream, "_SEGMENT_WEIGHT_BYTES", 1)
    assert sqnr(*(run(m, {"x": data})[0] for m in (expected, onnxq.quantize(MLP, data).model))) > 32
