"""What a conversion starts from: the form of the written model, and a complete plan.

The user's entries in the plan come first, then the options, then rules on the graph.
"""

from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.calibrate import Calibration
from onnxq.errors import InputError, nearest
from onnxq.graph.bodies import layer_scopes
from onnxq.graph.edit import all_nodes, reads
from onnxq.graph.interface import Shapes, fixed_sizes, input_specs, shape_text
from onnxq.graph.layers import Layer, all_layers_of, find_layers, layers_of
from onnxq.graph.ops import CONTRIB_DOMAIN, op_of
from onnxq.graph.program import Program, model_nodes
from onnxq.graph.read import has_quantizers
from onnxq.lower.reshaping import has_fixed_padding, weight_growth
from onnxq.numerics.channels import Statistics
from onnxq.numerics.qparams import ScaleForm
from onnxq.options.base import flag_name
from onnxq.options.commands import TrainingOptions
from onnxq.options.groups import BudgetOptions, ConversionOptions, SchemeOptions
from onnxq.place.arithmetic import ArithmeticChoice
from onnxq.plan.blocks import check_block_size, has_even_inputs, widest_in_blocks, with_block_sizes
from onnxq.plan.dynamic import FLOAT_IS_FASTER, dynamic_obstacle, with_dynamic_layers
from onnxq.plan.trained import around_trained, check_keeps_trained
from onnxq.spec import WIDE
from onnxq.spec.plan import (
    DYNAMIC,
    DYNAMIC_PER_ROW,
    FLOAT,
    Choices,
    LayerPlan,
    Plan,
    check_widths,
    load_plan,
)
from onnxq.spec.targets import Scheme, Target, find_target


def scheme_for(options: SchemeOptions, original: Program, graph: gs.Graph) -> Scheme:
    target = find_target(options.target)
    if target.scales != "fixed" and options.scales not in (None, target.scales):
        raise InputError(
            f"The target {target.name} takes only {target.scales} scales. Leave out --scales."
        )
    if has_quantizers(original.proto):
        check_keeps_trained(options, target, graph)
    check_widths("--weight-bits asks for", options.weight_bits, target.weight_widths, target)
    check_widths("--activation-bits asks for", options.activation_bits, target.input_widths, target)
    for tensor in [*graph.inputs, *graph.outputs] if options.integer_io else ():
        if isinstance(tensor.dtype, np.dtype) and tensor.dtype in (np.float16, np.float64):
            raise InputError(
                f"--integer-io needs float32 inputs and outputs, and {tensor.name!r} is "
                f"{tensor.dtype}. Export the model in float32."
            )
    form = ScaleForm(options.scales or target.scales, options.scale_bits)
    # Training and --bitops need the gradient at each layer's input, which a body hides.
    float_bodies = isinstance(options, TrainingOptions) or (
        isinstance(options, BudgetOptions) and options.bitops is not None
    )
    widths_chosen = options.activation_bits is not None or float_bodies
    all_integer = (
        options.all_integer or target.fully_integer or widths_chosen or form.scales == "pow2"
    )
    kept = matching_nodes(options.keep_float, original, graph, "--keep-float")
    outputs = options.quantize_outputs or options.integer_io
    contrib = _allows_contrib_ops(options, target, original)
    return Scheme(
        target,
        form,
        options.bias_bits,
        outputs,
        all_integer,
        kept,
        options.integer_io,
        contrib,
        widens=WIDE in target.input_widths and not widths_chosen,
        float_bodies=float_bodies,
    )


