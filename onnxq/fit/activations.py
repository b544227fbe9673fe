"""Each quantizer's qparams, judged after the activation function that reads it."""

from collections.abc import Mapping

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.graph.edit import clamp_bounds, constant, producer
from onnxq.numerics import TUNING
from onnxq.numerics.qparams import QParams
from onnxq.numerics.ranges import Histogram, Response, rounding_errors, search_qparams
from onnxq.prepare.regions import Region, elementwise_region, tabulate
from onnxq.spec.model import Quantizer
from onnxq.spec.targets import Scheme


def activation_after(graph: gs.Graph, quantizer: Quantizer) -> Region | None:
    """The element-wise function that alone reads the quantizer's values."""
    returned = {tensor.name for tensor in graph.outputs}
    if len(quantizer.tensors) > 1 or constant(quantizer.tensors[0]) is not None:
        return None
    return elementwise_region(quantizer.tensors[0], returned)


def choose_qparams(
    graph: gs.Graph,
    quantizer: Quantizer,
    histograms: Mapping[str, Histogram],
    samples: int,
    scheme: Scheme,
) -> tuple[QParams, float]:
    """The qparams, and the weighted squared error that they cause."""
    histogram = Histogram.joined([_histogram_of(t, histograms, samples) for t in quantizer.tensors])
    region = activation_after(graph, quantizer)
    response = _response(graph, region, histogram) if region else None
    if quantizer.gate is None:
        qparams = search_qparams(histogram, quantizer.spec, scheme.scale_form, response)
    else:
        exact = gate_qparams(quantizer, scheme)
        qparams = exact[np.argmin(rounding_errors(exact, histogram, response))]
    return qparams, float(rounding_errors([qparams], histogram, response)[0])


def gate_qparams(quantizer: Quantizer, scheme: Scheme) -> list[QParams]:
    """The qparams with which the quantizer's gate is exact."""
    spec = quantizer.spec

    def qparams(scale: float, zero_point: float) -> QParams:
        return QParams(float(scheme.scale_form.snap(scale, np.rint)), round(zero_point), spec)

    assert quantizer.gate is not None
    levels = spec.highest & ~1  # even, so that a gate of one half is exact
    if quantizer.gate.op == "HardSwish":
        return [qparams(3 / k, k) for k in range(1, levels // 2 + 1)]
    if quantizer.opened:
        return [qparams(1 / levels, 0)]
    slope, offset = quantizer.gate.attrs.get("alpha", 0.2), quantizer.gate.attrs.get("beta", 0.5)
    return [qparams(1 / slope / levels, offset * levels)]


def _histogram_of(
    tensor: gs.Tensor, histograms: Mapping[str, Histogram], samples: int
) -> Histogram:
    if (values := constant(tensor)) is not None:
        return Histogram(values.reshape(-1), np.ones(values.size))
    histogram = histograms[tensor.name]
    if samples >= TUNING.enough_samples:
        return histogram
    # Unseen samples reach further than a few seen ones, but not past a Clip.
    maker = producer(tensor)
    bounds = (maker is not None and clamp_bounds(maker)) or (-np.inf, np.inf)
    return Histogram(np.clip(histogram.values * (1 + 0.5 / samples), *bounds), histogram.weights)


def _response(graph: gs.Graph, region: Region, histogram: Histogram) -> Response | None:
    low, high = histogram.values.min(initial=0), histogram.values.max(initial=0)
    points = np.linspace(1.1 * low, 1.1 * high, TUNING.response_points)
    table = tabulate(graph, region, points).astype(np.float64)
    # A flat table says nothing of the range that unseen samples need.
    usable = np.isfinite(table).all() and np.ptp(table) > 0
    return (lambda values: np.interp(values, points, table)) if usable else None
