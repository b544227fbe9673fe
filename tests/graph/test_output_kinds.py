import numpy as np
import pytest
from scipy.special import log_softmax, softmax

from onnxq.graph.outputs import OutputKind, output_kind
from tests.support import normal

LOGITS = normal(3, 4, std=2)
P = softmax(LOGITS, axis=1)


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (LOGITS, OutputKind.LOGITS),
        (log_softmax(LOGITS, axis=1), OutputKind.LOGITS),
        (P, OutputKind.PROBABILITIES),
        (softmax(normal(2, 5, 4), axis=2), OutputKind.PROBABILITIES),
        (normal(2, 5, 4), OutputKind.OTHER),
        (normal(3, 1), OutputKind.OTHER),
        (LOGITS / np.linalg.norm(LOGITS, axis=1, keepdims=True), OutputKind.OTHER),
        (1 / (1 + np.exp(LOGITS)), OutputKind.OTHER),
        (LOGITS * 300, OutputKind.OTHER),
        (np.eye(3, dtype=np.int64), OutputKind.OTHER),
    ],
)
def test_output_kind(values, kind):
    assert output_kind(values) is kind


@pytest.mark.parametrize("size", [1, 2, 32])
def test_outputs_that_move_together_are_no_logits_however_they_are_batched(size):
    shared, own = normal(32, 1), normal(32, 4, seed=1)
    assert output_kind(*np.split(shared + 0.05 * own, 32 // size)) is OutputKind.OTHER
    assert output_kind(*np.split(shared + own - 11, 32 // size)) is OutputKind.LOGITS


def test_one_odd_row_does_not_decide():
    assert output_kind(np.float32([[0.2, 0.3]]), np.float32([[-3, 4]])) is OutputKind.LOGITS


def test_the_number_of_classes_is_fixed():
    assert output_kind(normal(4, 4), normal(3, 3)) is OutputKind.OTHER
