"""Float targets, a label for each score, and what training says of arrays that it leaves out."""

import numpy as np
import onnxruntime as ort
import pytest
from scipy.special import expit

import onnxq
from tests.support import normal, run, sqnr, text_model
from tests.train.tasks import in_pieces, qat_trainer

KINDS = {
    "finetune": (onnxq.finetune, {}),
    "integer": (onnxq.finetune, {"integer": True}),
    "search": (onnxq.search, {"average_bits": 7}),
}
of_each_kind = pytest.mark.parametrize(("train", "options"), KINDS.values(), ids=KINDS)
X, FRESH = normal(640, 8), normal(512, 8, seed=1)
QUICK = {"epochs": 1, "effort": "fast"}


def network(width, end="Identity", batch="N"):
    return text_model(
        f"""g (float[{batch},8] x) => (float[{batch},{width}] y) {{
            [first] a = Gemm(x, w1, b1) r = Relu(a) [last] z = Gemm(r, w2, b2) y = {end}(z)
        }}""",
        w1=normal(8, 32, std=0.35),
        b1=normal(32, std=0.2),
        w2=normal(32, width, std=0.3),
        b2=normal(width, std=0.1),
    )


def outputs(model, x):
    return run(model, {"x": x})[0]


def rms(errors):
    return np.sqrt(np.mean(np.square(errors)))


SHIFTS = {
    "other units": lambda y, x: 180 * y + 3200,
    "another function": lambda y, x: 0.8 * y + 0.5 + 0.4 * x[:, :1],
}


@of_each_kind
@pytest.mark.parametrize("shift", SHIFTS.values(), ids=SHIFTS)
def test_a_regressor_wins_back_what_its_targets_moved_by(train, options, shift):
    model = network(2)
    result = train(model, {"x": X, "labels": shift(outputs(model, X), X)}, epochs=5, **options)
    true = shift(outputs(model, FRESH), FRESH)
    assert rms(outputs(result.model, FRESH) - true) < 0.1 * rms(outputs(model, FRESH) - true)
    assert (result.loss, result.on_labels) == ("mse", True)
    assert result.rmse < 0.2 * result.float_rmse and not any("not " in n for n in result.notes)


@pytest.mark.parametrize("integer", [False, True])
def test_a_map_of_targets_gets_the_range_that_it_needs_and_leaves_marked_places_out(integer):
    text = "g (float[N,2,4,4] x) => (float[N,3,4,4] y) { y = Conv(x, w, b) }"
    model, x = text_model(text, w=normal(3, 2, 1, 1), b=normal(3)), normal(128, 2, 4, 4)
    true = 3 * outputs(model, x) - 20
    marked = np.where(normal(*true.shape, seed=2) > 0, -100, true)
    result = onnxq.finetune(model, {"x": x, "labels": marked}, integer=integer, **QUICK)
    assert rms(outputs(result.model, x) - true) < 0.5 and result.rmse < 0.5


@pytest.mark.parametrize("integer", [False, True])
def test_targets_that_lie_far_apart_count_by_their_own_variance(integer):
    model = network(2)
    true = outputs(model, X) + 0.4 * X[:, :2] + [-100.5, 100]
    result = onnxq.finetune(model, (X, true), integer=integer, **QUICK)
    unexplained = rms(outputs(result.model, X) - true) ** 2 / true.var(0).mean()
    assert 0.4 < result.score.loss / unexplained < 2.5


@pytest.mark.parametrize("integer", [False, True])
@pytest.mark.parametrize(
    ("end", "unit", "options"),
    [
        ("Identity", np.array([1e3, 1e-3]), {}),
        ("Identity", 1e-5, {"quantize_outputs": True}),
        ("Relu", 1e-5, {}),
    ],
    ids=["a unit for each", "quantized", "rectified"],
)
def test_the_result_does_not_depend_on_the_targets_unit(integer, end, unit, options):
    model = network(2, end)
    true = outputs(model, X) * (1 + 0.4 * X[:, :2].clip(-2, 2)) + 0.5 * (end != "Relu")
    plain, scaled = (
        onnxq.finetune(model, (X, true * u), integer=integer, effort="fast", **options).model
        for u in (1, unit)
    )
    before, errors, scaled_errors = (
        np.square(y - true).mean(0)
        for y in (outputs(model, X), outputs(plain, X), outputs(scaled, X) / unit)
    )
    assert errors.sum() < 0.7 * before.sum()
    np.testing.assert_allclose(scaled_errors, errors, rtol=0.25, atol=0.02 * errors.max())


def test_a_state_with_a_unit_for_each_target_comes_back(tmp_path):
    model, given = network(2), {"integer": True, "export_step": tmp_path} | QUICK
    result = onnxq.finetune(model, (X, X[:, :2] * [1e3, 1e-3]), **given)
    back = onnxq.finetune(model, from_state=tmp_path / "state.npz")
    np.testing.assert_array_equal(outputs(back.model, X), outputs(result.model, X))


