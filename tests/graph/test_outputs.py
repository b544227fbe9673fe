import numpy as np
import pytest
from scipy.special import log_softmax, softmax

from onnxq.graph.outputs import OutputKind, output_kind, pinned_tensors
from onnxq.graph.read import read_model
from onnxq.prepare import prepare
from tests.support import normal, text_model
from tests.written import convert, noise, weight, wide_share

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


def scored(ending):
    text = f"g (float[N,64] x) => (float[N,64] y) {{ p = MatMul(x, w) {ending} }}"
    return text_model(text, w=weight(64, 64), v=weight(64, 64, seed=1), zero=0.0)


@pytest.mark.parametrize(
    "ending",
    [
        "y = Sign(p)",
        "y = Round(p)",
        "g = Greater(p, zero) y = Cast <to = 1> (g)",
        "s = Sigmoid(p) g = Less(p, zero) y = Where(g, zero, s)",
    ],
)
def test_a_thresholded_output_is_judged_by_the_scores_behind_it(ending):
    model = scored(ending)
    result, _ = convert(model, noise(8, 64))
    assert 30 < result.weakest_part.sqnr_db < 60
    assert wide_share(result.model, model) < 0.1


def test_a_comparison_inside_an_activation_is_no_choice():
    model = scored("g = Greater(p, zero) h = Where(g, p, zero) y = MatMul(h, v)")
    assert not pinned_tensors(prepare(read_model(model)))
