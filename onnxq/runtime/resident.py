"""The memory that a model takes in a user's program, measured in a process of its own.

That process runs this file as a script, so it imports nothing of onnxq.
"""

import io
import re
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

_STATUS = Path("/proc/self/status")


def resident_bytes(model: Path, feed: Mapping[str, Any]) -> int | None:
    """After loading it and one run on one thread. None where the system does not tell."""
    if not (_STATUS.exists() and sys.executable):
        return None
    np.savez(arrays := io.BytesIO(), np.array(list(feed)), *feed.values())
    words = [sys.executable, "-P", __file__, str(model.absolute())]
    try:
        done = subprocess.run(words, input=arrays.getvalue(), capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    found = re.search(rb"VmRSS:\s*(\d+) kB", done.stdout)
    return 1024 * int(found[1]) if found else None


def _print_status(model: str) -> None:
    names, *values = np.load(io.BytesIO(sys.stdin.buffer.read())).values()
    ort.disable_telemetry_events()
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    session.run(None, dict(zip(names.tolist(), values, strict=True)))
    sys.stdout.write(_STATUS.read_text())


if __name__ == "__main__":
    _print_status(sys.argv[1])
