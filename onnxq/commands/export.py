"""`onnxq export`."""

from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from onnxq.backends.c.folder import exported_files, make_vectors, write_folder
from onnxq.backends.integer.extract import check_layers, extract
from onnxq.backends.integer.network import TracedModel
from onnxq.backends.onnx import IntegerIO, ShortBiases
from onnxq.backends.onnx.pairs import load_written
from onnxq.calibrate import open_samples
from onnxq.data import DataSource
from onnxq.errors import InputError
from onnxq.files import PathLike, check_output_folder, staged_folder
from onnxq.graph.edit import Names, downstream
from onnxq.graph.interface import Feed, InputSpec, input_specs, pin_inputs
from onnxq.graph.ops import op_of
from onnxq.graph.program import Program
from onnxq.graph.read import ModelSource, model_files, read_model
from onnxq.options.commands import ExportOptions
from onnxq.options.config import resolve
from onnxq.progress import announce
from onnxq.report.listings import Exported


def export(
    quantized: ModelSource,
    output: PathLike | None = None,
    data: DataSource | None = None,
    **options: Any,
) -> Exported:
    """Write a model to the folder `output`: as C99, and its parameters as .npy files and a header.

    With `data`, each layer's expected outputs and a test program are added. The options are those
    of the command.
    """
    chosen = resolve(ExportOptions, {"output": output, "data": data, **options})
    folder = chosen.require("output")
    inputs = [*model_files(quantized), *chosen.inputs]
    check_output_folder(folder, inputs, exported_files(folder))

    announce("Reading the model")
    program = pin_inputs(read_model(quantized), dict(chosen.input_shape))
    graph, short = load_written(program), ShortBiases.of(program.proto)
    _renumber(graph, {node.name for node in program.proto.graph.node})
    if any(t.dtype == np.uint16 for n in graph.nodes if op_of(n).quantized for t in n.inputs):
        raise InputError("export has no 16-bit activations. Quantize with --activation-bits 8.")
    check_layers(graph)
    feeds = [] if chosen.data is None else _feeds(program, chosen)
    example = feeds[0] if feeds else {spec.name: _ones(spec) for spec in input_specs(program.proto)}
    network = extract(TracedModel(graph, example, short))
    vectors = make_vectors(network, graph, feeds) if feeds else ({}, {})
    announce("Writing the files")
    with staged_folder(folder) as draft:
        return Exported(folder, *write_folder(draft, network, vectors, short, chosen.prefix))


def _renumber(graph: gs.Graph, named: set[str]) -> None:
    """Number unnamed nodes before those that unpack weights, which change with the widths."""
    fed, names = downstream(graph, graph.inputs), Names(named)
    for node in sorted(graph.nodes, key=lambda node: node.outputs[0].name not in fed):
        if node.name not in named:
            node.name = names.fresh(f"{node.op}_")


def _feeds(program: Program, options: ExportOptions) -> list[Feed]:
    """The data is that of the float model, also where this one takes integers."""
    model = program.proto
    ports = IntegerIO.of(model)
    for value in model.graph.input:
        if value.name in ports.inputs:
            value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    samples = open_samples(options.data, options, [model], needs_labels=False, near=[program.path])
    return [ports.encode(batch.feed) for batch in samples.take(options.max_samples).batches(1)]


def _ones(spec: InputSpec) -> Any:
    if (ones := spec.ones()) is None:
        raise InputError(
            f"An export has fixed shapes, and the input {spec.name!r} has none. "
            "Give --input-shape or --data."
        )
    return ones
