import json
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxq.errors import InputError
from onnxq.train.checkpoint import Checkpoint, Position, Score
from tests.support import normal

IDENTITY = {"model": "m", "data": "d", "--lr": "0.1"}
STATE = {"a/b ü": normal(3, 4), "count": np.array(7), "codes": np.arange(5, dtype=np.int8)}
BEST = {name: values + values for name, values in STATE.items()}
AT = Position(7, STATE, (0.5, 0.1), (Score(float("inf")), Score(0.2, 90.0)), BEST, Score(0.2, 90.0))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("checkpoint") / "run.ckpt"
    Checkpoint.open(path, IDENTITY).save("Training", AT)
    return path


def assert_reads_back(path):
    got = Checkpoint.open(path, IDENTITY).position("Training", STATE, 10)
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
    checkpoint = Checkpoint.open(rewritten(saved, tmp_path / "c", lambda _, data: data), IDENTITY)
    checkpoint.position("Training", STATE, 10)
    assert checkpoint.position("Later", STATE, 10) is None
    checkpoint.save("Later", Position(1, BEST, (1.0,)))
    assert_reads_back(tmp_path / "c")


@pytest.mark.parametrize("changed", IDENTITY)
def test_another_run_is_told_what_differs(saved, changed):
    with pytest.raises(InputError, match=f"different {changed}[.]"):
        Checkpoint.open(saved, IDENTITY | {changed: "other"})


def test_a_later_version_is_refused(saved, tmp_path):
    path = rewritten(
        saved,
        tmp_path / "c",
        lambda n, data: json.dumps({"version": 3}) if n == "run.json" else data,
    )
    with pytest.raises(InputError, match="has version 3"):
        Checkpoint.open(path, IDENTITY)


@pytest.mark.parametrize("like", [normal(4, 3), np.zeros((3, 4), object)])
def test_arrays_of_another_shape_or_type_are_refused(saved, like):
    with pytest.raises(InputError, match="wrong shape or type"):
        Checkpoint.open(saved, IDENTITY).position("Training", STATE | {"a/b ü": like}, 10)


def test_a_step_past_the_end_is_refused(saved):
    with pytest.raises(InputError, match="step 7 of 6"):
        Checkpoint.open(saved, IDENTITY).position("Training", STATE, 6)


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
