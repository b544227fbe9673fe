"""Each kind of output is judged on the part of it that matters."""

import numpy as np
import pytest

import onnxq
from tests.support import normal, run, sqnr, text_model

ROWS, MAPS = normal(200, 16), normal(32, 4, 8, 8)


def dense(ending, outputs="float[N,K] y", inputs="", width=10, **constants):
    text = f"g (float[N,16] x{inputs}) => ({outputs}) {{ p = MatMul(x, w) {ending} }}"
    return text_model(text, w=normal(16, width, seed=1, std=0.25), **constants)


def convolution(ending, scales=(1.0,), **constants):
    text = f"g (float[N,4,8,8] x) => (float[N,C,H,W] y) {{ p = Conv(x, w) {ending} }}"
    weight = normal(len(scales), 4, 1, 1, seed=1) * np.reshape(scales, (-1, 1, 1, 1))
    return text_model(text, w=weight, **constants)


def test_channels_are_followed_through_a_pixel_shuffle():
    ending = 's = Mul(p, k) y = DepthToSpace <blocksize = 2, mode = "CRD"> (s)'
    scales, wrong = np.repeat([100, 1, 0.01, 1], 4), np.repeat([1, 1, 1.1, 1], 4).reshape(-1, 1, 1)
    models = (convolution(ending, scales, k=k) for k in (np.ones_like(wrong), wrong))
    (output,) = onnxq.check(*models, MAPS).outputs
    assert output.channel.part.startswith("channel 2")
    assert output.channel.sqnr_db == pytest.approx(20, abs=0.1)


def test_a_score_for_each_token_is_a_logit_under_any_name():
    text = """g (int64[N,6] x) => (float[N,6,K] output1) {
        e = Gather(table, x) p = MatMul(e, w) output1 = Add(p, shift) }"""
    table, weight = normal(50, 8), normal(8, 50, seed=1) + normal(8, 1, seed=2, std=6)
    models = (text_model(text, table=table, w=w, shift=-100.0) for w in (weight, weight.round()))
    found = onnxq.check(*models, np.arange(96).reshape(16, 6) % 50, min_sqnr=20)
    assert found.sqnr_db > 40 and found.kl > 0.05
    assert "KL divergence" in found.failures[0]


@pytest.mark.parametrize("name", ["y", "start_logits"])
@pytest.mark.parametrize("masking", ["Where(m, s, low)", "Add(s, added)"])
def test_masked_positions_are_no_signal(name, masking):
    ending = f"s = Mul(p, k) added = Where(m, zero, low) {name} = {masking}"
    ports = f"float[N,K] {name}", ", bool[N,10] m"
    models = (dense(ending, *ports, k=k, zero=0.0, low=-1e4) for k in (1.0, 1.1))
    data = {"x": ROWS, "m": np.arange(10) < np.arange(200)[:, None] % 8 + 3}
    assert onnxq.check(*models, data).sqnr_db == pytest.approx(20, abs=0.1)


def test_large_negative_values_are_no_masks():
    models = (dense("y = Mul(p, k)", k=k) for k in (1e4, np.float32([1e4] * 9 + [0])))
    expected = run(dense("y = Identity(p)"), {"x": ROWS})[0]
    found = onnxq.check(*models, ROWS)
    assert found.sqnr_db == pytest.approx(sqnr(expected, expected * (np.arange(10) < 9)), abs=0.01)


@pytest.mark.parametrize(("mask", "passes"), [(-np.inf, True), (-50, True), (0, False)])
def test_a_mask_must_stay_under_the_other_values(mask, passes):
    models = (dense("y = Add(p, k)", k=np.float32([k] + [0] * 9)) for k in (-np.inf, mask))
    assert onnxq.check(*models, ROWS, min_sqnr=30).passed == passes


def test_a_map_that_every_sample_shares_is_no_signal():
    field = normal(1, 1, 8, 8, seed=2, std=100)
    models = (convolution("s = Mul(p, k) y = Add(s, m)", k=k, m=field) for k in (1.0, 1.1))
    found = onnxq.check(*models, MAPS, min_sqnr=30)
    assert found.sqnr_db > 50
    assert found.outputs[0].channel.sqnr_db == pytest.approx(20, abs=1)
    assert "about each position's mean" in found.failures[0]


