"""The place stage: which nodes run in integers, and which tensors get a quantizer."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Set
from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.graph.bodies import layer_scopes
from onnxq.graph.edit import (
    all_nodes,
    bodies,
    clamp_bounds,
    constant,
    constants,
    downstream,
    operand,
    pads_with_zeros,
    producer,
    upstream,
    value_readers,
    variables,
)
from onnxq.graph.interface import Shapes
from onnxq.graph.layers import layers_of
from onnxq.graph.ops import EXACT, IDLE_FLOOR, Kernel, Writes, op_of
from onnxq.graph.trained import Grid
from onnxq.numerics.qparams import QuantSpec
from onnxq.prepare.regions import elementwise_region, lowest_value, rounds_away
from onnxq.spec import WIDE
from onnxq.spec.model import DynamicInput, Placement, Quantizer
from onnxq.spec.targets import Scheme, Target


def place(
    graph: gs.Graph, input_specs: Mapping[str, QuantSpec], shapes: Shapes, scheme: Scheme
) -> Placement:
    """Integer arithmetic runs from each integer layer to the next, as far as there are kernels.

    What leads only to an output stays float: a quantizer there would cost accuracy and buy little.
    Nor does a node get new quantizers where only trained ones would read its result.
    A body takes and returns floats, and has quantizers of its own.
    """
    whole, inside = Placement({}, {}), replace(scheme, quantize_outputs=False, integer_io=False)
    for scope in [graph] if scheme.float_bodies else layer_scopes(graph):
        own = _place_scope(scope, input_specs, shapes, scheme if scope is graph else inside)
        for name, table in vars(own).items():
            getattr(whole, name).update(table)
    return whole


def _place_scope(
    graph: gs.Graph, input_specs: Mapping[str, QuantSpec], shapes: Shapes, scheme: Scheme
) -> Placement:
    barred = frozenset[str]()
    while True:
        placement = _place(graph, input_specs, shapes, scheme, barred)
        needless = _needless(graph, input_specs.keys(), placement) - barred
        if not needless or scheme.target.fully_integer:
            return placement
        barred |= needless


def quantizers_of(node: gs.Node, placement: Placement) -> set[Quantizer]:
    """Those that an integer node reads or writes."""
    written = (placement.quantized.get(tensor.name) for tensor in node.outputs)
    return {*placement.reads.get(node.name, {}).values(), *filter(None, written)}


def _needless(graph: gs.Graph, layers: Set[str], placement: Placement) -> set[str]:
    """The nodes on the way to a trained quantizer that round what no layer needs rounded."""
    trained = [node.inputs[0].name for node in graph.nodes if op_of(node).rounds]
    if not trained:
        return set()
    needed = {*placement.entries.values()}
    for node in (n for n in graph.nodes if n.name in layers and n.name in placement.reads):
        own = placement.reads[node.name].values()
        needed.update(quantizers_of(node, placement) if op_of(node).convolves else own)
    before = upstream(graph, trained, needs=lambda node: () if layers_of(node) else node.inputs)
    return {
        node.name
        for node in before
        if node.name in placement.reads
        and not all(q.trained or q in needed for q in quantizers_of(node, placement))
    }


def _place(
    graph: gs.Graph,
    input_specs: Mapping[str, QuantSpec],
    shapes: Shapes,
    scheme: Scheme,
    barred: Set[str],
) -> Placement:
    """The `barred` nodes stay float. A layer among them only writes floats."""
    returned, usual = {tensor.name for tensor in graph.outputs}, scheme.target.activations
    entries = {t.name: t for t in graph.inputs if t.name in shapes and scheme.integer_io}
    dynamic = {
        node.name: DynamicInput(spec, lowest_value(graph, node.inputs[0]))
        for node in graph.nodes
        if (spec := input_specs.get(node.name)) and spec.dynamic
    }
    integer = _integer_nodes(graph, input_specs.keys() - dynamic.keys(), shapes, scheme, barred)
    quantized, operands = dict[str, gs.Tensor](), dict[str, range]()
    for name, node in integer.items():
        of_activations = op_of(node).product and name not in input_specs
        operands[name] = range(2) if of_activations else _data_slots(node)
        if op_of(node).rounds:  # it reads through its own quantizer
            operands[name] = range(0)
        asked = any(reader.name in integer for reader in value_readers(node.outputs[0]))
        asked &= name not in barred
        writes = op_of(node).writes
        if scheme.target.fully_integer:
            writes = Writes.QUANTIZED
        if writes is Writes.QUANTIZED or (writes is Writes.EITHER and asked):
            quantized |= {tensor.name: tensor for tensor in variables(node.outputs)}
    if scheme.quantize_outputs:
        quantized |= {t.name: t for t in graph.outputs if t.name in shapes and producer(t)}

    def users(tensor: gs.Tensor, group: set[str]) -> list[gs.Node | None]:
        """Who takes the tensor out of its group. None stands for a float node, or the caller."""
        found = [integer.get(node.name) for node in value_readers(tensor)]
        found += [None] * (tensor.name in returned)
        held = tensor.name in quantized or tensor.name in entries
        return [node for node in found if (held if node is None else not _passes_on(node, group))]

    quantizers: dict[str, Quantizer] = {}
    taken = (integer[name].inputs[slot] for name, slots in operands.items() for slot in slots)
    read = {tensor.name: tensor for tensor in taken}
    everything, target = quantized | read | entries, scheme.target
    wide = _wide_nodes(graph, input_specs)
    specs = dict.fromkeys(wide, usual.with_bits(WIDE)) | dict(input_specs)
    for group in _sharing_groups(everything, list(integer.values()), returned, target, wide):
        inside = {tensor.name for tensor in group}
        tensors = tuple(tensor for tensor in group if users(tensor, inside)) or tuple(group)
        nodes = [node for tensor in group for node in users(tensor, inside)]
        makers = (node for node in map(producer, group) if node and node.name in integer)
        writers = [node for node in makers if not _shares(node)]
        if (opener := _dictating_node(group, target)) is not None and op_of(opener).rounds:
            quantizer = Quantizer(tensors, Grid.of(opener).qparams(usual).spec, gate=opener)
        elif opener is not None and opener.name in integer:
            quantizer = Quantizer(tensors, specs.get(opener.name, usual), opener, opened=True)
        elif len(nodes) == 1 and nodes[0] and _is_exact_gate(nodes[0], scheme, returned):
            quantizer = Quantizer(tensors, usual, gate=nodes[0])
        else:
            # A kernel writes the type that it reads, so 16 bits are for the writer to decide.
            deciding = writers if wide and writers else nodes
            asked_for = (specs.get(node.name, usual) if node else usual for node in deciding)
            quantizer = Quantizer(tensors, max(asked_for, key=lambda s: s.bits, default=usual))
        quantizers |= dict.fromkeys(inside, quantizer)

    branches: dict[tuple[str, QuantSpec], Quantizer] = {}

    def read_by(node: gs.Node, slot: int) -> Quantizer:
        """The tensor's own quantizer, or a branch for a node that reads other bits."""
        tensor, op = node.inputs[slot], op_of(node)
        # The second factor of a product is read as weights are, which never have 16 bits.
        as_weights = slot > 0 and (op.product or op.quantized_gain)
        own, spec = quantizers[tensor.name], usual if as_weights else specs.get(node.name, usual)
        if _shares(node) or (spec.bits >= own.spec.bits and spec.wide == own.spec.wide):
            return own
        return branches.setdefault((tensor.name, spec), Quantizer((tensor,), spec))

    reads = {
        name: {slot: read_by(integer[name], slot) for slot in slots}
        for name, slots in operands.items()
    }
    trained = (node for node in integer.values() if op_of(node).rounds)
    reads |= {node.name: {0: quantizers[node.outputs[0].name]} for node in trained}
    inside_graph, at_inputs = ({n: quantizers[n] for n in held} for held in (quantized, entries))
    return Placement(reads, inside_graph, at_inputs, dynamic)


