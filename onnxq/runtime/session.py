"""An onnxruntime session whose failures are short messages, and its kernels and its speed."""

import copy
import os
import re
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from onnxq.errors import InputError, brief
from onnxq.graph.interface import Feed
from onnxq.graph.ops import op_named
from onnxq.graph.paging import LARGE_FILE, release_pages
from onnxq.graph.program import Program, is_sub_byte, model_graphs, model_nodes, op_name, raw_data

ort.disable_telemetry_events()

_INTEGER_KERNELS = {
    "ConvInteger", "DynamicQuantizeLSTM", "DynamicQuantizeMatMul", "MatMulInteger",
    "MatMulIntegerToFloat", "QAttention",
    "QGemm", "QLinearConv", "QLinearConvTranspose", "QLinearMatMul",
}  # fmt: skip
_FLOAT_KERNELS = {
    "Attention", "Conv", "ConvTranspose", "Einsum", "FusedConv", "FusedGemm", "FusedMatMul", "Gemm",
    "GRU", "LSTM", "MatMul", "MatMulNBits", "RNN",
}  # fmt: skip
INT8_ACCURACY_LEVEL = 4  # at which MatMulNBits multiplies in integers
_CGROUP = Path("/sys/fs/cgroup")
_FEWEST_ROUNDS, _MOST_ROUNDS, _SECONDS = 3, 100, 0.2
_COLD_SECONDS = 0.07  # a longer run hardly gains from warm caches


class RuntimeFailure(InputError):
    """A runtime refused a model or a feed."""


def usable_cores() -> int:
    """Those that this process may run on, and no more than a container's quota keeps busy."""
    own = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(own, _cpu_quota(_CGROUP) or own)


