"""Running a pass on a model, and holding the result against onnxruntime's."""

import numpy as np
import onnx
import onnxruntime as ort

from onnxq.graph.builder import Builder
from onnxq.graph.edit import all_nodes
from onnxq.graph.interface import input_specs
from onnxq.graph.load import load_graph
from onnxq.graph.read import read_model
from onnxq.prepare import prepare
from onnxq.prepare.opset import raise_opset
from onnxq.prepare.shapes import infer_shapes
from tests.support import normal


def loaded(model):
    graph = load_graph(read_model(model))
    infer_shapes(graph)
    return graph


def ops(graph):
    return [node.op for node in all_nodes(graph)]


def written(graph, model):
    inputs = [value for value in model.graph.input if value.name in {t.name for t in graph.inputs}]
    return Builder.holding(graph).finish(inputs, model.graph.output).embedded()


def run_as_written(model, feed):
    """Without onnxruntime's own rewrites, which could hide or add a fault."""
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model.SerializeToString(), options).run(None, feed)


def assert_same_function(graph, model, tolerance=2e-5, **given):
    """Inputs that are not given are drawn at random, with 2 for each dynamic size."""
    feed = {
        spec.name: normal(*(s if isinstance(s, int) else 2 for s in spec.shape), std=2)
        for spec in input_specs(model)
        if spec.name not in given
    } | given
    result = written(graph, model)
    onnx.checker.check_model(result, full_check=True)
    for want, got in zip(run_as_written(model, feed), run_as_written(result, feed), strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        room = tolerance * np.abs(want[np.isfinite(want)]).max(initial=0.1)
        np.testing.assert_allclose(got, want, rtol=0, atol=room)


def applied(rewrite, model, **given):
    """The graph after a pass that must change it, keep its function and then be done."""
    graph = loaded(model)
    assert rewrite(graph)
    raise_opset(graph)
    assert_same_function(graph, model, **given)
    infer_shapes(graph)
    assert not rewrite(graph)
    return graph


def declines(rewrite, model):
    graph = loaded(model)
    before = written(graph, model)
    return not rewrite(graph) and written(graph, model) == before


def prepared(model, **given):
    graph = prepare(read_model(model))
    assert_same_function(graph, model, **given)
    return graph
