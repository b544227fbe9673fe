from hypothesis import given

from onnxq.graph.layers import find_layers
from onnxq.prepare import PASSES
from onnxq.prepare.opset import raise_opset
from onnxq.prepare.shapes import infer_shapes
from tests.prepare.checks import assert_same_function, loaded, ops, prepared
from tests.random_graphs import random_models


@given(random_models())
def test_every_pass_keeps_the_function(case):
    graph = loaded(case.model)
    for rewrite in [raise_opset, *(rewrite for _, passes in PASSES for rewrite in passes)]:
        if rewrite(graph):
            raise_opset(graph)
            assert_same_function(graph, case.model, tolerance=1e-4, **case.feeds()[0])
            infer_shapes(graph)


@given(random_models())
def test_a_prepared_graph_has_plain_layers_and_no_spelled_out_ops(case):
    graph = prepared(case.model, tolerance=1e-4, **case.feeds()[0])
    layers = find_layers(graph).values()
    assert layers
    assert not [layer.weight_only for layer in layers if layer.weight_only and not layer.nested]
    assert not {"Constant", "Dropout", "Max", "Min", "Exp", "Pow", "Pad"} & set(ops(graph))
