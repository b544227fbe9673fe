"""Whole steps on small models, against the written model and the float gradients."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from hypothesis import given, settings

from onnxq import InputError
from onnxq.autodiff import Backprop
from onnxq.graph.builder import Builder, value_info
from onnxq.graph.layers import find_layers
from onnxq.graph.ops import IDLE_FLOOR
from onnxq.train.integer.fixed_point import LEARNED_MULTIPLIERS
from onnxq.train.integer.state import Structure
from tests.random_graphs import random_models
from tests.support import normal, op_types, run
from tests.train.integer.harness import Run, model_of, samples_for

STEM = "a = Conv<pads=[1,1,1,1]>(x, w0, b0)"
HEAD = "z = Conv(e, w1) r = Relu(z) f = Flatten(r) y = Gemm<transB=1>(f, w2, b2)"


def between(middle, channels=8, area=36, **constants):
    """A model whose `middle` leads from `a` to `e`, with layers on both sides."""
    weights = {
        "w0": (8, 4, 3, 3),
        "b0": (8,),
        "w1": (4, channels, 1, 1),
        "w2": (3, 4 * area),
        "b2": (3,),
    }
    return model_of(f"{STEM} {middle} {HEAD}", **weights, **constants)


def ints(*values):
    return np.array(values, np.int64)


RESIDUAL = between(
    "b = Relu(a) c = Conv<pads=[1,1,1,1]>(b, w) d = Add(b, c) e = Relu(d)", w=(8, 8, 3, 3)
)
MODELS = {
    "residual": RESIDUAL,
    "depthwise": between(
        'b = Clip(a, low, high) e = Conv<group=8, strides=[2,2], auto_pad="SAME_UPPER">(b, w)',
        area=9,
        w=(8, 1, 3, 3),
        low=np.float32(0),
        high=np.float32(1.5),
    ),
    "grouped": between(
        "b = Relu(a) e = Conv<group=2, dilations=[2,2]>(b, w)", area=4, w=(8, 4, 3, 3)
    ),
    "max pool": between("e = MaxPool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(a)", area=9),
    "wide max pool": between("e = MaxPool<kernel_shape=[5,5], pads=[2,2,2,2]>(a)"),
    "wide": between("b = Relu(a) e = Conv<pads=[1,1,1,1]>(b, w)", 16, w=(16, 8, 3, 3)),
    "u-net": between(
        'b = Relu(a) c = Conv<strides=[2,2]>(b, w) d = Relu(c) u = Resize(d, "", twice) '
        "e = Concat<axis=1>(u, b)",
        12,
        w=(4, 8, 2, 2),
        twice=np.float32([1, 1, 2, 2]),
    ),
    "bilinear": between(
        'b = Relu(a) e = Resize<mode="linear">(b, "", by)', area=36, by=np.float32([1, 1, 1.5, 0.7])
    ),
    "average pool": between(
        "e = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(a)", area=9
    ),
    "padded average": between(
        "e = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(a)"
    ),
    "squeeze and excite": between(
        "b = HardSwish(a) p = GlobalAveragePool(b) c = Conv(p, w) g = HardSigmoid(c) e = Mul(b, g)",
        w=(8, 8, 1, 1),
    ),
    "silu": between("s = Sigmoid(a) e = Mul(a, s)"),
    "tanh": between("t = Tanh(a) e = LeakyRelu<alpha=0.2>(t)"),
    "concat": between("b = Relu(a) c = Conv(b, w) e = Concat<axis=1>(b, c)", 12, w=(4, 8, 1, 1)),
    "split": between("b, c = Split<axis=1>(a) d = Relu(c) e = Add(b, d)", 4),
    "moves": between(
        "s = Slice(a, from, to, axes) t = Transpose<perm=[0,1,3,2]>(s) p = Pad(t, pads) "
        "e = MaxPool<kernel_shape=[2,2]>(p)",
        area=18,
        pads=ints(0, 0, 1, 0, 0, 0, 0, 1),
        axes=ints(2),
        to=ints(-1),
        **{"from": ints(2)},
    ),
    "matrices": model_of(
        "a = MatMul(x, w0) b = Add(a, b0) c = Relu(b) d = MatMul(c, w1) e = Tanh(d) "
        "f = Flatten(e) g = Gemm(f, w2) y = Softmax(g)",
        "N, 5, 6",
        w0=(6, 16),
        b0=(16,),
        w1=(16, 4),
        w2=(20, 3),
    ),
    "pooled scores": model_of(
        "t = Transpose<perm=[0,2,1]>(x) n = Sub(t, mean) a = Conv<pads=[1,1]>(n, w0) b = Relu(a) "
        "c = Conv(b, w1) p = GlobalAveragePool(c) y = Reshape(p, row)",
        "1, 9, 2",
        mean=np.float32(-0.5),
        w0=(8, 2, 3),
        w1=(3, 8, 1),
        row=ints(1, 3),
    ),
}


def float_gradients(run):
    """Of the loss, by each weight and bias of the float model."""
    graph, objective = run.start.lowered.graph, run.training.objective
    tensors = {
        f"state.layer{number}.{kind}": tensor.name
        for number, layer in enumerate(find_layers(graph).values())
        for kind, tensor in zip(("weight", "bias"), layer.node.inputs[1:], strict=False)
    }
    inputs, outputs = [value_info(t) for t in graph.inputs], objective.outputs
    backprop = Backprop(Builder.holding(graph), inputs, outputs, list(tensors.values()))
    totals = dict.fromkeys(tensors, 0.0)
    for batch in run.batches():
        logits = objective.teacher._session.run(batch.feed)[outputs[0]]
        hot = np.eye(3)[batch.labels]
        chances = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
        seed = -hot / logits if objective.classes.probabilities else chances - hot
        found, _ = backprop.run(batch.feed, {outputs[0]: seed})
        totals = {key: totals[key] + found[name] for key, name in tensors.items()}
    return totals


def cosine(a, b):
    return float(np.vdot(a, b) / np.linalg.norm(a) / np.linalg.norm(b))


def written_loss(run, state):
    """Of the model that the state becomes, on the samples that the step sees."""
    on_seen = replace(run.training, job=replace(run.job, held_out=None))
    return on_seen.score(run.trainer.model_of(state)).loss


@pytest.mark.parametrize("name", MODELS)
def test_a_step_sees_the_written_models_loss_and_goes_the_float_gradients_way(name, monkeypatch):
    monkeypatch.setattr("onnxq.train.qat.measure_stats", lambda *_: {})  # no centring
    run = Run.of(MODELS[name], samples_for(MODELS[name]))
    onnx.checker.check_model(run.trainer.program.embedded(), full_check=True)
    state, loss = run.step()
    assert loss == pytest.approx(written_loss(run, run.trainer.start()), rel=0.005)
    for key, true in float_gradients(run).items():
        assert cosine(state[f"{key}_velocity"].astype(float), true) > 0.95, key
        assert cosine((run.trainer.start()[key] - state[key]).astype(float), true) > 0.95, key


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weight_bits": 3, "activation_bits": 4},
        {"scales": "pow2"},
        {"scales": "float", "quantize_outputs": True},
        {"target": "int8-symmetric"},
    ],
    ids=str,
)
def test_training_lowers_the_loss_and_what_was_trained_is_what_is_written(options):
    run = Run.of(RESIDUAL, samples_for(RESIDUAL), lr=0.05, **options)
    first, state = run.step()[1], run.trained(20)
    assert run.step(state)[1] == pytest.approx(written_loss(run, state), rel=0.03)
    assert written_loss(run, state) < 0.8 * first


@pytest.mark.parametrize(
    ("model", "loss"),
    [(RESIDUAL, "kl"), (MODELS["matrices"], "kl"), (RESIDUAL, "mse"), (RESIDUAL, "auto")],
    ids=["logits", "probabilities", "values", "either"],
)
def test_without_labels_it_learns_the_float_outputs(model, loss):
    run = Run.of(model, samples_for(model, classes=0), loss=loss, lr=0.05)
    start = run.trainer.start()
    perturbed = start | {"state.layer1.weight": start["state.layer1.weight"] // 2}
    first = run.step(perturbed)[1]
    assert first == pytest.approx(written_loss(run, perturbed), rel=0.03)
    assert written_loss(run, run.trained(20, perturbed)) < 0.3 * first


@settings(max_examples=8)
@given(random_models(most_steps=4))
def test_any_model_is_trained_as_it_is_written_or_told_why_not(case):
    data = {"x": np.concatenate([feed["x"] for feed in case.feeds(4)])[:12]}
    try:
        run = Run.of(case.model, data, weight_bits=2, loss="mse")
    except InputError as error:
        assert "cannot be trained in integers" in str(error)
        return
    true = written_loss(run, run.trainer.start())
    assert run.step()[1] == pytest.approx(true, rel=0.05, abs=1e-3)


def test_centring_takes_the_inputs_mean_out_of_the_gradient_and_of_the_step():
    model = model_of("y = Gemm<transB=1>(x, w, b)", "N, 16", w=(3, 16), b=(3,))
    data = samples_for(model, 14)
    data["x"] += np.arange(16, dtype=np.float32) / 4
    run, mean = Run.of(model, data, lr=0.02, momentum=0), data["x"].mean(0)
    (state, _), true = run.step(), float_gradients(run)
    centred = true["state.layer0.weight"] - np.outer(true["state.layer0.bias"], mean)
    assert cosine(state["state.layer0.weight_velocity"].astype(float), centred) > 0.99

    def mean_output(state):
        found = run.trainer.model_of(state)
        (layer,), (encoded,) = (
            find_layers(found.lowered.graph).values(),
            found.encodings.layers.values(),
        )
        bias = np.ldexp(state["state.layer0.bias"], state["state.layer0.bias_exponent"])
        return encoded.weight(layer) @ mean + bias

    # What remains is the offset's own step: the rate, times 2^21, along its gradient.
    own = -0.02 * 2**21 * state["state.layer0.bias_velocity"] / 256
    moved = mean_output(state) - mean_output(run.trainer.start())
    np.testing.assert_allclose(
        moved, np.ldexp(own, state["state.layer0.bias_exponent"]), atol=0.002
    )


@pytest.mark.parametrize("head", ["y = Conv(r, w1)", "f = Flatten(r) y = Gemm<transB=1>(f, w1)"])
def test_the_loss_weighs_uneven_channels_as_in_float(head):
    sizes = np.array([1, 0.3, 0.04] if "Conv" in head else [1e3, 1, 1e-3])
    weight = normal(*((8, 1, 1) if "Conv" in head else (288,)), 3, std=0.2) * sizes
    weight = np.moveaxis(weight, -1, 0).astype(np.float32)
    model = model_of(f"{STEM} r = Relu(a) {head}", w0=(8, 4, 3, 3), b0=(8,), w1=weight)
    run = Run.of(model, samples_for(model, classes=0), loss="mse", lr=0.05)
    start = run.trainer.start()
    assert run.training.objective.emphasis
    damaged = start | {"state.layer1.weight": start["state.layer1.weight"].copy()}
    damaged["state.layer1.weight"][2] //= 2  # the smallest channel
    first = run.step(damaged)[1]
    assert first == pytest.approx(written_loss(run, damaged), rel=0.05)
    assert written_loss(run, run.trained(30, damaged)) < 0.4 * first


LARGE = {
    "conv": between(
        "b = Relu(a) c = Conv(b, w) d = Relu(c) e = Conv<pads=[1,1,1,1]>(d, v)",
        96,
        w=(96, 8, 1, 1),
        v=(96, 96, 3, 3),
    ),
    "dense": model_of(
        "a = Gemm(x, w0) b = Relu(a) c = Gemm(b, w) d = Relu(c) y = Gemm(d, w1)",
        "N, 8",
        w0=(8, 301),
        w=(301, 251),
        w1=(251, 3),
    ),
}


@pytest.mark.parametrize("name", LARGE)
def test_a_lean_state_takes_whole_steps_that_are_right_on_average(name):
    model = LARGE[name]
    full, lean = (
        Run.of(model, samples_for(model, 16), integer=True, state_size=size, lr=0.02, momentum=0)
        for size in ("full", "lean")
    )
    start, (after, loss) = lean.trainer.start(), lean.step()
    (key,) = (n for n, v in start.items() if v.dtype == np.int8)
    assert f"{key}_velocity" not in start
    exact, full_loss = full.step()
    wanted = (exact[key] - full.trainer.start()[key].astype(float)) / 2**8
    taken = after[key] - start[key].astype(float)
    assert loss == full_loss and np.vdot(taken, wanted) / np.vdot(wanted, wanted) == pytest.approx(
        1, abs=0.1
    )
    assert np.abs(taken - wanted).mean() < 0.5 and abs(np.mean(taken - wanted)) < 0.01
    first = "state.layer0.weight_velocity"  # which the gradient reaches through the large layer
    assert cosine(after[first].astype(float), exact[first].astype(float)) > 0.99
    assert written_loss(lean, lean.trained(10)) < 0.5 * loss


def test_a_bound_that_clips_too_much_grows():
    run = Run.of(RESIDUAL, samples_for(RESIDUAL, classes=0), loss="mse")
    start = run.trainer.start()
    for number in range(len(start["state.grids.step"]) - 1):  # the last is the input's
        multipliers = start["state.grids.step"].copy()
        multipliers[number] //= 3
        state, _ = run.step(start | {"state.grids.step": multipliers})
        assert state["state.grids.step"][number] > multipliers[number]


def test_an_update_by_hand():
    run = Run.of(RESIDUAL, samples_for(RESIDUAL), lr=1 / 16, momentum=0.75, weight_decay=0.5)
    start, name = run.trainer.start(), "state.layer1.weight"
    gradient = run.step()[0][f"{name}_velocity"]
    state, _ = run.step(start | {f"{name}_velocity": np.full_like(gradient, 400)})
    np.testing.assert_array_equal(state[f"{name}_velocity"], gradient + 300)
    size = np.abs(start[name]).mean() * (1.04**4) ** (1 / 3 - 0.9)  # of the second of four layers
    change = size * 0.25 * (gradient + 300) / 256 + 0.5 * start[name]
    reach = 127.5 * 2**8
    np.testing.assert_allclose(
        state[name], np.clip(start[name] - change / 16, -reach, reach), atol=2**8 / 100
    )
    assert state["state.step"] == 1


def test_a_state_at_its_limits_stays_within_them_and_writes_a_safe_model():
    run = Run.of(RESIDUAL, samples_for(RESIDUAL), lr=1, momentum=0.999)
    structure = Structure(run.start.lowered, run.start.placement, run.job.scheme)
    state = dict(run.trainer.start())
    for name, (_, high) in structure.limits(state).items():
        state[name] = np.full_like(state[name], high)
        state[f"{name}_velocity"] = np.full_like(state[name], -(2**15) + 1)
    after, loss = run.step(state)
    assert np.isfinite(loss)
    assert all(np.array_equal(after[name], state[name]) for name in structure.limits(state))
    assert (after["state.grids.step"] == LEARNED_MULTIPLIERS[1]).all()
    for name, layer in find_layers(structure.lowered.graph).items():
        encoded = run.trainer.model_of(after).encodings.layers[name]
        assert (layer.rows(encoded.quantized) == 64).all()  # each pair sums to 128
        true = 127.5 * layer.per_weight(run.start.encodings.layers[name].scales)
        np.testing.assert_allclose(encoded.weight(layer), true, rtol=0.01)


def test_the_first_state_is_the_fitted_model():
    run = Run.of(RESIDUAL, samples_for(RESIDUAL), effort="normal")
    got, fitted = run.trainer.model_of(run.trainer.start()).encodings, run.start.encodings
    assert got.activations == fitted.activations
    for name, layer in fitted.layers.items():
        for field in ("quantized", "scales", "bias"):
            np.testing.assert_array_equal(getattr(got.layers[name], field), getattr(layer, field))


def test_only_the_edges_of_the_step_are_float():
    model = Run.of(RESIDUAL, samples_for(RESIDUAL)).trainer.program.embedded()
    graph = onnx.shape_inference.infer_shapes(model).graph
    types = {v.name: v.type.tensor_type for v in [*graph.value_info, *graph.input, *graph.output]}
    floats = [n for n in graph.node if types[n.output[0]].elem_type == onnx.TensorProto.FLOAT]
    # Those are the scales that the kernels take, and the loss that is shown: all single numbers.
    assert floats and all(not types[node.output[0]].shape.dim for node in floats)
    assert {node.domain for node in graph.node} == {""}
    assert not [op for op in op_types(model) if op.startswith("Random")]


def test_no_product_can_saturate_on_a_cpu_without_vnni():
    """There, two products of uint8 and int8 are added in 16 bits."""
    model = MODELS["wide"]
    trainer, data = Run.of(model, samples_for(model)).trainer, samples_for(model)
    step, state = trainer.program.embedded(), trainer.start()
    state |= {
        name: np.sign(v) * np.int16(127 * 256)
        for name, v in state.items()
        if name.endswith(".weight")
    }
    products = [n for n in step.graph.node if "Conv" in n.op_type or "MatMul" in n.op_type]
    names = [
        name for n in products for name in (n.input[0], n.input[3 if "QL" in n.op_type else 1])
    ]
    del step.graph.output[:]
    step.graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(names))
    values = dict(
        zip(dict.fromkeys(names), run(step, state | data | {"x": 9 * data["x"]}), strict=True)
    )
    pairs = [(values[a], values[b]) for a, b in zip(names[::2], names[1::2], strict=True)]
    signed = [(a, b) for a, b in pairs if b.dtype == np.int8]
    assert signed and all(a.dtype == np.uint8 and b.itemsize == 1 for a, b in pairs)
    assert all(2 * int(a.max()) * np.abs(b.astype(int)).max() < 2**15 for a, b in signed)


def test_a_label_outside_the_classes_stops_the_step():
    trainer = Run.of(RESIDUAL, samples_for(RESIDUAL)).trainer
    feed = trainer.start() | {"x": np.ones((1, 4, 6, 6), np.float32)}
    assert run(trainer.program.embedded(), feed | {"labels": ints(2)})[0] > 0
    for label in (-1, 3):
        with pytest.raises(Exception, match="out of data bounds"):
            run(trainer.program.embedded(), feed | {"labels": ints(label)})


def test_factors_that_pass_through_a_gate_are_trained_as_they_are_written():
    sizes = np.geomspace(0.3, 60, 16).reshape(-1, 1, 1, 1)
    weights = {"w0": normal(16, 4, 1, 1, std=0.5) * sizes, "w1": normal(16, 1, 3, 3) / sizes}
    model = model_of("c = Conv(x, w0) h = HardSwish(c) y = Conv<group=16>(h, w1)", **weights)
    run = Run.of(model, samples_for(model, classes=0), target="tflite", effort="normal")
    assert IDLE_FLOOR in {node.op for node in run.start.lowered.graph.nodes}
    assert run.step()[1] == pytest.approx(written_loss(run, run.trainer.start()), rel=0.2)
