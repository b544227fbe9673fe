"""No wrong model is written, and none passes the gate."""

import json

import numpy as np
import onnx
import pytest

import onnxq
from onnxq import lower, prepare
from onnxq.graph.edit import Editor, tidy
from tests.support import normal, run, sqnr, text_model

MAPS, ROWS = normal(48, 16, 12, 12), normal(512, 64)
NEW_MAPS, NEW_ROWS = normal(16, 16, 12, 12, seed=1), normal(512, 64, seed=1)
FAST = {"effort": "fast"}


def convolutions(scales=1.0, offsets=0.0, tail="y = Identity(z)"):
    return text_model(
        f"""g (float[N,16,12,12] x) => (float[N,A,B,C] y) {{
            [first] h = Conv<pads=[1,1,1,1]>(x, u) r = Relu(h)
            [last] z = Conv<pads=[1,1,1,1]>(r, v, b) {tail} }}""",
        u=normal(64, 16, 3, 3, std=1 / 12),
        v=normal(8, 64, 3, 3, std=1 / 24) * np.reshape(scales, (-1, 1, 1, 1)),
        b=np.zeros(8) + offsets,
    )


def dense(scales=(3,) * 4, offsets=0.0, tail="y = Identity(z)", seed=0, name="y"):
    last = normal(64, len(scales), seed=seed, std=1 / 8)
    return text_model(
        f"""g (float[N,64] x) => (float[N,K] {name}) {{
            [first] h = MatMul(x, u) r = Relu(h) [last] z = Gemm(r, v, b)
            {tail.replace("y =", f"{name} =")} }}""",
        u=normal(64, 64, seed=seed, std=1 / 8),
        v=(last - last.mean(0)) * np.array(scales),
        b=np.zeros(len(scales)) + offsets,
        nan=np.nan,
        mask=np.float32([1, 1, 1, 0]),
    )


def cancelling(gap):
    """Two layers that nearly cancel, behind one that does no harm."""
    weight = normal(64, 64, std=1 / 8)
    return text_model(
        """g (float[N,64] x) => (float[N,64] y) { [plain] h = MatMul(x, p) r = Relu(h)
            [one] a = MatMul(r, u) [other] b = MatMul(r, v) y = Sub(a, b) }""",
        p=normal(64, 64, seed=2, std=1 / 8),
        u=weight,
        v=weight + normal(64, 64, seed=1, std=gap / 8),
    )


def by_channel(model, written, x, axis=1):
    """Each channel's SQNR about its mean."""
    expected, got = (np.moveaxis(run(m, {"x": x})[0], axis, 0) for m in (model, written))
    return np.array([sqnr(e - e.mean(), g - e.mean()) for e, g in zip(expected, got, strict=True)])


@pytest.mark.parametrize("options", [{}, {"all_integer": True}, {"target": "npu-pow2"}])
@pytest.mark.parametrize(
    "model",
    [
        convolutions([500, 500, *[0.1] * 6]),
        convolutions(1, [1013, 290, *[0] * 6]),
        convolutions([1e4, *[1e-3] * 7], tail="y = Relu(z)"),
    ],
    ids=["small", "offset", "rectified"],
)
def test_every_channel_of_a_last_conv_survives_on_integer_kernels(model, options):
    result = onnxq.quantize(model, MAPS, **options)
    assert result.integer_kernels == 2 or "target" in options
    assert by_channel(model, result.model, NEW_MAPS).min() > 20


@pytest.mark.parametrize("options", [{}, {"target": "npu-pow2"}])
def test_a_column_in_small_units_keeps_small_weights(options):
    model = dense((1e4, 1, 1e-4))
    result = onnxq.quantize(model, ROWS, **options)
    assert result.average_bits == 8
    assert by_channel(model, result.model, NEW_ROWS).min() > 20


def test_one_output_scale_that_wipes_out_a_channel_is_refused():
    with pytest.raises(onnxq.AccuracyError, match=r"collapsed: channel [2-7] of the output 'y'"):
        onnxq.quantize(convolutions([500, 500, *[0.1] * 6]), MAPS, quantize_outputs=True)


