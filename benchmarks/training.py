"""The speed, memory and accuracy of `finetune` and `search`, for docs/benchmarks.md.

    python -m benchmarks.training MODELS

MODELS holds resnet8/ and mobilenetv2_cifar/ with model.onnx, train.npz and eval.npz, and
mobilenetv2/ with model.onnx, calib.npz and eval.npz. The comparison of steps needs torch.
"""

import argparse
import itertools
import json
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks.process import RUNNER, absolute, markdown, measured, onnxq, publish

MEMORY_SIZES = (1000, 10000)
FINETUNED = {"8x8": "", "integer": "--integer", "4x4": "--weight-bits 4 --activation-bits 4"}
PATTERNS = "*blocks.4.2/*", "*blocks.[56]/*", "/conv_head/*", "Gemm"  # 17 of 53 layers
LAST_THIRD = [word for pattern in PATTERNS for word in ("--train", pattern)]
# These run in processes of their own: a child's peak memory starts from what its parent held.
CUT = """
import sys, numpy as np
source, part, size = sys.argv[1:]
np.savez(part, **{name: values[: int(size)] for name, values in np.load(source).items()})
"""
DEVICE = """
import sys, numpy as np, onnxruntime as ort
step = ort.InferenceSession(sys.argv[1] + "/step.onnx")
state, data = dict(np.load(sys.argv[1] + "/state.npz")), dict(np.load(sys.argv[2]))
outputs = ["loss", *(name.replace("state.", "next.", 1) for name in state)]
for _ in range(2):
    losses = []
    for start in range(0, len(data["labels"]), 64):
        batch = {name: values[start : start + 64] for name, values in data.items()}
        loss, *following = step.run(outputs, batch | state)
        state = dict(zip(state, following))
        losses.append(loss)
    print(f"{np.mean(losses):.3f}")
"""


def judged(work, folder, data, name, verb, *options):
    """Write a model, and check it on eval.npz. Figures that are already in `work` are reused."""
    model, written = folder / "model.onnx", work / f"{folder.name}-{name}.onnx"
    figures = written.with_suffix(".json")
    if not figures.exists():
        _, made = onnxq(verb, model, "--data", folder / data, "-o", written, *options)
        _, checked = onnxq("check", model, written, "--data", folder / "eval.npz")
        figures.write_text(json.dumps(checked | {"step_memory": made.get("step_memory")}))
    return json.loads(figures.read_text())


def step(given):
    from benchmarks.training_step import step_seconds

    yield ["Model", "Batch", "onnxq, ms", "torch, ms", "Ratio"]
    for name, data, batch in (("resnet8", "train.npz", 64), ("mobilenetv2", "calib.npz", 8)):
        ours, theirs = step_seconds(given.models / name, data, batch)
        yield [name, batch, f"{1e3 * ours:.0f}", f"{1e3 * theirs:.0f}", f"{ours / theirs:.2f}"]


def memory(given):
    folder, part = given.models / "resnet8", given.work / "part.npz"
    yield ["Samples", "Data, MB", "Peak, MB"]
    for size in MEMORY_SIZES:
        measured(sys.executable, "-c", CUT, folder / "train.npz", part, size)
        options = "--data", part, "-o", given.work / "part.onnx", "--epochs", 1, "--batch-size", 64
        peak = onnxq("finetune", folder / "model.onnx", *options)[0].megabytes
        yield [f"{size:,}", f"{part.stat().st_size / 1e6:.0f}", f"{peak:.0f}"]


def accuracy(given):
    yield ["Command", "Top-1 (float)", "Float kernels"]
    for name, options in FINETUNED.items():
        line = ["finetune", *options.split()]
        got = judged(given.work, given.models / "resnet8", "train.npz", name, *line)
        top1 = f"{got['top1']:.1f} ({got['float_top1']:.1f})"
        yield [f"`{' '.join(line)}`", top1, got["float_kernels"]]


