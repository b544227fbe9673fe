import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxq.data.labels import IGNORED, LabelTally

TRUTH = np.arange(400) % 10


def fault(predicted, labels):
    tally = LabelTally()
    for part in np.array_split(np.arange(len(labels)), 3):
        tally.add(predicted[part], labels[part])
    return tally.fault()


def guessing(share, seed=0):
    rng = np.random.default_rng(seed)
    return np.where(rng.random(400) < share, rng.integers(0, 10, 400), TRUTH)


@given(st.floats(0, 0.65), st.integers(0, 99))
def test_a_poor_model_that_is_clearly_over_chance_has_fitting_labels(share, seed):
    assert not fault(guessing(share, seed), TRUTH)


@pytest.mark.parametrize("predicted", [guessing(1), np.full(400, 3), (TRUTH + 1) % 10])
def test_guessing_is_found_out(predicted):
    assert "guessing would get 10.0%" in fault(predicted, TRUTH)


@pytest.mark.parametrize("missing", [4, 8])
def test_a_missing_class_folder_shifts_the_classes_after_it(missing):
    kept = missing != TRUTH
    labels = TRUTH[kept] - (TRUTH[kept] > missing)
    assert f"takes the class {missing} for {missing + 1}" in fault(guessing(0.05)[kept], labels)


def test_a_class_that_the_model_never_finds_is_no_fault():
    assert not fault(np.where(TRUTH == 9, 0, TRUTH), TRUTH)


def test_labels_of_one_class_and_ignored_ones():
    assert not fault(np.full(400, 7), np.where(TRUTH < 2, 7, IGNORED))
    assert fault(np.full(400, 6), np.where(TRUTH < 2, 7, IGNORED))
