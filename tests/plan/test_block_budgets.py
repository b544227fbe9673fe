import numpy as np
import onnx
import pytest

import onnxq
from onnxq import pipeline
from onnxq.plan import losses, within_budget
from tests import decoders
from tests.decoders import token_logs, token_rows

IDS = token_rows(16, 32)


def divergence(model, other, heads=2):
    p, q = (token_logs(one, token_rows(16, 32, seed=1), heads) for one in (model, other))
    return (np.exp(p) * (p - q)).sum(-1).mean()


def quietened(model, name):
    """A layer whose result is small matters little, at any width."""
    (tensor,) = (t for t in model.graph.initializer if t.name == name)
    tensor.raw_data = (onnx.numpy_helper.to_array(tensor) / 100).tobytes()
    return model


@pytest.mark.parametrize("make", [decoders.genai_decoder, decoders.torch_decoder])
def test_the_layers_that_matter_least_get_the_fewest_bits(make):
    model = quietened(make(), "down0")
    result = onnxq.quantize(model, IDS, average_bits=6.5)
    widths = [entry.weight_bits for entry in result.plan.values()]
    assert {(e.weight_bits, e.block_size) for e in result.plan.values()} <= {
        (2, 32),
        (4, 32),
        (8, 64),
    }
    assert result.budget.reached <= 6.5
    assert not result.budget.blocked
    products = [
        n.input[1] for n in model.graph.node if n.op_type == "MatMul" and n.input[1][-1] in "01"
    ]
    narrowest = [
        name
        for name, bits in zip(products, widths[-len(products) - 1 :], strict=False)
        if bits == 2
    ]
    assert set(narrowest) == {"up0", "down0"}


def test_the_predicted_error_is_twice_the_divergence(monkeypatch):
    found, estimate = [], losses.estimate_losses
    monkeypatch.setattr(
        within_budget,
        "estimate_losses",
        lambda *a, **k: found.append(estimate(*a, **k)) or found[0],
    )
    model = decoders.genai_decoder()
    result = onnxq.quantize(model, IDS, average_bits=5, bit_choices=[5], block_size=16)
    assert {entry.block_size for entry in result.plan.values()} == {16}
    assert 0.5 < found[0].total(result.plan) / (2 * divergence(model, result.model)) < 2


def test_a_large_model_is_fitted_once_and_fills_its_size(monkeypatch, tmp_path):
    fits, fit = [], pipeline.fit
    monkeypatch.setattr(pipeline, "fit", lambda *a, **k: fits.append(1) or fit(*a, **k))
    monkeypatch.setattr(within_budget, "fit", None)
    monkeypatch.setattr(within_budget, "_LARGE_MODEL", 0)
    onnxq.quantize(decoders.genai_decoder(), IDS, output := tmp_path / "q.onnx", size="80kB")
    assert 74_000 < output.stat().st_size <= 80_000
    assert len(fits) == 1


def test_sensitivity_ranks_a_decoders_layers():
    result = onnxq.sensitivity(decoders.genai_decoder(), IDS)
    assert all(layer.value > 0 and not layer.no_gradient for layer in result.layers)
