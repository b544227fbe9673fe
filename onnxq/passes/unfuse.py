"""The fused layers of a model that onnxruntime has optimized, as standard ops."""

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.graph.edit import Editor, operand, rank, rewrite
from onnxq.passes.matmul import last_two_swapped

# Each activation's parameters, in the order that FusedConv lists them.
_ACTIVATIONS = {
    "Relu": (),
    "Sigmoid": (),
    "Tanh": (),
    "LeakyRelu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
    "Clip": ("min", "max"),
}


def unfuse_layers(graph: gs.Graph) -> bool:
    return rewrite(graph, _unfuse)


def _unfuse(editor: Editor, node: gs.Node) -> bool:
    if len(node.outputs) != 1 or not (operand(node, 0) and operand(node, 1)):
        return False
    match node.op:
        case "com.microsoft.FusedConv" | "com.microsoft.FusedGemm":
            done = _split_activation(editor, node)
        case "com.microsoft.FusedMatMul":
            done = _split_product(editor, node)
        case _:
            return False
    if done:
        node.op, node.domain = node.op.removeprefix("com.microsoft.Fused"), None
    return done


def _split_activation(editor: Editor, node: gs.Node) -> bool:
    activation = str(node.attrs.get("activation"))
    listed = node.attrs.get("activation_params")
    if activation not in _ACTIVATIONS:
        return False
    names = _ACTIVATIONS[activation]
    settings = dict(zip(names, listed, strict=False)) if isinstance(listed, list) else {}
    settings |= {n: node.attrs[key] for n in names if (key := f"activation_{n}") in node.attrs}
    if activation == "Clip" and len(settings) != 2:
        return False
    if activation == "Clip":
        editor.follow(node, "Clip", *(np.array(settings[name], np.float32) for name in names))
    else:
        editor.follow(node, activation, **settings)
    if (residual := operand(node, 3)) is not None:
        editor.follow(node, "Add", residual)
    node.inputs = node.inputs[:3]
    node.attrs = {k: v for k, v in node.attrs.items() if not k.startswith("activation")}
    return True


def _split_product(editor: Editor, node: gs.Node) -> bool:
    ranks = {i: rank(node.inputs[i]) or 0 for i in (0, 1) if node.attrs.get(f"trans{'AB'[i]}")}
    batched = node.attrs.get("transBatchA") or node.attrs.get("transBatchB")
    # Also between two activations: gradients then pass, and onnxruntime fuses it again.
    if batched or min(ranks.values(), default=2) < 2:
        return False
    for index, axes in ranks.items():
        node.inputs[index] = editor.add(
            "Transpose", node.inputs[index], perm=last_two_swapped(axes)
        )
    if (alpha := node.attrs.get("alpha", 1)) != 1:
        editor.follow(node, "Mul", np.array(alpha, np.float32))
    node.attrs = {}
    return True
