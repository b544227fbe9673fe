"""Random models on LiteRT, against onnxruntime."""

import math

import numpy as np
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from onnxq.backends.tflite.flatbuffer import Tensor, pack
from onnxq.backends.tflite.subgraph import Subgraph
from onnxq.backends.tflite.subgraph import Value as View
from tests import random_graphs as graphs
from tests.backends.tflite.litert import converted, float_codes, likeness, on_litert


def shuffle(w, x):
    first, axes = w.channels_first(x), len(x.shape)
    apart = w.op("Reshape", first.name, np.array([0, 2, -1, *first.shape[1:]]))
    mixed = w.op("Transpose", apart, perm=[0, 2, 1, *range(3, axes + 2)])
    return w.like(first.named(w.op("Reshape", mixed, np.array([0, *first.shape]))), x)


def flatten(w, x):
    return graphs.Value(w.op("Flatten", x.name), (math.prod(x.shape),), last=True)


def crop(w, x):
    if len(x.shape) == 1:
        return x
    axis, step = (0 if x.last else 1), w.pick(1, 2, -1)
    kept = range(x.shape[axis])[::step]
    bounds = [kept.start], [99 * step], [axis + 1], [step]
    shape = (*x.shape[:axis], len(kept), *x.shape[axis + 1 :])
    return graphs.Value(w.op("Slice", x.name, *map(np.array, bounds)), shape, x.last)


STEPS = (
    *(s for s in graphs.STEPS if s not in (graphs.layer_norm, graphs.branch)),
    shuffle,
    flatten,
    crop,
)
FEW = settings(max_examples=15, phases=[Phase.generate])  # shrinking would take minutes


@FEW
@given(graphs.random_models(STEPS))
def test_in_float_the_file_is_the_same_function(drawn):
    assert likeness(drawn.model, converted(drawn.model, 8, keep_float="*")) > 60


@FEW
@given(graphs.random_models(STEPS, most_steps=6))
def test_in_integers_the_file_is_near(drawn):
    content = converted(drawn.model, 12, quantize_outputs=True)
    assert not float_codes(content)
    assert likeness(drawn.model, content) > 15


@given(st.data())
def test_any_reshapes_and_transposes_give_what_numpy_does(data):
    shapes = st.sampled_from([(1, 2, 3, 4), (1, 24), (4, 6), (1, 3, 1, 8), (2, 2, 3, 2), (1, 6, 4)])
    source = np.arange(24, dtype=np.float32).reshape(data.draw(shapes))
    port, subgraph = Tensor(source.shape, name="x"), Subgraph()
    view, expected = View.of(port), source
    for shape in data.draw(st.lists(shapes, min_size=1, max_size=3)):
        perm = data.draw(st.permutations(range(len(shape))))
        view, expected = (
            view.reshaped(shape).transposed(perm),
            expected.reshape(shape).transpose(perm),
        )
    order = tuple(data.draw(st.permutations(range(expected.ndim))))
    result = subgraph.arranged(view, order)
    result = subgraph.reshape(result, result.shape)
    result.name = "y"
    got = on_litert(pack([port], [result], subgraph.made, {}))({"x": source})["y"]
    np.testing.assert_array_equal(got, expected.transpose(order))
