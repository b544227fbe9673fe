"""The end of every command that writes a model: measure the file, judge it, and hand it over."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import onnx

from onnxq.errors import AccuracyError
from onnxq.graph.interface import input_specs
from onnxq.graph.layers import find_layers
from onnxq.graph.outputs import pinned_tensors
from onnxq.job import Job
from onnxq.options.commands import FinetuneOptions
from onnxq.options.groups import ConversionOptions
from onnxq.page.content import Section, write_page
from onnxq.place.quantizers import float_ops
from onnxq.plan.budget import stored_average_bits
from onnxq.plan.judge import Selection
from onnxq.plan.outcome import CurvePoint, Outcome
from onnxq.progress import announce as announce
from onnxq.publish.outputs import check_outputs, weights_outputs
from onnxq.publish.outputs import drafted as drafted
from onnxq.publish.reports import conversion_page
from onnxq.spec.model import QuantizedModel
from onnxq.spec.plan import Choices as Choices
from onnxq.spec.plan import Plan
from onnxq.spec.plan_file import save_plan
from onnxq.spec.targets import Scheme
from onnxq.verify.compare import Comparison
from onnxq.verify.compare import Subject as Subject
from onnxq.verify.output_error import PartError

_MOST_NAMED = 5
_SLOWER = 0.9  # past the noise of a timing


def standing_notes(job: Job, quantization: QuantizedModel, measured: Comparison) -> list[str]:
    notes = []
    if job.held_out is None:
        notes.append(
            "With under 16 samples, none was held back. These figures come from the samples that "
            "the model was made with, and flatter it: run `onnxq check` on other data."
        )
    if (target := job.scheme.target) != Scheme().target:
        notes.append(f"The time and kernels are onnxruntime's. On {target.summary} they differ.")
    notes += shape_notes(job) + _default_notes(job.original.proto)
    if not quantization.lowered.input_specs:
        kept_wide = (
            find_layers(quantization.lowered.graph).keys() - quantization.lowered.weight_bits
        )
        small = "No" if kept_wide else "The weights are small, but no"
        notes.append(f"{small} layer uses integer arithmetic.")
    elif measured.speedup < _SLOWER and target == Scheme().target:
        notes.append(_slower_note(job.options))
    if pinned_tensors(job.graph):
        notes.append(
            "The model draws random numbers or makes discrete choices, which can move an output "
            "without harming it. The weakest part is measured with those held equal."
        )
    return notes


def shape_notes(job: Job) -> list[str]:
    target = job.scheme.target
    dynamic = [
        repr(spec.name)
        for spec in input_specs(job.original.proto)
        if spec.shape is None or not all(isinstance(size, int) for size in spec.shape)
    ]
    if target.dynamic_shapes or not dynamic:
        return []
    return [
        f"The target {target.name} wants fixed shapes with a batch of 1, and the shape of "
        f"{', '.join(dynamic)} is dynamic. Fix it with --input-shape."
    ]


def _default_notes(model: onnx.ModelProto) -> list[str]:
    """From IR 4 on, an input with an initializer may be fed, and that is its default."""
    sizes = {tensor.name: math.prod(tensor.dims) for tensor in model.graph.initializer}
    names = sorted((v.name for v in model.graph.input if v.name in sizes), key=sizes.__getitem__)
    if model.ir_version < 4 or not names:
        return []
    listed = ", ".join(map(repr, names[:_MOST_NAMED]))
    listed += f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return [
        f"Inputs with a default value are now constants, and cannot be fed: {listed}. To keep one "
        "as an input, remove its initializer and give it in the data."
    ]


def _slower_note(options: ConversionOptions) -> str:
    slower = "On this CPU it ran slower than float."
    if isinstance(options, FinetuneOptions) and (options.integer or options.from_state):
        return f"{slower} Training in integers keeps every layer in integer arithmetic."
    return (
        f"{slower} To keep the small weights with float arithmetic, give the layers an "
        'input_bits of "float" in a plan.'
    )


@dataclass(frozen=True, kw_only=True)
class Quantized(Comparison):
    """A written model, measured against the float one."""

    output: Path | None  # None if no file was written
    model: onnx.ModelProto | None  # in place of a file, where no output was named
    calibration_samples: int
    held_back: int  # with none, the figures come from the calibration samples
    plan: Plan
    average_bits: float
    weakest_part: PartError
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
        return f"{self._origin_text}. Measured on onnxruntime, on {measured}"

    @property
    def _origin_text(self) -> str:
        return f"Calibrated on {self.calibration_samples} samples"

    @property
    def has_learned(self) -> bool:
        """Whether training has moved the weights, so that a distance from float may be meant."""
        return False

    def training_sections(self) -> list[Section]:
        return []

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


def publish(job: Job, selection: Selection, draft: Path, comparison: Comparison) -> Quantized:
    """With failures and no `force`, nothing is kept and an AccuracyError carries the figures."""
    options, quantization, choices = job.options, selection.model, selection.choices
    notes, failures, budget = selection.notes, selection.failures, selection.budget
    check_outputs(weights_outputs(options.output, draft), (), options.overwrite)
    if own := budget and budget.evaluated and budget.evaluated.measured("metric"):
        # A metric may hold its own ground truth for the evaluation data, so it sees no other.
        comparison = replace(comparison, measurements=(own, *comparison.measurements))
    if comparison.label_fault:
        notes = [*notes, f"Top-1 was not measured. {comparison.label_fault}"]
    if comparison.label_doubt and not comparison.learned_labels:
        notes = [*notes, comparison.label_doubt]
    remarks, faults = selection.judge_file(comparison)
    notes, failures = [*notes, *remarks], [*failures, *faults]
    failures += [fault for fault in comparison.faults if fault not in failures]
    refused = bool(failures) and not options.force
    result: Quantized = (selection.result_type or Quantized)(
        **vars(comparison),
        output=None if refused else options.output,
        model=None if options.output or refused else onnx.load(draft),
        calibration_samples=job.samples.count,
        held_back=len(job.held_out or ()),
        plan=choices.plan,
        average_bits=stored_average_bits(job.graph, choices.plan),
        weakest_part=selection.weakest,
        float_layers={
            name: choices.reasons[name] for name in choices.plan if name in choices.reasons
        },
        float_ops=float_ops(quantization.lowered.graph, quantization.placement, job.shapes),
        notes=(*standing_notes(job, quantization, comparison), *notes),
        failures=tuple(failures),
        budget=budget,
    )
    if options.report:
        write_page(conversion_page(job, result, draft), options.report)
    if refused:
        raise AccuracyError(
            " ".join([*failures, "No file was written; --force writes it."]), result
        )
    if options.save_plan:
        save_plan(choices.plan, options.save_plan)
    return result
