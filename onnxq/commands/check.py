"""`onnxq check`."""

from dataclasses import replace
from typing import Any

from onnxq.backends import ONNX, files_of
from onnxq.calibrate import open_samples
from onnxq.calibrate.plausibility import plausible
from onnxq.data import Dataset, DataSource
from onnxq.errors import InputError
from onnxq.graph.read import ModelSource, is_quantized, read_model
from onnxq.options.commands import CheckOptions
from onnxq.options.config import resolve
from onnxq.publish.outputs import BASELINE, REPORT, check_outputs
from onnxq.report.comparison import Checked
from onnxq.report.html import write_page
from onnxq.verify.baseline import Baseline, write_baseline
from onnxq.verify.compare import Evaluation, Subject, check_same_interface, reference_specs
from onnxq.verify.layers import Attribution, attribute_errors
from onnxq.verify.limits import Limits
from onnxq.verify.scorer import Scorer


def check(
    float_model: ModelSource, quantized: ModelSource, data: DataSource | None = None, **options: Any
) -> Checked:
    """Compare any tool's quantized model with the float one, on all of `data`.

    The options are those of the command, with underscores. A missed limit or a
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
    inputs = [*files_of(float_model), *files_of(quantized), *chosen.inputs, held]
    check_outputs([(rewritten, BASELINE), (chosen.report, REPORT)], inputs, chosen.overwrite)
    earlier = Baseline.read(rewritten) if rewritten and BASELINE.is_in(rewritten) else None
    reference = Subject.of(float_model)
    candidate = Subject.of(quantized, original=reference.interface)
    if reference.backend is not ONNX:
        raise InputError("The first model is not an ONNX model. Give the float model first.")
    if (
        is_quantized(reference.interface)
        and candidate.backend is ONNX
        and not is_quantized(candidate.interface)
    ):
        raise InputError(
            "The first model is quantized, and the second is not. Give the float model first."
        )
    check_same_interface(reference.interface, candidate.interface)
    needs_labels = chosen.max_drop is not None or chosen.metric is not None
    interfaces = [reference.interface, candidate.interface]
    samples = open_samples(
        source,
        chosen,
        interfaces,
        needs_labels=needs_labels,
        runnable=reference.runnable,
        near=[reference.path, candidate.path],
    )
    if rewritten:  # class labels that do not fit would leave it without top-1
        samples = replace(samples, needs_labels=True)
    if rewritten or (limits_of(chosen) and not held):  # a baseline takes only its own data
        samples = plausible(samples, read_model(float_model), None, chosen)

    result = _judge(reference, candidate, samples, chosen, Baseline.read(held) if held else None)
    shown = chosen.layers or (explain and not result.passed)
    attribution = Attribution()
    if shown or chosen.report:
        attribution = attribute_errors(float_model, quantized, samples)
    if chosen.layers and attribution.obstacle:
        raise InputError(f"{attribution.obstacle} Leave out --layers.")

    result = replace(result, layers=attribution.layers if shown else ())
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


def _judge(
    reference: Subject,
    candidate: Subject,
    samples: Dataset,
    chosen: CheckOptions,
    baseline: Baseline | None,
) -> Checked:
    """The figures, held to the limits and to the baseline."""
    scorer = Scorer.of(chosen)
    if baseline:
        baseline.check_data(samples)
        baseline = baseline.without(samples.cache_outputs)
        baseline.check_fits(reference, scorer, samples.cache_outputs)
    specs = reference_specs(reference, samples, chosen.output_kind)
    name, first = next(iter(specs.items()))
    if baseline and baseline.figures["agreement"] is not None and len(first.axes) == 1:
        specs[name] = replace(first, may_be_classes=True)  # as the baseline read it
    evaluation = Evaluation(reference, samples, specs, scorer, keeps_outputs=False)
    found, limits = evaluation.compare(candidate), limits_of(chosen)
    if nan := [output.name for output in found.outputs if output.float_nan]:
        raise InputError(
            f"The float model gives NaN, or no finite value, in {nan[0]!r}, so it cannot be the "
            "reference. Check that the samples are prepared as it takes them."
        )
    changes = baseline.changes(found) if baseline and not found.faults else ()
    failures = [miss.message for miss in limits.missed_by(found)]
    failures += [change.message for change in changes if change.regressed]
    of_file = candidate.backend.notes(candidate.path) if candidate.path else []
    doubts = samples.doubt, found.label_note, found.label_doubt, found.text_doubt
    notes = (*of_file, *filter(None, doubts))
    result = Checked(**vars(found), changes=changes)
    return replace(
        result, failures=tuple(failures), notes=notes, has_limits=bool(limits or baseline)
    )


def limits_of(chosen: CheckOptions) -> Limits:
    return Limits(chosen.max_drop, chosen.min_sqnr, chosen.min_agreement, chosen.max_kl)
