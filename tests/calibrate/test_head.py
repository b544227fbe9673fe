"""The first layers are fitted on some of the samples, and the other samples catch up."""

from dataclasses import replace

import numpy as np
import pytest

import onnxq
from onnxq.calibrate import head
from onnxq.calibrate.head import Head
from onnxq.calibrate.stream import Stream
from onnxq.graph.layers import find_layers
from onnxq.options.commands import QuantizeOptions
from onnxq.pipeline import build
from tests.support import normal, run, sqnr, text_model
from tests.written import job_of, weight

WEIGHTS = {
    "w0": weight(16, 3, 3, 3),
    "w1": weight(16, 16, 3, 3),
    "w2": weight(16, 16, 3, 3, seed=1),
}
MODEL = text_model(
    """g (float[N, 3, 24, 24] x) => (float[N, 16, 12, 12] y) {
        [wide] a = Conv<pads=[1, 1, 1, 1]>(x, w0) r = Relu(a)
        [shrinking] b = Conv<pads=[1, 1, 1, 1], strides=[2, 2]>(r, w1) s = Relu(b)
        [last] c = Conv<pads=[1, 1, 1, 1]>(s, w2) y = Add(b, c) }""",
    **WEIGHTS,
)
DATA = normal(112, 3, 24, 24)


@pytest.fixture
def short_head(monkeypatch):
    monkeypatch.setattr(head, "TUNING", replace(head.TUNING, head_samples=32, head_values=0))


def job_for(model):
    return job_of(model, QuantizeOptions.checked({"data": DATA, "all_integer": True}))


def test_the_head_ends_where_the_positions_get_few(short_head):
    job = job_for(MODEL)
    assert Head.of(job.graph, job.shapes, job.samples) == Head(frozenset("a"), 32)


def test_a_model_that_stays_large_uses_every_sample(short_head):
    text = (
        "g (float[N, 3, 24, 24] x) => (float[N, 16, 24, 24] y) { y = Conv<pads=[1,1,1,1]>(x, w) }"
    )
    job = job_for(text_model(text, w=WEIGHTS["w0"]))
    assert Head.of(job.graph, job.shapes, job.samples) == Head()


def test_late_batches_get_the_values_that_they_would_have_had():
    job = job_for(MODEL)
    model, samples = build(job, job.choices.plan), job.samples
    layers = find_layers(model.lowered.graph)
    whole, joined = (Stream(model, job.scheme, own) for own in (samples, samples.first(32)))
    assert len(joined.input_of(layers["wide"])) == 1
    for name in ("shrinking", "last"):
        got, expected = joined.input_of(layers[name], samples.batches), whole.input_of(layers[name])
        np.testing.assert_array_equal(np.concatenate([*got]), np.concatenate([*expected]))


def test_a_head_costs_no_accuracy(request):
    unseen = {"x": normal(32, 3, 24, 24, seed=1)}

    def quality():
        model = onnxq.quantize(MODEL, DATA, all_integer=True).model
        return sqnr(run(MODEL, unseen)[0], run(model, unseen)[0])

    with_every_sample = quality()
    request.getfixturevalue("short_head")
    assert quality() == pytest.approx(with_every_sample, abs=0.3)
