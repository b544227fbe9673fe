"""A decoder's inputs and outputs by their roles, and the feed for a run of tokens."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import numpy as np
import onnx

from onnxq.errors import InputError
from onnxq.graph.interface import Array, Feed, InputSpec, port_spec
from onnxq.graph.ops import op_named
from onnxq.graph.program import declared_shape, model_graphs, model_nodes, op_name

MASK = re.compile(r"(attention|attn|input)_?mask|^mask\b", re.IGNORECASE)
_CACHE = re.compile(r"past|cache", re.IGNORECASE)
# What the name of a cache's input and that of its output differ in.
_TENSE = re.compile(r"key_?values?|past|present|(?<![a-z])(in|out|input|output|new|next)(?![a-z])")
_LENGTH = re.compile(r"past|seq|len|total", re.IGNORECASE)


class Role(Enum):
    TOKENS = auto()
    MASK = auto()
    TYPES = auto()
    POSITIONS = auto()
    CACHE = auto()
    USE_CACHE = auto()  # picks the branch of a merged decoder
    PAST_LENGTH = auto()
    KEPT_LOGITS = auto()  # how many of the last tokens get logits, with 0 for all


_NAMES = {
    Role.MASK: MASK,
    Role.TYPES: re.compile(r"token_?type|type_?ids|segment", re.IGNORECASE),
    Role.POSITIONS: re.compile(r"position|pos_?ids|input_pos", re.IGNORECASE),
    Role.USE_CACHE: re.compile(r"use_?(cache|past)", re.IGNORECASE),
    Role.PAST_LENGTH: re.compile(r"past_?(seq\w*)?len(gth)?$", re.IGNORECASE),
    Role.KEPT_LOGITS: re.compile(r"logits_to_keep", re.IGNORECASE),
}


def named_role(spec: InputSpec) -> Role | None:
    return next((role for role, name in _NAMES.items() if name.search(spec.name)), None)


@dataclass(frozen=True)
class Cache:
    """An input that holds what the model computed for earlier tokens."""

    spec: InputSpec  # with its head size, where the graph shows one that the input leaves free
    output: str  # which continues it; none does for an encoder's keys and values
    batch_axis: int | None
    length_axis: int | None  # None for a state of a fixed size

    def empty(self, rows: int) -> Array:
        shape = list(self.spec.shape or ())
        for axis, size in ((self.batch_axis, rows), (self.length_axis, 0)):
            if axis is not None:
                shape[axis] = size
        sizes = [size for size in shape if isinstance(size, int)]
        if not shape or sizes != shape:
            raise InputError(
                f"The model does not show the sizes of its cache {self.spec.name!r}. Record your "
                "program's feeds with `onnxq record`, and give those as the data."
            )
        return np.zeros(sizes, self.spec.dtype)


@dataclass(frozen=True)
class Decoder:
    """A model that reads tokens in order, and so can go on where an earlier run stopped."""

    inputs: tuple[InputSpec, ...]  # those that `completed` makes are marked as filled
    roles: Mapping[str, Role]  # of the inputs that have one
    caches: tuple[Cache, ...]
    cache_outputs: tuple[str, ...]
    logits: str  # the output that scores the next token; none in a model that gives embeddings
    longest: int | None = None  # the most tokens that it has positions for, where that is known

    def input(self, role: Role) -> InputSpec | None:
        return next((spec for spec in self.inputs if self.roles.get(spec.name) is role), None)

    @property
    def tokens(self) -> InputSpec:
        return next(spec for spec in self.inputs if self.roles.get(spec.name) is Role.TOKENS)

    @property
    def fixed_length(self) -> int | None:
        size = (self.tokens.shape or (None,))[-1]
        return size if isinstance(size, int) else None

    @property
    def takes_text(self) -> bool:
        """Whether tokens are all that it needs. A speech model also needs its encoder's results."""
        needed = [self.roles.get(spec.name) for spec in self.inputs if spec.needed]
        return needed == [Role.TOKENS]

    def completed(self, feed: Feed) -> Feed:
        """With whatever it lacks. Without a cache, its tokens are the start of a text."""
        if not (lacking := [s for s in self.inputs if s.filled and s.name not in feed]):
            return feed
        rows, count = np.atleast_2d(feed[self.tokens.name]).shape
        caches = {cache.spec.name: cache for cache in self.caches}
        given = (c for c in self.caches if c.spec.name in feed and c.length_axis is not None)
        seen = next((feed[c.spec.name].shape[c.length_axis] for c in given), 0)
        masks = (feed[name] for name in feed if self.roles.get(name) is Role.MASK)
        mask = np.atleast_2d(next(masks, np.ones((rows, seen + count))))
        values = {
            Role.MASK: mask,
            Role.TYPES: np.zeros((rows, count)),
            Role.POSITIONS: np.maximum(np.cumsum(mask != 0, 1) - 1, 0)[:, -count:],
            Role.USE_CACHE: np.array(seen > 0),
            Role.PAST_LENGTH: np.array(seen),
            Role.KEPT_LOGITS: np.array(0),
        }
        return feed | {
            spec.name: caches[spec.name].empty(rows)
            if spec.name in caches
            else _shaped(values[self.roles[spec.name]], spec)
            for spec in lacking
        }

    def left_by(self, outputs: Mapping[str, Any]) -> Feed:
        """The cache for the run after the one that gave these outputs."""
        return {cache.spec.name: outputs[cache.output] for cache in self.caches if cache.output}


