"""Layers inside If, Loop and Scan get the arithmetic and the fit of any other."""

import json

import numpy as np
import pytest

import onnxq
from onnxq.calibrate.bodies import sampled_scopes
from onnxq.calibrate.samples import Samples
from onnxq.graph.load import load_graph
from onnxq.graph.program import Program
from tests.support import normal, run, sqnr, text_model
from tests.written import FLOAT_KERNELS, convert, kernels, weight

WIDTH = 128
MLP = "p{0} = MatMul(x, up) q{0} = Add(p{0}, b) r{0} = Relu(q{0}) y{0} = MatMul(r{0}, down)"
WEIGHTS = {"up": weight(WIDTH, WIDTH), "down": weight(WIDTH, WIDTH, seed=1), "b": normal(WIDTH)}
CONVS = """
    a{0} = Conv<pads=[1,1,1,1]>(x, first{0}) r{0} = Relu(a{0})
    y{0} = Conv<pads=[1,1,1,1]>(r{0}, second{0})"""


def branches(text, shape, **constants):
    return text_model(
        f"""g (float[{shape}] x, bool flag) => (float[{shape}] y) {{
            y = If(flag) <
                then_branch = yes () => (float[{shape}] y0) {{ {text.format(0)} }},
                else_branch = no () => (float[{shape}] y1) {{ {text.format(1)} }}>
        }}""",
        **constants,
    )


def merged():
    return branches(MLP, f"N,T,{WIDTH}", **WEIGHTS)


def convolutions():
    names = [f"{layer}{side}" for layer in ("first", "second") for side in range(2)]
    kernels = {name: weight(31, 31, 3, 3, seed=seed) for seed, name in enumerate(names)}
    return branches(CONVS, "N,31,12,12", **kernels)


def tokens(seed):
    """Correlated and off centre, so that the fit and its bias both matter."""
    x = normal(1, 24, 12, seed=seed) @ normal(12, WIDTH) / 3 + normal(WIDTH, seed=7)
    return x + normal(1, 24, WIDTH, seed=seed, std=0.05)


def either(seed):
    return {"x": tokens(seed), "flag": np.array(seed % 2 == 0)}


def maps(seed):
    return {"x": normal(1, 31, 12, 12, seed=seed), "flag": np.array(seed % 2 == 0)}


def float_kernels(model):
    return FLOAT_KERNELS & set(kernels(model))


@pytest.mark.parametrize("options", [{}, {"all_integer": True}, {"block_size": 32}])
def test_both_branches_run_in_integers_on_one_copy_of_their_weights(options):
    result, db = convert(merged(), either, **options)
    assert db > 30
    assert not float_kernels(result.model)
    assert result.model.ByteSize() < 1.3 * 2 * WIDTH**2


@pytest.mark.parametrize("draw", [either, lambda seed: either(2 * seed)], ids=["both", "one"])
def test_each_branch_is_fitted_as_well_as_a_plain_model(draw):
    plain = text_model(
        f"g (float[N,T,{WIDTH}] x) => (float[N,T,{WIDTH}] y) {{ {MLP.format('')} }}", **WEIGHTS
    )
    options = {"weight_bits": 4, "force": True}
    _, expected = convert(plain, lambda seed: {"x": tokens(seed)}, **options)
    _, nearest = convert(plain, lambda seed: {"x": tokens(seed)}, effort="fast", **options)
    written = convert(merged(), draw, **options)[0].model
    assert expected > nearest + 4
    assert not float_kernels(written)
    for flag in (True, False):
        feed = {"x": np.concatenate([tokens(s) for s in range(1000, 1008)]), "flag": np.array(flag)}
        assert sqnr(run(merged(), feed)[0], run(written, feed)[0]) > expected - 1.5


