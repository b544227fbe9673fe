"""The fused ops of a model that onnxruntime has optimized, as standard ones.

Their weights then get integer kernels, and gradients pass through. What has a form that is not
known here stays fused, and its weights are only stored small.
"""

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto

from onnxq.graph.edit import Editor, Rule, constant, node_pass, operand, rank, variables
from onnxq.prepare.fuse import spell_gelu
from onnxq.prepare.products import last_two_swapped

_EPSILON, _MASK_VALUE = 1e-12, -10000.0  # onnxruntime's defaults
# Each activation's parameters, in the order that FusedConv lists them.
_ACTIVATIONS = {
    "Relu": (),
    "Sigmoid": (),
    "Tanh": (),
    "LeakyRelu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
    "Clip": ("min", "max"),
}


def _gelu(editor: Editor, node: gs.Node) -> bool:
    source = _sum(editor, *node.inputs)
    spell_gelu(editor, source, node.outputs[0], "tanh" if node.op.endswith("FastGelu") else "none")
    return True


def _skip_norm(editor: Editor, node: gs.Node) -> bool:
    source, skip, gain, offset, bias = (operand(node, slot) for slot in range(5))
    if any(map(editor.is_used, variables(node.outputs[1:3]))):
        return False
    result, _, _, total = _results(editor, node, 4)
    total = editor.add("Add", _sum(editor, source, bias), skip, out=total)
    _norm(editor, node, total, result, gain, offset)
    return True


