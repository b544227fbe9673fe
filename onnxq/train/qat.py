"""Training at fixed bit widths, in float arithmetic."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from onnxq.fit.layers import LayerForm
from onnxq.graph.builder import tensor_info
from onnxq.graph.interface import Array
from onnxq.graph.layers import find_layers
from onnxq.job import Job
from onnxq.numerics.qparams import QParams, ScaleForm
from onnxq.numerics.weights import WeightQParams
from onnxq.runtime.session import Session
from onnxq.spec.model import Encodings, Lowered, Placement, QuantizedModel, Quantizer
from onnxq.train.checkpoint import State
from onnxq.train.fake_quantization import (
    BackwardPass,
    Blend,
    FakeQuantGraph,
    FakeQuantValues,
    LossGradients,
)
from onnxq.train.loop import TrainingRun
from onnxq.train.objective import Objective, TrainingBatch
from onnxq.train.parameters import (
    RANGES,
    Learner,
    Rates,
    Scale,
    grown,
    lattice_of,
    learn,
    measure_scales,
    real_bias,
    with_moments,
)
from onnxq.train.stored import StoredModel


def roomy_grids(
    start: QuantizedModel, objective: Objective, form: ScaleForm
) -> dict[Quantizer, QParams]:
    """The fitted grids, with that of the logits wide enough for a confident answer.

    A head that knows little of the labels has small logits. They outgrow their grid faster than it
    can learn, and then tie at its ends.
    """
    activations, placement = dict(start.encodings.activations), start.placement
    quantizer, finest = placement.quantized.get(objective.outputs[0]), objective.finest_logit_step
    # A layer's bias counts in steps of its input, so that grid must stay.
    read = {placement.reads[name][0] for name in start.lowered.input_specs}
    if quantizer and quantizer not in read and activations[quantizer].scale < finest:
        activations[quantizer] = replace(activations[quantizer], scale=float(form.snap(finest)))
    return activations


# The fit chose its codes to imitate the float model, so a few noisy steps must not undo them.
_IMITATING_LEEWAY = 0.5


@dataclass(frozen=True)
class Footing:
    """What a trainer's states count from."""

    model: StoredModel
    scales: Mapping[str, Scale]

    @classmethod
    def of(cls, job: Job, start: QuantizedModel, objective: Objective) -> "Footing":
        encodings = replace(
            start.encodings, activations=roomy_grids(start, objective, job.scheme.scale_form)
        )
        model = QuantizedModel(start.lowered, start.placement, encodings)
        return cls(model, measure_scales(start.lowered, job.samples))


