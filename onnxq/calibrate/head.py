"""The first layers of a convolutional network, which need only some of the samples.

They compute most of its values, and each sample gives them thousands of positions. The other
samples pass through them unwatched and in one piece, which is several times as fast.
"""

import math
from dataclasses import dataclass

import onnx_graphsurgeon as gs

from onnxq.calibrate.samples import Samples
from onnxq.calibrate.tuning import TUNING
from onnxq.graph.bodies import own_layers
from onnxq.graph.interface import Shapes


@dataclass(frozen=True)
class Head:
    tensors: frozenset[str] = frozenset()  # its layers' outputs, and its other large tensors
    count: int = 0  # the samples that those need

    @classmethod
    def of(cls, graph: gs.Graph, shapes: Shapes, samples: Samples) -> "Head":
        """Without later layers that need all of the samples, there is none."""
        affordable = TUNING.head_values // max(samples.values, 1)
        count = max(TUNING.head_samples, affordable, samples.count // TUNING.head_share)
        layers = [n for n in own_layers(graph).values() if n.weight_only is None]
        positions = [math.prod(shapes.get(n.output.name, ())) // n.channels for n in layers]
        end = 0
        for index, (layer, own) in enumerate(zip(layers, positions, strict=True)):
            if own >= TUNING.head_positions and layer.channel_axis == 1:
                end = index + 1
            elif own > 1:  # a squeeze-excite has one, and does not end the head
                break
        if count >= samples.count or end in (0, len(layers)):
            return cls()
        nodes = graph.nodes[: graph.nodes.index(layers[end - 1].node) + 1]
        names = (tensor.name for node in nodes for tensor in [*node.inputs, *node.outputs])
        large = {name for name in names if math.prod(shapes.get(name, ())) >= TUNING.head_size}
        return cls(frozenset(large | {layer.output.name for layer in layers[:end]}), count)

    def samples_for(self, tensor: str, samples: Samples) -> Samples:
        return samples.first(self.count) if tensor in self.tensors else samples
