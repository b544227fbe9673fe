import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxq.plan.budget import Budget, Losses
from onnxq.spec import WIDTHS
from onnxq.spec.plan import LayerPlan
from onnxq.train.widths import SearchSpace, between

PLAN = {"a": LayerPlan(4, 4), "b": LayerPlan(4, 4)}
SPACE = SearchSpace(
    tuple((name, side) for name in PLAN for side in ("weight_bits", "input_bits")),
    PLAN,
    Budget("bitops", 16 * 400, {"a": 100, "b": 300}, WIDTHS, WIDTHS),
)


@pytest.mark.parametrize(
    ("width", "allowed", "expected"),
    [
        (2, WIDTHS, (2, 3, 0)),
        (3.25, WIDTHS, (3, 4, 0.25)),
        (8, WIDTHS, (7, 8, 1)),
        (5, (4, 8), (4, 8, 0.25)),
    ],
)
def test_a_width_lies_between_its_neighbours(width, allowed, expected):
    assert between(width, allowed) == expected


def test_the_cost_of_fractional_widths():
    assert SPACE.cost(np.array([2.5, 4, 3, 7.5])) == 100 * 2.5 * 4 + 300 * 3 * 7.5


@given(st.lists(st.floats(1e-9, 1e9), min_size=4, max_size=4))
def test_a_step_keeps_the_budget_and_its_reach(noises):
    moved = SPACE.moved(SPACE.widths_in(PLAN), np.array(noises), 0.1)
    assert 0.999 * SPACE.budget.limit < SPACE.cost(moved) <= SPACE.budget.limit
    assert np.abs(moved - 4).max() <= 0.1 + 1e-9


def test_widths_settle_where_the_loss_is_least():
    """With loss Σ c × 4^-width and equal costs, the widths differ by log4 of the c's ratio."""
    budget = Budget("average_bits", 800, {"a": 100, "b": 100}, WIDTHS)
    space = SearchSpace((("a", "weight_bits"), ("b", "weight_bits")), PLAN, budget)
    widths = space.widths_in(PLAN)
    for _ in range(10):
        widths = space.moved(widths, np.array([64.0, 1]), 0.2)
    np.testing.assert_allclose(widths, [5.5, 2.5], atol=0.01)


def test_a_width_with_no_gradient_stays():
    moved = SPACE.moved(SPACE.widths_in(PLAN), np.array([9.0, 0, 1, 1]), 0.1)
    assert moved[0] > 4 == moved[1] > moved[3]


@pytest.mark.parametrize(
    ("widths", "ratio", "rounded"),
    [((5.1, 2.9), 1, 5), ((4.2, 3.8), 1, 4), ((4.5, 3.5), 5, 5), ((4.5, 3.5), 3, 4)],
)
def test_rounding_goes_to_the_nearest_and_measurements_decide_close_calls(widths, ratio, rounded):
    """`ratio` is the measured loss of layer a over that of b. At 4, they would tie."""
    budget = Budget("average_bits", 800, {"a": 100, "b": 100}, WIDTHS)
    space = SearchSpace((("a", "weight_bits"), ("b", "weight_bits")), PLAN, budget)
    measured = {n: {b: size * 4.0**-b for b in WIDTHS} for n, size in (("a", ratio), ("b", 1))}
    losses = space.rounding_losses(np.array(widths), Losses(measured, {}, {}), 0.5).weights
    assert min(range(2, 7), key=lambda b: losses["a"][b] + losses["b"][8 - b]) == rounded
