from types import SimpleNamespace

import numpy as np
import onnx_graphsurgeon as gs
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxq.graph.layers import Layer
from onnxq.plan.sensitivity import apply_rule
from onnxq.spec.plan import LayerPlan, PerWeight, bits_per_weight

FLOAT = (32, 32)
WEIGHT = gs.Constant("w", np.ones((2, 3), np.float32))  # three channels, along the last axis
LAYER = Layer("a", gs.Node("MatMul", "a", inputs=[gs.Variable("x"), WEIGHT]))


def ruled(values, rule, entry=None):
    start, above = entry and {"a": entry}, {"a": np.array(values) >= 1}
    plan, changes, left_alone = apply_rule({"a": LAYER}, above, rule, start)
    return SimpleNamespace(plan=plan, changes=changes, left_alone=left_alone)


@pytest.mark.parametrize(
    ("value", "before", "after"),
    [
        (1.0, LayerPlan(7, 5), LayerPlan(7, 5)),
        (1.0, LayerPlan(3, 5), LayerPlan(6, 5)),
        (1.0, LayerPlan("float", "float"), LayerPlan(8, None)),
        (1.0, LayerPlan((2, 7, 8), "float"), LayerPlan((6, 7, 8), "float")),
        (0.9, LayerPlan(7), LayerPlan(4)),
        (0.9, LayerPlan(None, 6), LayerPlan(4, 6)),
        (0.9, LayerPlan(2), LayerPlan(2)),
    ],
)
def test_only_widths_outside_their_range_move(value, before, after):
    ruling = ruled(value, ((6, 8), (2, 4)), before)
    assert ruling.plan == {"a": after}
    assert len(ruling.changes) == (before != after)


def test_float_weights_bring_float_arithmetic():
    assert ruled(2.0, (FLOAT, (4, 4)), LayerPlan(8, 8)).plan == {"a": LayerPlan("float", "float")}


def test_only_the_channels_that_change_are_listed():
    ruling = ruled([2.0, 0.0, 0.0], (None, (3, 3)), LayerPlan((5, 3, 5)))
    assert ruling.plan["a"].weight_bits == (5, 3, 3)
    assert ruling.changes[0].entries.tolist() == [False, False, True]


@pytest.mark.parametrize("before", ["float", (5, 6, 6)])
def test_a_mix_that_no_plan_can_hold_is_left_alone(before):
    ruling = ruled([[0.0, 2, 2], [2, 2, 2]], (None, (3, 3)), LayerPlan(before))
    assert (ruling.plan["a"].weight_bits, ruling.left_alone) == (before, ("a",))


@given(st.lists(st.sampled_from([0.0, 1.0, 2.0]), min_size=6, max_size=6), st.booleans())
def test_each_weight_gets_its_width_and_a_second_pass_changes_nothing(values, inverted):
    values, (above, below) = np.reshape(values, (2, 3)), (3, 8) if inverted else (8, 3)
    rule = ((above, above), (below, below))
    entry = ruled(values, rule).plan["a"]
    wanted = np.where(values >= 1, above, below)
    assert (bits_per_weight(LAYER, entry.weight_bits) == wanted).all()
    assert isinstance(entry.weight_bits, PerWeight) == (wanted[0] != wanted[1]).any()
    assert not ruled(values, rule, entry).changes