def transfer(given):
    folder = given.models / "mobilenetv2_cifar"
    runs = {
        "`finetune`": [],
        "`finetune --integer`": ["--integer"],
        "The same, with `--train` on the last third": ["--integer", *LAST_THIRD],
    }
    yield ["Command", "Top-1", "Step's peak, MB"]
    for number, (label, options) in enumerate(runs.items()):
        got = judged(given.work, folder, "train.npz", number, "finetune", "--epochs", 1, *options)
        yield [label, f"{got['top1']:.1f}", f"{got['step_memory']['peak_bytes'] / 1e6:.0f}"]


def states(given):
    folder, exported = given.models / "mobilenetv2_cifar", given.work / "states"
    few, batch, size = given.work / "few.npz", given.work / "batch.npz", 21
    for part, count in ((few, 2 * size), (batch, size)):
        measured(sys.executable, "-c", CUT, folder / "train.npz", part, count)
    line = ["finetune", folder / "model.onnx", "--data", few, "--integer", "--batch-size", size]
    line += ["--epochs", 0, "--effort", "fast", "--export-step", exported, "--overwrite"]
    yield ["Trained", "State", "Step's peak, MB", "Resident, MB"]
    for trained, state in itertools.product(("All", "The last third"), ("full", "lean")):
        _, made = onnxq(*line, "--state-size", state, *([] if trained == "All" else LAST_THIRD))
        _, resident = json.loads(measured(sys.executable, "-c", RUNNER, exported, batch).stdout)
        peak = made["step_memory"]["peak_bytes"]
        yield [trained, state, f"{peak / 1e6:.1f}", f"{resident / 1e6:.0f}"]


def device(given):
    folder, exported = given.models / "resnet8", given.work / "step"
    options = "--integer", "--epochs", 0, "--export-step", exported
    onnxq("finetune", folder / "model.onnx", "--data", folder / "train.npz", *options)
    yield ["Mean loss, first pass", "Second pass"]
    yield measured(sys.executable, "-c", DEVICE, exported, folder / "train.npz").stdout.split()


def seeds(given):
    def top1(seed, name, *line):
        folder = given.models / "resnet8"
        got = judged(given.work, folder, "train.npz", f"{name}-{seed}", *line, "--seed", seed)
        return got["top1"]

    found = defaultdict(list)
    for seed in given.seeds:
        plan = given.work / f"plan-{seed}.json"
        even = given.work / f"uniform-plan-{seed}.json"
        uniform = "--weight-bits", 3, "--activation-bits", 3, "--save-plan", even
        runs = {
            "`quantize --bitops 3x3`": ["fit", "quantize", "--bitops", "3x3", "--save-plan", plan],
            "`finetune` at uniform widths": ["uniform", "finetune", *uniform],
            "`finetune` on the allocator's plan": ["planned", "finetune", "--plan", plan],
            "`search --bitops 3x3`": ["search", "search", "--bitops", "3x3"],
            "`search` from uniform widths": [
                "started",
                "search",
                "--bitops",
                "3x3",
                "--plan",
                even,
            ],
        }
        for label, line in runs.items():
            found[label].append(top1(seed, *line))
    yield ["Top-1", *(f"Seed {seed}" for seed in given.seeds), "Mean", "Standard deviation"]
    for label, scores in found.items():
        spread = statistics.stdev(scores) if len(scores) > 1 else 0
        yield [label, *(f"{x:.2f}" for x in (*scores, statistics.mean(scores), spread))]


def unlabelled(given):
    yield ["Command", "KL", "Top-1"]
    for verb in ("quantize", "search"):
        folder = given.models / "mobilenetv2"
        got = judged(given.work, folder, "calib.npz", verb, verb, "--average-bits", 3)
        yield [f"`{verb} --average-bits 3`", f"{got['kl']:.3f}", f"{got['top1']:.1f}"]


# Each gives its table's headers, and then the rows. The step comes last, since it loads torch.
PARTS = {
    part.__name__: part
    for part in (memory, accuracy, transfer, states, device, seeds, unlabelled, step)
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", type=absolute)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument(
        "--work", type=absolute, help="keep the models here, and reuse those that are"
    )
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        given.work = given.work or Path(scratch)
        given.work.mkdir(parents=True, exist_ok=True)
        for name, part in PARTS.items():
            if name in given.only:
                headers, *rows = part(given)
                publish(name, markdown(headers, rows))


if __name__ == "__main__":
    main()
