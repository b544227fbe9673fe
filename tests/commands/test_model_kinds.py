"""Whole conversions of the kinds of model that trip quantizers."""

import numpy as np
import onnx
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import onnxq
from tests.random_graphs import random_models
from tests.support import normal, run, text_model
from tests.written import convert, noise, weight, wide_share

W = {f"w{i}": weight(80, 80, seed=i) for i in range(4)}
IMAGES = noise(2, 16, 8, 8)


def dense(body, inputs="", outputs="float[N,80] y", opset=17, **constants):
    used = {name: values for name, values in W.items() if name in body}
    text = f"g (float[N,80] x{inputs}) => ({outputs}) {{ {body} }}"
    return text_model(text, opset, **used, **constants)


def two_convs(first, bias, second=None, kind="float"):
    second = weight(16, 32, 3, 3) if second is None else second
    return text_model(
        f"""g ({kind}[N,16,H,W] x) => ({kind}[N,16,P,Q] y) {{
            a = Conv(x, u, b) r = Relu(a) y = Conv(r, v) }}""",
        u=first,
        b=bias,
        v=second,
    )


def assert_good(model, draw, integer=None, wide=0.1, **options):
    result, db = convert(model, draw, **options)
    assert db > 24
    assert wide_share(result.model, model) < wide
    assert integer in (None, result.integer_kernels)
    return result


def test_dead_channels_and_biases_that_dwarf_their_weights():
    first, bias = weight(32, 16, 3, 3), normal(32)
    first[:4], first[4:8], bias[:2], bias[2:8] = 0, 1e-9 * first[4:8], 0, 2
    assert_good(two_convs(first, bias), IMAGES, integer=2)


def test_channels_a_thousand_times_apart():
    sizes = np.geomspace(0.03, 30, 32).astype(np.float32)
    first, second = weight(32, 16, 3, 3) * sizes[:, None, None, None], weight(16, 32, 3, 3)
    assert_good(
        two_convs(first, normal(32) * sizes, second / sizes[:, None, None]), IMAGES, integer=2
    )


def test_half_precision():
    halves = (
        a.astype(np.float16) for a in (weight(32, 16, 3, 3), normal(32), weight(16, 32, 3, 3))
    )
    model = two_convs(*halves, kind="float16")
    assert_good(model, lambda seed: {"x": IMAGES(seed)["x"].astype(np.float16)}, integer=2)


def test_feeds_of_different_sizes_and_empty_ones():
    def draw(seed):
        return {"x": normal(seed % 3, 16, 6 + seed % 5, 7 + seed % 2, seed=seed)}

    assert_good(two_convs(weight(32, 16, 3, 3), normal(32)), draw, integer=2)


def test_a_batch_declared_dynamic_but_built_in_as_one():
    model = dense("r = Reshape(x, one_row) y = MatMul(r, w0)", one_row=np.int64([1, 80]))
    result = onnxq.quantize(model, normal(40, 80))
    assert result.sqnr_db > 30


def test_minus_one_dimensions_and_metadata_survive():
    model = dense("y = MatMul(x, w0)")
    for value in (model.graph.input[0], model.graph.output[0]):
        value.type.tensor_type.shape.dim[0].dim_value = -1
    onnx.helper.set_model_props(model, {"names": "{0: 'é'}"})
    model.doc_string, model.model_version = "Finds things.", 3
    written = onnxq.quantize(model, normal(40, 80)).model
    assert (written.graph.input, written.graph.output) == (model.graph.input, model.graph.output)
    assert (written.metadata_props, written.doc_string) == (model.metadata_props, "Finds things.")


def test_an_old_opset_with_initializers_as_inputs():
    model = dense("a = Gemm(x, w0, b) r = Relu(a) y = Gemm(r, w1, b)", opset=7, b=normal(80))
    model.ir_version = 3
    listed = (
        onnx.helper.make_tensor_value_info(t.name, 1, t.dims) for t in model.graph.initializer
    )
    model.graph.input.extend(listed)
    assert_good(model, noise(4, 80), integer=2)


