"""Checkpoints from version 3 and states from version 2, as each release wrote them.

They hold their models, so they must give the very same ones with the fit disabled. Their keys are
the names of dataclass fields: if a rename fails these tests, the format needs a migration.
"""

import filecmp
import shutil
from pathlib import Path

import numpy as np
import pytest

import onnxq
from tests.stored.test_stored import FINISHED, MIGRATED, logits, record_in, resumed
from tests.train.tasks import forbid_deciding

RELEASES = sorted({p.parent for p in Path(__file__).parent.glob("*/model.onnx")} - set(MIGRATED))


@pytest.fixture(autouse=True, params=RELEASES, ids=lambda folder: folder.name)
def release(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "stored"))
    forbid_deciding(monkeypatch)
    return request.param


@pytest.mark.parametrize("name", FINISHED)
def test_a_finished_checkpoint_gives_its_very_model_and_stays_as_it_is(name, release):
    result, checkpoint = resumed(name), FINISHED[name][1]["checkpoint"]
    np.testing.assert_array_equal(logits(result.model), logits(name))
    assert result.score.loss == record_in(checkpoint)["entries"]["Training"]["best_score"]["loss"]
    assert filecmp.cmp(checkpoint, release / checkpoint, shallow=False)


def test_a_state_gives_its_very_model():
    result = onnxq.finetune("model.onnx", from_state="state.npz")
    np.testing.assert_array_equal(logits(result.model), logits("integer.onnx"))
    assert not result.notes
