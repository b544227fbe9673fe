"""What every backend owes every target, at each spec that the target takes."""

from dataclasses import replace

import numpy as np
import pytest

from onnxq import InputError
from onnxq.backends import backend_for
from onnxq.options.commands import QuantizeOptions
from onnxq.pipeline import build
from onnxq.spec.plan import LayerPlan
from onnxq.spec.targets import TARGETS
from tests.support import normal, run, sqnr, text_model
from tests.written import job_of, weight

MODEL = text_model(
    """g (float[N, 8, 6, 6] x) => (float[N, 64] y) {
        [conv] c = Conv(x, w0, b) r = Relu(c) f = Flatten(r) [dense] y = Gemm<transB=1>(f, w1) }""",
    w0=weight(16, 8, 3, 3),
    b=normal(16, std=0.1),
    w1=weight(64, 256),
)
LAYERS = ("conv", "dense")
FEED = {"x": normal(16, 8, 6, 6, seed=1)}
# Each bit width that a target takes on one side, with its usual one on the other.
WIDTHS = sorted(
    {(t.name, bits, t.activations.bits) for t in TARGETS.values() for bits in t.weight_widths}
    | {(t.name, t.weights.bits, bits) for t in TARGETS.values() for bits in t.input_widths}
)


def job_for(target, **options):
    data = normal(32, 8, 6, 6)
    return job_of(MODEL, QuantizeOptions.checked({"data": data, "target": target, **options}))


def written(job, model, path):
    backend = backend_for(job.scheme.target)
    backend.write(model, job.scheme, job.original, {}, path)
    runs = list(map(backend.load(path), ({"x": sample[None]} for sample in FEED["x"])))
    return backend.size(path), {name: np.concatenate([r[name] for r in runs]) for name in runs[0]}


@pytest.mark.parametrize(("target", "weight_bits", "input_bits"), WIDTHS)
def test_a_written_model_keeps_to_its_specs_and_runs(target, weight_bits, input_bits, tmp_path):
    job, entry = job_for(target, effort="fast"), LayerPlan(weight_bits, input_bits)
    model, profile = build(job, dict.fromkeys(LAYERS, entry)), job.scheme.target
    for name in LAYERS:
        spec, weights = profile.weights.with_bits(weight_bits), model.encodings.layers[name]
        assert weights.quantized.dtype == spec.dtype
        assert spec.lowest <= weights.quantized.min() <= weights.quantized.max() <= spec.highest
        assert (len(set(weights.scales)) == 1) == (spec.granularity == "tensor")
        read = model.encodings.input_qparams(model.placement, name)
        assert read.spec == profile.activations.with_bits(input_bits)
        assert not (read.spec.symmetric and read.zero_point)

    size, outputs = written(job, model, tmp_path / "model")
    assert size == sum(file.stat().st_size for file in tmp_path.iterdir())
    count = sum(weights.quantized.size for weights in model.encodings.layers.values())
    stored = min((n for n in profile.stored_widths if n >= weight_bits), default=8)
    assert 0 < size - count * (weight_bits if profile.packing else stored) / 8 < 3500
    assert list(outputs) == ["y"]
    assert sqnr(run(MODEL, FEED)[0], outputs["y"]) > 5 * min(weight_bits, input_bits) - 12


@pytest.mark.parametrize("target", TARGETS)
def test_a_model_with_integer_inputs_and_outputs_is_run_on_floats(target, tmp_path):
    job = job_for(target, integer_io=True, effort="fast")
    _, outputs = written(job, build(job, job.choices.plan), tmp_path / "model")
    assert outputs["y"].dtype == np.float32
    assert sqnr(run(MODEL, FEED)[0], outputs["y"]) > 25


@pytest.mark.parametrize(
    ("side", "change"),
    [
        ("input_specs", {"granularity": "block", "block_size": 32}),
        ("input_specs", {"dynamic": True, "bits": 4}),
        ("input_specs", {"bits": 32}),
        ("weight_specs", {"dynamic": True, "bits": 4}),
        ("weight_specs", {"bits": 16}),
    ],
)
def test_a_spec_that_onnx_cannot_hold_yet_is_refused(side, change, tmp_path):
    job = job_for("onnxruntime", effort="fast")
    model = build(job, dict.fromkeys(LAYERS, LayerPlan(8, 8)))
    specs = getattr(model.lowered, side)
    specs["dense"] = replace(specs["dense"], **change)
    with pytest.raises(InputError, match=r"'dense' needs .* cannot write"):
        written(job, model, tmp_path / "model")
