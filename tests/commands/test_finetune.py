import json

import numpy as np
import onnx
import pytest
from scipy.special import log_softmax

import onnxq
from onnxq.cli import main
from onnxq.plan import judge
from onnxq.progress import listening
from onnxq.train import loop
from tests.support import normal, run, sqnr, text_model
from tests.train.tasks import classifier, labelled, top1, unlabelled

NARROW = {"weight_bits": 3, "activation_bits": 4}


def test_labels_are_learned_with_the_defaults():
    result = onnxq.finetune(classifier(), labelled(256), new_task=True, **NARROW)
    unseen = labelled(200, seed=1)
    assert top1(classifier(), unseen) < 50 and top1(result.model, unseen) > 90
    assert (result.loss, result.float_kernels, result.average_bits) == ("cross-entropy", 0, 3)
    assert result.score.top1 == pytest.approx(result.top1)


@pytest.mark.parametrize(("loss", "used"), [("auto", "kl+mse"), ("kl", "kl"), ("mse", "mse")])
def test_without_labels_the_float_outputs_are_learned(loss, used):
    options = {"weight_bits": 2, "effort": "fast", "loss": loss}
    before, after = (
        onnxq.finetune(classifier(), unlabelled(256), epochs=n, **options) for n in (0, 10)
    )
    assert (before.steps, after.loss) == (0, used)
    unseen = unlabelled(200, seed=1)
    expected, fitted, trained = (
        log_softmax(run(model, unseen)[0], 1) for model in (classifier(), before.model, after.model)
    )
    assert sqnr(expected, trained) > sqnr(expected, fitted) + 0.3


@pytest.mark.parametrize("scale", [3, 10])
def test_measurements_that_look_like_logits_get_nearer_to_float(scale):
    model = text_model(
        """g (float[N,12] x) => (float[N,3] y) {
            a = Gemm(x, w1) b = Relu(a) c = Gemm(b, w2) d = Relu(c) y = Gemm(d, w3) }""",
        w1=normal(12, 64, std=0.4),
        w2=normal(64, 64, std=0.18),
        w3=normal(64, 3, std=0.18),
    )
    data, unseen = ({"x": normal(2048, 12, seed=seed, std=scale)} for seed in (0, 1))
    before, after = (onnxq.finetune(model, data, weight_bits=2, epochs=n) for n in (0, 3))
    expected, fitted, trained = (run(m, unseen)[0] for m in (model, before.model, after.model))
    assert after.loss == "kl+mse" and sqnr(expected, trained) > sqnr(expected, fitted) + 0.2


@pytest.mark.parametrize("head", ["Softmax", "LogSoftmax"])
def test_what_can_only_be_class_scores_is_learned_by_kl_alone(head):
    model = classifier(head=f"y = {head}(z)")
    assert onnxq.finetune(model, unlabelled(16), epochs=0, effort="fast").loss == "kl"


@pytest.mark.parametrize("integer", [False, True])
def test_small_logits_have_room_to_grow_in_their_range(integer):
    model = classifier()
    for tensor in model.graph.initializer:
        if tensor.name in ("w3", "b3"):
            small = onnx.numpy_helper.to_array(tensor) / 8
            tensor.CopyFrom(onnx.numpy_helper.from_array(small, tensor.name))
    free, rounded = (
        onnxq.finetune(
            model, labelled(256), new_task=True, integer=integer, quantize_outputs=quantized
        )
        for quantized in (False, True)
    )
    logits = run(rounded.model, labelled(200, seed=1))[0]
    assert np.mean(np.ptp(np.sort(logits)[:, -2:], axis=1) == 0) < 0.02  # ties for the lead
    assert rounded.score.loss < 1.1 * free.score.loss


def test_a_run_that_only_loses_returns_the_model_it_began_with():
    begun, perturbed = (
        onnxq.finetune(classifier(), unlabelled(48), epochs=n, lr=1.0) for n in (0, 2)
    )
    assert perturbed.model == begun.model and perturbed.score == perturbed.first_score
    assert "did not improve" in " ".join(perturbed.notes)


@pytest.mark.parametrize(
    "form",
    [
        {"batch": 1},
        {"batch": 3},
        {"head": "y = Softmax(z)"},
        {"head": "y = ArgMax<axis=1, keepdims=0>(z)", "result": "int64[N] y"},
        {"head": "n = RandomNormalLike<scale=0.1>(z)\n y = Add(z, n)"},
    ],
)
def test_other_forms_of_model_learn_too(form):
    result = onnxq.finetune(
        classifier(**form), labelled(64), new_task=True, epochs=2, effort="fast"
    )
    assert result.score.loss < 0.8 * result.first_score.loss


