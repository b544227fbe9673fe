"""Notes and refusals name the true cause."""

import math

import numpy as np
import pytest

import onnxq
from onnxq.runtime.session import RuntimeFailure, Session
from onnxq.train import loop
from onnxq.train.checkpoint import PhaseProgress, Score
from onnxq.train.verdict import progress_note
from tests.train.tasks import classifier, labelled, qat_trainer, unlabelled

QUICK = {"epochs": 1, "effort": "fast"}
FIRST = Score(1.0, 80.0)


def notes(result):
    return " ".join(result.notes)


@pytest.mark.parametrize(
    ("scores", "best", "said"),
    [
        ([(1.2, 80), (1.1, 85)], None, "try a lower --lr"),
        ([(0.9, 70), (0.8, 75)], None, "but also top-1 from 80.0% to 75.0%"),
        ([(1.0, 80), (1.0, 80)], None, "Try a higher --lr"),
        ([(1.2, 80), (math.inf, None)], None, "diverged"),
        ([(0.9, 80), (math.inf, None)], 0, "the best earlier one was kept"),
        ([(0.8, 85), (0.6, 90)], 1, "More --epochs"),
        ([(0.6, 85), (0.59, 90)], 1, ""),
        ([(0.002, 100), (0.001, 100)], 1, ""),
        ([(0.5, 90), (0.9, 85), (0.6, 85)], 0, ""),
    ],
)
def test_the_advice_follows_the_scores(scores, best, said):
    scores = tuple(Score(*score) for score in scores)
    kept = (None, None) if best is None else ({}, scores[best])
    found = progress_note(FIRST, PhaseProgress(9, {}, (), scores, *kept), True, False)
    assert bool(found) == bool(said) and said in found


def test_a_run_without_steps_gets_no_advice():
    result = onnxq.finetune(classifier(), labelled(32), new_task=True, epochs=0, effort="fast")
    assert "--lr" not in notes(result) and "--epochs" not in notes(result)


def test_no_learning_rate_is_blamed_where_nothing_can_train():
    result = onnxq.finetune(classifier(), labelled(32), new_task=True, keep_float="*", **QUICK)
    assert "Nothing could be trained" in notes(result) and "--lr" not in notes(result)


def failing_session(failures):
    """Each session made takes the next of `failures`: "load", "run", "nan" or None."""

    class Failing(Session):
        def __init__(self, *arguments, **options):
            if (failure := next(failures)) == "load":
                raise RuntimeFailure("onnxruntime cannot load the model")
            super().__init__(*arguments, **options)
            self.failure = failure

        def run(self, feed):
            if self.failure == "run":
                raise RuntimeFailure("onnxruntime cannot run the model")
            factor = np.nan if self.failure == "nan" else 1
            return {name: factor * values for name, values in super().run(feed).items()}

    return Failing


@pytest.mark.parametrize("failure", ["load", "run", "nan"])
def test_a_model_that_cannot_run_has_the_worst_score(failure, monkeypatch):
    _, run, fitted = qat_trainer(classifier(), labelled(32), effort="fast")
    monkeypatch.setattr(loop, "Session", failing_session(iter([failure])))
    assert run.score(fitted) == Score(math.inf)


def test_a_diverged_run_keeps_its_best_model(monkeypatch, tmp_path):
    monkeypatch.setattr(loop, "Session", failing_session(iter([None, None, "run"])))
    page = tmp_path / "page.html"
    result = onnxq.finetune(
        classifier(), labelled(128), new_task=True, epochs=2, effort="fast", report=page
    )
    assert result.score == result.scores[0] and result.scores[1].loss == math.inf
    assert "diverged" in notes(result) and result.to_json()["scores"][1]["loss"] is None
    assert "1 of 2 checks had no finite loss" in page.read_text("utf-8")


@pytest.mark.parametrize(
    ("function", "options"), [(onnxq.finetune, {}), (onnxq.search, {"average_bits": 4})]
)
def test_a_resumed_run_says_so(function, options, tmp_path):
    given = {"checkpoint": tmp_path / "run", "new_task": True, **QUICK, **options}
    first, second = (function(classifier(), labelled(24), **given) for _ in range(2))
    assert "Resumed" not in notes(first) and f"Resumed from {tmp_path / 'run'}." in second.notes


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"target": "openvino"}, "The target openvino has no weights under 8 bits"),
        ({"bit_choices": "6,8"}, "--bit-choices allows no fewer"),
        ({"keep_float": "second"}, "leaves 1 of 3 layers with float weights"),
        ({"keep_float": "*"}, "every layer keeps float weights[^0-9]*$"),
    ],
)
@pytest.mark.parametrize("function", [onnxq.quantize, onnxq.search])
def test_a_budget_out_of_reach_names_its_cause(function, options, cause):
    with pytest.raises(onnxq.InputError, match=cause):
        function(classifier(), unlabelled(16), average_bits=4, **options)


@pytest.mark.parametrize("integer", [False, True])
def test_float_inputs_are_advised_only_where_they_are_taken(integer, monkeypatch):
    monkeypatch.setattr("onnxq.verify.compare.latencies", lambda *models: (1.0, 2.0))
    result = onnxq.finetune(
        classifier(), labelled(16), new_task=True, integer=integer, epochs=0, effort="fast"
    )
    assert "slower than float" in notes(result) and ("input_bits" in notes(result)) != integer


@pytest.mark.parametrize(
    ("options", "noted"),
    [
        ({"target": "npu-pow2"}, True),
        ({"target": "npu-pow2", "input_shape": "1x3x4x4"}, False),
        ({"target": "int8-symmetric", "scales": "pow2"}, False),
    ],
)
def test_a_target_that_wants_fixed_shapes_asks_for_them(options, noted):
    result = onnxq.quantize(classifier(), labelled(16), effort="fast", **options)
    assert ("--input-shape" in notes(result)) == noted
