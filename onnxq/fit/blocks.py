"""The fit of block-wise weights: the float model and the quantized one run side by side."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from onnxq.calibrate.patches import sampled_inputs
from onnxq.calibrate.samples import Samples
from onnxq.calibrate.stream import Stream
from onnxq.fit.layers import LayerForm, fit_layer, quantized_weights
from onnxq.graph.layers import Layer
from onnxq.graph.ops import op_of
from onnxq.numerics import TUNING
from onnxq.numerics.block_fit import Basis, InputMoments, vocabulary_basis
from onnxq.numerics.blocks import round_blocks
from onnxq.progress import track
from onnxq.spec.model import Encodings, Lowered, Placement, QuantizedModel, QuantizedWeights
from onnxq.spec.targets import Scheme


def fit_blocks(
    lowered: Lowered, layers: Sequence[Layer], scheme: Scheme, samples: Samples
) -> dict[str, QuantizedWeights]:
    """The encodings of the block-wise products among `layers`, and of the tables they share.

    The other layers run in float here, and so does a shared table until its turn.
    """
    found: dict[str, QuantizedWeights] = {}
    products = [layer for layer in layers if is_fitted_in_blocks(layer, lowered)]
    products = [layer for layer in products if not op_of(layer.node).lookup]
    if not products:
        return found
    if all(lowered.weight_specs[layer.name].symmetric for layer in products):
        # At 8 bits, half of the error comes from the kernel's rounding of its input.
        samples = samples.first(max(samples.count // TUNING.wide_sample_share, TUNING.few_samples))
    model = QuantizedModel(lowered, Placement({}, {}), Encodings({}, found))
    streams = Stream(model, scheme, samples), Stream.of_floats(lowered.graph, samples)
    last, seen = None, None
    for layer in track(products, "Fitting layers"):
        form = LayerForm.of(layer, lowered, scheme, None)
        size, centred = form.rules.spec.block_size or 0, takes_up_the_mean(layer)
        if (key := (layer.input.name, size, centred)) != last:
            sides = sampled_inputs(layer, [stream.input_of(layer) for stream in streams], samples)
            last, seen = key, InputMoments.of(sides[0], sides[1], size, centred) if sides else None
        tables = _tied_tables(layer, lowered)
        if not seen:
            found[layer.name] = for_tables = fit_layer(form)
        elif scores_a_vocabulary(layer):
            found[layer.name], for_tables = _fit_vocabulary(form, seen)
        else:
            found[layer.name] = for_tables = fit_to_moments(form, seen, correcting=not tables)
        found |= {table.name: replace(for_tables, bias=None) for table in tables}
    return found


def fit_vocabularies(
    lowered: Lowered, layers: Sequence[Layer], scheme: Scheme
) -> dict[str, QuantizedWeights]:
    """Without data: the block-wise layers that score a vocabulary, and the tables they share."""
    found: dict[str, QuantizedWeights] = {}
    for layer in (n for n in layers if is_fitted_in_blocks(n, lowered) and not n.nested):
        if scores_a_vocabulary(layer) and not op_of(layer.node).lookup:
            form = LayerForm.of(layer, lowered, scheme, None)
            implied = InputMoments.implied_by(layer.rows()[0], form.rules.spec.block_size or 0)
            found[layer.name], for_tables = _fit_vocabulary(form, implied)
            found |= {n.name: replace(for_tables, bias=None) for n in _tied_tables(layer, lowered)}
    return found


def is_fitted_in_blocks(layer: Layer, lowered: Lowered) -> bool:
    """Weights that several products share are rounded without data, as is a table of its own."""
    spec = lowered.weight_specs[layer.name]
    users = [user for user in lowered.sharers(layer) if lowered.weight_specs.get(user.name) == spec]
    products = [user for user in users if not op_of(user.node).lookup]
    plain = len(products) == 1 and all(user.layout == layer.layout for user in users)
    return bool(spec.block_size) and plain and products[0].name not in lowered.nearest


def _tied_tables(layer: Layer, lowered: Lowered) -> list[Layer]:
    specs = lowered.weight_specs
    tables = (user for user in lowered.sharers(layer) if op_of(user.node).lookup)
    return [table for table in tables if specs.get(table.name) == specs[layer.name]]


def scores_a_vocabulary(layer: Layer) -> bool:
    """It has so many channels that a square matrix before it costs little."""
    narrow = layer.columns <= TUNING.block_hessian_columns
    return narrow and layer.channels >= TUNING.vocabulary_ratio * layer.columns


def takes_up_the_mean(layer: Layer) -> bool:
    """Whether it has a bias, or gets one, so that its inputs may be centred."""
    return scores_a_vocabulary(layer) or bool(layer.bias.any())


def fit_to_moments(form: LayerForm, seen: InputMoments, correcting: bool) -> QuantizedWeights:
    """Unless `correcting`, the weights do not make up for the error of earlier layers."""
    rows, rules = form.layer.rows()[0], form.rules
    wanted = seen.corrected(rows) if correcting else rows
    quantized, qparams = round_blocks(wanted, rules.spec, rules.form, seen.spans)
    bias = form.layer.bias
    if seen.centre.any():
        rounded = quantized * qparams.spread(qparams.scales, rows.shape[1])
        bias = bias + rows @ seen.float_centre - rounded @ seen.centre
    return quantized_weights(form, quantized, qparams, bias)


def _fit_vocabulary(
    form: LayerForm, seen: InputMoments
) -> tuple[QuantizedWeights, QuantizedWeights]:
    """For the product, and for a table. The product's basis also holds its correction."""
    rows, spec = form.layer.rows()[0], form.rules.spec
    matrix, turned, spans = vocabulary_basis(rows, seen, spec.bits, spec.block_size or 0)
    quantized, qparams = round_blocks(turned, spec, form.rules.form, spans)
    weights = quantized_weights(
        form, quantized, qparams, form.layer.bias + rows @ seen.float_centre
    )
    corrected = Basis(seen.corrected(matrix).astype(np.float16), seen.centre)
    return replace(weights, basis=corrected), replace(weights, basis=Basis(matrix))