def with_fixed_shapes(options: ConversionOptions, shipped: Program) -> ConversionOptions:
    """For a compiler that loads no free sizes: a free batch becomes 1, and others are refused."""
    target, given = find_target(options.target), dict(options.input_shape)
    if not target.compiled or "" in given:
        return options
    specs = input_specs(shipped.proto)
    # A first axis is a batch if every input has one. In a lone vector it is more likely a length.
    ranks = [len(spec.shape or ()) for spec in specs]
    batched = min(ranks, default=0) > 0 and max(ranks) > 1
    batch = None if any(None in shape for shape in given.values()) else 1  # free in all, or none
    for spec in specs:
        shape = spec.shape or ()
        if spec.name in given or spec.shape == () or fixed_sizes(shape) is not None:
            continue
        if not batched or (sizes := fixed_sizes((1, *shape[1:]))) is None:
            raise InputError(
                f"The target {target.name} needs fixed shapes, and that of {spec.name!r} is "
                f"dynamic. Give --input-shape {spec.name}={shape_text(shape or (None,))}, with a "
                "size for each question mark."
            )
        given[spec.name] = (batch, *sizes[1:].tolist())
    return options.model_copy(update={"input_shape": tuple(given.items())})


def _allows_contrib_ops(options: SchemeOptions, target: Target, original: Program) -> bool:
    """A model that has such ops already is tied to onnxruntime, so more of them cost nothing."""
    if options.contrib_ops and not target.contrib_ops:
        raise options.refusal(
            f"The target {target.name} does not run com.microsoft ops. Leave out --contrib-ops."
        )
    has_some = any(node.domain == CONTRIB_DOMAIN for node in model_nodes(original.proto))
    return target.contrib_ops and (options.contrib_ops or has_some)


def matching_nodes(
    patterns: Sequence[str], original: Program, graph: gs.Graph, flag: str
) -> frozenset[str]:
    """The nodes that a pattern names, by their name or by the op type that they have or had."""
    shipped = {node.name: node.op_type for node in model_nodes(original.proto)}
    words = {
        n.name: (n.name, n.op, shipped.get(n.name, n.op), *(own.name for own in all_layers_of(n)))
        for n in all_nodes(graph)
    }
    known, found = sorted({word for own in words.values() for word in own}), set()
    for pattern in patterns:
        matches = {word for word in known if word == pattern or fnmatchcase(word, pattern)}
        if not matches:
            raise InputError(
                f"{flag} {pattern!r} matches no node name or op type. Write * for any text."
                + nearest(pattern, known)
            )
        found |= matches
    return frozenset(name for name, own in words.items() if found.intersection(own))


def default_choices(found: Calibration, scheme: Scheme, options: ConversionOptions) -> Choices:
    graph, widths = found.graph, (options.weight_bits, options.activation_bits, options.block_size)
    given = load_plan(options.plan, find_layers(graph)) if options.plan else None

    # A budget may choose narrow weights, which are better in blocks whatever the inputs are.
    known = found.samples.count > 0 and not getattr(options, "budget", None)
    even = known and has_even_inputs(found.statistics)  # then int8 kernels lose nothing
    widest = widest_in_blocks(found.seen.decoder, even)

    def completed(entries: Plan) -> Choices:
        return complete_plan(
            graph, found.shapes, scheme, found.statistics, entries, *widths, widest
        )

    needs_float = partial(_needs_float, scheme=scheme, statistics=None)
    choices = around_trained(found, scheme, given or {}, completed, needs_float)
    if given:
        if scheme.all_integer and any(entry.dynamic for entry in given.values()):
            raise InputError(
                f"The plan {options.plan} has dynamic scales, which are floats. Training, "
                "--bitops, --all-integer, --activation-bits and pow2 scales cannot have them. Give "
                "those layers an input_bits of 8."
            )
        _check_room_for_widths(options, graph, given, choices.plan)
    check_block_size(options, scheme, choices.plan)
    if options.all_integer:
        _check_all_integer(graph, scheme, found.statistics)
    return _float_if_tiny(found, scheme, choices)


