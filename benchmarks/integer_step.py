"""The integer training step's time and peak memory beside a float step's, for docs/benchmarks.md.

    python -m benchmarks.integer_step MODELS [NAME[=BATCH] ...]

MODELS has a folder for each classifier, with model.onnx and calib.npz. The float step is plain
descent with momentum and no quantizer, also as one ONNX graph. Each step runs on onnxruntime with
one thread, in a process of its own.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

import onnxq
from benchmarks.process import RUNNER, markdown, publish
from onnxq.autodiff import backward, trace
from onnxq.graph.builder import Builder, tensor_info
from onnxq.graph.layers import find_layers
from onnxq.graph.read import read_model
from onnxq.prepare import prepare

DEFAULT_MODELS = ["resnet8=64", "resnet18=16", "mobilenetv2=16"]
RATE = 1e-4
HEADERS = ["Model", "Batch", "Integer, ms", "Float, ms", "Speed-up", "Integer, MB", "Float, MB"]


def export_float_step(model, feed, folder):
    graph = prepare(read_model(model))
    builder, logits = Builder.holding(graph), graph.outputs[0].name
    state = {
        t.name: t.values for layer in find_layers(graph).values() for t in layer.node.inputs[1:]
    }
    inputs = [tensor_info(name, values.dtype, values.shape) for name, values in feed.items()]
    examples = trace(builder, inputs, feed)
    hot = builder.op("OneHot", "labels", np.array([examples[logits].shape[1]]), np.float32([0, 1]))
    seed = builder.op("Sub", builder.op("Softmax", logits), hot)
    examples = trace(builder, inputs, feed)
    outputs = []
    for name, gradient in backward(builder, {logits: seed}, list(state), examples)[0].items():
        state[f"{name} velocity"] = np.zeros_like(state[name])
        kept = builder.op("Mul", f"{name} velocity", np.float32(0.9))
        velocity = builder.op("Add", kept, gradient)
        outputs += [
            velocity,
            builder.op("Sub", name, builder.op("Mul", velocity, np.float32(RATE))),
        ]
    inputs += [tensor_info(name, values.dtype, values.shape) for name, values in state.items()]
    folder.mkdir()
    onnx.save(builder.finish(inputs, outputs).embedded(), folder / "step.onnx")
    np.savez(folder / "state.npz", **state)


def row(folder, batch, work):
    with np.load(folder / "calib.npz") as data:
        feed = {name: data[name][:batch].copy() for name in data if name != "labels"}
    feed["labels"] = np.arange(batch) % 2  # what is learned does not change the time
    np.savez(work / "batch.npz", **feed)
    options = {"integer": True, "epochs": 0, "effort": "fast", "max_samples": 4, "lr": RATE}
    options["new_task"] = True
    try:
        onnxq.finetune(folder / "model.onnx", feed, export_step=work / "integer", **options)
    except onnxq.InputError as error:
        return [folder.name, batch, error, *[""] * 4]
    export_float_step(folder / "model.onnx", feed, work / "float")
    (fast, small), (slow, large) = (
        json.loads(
            subprocess.check_output([sys.executable, "-c", RUNNER, work / kind, work / "batch.npz"])
        )
        for kind in ("integer", "float")
    )
    times = [f"{1e3 * fast:.0f}", f"{1e3 * slow:.0f}", f"{slow / fast:.2f}"]
    return [
        folder.name,
        batch,
        *times,
        f"{small / 1e6:.0f}",
        f"{large / 1e6:.0f}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", type=Path)
    parser.add_argument("names", nargs="*", default=DEFAULT_MODELS)
    given = parser.parse_args()
    rows = []
    for name, _, batch in (entry.partition("=") for entry in given.names):
        with tempfile.TemporaryDirectory() as work:
            rows.append(row(given.models / name, int(batch or 16), Path(work)))
    publish("integer-step", markdown(HEADERS, rows))


if __name__ == "__main__":
    main()
