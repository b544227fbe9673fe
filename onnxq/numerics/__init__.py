"""The arithmetic of the fit: scales, ranges and rounding in pure numpy, with no graph in sight."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True)
class FitTuning:
    bins: int = 2048  # of an activation's histogram
    # A bound of its range is tried at this many points, down to this share of the observed one.
    range_trials: int = 64
    least_range: float = 0.02
    enough_samples: int = 64  # with fewer, ranges are widened for the samples that were not seen
    wide_headroom: float = 1.5  # by how many times a 16-bit range is widened in any case
    response_points: int = 4096  # in the table of the activation function after a quantizer
    damping: float = 0.01  # of the Hessian
    damping_per_column: float = 0.3  # times columns / samples: few say little about correlations
    hessian_columns: int = 4608  # a wider Hessian is cut into diagonal blocks
    patches_per_sample: int = 64  # patches of one sample are alike: more of them add little
    mean_groups: int = 32  # samples are pooled into this many, to see how much a mean varies
    # How far weights move towards the least-squares answer, which cancels earlier layers' error.
    correction: float = 0.7
    slack: float = 1.15  # GPTQ spreads the weights, so they need more room than nearest rounding
    neighbour_correlation: float = 0.8  # of a convolution's inputs, where no data shows it
    sweeps: int = 2  # of fitting narrow weights and their scales to each other


TUNING = FitTuning()
