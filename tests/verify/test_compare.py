import numpy as np
import pytest

from onnxq.data import open_data
from onnxq.errors import InputError
from onnxq.graph.interface import input_specs
from onnxq.runtime.session import Session
from onnxq.verify import VerifyTuning
from onnxq.verify.compare import Evaluation, Subject, reference_specs
from onnxq.verify.scorer import Scorer
from tests.support import normal, run, sqnr, text_model


def linear(weight, batch="N", output="y"):
    text = f"g (float[{batch}, 4] x) => (float[{batch}, 3] {output}) {{ {output} = MatMul(x, w) }}"
    return text_model(text, w=weight)


def evaluation(model, data, metric=None):
    reference, samples = Subject.of(model), open_data(data, input_specs(model), None)
    return Evaluation(
        reference, samples, reference_specs(reference, samples), metric and Scorer(metric)
    )


def measure(reference, candidate, data, metric=None):
    return evaluation(reference, data, metric).fidelity(Subject.of(candidate))


@pytest.mark.parametrize(
    ("memory", "room", "runs"), [(2**20, 2**20, 1), (100, 2**20, 1), (100, 400, 3)]
)
def test_the_float_model_runs_once_where_its_outputs_can_be_kept(monkeypatch, memory, room, runs):
    tuning = VerifyTuning(kept_in_memory=memory, kept_in_all=room)
    monkeypatch.setattr("onnxq.verify.compare.TUNING", tuning)
    model, data = linear(normal(4, 3)), {"x": normal(50, 4)}
    candidates = [linear(normal(4, 3).round(digits)) for digits in (0, 1, 2)]
    expected = [measure(model, candidate, data) for candidate in candidates]
    shared, opened, runner = evaluation(model, data), [], Subject.runner
    monkeypatch.setattr(Subject, "runner", lambda self: opened.append(self) or runner(self))
    assert [shared.fidelity(Subject.of(candidate)) for candidate in candidates] == expected
    assert sum(subject is shared.reference for subject in opened) == runs


def test_rows_that_only_fill_a_fixed_batch_do_not_count():
    weights, feed = (normal(4, 3), normal(4, 3).round(1)), {"x": normal(10, 4)}
    found = measure(*(linear(weight, batch=4) for weight in weights), feed)
    assert found.samples == 10
    assert found.sqnr_db == pytest.approx(sqnr(*(run(linear(w), feed)[0] for w in weights)), 1e-4)


def test_a_metric_sees_all_samples_at_once_and_labels_of_its_own():
    data = {"x": normal(50, 4), "labels": np.arange(50)}

    def metric(outputs, labels):
        assert labels.tolist() == list(range(50))
        return np.median(outputs["y"][:, 0] * labels)

    found = measure(linear(normal(4, 3)), linear(2 * normal(4, 3)), data, metric)
    expected = np.median((data["x"] @ normal(4, 3))[:, 0] * data["labels"])
    assert (found.float_metric, found.metric) == pytest.approx((expected, 2 * expected), rel=1e-4)
    assert found.top1 is None


def test_labels_outside_the_classes_are_refused():
    model = linear(normal(4, 3))
    with pytest.raises(InputError, match="outside the model's 3 classes"):
        measure(model, model, {"x": normal(4, 4), "labels": np.arange(4)})


def test_models_with_other_outputs_are_refused():
    with pytest.raises(InputError, match=r"outputs.*float one: 'y'.*quantized one: 'z'"):
        measure(linear(normal(4, 3)), linear(normal(4, 3), output="z"), {"x": normal(4, 4)})


def test_many_rows_run_in_few_batches_with_the_same_figures(monkeypatch):
    x, weight, runs = normal(20_000, 4), normal(4, 3), []
    plain = Session.run
    monkeypatch.setattr(Session, "run", lambda *given: runs.append(1) or plain(*given))
    candidate = linear(weight + normal(4, 3, seed=1, std=0.01))
    found = evaluation(linear(weight), x).fidelity(Subject.of(candidate))
    assert len(runs) < 600
    expected = sqnr(x @ weight, run(candidate, {"x": x})[0])
    assert found.outputs[0].sqnr_db == pytest.approx(expected, abs=0.01)
