"""Weights are stored small and once, whichever op reads them."""

import json

import numpy as np
import onnx
import pytest

import onnxq
from onnxq.graph.builder import as_program
from onnxq.graph.layers import find_layers
from onnxq.graph.load import load_graph
from onnxq.graph.read import read_model
from onnxq.plan.budget import stored_average_bits
from onnxq.prepare import prepare
from onnxq.spec.plan import LayerPlan
from tests.support import normal, run, sqnr, text_model
from tests.written import convert, kernels, noise, weight, wide_share

FUSED = '<ir_version: 8, opset_import: ["": 17, "com.microsoft": 1]>'
TABLE = normal(500, 64, std=0.3)


def tokens(seed):
    return {"ids": np.random.default_rng(seed).integers(0, 500, (2, 12))}


def large_tensors(model, size):
    """The sizes in bytes of the stored tensors with at least `size` bytes."""
    return [len(t.raw_data) for t in model.graph.initializer if len(t.raw_data) >= size]


def dense(body, **constants):
    text = f"g (float[N,16,64] x) => (float[N,16,64] y) {{ {body} }}"
    return text_model(text, **constants)


READERS = {
    "modulated": (
        """g (float[1,32,8,8] x) => (float[1,48,6,6] y) {
            s = GlobalMaxPool(x) m = Mul(w, s) n = ReduceL2 <axes = [1,2,3]> (m) k = Div(m, n)
            y = Conv(x, k) }""",
        (1, 32, 8, 8),
        {"w": weight(48, 32, 3, 3)},
    ),
    "adapter": (
        "g (float[N,64] x) => (float[N,64] y) { d = MatMul(a, b) k = Add(w, d) y = MatMul(x, k) }",
        (4, 64),
        {"w": weight(64, 64), "a": weight(64, 2) / 8, "b": weight(2, 64)},
    ),
    "sliced": (
        """g (float[N,T] x) => (float[N,64] y) {
            n = Shape <start = 1> (x) k = Slice(w, zero, n) y = MatMul(x, k) }""",
        (4, 40),
        {"w": weight(96, 64), "zero": np.int64([0])},
    ),
    "einsum by head": (
        """g (float[N,4,32] x) => (float[N,4,48] y) {
            y = Einsum <equation = "bhi,hio->bho"> (x, w) }""",
        (4, 4, 32),
        {"w": normal(4, 32, 48)},
    ),
    "deformable": (
        """<ir_version: 9, opset_import: ["": 19]> g (float[N,18,8,8] x) => (float[N,32,8,8] y) {
            y = DeformConv <pads = [1,1,1,1]> (x, w, x) }""",
        (2, 18, 8, 8),
        {"w": np.abs(weight(32, 18, 3, 3))},
    ),
    "scanned": (
        """g (float[N,64] x) => (float[N,64] y) { y = Scan(x, w) <num_scan_inputs = 1,
            body = b (float[N,64] h, float[64,64] k) => (float[N,64] o) { o = MatMul(h, k) }> }""",
        (4, 64),
        {"w": weight(3, 64, 64, fan_in=64)},
    ),
    "distances": (
        f"{FUSED} g (float[N,64] x) => (float[N,80] y) {{ y = com.microsoft.CDist(x, w) }}",
        (4, 64),
        {"w": normal(80, 64)},
    ),
}


@pytest.mark.parametrize("kind", READERS)
def test_any_reader_gets_small_weights(kind):
    text, shape, constants = READERS[kind]
    model = text_model(text, **constants)
    result, db = convert(model, noise(*shape))
    assert db > 35
    assert wide_share(result.model, model) < 0.1


def test_such_weights_have_a_name_for_plans_options_and_inspect(tmp_path):
    model = dense(
        "[shift] a = Add(x, places) [it] y = MatMul(a, w)", places=normal(16, 64), w=weight(64, 64)
    )
    result, _ = convert(model, noise(2, 16, 64))
    assert set(result.plan) == {"shift#1", "it"}
    stored = {layer.name: layer.weight_bits for layer in onnxq.inspect(result.model).layers}
    assert stored == {"shift": 8, "it": 8}
    plan = tmp_path / "plan.json"
    plan.write_text(json.dumps({"version": 1, "layers": {"shift#1": {"weight_bits": "float"}}}))
    for options in ({"plan": plan}, {"keep_float": ["shift"]}, {"keep_float": ["shift#1"]}):
        written = convert(model, noise(2, 16, 64), **options)[0].model
        assert normal(16, 64).tobytes() in written.SerializeToString()


def test_a_model_with_only_such_weights_is_held_to_its_aim():
    text, shape, constants = READERS["einsum by head"]
    model = text_model(text, **constants)
    assert convert(model, noise(*shape))[0].weakest_part.sqnr_db < 60
    assert convert(model, noise(*shape), min_sqnr=70)[1] > 70


