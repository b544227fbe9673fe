"""Measuring a written model against the float one, on plain onnxruntime."""

from dataclasses import dataclass


@dataclass(frozen=True)
class VerifyTuning:
    """The constants that steer a verdict, or the time that it takes."""

    # Up to this many channels, each is held to a limit in full. More are used together, as features
    # are, and the weakest may have that many times the noise, up to a ceiling.
    few_channels: int = 16
    most_leeway: float = 8.0
    negligible_kl: float = 0.02  # under it, the SQNR about each row's mean counts if it is better
    # A channel is judged about each position's mean if the samples make less of its variance.
    varying_share: float = 0.1
    fewest_differences: int = 64  # between samples, to tell that share
    batch_values: int = 2**20  # of the inputs
    largest_batch: int = 16
    # Many small samples, such as a table's rows, get larger batches: up to this many values in
    # inputs and outputs, while this many batches are left. An integer may stand for an embedding.
    small_batch_values: int = 2**17
    fewest_batches: int = 256
    values_per_integer: int = 512
    # The float model's outputs wait in memory, then on disk. Past the second size it runs again.
    kept_in_memory: int = 2**26
    kept_in_all: int = 2**31
    side_by_side_bytes: int = 2**30  # a larger float model is not loaded beside the quantized one
    # A rewritten float graph is the same from this SQNR on. Float rounding leaves 90 dB or more in
    # most models. Offsets and cancellation leave less of a channel's own variation.
    same_db: float = 60.0
    channel_leeway_db: float = 30.0
    tolerance_db: float = 10.0  # under what the model reaches before any pass, as in half precision
    # The layers' errors are measured on as many samples as give this many results, within bounds.
    layer_values: int = 2**26
    fewest_layer_samples: int = 8
    most_layer_samples: int = 64
    prompt_tokens: int = 128  # that a decoder is timed on
    single_steps: int = 8  # of each row, for a decoder that takes one token at a time


TUNING = VerifyTuning()
