"""Spelling a node in the one way that the later passes and the runtime's optimizer understand."""

import onnx_graphsurgeon as gs

from onnxq.graph.edit import Editor, rewrite


def plain_forms(graph: gs.Graph) -> bool:
    return rewrite(graph, _drop_idle_dilations)


def _drop_idle_dilations(_: Editor, node: gs.Node) -> bool:
    """The integer AveragePool refuses the attribute, whatever it holds."""
    idle = node.op == "AveragePool" and set(node.attrs.get("dilations", ())) == {1}
    if idle:
        del node.attrs["dilations"]
    return idle
