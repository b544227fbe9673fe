"""What each bit width would cost in accuracy, on samples that its rounding did not see.

Each layer is really rounded at several widths, with the rest of the model in float. The change is
then weighed by gradients. Unlike a sum of squared errors, that counts errors which add up over an
image.
"""

from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.calibrate.bodies import sampled_scopes
from onnxq.calibrate.outputs import watch_outputs
from onnxq.calibrate.patches import gather_samples
from onnxq.calibrate.probed import Tensors
from onnxq.calibrate.samples import Samples
from onnxq.calibrate.sensitivity import (
    MEASURING,
    LayerTrials,
    Nudged,
    Trial,
    gradient_fisher,
    sensitive_histograms,
    trial_losses,
)
from onnxq.calibrate.stream import Stream
from onnxq.calibrate.tuning import TUNING as CALIBRATION
from onnxq.data import Dataset
from onnxq.fit.layers import LayerForm, fit_layer, fits_to_data
from onnxq.graph.edit import Editor, tidy
from onnxq.graph.interface import Array
from onnxq.graph.layers import Layer, find_layers
from onnxq.job import Job
from onnxq.lower import lower
from onnxq.lower.mirror import is_better_mirrored, may_mirror
from onnxq.numerics.layer_fit import LayerSamples, fit_rows
from onnxq.numerics.qparams import ScaleForm
from onnxq.numerics.ranges import rounding_errors, search_qparams
from onnxq.numerics.weights import WeightRules
from onnxq.plan.block_losses import block_losses
from onnxq.plan.budget import Bands, Budget, ByWidth, Losses
from onnxq.plan.dynamic import unseen_twins
from onnxq.progress import track
from onnxq.spec.model import Lowered, QuantizedModel, QuantizedWeights
from onnxq.spec.targets import Scheme
from onnxq.verify.output_error import OutputError, worst

_TINY, _HUGE = 1e-30, 1e30


@dataclass(frozen=True)
class LossTuning:
    narrowest_tried: int = 4  # widths, and the widest: past those, a loss follows the squared scale
    tried_in_blocks: int = 4  # bits
    judging_share: int = 4  # one sample in so many is kept from the trial roundings
    # The samples to round on, to rank channels on and to judge on, where more would be slow.
    trial_samples: tuple[int, int, int] = (32, 8, 16)
    trial_values: int = 2**26  # that the model may compute on each of those, with more samples
    fall: float = 0.9  # one more bit leaves at most this share of a loss, whatever chance showed
    large_layer: int = 2**15  # weights; in a smaller one, a second width costs more than it saves
    bands: int = 4  # a large layer's channels are ranked into this many, which may differ in width
    # A layer with more weights and channels than these is judged by a sample of its channels.
    tried_weights: int = 2**17
    tried_channels: int = 64
    rounding_samples: int = 32  # for the losses of a fitted model's weights
    suspects: int = 8  # of its layers, this many are also run


TUNING = LossTuning()


def estimate_losses(job: Job, budget: Budget, mixed: bool) -> Losses:
    """With `mixed`, the channels of a large layer may have two neighbouring widths."""
    plan, opened = job.choices.plan, job.choices.open_weights
    if not (in_blocks := [name for name in plan if name in opened and plan[name].block_size]):
        return _tried_losses(job, budget, opened, mixed)
    # One width is tried. Each block's scale follows the width, and the loss follows its square.
    bits = min(budget.block_widths, key=lambda width: abs(width - TUNING.tried_in_blocks))
    lowered = lower(job, {**plan, **{n: budget.with_bits(plan[n], bits) for n in in_blocks}})[0]
    layers = [layer for name, layer in find_layers(lowered.graph).items() if name in in_blocks]
    found, blocked = block_losses(lowered, layers, job.samples, job.scheme)
    sizes = {layer.name: layer.weight.size for layer in layers}
    weights, others = _completed(found, sizes, [bits], budget.block_widths), opened - set(sizes)
    rest = _tried_losses(job, budget, others, mixed) if others else Losses({}, {}, {})
    return replace(rest, weights={**rest.weights, **weights}, blocked={**rest.blocked, **blocked})


