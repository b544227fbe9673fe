"""The place stage: which nodes run in integers, and which tensors get a quantizer."""

from collections import Counter, defaultdict
from collections.abc import Mapping

import onnx_graphsurgeon as gs

from onnxq.graph.edit import producer, value_readers, variables
from onnxq.graph.interface import Shapes
from onnxq.graph.layers import layers_of
from onnxq.graph.ops import Kernel, Writes, op_of
from onnxq.numerics.qparams import QuantSpec
from onnxq.place.kernels import data_operands, integer_capable, size
from onnxq.spec.model import Placement, Quantizer
from onnxq.spec.targets import Scheme


def place(
    graph: gs.Graph, input_specs: Mapping[str, QuantSpec], shapes: Shapes, scheme: Scheme
) -> Placement:
    """Integer arithmetic runs from each integer layer to the next, as far as there are kernels.

    What leads only to an output stays float: a quantizer there would cost accuracy and buy little.
    """
    returned = {tensor.name for tensor in graph.outputs}
    products = _integer_products(graph, input_specs, shapes, scheme)
    sinks = {name for name in returned if name in shapes} if scheme.quantize_outputs else set()
    entries = {t.name: t for t in graph.inputs if t.name in shapes and scheme.integer_io}
    between = _between_products(graph, products, set(entries), sinks, shapes, scheme)

    operands = {node.name: products.get(node.name) or data_operands(node) for node in graph.nodes}
    nodes = {n.name: n for n in graph.nodes if n.name in products or n.name in between}
    integer = list(nodes.values())
    made = ((node, tensor) for node in integer for tensor in variables(node.outputs))
    quantized = {t.name: t for node, t in made if _writes_quantized(node, t, nodes)}
    quantized |= {t.name: t for t in graph.outputs if t.name in sinks and producer(t) is not None}

    def quantized_readers(tensor: gs.Tensor) -> list[gs.Node | None]:
        """Who sees the tensor quantized. None stands for the caller."""
        held = tensor.name in quantized or tensor.name in entries
        found = [n for n in value_readers(tensor) if held or n.name in nodes]
        return [*found, None] if tensor.name in returned and held else [*found]

    usual = scheme.target.activations
    quantizers: dict[str, Quantizer] = {}
    read = {t.name: t for node in integer for i in operands[node.name] for t in [node.inputs[i]]}
    for group in _sharing_groups(quantized | read | entries, integer):
        inside = {tensor.name for tensor in group}
        uses = [
            (tensor, node)
            for tensor in group
            for node in quantized_readers(tensor)
            if node is None or node.name not in nodes or not _passes_on(node, inside)
        ]
        quantizers |= dict.fromkeys(inside, _quantizer(group, uses, nodes, input_specs, usual))

    narrow: dict[tuple[str, QuantSpec], Quantizer] = {}

    def quantizer_read(node: gs.Node, tensor: gs.Tensor) -> Quantizer:
        spec = input_specs.get(node.name, usual)
        if spec.bits >= quantizers[tensor.name].spec.bits:
            return quantizers[tensor.name]
        return narrow.setdefault((tensor.name, spec), Quantizer((tensor,), spec))

    reads = {n.name: {i: quantizer_read(n, n.inputs[i]) for i in operands[n.name]} for n in integer}
    inside_graph, at_inputs = ({n: quantizers[n] for n in held} for held in (quantized, entries))
    return Placement(reads, inside_graph, at_inputs)


def float_ops(graph: gs.Graph, placement: Placement, shapes: Shapes) -> dict[str, int]:
    """Besides layers: the ops that do float arithmetic, and all those from other domains."""
    ops = Counter(
        node.op
        for node in graph.nodes
        if node.name not in placement.reads
        and not layers_of(node)
        and op_of(node).kernel is not Kernel.MOVES
        and (node.domain or any(tensor.name in shapes for tensor in node.outputs))
    )
    return dict(ops.most_common())


def _integer_products(
    graph: gs.Graph, input_specs: Mapping[str, QuantSpec], shapes: Shapes, scheme: Scheme
) -> dict[str, list[int]]:
    """The convolutions and matrix products in integers, with the operands that are activations."""
    products = {}
    for node in graph.nodes:
        floats = all(tensor.name in shapes for tensor in node.inputs)
        of_activations = node.op == "MatMul" and floats and not layers_of(node)  # as in attention
        if node.name in input_specs:
            products[node.name] = [0]
        elif scheme.all_integer and of_activations and node.name not in scheme.float_nodes:
            products[node.name] = [0, 1]
    return products


