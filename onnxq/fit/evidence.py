"""Gathering what a layer reads, beside what it should give."""

import numpy as np

from onnxq.fit.observe import Targets
from onnxq.fit.patches import (
    by_group,
    draw_positions,
    output_shape,
    patches_at,
    patches_wanted,
    position_count,
)
from onnxq.fit.samples import Samples
from onnxq.fit.store import Column
from onnxq.fit.stream import over_batches
from onnxq.graph.interface import Array
from onnxq.graph.layers import Layer
from onnxq.numerics.grid import Grid
from onnxq.numerics.regression import Evidence

_LARGEST_VALUE = 1e15


def takes_evidence(layer: Layer) -> bool:
    """Shared weights are rounded without data, so that every user gets the one stored copy."""
    return layer.opaque is None and not layer.batched and not layer.shared


def gather_evidence(
    layer: Layer,
    inputs: Column,
    samples: Samples,
    targets: Targets | None = None,
    held_on: Grid | None = None,
    read_on: Grid | None = None,
) -> Evidence | None:
    """`inputs` holds codes of `held_on`, or floats. The layer sees them rounded to `read_on`."""
    quota = -(-patches_wanted(layer, correcting=True) // samples.batches)

    def gather(batch: int) -> tuple[Array, Array, bool]:
        tensor = inputs[batch]
        shape = output_shape(layer, tensor.shape)
        count = position_count(layer, shape)
        aligned = targets is not None and targets.shapes[batch] == shape
        drawn = targets.positions[batch] if targets and aligned else None
        positions = draw_positions(count, quota, samples.rng(batch)) if drawn is None else drawn
        patches = patches_at(layer, tensor, positions, held_on.zero_point if held_on else 0)
        sample = positions * samples.counts[batch] // max(count, 1) if len(shape) > 2 else positions
        return patches, np.diff(sample, prepend=-1) > 0, aligned

    patches, firsts, aligned = zip(*over_batches(gather, samples.batches), strict=True)
    if not any(part.size for part in patches):
        return None
    values = np.ascontiguousarray(by_group(layer, np.concatenate(patches)))  # as bytes, if coded
    del patches
    values = held_on.decode(values) if held_on else values
    values = read_on.decode(read_on.encode(values)) if read_on and read_on != held_on else values
    outputs = None
    if targets and all(aligned):
        stacked = np.concatenate([targets.values[batch] for batch in range(samples.batches)])
        outputs = by_group(layer, stacked[:, None])
    if not all(_squarable(array) for array in (values, outputs) if array is not None):
        return None
    return Evidence(values, outputs, np.flatnonzero(np.concatenate(firsts)))


def _squarable(values: Array) -> bool:
    """Whether sums of squares stay finite in float32. False for NaN too."""
    return bool(values.min() > -_LARGEST_VALUE and values.max() < _LARGEST_VALUE)
