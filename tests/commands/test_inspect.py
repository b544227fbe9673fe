import onnxq
from tests.decoders import genai_decoder
from tests.support import text_model
from tests.written import DIGITS, dequantized_operands, digits, weight


def test_a_float_model_by_hand():
    model = text_model(
        """g (float[N,16,10,10] x) => (float[N,3] y) {
            [wide] a = Conv(x, u) t = Tanh(a) f = Flatten(t) [thin] y = Gemm(f, v, b) }""",
        u=weight(32, 16, 3, 3),
        v=weight(2048, 3),
        b=weight(3, 1)[:, 0],
    )
    found = onnxq.inspect(model)
    assert [(i.name, i.dtype, i.shape) for i in found.inputs] == [
        ("x", "float32", ("N", 16, 10, 10))
    ]
    rows = [(layer.name, layer.weights, layer.macs) for layer in found.layers]
    assert rows == [("wide", 4608, 4608 * 64), ("thin", 6144, 6144)]
    assert [bool(layer.stays_float) for layer in found.layers] == [False, True]
    assert found.float_ops == {"Tanh": 1}


def test_a_quantized_model_shows_its_bits_and_steps():
    model = onnxq.quantize(DIGITS, digits(), weight_bits=3, activation_bits=5, effort="fast").model
    layers = onnxq.inspect(model).layers
    assert {layer.weight_bits for layer in layers} == {3}
    assert [layer.input_bits for layer in layers] == [8] + [5] * (len(layers) - 1)
    steps = [(s.min(), s.max()) for _, _, s in dequantized_operands(model, 1, digits())]
    assert [layer.weight_steps for layer in layers] == steps
    assert [x.input_scale for x in layers] == [
        s for _, _, s in dequantized_operands(model, 0, digits())
    ]


def test_a_decoders_macs_are_for_a_prompt_and_an_empty_cache():
    layers = onnxq.inspect(genai_decoder(1)).layers
    assert [layer.macs for layer in layers[1:]] == [64 * layer.weights for layer in layers[1:]]
