"""The constants that steer the accuracy and the time of calibration."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CalibrationTuning:
    fast_samples: int = 32  # under --effort fast
    # A model that computes few values per sample gets few patches from each, and can afford more.
    small_model_values: int = 2**19
    small_model_samples: int = 1024
    decoder_tokens: int = 48 * 256  # in a decoder's rows, unless --max-samples says how many
    batch_values: int = 24 * 2**20  # about what a model computes for a batch, over all its tensors
    largest_batch: int = 32
    channel_samples: int = 32  # for the channel statistics
    channel_rows: int = 8  # the same, of a decoder's long rows of tokens
    body_runs: int = 128  # of a Loop's or Scan's body that are kept, or one for each batch
    loop_steps: int = 1024  # the most of each batch, from which those are drawn
    histogram_values: int = 2**16  # that are sampled from each tensor
    # The first layers take this many samples, as many as compute these values, or this share.
    head_samples: int = 64
    head_values: int = 2**28
    head_share: int = 4
    head_positions: int = 512  # per sample, in each of those layers
    head_size: int = 2**13  # a tensor with fewer values per sample is still watched in every one
    # Input patches of a layer: for GPTQ, by its columns but within bounds; for its means alone.
    patches_per_column: int = 16
    patches: tuple[int, int] = (4096, 12288)
    convolution_patches: tuple[int, int] = (3072, 6144)  # at 8 bits, more would add little
    depthwise_patches: int = 1024  # the fewest
    block_patches: int = 2**15  # the most, for block-wise weights
    mean_patches: int = 512
    patch_values: int = 48 * 2**20  # the most, in all of a layer's patches
    gradient_samples: tuple[int, int] = (3, 16)  # the fewest and the most, for the Fisher diagonal
    small_model_gradient_samples: int = 32  # the most, where each has few positions
    gradient_values: int = 2**29  # that the model may compute on those samples
    gradient_shapes: int = 3  # each shape of input needs a backward pass of its own
    # As a share of the mean: a channel that the gradients found idle may matter on other samples.
    least_sensitivity: float = 0.02
    weight_probes: int = 16  # with fewer batches, each gets several probes
    # Without gradients, each activation, or each change of a layer's weights, costs a run on these.
    measured_activation_samples: int = 2
    measured_weight_samples: int = 8
    measured_probes: int = 8  # of each such run's outputs
    measured_levels: int = 16  # per RMS, in the rounding that an activation is measured with
    # Without data: the standard deviations that a channel is taken to reach, and by how many times
    # the weights that read two channels may differ before their ranges are taken to differ too.
    usual_reach: float = 3.0
    even_weights: float = 2.0
    outlier_trust: float = 0.5  # the power to which the signs of an outlier channel are believed
    kept_observations: int = 2  # the plans of one search come back to few lowered graphs


TUNING = CalibrationTuning()