def test_check_fails_a_lost_column_and_measures_it_about_its_mean():
    model, lossy = dense((100, 100, 100, 1)), dense((100, 100, 100, 0))
    found = onnxq.check(model, lossy, NEW_ROWS, min_sqnr=20)
    assert found.sqnr_db > 40 and "Channel 3 of the output 'y'" in found.failures[0]
    expected = by_channel(model, lossy, NEW_ROWS)[3]
    assert found.outputs[0].channel.sqnr_db == pytest.approx(expected, abs=0.01)


def test_channels_are_found_behind_a_transpose():
    tail = "y = Transpose<perm=[0,2,3,1]>(z)"
    model, lossy = (convolutions([*[100] * 7, last], tail=tail) for last in (1, 0))
    assert "Channel 7" in onnxq.check(model, lossy, NEW_MAPS, min_sqnr=20).failures[0]


def test_a_default_run_goes_on_to_float_weights_for_the_layers_that_need_them(tmp_path):
    model, plan = cancelling(0.02), tmp_path / "plan.json"
    result = onnxq.quantize(model, ROWS, save_plan=plan)
    assert sqnr(*(run(m, {"x": NEW_ROWS})[0] for m in (model, result.model))) > 20
    assert [result.plan[name].weight_bits for name in ("plain", "one", "other")] == [
        8,
        *["float"] * 2,
    ]
    assert result.average_bits == 24
    assert onnxq.quantize(model, ROWS, plan=plan).model == result.model


def test_a_limit_of_the_users_takes_the_place_of_the_aim():
    assert onnxq.quantize(cancelling(0.06), ROWS, min_sqnr=5).average_bits == 8


@pytest.mark.parametrize("options", [{"weight_bits": 4}, {"average_bits": 5}, {"weight_bits": 8}])
def test_a_collapse_at_the_users_widths_is_refused(options, tmp_path):
    with pytest.raises(onnxq.AccuracyError, match="collapsed"):
        onnxq.quantize(cancelling(0.005), ROWS, tmp_path / "q.onnx", **options)
    assert not list(tmp_path.iterdir())


def test_a_logarithm_of_powers_gets_plain_rounding_and_the_plan_replays(tmp_path):
    rng, plan = np.random.default_rng(0), tmp_path / "plan.json"
    bands = np.maximum(1 - np.abs(np.arange(128)[:, None] - np.linspace(4, 123, 32)) / 4, 0)
    model = text_model(
        """g (float[N,128] x) => (float[N,32] y) {
            p = Mul(x, x) [bands] m = MatMul(p, w) y = Log(m) }""",
        w=bands,
    )
    x = (rng.normal(size=(1024, 128)) * 10 ** rng.uniform(-1, 4, (1024, 1))).astype(np.float32)
    result = onnxq.quantize(model, x[:512], save_plan=plan)
    assert result.average_bits == 8 and by_channel(model, result.model, x[512:]).min() > 30
    assert json.loads(plan.read_text())["layers"]["bands"]["rounding"] == "nearest"
    assert onnxq.quantize(model, x[:512], plan=plan).model == result.model


def test_only_classes_that_are_shown_drive_max_drop():
    drop = {"max_drop": 5, "eval": NEW_ROWS, **FAST}
    with pytest.raises(onnxq.InputError, match="--output-kind classes"):
        onnxq.quantize(dense(), ROWS, **drop)
    for model, told in [
        (dense(), {"output_kind": "classes"}),
        (dense(), {"output_kind": {"y": "classes"}}),
        (dense(tail="y = Softmax(z)"), {}),
        (dense(tail="y = LogSoftmax(z)"), {}),
        (dense(name="logits"), {}),
    ]:
        assert onnxq.quantize(model, ROWS, **drop, **told).budget.drop.measure == "agreement"


@pytest.mark.parametrize("name", ["y", "logits"])
def test_a_regressor_has_no_agreement_to_pass_on(name):
    model = dense((1, 1, 1), (20, 0, -10), name=name)
    assert onnxq.check(model, model, ROWS).agreement is None
    with pytest.raises(onnxq.InputError, match="holds classes"):
        onnxq.check(model, model, ROWS, min_agreement=99)


def test_an_unknown_output_or_kind_is_refused():
    for kind, message in [("z=classes", "Did you mean 'y'"), ("class", "'classes'")]:
        with pytest.raises(onnxq.InputError, match=message):
            onnxq.check(dense(), dense(), ROWS, output_kind=kind)


