from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax

from onnxq.spec.model import Placement
from onnxq.train.fake_quantization import BackwardPass
from tests.support import normal, text_model
from tests.train.tasks import classifier, in_pieces, labelled, qat_trainer, unlabelled

SOFTMAX = {"head": "y = Softmax(z)"}
TWO_OUTPUTS = {"head": "y = Identity(z)\n u = Tanh(c)", "result": "float[N,4] y, float[N,8,4,4] u"}


@pytest.mark.parametrize(
    ("model", "data", "loss"),
    [
        (classifier(), labelled(32), "cross-entropy"),
        (classifier(**SOFTMAX), labelled(32), "cross-entropy"),
        (classifier(batch=4), labelled(32), "cross-entropy"),
        (classifier(**SOFTMAX), unlabelled(32), "kl"),
        (classifier(**TWO_OUTPUTS), unlabelled(32), "kl"),
        (classifier(), unlabelled(32), "mse"),
    ],
)
def test_the_gradient_is_that_of_the_reported_loss(model, data, loss):
    trainer, training, _ = qat_trainer(model, data, weight_bits=2, loss=loss, effort="fast")
    values = replace(trainer.values(trainer.start()), quantizers={})
    smooth = BackwardPass(training, trainer.origin.model.lowered, Placement({}, {}), values)
    batches = in_pieces(training, training.data.take(10), 4)
    # The last piece of a fixed batch is two samples, twice each.
    found = smooth.run(values, batches)
    for name, gradient in found.weights.items():
        step = 3e-3 * gradient / np.linalg.norm(gradient)
        up, down = (
            smooth.run(replace(values, weights=values.weights | {name: moved}), batches).loss
            for moved in (values.weights[name] + step, values.weights[name] - step)
        )
        assert 10 * (up - down) / 2 == pytest.approx(np.vdot(gradient, step), rel=0.03)
    assert len(found.weights) == 3


def test_a_quantizer_passes_gradients_straight_through_and_learns_its_scale():
    text = "net (float[N,6] x) => (float[N,4] y) { [only] y = Gemm<transB=1>(x, w, b) }"
    data = {"x": normal(12, 6), "labels": np.arange(12) % 4}
    trainer, training, _ = qat_trainer(text_model(text, w=normal(4, 6), b=normal(4)), data)
    values = trainer.values(trainer.start())
    ((quantizer, (fitted,)),) = values.quantizers.items()
    qparams = replace(fitted, scale=0.25, zero_point=3, spec=fitted.spec.with_bits(3))
    values = replace(values, quantizers={quantizer: [qparams]})
    found = trainer.backward.run(values, training.objective.batches(training.data))

    x, w = data["x"], values.weights["only"]
    read = np.clip(np.rint(x / 0.25), -3, 4) * 0.25
    errors = softmax(read @ w.T + values.biases["only"], 1) - np.eye(4)[data["labels"]]
    inside = (x >= -0.75) & (x <= 1)
    assert 0.2 < inside.mean() < 0.8
    np.testing.assert_allclose(found.weights["only"], errors.T @ read, atol=1e-4)
    np.testing.assert_allclose(found.biases["only"], errors.sum(0), atol=1e-4)
    assert found.log_scales[0] == pytest.approx(np.sum(errors @ w * (read - x * inside)), 1e-3)
