"""Running and reading a .tflite file with LiteRT's own tools, and nothing of onnxq's."""

import json
import re
import subprocess
import sys

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import onnxq
from tests.support import normal, run, sqnr

CODES = {number: name for name, number in vars(schema.BuiltinOperator).items()}
TYPES = {number: name for name, number in vars(schema.TensorType).items()}


def parsed(content):
    return schema.ModelT.InitFromPackedBuf(content)


def operators(content):
    """Each operator's name, and the types of its inputs and then its output."""
    model = parsed(content)
    (graph,) = model.subgraphs
    return [
        (
            CODES[model.operatorCodes[operator.opcodeIndex].builtinCode],
            [TYPES[graph.tensors[i].type] for i in [*operator.inputs, *operator.outputs]],
        )
        for operator in graph.operators
    ]


def codes(content):
    return [code for code, _ in operators(content)]


def float_codes(content):
    """The operators that touch floats, besides the conversions."""
    found = (code for code, types in operators(content) if "FLOAT32" in types)
    return [code for code in found if "QUANTIZE" not in code]


def channels_last(content):
    model = parsed(content)
    (entry,) = (entry for entry in model.metadata if entry.name == b"onnxq.layout")
    return json.loads(bytes(model.buffers[entry.buffer].data))["channels_last"]


def on_litert(content, builtin=False):
    """A function from one feed to the outputs. Unless `builtin`, XNNPACK runs what it can."""
    kind = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES if builtin else OpResolverType.AUTO
    interpreter = Interpreter(
        model_content=content, num_threads=1, experimental_op_resolver_type=kind
    )
    return lambda feed: interpreter.get_signature_runner()(**feed)


def on_micro(content):
    from tflite_micro.python.tflite_micro.runtime import Interpreter

    interpreter, (graph,) = (
        Interpreter.from_bytes(content, arena_size=2**22),
        parsed(content).subgraphs,
    )
    inputs, outputs = (
        [graph.tensors[i].name.decode() for i in s] for s in (graph.inputs, graph.outputs)
    )

    def invoke(feed):
        for index, name in enumerate(inputs):
            interpreter.set_input(feed[name], index)
        interpreter.invoke()
        return {name: interpreter.get_output(index).copy() for index, name in enumerate(outputs)}

    return invoke


def cpu_operators(file, folder):
    """How many Vela leaves off an Ethos-U55."""
    options = "--accelerator-config", "ethos-u55-128", "--output-dir", folder
    printed = subprocess.check_output(
        [sys.executable, "-m", "ethosu.vela", file, *options], text=True
    )
    return int(re.search(r"CPU operators = (\d+)", printed)[1])


def samples(model, count, seed=0):
    """Normal noise, in the shapes that the model takes."""
    shapes = {
        value.name: [dim.dim_value or 1 for dim in value.type.tensor_type.shape.dim]
        for value in model.graph.input
    }
    return [
        {
            name: normal(*shape, seed=seed + i + 500 * k)
            for k, (name, shape) in enumerate(shapes.items())
        }
        for i in range(count)
    ]


def converted(model, count=24, **options):
    chosen = {"target": "tflite", "effort": "fast", "force": True} | options
    return onnxq.quantize(model, samples(model, count), **chosen).model


def likeness(model, content, runtime=on_litert, feeds=None):
    """The lowest SQNR of an output against onnxruntime's, on samples that calibration saw."""
    invoke, turned, feeds = runtime(content), channels_last(content), feeds or samples(model, 8)
    expected, got = [run(model, feed) for feed in feeds], []
    for feed in feeds:
        given = {n: np.moveaxis(v, 1, -1).copy() if n in turned else v for n, v in feed.items()}
        found = {n: np.moveaxis(v, -1, 1) if n in turned else v for n, v in invoke(given).items()}
        got.append([found[output.name] for output in model.graph.output])
        assert [values.shape for values in got[-1]] == [values.shape for values in expected[0]]
    return min(map(sqnr, zip(*expected, strict=True), zip(*got, strict=True)))
