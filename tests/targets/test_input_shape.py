import pytest

import onnxq
from onnxq.graph.program import declared_shape
from tests.support import normal, op_types, run, sqnr, text_model

SOURCE = text_model(
    """open (float[N, 4, H, W] x) => (float[N, ?] y) {
    a = Conv(x, w)  n = Shape <end = 1> (a)  s = Concat <axis = 0> (n, rest)
    y = Reshape(a, s) }""",
    w=normal(2, 4, 3, 3),
    rest=[-1],
)
SAMPLES = normal(7, 4, 6, 5)


@pytest.mark.parametrize(
    ("given", "batch"), [("x=1x4x6x5", 1), ("2x4x6x5", 2), ({"x": (3, 4, 6, 5)}, 3)]
)
def test_a_pinned_model_has_only_fixed_shapes_and_is_checked_against_the_open_one(given, batch):
    model = onnxq.quantize(
        SOURCE, SAMPLES, input_shape=given, all_integer=True, effort="fast"
    ).model
    shapes = [declared_shape(v.type.tensor_type) for v in [*model.graph.input, *model.graph.output]]
    assert shapes == [(batch, 4, 6, 5), (batch, 24)] and "Shape" not in op_types(model)
    feed = {"x": SAMPLES[:batch]}
    assert sqnr(run(SOURCE, feed)[0], run(model, feed)[0]) > 30
    checked = onnxq.check(SOURCE, model, SAMPLES)
    assert checked.samples == 7 and checked.sqnr_db > 30


def test_inspect_counts_at_the_pinned_shape():
    assert onnxq.inspect(SOURCE, input_shape="x=1x4x6x5").macs == 24 * 36


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("xx=1x4x6x5", "not an input. Did you mean 'x'"),
        ("x=1x4x6", r"declares \?x4x\?x\?"),
        ("x=1x3x6x5", "keep the sizes"),
        ("x=1,4,6,5", "like image=1x3x224x224"),
        ("x=0x4x6x5", "greater than 0"),
        (["x=1x4x6x5", "x=2x4x6x5"], "each input once"),
        ("x=1x4x999999x999999", "limit"),
        ("x=1x4x7x7", "shape"),
    ],
)
def test_a_wrong_shape_is_refused(given, message):
    with pytest.raises(onnxq.InputError, match=message):
        onnxq.quantize(SOURCE, SAMPLES, input_shape=given)
