import io

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxq.archive import read_archive, write_archive
from onnxq.backends.onnx.writer import emit
from onnxq.graph.layers import find_layers
from onnxq.options.groups import ConversionOptions
from onnxq.pipeline import build
from onnxq.spec.plan import LayerPlan, PerWeight
from onnxq.train.stored import load_model, plain
from tests.random_graphs import random_models
from tests.support import normal, text_model
from tests.train.tasks import classifier, unlabelled
from tests.written import job_of


def fitted(model, data, plan=None, **options):
    chosen = ConversionOptions.checked({"data": data, "effort": "fast", **options})
    job = job_of(model, chosen)
    return job, build(job, {**job.choices.plan, **(plan or {})})


def through_a_file(model):
    write_archive(file := io.BytesIO(), plain(model))
    return read_archive(file, 2**24)[0]


def assert_comes_back(job, model):
    back = load_model(through_a_file(model))
    before, after = (
        emit(each, job.scheme).finish(job.samples.declared, job.original.proto.graph.output)
        for each in (model, back)
    )
    assert after.embedded() == before.embedded()
    for name, layer in find_layers(model.lowered.graph).items():
        np.testing.assert_array_equal(find_layers(back.lowered.graph)[name].weight, layer.weight)


@settings(max_examples=15)
@given(random_models(most_steps=5), st.sampled_from([3, 8]))
def test_random_models_come_back_node_for_node(case, bits):
    data = [feed for seed in range(3) for feed in case.feeds(seed=seed)]
    assert_comes_back(*fitted(case.model, data, weight_bits=bits, activation_bits=bits))


@pytest.mark.parametrize("options", [{"integer_io": True, "bias_bits": 8}, {"target": "web"}])
def test_gates_and_mixed_widths_come_back(options):
    plan = {
        "first": LayerPlan((8, 3) * 4, 8),
        "second": LayerPlan(PerWeight(8, 3, normal(8, 8, 3, 3) > 1), 5),
    }
    assert_comes_back(*fitted(classifier(activation="HardSwish"), unlabelled(8), plan, **options))


def test_bodies_and_the_bias_of_a_matmul_come_back():
    text = """g (float[N,3,8] x) => (float[N,3,8] y) {
        m = MatMul(x, w) a = Add(m, b) s = ReduceSum<keepdims=0>(x) c = Greater(s, zero)
        y = If(c) <
            then_branch = t () => (float[N,3,8] p) { p = MatMul(a, v) },
            else_branch = e () => (float[N,3,8] q) { q = LeakyRelu<alpha=0.3>(a) }> }"""
    model = text_model(text, w=normal(8, 8), v=normal(8, 8, seed=1), b=normal(8), zero=0.0)
    assert_comes_back(*fitted(model, {"x": normal(8, 3, 8)}))


def naming_a_file(record):
    graph = record["lowered"]["graph"]
    model = onnx.ModelProto.FromString(graph["proto"].tobytes())
    outside = onnx.TensorProto(data_location=onnx.TensorProto.EXTERNAL)
    model.graph.node[0].attribute.append(onnx.helper.make_attribute("value", outside))
    graph["proto"] = np.frombuffer(model.SerializeToString(), np.uint8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda record: record["activations"].popitem(), "encodings do not fit"),
        (lambda record: record["reads"].pop("last"), "placement does not fit"),
        (lambda record: record["layers"]["last"].update(scales=np.ones(3)), "values of 'last'"),
        (naming_a_file, "names another file"),
    ],
)
def test_parts_that_do_not_fit_together_are_refused(change, message):
    change(record := through_a_file(fitted(classifier(), unlabelled(8))[1]))
    with pytest.raises(ValueError, match=message):
        load_model(record)
