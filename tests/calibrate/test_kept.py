"""Counting sessions and float passes, which guards speed without timing."""

from collections import Counter
from pathlib import Path

import onnx
import pytest

import onnxq
from onnxq import pipeline
from onnxq.calibrate.tuning import TUNING
from onnxq.fit import fit
from onnxq.options.commands import QuantizeOptions
from onnxq.pipeline import build
from onnxq.runtime.session import Session
from onnxq.spec.plan import LayerPlan
from onnxq.verify import compare
from tests.support import normal, text_model
from tests.written import job_of, weight

MODEL = text_model(
    """g (float[N, 32] x) => (float[N, 32] y) {
        [first] a = Gemm<transB=1>(x, w0) r = Relu(a) [second] y = Gemm<transB=1>(r, w1) }""",
    w0=weight(32, 32),
    w1=weight(32, 32, seed=1),
)


@pytest.fixture
def job():
    return job_of(MODEL, QuantizeOptions.checked({"data": normal(72, 32)}))


@pytest.fixture
def counts(monkeypatch):
    """Sessions and runs, of models with and without quantized tensors."""
    found, opened, ran = Counter(), Session.__init__, Session.run

    def open_session(self, model, *args, **options):
        proto = onnx.load(model) if isinstance(model, Path) else model.proto
        quantized = any(node.op_type.endswith("izeLinear") for node in proto.graph.node)
        self.kind = "quantized" if quantized else "float"
        found[f"{self.kind} sessions"] += 1
        opened(self, model, *args, **options)

    def run_session(self, *args):
        found[f"{self.kind} runs"] += 1
        return ran(self, *args)

    monkeypatch.setattr(Session, "__init__", open_session)
    monkeypatch.setattr(Session, "run", run_session)
    return found


def plan(weight_bits):
    return dict.fromkeys(("first", "second"), LayerPlan(weight_bits, 8))


def test_a_second_fit_of_one_lowered_graph_makes_no_float_pass(job, counts):
    model = build(job, plan(8))
    samples, batches = job.samples.first(job.samples.count), job.samples.batches
    counts.clear()
    first = fit(model.lowered, model.placement, samples, job.scheme)
    quantized = {"quantized sessions": 1, "quantized runs": batches}
    # The histograms, and one batch for the gradients and for their shapes.
    assert counts == quantized | {"float sessions": 3, "float runs": batches + 2}
    counts.clear()
    second = fit(model.lowered, model.placement, samples, job.scheme)
    assert counts == quantized
    assert second.encodings.activations == first.encodings.activations


def test_more_samples_cost_one_float_run_a_batch_and_no_sessions(counts, monkeypatch):
    monkeypatch.setattr(compare, "latencies", lambda *_: [1.0, 1.0])

    def cost(samples):
        counts.clear()
        onnxq.quantize(MODEL, normal(samples, 32), all_integer=True)
        return counts.copy()

    few, many = cost(256), cost(512)
    assert few["float sessions"] == many["float sessions"] <= 16
    assert few["quantized sessions"] == many["quantized sessions"] <= 5
    # Seven more batches to fit on. The held-out ones run as rewritten, and in halves as shipped.
    assert many["float runs"] - few["float runs"] <= 7 + 1 + 2


def test_a_drop_is_met_in_five_builds(monkeypatch):
    plans = []
    monkeypatch.setattr(pipeline, "build", lambda job, plan: plans.append(plan) or build(job, plan))
    options = {"eval": normal(200, 32, seed=1), "output_kind": "classes", "all_integer": True}
    result = onnxq.quantize(MODEL, normal(72, 32), max_drop=20, **options)
    assert len(plans) <= 5
    assert result.average_bits < 8


def test_plans_that_lower_alike_share_their_statistics(job):
    assert build(job, plan(8)).fisher.of["r"] is build(job, plan(7)).fisher.of["r"]


def test_other_weights_are_observed_anew_and_few_are_kept(job):
    model = build(job, plan(8))
    weights, seen = model.lowered.graph.nodes[0].inputs[1], {id(model.fisher.of["r"]): model}
    for _ in range(TUNING.kept_observations + 1):
        weights.values = 2 * weights.values
        again = fit(model.lowered, model.placement, job.samples, job.scheme)
        assert seen.setdefault(id(again.fisher.of["r"]), again) is again
    assert len(job.samples.observations) == TUNING.kept_observations