def _shaped(values: Array, spec: InputSpec) -> Array:
    """One row serves an input with no batch axis, and is repeated along any further first axis."""
    if spec.shape is not None:
        values = values[0] if values.ndim > len(spec.shape) else values
        more = spec.shape[: len(spec.shape) - values.ndim]
        values = np.tile(values, [n if isinstance(n, int) else 1 for n in more] + [1] * values.ndim)
    return np.asarray(values, spec.dtype)


def decoder_of(model: onnx.ModelProto, inputs: list[InputSpec]) -> Decoder | None:
    """Without a cache, only a run can tell the result from a masked language model."""
    outputs = [port_spec(value) for value in model.graph.output]
    floats = [spec for spec in outputs if _is_tensor(spec, "f")]
    pasts = [s for s in inputs if _is_tensor(s, "f") and _CACHE.search(s.name) and _rank(s, 3) > 2]
    roles = {spec.name: Role.CACHE for spec in pasts}
    roles |= {s.name: role for s in inputs if s not in pasts and (role := named_role(s))}
    unknown = [s for s in inputs if s.name not in roles and _is_tensor(s, "iu") and _rank(s, 2) < 3]
    tokens = max(unknown, key=lambda s: (s.table_rows, "input_ids" in s.name), default=None)
    continued = _continued(pasts, floats)
    presents = [s.name for s in floats if s.name in continued.values() or "present" in s.name]
    results = [spec for spec in floats if spec.name not in presents]
    scores = [spec.name for spec in results if _scores_tokens(spec, tokens, presents)]
    logits = next((name for name in scores if not _is_softmax(model, name)), "")
    # A streaming encoder's state is also called a cache, and matters as much as any output.
    has_past = results and any("past" in name for name in continued)
    if not (has_past or (tokens and logits)):
        return None
    batch = tokens.shape[0] if tokens and tokens.shape else None
    caches = tuple(_cache(model, spec, continued.get(spec.name, ""), batch) for spec in pasts)
    if tokens:
        roles[tokens.name] = Role.TOKENS
        # Caches of a fixed length are written at places that only the user's program knows.
        grows = all(c.output for c in caches) and any(c.length_axis is not None for c in caches)
        if grows or not caches:
            inputs = [replace(spec, filled=_can_fill(spec, roles)) for spec in inputs]
    tables = (s.table_rows for s in inputs if roles.get(s.name) is Role.POSITIONS)
    return Decoder(tuple(inputs), roles, caches, tuple(presents), logits, next(tables, 0) or None)


