"""Adam in the eigenbases of the gradients, and the rates of single layers."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxq.train.eigenbasis import Eigenbases
from tests.support import normal, text_model
from tests.train.tasks import after_steps, classifier, labelled, qat_trainer, unlabelled


@given(st.integers(1, 6), st.integers(1, 6), st.integers(0, 99))
def test_a_steady_gradient_comes_to_lie_on_its_singular_values(channels, columns, seed):
    gradient = normal(1, channels, columns, seed=seed)
    bases = Eigenbases.of("w", gradient)
    state = bases.start() | {"mean w": gradient, "square w": gradient**2}
    for count in range(1, 10):
        state["count"] = np.array(count)
        turned = bases.entered(state, gradient)
    singular = np.linalg.svd(gradient[0], compute_uv=False)
    largest = np.sort(np.abs(turned).ravel())[::-1][: len(singular)]
    np.testing.assert_allclose(largest, singular, atol=1e-2)
    np.testing.assert_allclose(bases.left(state, turned), gradient, atol=1e-5)
    np.testing.assert_allclose(state["mean w"], turned, atol=1e-5)
    assert state["square w"].sum() == pytest.approx(np.square(gradient).sum(), rel=1e-4)


def test_correlated_inputs_are_learned_further_than_by_plain_adam():
    turn = np.linalg.qr(normal(16, 16))[0]
    sizes = np.geomspace(1, 0.02, 16, dtype=np.float32)
    x, weights = normal(512, 16) * sizes @ turn, normal(16, 8)
    targets = x @ (weights + 0.5 * normal(16, 8, seed=1))
    model = text_model("g (float[N,16] x) => (float[N,8] y) { y = Gemm(x, w) }", w=weights)
    trainer, training, _ = qat_trainer(model, {"x": x, "labels": targets}, lr=0.012)
    plain = replace(trainer, run=replace(training, method=1))
    ours, theirs = (
        training.score(each.model_of(after_steps(each, training, 150))).loss
        for each in (trainer, plain)
    )
    assert ours < 0.7 * theirs


def test_only_fine_weights_that_learn_labels_take_long_steps():
    factors = qat_trainer(classifier(), labelled(32))[0].weight_lr_factors
    assert 1 < factors["first"] < factors["second"] < factors["last"]
    assert not qat_trainer(classifier(), labelled(32), weight_bits=4)[0].bases
    assert not qat_trainer(classifier(), unlabelled(32))[0].bases
