"""The time of every command and every kind of data, on small and large inputs.

    python -m benchmarks.commands [--only PATTERN ...]

The models are small, so the time is onnxq's own. It writes the table in docs/benchmarks.md.
"""

import argparse
import json
import sys
import tempfile
from fnmatch import fnmatchcase
from pathlib import Path

from benchmarks.process import markdown, measured, onnxq, publish

HEADERS = ["Input", "Command", "Command line, s", "Python, s", "Peak MB"]
# A case of benchmarks.inputs, its description and its sizes, and the options that read it.
INPUTS = [
    ("digits", "The demo model, {} digits", (1000,), {}),
    ("npz", "{} rows in an .npz", (1000, 500_000), {}),
    ("compressed", "{} rows in a compressed .npz", (500_000,), {}),
    ("table", "{} rows of CSV", (1000, 500_000), {}),
    ("files", "{} .npz files", (100, 10_000), {}),
    ("text", "{} lines of text", (1000, 100_000), {}),
    ("photos", "{} JPEGs of 640 × 480", (100, 3000), {"pixel_scale": 1}),
    ("sound", "{} WAV files of a second", (100, 3000), {"sample_rate": 16_000}),
    ("nodes", "A model of {} nodes", (2000, 20_000), {}),
]
# From Python, a command's time is that of its call, once onnxq is imported.
CALL = """
import json, sys, time, onnxq
name, models, options = json.loads(sys.argv[1])
function = getattr(onnxq, name)
start = time.perf_counter()
function(*models, **options)
print(time.perf_counter() - start)
"""


def commands(case, folder, reading):
    """Each command's name, models and options. Later ones read what the first wrote."""
    model, quantized, other = (str(folder / f"{name}.onnx") for name in ("model", "q", "other"))
    data = {"data": str(next(folder.glob("data*"))), **reading}
    yield "quantize", [model], {**data, "output": quantized}
    yield "check", [model, quantized], data
    if case in ("digits", "nodes"):
        yield "inspect", [model], {}
    if case == "digits":
        yield "check", [model, quantized], {**data, "report": str(folder / "report.html")}
        yield "sensitivity", [model], data
        yield "finetune", [model], {**data, "output": other, "epochs": 1}
        yield "search", [model], {**data, "output": other, "epochs": 1, "average_bits": 4}
        integer = {"all_integer": True, "quantize_outputs": True}
        yield "quantize", [model], {**data, "output": other, **integer}
        yield "export", [other], {"output": str(folder / "net")}
        yield "targets", [], {}
        yield "demo", [], {}


def words(options):
    for name, value in options.items():
        yield "--" + name.replace("_", "-")
        if value is not True:
            yield value


def rows(case, title, count, reading):
    with tempfile.TemporaryDirectory() as scratch:
        measured(sys.executable, "-m", "benchmarks.inputs", scratch, case, count)
        for name, models, options in commands(case, Path(scratch), reading):
            run, _ = onnxq(name, *models, *words(options))
            call = measured(sys.executable, "-c", CALL, json.dumps([name, models, options]))
            flags = [word for word in words(options) if word in ("--report", "--all-integer")]
            cells = [title.format(f"{count:,}"), f"`{' '.join([name, *flags])}`"]
            cells += [f"{run.seconds:.1f}", f"{float(call.stdout):.1f}", f"{run.megabytes:.0f}"]
            print(*cells, file=sys.stderr)
            yield cells


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", help="such as 'table *' or 'nodes 2000'")
    only = parser.parse_args().only
    found = [
        row
        for case, title, counts, reading in INPUTS
        for count in counts
        if any(fnmatchcase(f"{case} {count}", pattern) for pattern in only or ["*"])
        for row in rows(case, title, count, reading)
    ]
    table = markdown(HEADERS, found)
    print(table) if only else publish("commands", table)


if __name__ == "__main__":
    main()
