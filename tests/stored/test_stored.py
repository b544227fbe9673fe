"""Files that 0.1.0 and 0.2.0 wrote, in a folder named for each. They are never written again."""

import filecmp
import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from scipy.special import log_softmax

import onnxq
from onnxq import pipeline
from onnxq.train import loop
from tests.support import run, sqnr
from tests.train.tasks import forbid_deciding, lower_otherwise, shrink_channels

MIGRATED = [Path(__file__).parent / name for name in ("0.1.0", "0.2.0")]
INPUTS = "model.onnx", "data.npz"


@pytest.fixture(autouse=True, params=MIGRATED, ids=lambda folder: folder.name)
def release(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "stored"))
    return request.param


@pytest.fixture
def steps_taken(monkeypatch):
    taken = []
    monkeypatch.setattr(loop, "announce", lambda text, step, _: taken.append((text[:8], step)))
    return taken


def logits(model):
    return run(model, np.load("data.npz"))[0]


def test_a_plan_keeps_its_masks():
    result = onnxq.quantize(*INPUTS, plan="plan.json")
    assert result.average_bits == pytest.approx(0.1 * 8 + 0.9 * 3, abs=0.02)


def test_a_baseline_passes_its_model_and_fails_a_worse_one():
    def passes(model):
        return onnxq.check("model.onnx", model, "data.npz", baseline="baseline.json").passed

    assert passes("finetuned.onnx")
    assert not passes(onnxq.quantize(*INPUTS, weight_bits=2, force=True).model)


FINISHED = {
    "finetuned.onnx": (onnxq.finetune, {"weight_bits": 4, "checkpoint": "finetune.checkpoint"}),
    "bitops.onnx": (onnxq.search, {"bitops": "3x3", "checkpoint": "bitops.checkpoint"}),
    "integer.onnx": (onnxq.finetune, {"integer": True, "checkpoint": "integer.checkpoint"}),
    "kl.onnx": (onnxq.finetune, {"weight_bits": 2, "checkpoint": "kl.checkpoint", "force": True}),
}
# 0.1.0 left no checkpoint of integer training, and no model of the run without labels.
RUNS = [(f, name) for f in MIGRATED for name in FINISHED if f.name != "0.1.0" or name[0] in "fb"]
of_each_run = pytest.mark.parametrize(
    ("release", "name"), RUNS, indirect=["release"], ids=[f"{f.name}-{n}" for f, n in RUNS]
)
of_later_releases = pytest.mark.parametrize(
    "release", MIGRATED[1:], indirect=True, ids=lambda folder: folder.name
)


def record_in(checkpoint):
    with zipfile.ZipFile(checkpoint) as archive:
        return json.loads(archive.read("run.json"))


def resumed(name, **changes):
    function, options = FINISHED[name]
    data = {"x": np.load("data.npz")["x"]} if name == "kl.onnx" else "data.npz"
    return function("model.onnx", data, **options | changes)


def promised_loss(name):
    return record_in(FINISHED[name][1]["checkpoint"])["phases"]["Training"]["best_score"]["loss"]


@of_each_run
def test_a_finished_checkpoint_gives_its_model_and_then_stands_alone(
    name, steps_taken, monkeypatch
):
    promised, result = promised_loss(name), resumed(name)
    said = " ".join(result.notes)
    assert "fitted again and scored again" in said
    if "training ran again" in said:  # this release's fit is too far from that one's
        assert result.score.loss < 1.2 * promised
    else:
        assert not steps_taken and result.score.loss < 1.1 * promised + 0.01
        # The 2-bit model is only 5 dB from float, and another fit moves it by a part of that.
        own = sqnr(logits("model.onnx"), logits(name))
        assert sqnr(logits(name), logits(result.model)) > min(own + 9, 15)
    assert record_in(FINISHED[name][1]["checkpoint"])["version"] == 3
    forbid_deciding(monkeypatch)
    again = resumed(name)
    assert (again.model, again.score) == (result.model, result.score)
    assert "fitted again" not in " ".join(again.notes)


@of_each_run
def test_under_another_fit_the_score_is_the_new_models_and_no_worse(name, monkeypatch):
    promised = promised_loss(name)
    lower_otherwise(monkeypatch, shrink_channels)
    result = resumed(name)
    assert result.score.loss != promised or name == "integer.onnx"
    assert result.score.loss < 1.1 * promised + 0.01 or "Check it" in " ".join(result.notes)


