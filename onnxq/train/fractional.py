"""Training while the bit widths move under a budget.

Each step's gradients say what each quantizer's rounding noise would cost, and the widths follow
that. With labels the weights train unrounded, and are fitted at the widths that were found: the fit
rounds them better than straight-through gradients do.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from onnxq.calibrate.samples import Samples, float_shapes
from onnxq.calibrate.sensitivity import Fisher
from onnxq.calibrate.statistics import sample_tensors
from onnxq.files import staged
from onnxq.fit import FittedModel, fit
from onnxq.fit.layers import fits_to_data
from onnxq.graph.edit import Editor
from onnxq.graph.interface import Array
from onnxq.graph.layers import find_layers
from onnxq.graph.save import save_model
from onnxq.numerics.qparams import QParams
from onnxq.numerics.ranges import search_qparams
from onnxq.numerics.weights import choose_weight_qparams
from onnxq.place import place
from onnxq.plan.budget import Allocation, Bands, allocate
from onnxq.plan.losses import TUNING as LOSS_TUNING
from onnxq.plan.within_budget import shrink_to_fit
from onnxq.spec.model import Encodings, Lowered, Placement, QuantizedModel, Quantizer, copy_graph
from onnxq.spec.plan import Choices, Plan, WeightBits, bits_per_weight
from onnxq.train import TUNING
from onnxq.train.checkpoint import State
from onnxq.train.curvature import Curvature
from onnxq.train.fake_quantization import FakeQuantGraph, FakeQuantValues
from onnxq.train.objective import TrainingBatch
from onnxq.train.qat import QatTrainer, StartingPoint, TrainableLayer, starting_point
from onnxq.train.widths import INPUT, WEIGHTS, SearchSpace, between

FRACTIONAL_KEY, _FRACTIONAL_VERSION = "onnxq.fractional", 1  # in a model's metadata
WIDTHS, _ANNEALED = "widths", "iteration"  # in a state: the searched ones, and annealing's count
_SHARES = "noise shares"  # and for each width, how much of its noise would be left
# Rounded at b bits, Gaussian weights err by about this × their mean square × 4^-b.
_GAUSSIAN_NOISE = 2.5
_LOOSE_BOUNDS = np.full((1, 1, 1), 8, np.uint8)  # bits, at a narrow width's scale


@dataclass(frozen=True)
class QParamsByWidth:
    """For each searched layer, and then for each bit width that it may get."""

    weight_scales: dict[str, dict[int, Array]]
    inputs: dict[str, dict[int, QParams]]


def qparams_by_width(base: QatTrainer, space: SearchSpace, fisher: Fisher) -> QParamsByWidth:
    job, graph, found = base.run.job, base.origin.model.lowered.graph, QParamsByWidth({}, {})
    tensors = {name: base.layers[name].layer.input.name for name in space.layers(INPUT)}
    histograms, _ = sample_tensors(graph, job.samples, tensors.values(), fisher.of)
    for name, bits in product(space.layers(WEIGHTS), space.allowed(WEIGHTS)):
        layer, widths = base.layers[name], np.full((1, 1, 1), bits, np.uint8)
        chosen = choose_weight_qparams(base.origin.state[layer.keys[0]], widths, layer.form.rules)
        found.weight_scales.setdefault(name, {})[bits] = chosen.scales
    for name, bits in product(tensors, space.allowed(INPUT)):
        spec = job.scheme.target.activations.with_bits(bits)
        qparams = search_qparams(histograms[tensors[name]], spec, job.scheme.scale_form)
        found.inputs.setdefault(name, {})[bits] = qparams
    return found


@dataclass(frozen=True)
class FractionalTrainer(QatTrainer):
    """Inputs are rounded at whole widths near their real-valued ones, and probed there.

    A state becomes a quantized model only by way of `refitted` or `at_whole_widths`.
    """

    space: SearchSpace
    by_width: QParamsByWidth
    steps: int  # of the search
    mixes: bool = False  # whether a layer's channels may differ in width

    @property
    def trust(self) -> float:
        """The weight of what the gradients say, beside what was measured without them."""
        return len(self.run.data) / (len(self.run.data) + TUNING.trusted_samples)

    @cached_property
    def inputs(self) -> dict[str, Quantizer]:
        """A quantizer of its own for each layer whose input is narrow or searched."""
        return {
            name: Quantizer((self.layers[name].layer.input,), spec)
            for name, spec in self.origin.model.lowered.input_specs.items()
            if name in self.by_width.inputs or spec.narrow
        }

    @cached_property
    def placement(self) -> Placement:
        """Only layers read a narrow quantizer, so `inputs` stands in for all of those."""
        fitted = self.origin.model.placement
        reads = {
            name: {slot: each for slot, each in operands.items() if not each.spec.narrow}
            for name, operands in fitted.reads.items()
        }
        quantized = {name: each for name, each in fitted.quantized.items() if not each.spec.narrow}
        return Placement(reads | {name: {0: own} for name, own in self.inputs.items()}, quantized)

    @cached_property
    def unrounded(self) -> dict[str, TrainableLayer]:
        """The layers that train in float. Without labels, the float weights are right already."""
        return {
            name: replace(own, qparams=replace(own.qparams, bits=_LOOSE_BOUNDS))
            for name, own in self.layers.items()
            if self.run.objective.labelled and self.run.trains.bias(name)
            if not (own.layer.shared or own.layer.nested)
        }

    @property
    def stepping(self) -> dict[str, TrainableLayer]:
        return self.layers | self.unrounded

    @cached_property
    def curvatures(self) -> dict[str, Curvature]:
        """For the layers that train, and may end with narrow weights."""
        searched = self.space.layers(WEIGHTS)
        return {
            name: Curvature.of(own.form, self.run.batch_size)
            for name, own in self.layers.items()
            if self.run.method >= 3 and self.run.trains.weights(name)
            if name in searched or own.form.bits.min() < own.form.rules.spec.storage_bits
            if fits_to_data(own.layer, self.origin.model.lowered)
        }

    def start(self, **others: Array) -> State:
        floats = {own.keys[0]: own.layer.rows() for own in self.unrounded.values()}
        state = super().start(**others, **floats, **{WIDTHS: self.space.widths_in(self.space.plan)})
        for curvature in self.curvatures.values():
            state |= curvature.start() | {_SHARES: np.ones(len(self.space.searched))}
        return state

    def step(
        self, state: State, batches: Iterable[TrainingBatch], lr_factor: float
    ) -> tuple[State, float]:
        found, noises = self.backward.run(self.values(state), batches), []
        for name, side in self.space.searched:
            if side == INPUT:
                own = self.inputs[name]
                noises.append(found.noises[own] * 4 ** found.at.quantizers[own][0].spec.bits)
            elif name in found.weights:
                squares = np.square(self.layers[name].centred(found)[0])
                noises.append(self._channel_noises(state, name, squares).sum())
            else:
                noises.append(0.0)
        state = self._adam_step(state, found, lr_factor * self.lr)
        size = self._add_to_moments(state, WIDTHS, np.sqrt(noises))[-1].astype(np.float64)
        for name in self.curvatures.keys() & found.weights.keys():
            state |= self.curvatures[name].added(state, self.layers[name].centred(found)[0])
        every = max(self.steps // TUNING.noise_share_updates, 1)
        if self.curvatures and state["count"] <= self.steps and (state["count"] - 1) % every == 0:
            state[_SHARES] = self._noise_shares(state)
        lasting, reach = size**2 * state.get(_SHARES, 1), TUNING.bits_per_search / self.steps
        widths = self.space.moved(state[WIDTHS], lasting, lr_factor * reach)
        return state | {WIDTHS: widths}, found.loss

    def _noise_shares(self, state: State) -> Array:
        """GPTQ makes up for much of the weights' rounding noise, and for none of an input's."""
        shares = {(name, WEIGHTS): own.noise_share(state) for name, own in self.curvatures.items()}
        return np.array([shares.get(searched, 1.0) for searched in self.space.searched])

    def values(self, state: State) -> FakeQuantValues:
        shared = self._grown(state, self.origin.model.encodings.activations)
        probed = tuple(self.inputs[name] for name in self.space.layers(INPUT))
        widths = dict(zip(self.space.searched, state[WIDTHS].tolist(), strict=True))
        values = FakeQuantValues({}, {}, {key: [own] for key, own in shared.items()}, {}, probed)
        for name, layer in self.layers.items():
            own = layer.reading(None)  # the input has no one scale, so the bias is real
            real = _in_float if name in self.unrounded else TrainableLayer.fake_quantized
            values.weights[name], bias = real(own, state)
            if layer.biased:
                values.biases[name] = bias
        for name, quantizer in self.inputs.items():
            bits = quantizer.spec.bits
            if (name, INPUT) in widths:
                bits = min(self.space.allowed(INPUT), key=lambda b: abs(b - widths[name, INPUT]))
            values.quantizers[quantizer] = [self.input_at(state, name, bits)]
        return values

    def _blended(self, state: State) -> FakeQuantValues:
        """Each searched quantizer between its two neighbouring widths, as in FracBits."""
        values, blends = replace(self.values(state), probed=()), self._blends(state)
        low, high = (self._fitted_values(state, end) for end in (0, 1))
        for name in self.layers:
            share = blends.get((name, WEIGHTS), (0, 0, 0.0))[-1]
            values.weights[name] = (1 - share) * low.weights[name] + share * high.weights[name]
            if name in values.biases:
                values.biases[name] = (1 - share) * low.biases[name] + share * high.biases[name]
        for name in self.space.layers(INPUT):
            own = self.inputs[name]
            lower, upper, values.shares[own] = blends[name, INPUT]
            values.quantizers[own] = [self.input_at(state, name, bits) for bits in (lower, upper)]
        return values

    def _fitted_values(self, state: State, end: int) -> FakeQuantValues:
        """With every width at its lower neighbour, for an `end` of 0, or at its upper one."""
        plan = dict(self.space.plan)
        for (name, side), widths in self._blends(state).items():
            change: dict[str, Any] = {side: widths[end]}
            plan[name] = replace(plan[name], **change)
        fitted = self.refitted(state, plan, self.run.job.samples)
        trainer = QatTrainer(self.run, starting_point(self.run, fitted, trained=True), 0)
        return trainer.values(trainer.start())

    @cached_property
    def _mixed(self) -> set[str]:
        """The layers that may have two widths. In a small one, that costs more than it saves."""
        bitops, given = self.space.budget.kind == "bitops", self.run.job.layers
        least = TUNING.least_mixed_weights if bitops else LOSS_TUNING.large_layer
        return {
            name
            for name in self.space.layers(WEIGHTS)
            if self.mixes
            if (own := self.layers[name]).layer.weight.size >= least
            and own.layer.groups == own.form.rules.tied == 1
            and own.layer.channels == given[name].channels >= TUNING.bands
        }

    def _channel_noises(self, state: State, name: str, squares: Array) -> Array:
        """Each channel's loss × 4^bits, from the squares of its weights' gradients."""
        latent, gain, _ = (state[key] for key in self.layers[name].keys)
        powers = np.vecdot(latent, latent) / latent.shape[-1] * np.exp(2 * gain[..., 0])
        return _GAUSSIAN_NOISE * (squares.sum(-1, dtype=np.float64) * powers).ravel()

    def _ranking(self, state: State, name: str) -> tuple[Array, Array]:
        """Each channel's place, from the most sensitive one on, and its share of the loss."""
        squares = state[f"square {self.layers[name].keys[0]}"]
        if name in self.bases:
            sizes = self.layers[name].sizes(state)
            squares = self.bases[name].left(state, squares, 2) / (np.square(sizes) + 1e-30)
        noises = self._channel_noises(state, name, squares)
        noises = noises if noises.any() else np.ones_like(noises)
        return np.argsort(np.argsort(-noises, kind="stable")), noises / noises.sum()

    def layer_at(self, name: str, bits: WeightBits | None) -> TrainableLayer:
        own, by_weight = self.layers[name], bits_per_weight(self.layers[name].layer, bits)
        assert by_weight is not None
        fitted = own.qparams
        widths, scales = own.layer.rows(by_weight)[..., :1], fitted.scales
        for width in np.unique(widths[widths != fitted.bits]).tolist():
            changed = (widths == width) & (fitted.bits != width)
            scales = np.where(changed, self.by_width.weight_scales[name][width], scales)
        qparams = own.form.rules.qparams(scales, widths, fitted.strides)
        return replace(own, form=replace(own.form, bits=by_weight), qparams=qparams)

    def input_at(self, state: State, name: str, bits: int) -> QParams:
        model, own = self.origin.model, self.inputs[name]
        fitted = model.encodings.activations[model.placement.reads[name][0]]
        qparams = fitted if bits == own.spec.bits else self.by_width.inputs[name][bits]
        return self._grown(state, {own: qparams})[own]

    def save(self, state: State, path: Path) -> None:
        """Write the model at its real-valued widths, in float arithmetic."""
        job, values = self.run.job, self._blended(state)
        model = FakeQuantGraph(self.origin.model.lowered.graph, self.placement, values)
        model.builder.constants |= model.feed(values)
        record = {"version": _FRACTIONAL_VERSION, "layers": self.space.by_layer(state[WIDTHS])}
        metadata = {**job.metadata, FRACTIONAL_KEY: json.dumps(record)}
        with staged(path) as draft:
            save_model(model.builder, job.original, draft, metadata)

    def rounded(self, state: State, first: Allocation) -> Choices:
        """The whole bit widths nearest to the searched ones that keep the budget."""
        rankings = {name: self._ranking(state, name) for name in self._mixed}
        bands = {n: Bands(at * TUNING.bands // len(at), own) for n, (at, own) in rankings.items()}
        losses = self.space.rounding_losses(state[WIDTHS], first.losses, self.trust)
        losses = replace(losses, bands=bands)
        weights, inputs = frozenset(self.space.layers(WEIGHTS)), frozenset(self.space.layers(INPUT))
        searched = replace(first.choices, open_weights=weights, open_inputs=inputs)
        job = replace(self.run.job, choices=searched)

        def with_searched_weights(trial: Choices) -> QuantizedModel:
            trainer = QatTrainer(self.run, self.at_whole_widths(state, trial.plan), 0)
            return trainer.model_of(trainer.start())

        allocation = Allocation(allocate(job, first.budget, losses), first.budget, losses)
        return shrink_to_fit(job, allocation, with_searched_weights)[0].choices

    def refitted(self, state: State, plan: Plan, samples: Samples) -> FittedModel:
        """A new fit, of the weights that trained in float."""
        job, lowered = self.run.job, self._lowered(plan)
        lowered = replace(lowered, graph=copy_graph(lowered.graph))
        editor, layers = Editor(lowered.graph), find_layers(lowered.graph)
        for name, own in self.unrounded.items():
            weight, bias = _in_float(own, state)
            editor.set_operand(layers[name].node, own.layer.slot, weight)
            if own.biased:
                editor.set_operand(layers[name].node, 2, bias)
        shapes = float_shapes(lowered.graph, job.example)
        placement = place(lowered.graph, lowered.input_specs, shapes, job.scheme)
        known = {name: own.at(state, self.trust) for name, own in self.curvatures.items()}
        samples = replace(samples, loss_hessians=known)
        return fit(lowered, placement, samples, job.scheme, job.thorough, shapes)

    def _lowered(self, plan: Plan) -> Lowered:
        """`plan` differs from the first only where it was searched."""
        first = self.origin.model.lowered
        bits, inputs = dict(first.weight_bits), dict(first.input_specs)
        for name in self.space.layers(WEIGHTS):
            bits[name] = self.layer_at(name, plan[name].weight_bits).form.bits
        for name in self.space.layers(INPUT):
            inputs[name] = inputs[name].with_bits(int(plan[name].input_bits or 0))
        specs = {n: spec.with_bits(int(bits[n].max())) for n, spec in first.weight_specs.items()}
        return replace(first, weight_specs=specs, weight_bits=bits, input_specs=inputs)

    def at_whole_widths(self, state: State, plan: Plan) -> StartingPoint:
        """To go on from `state`, with each weight rounded to the nearest value."""
        job, fitted, lowered = self.run.job, self.origin.model, self._lowered(plan)
        weights, input_specs = dict(fitted.encodings.layers), lowered.input_specs
        for name in self.space.layers(WEIGHTS):
            own = self.layer_at(name, plan[name].weight_bits)
            scales = own.qparams.scales.ravel()
            weights[name] = replace(weights[name], scales=scales, bits=own.form.bits)
        shapes = float_shapes(lowered.graph, job.example)
        placement = place(lowered.graph, input_specs, shapes, job.scheme)
        # Where layers come to share a quantizer, the first one's qparams hold.
        own_inputs = {
            placement.reads[name][0]: self.input_at(state, name, input_specs[name].bits)
            for name in reversed(self.inputs)
        }
        grown = self._grown(state, fitted.encodings.activations)
        shared = {_identity(quantizer): qparams for quantizer, qparams in grown.items()}
        activations = {q: shared.get(_identity(q)) or own_inputs[q] for q in placement.quantizers}
        model = QuantizedModel(lowered, placement, Encodings(activations, weights))
        parameters = {key: state[key] for key in self.origin.state}
        return StartingPoint(model, self.origin.stats, parameters)

    def _blends(self, state: State) -> dict[tuple[str, str], tuple[int, int, float]]:
        widths = zip(self.space.searched, state[WIDTHS].tolist(), strict=True)
        return {(n, side): between(width, self.space.allowed(side)) for (n, side), width in widths}


def _in_float(layer: TrainableLayer, state: State) -> tuple[Array, Array]:
    """Its weight and bias, with nothing rounded."""
    latent, gain, offset = (state[key] for key in layer.keys)
    rows = latent * np.exp(gain)
    return layer.layer.from_rows(rows), (offset - rows @ layer.stats.input_mean).reshape(-1)


def first_searcher(
    base: QatTrainer, first: Allocation, fisher: Fisher, steps: int, mixes: bool
) -> FractionalTrainer:
    """For what the user left open. Weights that do not train keep their first bit widths."""
    run = base.run
    space = SearchSpace.of(run.job, first.choices.plan, first.budget)
    searched = tuple(
        (name, side)
        for name, side in space.searched
        if run.trains.weights(name) and not (side == WEIGHTS and run.job.layers[name].shared)
    )
    space = replace(space, searched=searched)
    measure = partial(qparams_by_width, base, space, fisher)
    by_width = run.checkpoint.kept("by_width", QParamsByWidth, measure)
    return FractionalTrainer(run, base.origin, base.lr, space, by_width, steps, mixes)


def _identity(quantizer: Quantizer) -> tuple[object, ...]:
    """What stays the same when it is placed again."""
    return quantizer.spec, *(tensor.name for tensor in quantizer.tensors)


@dataclass(frozen=True)
class AnnealingTrainer:
    """Moves the bit widths evenly to whole ones, while the weights settle."""

    searcher: FractionalTrainer
    found: State
    goal: Array
    steps: int

    def start(self) -> State:
        return self.found | {_ANNEALED: np.zeros((), np.int64)}

    def step(
        self, state: State, batches: Iterable[TrainingBatch], lr_factor: float
    ) -> tuple[State, float]:
        taken = np.array(state[_ANNEALED] + 1)
        widths = self.goal + (1 - taken / self.steps) * (self.found[WIDTHS] - self.goal)
        state, loss = self.searcher.step(state | {WIDTHS: widths}, batches, lr_factor)
        return state | {WIDTHS: widths, _ANNEALED: taken}, loss