def test_a_weight_that_many_layers_share_is_stored_once():
    model = dense("a = MatMul(x, w0) b = Tanh(a) c = MatMul(b, w0) d = Tanh(c) y = MatMul(d, w0)")
    assert assert_good(model, noise(4, 80), integer=3).bytes < 0.4 * model.ByteSize()


def test_a_branch_that_calibration_never_reaches_gets_small_weights():
    model = dense(
        """h = MatMul(x, w0) y = If(flag) <
            then_branch = t () => (float[N,80] a) { a = MatMul(h, w1) },
            else_branch = e () => (float[N,80] b) { c = MatMul(h, w2) b = MatMul(c, w1) }>""",
        inputs=", bool flag",
    )
    result = assert_good(model, lambda s: {"x": normal(4, 80, seed=s), "flag": np.array(s < 999)})
    assert sum("not seen to run" in why for why in result.float_layers.values()) == 1


def test_loop_and_scan_bodies_get_small_weights():
    model = dense(
        """h = MatMul(x, w0)
        looped = Loop(steps, "", h) <body = l (int64 i, bool go, float[N,80] s)
            => (bool on, float[N,80] t) { on = Identity(go) m = MatMul(s, w1) t = Tanh(m) }>
        y = Scan(looped) <num_scan_inputs = 1,
            body = c (float[80] row) => (float[80] out) { out = MatMul(row, w2) }>""",
        inputs=", int64 steps",
    )
    assert_good(model, lambda s: {"x": normal(4, 80, seed=s), "steps": np.array(1 + s % 2)})


