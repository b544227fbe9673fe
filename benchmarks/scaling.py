"""How a conversion's time and memory grow with depth, with data and with the model's size.

    python -m benchmarks.scaling MODELS

MODELS/resnet18 and MODELS/mobilenetv2 are used for the data. The rest is made up here, in a
temporary folder that needs 10 GB. It writes the table in docs/benchmarks.md.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.process import absolute, markdown, measured, onnxq, publish

HEADERS = ["Case", "Seconds", "Peak MB", "Model MB"]


def make(kind, *arguments):
    """In a process of its own, so that this one stays small."""
    measured(sys.executable, "-m", "benchmarks.synthetic", kind, *arguments)


def row(case, model, data, *options):
    with tempfile.TemporaryDirectory() as out:
        run, figures = onnxq("quantize", model, "--data", data, "-o", f"{out}/q.onnx", *options)
    cells = [
        case,
        f"{run.seconds:.0f}",
        f"{run.megabytes:.0f}",
        f"{figures['float_megabytes']:.0f}",
    ]
    print(*cells, file=sys.stderr)
    return cells


def rows(models, folder):
    made = folder / "model.onnx", folder / "calib.npz"
    for depth in (100, 1000):
        make("deep", folder, depth)
        yield row(f"{depth:,} Conv+BatchNorm layers", *made)
    for count in (1000, 10_000):
        make("images", folder / "images", count)
        model = models / "resnet18" / "model.onnx"
        options = "--preprocess", "imagenet", "--effort", "fast"
        yield row(
            f"resnet18, a folder of {count:,} JPEGs, `--effort fast`",
            model,
            folder / "images",
            *options,
        )
    for name in ("resnet18", "mobilenetv2"):
        make("repeated", made[1], models / name / "calib.npz", 10)
        yield row(f"{name}, ten times the samples", models / name / "model.onnx", made[1])
    make("large", folder, 33)
    yield row(
        "An MLP of 33 layers of 4096 × 4096, with external data, `--effort fast`",
        *made,
        "--effort",
        "fast",
    )
    for depth in (5, 20):
        make("decoder", folder, depth)
        case = f"A decoder of {depth} layers of width 2048, `--weight-bits 4 --effort fast`"
        yield row(case, *made, "--weight-bits", 4, "--effort", "fast")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=absolute)
    models = parser.parse_args().models
    with tempfile.TemporaryDirectory() as folder:
        publish("scaling", markdown(HEADERS, list(rows(models, Path(folder)))))


if __name__ == "__main__":
    main()