def test_scores_per_token_are_judged_by_their_softmax_and_not_their_offset():
    def decoder(error):
        return text_model(
            """g (float[N,6,64] x) => (float[N,6,50] logits) {
                z = MatMul(x, w) logits = Sub(z, offset) }""",
            w=normal(64, 50, std=0.4) + normal(64, 50, seed=1, std=error),
            offset=100.0,
        )

    x = normal(40, 6, 64)
    found = onnxq.check(decoder(0), decoder(0.2), x, min_sqnr=20)
    before, after = (run(decoder(error), {"x": x})[0].astype(float) + 100 for error in (0, 0.2))
    p, q = (np.exp(v) / np.exp(v).sum(-1, keepdims=True) for v in (before, after))
    assert found.kl == pytest.approx((p * np.log(p / q)).sum(-1).mean(), rel=1e-3)
    assert found.agreement == pytest.approx(100 * np.mean(p.argmax(-1) == q.argmax(-1)))
    assert found.sqnr_db > 30 and "KL divergence" in found.failures[0]


def test_scores_per_pixel_get_kl_along_their_channels():
    model, other = (convolutions(scale, tail="y = Softmax<axis=1>(z)") for scale in (1, 2))
    p, q = (run(m, {"x": MAPS})[0].astype(float) for m in (model, other))
    expected = (p * np.log(p / q)).sum(1).mean()
    assert onnxq.check(model, other, MAPS).kl == pytest.approx(expected, rel=1e-3)


ONE_NAN = "k = Div(mask, mask) y = Mul(z, k)"


def test_nan_in_either_model_passes_nothing(tmp_path):
    good, broken, baseline = dense(), dense(tail=ONE_NAN), tmp_path / "b.json"
    for limits in ({}, {"min_sqnr": -300}, {"baseline": baseline, "update_baseline": True}):
        assert "NaN" in onnxq.check(good, broken, ROWS, **limits).failures[0]
        with pytest.raises(onnxq.InputError, match="float model gives NaN"):
            onnxq.check(broken, good, ROWS, **limits)
    assert not baseline.exists()
    with pytest.raises(onnxq.InputError, match="only NaN"):
        onnxq.quantize(dense(tail="y = Mul(z, nan)"), ROWS)


def test_an_output_of_another_shape_fails():
    found = onnxq.check(dense(), dense((3,) * 5), ROWS, min_sqnr=-300)
    assert "another shape" in found.failures[0]


def test_labels_that_the_float_model_cannot_tell_judge_nothing(tmp_path):
    data = {"x": ROWS, "labels": (run(dense(), {"x": ROWS})[0].argmax(1) + 1) % 4}
    for limits in ({"max_drop": 1}, {"baseline": tmp_path / "b.json", "update_baseline": True}):
        with pytest.raises(onnxq.InputError, match=r"gets 0\.0% of the labels right"):
            onnxq.check(dense(), dense(seed=1), data, **limits)
    with pytest.raises(onnxq.InputError, match="of the labels right"):
        onnxq.quantize(dense(), NEW_ROWS, max_drop=1, eval=data)
    unneeded = onnxq.check(dense(), dense(), data, min_sqnr=20)
    assert unneeded.passed and "of the labels right" in unneeded.notes[0]


def test_float_targets_do_not_stop_a_limit_that_needs_no_labels():
    assert onnxq.check(dense(), dense(), {"x": ROWS, "labels": ROWS[:, :4]}, min_sqnr=20).passed


def test_agreement_as_a_fraction_is_refused():
    with pytest.raises(onnxq.InputError, match="write 99"):
        onnxq.check(dense(), dense(), ROWS, min_agreement=0.99)


def test_a_baseline_that_does_not_fit_is_refused_before_a_model_runs(tmp_path):
    stages, baseline = [], tmp_path / "b.json"
    onnxq.check(dense(), dense(), ROWS, baseline=baseline, update_baseline=True)
    with onnxq.progress.listening(lambda stage, *_: stages.append(stage)):
        with pytest.raises(onnxq.InputError, match="of the outputs"):
            onnxq.check(dense(name="out"), dense(name="out"), ROWS, baseline=baseline)
        with pytest.raises(onnxq.InputError, match="without a metric"):
            onnxq.check(dense(), dense(), ROWS, baseline=baseline, metric=lambda *_: 1)
    assert not stages


