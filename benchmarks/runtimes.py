"""Runs onnxq's files on OpenVINO, onnxruntime-web and aarch64, for docs/benchmarks.md.

    python -m benchmarks.runtimes MODELS [--arm ROOT]

MODELS holds NAME/model.onnx, NAME/calib.npz and NAME/eval.npz. docs/targets.md has the set-up.
"""

import argparse
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import onnxq
from benchmarks.process import markdown, publish
from onnxq.runtime.session import Session
from tests.targets.engines import ENGINES

DEMO = Path(__file__).parents[1] / "models"
ARM_OPTIONS = {
    "default": {},
    "--scales pow2 --quantize-outputs": {"scales": "pow2", "quantize_outputs": True},
    "--weight-bits 3": {"weight_bits": 3},
}
# qemu's name for each CPU, with its part number. The second has dot-product instructions.
ARM_CPUS = {"cortex-a53": "0xd03", "cortex-a76": "0xd0b"}
ARM_CORE = """processor\t: {index}
Features\t: fp asimd
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x0
CPU part\t: {part}
CPU revision\t: 0

"""
ON_ARM = """
import platform, sys, numpy, onnxruntime
assert platform.machine() == "aarch64"
samples = numpy.load(sys.argv[1])
for model in sys.argv[2:]:
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    numpy.save(model + ".npy", session.run(None, {session.get_inputs()[0].name: samples})[0])
"""


def labelled_samples(file, count):
    """Spread evenly over the file, which may be sorted by class."""
    with np.load(file) as data:
        (name,) = set(data.files) - {"labels"}
        labels = data["labels"]
        rows = np.linspace(0, len(labels) - 1, min(count or len(labels), len(labels))).astype(int)
        return data[name][rows].astype(np.float32), labels[rows]


def on_onnxruntime(model, samples):
    session = Session(model)
    runs = (session.run({session.inputs[0]: sample[None]}) for sample in samples)
    return np.concatenate([outputs[session.outputs[0]] for outputs in runs])


def percent(classes, others):
    return f"{100 * np.mean(classes == others):.2f}"


def runtime_row(folder, target, count, work):
    model, written = folder / "model.onnx", work / f"{folder.name}.{target}.onnx"
    if not written.exists():
        onnxq.quantize(model, folder / "calib.npz", written, target=target)
    samples, labels = labelled_samples(folder / "eval.npz", count)
    ours = on_onnxruntime(written, samples).argmax(1)
    theirs = ENGINES[target].outputs(written, samples).argmax(1)
    before, after = ENGINES[target].seconds([model, written], samples[:1])
    figures = percent(ours, labels), percent(theirs, labels), percent(ours, theirs)
    times = f"{before * 1e3:.1f}", f"{after * 1e3:.1f}", f"{before / after:.2f}"
    return folder.name, target, len(labels), *figures, *times


def run_on_arm(root, cpu, arguments):
    """`root` is a conda environment: an aarch64 Python with onnxruntime, and a sysroot."""
    with tempfile.TemporaryDirectory() as temporary:
        # qemu looks for every file here first. onnxruntime crashes on the host's x86 cpuinfo.
        guest = Path(temporary)
        for folder in ("lib", "lib64"):
            (guest / folder).symlink_to(root / "aarch64-conda-linux-gnu" / "sysroot" / "lib64")
        cores = (ARM_CORE.format(index=i, part=ARM_CPUS[cpu]) for i in range(os.cpu_count()))
        (guest / "proc").mkdir()
        (guest / "proc" / "cpuinfo").write_text("".join(cores))
        emulator = ["qemu-aarch64", "-cpu", cpu, "-L", guest, "-E", f"LD_LIBRARY_PATH={root}/lib"]
        python = [root / "bin" / "python", "-I", "-c", ON_ARM]
        subprocess.run([*emulator, *python, *arguments], check=True)


def arm_rows(root, count, work):
    samples, labels = labelled_samples(DEMO / "eval.npz", count)
    np.save(work / "digits.npy", samples)
    models = {flags: work / f"digits{index}.onnx" for index, flags in enumerate(ARM_OPTIONS)}
    for flags, model in models.items():
        onnxq.quantize(DEMO / "digits.onnx", DEMO / "calib.npz", model, **ARM_OPTIONS[flags])
    for cpu in ARM_CPUS:
        run_on_arm(root.resolve(), cpu, [work / "digits.npy", *models.values()])
        for flags, model in models.items():
            ours, theirs = on_onnxruntime(model, samples), np.load(f"{model}.npy")
            top1 = (percent(outputs.argmax(1), labels) for outputs in (ours, theirs))
            gap = f"{np.abs(ours - theirs).max():.3g}"
            yield f"`{flags}`", cpu, len(labels), *top1, percent(ours, theirs), gap


def parse():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", metavar="MODELS", type=Path)
    parser.add_argument("--models", nargs="*", default=["resnet18", "mobilenetv2"])
    parser.add_argument("--targets", nargs="+", choices=list(ENGINES), default=list(ENGINES))
    parser.add_argument("--samples", type=int, help="Judge on this many (default: all).")
    parser.add_argument("--arm", type=Path, metavar="ROOT", help="An aarch64 Python's folder.")
    parser.add_argument("--keep", type=Path, help="Keep the written models here, and reuse them.")
    arguments = parser.parse_args()
    for target in arguments.targets if arguments.models else ():
        if ENGINES[target].absent:
            parser.error(f"{target} {ENGINES[target].absent}")
    if arguments.arm and not shutil.which("qemu-aarch64"):
        parser.error("--arm needs qemu-aarch64, from the package qemu-user")
    return arguments


def main():
    arguments = parse()
    with tempfile.TemporaryDirectory() as temporary:
        work = arguments.keep or Path(temporary)
        work.mkdir(exist_ok=True)
        if arguments.models:
            top1 = "Top-1 on onnxruntime", "Top-1 there", "Same class, %"
            times = "Float, ms", "Quantized, ms", "Speed-up"
            rows = [
                runtime_row(arguments.folder / name, target, arguments.samples, work)
                for name in arguments.models
                for target in arguments.targets
            ]
            publish("runtimes", markdown(("Model", "Target", "Samples", *top1, *times), rows))
        if arguments.arm:
            top1 = "Top-1 here", "Top-1 on aarch64", "Equal outputs, %", "Largest difference"
            rows = arm_rows(arguments.arm, arguments.samples, work)
            publish("arm", markdown(("Demo model", "CPU", "Samples", *top1), rows))


if __name__ == "__main__":
    main()