def test_training_in_integers_leaves_such_weights_as_they_are():
    model = text_model(
        """g (float[N,16,8,8] x) => (float[N,4] y) { h = Conv(x, u) a = Add(h, places) r = Relu(a)
            p = GlobalAveragePool(r) f = Flatten(p) y = Gemm(f, w) }""",
        u=weight(32, 16, 1, 1),
        places=normal(1, 32, 8, 8),
        w=weight(32, 4),
    )
    data = normal(48, 16, 8, 8)
    assert onnxq.finetune(model, data, integer=True, epochs=1).sqnr_db > 25


def test_an_integer_add_gets_its_operand_at_the_planned_width():
    model = text_model(
        """g (float[N,16,8,8] x) => (float[N,32,8,8] y) {
            h = Conv(x, u) [shift] a = Add(h, places) y = Conv(a, v) }""",
        u=weight(32, 16, 1, 1),
        places=normal(32, 8, 8),
        v=weight(32, 32, 1, 1),
    )
    for bits in (8, 4):
        result, db = convert(model, noise(2, 16, 8, 8), all_integer=True, weight_bits=bits)
        assert max(large_tensors(result.model, 0)) == 2048 * bits // 8
        assert kernels(result.model)["QLinearAdd"] == 1 and db > 3.5 * bits
        stored = {layer.name: layer.weight_bits for layer in onnxq.inspect(result.model).layers}
        assert stored["shift"] == bits


def test_a_table_that_must_be_exact_stays_so_and_is_counted():
    anchors = np.float32(np.arange(1024).reshape(16, 64) * 0.37)
    model = dense(
        "m = MatMul(x, w) s = Tanh(m) y = Mul(s, anchors)", anchors=anchors, w=weight(64, 64)
    )
    assert anchors.tobytes() in convert(model, noise(2, 16, 64))[0].model.SerializeToString()
    graph = prepare(read_model(model))
    plan = dict.fromkeys(find_layers(graph), LayerPlan(8, 8))
    assert stored_average_bits(graph, plan) == (4096 * 8 + 1024 * 32) / 5120


def test_a_look_up_of_masks_keeps_its_infinities():
    masks = np.float32(np.where(TABLE > 0.3, -np.inf, 0))
    model = text_model(
        """g (int64[N,T] ids) => (float[N,T,64] y) { e = Gather(table, ids) h = MatMul(e, w)
            m = Gather(masks, ids) s = Add(h, m) y = Softmax(s) }""",
        table=TABLE,
        masks=masks,
        w=weight(64, 64),
    )
    assert convert(model, tokens)[1] > 30


def test_a_node_kept_in_float_reads_exact_weights_that_a_body_shares(capfd):
    model = text_model(
        """g (float[N,64] x, bool flag) => (float[N,64] y, float[64,64] z) { y = If(flag) <
            then_branch = t () => (float[N,64] a) { a = MatMul(x, w) },
            else_branch = e () => (float[N,64] b) { [kept] b = MatMul(x, w) }>
            top = ReduceMax(x) z = Mul(w, top) }""",
        w=weight(64, 64),
    )

    def draw(seed):
        return {"x": normal(4, 64, seed=seed), "flag": np.array(seed % 2 == 0)}

    written = convert(model, draw, keep_float=["Mul", "kept"])[0].model
    for expected, got in zip(run(model, draw(1)), run(written, draw(1)), strict=True):
        np.testing.assert_array_equal(got, expected)
    assert large_tensors(convert(model, draw)[0].model, 4096) == [4096]
    assert capfd.readouterr() == ("", ""), "the Python functions print nothing"


