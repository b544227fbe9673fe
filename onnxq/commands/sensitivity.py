"""`onnxq sensitivity`."""

import zipfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from onnxq.calibrate import open_samples
from onnxq.calibrate.samples import Samples, example_feed, float_shapes
from onnxq.calibrate.specs import check_kinds
from onnxq.data import DataSource
from onnxq.files import PathLike, staged
from onnxq.graph.interface import Array
from onnxq.graph.layers import Layer, find_layers
from onnxq.graph.read import ModelSource, model_files, read_model
from onnxq.options.commands import SensitivityOptions
from onnxq.options.config import resolve
from onnxq.options.groups import SAMPLES
from onnxq.plan.sensitivity import pooled, weight_derivatives
from onnxq.plan.threshold import Rule, apply_rule, percentile
from onnxq.prepare import prepare_model
from onnxq.publish.outputs import check_outputs, plan_outputs, report_outputs, sensitivity_outputs
from onnxq.report.html import write_page
from onnxq.report.sensitivity import LayerSensitivity, Sensitivity, bits_text
from onnxq.spec.plan import Plan, load_plan, masks_path, save_plan
from onnxq.verify.equivalence import Reference

_VERSION = {"onnxq.version": np.array(1)}


def sensitivity(
    model: ModelSource,
    data: DataSource | None = None,
    output: PathLike | None = None,
    **options: Any,
) -> Sensitivity:
    """Rank the layers by the loss's derivative at their weights, and with a threshold make a plan.

    The options are those of the command, with underscores; `--from` is `from_`.
    """
    chosen = resolve(SensitivityOptions, {"data": data, "output": output, **options})
    source = chosen.require("data")
    read = [chosen.from_, masks_path(chosen.from_)] if chosen.from_ else []
    written = sensitivity_outputs(chosen.save) + report_outputs(chosen.report)
    files = model_files(model)
    inputs = [*files, source, chosen.config, *read]
    check_outputs(written + plan_outputs(chosen.output), inputs, chosen.overwrite)
    original, graph = prepare_model(read_model(model), {})
    check_kinds(chosen.output_kind, original.proto)
    layers = find_layers(graph)
    start = load_plan(chosen.from_, layers) if chosen.from_ else None
    drawn = open_samples(
        source,
        chosen,
        [original.proto],
        chosen.max_samples or SAMPLES,
        chosen.seed,
        runnable=original,
    )
    graph = Reference(original, drawn).faithful_graph(graph)
    layers, shapes = find_layers(graph), float_shapes(graph, example_feed(drawn))
    samples = Samples.read(graph, shapes, drawn, 1, chosen.seed, chosen.output_kind)

    found = weight_derivatives(graph, samples, drawn, chosen.loss, chosen.reduce)
    values = {name: pooled(layer, found.of[name], chosen.per) for name, layer in layers.items()}
    rows = [_row(layer, values[name], found.blocked.get(name)) for name, layer in layers.items()]
    ranked = tuple(sorted(rows, key=lambda row: -row.value))
    result = Sensitivity(
        found.loss, chosen.reduce, chosen.per, len(drawn), ranked, values, chosen.save
    )
    if chosen.threshold:
        result = _with_plan(result, layers, _rule(chosen, values), start)
    if chosen.save:
        _save(values, chosen.save)
    if chosen.output and result.plan is not None:
        save_plan(result.plan, chosen.output)
    result = replace(result, output=chosen.output)
    if chosen.report:
        write_page(chosen.report, result.document(), chosen, [files[0] if files else None])
    return result


def _row(layer: Layer, values: Array, cause: str | None) -> LayerSensitivity:
    where = tuple(int(index) for index in np.unravel_index(values.argmax(), values.shape))
    mean = float(values.mean(dtype=np.float64))
    return LayerSensitivity(
        layer.name, layer.op, layer.weight.size, mean, float(values[where]), where, cause
    )


def _rule(options: SensitivityOptions, values: Mapping[str, Array]) -> Rule:
    amount, is_percentile = options.require("threshold")
    above, below = (options.low, options.high) if options.invert else (options.high, options.low)
    threshold = percentile(values, amount) if is_percentile else amount
    return Rule(threshold, None if options.only_below else above, below)


def _with_plan(
    result: Sensitivity, layers: Mapping[str, Layer], rule: Rule, start: Plan | None
) -> Sensitivity:
    ruling = apply_rule(layers, result.values, rule, start)
    rows = tuple(
        replace(
            row,
            above=100 * float(np.mean(result.values[row.name] >= rule.threshold)),
            bits=bits_text(ruling.plan[row.name].weight_bits if row.name in ruling.plan else None),
        )
        for row in result.layers
    )
    return replace(
        result,
        layers=rows,
        threshold=rule.threshold,
        plan=ruling.plan,
        changes=None if start is None else ruling.changes,
        left_alone=ruling.left_alone,
    )


def _save(values: Mapping[str, Array], path: Path) -> None:
    """Not with numpy.savez, which takes a layer called `file` for its own argument."""
    with staged(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name, array in {**_VERSION, **values}.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array)
