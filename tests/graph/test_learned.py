import numpy as np
import pytest

from onnxq.graph.layers import is_bulky, profile
from tests.support import normal

RNG = np.random.default_rng(0)
ANGLES = np.outer(np.arange(512), 1e4 ** -np.linspace(0, 1, 32))
FUTURE = np.triu(np.ones((64, 64), bool), 1)
EXACT = {
    "a mask of infinities": np.where(FUTURE, -np.inf, 0),
    "a scattered mask": np.where(RNG.random((64, 64)) < 0.5, -1e4, 0),
    "a bias under a mask": np.where(RNG.random((64, 64)) < 0.3, -100, 0) + normal(64, 64),
    "indices": RNG.integers(-500, 500, (64, 64)),
    "anchors": RNG.uniform(0, 640, (2000, 4)),
    "a grid": np.stack(np.meshgrid(*[np.linspace(-1, 1, 48)] * 2), -1),
    "rotary sines": np.sin(ANGLES),
    "sinusoidal positions": np.stack([np.sin(ANGLES), np.cos(ANGLES)], -1).reshape(1, 512, 64),
    "gains": 1 + normal(16, 16, 16, std=0.1),
}
LEARNED = {
    "a kernel": normal(1, 64, 32, 3, 3),
    "heavy tails": RNG.standard_t(3, (256, 256)),
    "pruned": normal(64, 64) * (RNG.random((64, 64)) < 0.2),
    "uneven rows": normal(64, 64) * np.geomspace(1e-3, 1e3, 64)[:, None],
    "uneven columns": normal(64, 64) * np.geomspace(1e-3, 1e3, 64),
}


@pytest.mark.parametrize("kind", EXACT | LEARNED)
def test_learned_weights_are_told_from_exact_tables(kind):
    assert profile(np.float32((EXACT | LEARNED)[kind])).learned == (kind in LEARNED)


def test_scales_go_along_the_uneven_axis():
    assert not profile(LEARNED["uneven rows"]).by_column
    assert profile(LEARNED["uneven columns"]).by_column


def test_biases_are_not_bulky():
    assert not any(is_bulky(normal(*shape)) for shape in [(5000,), (2, 4096), (1, 2048, 1, 1)])
