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
    hessian_columns: int = 1152  # a wider Hessian is cut into diagonal blocks
    coarse_hessian_columns: int = 768  # of those blocks at 8 bits, and in a trial rounding
    patches_per_sample: int = 64  # patches of one sample are alike: more of them add little
    mean_groups: int = 32  # samples are pooled into this many, to see how much a mean varies
    # How far weights move towards the least-squares answer, which cancels earlier layers' error.
    correction: float = 0.7
    slack: float = 1.15  # GPTQ spreads the weights, so they need more room than nearest rounding
    scale_trials: tuple[float, ...] = (0.7, 0.8, 0.9, 1.0)  # factors, where several are tried
    # Before narrow weights are rounded, they are moved to within this many scales of their bounds.
    bounding_margin: float = 0.25
    bounding_steps: int = 6
    bounding_penalty: float = 0.2  # as a share of the Hessian's diagonal
    neighbour_correlation: float = 0.8  # of a convolution's inputs, where no data shows it
    sweeps: int = 2  # of fitting narrow weights and their scales to each other
    # Block-wise weights. Their damping is high, since text of another kind than the samples'
    # excites directions that those left quiet.
    block_hessian_columns: int = 4608
    block_damping: float = 0.2
    block_correction: float = 0.7  # the share of the least-squares move that holds on other text
    block_scales: int = 12  # that are tried for each block
    quick_block_scales: int = 6  # the same, without a Hessian
    wide_sample_share: int = 4  # at 8 bits, one sample in so many is enough, but no fewer than:
    few_samples: int = 8
    largest_token: float = 4.0  # times the median energy: the most that one token counts for
    narrow_smoothing: float = 0.12  # see `smoothing_power`
    wide_smoothing: float = 0.25
    smoothing_limit: float = 2000.0  # times the median: the largest variance that it believes
    vocabulary_ratio: int = 48  # channels per column, from which a layer gets a basis of its own


TUNING = FitTuning()
