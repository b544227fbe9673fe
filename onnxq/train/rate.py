"""A learning rate from the model itself: deep and wide ones need far smaller steps than others."""

import math
from dataclasses import replace

import numpy as np

from onnxq.graph.builder import tensor_info
from onnxq.runtime.session import Session
from onnxq.scheme.placement import Placement
from onnxq.train.checkpoint import State
from onnxq.train.fixed import FixedTrainer
from onnxq.train.loop import Course
from onnxq.train.objective import Lesson
from onnxq.train.simulate import Setting, Simulation
from onnxq.train.slopes import Slopes

_SAMPLES = 64
_TRIAL_RATE = 1e-4  # small enough that the outputs move in proportion
# Most of the distance to the float outputs is rounding noise, which no step removes.
_SHARE_WITH_LABELS, _SHARE_WITHOUT = 0.6, 0.35
_HIGHEST_RATE = 0.02


def with_rate(trainer: FixedTrainer, course: Course) -> FixedTrainer:
    """The trainer, with a learning rate if the user gave none."""
    if trainer.rates.lr is not None:
        return trainer
    return replace(trainer, rates=replace(trainer.rates, lr=_choose_rate(trainer, course)))


def _choose_rate(trainer: FixedTrainer, course: Course) -> float:
    """A share of the rate at which a step moves the outputs as far as their targets are."""
    state, objective = trainer.start(), course.objective
    data = course.data.take(_SAMPLES)
    setting = trainer.setting(state)
    slopes = trainer.finder.find(setting, objective.lessons(data, trainer.piece))
    model = Simulation(
        trainer.lowered.graph,
        Placement({}, {}),
        replace(setting, sites={}),
        {v.name for v in trainer.job.samples.declared},
    )
    feeds = [
        model.feed(replace(s, sites={}))
        for s in (setting, _nudged(trainer, state, setting, slopes))
    ]
    inputs = [tensor_info(name, np.float32, values.shape) for name, values in feeds[0].items()]
    session = Session(
        model.builder.finish([*trainer.job.samples.declared, *inputs], objective.outputs)
    )
    distance = replace(objective, loss="kl") if objective.labelled else objective
    moved = 0.0
    for lesson in objective.lessons(data, trainer.piece):
        before, after = (session.run(lesson.batch.feed | feed) for feed in feeds)
        moved += distance.measure(after, Lesson(lesson.batch, before)) / len(data)
    reach = _TRIAL_RATE * math.sqrt(max(slopes.loss, 0) / moved) if moved > 0 else 0.0
    share = _SHARE_WITH_LABELS if objective.labelled else _SHARE_WITHOUT
    rate = share * reach * math.sqrt(min(course.batch_size / _SAMPLES, 1))
    return min(rate, _HIGHEST_RATE) if math.isfinite(rate) else 0.0


def _nudged(trainer: FixedTrainer, state: State, setting: Setting, slopes: Slopes) -> Setting:
    """After a first step at the trial rate, unrounded."""
    weights, biases = dict(setting.weights), dict(setting.biases)
    for name in slopes.weights:
        learner = trainer.learners[name]
        layer, gradients = learner.form.layer, learner.gradients(setting, slopes).values()
        move = learner.move(state, [-_TRIAL_RATE * np.sign(gradient) for gradient in gradients])
        change = move.latent + move.gain * layer.rows(weights[name])
        weights[name] = weights[name] + layer.from_rows(change)
        if name in biases:
            biases[name] = biases[name] + (move.offset - change @ learner.scale.centre).reshape(-1)
    return Setting(weights, biases, {})