def _tried_losses(job: Job, budget: Budget, names: Set[str], mixed: bool) -> Losses:
    lowered, (rounding, judging) = lower(job, job.choices.plan)[0], _split_samples(job)
    graph, every = lowered.graph, find_layers(lowered.graph)
    layers = [layer for name, layer in every.items() if name in names]
    widths = sorted({*budget.widths[: TUNING.narrowest_tried], budget.widths[-1]})
    rounded = (
        {s.outputs[0].name: own for s, own in sampled_scopes(graph, rounding)} if rounding else {}
    )
    twins = unseen_twins(graph, job.statistics)
    tried, by_channel, blocked = list[LayerTrials](), Tensors(), dict[str, str]()
    for scope, own, due in _by_scope(graph, judging, names - twins.keys()):
        part, seen = replace(lowered, graph=scope), rounded.get(scope.outputs[0].name)
        tried += (trials := _try_widths(job, part, due, widths, seen))
        losses, causes = trial_losses(scope, trials, own)
        by_channel, blocked = by_channel | losses, blocked | causes
    found = {name: losses.sum(1) for name, losses in by_channel.items()}
    for one in (one for one in tried if one.layer.name in blocked):
        # So few runs leave much to chance, so all widths share one loss per squared change.
        sizes = np.array([np.vdot(change, change) for change, _ in one.changes()], np.float64)
        found[one.layer.name] = sizes * np.mean(found[one.layer.name] / np.maximum(sizes, _TINY))
        del by_channel[one.layer.name]
    found |= {name: found[twin] for name, twin in twins.items() if twin in found}
    # Each reader of a shared weight saw the effect of changing it for all of them.
    found = {n: loss / len(job.layers[n].weight_tensor.outputs) for n, loss in found.items()}
    weights = _completed(found, {n.name: n.weight.size for n in layers}, widths, budget.widths)
    if not budget.input_widths:
        return Losses(weights, {}, blocked, _bands(job, tried, by_channel) if mixed else {})
    readers = [layer for name, layer in every.items() if name in job.choices.open_inputs]
    inputs, more = _input_losses(job, graph, readers, budget.input_widths, judging)
    return Losses(weights, inputs, blocked | more)


def _by_scope(
    graph: gs.Graph, samples: Samples, names: Set[str]
) -> Iterator[tuple[gs.Graph, Samples, list[Layer]]]:
    """Each named layer once, in a copy of the innermost body that has samples, or in the graph."""
    for scope, own in sampled_scopes(graph, samples):
        scope = scope if scope is graph else scope.copy()
        if due := [layer for name, layer in find_layers(scope).items() if name in names]:
            names = names - {layer.name for layer in due}
            yield scope, own, due