@pytest.mark.parametrize("value", [0.0, 2.5])
def test_targets_that_never_vary_are_refused(value):
    with pytest.raises(onnxq.InputError, match="Every sample in the data has the same targets"):
        onnxq.finetune(network(2), (X, np.full((len(X), 2), value)), **QUICK)


@pytest.mark.parametrize("integer", [False, True])
def test_one_constant_target_is_learned_beside_the_others(integer):
    true = np.c_[outputs(network(2), X)[:, 0] + 0.4 * X[:, 0], np.full(len(X), 2.5)]
    result = onnxq.finetune(network(2), (X, true), integer=integer, effort="fast")
    errors = outputs(result.model, X) - true
    assert rms(errors[:, 0]) < 0.2 and rms(errors[:, 1]) < 0.01


def with_second_output(end="e = Gemm(r, w3)"):
    return text_model(
        f"""g (float[N,8] x) => (float[N,3] y, float[N,3] e) {{
            a = Gemm(x, w1, b1) r = Relu(a) y = Gemm(r, w2) {end}
        }}""",
        w1=normal(8, 32, std=0.35),
        b1=normal(32, std=0.2),
        w2=normal(32, 3, std=0.3),
        w3=normal(32, 3, seed=1, std=0.3),
    )


@of_each_kind
@pytest.mark.parametrize("truth", [np.asarray, lambda y: y.argmax(1)], ids=["targets", "classes"])
def test_an_output_without_labels_is_held_to_the_float_models(train, options, truth):
    model = with_second_output()
    labels = truth(outputs(model, X) + X[:, :3])
    result = train(model, (X, labels), effort="fast", **options)
    assert result.score.loss < 0.6 * result.first_score.loss
    assert sqnr(run(model, {"x": FRESH})[1], run(result.model, {"x": FRESH})[1]) > 21


def test_the_probabilities_of_labelled_logits_are_not_held():
    model = with_second_output("e = Softmax(y)")
    assert qat_trainer(model, (X, outputs(model, X).argmax(1)))[1].objective.outputs == ("y",)


def test_a_rare_events_score_does_not_stop_the_learning():
    model = with_second_output(
        "g = Gemm(r, w3) c = Constant<value_float=-10.0>() s = Add(g, c) e = Sigmoid(s)"
    )
    result = onnxq.finetune(model, (X, (outputs(model, X) + X[:, :3]).argmax(1)), effort="fast")
    assert result.score.loss < 0.6 * result.first_score.loss


def test_an_output_with_no_integer_gradient_does_not_stop_the_training():
    model = with_second_output("g = Gemm(r, w3) e = Asinh(g)")
    labels = (outputs(model, X) + X[:, :3]).argmax(1)
    result = onnxq.finetune(model, (X, labels), integer=True, effort="fast")
    assert result.score.top1 > result.first_score.top1
    assert any("Nothing held 'e'" in note for note in result.notes)


def test_a_device_may_leave_a_held_output_out(tmp_path):
    model = with_second_output()
    labels, held = outputs(model, X).argmax(1), run(model, {"x": X})[1]
    result = onnxq.finetune(model, (X, labels), integer=True, epochs=0, export_step=tmp_path)
    assert "holds 'e' only if labels.1" in " ".join(result.notes)
    step = ort.InferenceSession(tmp_path / "step.onnx")
    feed = {"x": X, "labels": labels, **np.load(tmp_path / "state.npz")}
    without, right, wrong = (
        step.run(["loss"], feed | more)[0]
        for more in ({}, {"labels.1": held}, {"labels.1": 0 * held})
    )
    assert without == pytest.approx(right, abs=0.01) and wrong == pytest.approx(right + 10, rel=0.3)


@pytest.mark.parametrize(("end", "integer"), [("Identity", False), ("Softmax", True)])
@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_one_hot_rows_of_floats_are_classes(end, integer, smoothing):
    model = network(3, end)
    classes = outputs(model, X[:128]).argmax(1)
    rows = np.eye(3)[classes] * (1 - smoothing) + smoothing / 3
    by_row, by_number = (
        onnxq.finetune(model, (X[:128], labels), integer=integer, **QUICK)
        for labels in (rows, classes)
    )
    assert by_row.loss == "cross-entropy" and by_row.model == by_number.model


@pytest.mark.parametrize(
    ("end", "given", "loss"),
    [("Softmax", "auto", "mse"), ("Identity", "auto", "cross-entropy"), ("Identity", "mse", "mse")],
)
def test_soft_rows_are_targets_only_for_a_model_of_shares(end, given, loss):
    shares = outputs(network(3, "Softmax"), X[:128])
    result = onnxq.finetune(network(3, end), (X[:128], shares), loss=given, **QUICK)
    assert (result.loss, result.on_labels) == (loss, True)


