"""The end of every command that writes a model: measure the file, judge it, and hand it over."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx

from onnxq.api.conversion import Conversion
from onnxq.api.drafts import drafted
from onnxq.api.outcome import CurvePoint, Outcome
from onnxq.api.reports import conversion_page
from onnxq.errors import AccuracyError
from onnxq.graph.layers import find_layers
from onnxq.page.content import write_page
from onnxq.pipeline import Quantization, write
from onnxq.place.sites import float_ops
from onnxq.precision.budget import average_bits
from onnxq.precision.defaults import Choices
from onnxq.precision.guard import Health
from onnxq.progress import announce
from onnxq.scheme.plan import Plan
from onnxq.scheme.plan_file import save_plan
from onnxq.scheme.targets import Scheme
from onnxq.verify.compare import Comparison, Subject, compare

_SLOWER = 0.9  # past the noise of a timing


@dataclass(frozen=True, kw_only=True)
class Quantized(Comparison):
    """A written model, measured against the float one."""

    output: Path | None  # None if no file was written
    model: onnx.ModelProto | None  # in place of a file, where no output was named
    calibration_samples: int
    held_back: int  # with none, the figures come from the calibration samples
    plan: Plan
    average_bits: float
    weakest_part: Health
    float_layers: Mapping[str, str]  # each with the reason
    float_ops: Mapping[str, int]  # how many of each other op stay float
    notes: tuple[str, ...]
    failures: tuple[str, ...]
    budget: Outcome | None = None

    @property
    def curve(self) -> tuple[CurvePoint, ...]:
        """With a budget: size against error, from the smallest plan up."""
        return self.budget.curve if self.budget else ()

    @property
    def samples_text(self) -> str:
        measured = f"{self.held_back} held-back samples" if self.held_back else "the same samples"
        return (
            f"Calibrated on {self.calibration_samples} samples. Measured on onnxruntime, on "
            f"{measured}"
        )

    @property
    def passed(self) -> bool:
        return not self.failures

    def to_json(self) -> dict[str, object]:
        return super().to_json() | {
            "output": None if self.output is None else str(self.output),
            "calibration_samples": self.calibration_samples,
            "held_back": self.held_back,
            "average_bits": round(self.average_bits, 3),
            "weakest_part": {
                "name": self.weakest_part.part,
                "sqnr_db": round(self.weakest_part.sqnr_db, 2),
            },
            "float_layers": dict(self.float_layers),
            "float_ops": dict(self.float_ops),
            **({"budget": self.budget.to_json()} if self.budget else {}),
            "notes": list(self.notes),
            "failures": list(self.failures),
            "passed": self.passed,
        }


def deliver(
    conversion: Conversion,
    quantization: Quantization,
    choices: Choices,
    health: Health,
    notes: Sequence[str] = (),
    failures: Sequence[str] = (),
    budget: Outcome | None = None,
) -> Quantized:
    """With failures and no `force`, nothing is written and an AccuracyError carries the figures."""
    job, options = conversion.job, conversion.options
    refused = bool(failures) and not options.force
    with drafted(options.output) as draft:
        announce("Writing the model")
        write(job, quantization, draft)
        comparison = compare(conversion.reference, Subject.of(draft), conversion.judging)
        if found := budget and budget.evaluated:
            # A metric may hold its own ground truth for the evaluation data, so it sees no other.
            comparison = replace(comparison, float_metric=found.float_metric, metric=found.metric)
        if comparison.label_fault:
            notes = [*notes, f"Top-1 was not measured. {comparison.label_fault}"]
        result = Quantized(
            **vars(comparison),
            output=None if refused else options.output,
            model=None if options.output or refused else onnx.load(draft),
            calibration_samples=job.samples.count,
            held_back=len(conversion.held_back or ()),
            plan=choices.plan,
            average_bits=average_bits(find_layers(job.graph), choices.plan),
            weakest_part=health,
            float_layers={
                name: choices.reasons[name] for name in choices.plan if name in choices.reasons
            },
            float_ops=float_ops(quantization.lowered.graph, quantization.placement, job.shapes),
            notes=(*_standing_notes(conversion, quantization, comparison), *notes),
            failures=tuple(failures),
            budget=budget,
        )
        if options.report:
            write_page(conversion_page(conversion, result, draft), options.report)
        if refused:
            raise AccuracyError(
                " ".join([*failures, "No file was written; --force writes it."]), result
            )
        if options.save_plan:
            save_plan(choices.plan, options.save_plan)
    return result


def _standing_notes(
    conversion: Conversion, quantization: Quantization, measured: Comparison
) -> list[str]:
    notes = []
    if conversion.held_back is None:
        notes.append(
            "With under 16 samples, none was held back. These figures come from the calibration "
            "samples and flatter the model: run `onnxq check` on other data."
        )
    if (target := conversion.job.scheme.target) != Scheme().target:
        notes.append(f"The time and kernels are onnxruntime's. On {target.summary} they differ.")
    if not quantization.lowered.input_bits:
        kept_wide = (
            find_layers(quantization.lowered.graph).keys() - quantization.lowered.weight_bits
        )
        small = "No" if kept_wide else "The weights are small, but no"
        notes.append(f"{small} layer uses integer arithmetic.")
    elif measured.speedup < _SLOWER and target == Scheme().target:
        notes.append(
            "On this CPU it ran slower than float. To keep the small weights with float "
            'arithmetic, give the layers an input_bits of "float" in a plan.'
        )
    if len(conversion.job.samples.declared) > len(conversion.job.graph.inputs):
        notes.append(
            "The model draws random numbers or makes discrete choices, which can move an output "
            "without harming it. The weakest part is measured with those held equal."
        )
    return notes
