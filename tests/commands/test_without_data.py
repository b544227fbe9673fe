"""`quantize` with no data, and dynamic scales. The reference is the float model on onnxruntime."""

import json

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from onnxruntime import quantization

import onnxq
from onnxq.cli import main
from onnxq.data import made_up
from tests.support import normal, op_types, run, sqnr, text_model
from tests.written import DIGITS, DIGITS_EVAL, digits, kernels, values_of, weight

WIDTH = 256


def block(outliers=1.0, opset=17):
    """A transformer's feed-forward block. Three channels of its norm have `outliers` as gain."""
    gain = np.ones(WIDTH)
    gain[:3] = outliers
    return text_model(
        f"""g (float[N,T,{WIDTH}] x) => (float[N,T,{WIDTH}] y) {{
            n = LayerNormalization(x, gain, offset) [up] a = MatMul(n, u) b = Add(a, c)
            r = Relu(b) [down] d = MatMul(r, v) y = Add(d, x) }}""",
        opset,
        gain=gain,
        offset=normal(WIDTH, std=0.1),
        u=weight(512, WIDTH).T / gain[:, None],
        c=normal(512, std=0.1),
        v=weight(WIDTH, 512).T,
    )


def mlp(shape="N,T", opset=17):
    return text_model(
        f"""g (float[{shape},{WIDTH}] x) => (float[{shape},{WIDTH}] y) {{
            [first] a = MatMul(x, u) r = Relu(a) [second] y = MatMul(r, v) }}""",
        opset,
        u=weight(512, WIDTH).T,
        v=weight(WIDTH, 512).T,
    )


def tokens(seed=0):
    return {"x": normal(2, 16, WIDTH, seed=seed)}


def likeness(model, written, feed):
    return sqnr(run(model, feed)[0], run(written, feed)[0])


def input_bits(result):
    return {name: entry.input_bits for name, entry in result.plan.items()}


def plan_file(folder, **input_bits):
    layers = {name: {"input_bits": bits} for name, bits in input_bits.items()}
    (path := folder / "plan.json").write_text(json.dumps({"version": 2, "layers": layers}))
    return path


