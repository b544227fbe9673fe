"""Each layer's real rounding at several bit widths, with the rest of the model in float."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.calibrate.samples import Samples
from onnxq.calibrate.sensitivity import gradient_fisher
from onnxq.calibrate.stream import float_stream
from onnxq.fit.layers import LayerForm, fit_layer, fits_to_data, gather_samples
from onnxq.graph.builder import Builder, tensor_info
from onnxq.graph.interface import Array
from onnxq.graph.layers import Layer
from onnxq.job import Job
from onnxq.numerics.qparams import ScaleForm
from onnxq.numerics.regression import LayerSamples, fit_rows
from onnxq.numerics.weights import WeightRules
from onnxq.progress import track
from onnxq.runtime.session import Session
from onnxq.spec.model import Lowered, QuantizedModel


class Nudged:
    """The float model, with some of its constants as inputs."""

    def __init__(self, graph: gs.Graph, samples: Samples, constants: Iterable[gs.Tensor]) -> None:
        self._values = {tensor.name: tensor.values for tensor in constants}
        inputs = [tensor_info(name, v.dtype, v.shape) for name, v in self._values.items()]
        program = Builder.holding(graph).finish([*samples.declared, *inputs], samples.watched)
        self._session, self._samples = Session(program), samples
        # From this session: another's rounding of floats would pass for an effect.
        self._still = [self._run(batch, {}) for batch in range(samples.batches)]

    def moved(self, batch: int, changes: Mapping[str, Array]) -> dict[str, Array]:
        """What `changes` to the constants do to each watched tensor that keeps its shape."""
        still, got = self._still[batch], self._run(batch, changes)
        return {n: got[n] - values for n, values in still.items() if got[n].shape == values.shape}

    def _run(self, batch: int, changes: Mapping[str, Array]) -> dict[str, Array]:
        changed = {name: self._values[name] + change for name, change in changes.items()}
        got = self._session.run(self._samples.feed(batch) | self._values | changed)
        return {name: np.nan_to_num(values, posinf=0, neginf=0) for name, values in got.items()}


def blocked_layers(layers: Iterable[Layer], blocked: Mapping[str, str]) -> dict[str, str]:
    """The op with no gradient rule in the way of each layer that has one, given each tensor's."""
    causes = {layer.name: blocked.get(layer.weight_tensor.name) for layer in layers}
    return {name: cause for name, cause in causes.items() if cause}


_LARGE_LAYER = 2**15  # weights; in a smaller layer, a second width costs more bytes than it saves
_TRIED_WEIGHTS, _TRIED_CHANNELS = 2**17, 64  # a larger layer is judged by a sample of its channels


@dataclass(frozen=True)
class Rounded:
    codes: Array  # int8 [groups, tried channels, columns]
    steps: Array  # [groups, tried channels, 1]
    shift: Array | None  # what each bias gains, like `steps`; None where it is not corrected


@dataclass(frozen=True)
class Trials:
    layer: Layer
    tried: Array  # channels within each group, evenly spread over `ranking` if there is one
    rounded: list[Rounded]  # one per width
    ranking: Array | None = None  # a large layer's channels, the most sensitive first

    @property
    def scale(self) -> float:
        """How many channels each tried one stands for."""
        return self.layer.channels / self.layer.groups / len(self.tried)

    def changes(self) -> Iterator[tuple[Array, Array | None]]:
        """For each width, what the tried rows and their biases gain."""
        rows = self.layer.rows()[:, self.tried]
        return ((one.codes * one.steps - rows, one.shift) for one in self.rounded)


