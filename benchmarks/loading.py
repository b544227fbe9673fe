"""The memory and the time that loading a narrow file takes, beside the 8-bit one.

    python -m benchmarks.loading MODELS

It uses MODELS/resnet18, needs Linux, and writes the table in docs/benchmarks.md.
"""

import argparse
import sys
import tempfile

from benchmarks.process import absolute, markdown, measured, onnxq, publish

HEADERS = ["Options", "File, MB", "Held, MB", "Of 8 bits", "Peak, MB", "Load, ms"]
WIDTHS = [*(f"--weight-bits {bits}" for bits in (8, 7, 5, 4, 3, 2)), "--average-bits 4"]
LOAD = """
import re, sys, time, onnxruntime
def memory(key):
    return 1.024e-3 * int(re.search(key + "[^0-9]*([0-9]+)", open("/proc/self/status").read())[1])
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
before, start = memory("VmRSS"), time.process_time()
session = onnxruntime.InferenceSession(sys.argv[1], options)
print(memory("VmRSS") - before, memory("VmHWM") - before, time.process_time() - start)
"""


def rows(model, path):
    plain = None
    for options in WIDTHS:
        quick = "--max-samples", 8, "--effort", "fast", "--min-sqnr=-99", "--overwrite"
        source = model / "model.onnx", "--data", model / "calib.npz"
        onnxq("quantize", *source, "-o", path, *quick, *options.split())
        held, peak, seconds = map(float, measured(sys.executable, "-c", LOAD, path).stdout.split())
        plain = plain or held
        figures = f"{held:.0f}", f"{held / plain:.2f}", f"{peak:.0f}", f"{1000 * seconds:.0f}"
        yield f"`{options}`", f"{path.stat().st_size / 1e6:.1f}", *figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=absolute, metavar="MODELS")
    with tempfile.TemporaryDirectory() as folder:
        found = rows(parser.parse_args().models / "resnet18", absolute(folder) / "narrow.onnx")
        publish("loading", markdown(HEADERS, list(found)))
