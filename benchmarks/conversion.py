"""How long conversions take, as ratios to a peer's time or to the default's in the same run.

    python -m benchmarks.conversion MODELS [--peers PYTHON] [--rounds N] [--only PATTERN ...]

It needs an idle machine, and writes the table in docs/benchmarks.md.
"""

import argparse
import statistics
import sys
import tempfile
from collections import defaultdict
from fnmatch import fnmatchcase

from benchmarks.compare import PEERS
from benchmarks.process import absolute, markdown, measured, onnxq, publish

MODELS = ["resnet18", "mobilenetv2", "mobilenetv3", "efficientnet_b0", "distilbert"]
SIZES = {"resnet18": "4.6MB", "mobilenetv2": "2MB"}  # these two also get the slower runs
# Each heading, with the run that it times and the one that it divides by.
RATIOS = {
    "Default, of ort-minmax": ("default", "ort-minmax"),
    "Default, of aimet": ("default", "aimet"),
    "`--effort fast`, of ort-minmax": ("fast", "ort-minmax"),
    "`--average-bits 4`, of the default": ("average", "default"),
    "`--size`, of the default": ("size", "default"),
}


def runs(folder, peer_python, out):
    """Each run's name, and its time and memory. A peer runs next to what it is compared with."""

    def ours(*options):
        source = folder / "model.onnx", "--data", folder / "calib.npz"
        return onnxq("quantize", *source, "-o", out, "--overwrite", *options)[0]

    yield "fast", ours("--effort", "fast")
    yield "ort-minmax", measured(peer_python, PEERS, "ort-minmax", folder, out)
    yield "default", ours()
    if folder.name in SIZES:
        yield "aimet", measured(peer_python, PEERS, "aimet", folder, out)
        yield "average", ours("--average-bits", 4)
        yield "size", ours("--size", SIZES[folder.name])


def row(folder, peer_python, rounds):
    seconds, peak = defaultdict(list), 0
    with tempfile.TemporaryDirectory() as scratch:
        for _ in range(rounds):
            for name, run in runs(folder, peer_python, f"{scratch}/quantized.onnx"):
                print(folder.name, name, f"{run.seconds:.1f} s", file=sys.stderr)
                seconds[name].append(run.seconds)
                peak = max(peak, run.megabytes * (name == "default"))
    took = {name: statistics.median(times) for name, times in seconds.items()}
    ratios = [
        f"{took[own] / took[other]:.2f}" if {own, other} <= took.keys() else ""
        for own, other in RATIOS.values()
    ]
    return [folder.name, f"{took['default']:.1f}", f"{peak:.0f}", *ratios]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=absolute)
    parser.add_argument("--peers", default=sys.executable, help="the Python that has the peers")
    parser.add_argument("--rounds", type=int, default=1, help="whose median counts")
    parser.add_argument("--only", nargs="*", default=["*"], help="models, such as 'mobilenet*'")
    given = parser.parse_args()
    chosen = [name for name in MODELS if any(fnmatchcase(name, p) for p in given.only)]
    rows = [row(given.models / name, given.peers, given.rounds) for name in chosen]
    publish("conversion", markdown(["Model", "Default, seconds", "Peak MB", *RATIOS], rows))


if __name__ == "__main__":
    main()
