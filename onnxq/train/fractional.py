"""Training at real-valued bit widths under a budget: FracBits (Yang and Jin 2021)."""

import json
from bisect import bisect_right
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product
from pathlib import Path

import numpy as np

from onnxq.calibrate.samples import float_shapes
from onnxq.calibrate.sensitivity import Fisher
from onnxq.calibrate.statistics import sample_tensors
from onnxq.files import staged
from onnxq.graph.interface import Array
from onnxq.graph.save import save_model
from onnxq.numerics.qparams import QParams
from onnxq.numerics.ranges import search_qparams
from onnxq.numerics.weights import choose_weight_qparams
from onnxq.place import place
from onnxq.plan.budget import Allocation, Budget, Losses, allocate
from onnxq.plan.within_budget import shrink_to_fit
from onnxq.spec.model import Encodings, Placement, QuantizedModel, Quantizer
from onnxq.spec.plan import Choices, Plan, WeightBits, bits_per_weight, mean_bits
from onnxq.train import TUNING
from onnxq.train.checkpoint import State
from onnxq.train.fake_quantization import FakeQuantGraph, FakeQuantValues
from onnxq.train.objective import TrainingBatch
from onnxq.train.qat import QatTrainer, StartingPoint, TrainableLayer

FRACTIONAL_KEY, _FRACTIONAL_VERSION = "onnxq.fractional", 1  # in a model's metadata
WIDTHS, _ANNEALED = "widths", "iteration"  # in a state: the searched ones, and annealing's count
WEIGHTS, INPUT = "weight_bits", "input_bits"  # the sides of a layer, as a plan names them
_HALVINGS = 40
_PRICE_REACH = 1e6  # how far the price is sought, to either side of the gradients' own size


def between(width: float, allowed: tuple[int, ...]) -> tuple[int, int, float]:
    """The two neighbouring allowed bit widths, and the share of the way from lower to upper."""
    above = min(bisect_right(allowed, width), len(allowed) - 1)  # the widest is an upper one
    lower, upper = allowed[above - 1], allowed[above]
    return lower, upper, (width - lower) / (upper - lower)