def _can_fill(spec: InputSpec, roles: Mapping[str, Role]) -> bool:
    role = roles.get(spec.name, Role.TOKENS)
    return role is not Role.TOKENS and not (role is Role.MASK and _rank(spec, 2) > 2)


def _is_tensor(spec: InputSpec, kinds: str) -> bool:
    return spec.dtype is not None and spec.dtype.kind in kinds and not spec.sequence


def _rank(spec: InputSpec, unknown: int) -> int:
    return unknown if spec.shape is None else len(spec.shape)


def _scores_tokens(spec: InputSpec, tokens: InputSpec | None, presents: list[str]) -> bool:
    """Beside a cache, the name is enough. A tagger's logits have it too, and are no tokens'."""
    if presents and "logit" in spec.name.lower():
        return True
    width = spec.shape[-1] if spec.shape and _rank(spec, 3) >= (2 if presents else 3) else None
    named = "logit" in spec.name.lower() and _rank(spec, 3) == 3 and not isinstance(width, int)
    return bool(tokens and tokens.table_rows and (width == tokens.table_rows or named))


def _is_softmax(model: onnx.ModelProto, name: str) -> bool:
    return any(node.op_type == "Softmax" and name in node.output for node in model.graph.node)


def _continued(pasts: list[InputSpec], outputs: list[InputSpec]) -> dict[str, str]:
    """Each cache's output: by name, or else in order where only the first output is no cache."""

    def stem(spec: InputSpec) -> str:
        return re.sub(r"[\W_]", "", _TENSE.sub("", spec.name.lower()))

    by_stem = {stem(spec): spec.name for spec in outputs}
    found = {spec.name: by_stem[stem(spec)] for spec in pasts if stem(spec) in by_stem}
    if not found and len(outputs) == len(pasts) + 1:
        return {past.name: output.name for past, output in zip(pasts, outputs[1:], strict=True)}
    return found


def _cache(model: onnx.ModelProto, spec: InputSpec, output: str, batch: int | str | None) -> Cache:
    shape = list(spec.shape or ())
    free = [axis for axis, size in enumerate(shape) if not isinstance(size, int)]
    # Keys and values may be stacked along a first axis, before that of the batch.
    first = [axis for axis in free if axis < 2 and (axis == 0 or shape[axis] == batch)]
    batch_axis = next(iter(first), None)
    others = [axis for axis in free if axis != batch_axis]
    named = [axis for axis in others if _LENGTH.search(str(shape[axis] or ""))]
    usual = [axis for axis in others if axis == len(shape) - 2]
    length_axis = next(iter(named + usual + others), None)
    if len(shape) - 1 in others and length_axis != len(shape) - 1:
        spec = replace(spec, shape=(*shape[:-1], _head_size(model, spec.name)))
    return Cache(spec, output, batch_axis, length_axis)


def _head_size(model: onnx.ModelProto, cache: str) -> int | None:
    """From the width of what the attention op that the cache goes to hands on."""
    nodes, graphs = model_nodes(model), model_graphs(model)
    reached = {cache}
    for node in nodes:
        if reached.isdisjoint(node.input) or op_named(op_name(node)).shape_only:
            continue
        reached.update(filter(None, node.output))
        heads = next((a.i for a in node.attribute if a.name in ("num_heads", "q_num_heads")), 0)
        if not heads:
            continue
        stated = (v for graph in graphs for v in graph.value_info if v.name == node.output[0])
        widths = [(declared_shape(v.type.tensor_type) or [None])[-1] for v in stated]
        weights = {n.input[1] for n in nodes if n.op_type == "MatMul" and node.output[0] in n.input}
        widths += [t.dims[0] for graph in graphs for t in graph.initializer if t.name in weights]
        return next((width // heads for width in widths if isinstance(width, int)), None)
    return None