def try_widths(
    job: Job,
    lowered: Lowered,
    layers: Sequence[Layer],
    widths: Sequence[int],
    samples: Samples | None,
) -> list[Trials]:
    """Without samples, weights are rounded to the nearest code."""
    graph, found = lowered.graph, []
    rankings = _rankings(graph, layers, samples) if samples else {}
    stream = samples and float_stream(graph, samples)
    positions = {node.name: position for position, node in enumerate(graph.nodes)}
    for layer in track(layers, "Trying widths"):
        form, ranking = LayerForm.of(layer, lowered, job.scheme, None), rankings.get(layer.name)
        tried, evidence = np.arange(layer.channels // layer.groups), None
        if samples and stream and fits_to_data(layer) and layer.name not in lowered.nearest:
            stream.advance(positions[layer.name])
            evidence = gather_samples(layer, stream.live[layer.input.name], samples)
        if evidence is None:
            found.append(Trials(layer, tried, [_nearest(form, width) for width in widths]))
            continue
        if ranking is not None:
            stride = max(len(ranking) // max(_TRIED_WEIGHTS // layer.columns, _TRIED_CHANNELS), 1)
            tried = ranking[stride // 2 :: stride]
        rounded = _fitted(layer.rows()[:, tried], form.rules, widths, evidence, job.thorough)
        found.append(Trials(layer, tried, rounded, ranking))
    return found


def fitted_and_nearest(job: Job, built: QuantizedModel, layer: Layer) -> Trials:
    """The layer as it was fitted, and with its weights rounded to the nearest value."""
    encoded, qparams = built.encodings.layers[layer.name], built.encodings.input_qparams
    read = qparams(built.placement, layer.name)
    form = LayerForm.of(layer, built.lowered, job.scheme, read.scale if read else None)
    rounded = []
    for each in (encoded, fit_layer(form, None, correcting=False)):
        steps, shift = each.scales.reshape(layer.groups, -1, 1), None
        if fits_to_data(layer):
            bias = 0 if each.bias is None else each.bias * (each.scales * read.scale if read else 1)
            shift = (bias - layer.bias).astype(np.float32).reshape(steps.shape)
        rounded.append(Rounded(layer.rows(each.quantized), steps, shift))
    return Trials(layer, np.arange(layer.channels // layer.groups), rounded)


def _rankings(graph: gs.Graph, layers: Sequence[Layer], samples: Samples) -> dict[str, Array]:
    """A channel's error grows with its weights, and reaches the outputs by its gain."""
    large = [
        layer
        for layer in layers
        if layer.weight.size >= _LARGE_LAYER and layer.groups == 1 and fits_to_data(layer)
    ]
    gains = gradient_fisher(graph, [n.output for n in large], samples).of
    rankings = {}
    for layer in large:
        gain, rows = np.reshape(gains.get(layer.output.name, 1.0), -1), layer.rows()[0]
        harm = np.vecdot(rows, rows) * (gain if gain.size == layer.channels else 1)
        rankings[layer.name] = np.argsort(-harm, kind="stable")
    return rankings


def _nearest(form: LayerForm, width: int) -> Rounded:
    layer = form.layer
    bits = np.broadcast_to(np.uint8(width), layer.weight.shape)
    encoded = fit_layer(replace(form, bits=bits), None, correcting=False)
    return Rounded(layer.rows(encoded.quantized), encoded.scales.reshape(layer.groups, -1, 1), None)


def _fitted(
    rows: Array, rules: WeightRules, widths: Sequence[int], evidence: LayerSamples, correcting: bool
) -> list[Rounded]:
    """As one layer with a copy of each channel per width, so that H is factored only once."""
    copies = np.tile(rows, (1, len(widths), 1))
    bias = np.zeros((*copies.shape[:2], 1), np.float32)
    bits = np.broadcast_to(
        np.repeat(np.array(widths, np.uint8), rows.shape[1])[:, None], bias.shape
    )
    # Fixed steps share one exponent in a layer, which these copies would not.
    steps = ScaleForm("float") if rules.form.scales == "fixed" else rules.form
    fitted = fit_rows(
        copies, bias, bits, replace(rules, form=steps, tied=1), evidence, correcting=correcting
    )
    whole = fitted.codes.astype(rules.spec.dtype), fitted.lattice.scales, fitted.bias
    return list(map(Rounded, *(np.split(array, len(widths), axis=1) for array in whole)))