def float_ops(graph: gs.Graph, placement: Placement, shapes: Shapes) -> dict[str, int]:
    """Besides layers: the ops that do float arithmetic, and all those from other domains."""
    ops = Counter(
        node.op
        for node in all_nodes(graph)
        if node.name not in placement.reads
        and not layers_of(node)
        and (node.domain or not bodies(node))
        and op_of(node).kernel is not Kernel.MOVES
        and (node.domain or any(tensor.name in shapes for tensor in node.outputs))
    )
    return dict(ops.most_common())


def _integer_nodes(
    graph: gs.Graph, layers: Set[str], shapes: Shapes, scheme: Scheme, barred: Set[str]
) -> dict[str, gs.Node]:
    """The integer products, and the nodes that are fed quantized values and asked for such."""
    capable = integer_capable(graph, shapes, scheme) - barred
    offered = {t.name for t in graph.inputs if t.name in shapes and scheme.integer_io}
    sinks = {t.name for t in graph.outputs if t.name in shapes and scheme.quantize_outputs}
    chosen, fed = set(), []
    if scheme.target.fully_integer:  # but for the arithmetic on sizes
        valued = downstream(graph, graph.inputs)
        chosen = {n.name for n in graph.nodes if n.outputs[0].name in valued} & capable
    for node in graph.nodes:
        floats = all(tensor.name in shapes for tensor in node.inputs)
        of_activations = node.op == "MatMul" and floats and not layers_of(node)  # as in attention
        of_activations &= node.name not in scheme.float_nodes
        allowed = scheme.all_integer or (of_activations and all(map(_is_trained, node.inputs)))
        if node.name in layers or (of_activations and allowed) or op_of(node).rounds:
            chosen.add(node.name)
            if op_of(node).writes is not Writes.FLOAT and node.name not in barred:
                offered.add(node.outputs[0].name)
        elif node.name in capable:
            data = variables(_data_operands(node))
            largest = max((size(tensor, shapes) for tensor in data), default=0)
            is_fed = any(t.name in offered and size(t, shapes) == largest for t in data)
            # Padding is cheaper after the Q than before it.
            if is_fed or (node.op == "Pad" and scheme.target.integer_ops):
                fed.append(node)
                offered.update(tensor.name for tensor in node.outputs)

    for node in reversed(fed):
        wanted = any(
            tensor.name in sinks or any(reader.name in chosen for reader in value_readers(tensor))
            for tensor in variables(node.outputs)
        )
        # A Conv quantizes its output in any case, and more finely if only what is kept counts.
        after_conv = any(maker.op == "Conv" for maker in node.inputs[0].inputs)
        narrows = op_of(node).kernel is Kernel.CLAMPS or node.op == IDLE_FLOOR
        if wanted or (after_conv and narrows):
            chosen.add(node.name)
    return {node.name: node for node in graph.nodes if node.name in chosen}


