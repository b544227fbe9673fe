"""Gradients of the fused ops of transformers: attention, rotary embeddings and skip norms.

A rule writes the whole backward pass of its op for each input. onnxruntime merges the repeats.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxq.autodiff.reduction import layer_norm
from onnxq.autodiff.tensor import Call, NoRule, Rule, Tensor, concat
from onnxq.graph.ops import CONTRIB_DOMAIN

_HIDDEN = -1e30  # added to a score that the softmax must not see
_SKIP_EPSILON, _MASK_VALUE = 1e-12, -10000.0  # onnxruntime's defaults


def skip_norm(centred: bool) -> Rule:
    """The operands are x, skip, gain, an offset if it is `centred`, and a bias of x."""

    def rule(c: Call) -> Tensor | None:
        to_result, *statistics, to_sum = [*c.gradients, None, None, None][:4]
        if any(statistics):
            raise NoRule
        x, skip, gain = c.inputs[:3]
        bias = c.optional(3 + centred)
        total = (x + skip + bias if bias else x + skip).of_shape(*x.shape)
        attrs = {"epsilon": c.attrs.get("epsilon", _SKIP_EPSILON)}
        at = c.at - 1 if 2 <= c.at < 3 + centred else 0
        norm = Call([total, gain, gain], c.outputs[:1], [to_result], attrs, at)
        found = to_result and layer_norm(norm, centred)
        if at:
            return found
        found = found + to_sum if found and to_sum else found or to_sum
        return found and found.sum_to(c.x.shape, x.shape)

    return rule


def rotary(sines: int, domain: str | None = None) -> Rule:
    """A rotation is undone by the opposite one. Its angles get no gradient."""

    def rule(c: Call) -> Tensor:
        if c.at:
            raise NoRule
        others = [-x if slot == sines else x for slot, x in enumerate(c.inputs)][1:]
        return c.g.op("RotaryEmbedding", *others, domain=domain, **c.attrs)

    return rule


def _by_head(x: Tensor, heads: int) -> Tensor:
    """[batch, tokens, heads × size] as [batch, heads, tokens, size]."""
    if len(x.shape) == 4:
        return x
    batch, tokens, width = x.shape
    split = x.reshape(batch, tokens, heads, width // heads).transpose(0, 2, 1, 3)
    return split.of_shape(batch, heads, tokens, width // heads)


def _like(g: Tensor, shape: Sequence[int]) -> Tensor:
    """A gradient by head, in the layout of an operand."""
    return g if len(shape) == 4 else g.transpose(0, 2, 1, 3).reshape(*shape)


def _after(past: Tensor | None, new: Tensor) -> Tensor:
    if past is None:
        return new
    batch, heads, tokens, size = new.shape
    return concat([past, new], 2).of_shape(batch, heads, past.shape[2] + tokens, size)


def _hidden(seen: Tensor, value: float = _HIDDEN) -> Tensor:
    return seen.constant(0, np.float32).where(seen, value)


@dataclass(frozen=True)
class _Gradients:
    query: Tensor
    key: Tensor
    value: Tensor
    scores: Tensor


def _attend(
    c: Call, query: Tensor, key: Tensor, value: Tensor, added: Sequence[Tensor], sink: Tensor | None
) -> _Gradients:
    """All by head, with the cache in the keys and values. Several queries may share a key."""
    if any(c.gradients[3:]):
        raise NoRule
    (batch, heads, tokens, size), (_, shared, total, _) = query.shape, key.shape
    grouped, apart = (batch, shared, heads // shared * tokens, -1), (batch, heads, tokens, -1)
    scale, cap = c.attrs.get("scale") or size**-0.5, c.attrs.get("softcap")
    g = (c.gradients[0] or query.zeros(*c.y.shape)).of_shape(*c.y.shape)
    g, query = _by_head(g, heads).reshape(*grouped), query.reshape(*grouped) * scale

    scores = (query @ key.swap(2, 3, 4)).reshape(*apart)
    squashed = (scores / cap).op("Tanh") if cap else None
    scores = squashed * cap if squashed and cap else scores
    for term in added:
        scores += term
    if sink:  # one more score, which takes a share and has no value
        scores = concat([scores, sink.reshape(-1, 1, 1).expand(batch, heads, tokens, 1)], 3)
    shares = scores.op("Softmax", axis=-1).slice({3: range(total)} if sink else {})

    weighted = (g @ value.swap(2, 3, 4)).reshape(*apart) * shares
    to_scores = weighted - shares * weighted.sum([3])
    inner = (to_scores * (1 - squashed * squashed) if squashed else to_scores).reshape(*grouped)
    found = [inner.swap(2, 3, 4) @ query, shares.reshape(*grouped).swap(2, 3, 4) @ g]
    returned = [*c.gradients[1:3], None, None]
    to_key, to_value = (a + b if b else a for a, b in zip(found, returned, strict=False))
    to_query = (inner @ key).reshape(*apart) * scale
    return _Gradients(to_query, to_key, to_value, to_scores.of_shape(batch, heads, tokens, total))


def _to_operand(c: Call, found: _Gradients, pasts: int, added: int) -> Tensor:
    """For an op whose first operands are query, key and value, and which appends to its cache."""
    past = c.optional(pasts)
    seen, total = past.shape[2] if past else 0, found.scores.shape[3]
    if c.at == added:
        return found.scores.sum_to(c.x.shape, found.scores.shape)
    if c.at in (pasts, pasts + 1):
        return (found.key, found.value)[c.at - pasts].slice({2: range(seen)})
    if c.at > 2:
        raise NoRule
    own = (found.query, found.key, found.value)[c.at]
    return _like(own.slice({2: range(seen, total)} if c.at and seen else {}), c.x.shape)


def _causal(query: Tensor, key: Tensor, past: Tensor | None) -> Tensor:
    seen = np.tri(query.shape[2], key.shape[2], past.shape[2] if past else 0, dtype=np.bool_)
    return query.like(np.where(seen, 0, _HIDDEN))


def attention(c: Call) -> Tensor:
    windows = (c.attrs.get(f"{side}_window_size", -1) for side in ("left", "right"))
    if c.optional(6) or max(windows) >= 0:
        raise NoRule
    heads, shared = (c.attrs.get(f"{part}_num_heads", 0) for part in ("q", "kv"))
    query = _by_head(c.inputs[0], heads)
    key, value = (_after(c.optional(3 + n), _by_head(c.inputs[n], shared)) for n in (1, 2))
    added = [_causal(query, key, c.optional(4))] if c.attrs.get("is_causal") else []
    if mask := c.optional(3):
        if mask.shape[-1] != key.shape[2]:
            raise NoRule
        added.append(_hidden(mask) if mask.dtype == np.bool_ else mask)
    return _to_operand(c, _attend(c, query, key, value, added, None), pasts=4, added=3)


def multi_head_attention(c: Call) -> Tensor:
    heads, mask = c.attrs["num_heads"], c.optional(4)
    if not c.optional(2) or c.optional(8) or (mask and len(mask.shape) == 1):
        raise NoRule
    parts, start = [], 0
    for x in c.inputs[:3]:
        if (bias := c.optional(3)) and len(x.shape) == 3:  # keys by head have had theirs
            x = (x + bias.slice({0: range(start, start := start + x.shape[2])})).of_shape(*x.shape)
        parts.append(_by_head(x, heads))
    query, key, value = parts[0], _after(c.optional(6), parts[1]), _after(c.optional(7), parts[2])
    added = [term] if (term := c.optional(5)) else []
    if mask:
        seen = mask.reshape(mask.shape[0], 1, -1, mask.shape[-1]) > 0
        added.append(_hidden(seen, c.attrs.get("mask_filter_value", _MASK_VALUE)))
    if c.attrs.get("unidirectional"):
        added.append(_causal(query, key, c.optional(6)))
    return _to_operand(c, _attend(c, query, key, value, added, None), pasts=6, added=5)


def group_query_attention(c: Call) -> Tensor:
    """Each row's new keys are written after its own earlier ones, so they are found by position."""
    heads, shared = c.attrs["num_heads"], c.attrs["kv_num_heads"]
    cached = [output for output in c.outputs[1:3] if output.name]
    special = c.attrs.get("sliding_window_cache") or any(x.name for x in c.inputs[12:])
    if special or len(cached) < 2 or c.at not in (0, 1, 2, 3, 4, 10):
        raise NoRule
    packed, (batch, tokens, width) = not c.optional(1), c.inputs[0].shape
    size, total = cached[0].shape[3], cached[0].shape[2]
    operands = c.inputs[:2]
    if packed:
        spans = range(heads * size), range(heads * size, width - shared * size)
        operands = [c.inputs[0].slice({2: s}).of_shape(batch, tokens, len(s)) for s in spans]
    query, key = _by_head(operands[0], heads), _by_head(operands[1], shared)

    last = c.inputs[5].to(np.int64).reshape(batch, 1)
    start = (last - (tokens - 1)).op("Max", np.int64(0))
    places = start + np.arange(tokens)
    columns, own = last.constant(np.arange(total)), places.reshape(batch, 1, tokens, 1)
    seen = columns <= last.reshape(batch, 1, 1, 1)
    if c.attrs.get("causal", 1):
        seen &= columns <= own
    if (window := c.attrs.get("local_window_size", -1)) >= 0:
        seen &= columns > own - window
    added = [_hidden(seen), *filter(None, [c.optional(10)])]
    if added[-1].example and added[-1].shape[-1] != total:
        raise NoRule
    sink = c.optional(11) or (query.zeros(heads) if c.attrs.get("smooth_softmax", 0) > 0 else None)

    def rotated(x: Tensor, back: bool) -> Tensor:
        if not c.attrs.get("do_rotary"):
            return x
        cos, sin = c.inputs[7:9]
        attrs = {"num_heads": x.shape[1], "rotary_embedding_dim": 2 * cos.shape[1]}
        attrs["interleaved"] = c.attrs.get("rotary_interleaved", 0)
        angles = c.optional(9) or places, cos, -sin if back else sin
        return x.op("RotaryEmbedding", *angles, domain=CONTRIB_DOMAIN, **attrs).of_shape(*x.shape)

    found = _attend(c, rotated(query, back=False), cached[0], cached[1], added, sink)
    if c.at == 10:
        return found.scores.sum_to(c.x.shape, found.scores.shape)
    if c.at in (3, 4):
        earlier = columns.reshape(total, 1) < start.reshape(batch, 1, 1, 1)
        return ((found.key, found.value)[c.at - 3] * earlier).slice({2: range(c.x.shape[2])})
    rows = places.reshape(batch, 1, tokens, 1).expand(*key.shape)
    to_key, to_value = (g.op("GatherElements", rows, axis=2) for g in (found.key, found.value))
    pairs = (found.query, query), (to_key, key)
    parts = [*(rotated(g.of_shape(*x.shape), back=True) for g, x in pairs), to_value]
    return _like(concat(parts, 1) if packed else parts[c.at], c.x.shape)
