import numpy as np
import pytest
from hypothesis import Phase, assume, given, settings

from onnxq.calibrate.samples import Samples, float_shapes
from onnxq.calibrate.statistics import collect_statistics
from onnxq.data import open_data
from onnxq.graph.builder import as_program
from onnxq.graph.edit import tidy
from onnxq.graph.interface import input_specs
from onnxq.graph.layers import find_layers
from onnxq.graph.read import read_model
from onnxq.lower.equalize import equalize
from onnxq.lower.lowering import Lowering
from onnxq.lower.reshaping import pad_depthwise, pad_inputs, transposed_as_conv
from onnxq.prepare import prepare
from onnxq.spec.model import Lowered
from onnxq.spec.plan import LayerPlan
from onnxq.spec.targets import Scheme
from tests.convolutions import convolutions
from tests.random_graphs import random_models
from tests.support import normal, run, sqnr, text_model
from tests.written import weight

UNEVEN = np.geomspace(0.02, 50, 24).astype(np.float32)
PASSES = [equalize, pad_depthwise, pad_inputs, transposed_as_conv]


def lower(model, x, *passes):
    """The lowered graph, after checking that it keeps the function on other inputs."""
    graph = prepare(read_model(model))
    layers, shapes = find_layers(graph), float_shapes(graph, {"x": x})
    plan = {
        name: LayerPlan(8, "float" if layer.weight_only else 8) for name, layer in layers.items()
    }
    seen = collect_statistics(
        graph, Samples.read(graph, shapes, open_data(x, input_specs(model)), 32, 0)
    )
    lowered = Lowered.of(graph, plan, Scheme().target)
    work = Lowering(lowered, shapes, seen, Scheme())
    for rewrite in passes:
        rewrite(work)
        tidy(lowered.graph)
    other = {"x": 3 * normal(*x.shape, seed=9)}
    (expected,), (got,) = run(model, other), run(as_program(lowered.graph).embedded(), other)
    assert got.shape == expected.shape
    assert sqnr(expected, got) > 70 or np.allclose(expected, got, atol=1e-5)
    for name, layer in find_layers(lowered.graph).items():
        assert lowered.weight_bits[name].shape == layer.weight.shape
    return lowered.graph


def channel_imbalance(graph, x):
    """Of the last layer's input: the widest channel's spread over the narrowest's."""
    layer = list(find_layers(graph).values())[-1]
    (values,) = run(as_program(graph, [layer.input.name]).embedded(), {"x": x})
    deviations = np.moveaxis(values, layer.channel_axis, 0).reshape(layer.input_channels, -1).std(1)
    return deviations.max() / deviations.min()


@pytest.mark.parametrize(
    "between",
    [
        "h = Relu(a)",
        "r = LeakyRelu(a) h = MaxPool<kernel_shape=[2,2]>(r)",
        "r = Relu(a) b = Conv(x, w) h = Add(r, b)",
        "p = GlobalAveragePool(x) q = Conv(p, gate) s = Sigmoid(q) h = Mul(a, s)",
    ],
)
def test_equalization_folds_through_what_commutes_with_a_scale(between):
    model = text_model(
        f"g (float[N,8,6,6] x) => (float[N,8,H,W] y) {{ a = Conv(x, v) {between} y = Conv(h, u) }}",
        v=weight(24, 8, 1, 1) * UNEVEN[:, None, None, None],
        w=weight(24, 8, 1, 1, seed=1) * UNEVEN[:, None, None, None],
        gate=weight(24, 8, 1, 1, seed=2),
        u=weight(8, 24, 1, 1) / UNEVEN[:, None, None],
    )
    x = normal(32, 8, 6, 6)
    graph = lower(model, x, equalize)
    assert channel_imbalance(graph, x) < 30
    assert len(graph.nodes) == len(model.graph.node)


