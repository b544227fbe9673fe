import numpy as np
import onnx
import pytest

from onnxq.graph.save import save_model
from onnxq.job import build
from onnxq.plan.budget import Budget
from onnxq.spec import WIDTHS
from onnxq.spec.plan import LayerPlan
from onnxq.train.fractional import AnnealingTrainer, FractionalTrainer
from onnxq.train.ladders import Ladders, Rungs
from onnxq.train.parameters import Rates
from onnxq.train.qat import QatTrainer
from onnxq.train.widths import SearchedWidth, SearchSpace
from tests.support import normal, run, text_model
from tests.train.tasks import after_steps, classifier, labelled, started

SIDES = ("weight_bits", "input_bits")


def searcher(model, data):
    """Every width is searched, from 3 bits, with no limit on the cost."""
    conversion, course, _ = started(model, data, effort="fast")
    job, plan = conversion.job, dict.fromkeys(conversion.choices.plan, LayerPlan(3, 3))
    start = build(job, plan)
    base = QatTrainer.of(job, start, course.objective, Rates(0.01, 0.9, 0))
    budget = Budget("bitops", 10**9, dict.fromkeys(plan, 1), WIDTHS, WIDTHS)
    dials = SearchSpace(
        tuple(SearchedWidth(name, side) for name in plan for side in SIDES), plan, budget
    )
    return FractionalTrainer(
        Ladders.of(base, Rungs.of(base, dials, start.fisher)), dials, 13
    ), course


@pytest.fixture(scope="module")
def one_layer():
    text = "net (float[N,24] x) => (float[N,4] y) { [only] y = Gemm<transB=1>(x, w, b) }"
    data = {"x": normal(64, 24), "labels": np.arange(64) % 4}
    return searcher(text_model(text, w=normal(4, 24), b=normal(4)), data)


def test_the_saved_model_is_the_interpolation_formula(one_layer, tmp_path):
    trainer, _ = one_layer
    state = trainer.start() | {"widths": np.array([2.25, 4.6])}
    save_model(trainer.as_it_stands(state), trainer.ladders.base.job.original, tmp_path / "f.onnx")
    onnx.checker.check_model(tmp_path / "f.onnx", full_check=True)
    x, latent = normal(16, 24, seed=1, std=1.5), state["latent only"][0]

    def weights(bits):
        steps, half = trainer.ladders.weights("only", bits)[1].scales[0], 2 ** (bits - 1)
        return np.clip(np.rint(latent / steps), -half, half - 1) * steps

    def inputs(bits):
        qparams = trainer.ladders.qparams("only", bits)
        codes = np.clip(np.rint(x / qparams.scale) + qparams.zero_point, 0, 2**bits - 1)
        return (codes - qparams.zero_point) * qparams.scale

    centre = trainer.ladders.base.learners["only"].scale.centre.reshape(-1)
    read, used = 0.4 * inputs(4) + 0.6 * inputs(5), 0.75 * weights(2) + 0.25 * weights(3)
    expected = (read - centre) @ used.T + state["offset only"].reshape(-1)
    np.testing.assert_allclose(run(tmp_path / "f.onnx", {"x": x})[0], expected, atol=1e-4)


def test_the_widths_gradient_is_that_of_the_loss(one_layer):
    trainer, course = one_layer
    batches = list(course.objective.batches(course.data, 32))

    def stepped(widths):
        return trainer.step(trainer.start() | {"widths": widths}, batches, 1.0)

    widths = np.array([2.5, 3.5])
    gradient = stepped(widths)[0]["mean widths"] / (1 - 0.9) / len(course.data)
    differences = [
        (stepped(widths + h)[1] - stepped(widths - h)[1]) / 0.04 for h in 0.02 * np.eye(2)
    ]
    np.testing.assert_allclose(gradient, differences, rtol=0.02)


@pytest.mark.parametrize("widths", [[3] * 6, [2, 8, 7, 8, 5, 2], [6, 4, 2, 5, 4, 8]])
def test_whole_widths_go_on_from_the_same_model(widths):
    trainer, course = searcher(classifier(), labelled(48))
    state = after_steps(trainer, course) | {"widths": np.array(widths, float)}
    plan = {n: LayerPlan(*widths[2 * at : 2 * at + 2]) for at, n in enumerate(trainer.dials.plan)}
    fixed = trainer.at_whole_widths(state, plan)
    before, after = trainer.setting(state)[0], fixed.setting(fixed.start())
    encodings = fixed.quantization(fixed.start()).encodings
    for name, entry in plan.items():
        qparams, blend = (
            encodings.input_qparams(fixed.placement, name),
            before.quantizers[trainer.ladders.inputs[name]],
        )
        assert qparams.spec.bits == entry.input_bits
        # At 8 bits, a layer reads the grid that its input shares with other readers.
        assert qparams == blend.lower or qparams.spec.bits == 8
        np.testing.assert_allclose(after.weights[name], before.weights[name], atol=1e-6)
        rounding = qparams.scale * encodings.layers[name].scales / 2
        assert (np.abs(after.biases[name] - before.biases[name]) <= rounding + 1e-6).all()
        assert np.abs(encodings.layers[name].quantized + 0.5).max() < 2 ** (entry.weight_bits - 1)


def test_widths_by_channel_take_each_channel_from_its_own_width(one_layer):
    trainer, _ = one_layer

    def weights(bits):
        fixed = trainer.at_whole_widths(trainer.start(), {"only": LayerPlan(bits, 3)})
        return fixed.setting(fixed.start()).weights["only"]

    expected = np.concatenate([weights(3)[:1], weights(4)[1:]])
    np.testing.assert_allclose(weights((3, 4, 4, 4)), expected, rtol=2e-3)


def test_widths_glide_evenly_to_whole_ones(one_layer):
    trainer, course = one_layer
    found = trainer.start() | {"widths": np.array([2.5, 4.25])}
    glider = AnnealingTrainer(trainer, found, np.array([3.0, 4.0]), 4)
    assert after_steps(glider, course, 2)["widths"].tolist() == [2.75, 4.125]
    assert after_steps(glider, course, 4)["widths"].tolist() == [3, 4]
