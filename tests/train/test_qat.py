from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxq.backends.onnx.writer import emit
from onnxq.graph.builder import tensor_info
from onnxq.graph.layers import find_layers
from onnxq.job import write
from onnxq.numerics.qparams import as_fixed_point
from onnxq.runtime.session import Session
from onnxq.spec.plan import LayerPlan, PerWeight
from onnxq.spec.plan_file import save_plan
from onnxq.train.fake_quantization import FakeQuantGraph
from tests.random_graphs import random_models
from tests.support import normal, run, text_model
from tests.train.tasks import after_steps, classifier, fixed_trainer, labelled

SCHEMES = [
    {},
    {"weight_bits": 3, "activation_bits": 3},
    {"scales": "pow2"},
    {"target": "int8-symmetric"},
    {"bias_bits": 6, "weight_bits": 4, "quantize_outputs": True},
    {"keep_float": "second"},
]


def simulated(trainer, state, feed, names):
    setting = trainer.setting(state)
    model = FakeQuantGraph(trainer.lowered.graph, trainer.placement, setting)
    numbers = model.feed(setting)
    inputs = [*trainer.job.samples.declared, *(tensor_info(name, np.float32) for name in numbers)]
    return Session(model.builder.finish(inputs, names)).run(feed | numbers)


def assert_within_a_code_per_layer(trainer, state, feed):
    """At every tensor that the emitted model reads from a grid."""
    model = trainer.quantization(state)
    emitted, depth, reaches = emit(model, trainer.job.scheme), 0, {}
    for node in model.lowered.graph.nodes:
        depth += node.name in model.placement.reads
        for tensor in node.outputs:
            if (quantizer := model.placement.quantized.get(tensor.name)) and emitted.makes(
                tensor.name
            ):
                reaches[tensor.name] = model.encodings.activations[quantizer].scale, depth
    if reaches:
        real = Session(emitted.finish(trainer.job.samples.declared, list(reaches))).run(feed)
        trained = simulated(trainer, state, feed, list(reaches))
        for name, (step, layers) in reaches.items():
            codes = np.abs(real[name] - trained[name]) / step
            assert codes.max() <= layers + 0.01 and codes.mean() < 0.2, name
    return len(reaches)


@pytest.mark.parametrize(
    ("activation", "options"),
    [*(("Relu", options) for options in SCHEMES), ("HardSwish", {}), ("HardSigmoid", {})],
)
def test_what_is_trained_is_what_is_written(activation, options, tmp_path):
    trainer, course, _ = fixed_trainer(classifier(activation=activation), labelled(48), **options)
    state, feed = after_steps(trainer, course), {"x": labelled(32, seed=1)["x"]}
    assert assert_within_a_code_per_layer(trainer, state, feed)

    model = trainer.quantization(state)
    write(trainer.job, model, tmp_path / "model.onnx")
    difference = run(tmp_path / "model.onnx", feed)[0] - simulated(trainer, state, feed, ["y"])["y"]
    weights = trainer.setting(state).weights["last"]
    one_code = model.encodings.input_qparams(model.placement, "last").scale * np.abs(weights).sum(1)
    assert (np.abs(difference) <= one_code).all()
    assert np.median(np.abs(difference)) < 0.1 * one_code.min()


@settings(max_examples=8)
@given(random_models(most_steps=4), st.sampled_from([3, 8]))
def test_random_graphs_are_simulated_as_emitted(case, bits):
    data = [feed for seed in range(3) for feed in case.feeds(seed=seed)]
    trainer, course, _ = fixed_trainer(case.model, data, activation_bits=bits, effort="fast")
    assert_within_a_code_per_layer(trainer, after_steps(trainer, course, 1), data[0])