def _split_samples(job: Job) -> tuple[Samples | None, Samples]:
    """Those to round on, unless there is only one, and those to judge on."""
    data, own = job.seen.take(job.samples.count), job.samples
    rounded, _, judged = _trial_samples(own)
    judged = min(max(len(data) // TUNING.judging_share, 1), judged)
    rounded = min(len(data) - judged, rounded)
    judging = _for_probes(job, replace(data, order=data.order[-judged:]))
    return _read(job, data.take(rounded), max(own.counts)) if rounded else None, judging


def _for_probes(job: Job, data: Dataset) -> Samples:
    """A weight's gradient is summed over the batch, so one probe tells as much on a small one."""
    small = max(len(data) // CALIBRATION.weight_probes, 1)
    return _read(job, data, min(small, max(job.samples.counts)))


def _read(job: Job, data: Dataset, batch_size: int) -> Samples:
    own = job.samples
    return Samples.read(job.graph, job.shapes, data, batch_size, own.seed, specs=own.specs)


def _trial_samples(samples: Samples) -> list[int]:
    affordable = TUNING.trial_values // max(samples.values, 1)
    return [max(count, affordable) for count in TUNING.trial_samples]


def rounding_losses(job: Job, model: QuantizedModel) -> dict[str, Array]:
    """What each layer's quantized weights cost: as they were fitted, and rounded to nearest."""
    graph, samples = model.lowered.graph.copy(), job.judging_samples.first(TUNING.rounding_samples)
    if (affordable := _trial_samples(samples)[2]) < samples.count:
        samples = _for_probes(job, job.judging.take(affordable))
    names, found = model.encodings.layers.keys() - unseen_twins(graph, job.statistics), Tensors()
    for scope, own, layers in _by_scope(graph, samples, names):
        tried = [_fitted_and_nearest(model, layer, job.scheme) for layer in layers]
        found |= _checked_losses(scope, tried, own)
    return found


def _checked_losses(graph: gs.Graph, tried: Sequence[LayerTrials], samples: Samples) -> Tensors:
    layers = [one.layer for one in tried]
    found = {name: losses.sum(1) for name, losses in trial_losses(graph, tried, samples)[0].items()}
    found = {n.name: np.nan_to_num(found.get(n.name, np.zeros(2)), posinf=_HUGE) for n in layers}
    # A gradient misses what is not linear, and what falls on one channel. So the likeliest are run.
    suspects = sorted(tried, key=lambda one: -found[one.layer.name].min())[: TUNING.suspects]
    outputs = watch_outputs(graph, samples)
    nudged = Nudged.at((tensor for one in suspects for tensor in one.constants), graph, samples)
    for one in track(suspects if outputs else (), MEASURING):
        losses = found[one.layer.name]
        changes = list(one.whole_changes())[losses.argmin()]
        errors = {name: OutputError(name, watched.spec) for name, watched in outputs.items()}
        for batch in range(samples.batches):
            for name, moved in nudged.moved(batch, changes).items():
                errors[name].add(expected := outputs[name].values[batch], expected + moved)
        largest = worst([part for error in errors.values() for part in error.parts()]).error
        found[one.layer.name] = np.maximum(losses, min(largest, _HUGE))
    return found


def _input_losses(
    job: Job, graph: gs.Graph, layers: Sequence[Layer], widths: Sequence[int], samples: Samples
) -> tuple[dict[str, ByWidth], dict[str, str]]:
    """Losses by layer and width, and the op in the way of those with no gradient. Edits `graph`."""
    editor, specs = Editor(graph), list(map(job.scheme.target.activations.with_bits, widths))
    for layer in layers:  # the tensor's other readers keep their bits, so each has a gradient
        layer.node.inputs[0] = editor.add("Identity", layer.input)
    tidy(graph)
    histograms, blocked = sensitive_histograms(graph, [layer.input for layer in layers], samples)
    found = {}
    for layer in layers:
        histogram = histograms[layer.input.name]
        best = (search_qparams(histogram, spec, job.scheme.scale_form) for spec in specs)
        found[layer.name] = np.concatenate([rounding_errors([one], histogram) for one in best])
    causes = {n.name: blocked[n.input.name] for n in layers if n.input.name in blocked}
    return _completed(found, dict.fromkeys(found, 1), widths, widths), causes


def _try_widths(
    job: Job, lowered: Lowered, layers: list[Layer], widths: list[int], samples: Samples | None
) -> list[LayerTrials]:
    """Without samples, weights are rounded to the nearest value."""
    rankings = _rankings(lowered, layers, samples) if samples else {}
    stream, found = samples and Stream.of_floats(lowered.graph, samples), []
    for layer in track(layers, "Trying widths"):
        form, ranking = LayerForm.of(layer, lowered, job.scheme, None), rankings.get(layer.name)
        tried, seen = np.arange(layer.channels // layer.groups), None
        if samples and stream and fits_to_data(layer, lowered):
            seen = gather_samples(layer, stream.input_of(layer), samples)
        if seen is None:
            every = (np.broadcast_to(np.uint8(width), layer.weight.shape) for width in widths)
            nearest = [_trial(layer, fit_layer(replace(form, bits=bits))) for bits in every]
            found.append(LayerTrials(layer, tried, nearest))
            continue
        if ranking is not None:
            count = max(TUNING.tried_weights // layer.columns, TUNING.tried_channels)
            stride = max(len(ranking) // count, 1)
            tried = ranking[stride // 2 :: stride]
        sign = -1 if may_mirror(job) and is_better_mirrored(layer) else 1  # as it will be lowered
        trials = _fitted(layer.rows()[:, tried], sign, form.rules, widths, seen, job.thorough)
        found.append(LayerTrials(layer, tried, trials, ranking))
    return found


def _fitted_and_nearest(model: QuantizedModel, layer: Layer, scheme: Scheme) -> LayerTrials:
    form, trials = LayerForm.within(model, layer, scheme), []
    for weights in (model.encodings.layers[layer.name], fit_layer(form)):
        shift = None
        if form.has_bias and not layer.shared:
            shift = form.bias_shift(weights).astype(np.float32).reshape(layer.groups, -1, 1)
        trials.append(_trial(layer, weights, shift))
    return LayerTrials(layer, np.arange(layer.channels // layer.groups), trials)


def _trial(layer: Layer, weights: QuantizedWeights, shift: Array | None = None) -> Trial:
    if weights.basis:
        rows, centre = layer.rows(weights.weight(layer)), weights.basis.centre
        if shift is not None and centre is not None:
            shift = shift - rows @ centre[:, None]
        return Trial(rows, np.ones(1, np.float32), shift)
    return Trial(layer.rows(weights.quantized), weights.row_scales(layer), shift)


def _fitted(
    rows: Array,
    sign: int,
    rules: WeightRules,
    widths: Sequence[int],
    samples: LayerSamples,
    correcting: bool,
) -> list[Trial]:
    """As one layer with a copy of each channel per width, so that the Hessian is factored once."""
    copies = np.tile(sign * rows, (1, len(widths), 1))
    bias = np.zeros((*copies.shape[:2], 1), np.float32)
    bits = np.repeat(np.array(widths, np.uint8), rows.shape[1])
    bits = np.broadcast_to(bits[:, None], bias.shape)
    # Fixed scales share one exponent in a layer, which these copies would not.
    form = ScaleForm("float") if rules.form.scales == "fixed" else rules.form
    rules = replace(rules, form=form, tied=1)
    quantized, qparams, shifts = fit_rows(
        copies, bias, bits, rules, samples, 0.0, correcting, rough=True
    )
    whole = quantized.astype(rules.spec.dtype), sign * qparams.scales, sign * shifts
    return list(map(Trial, *(np.split(array, len(widths), axis=1) for array in whole)))


def _rankings(lowered: Lowered, layers: Sequence[Layer], samples: Samples) -> dict[str, Array]:
    """A channel's error grows with its weights, and reaches the outputs by its sensitivity."""
    fitted = [layer for layer in layers if layer.groups == 1 and fits_to_data(layer, lowered)]
    large = [layer for layer in fitted if layer.weight.size >= TUNING.large_layer]
    samples = samples.first(_trial_samples(samples)[1])
    fisher = gradient_fisher(lowered.graph, [layer.output for layer in large], samples).of
    rankings = {}
    for layer in large:
        own, rows = np.reshape(fisher.get(layer.output.name, 1.0), -1), layer.rows()[0]
        error = np.vecdot(rows, rows) * (own if own.size == layer.channels else 1)
        rankings[layer.name] = np.argsort(-error, kind="stable")
    return rankings


def _bands(job: Job, trials: Sequence[LayerTrials], by_channel: Tensors) -> dict[str, Bands]:
    """Other samples ranked the channels, so a ranking that was only chance shows no gain here."""
    found = {}
    for trial in trials:
        name, ranking = trial.layer.name, trial.ranking
        if ranking is None or len(ranking) != job.layers[name].channels or name not in by_channel:
            continue
        totals = by_channel[name].sum(1, keepdims=True)
        if len(trial.tried) >= TUNING.bands and totals.all() and np.isfinite(totals).all():
            shares = (by_channel[name] / totals).mean(0)
            means = np.array([part.mean() for part in np.array_split(shares, TUNING.bands)])
            band = np.argsort(ranking) * TUNING.bands // len(ranking)
            found[name] = Bands(band, means[band] / means[band].sum())
    return found


def _completed(
    found: Tensors, sizes: Mapping[str, int], tried: Sequence[int], widths: Sequence[int]
) -> dict[str, ByWidth]:
    """A loss at every width, which falls as the width rises.

    A layer that the samples never exercised, as in a branch not taken, counts as an average one.
    """
    seen = {name: loss for name, loss in found.items() if np.isfinite(loss).all() and loss.any()}
    typical = 4.0 ** -np.array(tried)
    if seen:
        typical = np.sum(list(seen.values()), axis=0) / sum(sizes[name] for name in seen)
    tables: dict[str, ByWidth] = {}
    falling = TUNING.fall ** np.array(widths)
    below = np.searchsorted(tried, widths, side="right") - 1
    finer = ((np.exp2(tried)[below] - 1) / (np.exp2(widths) - 1)) ** 2
    for name, size in sizes.items():
        loss = seen.get(name, typical * size)[below] * finer
        loss += 1e-12 * loss.max()
        loss = np.maximum.accumulate((loss / falling)[::-1])[::-1] * falling
        tables[name] = dict(zip(widths, loss.tolist(), strict=True))
    return tables
