"""From options to the samples and the scheme that they describe."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from onnxq.calibrate.samples import in_runnable_batches
from onnxq.data import Dataset, DataSource, Preprocess, is_preprocessed, open_data
from onnxq.errors import InputError, nearest
from onnxq.graph.edit import all_nodes
from onnxq.graph.interface import input_specs
from onnxq.graph.layers import all_layers_of
from onnxq.graph.pinning import narrowed
from onnxq.graph.program import Program, model_nodes
from onnxq.numerics.qparams import ScaleForm
from onnxq.options.base import flag_name
from onnxq.options.groups import IMAGE_OPTIONS, DataOptions, SchemeOptions
from onnxq.plan.defaults import check_widths, first_layers
from onnxq.spec.plan import FLOAT, LayerPlan, Plan, widths_used
from onnxq.spec.targets import Scheme, find_target


def open_samples(
    source: DataSource,
    options: DataOptions,
    models: Sequence[onnx.ModelProto],
    limit: int | None = None,
    seed: int = 0,
    needs_labels: bool = True,
    runnable: Program | Path | None = None,
) -> Dataset:
    """Data for the first model. Without image options, those recorded in any of the models hold."""
    preprocess = Preprocess.from_options(
        options.preprocess, **{name: getattr(options, name) for name in IMAGE_OPTIONS}
    )
    if preprocess and not any(map(is_preprocessed, options.sources)):
        flags = ", ".join(options.image_flags)
        raise options.refusal(
            "Image options act on image files only, and the data is arrays. Store the arrays as "
            f"the model takes them and leave out {flags}, or give a folder of images."
        )
    for model in reversed(models):
        preprocess = preprocess or Preprocess.from_metadata(
            {p.key: p.value for p in model.metadata_props}
        )
    specs = [narrowed(spec, models[-1]) for spec in input_specs(models[0])]
    data = open_data(source, specs, preprocess, limit=limit, seed=seed, needs_labels=needs_labels)
    return in_runnable_batches(data, runnable) if runnable else data


def scheme_for(
    options: SchemeOptions, original: Program, graph: gs.Graph, all_integer: bool = False
) -> Scheme:
    target = find_target(options.target)
    if target.scales != "fixed" and options.scales not in (None, target.scales):
        raise InputError(
            f"The target {target.name} takes only {target.scales} scales. Leave out --scales."
        )
    steps = ScaleForm(options.scales or target.scales, options.scale_bits)
    all_integer |= (
        options.all_integer or options.activation_bits is not None or steps.scales == "pow2"
    )
    kept = _matching(options.keep_float, original, graph)
    if options.integer_io:
        _check_ports(graph)
    outputs = options.quantize_outputs or options.integer_io
    scheme = Scheme(
        target, steps, options.bias_bits, outputs, all_integer, kept, options.integer_io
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


def check_room_for_widths(
    options: SchemeOptions, graph: gs.Graph, given: Plan, complete: Plan
) -> None:
    """Refuse a width that the plan overrules in every layer. A plan that agrees is a replay."""
    sides = (
        ("weight_bits", "weight_bits", set[str](), ""),
        ("activation_bits", "input_bits", first_layers(graph), " or give --all-integer instead,"),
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
