"""What is said of a written model, whichever command made it."""

import math

import onnx

from onnxq.api.conversion import Conversion
from onnxq.graph.interface import input_specs
from onnxq.graph.layers import find_layers
from onnxq.graph.watch import pinned_tensors
from onnxq.options.groups import ConversionOptions
from onnxq.options.training import FinetuneOptions
from onnxq.pipeline import Job, Quantization
from onnxq.scheme.targets import Scheme
from onnxq.verify.compare import Comparison

_MOST_NAMED = 5
_SLOWER = 0.9  # past the noise of a timing


def standing_notes(
    conversion: Conversion, quantization: Quantization, measured: Comparison
) -> list[str]:
    notes = []
    if conversion.held_back is None:
        notes.append(
            "With under 16 samples, none was held back. These figures come from the samples that "
            "the model was made with, and flatter it: run `onnxq check` on other data."
        )
    if (target := conversion.job.scheme.target) != Scheme().target:
        notes.append(f"The time and kernels are onnxruntime's. On {target.summary} they differ.")
    notes += shape_notes(conversion.job) + _default_notes(conversion.job.original.proto)
    if not quantization.lowered.input_bits:
        kept_wide = (
            find_layers(quantization.lowered.graph).keys() - quantization.lowered.weight_bits
        )
        small = "No" if kept_wide else "The weights are small, but no"
        notes.append(f"{small} layer uses integer arithmetic.")
    elif measured.speedup < _SLOWER and target == Scheme().target:
        notes.append(_slower_note(conversion.options))
    if pinned_tensors(conversion.job.graph):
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
