"""An onnxruntime session whose failures are short messages."""

import copy
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from onnxq.errors import InputError, brief
from onnxq.graph.interface import Feed
from onnxq.graph.ops import op_named
from onnxq.graph.paging import release_pages
from onnxq.graph.program import Program, model_graphs, model_nodes, op_name

ort.disable_telemetry_events()


class RuntimeFailure(InputError):
    """onnxruntime refused a model or a feed."""


def usable_cores() -> int:
    """Those that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Session:
    """A model on the CPU provider, with the default graph optimizations unless `plain`."""

    def __init__(
        self,
        model: Program | Path,
        threads: int = 0,
        plain: bool = False,
        save_optimized: Path | None = None,
        arena: bool = False,
    ) -> None:
        options = ort.SessionOptions()
        options.log_severity_level = 4
        # Left to choose, it would pin threads to every core of the machine.
        options.intra_op_num_threads = threads or usable_cores()
        # Idle threads that spin, and an arena that never shrinks, would starve numpy in between.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.enable_cpu_mem_arena = arena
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
            if isinstance(model, Program):
                # It drops unused initializers first, and then fails to find them.
                used = {name for node in model_nodes(model.proto) for name in node.input}
                used |= {v.name for graph in model_graphs(model.proto) for v in graph.output}
                self._weights = {
                    name: ort.OrtValue.ortvalue_from_numpy(np.ascontiguousarray(values))
                    for name, values in model.weights.items()
                    if name in used
                }
                options.add_external_initializers(list(self._weights), list(self._weights.values()))
            source = model.proto.SerializeToString() if isinstance(model, Program) else str(model)
            self._session = ort.InferenceSession(
                source, options, providers=["CPUExecutionProvider"], enable_fallback=False
            )
        release_pages()
        self.inputs: list[str] = [value.name for value in self._session.get_inputs()]
        self.outputs: list[str] = [value.name for value in self._session.get_outputs()]
        self.metadata: dict[str, str] = self._session.get_modelmeta().custom_metadata_map

    def run(self, feed: Feed, outputs: Sequence[str] | None = None) -> dict[str, Any]:
        """The outputs by name. Entries of `feed` that the model does not take are ignored."""
        names = self.outputs if outputs is None else list(outputs)
        with _explained("run"):
            values = self._session.run(names, {n: feed[n] for n in self.inputs if n in feed})
        return dict(zip(names, values, strict=True))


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
        raise RuntimeFailure(
            f"onnxruntime cannot {action} the model: {brief(Exception(cause), 400)}"
        ) from error
