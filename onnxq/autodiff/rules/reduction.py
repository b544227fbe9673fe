"""Gradients of the ops that sum over an axis: products, reductions and normalizations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from string import ascii_letters

import numpy as np

from onnxq.autodiff.value import NoRule, Rule, Step, Value, each, ints


def _matmul(s: Step) -> Value:
    a, b = s.inputs
    left = a.shape if len(a.shape) > 1 else (1, *a.shape)
    right = b.shape if len(b.shape) > 1 else (*b.shape, 1)
    if len(right) == 2:
        # One tall product, where the general form would make one per sample and add them up.
        rows, weights = s.g.reshape([-1, right[1]]), b.reshape(right)
        if s.at == 0:
            return rows.op("Gemm", weights, transB=1).reshape(a.shape)
        return a.reshape([-1, right[0]]).op("Gemm", rows, transA=1).reshape(b.shape)
    batch = np.broadcast_shapes(left[:-2], right[:-2])
    g = s.g.reshape([*batch, left[-2], right[-1]])
    if s.at == 0:
        wide = g @ b.swap(-1, -2, len(right))
        return wide.sum_to(left, [*batch, *left[-2:]]).reshape(a.shape)
    wide = a.reshape(left).swap(-1, -2, len(left)) @ g
    return wide.sum_to(right, [*batch, *right[-2:]])


def _gemm_operand(s: Step) -> Value:
    (a, b), alpha = s.inputs[:2], s.attrs.get("alpha", 1.0)
    flip_a, flip_b = s.attrs.get("transA", 0), s.attrs.get("transB", 0)
    if s.at == 0 and flip_a:
        return b.op("Gemm", s.g, transA=flip_b, transB=1, alpha=alpha)
    if s.at == 0:
        return s.g.op("Gemm", b, transB=1 - flip_b, alpha=alpha)
    if flip_b:
        return s.g.op("Gemm", a, transA=1, transB=flip_a, alpha=alpha)
    return a.op("Gemm", s.g, transA=1 - flip_a, alpha=alpha)


def _gemm_bias(s: Step) -> Value:
    return s.g.sum_to(s.x.shape, s.y.shape) * s.attrs.get("beta", 1.0)


def _einsum_terms(s: Step) -> tuple[list[str], str]:
    """The subscripts of the inputs and of the output, with letters in place of any ellipsis."""
    equation = s.attrs["equation"].replace(" ", "")
    given, arrow, result = equation.partition("->")
    if not arrow:
        result = "..." + "".join(sorted(c for c in ascii_letters if given.count(c) == 1))
    spare = "".join(c for c in ascii_letters if c not in equation)
    terms = [
        term.replace("...", spare[: len(value.shape) - len(term) + 3][::-1])
        for term, value in zip([*given.split(","), result], [*s.inputs, s.y], strict=True)
    ]
    return terms[:-1], terms[-1]


def _einsum(s: Step) -> Value:
    terms, result = _einsum_terms(s)
    own, others = terms[s.at], [at for at in range(len(terms)) if at != s.at]
    if len(set(own)) < len(own):
        raise NoRule
    sizes: dict[str, int] = {}
    for term, value in [(result, s.y), *((terms[at], s.inputs[at]) for at in others)]:
        sizes |= {c: max(n, sizes.get(c, 0)) for c, n in zip(term, value.shape, strict=True)}
    # An axis that nothing else has, or that was broadcast, is summed here and expanded after.
    kept = [c for c, n in zip(own, s.x.shape, strict=True) if sizes.get(c) == n]
    equation = ",".join([result, *(terms[at] for at in others)]) + "->" + "".join(kept)
    found = s.g.op("Einsum", *(s.inputs[at] for at in others), equation=equation)
    return found.reshape(sizes[c] if c in kept else 1 for c in own).expand(s.x.shape)


RULES: dict[str, Rule] = {
    "Einsum": _einsum,
    "Gemm": each(_gemm_operand, _gemm_operand, _gemm_bias),
    "MatMul": _matmul,
}


@dataclass(frozen=True)
class _Reduced:
    """A reduction whose `y` and `g` keep the reduced axes, so that they broadcast against `x`."""

    x: Value
    y: Value
    g: Value
    axes: list[int]


def _listed_axes(s: Step) -> list[int]:
    rank = len(s.x.shape)
    listed = given.values.tolist() if (given := s.optional(1)) else s.attrs.get("axes", [])
    if listed or s.attrs.get("noop_with_empty_axes"):
        return [axis % rank for axis in listed]
    return list(range(rank))


def _spatial_axes(s: Step) -> list[int]:
    return list(range(2, len(s.x.shape)))


def _reducing(
    formula: Callable[[_Reduced], Value], find_axes: Callable[[Step], list[int]] = _listed_axes
) -> Rule:
    def rule(s: Step) -> Value:
        axes = find_axes(s)
        kept = [1 if axis in axes else size for axis, size in enumerate(s.x.shape)]
        return formula(_Reduced(s.x, s.y.reshape(kept), s.g.reshape(kept), axes))

    return rule


def _mean(r: _Reduced) -> Value:
    return (r.g / prod(r.x.shape[axis] for axis in r.axes)).expand(r.x.shape)


def _extreme(r: _Reduced) -> Value:
    """Equal entries share the gradient."""
    chosen = r.x.equals(r.y).to_float()
    return chosen * (r.g / chosen.sum(r.axes))


def _product(r: _Reduced) -> Value:
    """The product of the other entries, which y / x does not give where x is zero."""
    zero = r.x.equals(0).to_float()
    filled = r.x + zero
    if not r.axes:
        return r.g
    if r.x.builder.opset >= 18:
        whole = filled.op("ReduceProd", ints(r.axes))
    else:
        whole = filled.op("ReduceProd", axes=r.axes)
    return (r.g * whole / filled).only(zero.sum(r.axes).equals(zero))


def _running_sum(s: Step) -> Value:
    attrs = s.attrs | {"reverse": 1 - s.attrs.get("reverse", 0)}
    return s.g.op("CumSum", s.inputs[1], **attrs)


def _softmax(s: Step) -> Value:
    """Reads only y, which is finite even where a mask made x infinite."""
    weighted = s.g * s.y
    return weighted - s.y * weighted.sum([s.axis(-1)])


RULES |= {
    "CumSum": _running_sum,
    "GlobalAveragePool": _reducing(_mean, _spatial_axes),
    "GlobalMaxPool": _reducing(_extreme, _spatial_axes),
    "LogSoftmax": lambda s: s.g - s.y.op("Exp") * s.g.sum([s.axis(-1)]),
    "ReduceL1": _reducing(lambda r: r.g * r.x.op("Sign")),
    "ReduceL2": _reducing(lambda r: r.g.over(r.y) * r.x),
    "ReduceLogSum": _reducing(lambda r: (r.g / r.y.op("Exp")).expand(r.x.shape)),
    "ReduceLogSumExp": _reducing(lambda r: r.g * (r.x - r.y).op("Exp")),
    "ReduceMax": _reducing(_extreme),
    "ReduceMean": _reducing(_mean),
    "ReduceMin": _reducing(_extreme),
    "ReduceProd": _reducing(_product),
    "ReduceSum": _reducing(lambda r: r.g.expand(r.x.shape)),
    "ReduceSumSquare": _reducing(lambda r: r.g * 2 * r.x),
    "Softmax": _softmax,
}


def _batch(s: Step) -> Value:
    if s.attrs.get("training_mode"):
        raise NoRule
    x, scale, _, mean, variance = s.inputs
    column = [-1] + [1] * (len(x.shape) - 2)
    inverse = (variance + s.attrs.get("epsilon", 1e-5)).op("Sqrt").op("Reciprocal")
    if s.at == 0:
        return s.g * (scale * inverse).reshape(column)
    others = [axis for axis in range(len(x.shape)) if axis != 1]
    to_bias = s.g.sum(others).reshape([-1])
    to_scale = (s.g * (x - mean.reshape(column))).sum(others).reshape([-1]) * inverse
    to_variance = to_scale * scale * inverse * inverse * -0.5
    return (to_scale, to_bias, -to_bias * scale * inverse, to_variance)[s.at - 1]


def _standardizing(
    s: Step, view: Sequence[int], axis: int, affine: Sequence[int], centred: bool = True
) -> Value:
    """x, seen as `view`, is standardized from `axis` on. Scale and bias are seen as `affine`."""
    axes, share = range(axis, len(view)), 1 / prod(view[axis:])
    x, g = s.inputs[0].reshape(view), s.g.reshape(view)
    if centred:
        x -= x.sum(axes) * share
    inverse = ((x * x).sum(axes) * share + s.attrs.get("epsilon", 1e-5)).op("Sqrt").op("Reciprocal")
    standard = x * inverse
    if s.at:
        return (g * standard if s.at == 1 else g).sum_to(affine, view).reshape(s.x.shape)
    g *= s.inputs[1].reshape(affine)
    across = g - standard * ((g * standard).sum(axes) * share)
    if centred:
        across -= g.sum(axes) * share
    return (across * inverse).reshape(s.x.shape)


def _layer(s: Step, centred: bool = True) -> Value:
    return _standardizing(s, s.inputs[0].shape, s.axis(-1), s.inputs[s.at or 1].shape, centred)


def _group(s: Step) -> Value:
    batch, channels, *space = s.inputs[0].shape
    groups = s.attrs.get("num_groups", channels)
    # Before opset 21, GroupNormalization has one scale per group.
    affine = [groups, s.inputs[1].shape[0] // groups, 1]
    return _standardizing(s, [batch, groups, channels // groups, prod(space)], 2, affine)


def _unit_length(s: Step) -> Value:
    axes = [s.axis(-1)]
    direction = s.x.op("Sign") if s.attrs.get("p", 2) == 1 else s.y
    return (s.g - direction * (s.g * s.y).sum(axes)).over((s.x * direction).sum(axes))


RULES |= {
    "BatchNormalization": _batch,
    "GroupNormalization": _group,
    "InstanceNormalization": _group,
    "LayerNormalization": _layer,
    "LpNormalization": _unit_length,
    "RMSNormalization": lambda s: _layer(s, centred=False),
}
