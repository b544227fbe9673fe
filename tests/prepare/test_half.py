import pytest

from tests.prepare.checks import prepared
from tests.support import normal, text_model


@pytest.mark.parametrize(
    "body",
    [
        "b = BitCast <to = 4> (h) f = Cast <to = 1> (b)",
        "b = BitCast <to = 5> (h) a = BitCast <to = 10> (b) f = Cast <to = 1> (a)",
    ],
)
def test_a_bit_cast_still_reads_and_writes_halves(body):
    text = f"""<ir_version: 13, opset_import: ["": 26]> g (float[N,4] x) => (float[N,4] y) {{
        h = Cast <to = 10> (x) {body} y = MatMul(f, w) }}"""
    prepared(text_model(text, w=normal(4, 4)))
