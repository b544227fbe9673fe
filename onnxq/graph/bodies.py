"""The bodies of If, Loop and Scan as graphs of their own, for the stages to work on."""

from collections import defaultdict
from collections.abc import Iterator

import onnx_graphsurgeon as gs

from onnxq.graph.edit import all_nodes, bodies, outer_reads, variables
from onnxq.graph.layers import Layer, all_layers_of, find_layers


def as_graph(body: gs.Graph, outer: gs.Graph) -> gs.Graph:
    """The same nodes. What they take from outside follows the body's own inputs."""
    inputs = [*body.inputs, *variables(outer_reads(body))]
    return gs.Graph(
        body.nodes, inputs, body.outputs, body.name, None, outer.opset, outer.import_domains
    )


def has_layers(body: gs.Graph) -> bool:
    return any(map(all_layers_of, all_nodes(body)))


def layer_scopes(graph: gs.Graph) -> Iterator[gs.Graph]:
    """Each body with layers, as a graph, before the one that holds it. The graph comes last."""
    for body in filter(has_layers, (body for node in graph.nodes for body in bodies(node))):
        yield from layer_scopes(as_graph(body, graph))
    yield graph


def own_layers(scope: gs.Graph) -> dict[str, Layer]:
    """By name, without those in its bodies."""
    return {layer.name: layer for node in scope.nodes for layer in all_layers_of(node)}


def twin_layers(graph: gs.Graph) -> Iterator[tuple[str, str]]:
    """Layers that do the same with one weight in the two branches of an If."""
    for node in (node for node in all_nodes(graph) if node.op == "If"):
        sides = [defaultdict[object, list[str]](list) for _ in range(2)]
        for side, branch in zip(sides, bodies(node), strict=False):
            for name, layer in find_layers(branch).items():
                side[layer.role].append(name)
        for key, names in sides[0].items():
            yield from zip(names, sides[1].get(key, ()), strict=False)
