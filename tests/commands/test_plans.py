import contextlib
import json
from functools import partial

import numpy as np
import onnx
import pytest

import onnxq
from onnxq.graph.layers import find_layers
from onnxq.graph.read import read_model
from onnxq.prepare import prepare
from onnxq.spec.plan import LayerPlan, PerWeight, load_plan, masks_path, save_plan
from tests.written import DIGITS, dequantized_operands, digits

LAYERS = find_layers(prepare(read_model(DIGITS)))
FIRST, SECOND, *_, LAST = LAYERS
WIDEST = max(LAYERS, key=lambda name: LAYERS[name].weight.size)


def plan_file(folder, layers, **head):
    path = folder / "plan.json"
    path.write_text(json.dumps({"version": 1, "layers": layers} | head))
    return path


def test_an_edited_plan_is_applied_and_a_saved_one_replays(tmp_path):
    widths = [(2, 4, 3, 6)[channel % 4] for channel in range(LAYERS[WIDEST].channels)]
    entries = {
        FIRST: {"weight_bits": 8, "input_bits": "float"},
        WIDEST: {"weight_bits": widths, "input_bits": 6},
        LAST: {"weight_bits": "float", "input_bits": "float"},
    }
    saved = tmp_path / "saved.json"
    result = onnxq.quantize(DIGITS, digits(), plan=plan_file(tmp_path, entries), save_plan=saved)
    assert (result.integer_kernels, result.float_kernels) == (len(LAYERS) - 2, 2)
    read, integers = (
        {
            node.name: integers
            for node, integers, _ in dequantized_operands(result.model, index, digits())
        }
        for index in (0, 1)
    )
    assert 31 < read[WIDEST].max() <= 63
    peaks = np.abs(integers[WIDEST]).reshape(len(widths), -1).max(1)
    assert (peaks <= 2 ** (np.array(widths) - 1)).all() and peaks.max() > 16
    floats = [t for t in result.model.graph.initializer if t.data_type == onnx.TensorProto.FLOAT]
    assert [tuple(t.dims) for t in floats if len(t.dims) == 2] == [LAYERS[LAST].weight.shape]
    assert json.loads(saved.read_text())["layers"].items() >= entries.items()
    assert onnxq.quantize(DIGITS, digits(), plan=saved).model == result.model


@pytest.mark.parametrize("pattern", [LAST, "Gemm", LAST[:-1] + "?"])
def test_keep_float_matches_names_and_op_types(pattern):
    result = onnxq.quantize(DIGITS, digits(count=4), keep_float=pattern, effort="fast")
    assert [name for name, entry in result.plan.items() if entry.weight_bits == "float"] == [LAST]


def test_keep_float_that_matches_nothing_is_an_error():
    with pytest.raises(onnxq.InputError, match="Did you mean 'Gemm'"):
        onnxq.quantize(DIGITS, digits(), keep_float="Gem")


@pytest.mark.parametrize(
    ("layers", "head", "message"),
    [
        ({SECOND + "x": {}}, {}, f"not a layer. Did you mean '{SECOND}'"),
        ({FIRST: {"weight_bit": 4}}, {}, "Did you mean 'weight_bits'"),
        ({}, {"layer": {}}, "Did you mean 'layers'"),
        ({}, {"version": 4}, "version 4"),
        ({}, {"version": "1"}, "plain number 3"),
        ({FIRST: {"weight_bits": 9}}, {}, "wrong weight_bits"),
        ({FIRST: {"input_bits": True}}, {}, "wrong input_bits"),
        ({FIRST: {"weight_bits": [4, 4]}}, {}, "2 widths"),
        ({FIRST: {"weight_bits": "float", "input_bits": 8}}, {}, "its weights are float"),
        ({FIRST: {"weight_bits": {"high": 8, "low": 3, "mask": "m"}}}, {}, "masks file"),
        ([], {}, "not of the form"),
    ],
)
def test_a_wrong_plan_names_its_fault(tmp_path, layers, head, message):
    with pytest.raises(onnxq.InputError, match=message):
        onnxq.quantize(DIGITS, digits(count=2), plan=plan_file(tmp_path, layers, **head))


@pytest.mark.parametrize(
    "option", [{"weight_bits": 4}, {"activation_bits": 4}, {"average_bits": 4}, {"size": "1GB"}]
)
def test_an_option_that_a_full_plan_leaves_no_room_is_refused(tmp_path, option):
    plan = plan_file(tmp_path, {name: {"weight_bits": 8, "input_bits": 8} for name in LAYERS})
    with pytest.raises(onnxq.InputError, match="fixes every layer"):
        onnxq.quantize(DIGITS, digits(count=2), plan=plan, effort="fast", **option)


def test_a_full_plan_replays_with_its_own_widths_and_wins_over_a_config(tmp_path):
    convert = partial(onnxq.quantize, DIGITS, digits(count=2), effort="fast", activation_bits=6)
    plan, config = tmp_path / "plan.json", tmp_path / "q.toml"
    config.write_text("weight-bits = 3")
    first = convert(weight_bits=5, save_plan=plan)
    assert convert(weight_bits=5, plan=plan).model == first.model
    assert convert(config=config, plan=plan).model == first.model
    with pytest.raises(onnxq.InputError, match="save_plan="):
        convert(plan=first.plan)


def test_a_layer_that_stands_twice_is_an_error(tmp_path):
    (path := tmp_path / "plan.json").write_text('{"version": 1, "layers": {"a": {}, "a": {}}}')
    with pytest.raises(onnxq.InputError, match="twice"):
        load_plan(path, LAYERS)


def test_a_plan_from_a_windows_editor_reads_the_same(tmp_path):
    plan, path = {FIRST: LayerPlan(4, "float"), LAST: LayerPlan(6)}, tmp_path / "plan.json"
    save_plan(plan, path)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert load_plan(path, LAYERS) == plan


def test_damaged_plans_and_masks_are_read_or_refused(tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "plan.json"
    mask = rng.random(LAYERS[FIRST].weight.shape) < 0.5
    save_plan({FIRST: LayerPlan(PerWeight(8, 3, mask), 8), LAST: LayerPlan((4,) * 10)}, path)
    np.testing.assert_array_equal(load_plan(path, LAYERS)[FIRST].weight_bits.mask, mask)
    read = 0
    for file in (path, masks_path(path)):
        whole = file.read_bytes()
        for _ in range(200):
            at = rng.integers(len(whole))
            file.write_bytes(whole[:at] + (rng.bytes(1) + whole[at + 1 :]) * (rng.random() < 0.8))
            with contextlib.suppress(onnxq.InputError):
                read += bool(load_plan(path, LAYERS))
        file.write_bytes(whole)
    assert 0 < read < 200
