"""An output replaces only a file of its own kind."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

from onnxq.cli import main
from tests.support import normal, text_model

QUANTIZE = "quantize model.onnx --data data.npz --effort fast"
CHECK = "check model.onnx int8.onnx --data data.npz"
SENSITIVITY = "sensitivity model.onnx --data data.npz"
WRITERS = {
    "int8.onnx": f"{QUANTIZE} -o",
    "plan.json": f"{QUANTIZE} -o spare.onnx --save-plan",
    "report.html": f"{CHECK} --report",
    "baseline.json": f"{CHECK} --update-baseline --baseline",
    "values.npz": f"{SENSITIVITY} --save",
}
# Models that quantize something, and still hold float weights.
FLOAT_WEIGHTS = {
    "trained.onnx": "q = QuantizeLinear(w, s) v = DequantizeLinear(q, s) y = MatMul(x, v)",
    "constant.onnx": """c = Constant <value = float {1}> () q = QuantizeLinear(c, s)
        v = DequantizeLinear(q, s) y = Mul(x, v)""",
    "rounded.onnx": "p = MatMul(x, w) q = QuantizeLinear(p, s) y = DequantizeLinear(q, s)",
}
PRECIOUS = [
    *FLOAT_WEIGHTS, "fractional.onnx", "model.onnx", "data.npz", "split.onnx.data", "notes.html"
]  # fmt: skip


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        model = text_model("g (float[N,32] x) => (float[N,32] y) {y = MatMul(x, w)}", w=np.eye(32))
        onnx.save(model, "model.onnx")
        onnx.save(model, "split.onnx", save_as_external_data=True, location="split.onnx.data")
        for name, body in FLOAT_WEIGHTS.items():
            text = f"g (float[N,32] x) => (float[N,32] y) {{ {body} }}"
            onnx.save(text_model(text, w=np.eye(32), s=0.1), name)
        np.savez("data.npz", x=normal(8, 32))
        Path("notes.html").write_text("<title>onnxq</title>")
        for name, line in WRITERS.items():
            assert main([*line.split(), name]) == 0
        fractional = onnx.load("int8.onnx")
        fractional.metadata_props.add(key="onnxq.fractional", value="{}")
        onnx.save(fractional, "fractional.onnx")
    return folder


@pytest.fixture(autouse=True)
def in_a_copy(originals, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(originals, tmp_path / "copy"))


@pytest.mark.parametrize("kind", WRITERS)
def test_only_the_same_kind_or_an_empty_file_is_replaced(kind, capsys):
    command, earlier = [*WRITERS[kind].split(), "earlier"], Path("earlier")
    for other in sorted({*WRITERS, *PRECIOUS} - {kind}):
        shutil.copyfile(other, earlier)
        assert main(command) == 2
        assert "--overwrite" in capsys.readouterr().err
        assert earlier.read_bytes() == Path(other).read_bytes()
    for contents in (Path(kind).read_bytes(), b""):
        earlier.write_bytes(contents)
        assert main(command) == 0 and earlier.read_bytes()


@pytest.mark.parametrize("kind", WRITERS)
def test_overwrite_replaces_a_read_only_file_and_another_kind(kind):
    Path(kind).chmod(0o444)
    assert main([*WRITERS[kind].split(), kind]) == 2
    assert main([*WRITERS[kind].split(), kind, "--overwrite"]) == 0
    assert main([*WRITERS[kind].split(), "notes.html", "--overwrite"]) == 0
    assert Path("notes.html").read_bytes() != b"<title>onnxq</title>"


def test_another_tools_quantized_model_is_replaced():
    text = "g (float[N,32] x) => (float[N,32] y) { v = DequantizeLinear(w, s) y = MatMul(x, v) }"
    onnx.save(text_model(text, w=np.eye(32, dtype=np.int8), s=0.1), "other.onnx")
    assert main([*WRITERS["int8.onnx"].split(), "other.onnx"]) == 0


def test_overwrite_never_replaces_an_input():
    before = Path("model.onnx").read_bytes()
    assert main([*WRITERS["int8.onnx"].split(), "model.onnx", "--overwrite"]) == 2
    assert Path("model.onnx").read_bytes() == before
