"""The part of a plan that a model's own quantizers decide, and what to tell the user about it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import onnx_graphsurgeon as gs

from onnxq.calibrate import Calibration
from onnxq.errors import InputError
from onnxq.fit.layers import LayerForm, trained_bits
from onnxq.graph.interface import Shapes
from onnxq.graph.layers import Layer, find_layers
from onnxq.graph.ops import op_of
from onnxq.graph.trained import Grid, has_trained_weights
from onnxq.options.base import flag_name
from onnxq.options.commands import TrainingOptions
from onnxq.options.groups import BudgetOptions, SchemeOptions
from onnxq.place import place
from onnxq.place.arithmetic import macs
from onnxq.spec.model import QuantizedModel
from onnxq.spec.plan import FLOAT, Choices, LayerPlan, Plan
from onnxq.spec.targets import Scheme, Target


@dataclass(frozen=True)
class TrainedTuning:
    # Matrix products that were trained on float inputs keep those, up to this share of the work.
    float_work: float = 0.05


TUNING = TrainedTuning()
_TRAINED_ON_FLOATS = "it was trained on a float input, and integers would save little time"


def check_keeps_trained(options: SchemeOptions, target: Target, graph: gs.Graph) -> None:
    """Refuse the options that would choose anew what a quantized model came with."""
    remedy = "give the float model that it was made from"
    if isinstance(options, TrainingOptions):
        raise InputError(
            "The model is already quantized, and onnxq trains only float models. Run `onnxq "
            f"quantize` on it, or {remedy}."
        )
    budget = options.budget if isinstance(options, BudgetOptions) else None
    widths = (
        name for name in ("weight_bits", "block_size", "activation_bits") if getattr(options, name)
    )
    flags = [flag_name(name) for name in [*widths, budget] if name]
    flags += [f"--scales {options.scales}"] if options.scales in ("fixed", "pow2") else []
    grids = [Grid.of(node) for node in graph.nodes if op_of(node).rounds]
    usual = target.activations
    unsigned = any(grid.low < usual.lowest or grid.high > usual.highest for grid in grids)
    if target.scales != "fixed" or (usual.symmetric and unsigned):
        flags.append(f"--target {target.name}")
    if flags:
        raise InputError(
            f"The model is already quantized, and {flags[0]} would change its scales. Leave that "
            f"option out, or {remedy}."
        )


def trained_inputs(
    graph: gs.Graph, shapes: Shapes, scheme: Scheme, layers: Iterable[Layer]
) -> tuple[dict[str, int], set[str]]:
    """The bits of those that read a trained quantizer, and which of them need no other one."""
    if not any(op_of(node).rounds for node in graph.nodes):
        return {}, set()
    plain = [layer for layer in layers if layer.weight_only is None]
    placement = place(graph, {n.name: scheme.target.activations for n in plain}, shapes, scheme)
    bits, complete = {}, set()
    for layer in plain:
        if (read := placement.reads[layer.name][0]).trained:
            bits[layer.name], written = read.spec.bits, placement.held(layer.output.name)
            if not op_of(layer.node).convolves or (written and written.trained):
                complete.add(layer.name)
    return bits, complete


def around_trained(
    found: Calibration,
    scheme: Scheme,
    given: Plan,
    complete_plan: Callable[[Plan], Choices],
    needs_float: Callable[[Layer], str | None],
) -> Choices:
    """The user's entries come first, then the trained widths, and `complete_plan` adds the rest."""
    layers = find_layers(found.graph)
    weights = {name: trained_bits(layer, scheme.target) for name, layer in layers.items()}
    own = {name: given.get(name, LayerPlan()) for name in layers}
    free = [
        layer
        for name, layer in layers.items()
        if own[name].input_bits is None
        and own[name].weight_bits != FLOAT
        and layer.node.name not in scheme.float_nodes
        and not needs_float(layer)
    ]
    inputs, complete = trained_inputs(found.graph, found.shapes, scheme, free)
    heads = [n for n in free if weights[n.name] and n.name not in inputs and n.channel_axis != 1]
    work = [sum(macs(layer, found.shapes) for layer in some) for some in (heads, free)]
    optional = scheme.target.float_layers and not scheme.all_integer
    floated = [
        n.name for n in heads if inputs and optional and work[0] < TUNING.float_work * work[1]
    ]

    settled = {name: inputs[name] for name in complete} | dict.fromkeys(floated, FLOAT)
    entries = {
        name: replace(
            e,
            weight_bits=e.weight_bits or weights[name],
            input_bits=e.input_bits or settled.get(name),
        )
        for name, e in own.items()
    }
    choices = complete_plan(entries)
    narrowed = {
        name: replace(choices.plan[name], input_bits=bits)
        for name, bits in inputs.items()
        if choices.plan[name].integer
    }
    kept = {name for name, entry in own.items() if weights[name] and entry.weight_bits is None}
    kept -= {name for name, layer in layers.items() if layer.node.name in scheme.float_nodes}
    exact = {name for name in kept if name in settled or layers[name].weight_only}
    return replace(
        choices,
        plan={**choices.plan, **narrowed},
        reasons={**choices.reasons, **dict.fromkeys(floated, _TRAINED_ON_FLOATS)},
        open_arithmetic=choices.open_arithmetic | (complete - exact if optional else set()),
        open_weights=choices.open_weights | (kept - exact),
        trained=frozenset(exact),
    )


def trained_notes(model: QuantizedModel, scheme: Scheme) -> list[str]:
    """What was kept of a model that came quantized, and what that costs."""
    layers, quantizers = find_layers(model.lowered.graph), model.placement.quantizers
    stored = {name: layers[name] for name in model.encodings.layers}
    forms = {name: LayerForm.within(model, layer, scheme) for name, layer in stored.items()}
    kept = [name for name, form in forms.items() if form.trained_scales is not None]
    notes = [
        "The model came quantized, and the figures for float are its own. It keeps its weights in "
        f"{len(kept)} of {len(layers)} layers, and {sum(bool(q.trained) for q in quantizers)} of "
        f"the {len(quantizers)} activation scales are its own."
    ]
    if lost := [n for n, layer in stored.items() if has_trained_weights(layer) and n not in kept]:
        notes.append(
            f"The weights of {_some(lost)} were rounded again, since the plan's widths or the "
            "target's kernels cannot hold their values and zero points."
        )
    risky = [name for name, weights in model.encodings.layers.items() if weights.saturates]
    if risky and scheme.target.unsigned_weights:
        notes.append(
            f"On x86 CPUs without VNNI, the trained weights of {_some(risky)} would saturate. "
            "There the file turns them into uint8 as it loads, which is exact but slower."
        )
    elif risky:
        notes.append(f"On x86 CPUs without VNNI, the trained weights of {_some(risky)} saturate.")
    return notes


def _some(names: list[str]) -> str:
    return repr(names[0]) if len(names) == 1 else f"{len(names)} layers"
