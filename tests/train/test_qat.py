from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onnxq
from onnxq.backends.onnx.writer import emit
from onnxq.graph.layers import find_layers
from onnxq.numerics.qparams import as_fixed_point
from onnxq.runtime.session import Session
from onnxq.spec.plan import LayerPlan, PerWeight, save_plan
from onnxq.train.fake_quantization import FakeQuantGraph
from onnxq.train.qat import measure_lr
from tests.random_graphs import STEPS, random_models, softmax
from tests.support import normal, run, text_model
from tests.train.tasks import after_steps, classifier, labelled, qat_trainer, unlabelled

SCHEMES = [
    {},
    {"weight_bits": 3, "activation_bits": 3},
    {"scales": "pow2"},
    {"target": "int8-symmetric"},
    {"bias_bits": 6, "weight_bits": 4, "quantize_outputs": True},
    {"keep_float": "second"},
]


def fake_quantized(trainer, state, feed, names):
    values, declared = trainer.values(state), trainer.run.job.samples.declared
    model = FakeQuantGraph(
        trainer.origin.model.lowered.graph, trainer.origin.model.placement, values, declared
    )
    return Session(model.builder.finish(model.inputs, names)).run(feed | model.feed(values))


def assert_within_a_level_per_layer(trainer, state, feed):
    """At every tensor that the emitted model holds as quantized values."""
    model = trainer.model_of(state)
    emitted, depth, reaches = emit(model, trainer.run.job.scheme), 0, {}
    for node in model.lowered.graph.nodes:
        depth += node.name in model.placement.reads
        for tensor in node.outputs:
            if (quantizer := model.placement.quantized.get(tensor.name)) and emitted.makes(
                tensor.name
            ):
                reaches[tensor.name] = model.encodings.activations[quantizer].scale, depth
    if reaches:
        real = Session(emitted.finish(trainer.run.job.samples.declared, list(reaches))).run(feed)
        trained = fake_quantized(trainer, state, feed, list(reaches))
        for name, (scale, layers) in reaches.items():
            levels = np.abs(real[name] - trained[name]) / scale
            assert levels.max() <= layers + 0.01 and levels.mean() < 0.2, name
    return len(reaches)


@pytest.mark.parametrize(
    ("activation", "options"),
    [*(("Relu", options) for options in SCHEMES), ("HardSwish", {}), ("HardSigmoid", {})],
)
def test_what_is_trained_is_what_is_written(activation, options, tmp_path):
    trainer, training, _ = qat_trainer(classifier(activation=activation), labelled(48), **options)
    state, feed = after_steps(trainer, training), {"x": labelled(32, seed=1)["x"]}
    assert assert_within_a_level_per_layer(trainer, state, feed)

    model = trainer.model_of(state)
    trainer.run.job.written(model, tmp_path / "model.onnx")
    difference = (
        run(tmp_path / "model.onnx", feed)[0] - fake_quantized(trainer, state, feed, ["y"])["y"]
    )
    weights = trainer.values(state).weights["last"]
    one_level = model.encodings.input_qparams(model.placement, "last").scale * np.abs(weights).sum(
        1
    )
    assert (np.abs(difference) <= one_level).all()
    assert np.median(np.abs(difference)) < 0.1 * one_level.min()


# onnxruntime's fused QLinearSoftmax is a level off where its output's scale is coarse.
@settings(max_examples=8)
@given(
    random_models([step for step in STEPS if step is not softmax], most_steps=4),
    st.sampled_from([3, 8]),
)
def test_random_graphs_are_fake_quantized_as_emitted(case, bits):
    data = [feed for seed in range(3) for feed in case.feeds(seed=seed)]
    trainer, training, _ = qat_trainer(case.model, data, activation_bits=bits, effort="fast")
    assert_within_a_level_per_layer(trainer, after_steps(trainer, training, 1), data[0])


