"""Constants, no-ops, reshapes, branches, duplicates and half precision."""

import numpy as np
import pytest

from onnxq.errors import InputError
from onnxq.graph.read import read_model
from onnxq.prepare import prepare
from onnxq.prepare.constants import fold_constants, merge_equal_constants, take_known_branches
from onnxq.prepare.simplify import remove_no_ops, simplify_reshapes, transposes_as_reshapes
from tests.prepare.checks import applied, declines, ops, prepared
from tests.support import normal, text_model

INTEGERS = {"zero": np.int64([0]), "one": np.int64([1]), "four": np.int64([4])}


def model(body, y="float[A,B]", **constants):
    return text_model(f"g (float[N,4] x) => ({y} y) {{ {body} }}", **INTEGERS, **constants)


def test_weights_behind_other_ops_are_folded():
    body = "a = Cast <to = 1> (w) b = Reshape(a, s) c = Transpose(b) d = Neg(c) y = MatMul(x, d)"
    source = model(body, w=normal(12).astype(np.float16), s=np.int64([3, -1]))
    assert ops(applied(fold_constants, source)) == ["MatMul"]


@pytest.mark.parametrize("pick", ["Gather(s, one)", "Slice(s, one, four)", "Shape <start = 1> (x)"])
def test_the_fixed_part_of_a_shape_is_folded(pick):
    source = model(f"s = Shape(x) n = {pick} f = Cast <to = 1> (n) y = Div(x, f)")
    assert ops(applied(fold_constants, source)) == ["Div"]


@pytest.mark.parametrize(
    "body",
    [
        "s = Shape(x) n = Gather(s, zero) f = Cast <to = 1> (n) y = Div(x, f)",
        "r = RandomNormal <shape = [4]> () y = Add(x, r)",
        "r = ConstantOfShape(large) y = MatMul(x, r)",
        "q = Div(lowest, below) y = Tile(x, q)",
    ],
)
def test_dynamic_random_growing_and_trapping_values_are_not_folded(body):
    constants = {"large": [4, 9999], "lowest": [-(2**63), 1], "below": [-1, 1]}
    assert declines(fold_constants, model(body, **constants))


@pytest.mark.parametrize(
    "node", ["ConstantOfShape(s)", "Expand(w, s)", "Tile(w, s)", "Range(start, end, step)"]
)
def test_a_constant_that_grows_past_the_limit_is_refused(node):
    constants = {"s": [30000, 30000], "w": [[1.0]], "start": 0.0, "end": 1e9, "step": 1.0}
    with pytest.raises(InputError, match="limit"):
        prepare(read_model(model(f"c = {node} y = Add(x, c)", **constants)))


def test_a_shape_that_doubles_again_and_again_is_refused():
    doubling = " ".join(f"s{i + 1} = Concat <axis = 0> (s{i}, s{i})" for i in range(50))
    with pytest.raises(InputError, match="limit"):
        prepare(read_model(model(f"s0 = Shape(x) {doubling} y = Reshape(x, s50)")))


def test_a_constant_output_keeps_its_name():
    graph = prepared(model("y = Neg(w)", w=normal(2, 2)))
    assert (ops(graph), graph.outputs[0].name) == (["Identity"], "y")


@pytest.mark.parametrize(
    "node",
    [
        "Identity(r)",
        "Dropout(r)",
        "Cast <to = 1> (r)",
        "Flatten(r)",
        "Slice(r, zero, four, one)",
        "Concat <axis = 0> (r)",
        "Transpose <perm = [0, 1]> (r)",
    ],
)
def test_no_ops_are_removed_even_at_an_output(node):
    assert ops(applied(remove_no_ops, model(f"r = Relu(x) y = {node}"))) == ["Relu"]


@pytest.mark.parametrize(
    "body",
    [
        "y = Identity(x)",
        "y = Dropout(x, half, yes)",
        "y = Slice(x, zero, four, zero)",
        "y = Slice(x, zero, one, one)",
        "d, mask = Dropout(x) y = Where(mask, d, x)",
    ],
)
def test_nodes_that_do_something_stay(body):
    assert declines(remove_no_ops, model(body, half=0.5, yes=True))


def test_a_computed_target_becomes_constant_and_reshapes_merge():
    source = model(
        """s = Shape <end = 1> (x) t = Concat <axis = 0> (s, four, one)
        u = Unsqueeze(x, one) y = Reshape(u, t)""",
        y="float[N,4,1]",
    )
    assert ops(applied(simplify_reshapes, source)) == ["Reshape"]


def test_a_target_that_copies_sizes_is_not_merged():
    source = model("u = Unsqueeze(x, zero) y = Reshape(u, s)", s=np.int64([0, -1]))
    assert declines(simplify_reshapes, source)


def test_only_a_transpose_that_moves_no_values_is_a_reshape():
    text = "u = Unsqueeze(x, one) y = Transpose <perm = {}> (u)"
    graph = applied(transposes_as_reshapes, model(text.format([0, 2, 1]), y="float[N,4,1]"))
    assert ops(graph) == ["Unsqueeze", "Reshape"]
    assert declines(transposes_as_reshapes, model(text.format([2, 1, 0]), y="float[4,1,N]"))


@pytest.mark.parametrize(("condition", "op"), [(True, "Relu"), (False, "Neg")])
def test_a_constant_condition_picks_its_branch(condition, op):
    body = """y = If <then_branch = t () => (float[N,4] a) { a = Relu(x) },
                      else_branch = e () => (float[N,4] a) { a = Neg(x) }> (c)"""
    assert ops(applied(take_known_branches, model(body, c=condition))) == [op, "Identity"]


def test_only_equal_constants_are_merged():
    weight = normal(4, 100)
    nearly = weight.copy()
    nearly[-1, -1] += 1
    body = "p = MatMul(x, a) q = MatMul(x, b) r = MatMul(x, c) y = Sum(p, q, r)"
    graph = applied(merge_equal_constants, model(body, a=weight, b=weight, c=nearly))
    assert [node.inputs[1].name for node in graph.nodes[:3]] == ["a", "a", "c"]


def test_half_precision_has_casts_only_at_its_ends():
    source = text_model(
        """g (float16[2,4] x) => (float16[2,4] h, float16[2,4] y) {
            h = MatMul(x, w)
            f = Cast <to = 1> (h)
            r = Relu(f)
            n = Cast <to = 10> (r)
            y = MatMul(n, w)
        }""",
        w=normal(4, 4).astype(np.float16),
    )
    graph = prepared(source, tolerance=2e-3, x=normal(2, 4).astype(np.float16))
    assert sorted(ops(graph)) == ["Cast"] * 3 + ["Gemm"] * 2 + ["Relu"]
    assert {t.dtype.name for n in graph.nodes if n.op == "Gemm" for t in n.inputs} == {"float32"}
