"""Judging any tool's quantized model: by limits, and against a baseline."""

from dataclasses import replace

from onnxq.calibrate.specs import Kinds
from onnxq.data import Dataset
from onnxq.errors import InputError
from onnxq.graph.read import is_quantized
from onnxq.verify.baseline import Baseline, BaselineChange
from onnxq.verify.compare import (
    Comparison,
    Evaluation,
    Subject,
    check_same_interface,
    reference_specs,
)
from onnxq.verify.limits import Limits
from onnxq.verify.metrics import ScoreFunction


def check_pair(reference: Subject, candidate: Subject) -> None:
    if is_quantized(reference.interface) and not is_quantized(candidate.interface):
        raise InputError(
            "The first model is quantized, and the second is not. Give the float model first."
        )
    check_same_interface(reference.interface, candidate.interface)


def evaluation_for(
    reference: Subject,
    samples: Dataset,
    kinds: Kinds,
    metric: ScoreFunction | None,
    baseline: Baseline | None,
) -> Evaluation:
    """For one model, with the outputs read as the baseline read them."""
    if baseline:
        baseline.check_data(samples)
        baseline.check_fits(reference, metric is not None)
    specs = dict(reference_specs(reference, samples, kinds))
    name, first = next(iter(specs.items()))
    if baseline and baseline.figures["agreement"] is not None and len(first.axes) == 1:
        specs[name] = replace(first, may_be_classes=True)
    return Evaluation(reference, samples, specs, metric, keeps_outputs=False)


def judged(
    found: Comparison, limits: Limits, baseline: Baseline | None
) -> tuple[Comparison, tuple[BaselineChange, ...]]:
    """The figures with their failures and notes, and how each has moved since the baseline."""
    if nan := [output.name for output in found.outputs if output.float_nan]:
        raise InputError(
            f"The float model gives NaN, or no finite value, in {nan[0]!r}, so it cannot be the "
            "reference. Check that the samples are prepared as it takes them."
        )
    changes = baseline.changes(found) if baseline and not found.faults else ()
    failures = [miss.message for miss in limits.missed_by(found)]
    failures += [change.message for change in changes if change.regressed]
    notes = tuple(filter(None, (found.label_note, found.label_doubt)))
    has_limits = bool(limits or baseline)
    return replace(found, failures=tuple(failures), notes=notes, has_limits=has_limits), changes
