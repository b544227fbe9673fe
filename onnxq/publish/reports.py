"""Gathering what the report of a conversion shows."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import onnx_graphsurgeon as gs

from onnxq.data import Dataset
from onnxq.errors import InputError
from onnxq.graph.read import ModelSource, read_model
from onnxq.job import Job
from onnxq.page.charts import Point, curve_chart
from onnxq.page.command import command_for
from onnxq.page.comparison import Findings, comparison_page
from onnxq.page.content import Page, Section
from onnxq.plan.outcome import CurvePoint
from onnxq.prepare import prepare
from onnxq.publish.budget_text import outcome_lines
from onnxq.spec.plan import LayerPlan, mean_bits, widths_used
from onnxq.verify.figures import size_text
from onnxq.verify.layers import LayerError, layer_errors, noisiest

if TYPE_CHECKING:
    from onnxq.publish import Quantized

_LIMITS = ("max_drop", "min_sqnr", "min_agreement")
_LEAST_ERROR = 1e-6  # a plan in float has none, and a logarithm needs some


def examine_layers(
    reference: ModelSource | gs.Graph, quantized: ModelSource, samples: Dataset
) -> tuple[tuple[LayerError, ...], str]:
    """The layers, and what kept their errors from being measured, if anything did."""
    try:
        graph = reference if isinstance(reference, gs.Graph) else prepare(read_model(reference))
        layers = layer_errors(graph, read_model(quantized), samples)
    except InputError as error:
        return (), f"The layers cannot be compared. {error}"
    unmatched = "No layer of the float model was found in the quantized one, in float or QDQ form."
    return layers, "" if noisiest(layers) else unmatched


def conversion_page(job: Job, result: "Quantized", draft: Path) -> Page:
    """`draft` is the model, which is kept only if `result` says so."""
    options, model = job.options, job.source.path
    layers, obstacle = examine_layers(job.graph, draft, job.judging)
    budget = outcome_lines(result.budget) if result.budget else []
    curve = [_curve_section(result.curve)] if result.curve else []
    findings = Findings(
        result,
        failures=result.failures,
        judged=any(getattr(options, limit, None) is not None for limit in _LIMITS),
        notes=[*_outcome(result), *budget, *result.notes],
        layers=[_with_planned_bits(layer, result.plan[layer.name]) for layer in layers],
        obstacle=obstacle,
        float_layers=result.float_layers,
        float_ops=result.float_ops,
        sections=[*result.training_sections(), *curve],
        learned=result.has_learned,
    )
    return comparison_page(findings, model, command_for(options, [model]))


def _outcome(result: "Quantized") -> list[str]:
    lines = [f"{result.samples_text}."]
    if result.output:
        return [f"Wrote {result.output}, with {result.average_bits:.3g} bits per weight.", *lines]
    return lines if result.model else ["No model was written; --force writes it.", *lines]


def _curve_section(curve: Sequence[CurvePoint]) -> Section:
    """Against bit operations where they are the budget, since those also narrow the inputs."""
    by_operations = all(point.bitops for point in curve)
    own = next((point.error for point in curve if point.chosen), 0.0)
    unit = own or max(point.error for point in curve) or 1.0
    points = [
        Point(
            10 * math.log10(max(point.error / unit, _LEAST_ERROR)),
            f"{size_text(round(point.megabytes * 1e6))}, {point.average_bits:.3g} bits per weight"
            + ("" if point.drop is None else f", measured drop {point.drop:.3g}"),
            "alert" if point.chosen else "main",
            (point.bitops or 0) / 1e9 if by_operations else point.megabytes,
        )
        for point in curve
    ]
    across = "Bit operations, in billions" if by_operations else "Size, in MB"
    legend = [("alert", "this model"), ("main", "other budgets")]
    lead = "The best widths for each budget, with the error that is predicted for fitted weights."
    chart = curve_chart(across, "Predicted error, in dB over this model's", points, legend)
    return Section("Size against error", lead, chart)


def _with_planned_bits(layer: LayerError, entry: LayerPlan) -> LayerError:
    """A file's codes show only the widest of several widths."""
    mixed = len(widths_used(entry.weight_bits)) > 1
    return replace(layer, weight_bits=mean_bits(entry.weight_bits)) if mixed else layer