def _embedding_norm(editor: Editor, node: gs.Node) -> bool:
    ids, kinds, words, places, segments, gain, offset, mask, positions = (
        operand(node, slot) for slot in range(9)
    )
    result, lengths, total = _results(editor, node, 3)
    if positions is None:
        positions = editor.add("Range", 0, _size(editor, ids, 1), 1)
    look_ups = {"word": (words, ids), "segment": (segments, kinds), "position": (places, positions)}
    rows = []
    for part, (table, at) in look_ups.items():
        if table is not None and at is not None:
            rows.append(editor.add("Gather", table, at))
            rows[-1].inputs[0].name = editor.names.claim(f"{node.name}/{part}")
    total = editor.add("Add", _sum(editor, *rows[:-1]), rows[-1], out=total)
    _norm(editor, node, total, result, gain, offset)
    # Each row's length is the count of ones in its mask, and zero without a mask.
    marks = editor.add("Mul", ids, np.array(0, np.int32)) if mask is None else mask
    ones = editor.add("Equal", marks, np.array(1, np.int32))
    ones = editor.add("Cast", ones, to=TensorProto.INT32)
    editor.add("ReduceSum", ones, [1], out=lengths, keepdims=0)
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
    editor.add("Split", _sum(editor, product, bias), widths, axis=2)
    split = editor.graph.nodes[-1]
    split.outputs = [editor.variable() for _ in widths]
    by_head = (
        editor.add("Reshape", part, [0, 0, heads, width // heads])
        for part, width in zip(split.outputs, widths, strict=True)
    )
    query, key, value = (editor.add("Transpose", part, perm=[0, 2, 1, 3]) for part in by_head)
    if past is not None:
        key = editor.add("Concat", editor.add("Gather", past, 0), key, axis=2)
        value = editor.add("Concat", editor.add("Gather", past, 1), value, axis=2)
    if present is not None:
        stacked = (editor.add("Unsqueeze", part, [0]) for part in (key, value))
        editor.add("Concat", *stacked, out=present, axis=0)

    scale = float(attrs.get("scale") or (widths[0] // heads) ** -0.5)
    scores = editor.add("MatMul", query, editor.add("Transpose", key, perm=[0, 1, 3, 2]))
    scores = editor.add("Mul", scores, scale)
    hidden = _hiding(editor, node, source, mask, past)
    shares = editor.add("Softmax", _sum(editor, scores, hidden, added), axis=-1)
    mixed = editor.add("Transpose", editor.add("MatMul", shares, value), perm=[0, 2, 1, 3])
    editor.add("Reshape", mixed, [0, 0, widths[2]], out=result)
    return True


def _hiding(
    editor: Editor, node: gs.Node, source: gs.Tensor, mask: gs.Tensor | None, past: gs.Tensor | None
) -> gs.Tensor | None:
    """What is added to the scores of [batch, head, query, key], to hide padding and the future."""
    start = editor.constant(0) if past is None else _size(editor, past, 3)
    end = editor.add("Add", start, _size(editor, source, 1))
    keys, found = editor.add("Range", 0, end, 1), None
    if mask is not None:
        wide = editor.add("Cast", mask, to=TensorProto.INT64)
        if rank(mask) == 1:
            seen = _within_bounds(editor, wide, _size(editor, source, 0), keys)
        else:
            axes = [1, 2] if rank(mask) == 2 else [1]
            seen = editor.add("Unsqueeze", editor.add("Greater", wide, 0), axes)
        penalty = float(node.attrs.get("mask_filter_value", _MASK_VALUE))
        found = editor.add("Where", seen, 0.0, penalty)
    if node.attrs.get("unidirectional"):
        queries = editor.add("Unsqueeze", editor.add("Range", start, end, 1), [1])
        lowest = float(np.finfo(np.float32).min)
        rest = 0.0 if found is None else found
        found = editor.add("Where", editor.add("Greater", keys, queries), lowest, rest)
    return found


def _within_bounds(editor: Editor, mask: gs.Tensor, batch: gs.Tensor, keys: gs.Tensor) -> gs.Tensor:
    """A flat mask lists where each row ends, and may then list where each starts."""
    shape = editor.add("Concat", [-1], editor.add("Unsqueeze", batch, [0]), [1, 1, 1], axis=0)
    bounds = editor.add("Pad", editor.add("Reshape", mask, shape), [0] * 5 + [1] + [0] * 4)
    before_end = editor.add("Less", keys, editor.add("Gather", bounds, 0))
    started = editor.add("GreaterOrEqual", keys, editor.add("Gather", bounds, 1))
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


def _size(editor: Editor, tensor: gs.Tensor, axis: int) -> gs.Tensor:
    return editor.add("Gather", editor.add("Shape", tensor), axis)


_TRANSFORMER_RULES: dict[str, Rule] = {
    "com.microsoft.Attention": _attention,
    "com.microsoft.BiasGelu": _gelu,
    "com.microsoft.EmbedLayerNormalization": _embedding_norm,
    "com.microsoft.FastGelu": _gelu,
    "com.microsoft.Gelu": _gelu,
    "com.microsoft.SkipLayerNormalization": _skip_norm,
}


@node_pass(*_TRANSFORMER_RULES)
def unfuse_transformers(editor: Editor, node: gs.Node) -> bool:
    """In a body the fused op is the faster."""
    # The ops take float16 too, which is left only in a model that could not be widened.
    halves = any(tensor.dtype == np.float16 for tensor in node.inputs)
    return editor.graph is editor.root and not halves and _TRANSFORMER_RULES[node.op](editor, node)


@node_pass("com.microsoft.FusedConv", "com.microsoft.FusedGemm", "com.microsoft.FusedMatMul")
def unfuse_layers(editor: Editor, node: gs.Node) -> bool:
    if len(node.outputs) != 1 or not (operand(node, 0) and operand(node, 1)):
        return False
    plain = node.op.removeprefix("com.microsoft.Fused")
    if done := (_split_product if plain == "MatMul" else _split_activation)(editor, node):
        node.op, node.domain = plain, None
    return done


def _split_activation(editor: Editor, node: gs.Node) -> bool:
    activation = str(node.attrs.get("activation"))
    listed = node.attrs.get("activation_params")
    if activation not in _ACTIVATIONS:
        return False
    names = _ACTIVATIONS[activation]
    settings = dict(zip(names, listed, strict=False)) if isinstance(listed, list) else {}
    settings |= {n: node.attrs[key] for n in names if (key := f"activation_{n}") in node.attrs}
    if activation != "Clip":
        editor.follow(node, activation, **settings)
    elif len(settings) == 2:
        editor.follow(node, "Clip", *(float(settings[name]) for name in names))
    else:
        return False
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
        perm = last_two_swapped(axes)
        node.inputs[index] = editor.add("Transpose", node.inputs[index], perm=perm)
    if (alpha := node.attrs.get("alpha", 1)) != 1:
        editor.follow(node, "Mul", float(alpha))
    node.attrs = {}
    return True
