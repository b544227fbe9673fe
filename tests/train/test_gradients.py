from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax

from onnxq.spec.model import Placement
from onnxq.train.fake_quantization import BackwardPass
from tests.support import normal, text_model
from tests.train.tasks import classifier, fixed_trainer, labelled, unlabelled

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
    trainer, course, _ = fixed_trainer(model, data, weight_bits=2, loss=loss, effort="fast")
    setting = replace(trainer.setting(trainer.start()), quantizers={})
    smooth = BackwardPass(
        trainer.lowered.graph, Placement({}, {}), setting, course.objective, trainer.job.samples
    )
    batches = list(course.objective.batches(course.data.take(10), 4))
    # The last piece of a fixed batch is two samples, twice each.
    slopes = smooth.find(setting, batches)
    for name, gradient in slopes.weights.items():
        step = 3e-3 * gradient / np.linalg.norm(gradient)
        up, down = (
            smooth.find(replace(setting, weights=setting.weights | {name: moved}), batches).loss
            for moved in (setting.weights[name] + step, setting.weights[name] - step)
        )
        assert 10 * (up - down) / 2 == pytest.approx(np.vdot(gradient, step), rel=0.03)
    assert len(slopes.weights) == 3


def test_a_quantizer_passes_gradients_straight_through_and_learns_its_step():
    text = "net (float[N,6] x) => (float[N,4] y) { [only] y = Gemm<transB=1>(x, w, b) }"
    data = {"x": normal(12, 6), "labels": np.arange(12) % 4}
    trainer, course, _ = fixed_trainer(text_model(text, w=normal(4, 6), b=normal(4)), data)
    setting = trainer.setting(trainer.start())
    ((quantizer, blend),) = setting.quantizers.items()
    qparams = replace(blend.lower, scale=0.25, zero_point=3, spec=blend.lower.spec.with_bits(3))
    setting = replace(setting, quantizers={quantizer: replace(blend, lower=qparams)})
    slopes = trainer.finder.find(setting, course.objective.batches(course.data, 12))

    x, w = data["x"], setting.weights["only"]
    read = np.clip(np.rint(x / 0.25), -3, 4) * 0.25
    errors = softmax(read @ w.T + setting.biases["only"], 1) - np.eye(4)[data["labels"]]
    inside = (x >= -0.75) & (x <= 1)
    assert 0.2 < inside.mean() < 0.8
    np.testing.assert_allclose(slopes.weights["only"], errors.T @ read, atol=1e-4)
    np.testing.assert_allclose(slopes.biases["only"], errors.sum(0), atol=1e-4)
    assert slopes.log_steps[quantizer] == pytest.approx(
        np.sum(errors @ w * (read - x * inside)), 1e-3
    )
