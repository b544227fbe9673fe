import pytest

from onnxq import InputError
from onnxq.cli import parse
from onnxq.options.commands import CheckOptions, QuantizeOptions, SensitivityOptions
from onnxq.options.config import resolve

CONFIG = """\
data = "calib.npz"
weight-bits = 4
min_sqnr = 20
keep-float = ["Gemm", "/head/*"]

[check]
data = "eval.npz"
max-drop = 0.5
"""


@pytest.fixture
def config(tmp_path):
    (path := tmp_path / "onnxq.toml").write_text(CONFIG)
    return path


def test_each_command_takes_its_keys_and_paths_are_beside_the_file(config):
    quantize, check = (
        resolve(kind, {"config": config}) for kind in (QuantizeOptions, CheckOptions)
    )
    assert (quantize.data, quantize.weight_bits) == (config.parent / "calib.npz", 4)
    assert (quantize.keep_float, quantize.max_drop) == (("Gemm", "/head/*"), None)
    assert (check.data, check.max_drop, check.min_sqnr) == (config.parent / "eval.npz", 0.5, 20)


def test_the_command_line_wins(config):
    assert resolve(QuantizeOptions, {"config": config, "weight_bits": "6"}).weight_bits == 6


def test_a_file_from_a_windows_editor_reads_the_same(config):
    expected = resolve(QuantizeOptions, {"config": config})
    config.write_bytes(b"\xef\xbb\xbf" + CONFIG.replace("\n", "\r\n").encode())
    assert resolve(QuantizeOptions, {"config": config}) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"weight_bit = 4", "Did you mean 'weight_bits'"),
        (b"[check]\nweight_bits = 4", "unknown key 'weight_bits'"),
        (b"[quantise]", "Did you mean 'quantize'"),
        (b"weight_bits = 4\nweight-bits = 5", "twice"),
        (b"weight_bits = 12", "--weight-bits cannot be 12"),
        (b"version = 2", "version 2"),
        (b"seed 3", "not valid TOML"),
        ("seed = 3".encode("utf-16"), "Save it as UTF-8"),
    ],
)
def test_a_wrong_config_names_its_fault(config, text, message):
    config.write_bytes(text)
    with pytest.raises(InputError, match=message):
        resolve(QuantizeOptions, {"config": config})


@pytest.mark.parametrize(
    ("text", "typed", "kept"),
    [
        ("weight-bits = 4", {"average_bits": 5}, set()),
        ("average-bits = 5\nbit-choices = [4, 8]", {"weight_bits": 4}, set()),
        ("average-bits = 5\nbit-choices = [4, 8]", {"size": "1MB"}, {"bit_choices"}),
        ("max-drop = 1\neval = 'e.npz'\nseed = 1", {"weight_bits": 4}, {"seed"}),
        ("weight-bits = 4\nactivation-bits = 4", {"bitops": "4x4"}, set()),
        ("bitops = '4x4'\nbit-choices = [4, 8]", {"activation_bits": 4}, set()),
        ("weight-bits = 4", {"activation_bits": 4}, {"weight_bits"}),
    ],
)
def test_a_typed_option_displaces_only_its_rivals(config, text, typed, kept):
    config.write_text(text)
    chosen = resolve(QuantizeOptions, {"config": config, **typed})
    assert chosen.given.keys() == {"config", *typed, *kept}


def test_a_flag_can_be_switched_off(config):
    config.write_text("all-integer = true\nforce = true")
    typed = parse(["quantize", "m.onnx", "--no-all-integer"])
    chosen = resolve(QuantizeOptions, {"config": config, "all_integer": typed.all_integer})
    assert (chosen.all_integer, chosen.force, "force" in typed) == (False, True, False)


@pytest.mark.parametrize(
    ("kind", "text", "message"),
    [
        (QuantizeOptions, "max-drop = 1", r"needs --eval.*from the config.*\[COMMAND\]"),
        (SensitivityOptions, "output = 'q.onnx'", r"not end in \.onnx.*from the config"),
        (CheckOptions, "report = 'q.ONNX'", r"not end in \.onnx"),
        (CheckOptions, "baseline = 'q.onnx'", r"not end in \.onnx"),
        (QuantizeOptions, "save-plan = 'q.onnx'", r"not end in \.onnx"),
        (QuantizeOptions, "output = 'new/'", "names a folder"),
        (QuantizeOptions, "json = true", "Type --json in the command"),
        (QuantizeOptions, "size = 3.5", "3.5MB"),
        (QuantizeOptions, "version = '1'", "plain number 1"),
    ],
)
def test_a_misplaced_value_is_refused_with_its_remedy(config, kind, text, message):
    config.write_text(text)
    with pytest.raises(InputError, match=message):
        resolve(kind, {"config": config})
