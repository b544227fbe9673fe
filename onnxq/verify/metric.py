"""The user's own measure of a model, such as F1 or mAP."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from onnxq.errors import InputError, brief
from onnxq.graph.interface import Array

# (every output by name, the labels or None) -> a score that is higher for a better model.
# It is called once per model with all samples, since few metrics are a mean over batches.
Metric = Callable[[dict[str, Array | list[Array]], Array | list[Array] | None], float]


def apply_metric(
    metric: Metric, outputs: Sequence[dict[str, Array]], labels: Sequence[Array]
) -> float:
    """From each batch's outputs and labels. The metric's own exceptions pass through."""
    joined = {name: _joined([batch[name] for batch in outputs]) for name in outputs[0]}
    answer = metric(joined, _joined(labels) if labels else None)
    try:
        score = float(answer)
    except (TypeError, ValueError):
        score = math.nan
    if not math.isfinite(score):
        raise InputError(
            f"The metric returned {brief(repr(answer), 60)}. "
            "Return one finite number, higher for a better model."
        )
    return score


def _joined(batches: Sequence[Array]) -> Array | list[Array]:
    """One array along the first axis, or a list where the batches' other sizes differ."""
    alike = len({batch.shape[1:] for batch in batches}) == 1
    return np.concatenate([np.atleast_1d(b) for b in batches]) if alike else list(batches)
