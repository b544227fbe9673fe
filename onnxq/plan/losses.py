"""What each width would cost in accuracy, on samples that its rounding did not see.

A change d of a layer's weights costs the mean of (g·d)², where g is the gradient of a random probe
of the outputs. Unlike a sum of squared errors, that counts errors which add up over an image.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.autodiff import Backprop
from onnxq.calibrate.outputs import watch_outputs
from onnxq.calibrate.samples import Samples
from onnxq.calibrate.sensitivity import measured_fisher
from onnxq.graph.builder import Builder
from onnxq.graph.edit import Editor, tidy
from onnxq.graph.interface import Array
from onnxq.graph.layers import Layer, find_layers
from onnxq.job import Job
from onnxq.lower import lower_and_place
from onnxq.numerics.ranges import (
    Histogram,
    batch_quota,
    rounding_errors,
    sample_values,
    search_qparams,
)
from onnxq.plan.allocator import Bands, ByWidth, Losses
from onnxq.plan.budget import Budget
from onnxq.plan.trials import Nudged, Trials, blocked_layers, fitted_and_nearest, try_widths
from onnxq.progress import track
from onnxq.spec.model import QuantizedModel
from onnxq.spec.plan import Choices
from onnxq.spec.targets import Scheme
from onnxq.verify.output_error import OutputError, worst


def input_losses(
    graph: gs.Graph,
    layers: Sequence[Layer],
    widths: Sequence[int],
    samples: Samples,
    scheme: Scheme,
) -> tuple[dict[str, Array], dict[str, str]]:
    """Losses by layer and width, and the op in the way of those with no gradient. Edits `graph`."""
    editor = Editor(graph)
    for layer in layers:  # the tensor's other readers keep 8 bits, so each gets its own gradient
        layer.node.inputs[0] = editor.add("Identity", layer.input)
    tidy(graph)
    histograms, blocked = _weighted_values(graph, [layer.input.name for layer in layers], samples)
    stuck = [layer.input for layer in layers if layer.input.name in blocked]
    gains = measured_fisher(graph, stuck, samples)
    losses = {}
    for layer in layers:
        spread = histograms[layer.input.name]
        activations = [
            search_qparams(spread, scheme.target.activations.with_bits(w), scheme.scale_form)
            for w in widths
        ]
        errors = np.concatenate([rounding_errors([qparams], spread) for qparams in activations])
        losses[layer.name] = errors * gains.get(layer.input.name, 1.0) / samples.batches
    return losses, {n.name: blocked[n.input.name] for n in layers if n.input.name in blocked}


def _weighted_values(
    graph: gs.Graph, names: list[str], samples: Samples
) -> tuple[dict[str, Histogram], dict[str, str]]:
    """A sample of each tensor's values, each weighted by its squared gradient if it has one."""
    outputs = watch_outputs(graph, samples)
    backprop = Backprop(Builder.holding(graph), samples.declared, list(outputs), names, names)
    parts: dict[str, list[Histogram]] = {name: [] for name in names}
    quota = batch_quota(samples.batches)
    for batch in track(range(samples.batches), "Weighing inputs"):
        rng = samples.rng(batch)
        probes = {name: watched.probe(batch, rng) for name, watched in outputs.items()}
        gradients, values = backprop.run(samples.feed(batch), probes)
        for name, value in values.items():
            indices, weights = sample_values(value, quota, rng)
            if name not in backprop.blocked:
                gradient = gradients[name].reshape(-1)[indices] if name in gradients else 0.0
                weights = weights * np.square(gradient, dtype=np.float64)
            drawn = value.reshape(-1)[indices]
            finite = np.isfinite(drawn) & np.isfinite(weights)
            parts[name].append(Histogram(drawn[finite], weights[finite]))
    return {
        name: Histogram.joined(part).condensed() for name, part in parts.items()
    }, backprop.blocked


_NARROWEST_TRIED = 4  # widths, and the widest too: past those, a loss follows the squared step
_LEAST_RUNS = 16  # with few batches, each gets several probes
_MEASURED_SAMPLES = 8  # each layer with no gradient costs a run on them, at each width
_MEASURED_PROBES = 8
_FALL = 0.9  # one more bit leaves at most this share of the loss, whatever chance made it show
_ROUNDING_SAMPLES, _SUSPECTS = 32, 8
_TINY, _HUGE = 1e-30, 1e30
_BANDS = 4  # a large layer's channels are ranked into this many, and may differ in width by band