@pytest.mark.parametrize(
    "between",
    [
        "h = Pad(a, shift)",
        "n = Size(x) z = Sub(n, n) k = Add(shift, z) h = Pad(a, k)",
        "h = Resize(a, , stretch)",
        'h = Resize<coordinate_transformation_mode="tf_crop_and_resize">(a, flip, stretch)',
        "h = PRelu(a, a)",
    ],
)
def test_factors_do_not_cross_what_moves_or_squares_channels(between):
    model = text_model(
        f"g (float[N,8,6,6] x) => (float[N,8,H,W] y) {{ a = Conv(x, v) {between} y = Conv(h, u) }}",
        v=weight(24, 8, 1, 1) * UNEVEN[:, None, None, None],
        u=weight(8, 24, 1, 1) / UNEVEN[:, None, None],
        shift=np.int64([0, 1, 0, 0, 0, -1, 0, 0]),
        stretch=[1, 1.04, 2, 1],
        flip=[0, 0.3, 0, 0, 1, 1, 1, 1],
    )
    lower(model, normal(32, 8, 6, 6), equalize)


def test_factors_do_not_cross_a_reshape_that_mixes_channels_at_other_sizes():
    model = text_model(
        """g (float[N,8,H,W] x) => (float[M,8] y) {
            a = Conv(x, v) h = Reshape(a, rows) y = Gemm(h, u) }""",
        v=weight(24, 8, 1, 1) * UNEVEN[:, None, None, None],
        u=weight(24, 8) / UNEVEN[:, None],
        rows=np.int64([-1, 24]),
    )
    graph, other = lower(model, normal(64, 8, 1, 1), equalize), {"x": normal(2, 8, 2, 3)}
    assert sqnr(run(model, other)[0], run(as_program(graph).embedded(), other)[0]) > 70


def test_no_channel_is_added_where_a_pad_would_shift_it_in():
    model = text_model(
        """g (float[N,8,6,6] x) => (float[N,8,4,4] y) {
            a = Conv(x, v) s = Sigmoid(a) h = Pad(s, shift)
            d = Conv<group=24>(h, depth) y = Conv(d, u) }""",
        v=weight(24, 8, 1, 1),
        shift=np.int64([0, -1, 0, 0, 0, 1, 0, 0]),
        depth=weight(24, 1, 3, 3),
        u=weight(8, 24, 1, 1),
    )
    lower(model, normal(4, 8, 6, 6), pad_depthwise)


@pytest.mark.parametrize(("ending", "muls"), [("Identity(m)", 0), ("Add(m, h)", 1)])
def test_outlier_channels_move_from_a_layer_norm_into_the_weights(ending, muls):
    model = text_model(
        f"""g (float[N,5,24] x) => (float[N,5,24] y) {{
            h = LayerNormalization(x, gain, offset) m = MatMul(h, w) y = {ending} }}""",
        gain=UNEVEN,
        offset=normal(24) * UNEVEN,
        w=weight(24, 24) / UNEVEN[:, None],
    )
    x = normal(32, 5, 24)
    graph = lower(model, x, equalize)
    assert channel_imbalance(graph, x) < 30
    assert sum(node.op == "Mul" for node in graph.nodes) == muls


def test_padding_widens_a_depthwise_block_with_its_squeeze_excite():
    model = text_model(
        """g (float[N,3,6,6] x) => (float[N,8,4,4] y) {
            a = Conv(x, expand, bias) h = HardSwish(a) d = Conv<group=24>(h, depth, bias)
            p = GlobalAveragePool(d) q = Conv(p, shrink) r = Relu(q) e = Conv(r, grow, bias)
            s = Sigmoid(e) m = Mul(d, s) y = Conv(m, shrink2) }""",
        expand=weight(24, 3, 1, 1),
        bias=normal(24),
        depth=weight(24, 1, 3, 3),
        shrink=weight(8, 24, 1, 1),
        grow=weight(24, 8, 1, 1),
        shrink2=weight(8, 24, 1, 1, seed=1),
    )
    graph = lower(model, normal(4, 3, 6, 6), pad_depthwise, pad_inputs)
    shapes = [layer.weight.shape[:2] for layer in find_layers(graph).values()]
    assert shapes == [(32, 4), (32, 1), (8, 32), (32, 8), (8, 32)]


@given(convolutions("ConvTranspose"))
def test_any_conv_transpose_becomes_a_conv(case):
    model, x = case
    assume(run(model, {"x": x})[0].size)
    graph = lower(model, x, transposed_as_conv)
    assert [layer.op for layer in find_layers(graph).values()] == ["Conv"]


@settings(phases=[Phase.generate])
@given(random_models())
def test_lowering_keeps_the_function_of_random_graphs(case):
    lower(case.model, np.concatenate([feed["x"] for feed in case.feeds(16)]), *PASSES)
