"""A grid for each site, judged after the activation that reads it."""

from collections.abc import Mapping

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.graph.edit import clamp_bounds, constant, producer
from onnxq.numerics.qparams import Grid
from onnxq.numerics.ranges import Response, Spread, best_of, grid_errors, search_grid
from onnxq.prepare.regions import Region, elementwise_region, tabulate
from onnxq.spec.model import Site
from onnxq.spec.targets import Scheme

_TABLE_POINTS = 4096
_GATE_LEVELS = 254  # even, so that a gate of one half has a code
_ENOUGH_SAMPLES = 64


def activation_after(graph: gs.Graph, site: Site) -> Region | None:
    """The element-wise function that alone reads the site's values."""
    returned = {tensor.name for tensor in graph.outputs}
    if len(site.tensors) > 1 or constant(site.tensors[0]) is not None:
        return None
    return elementwise_region(site.tensors[0], lambda tensor: tensor.name in returned)


def choose_grid(
    graph: gs.Graph, site: Site, spreads: Mapping[str, Spread], samples: int, scheme: Scheme
) -> tuple[Grid, float]:
    """The site's grid, and the weighted squared error that it causes."""
    spread = Spread.joined([_spread_of(t, spreads, samples) for t in site.tensors]).condensed()
    region = activation_after(graph, site)
    response = _response(graph, region, spread) if region else None
    if site.gate is None:
        grid = search_grid(spread, site.bits, scheme.steps, scheme.target.symmetric, response)
    else:
        grid = best_of(gate_grids(site, scheme), spread, response)
    return grid, float(grid_errors([grid], spread, response)[0])


def gate_grids(site: Site, scheme: Scheme) -> list[Grid]:
    """The grids on which the site's gate is exact."""

    def grid(step: float, zero_point: float) -> Grid:
        return Grid(float(scheme.steps.snap(step, np.rint)), round(zero_point))

    assert site.gate is not None
    if site.gate.op == "HardSwish":
        return [grid(3 / k, k) for k in range(1, 128)]
    if site.opened:
        return [grid(1 / _GATE_LEVELS, 0)]
    slope, offset = site.gate.attrs.get("alpha", 0.2), site.gate.attrs.get("beta", 0.5)
    return [grid(1 / slope / _GATE_LEVELS, offset * _GATE_LEVELS)]


def _spread_of(tensor: gs.Tensor, spreads: Mapping[str, Spread], samples: int) -> Spread:
    if (values := constant(tensor)) is not None:
        return Spread(values.reshape(-1), np.ones(values.size))
    spread = spreads[tensor.name]
    if samples >= _ENOUGH_SAMPLES:
        return spread
    # Unseen samples reach further than a few seen ones, but not past a Clip.
    maker = producer(tensor)
    bounds = (maker is not None and clamp_bounds(maker)) or (-np.inf, np.inf)
    return Spread(np.clip(spread.values * (1 + 0.5 / samples), *bounds), spread.weights)


def _response(graph: gs.Graph, region: Region, spread: Spread) -> Response | None:
    low, high = spread.values.min(initial=0), spread.values.max(initial=0)
    points = np.linspace(1.1 * low, 1.1 * high, _TABLE_POINTS)
    table = tabulate(graph, region, points).astype(np.float64)
    # A flat table says nothing of the range that unseen samples need.
    usable = np.isfinite(table).all() and np.ptp(table) > 0
    return (lambda values: np.interp(values, points, table)) if usable else None
