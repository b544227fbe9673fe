import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxq
from tests.backends.c.toolchains import STRICT, needs_cc
from tests.backends.integer.forms import (
    FORMS,
    FUNCTIONS_OF_SUMS,
    digits,
    quantized,
    quantized_demo,
    samples_for,
)

pytestmark = needs_cc


@pytest.mark.parametrize("options", [{"scales": "pow2"}, {"all_integer": True, "bias_bits": 8}])
def test_c_code_reproduces_a_layer_from_the_header(options, tmp_path):
    folder, program = tmp_path / "export", tmp_path / "first_layer"
    onnxq.export(quantized_demo(**options), folder, digits(2), prefix="net")
    source = Path(__file__).with_name("first_layer.c")
    subprocess.run(["cc", *STRICT, "-I", folder, source, "-o", program], check=True)
    printed = subprocess.run([program], check=True, capture_output=True).stdout
    expected = np.load(folder / "l01_stem_stem_0_conv.expected.npy")
    assert list(map(int, printed.split())) == expected.reshape(-1).tolist()
    assert expected.std() > 1


def test_c_code_looks_values_up_in_thresholds(tmp_path):
    folder, program, model = tmp_path / "export", tmp_path / "run", FUNCTIONS_OF_SUMS["HardSwish"]
    onnxq.export(quantized(model, scales="pow2"), folder, samples_for(model), prefix="net")
    source = Path(__file__).with_name("thresholds.c")
    subprocess.run(["cc", *STRICT, "-I", folder, source, "-o", program], check=True)
    printed = subprocess.run([program], check=True, capture_output=True).stdout
    (expected,) = (np.load(file) for file in folder.glob("l2_*.expected.npy"))
    assert list(map(int, printed.split())) == expected.reshape(-1).tolist()
    assert expected.std() > 1


def test_any_names_are_safe_in_files_and_in_c(tmp_path):
    model = onnx.ModelProto()
    model.CopyFrom(FORMS["functions"])
    names = ["../../up", "*/ #error x /*", "CON", "con", "名前", "9\n\\", "a" * 999]
    for node, name in zip((n for n in model.graph.node if n.op_type == "Conv"), names, strict=True):
        node.name = name
    folder, source = tmp_path / "export", tmp_path / "use.c"
    manifest = onnxq.export(quantized(model), folder, samples_for(model)).manifest
    assert [layer["node"] for layer in manifest["layers"] if layer["op"] == "Conv"] == names
    assert list(tmp_path.iterdir()) == [folder]
    files = [file.name for file in folder.iterdir()]
    assert all(name.replace(".", "_").isidentifier() and name.isascii() for name in files)
    assert len({name.lower() for name in files}) == len(files) and max(map(len, files)) < 80
    source.write_text('#define MODEL_TEST_VECTORS\n#include "model.h"\n#include "model.h"\n')
    subprocess.run(["cc", *STRICT, "-fsyntax-only", "-I", folder, source], check=True)
