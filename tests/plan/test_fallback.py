import json
from dataclasses import replace

import numpy as np
import pytest

import onnxq
from onnxq.plan import fallback
from tests.support import normal, run, sqnr, text_model
from tests.written import convert, noise, weight, wide_share

UNSEEN = {"x": normal(8, 32, 8, 8, seed=77)}
DRAW = noise(2, 32, 8, 8)


def fragile(size, tail="y = Identity(d)", channels=32):
    """The layer `weak` has an idle channel, `size` times wider than those that matter."""
    first, second = weight(32, 32, 3, 3, seed=1), weight(32, 32, 3, 3, seed=2)
    first[0] *= size
    second[:, 0] /= size
    return text_model(
        f"""g (float[N,32,8,8] x) => (float[N,{channels},8,8] y) {{
            [one] a = Conv<pads=[1,1,1,1]>(x, u) r = Relu(a)
            [weak] b = Conv<pads=[1,1,1,1]>(r, v) e = Elu(b)
            [three] c = Conv<pads=[1,1,1,1]>(e, w) s = Relu(c)
            [four] d = Conv<pads=[1,1,1,1]>(s, z) {tail} }}""",
        u=weight(32, 32, 3, 3),
        v=first,
        w=second,
        z=weight(32, 32, 3, 3, seed=3),
        big=1000.0,
    )


@pytest.mark.parametrize("effort", ["normal", "fast"])
@pytest.mark.parametrize(
    "tail", ["y = Identity(d)", "y = LRN<size=1>(d)"], ids=["rules", "no rule"]
)
def test_the_layer_that_makes_the_error_goes_float_and_the_plan_replays(tmp_path, tail, effort):
    model, plan = fragile(300, tail), tmp_path / "plan.json"
    result, db = convert(model, DRAW, save_plan=plan, effort=effort)
    assert db > 20
    assert "% of the error" in result.float_layers["weak"]
    assert result.integer_kernels >= 2
    assert wide_share(result.model, model) < 0.02
    assert convert(model, DRAW, plan=plan, effort=effort)[0].model == result.model


def test_a_small_part_of_an_output_is_watched_beside_a_large_one():
    model = fragile(300, "boxes = Mul(r, big) y = Concat<axis=1>(boxes, d)", channels=64)
    result, _ = convert(model, DRAW)
    assert sqnr(run(model, UNSEEN)[0][:, 32:], run(result.model, UNSEEN)[0][:, 32:]) > 20
    assert "part 2 of 2" in result.weakest_part.part


def test_a_collapsed_model_is_not_written_unless_forced_and_the_users_plan_holds(tmp_path):
    model, plan, out = fragile(3000), tmp_path / "plan.json", tmp_path / "q.onnx"
    plan.write_text(json.dumps({"version": 1, "layers": {"weak": {"input_bits": 8}}}))
    data = normal(32, 32, 8, 8)
    with pytest.raises(onnxq.AccuracyError, match=r"collapsed.*enters at 'weak'"):
        onnxq.quantize(model, data, out, plan=plan)
    assert [file.name for file in tmp_path.iterdir()] == ["plan.json"]
    forced = onnxq.quantize(model, data, out, plan=plan, force=True)
    assert out.exists() and not forced.passed
    assert forced.plan["weak"].input_bits == 8


@pytest.mark.parametrize("limit", [34, 60])
def test_min_sqnr_goes_on_until_it_is_met(limit):
    result, db = convert(fragile(1), DRAW, min_sqnr=limit)
    assert result.sqnr_db >= limit
    assert db > limit - 1
    assert (result.average_bits == 8) == (limit == 34)


def test_min_agreement_goes_on_until_it_is_met():
    close_calls = np.repeat(weight(1, 96), 64, 0) + weight(64, 96) / 100
    model = text_model(
        "g (float[N,96] x) => (float[N,64] y) { y = Gemm<transB=1>(x, w) }", w=close_calls
    )
    assert onnxq.quantize(model, normal(256, 96)).agreement < 95
    assert onnxq.quantize(model, normal(256, 96), min_agreement=95).agreement >= 95


def test_features_of_very_different_sizes_are_evened_out_or_named():
    sizes = np.float32([1e5, 1e3, 10, *[1] * 93])
    model = text_model(
        "g (float[N,96] x) => (float[N,64] y) { y = Gemm<transB=1>(x, w) }",
        w=weight(64, 96) / sizes,
    )
    data = normal(256, 96) * sizes
    for options in ({}, {"all_integer": True}):
        assert onnxq.quantize(model, data, **options).sqnr_db > 25
    with pytest.raises(onnxq.AccuracyError, match="--integer-io quantizes 'x'"):
        onnxq.quantize(model, data, integer_io=True)


def test_random_draws_excuse_no_error():
    model = text_model(
        """g (float[N,96] x) => (float[N,96] y) { h = MatMul(x, w)
            n = RandomNormalLike(h) s = Add(h, n) p = Mul(s, pitch) y = Sin(p) }""",
        w=weight(96, 96),
        pitch=50.0,
    )
    with pytest.raises(onnxq.AccuracyError, match="collapsed"):
        onnxq.quantize(model, normal(256, 96), all_integer=True)
    assert onnxq.quantize(model, normal(256, 96)).weakest_part.error_db > 20


def test_a_weak_output_is_pointed_out():
    result, _ = convert(fragile(1), DRAW, weight_bits=3)
    assert any("aim at 20 dB" in note for note in result.notes)


def test_a_limit_never_overrides_the_widths_that_were_given():
    with pytest.raises(onnxq.AccuracyError, match="under the limit of 40") as raised:
        convert(fragile(1), DRAW, min_sqnr=40, weight_bits=4)
    assert raised.value.result.average_bits == 4


@pytest.mark.parametrize(
    ("loud", "kind"),
    [((1, 1, 1), "dynamic"), ((1, 48, 1), "dynamic-per-row")],
    ids=["samples", "rows"],
)
def test_a_range_that_moves_gets_a_dynamic_scale_in_place_of_float(loud, kind):
    """The norm makes quiet rows count as much as loud ones. A fixed batch keeps samples apart."""
    model = text_model(
        """g (float[1,48,256] x) => (float[1,48,256] y) {
            [moving] a = MatMul(x, u) b = LayerNormalization(a, gain)
            [steady] y = MatMul(b, v) }""",
        u=weight(256, 256),
        v=weight(256, 256, seed=1),
        gain=np.ones(256),
    )

    def draw(seed):
        return {"x": normal(1, 48, 256, seed=seed) * np.exp(2 * normal(*loud, seed=seed))}

    result, db = convert(model, draw)
    assert [entry.input_bits for entry in result.plan.values()] == [kind, 8]
    assert db > 30


@pytest.mark.parametrize("gain_db, kept", [(0.2, 0), (3.0, 1)])
def test_a_slower_model_is_kept_only_if_it_shows_a_gain(monkeypatch, gain_db, kept):
    plans, attempt = [], fallback.attempt

    def measured(job, build, choices):
        """Just over the aim at first, and better by `gain_db` in every later build."""
        tried, error = attempt(job, build, choices), 10 ** -((20.5 + gain_db * bool(plans)) / 10)
        plans.append(choices.plan)
        return replace(tried, parts=[replace(tried.weakest, error=error, noise=error)], misses=())

    monkeypatch.setattr(fallback, "attempt", measured)
    result = onnxq.quantize(fragile(10), [DRAW(seed) for seed in range(16)], force=True)
    assert plans[0] != plans[1]
    assert result.plan == plans[kept]
