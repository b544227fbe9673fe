import onnx

from onnxq.graph.ops import ROWS

NAMES = [name for names in ROWS for name in names.split()]


def test_no_op_is_in_two_rows():
    assert len(NAMES) == len(set(NAMES))


def test_every_op_without_a_domain_is_a_standard_one():
    others = [name for name in NAMES if "." not in name and not onnx.defs.has(name)]
    assert others == ["SimplifiedLayerNormalization"]  # onnxruntime puts it in ONNX's domain
