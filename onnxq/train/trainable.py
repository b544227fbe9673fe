"""Which layers and ranges learn: all, or those that --train and --train-biases leave."""

from dataclasses import dataclass
from typing import Self

from onnxq.errors import InputError
from onnxq.graph.edit import downstream
from onnxq.graph.layers import find_layers
from onnxq.job import Job
from onnxq.options.commands import TrainingOptions
from onnxq.plan.defaults import matching_nodes
from onnxq.spec.model import Lowered, Placement, Quantizer
from onnxq.spec.plan import FLOAT


@dataclass(frozen=True)
class Trainable:
    layers: frozenset[str] | None = None  # whose weights and biases learn. None for all.
    all_biases: bool = False

    @classmethod
    def of(cls, job: Job, options: TrainingOptions) -> Self:
        if not (options.train or options.train_biases):
            return cls()
        chosen: set[str] = set()
        for pattern in options.train:
            nodes = matching_nodes([pattern], job.original, job.graph, "--train")
            if not (own := {n for n, layer in job.layers.items() if layer.node.name in nodes}):
                raise InputError(
                    f"--train {pattern!r} matches no layer that has weights. `onnxq inspect` lists "
                    "the layers."
                )
            if all(job.choices.plan[name].weight_bits == FLOAT for name in own):
                raise InputError(
                    f"--train {pattern!r} matches only layers with float weights, which do not "
                    "train. Give them a width, or name other layers."
                )
            chosen |= own
        return cls(frozenset(chosen), options.train_biases)

    def weights(self, layer: str) -> bool:
        return self.layers is None or layer in self.layers

    def bias(self, layer: str) -> bool:
        return self.all_biases or self.weights(layer)

    def ranges(self, lowered: Lowered, placement: Placement) -> set[Quantizer]:
        """A range learns if the values in it change, and no function dictates it."""
        free = {quantizer for quantizer in placement.quantizers if not quantizer.gate}
        if self.layers is None:
            return free
        learning = (own.output for n, own in find_layers(lowered.graph).items() if self.bias(n))
        changing = downstream(lowered.graph, learning)
        return {each for each in free if any(t.name in changing for t in each.tensors)}
