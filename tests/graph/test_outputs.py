import numpy as np
import pytest
from scipy.special import log_softmax, softmax

from onnxq.graph.outputs import are_logits, are_probabilities, pinned_tensors
from onnxq.graph.read import read_model
from onnxq.prepare import prepare
from tests.support import normal, text_model
from tests.written import convert, noise, weight, wide_share

LOGITS = normal(3, 4, std=2)
P = softmax(LOGITS, axis=1)


def test_probabilities_sum_to_one_along_the_last_axis():
    assert are_probabilities(P) and are_probabilities(softmax(normal(2, 5, 4), axis=2))
    assert not any(map(are_probabilities, [LOGITS, P.T, P[:0], np.ones((3, 1))]))


def test_logits_are_told_from_embeddings_scores_and_measurements():
    assert are_logits(LOGITS) and are_logits(log_softmax(LOGITS, axis=1))
    embeddings = LOGITS / np.linalg.norm(LOGITS, axis=1, keepdims=True)
    assert not any(map(are_logits, [embeddings, 1 / (1 + np.exp(LOGITS)), LOGITS * 300]))


def test_outputs_that_move_together_are_no_logits():
    shared, own = normal(32, 1), normal(32, 4, seed=1)
    assert not are_logits(shared + 0.05 * own)
    assert are_logits(shared + own - 11)


def test_one_odd_row_does_not_decide():
    assert are_logits(np.float32([[0.2, 0.3], [-3, 4]]))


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
