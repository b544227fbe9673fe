import numpy as np
from hypothesis import assume, given
from hypothesis import strategies as st

from onnxq.calibrate.patches import by_group, output_shape, patches_at, position_count, values_at
from onnxq.graph.layers import find_layers
from onnxq.graph.load import load_graph
from onnxq.graph.read import read_model
from tests.convolutions import convolutions
from tests.support import run


@given(st.sampled_from(["Conv", "ConvTranspose"]).flatmap(convolutions))
def test_patches_times_rows_give_the_runtimes_output(case):
    model, x = case
    (layer,) = find_layers(load_graph(read_model(model))).values()
    (expected,) = run(model, {"x": x})
    assume(expected.size)
    assert output_shape(layer, x.shape) == expected.shape
    positions = np.arange(position_count(layer, expected.shape))
    products = by_group(layer, patches_at(layer, x, positions)) @ layer.rows().mT
    got = products.transpose(1, 0, 2).reshape(len(positions), -1) + layer.bias
    np.testing.assert_allclose(got, values_at(layer, expected, positions), atol=1e-4)
