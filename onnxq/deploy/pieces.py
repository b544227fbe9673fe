"""Where the code that a function rounds to changes, over all int32 arguments."""

from collections.abc import Callable

import numpy as np

from onnxq.deploy.network import Wanted
from onnxq.graph.interface import Array

_PROBES_PER_OCTAVE = 32
_MOST_PROBES = 2**20
_FLOAT_NOISE = 2.0**-13  # in codes: a few last bits of a float32 that is worth 256 of them


def find_pieces(function: Callable[[Array], Array], wanted: Wanted) -> tuple[Array, Array] | None:
    """The first argument of each piece but the first, and the code of each piece.

    `function` gives values in steps of the grid. An interval is halved while a code may change in
    it: while its three probes, widened by their own spread, reach a rounding boundary. That finds
    the dip at a minimum, and codes that flicker with float32's last bit. None if it does not end.
    """

    def code(values: Array) -> Array:
        return np.clip(np.rint(values) + wanted.grid.zero_point, wanted.low, wanted.high)

    sizes = np.rint(np.geomspace(1, 2**31, 31 * _PROBES_PER_OCTAVE)).astype(np.int64)
    edges = np.unique([-sizes, sizes - 1])
    probes, values = [edges], [function(edges)]
    # Each interval is a column: its two ends, and the values there.
    ends, at_ends = (np.stack([row[:-1], row[1:]]) for row in (edges, values[0]))
    while (wide := ends[1] - ends[0] > 1).any():
        if sum(map(len, probes)) > _MOST_PROBES:
            return None
        ends, at_ends = ends[:, wide], at_ends[:, wide]
        probes.append(ends.sum(0) // 2)
        values.append(function(probes[-1]))
        three = np.stack([ends[0], probes[-1], ends[1]])
        at_three = np.stack([at_ends[0], values[-1], at_ends[1]])
        least, most = at_three.min(0), at_three.max(0)
        margin = np.where(least < most, most - least + _FLOAT_NOISE, 0)
        unsure = code(least - margin) != code(most + margin)
        ends, at_ends = (np.hstack([t[:2, unsure], t[1:, unsure]]) for t in (three, at_three))
    arguments = np.concatenate(probes)
    order = np.argsort(arguments)
    arguments, codes = arguments[order], code(np.concatenate(values)[order])
    changes = np.flatnonzero(np.diff(codes)) + 1
    return arguments[changes].astype(np.int32), codes[[0, *changes]].astype(wanted.grid.dtype)
