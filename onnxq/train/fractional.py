"""Training at real-valued widths (FracBits, Yang and Jin 2021), and going on at whole ones."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from onnxq.calibrate.samples import float_shapes
from onnxq.fit.layers import LayerForm
from onnxq.graph.builder import Builder
from onnxq.graph.interface import Array
from onnxq.numerics.qparams import QParams
from onnxq.numerics.weights import WeightQParams
from onnxq.place.quantizers import place
from onnxq.spec.model import Quantizer
from onnxq.spec.plan import Plan
from onnxq.train.checkpoint import State
from onnxq.train.fake_quantization import (
    BackwardPass,
    Blend,
    FakeQuantGraph,
    FakeQuantValues,
    LossGradients,
)
from onnxq.train.ladders import Ladders
from onnxq.train.objective import TrainingBatch
from onnxq.train.parameters import RANGES, grown, learn, moments, real_bias, with_moments
from onnxq.train.qat import QatTrainer
from onnxq.train.widths import Between, SearchedWidth, SearchSpace, between

WIDTHS = "widths"  # in a state
# A blend has finer levels than either of its widths. Weights that lean on those must learn again at
# whole widths, so a short run moves its widths only as far as it takes to decide the close calls.
_SLOWEST_RATE, _LEAST_TRAVEL = 0.003, 0.4  # bits in a step, and in the whole search


@dataclass(frozen=True)
class FractionalTrainer:
    ladders: Ladders
    dials: SearchSpace
    steps: int  # of the search

    @property
    def piece(self) -> int:
        return self.ladders.base.piece

    @cached_property
    def quantizers(self) -> list[Quantizer]:
        return self.ladders.placement.quantizers

    @cached_property
    def finder(self) -> BackwardPass:
        base, like = self.ladders.base, self.setting(self.start())[0]
        graph, samples = base.lowered.graph, base.job.samples
        return BackwardPass(graph, self.ladders.placement, like, base.objective, samples)

    def start(self) -> State:
        own = {RANGES: np.zeros(len(self.quantizers), np.float32), WIDTHS: self.dials.start()}
        return with_moments(self.ladders.base.first | own)

    def step(
        self, state: State, batches: Iterable[TrainingBatch], lr_factor: float
    ) -> tuple[State, float]:
        base, (setting, gaps) = self.ladders.base, self.setting(state)
        slopes, blends = self.finder.find(setting, batches), self._blends(state)
        gradient = [
            self._share_slope(d, slopes, gaps) / (b.upper - b.lower) for d, b in blends.items()
        ]
        widest = {dial.layer: b.upper for dial, b in blends.items() if dial.side == "weight_bits"}
        layers = [
            (each, self.ladders.weights(n, widest.get(n))[1]) for n, each in base.learners.items()
        ]
        others = {WIDTHS: np.array(gradient)}
        state = learn(
            state, layers, self.quantizers, setting, slopes, base.rates, lr_factor * base.lr, others
        )
        mean, size = moments(state, WIDTHS, base.rates.momentum)
        rate = lr_factor * max(_SLOWEST_RATE, _LEAST_TRAVEL / self.steps)
        state[WIDTHS] = self.dials.moved(state[WIDTHS], mean, size, rate)
        return state, slopes.loss

    def setting(self, state: State) -> tuple[FakeQuantValues, dict[str, Array]]:
        """And for each searched layer, its weights at the upper width less those at the lower."""
        blends, weights, biases, gaps = self._blends(state), {}, {}, {}
        for name in self.ladders.base.learners:
            blend = blends.get(SearchedWidth(name, "weight_bits"))
            weight, bias = self._layer_at(state, name, blend.lower if blend else None)
            if blend:
                upper_weight, upper_bias = self._layer_at(state, name, blend.upper)
                gaps[name] = upper_weight - weight
                weight = weight + blend.share * gaps[name]
                bias = bias + blend.share * (upper_bias - bias)
            weights[name] = weight
            if self.ladders.base.learners[name].fitted.bias is not None:
                biases[name] = bias
        quantizers = {
            quantizer: Blend(qparams) for quantizer, qparams in self._shared_grids(state).items()
        }
        for name, quantizer in self.ladders.inputs.items():
            if blend := blends.get(SearchedWidth(name, "input_bits")):
                lower, upper = (self._input_at(state, name, bits) for bits in blend[:2])
                quantizers[quantizer] = Blend(lower, upper, blend.share)
            else:
                quantizers[quantizer] = Blend(self._input_at(state, name, quantizer.spec.bits))
        return FakeQuantValues(weights, biases, quantizers), gaps

    def as_it_stands(self, state: State) -> Builder:
        """The model at fractional widths, in float arithmetic."""
        setting, _ = self.setting(state)
        model = FakeQuantGraph(self.ladders.base.lowered.graph, self.ladders.placement, setting)
        model.builder.constants |= model.feed(setting)
        return model.builder

    def at_whole_widths(self, state: State, plan: Plan) -> QatTrainer:
        """A trainer that goes on from `state`. `plan` differs from the first only at the dials."""
        base, job = self.ladders.base, self.ladders.base.job
        whole = {dial: getattr(plan[dial.layer], dial.side) for dial in self.dials.dials}
        chosen = {
            n: self.ladders.weights(n, whole.get(SearchedWidth(n, "weight_bits")))
            for n in base.learners
        }
        lowered = replace(
            base.lowered,
            weight_bits={name: form.bits for name, (form, _) in chosen.items()},
            weight_specs={
                name: form.rules.spec.with_bits(int(form.bits.max()))
                for name, (form, _) in chosen.items()
            },
            input_specs={
                name: spec.with_bits(whole.get(SearchedWidth(name, "input_bits"), spec.bits))
                for name, spec in base.lowered.input_specs.items()
            },
        )
        shapes = float_shapes(lowered.graph, job.example)
        placement = place(lowered.graph, lowered.input_specs, shapes, job.scheme)
        activations = {
            placement.reads[name][0]: self._input_at(state, name, lowered.input_specs[name].bits)
            for name in reversed(list(self.ladders.inputs))
        }
        shared = {
            _names(quantizer): qparams for quantizer, qparams in self._shared_grids(state).items()
        }
        wide = (
            quantizer
            for quantizer in placement.quantizers
            if not quantizer.spec.narrow and _names(quantizer) in shared
        )
        activations |= {quantizer: shared[_names(quantizer)] for quantizer in wide}
        learners, lattices = {}, dict[str, WeightQParams]()
        for name, (old, lattice) in chosen.items():
            form = LayerForm.of(
                old.layer, lowered, job.scheme, base.learners[name].form.input_scale
            )
            learners[name] = replace(base.learners[name], form=form)
            lattices[name] = form.rules.qparams(lattice.scales, lattice.bits, lattice.strides)
        return replace(
            base,
            lowered=lowered,
            placement=placement,
            learners=learners,
            lattices=lattices,
            activations={quantizer: activations[quantizer] for quantizer in placement.quantizers},
            first={key: state[key] for key in base.first},
        )

    def _blends(self, state: State) -> dict[SearchedWidth, Between]:
        named = self.dials.named(state[WIDTHS])
        return {dial: between(width, self.dials.allowed(dial)) for dial, width in named.items()}

    def _layer_at(self, state: State, name: str, bits: int | None) -> tuple[Array, Array]:
        encoded = self.ladders.base.learners[name].codes(state, *self.ladders.weights(name, bits))
        layer = self.ladders.base.learners[name].form.layer
        return encoded.weight(layer), real_bias(encoded, None)

    def _input_at(self, state: State, name: str, bits: int) -> QParams:
        growth = float(state[RANGES][self.quantizers.index(self.ladders.inputs[name])])
        return grown(
            self.ladders.qparams(name, bits), growth, self.ladders.base.job.scheme.scale_form
        )

    def _shared_grids(self, state: State) -> dict[Quantizer, QParams]:
        base, growths = self.ladders.base, zip(self.quantizers, state[RANGES].tolist(), strict=True)
        steps = base.job.scheme.scale_form
        return {
            s: grown(base.activations[s], by, steps) for s, by in growths if s in base.activations
        }

    def _share_slope(
        self, dial: SearchedWidth, slopes: LossGradients, gaps: dict[str, Array]
    ) -> float:
        if dial.side == "input_bits":
            return slopes.shares.get(self.ladders.inputs[dial.layer], 0.0)
        if dial.layer not in slopes.weights:
            return 0.0
        learner = self.ladders.base.learners[dial.layer]
        return float(np.vdot(learner.centred(slopes)[0], learner.form.layer.rows(gaps[dial.layer])))


def _names(quantizer: Quantizer) -> tuple[str, ...]:
    return tuple(tensor.name for tensor in quantizer.tensors)


_TAKEN = "glided"  # in a state: the steps so far


@dataclass(frozen=True)
class AnnealingTrainer:
    """A blend has finer levels than either of its widths. Taken away at once, they are missed."""

    searcher: FractionalTrainer
    found: State
    goal: Array
    steps: int

    @property
    def piece(self) -> int:
        return self.searcher.piece

    def start(self) -> State:
        return self.found | {_TAKEN: np.zeros((), np.int64)}

    def step(
        self, state: State, batches: Iterable[TrainingBatch], lr_factor: float
    ) -> tuple[State, float]:
        taken = np.array(state[_TAKEN] + 1)
        widths = self.goal + (1 - taken / self.steps) * (self.found[WIDTHS] - self.goal)
        state, loss = self.searcher.step(state | {WIDTHS: widths}, batches, lr_factor)
        return state | {WIDTHS: widths, _TAKEN: taken}, loss
