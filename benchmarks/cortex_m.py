"""Counts the exported C's instructions, flash and RAM on a Cortex-M, for docs/benchmarks.md.

    python -m benchmarks.cortex_m MODELS

MODELS holds NAME/model.onnx, NAME/calib.npz and NAME/eval.npz. It needs Debian's gcc-arm-none-eabi,
libnewlib-arm-none-eabi and qemu-system-arm.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.process import absolute, markdown, onnxq, publish
from tests.backends.c.toolchains import on_cortex_m

INTEGER = ["--all-integer", "--quantize-outputs", "--max-samples", 256]
# Each model's further options, and the CPU and the optimization of each build.
CASES = [
    ("resnet8", [], ["m4 -O2", "m4 -Os", "m4 -Ofast", "m7 -O2", "m3 -O2", "m0 -O2"]),
    ("resnet8", ["--average-bits", "4"], ["m4 -O2"]),
    ("mobilenetv2", [], ["m4 -O2"]),
]
HEADERS = [
    "Model",
    "CPU",
    "Level",
    "Instructions, M",
    "Per MAC",
    "Flash, kB",
    "Of it code",
    "RAM, kB",
]


def rows(model, options, builds):
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        quantized, folder = scratch / "model.onnx", scratch / "export"
        data = ["--data", model / "calib.npz"]
        onnxq("quantize", model / "model.onnx", *data, "-o", quantized, *INTEGER, *options)
        vectors = ["--data", model / "eval.npz", "--max-samples", 1]
        _, needs = onnxq("export", quantized, "-o", folder, *vectors)
        buffers = needs["arena_bytes"] + needs["input_bytes"] + needs["output_bytes"]
        for cpu, level in map(str.split, builds):
            counts = on_cortex_m(folder, scratch, cpu, level)
            if counts.wrong:
                raise RuntimeError(
                    f"{model.name} differs from the reference on {cpu} with {level}."
                )
            sizes = counts.flash, counts.flash - needs["flash_bytes"], buffers + counts.stack
            yield [
                model.name + (f" `{' '.join(options)}`" if options else ""),
                cpu.upper(),
                f"`{level}`",
                f"{counts.instructions / 1e6:.1f}",
                f"{counts.instructions / needs['macs']:.2f}",
                *(f"{size / 1e3:,.1f}" for size in sizes),
            ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", type=absolute)
    models = parser.parse_args().models
    table = [row for name, *case in CASES for row in rows(models / name, *case)]
    publish("cortex-m", markdown(HEADERS, table))


if __name__ == "__main__":
    main()