@pytest.mark.parametrize("options", SCHEMES)
def test_the_first_state_is_the_fitted_model(options):
    trainer, _, start = qat_trainer(classifier(), labelled(48), **options)
    first = trainer.model_of(trainer.start()).encodings
    activations = dict(start.encodings.activations)
    if logits := start.placement.quantized.get("y"):
        activations[logits] = replace(activations[logits], scale=1 / 16)
    assert first.activations == activations
    for name, fitted in start.encodings.layers.items():
        np.testing.assert_array_equal(first.layers[name].quantized, fitted.quantized)
        np.testing.assert_array_equal(first.layers[name].scales, fitted.scales)
        np.testing.assert_allclose(first.layers[name].bias, fitted.bias, atol=1, rtol=1e-3)


def test_weights_biases_and_clip_bounds_all_learn_and_stay_valid():
    trainer, training, start = qat_trainer(classifier(), labelled(48), lr=0.2, scale_bits=9)
    trained = trainer.model_of(after_steps(trainer, training)).encodings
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
        assert all(as_fixed_point(scale)[0] < 2**9 for scale in new.scales.tolist())


def test_a_plan_by_channel_and_by_weight_keeps_its_widths(tmp_path):
    mask = normal(8, 8, 3, 3) > 1
    plan = {"first": LayerPlan((2, 6) * 4), "second": LayerPlan(PerWeight(8, 2, mask))}
    save_plan(plan, tmp_path / "plan.json")
    trainer, training, _ = qat_trainer(classifier(), labelled(48), 0.2, plan=tmp_path / "plan.json")
    state = after_steps(trainer, training)
    first, second = (trainer.model_of(state).encodings.layers[n].quantized for n in plan)
    assert [len(np.unique(channel)) <= 4 for channel in first] == [True, False] * 4
    assert all(
        len(np.unique(levels[~high])) <= 4 for levels, high in zip(second, mask, strict=True)
    )
    assert assert_within_a_level_per_layer(trainer, state, {"x": labelled(8)["x"]})


def test_weight_decay_shrinks_the_weights_by_its_rate():
    norms = []
    for decay in (0.0, 1.0):
        trainer, training, _ = qat_trainer(classifier(), labelled(48), 0.05, weight_decay=decay)
        norms.append(
            np.linalg.norm(trainer.values(after_steps(trainer, training, 1)).weights["last"])
        )
    assert norms[1] / norms[0] == pytest.approx(np.exp(-0.05), abs=2e-3)


def test_a_step_leaves_its_state_alone():
    trainer, training, _ = qat_trainer(classifier(), labelled(48))
    state = after_steps(trainer, training, 1)
    kept = {name: values.copy() for name, values in state.items()}
    new, _ = trainer.step(state, training.objective.batches(training.data), 1.0)
    for name, values in kept.items():
        np.testing.assert_array_equal(state[name], values)
        assert (new[name].dtype, new[name].shape) == (values.dtype, values.shape)


def test_a_bias_that_rounds_to_zero_and_is_not_stored_still_trains():
    text = "net (float[N,3,6] x) => (float[N,3,4] y) { [only] p = MatMul(x, w)\n y = Add(p, b) }"
    model = text_model(text, w=normal(6, 4), b=normal(4))
    trainer, training, _ = qat_trainer(model, {"x": normal(12, 3, 6)}, weight_bits=2)
    own, state = trainer.layers["only"], trainer.start()
    rows = own.form.layer.rows(trainer.values(state).weights["only"])
    state["offset only"] = rows @ own.stats.input_mean
    assert trainer.model_of(state).encodings.layers["only"].bias is None
    new, _ = trainer.step(state, training.objective.batches(training.data), 1.0)
    assert (new["offset only"] != state["offset only"]).all()


def test_a_given_learning_rate_is_kept():
    assert onnxq.finetune(classifier(), unlabelled(16), lr=0.5, epochs=0, effort="fast").lr == 0.5


def test_the_learning_rate_follows_the_distance_left_and_the_batch_size():
    near, far = (qat_trainer(classifier(), unlabelled(48), weight_bits=b)[0] for b in (8, 2))
    assert 0 < 5 * measure_lr(near.run, near.origin) < measure_lr(far.run, far.origin)
    small, large = (measure_lr(replace(far.run, batch_size=n), far.origin) for n in (4, 16))
    assert large == pytest.approx(2 * small)
