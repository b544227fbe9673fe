"""Nodes that scale and shift a tensor by constants: Mul, Add, Sub, Div and BatchNormalization."""

from dataclasses import dataclass, replace
from itertools import zip_longest

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.graph.edit import Editor, constants, node_pass, rank, variables
from onnxq.graph.interface import Array
from onnxq.graph.ops import op_of
from onnxq.prepare.regions import MOST_NODES, Region

_ONE, _ZERO = np.ones(()), np.zeros(())
# Adding this much rounds a float32 to 2^-9. Models round in that way on purpose, and taking such an
# offset away is exact only in the order that the model has.
_ROUNDING_SHIFT = 2.0**14


@dataclass(frozen=True)
class Affine(Region):
    """`input × scale + shift`, which `nodes` compute. Both broadcast as in numpy."""

    scale: Array
    shift: Array

    @property
    def scales(self) -> bool:
        return bool((self.scale != 1).any())

    @property
    def shifts(self) -> bool:
        return bool(self.shift.any())

    def then(self, after: "Affine") -> "Affine":
        scale, shift = self.scale * after.scale, self.shift * after.scale + after.shift
        return Affine(self.input, self.nodes + after.nodes, scale, shift)

    def may_grow(self, values: Array) -> bool:
        """Whether broadcasting against this constant can change the input's shape."""
        own = self.input.shape or ()
        pairs = zip(values.shape[::-1], own[::-1], strict=False)
        return values.ndim > len(own) or any(size not in (1, other) for size, other in pairs)

    def along(self, axis: int, channels: int, axes: int | None) -> "Affine | None":
        """With one scale and shift per channel, if they vary along no other of its `axes`."""
        from_end = axis if axis < 0 else axis - (axes or 0)
        vectors = []
        for values in (self.scale, self.shift):
            on_axis = values.shape[from_end] if values.ndim >= -from_end else 1
            if values.ndim > (axes or 1) or values.size != on_axis or on_axis not in (1, channels):
                return None
            vectors.append(np.broadcast_to(values.ravel(), channels))
        return replace(self, scale=vectors[0], shift=vectors[1])


def affine_of(node: gs.Node | None, axes: int | None = None) -> Affine | None:
    """What the node does, if it is affine. `axes` is its input's rank, where inference lost it."""
    if node is None or not op_of(node).affine:
        return None
    sources, given = variables(node.inputs), constants(node.inputs)
    if len(sources) != 1 or not given or any(v.dtype != np.float32 or not v.size for v in given):
        return None
    first = sources[0] is node.inputs[0]
    values = given[0].astype(np.float64)
    match node.op:
        case "Add":
            terms = _ONE, values
        case "Sub":
            terms = (_ONE, -values) if first else (-_ONE, values)
        case "Mul":
            terms = values, _ZERO
        case "Div" if first and values.all():
            terms = 1 / values, _ZERO
        case "BatchNormalization" if first and _is_fixed(node, axes := axes or rank(sources[0])):
            shape = (-1, *[1] * ((axes or 2) - 2))
            gain, bias, mean, variance = (v.astype(np.float64).reshape(shape) for v in given)
            scale = gain / np.sqrt(variance + node.attrs.get("epsilon", 1e-5))
            terms = scale, bias - mean * scale
        case _:
            return None
    exact = node.op == "BatchNormalization" or not rounds_away(terms[1])
    return Affine(sources[0], (node,), *terms) if exact and fits_float32(*terms) else None


def affine_chain(editor: Editor, node: gs.Node) -> Affine | None:
    """The run of affine nodes that starts at `node`, as far as its constants need not grow."""
    chain = affine_of(node)
    while chain and len(chain.nodes) < MOST_NODES:
        after = affine_of(editor.sole_reader(chain.output))
        if after is None or not _nested(chain.scale, chain.shift, after.scale, after.shift):
            break
        longer = chain.then(after)
        if rounds_away(longer.shift) or not fits_float32(longer.scale, longer.shift):
            break
        chain = longer
    return chain


def write_affine(editor: Editor, chain: Affine, scale: Array | None, shift: Array | None) -> None:
    """Replace the chain's nodes by a Mul and an Add, either of which may be left out."""
    tensor, output = chain.input, editor.detach(*chain.nodes)
    steps = [(op, v) for op, v in (("Mul", scale), ("Add", shift)) if v is not None]
    for op, values in steps[:-1]:
        tensor = editor.add(op, tensor, values.astype(np.float32))
    if steps:
        editor.add(steps[-1][0], tensor, steps[-1][1].astype(np.float32), out=output)
    else:
        editor.redirect(output, tensor)


def _nested(*arrays: Array) -> bool:
    """Whether they all broadcast to the size of the largest."""
    largest = max(arrays, key=lambda values: values.size).shape[::-1]
    return all(
        size in (1, limit)
        for values in arrays
        for size, limit in zip_longest(values.shape[::-1], largest, fillvalue=1)
    )


def rounds_away(shift: Array) -> bool:
    """Whether adding it in float32 may lose digits that matter."""
    return bool((np.abs(shift) >= _ROUNDING_SHIFT).any())


def fits_float32(*arrays: Array) -> bool:
    """False for infinities, NaN and the huge values that stand for a mask."""
    return all(values.min() > -1e30 and values.max() < 1e30 for values in arrays)


def _is_fixed(batch_norm: gs.Node, axes: int | None) -> bool:
    """Whether it is in inference mode, with one number of each kind per channel."""
    shapes = {tuple(tensor.shape) for tensor in batch_norm.inputs[1:]}
    per_channel = len(shapes) == 1 and len(shapes.pop()) == 1
    return per_channel and (axes or 0) >= 2 and not batch_norm.attrs.get("training_mode", 0)


@node_pass()
def merge_affine_chains(editor: Editor, node: gs.Node) -> bool:
    chain = affine_chain(editor, node)
    if chain is None or any(op_of(reader).discrete for reader in chain.output.outputs):
        return False
    if "BatchNormalization" in chain.ops:
        return len(chain.nodes) > 1 and _as_batch_norm(editor, chain)
    # 6 × (1/6) is 1, whatever float32 made of the sixth.
    if len(chain.nodes) > 1 and np.allclose(chain.scale, 1, rtol=0, atol=5e-7):
        chain = replace(chain, scale=np.ones_like(chain.scale))
    scale = chain.scale if chain.scales or chain.may_grow(chain.scale) else None
    shift = chain.shift if chain.shifts or chain.may_grow(chain.shift) else None
    if (scale is not None) + (shift is not None) >= len(chain.nodes):
        return False
    write_affine(editor, chain, scale, shift)
    return True


def _as_batch_norm(editor: Editor, chain: Affine) -> bool:
    channels = chain.nodes[chain.ops.index("BatchNormalization")].inputs[1].values.size
    if (norm := chain.along(1, channels, rank(chain.input))) is None:
        return False
    operands = np.array([norm.scale, norm.shift, np.zeros(channels), np.ones(channels)], np.float32)
    output = editor.detach(*chain.nodes)
    editor.add("BatchNormalization", chain.input, *operands, out=output, epsilon=0.0)
    return True
