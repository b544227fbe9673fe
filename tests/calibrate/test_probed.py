import numpy as np
import pytest

from onnxq.calibrate import open_samples, stream
from onnxq.calibrate.probed import Probed
from onnxq.calibrate.samples import Samples, example_feed, float_shapes
from onnxq.graph.layers import find_layers
from onnxq.graph.read import read_model
from onnxq.options.commands import QuantizeOptions
from onnxq.prepare import prepare
from tests import decoders
from tests.support import normal, run, text_model


def prepared(model, source):
    graph = prepare(read_model(model))
    data = open_samples(source, QuantizeOptions(), [model])
    samples = Samples.read(graph, float_shapes(graph, example_feed(data)), data, 2, seed=0)
    return graph, samples.described(graph, data)


def all_gradients(graph, samples):
    layers = find_layers(graph).values()
    names = sorted({t.name for layer in layers for t in (layer.weight_tensor, layer.output)})
    model, found = Probed(graph, samples, names), {}
    for one in model.runs("", fewest=4):
        for name, gradient in one.gradients.items():
            found.setdefault(name, []).append(gradient)
    return found, model.blocked


def two_heads():
    """An early output, a weight that is read at both ends, and an op with no rule on one path."""
    return text_model(
        """g (float[N, 8] x) => (float[N, 8] early, float[N, 8] y) {
            a = MatMul(x, w) early = Tanh(a) b = MatMul(early, u) s = MatMul(x, t) bent = Sinh(s)
            c = Mul(b, bent) d = MatMul(c, v) e = Tanh(d) f = MatMul(e, w) y = Add(f, a) }""",
        **{name: normal(8, 8, seed=seed, std=0.3) for seed, name in enumerate("wutv")},
    )


@pytest.mark.parametrize("make", [decoders.torch_decoder, decoders.genai_decoder, two_heads])
def test_segments_give_the_gradients_of_the_whole(make, monkeypatch):
    source = normal(4, 8) if make is two_heads else decoders.token_rows(4, 5)
    graph, samples = prepared(make(), source)
    whole, blocked = all_gradients(graph, samples)
    monkeypatch.setattr(stream, "_SEGMENT_WEIGHT_BYTES", 1 if make is two_heads else 60_000)
    assert len(stream.segment_stops(graph)) > 3
    cut, also_blocked = all_gradients(graph, samples)
    assert blocked == also_blocked == ({"s": "Sinh", "t": "Sinh"} if make is two_heads else {})
    assert cut.keys() == whole.keys()
    for name, gradients in whole.items():
        np.testing.assert_allclose(cut[name], gradients, atol=1e-4 * np.abs(gradients).max())


def test_a_fused_decoders_gradient_in_segments_matches_finite_differences(monkeypatch):
    monkeypatch.setattr(stream, "_SEGMENT_WEIGHT_BYTES", 60_000)
    model, ids = decoders.genai_decoder(), decoders.token_rows(2, 6)
    seed, (weight,) = normal(2, 6, 48), [t for t in model.graph.initializer if t.name == "qkv0"]
    graph, samples = prepared(model, ids)
    runs = Probed(graph, samples, ["qkv0"]).gradients([(0, {"logits": seed})], "", 1)
    (gradient,) = [found["qkv0"] for segment in runs for found in segment if found]
    values, step = np.frombuffer(weight.raw_data, np.float32), normal(*gradient.shape, std=1e-4)

    def total(change):
        weight.raw_data = (values + change.ravel()).tobytes()
        return np.vdot(run(model, decoders.first_feed(ids, heads=2))[0], seed.astype(np.float64))

    assert np.vdot(gradient, step) == pytest.approx((total(step) - total(-step)) / 2, rel=0.02)
