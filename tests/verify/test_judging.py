"""Each kind of output is judged on the part of it that matters."""

import numpy as np
import pytest

import onnxq
from tests.support import normal, text_model

ROWS, MAPS = normal(200, 16), normal(32, 4, 8, 8)


def dense(ending, outputs="float[N,K] y", inputs="", width=10, **constants):
    text = f"g (float[N,16] x{inputs}) => ({outputs}) {{ p = MatMul(x, w) {ending} }}"
    return text_model(text, w=normal(16, width, seed=1, std=0.25), **constants)


def convolution(ending, scales=(1.0,), **constants):
    text = f"g (float[N,4,8,8] x) => (float[N,C,H,W] y) {{ p = Conv(x, w) {ending} }}"
    weight = normal(len(scales), 4, 1, 1, seed=1) * np.reshape(scales, (-1, 1, 1, 1))
    return text_model(text, w=weight, **constants)


def test_channels_are_followed_through_a_pixel_shuffle():
    ending = 's = Mul(p, k) y = DepthToSpace <blocksize = 2, mode = "CRD"> (s)'
    scales, wrong = np.repeat([100, 1, 0.01, 1], 4), np.repeat([1, 1, 1.1, 1], 4).reshape(-1, 1, 1)
    models = (convolution(ending, scales, k=k) for k in (np.ones_like(wrong), wrong))
    (output,) = onnxq.check(*models, MAPS).outputs
    assert output.channel.part.startswith("channel 2")
    assert output.channel.sqnr_db == pytest.approx(20, abs=0.1)
