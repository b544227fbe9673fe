"""Qualcomm's HTP backend, which on x86 compiles a model and runs it in a simulator."""

import json
import tempfile
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

ABSENT = None if find_spec("onnxruntime_qnn") else "needs `pip install --no-deps onnxruntime-qnn`"
_FLOAT_TYPES = (0x216, 0x232)  # QNN_DATATYPE_FLOAT_16 and _32
_CONVERSIONS = ("Cast", "Quantize", "Dequantize")


@dataclass(frozen=True)
class Compiled:
    session: ort.InferenceSession
    nodes: list[str]  # the op types that onnxruntime is left with
    float_ops: list[str]  # QNN's own ops that touch floats, other than conversions

    @property
    def whole(self):
        return self.nodes == ["EPContext"] and not self.float_ops

    def outputs(self, samples):
        """The first output for each sample of a model with one input."""
        (name,) = (value.name for value in self.session.get_inputs())
        return np.concatenate([self.session.run(None, {name: one[None]})[0] for one in samples])


@cache
def _provider():
    import onnxruntime_qnn as qnn

    ort.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
    devices = [device for device in ort.get_ep_devices() if device.ep_name == qnn.EP_NAME]
    return devices, qnn.get_qnn_htp_path()


def compile_on_htp(model, **sizes):
    devices, backend = _provider()
    with tempfile.TemporaryDirectory() as folder:
        context, options = Path(folder) / "context.onnx", ort.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        options.add_session_config_entry("ep.context_enable", "1")
        options.add_session_config_entry("ep.context_file_path", str(context))
        for name, size in sizes.items():
            options.add_free_dimension_override_by_name(name, size)
        settings = {"backend_path": backend, "offload_graph_io_quantization": "0"}
        dump = {"dump_json_qnn_graph": "1", "json_qnn_graph_dir": folder}
        options.add_provider_for_devices(devices, settings | dump)
        source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
        session = ort.InferenceSession(source, options, enable_fallback=False)
        nodes = [node.op_type for node in onnx.load(context).graph.node]
        dumps = [json.loads(file.read_text()) for file in Path(folder).glob("*.json")]
    graphs = [dump["graph"] for dump in dumps if "graph" in dump]
    assert graphs, "QNN took no part of the model"
    return Compiled(session, nodes, [op for graph in graphs for op in _float_ops(graph)])


def _float_ops(graph):
    floats = {name for name, t in graph["tensors"].items() if t["data_type"] in _FLOAT_TYPES}
    return [
        node["type"]
        for node in graph["nodes"].values()
        if node["type"] not in _CONVERSIONS
        and floats.intersection(node["input_names"] + node["output_names"])
    ]
