"""Negating a last layer, so that its weights' long tail lies where the integers reach further.

Two bits hold -2 to 1. A classifier's weights are mostly skewed the other way, and it is their long
tail, which such a width would clip, that gives each class its high scores.
"""

import numpy as np

from onnxq.graph.layers import Layer
from onnxq.graph.ops import op_of
from onnxq.graph.trained import has_trained_weights
from onnxq.job import Job
from onnxq.lower.lowering import TUNING, Lowering, is_last


def may_mirror(job: Job) -> bool:
    """A Neg is a float op. A model that is all integer is for firmware, which reads its sums."""
    scheme = job.scheme
    asked = job.options.all_integer or scheme.scale_form.scales == "pow2" or job.trains_in_integers
    return not (asked or scheme.quantize_outputs or scheme.target.fully_integer)


def is_better_mirrored(layer: Layer) -> bool:
    """At a narrow width. Only a matrix product writes floats, which a Neg takes at no cost."""
    fixed = layer.weight_only or layer.batched or layer.shared or has_trained_weights(layer)
    if fixed or op_of(layer.node).convolves or layer.weight.size < TUNING.mirrored_weights:
        return False
    if not is_last(layer.node):
        return False
    rows = layer.rows()[0]
    skews = np.vecdot(rows * rows, rows) / (np.vecdot(rows, rows) ** 1.5 + 1e-30)
    return bool(skews.mean() * np.sqrt(layer.columns) > TUNING.mirrored_skew)


def mirror_last_layers(work: Lowering) -> bool:
    """A Neg after each one restores its outputs. Blocks have zero points of their own."""
    bits, blocked = work.lowered.weight_bits, work.lowered.blocked
    chosen = [
        layer
        for name, layer in work.layers.items()
        if work.graph is work.root and name in bits and name not in blocked
        if bits[name].min() <= TUNING.mirrored_bits and is_better_mirrored(layer)
    ]
    for layer in chosen:
        if layer.bias.any():
            work.set_operand(layer.node, 2, -layer.bias)
        work.set_operand(layer.node, layer.slot, -layer.weight)
        work.follow(layer.node, "Neg")
    return bool(chosen)