@pytest.mark.parametrize(("mapped", "passes"), [(1, True), (32, False)])
def test_one_feature_that_tells_the_position_makes_no_map_of_many(mapped, passes):
    field = normal(1, 32, 8, 8, seed=2, std=100) * (np.arange(32) < mapped).reshape(-1, 1, 1)
    wrong = np.float32([1.1] + [1] * 31).reshape(-1, 1, 1)
    ending, scales = "s = Mul(p, k) y = Add(s, m)", (1.0,) * 32
    models = (convolution(ending, scales, k=k, m=field) for k in (np.ones_like(wrong), wrong))
    assert onnxq.check(*models, MAPS, min_sqnr=30).passed == passes


@pytest.mark.parametrize(("kind", "error_db"), [("auto", 6), ("classes", 100)])
def test_only_a_softmax_excuses_an_error_that_a_row_shares(kind, error_db):
    ending, shift = "s = MatMul(x, v) logits = Add(p, s)", normal(16, 1, seed=2, std=0.125)
    models = (dense(ending, "float[N,K] logits", v=v) for v in (0 * shift, shift))
    options = {} if kind == "auto" else {"output_kind": kind}
    (part,) = onnxq.check(*models, ROWS, **options).outputs[0].parts
    assert min(part.error_db, 100) == pytest.approx(error_db, abs=3)


def test_each_element_of_a_sequence_is_held_to_the_limit():
    ending = "big = Mul(p, large) small = Mul(p, k) y = SequenceConstruct(big, small)"
    models = (dense(ending, "seq(float[N,K]) y", large=1e3, k=k) for k in (1.0, 1.1))
    (failure,) = onnxq.check(*models, ROWS, min_sqnr=30).failures
    assert failure.startswith("Part 2 of 2 of the output 'y' has an SQNR of 20.0 dB")


def test_an_integer_output_cannot_stand_for_a_float_one():
    rounded = dense("s = Mul(p, k) y = Cast <to = 7> (s)", "int64[N,K] y", k=1e3)
    (failure,) = onnxq.check(dense("y = Mul(p, k)", k=1e3), rounded, ROWS).failures
    assert "float type in only one" in failure


def test_every_output_of_choices_must_agree():
    ending = "y = Identity(p) label = {} <axis = 1, keepdims = 0> (p)"
    models = (
        dense(ending.format(op), "float[N,K] y, int64[N] label") for op in ("ArgMax", "ArgMin")
    )
    (failure,) = onnxq.check(*models, ROWS, min_agreement=99).failures
    assert "'label' is 0.00%" in failure


def test_a_limit_fails_where_any_output_mostly_has_another_shape():
    ending = "y = Identity(p) g = Greater(p, k) found = NonZero(g)"
    models = (dense(ending, "float[N,K] y, int64[2,M] found", k=k) for k in (0.0, 1.0))
    (failure,) = onnxq.check(*models, ROWS, min_agreement=99).failures
    assert "'found' has another shape" in failure


def test_a_config_cannot_rewrite_the_baseline(tmp_path):
    model, config = dense("y = Identity(p)"), tmp_path / "c.toml"
    config.write_text('[check]\nupdate-baseline = true\nbaseline = "b.json"')
    with pytest.raises(onnxq.InputError, match="Type --update-baseline"):
        onnxq.check(model, model, ROWS, config=config)


@pytest.mark.parametrize(
    "labels, note",
    [
        (np.arange(200), "Top-1 was not measured"),
        (np.arange(2000).reshape(200, 10) % 2, "The float model gets 50.8% of the labels right"),
    ],
)
def test_labels_that_do_not_fit_stop_only_a_check_that_needs_them(labels, note):
    model, data = dense("y = Identity(p)"), {"x": ROWS, "labels": labels}
    found = onnxq.check(model, model, data, min_sqnr=20)
    assert found.passed and found.notes[0].startswith(note)
    with pytest.raises(onnxq.InputError, match="label"):
        onnxq.check(model, model, data, max_drop=1)
