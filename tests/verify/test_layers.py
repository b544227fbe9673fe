import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onnxq
from onnxq.data import open_data
from onnxq.graph.interface import input_specs
from onnxq.report.comparison import entry_text
from onnxq.verify.layers import Attribution, LayerError, attribute_errors
from onnxq.verify.own_noise import likeness
from tests.support import normal, run, sqnr, text_model
from tests.verify.models import LAYERS, by_onnxq, by_onnxruntime, damaged, network, samples

TOOLS = pytest.mark.parametrize("tool", [by_onnxq, by_onnxruntime])


def errors(quantized, model=None, data=None):
    model = network() if model is None else model
    data = open_data(data or samples(32), input_specs(model), None)
    return attribute_errors(model, quantized, data).layers


def errors_of_ours(text, data, weights, **options):
    model = text_model(text, **weights)
    quantized = onnxq.quantize(model, data, effort="fast", force=True, **options).model
    return {layer.name: layer for layer in errors(quantized, model, data)}


@TOOLS
def test_a_sound_file_has_little_error_in_every_layer(tool):
    layers = errors(tool())
    assert [layer.name for layer in layers] == LAYERS
    assert all(28 < layer.sqnr_db < 55 and layer.input_bits == 8 for layer in layers)


def test_our_file_does_have_rescaled_and_padded_channels():
    model = by_onnxq()
    depthwise = next(node for node in model.graph.node if node.name == "depthwise")
    assert onnx.helper.get_node_attr_value(depthwise, "group") == 16
    scales = next(n for n in onnxq.inspect(model).layers if n.name == "expand").weight_steps
    peaks = np.abs(onnx.numpy_helper.to_array(network().graph.initializer[1])).max((1, 2, 3))
    assert scales != pytest.approx((peaks.min() / 127, peaks.max() / 127), rel=0.3)


@TOOLS
@pytest.mark.parametrize(
    ("layer", "how"),
    [
        *((layer, "weights") for layer in LAYERS),
        ("expand", "bias"),
        ("depthwise", "bias"),
        ("shortcut", "scale"),
        ("expand", "range"),
        ("project", "range"),
    ],
)
def test_planted_damage_is_named(tool, layer, how):
    assert Attribution(errors(damaged(tool(), layer, how))).noisiest[0].name == layer


def test_a_wrong_scale_is_not_taken_for_equalization():
    layers = errors(damaged(by_onnxruntime(), "expand", "scale"))
    assert [layer.name for layer in Attribution(layers).noisiest] == ["expand"]


def test_earlier_damage_does_not_hide_later_damage():
    layers = errors(damaged(damaged(by_onnxruntime(), "stem"), "project", "range"))
    assert [layer.name for layer in layers if layer.sqnr_db < 20] == ["stem", "project"]
    assert all(layer.accumulated_sqnr_db < 15 for layer in layers)


@pytest.mark.parametrize("rename", [lambda index: "", lambda index: f"op{index}"])
def test_layers_with_other_names_are_found_by_their_weights(rename):
    model = damaged(by_onnxruntime(), "shortcut")
    expected = errors(model)
    for index, node in enumerate(model.graph.node):
        node.name = rename(index)
    assert errors(model) == expected


def test_nameless_layers_of_one_shape_are_told_apart_in_any_order():
    weights = {"u": normal(8, 8, seed=1), "v": normal(8, 8, seed=2)}
    nodes = ["a = MatMul(x, u)", "b = MatMul(x, v)"]
    first, second = (
        text_model(
            f"g (float[N, 8] x) => (float[N, 8] y) {{ {' '.join(order)} y = Mul(a, b) }}", **weights
        )
        for order in (nodes, nodes[::-1])
    )
    assert all(layer.sqnr_db > 100 for layer in errors(second, first, {"x": normal(16, 8)}))


def test_the_total_at_the_last_layer_is_that_of_the_output():
    feed = samples(32)
    expected = sqnr(run(network(), feed)[0], run(by_onnxq(), feed)[0])
    assert errors(by_onnxq())[-1].accumulated_sqnr_db == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(
    "options", [{"integer_io": True}, {"target": "int8-symmetric"}, {"keep_float": "project"}]
)
def test_other_forms_of_our_file(options):
    layers = errors(by_onnxq(**options))
    assert all(layer.sqnr_db > 25 for layer in layers)
    floats = [layer.name for layer in layers if layer.weight_bits is None]
    assert floats == ([options["keep_float"]] if "keep_float" in options else [])


