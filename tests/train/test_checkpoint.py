import json
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxq.errors import InputError
from onnxq.plan.budget import Losses
from onnxq.train.checkpoint import Checkpoint, PhaseProgress, Score, read_checkpoint
from tests.support import normal

IDENTITY = {"model": "m", "data": "d", "--lr": "0.1"}
STATE = {"a/b ü": normal(3, 4), "count": np.array(7), "values": np.arange(5, dtype=np.int8)}
BEST = {name: np.array(values + values) for name, values in STATE.items()}
AT = PhaseProgress(
    7, STATE, (0.5, 0.1), (Score(float("inf")), Score(0.2, 90.0)), BEST, Score(0.2, 90.0), (3, 6)
)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("checkpoint") / "run.ckpt"
    save(Checkpoint(path, IDENTITY), "Training", AT)
    return path


def save(checkpoint, phase, at):
    checkpoint.keep(phase, at)
    checkpoint.flush()


def opened(path):
    return Checkpoint.holding(path, read_checkpoint(path)[0])


def assert_reads_back(path):
    got = opened(path).progress("Training", STATE, 10, None)
    assert (got.step, got.losses, got.scores, got.best_score) == (
        7,
        AT.losses,
        AT.scores,
        AT.best_score,
    )
    for found, wanted in ((got.state, STATE), (got.best, BEST)):
        assert list(found) == list(wanted)
        for name, values in wanted.items():
            np.testing.assert_array_equal(found[name], values, strict=True)


def rewritten(saved, path, change):
    with zipfile.ZipFile(saved) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))
    return path


def test_a_position_reads_back(saved):
    assert_reads_back(saved)


def test_an_earlier_phase_is_kept_when_a_later_one_is_saved(saved, tmp_path):
    checkpoint = opened(rewritten(saved, tmp_path / "c", lambda _, data: data))
    assert checkpoint.progress("Later", STATE, 10, None).step == 0
    save(checkpoint, "Later", PhaseProgress(1, BEST, (1.0,)))
    assert_reads_back(tmp_path / "c")


def test_a_value_is_made_once_and_comes_back_in_its_type(tmp_path):
    first = Checkpoint(tmp_path / "c", IDENTITY)
    first.kept("losses", Losses, lambda: Losses({"a": {2: np.float32(0.5)}}, {}, {"a": "If"}))
    first.flush()
    assert opened(tmp_path / "c").kept("losses", Losses, pytest.fail).weights == {"a": {2: 0.5}}
    with pytest.raises(InputError, match="is damaged"):
        opened(tmp_path / "c").stored("losses", Score)


def test_a_state_that_is_also_the_best_is_stored_once(tmp_path):
    save(Checkpoint(tmp_path / "c"), "Training", replace(AT, best=STATE))
    assert len(read_checkpoint(tmp_path / "c")[1]) == len(STATE)


def test_a_later_version_is_refused(saved, tmp_path):
    path = rewritten(
        saved,
        tmp_path / "c",
        lambda n, data: json.dumps({"version": 4}) if n == "run.json" else data,
    )
    with pytest.raises(InputError, match="has version 4"):
        opened(path)


@pytest.mark.parametrize("like", [normal(4, 3), np.zeros((3, 4), object)])
def test_arrays_of_another_shape_or_type_are_refused(saved, like):
    with pytest.raises(InputError, match="wrong shape or type"):
        opened(saved).progress("Training", STATE | {"a/b ü": like}, 10, None)


def test_a_step_past_the_end_is_refused(saved):
    with pytest.raises(InputError, match="step 7 of 6"):
        opened(saved).progress("Training", STATE, 6, None)


@settings(max_examples=300)
@given(st.integers(0, 10**6), st.integers(0, 255))
def test_a_damaged_file_reads_true_or_is_refused(saved, place, flip):
    """A flip of zero cuts the file short."""
    data = bytearray(saved.read_bytes())
    place %= len(data)
    data[place] ^= flip
    damaged = saved.with_name("damaged")
    damaged.write_bytes(data if flip else data[:place])
    try:
        assert_reads_back(damaged)
    except InputError as error:
        assert "start afresh" in str(error)
