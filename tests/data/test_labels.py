import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit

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


def tally_of(predicted, labels, log_probabilities=None):
    tally = LabelTally()
    tally.add(predicted, labels, log_probabilities)
    return tally


@pytest.mark.parametrize("knows", [True, False])
def test_a_weak_model_of_a_rare_class_fits_its_labels_only_if_it_ranks_them(knows):
    rng = np.random.default_rng(0)
    rare = expit(rng.normal(-3.3, 1, 3000))
    labels = (rng.random(3000) < (rare if knows else rare.mean())).astype(int)
    scores = np.log(np.stack([1 - rare, rare], 1))
    tally = tally_of(scores.argmax(1), labels, scores)
    assert bool(tally.fault()) != knows and "a model that guesses" in tally.top1_fault()


def test_a_class_under_the_label_of_another_is_found():
    merged = tally_of(guessing(0.05), np.where(TRUTH == 9, 0, TRUTH))
    assert "the class 9 have the label 0" in merged.merged_classes() and not merged.top1_fault()


@pytest.mark.parametrize(
    ("predicted", "labels"),
    [
        (guessing(0.05)[TRUTH != 9], TRUTH[TRUTH != 9]),  # a class is just absent
        (np.where(np.arange(400) % 20 == 0, 900, 100 * TRUTH + 1), 100 * TRUTH + 1),  # ten of many
        (np.where(TRUTH == 0, 9, guessing(0.5) % 9), TRUTH % 9),  # drifted data
    ],
)
def test_labels_may_leave_out_classes(predicted, labels):
    assert not tally_of(predicted, labels).merged_classes()


def test_a_few_labels_that_are_all_missed_cannot_judge_top1():
    assert tally_of(TRUTH[:7], TRUTH[1:8]).top1_fault()
    assert not tally_of(TRUTH[:7], TRUTH[:7]).top1_fault()
