"""The noise that rounding each layer's input adds to the outputs, now and at dynamic scales."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.calibrate.bodies import sampled_scopes
from onnxq.calibrate.probed import Probed
from onnxq.calibrate.samples import Samples
from onnxq.calibrate.sensitivity import affordable, measured_fisher
from onnxq.graph.bodies import own_layers
from onnxq.graph.interface import Array
from onnxq.graph.layers import Layer
from onnxq.graph.ops import op_of
from onnxq.job import Job
from onnxq.numerics.qparams import QParams
from onnxq.place.arithmetic import dynamic_overhead, faster_when_dynamic
from onnxq.plan.dynamic import dynamic_obstacle
from onnxq.plan.judge import Attempt, LayerNoise, QuantizerNoise, attribute_noise
from onnxq.spec.model import Quantizer
from onnxq.spec.plan import DYNAMIC, DYNAMIC_PER_ROW, Dynamic

_FINER: dict[Dynamic | None, tuple[Dynamic, ...]] = {
    None: (DYNAMIC, DYNAMIC_PER_ROW),
    DYNAMIC: (DYNAMIC_PER_ROW,),
    DYNAMIC_PER_ROW: (),
}
_WORTH_A_BUILD = 0.5  # the most of the noise that a finer scale may leave, by its estimate
_Errors = Mapping[Dynamic | None, float]  # squared, per batch. None is the calibrated scale.


@dataclass(frozen=True)
class Scaling:
    """One way to scale an input."""

    kind: Dynamic | None  # None leaves it as it is
    noise: float
    time: float = 0.0  # modelled, beyond what it takes now


@dataclass(frozen=True)
class InputNoise(LayerNoise):
    finer: Sequence[Scaling] = ()  # those that are still faster than float

    def best(self, price: float) -> Scaling:
        """Where a unit of noise is worth so much time."""
        ways = [Scaling(None, self.noise), *self.finer]
        return min(ways, key=lambda way: price * way.noise + way.time)


def input_noises(job: Job, last: Attempt, with_finer: bool) -> list[InputNoise]:
    """For each calibrated quantizer, and each input that has a dynamic scale."""
    model, static = last.model, attribute_noise(job, last.model)
    found = {one.quantizer: InputNoise(one.layers, one.noise) for one in static}
    moving = []
    for scope, samples in sampled_scopes(model.lowered.graph, job.samples):
        layers = own_layers(scope)
        dynamic = _dynamic_readers(last, layers)
        calibrated = dict(_calibrated_readers(job, last, layers, static if with_finer else ()))
        qparams = {
            users[0].input.name: model.encodings.activations[q] for q, users in calibrated.items()
        }
        tensors = [users[0].input for users in [*dynamic, *calibrated.values()]]
        errors, blocked = _rounding_errors(scope, samples, tensors, qparams)
        for quantizer, users in calibrated.items():
            own = errors[users[0].input.name]
            found[quantizer] = _noise(job, last, users, own, found[quantizer].noise / own[None])
        unweighted = [users[0].input for users in dynamic if users[0].input.name in blocked]
        factors = measured_fisher(scope, unweighted, samples)
        for users in dynamic:
            name = users[0].input.name
            moving.append(_noise(job, last, users, errors[name], factors.get(name, 1.0)))
    return [*found.values(), *moving]


def _dynamic_readers(last: Attempt, layers: Mapping[str, Layer]) -> list[list[Layer]]:
    """Those that share a scale are together."""
    groups = defaultdict[object, list[Layer]](list)
    for name, layer in layers.items():
        if name in last.model.placement.dynamic:
            groups[layer.input.name, last.choices.plan[name].dynamic].append(layer)
    return list(groups.values())


def _calibrated_readers(
    job: Job, last: Attempt, layers: Mapping[str, Layer], noises: Sequence[QuantizerNoise]
) -> Iterator[tuple[Quantizer, list[Layer]]]:
    """The quantizers that a dynamic scale could replace, with the layers that read each."""
    for one in (one for one in noises if one.layers and one.layers <= layers.keys()):
        users = [layers[name] for name in sorted(one.layers)]
        read = last.model.placement.reads[users[0].name][0]
        if read is one.quantizer and _finer_kinds(job, last, users):
            yield one.quantizer, users


def _noise(
    job: Job, last: Attempt, users: list[Layer], errors: _Errors, factor: float
) -> InputNoise:
    """`factor` is the noise at the outputs for each unit of error."""
    now = last.choices.plan[users[0].name].dynamic

    def time(kind: Dynamic | None) -> float:
        by_row, layers = kind == DYNAMIC_PER_ROW, (job.layers[user.name] for user in users if kind)
        return sum(dynamic_overhead(n, by_row, job.shapes, job.scheme.target) for n in layers)

    finer = [
        Scaling(kind, factor * errors[kind], time(kind) - time(now))
        for kind in _finer_kinds(job, last, users)
        if errors[kind] <= _WORTH_A_BUILD * errors[now]
    ]
    return InputNoise(frozenset(user.name for user in users), factor * errors[now], finer)


def _finer_kinds(job: Job, last: Attempt, users: list[Layer]) -> list[Dynamic]:
    """Those that all of the layers can have, and with which they are faster than in float."""
    names, scheme = [user.name for user in users], job.scheme
    barred = (
        op_of(n.node).recurrent or dynamic_obstacle(job.layers[n.name], scheme) for n in users
    )
    if any(barred) or not last.choices.movable.issuperset(names):
        return []
    return [
        kind
        for kind in _FINER[last.choices.plan[names[0]].dynamic]
        if (by_row := dict.fromkeys(names, kind == DYNAMIC_PER_ROW)).keys()
        == faster_when_dynamic(job.layers, by_row, job.shapes, scheme.target)
    ]


def _rounding_errors(
    graph: gs.Graph, samples: Samples, tensors: list[gs.Tensor], qparams: Mapping[str, QParams]
) -> tuple[dict[str, _Errors], Collection[str]]:
    """Each value counts by its own gradient, since quiet rows often matter as much as loud ones.

    Also returns the tensors that have no gradient, in which all values count alike.
    """
    if not (totals := {tensor.name: np.full(len(_FINER), 1e-30) for tensor in tensors}):
        return {}, ()
    model = Probed(
        graph, samples := affordable(samples), list(totals), {name: name for name in totals}
    )
    for run in model.runs("Weighing dynamic scales"):
        for name, values in run.values.items():
            gradient = 1 if name in model.blocked else run.gradients.get(name, 0)
            for index, error in enumerate(_errors(values, qparams.get(name))):
                squares = np.square(error * gradient, dtype=np.float64)
                totals[name][index] += np.nan_to_num(squares, posinf=0).sum() / samples.batches
    errors = {name: dict(zip(_FINER, own.tolist(), strict=True)) for name, own in totals.items()}
    return {**errors}, model.blocked


def _errors(values: Array, calibrated: QParams | None) -> Iterator[Array]:
    """At the calibrated scale, at one for the whole tensor, and at one for each row."""
    values = np.nan_to_num(values, posinf=0, neginf=0)
    peaks = np.abs(values).max(-1, keepdims=True, initial=1e-30)
    for divisor, given in ((1, calibrated), (1, None), (peaks, None)):
        even = values / divisor
        qparams = given or _dynamic_qparams(even)
        yield (qparams.dequantize(qparams.quantize(even)) - even) * divisor


def _dynamic_qparams(values: Array) -> QParams:
    """As DynamicQuantizeLinear finds them."""
    low, high = float(values.min(initial=0)), float(values.max(initial=0))
    scale = (high - low) / 255 or 1.0
    return QParams(scale, round(-low / scale))