def test_a_baseline_holds_the_weakest_channel(tmp_path):
    model, options = dense((100, 100, 100, 1)), {"baseline": tmp_path / "b.json"}
    onnxq.check(model, dense((101, 101, 101, 1.01)), ROWS, update_baseline=True, **options)
    (failure,) = onnxq.check(model, dense((101, 101, 101, 0.8)), ROWS, **options).failures
    assert failure.startswith("Weakest channel of y")


def wrong_rewrite(graph, *_):
    """Doubles what the first layer gives."""
    graph = getattr(graph, "graph", graph)
    Editor(graph).follow(graph.nodes[0], "Mul", np.array(2, np.float32))
    tidy(graph)
    return True


@pytest.mark.parametrize("stage", ["prepare", "lower"])
def test_a_rewrite_that_changes_the_result_is_left_out(stage, monkeypatch):
    expected = onnxq.quantize(convolutions(), MAPS, **FAST).model
    if stage == "prepare":
        monkeypatch.setattr(prepare, "PASSES", [(1, [wrong_rewrite]), *prepare.PASSES])
    else:
        monkeypatch.setattr(lower, "PASSES", [*lower.PASSES, (wrong_rewrite, lambda job: True)])
    assert onnxq.quantize(convolutions(), MAPS, **FAST).model == expected


@pytest.mark.parametrize("options", [{}, {"min_sqnr": 20}, {"weight_bits": 4}])
def test_the_verdict_is_on_the_written_file(options, monkeypatch):
    def save_another(model, original, path, metadata, external):
        onnx.save(dense(seed=1), path)

    monkeypatch.setattr("onnxq.backends.onnx.save_model", save_another)
    with pytest.raises(onnxq.AccuracyError):
        onnxq.quantize(dense(), ROWS, **FAST, **options)


def test_an_input_with_a_default_is_named():
    model = dense()
    model.graph.input.append(onnx.helper.make_tensor_value_info("b", onnx.TensorProto.FLOAT, [4]))
    assert "cannot be fed: 'b'" in " ".join(onnxq.quantize(model, ROWS, **FAST).notes)


def test_training_without_labels_keeps_the_small_columns():
    model, options = dense((1e3, 1e3, 1, 1e-3)), {"weight_bits": 4, "epochs": 6}
    fitted = onnxq.quantize(model, ROWS, weight_bits=4, all_integer=True).model
    trained = onnxq.finetune(model, ROWS, **options)
    before, after = (by_channel(model, m, NEW_ROWS)[2:].min() for m in (fitted, trained.model))
    assert trained.loss == "mse" and after > before - 0.5


@pytest.mark.parametrize("middle", ["s = Squeeze(h)", "s = Reshape(h, six_rows)"])
def test_a_free_batch_that_cannot_be_one_sample(middle):
    model = text_model(
        f"g (float[N,64] x) => (float[N,64] y) {{ h = MatMul(x, w) {middle} y = Gemm(s, w) }}",
        w=normal(64, 64, std=1 / 8),
        six_rows=np.int64([6, 64]),
    )
    feeds = [{"x": normal(6, 64, seed=seed)} for seed in range(20)]
    written = onnxq.quantize(model, feeds).model
    assert onnxq.check(model, written, feeds, min_sqnr=25).passed


def test_a_resize_that_the_runtimes_integer_layout_breaks_still_converts():
    model = text_model(
        """g (float[N,32,8,8] x, int64[4] to) => (float[N,32,H,W] y) {
            a = Conv<pads=[1,1,1,1]>(x, u) r = Resize<mode="linear">(a, , , to)
            y = Conv<pads=[1,1,1,1]>(r, v) }""",
        u=normal(32, 32, 3, 3, std=0.06),
        v=normal(32, 64, 3, 3, std=0.04),
    )
    feeds = [{"x": normal(2, 32, 8, 8, seed=s), "to": np.int64([2, 64, 16, 8])} for s in range(8)]
    written = onnxq.quantize(model, feeds).model
    assert sqnr(run(model, feeds[0])[0], run(written, feeds[0])[0]) > 25