@dataclass(frozen=True)
class SearchSpace:
    """`widths` is always an array with a value for each of `searched`. The rest is as in `plan`."""

    searched: tuple[tuple[str, str], ...]  # each a layer and one of its sides
    plan: Plan
    budget: Budget
    lasting_share: float = 1.0  # of the loss that narrow weights cause, beside narrow inputs

    def layers(self, side: str) -> list[str]:
        return [name for name, own in self.searched if own == side]

    def allowed(self, side: str) -> tuple[int, ...]:
        return self.budget.widths if side == WEIGHTS else self.budget.input_widths

    def widths_in(self, plan: Plan) -> Array:
        return np.array([mean_bits(getattr(plan[n], side)) for n, side in self.searched], float)

    def by_layer(self, widths: Array) -> dict[str, dict[str, float]]:
        layers: dict[str, dict[str, float]] = {}
        for (name, side), width in zip(self.searched, widths.tolist(), strict=True):
            layers.setdefault(name, {})[side] = width
        return {name: layers[name] for name in self.plan if name in layers}

    def cost(self, widths: Array) -> float:
        found = self.by_layer(widths)
        costs = (self.budget.cost(name, *self._both(name, found)) for name in self.budget.counts)
        return self.budget.overhead + sum(costs)

    def bit_costs(self, widths: Array) -> Array:
        """What one more bit would cost for each, up to a common factor."""
        found, costs = self.by_layer(widths), []
        for name, side in self.searched:
            weight_bits, input_bits = self._both(name, found)
            other = input_bits if side == WEIGHTS else weight_bits
            costs.append(self.budget.counts[name] * (other if self.budget.kind == "bitops" else 1))
        return np.maximum(np.array(costs, np.float64), 1)

    def moved(self, widths: Array, mean: Array, size: Array, lr: float) -> Array:
        """One step down loss + price × cost, at the least price that keeps the budget.

        That is the step for the penalty κ × max(cost − budget, 0) with κ large enough, so κ needs
        no tuning. `mean` and `size` are the moments of the loss's gradient.
        """
        shares = np.where([side == WEIGHTS for _, side in self.searched], self.lasting_share, 1)
        mean, size = shares * mean, shares * size
        costs, free = self.bit_costs(widths), size > 0
        narrowest, widest = ([self.allowed(s)[end] for _, s in self.searched] for end in (0, -1))

        def at(price: float) -> Array:
            uphill = (mean + price * costs) / np.where(free, size + price * costs, 1)
            return np.clip(widths - lr * uphill * free, narrowest, widest)

        if not free.any() or self.cost(at(0)) <= self.budget.limit:
            return at(0)
        low, high = size.sum() / costs.sum() * np.array([1 / _PRICE_REACH, _PRICE_REACH])
        for _ in range(_HALVINGS):
            middle = np.sqrt(low * high)
            fits = self.cost(at(middle)) <= self.budget.limit
            low, high = (low, middle) if fits else (middle, high)
        return at(high)

    def rounding_losses(self, widths: Array, measured: Losses) -> Losses:
        """What the allocator needs to round the bit widths.

        Where the search has settled, one more bit gains just what it costs, and each bit divides a
        quantizer's noise by four. A blend has less noise than its bit width suggests, so many
        settle near a half. The losses that were `measured` before training decide those: the result
        is the geometric mean of the two estimates.
        """
        known, costs = {WEIGHTS: measured.weights, INPUT: measured.inputs}, self.bit_costs(widths)
        sides: dict[str, dict[str, dict[int, float]]] = {WEIGHTS: {}, INPUT: {}}
        for (name, side), width, cost in zip(self.searched, widths, costs, strict=True):
            sides[side][name] = {
                bits: np.sqrt(cost * 4 ** (width - bits) * max(known[side][name][bits], 0))
                for bits in self.allowed(side)
            }
        return replace(measured, weights=sides[WEIGHTS], inputs=sides[INPUT])

    def _both(self, name: str, found: Mapping[str, Mapping[str, float]]) -> list[float]:
        own, entry = found.get(name, {}), self.plan[name]
        return [own.get(side) or mean_bits(getattr(entry, side)) for side in (WEIGHTS, INPUT)]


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
    """Each searched quantizer is a blend of its two neighbouring bit widths.

    A state becomes a quantized model only by way of `at_whole_widths`.
    """

    space: SearchSpace
    by_width: QParamsByWidth
    steps: int  # of the search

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

    def start(self, **others: Array) -> State:
        return super().start(**others, **{WIDTHS: self.space.widths_in(self.space.plan)})

    def step(
        self, state: State, batches: Iterable[TrainingBatch], lr_factor: float
    ) -> tuple[State, float]:
        found = self.backward.run(self.values(state), batches)
        layers, gradients = {name: self.layer_at(name, None) for name in self.layers}, []
        for (name, side), (lower, upper, _) in self._blends(state).items():
            of_share = found.shares[self.inputs[name]] if side == INPUT else 0.0
            if side == WEIGHTS and name in found.weights:
                own = layers[name] = self.layer_at(name, upper)
                gap = own.layer.rows(found.at.gaps[name])
                of_share = float(np.vdot(own.centred(found)[0], gap))
            gradients.append(of_share / (upper - lower))
        state = self._adam_step(state, layers.values(), found, lr_factor * self.lr)
        _, mean, size = self._add_to_moments(state, WIDTHS, np.array(gradients))
        lr = lr_factor * max(TUNING.least_bits_per_step, TUNING.least_bits_per_search / self.steps)
        return state | {WIDTHS: self.space.moved(state[WIDTHS], mean, size, lr)}, found.loss

    def values(self, state: State) -> FakeQuantValues:
        blends = self._blends(state)
        shared = self._grown(state, self.origin.model.encodings.activations)
        values = FakeQuantValues(quantizers={key: [qparams] for key, qparams in shared.items()})
        for name, layer in self.layers.items():
            lower, upper, share = blends.get((name, WEIGHTS), (None, None, 0.0))
            weight, bias = self.layer_at(name, lower).fake_quantized(state)
            if upper:
                upper_weight, upper_bias = self.layer_at(name, upper).fake_quantized(state)
                values.gaps[name] = upper_weight - weight
                weight = weight + share * values.gaps[name]
                bias = bias + share * (upper_bias - bias)
            values.weights[name] = weight
            if layer.biased:
                values.biases[name] = bias
        for name, quantizer in self.inputs.items():
            widths = [quantizer.spec.bits]
            if (name, INPUT) in blends:
                *widths, values.shares[quantizer] = blends[name, INPUT]
            values.quantizers[quantizer] = [self.input_at(state, name, bits) for bits in widths]
        return values

    def layer_at(self, name: str, bits: WeightBits | None) -> TrainableLayer:
        """None stands for the fitted bit widths. The bias is real: the input has no one scale."""
        own = self.layers[name].reading(None)
        if (by_weight := bits_per_weight(own.layer, bits)) is None:
            return own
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
        """Write the model as it stands, in float arithmetic."""
        job, values = self.run.job, self.values(state)
        model = FakeQuantGraph(self.origin.model.lowered.graph, self.placement, values)
        model.builder.constants |= model.feed(values)
        record = {"version": _FRACTIONAL_VERSION, "layers": self.space.by_layer(state[WIDTHS])}
        metadata = {**job.metadata, FRACTIONAL_KEY: json.dumps(record)}
        with staged(path) as draft:
            save_model(model.builder, job.original, draft, metadata)

    def rounded(self, state: State, first: Allocation) -> Choices:
        """The whole bit widths nearest to the searched ones that keep the budget."""
        losses = self.space.rounding_losses(state[WIDTHS], first.losses)
        weights, inputs = frozenset(self.space.layers(WEIGHTS)), frozenset(self.space.layers(INPUT))
        searched = replace(first.choices, open_weights=weights, open_inputs=inputs)
        job = replace(self.run.job, choices=searched)

        def with_searched_weights(trial: Choices) -> QuantizedModel:
            trainer = QatTrainer(self.run, self.at_whole_widths(state, trial.plan), 0)
            return trainer.model_of(trainer.start())

        allocation = Allocation(allocate(job, first.budget, losses), first.budget, losses)
        return shrink_to_fit(job, allocation, with_searched_weights)[0].choices

    def at_whole_widths(self, state: State, plan: Plan) -> StartingPoint:
        """To go on from `state`. `plan` differs from the first only where it was searched."""
        job, fitted = self.run.job, self.origin.model
        weights, input_specs = dict(fitted.encodings.layers), dict(fitted.lowered.input_specs)
        for name in self.space.layers(WEIGHTS):
            own = self.layer_at(name, plan[name].weight_bits)
            scales = own.qparams.scales.ravel()
            weights[name] = replace(weights[name], scales=scales, bits=own.form.bits)
        for name in self.space.layers(INPUT):
            input_specs[name] = input_specs[name].with_bits(int(plan[name].input_bits or 0))
        specs = fitted.lowered.weight_specs.items()
        lowered = replace(
            fitted.lowered,
            weight_specs={n: spec.with_bits(int(weights[n].bits.max())) for n, spec in specs},
            weight_bits={name: own.bits for name, own in weights.items()},
            input_specs=input_specs,
        )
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


