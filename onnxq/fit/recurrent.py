"""Fitting the two layers of an LSTM, a GRU or an RNN: to its input, and to its own results."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.calibrate.patches import patch_quota
from onnxq.calibrate.samples import Column, Samples, declare
from onnxq.calibrate.stream import Stream
from onnxq.fit.layers import LayerForm, fit_layer
from onnxq.graph.builder import Builder
from onnxq.graph.interface import Array
from onnxq.graph.layers import Layer, StoredOperand
from onnxq.graph.ops import op_of
from onnxq.graph.recurrent import has_integer_kernel
from onnxq.graph.trained import has_trained_weights
from onnxq.numerics.layer_fit import LayerSamples
from onnxq.numerics.weights import widest_pairs
from onnxq.runtime.session import Session
from onnxq.spec.model import Lowered, QuantizedModel, QuantizedWeights
from onnxq.spec.targets import Scheme

# A recurrence carries errors on. Past this factor on its scales, the pair rule is left to a guard.
_MOST_WIDENING = 1.25


def fits_to_steps(layer: Layer, lowered: Lowered) -> bool:
    """As `fits_to_data` for other layers."""
    plain = op_of(layer.node).recurrent and not (isinstance(layer, StoredOperand) or layer.shared)
    return plain and layer.name not in lowered.nearest and not has_trained_weights(layer)


def fit_recurrent(
    model: QuantizedModel, layers: Sequence[Layer], samples: Samples, scheme: Scheme, thorough: bool
) -> Iterator[tuple[str, QuantizedWeights]]:
    """On the float model's values. The layers must be in the graph's order."""
    if not layers:
        return
    graph = model.lowered.graph
    stream = Stream.of_floats(graph, samples)
    for layer in layers:
        form = LayerForm.within(model, layer, scheme)
        if guarded := _is_better_guarded(form, scheme):
            form = replace(form, rules=replace(form.rules, pairs=False))
        seen = _gather(layer, _read(graph, layer, stream.inputs_of(layer.node), samples), samples)
        yield layer.name, replace(fit_layer(form, seen, thorough), saturates=guarded)


def _is_better_guarded(form: LayerForm, scheme: Scheme) -> bool:
    """Weights with no long tail lose up to a bit to the pair rule."""
    on_kernel = has_integer_kernel(form.layer.node, scheme.contrib_ops) and form.rules.pairs
    if not on_kernel or form.bits.min() < form.rules.spec.storage_bits:
        return False
    rows = form.layer.rows()
    return bool(widest_pairs(rows).sum() > _MOST_WIDENING * np.abs(rows).max(-1).sum())


def _gather(layer: Layer, batches: Iterable[Array], samples: Samples) -> LayerSamples | None:
    quota = patch_quota(layer, samples, correcting=True)
    drawn = (
        rows[:, samples.rng(n).permutation(rows.shape[1])[:quota]] for n, rows in enumerate(batches)
    )
    inputs = np.concatenate(list(drawn), 1)
    # No bias takes up the mean error. Alternating signs keep the moments, and leave no mean.
    inputs[:, ::2] *= -1
    starts = np.unique(np.arange(samples.count) * inputs.shape[1] // samples.count)
    return LayerSamples(inputs, None, starts) if inputs.size and np.isfinite(inputs).all() else None


def _read(
    graph: gs.Graph, layer: Layer, given: dict[str, Column], samples: Samples
) -> Iterator[Array]:
    """For each batch, as [directions, steps × samples, columns]."""
    builder = Builder.beside(graph)
    builder.copy(layer.node, None, [states := builder.names.fresh("v")])
    steps = builder.op("Transpose", states, perm=[1, 0, 2, 3])
    if layer.slot == 1:
        source = builder.use(layer.input)
        steps = builder.op("Expand", source, np.array([layer.groups, 1, 1, 1]))
    inputs = [declare(name, column[0]) for name, column in given.items()]
    session = Session(builder.finish(inputs, [steps]))
    for batch in range(samples.batches):
        values = session.run({name: column[batch] for name, column in given.items()})[steps]
        yield values.reshape(layer.groups, -1, layer.columns)
