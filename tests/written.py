"""Looking into a written model with onnx and onnxruntime alone."""

import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import onnxq
from onnxq import pipeline
from tests.support import normal, run, sqnr

MODELS = Path(__file__).parents[1] / "models"
DIGITS, DIGITS_CALIB, DIGITS_EVAL = (MODELS / n for n in ("digits.onnx", "calib.npz", "eval.npz"))
FLOAT_KERNELS = {"Conv", "FusedConv", "ConvTranspose", "Gemm", "FusedGemm", "MatMul", "FusedMatMul"}


def digits(path=DIGITS_CALIB, count=32):
    return {"image": np.load(path)["image"][:count].astype(np.float32)}


def weight(*shape, seed=0, fan_in=None):
    """Weights that keep a signal's size, with output channels first."""
    return normal(*shape, seed=seed, std=(fan_in or np.prod(shape[1:])) ** -0.5)


def nodes_of(graph):
    inner = (a.g for node in graph.node for a in node.attribute if a.HasField("g"))
    return [*graph.node, *(node for body in inner for node in nodes_of(body))]


def kernels(model):
    """The ops that onnxruntime really runs, those in bodies too."""
    with tempfile.TemporaryDirectory() as folder:
        options = ort.SessionOptions()
        options.log_severity_level = 4
        options.optimized_model_filepath = f"{folder}/optimized.onnx"
        ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        return Counter(
            node.op_type for node in nodes_of(onnx.load(f"{folder}/optimized.onnx").graph)
        )


def values_of(model, names, feed=None):
    """Any tensors of the model, stored or computed."""
    exposed = onnx.ModelProto.FromString(model.SerializeToString())
    stored = {t.name: onnx.numpy_helper.to_array(t) for t in model.graph.initializer}
    computed = [name for name in dict.fromkeys(names) if name not in stored]
    del exposed.graph.output[:]
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in computed)
    found = stored | (dict(zip(computed, run(exposed, feed), strict=True)) if computed else {})
    return [found[name] for name in names]


def dequantized_operands(model, index, feed=None):
    """For each Conv and Gemm with a DQ at this operand: the node, the integers and the scales."""
    makers = {node.output[0]: node for node in model.graph.node}
    layers = [node for node in model.graph.node if node.op_type in ("Conv", "Gemm")]
    pairs = [(node, makers.get(node.input[index])) for node in layers]
    pairs = [(node, dq) for node, dq in pairs if dq and dq.op_type == "DequantizeLinear"]
    found = values_of(model, [name for _, dq in pairs for name in dq.input[:2]], feed)
    return list(zip((node for node, _ in pairs), found[::2], found[1::2], strict=True))


def wide_share(model, original):
    """Numbers stored in more than 8 bits, as a share of the original's."""

    def wide(graph):
        arrays = [onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer]
        bodies = [a.g for node in graph.node for a in node.attribute if a.HasField("g")]
        return sum(a.size for a in arrays if a.itemsize > 1) + sum(map(wide, bodies))

    return wide(model.graph) / wide(original.graph)


def convert(model, draw, count=32, **options):
    """Quantize on `draw(0)`, `draw(1)`, ...: the result, and its lowest SQNR on later feeds."""
    result = onnxq.quantize(model, [draw(seed) for seed in range(count)], **options)
    onnx.checker.check_model(result.model, full_check=True)
    stored = {tensor.name for tensor in model.graph.initializer}
    assert list(result.model.graph.input) == [v for v in model.graph.input if v.name not in stored]
    assert result.model.graph.output == model.graph.output
    unseen = [draw(seed) for seed in range(1000, 1008)]
    expected, got = ([run(m, feed) for feed in unseen] for m in (model, result.model))
    floats = [i for i, out in enumerate(expected[0]) if np.asarray(out).dtype.kind == "f"]
    joined = [
        [np.concatenate([outs[i] for outs in side], None) for i in floats]
        for side in (expected, got)
    ]
    return result, min(map(sqnr, *joined))


def noise(*shape, name="x"):
    return lambda seed: {name: normal(*shape, seed=seed)}


def job_of(model, options):
    """The job that the pipeline hands to its strategy."""

    class Started(Exception):
        pass

    def strategy(job, build):
        raise Started(job)

    with pytest.raises(Started) as caught:
        pipeline.convert(model, options, strategy)
    return caught.value.args[0]