def estimate_losses(
    job: Job, choices: Choices, budget: Budget, rounding: Samples | None, judging: Samples
) -> Losses:
    lowered, _ = lower_and_place(job, choices.plan)
    graph, every = lowered.graph, find_layers(lowered.graph)
    layers = [layer for name, layer in every.items() if name in choices.open_weights]
    tried = sorted({*budget.widths[:_NARROWEST_TRIED], budget.widths[-1]})
    trials = try_widths(job, lowered, layers, tried, rounding)

    by_channel, blocked = _by_gradient(graph, trials, judging)
    found = {name: losses.sum(1) for name, losses in by_channel.items()}
    stuck = [trial for trial in trials if trial.layer.name in blocked]
    measured = _by_running(graph, stuck, judging)
    for trial in (trial for trial in stuck if trial.layer.name in measured):
        # So few runs leave much to chance, so all widths share one loss per squared change.
        sizes = np.array([np.vdot(change, change) for change, _ in trial.changes()], np.float64)
        rate = np.mean(measured[trial.layer.name] / np.maximum(sizes, _TINY))
        found[trial.layer.name] = sizes * rate
    # Each reader of a shared weight saw the effect of changing it for all of them.
    found = {name: loss / len(every[name].weight_tensor.outputs) for name, loss in found.items()}
    weights = _completed(found, {n.name: n.weight.size for n in layers}, tried, budget.widths)
    if not budget.input_widths:
        return Losses(weights, {}, blocked, _bands(find_layers(job.graph), trials, by_channel))
    readers = [layer for name, layer in every.items() if name in choices.open_inputs]
    found, more = input_losses(graph, readers, budget.input_widths, judging, job.scheme)
    alike = {layer.name: 1 for layer in readers}
    inputs = _completed(found, alike, budget.input_widths, budget.input_widths)
    return Losses(weights, inputs, blocked | more)


def rounding_losses(job: Job, built: QuantizedModel, samples: Samples) -> dict[str, Array]:
    """What each layer's quantized weights cost: as they were fitted, and rounded to nearest."""
    graph, samples = built.lowered.graph.copy(), samples.first(_ROUNDING_SAMPLES)
    layers = [layer for name, layer in find_layers(graph).items() if name in built.encodings.layers]
    trials = [fitted_and_nearest(job, built, layer) for layer in layers]
    by_channel, blocked = _by_gradient(graph, trials, samples)
    found = {name: losses.sum(1) for name, losses in by_channel.items()}
    found |= _by_running(graph, [t for t in trials if t.layer.name in blocked], samples)
    found = {n.name: np.nan_to_num(found.get(n.name, np.zeros(2)), posinf=_HUGE) for n in layers}
    # A gradient misses what is not linear, and what falls on one channel. So the likeliest are run.
    suspects = sorted(trials, key=lambda trial: -found[trial.layer.name].min())[:_SUSPECTS]
    outputs = watch_outputs(graph, samples)
    model = Nudged(graph, samples, [tensor for trial in suspects for tensor in _constants(trial)])
    for trial in track(suspects if outputs else (), "Measuring each layer's error"):
        losses = found[trial.layer.name]
        changes = list(_whole_changes(trial))[losses.argmin()]
        errors = {name: OutputError(name, watched.spec) for name, watched in outputs.items()}
        for batch in range(samples.batches):
            for name, moved in model.moved(batch, changes).items():
                errors[name].add(expected := outputs[name].values[batch], expected + moved)
        harm = worst([part for error in errors.values() for part in error.parts()]).error
        found[trial.layer.name] = np.maximum(losses, min(harm, _HUGE))
    return found