def test_the_command_writes_a_small_model_and_says_what_it_did_not_measure(tmp_path, capsys):
    out, page = tmp_path / "out.onnx", tmp_path / "report.html"
    assert main(["quantize", str(DIGITS), "-o", str(out), "--report", str(page)]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "accuracy was not measured" in text and "With --data, onnxq would run" in text
    assert "dB" not in text and "Not measured" in page.read_text()
    assert out.stat().st_size < 0.28 * DIGITS.stat().st_size
    assert likeness(DIGITS, out, digits(DIGITS_EVAL)) > 40

    assert main(["quantize", str(DIGITS), "-o", str(out), "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed["measured"] is False and printed["calibration_samples"] == 0
    assert not printed.keys() & {"sqnr_db", "kl", "agreement", "weakest_part"}


def test_made_up_inputs_leave_no_trace_in_the_file(monkeypatch):
    written, values = onnxq.quantize(block(30)).model, made_up._values
    monkeypatch.setattr(made_up, "_values", lambda *given: 1000 * np.sin(99 * values(*given)))
    assert onnxq.quantize(block(30), seed=5).model == written


@pytest.mark.parametrize("opset", [17, 21])
def test_matrix_products_run_on_fused_integer_kernels_in_standard_ops(opset):
    for model in (block(opset=opset), mlp(opset=opset)):
        written = onnxq.quantize(model).model
        onnx.checker.check_model(written, full_check=True)
        assert [entry.domain for entry in written.opset_import] == [""]
        assert kernels(written)["DynamicQuantizeMatMul"] == 2
        (exact,) = ReferenceEvaluator(written).run(None, tokens())
        assert sqnr(run(model, tokens())[0], exact) > 33
        assert sqnr(exact, run(written, tokens())[0]) > 50


def test_the_weights_keep_the_pair_rule():
    written = onnxq.quantize(block(30)).model
    names = [node.input[1] for node in written.graph.node if node.op_type == "MatMulInteger"]
    for matrix in values_of(written, names):
        assert 120 < np.abs(matrix[::2].astype(int) + matrix[1::2]).max() <= 128


def test_outlier_channels_are_found_from_the_gains(tmp_path):
    onnx.save(model := block(40), tmp_path / "float.onnx")
    quantization.quantize_dynamic(tmp_path / "float.onnx", tmp_path / "peer.onnx", per_channel=True)
    peer = likeness(model, tmp_path / "peer.onnx", tokens())
    assert likeness(model, onnxq.quantize(model).model, tokens()) > max(peer + 12, 33)


def test_padding_and_loud_tokens_do_not_spoil_the_others():
    feed, result = tokens(), onnxq.quantize(model := mlp())
    feed["x"][:, -3], feed["x"][:, -2], feed["x"][:, -1] = -1e9, 1e4, 0
    (expected,), (got,) = run(model, feed), run(result.model, feed)
    assert set(input_bits(result).values()) == {"dynamic-per-row"}
    assert sqnr(expected[:, :-3], got[:, :-3]) > 33 and not got[:, -1].any()
    assert run(result.model, {"x": feed["x"][:, :0]})[0].shape == (2, 0, WIDTH)


def test_a_tiny_product_keeps_float_arithmetic():
    model = text_model(
        "g (float[N,32] x) => (float[N,16] y) { y = MatMul(x, w) }", w=normal(32, 16)
    )
    result = onnxq.quantize(model)
    assert result.average_bits == 8 and "MatMulInteger" not in op_types(result.model)


def test_a_tied_head_behind_an_uneven_norm_keeps_float_arithmetic():
    def head(outlier):
        return text_model(
            """g (int64[N,T] ids) => (float[N,T,512] y) {
                e = Gather(table, ids) n = LayerNormalization(e, gain)
                t = Transpose(table) [head] y = MatMul(n, t) }""",
            table=weight(512, WIDTH),
            gain=np.r_[outlier, np.ones(WIDTH - 1)],
        )

    even, uneven = (onnxq.quantize(head(outlier)) for outlier in (1, 50))
    assert (input_bits(even)["head"], input_bits(uneven)["head"]) == ("dynamic", "float")
    assert even.bytes < 1.1 * 512 * WIDTH
    assert likeness(head(1), even.model, {"ids": np.arange(40).reshape(2, 20)}) > 33


@pytest.mark.parametrize(
    ("ending", "floats"),
    [
        ("s = Mul(a, a) b = MatMul(s, bank) y = Log(b)", 2),
        ("b = MatMul(a, bank) y = Sin(b)", 2),
        ("b = MatMul(a, bank) s = Softmax(b) y = Log(s)", 0),
    ],
)
def test_weights_stay_float_where_an_op_would_magnify_their_rounding(ending, floats):
    model = text_model(
        f"g (float[N,64] x) => (float[N,16] y) {{ [early] h = MatMul(x, u) r = Relu(h) "
        f"a = MatMul(r, v) {ending} }}",
        u=weight(64, 64),
        v=weight(64, 64, seed=1),
        bank=np.abs(normal(64, 16)),
    )
    plan = onnxq.quantize(model).plan
    assert plan["early"].weight_bits == 8
    assert sum(entry.weight_bits == "float" for entry in plan.values()) == floats


@pytest.mark.parametrize(
    ("units", "mean"), [(np.geomspace(0.01, 1000, 64), 0.0), (np.ones(64), 300.0)]
)
def test_raw_features_whose_scaler_was_folded_into_the_weights(units, mean):
    first = weight(64, 64) / units[:, None]
    model = text_model(
        "g (float[N,64] x) => (float[N,8] y) { a = Gemm(x, u, b) r = Relu(a) y = MatMul(r, v) }",
        u=first,
        b=-mean * units @ first,
        v=weight(8, 64).T,
    )
    feed = {"x": np.float32((normal(32, 64) + mean) * units)}
    assert likeness(model, onnxq.quantize(model).model, feed) > 33


def test_stored_statistics_and_smooth_inputs_lower_the_weights_error(tmp_path):
    model = text_model(
        """g (float[N,16,12,12] x) => (float[N,32,8,8] y) {
            a = Conv(x, u) n = BatchNormalization(a, gain, offset, mean, variance)
            r = Relu(n) [last] y = Conv(r, v) }""",
        u=(first := weight(32, 16, 3, 3)),
        v=weight(32, 32, 3, 3),
        gain=np.ones(32),
        offset=np.full(32, 3.0),
        mean=np.zeros(32),
        variance=np.square(first.sum((2, 3))).sum(1),
    )
    smooth = {"x": normal(16, 16, 1, 1) + normal(16, 16, 12, 12, std=0.2)}
    plain = {name: {"rounding": "nearest"} for name in onnxq.quantize(model).plan}
    (plan := tmp_path / "plan.json").write_text(json.dumps({"version": 2, "layers": plain}))
    best, nearest = (onnxq.quantize(model, weight_bits=4, plan=p) for p in (None, plan))
    assert likeness(model, best.model, smooth) > likeness(model, nearest.model, smooth) + 6
    assert best.average_bits == 4 and any("Under 8 bits" in note for note in best.notes)


@pytest.mark.parametrize(
    "words",
    [
        "--size 1MB", "--average-bits 4", "--min-sqnr 20", "--min-agreement 99", "--all-integer",
        "--activation-bits 8", "--integer-io", "--quantize-outputs", "--max-samples 8",
        "--preprocess imagenet", "--scales pow2", "--target int8-symmetric",
    ],
)  # fmt: skip
def test_an_option_that_needs_data_is_refused_by_name(words, tmp_path, capsys):
    assert main(["quantize", str(DIGITS), "-o", str(tmp_path / "out.onnx"), *words.split()]) == 2
    message = capsys.readouterr().err
    assert words.split()[0] in message and "Add --data" in message and not any(tmp_path.iterdir())


def test_the_other_options_work(tmp_path):
    saved, model = tmp_path / "plan.json", block()
    narrow = onnxq.quantize(model, weight_bits=5, save_plan=saved)
    assert narrow.bytes < 0.18 * narrow.float_bytes and narrow.integer_kernels == 2
    assert onnxq.quantize(model, plan=saved).model == narrow.model
    assert input_bits(onnxq.quantize(model, keep_float="up")) == {"up": "float", "down": "dynamic"}
    assert onnxq.quantize(model, target="openvino").integer_kernels == 0
    assert onnxq.quantize(model, input_shape=f"1x64x{WIDTH}").integer_kernels == 2


def test_a_plan_that_needs_a_calibrated_range_is_refused(tmp_path):
    assert onnxq.quantize(block(), plan=plan_file(tmp_path, up=8)).integer_kernels == 2
    with pytest.raises(onnxq.InputError, match="'up' an input of 4 bits, whose range needs data"):
        onnxq.quantize(block(), plan=plan_file(tmp_path, up=4))
    conv = onnxq.inspect(DIGITS).layers[0].name
    with pytest.raises(onnxq.InputError, match="only a product with one matrix"):
        onnxq.quantize(DIGITS, plan=plan_file(tmp_path, **{conv: "dynamic"}))


def test_free_sizes_are_found_from_the_first_layer_or_asked_for():
    direct, hidden = (
        text_model(f"g (float[N,K] x) => (float[N,16] y) {{ {nodes} }}", w=normal(37, 16))
        for nodes in ("y = MatMul(x, w)", "t = Tanh(x) y = MatMul(t, w)")
    )
    assert onnxq.quantize(direct).model.graph.input == direct.graph.input
    with pytest.raises(onnxq.InputError, match="--input-shape"):
        onnxq.quantize(hidden)
    assert onnxq.quantize(hidden, input_shape="1x37").average_bits == 8


def test_a_plan_mixes_dynamic_and_calibrated_scales_on_data(tmp_path):
    model, data = block(), [tokens(seed) for seed in range(16)]
    plan = plan_file(tmp_path, up=8, down="dynamic-per-row")
    result = onnxq.quantize(model, data, plan=plan)
    assert kernels(result.model)["DynamicQuantizeMatMul"] == 1 and result.integer_kernels == 2
    assert likeness(model, result.model, tokens(99)) > 33
    within = onnxq.quantize(model, data, plan=plan, average_bits=5)
    assert within.average_bits <= 5 and input_bits(within)["down"] == "dynamic-per-row"
    with pytest.raises(onnxq.InputError, match="has dynamic scales"):
        onnxq.finetune(model, data, plan=plan)


def test_inspect_and_check_understand_the_file(tmp_path):
    written = onnxq.quantize(model := block(), plan=plan_file(tmp_path, up="dynamic-per-row")).model
    listed = onnxq.inspect(written).layers
    assert [(n.name, n.weight_bits, n.integer) for n in listed] == [
        ("up", 8, True),
        ("down", 8, True),
    ]
    assert 1 <= listed[0].weight_steps[1] / (np.abs(weight(512, WIDTH)).max() / 127) <= 2
    checked = onnxq.check(model, written, [tokens()], layers=True)
    assert checked.sqnr_db == pytest.approx(likeness(model, written, tokens()), abs=0.5)
    assert [layer.integer and 33 < layer.sqnr_db < 50 for layer in checked.layers] == [True, True]
    with pytest.raises(onnxq.InputError):
        onnxq.export(written, tmp_path / "firmware")


@pytest.mark.parametrize("options", [{}, {"weight_bits": 4}, {"weight_bits": 3}])
def test_a_file_with_only_its_weights_quantized_is_not_quantized_again(options):
    written = onnxq.quantize(DIGITS, **options).model
    for data in (None, DIGITS_EVAL):
        with pytest.raises(onnxq.InputError, match="already quantized, by onnxq"):
            onnxq.quantize(written, data)