@pytest.mark.parametrize("options", SCHEMES)
def test_the_first_state_is_the_fitted_model(options):
    trainer, _, start = fixed_trainer(classifier(), labelled(48), **options)
    first = trainer.quantization(trainer.start()).encodings
    activations = dict(start.encodings.activations)
    if logits := start.placement.quantized.get("y"):
        activations[logits] = replace(activations[logits], scale=1 / 16)
    assert first.activations == activations
    for name, fitted in start.encodings.layers.items():
        np.testing.assert_array_equal(first.layers[name].quantized, fitted.quantized)
        np.testing.assert_array_equal(first.layers[name].scales, fitted.scales)
        np.testing.assert_allclose(first.layers[name].bias, fitted.bias, atol=1, rtol=1e-3)


def test_weights_biases_and_clip_bounds_all_learn_and_stay_valid():
    trainer, course, start = fixed_trainer(classifier(), labelled(48), lr=0.2, scale_bits=9)
    trained = trainer.quantization(after_steps(trainer, course)).encodings
    assert all(
        trained.activations[quantizer].scale != qparams.scale
        for quantizer, qparams in start.encodings.activations.items()
    )
    for name, layer in find_layers(start.lowered.graph).items():
        new, old = trained.layers[name], start.encodings.layers[name]
        assert (new.quantized != old.quantized).any() and (new.bias != old.bias).any()
        rows = layer.rows(new.quantized).astype(int)
        assert np.abs(rows).max() <= 127
        assert np.abs(rows[..., ::2] + rows[..., 1::2]).max() <= 128
        assert all(as_fixed_point(step)[0] < 2**9 for step in new.scales.tolist())


def test_a_plan_by_channel_and_by_weight_keeps_its_widths(tmp_path):
    mask = normal(8, 8, 3, 3) > 1
    plan = {"first": LayerPlan((2, 6) * 4), "second": LayerPlan(PerWeight(8, 2, mask))}
    save_plan(plan, tmp_path / "plan.json")
    trainer, course, _ = fixed_trainer(classifier(), labelled(48), 0.2, plan=tmp_path / "plan.json")
    state = after_steps(trainer, course)
    first, second = (trainer.quantization(state).encodings.layers[n].quantized for n in plan)
    assert [len(np.unique(channel)) <= 4 for channel in first] == [True, False] * 4
    assert all(len(np.unique(codes[~high])) <= 4 for codes, high in zip(second, mask, strict=True))
    assert assert_within_a_code_per_layer(trainer, state, {"x": labelled(8)["x"]})


def test_weight_decay_shrinks_the_weights_by_its_rate():
    norms = []
    for decay in (0.0, 1.0):
        trainer, course, _ = fixed_trainer(classifier(), labelled(48), 0.05, decay)
        norms.append(
            np.linalg.norm(trainer.setting(after_steps(trainer, course, 1)).weights["last"])
        )
    assert norms[1] / norms[0] == pytest.approx(np.exp(-0.05), abs=2e-3)


def test_a_step_leaves_its_state_alone():
    trainer, course, _ = fixed_trainer(classifier(), labelled(48))
    state = after_steps(trainer, course, 1)
    kept = {name: values.copy() for name, values in state.items()}
    new, _ = trainer.step(state, course.objective.batches(course.data, 16), 1.0)
    for name, values in kept.items():
        np.testing.assert_array_equal(state[name], values)
        assert (new[name].dtype, new[name].shape) == (values.dtype, values.shape)


def test_a_bias_that_rounds_to_zero_and_is_not_stored_still_trains():
    text = "net (float[N,3,6] x) => (float[N,3,4] y) { [only] p = MatMul(x, w)\n y = Add(p, b) }"
    model = text_model(text, w=normal(6, 4), b=normal(4))
    trainer, course, _ = fixed_trainer(model, {"x": normal(12, 3, 6)}, weight_bits=2)
    learner, state = trainer.learners["only"], trainer.start()
    rows = learner.form.layer.rows(trainer.setting(state).weights["only"])
    state["offset only"] = rows @ learner.scale.centre
    assert trainer.quantization(state).encodings.layers["only"].bias is None
    new, _ = trainer.step(state, course.objective.batches(course.data, 12), 1.0)
    assert (new["offset only"] != state["offset only"]).all()
