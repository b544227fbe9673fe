import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onnxq
from onnxq.calibrate.samples import float_shapes
from onnxq.graph.layers import find_layers
from onnxq.graph.read import read_model
from onnxq.place.arithmetic import ArithmeticChoice
from onnxq.prepare import prepare
from onnxq.spec.targets import Scheme
from tests.support import normal, text_model
from tests.written import convert, kernels, noise, weight, wide_share


def chain(widths):
    """1×1 convolutions, with a Relu after each."""
    count = len(widths) - 1
    body = " ".join(f"c{i} = Conv(x{i}, w{i}) x{i + 1} = Relu(c{i})" for i in range(count))
    weights = {f"w{i}": weight(widths[i + 1], widths[i], 1, 1, seed=i) for i in range(count)}
    ends = f"(float[N,{widths[0]},16,16] x0) => (float[N,{widths[-1]},16,16] x{count})"
    return text_model(f"g {ends} {{ {body} }}", **weights)


@given(st.lists(st.sampled_from([4, 16, 64, 256]), min_size=2, max_size=6), st.floats(0, 1e5))
def test_the_cut_is_as_cheap_as_brute_force(widths, penalty):
    graph = prepare(read_model(chain(widths)))
    shapes, names = (
        float_shapes(graph, {"x0": normal(1, widths[0], 16, 16)}),
        list(find_layers(graph)),
    )
    shared = set(names[:2])

    def cost(choice, split):
        return choice.float_time / split.speedup + penalty * bool(shared & split.integer)

    costs = []
    for integer in itertools.product([False, True], repeat=len(names)):
        fixed = ArithmeticChoice(graph, shapes, Scheme(), dict(zip(names, integer, strict=True)))
        costs.append(cost(fixed, fixed.best()))
    free = ArithmeticChoice(graph, shapes, Scheme(), dict.fromkeys(names))
    assert np.isclose(cost(free, free.best([(shared, penalty)])), min(costs), rtol=1e-4)


def test_thin_layers_keep_float_arithmetic_with_small_weights():
    model = chain([16, 4, 16])
    result, db = convert(model, noise(2, 16, 16, 16, name="x0"))
    assert (result.integer_kernels, result.float_kernels) == (0, 2)
    assert any("no layer uses integer arithmetic" in note for note in result.notes)
    assert wide_share(result.model, model) < 0.4
    assert db > 35


@pytest.mark.parametrize(
    ("widths", "integer"), [([1, 8, 8, 1], 0), ([8, 8, 8, 8], 0), ([3, 16, 32, 32], 3)]
)
def test_convolutions_with_less_than_a_vector_of_channels_stay_float(widths, integer):
    model = text_model(
        f"""g (float[N,{widths[0]},32,32] x) => (float[N,{widths[-1]},26,26] y) {{
            a = Conv(x, w0) b = Relu(a) c = Conv(b, w1) d = Relu(c) y = Conv(d, w2) }}""",
        **{f"w{n}": weight(widths[n + 1], widths[n], 3, 3, seed=n) for n in range(3)},
    )
    assert onnxq.quantize(model, normal(16, widths[0], 32, 32)).integer_kernels == integer


def test_all_integer_overrules_the_rule():
    result, _ = convert(chain([16, 4, 16]), noise(2, 16, 16, 16, name="x0"), all_integer=True)
    assert (result.integer_kernels, result.float_kernels) == (2, 0)


@pytest.mark.parametrize(
    ("width", "data", "integer"),
    [
        (64, normal(64, 20), 0),
        (64, [{"x": normal(1, 20, seed=seed)} for seed in range(64)], 0),
        (64, [{"x": normal(8, 20, seed=seed)} for seed in range(8)], 3),
        (512, normal(64, 20), 3),
    ],
)
def test_a_small_mlp_stays_float_unless_it_is_fed_batches(width, data, integer):
    model = text_model(
        """g (float[N,20] x) => (float[N,5] y) {
            a = Gemm(x, u) b = Relu(a) c = Gemm(b, v) d = Relu(c) y = Gemm(d, w) }""",
        u=weight(width, 20).T,
        v=weight(width, width, seed=1),
        w=weight(5, width, seed=2).T,
    )
    written = onnxq.quantize(model, data, effort="fast").model
    assert kernels(written)["QGemm"] == integer
    assert integer or kernels(written) == kernels(model)