def _is_trained(tensor: gs.Tensor) -> bool:
    """Whether its values come from a trained quantizer, and were only rearranged since."""
    maker = producer(tensor)
    while maker and op_of(maker).kernel is Kernel.MOVES and not op_of(maker).homogeneous:
        maker = producer(maker.inputs[0])
    return maker is not None and op_of(maker).rounds


def _sharing_groups(
    tensors: Mapping[str, gs.Tensor],
    integer: list[gs.Node],
    returned: Set[str],
    target: Target,
    wide: Set[str],
) -> list[list[gs.Tensor]]:
    """The tensors, grouped where a node passes its qparams on unchanged."""
    leader = {name: name for name in tensors}
    for node in filter(_shares, integer):
        for tensor in variables(node.outputs):
            leader[tensor.name] = leader[node.inputs[0].name]
    groups: dict[str, list[gs.Tensor]] = defaultdict(list)
    for name, tensor in tensors.items():
        groups[leader[name]].append(tensor)

    # What only a Concat reads would be rounded twice, so it takes the Concat's qparams at once.
    # So does what only a trained quantizer reads.
    for node in (node for node in integer if node.op == "Concat" or op_of(node).rounds):
        for tensor in (tensor for tensor in variables(node.inputs) if tensor.name in leader):
            source, joined = leader[tensor.name], leader[node.outputs[0].name]
            inside = {member.name for member in groups[source]}
            seen_by = (reader for member in groups[source] for reader in value_readers(member))
            alone = all(reader is node or _passes_on(reader, inside) for reader in seen_by)
            alone &= not (op_of(node).rounds and inside & returned)
            alone &= all((n.name in wide) == (node.name in wide) for n in tensors[source].inputs)
            if source != joined and alone and not _dictating_node(groups[source], target):
                groups[joined] += groups.pop(source)
                leader |= dict.fromkeys(inside, joined)
    return list(groups.values())


def _shares(node: gs.Node) -> bool:
    """Whether its results keep the qparams of its first input."""
    op = op_of(node)
    return (op.picks or op.kernel in (Kernel.MOVES, Kernel.CLAMPS)) and not op.rounds


def _wide_nodes(graph: gs.Graph, input_specs: Mapping[str, QuantSpec]) -> set[str]:
    """The 16-bit layers, the nodes that follow them, and those that lead to them from the inputs.

    What follows an 8-bit layer alone stays at 8 bits: QNN gets a SiLU wrong after a conversion.
    """
    layers = [n for n in graph.nodes if n.name in input_specs and input_specs[n.name].wide]
    if not layers:
        return set()
    after = downstream(graph, [node.outputs[0] for node in layers], stops=input_specs)
    computed = downstream(graph, [n.outputs[0] for n in graph.nodes if n.name in input_specs])
    nodes = upstream(graph, [n.inputs[0].name for n in layers], stops=lambda t: t.name in computed)
    nodes += [node for node in graph.nodes if node.outputs[0].name in after]
    return {node.name for node in nodes if not op_of(node).rounds}


def _passes_on(node: gs.Node, group: set[str]) -> bool:
    return any(tensor.name in group for tensor in node.outputs)


def _dictating_node(group: list[gs.Tensor], target: Target) -> gs.Node | None:
    """The node that makes one of the tensors, and dictates their qparams."""
    makers, ops = filter(None, map(producer, group)), {"HardSigmoid", *target.fixed_outputs}
    return next((node for node in makers if node.op in ops or op_of(node).rounds), None)


