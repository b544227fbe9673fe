"""`onnxq check`."""

from dataclasses import replace
from typing import Any

from onnxq.calibrate import open_samples
from onnxq.data import DataSource
from onnxq.errors import InputError
from onnxq.graph.read import ModelSource, model_files
from onnxq.options.commands import CheckOptions
from onnxq.options.config import resolve
from onnxq.publish.outputs import baseline_outputs, check_outputs, report_outputs
from onnxq.report.comparison import Checked
from onnxq.report.html import write_page
from onnxq.verify.baseline import Baseline, write_baseline
from onnxq.verify.check import check_pair, evaluation_for, judged
from onnxq.verify.compare import Subject
from onnxq.verify.layers import Attribution, attribute_errors
from onnxq.verify.limits import Limits


def check(
    float_model: ModelSource, quantized: ModelSource, data: DataSource | None = None, **options: Any
) -> Checked:
    """Compare any tool's quantized model with the float one, on all of `data`.

    The options are those of the command, with underscores, and `metric`. A missed limit or a
    regression shows in `passed`.
    """
    return run_check(float_model, quantized, resolve(CheckOptions, {"data": data, **options}))


def run_check(
    float_model: ModelSource, quantized: ModelSource, chosen: CheckOptions, explain: bool = False
) -> Checked:
    """With `explain`, a check that fails also looks at the layers."""
    source = chosen.require("data")
    rewritten = chosen.require("baseline") if chosen.update_baseline else None
    held = None if rewritten else chosen.baseline
    inputs = [*model_files(float_model), *model_files(quantized), source, chosen.config, held]
    outputs = baseline_outputs(rewritten) + report_outputs(chosen.report)
    check_outputs(outputs, inputs, chosen.overwrite)
    earlier = Baseline.read(rewritten) if rewritten and outputs[0].is_there else None
    reference, candidate = Subject.of(float_model), Subject.of(quantized)
    check_pair(reference, candidate)
    needs_labels = chosen.max_drop is not None or chosen.metric is not None
    interfaces = [reference.interface, candidate.interface]
    samples = open_samples(
        source, chosen, interfaces, needs_labels=needs_labels, runnable=reference.runnable
    )
    baseline = Baseline.read(held) if held else None

    evaluation = evaluation_for(reference, samples, chosen.output_kind, chosen.metric, baseline)
    found, changes = judged(evaluation.compare(candidate), limits_of(chosen), baseline)
    shown = chosen.layers or (explain and not found.passed)
    attribution = Attribution()
    if shown or chosen.report:
        attribution = attribute_errors(float_model, quantized, samples)
    if chosen.layers and attribution.obstacle:
        raise InputError(f"{attribution.obstacle} Leave out --layers.")

    result = Checked(**vars(found), changes=changes, layers=attribution.layers if shown else ())
    if rewritten and result.passed:
        write_baseline(rewritten, samples, result, earlier)
        result = replace(result, baseline_written=rewritten)
    elif rewritten:
        unwritten = f"The baseline {rewritten} was not written."
        result = replace(result, failures=(*result.failures, unwritten))
    if chosen.report:
        paths = [reference.path, candidate.path]
        write_page(chosen.report, result.document(attribution), chosen, paths)
    return result


def limits_of(chosen: CheckOptions) -> Limits:
    return Limits(chosen.max_drop, chosen.min_sqnr, chosen.min_agreement)
