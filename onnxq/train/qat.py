"""Quantization-aware training at fixed bit widths, in float arithmetic."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from onnxq.fit.layers import LayerForm
from onnxq.graph.layers import find_layers
from onnxq.runtime.session import Session
from onnxq.spec.model import Encodings, Placement, QuantizedModel
from onnxq.spec.targets import Scheme
from onnxq.train import TUNING
from onnxq.train.checkpoint import State
from onnxq.train.fake_quantization import (
    BackwardPass,
    Blend,
    FakeQuantGraph,
    FakeQuantValues,
    LossGradients,
)
from onnxq.train.loop import TrainingRun
from onnxq.train.objective import TrainingBatch
from onnxq.train.parameters import (
    RANGES,
    LayerStats,
    TrainableLayer,
    adam_step,
    grown,
    measure_stats,
    with_moments,
)
from onnxq.train.stored import StoredModel

_TRIAL_LR = 1e-4  # small enough that the outputs move in proportion


@dataclass(frozen=True)
class StartingPoint:
    """All that a trainer needs to begin, and to read its later states."""

    model: StoredModel  # learned gains and ranges are factors of its scales
    stats: Mapping[str, LayerStats]
    state: State

    def layers(self, scheme: Scheme) -> dict[str, TrainableLayer]:
        model, trainable = self.model, {}
        layers = find_layers(model.lowered.graph)
        for name, fitted in model.encodings.layers.items():
            form = LayerForm.of(layers[name], model.lowered, scheme, _input_scale(model, name))
            trainable[name] = TrainableLayer.of(form, fitted, self.stats.get(name))
        return trainable


def _input_scale(model: QuantizedModel, layer: str) -> float | None:
    qparams = model.encodings.input_qparams(model.placement, layer)
    return qparams.scale if qparams else None


def starting_point(run: TrainingRun, fitted: QuantizedModel) -> StartingPoint:
    """Its state gives the fitted model."""
    model = _with_room_for_logits(run, fitted)
    start = StartingPoint(model, measure_stats(model.lowered, run.job.samples), {})
    leeway = 1.0 if run.objective.labelled else TUNING.distilling_leeway
    for name, layer in start.layers(run.job.scheme).items():
        start.state.update(layer.start(model.encodings.layers[name], leeway))
    return start


def _with_room_for_logits(run: TrainingRun, model: QuantizedModel) -> QuantizedModel:
    """Widen the range of the logits, so that it holds a confident answer.

    A head that knows little of the labels has small logits. They outgrow their range faster than
    it can learn, and then tie at its ends.
    """
    activations, placement = dict(model.encodings.activations), model.placement
    logits, finest = placement.quantized.get(run.objective.outputs[0]), run.objective.logit_scale
    # A layer's bias counts in the scale of its input, so that scale must stay.
    read = {placement.reads[name][0] for name in model.lowered.input_specs}
    if logits and logits not in read and activations[logits].scale < finest:
        scale = float(run.job.scheme.scale_form.snap(finest))
        activations[logits] = replace(activations[logits], scale=scale)
    return QuantizedModel(model.lowered, placement, Encodings(activations, model.encodings.layers))


@dataclass(frozen=True)
class QatTrainer:
    run: TrainingRun
    origin: StartingPoint
    lr: float

    @cached_property
    def layers(self) -> dict[str, TrainableLayer]:
        return self.origin.layers(self.run.job.scheme)

    @cached_property
    def backward(self) -> BackwardPass:
        model, like = self.origin.model, self.values(self.start())
        return BackwardPass(self.run, model.lowered.graph, model.placement, like)

    def start(self) -> State:
        ranges = np.zeros(len(self.origin.model.encodings.activations), np.float32)
        return with_moments(self.origin.state | {RANGES: ranges})

    def step(
        self, state: State, batches: Iterable[TrainingBatch], lr_factor: float
    ) -> tuple[State, float]:
        found = self.backward.run(self.values(state), batches)
        ranges = {RANGES: found.of_ranges(self.origin.model.encodings.activations)}
        lr, options = lr_factor * self.lr, self.run.options
        return adam_step(state, self.layers.values(), found, ranges, lr, options), found.loss

    def model_of(self, state: State) -> QuantizedModel:
        model, layers = self._at_learned_ranges(state)
        model.encodings.layers.update({name: own.quantized(state) for name, own in layers.items()})
        return model

    def values(self, state: State) -> FakeQuantValues:
        """Exactly those of the model that would be written."""
        model, layers = self._at_learned_ranges(state)
        real = {name: layer.fake_quantized(state) for name, layer in layers.items()}
        return FakeQuantValues(
            {name: weight for name, (weight, _) in real.items()},
            {name: bias for name, (_, bias) in real.items() if layers[name].biased},
            {key: Blend(qparams) for key, qparams in model.encodings.activations.items()},
        )

    def _at_learned_ranges(self, state: State) -> tuple[QuantizedModel, dict[str, TrainableLayer]]:
        """The model without its weights, and the layers with their biases on its new scales."""
        fitted, form = self.origin.model, self.run.job.scheme.scale_form
        ranges = zip(fitted.encodings.activations.items(), state[RANGES].tolist(), strict=True)
        activations = {quantizer: grown(qparams, by, form) for (quantizer, qparams), by in ranges}
        model = replace(fitted, encodings=Encodings(activations, {}))
        return model, {n: own.reading(_input_scale(model, n)) for n, own in self.layers.items()}


def first_trainer(run: TrainingRun, fitted: QuantizedModel) -> QatTrainer:
    origin = run.checkpoint.kept("origin", StartingPoint, lambda: starting_point(run, fitted))
    lr = run.checkpoint.kept("lr", float, lambda: run.options.lr or measure_lr(run, origin))
    return QatTrainer(run, origin, lr)


def measure_lr(run: TrainingRun, origin: StartingPoint) -> float:
    """A share of the rate at which a step moves the outputs as far as their targets are."""
    trainer, objective = QatTrainer(run, origin, _TRIAL_LR), run.objective
    data, declared = run.data.take(TUNING.lr_samples), run.job.samples.declared
    found = trainer.backward.run(trainer.values(trainer.start()), objective.batches(data))
    before, after = replace(found.at, quantizers={}), _after_trial_step(trainer, found)
    graph = FakeQuantGraph(origin.model.lowered.graph, Placement({}, {}), before, declared)
    session = Session(graph.builder.finish(graph.inputs, objective.outputs))
    distance = replace(objective, loss="kl") if objective.labelled else objective
    moved = 0.0
    for batch in objective.batches(data):
        first, second = (session.run(batch.feed | graph.feed(v)) for v in (before, after))
        moved += distance.measure(second, replace(batch, expected=first)) / len(data)
    reach = _TRIAL_LR * math.sqrt(max(found.loss, 0) / moved) if moved > 0 else 0.0
    share = TUNING.lr_share_with_labels if objective.labelled else TUNING.lr_share_without_labels
    lr = share * reach * math.sqrt(min(run.batch_size / TUNING.lr_samples, 1))
    return min(lr, TUNING.highest_lr) if math.isfinite(lr) else 0.0


def _after_trial_step(trainer: QatTrainer, found: LossGradients) -> FakeQuantValues:
    """Adam's first step follows the gradients' signs. Nothing is rounded."""
    weights, biases = dict(found.at.weights), dict(found.at.biases)
    for name in found.weights:
        own = trainer.layers[name]
        updates = [-trainer.lr * np.sign(gradient) for gradient in own.gradients(found).values()]
        latent, gain, offset = own.changes(trainer.origin.state, updates)
        change = latent + gain * own.layer.rows(weights[name])
        weights[name] = weights[name] + own.layer.from_rows(change)
        if name in biases:
            biases[name] = biases[name] + (offset - change @ own.stats.input_mean).reshape(-1)
    return FakeQuantValues(weights, biases, {})
