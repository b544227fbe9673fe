"""Runs onnxq's files on QNN's HTP backend, RKNN's simulator and tract, for docs/benchmarks.md.

    python -m benchmarks.compilers MODELS [--rknn PYTHON]

MODELS holds NAME/model.onnx, NAME/calib.npz and NAME/eval.npz. docs/targets.md has the set-up.
"""

import argparse
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from scipy.special import log_softmax

import onnxq
from benchmarks.process import markdown, publish
from benchmarks.runtimes import labelled_samples, on_onnxruntime
from tests.targets.on_tract import tract_outputs
from tests.targets.qnn import compile_on_htp

# The toolchain, the target, the model, and how many samples to run. The simulators are slow.
ROWS = [
    ("QNN", "qnn", "resnet8", 500),
    ("QNN", "qnn", "mobilenetv2", 100),
    ("QNN", "qnn", "mobilenetv3", 100),
    ("RKNN, level 2", "rknn", "resnet8", 500),
    ("RKNN, level 3", "rknn", "resnet8", 500),
    ("tract", "onnxruntime", "resnet8", 500),
]
ON_RKNN = """
import sys, numpy
from rknn.api import RKNN
rknn = RKNN(verbose=True)
rknn.config(target_platform="rk3588", optimization_level=int(sys.argv[2]))
assert not (rknn.load_onnx(sys.argv[1]) or rknn.build(do_quantization=False) or rknn.init_runtime())
runs = [rknn.inference([one[None]], data_format="nchw")[0] for one in numpy.load("samples.npy")]
numpy.save("outputs.npy", numpy.concatenate(runs))
"""


def on_rknn(python, model, level, samples):
    """The outputs, and the layers that the compiler's table lists with a float type."""
    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder) / "samples.npy", samples)
        command = [python.absolute(), "-c", ON_RKNN, model.absolute(), level]
        log = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout
        types = re.findall(r"\] \d+ +(\w+) +(\w+) +[CN]PU ", log)
        assert types, "the compiler printed no table of layers"
        return np.load(Path(folder) / "outputs.npy"), [op for op, t in types if "FLOAT" in t]


def kl(expected, got):
    p, q = log_softmax(expected, -1), log_softmax(got, -1)
    return f"{np.mean(np.sum(np.exp(p) * (p - q), -1)):.2g}"


def measure(arguments, work, toolchain, target, name, count):
    folder, written = arguments.folder / name, work / f"{name}.{target}.onnx"
    if not written.exists():
        onnxq.quantize(folder / "model.onnx", folder / "calib.npz", written, target=target)
    samples, _ = labelled_samples(folder / "eval.npz", count)
    if toolchain == "QNN":
        compiled = compile_on_htp(written)
        theirs, form = compiled.outputs(samples), "yes" if compiled.whole else "no"
    elif toolchain == "tract":
        theirs, form = tract_outputs(written, samples), "not checked"
    else:
        theirs, in_float = on_rknn(arguments.rknn, written, toolchain[-1], samples)
        form = "no" if in_float else "yes"
    expected, ours = (on_onnxruntime(model, samples) for model in (folder / "model.onnx", written))
    layers = onnxq.inspect(written).layers
    wide = f"{sum(layer.input_bits == 16 for layer in layers)} of {len(layers)}"
    figures = kl(expected, ours), kl(expected, theirs)
    return toolchain, f"`{target}`", name, len(samples), form, wide, *figures


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", metavar="MODELS", type=Path)
    parser.add_argument("--models", nargs="+", help="Only these (default: all).")
    parser.add_argument("--rknn", type=Path, metavar="PYTHON", help="One with rknn-toolkit2.")
    parser.add_argument("--keep", type=Path, help="Keep the written models here, and reuse them.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        work = arguments.keep or Path(temporary)
        work.mkdir(exist_ok=True)
        rows = [
            measure(arguments, work, toolchain, target, name, count)
            for toolchain, target, name, count in ROWS
            if name in (arguments.models or [name]) and (arguments.rknn or target != "rknn")
        ]
    headers = "Toolchain", "Target", "Model", "Samples", "Whole, in integers", "16-bit layers"
    publish("compilers", markdown((*headers, "KL on onnxruntime", "KL there"), rows))


if __name__ == "__main__":
    main()
