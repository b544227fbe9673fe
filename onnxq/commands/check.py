"""`onnxq check`."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from onnxq.calibrate import open_samples
from onnxq.data import DataSource
from onnxq.errors import InputError
from onnxq.graph.read import ModelSource, is_quantized, model_files
from onnxq.options.commands import CheckOptions
from onnxq.options.config import resolve
from onnxq.page.command import command_for
from onnxq.page.comparison import Findings, baseline_section, comparison_page
from onnxq.page.content import write_page
from onnxq.publish.outputs import baseline_outputs, check_outputs, report_outputs
from onnxq.publish.reports import examine_layers
from onnxq.verify.baseline import Baseline, BaselineChange, write_baseline
from onnxq.verify.compare import (
    Comparison,
    Evaluation,
    Subject,
    check_same_interface,
    reference_specs,
)
from onnxq.verify.figures import samples_text
from onnxq.verify.layers import LayerError, noisiest
from onnxq.verify.limits import Limits, check_labels_judge


@dataclass(frozen=True, kw_only=True)
class Checked(Comparison):
    failures: tuple[str, ...]  # the limits that were missed, and the regressions
    changes: tuple[BaselineChange, ...] = ()  # since the baseline
    baseline_written: Path | None = None
    layers: tuple[LayerError, ...] = ()  # with `layers` only

    @property
    def notes(self) -> list[str]:
        unused = [f"Top-1 was not measured. {self.label_fault}"] if self.label_fault else []
        return unused + ([self.label_doubt] if self.label_doubt else [])

    @property
    def passed(self) -> bool:
        return not self.failures

    def to_json(self) -> dict[str, object]:
        asked = {
            "notes": self.notes,
            "baseline": [asdict(change) for change in self.changes],
            "baseline_written": self.baseline_written and str(self.baseline_written),
            "layers": [layer.to_json() for layer in self.layers],
            "noisiest_layers": [layer.name for layer in noisiest(self.layers)],
        }
        verdict = {"failures": list(self.failures), "passed": self.passed}
        return super().to_json() | {key: value for key, value in asked.items() if value} | verdict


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
    if is_quantized(reference.interface) and not is_quantized(candidate.interface):
        raise InputError(
            "The first model is quantized, and the second is not. Give the float model first."
        )
    check_same_interface(reference.interface, candidate.interface)
    needs_labels = chosen.max_drop is not None or chosen.metric is not None
    interfaces = [reference.interface, candidate.interface]
    samples = open_samples(
        source, chosen, interfaces, needs_labels=needs_labels, runnable=reference.runnable
    )
    baseline = Baseline.read(held) if held else None
    if baseline:
        baseline.check_data(samples)
        baseline.check_fits(reference, chosen.metric is not None)
    specs = dict(reference_specs(reference, samples, chosen.output_kind))
    name, first = next(iter(specs.items()))
    if baseline and baseline.figures["agreement"] is not None and len(first.axes) == 1:
        specs[name] = replace(first, may_be_classes=True)
    # Labels that were read as classes, and do not fit an output of classes, are a mistake.
    samples = replace(samples, needs_labels=needs_labels or first.may_be_classes)

    evaluation = Evaluation(reference, samples, specs, chosen.metric, keeps_outputs=False)
    result = _judged(evaluation.compare(candidate), chosen, baseline)
    shown = chosen.layers or (explain and not result.passed)
    layers, obstacle = tuple[LayerError, ...](), ""
    if shown or chosen.report:
        layers, obstacle = examine_layers(float_model, quantized, samples)
    if chosen.layers and obstacle:
        raise InputError(f"{obstacle} Leave out --layers.")
    if rewritten and result.passed:
        write_baseline(rewritten, samples, result, earlier)
        result = replace(result, baseline_written=rewritten)
    if chosen.report:
        findings = _findings(result, chosen, layers, obstacle)
        command = command_for(chosen, [reference.path, candidate.path])
        write_page(comparison_page(findings, candidate.path, command), chosen.report)
    return replace(result, layers=layers) if shown else result


def limits_of(chosen: CheckOptions) -> Limits:
    return Limits(chosen.max_drop, chosen.min_sqnr, chosen.min_agreement)


def _judged(found: Comparison, chosen: CheckOptions, baseline: Baseline | None) -> Checked:
    if nan := [output.name for output in found.outputs if output.float_nan]:
        raise InputError(
            f"The float model gives NaN, or no finite value, in {nan[0]!r}, so it cannot be the "
            "reference. Check that the samples are prepared as it takes them."
        )
    if chosen.update_baseline and not found.learned_labels and not found.faults:
        check_labels_judge(found)
    changes = baseline.changes(found) if baseline and not found.faults else ()
    failures = [miss.message for miss in limits_of(chosen).missed_by(found)]
    failures += [change.message for change in changes if change.regressed]
    if failures and chosen.update_baseline:
        failures.append(f"The baseline {chosen.baseline} was not written.")
    return Checked(**vars(found), failures=tuple(failures), changes=changes)


def _findings(
    result: Checked, chosen: CheckOptions, layers: tuple[LayerError, ...], obstacle: str
) -> Findings:
    return Findings(
        result,
        failures=result.failures,
        judged=bool(limits_of(chosen) or result.changes),
        notes=[samples_text(result) + ".", *result.notes],
        layers=layers,
        obstacle=obstacle,
        float_layers={
            layer.name: f"it has float {'inputs' if layer.weight_bits else 'weights'} in the file"
            for layer in layers
            if layer.found and not layer.integer
        },
        sections=[baseline_section(result.changes)] if result.changes else [],
    )