def _by_gradient(
    graph: gs.Graph, trials: Sequence[Trials], samples: Samples
) -> tuple[dict[str, Array], dict[str, str]]:
    """[widths, tried channels] by layer. Channels round independently, so their losses add up."""
    editor = Editor(graph)
    for trial in trials:  # a bias of its own, to take a gradient at
        if trial.rounded[0].shift is not None:
            editor.set_operand(trial.layer.node, 2, trial.layer.bias)
    outputs = watch_outputs(graph, samples)
    wrt = sorted({tensor.name for trial in trials for tensor in _constants(trial)})
    backprop = Backprop(Builder.holding(graph), samples.declared, list(outputs), wrt)
    totals: dict[str, Array] = {}
    runs = samples.batches * -(-_LEAST_RUNS // samples.batches)
    for run in track(range(runs if outputs and trials else 0), "Weighing widths"):
        batch, rng = run * samples.batches // runs, samples.rng(run)
        probes = {name: watched.probe(batch, rng) for name, watched in outputs.items()}
        gradients, _ = backprop.run(samples.feed(batch), probes)
        for trial in trials:
            own = [gradients.get(tensor.name) for tensor in _constants(trial)]
            if own[0] is not None:
                losses = np.square(list(_effects(trial, own[0], own[-1])), dtype=np.float64)
                name = trial.layer.name
                totals[name] = totals.get(name, 0) + losses * trial.scale / runs
    return totals, blocked_layers((trial.layer for trial in trials), backprop.blocked)


def _effects(trial: Trials, weight: Array, bias: Array | None) -> Iterator[Array]:
    """g·d of each tried channel, width by width, from the gradients at the weight and the bias."""
    rows = trial.layer.rows(weight)[:, trial.tried]
    for change, shift in trial.changes():
        effect = np.vecdot(rows, change)
        if shift is not None and bias is not None:
            effect += bias.reshape(len(rows), -1)[:, trial.tried] * shift[..., 0]
        yield effect.reshape(-1)


def _by_running(graph: gs.Graph, trials: Sequence[Trials], samples: Samples) -> dict[str, Array]:
    """The same measure for whole layers, from the outputs' real change."""
    samples = samples.first(_MEASURED_SAMPLES)
    if not trials or not (outputs := watch_outputs(graph, samples)):
        return {}
    model = Nudged(graph, samples, [tensor for trial in trials for tensor in _constants(trial)])

    def loss(changes: Mapping[str, Array]) -> float:
        total = 0.0
        for batch in range(samples.batches):
            rng = samples.rng(batch)
            for name, moved in model.moved(batch, changes).items():
                for _ in range(_MEASURED_PROBES):  # a probe's rows are independent
                    effects = np.atleast_1d(outputs[name].probe(batch, rng) * moved).sum(-1)
                    total += float(np.sum(effects**2))
        return total / samples.batches / _MEASURED_PROBES

    return {
        trial.layer.name: trial.scale * np.array(list(map(loss, _whole_changes(trial))))
        for trial in track(trials, "Measuring each layer's error")
    }


def _whole_changes(trial: Trials) -> Iterator[dict[str, Array]]:
    """By constant, with zeros in the channels that were not tried."""
    layer, names = trial.layer, [tensor.name for tensor in _constants(trial)]
    for change, shift in trial.changes():
        rows = np.zeros_like(layer.rows())
        bias = np.zeros_like(rows[..., :1])
        rows[:, trial.tried], bias[:, trial.tried] = change, 0 if shift is None else shift
        yield dict(zip(names, (layer.from_rows(rows), bias.reshape(-1)), strict=False))


def _constants(trial: Trials) -> list[gs.Tensor]:
    """The weight, and the bias where the trials move it."""
    bias = [] if trial.rounded[0].shift is None else [trial.layer.node.inputs[2]]
    return [trial.layer.weight_tensor, *bias]


def _bands(
    original: Mapping[str, Layer], trials: Sequence[Trials], by_channel: Mapping[str, Array]
) -> dict[str, Bands]:
    """Other samples ranked the channels, so a ranking that was only chance shows no gain here."""
    found = {}
    for trial in trials:
        name, ranking = trial.layer.name, trial.ranking
        if ranking is None or len(ranking) != original[name].channels or name not in by_channel:
            continue
        totals = by_channel[name].sum(1, keepdims=True)
        if len(trial.tried) >= _BANDS and totals.all() and np.isfinite(totals).all():
            shares = (by_channel[name] / totals).mean(0)
            means = np.array([part.mean() for part in np.array_split(shares, _BANDS)])
            band = np.argsort(ranking) * _BANDS // len(ranking)
            found[name] = Bands(band, means[band] / means[band].sum())
    return found


def _completed(
    found: Mapping[str, Array],
    sizes: Mapping[str, int],
    tried: Sequence[int],
    widths: Sequence[int],
) -> dict[str, ByWidth]:
    """A loss at every width, which falls as the width rises.

    A layer that the samples never exercised, as in a branch not taken, counts as an average one.
    """
    seen = {name: loss for name, loss in found.items() if np.isfinite(loss).all() and loss.any()}
    typical = 4.0 ** -np.array(tried)
    if seen:
        typical = np.sum(list(seen.values()), axis=0) / sum(sizes[name] for name in seen)
    tables: dict[str, ByWidth] = {}
    falling = _FALL ** np.array(widths)
    below = np.searchsorted(tried, widths, side="right") - 1
    finer = ((np.exp2(tried)[below] - 1) / (np.exp2(widths) - 1)) ** 2
    for name, size in sizes.items():
        loss = seen.get(name, typical * size)[below] * finer
        loss += 1e-12 * loss.max()
        loss = np.maximum.accumulate((loss / falling)[::-1])[::-1] * falling
        tables[name] = dict(zip(widths, loss.tolist(), strict=True))
    return tables