@pytest.mark.parametrize("bits", [4, 8])
def test_a_branch_runs_its_own_and_shared_weights_in_blocks(bits):
    own = {f"down{side}": weight(WIDTH, WIDTH, seed=side + 1) for side in range(2)}
    model = branches(MLP.replace("down", "down{0}"), f"N,T,{WIDTH}", **WEIGHTS, **own)
    result, db = convert(model, either, 16, weight_bits=bits, block_size=32)
    assert db > 4 * bits
    assert kernels(result.model)["MatMulNBits"] == 4


def test_convolutions_in_a_branch_get_calibrated_scales():
    result, db = convert(convolutions(), maps)
    assert db > 28
    assert kernels(result.model)["QLinearConv"] == 4


def test_a_branch_that_no_sample_takes_stays_float(tmp_path):
    model, feeds = convolutions(), [maps(2 * seed) for seed in range(8)]
    result = onnxq.quantize(model, feeds)
    assert kernels(result.model)["QLinearConv"] == 2
    assert sqnr(run(model, maps(1))[0], run(result.model, maps(1))[0]) > 35
    unseen = next(name for name, why in result.float_layers.items() if "not seen to run" in why)
    plan = tmp_path / "plan.json"
    plan.write_text(json.dumps({"version": 1, "layers": {unseen: {"input_bits": 8}}}))
    for options in ({"plan": plan}, {"all_integer": True}):
        with pytest.raises(onnxq.InputError, match="not seen to run"):
            onnxq.quantize(model, feeds, **options)


def test_a_budget_counts_shared_weights_once_and_a_limit_moves_both_twins():
    assert convert(merged(), either, size="24kB")[0].model.ByteSize() <= 24_000
    _, usual = convert(merged(), either)
    result, db = convert(merged(), lambda seed: either(2 * seed), min_sqnr=usual + 4)
    assert db > usual + 2
    assert len(result.float_layers) in (2, 4)


LOOP = f"""g (float[N,T,{WIDTH}] x) => (float[N,T,{WIDTH}] y) {{
    y = Loop(steps, , x) <body = step (int64 i, bool go, float[N,T,{WIDTH}] h)
        => (bool on, float[N,T,{WIDTH}] next) {{
            on = Less(i, last) p = MatMul(h, up) q = Add(p, x) next = Tanh(q)
        }}>
}}"""
SCAN = f"""g (float[N,T,{WIDTH}] x) => (float[N,{WIDTH}] y) {{
    start = ReduceMean<axes=[1], keepdims=0>(x)
    y = Scan(start, x) <num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1],
        body = step (float[N,{WIDTH}] h, float[N,{WIDTH}] item) => (float[N,{WIDTH}] next) {{
            p = MatMul(h, up) q = Add(p, item) next = Tanh(q)
        }}>
}}"""


def repeated(text):
    counts = {"steps": np.int64(9), "last": np.int64(2)} if text is LOOP else {}
    return text_model(text, up=WEIGHTS["up"], **counts)


@pytest.mark.parametrize("text", [LOOP, SCAN], ids=["Loop", "Scan"])
def test_a_repeated_body_runs_in_integers(text):
    result, db = convert(repeated(text), lambda seed: {"x": tokens(seed)})
    assert db > 30
    assert not float_kernels(result.model)


@pytest.mark.parametrize("text", [LOOP, SCAN], ids=["Loop", "Scan"])
def test_a_body_is_sampled_at_the_states_that_it_runs_through(text):
    x, graph = tokens(0), load_graph(Program(repeated(text)))
    state, items = (x, [x] * 3) if text is LOOP else (x.mean(1), x.swapaxes(0, 1)[::-1])
    expected = []
    for item in items:
        expected.append(state)
        state = np.tanh(state @ WEIGHTS["up"] + item)
    (_, samples), _ = sampled_scopes(graph, Samples.of_feed(graph, {"x": x}))
    seen = (sorted(states, key=np.sum) for states in (samples.inputs["h"], expected))
    np.testing.assert_allclose(*seen, atol=1e-4)
