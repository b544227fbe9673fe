import numpy as np
import onnx
import pytest
from scipy.special import softmax

from onnxq.pipeline import build
from onnxq.plan.budget import Budget
from onnxq.spec import WIDTHS
from onnxq.spec.plan import LayerPlan
from onnxq.train.fractional import AnnealingTrainer, FractionalTrainer, qparams_by_width
from onnxq.train.qat import QatTrainer, starting_point
from onnxq.train.widths import SearchSpace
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
    x = normal(16, 24, seed=1, std=1.5)

    def fitted(*bits):
        model = trainer.refitted(state, {"only": LayerPlan(*bits)}, trainer.run.job.samples)
        own = model.encodings.layers["only"]
        scale = model.encodings.input_qparams(model.placement, "only").scale
        assert np.abs(own.quantized + 0.5).max() < 2 ** (bits[0] - 1)
        return np.c_[own.quantized, own.bias * scale] * own.scales[:, None]

    def inputs(bits):
        qparams = trainer.input_at(state, "only", bits)
        levels = np.clip(np.rint(x / qparams.scale) + qparams.zero_point, 0, 2**bits - 1)
        return (levels - qparams.zero_point) * qparams.scale

    read, used = 0.4 * inputs(4) + 0.6 * inputs(5), 0.75 * fitted(2, 4) + 0.25 * fitted(3, 5)
    expected = read @ used[:, :-1].T + used[:, -1]
    np.testing.assert_allclose(run(tmp_path / "f.onnx", {"x": x})[0], expected, atol=1e-4)


def test_an_inputs_noise_is_its_effect_on_each_samples_loss(one_layer):
    trainer, training = one_layer
    values = trainer.values(trainer.start())
    (batch,) = training.objective.batches(training.data.take(16))
    ((quantizer, noise),) = trainer.backward.run(values, [batch]).noises.items()
    (qparams,), weight, x = values.quantizers[quantizer], values.weights["only"], batch.feed["x"]
    read = qparams.dequantize(qparams.quantize(x))
    slopes = softmax(read @ weight.T + values.biases["only"], 1) - np.eye(4)[batch.labels]
    effects = (slopes @ weight * (read - x)).sum(1)
    assert noise == pytest.approx(np.square(effects).sum(), rel=1e-3)


def test_a_refit_at_8_bits_is_the_model_that_trained_in_float():
    trainer, training = searcher(classifier(), labelled(48))
    state = after_steps(trainer, training, 12) | {"widths": np.full(6, 8.0)}
    plan = dict.fromkeys(trainer.space.plan, LayerPlan(8, 8))
    model = trainer.refitted(state, plan, training.job.samples)
    loss = trainer.backward.run(
        trainer.values(state), training.objective.batches(training.job.judging)
    )
    assert training.score(model).loss == pytest.approx(loss.loss, abs=0.03)
    assert loss.loss < 0.7 * training.score(trainer.origin.model).loss


@pytest.mark.parametrize("widths", [[3] * 6, [2, 8, 7, 8, 5, 2]])
def test_whole_widths_round_the_weights_that_trained(widths):
    trainer, training = searcher(classifier(), labelled(48))
    state = after_steps(trainer, training)
    plan = {n: LayerPlan(*widths[2 * at : 2 * at + 2]) for at, n in enumerate(trainer.space.plan)}
    fixed = QatTrainer(training, trainer.at_whole_widths(state, plan), 0)
    before, after = trainer.values(state), fixed.values(fixed.start())
    encodings = fixed.model_of(fixed.start()).encodings
    for name, entry in plan.items():
        read = encodings.input_qparams(fixed.origin.model.placement, name)
        assert read.spec.bits == entry.input_bits
        own, half = encodings.layers[name], 2 ** (entry.weight_bits - 1)
        assert np.abs(own.quantized + 0.5).max() < half
        errors = np.abs(after.weights[name] - before.weights[name])
        assert (errors[np.abs(own.quantized + 0.5) < half - 1] <= 0.51 * own.scales.max()).all()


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