@of_later_releases
def test_an_integer_checkpoint_gives_its_very_model_under_another_fit(steps_taken, monkeypatch):
    fit = pipeline.fit
    monkeypatch.setattr(pipeline, "fit", lambda *given: fit(*given[:4], False))
    result = resumed("integer.onnx", export_step=Path("again"))
    assert not steps_taken
    for model in (result.model, onnxq.finetune("model.onnx", from_state="again/state.npz").model):
        np.testing.assert_array_equal(logits(model), logits("integer.onnx"))


def test_weights_that_mean_nothing_under_a_new_fit_train_again(release, steps_taken, monkeypatch):
    promised = promised_loss("finetuned.onnx")
    lower_otherwise(monkeypatch, shrink_channels)
    result = resumed("finetuned.onnx")
    assert steps_taken[0] == ("Training", 1) and result.score.loss < 1.3 * promised
    (copy,) = Path().glob("finetune.checkpoint.v?")
    assert f"training ran again. The old file is now {copy}." in " ".join(result.notes)
    assert copy.read_bytes() == (release / "finetune.checkpoint").read_bytes()


def test_a_model_that_stays_worse_than_the_run_had_says_so_every_time(monkeypatch):
    lower_otherwise(monkeypatch, shrink_channels)
    monkeypatch.setattr(loop, "lr_factor_at", lambda *_: 0.0)
    for _ in range(2):
        assert "Check it before you use it." in " ".join(resumed("finetuned.onnx").notes)


@pytest.mark.parametrize(
    ("changes", "name"), [({"epochs": 4}, "--epochs"), ({"plan": "last.json"}, "plan")]
)
def test_an_old_checkpoint_of_another_run_is_refused_and_left_alone(release, changes, name):
    Path("last.json").write_text('{"version": 1, "layers": {"last": {"weight_bits": 8}}}')
    with pytest.raises(onnxq.InputError, match=f"different {name}[.]"):
        resumed("finetuned.onnx", **changes)
    assert filecmp.cmp("finetune.checkpoint", release / "finetune.checkpoint", shallow=False)


def test_a_search_goes_on_from_where_it_was_stopped(steps_taken):
    result = onnxq.search(*INPUTS, average_bits=4, checkpoint="search.checkpoint")
    assert steps_taken[0] == ("Training", 4) and result.score.loss < result.first_score.loss


def test_a_run_without_labels_keeps_its_loss(release):
    for _ in range(2):
        assert resumed("kl.onnx").loss == ("kl" if release.name == "0.1.0" else "kl+mse")


def test_a_state_gives_its_model():
    result = onnxq.finetune("model.onnx", integer=True, from_state="state.npz")
    np.testing.assert_array_equal(logits(result.model), logits("integer.onnx"))
    assert "lowered again" in " ".join(result.notes)


def test_a_state_under_other_padding_is_not_called_damaged():
    state = dict(np.load("state.npz"))
    for name in ("state.layer0.weight", "state.layer0.weight_velocity"):
        state[name] = np.pad(state[name], [(0, 0), (0, 4), (0, 0), (0, 0)])
    np.savez("state.npz", **state)
    with pytest.raises(onnxq.InputError, match="Convert it with the onnxq that exported it"):
        onnxq.finetune("model.onnx", from_state="state.npz")


@of_later_releases
def test_a_state_comes_back_from_its_own_step():
    state, data = dict(np.load("state.npz")), dict(np.load("data.npz"))
    names = [value.name for value in onnx.load("step.onnx").graph.output]
    losses = []
    for _ in range(5):
        results = dict(zip(names, run("step.onnx", state | data), strict=True))
        state = {name: results[name.replace("state.", "next.")] for name in state}
        losses.append(results["loss"])
    np.savez("trained.npz", **state)
    model = onnxq.finetune("model.onnx", "data.npz", from_state="trained.npz").model
    entropy = -log_softmax(logits(model), 1)[np.arange(len(data["labels"])), data["labels"]].mean()
    assert entropy == pytest.approx(run("step.onnx", state | data)[0], rel=0.05)
    assert entropy < losses[0]


@of_later_releases
def test_a_baseline_without_labels_passes_its_model():
    samples = {"x": np.load("data.npz")["x"]}
    assert onnxq.check("model.onnx", "kl.onnx", samples, baseline="unlabelled.json").passed