def _float_if_tiny(found: Calibration, scheme: Scheme, choices: Choices) -> Choices:
    """A small MLP is faster in float on one row, unless its data shows that it gets batches."""
    parts, shapes = found.seen.parts, found.shapes
    layers = [n for name, n in find_layers(found.graph).items() if choices.plan[name].integer]
    in_batches = len(parts) > 1 and any(part.count > 1 for part in parts)
    one_row = all(shapes.get(layer.input.name) == (1, layer.columns) for layer in layers)
    fixed = scheme.quantize_outputs or {layer.name for layer in layers} != choices.movable
    if not layers or in_batches or not one_row or fixed or scheme.widens:
        return choices
    if arithmetic_choice(found.graph, shapes, scheme, choices).pays_for_one_row(layers):
        return choices
    reason = "float is faster on one row; for large batches, give --all-integer"
    return choices.with_float(dict.fromkeys(sorted(choices.movable), reason))


def complete_plan(
    graph: gs.Graph,
    shapes: Shapes,
    scheme: Scheme,
    statistics: Statistics | None = None,
    given: Plan | None = None,
    weight_bits: int | None = None,
    activation_bits: int | None = None,
    block_size: int | None = None,
    widest_blocks: int = 0,
) -> Choices:
    layers, first = find_layers(graph), _first_layers(graph)
    plan, reasons, open_arithmetic, open_weights, open_inputs = {}, {}, set(), set(), set()
    undecided = set[str]()
    entries = with_block_sizes(layers, scheme, given or {}, weight_bits, block_size, widest_blocks)
    for name, layer in layers.items():
        entry = entries[name]
        if layer.node.name in scheme.float_nodes:
            entry, reasons[name] = LayerPlan(FLOAT, FLOAT), "it matches --keep-float"
        _check(layer, entry, scheme, statistics)
        weights = entry.weight_bits or weight_bits or scheme.target.weights.bits
        if entry.weight_bits is None and weight_bits is None:
            open_weights.add(name)
        if entry.block_size:  # its kernel takes floats, and is no float arithmetic
            plan[name] = replace(entry, weight_bits=weights, input_bits=FLOAT)
            continue
        if entry.input_bits is None and weights != FLOAT:
            undecided.add(name)
            if reason := _needs_float(layer, scheme, statistics):
                reasons[name] = reason
            elif scheme.widens or (scheme.target.float_layers and not scheme.all_integer):
                open_arithmetic.add(name)
        elif not (entry.integer or entry.dynamic):
            reasons.setdefault(name, layer.weight_only or "the plan says so")
        usual = scheme.target.activations.bits
        default = max(activation_bits or usual, usual if name in first else 0)
        inputs = FLOAT if name in reasons else entry.input_bits or default
        plan[name] = LayerPlan(weights, inputs, entry.rounding)
        if not (entry.input_bits or activation_bits or name in first or name in reasons):
            open_inputs.add(name)
    choices = Choices(plan, reasons, *map(frozenset, (open_arithmetic, open_weights, open_inputs)))
    if scheme.widens:  # 16 bits are never faster
        return choices
    fastest = arithmetic_choice(graph, shapes, scheme, choices).best()
    slower = sorted(open_arithmetic - fastest.integer)
    choices = choices.with_float(dict.fromkeys(slower, FLOAT_IS_FASTER))
    for partners in (layers_of(n.node) for n in layers.values() if op_of(n.node).recurrent):
        if len({plan[layer.name].dynamic for layer in partners}) > 1:
            names = " and ".join(repr(layer.name) for layer in partners)
            raise InputError(f"{names} run as one node. Give both the same input_bits in the plan.")
    return with_dynamic_layers(choices, graph, layers, undecided, shapes, statistics, scheme)


def arithmetic_choice(
    graph: gs.Graph, shapes: Shapes, scheme: Scheme, choices: Choices
) -> ArithmeticChoice:
    """The open layers that are still integer may go either way."""
    settled = {name: entry.integer and not entry.wide for name, entry in choices.plan.items()}
    return ArithmeticChoice(graph, shapes, scheme, settled | dict.fromkeys(choices.movable))


def _first_layers(graph: gs.Graph) -> set[str]:
    """The layers that read the model's own inputs, which get at least the target's usual bits."""
    computed: set[str] = set()
    first = set()
    for node in graph.nodes:
        follows = any(tensor.name in computed for tensor in reads(node))
        if layers_of(node) and not follows:
            first.add(node.name)
        if follows or layers_of(node):
            computed.update(tensor.name for tensor in node.outputs)
    return first


