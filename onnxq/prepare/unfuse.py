"""The fused ops of a model that onnxruntime has optimized, as standard ones.

Their weights then get integer kernels, and gradients pass through. What has a form that is not
known here stays fused, and its weights are only stored small.
"""

from collections.abc import Callable

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto

from onnxq.graph.edit import Editor, constant, operand, rank, rewrite, variables
from onnxq.graph.interface import Array
from onnxq.prepare.activations import spell_gelu
from onnxq.prepare.opset import LAYER_NORM_OPSET, raise_opset
from onnxq.prepare.products import last_two_swapped

_EPSILON, _MASK_VALUE = 1e-12, -10000.0  # onnxruntime's defaults
_ZERO, _ONE = np.array(0, np.int64), np.array(1, np.int64)


def unfuse_transformers(graph: gs.Graph) -> bool:
    """Raises the opset to 17 where there is such an op. In a body the fused op is the faster."""
    outermost = {node for node in graph.nodes if node.op in _RULES}

    def unfuse(editor: Editor, node: gs.Node) -> bool:
        # The ops take float16 too, which is left only in a model that could not be widened.
        halves = any(tensor.dtype == np.float16 for tensor in node.inputs)
        return node in outermost and not halves and _RULES[node.op](editor, node)

    raised = bool(outermost) and raise_opset(graph, LAYER_NORM_OPSET)
    return rewrite(graph, unfuse) or raised


def _gelu(editor: Editor, node: gs.Node) -> bool:
    source = _sum(editor, *node.inputs)
    spell_gelu(editor, source, node.outputs[0], "tanh" if node.op.endswith("FastGelu") else "none")
    return True


def _skip_norm(editor: Editor, node: gs.Node) -> bool:
    source, skip, gain, offset, bias = (operand(node, slot) for slot in range(5))
    if any(tensor.outputs or editor.is_output(tensor) for tensor in variables(node.outputs[1:3])):
        return False
    result, _, _, total = _results(editor, node, 4)
    _norm(
        editor,
        node,
        editor.add("Add", _sum(editor, source, bias), skip, out=total),
        result,
        gain,
        offset,
    )
    return True


def _embedding_norm(editor: Editor, node: gs.Node) -> bool:
    ids, kinds, words, places, segments, gain, offset, mask, positions = (
        operand(node, slot) for slot in range(9)
    )
    result, lengths, total = _results(editor, node, 3)
    if positions is None:
        positions = editor.add("Range", _ZERO, _size(editor, ids, 1), _ONE)
    look_ups = {"word": (words, ids), "segment": (segments, kinds), "position": (places, positions)}
    rows = [
        _named(editor, editor.add("Gather", table, at), f"{node.name}/{part}")
        for part, (table, at) in look_ups.items()
        if table is not None and at is not None
    ]
    total = editor.add("Add", _sum(editor, *rows[:-1]), rows[-1], out=total)
    _norm(editor, node, total, result, gain, offset)
    # Each row's length is the count of ones in its mask, and zero without a mask.
    marks = editor.add("Mul", ids, np.array(0, np.int32)) if mask is None else mask
    ones = editor.add(
        "Cast", editor.add("Equal", marks, np.array(1, np.int32)), to=TensorProto.INT32
    )
    editor.add("ReduceSum", ones, _ints(1), out=lengths, keepdims=0)
    return True


