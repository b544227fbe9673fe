import numpy as np
import onnx
import pytest

from onnxq.pipeline import build
from onnxq.plan.budget import Budget
from onnxq.spec import WIDTHS
from onnxq.spec.plan import LayerPlan
from onnxq.train.fractional import (
    AnnealingTrainer,
    FractionalTrainer,
    SearchSpace,
    qparams_by_width,
)
from onnxq.train.qat import QatTrainer, starting_point
from tests.support import normal, run, text_model
from tests.train.tasks import after_steps, classifier, labelled, started

SIDES = ("weight_bits", "input_bits")


def searcher(model, data):
    """Every width is searched, from 3 bits, with no limit on the cost."""
    job, training, _ = started(model, data, effort="fast")
    plan = dict.fromkeys(job.choices.plan, LayerPlan(3, 3))
    start = build(job, plan)
    base = QatTrainer(training, starting_point(training, start), 0.01)
    budget = Budget("bitops", 10**9, dict.fromkeys(plan, 1), WIDTHS, WIDTHS)
    space = SearchSpace(tuple((name, side) for name in plan for side in SIDES), plan, budget)
    by_width = qparams_by_width(base, space, start.fisher)
    return FractionalTrainer(training, base.origin, base.lr, space, by_width, 13), training


@pytest.fixture(scope="module")
def one_layer():
    text = "net (float[N,24] x) => (float[N,4] y) { [only] y = Gemm<transB=1>(x, w, b) }"
    data = {"x": normal(64, 24), "labels": np.arange(64) % 4}
    return searcher(text_model(text, w=normal(4, 24), b=normal(4)), data)


def test_the_saved_model_is_the_interpolation_formula(one_layer, tmp_path):
    trainer, _ = one_layer
    state = trainer.start() | {"widths": np.array([2.25, 4.6])}
    trainer.save(state, tmp_path / "f.onnx")
    onnx.checker.check_model(tmp_path / "f.onnx", full_check=True)
    x, latent = normal(16, 24, seed=1, std=1.5), state["latent only"][0]

    def weights(bits):
        scales, half = trainer.layer_at("only", bits).qparams.scales[0], 2 ** (bits - 1)
        return np.clip(np.rint(latent / scales), -half, half - 1) * scales

    def inputs(bits):
        qparams = trainer.input_at(state, "only", bits)
        levels = np.clip(np.rint(x / qparams.scale) + qparams.zero_point, 0, 2**bits - 1)
        return (levels - qparams.zero_point) * qparams.scale

    mean = trainer.layers["only"].stats.input_mean.reshape(-1)
    read, used = 0.4 * inputs(4) + 0.6 * inputs(5), 0.75 * weights(2) + 0.25 * weights(3)
    expected = (read - mean) @ used.T + state["offset only"].reshape(-1)
    np.testing.assert_allclose(run(tmp_path / "f.onnx", {"x": x})[0], expected, atol=1e-4)


def test_the_widths_gradient_is_that_of_the_loss(one_layer):
    trainer, training = one_layer
    batches = list(training.objective.batches(training.data))

    def stepped(widths):
        return trainer.step(trainer.start() | {"widths": widths}, batches, 1.0)

    widths = np.array([2.5, 3.5])
    gradient = stepped(widths)[0]["mean widths"] / (1 - 0.9) / len(training.data)
    differences = [
        (stepped(widths + h)[1] - stepped(widths - h)[1]) / 0.04 for h in 0.02 * np.eye(2)
    ]
    np.testing.assert_allclose(gradient, differences, rtol=0.02)


@pytest.mark.parametrize("widths", [[3] * 6, [2, 8, 7, 8, 5, 2], [6, 4, 2, 5, 4, 8]])
def test_whole_widths_go_on_from_the_same_model(widths):
    trainer, training = searcher(classifier(), labelled(48))
    state = after_steps(trainer, training) | {"widths": np.array(widths, float)}
    plan = {n: LayerPlan(*widths[2 * at : 2 * at + 2]) for at, n in enumerate(trainer.space.plan)}
    fixed = QatTrainer(training, trainer.at_whole_widths(state, plan), 0)
    before, after = trainer.values(state), fixed.values(fixed.start())
    encodings = fixed.model_of(fixed.start()).encodings
    for name, entry in plan.items():
        qparams, blend = (
            encodings.input_qparams(fixed.origin.model.placement, name),
            before.quantizers[trainer.inputs[name]],
        )
        assert qparams.spec.bits == entry.input_bits
        # At 8 bits, a layer reads the quantizer that its input shares with other readers.
        assert qparams == blend[0] or qparams.spec.bits == 8
        np.testing.assert_allclose(after.weights[name], before.weights[name], atol=1e-6)
        rounding = qparams.scale * encodings.layers[name].scales / 2
        assert (np.abs(after.biases[name] - before.biases[name]) <= rounding + 1e-6).all()
        assert np.abs(encodings.layers[name].quantized + 0.5).max() < 2 ** (entry.weight_bits - 1)


def test_widths_by_channel_take_each_channel_from_its_own_width(one_layer):
    trainer, _ = one_layer

    def weights(bits):
        origin = trainer.at_whole_widths(trainer.start(), {"only": LayerPlan(bits, 3)})
        fixed = QatTrainer(trainer.run, origin, 0)
        return fixed.values(fixed.start()).weights["only"]

    expected = np.concatenate([weights(3)[:1], weights(4)[1:]])
    np.testing.assert_allclose(weights((3, 4, 4, 4)), expected, rtol=2e-3)


def test_widths_anneal_evenly_to_whole_ones(one_layer):
    trainer, training = one_layer
    found = trainer.start() | {"widths": np.array([2.5, 4.25])}
    annealer = AnnealingTrainer(trainer, found, np.array([3.0, 4.0]), 4)
    assert after_steps(annealer, training, 2)["widths"].tolist() == [2.75, 4.125]
    assert after_steps(annealer, training, 4)["widths"].tolist() == [3, 4]