def first_searcher(
    base: QatTrainer, first: Allocation, lasting_share: float, fisher: Fisher, steps: int
) -> FractionalTrainer:
    """For what the user left open. Weights that do not train keep their first bit widths."""
    run, budget, layers, given = base.run, first.budget, base.run.job.layers, base.run.job.choices
    sides = {
        WEIGHTS: {n for n in given.open_weights if len(budget.widths) > 1 and not layers[n].shared},
        INPUT: given.open_inputs if len(budget.input_widths) > 1 else (),
    }
    searched = tuple((n, side) for n in layers for side in sides if n in sides[side])
    searched = tuple((n, side) for n, side in searched if run.trains.weights(n))
    space = SearchSpace(searched, first.choices.plan, budget, lasting_share)
    measure = partial(qparams_by_width, base, space, fisher)
    by_width = run.checkpoint.kept("by_width", QParamsByWidth, measure)
    return FractionalTrainer(run, base.origin, base.lr, space, by_width, steps)


def _identity(quantizer: Quantizer) -> tuple[object, ...]:
    """What stays the same when it is placed again."""
    return quantizer.spec, *(tensor.name for tensor in quantizer.tensors)


@dataclass(frozen=True)
class AnnealingTrainer:
    """Moves the bit widths evenly to whole ones, so that the weights can follow."""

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
