"""Gradients of the ops that sum over an axis: products, reductions and normalizations."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from string import ascii_letters

import numpy as np

from onnxq.autodiff.tensor import Call, NoRule, Rule, Tensor, ints


def matmul(c: Call) -> Tensor:
    a, b = c.inputs
    left = a.shape if len(a.shape) > 1 else (1, *a.shape)
    right = b.shape if len(b.shape) > 1 else (*b.shape, 1)
    if len(right) == 2:
        # One tall product, where the general form would make one per sample and add them up.
        rows, weights = c.g.reshape(-1, right[1]), b.reshape(*right)
        if c.at == 0:
            return rows.op("Gemm", weights, transB=1).reshape(*a.shape)
        return a.reshape(-1, right[0]).op("Gemm", rows, transA=1).reshape(*b.shape)
    batch = np.broadcast_shapes(left[:-2], right[:-2])
    g = c.g.reshape(*batch, left[-2], right[-1])
    if c.at == 0:
        wide = g @ b.swap(-1, -2, len(right))
        return wide.sum_to(left, [*batch, *left[-2:]]).reshape(*a.shape)
    wide = a.reshape(*left).swap(-1, -2, len(left)) @ g
    return wide.sum_to(right, [*batch, *right[-2:]])


def gemm(c: Call) -> Tensor:
    if c.at == 2:
        return c.g.sum_to(c.x.shape, c.y.shape) * c.attrs.get("beta", 1.0)
    (a, b), alpha = c.inputs[:2], c.attrs.get("alpha", 1.0)
    flip_a, flip_b = c.attrs.get("transA", 0), c.attrs.get("transB", 0)
    if c.at == 0 and flip_a:
        return b.op("Gemm", c.g, transA=flip_b, transB=1, alpha=alpha)
    if c.at == 0:
        return c.g.op("Gemm", b, transB=1 - flip_b, alpha=alpha)
    if flip_b:
        return c.g.op("Gemm", a, transA=1, transB=flip_a, alpha=alpha)
    return a.op("Gemm", c.g, transA=1 - flip_a, alpha=alpha)


def _einsum_terms(c: Call) -> tuple[list[str], str]:
    """The subscripts of the inputs and of the output, with letters in place of any ellipsis."""
    equation = c.attrs["equation"].replace(" ", "")
    given, arrow, result = equation.partition("->")
    if not arrow:
        result = "..." + "".join(sorted(k for k in ascii_letters if given.count(k) == 1))
    spare = "".join(k for k in ascii_letters if k not in equation)
    terms = [
        term.replace("...", spare[: len(value.shape) - len(term) + 3][::-1])
        for term, value in zip([*given.split(","), result], [*c.inputs, c.y], strict=True)
    ]
    return terms[:-1], terms[-1]


def einsum(c: Call) -> Tensor:
    terms, result = _einsum_terms(c)
    own, others = terms[c.at], [at for at in range(len(terms)) if at != c.at]
    if len(set(own)) < len(own):
        raise NoRule
    sizes: dict[str, int] = {}
    for term, value in [(result, c.y), *((terms[at], c.inputs[at]) for at in others)]:
        sizes |= {k: max(n, sizes.get(k, 0)) for k, n in zip(term, value.shape, strict=True)}
    # An axis that nothing else has, or that was broadcast, is summed here and expanded after.
    kept = [k for k, n in zip(own, c.x.shape, strict=True) if sizes.get(k) == n]
    equation = ",".join([result, *(terms[at] for at in others)]) + "->" + "".join(kept)
    found = c.g.op("Einsum", *(c.inputs[at] for at in others), equation=equation)
    return found.reshape(*(sizes[k] if k in kept else 1 for k in own)).expand(*c.x.shape)


def reducing(rule: Rule, spatial: bool = False) -> Rule:
    """The rule for a reduction, from one whose `y` and `g` keep the reduced `axes` with size 1."""

    def with_axes_kept(c: Call) -> Tensor | None:
        rank = len(c.x.shape)
        listed = c.attrs.get("axes", []) if (given := c.setting(1)) is None else given.tolist()
        if not listed and not c.attrs.get("noop_with_empty_axes"):
            listed = range(2 if spatial else 0, rank)
        axes = [axis % rank for axis in listed]
        kept = [1 if axis in axes else size for axis, size in enumerate(c.x.shape)]
        y, g = c.y.reshape(*kept), c.g.reshape(*kept)
        return rule(replace(c, outputs=[y], gradients=[g], attrs={"axes": axes}))

    return with_axes_kept


def mean(c: Call) -> Tensor:
    return (c.g / prod(c.x.shape[axis] for axis in c.attrs["axes"])).expand(*c.x.shape)


def extreme(c: Call) -> Tensor:
    """Equal entries share the gradient."""
    chosen = c.x.equals(c.y).to(np.float32)
    return chosen * (c.g / chosen.sum(c.attrs["axes"]))


def product(c: Call) -> Tensor:
    """The product of the other entries, which y / x does not give where x is zero."""
    if not (axes := c.attrs["axes"]):
        return c.g
    zero = c.x.equals(0).to(np.float32)
    filled = c.x + zero
    if c.x.builder.opset >= 18:
        whole = filled.op("ReduceProd", ints(axes))
    else:
        whole = filled.op("ReduceProd", axes=axes)
    return c.g * whole / filled * zero.sum(axes).equals(zero)


def running_sum(c: Call) -> Tensor:
    attrs = c.attrs | {"reverse": 1 - c.attrs.get("reverse", 0)}
    return c.g.op("CumSum", c.inputs[1], **attrs)


def softmax(c: Call) -> Tensor:
    """Reads only y, which is finite even where a mask made x infinite."""
    weighted = c.g * c.y
    return weighted - c.y * weighted.sum([c.axis(-1)])


def batch_norm(c: Call) -> Tensor:
    if c.attrs.get("training_mode"):
        raise NoRule
    x, scale, _, centre, variance = c.inputs
    column = [-1] + [1] * (len(x.shape) - 2)
    inverse = (variance + c.attrs.get("epsilon", 1e-5)).op("Sqrt").op("Reciprocal")
    if c.at == 0:
        return c.g * (scale * inverse).reshape(*column)
    others = [axis for axis in range(len(x.shape)) if axis != 1]
    to_bias = c.g.sum(others).reshape(-1)
    to_scale = (c.g * (x - centre.reshape(*column))).sum(others).reshape(-1) * inverse
    to_variance = to_scale * scale * inverse * inverse * -0.5
    return (to_scale, to_bias, -to_bias * scale * inverse, to_variance)[c.at - 1]


def _standardizing(
    c: Call, view: Sequence[int], axis: int, affine: Sequence[int], centred: bool = True
) -> Tensor:
    """x, seen as `view`, is standardized from `axis` on. Scale and bias are seen as `affine`."""
    axes, share = range(axis, len(view)), 1 / prod(view[axis:])
    x, g = c.inputs[0].reshape(*view), c.g.reshape(*view)
    if centred:
        x -= x.sum(axes) * share
    inverse = ((x * x).sum(axes) * share + c.attrs.get("epsilon", 1e-5)).op("Sqrt").op("Reciprocal")
    standard = x * inverse
    if c.at:
        return (g * standard if c.at == 1 else g).sum_to(affine, view).reshape(*c.x.shape)
    g *= c.inputs[1].reshape(*affine)
    across = g - standard * ((g * standard).sum(axes) * share)
    if centred:
        across -= g.sum(axes) * share
    return (across * inverse).reshape(*c.x.shape)


def layer_norm(c: Call, centred: bool = True) -> Tensor:
    return _standardizing(c, c.inputs[0].shape, c.axis(-1), c.inputs[c.at or 1].shape, centred)


def group_norm(c: Call) -> Tensor:
    batch, channels, *space = c.inputs[0].shape
    groups = c.attrs.get("num_groups", channels)
    # Before opset 21, GroupNormalization has one scale per group.
    affine = [groups, c.inputs[1].shape[0] // groups, 1]
    return _standardizing(c, [batch, groups, channels // groups, prod(space)], 2, affine)


def unit_length(c: Call) -> Tensor:
    axes = [c.axis(-1)]
    direction = c.x.op("Sign") if c.attrs.get("p", 2) == 1 else c.y
    return (c.g - direction * (c.g * c.y).sum(axes)).over((c.x * direction).sum(axes))
