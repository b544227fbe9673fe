import numpy as np
import onnx
import pytest

import onnxq
from onnxq import pipeline
from onnxq.graph.program import model_nodes
from onnxq.plan import losses, within_budget
from tests import decoders
from tests.decoders import DECODERS, token_logs, token_rows

IDS = token_rows(16, 32)


def divergence(model, other, heads=2):
    p, q = (token_logs(one, token_rows(16, 32, seed=1), heads) for one in (model, other))
    return (np.exp(p) * (p - q)).sum(-1).mean()


def quietened(model, name):
    """A layer whose result is small matters little, at any width."""
    (tensor,) = (t for t in model.graph.initializer if t.name == name)
    tensor.raw_data = (onnx.numpy_helper.to_array(tensor) / 100).tobytes()
    return model


@pytest.mark.parametrize("make", DECODERS[:3])
def test_the_layers_that_matter_least_get_the_fewest_bits(make):
    model = quietened(make(), "down0")
    for node in model_nodes(model):
        node.name = node.output[0]
    result = onnxq.quantize(model, IDS, average_bits=5.7)
    forms = {name: (entry.weight_bits, entry.block_size) for name, entry in result.plan.items()}
    assert set(forms.values()) <= {(2, 32), (4, 32), (8, 64)}
    quiet = {name for name in forms if name.startswith(("wide0", "narrow0"))}
    others = [forms[name] for name in forms.keys() - quiet]
    assert max(forms[name] for name in quiet) <= min(others) < max(others)
    assert result.budget.reached <= 5.7
    assert not result.budget.blocked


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


def test_a_size_is_filled_where_blocks_are_padded(tmp_path):
    output = tmp_path / "q.onnx"
    onnxq.quantize(decoders.genai_decoder(), IDS, output, size="170kB", block_size=256)
    assert 155_000 < output.stat().st_size <= 170_000