def test_a_transposed_convolution_and_gates():
    layers = errors_of_ours(
        """g (float[N, 4, 5, 5] x) => (float[N, 4, 9, 9] y) {
            [up] a = ConvTranspose <strides = [2, 2], pads = [1, 1, 1, 1]> (x, u)
            b = HardSwish(a)
            [gate] c = Conv(b, v)
            d = HardSigmoid <alpha = 0.16666667> (c)
            e = Mul(b, d)
            [last] y = Conv(e, w)
        }""",
        {"x": normal(32, 4, 5, 5)},
        {"u": normal(4, 8, 3, 3), "v": normal(8, 8, 1, 1, std=0.3), "w": normal(4, 8, 1, 1)},
        all_integer=True,
    )
    assert all(layer.integer and 25 < layer.sqnr_db < 60 for layer in layers.values())


def test_an_embedding_and_a_constant_that_is_no_bias():
    layers = errors_of_ours(
        """g (int64[N, 6] ids) => (float[N, 6, 16] y) {
            [table] a = Gather(t, ids)
            [mix] b = MatMul(a, u)
            c = Add(b, positions)
            d = Tanh(c)
            [last] y = MatMul(d, v)
        }""",
        {"ids": np.random.default_rng(0).integers(0, 50, (32, 6))},
        {
            "t": normal(50, 16),
            "u": normal(16, 16, std=0.2),
            "v": normal(16, 16, seed=1),
            "positions": normal(6, 16),
        },
    )
    assert list(layers) == ["table", "mix", "last"]
    assert all(30 < layer.sqnr_db < 60 for layer in layers.values())


def test_a_shift_after_a_dropped_relu_is_no_bias():
    layers = errors_of_ours(
        """g (float[N, 8, 5, 5] x) => (float[N, 8, 5, 5] y) {
            [first] a = Conv(x, u)
            b = Relu(a)
            c = Add(b, shift)
            [second] y = Conv <pads = [1, 1, 1, 1]> (c, v)
        }""",
        {"x": normal(32, 8, 5, 5)},
        {"u": normal(8, 8, 1, 1), "v": normal(8, 8, 3, 3), "shift": normal(8, 1, 1)},
        all_integer=True,
    )
    assert all(layer.sqnr_db > 28 for layer in layers.values())


def test_a_layer_that_reads_random_numbers_is_not_blamed_for_them():
    layers = errors_of_ours(
        """g (float[N, 16] x) => (float[N, 16] y) {
            [first] a = MatMul(x, u)
            n = RandomNormalLike(a)
            b = Add(a, n)
            [second] y = MatMul(b, v)
        }""",
        {"x": normal(32, 16)},
        {"u": normal(16, 16), "v": normal(16, 16, seed=1)},
    )
    assert layers["first"].sqnr_db > 20
    assert layers["second"].sqnr_db is None


@given(st.lists(st.floats(1e-3, 1e3), min_size=1, max_size=6), st.sampled_from([1, -1]))
def test_likeness_finds_any_factors(factors, axis):
    scaled = normal(8, 5, len(factors)) / np.float32(factors)
    expected, got = (np.moveaxis(x, -1, axis) for x in (normal(8, 5, len(factors)), scaled))
    fitted, misfit = likeness([(expected[:3], got[:3]), (expected[3:], got[3:])], axis)
    assert got * fitted == pytest.approx(expected, rel=1e-3)
    assert misfit == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize(
    ("sqnrs", "named", "lead"),
    [
        ([30, 38, 38.2, 38.4, 39], "a", "Most error enters at 'a' (30.0 dB). "),
        ([30, 32, 38, 38, 39], "ab", "Most error enters at 'a' (30.0 dB), 'b'"),
        ([38, 37.5, 38, 38, 39], "b", "No layer stands out. The noisiest is 'b'"),
        ([30], "a", "Most error enters at 'a'"),
    ],
)
def test_layers_at_the_median_are_not_blamed(sqnrs, named, lead):
    layers = [LayerError("abcde"[n], "Conv", 1, True, sqnr_db=db) for n, db in enumerate(sqnrs)]
    assert "".join(layer.name for layer in Attribution(layers).noisiest) == named
    assert entry_text(Attribution(layers)).startswith(lead)
