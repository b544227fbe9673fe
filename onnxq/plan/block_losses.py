"""What rounding costs each block-wise layer, from one pass of gradients.

A few of the layer's channels are really rounded. They are drawn by their share of the squared
gradients, and their error counts at each token by that token's squared gradient.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

import numpy as np

from onnxq.calibrate.bodies import sampled_scopes
from onnxq.calibrate.probed import Probed, Tensors
from onnxq.calibrate.samples import Samples
from onnxq.fit.blocks import is_fitted_in_blocks, scores_a_vocabulary, takes_up_the_mean
from onnxq.fit.layers import LayerForm
from onnxq.graph.bodies import twin_layers
from onnxq.graph.interface import Array
from onnxq.graph.layers import Layer, find_layers
from onnxq.graph.ops import op_of
from onnxq.numerics.block_fit import InputMoments, vocabulary_basis
from onnxq.numerics.blocks import round_blocks
from onnxq.spec.model import Lowered
from onnxq.spec.targets import Scheme

_Errors = Callable[[Array], Array]  # from the numbers of some channels, to their rows' errors


@dataclass(frozen=True)
class BlockLossTuning:
    values: int = 2**30  # that the model may compute on the samples
    fewest_samples: int = 8
    tried_channels: int = 128


TUNING = BlockLossTuning()


@dataclass
class _Seen:
    """One layer's, over the backward passes."""

    by_channel: Array | float = 0.0  # the squared gradients
    by_column: Array | float = 0.0  # the same, of a table
    by_token: list[Array] = field(default_factory=list)  # of a product, with its inputs
    inputs: list[Array] = field(default_factory=list)
    passes: int = 0

    def add(self, layer: Layer, inputs: Array, gradient: Array) -> None:
        rows = gradient.reshape(-1, gradient.shape[-1])
        self.passes += 1
        if op_of(layer.node).lookup:  # a row has the same error wherever it is looked up
            ids, places = np.unique(inputs % layer.channels, return_inverse=True)
            np.add.at(totals := np.zeros_like(rows[: len(ids)]), places.ravel(), rows)
            self.by_channel += np.bincount(ids, np.vecdot(totals, totals), layer.channels)
            self.by_column += np.einsum("ij,ij->j", totals, totals)
        else:
            self.by_channel += np.einsum("ij,ij->j", rows, rows)
            self.by_token.append(np.vecdot(rows, rows))
            self.inputs.append(inputs.reshape(len(rows), -1))

    def drawn(self) -> tuple[Array, Array]:
        """Some channels, and the share of each in the mean over the passes."""
        totals = np.cumsum(self.by_channel, dtype=np.float64)
        marks = (np.arange(TUNING.tried_channels) + 0.5) / TUNING.tried_channels * totals[-1]
        channels, counts = np.unique(np.searchsorted(totals, marks), return_counts=True)
        return channels, counts / TUNING.tried_channels / self.passes


def block_losses(
    lowered: Lowered, layers: Sequence[Layer], samples: Samples, scheme: Scheme
) -> tuple[Tensors, dict[str, str]]:
    """Each layer's loss at its width in `lowered`, and the op in the way of blocked layers."""
    count = max(TUNING.values // max(samples.values, 1), TUNING.fewest_samples)
    found, blocked, due = Tensors(), dict[str, str](), {layer.name for layer in layers}
    # A layer is judged in the innermost body that has samples, by what that body returns.
    for scope, own in sampled_scopes(lowered.graph, samples.first(count)):
        if inside := [layer for name, layer in find_layers(scope).items() if name in due]:
            losses, causes = _in_scope(replace(lowered, graph=scope), inside, own, scheme)
            found, blocked = found | losses, blocked | causes
            due -= {layer.name for layer in inside}
    pairs = (pair for twins in twin_layers(lowered.graph) for pair in (twins, twins[::-1]))
    found = {name: found[twin] for name, twin in pairs if twin in found} | found
    return found, {name: cause for name, cause in blocked.items() if name not in found}


def _in_scope(
    lowered: Lowered, layers: Sequence[Layer], samples: Samples, scheme: Scheme
) -> tuple[Tensors, dict[str, str]]:
    inputs = {layer.output.name: layer.input.name for layer in layers}
    model = Probed(lowered.graph, samples, list(inputs), inputs)
    found, shared = Tensors(), dict[str, _Errors]()
    for _, runs in groupby(model.runs("Weighing widths"), key=lambda run: run.segment):
        seen = defaultdict[Layer, _Seen](_Seen)
        for run in runs:
            for layer in (n for n in layers if np.size(run.gradients.get(n.output.name, ()))):
                seen[layer].add(
                    layer, run.values[layer.input.name], run.gradients[layer.output.name]
                )
        # A tied table comes after the product whose fit it shares.
        for layer, own in reversed(seen.items()):
            if 0 < np.sum(own.by_channel) < np.inf:
                form = LayerForm.of(layer, lowered, scheme, None)
                found[layer.name] = _loss(form, own, is_fitted_in_blocks(layer, lowered), shared)
    causes = {layer.name: model.blocked.get(layer.output.name) for layer in layers}
    return found, {name: cause for name, cause in causes.items() if cause}


def _loss(form: LayerForm, seen: _Seen, fitted: bool, shared: dict[str, _Errors]) -> Array:
    """`shared` keeps how the weights that a table also reads are rounded."""
    layer, (channels, shares) = form.layer, seen.drawn()
    if not seen.inputs:
        errors = shared.get(layer.weight_tensor.name) or _rounding(form, None)
        return shares[None] @ np.square(errors(channels)) @ seen.by_column
    inputs, moments = np.concatenate(seen.inputs), None
    if fitted and inputs.any() and np.isfinite(np.vdot(inputs, inputs)):
        size, centred = form.rules.spec.block_size or 0, takes_up_the_mean(layer)
        moments = InputMoments.of(inputs.copy(), inputs.copy(), size, centred)
        inputs -= moments.centre
    errors = _rounding(form, moments)
    if layer.shared:
        shared[layer.weight_tensor.name] = errors
    return shares[None] @ np.square(errors(channels) @ inputs.T) @ np.concatenate(seen.by_token)


def _rounding(form: LayerForm, moments: InputMoments | None) -> _Errors:
    """As the fit rounds, but for its correction of earlier layers' error."""
    rows = stored = form.layer.rows()[0]
    spec, basis, spans = form.rules.spec, None, moments.spans if moments else None
    if moments and scores_a_vocabulary(form.layer):
        basis, stored, spans = vocabulary_basis(rows, moments, spec.bits, spec.block_size or 0)

    def errors(channels: Array) -> Array:
        quantized, qparams = round_blocks(stored[channels], spec, form.rules.form, spans)
        values = quantized * qparams.spread(qparams.scales, rows.shape[1])
        return (values if basis is None else values @ basis.astype(np.float32)) - rows[channels]

    return errors
