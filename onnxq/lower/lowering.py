"""What the lowering passes share: the graph that they edit, and what is known about it."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.graph.bodies import own_layers
from onnxq.graph.edit import (
    Editor,
    all_graphs,
    constant,
    nodes_after,
    nodes_inside,
    operand,
    pad_widths,
)
from onnxq.graph.interface import Array, Shapes
from onnxq.graph.layers import Layer, layers_of
from onnxq.graph.ops import op_of
from onnxq.numerics.channels import Channels, Statistics
from onnxq.place import place
from onnxq.prepare.regions import TiedGroup
from onnxq.spec.model import Lowered
from onnxq.spec.targets import Scheme


@dataclass(frozen=True)
class LowerTuning:
    """When channels are rescaled. A noise is a share of the signal's power."""

    fewest_values: int = 8  # per channel, for its range to mean anything
    # By how many times equalization must cut the noise.
    worth_folding: float = 1.1  # where the factors fold into a layer, and so cost no time
    worth_a_mul: float = 1.5  # where they need a Mul of their own
    worth_a_gate: float = 2.0  # where they pass a HardSwish or a SiLU, which then takes longer
    worth_a_timed_gate: float = 4.0  # the same, where the layers could be float instead
    gate_price: float = 0.6  # the least noise there, for each share of the model's activations
    dearest_gate: float = 0.05  # the largest share that counts: more noise is always worth it
    bypassed_share: float = 0.25  # of the noise on a residual branch, that counts
    worth_a_float_mul: float = 4.0  # where that Mul is before a float layer or on an input
    least_averted_noise: float = 1e-3  # by such a Mul
    # A channel that a Relu kept shut may open on other samples, by this share of its swing.
    dormant_share: float = 0.25
    shut_share: float = 0.5  # the same for the range below zero that a gate tells apart
    block_reach: float = 16.0  # a channel's largest value over this counts beside its deviation
    tolerable_output_noise: float = 5e-4  # 33 dB in the weakest channel of a last layer
    worth_normalizing: float = 8.0  # by how many times that noise must fall
    output_deviations: float = 3.0  # to either side: the least room that such a channel gets
    # A last layer is negated if it has so few bits, and so many weights with so high a skewness.
    mirrored_bits: int = 3
    mirrored_weights: int = 2**15
    mirrored_skew: float = 0.1


TUNING = LowerTuning()


class Lowering(Editor):
    """Edits the graph of `lowered`, or a body. A pass keeps its tables and `shapes` current."""

    def __init__(
        self,
        lowered: Lowered,
        shapes: Shapes,
        statistics: Statistics,
        scheme: Scheme,
        body: gs.Graph | None = None,
    ) -> None:
        super().__init__(lowered.graph)
        self.graph = body or lowered.graph
        self.lowered, self.statistics, self.scheme = lowered, statistics, scheme
        self.shapes, self.layers = dict(shapes), own_layers(self.graph)
        lowered.input_means.update(statistics.means)
        self.integer_layers = [n for name, n in self.layers.items() if name in lowered.input_specs]
        # Where the quantizers would go without any pass.
        self.placement = place(lowered.graph, lowered.input_specs, shapes, scheme)

    @classmethod
    def of_scopes(
        cls, lowered: Lowered, shapes: Shapes, statistics: Statistics, scheme: Scheme
    ) -> list["Lowering"]:
        """One for the graph, and one for each body with layers. They share their fresh names."""
        inner = [] if scheme.float_bodies else list(all_graphs(lowered.graph))[1:]
        bodies = [None, *filter(own_layers, inner)]
        works = [cls(lowered, shapes, statistics, scheme, body) for body in bodies]
        for work in works:
            work.names = works[0].names
        return works

    def editable(self, node: gs.Node) -> Layer | None:
        """The node's layer, if its rows and columns can change without changing any other."""
        layer = self.layers.get(node.name)
        plain = layer and layer.node is node and not (layer.weight_only or layer.batched)
        return layer if layer and plain and not layer.shared else None

    def leeway(self, values: int) -> float:
        """How many times further unseen samples may go in a channel than its seen values did."""
        return 1 + 2 / self.statistics.samples + 20 / math.sqrt(values)

    def is_exposed(self, group: TiedGroup) -> bool:
        """Whether the caller feeds or receives one of the tensors."""
        return any(not t.inputs or self.is_output(t) for t in group.tensors.values())


def is_last(node: gs.Node) -> bool:
    """Whether no layer, product or trained quantizer comes after it in its graph."""
    later = (inner for after in nodes_after(node) for inner in [after, *nodes_inside(after)])
    return not any(op_of(n).product or op_of(n).rounds or layers_of(n) for n in later)


def is_known(seen: Channels | None) -> bool:
    return bool(seen and seen.count >= TUNING.fewest_values and np.isfinite(seen.variance).all())


def deviation_of(made: Channels) -> Array:
    """An output that hardly varies is mostly its bias, and its noise matters no more for that."""
    return np.sqrt(made.variance + 0.01 * np.square(made.absmax) + 1e-30).astype(np.float32)


def may_move_channels(node: gs.Node) -> bool:
    """A Pad or a Resize can shift the channels and yet keep their number."""
    if node.op == "Pad":
        return (widths := pad_widths(node)) is None or bool(widths[:, 1:2].any())
    if node.op != "Resize":
        return False
    if node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        return True
    if operand(node, 3) is not None:  # sizes, of which each gives its own axis a scale
        return node.attrs.get("keep_aspect_ratio_policy", "stretch") != "stretch"
    scales = constant(operand(node, 2))
    return scales is None or "axes" in node.attrs or scales[1:2].tolist() != [1]
