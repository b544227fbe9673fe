"""Files that each release wrote, in a folder named for it. They are never written again."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import onnxq
from onnxq.train import loop
from tests.support import run, sqnr

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/model.onnx"))
INPUTS = "model.onnx", "data.npz"


@pytest.fixture(autouse=True, params=RELEASES, ids=lambda folder: folder.name)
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
    assert not passes(onnxq.quantize(*INPUTS, weight_bits=2).model)


def test_a_finished_checkpoint_gives_its_model(steps_taken):
    result = onnxq.finetune(*INPUTS, weight_bits=4, checkpoint="finetune.checkpoint")
    assert not steps_taken and sqnr(logits("finetuned.onnx"), logits(result.model)) > 25


def test_a_search_goes_on_from_where_it_was_stopped(steps_taken):
    result = onnxq.search(*INPUTS, average_bits=4, checkpoint="search.checkpoint")
    assert steps_taken[0] == ("Training", 4) and result.score.loss < result.first_score.loss


def test_a_finished_search_over_both_sides_gives_its_model(steps_taken):
    result = onnxq.search(*INPUTS, bitops="3x3", checkpoint="bitops.checkpoint")
    assert not steps_taken and sqnr(logits("bitops.onnx"), logits(result.model)) > 25


def test_a_run_without_labels_keeps_its_loss(release):
    samples = {"x": np.load("data.npz")["x"]}
    result = onnxq.finetune("model.onnx", samples, weight_bits=2, checkpoint="kl.checkpoint")
    assert result.loss == ("kl" if release.name == "0.1.0" else "kl+mse")


def test_a_state_gives_its_model():
    result = onnxq.finetune("model.onnx", integer=True, from_state="state.npz")
    np.testing.assert_array_equal(logits(result.model), logits("integer.onnx"))
