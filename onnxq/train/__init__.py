"""Quantization-aware training, in float or in integers, and the search for bit widths.

`run.train` is the stage's entry point.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class TrainTuning:
    # The default batch size gives an epoch this many steps, within these limits.
    steps_per_epoch: int = 32
    batch_sizes: tuple[int, int] = (8, 64)
    # A short run learns more from many small steps, so it gets this many, down to such a batch.
    steps_per_run: int = 400
    short_run_batch: int = 16
    warm_up: float = 0.05  # the share of the steps over which the learning rate rises
    most_validations: int = 10  # in a phase

    # The default learning rate is a share of the one at which a step moves the outputs as far as
    # their targets are. Without labels, most of that distance is noise that no step removes.
    lr_share_with_labels: float = 0.6
    lr_share_without_labels: float = 0.35
    # Most of a search's first loss is rounding noise, which its unrounded weights do not have.
    lr_share_of_search: float = 0.35
    highest_lr: float = 0.02
    lr_samples: int = 64  # of the trial step
    # Gains and ranges are few and see every sample, so they take longer steps than weights. An
    # offset moves all of a channel's outputs the same way, and takes shorter ones.
    gain_lr_factor: float = 2.0
    range_lr_factor: float = 3.0
    offset_lr_factor: float = 0.7
    # The trial step moves all layers the same way, so their effects add up. On labels the gains
    # keep doing that, while the weights' later steps are mostly unrelated. So past this many layers
    # the gains' steps shrink with the depth, and the rate grows with its square root.
    shallow_layers: int = 10
    # Runs are short, and after drift the gradient changes fast. So Adam soon forgets its size, and
    # a share of each step follows the newest gradient, where momentum alone would overshoot.
    adam_beta2: float = 0.95
    newest_gradient_share: float = 0.3

    # With labels, weights of so many bits take long steps, in the eigenbases of their gradients.
    # Narrower ones lose more by rounding anew than those steps gain.
    fine_bits: int = 6
    eigenbasis_lr_factor: float = 4.0  # in a shallow model of images. Others overfit at that rate.
    largest_basis: int = 600
    steps_between_bases: tuple[int, int] = (8, 64)  # at first, and in the end
    covariance_decay: float = 0.97
    depthwise_lr_factor: float = 6.0  # a channel has so few weights that their noise hardly adds up
    # Early layers are the most sensitive and have the least to learn: each layer's rate is this
    # many times that of the one before, up to a ratio between the last and the first.
    lr_growth: float = 1.04
    most_lr_growth: float = 8.0
    highest_weight_lr: float = 0.05  # that these factors may lead to

    # Without labels, a weight starts within this share of its rounding interval. The fit rounded
    # it to imitate the float model, so a few noisy steps must not undo that.
    distilling_leeway: float = 0.5
    finest_logit_scale: float = 1 / 16  # with labels, so that small logits have room to grow
    head_samples: int = 1024  # that a regressor's last layer is fitted to the targets on
    uneven_channels: float = 100.0  # the ratio of powers past which small channels are weighted up
    mean_samples: int = 64  # that a layer's mean input is measured on
    mean_patches: int = 2048  # drawn from those

    # Distilling from fewer colour images than these, a run sees random views of them.
    enough_images: int = 1024
    smallest_crop: float = 0.6  # of each side
    smallest_crop_pixels: int = 64  # a smaller one would be enlarged to a blur
    most_mixed: float = 0.5  # the share of another image in a view
    judging_images: int = 224  # views of the held-out images, in all
    most_judging_views: int = 7  # of each
    # Past this, a classifier without labels trains only gains, offsets and ranges.
    most_weights_per_sample: int = 1000
    # Two fits to so few samples differ by this ratio of losses by chance, and in top-1 either way.
    clear_win: float = 1.15
    temperature_gains: tuple[float, float] = (0.8, 1.5)

    searching_epochs: int = 3  # one epoch in this many searches bit widths
    # After weights that learned labels in float are fitted, rounding them anew mostly loses.
    last_phase_share: float = 1 / 6  # of the steps
    # The gradients of so many samples count as much as what the allocator and the fit measure.
    trusted_samples: int = 1000
    noise_share_updates: int = 8  # in the first phase
    # The fit at the searched widths takes as many samples as compute these values, but within these
    # multiples of the first fit's.
    refitting_values: int = 2**31
    refitting_factors: tuple[int, int] = (4, 32)
    refitted_leeway: float = 0.9  # as `distilling_leeway`, for weights that have learned the labels
    bits_per_search: float = 8.0  # that a width can move, at the full learning rate
    least_mixed_weights: int = 1024  # in a layer with two widths, under a budget of bit operations
    bands: int = 8  # its channels are ranked into this many


TUNING = TrainTuning()
