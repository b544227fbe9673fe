"""What the float model's tensors hold, channel by channel."""

from collections.abc import Mapping
from dataclasses import dataclass

from onnxq.graph.interface import Array


@dataclass(frozen=True)
class Channels:
    low: Array
    high: Array
    variance: Array
    count: int  # values seen per channel
    # The largest magnitude in half of the samples. The rest show how far unseen ones go.
    early_absmax: Array

    @property
    def absmax(self) -> Array:
        return (-self.low).clip(min=self.high)


@dataclass(frozen=True)
class Statistics:
    """By layer name."""

    inputs: Mapping[str, Channels]
    outputs: Mapping[str, Channels]
    samples: int
