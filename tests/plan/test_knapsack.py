import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import Bounds, LinearConstraint, milp

from onnxq.plan.budget import Menu, best_picks

LOSSES = st.one_of(st.sampled_from([0.0, 1.0, 2.0]), st.floats(1e-9, 1e3))
OPTIONS = st.lists(st.tuples(st.integers(0, 30), LOSSES), min_size=1, max_size=4)


def totals(menus, picks):
    chosen = list(zip(menus, picks, strict=True))
    return sum(m.costs[p] for m, p in chosen), sum(m.losses[p] for m, p in chosen)


@settings(max_examples=200)
@given(st.lists(OPTIONS, min_size=1, max_size=5), st.integers(0, 100), st.sampled_from([1, 10**12]))
def test_it_matches_brute_force(tables, limit, unit):
    menus = [Menu(np.array([c * unit for c, _ in t]), np.array([x for _, x in t])) for t in tables]
    every = [totals(menus, p) for p in itertools.product(*(range(len(t)) for t in tables))]
    limit = limit * unit - 1
    reachable = max(limit, min(cost for cost, _ in every))
    cost, loss = totals(menus, best_picks(menus, limit))
    assert cost <= reachable
    assert loss == pytest.approx(min(x for c, x in every if c <= reachable), rel=1e-9, abs=1e-12)


def network(layers):
    rng, widths = np.random.default_rng(0), np.arange(2, 9)
    sizes, gains = rng.integers(100, 100_000, layers), rng.lognormal(0, 2, layers)
    menus = [Menu(n * widths, 1e4 * g / 4.0**widths) for n, g in zip(sizes, gains, strict=True)]
    return menus, 4 * int(sizes.sum())


def test_it_matches_a_solver_on_many_layers():
    menus, limit = network(40)
    one_each = LinearConstraint(np.kron(np.eye(40), np.ones(7)), 1, 1)
    within = LinearConstraint(np.concatenate([m.costs for m in menus]), 0, limit)
    solved = milp(
        np.concatenate([m.losses for m in menus]),
        integrality=1,
        bounds=Bounds(0, 1),
        constraints=[one_each, within],
        options={"mip_rel_gap": 0},
    )
    assert totals(menus, best_picks(menus, limit))[1] == pytest.approx(solved.fun)


def test_hundreds_of_layers_use_up_the_limit():
    menus, limit = network(400)
    assert 0.999 * limit < totals(menus, best_picks(menus, limit))[0] <= limit