HEADS = {
    "transpose": "t = Transpose(table) [head] y = MatMul(h, t)",
    "duplicate": "[head] y = MatMul(h, turned)",
    "scaled": "s = Mul(h, half) m = MatMul(s, turned) y = Mul(m, half)",
    "einsum": '[head] y = Einsum <equation = "btd,vd->btv"> (h, table)',
    "gemm": "f = Flatten <axis = 2> (h) g = Gemm <transB = 1> (f, table) y = Reshape(g, shape)",
}


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("bits", [8, 4])
def test_a_tied_table_is_stored_once_and_multiplies_in_integers(head, bits):
    constants = {"turned": TABLE.T.copy(), "half": 0.5, "shape": np.int64([-1, 12, 500])}
    model = text_model(
        f"""g (int64[N,12] ids) => (float[N,12,500] y) {{
            e = Gather(table, ids) h = Tanh(e) {HEADS[head]} }}""",
        table=TABLE,
        **{name: values for name, values in constants.items() if name in HEADS[head]},
    )
    result, db = convert(model, tokens, weight_bits=bits, block_size=0)
    assert large_tensors(result.model, 4000) == [TABLE.size * bits // 8]
    ops = kernels(result.model)
    assert (ops["QGemm"], ops["DequantizeLinear"]) == (1, 0)
    assert db > 4 * bits
    assert result.average_bits == bits


@pytest.mark.parametrize("bits", [8, 4])
def test_a_tied_autoencoder_is_stored_once_and_cannot_saturate(bits):
    model = dense(
        "h = MatMul(x, w) r = Relu(h) t = Transpose(w) y = MatMul(r, t)", w=weight(64, 96)
    )
    result, db = convert(model, noise(2, 16, 64), weight_bits=bits)
    assert large_tensors(result.model, 2000) == [64 * 96 * bits // 8]
    assert result.integer_kernels == 2 and db > 4 * bits
    for tensor in (t for t in result.model.graph.initializer if list(t.dims) == [64, 96]):
        integers = onnx.numpy_helper.to_array(tensor).astype(int)
        assert all(np.abs(side[::2] + side[1::2]).max() <= 128 for side in (integers, integers.T))


def normalized_uses(layer, kernel, shape, uses=3, nested=False):
    constants, body = {"w": kernel}, ""
    for i in range(uses):
        constants |= {f"g{i}": normal(32, seed=i), f"b{i}": normal(32, seed=9 + i, std=0.2)}
        body += f"""h{i} = {layer}(a{i}, w) n{i} = BatchNormalization(h{i}, g{i}, b{i}, b{i}, v)
            a{i + 1} = Relu(n{i}) """
    kind = f"float{list(shape)}"
    if nested:
        body = f"""top = ReduceMax <keepdims = 0> (a0) flag = Cast <to = 9> (top) y = If(flag) <
            then_branch = t () => ({kind} a{uses}) {{ {body} }},
            else_branch = e () => ({kind} other) {{ other = {layer}(a0, w) }}>"""
    text = f"g ({kind} a0) => ({kind} {'y' if nested else f'a{uses}'}) {{ {body} }}"
    return text_model(text, v=np.geomspace(0.3, 3, 32), **constants)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    ("layer", "kernel", "shape"),
    [("Conv <pads = [1,1,1,1]>", (32, 32, 3, 3), (2, 32, 8, 8)), ("MatMul", (32, 32), (64, 32))],
)
def test_a_shared_layer_with_a_norm_for_each_use_is_stored_once(layer, kernel, shape, nested):
    model = normalized_uses(layer, weight(*kernel), shape, nested=nested)
    result, db = convert(model, noise(*shape, name="a0"))
    assert large_tensors(result.model, 1000) == [np.prod(kernel)]
    assert db > 25
    assert nested or (
        result.integer_kernels >= 3 and not kernels(result.model)["BatchNormalization"]
    )


def decoder(name, last):
    """Its inputs have the names of the model's own, and its sizes cannot be inferred."""
    return f"""{name} (int32[N,T] input_ids, int32[N,T] position_ids, int32[N,S] attention_mask,
            float[2,N,2,P,32] past_0) => (float[N,T,50] logits, float[2,N,2,S,32] present_0) {{
        x = Gather(table, input_ids)
        h, present_0 = com.microsoft.Attention <num_heads = 2, unidirectional = 1>
            (x, qkv, bias, attention_mask, past_0)
        m = MatMul(h, {last}) s = Add(x, m) t = Transpose(shifted) logits = MatMul(s, t) }}"""


@pytest.mark.parametrize("first", ["", "out", "other"])
def test_a_search_op_finds_its_bodies_as_they_were(first):
    bodies = f"decoder = {decoder('d', 'out')}"
    bodies += f", init_decoder = {decoder('i', first)}" if first else ""
    constants = {"table": TABLE[:50], "shifted": np.roll(TABLE[:50], 1, 0), "bias": normal(192) / 9}
    constants |= {"qkv": weight(64, 192), "out": weight(64, 64) / 4}
    constants |= {"other": weight(64, 64, seed=1) / 4} if first == "other" else {}
    model = text_model(
        f"""{FUSED} g (int32[N,2] input_ids) => (int32[N,1,8] y) {{
            y = com.microsoft.BeamSearch <eos_token_id = 49, pad_token_id = 49, {bodies}>
                (input_ids, longest, one, beams, one, penalty, penalty) }}""",
        penalty=[1.0],
        **constants,
        **{name: np.int32([n]) for name, n in {"longest": 8, "beams": 2, "one": 1}.items()},
    )
    # As exporters write them, the bodies hold their weights.
    stored = {t.name: t for t in model.graph.initializer if t.name in constants}
    for body in (entry.g for entry in model.graph.node[0].attribute if entry.HasField("g")):
        read = {name for node in body.node for name in node.input}
        body.initializer.extend(t for name, t in stored.items() if name in read)
    for tensor in stored.values():
        model.graph.initializer.remove(tensor)
    prompts = np.random.default_rng(0).integers(0, 30, (40, 2), np.int32)
    written = onnxq.quantize(model, prompts).model
    feed = {"input_ids": prompts}
    assert np.mean(run(written, feed)[0] == run(model, feed)[0]) > 0.95
    assert wide_share(written, model) < 0.05
    assert all(layer.weight_bits == 8 for layer in onnxq.inspect(written).layers)
    run(as_program(load_graph(read_model(written))).embedded(), feed)


def doubles(body, **constants):
    model = text_model(f"g (double[N,64] x) => (double[N,64] y) {{ {body} }}")
    arrays = (onnx.numpy_helper.from_array(np.float64(v), n) for n, v in constants.items())
    model.graph.initializer.extend(arrays)
    return model


def test_a_float64_model_keeps_its_offsets_in_float64():
    model = doubles(
        """c = Sub(x, epoch) h = MatMul(c, u) a = Add(h, b) r = Relu(a) s = Add(r, c)
        y = Gemm(s, v, epoch)""",
        epoch=np.full(64, 1.7e9),
        b=normal(64),
        u=weight(64, 64),
        v=weight(64, 64, seed=1),
    )

    def draw(seed):
        return {"x": 1.7e9 + normal(16, 64, seed=seed).astype(np.float64)}

    result, _ = convert(model, draw)
    expected, got = (run(m, draw(99))[0] - 1.7e9 for m in (model, result.model))
    assert sqnr(expected, got) > 30
    assert (result.integer_kernels, kernels(result.model)["Cast"]) == (2, 2)
    assert wide_share(result.model, model) < 0.1


@pytest.mark.parametrize(
    "ending",
    ["y = Add(m, k)", "a = Sub(k, m) y = Tanh(a)", "s = Shape(m) e = Reshape(k, s) y = Add(m, e)"],
)
def test_a_map_that_goes_into_an_output_stays_exact(ending):
    field = normal(1, 16, 64, std=60)
    model = text_model(
        f"g (float[1,T,C] x) => (float[1,T,64] y) {{ m = MatMul(x, w) {ending} }}",
        k=field,
        w=weight(64, 64),
    )
    assert field.tobytes() in convert(model, noise(1, 16, 64))[0].model.SerializeToString()


TIED = {
    "split": "a, b = Split <axis = 1> (w) p = MatMul(x, a) q = MatMul(x, b) "
    "r = Concat <axis = 2> (q, p) z = MatMul(x, w) y = Add(r, z)",
    "sliced": "a = Slice(w, zero, most) h = Slice(x, zero, most, last) "
    "p = MatMul(h, a) y = MatMul(p, w)",
    "scaled": "h = MatMul(x, w) t = Transpose(w) s = Mul(third, t) y = MatMul(h, s)",
}


@pytest.mark.parametrize("kind", TIED)
def test_a_part_or_a_multiple_of_a_layers_weight_is_not_stored_again(kind):
    bounds = {"zero": np.int64([0]), "most": np.int64([48]), "last": np.int64([2])}
    model = dense(TIED[kind], w=weight(64, 64), third=0.3, **bounds)
    result, db = convert(model, noise(2, 16, 64))
    assert large_tensors(result.model, 1024) == [4096] and db > 30


def test_a_kernel_that_a_conv_and_its_transpose_share_is_stored_once():
    model = text_model(
        """g (float[N,32,10,10] x) => (float[N,32,10,10] y) { a = Conv <strides = [2, 2]> (x, w)
            r = Relu(a) y = ConvTranspose <strides = [2, 2]> (r, w) }""",
        w=weight(64, 32, 4, 4),
    )
    result, db = convert(model, noise(2, 32, 10, 10))
    assert large_tensors(result.model, 4096) == [32768] and db > 30


def test_weights_in_an_attribute_are_counted():
    listed = ", ".join(f"{value:.3f}" for value in normal(4096))
    model = text_model(
        f"""<ir_version: 8, opset_import: ["": 17, "ai.onnx.ml": 3]>
        g (float[N,64] x) => (float[N,64] y) {{ m = MatMul(x, w)
            y = ai.onnx.ml.LinearRegressor <coefficients = [{listed}], targets = 64> (m) }}""",
        w=weight(64, 64),
    )
    assert convert(model, noise(8, 64))[0].average_bits == (8 + 32) / 2
