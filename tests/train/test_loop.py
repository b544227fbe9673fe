from dataclasses import replace

import numpy as np
import pytest

from onnxq.train.checkpoint import Score, Validator
from onnxq.train.loop import lr_factor_at, run_phase
from tests.train.tasks import classifier, labelled, started


class Counter:
    """A trainer whose state is how many steps it took, and whose loss is that too."""

    def __init__(self):
        self.batches = []

    def start(self):
        return {"steps": np.array(0)}

    def step(self, state, batches, lr_factor):
        self.batches.append([x for batch in batches for x in batch.feed["x"][:, 0, 0, 0]])
        return {"steps": state["steps"] + 1}, float(state["steps"])


@pytest.fixture(scope="module")
def training():
    return started(classifier(), labelled(24), batch_size=8)[1]


def train(run, trainer, steps, validator=None):
    return run_phase(run, trainer, {"Training": steps}, "Training", validator)


def test_each_epoch_sees_every_sample_once_in_a_new_order(training):
    trainer = Counter()
    end = train(training, trainer, 6)
    assert [len(batch) for batch in trainer.batches] == [8, 8, 5] * 2
    first, second = (np.concatenate(trainer.batches[at : at + 3]) for at in (0, 3))
    assert sorted(first) == sorted(second) and len(set(first)) == 21
    assert first.tolist() != second.tolist()
    assert end.losses == (1.0, 4.0)

    other = Counter()
    reseeded = replace(training, options=training.options.model_copy(update={"seed": 1}))
    train(reseeded, other, 3)
    assert other.batches != trainer.batches[:3]


def test_phases_that_split_an_epoch_share_out_its_samples(training):
    whole, parts = Counter(), Counter()
    train(training, whole, 9)
    for name in (phases := {"Searching": 4, "Training": 5}):
        run_phase(training, parts, phases, name, None)
    assert parts.batches == whole.batches


@pytest.mark.parametrize(
    ("scores", "kept"),
    [
        ([Score(0.9), Score(0.5), Score(0.7)], 6),
        ([Score(1.0), Score(2.0), Score(float("nan"))], None),
        ([Score(0.9, 50.0), Score(0.5, 49.0), Score(0.95, 60.0)], 3),
    ],
)
def test_the_best_state_is_kept_if_it_is_no_worse_than_the_first(training, scores, kept):
    first = Score(1.0, scores[0].top1)
    validator = Validator(lambda state: scores[state["steps"] // 3 - 1], first)
    end = train(training, Counter(), 9, validator)
    assert (end.best and end.best["steps"]) == kept


def test_the_learning_rate_rises_and_then_falls():
    whole = [lr_factor_at(step, 100) for step in range(100)]
    assert whole[0] == 0.2 and np.argmax(whole) == 4 and 0 < whole[-1] < 0.001
    assert whole[50] == pytest.approx(0.5)
    assert [lr_factor_at(step, 100, linear=True) for step in (25, 75)] == [0.75, 0.25]


def test_a_start_that_training_only_worsens_is_kept(training):
    validator = Validator(lambda state: Score(0.5 + state["steps"] / 100), Score(1.0), True)
    end = train(training, Counter(), 6, validator)
    assert end.best["steps"] == 0 and end.checks == (0, 3, 6)


@pytest.mark.parametrize(("agreement", "kept"), [(85.0, True), (78.5, True), (77.5, False)])
def test_a_lower_loss_does_not_excuse_a_fall_in_agreement(agreement, kept):
    first = Score(1.0, None, 80.0, 2.0)
    assert Score(0.5, None, agreement, 2.0).beats(first, first) == kept