def _between_products(
    graph: gs.Graph,
    products: Mapping[str, list[int]],
    entries: set[str],
    sinks: set[str],
    shapes: Shapes,
    scheme: Scheme,
) -> set[str]:
    """The other integer nodes: those that are fed quantized values, and asked for such."""
    capable = integer_capable(graph, shapes, scheme)
    offered = set(entries)
    fed = []
    for node in graph.nodes:
        if node.name in products:
            if op_of(node).writes is not Writes.FLOAT:
                offered.add(node.outputs[0].name)
        elif node.name in capable:
            data = variables(node.inputs[index] for index in data_operands(node))
            largest = max(size(tensor, shapes) for tensor in data)
            is_fed = any(t.name in offered and size(t, shapes) == largest for t in data)
            # Padding is cheaper after the Q than before it.
            if is_fed or (node.op == "Pad" and scheme.target.integer_ops):
                fed.append(node)
                offered.update(tensor.name for tensor in node.outputs)

    between: set[str] = set()
    for node in reversed(fed):
        wanted = any(
            tensor.name in sinks
            or any(n.name in products or n.name in between for n in value_readers(tensor))
            for tensor in variables(node.outputs)
        )
        # A Conv quantizes its output in any case, and more finely if only what is kept counts.
        after_conv = any(maker.op == "Conv" for maker in node.inputs[0].inputs)
        if wanted or (after_conv and op_of(node).kernel is Kernel.CLAMPS):
            between.add(node.name)
    return between


def _writes_quantized(node: gs.Node, output: gs.Tensor, integer: Mapping[str, gs.Node]) -> bool:
    if (writes := op_of(node).writes) is Writes.EITHER:
        return any(reader.name in integer for reader in value_readers(output))
    return writes is Writes.QUANTIZED


def _sharing_groups(
    tensors: Mapping[str, gs.Tensor], integer: list[gs.Node]
) -> list[list[gs.Tensor]]:
    """The tensors, grouped where a node passes its qparams on unchanged."""
    leader = {name: name for name in tensors}
    for node in integer:
        if op_of(node).kernel in (Kernel.MOVES, Kernel.CLAMPS):
            for tensor in variables(node.outputs):
                leader[tensor.name] = leader[node.inputs[0].name]
    groups: dict[str, list[gs.Tensor]] = defaultdict(list)
    for name, tensor in tensors.items():
        groups[leader[name]].append(tensor)

    # What only a Concat reads would be rounded twice, so it takes the Concat's qparams at once.
    for node in integer:
        for tensor in variables(node.inputs) if node.op == "Concat" else ():
            source, joined = leader[tensor.name], leader[node.outputs[0].name]
            inside = {member.name for member in groups[source]}
            ends = [
                n for t in groups[source] for n in value_readers(t) if not _passes_on(n, inside)
            ]
            if source != joined and all(n is node for n in ends) and not _opener(groups[source]):
                groups[joined] += groups.pop(source)
                leader |= dict.fromkeys(inside, joined)
    return list(groups.values())


def _passes_on(node: gs.Node, group: set[str]) -> bool:
    return any(tensor.name in group for tensor in node.outputs)


def _opener(group: list[gs.Tensor]) -> gs.Node | None:
    """The HardSigmoid that makes one of the tensors, and so dictates their qparams."""
    makers = (producer(tensor) for tensor in group)
    return next((node for node in makers if node is not None and node.op == "HardSigmoid"), None)


def _quantizer(
    group: list[gs.Tensor],
    uses: list[tuple[gs.Tensor, gs.Node | None]],
    integer: Mapping[str, gs.Node],
    input_specs: Mapping[str, QuantSpec],
    usual: QuantSpec,
) -> Quantizer:
    tensors = tuple({tensor.name: tensor for tensor, _ in uses}.values()) or tuple(group)
    if (opener := _opener(group)) is not None and opener.name in integer:
        return Quantizer(tensors, usual, gate=opener, opened=True)
    users = [node if node is not None and node.name in integer else None for _, node in uses]
    if len(users) == 1 and users[0] is not None and op_of(users[0]).kernel is Kernel.GATES:
        return Quantizer(tensors, usual, gate=users[0])
    specs = [usual if node is None else input_specs.get(node.name, usual) for node in users]
    return Quantizer(tensors, max(specs, key=lambda spec: spec.bits, default=usual))
