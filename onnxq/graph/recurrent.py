"""What an LSTM or a GRU asks for beyond its plain form."""

import onnx_graphsurgeon as gs

from onnxq.graph.edit import operand

_USUAL_ACTIVATIONS = {"LSTM": ["sigmoid", "tanh", "tanh"], "GRU": ["sigmoid", "tanh"]}
_LENGTHS, _PEEPHOLES = 4, 7  # the slots of those operands


def has_integer_kernel(node: gs.Node, contrib_ops: bool) -> bool:
    """onnxruntime has one for the whole of an LSTM, but no standard op leads to it."""
    return contrib_ops and node.op == "LSTM"


def is_plain(node: gs.Node) -> bool:
    """Whether its steps are the usual gates and nothing else, on sequences of one length."""
    if (usual := _USUAL_ACTIVATIONS.get(node.op)) is None:
        return False
    given = node.attrs.get("activations")
    names = [name.decode().lower() for name in given.strings] if given else usual
    extras = operand(node, _LENGTHS) or operand(node, _PEEPHOLES)
    options = any(node.attrs.get(key) for key in ("clip", "input_forget", "layout"))
    return names in (usual, usual * 2) and not (extras or options)
