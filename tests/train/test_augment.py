"""Views of a few images, and what trains on so few."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax

import onnxq
from onnxq.data import open_data
from onnxq.graph.interface import input_specs
from onnxq.train import TUNING, loop
from onnxq.train.augment import Views, are_photographs
from tests.support import normal, run, text_model
from tests.train.tasks import after_steps, qat_trainer, started

ANY_IMAGE = "g (float[N,3,H,W] x) => (float[N,3,H,W] y) { y = Relu(x) }"


def model():
    text = """net (float[N,3,8,8] x) => (float[N,10] y) {
        [first] a = Conv<pads=[1,1,1,1]>(x, w1, b1)
        r = Relu(a)
        p = MaxPool<kernel_shape=[4,4], strides=[4,4]>(r)
        f = Flatten(p)
        [last] y = Gemm<transB=1>(f, w2, b2) }"""
    weights = {"w1": normal(16, 3, 3, 3, std=0.3), "w2": normal(10, 64, std=0.3)}
    return text_model(text, b1=normal(16, std=0.1), b2=normal(10), **weights)


def images(count=32, seed=0):
    return {"x": normal(count, 3, 8, 8, seed=seed).cumsum(2).cumsum(3) / 5}


@pytest.fixture(scope="module")
def training():
    return started(model(), images())[1]


@pytest.fixture
def scant(monkeypatch):
    monkeypatch.setattr(loop, "TUNING", replace(TUNING, most_weights_per_sample=10))


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ([(2, 3, 8, 8)], True),
        ([(2, 8, 8, 3)], True),
        ([(2, 1, 8, 8)], False),
        ([(2, 3, 64)], False),
        ([(2, 3, 8, 8), (2, 4)], False),
    ],
)
def test_only_a_lone_colour_image_has_views(shapes, expected):
    assert are_photographs({str(n): np.zeros(shape) for n, shape in enumerate(shapes)}) == expected


@given(st.integers(0, 50))
def test_a_view_is_new_and_has_the_float_models_own_targets(training, step):
    (batch,), (again,) = (
        training.objective.batches(next(training.samples_by_step(step))) for _ in range(2)
    )
    views, given = batch.feed["x"], images()["x"]
    np.testing.assert_array_equal(views, again.feed["x"])
    np.testing.assert_allclose(batch.expected["y"], run(model(), batch.feed)[0], atol=1e-4)
    assert given.min() <= views.min() and views.max() <= given.max()
    assert np.abs(views[:, None] - given).max((2, 3, 4)).min(1).max() > 0.01


@pytest.mark.parametrize(("side", "least"), [(32, 1.0), (80, 0.8), (128, 0.6)])
def test_a_crop_of_a_ramp_is_a_flatter_ramp(side, least):
    ramps = np.broadcast_to(np.arange(side, dtype=np.float32), (16, 3, side, side))
    data = open_data({"x": ramps}, input_specs(text_model(ANY_IMAGE)))
    (batch,) = Views.of(data, 0, mixed=False).batches(16)
    slopes = np.diff(batch.feed["x"]).reshape(16, -1)
    assert np.ptp(slopes, axis=1).max() < 1e-3 and slopes.min() < 0 < slopes.max()
    assert least - 1e-3 < np.abs(slopes).min() < least + 0.1


def test_labelled_samples_are_seen_as_they_are():
    data = images() | {"labels": np.arange(32) % 10}
    labelled = started(model(), data)[1]
    (batch,) = labelled.objective.batches(next(labelled.samples_by_step(0)))
    assert not np.abs(batch.feed["x"][:, None] - data["x"]).max((2, 3, 4)).min(1).any()


def test_scant_data_trains_no_weight_and_no_class(scant):
    trainer, training, _ = qat_trainer(model(), images(), weight_bits=3)
    start, end = trainer.start(), after_steps(trainer, training)
    moved = {key for key in trainer.origin.state if (start[key] != end[key]).any()}
    assert moved == {"gain first", "offset first"}
    assert np.ptp(start["gain last"]) == 0 != start["gain last"].max()


def test_a_search_on_few_images_is_no_worse_than_quantize_on_others(scant):
    def divergence(function):
        written = function(model(), images(), average_bits=3, force=True).model
        logs, own = (log_softmax(run(m, images(500, 1))[0], 1) for m in (model(), written))
        return (np.exp(logs) * (logs - own)).sum(1).mean()

    assert divergence(onnxq.search) <= divergence(onnxq.quantize)


@pytest.mark.parametrize(("count", "most"), [(40, None), (200, 64), (40, 5)])
def test_training_begins_with_the_model_that_quantize_writes(count, most):
    options = {"weight_bits": 3, "max_samples": most, "seed": 3, "force": True}
    trained = onnxq.finetune(model(), images(count), epochs=0, **options).model
    fitted = onnxq.quantize(model(), images(count), **options).model
    np.testing.assert_array_equal(*(run(m, images(8, 1))[0] for m in (trained, fitted)))
