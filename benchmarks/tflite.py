"""Runs onnxq's .tflite files on LiteRT, TFLite Micro and Vela, for docs/benchmarks.md.

    python -m benchmarks.tflite MODELS [--keep DIR]

MODELS holds NAME/model.onnx, NAME/calib.npz and NAME/eval.npz. docs/tflite.md has the set-up.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from scipy.special import log_softmax

import onnxq
from benchmarks.process import absolute, markdown, publish
from benchmarks.runtimes import labelled_samples, on_onnxruntime
from tests.backends.tflite.litert import cpu_operators, float_codes, on_litert, on_micro

MODELS = ("resnet8", "resnet18", "mobilenetv2", "mobilenetv3", "efficientnet_b0")
ON_MICRO = ("resnet8",)  # its reference kernels take seconds for a larger model's image
MICRO_STEP = 4  # between the samples that it runs


def logits(file, runtime, images):
    """Quantizes and dequantizes as the caller of an --integer-io file does."""
    interpreter, run = Interpreter(str(file)), runtime(file.read_bytes())
    (given,), (made,) = interpreter.get_input_details(), interpreter.get_output_details()
    (scale, zero), (last_scale, last_zero) = given["quantization"], made["quantization"]
    pixels = (np.rint(np.moveaxis(image, 0, -1)[None] / scale) + zero for image in images)
    feeds = ({given["name"]: x.clip(-128, 127).astype(np.int8, order="C")} for x in pixels)
    found = np.concatenate([run(feed)[made["name"]] for feed in feeds])
    return (found.astype(np.float64) - last_zero) * last_scale


def figures(expected, got, labels):
    p, q = log_softmax(expected.astype(np.float64), 1), log_softmax(got, 1)
    top1 = (100 * np.mean(values.argmax(1) == labels) for values in (expected, got))
    return (
        len(got),
        f"{(np.exp(p) * (p - q)).sum(1).mean():.2g}",
        *(f"{value:.1f}" for value in top1),
    )


def rows_of(folder, work):
    model, file = folder / "model.onnx", work / f"{folder.name}.tflite"
    if not file.exists():
        onnxq.quantize(model, folder / "calib.npz", file, integer_io=True)
    assert not float_codes(file.read_bytes())
    images, labels = labelled_samples(folder / "eval.npz", None)
    expected, size = on_onnxruntime(model, images), f"{file.stat().st_size / 1e6:.3g}"
    found = figures(expected, logits(file, on_litert, images), labels)
    yield folder.name, "LiteRT", size, *found, cpu_operators(file, work)
    if folder.name in ON_MICRO:
        some = slice(None, None, MICRO_STEP)
        found = figures(expected[some], logits(file, on_micro, images[some]), labels[some])
        yield folder.name, "TFLite Micro", size, *found, ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=absolute)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--keep", type=absolute, help="keep the files here, and use them again")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        work = arguments.keep or Path(temporary)
        work.mkdir(exist_ok=True)
        rows = [row for name in arguments.models for row in rows_of(arguments.folder / name, work)]
    columns = "MB", "Samples", "KL", "Float top-1", "Top-1", "CPU operators in Vela"
    publish("tflite", markdown(("Model", "Runtime", *columns), rows))


if __name__ == "__main__":
    main()
