"""Inferred shapes are onnxruntime's, and inferring them takes little memory."""

import numpy as np
import onnx
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from onnxq.errors import InputError
from onnxq.graph.read import read_model
from onnxq.prepare import prepare
from tests.prepare.checks import loaded, ops, prepared, run_as_written
from tests.support import normal, text_model

CONSTANTS = {
    "scales": [1, 1, 0.7, 0.9],
    "w": normal(2, 2, 3, 3),
    "last": np.int64([-1]),
    "largest": np.int64([2**63 - 1]),
}
WINDOW = "kernel_shape=[2,2], strides=[3,3], pads=[0,0,1,1], ceil_mode=1"


def _model(body, shape="N,2,10,9", opset=19, **constants):
    text = f"g (float[{shape}] x) => (float[?,?,?,?] y) {{ {body} }}"
    return text_model(text, opset, **CONSTANTS, **constants)


def _real_shape(model, *shape):
    return run_as_written(model, {"x": normal(*shape)})[0].shape


@pytest.mark.parametrize(
    "node",
    [
        f"MaxPool<{WINDOW}>(x)",
        f"AveragePool<{WINDOW}>(x)",
        f"LpPool<{WINDOW}>(x)",
        'MaxPool<kernel_shape=[2,2], dilations=[2,2], auto_pad="SAME_UPPER">(x)',
        'ConvTranspose<strides=[2,2], output_padding=[1,1], auto_pad="SAME_LOWER">(x, w)',
        "Resize(x, , scales)",
        "Slice(x, last, largest, last, last)",
    ],
)
def test_a_size_that_inference_gets_wrong_is_folded_as_onnxruntime_has_it(node):
    model = _model(
        f"""p = {node} s = Shape<start=2>(p) n = ReduceProd(s)
            f = Cast<to=1>(n) y = Mul(p, f)"""
    )
    inferred = onnx.shape_inference.infer_shapes(model).graph.value_info[0].type.tensor_type
    assert [d.dim_value for d in inferred.shape.dim[2:]] != [*_real_shape(model, 2, 2, 10, 9)[2:]]
    assert "Shape" not in ops(prepared(model))


@given(st.lists(st.tuples(st.integers(2, 3), st.integers(1, 3), st.integers(0, 1)), max_size=3))
def test_each_correction_reaches_the_nodes_after_it(windows):
    steps = [
        f"t{i + 1} = MaxPool<kernel_shape=[{k},1], strides=[{s},1], pads=[{p},0,1,0], ceil_mode=1>"
        f"(t{i})"
        for i, (k, s, p) in enumerate(windows)
    ]
    body = f"t0 = Resize(x, , scales) {' '.join(steps)} y = Relu(t{len(steps)})"
    real = _real_shape(_model(body, "?,?,?,?"), 1, 2, 50, 9)
    assume(all(real))
    assert loaded(_model(body, "N,2,50,9")).outputs[0].shape[1:] == real[1:]


def test_an_output_shape_below_the_input_keeps_its_rank():
    model = _model("y = ConvTranspose<output_shape=[9,9]>(x, w)")
    assert loaded(model).outputs[0].shape[1:] == _real_shape(model, 1, 2, 10, 9)[1:]


def test_sizes_are_left_open_after_too_many_corrections():
    pool = "MaxPool<kernel_shape=[2,2], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>"
    steps = " ".join(f"t{i + 1} = {pool}(t{i}) " for i in range(20))
    model = _model(f"t0 = Relu(x) {steps} y = Relu(t20)", "N,2,1,1")
    assert loaded(model).outputs[0].shape is None


DOUBLINGS = {
    "Gather": "t{1} = Gather(t{0}, t{0})",
    "GatherND": "u{0} = Unsqueeze(t{0}, last) t{1} = GatherND(u{0}, u{0})",
    "Reshape": "s{0} = Shape(t{0}) c{0} = Concat<axis=0>(s{0}, s{0}) t{1} = Reshape(t{0}, c{0})",
    "Expand": "s{0} = Shape(t{0}) c{0} = Concat<axis=0>(s{0}, s{0}) t{1} = Expand(t{0}, c{0})",
    "Unsqueeze": "t{1} = Unsqueeze(t{0}, many)",
    "If": """t{1} = If(yes) <then_branch = a () => (int64[] p{0}) {{ p{0} = Gather(t{0}, t{0}) }},
        else_branch = b () => (int64[] q{0}) {{ q{0} = Gather(t{0}, t{0}) }}>""",
}


def _chain(step, count, start="t0 = Cast<to=7>(x)"):
    steps = " ".join(step.format(index, index + 1) for index in range(count))
    body = f"{start} {steps} y = Cast<to=1>(t{count})"
    return _model(body, "1,1", many=np.arange(50), yes=True, ones=np.int64([1, 1]))


@pytest.mark.parametrize("step", DOUBLINGS.values(), ids=DOUBLINGS)
def test_a_rank_that_runs_away_is_refused_before_it_is_worked_out(step):
    """Forty doublings would make a trillion axes."""
    with pytest.raises(InputError, match="limit of 64 axes"):
        read_model(_chain(step, 40))


def test_a_rank_that_only_folding_shows_is_refused_too():
    start = "i = Cast<to=7>(x) a = Abs(last) k = Tile(ones, a) t0 = Reshape(i, k)"
    with pytest.raises(InputError, match="limit of 64 axes"):
        prepare(read_model(_chain(DOUBLINGS["Gather"], 14, start)))


def test_ranks_that_only_seem_to_grow_are_all_inferred():
    step = "u{0} = Unsqueeze(t{0}, last) t{1} = Squeeze(u{0}, last)"
    assert loaded(_chain(step, 600)).outputs[0].shape == (1, 1)
