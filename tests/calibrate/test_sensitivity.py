import numpy as np
import pytest

from onnxq.calibrate.samples import Samples, float_shapes
from onnxq.calibrate.sensitivity import gradient_fisher, measured_fisher
from onnxq.data import open_data
from onnxq.graph.interface import input_specs
from onnxq.graph.load import load_graph
from onnxq.graph.read import read_model
from tests.support import normal, text_model

FACTORS = np.float32([1, 2, 3, 10])


def test_both_kinds_of_fisher_match_the_value_worked_out_by_hand():
    model = text_model(
        "g (float[N,50,4] x) => (float[N,50,4] y) { y = MatMul(x, w) }", w=np.diag(FACTORS)
    )
    x, graph = normal(16, 50, 4), load_graph(read_model(model))
    shapes = float_shapes(graph, {"x": x})
    data = open_data(x, input_specs(model))
    samples = Samples.read(graph, shapes, data, 16, seed=0).described(graph, data)
    # Half against the whole output's energy, and half against each channel's variance.
    by_channel = 1 / (4 * 800 * (x * FACTORS).var((0, 1)))
    expected = FACTORS**2 * (1 / np.square(x * FACTORS).sum() + by_channel) / 2
    assert gradient_fisher(graph, graph.inputs, samples).of["x"].ravel() == pytest.approx(
        expected, rel=0.08
    )
    assert measured_fisher(graph, graph.inputs, samples)["x"] == pytest.approx(
        expected.mean(), rel=0.1
    )
