"""Labels that training refuses, and positions that it leaves out."""

import numpy as np
import pytest
from onnx.numpy_helper import from_array
from scipy.special import log_softmax

import onnxq
from tests.support import normal, run, text_model
from tests.train.tasks import classifier, in_pieces, labelled, qat_trainer

QUICK = {"epochs": 1, "effort": "fast"}
TAGGER = text_model(
    "g (float[N,6,8] x) => (float[N,6,5] y) { [tag] y = MatMul(x, w) }", w=normal(8, 5)
)


def known(count=256):
    """Labelled by the classifier itself."""
    data = {"x": normal(count, 3, 4, 4, std=3)}
    model = text_model(
        "g (float[N,3,4,4] x) => (float[N,4] y) { f = Flatten(x) y = Gemm(f, w) }",
        w=normal(48, 4, std=0.1),
    )
    return model, data | {"labels": run(model, data)[0].argmax(1)}


def tagged(count=64):
    data = {"x": normal(count, 6, 8)}
    padding = np.arange(6) > np.arange(count)[:, None] % 7 - 1
    return data | {"labels": np.where(padding, -100, run(TAGGER, data)[0].argmax(-1))}


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (onnxq.finetune, {}),
        (onnxq.finetune, {"integer": True}),
        (onnxq.search, {"average_bits": 4}),
    ],
)
def test_classes_in_another_order_are_refused_unless_the_task_is_new(function, options, tmp_path):
    model, data = known()
    data["labels"] = (data["labels"] + 1) % 4
    given = {"output": tmp_path / "out.onnx", "checkpoint": tmp_path / "run", **QUICK, **options}
    with pytest.raises(onnxq.InputError, match=r"gets 0\.0% of the labels right.*--new-task"):
        function(model, data, **given)
    assert not list(tmp_path.iterdir())
    first = function(model, data, new_task=True, **given)
    assert function(model, data, **given).score == first.score, "a resumed run is not asked again"


def test_labels_that_the_model_knows_poorly_are_trained_on():
    model, data = known()
    data["labels"][::2] = np.random.default_rng(0).integers(0, 4, 128)
    data["x"] += 2 * normal(3, 4, 4)
    assert 0.4 < np.mean(run(model, data)[0].argmax(1) == data["labels"]) < 0.6
    assert onnxq.finetune(model, data, **QUICK).steps


def test_a_narrow_model_that_has_lost_its_classes_is_refused_with_its_step(tmp_path):
    model, data = known(1024)
    data["x"][:, 0, 0, 0] = 1e4  # beside this, 8 bits leave nothing of the other inputs
    model.graph.initializer[0].CopyFrom(
        from_array(normal(48, 4) * (np.arange(48) > 0)[:, None], "w")
    )
    data["labels"] = run(model, data)[0].argmax(1)
    given = {"integer": True, "integer_io": True, "export_step": tmp_path / "step", **QUICK}
    with pytest.raises(onnxq.AccuracyError, match=r"collapsed: top-1 is .* float model's 100\.0%"):
        onnxq.finetune(model, data, weight_bits=4, **given)
    assert not list(tmp_path.iterdir())


def test_labels_that_the_loss_does_not_read_are_not_judged():
    assert onnxq.finetune(classifier(), labelled(64), loss="mse", **QUICK).steps


def test_ignored_positions_count_in_neither_the_loss_nor_its_gradient():
    data = tagged(15)  # so few that all are trained on
    trainer, training, _ = qat_trainer(TAGGER, data)
    values, counted = trainer.values(trainer.start()), data["labels"] != -100
    found = trainer.backward.run(values, in_pieces(training, training.data, 4))
    x, labels = data["x"][counted], data["labels"][counted]
    logs = log_softmax(x @ values.weights["tag"] + values.biases.get("tag", 0), 1)
    assert found.loss == pytest.approx(-logs[np.arange(len(x)), labels].mean(), rel=0.02)
    gradient = x.T @ (np.exp(logs) - np.eye(5)[labels]) / 6
    assert np.abs(found.weights["tag"] - gradient).max() < 0.05 * np.abs(gradient).max()


@pytest.mark.parametrize("integer", [False, True])
def test_ignored_positions_do_not_count_in_the_score(integer):
    data = tagged(15)
    result = onnxq.finetune(TAGGER, data, integer=integer, batch_size=15, **QUICK)
    counted = data["labels"] != -100
    assert result.epoch_losses[0] == pytest.approx(result.first_score.loss, rel=0.02)
    logs, labels = log_softmax(run(result.model, data)[0][counted], 1), data["labels"][counted]
    assert result.score.loss == pytest.approx(-logs[np.arange(len(logs)), labels].mean(), rel=1e-4)
    assert result.score.top1 == pytest.approx(100 * np.mean(logs.argmax(1) == labels))


def test_labels_that_are_all_ignored_are_refused():
    with pytest.raises(onnxq.InputError, match="Every label"):
        onnxq.finetune(TAGGER, tagged() | {"labels": np.full((64, 6), -100)}, **QUICK)


def test_a_class_under_the_label_of_another_is_refused():
    model, data = known()
    with pytest.raises(onnxq.InputError, match=r"class 3 have the label 0.*--new-task"):
        onnxq.finetune(model, data | {"labels": data["labels"] % 3}, **QUICK)


def test_a_weak_model_of_a_rare_class_trains_and_has_a_baseline_but_no_max_drop(tmp_path):
    text = "g (float[N,8] x) => (float[N,2] y) { y = Gemm(x, w, b) }"
    model = text_model(text, w=normal(8, 2, std=0.25), b=np.float32([3.3, 0]))
    data = {"x": normal(3000, 8)}
    rare = np.exp(log_softmax(run(model, data)[0], 1))[:, 1]
    data["labels"] = (np.random.default_rng(1).random(3000) < rare).astype(int)
    trained = onnxq.finetune(model, data, **QUICK).model
    baseline = {"baseline": tmp_path / "b.json", "update_baseline": True}
    assert onnxq.check(model, trained, data, **baseline).passed
    with pytest.raises(onnxq.InputError, match="a model that guesses"):
        onnxq.check(model, trained, data, max_drop=1)
