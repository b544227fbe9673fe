"""Which layers get block-wise weights, and in blocks of what size.

Blocks stay packed in memory and need no calibrated input, but a long input runs little faster than
in float. So they suit a decoder, whose time goes into reading its weights, and not an encoder.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from onnxq.errors import InputError
from onnxq.graph.decoder import Decoder
from onnxq.graph.edit import producer
from onnxq.graph.layers import Layer, StoredOperand
from onnxq.graph.ops import op_of
from onnxq.graph.trained import has_trained_weights
from onnxq.numerics.channels import Statistics
from onnxq.options.groups import SchemeOptions
from onnxq.spec.plan import FLOAT, LayerPlan, Plan
from onnxq.spec.targets import Scheme


@dataclass(frozen=True)
class BlockTuning:
    narrow_size: int = 32
    wide_size: int = 64  # at 8 bits, where longer blocks are faster and lose little
    narrow_bits: int = 4  # up to which a decoder's weights need blocks, however it is run
    # An input that reaches no further than this many times its usual deviation has no outliers.
    even_reach: float = 16.0


TUNING = BlockTuning()


def usual_block_size(bits: int) -> int:
    return TUNING.wide_size if bits == 8 else TUNING.narrow_size


def widest_in_blocks(decoder: Decoder | None, even_inputs: bool = False) -> int:
    """The most bits at which weights get blocks by default. Even inputs suit int8 kernels."""
    if decoder is None:
        return 0
    return 8 if decoder.caches and not even_inputs else TUNING.narrow_bits


def with_block_sizes(
    layers: Mapping[str, Layer],
    scheme: Scheme,
    given: Plan,
    weight_bits: int | None,
    block_size: int | None,
    widest: int,
) -> Plan:
    """An entry for each layer, with its block size or None. The plan comes before the option."""

    def size_of(layer: Layer, entry: LayerPlan) -> int | None:
        bits = entry.weight_bits or weight_bits or scheme.target.weights.bits
        entry = replace(entry, weight_bits=bits)
        obstacle = _scheme_obstacle(scheme) or _obstacle(layer, entry)
        if entry.block_size and obstacle:
            raise InputError(
                f"The plan gives {layer.name!r} blocks, but {obstacle}. Remove its block_size."
            )
        if obstacle or not isinstance(bits, int):
            return None
        if (asked := block_size if entry.block_size is None else entry.block_size) is not None:
            return asked
        # Cross-attention's keys and values are made from the encoder's whole output at once.
        by_token = op_of(layer.node).lookup or producer(layer.input) is not None
        most = widest if by_token else min(widest, TUNING.narrow_bits)
        suits = bits <= most and entry.input_bits is None and _suits_blocks(layer)
        return usual_block_size(bits) if suits else None

    entries = {name: given.get(name, LayerPlan()) for name in layers}
    return {n: replace(e, block_size=size_of(layers[n], e) or None) for n, e in entries.items()}


def has_even_inputs(statistics: Statistics) -> bool:
    reads = statistics.inputs.values()
    return all(r.absmax.max() <= TUNING.even_reach * np.sqrt(np.median(r.variance)) for r in reads)


def check_block_size(options: SchemeOptions, scheme: Scheme, plan: Plan) -> None:
    """Refuse a --block-size that has nothing to act on."""
    if options.block_size and not any(entry.block_size for entry in plan.values()):
        why = _scheme_obstacle(scheme) or (
            "only a MatMul, a Gemm or an embedding with one width and a float input can have them"
        )
        raise options.refusal(f"No layer can have blocks: {why}. Leave out --block-size.")


def _scheme_obstacle(scheme: Scheme) -> str | None:
    if not scheme.target.blocks:
        return f"the target {scheme.target.name} has no kernels for block-wise weights"
    if scheme.all_integer:
        return (
            "block-wise layers read floats, which training, --bitops, --all-integer, "
            "--activation-bits and pow2 scales rule out"
        )
    return None


def _obstacle(layer: Layer, entry: LayerPlan) -> str | None:
    if not _is_matrix(layer):
        return layer.weight_only or "only a product with one matrix, or a table, can have them"
    if not isinstance(entry.weight_bits, int):
        return "its weights do not have one width"
    if entry.input_bits not in (None, FLOAT):
        return "its input is quantized"
    return "its weights came quantized" if has_trained_weights(layer) else None


def _is_matrix(layer: Layer) -> bool:
    if isinstance(layer, StoredOperand) or layer.weight.ndim != 2:
        return False
    return op_of(layer.node).lookup or layer.weight_only is None


def _suits_blocks(layer: Layer) -> bool:
    """Its rows fill a block, and all readers of its weights can share the one stored copy."""
    alike = all(_is_matrix(user) and user.layout == layer.layout for user in layer.sharers)
    return alike and layer.columns >= TUNING.narrow_size
