"""The form of the written model, from the options and the target."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.errors import InputError, nearest
from onnxq.graph.edit import all_nodes
from onnxq.graph.layers import all_layers_of
from onnxq.graph.program import Program, model_nodes
from onnxq.numerics.qparams import ScaleForm
from onnxq.options.commands import TrainingOptions
from onnxq.options.groups import BudgetOptions, SchemeOptions
from onnxq.spec.plan import widths_used
from onnxq.spec.targets import Scheme, find_target


def scheme_for(options: SchemeOptions, original: Program, graph: gs.Graph) -> Scheme:
    target = find_target(options.target)
    if target.scales != "fixed" and options.scales not in (None, target.scales):
        raise InputError(
            f"The target {target.name} takes only {target.scales} scales. Leave out --scales."
        )
    scale_form = ScaleForm(options.scales or target.scales, options.scale_bits)
    all_integer = (
        options.all_integer
        or options.activation_bits is not None
        or scale_form.scales == "pow2"
        or isinstance(options, TrainingOptions)
        or (isinstance(options, BudgetOptions) and options.bitops is not None)
    )
    kept = _matching(options.keep_float, original, graph)
    if options.integer_io:
        _check_ports(graph)
    outputs = options.quantize_outputs or options.integer_io
    scheme = Scheme(
        target, scale_form, options.bias_bits, outputs, all_integer, kept, options.integer_io
    )
    check_widths(
        "--weight-bits asks for", widths_used(options.weight_bits), target.weight_widths, scheme
    )
    check_widths(
        "--activation-bits asks for",
        widths_used(options.activation_bits),
        target.input_widths,
        scheme,
    )
    return scheme


def _check_ports(graph: gs.Graph) -> None:
    for tensor in [*graph.inputs, *graph.outputs]:
        if isinstance(tensor.dtype, np.dtype) and tensor.dtype in (np.float16, np.float64):
            raise InputError(
                f"--integer-io needs float32 inputs and outputs, and {tensor.name!r} is "
                f"{tensor.dtype}. Export the model in float32."
            )


def _matching(patterns: Sequence[str], original: Program, graph: gs.Graph) -> frozenset[str]:
    """The nodes that a pattern names, by their name or by the op type that they have or had."""
    shipped = {node.name: node.op_type for node in model_nodes(original.proto)}
    words = {
        n.name: (n.name, n.op, shipped.get(n.name, n.op), *(own.name for own in all_layers_of(n)))
        for n in all_nodes(graph)
    }
    found: set[str] = set()
    for pattern in patterns:
        matches = {
            n
            for n, own in words.items()
            if any(w == pattern or fnmatchcase(w, pattern) for w in own)
        }
        if not matches:
            known = sorted({word for own in words.values() for word in own})
            raise InputError(
                f"--keep-float {pattern!r} matches no node name or op type. Write * for any text."
                + nearest(pattern, known)
            )
        found |= matches
    return frozenset(found)


def check_widths(subject: str, used: set[int], allowed: tuple[int, ...], scheme: Scheme) -> None:
    if extra := sorted(used - set(allowed)):
        raise InputError(
            f"{subject} {extra[0]} bits, which the target {scheme.target.name} does not have. "
            f"Use {' or '.join(map(str, allowed))}, or another target."
        )
