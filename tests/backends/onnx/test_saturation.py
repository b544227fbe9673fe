"""x86 without VNNI adds pairs of products in 16 bits. valgrind hides VNNI from the runtime."""

import platform
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import onnxq
from tests.support import normal, op_types, run, sqnr, text_model
from tests.written import dequantized_operands

RUNNER = """
import sys, numpy as np, onnxruntime as ort
options = ort.SessionOptions()
options.intra_op_num_threads = 1
for name in sys.argv[1:]:
    session = ort.InferenceSession(name + ".onnx", options)
    np.savez(name + ".npz", *session.run(None, {"x": np.load("x.npy")}))
"""


def test_the_default_does_not_saturate_without_vnni(tmp_path):
    if not shutil.which("valgrind") or platform.machine() != "x86_64":
        pytest.skip("needs valgrind on x86-64")
    # Large weights of one sign on large inputs: the worst case, with even and odd channel counts.
    model = text_model(
        """g (float[N,5,6,6] x) => (float[N,16,4,4] a, float[N,16,2,2] b, float[N,8] c) {
            a = Conv(x, u) b = Conv(a, v) f = Flatten(x) c = Gemm<transB=1>(f, w) }""",
        u=np.abs(normal(16, 5, 3, 3, std=0.4) + 1),
        v=np.abs(normal(16, 16, 3, 3, std=0.4) + 1),
        w=np.abs(normal(8, 180, std=0.4) + 1),
    )
    x = np.random.default_rng(0).uniform(0.7, 1, (32, 5, 6, 6)).astype(np.float32)
    safe = onnxq.quantize(model, x, all_integer=True).model
    unsafe = onnx.ModelProto.FromString(safe.SerializeToString())
    full = {
        quantized.shape: np.full_like(quantized, 127)
        for _, quantized, _ in dequantized_operands(safe, 1)
    }
    for tensor in unsafe.graph.initializer:
        if tuple(tensor.dims) in full:
            tensor.raw_data = full[tuple(tensor.dims)].tobytes()
    # Such weights keep their full range on the LSTM kernel, behind a guard.
    lstm = text_model(
        """g (float[N,5,6,6] x) => (float[N,1,1,128] y) {
            steps = Reshape(x, shape) y = LSTM<hidden_size=128>(steps, w, r) }""",
        shape=np.array([-1, 1, 180]),
        w=np.abs(normal(1, 512, 180, std=0.4) + 1) / 400,
        r=normal(1, 512, 128, std=0.05),
    )
    guarded = onnxq.quantize(lstm, [{"x": x}, {"x": x[::-1]}], contrib_ops=True).model
    assert "If" in op_types(guarded)
    np.save(tmp_path / "x.npy", x)
    models = {"safe": safe, "unsafe": unsafe, "guarded": guarded}
    for name, written in models.items():
        onnx.save(written, tmp_path / f"{name}.onnx")
    command = ["valgrind", "--tool=none", "-q", sys.executable, "-c", RUNNER, *models]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=600)

    def errors(name, written):
        exact = ReferenceEvaluator(onnx.version_converter.convert_version(written, 21)).run(
            None, {"x": x}
        )
        got = np.load(tmp_path / f"{name}.npz").values()
        return [abs(e - g).max() / abs(e).max() for e, g in zip(exact, got, strict=True)]

    assert max(errors("safe", safe)) < 0.006  # one quantized value
    assert errors("unsafe", unsafe)[2] > 0.1
    assert sqnr(run(lstm, {"x": x})[0], np.load(tmp_path / "guarded.npz")["arr_0"]) > 30


MEASURER = """
import pathlib, numpy as np
from onnxq.backends.onnx import load_onnx
np.save("y.npy", load_onnx(pathlib.Path("full.onnx"))({"x": np.load("x.npy")})["y"])
"""


def test_a_file_for_a_device_is_measured_without_saturation(tmp_path):
    if not shutil.which("valgrind") or platform.machine() != "x86_64":
        pytest.skip("needs valgrind on x86-64")
    # Trained weights are kept, and these break the pair rule.
    model = text_model(
        """g (float[32,64] x) => (float[32,8] y) { w = DequantizeLinear(full, scale)
            y = Gemm<transB=1>(x, w) }""",
        full=np.full((8, 64), 127, np.int8),
        scale=0.01,
    )
    x = np.random.default_rng(0).uniform(0.7, 1, (32, 64)).astype(np.float32)
    result = onnxq.quantize(model, x, tmp_path / "full.onnx", target="rknn", force=True)
    assert any("saturate" in note for note in result.notes)
    np.save(tmp_path / "x.npy", x)
    command = ["valgrind", "--tool=none", "-q", sys.executable, "-c", MEASURER]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=600)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy")[:, 0], 1.27 * x.sum(1), rtol=0.03)
