"""What onnxruntime makes of a model: which kernels it runs, and how fast."""

import statistics
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import onnx

from onnxq.graph.interface import Feed
from onnxq.graph.program import Program, model_nodes
from onnxq.runtime.session import Session

_INTEGER_KERNELS = {
    "ConvInteger", "DynamicQuantizeMatMul", "MatMulInteger", "MatMulIntegerToFloat", "QAttention",
    "QGemm", "QLinearConv", "QLinearConvTranspose", "QLinearMatMul",
}  # fmt: skip
_FLOAT_KERNELS = {
    "Attention", "Conv", "ConvTranspose", "Einsum", "FusedConv", "FusedGemm", "FusedMatMul", "Gemm",
    "MatMul", "MatMulNBits",
}  # fmt: skip
_FEWEST_ROUNDS, _MOST_ROUNDS, _SECONDS = 3, 100, 0.4
_COLD_SECONDS = 0.07  # a longer run hardly gains from warm caches


@dataclass(frozen=True)
class Kernels:
    """Convolutions and matrix products, after onnxruntime's own optimizations."""

    integer: int
    floating: int


def count_kernels(model: Program | Path) -> Kernels:
    with tempfile.TemporaryDirectory() as folder:
        optimized = Path(folder) / "optimized.onnx"
        Session(model, threads=1, save_optimized=optimized)
        ops = [node.op_type for node in model_nodes(onnx.load(optimized, load_external_data=False))]
    return Kernels(
        sum(op in _INTEGER_KERNELS for op in ops), sum(op in _FLOAT_KERNELS for op in ops)
    )


def latencies(*runs: tuple[Program | Path, Feed]) -> list[float]:
    """Median seconds per run of each, on one thread. They take turns, so that noise hits both."""
    sessions = [Session(model, threads=1, arena=True) for model, _ in runs]
    seconds: list[list[float]] = [[] for _ in runs]
    deadline = time.perf_counter() + _SECONDS
    for done in range(_MOST_ROUNDS):
        if done >= _FEWEST_ROUNDS and time.perf_counter() > deadline:
            break
        for session, (_, feed), times in zip(sessions, runs, seconds, strict=True):
            if not times or times[-1] < _COLD_SECONDS:
                session.run(feed)  # the other model emptied the caches
            start = time.perf_counter()
            session.run(feed)
            times.append(time.perf_counter() - start)
    return [statistics.median(times) for times in seconds]