def size(tensor: gs.Tensor, shapes: Shapes) -> int:
    return math.prod(shapes.get(tensor.name, (0,)))


def _data_slots(node: gs.Node) -> range:
    """Of the operands that an integer kernel reads quantized. A norm's gain is one."""
    op = op_of(node)
    if node.op == "Where":
        return range(1, 3)
    every = op.kernel is Kernel.COMPUTES or (op.kernel is Kernel.FLOAT and op.elementwise)
    return range(len(node.inputs) if every else 1 + op.quantized_gain)


def _data_operands(node: gs.Node) -> list[gs.Tensor]:
    return [node.inputs[slot] for slot in _data_slots(node)]


def integer_capable(graph: gs.Graph, shapes: Shapes, scheme: Scheme) -> set[str]:
    """The nodes, other than layers, that can run in integers."""
    returned = {tensor.name for tensor in graph.outputs}
    capable = {node.name for node in graph.nodes if _has_kernel(node, shapes, scheme, returned)}
    # A spelled-out activation runs whole in one arithmetic, or the runtime could not fuse it.
    for node in (n for n in graph.nodes if n.name in capable and op_of(n).elementwise):
        for tensor in variables(node.inputs):
            if len(value_readers(tensor)) > 1 and (region := elementwise_region(tensor, returned)):
                names = {member.name for member in region.nodes}
                if not names <= capable:
                    capable -= names
    return capable


def keeps_own_layout(node: gs.Node) -> bool:
    """Whether it goes wrong with its channels last, as onnxruntime's integer layers have them."""
    if node.op == "Pad":
        return operand(node, 3) is not None
    if node.op != "Resize":
        return node.op == "CenterCropPad" and "axes" in node.attrs  # it is written out as a Pad
    mode, scales = node.attrs.get("mode", "nearest"), constant(operand(node, 2))
    if "axes" in node.attrs or mode == "nearest":
        return "axes" in node.attrs
    if scales is not None and scales.size:
        # The cubic kernel cannot shrink, and skips an axis that grows by less than one value.
        grows = ((scales == 1) | (scales >= 1.5)).all()
        return scales[1:2].tolist() != [1] or (mode == "cubic" and not grows)
    # The linear kernel keeps either the second axis or the last.
    before, after = ((tensor.shape or ()) for tensor in (node.inputs[0], node.outputs[0]))
    kept = [a is not None and a == b for a, b in zip(before, after, strict=False)]
    return mode == "cubic" or (len(kept) > 2 and kept[-1] and not kept[1])


def _is_exact_gate(node: gs.Node, scheme: Scheme, returned: Set[str]) -> bool:
    """Such a gate dictates its input's qparams, which would clip what other readers need."""
    if op_of(node).kernel is not Kernel.GATES or not scheme.integer_gates:
        return False
    source = node.inputs[0]
    alone = len(value_readers(source)) == 1 and source.name not in returned
    rising = node.attrs.get("alpha", 0.2) > 0 and 0 <= node.attrs.get("beta", 0.5) <= 1
    return alone and rising and not _is_trained(source)


def _has_kernel(node: gs.Node, shapes: Shapes, scheme: Scheme, returned: set[str]) -> bool:
    kernel, listed = op_of(node).kernel, node.op in scheme.target.integer_kernels
    ruled_out = node.op in scheme.target.float_ops or node.name in scheme.float_nodes
    if (kernel is Kernel.FLOAT and not listed) or ruled_out or keeps_own_layout(node):
        return False
    data = _data_operands(node)
    if not all(tensor.name in shapes for tensor in variables([*data, *node.outputs])):
        return False
    fixed = constants(data)
    computed = variables(node.inputs if listed else data)  # a look-up's table is a constant
    if not computed or not all(np.isfinite(values).all() for values in fixed):
        return False
    if listed:
        return True
    if kernel is Kernel.GATES:
        return _is_exact_gate(node, scheme, returned)
    if kernel is Kernel.CLAMPS:
        bounds = clamp_bounds(node)
        return bounds is not None and bounds[0] <= 0 <= bounds[1]
    match node.op:
        case "Mul":  # one scale would lose the small ones among several factors
            return EXACT in node.attrs or all(values.size == 1 for values in fixed)
        case "Add":
            return not any(map(rounds_away, fixed))
        case "AveragePool":
            return "dilations" not in node.attrs
        case "Pad":
            return pads_with_zeros(node)
        case "Resize":  # the other modes blend values, and would have to round again
            picks = node.attrs.get("mode", "nearest") == "nearest"
            return picks and node.attrs.get("extrapolation_value", 0) == 0
    return True
