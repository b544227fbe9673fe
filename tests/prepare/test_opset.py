import numpy as np
import pytest

from onnxq.errors import InputError
from tests.prepare.checks import ops, prepared
from tests.support import normal, text_model

CONSTANTS = {
    "up": [1, 1, 2.5, 3.0],
    "down": [1, 1, 0.6, 0.7],
    "mixed": [1, 1, 0.6, 2.5],
    "ones": np.ones(4),
    "cube": np.abs(normal(3, 4, 5)),
    "second": np.int64([1]),
    "none": np.zeros(0),
    "sizes": np.int64([2, 3, 7, 9]),
    "v": [0.5, 1.0, 2.0],
    "rows": np.zeros((1, 3, 4, 5), np.int64),
    "row": normal(1, 3, 4, 5),
    "boxes": [[0.5, 0.5, 3.0, 2.5]],
    "five": normal(5),
    "first": np.int64([0]),
    "w": normal(3, 3, 1, 1),
}


def old_model(opset, body):
    text = f"g (float[2,3,4,5] x) => (float[A,B,C,D] y) {{ {body} }}"
    return text_model(text, opset=opset, **CONSTANTS)


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (6, "c = Conv(x, w) y = Relu(c)"),
        (7, "y = Upsample <scales = [1.0, 1.0, 2.0, 3.0]> (x)"),
        (7, "y = BatchNormalization <spatial = 1> (x, v, v, v, v)"),
        (7, "y = ImageScaler <scale = 0.5, bias = [1.0, 2.0, 3.0]> (x)"),
        (8, "y = Affine <alpha = 0.5, beta = 2.0> (x)"),
        (7, "y = BatchNormalization <spatial = 0> (x, cube, cube, cube, cube)"),
        (7, "y = MeanVarianceNormalization <across_channels = 1> (x)"),
        (8, "y = MeanVarianceNormalization <normalize_variance = 0> (x)"),
        (8, "y = Scale <scale = 3.0> (x)"),
        (9, "y = ScaledTanh <alpha = 1.5, beta = 0.4> (x)"),
        (9, "y = ParametricSoftplus <alpha = 1.5, beta = 0.4> (x)"),
        (9, "y = Crop <border = [1, 2, 0, 1]> (x)"),
        (9, "y = Crop <border = [2, 1, 0, 0], scale = [3, 2]> (x)"),
        (9, "y = DynamicSlice(x, first, second, second)"),
        (9, "d, mask = Dropout(x) y = Add(d, mask)"),
        (11, "d, mask = Dropout(x) y = Where(mask, d, row)"),
        (9, "a = Abs(v) b = Neg(v) y, m, s, t, u = BatchNormalization(x, v, v, b, a)"),
        (9, "s = Mul(up, ones) y = Upsample(x, s)"),
        (10, "y = Resize(x, mixed)"),
        (10, "s = Mul(down, ones) y = Resize(x, s)"),
        (10, "m = ReduceMax <keepdims = 0> (x) z = Sub(m, m) s = Add(mixed, z) y = Resize(x, s)"),
        (9, "y = Upsample(x, up)"),
        (9, 'y = Upsample <mode = "linear"> (x, up)'),
        (9, "y = Slice <starts = [1], ends = [3], axes = [2]> (x)"),
        (9, "y = Slice <starts = [1], ends = [2]> (x)"),
        (9, "y, i = TopK <k = 2> (x)"),
        (9, "y = Scatter(x, rows, row)"),
        (9, "y, mask = Dropout <ratio = 0.3> (x)"),
        (10, "y = Resize(x, up)"),
        (10, "y = Resize(x, down)"),
        (10, 'y = Resize <mode = "linear"> (x, down)'),
        (10, "y = Clip <max = 0.5> (x)"),
        (10, "y = Pad <pads = [0, 0, 1, 2, 0, 0, 3, 0], value = 1.5> (x)"),
        (11, "y = Resize(x, none, none, sizes)"),
        (11, 'y = Resize <coordinate_transformation_mode = "tf_half_pixel_for_nn"> (x, none, up)'),
        (11, "y = Softmax(x)"),
        (11, "y = LogSoftmax <axis = -2> (x)"),
        (11, "y = Hardmax <axis = 2> (x)"),
        (12, "s = ReduceSum <axes = [1], keepdims = 0> (x) y = Unsqueeze <axes = [0]> (s)"),
        (12, "a, y = Split <axis = 1, split = [1, 2]> (x)"),
        (12, "r = RoiAlign(x, boxes, first) n = LayerNormalization(x, five) y = Add(n, r)"),
    ],
)
def test_old_ops_keep_their_meaning(opset, body):
    model = old_model(opset, body)
    assert prepared(model).opset >= 14


def test_a_softmax_over_the_last_axis_needs_no_flattening():
    assert ops(prepared(old_model(11, "y = Softmax <axis = 3> (x)"))) == ["Softmax"]


def test_scales_that_fold_leave_one_resize():
    assert ops(prepared(old_model(10, "s = Mul(up, ones) y = Resize(x, s)"))) == ["Resize"]


def test_an_old_softmax_takes_an_empty_tensor():
    model = text_model("g (float[N,2,T,3] x) => (float[N,2,T,3] y) { y = Softmax(x) }", 11)
    prepared(model, x=normal(2, 2, 0, 3))


def old_scan(lengths=""):
    return text_model(
        f"""g (float[2,3] s, float[2,4,3] x) => (float[2,3] last, float[2,4,3] y) {{
            last, y = Scan <num_scan_inputs = 1, directions = [1],
                body = step (float[3] state, float[3] row) => (float[3] next, float[3] out) {{
                    next = Add(state, row) out = Tanh(next) }}> ({lengths}, s, x) }}""",
        8,
        lengths=np.int64([4, 2]),
    )


def test_a_scan_of_opset_8_keeps_its_batch_axis():
    prepared(old_scan('""'))
    with pytest.raises(InputError, match="Export with opset 9"):
        prepared(old_scan("lengths"))


def test_a_scan_keeps_the_rank_that_only_its_body_declares():
    model = text_model(
        """g (float[4,3] x) => (float[4,3] y) {
            y = Scan <num_scan_inputs = 1, body = step (float[3] row) => (float[3] out) {
                s = Shape(row) k = Unique(s) out = Reshape(row, k) }> (x) }"""
    )
    prepared(model)