@dataclass(frozen=True)
class QatTrainer:
    job: Job
    objective: Objective
    rates: Rates
    lowered: Lowered
    placement: Placement
    learners: Mapping[str, Learner]
    # What the state's gains and ranges are factors of.
    lattices: Mapping[str, WeightQParams]
    activations: Mapping[Quantizer, QParams]
    first: State  # of the layers

    @classmethod
    def of(
        cls, job: Job, start: QuantizedModel, objective: Objective, rates: Rates
    ) -> "QatTrainer":
        """A trainer whose first state is the model `start`."""
        return cls.on(job, Footing.of(job, start, objective), objective, rates)

    @classmethod
    def on(cls, job: Job, footing: Footing, objective: Objective, rates: Rates) -> "QatTrainer":
        start, scales = footing.model, footing.scales
        lowered, placement, encodings = start.lowered, start.placement, start.encodings
        layers, activations = find_layers(lowered.graph), encodings.activations
        learners, lattices = {}, {}
        first: dict[str, Array] = {}
        for name, fitted in encodings.layers.items():
            qparams = encodings.input_qparams(placement, name)
            form = LayerForm.of(
                layers[name], lowered, job.scheme, qparams.scale if qparams else None
            )
            learners[name] = Learner.of(form, fitted, scales.get(name))
            lattices[name] = lattice_of(form, fitted)
            first |= learners[name].start(1.0 if objective.labelled else _IMITATING_LEEWAY)
        return cls(
            job, objective, rates, lowered, placement, learners, lattices, activations, first
        )

    @property
    def footing(self) -> Footing:
        """A trainer on it reads every state as this one does, but may begin with another."""
        layers = {
            name: replace(
                each.fitted, scales=self.lattices[name].scales.ravel(), bits=each.form.bits
            )
            for name, each in self.learners.items()
        }
        model = QuantizedModel(
            self.lowered, self.placement, Encodings(dict(self.activations), layers)
        )
        return Footing(model, {name: each.scale for name, each in self.learners.items()})

    @property
    def piece(self) -> int:
        return max(self.job.samples.counts)

    @cached_property
    def finder(self) -> BackwardPass:
        like = self.setting(self.start())
        graph, samples = self.lowered.graph, self.job.samples
        return BackwardPass(graph, self.placement, like, self.objective, samples)

    @property
    def lr(self) -> float:
        assert self.rates.lr is not None, "with_rate chooses one"
        return self.rates.lr

    @property
    def can_learn(self) -> bool:
        """Whether a gradient has reached any quantized weight."""
        return len(self.learners) > len(self.finder.blocked)

    def notes(self) -> list[str]:
        if not (blocked := self.finder.blocked):
            return []
        return [
            f"{len(blocked)} of {len(self.learners)} layers keep their fitted weights, since no "
            f"gradient passes {', '.join(sorted(set(blocked.values())))}."
        ]

    def start(self) -> State:
        return with_moments(self.first | {RANGES: np.zeros(len(self.activations), np.float32)})

    def step(
        self, state: State, batches: Iterable[TrainingBatch], lr_factor: float
    ) -> tuple[State, float]:
        setting = self.setting(state)
        slopes = self.finder.find(setting, batches)
        layers = [(learner, self.lattices[name]) for name, learner in self.learners.items()]
        lr = lr_factor * self.lr
        return learn(
            state, layers, [*self.activations], setting, slopes, self.rates, lr, {}
        ), slopes.loss

    def quantization(self, state: State) -> QuantizedModel:
        steps, ranges = self.job.scheme.scale_form, state[RANGES].tolist()
        activations = zip(self.activations.items(), ranges, strict=True)
        encodings = Encodings(
            {quantizer: grown(qparams, by, steps) for (quantizer, qparams), by in activations}, {}
        )
        for name, learner in self.learners.items():
            qparams = encodings.input_qparams(self.placement, name)
            form = replace(learner.form, input_scale=qparams.scale if qparams else None)
            encodings.layers[name] = learner.codes(state, form, self.lattices[name])
        return QuantizedModel(self.lowered, self.placement, encodings)

    def first_model(self) -> QuantizedModel:
        return self.quantization(self.start())

    def setting(self, state: State) -> FakeQuantValues:
        """The real values of the very codes that would be written."""
        encodings = self.quantization(state).encodings
        weights, biases = {}, {}
        for name, encoded in encodings.layers.items():
            weights[name] = encoded.weight(self.learners[name].form.layer)
            qparams = encodings.input_qparams(self.placement, name)
            if self.learners[name].fitted.bias is not None:
                biases[name] = real_bias(encoded, qparams.scale if qparams else None)
        return FakeQuantValues(
            weights, biases, {quantizer: Blend(g) for quantizer, g in encodings.activations.items()}
        )


_SAMPLES = 64
_TRIAL_RATE = 1e-4  # small enough that the outputs move in proportion
# Most of the distance to the float outputs is rounding noise, which no step removes.
_SHARE_WITH_LABELS, _SHARE_WITHOUT = 0.6, 0.35
_HIGHEST_RATE = 0.02


def with_rate(trainer: QatTrainer, course: TrainingRun) -> QatTrainer:
    """The trainer, with a learning rate if the user gave none."""
    if trainer.rates.lr is not None:
        return trainer
    return replace(trainer, rates=replace(trainer.rates, lr=_choose_rate(trainer, course)))


def _choose_rate(trainer: QatTrainer, course: TrainingRun) -> float:
    """A share of the rate at which a step moves the outputs as far as their targets are."""
    state, objective = trainer.start(), course.objective
    data = course.data.take(_SAMPLES)
    setting = trainer.setting(state)
    slopes = trainer.finder.find(setting, objective.batches(data, trainer.piece))
    model = FakeQuantGraph(
        trainer.lowered.graph,
        Placement({}, {}),
        replace(setting, quantizers={}),
        {v.name for v in trainer.job.samples.declared},
    )
    feeds = [
        model.feed(replace(s, quantizers={}))
        for s in (setting, _nudged(trainer, state, setting, slopes))
    ]
    inputs = [tensor_info(name, np.float32, values.shape) for name, values in feeds[0].items()]
    session = Session(
        model.builder.finish([*trainer.job.samples.declared, *inputs], objective.outputs)
    )
    distance = replace(objective, loss="kl") if objective.labelled else objective
    moved = 0.0
    for batch in objective.batches(data, trainer.piece):
        before, after = (session.run(batch.feed | feed) for feed in feeds)
        moved += distance.measure(after, replace(batch, expected=before)) / len(data)
    reach = _TRIAL_RATE * math.sqrt(max(slopes.loss, 0) / moved) if moved > 0 else 0.0
    share = _SHARE_WITH_LABELS if objective.labelled else _SHARE_WITHOUT
    rate = share * reach * math.sqrt(min(course.batch_size / _SAMPLES, 1))
    return min(rate, _HIGHEST_RATE) if math.isfinite(rate) else 0.0


def _nudged(
    trainer: QatTrainer, state: State, setting: FakeQuantValues, slopes: LossGradients
) -> FakeQuantValues:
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
    return FakeQuantValues(weights, biases, {})