@cache
def _cpu_quota(cgroup: Path) -> int | None:
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # no limit is "max" or -1
            quota, period = (int(n) for name in names for n in (cgroup / name).read_text().split())
            return -(-quota // period) if quota > 0 else None
    return None


@dataclass
class _Meter:
    folder: str
    sessions: list[ort.InferenceSession] = field(default_factory=list)


_METER: ContextVar[_Meter] = ContextVar("meter")


def peak_bytes(work: Callable[[], object]) -> int:
    """The most that tensors took at once, in any session with an arena that `work` opens."""
    with tempfile.TemporaryDirectory() as folder:
        token = _METER.set(meter := _Meter(folder))
        try:
            work()
        finally:
            _METER.reset(token)
            profiles = [Path(session.end_profiling()) for session in meter.sessions]
        return max((size for path in profiles for size in _held_bytes(path)), default=0)


def _held_bytes(profile: Path) -> Iterator[int]:
    """As each node ends, and with its scratch space where that set a new peak.

    The arena may give a tensor up to twice what it asks for. Nothing touches that excess.
    """
    before = 0
    for event in profile.read_bytes().splitlines():  # as JSON, a quote in a name would break it
        sizes = {key: int(size) for key, size in re.findall(rb'"mem_(\w+)"\W+(\d+)', event)}
        if (peak := sizes.get(b"in_use_peak")) is not None:
            scratch = peak - sizes[b"bytes_in_use"] if peak > before else 0
            yield sizes[b"bytes_requested_in_use"] + scratch
            before = peak


class Session:
    """A model on the CPU provider, with the default graph optimizations unless `plain`.

    `as_written` leaves out only those that fuse Q and DQ nodes into integer kernels. A
    `planned` one lays out its tensors after a first run, which pays only over many more.
    """

    def __init__(
        self,
        model: Program | Path,
        threads: int = 0,
        plain: bool = False,
        save_optimized: Path | None = None,
        arena: bool = False,
        as_written: bool = False,
        planned: bool = True,
    ) -> None:
        options = ort.SessionOptions()
        options.log_severity_level = 4
        # Left to choose, it would pin threads to every core of the machine.
        options.intra_op_num_threads = threads or usable_cores()
        # Idle threads that spin, and an arena that never shrinks, would starve numpy in between.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.enable_cpu_mem_arena = arena
        options.add_session_config_entry("session.disable_quant_qdq", str(int(as_written)))
        if profiled := _METER.get(None) if arena else None:
            options.enable_profiling = True
            options.profile_file_prefix = f"{profiled.folder}/{len(profiled.sessions)}"
        # Without an arena it runs only a few times, which does not pay for packing much.
        in_place = not arena and _has_large_floats(model)
        if in_place or (plain and not arena):
            options.add_session_config_entry("session.disable_prepacking", "1")
        options.enable_mem_pattern = planned and not plain  # quadratic in a large graph's size
        if plain:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        if save_optimized:
            options.optimized_model_filepath = str(save_optimized)
            options.add_session_config_entry(
                "session.optimized_model_external_initializers_file_name", "optimized.data"
            )
        self.random = isinstance(model, Program) and has_random_ops(model.proto)
        if isinstance(model, Program) and self.random:
            model = _seeded(model)
        release_pages()  # the session makes its own copy of the weights
        with _explained("load"):
            source: Path | bytes
            if isinstance(model, Program):
                source, self._weights = _lend_weights(model, options, in_place)
            else:
                source = model
            self._session = ort.InferenceSession(
                source, options, providers=["CPUExecutionProvider"], enable_fallback=False
            )
        release_pages()
        if profiled:
            profiled.sessions.append(self._session)
        self.inputs: list[str] = [value.name for value in self._session.get_inputs()]
        self.outputs: list[str] = [value.name for value in self._session.get_outputs()]
        self.metadata: dict[str, str] = self._session.get_modelmeta().custom_metadata_map

    def run(self, feed: Feed, outputs: Sequence[str] | None = None) -> dict[str, Any]:
        """The outputs by name. Entries of `feed` that the model does not take are ignored."""
        names = self.outputs if outputs is None else list(outputs)
        with _explained("run"):
            values = self._session.run(names, {n: feed[n] for n in self.inputs if n in feed})
        return dict(zip(names, values, strict=True))

    def takes(self, feed: Feed) -> bool:
        with suppress(RuntimeFailure):
            self.run(feed)
            return True
        return False


def _lend_weights(
    program: Program, options: ort.SessionOptions, in_place: bool
) -> tuple[bytes, object]:
    """The model to load, and what must stay alive for as long as the session does.

    The session copies a tensor, but can read a file in place, and takes 4-bit values only so.
    """
    # It drops unused initializers first, and then fails to find them.
    model, used = program.proto, {name for n in model_nodes(program.proto) for name in n.input}
    used |= {v.name for graph in model_graphs(model) for v in graph.output}
    weights = {name: values for name, values in program.weights.items() if name in used}
    files = {
        n: raw_data(values) for n, values in weights.items() if in_place or is_sub_byte(values)
    }
    tensors = {
        name: ort.OrtValue.ortvalue_from_numpy(np.ascontiguousarray(values))
        for name, values in weights.items()
        if name not in files
    }
    options.add_external_initializers(list(tensors), list(tensors.values()))
    if files:
        model, places = copy.deepcopy(model), {name: str(n) for n, name in enumerate(files)}
        for tensor in (tensor for tensor in model.graph.initializer if tensor.name in files):
            tensor.external_data[0].value = places[tensor.name]
        options.add_session_config_entry(
            "session.use_external_initializer_file_buffers_directly", "1"
        )
        options.add_external_initializers_from_files_in_memory(
            list(places.values()), list(files.values()), [data.nbytes for data in files.values()]
        )
    return model.SerializeToString(), (tensors, files)


def _has_large_floats(model: Program | Path) -> bool:
    """Whether they are so many that a session should neither copy nor pack them."""
    weights = model.weights.values() if isinstance(model, Program) else ()
    sizes = [values.nbytes for values in weights if values.dtype == np.float32]
    return sum(sizes) - max(sizes, default=0) > LARGE_FILE


def has_random_ops(model: onnx.ModelProto) -> bool:
    return any(op_named(op_name(node)).random for node in model_nodes(model))


def _seeded(program: Program) -> Program:
    """A copy whose random ops give the same numbers in every new session."""
    model = copy.deepcopy(program.proto)
    drawing = (node for node in model_nodes(model) if op_named(op_name(node)).random)
    seen: Counter[str] = Counter()
    for node in drawing:
        seen[node.op_type] += 1
        if all(entry.name != "seed" for entry in node.attribute):
            node.attribute.append(onnx.helper.make_attribute("seed", float(seen[node.op_type])))
    return Program(model, program.weights)


@contextmanager
def _explained(action: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # onnxruntime's errors share no base class
        # Its messages quote the C++ file and function that failed.
        cause = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : |\S+\.(cc|h):\d+ ", "", str(error))
        cause = brief(cause, 400)
        raise RuntimeFailure(f"onnxruntime cannot {action} the model: {cause}") from error


def count_kernels(model: Program | Path) -> tuple[int, int]:
    """How many convolutions and matrix products onnxruntime runs in integers, and in float."""
    with tempfile.TemporaryDirectory() as folder:
        optimized = Path(folder) / "optimized.onnx"
        Session(model, threads=1, save_optimized=optimized)
        nodes = model_nodes(onnx.load(optimized, load_external_data=False))
    kinds = [_is_integer(n) for n in nodes if n.op_type in _INTEGER_KERNELS | _FLOAT_KERNELS]
    return kinds.count(True), kinds.count(False)


def _is_integer(kernel: onnx.NodeProto) -> bool:
    rounds = any(
        a.name == "accuracy_level" and a.i == INT8_ACCURACY_LEVEL for a in kernel.attribute
    )
    return rounds or kernel.op_type in _INTEGER_KERNELS


def latencies(*runs: Callable[[], object]) -> list[float]:
    """Median seconds that each takes. They take turns, so that noise hits both."""
    seconds: list[list[float]] = [[] for _ in runs]
    deadline = time.perf_counter() + _SECONDS
    for done in range(_MOST_ROUNDS):
        if done >= _FEWEST_ROUNDS and time.perf_counter() > deadline:
            break
        for run, times in zip(runs, seconds, strict=True):
            if not times or times[-1] < _COLD_SECONDS:
                run()  # the other model emptied the caches
            start = time.perf_counter()
            run()
            times.append(time.perf_counter() - start)
    return [statistics.median(times) for times in seconds]