def _attention(editor: Editor, node: gs.Node) -> bool:
    source, weight, bias, mask, past, added = (operand(node, slot) for slot in range(6))
    values, attrs = constant(weight), node.attrs
    special = attrs.get("do_rotary") or attrs.get("past_present_share_buffer")
    if values is None or special or (mask is not None and rank(mask) not in (1, 2, 3)):
        return False
    heads, widths = attrs["num_heads"], attrs.get("qkv_hidden_sizes", [values.shape[1] // 3] * 3)
    result, present = _results(editor, node, 2)

    product = editor.add("MatMul", source, weight)
    product.inputs[0].name = node.name
    editor.add("Split", _sum(editor, product, bias), _ints(*widths), axis=2)
    split = editor.graph.nodes[-1]
    split.outputs = [editor.variable() for _ in widths]
    query, key, value = (
        editor.add(
            "Transpose",
            editor.add("Reshape", part, _ints(0, 0, heads, width // heads)),
            perm=[0, 2, 1, 3],
        )
        for part, width in zip(split.outputs, widths, strict=True)
    )
    if past is not None:
        key = editor.add("Concat", editor.add("Gather", past, _ZERO), key, axis=2)
        value = editor.add("Concat", editor.add("Gather", past, _ONE), value, axis=2)
    if present is not None:
        stacked = (editor.add("Unsqueeze", part, _ints(0)) for part in (key, value))
        editor.add("Concat", *stacked, out=present, axis=0)

    scale = np.array(attrs.get("scale") or (widths[0] // heads) ** -0.5, np.float32)
    scores = editor.add("MatMul", query, editor.add("Transpose", key, perm=[0, 1, 3, 2]))
    scores = editor.add("Mul", scores, scale)
    hidden = _hiding(editor, node, source, mask, past)
    shares = editor.add("Softmax", _sum(editor, scores, hidden, added), axis=-1)
    mixed = editor.add("Transpose", editor.add("MatMul", shares, value), perm=[0, 2, 1, 3])
    editor.add("Reshape", mixed, _ints(0, 0, widths[2]), out=result)
    return True


def _hiding(
    editor: Editor, node: gs.Node, source: gs.Tensor, mask: gs.Tensor | None, past: gs.Tensor | None
) -> gs.Tensor | None:
    """What is added to the scores of [batch, head, query, key], to hide padding and the future."""
    start = editor.constant(_ZERO) if past is None else _size(editor, past, 3)
    end = editor.add("Add", start, _size(editor, source, 1))
    keys, found = editor.add("Range", _ZERO, end, _ONE), None
    if mask is not None:
        wide = editor.add("Cast", mask, to=TensorProto.INT64)
        if rank(mask) == 1:
            seen = _within_bounds(editor, wide, _size(editor, source, 0), keys)
        else:
            axes = _ints(1, 2) if rank(mask) == 2 else _ints(1)
            seen = editor.add("Unsqueeze", editor.add("Greater", wide, _ZERO), axes)
        penalty = np.array(node.attrs.get("mask_filter_value", _MASK_VALUE), np.float32)
        found = editor.add("Where", seen, np.zeros((), np.float32), penalty)
    if node.attrs.get("unidirectional"):
        queries = editor.add("Unsqueeze", editor.add("Range", start, end, _ONE), _ints(1))
        lowest = np.array(np.finfo(np.float32).min)
        rest = np.zeros((), np.float32) if found is None else found
        found = editor.add("Where", editor.add("Greater", keys, queries), lowest, rest)
    return found


def _within_bounds(editor: Editor, mask: gs.Tensor, batch: gs.Tensor, keys: gs.Tensor) -> gs.Tensor:
    """A flat mask lists where each row ends, and may then list where each starts."""
    shape = editor.add(
        "Concat", _ints(-1), editor.add("Unsqueeze", batch, _ints(0)), _ints(1, 1, 1), axis=0
    )
    bounds = editor.add("Pad", editor.add("Reshape", mask, shape), _ints(*[0] * 5, 1, *[0] * 4))
    before_end = editor.add("Less", keys, editor.add("Gather", bounds, _ZERO))
    started = editor.add("GreaterOrEqual", keys, editor.add("Gather", bounds, _ONE))
    return editor.add("And", before_end, started)


def _norm(
    editor: Editor, node: gs.Node, source: gs.Tensor, result: gs.Tensor, *terms: gs.Tensor | None
) -> None:
    given = (tensor for tensor in terms if tensor is not None)
    epsilon = node.attrs.get("epsilon", _EPSILON)
    editor.add("LayerNormalization", source, *given, out=result, epsilon=epsilon)


def _results(editor: Editor, node: gs.Node, count: int) -> list[gs.Tensor | None]:
    """Take the node out, and hand over its outputs. None stands for one that is omitted."""
    found = [tensor if tensor.name else None for tensor in node.outputs]
    editor.detach(node)
    return found + [None] * (count - len(found))


def _sum(editor: Editor, first: gs.Tensor, *others: gs.Tensor | None) -> gs.Tensor:
    for tensor in others:
        if tensor is not None and tensor.name:
            first = editor.add("Add", first, tensor)
    return first


def _named(editor: Editor, tensor: gs.Tensor, name: str) -> gs.Tensor:
    tensor.inputs[0].name = editor.names.claim(name)
    return tensor


def _size(editor: Editor, tensor: gs.Tensor, axis: int) -> gs.Tensor:
    return editor.add("Gather", editor.add("Shape", tensor), np.array(axis, np.int64))


def _ints(*values: int) -> Array:
    return np.array(values, np.int64)


_RULES: dict[str, Callable[[Editor, gs.Node], bool]] = {
    "com.microsoft.Attention": _attention,
    "com.microsoft.BiasGelu": _gelu,
    "com.microsoft.EmbedLayerNormalization": _embedding_norm,
    "com.microsoft.FastGelu": _gelu,
    "com.microsoft.Gelu": _gelu,
    "com.microsoft.SkipLayerNormalization": _skip_norm,
}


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