def _needs_float(layer: Layer, scheme: Scheme, statistics: Statistics | None) -> str | None:
    if (obstacle := _obstacle(layer, scheme, statistics)) or scheme.all_integer:
        return obstacle
    if layer.op == "ConvTranspose" and scheme.target.reshape_layers:
        if not has_fixed_padding(layer):
            return "its padding depends on the input's size"
        if weight_growth(layer) > 1:
            return "its integer form would need more weights"
    if statistics is not None:
        seen = statistics.inputs.get(layer.name)
        if seen is None or not seen.absmax.any():
            return "its input is empty or zero in the calibration data, so its range is unknown"
        if not np.isfinite(seen.absmax).all():
            return "its input is not finite in the calibration data"
    return None


def _obstacle(layer: Layer, scheme: Scheme, statistics: Statistics | None) -> str | None:
    """Why the layer cannot have integer arithmetic at a calibrated scale."""
    if layer.weight_only or not layer.nested:
        return layer.weight_only
    if scheme.float_bodies:
        return "training and --bitops do not reach inside an If, Loop or Scan body"
    if statistics is not None and layer.name not in statistics.inputs:
        return "it is inside a body that the calibration data was not seen to run"
    return None


def _check(layer: Layer, entry: LayerPlan, scheme: Scheme, statistics: Statistics | None) -> None:
    who, target = f"The plan gives {layer.name!r}", scheme.target
    why = dynamic_obstacle(layer, scheme) if entry.dynamic else _obstacle(layer, scheme, statistics)
    why = why or ("its weights are float" if entry.weight_bits == FLOAT else None)
    if (entry.integer or entry.dynamic) and why:
        raise InputError(f'{who} integer arithmetic, but {why}. Set its input_bits to "float".')
    if entry.dynamic == DYNAMIC_PER_ROW and op_of(layer.node).recurrent:
        raise InputError(f'{who} a scale per row, which {layer.op} cannot have. Give "{DYNAMIC}".')
    check_widths(who, entry.weight_bits, target.weight_widths, target)
    check_widths(who, entry.input_bits, target.input_widths, target)


def _check_all_integer(graph: gs.Graph, scheme: Scheme, statistics: Statistics) -> None:
    """Refuse a model with a product that cannot run in integers."""
    layers = find_layers(graph)
    placed = {node.name for scope in layer_scopes(graph) for node in scope.nodes}
    for node in all_nodes(graph):
        if layer := layers.get(node.name):
            reason = None if op_of(node).lookup else _obstacle(layer, scheme, statistics)
        else:
            fine = not op_of(node).product or (node.op == "MatMul" and node.name in placed)
            reason = None if fine else "it has no constant weights and no integer kernel"
        if reason and node.name not in scheme.float_nodes:
            raise InputError(
                f"--all-integer cannot be met for the {node.op} {node.name!r}: {reason}. "
                "Leave the option out, or name the node with --keep-float."
            )


def _check_room_for_widths(
    options: SchemeOptions, graph: gs.Graph, given: Plan, complete: Plan
) -> None:
    """Refuse a width that the plan overrules in every layer. A plan that agrees is a replay."""
    sides = (
        ("weight_bits", "weight_bits", set[str](), ""),
        ("activation_bits", "input_bits", _first_layers(graph), " or give --all-integer instead,"),
    )
    for field, side, exempt, other_remedy in sides:
        if (wanted := getattr(options, field)) is None or options.overrules("plan", field):
            continue
        names = [n for n in complete if n not in exempt and getattr(complete[n], side) != FLOAT]
        fixed = [getattr(given.get(name, LayerPlan()), side) for name in names]
        if None not in fixed and any(bits != wanted for bits in fixed):
            raise options.refusal(
                f"--plan fixes every layer's {side}, so {flag_name(field)} has nothing to act on. "
                f"Leave it out,{other_remedy} or remove {side} from the entries that it should set."
            )
