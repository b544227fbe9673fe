import pytest

import onnxq
from tests.written import DIGITS, digits


@pytest.mark.parametrize(
    "model", [DIGITS.read_bytes(), object(), None], ids=["bytes", "object", "none"]
)
def test_a_model_of_another_type_is_bad_input(model):
    for call in (
        lambda: onnxq.inspect(model),
        lambda: onnxq.quantize(model, digits()),
        lambda: onnxq.check(DIGITS, model, digits()),
    ):
        with pytest.raises(onnxq.InputError, match="Give a path or an onnx"):
            call()
