"""Gemm, MatMul, Einsum, fused and padded layers in plain form."""

import numpy as np
import pytest

from onnxq.graph.layers import find_layers
from onnxq.prepare.fold import fold_pads
from onnxq.prepare.products import canonicalize_gemms, canonicalize_matmuls, einsums_as_matmuls
from onnxq.prepare.unfuse import unfuse_layers
from tests.prepare.checks import applied, declines, ops, prepared
from tests.support import normal, text_model


def model(body, x, rank, **constants):
    header = '<ir_version: 8, opset_import: ["": 17, "com.microsoft": 1]>'
    y = f"[{','.join('?' * rank)}]" if rank else ""
    return text_model(f"{header} g (float{list(x)} x) => (float{y} y) {{ {body} }}", **constants)


def is_plain(graph):
    return [(name, layer.weight_only) for name, layer in find_layers(graph).items()] == [
        ("it", None)
    ]


@pytest.mark.parametrize("flags", ["transA = 1", "transB = 1", "transA = 1, transB = 1"])
@pytest.mark.parametrize("operands", ["x, w", "w, x"])
@pytest.mark.parametrize("bias", [(), (4,), (1, 4), (4, 1), (4, 4)])
def test_every_gemm_becomes_plain(flags, operands, bias):
    body = f"[it] y = Gemm <alpha = 0.5, beta = -2.0, {flags}> ({operands}, b)"
    assert is_plain(
        applied(canonicalize_gemms, model(body, (4, 4), 2, w=normal(4, 4), b=normal(*bias)))
    )


def test_a_computed_bias_becomes_an_add():
    graph = applied(
        canonicalize_gemms, model("[it] y = Gemm <beta = 3.0> (x, w, x)", (2, 4), 2, w=normal(4, 4))
    )
    assert is_plain(graph)
    assert sorted(ops(graph)) == ["Add", "Gemm", "Mul"]


@pytest.mark.parametrize(
    ("operands", "x", "w", "rank", "expected"),
    [
        ("x, w", (2, 4), (4, 3), 2, "Gemm"),
        ("x, w", (2, 5, 4), (4,), 2, "MatMul Squeeze"),
        ("x, w", (2, 5, 4), (1, 4, 3), 3, "MatMul"),
        ("w, x", (4, 5), (3, 4), 2, "Transpose Gemm Transpose"),
        ("w, x", (2, 4, 5), (3, 4), 3, "Transpose MatMul Transpose"),
        ("w, x", (4, 5), (2, 3, 4), 3, "Transpose MatMul Transpose"),
        ("w, x", (2, 4, 5), (4,), 2, "Transpose MatMul Squeeze"),
        ("w, x", (4,), (3, 4), 1, "MatMul"),
    ],
)
def test_every_matmul_becomes_plain(operands, x, w, rank, expected):
    graph = applied(
        canonicalize_matmuls, model(f"[it] y = MatMul({operands})", x, rank, w=normal(*w))
    )
    assert is_plain(graph)
    assert ops(graph) == expected.split()


def test_leading_ones_that_raise_the_rank_stay():
    assert declines(canonicalize_matmuls, model("y = MatMul(x, w)", (2, 4), 3, w=normal(1, 4, 3)))


def einsum(equation, w, rank, operands="x, w"):
    body = f'[it] y = Einsum <equation = "{equation}"> ({operands})'
    return model(body, (2, 3, 4), rank, w=normal(*w))


@pytest.mark.parametrize(
    "case",
    [
        ("abc,cd->abd", (4, 5), 3),
        ("...c, dc -> ...d", (5, 4), 3),
        ("dc,abc->abd", (5, 4), 3, "w, x"),
        ("abc,cde->abde", (4, 5, 2), 4),
        ("abc,cdb->ad", (4, 5, 3), 2),
        ("abc,bd->adc", (3, 5), 3),
        ("a...,ad->d...", (2, 5), 3),
        ("abc,dce->ebda", (5, 4, 6), 4),
        ("xbc,ca", (4, 5), 3),
        ("abc,cd->abd", (1, 5), 3),
    ],
)
def test_an_einsum_with_a_weight_is_a_matmul(case):
    assert is_plain(applied(einsums_as_matmuls, einsum(*case)))


@pytest.mark.parametrize(
    "case", [("abc,bcd->abd", (3, 4, 5), 3), ("abc,cd->ad", (4, 5), 2), ("abc,cc->abc", (4, 4), 3)]
)
def test_other_einsums_stay(case):
    assert declines(einsums_as_matmuls, einsum(*case))


def test_an_input_that_an_einsum_broadcasts_meets_the_summed_weight():
    source = model('[it] y = Einsum <equation = "ab,bc->ac"> (x, w)', (2, 1), 2, w=normal(4, 3))
    assert is_plain(applied(einsums_as_matmuls, source))


@pytest.mark.parametrize(
    ("node", "x", "w"),
    [
        ('Conv <activation = "Relu"> (x, w, "", x)', (1, 4, 3, 3), (4, 4, 1, 1)),
        ('Conv <activation = "Clip", activation_params = [0.0, 1.0]> (x, w)', (1, 4, 3), (2, 4, 1)),
        ('Gemm <activation = "LeakyRelu", activation_alpha = 0.3> (x, w)', (2, 4), (4, 3)),
        ("MatMul <alpha = 0.5, transA = 1, transB = 1> (x, w)", (2, 4, 5), (3, 4)),
    ],
)
def test_fused_layers_become_standard_ones(node, x, w):
    source = model(f"[it] y = com.microsoft.Fused{node}", x, len(x), w=normal(*w))
    assert not any("." in op for op in ops(applied(unfuse_layers, source)))
    assert is_plain(prepared(source))


def padded(pads, pad="Pad(x, pads)", conv="pads = [1, 0, 0, 1]"):
    body = f"p = {pad} y = Conv <{conv}> (p, w)"
    return model(body, (1, 2, 5, 5), 4, pads=np.int64(pads), w=normal(3, 2, 3, 3), one=1.0)


@pytest.mark.parametrize("conv", ["pads = [1, 0, 0, 1]", 'auto_pad = "VALID"'])
def test_zero_padding_joins_the_conv(conv):
    assert ops(applied(fold_pads, padded([0, 0, 1, 2, 0, 0, 3, 0], conv=conv))) == ["Conv"]


def test_other_padding_stays():
    spatial = [0, 0, 1, 1] * 2
    assert declines(fold_pads, padded(spatial, pad="Pad(x, pads, one)"))
    assert declines(fold_pads, padded(spatial, pad='Pad <mode = "reflect"> (x, pads)'))
    assert declines(fold_pads, padded(spatial, conv='auto_pad = "SAME_UPPER"'))
    assert declines(fold_pads, padded([0, 0, -1, 0] * 2))
    assert declines(fold_pads, padded([1, 0, 0, 0] * 2))