@pytest.mark.parametrize(("op", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
def test_recurrent_layers_get_small_weights(op, gates):
    model = text_model(
        f"""g (float[T,N,64] x) => (float[T,2,N,32] y) {{
            y = {op}<hidden_size=32, direction="bidirectional">(x, w, r) }}""",
        w=weight(2, gates * 32, 64, fan_in=64),
        r=weight(2, gates * 32, 32, fan_in=128),
    )
    assert_good(model, lambda seed: {"x": normal(3 + seed % 4, 2, 64, seed=seed)})
    with pytest.raises(onnxq.InputError, match=f"no integer {op}"):
        convert(model, noise(3, 2, 64), all_integer=True)


def test_sequences_between_layers_and_at_the_input():
    model = dense(
        """all = SequenceInsert(more, x) h = MatMul(x, w0) r = Relu(h) o = MatMul(r, w1)
        first = SequenceAt(all, zero) s = Add(o, first) y = MatMul(s, w2)""",
        inputs=", seq(float[N,80]) more",
        zero=np.int64(0),
    )
    assert_good(model, lambda s: {"x": normal(4, 80, seed=s), "more": [normal(4, 80, seed=s + 99)]})


def test_an_unknown_op_stays_float_and_is_listed():
    model = dense("h = MatMul(x, w0) g = com.microsoft.QuickGelu(h) y = MatMul(g, w1)")
    model.opset_import.add(domain="com.microsoft", version=1)
    assert assert_good(model, noise(4, 80), integer=2).float_ops == {"com.microsoft.QuickGelu": 1}


def test_a_classifier_that_returns_only_a_label_and_a_map():
    model = dense(
        """h = MatMul(x, w0) t = Tanh(h) s = MatMul(t, head) p = Softmax(s)
        y = ArgMax<axis=1, keepdims=0>(p) z = ai.onnx.ml.ZipMap<classlabels_int64s=[0,1,2]>(p)""",
        outputs="int64[N] y, seq(map(int64, float[])) z",
        head=normal(80, 3),
    )
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    result = onnxq.quantize(model, normal(256, 80))
    assert result.agreement > 90
    assert 24 < result.weakest_part.sqnr_db < 60


def test_a_state_that_is_zero_in_calibration_is_not_given_a_range():
    model = dense("a = MatMul(x, w0) b = MatMul(state, w1) y = Add(a, b)", ", float[N,80] state")

    def draw(seed):
        return {"x": normal(4, 80, seed=seed), "state": normal(4, 80, seed=seed + 1) * (seed > 99)}

    assert_good(model, draw, integer=1)


def test_a_stack_of_matrices_and_a_weight_on_the_left():
    model = text_model(
        "g (float[N,3,80,80] x) => (float[N,3,80,48] y) "
        "{ h = MatMul(left, x) y = MatMul(h, stack) }",
        left=W["w0"],
        stack=weight(3, 80, 48, fan_in=80),
    )
    assert_good(model, noise(1, 3, 80, 80), integer=2)


def test_a_max_pool_keeps_its_peaks():
    def draw(seed):
        x = normal(2, 16, 24, 24, seed=seed)
        x[:, :, seed % 20, 3] *= 12
        return {"x": x}

    model = text_model(
        """g (float[N,16,24,24] x) => (float[N,16,1,1] y) {
            a = Conv(x, u) p = MaxPool<kernel_shape=[22,22]>(a) y = Conv(p, v) }""",
        u=weight(32, 16, 3, 3),
        v=weight(16, 32, 1, 1),
    )
    assert_good(model, draw, all_integer=True)


def test_random_draws_and_choices_are_not_taken_for_damage():
    model = dense(
        """h = MatMul(x, w0) n = RandomNormalLike(h) s = Add(h, n) m = MatMul(s, w1)
        top, at = TopK(m, k) picked = GatherElements<axis=1>(s, at) y = MatMul(picked, w2)""",
        k=np.int64([80]),
    )
    result, again = (onnxq.quantize(model, normal(64, 80), all_integer=True) for _ in range(2))
    assert result.integer_kernels == 3
    assert result.weakest_part.sqnr_db > 28
    assert result.model == again.model
    assert not any(a.name == "seed" for node in result.model.graph.node for a in node.attribute)


@pytest.mark.parametrize("whole", ["c = Ceil(t) n = Cast<to=7>(c)", "n = Cast<to=7>(t)"])
def test_a_length_that_the_model_computes_may_change_without_harm(whole):
    model = dense(
        f"""h = MatMul(x, w0) a = Abs(h) t = ReduceSum<keepdims=0>(a) {whole}
        steps = Range(zero, n, one) at = Mod(steps, one) rows = Gather(h, at)
        r = RandomNormalLike(rows) s = Add(rows, r) y = MatMul(s, w1)""",
        outputs="float[M,80] y",
        **{name: np.int64(value) for value, name in enumerate(["zero", "one"])},
    )
    result = onnxq.quantize(model, [{"x": normal(64, 80, seed=s)} for s in range(4)])
    assert result.integer_kernels == 2
    assert result.weakest_part.error_db > 28


def test_a_model_with_no_weights_is_told_so():
    with pytest.raises(onnxq.InputError, match="nothing to quantize"):
        onnxq.quantize(dense("y = Relu(x)"), normal(4, 80))


@settings(max_examples=40, phases=[Phase.generate])
@given(random_models(), st.sampled_from([{}, {"all_integer": True}, {"scales": "pow2"}]))
def test_random_graphs_come_out_valid_and_close(case, options):
    feeds = case.feeds(40)
    try:
        result, db = convert(
            case.model, lambda s: feeds[s if s < 32 else s - 968], force=True, **options
        )
    except onnxq.InputError as error:
        assert "nothing to quantize" in str(error) or "--all-integer cannot" in str(error)
    else:
        silent = not any(run(case.model, feed)[0].any() for feed in feeds[32:])
        assert silent or db > (12 if options else 19), (case, result.weakest_part)


def test_a_threshold_on_a_map_stays_put_though_its_logits_are_wide():
    model = text_model(
        """g (float[N, 32, 16, 16] x) => (float[N, 1, 32, 32] y) {
            c = Conv<pads = [1, 1, 1, 1]>(x, w)  d = DepthToSpace<blocksize = 2>(c)
            y = Sigmoid(d) }""",
        w=normal(4, 32, 3, 3, std=2),
    )
    written = onnxq.quantize(model, normal(32, 32, 16, 16), all_integer=True).model
    (scores,) = run(written, {"x": normal(8, 32, 16, 16, seed=1)})
    # Over the logits' whole range of ±150, only four levels would lie between these.
    assert len(np.unique(scores[(scores > 0.1) & (scores < 0.9)])) > 30
