import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from scipy.stats import entropy

from onnxq.data import Batch, Dataset
from onnxq.errors import InputError
from onnxq.graph.outputs import OutputSpec
from onnxq.verify.fidelity import Classes, as_array, fidelity_of, real_rows, with_classes
from onnxq.verify.metrics import Compared
from onnxq.verify.scorer import Scorer
from tests.support import normal, sqnr


def tally(expected, got, labels=None, size=1000):
    classes = expected.ndim == 2 and expected.shape[1] > 1
    specs = {"y": OutputSpec(axes=(-1,), may_be_classes=classes)}
    batches = [
        Compared(
            len(expected[rows]),
            {"y": expected[rows]},
            {"y": got[rows]},
            None if labels is None else labels[rows],
        )
        for rows in (slice(start, start + size) for start in range(0, len(expected), size))
    ]
    return fidelity_of(with_classes(batches, specs, Dataset("", [], np.zeros((1, 2)))), specs)


def apply_metric(metric, outputs):
    return fidelity_of([Compared(1, batch, batch) for batch in outputs], {}, Scorer(metric)).metric


@given(st.integers(1, 40), st.booleans())
def test_figures_are_those_of_the_whole_data_at_any_batch_size(size, probabilities):
    before = normal(40, 5)
    after = before + normal(40, 5, seed=1, std=0.5)
    labels = np.arange(40) % 5
    kl = entropy(softmax(before, 1), softmax(after, 1), axis=1).mean()
    expected, got = (softmax(x, 1) if probabilities else x for x in (before, after))
    found = tally(expected, got, labels, size)
    assert found.samples == 40
    assert found.sqnr_db == pytest.approx(sqnr(expected, got))
    assert found.kl == pytest.approx(kl, rel=1e-4)
    assert found.agreement == pytest.approx(100 * np.mean(before.argmax(1) == after.argmax(1)))
    assert found.top1 == pytest.approx(100 * np.mean(after.argmax(1) == labels))
    assert found.float_top1 == pytest.approx(100 * np.mean(before.argmax(1) == labels))


def test_equal_outputs_and_broken_ones_give_finite_figures():
    values = normal(4, 3)
    assert tally(values, values).sqnr_db == 200
    broken = tally(values, np.full_like(values, np.nan))
    assert broken.sqnr_db == -200
    assert broken.kl == 1e9


def test_a_mask_is_neither_signal_nor_noise():
    expected, got = np.float32([[10, 0, -np.inf]]), np.float32([[9, 0, -1e9]])
    assert tally(expected, got).sqnr_db == pytest.approx(20)


def test_class_numbers_are_compared_for_equality():
    found = tally(np.array([0, 1, 2, 3]), np.array([0, 1, 2, 0]), np.array([0, 1, 0, 3]))
    assert (found.outputs[0].equal, found.agreement, found.float_top1, found.top1) == (
        75,
        75,
        75,
        50,
    )
    assert found.sqnr_db is None


def test_an_output_of_another_shape_is_counted_and_not_scored():
    found = tally(normal(4, 3), normal(4, 2))
    assert (found.outputs[0].reshaped, found.sqnr_db, found.agreement) == (100, None, None)


def test_labels_per_pixel_find_the_class_axis():
    assert Classes.of(normal(2, 5, 4, 3), np.zeros((2, 4, 3), int)).axis == 1
    assert Classes.of(normal(2, 5, 4, 3), None) is None
    assert Classes.of(normal(2, 1), None) is None


def test_labels_that_do_not_fit_are_refused():
    with pytest.raises(InputError, match="3 labels do not fit"):
        Classes(1).hits(normal(4, 5), np.zeros(3, int))


def test_maps_sequences_and_padding():
    assert as_array([{1: 0.25, 0: 0.75}, {0: 0.5, 1: 0.5}]).tolist() == [[0.75, 0.25], [0.5, 0.5]]
    assert as_array([np.ones((2, 2)), np.zeros(1)]).tolist() == [1, 1, 1, 1, 0]
    assert real_rows(np.arange(4), Batch({}, None, 3, padding=1)).tolist() == [0, 1, 2]


def test_a_metric_gets_a_list_where_sizes_differ():
    batches = [{"a": np.ones((1, n)), "b": np.ones((1, 2))} for n in (2, 3)]

    def metric(outputs, labels):
        assert labels is None
        assert outputs["b"].shape == (2, 2)
        return np.float32(sum(part.size for part in outputs["a"]))

    assert apply_metric(metric, batches) == 5


@pytest.mark.parametrize("answer", [None, float("nan"), "good", np.ones(3)])
def test_a_metric_must_give_one_number(answer):
    with pytest.raises(InputError, match="one finite number"):
        apply_metric(lambda outputs, labels: answer, [{"y": np.ones(2)}])
