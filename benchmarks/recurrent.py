"""Two recurrent layers, beside onnxruntime's dynamic quantizer: python -m benchmarks.recurrent.

The weights are random: normal, or uniform as torch starts them, which suits the pair rule least.
"""

import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnxruntime.quantization import quantize_dynamic

import onnxq
from benchmarks.process import markdown, publish

STEPS, ROUNDS = 64, 60
CASES = [
    ("LSTM", 256, "normal", True),
    ("LSTM", 256, "uniform", True),
    ("LSTM", 512, "normal", False),
    ("GRU", 512, "normal", False),
]


def two_layers(op, width, kind, rng):
    rows, attrs = {"LSTM": (4 * width, ""), "GRU": (3 * width, ", linear_before_reset=1")}[op]
    model = onnx.parser.parse_model(
        f"""<ir_version: 8, opset_import: ["": 17]>
        g (float[T,N,{width}] x) => (float[T,N,{width}] y) <int64[1] axes = {{1}}> {{
            [first] a = {op}<hidden_size={width} {attrs}>(x, w0, r0, b0) b = Squeeze(a, axes)
            [second] c = {op}<hidden_size={width} {attrs}>(b, w1, r1, b1) y = Squeeze(c, axes)
        }}"""
    )
    for name in ("w0", "r0", "b0", "w1", "r1", "b1"):
        shape = (1, 2 * rows) if name[0] == "b" else (1, rows, width)
        values = rng.normal(size=shape) if kind == "normal" else rng.uniform(-1, 1, shape)
        values = (values / width**0.5).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return model


def measure(files, feeds):
    """Each file's SQNR and speed-up against the first. They take turns, on one thread."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    sessions = [ort.InferenceSession(file, options) for file in files]
    expected, *others = (np.array([s.run(None, feed)[0] for feed in feeds]) for s in sessions)
    seconds = np.zeros((ROUNDS, len(files)))
    for turn, index in np.ndindex(seconds.shape):
        sessions[index].run(None, feeds[0])  # the others emptied the caches
        start = time.thread_time()
        sessions[index].run(None, feeds[0])
        seconds[turn, index] = time.thread_time() - start
    slowest, *times = np.median(seconds, axis=0)
    noises = (np.sum((got - expected) ** 2) / np.sum(expected**2) for got in others)
    pairs = zip(noises, times, strict=True)
    return [f"{-10 * np.log10(n):.1f} dB, {slowest / t:.2f}×" if n else "float" for n, t in pairs]


def row(op, width, kind, contrib_ops, folder):
    rng = np.random.default_rng(0)
    files = source, own, plain, fine = [Path(folder) / f"{n}.onnx" for n in range(4)]
    onnx.save(two_layers(op, width, kind, rng), source)
    feeds = [{"x": x} for x in rng.normal(size=(40, STEPS, 1, width)).astype(np.float32)]
    onnxq.quantize(source, feeds[:32], own, contrib_ops=contrib_ops)
    quantize_dynamic(source, plain)
    quantize_dynamic(source, fine, per_channel=True)
    options = "`--contrib-ops`" if contrib_ops else ""
    return [f"{op}, {width} wide", kind, options, *measure(files, feeds[32:])]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        rows = [row(*case, scratch) for case in CASES]
    headers = ["Model", "Weights", "Options", "onnxq", "ort-dynamic", "The same, per channel"]
    publish("recurrent", markdown(headers, rows))
