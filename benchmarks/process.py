"""Running a command for its time and peak memory, and writing tables into the docs.

Nothing heavy is imported here: a child's peak memory starts from its parent's.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "benchmarks.md"

# An exported step's seconds and resident bytes, from its folder and a batch.
# Processor time, and the least of several runs, so that other work on the machine counts little.
RUNNER = """
import json, sys, time
import numpy as np, onnxruntime as ort

def peak():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) * 1024

idle, options = peak(), ort.SessionOptions()
options.intra_op_num_threads = 1
step = ort.InferenceSession(sys.argv[1] + "/step.onnx", options)
feed, seconds = {**np.load(sys.argv[1] + "/state.npz"), **np.load(sys.argv[2])}, []
while len(seconds) < 3 or sum(seconds) < 2:
    began = time.process_time()
    step.run(None, feed)
    seconds.append(time.process_time() - began)
print(json.dumps([min(seconds), peak() - idle]))
"""


@dataclass(frozen=True)
class Run:
    seconds: float
    megabytes: float  # peak resident memory
    stdout: str


def absolute(text):
    """Commands run in the project's root, wherever the benchmark was started."""
    return Path(text).resolve()


def measured(*command):
    quiet = os.environ | {"ORT_DISABLE_TELEMETRY": "1", "NNCF_CI": "1"}
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        child = subprocess.Popen(map(str, command), stdout=out, stderr=errors, env=quiet, cwd=ROOT)
        _, status, usage = os.wait4(child.pid, 0)
        seconds, child.returncode = time.perf_counter() - start, status
        out.seek(0)
        errors.seek(0)
        if status:
            raise RuntimeError(errors.read().strip().rpartition("\n")[2])
        unit = 1 if sys.platform == "darwin" else 1024
        return Run(seconds, usage.ru_maxrss * unit / 1e6, out.read())


def onnxq(*arguments):
    """The run, and the JSON object that it printed."""
    run = measured(sys.executable, "-m", "onnxq", *arguments, "--json")
    return run, json.loads(run.stdout)


def markdown(headers, rows):
    lines = [headers, ["---"] * len(headers), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def publish(name, table):
    """Print the table, and put it between its two markers in the docs."""
    print(table)
    pattern = re.compile(rf"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", re.DOTALL)
    text = pattern.sub(lambda _: table + "\n", PAGE.read_text(encoding="utf-8"), count=1)
    PAGE.write_text(text, encoding="utf-8")