def test_a_drifted_threshold_trains_and_swapped_labels_do_not():
    model = network(1)
    logits = outputs(model, X)
    common = np.sign(np.median(logits))
    labels = (logits > np.quantile(logits, 0.5 + 0.42 * common)).astype(int)
    result = onnxq.finetune(model, (X, labels), effort="fast")
    assert result.top1 > result.float_top1 + 20
    with pytest.raises(onnxq.InputError, match="guessing would get"):
        onnxq.finetune(model, (X, 1 - labels), **QUICK)


@pytest.mark.parametrize(
    ("first", "loss", "message"),
    [(np.nan, "auto", "hold NaN .* Write -100"), (0.5, "cross-entropy", "has float targets")],
)
def test_targets_that_cannot_be_used_are_refused_with_the_cause(first, loss, message):
    with pytest.raises(onnxq.InputError, match=message):
        onnxq.finetune(network(1), (X, np.r_[first, X[1:, 0]]), loss=loss, **QUICK)


def test_whole_numbers_are_a_regressors_targets_too():
    model = network(1)
    ages = np.rint(10 * outputs(model, X)[:, 0] + 40).astype(int)
    result = onnxq.finetune(model, (X, ages), **QUICK)
    assert rms(outputs(result.model, X)[:, 0] - ages) < 0.6 and result.rmse < 0.6


@of_each_kind
@pytest.mark.parametrize(
    ("width", "end", "dtype"), [(1, "Identity", int), (1, "Sigmoid", float), (5, "Sigmoid", float)]
)
def test_each_score_learns_its_own_label(train, options, width, end, dtype):
    model, threshold = network(width, end), 0.5 * (end == "Sigmoid")
    logits = outputs(network(width), X)
    labels = logits > np.quantile(logits, 0.5, axis=0) + 0.5 * X[:, :1]
    given = np.where(normal(*labels.shape, seed=3) > 1, -100, labels).astype(dtype)
    result = train(model, {"x": X, "labels": given}, new_task=True, effort="fast", **options)
    right = np.mean((outputs(result.model, X) > threshold) == labels)
    assert right > max(0.85, np.mean((logits > 0) == labels) + 0.05)
    assert result.top1 == pytest.approx(result.score.top1) and result.loss == "cross-entropy"


@pytest.mark.parametrize("batch", ["N", 4])
def test_the_loss_and_gradient_of_binary_labels_by_hand(batch):
    text = f"g (float[{batch},8] x) => (float[{batch},3] y) {{ [only] y = MatMul(x, w) }}"
    x, labels = X[:15], np.random.default_rng(0).choice([0, 1, -100], (15, 3))
    trainer, training, _ = qat_trainer(text_model(text, w=normal(8, 3)), (x, labels))
    values, counted = trainer.values(trainer.start()), labels != -100
    found = trainer.backward.run(values, in_pieces(training, training.data, 4 * 3))
    chances = expit(x @ values.weights["only"] + values.biases.get("only", 0))
    losses = -np.log(np.where(labels == 1, chances, 1 - chances))
    assert found.loss == pytest.approx(losses[counted].mean(), rel=0.02)
    if batch == "N":
        gradient = x.T @ ((chances - labels) * counted) / 3
        assert np.abs(found.weights["only"] - gradient).max() < 0.05 * np.abs(gradient).max()


def test_a_loader_may_give_rows_of_which_some_are_one_hot():
    model = network(3)
    labels = (outputs(model, X[:64]) > 0).astype(np.int64)
    assert 0 < np.mean(labels.sum(1) == 1) < 1
    by_item = onnxq.finetune(model, list(zip(X[:64], labels, strict=True)), **QUICK)
    assert by_item.score == onnxq.finetune(model, (X[:64], labels), **QUICK).score


@pytest.mark.parametrize(
    ("data", "options", "note"),
    [
        ({"x": X[:32], "y": X[:32, :2]}, {}, "Nothing read 'y' in the data. Targets must"),
        ([(row, [{"box": 1}]) for row in X[:32]], {}, "Nothing read 'labels'"),
        ((X[:32], X[:32, :2]), {"loss": "distill"}, "targets in the data were not used"),
        ((X[:32], np.arange(32) % 2), {"loss": "mse"}, "labels in the data were not used"),
    ],
)
def test_what_may_be_targets_is_not_passed_over_without_a_word(data, options, note):
    result = onnxq.finetune(network(2), data, **QUICK, **options)
    assert not result.on_labels and note in " ".join(result.notes)


def test_targets_of_another_shape_are_refused():
    with pytest.raises(onnxq.InputError, match=r"first output, \[2\] for each sample"):
        onnxq.finetune(network(2), (X, X[:, :3]), **QUICK)


def test_a_checkpoint_is_refused_for_other_targets(tmp_path):
    given = QUICK | {"checkpoint": tmp_path / "run"}
    first = onnxq.finetune(network(2), (X[:64], X[:64, :2]), **given)
    assert onnxq.finetune(network(2), (X[:64], X[:64, :2]), **given).model == first.model
    with pytest.raises(onnxq.InputError, match="different targets"):
        onnxq.finetune(network(2), (X[:64], X[:64, 2:4]), **given)