def test_layers_that_no_gradient_reaches_are_named():
    text = """net (float[N,8] x) => (float[N,4] y) {
        a = Gemm(x, w1, b1)
        h = Asinh(a)
        y = Gemm(h, w2, b2) }"""
    model = text_model(text, w1=normal(8, 8), b1=normal(8), w2=normal(8, 4), b2=normal(4))
    result = onnxq.finetune(
        model, {"x": normal(32, 8), "labels": np.arange(32) % 4}, epochs=1, new_task=True
    )
    assert (
        "1 of 2 layers keep their fitted weights, since no gradient passes Asinh." in result.notes
    )


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (unlabelled(16), {"loss": "cross-entropy"}, "has no labels"),
        (labelled(16) | {"labels": np.arange(16)}, {}, "outside the model's 4 classes"),
        (labelled(16), {"lr": 0}, "--lr cannot be 0"),
        (labelled(16), {"momentum": 1}, "--momentum cannot be 1"),
        (labelled(16), {"checkpoint": "same", "output": "same"}, "two outputs"),
    ],
)
def test_bad_input_is_refused(data, options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(onnxq.InputError, match=message):
        onnxq.finetune(classifier(), data, **options)


@pytest.mark.parametrize(
    ("function", "options", "stops"),
    [
        (onnxq.finetune, NARROW, [("Training", 2), ("Training", 9)]),
        (onnxq.search, {"bitops": "3x3", "epochs": 3}, [("Rounding", 1), ("Training", 2)]),
    ],
)
def test_an_interrupted_run_resumes_to_the_same_bytes(
    function, options, stops, tmp_path, monkeypatch
):
    monkeypatch.setattr(loop, "_SECONDS_BETWEEN_SAVES", -1)
    given = {
        "model": classifier(),
        "data": labelled(128),
        "new_task": True,
        "batch_size": 24,
        "epochs": 2,
        "effort": "fast",
        **options,
    }
    whole = function(**given)
    assert whole.score.loss < whole.first_score.loss
    steps = []

    def interrupt(stage, done, total):
        if ", epoch" in stage:
            steps.append(done)
            if any(stage.startswith(phase) and done == step for phase, step in stops):
                raise KeyboardInterrupt

    with listening(interrupt):
        for _ in stops:
            with pytest.raises(KeyboardInterrupt):
                function(**given, checkpoint=tmp_path / "run")
        resumed = function(**given, checkpoint=tmp_path / "run")
    assert len(steps) == whole.steps
    assert resumed.model.SerializeToString() == whole.model.SerializeToString()
    assert (resumed.epoch_losses, resumed.scores) == (whole.epoch_losses, whole.scores)


def test_a_checkpoint_of_another_run_is_refused_and_left_alone(tmp_path):
    given = {
        "model": classifier(),
        "data": labelled(24),
        "new_task": True,
        "epochs": 1,
        "checkpoint": tmp_path / "run",
    }
    onnxq.finetune(**given)
    kept = (tmp_path / "run").read_bytes()
    changes = {"model": classifier(activation="Tanh"), "data": labelled(24, seed=1), "epochs": 2}
    for name, value in changes.items():
        with pytest.raises(onnxq.InputError, match=f"different -*{name}"):
            onnxq.finetune(**given | {name: value})
    assert (tmp_path / "run").read_bytes() == kept


def test_the_command_shows_its_loss(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(classifier(), "model.onnx")
    np.savez("train.npz", **labelled(48))
    line = ["finetune", "model.onnx", "--data", "train.npz", "-o", "out.onnx", "--epochs", "1"]
    line += ["--new-task"]
    assert main(line) == 0
    shown = capsys.readouterr()
    assert "Training, epoch 1: loss" in shown.err and "Held-out loss" in shown.out
    assert main([*line, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["steps"] == 6


def test_a_collapsed_model_is_refused_unless_labels_are_the_aim(tmp_path, monkeypatch):
    # No 8-bit model reaches this.
    monkeypatch.setattr(judge, "TUNING", judge.VerdictTuning(collapsed_db=150))
    path, options = tmp_path / "out.onnx", {"epochs": 1, "effort": "fast"}
    with pytest.raises(onnxq.AccuracyError, match="collapsed"):
        onnxq.finetune(classifier(), unlabelled(32), path, **options)
    assert not path.exists()
    assert not onnxq.finetune(classifier(), unlabelled(32), path, force=True, **options).passed
    assert path.exists()
    assert onnxq.finetune(classifier(), labelled(32), new_task=True, **options).passed
