"""Counting sessions and float passes, which guards speed without timing."""

from collections import Counter

import pytest

from onnxq.calibrate.tuning import TUNING
from onnxq.fit import fit
from onnxq.options.commands import QuantizeOptions
from onnxq.pipeline import build
from onnxq.runtime.session import Session
from onnxq.spec.plan import LayerPlan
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
        quantized = any(node.op_type.endswith("izeLinear") for node in model.proto.graph.node)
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


def test_plans_that_lower_alike_share_their_statistics(job):
    assert build(job, plan(8)).fisher is build(job, plan(7)).fisher


def test_other_weights_are_observed_anew_and_few_are_kept(job):
    model = build(job, plan(8))
    weights, seen = model.lowered.graph.nodes[0].inputs[1], {id(model.fisher): model}
    for _ in range(TUNING.kept_observations + 1):
        weights.values = 2 * weights.values
        again = fit(model.lowered, model.placement, job.samples, job.scheme)
        assert seen.setdefault(id(again.fisher), again) is again
    assert len(job.samples.observations) == TUNING.kept_observations
