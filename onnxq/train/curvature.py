"""The Hessian of the loss in a layer's weights, from the covariance of their gradients.

Unlike the covariance of the layer's inputs, it knows which samples and places matter, and that
errors add up over an image. It is the input factor of a Kronecker product, as in YAQA (Tseng et al.
2025).
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from onnxq.fit.layers import LayerForm
from onnxq.graph.interface import Array
from onnxq.graph.layers import Layer
from onnxq.numerics import TUNING as FIT
from onnxq.numerics.gptq import Block, Hessian, column_blocks, damping_for
from onnxq.numerics.layer_fit import LossHessian
from onnxq.train.checkpoint import State


@dataclass(frozen=True)
class Curvature:
    """A state holds the sums, by diagonal blocks."""

    layer: Layer
    blocks: dict[str, Block]  # by their keys in a state
    rows_per_step: int  # of the gradient, that count as independent

    @classmethod
    def of(cls, form: LayerForm, batch_size: int) -> Self:
        layer = form.layer
        blocks = column_blocks(layer.columns, layer.taps, FIT.hessian_columns, form.rules.pairs)
        keyed = {f"curvature {number} {layer.name}": own for number, own in enumerate(blocks)}
        return cls(layer, keyed, min(layer.channels // layer.groups, batch_size))

    def start(self) -> State:
        rows = np.zeros_like(self.layer.rows()[:, :1])
        return {key: (own := block.of(rows)).mT @ own for key, block in self.blocks.items()}

    def added(self, state: State, gradient: Array) -> State:
        """A step counts by its number, since the weights move, and not by its gradient's size."""
        if not (peak := np.abs(gradient).max()):
            return {}
        rows = gradient / peak
        rows *= np.sqrt(state["count"] / np.vdot(rows, rows))
        return {
            key: state[key] + (own := block.of(rows)).mT @ own for key, block in self.blocks.items()
        }

    def at(self, state: State, trust: float) -> LossHessian:
        return LossHessian([(block, state[key]) for key, block in self.blocks.items()], trust)

    def noise_share(self, state: State) -> float:
        """How much of the loss from rounding to nearest is left by GPTQ."""
        independent = int(state["count"]) * self.rows_per_step
        hessians = [
            Hessian.damped(state[key].copy(), damping_for(state[key].shape[-1], independent))
            for key in self.blocks
        ]
        left = sum(np.square(np.einsum("gii->gi", own.factor)).sum() for own in hessians)
        return float(left / sum(np.einsum("gii->", own.moments) for own in hessians))
