"""The start of every command that writes a model: read, prepare, sample, and plan."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import onnx_graphsurgeon as gs

from onnxq.calibrate.samples import (
    Samples,
    choose_batch_size,
    computed_values,
    example_feed,
    float_shapes,
)
from onnxq.calibrate.specs import check_kinds
from onnxq.calibrate.statistics import collect_statistics
from onnxq.commands.inputs import check_room_for_widths, open_samples, scheme_for
from onnxq.commands.outputs import (
    Output,
    check_outputs,
    model_outputs,
    plan_outputs,
    report_outputs,
    throwaway,
)
from onnxq.data import Dataset
from onnxq.errors import InputError
from onnxq.graph.layers import Layer, find_layers
from onnxq.graph.outputs import pinned_tensors
from onnxq.graph.pinning import pin_inputs, pin_outputs
from onnxq.graph.program import Program
from onnxq.graph.read import ModelSource, model_files, read_model
from onnxq.job import Job, faithful_graph, write
from onnxq.options.groups import SAMPLES, ConversionOptions
from onnxq.plan.defaults import Choices, check_all_integer, complete_plan
from onnxq.plan.guard import OutputCheck
from onnxq.prepare import prepare
from onnxq.progress import announce
from onnxq.spec.model import QuantizedModel
from onnxq.spec.plan_file import load_plan, masks_path
from onnxq.verify.compare import Evaluation, Subject, reference_specs
from onnxq.verify.equivalence import Reference
from onnxq.verify.metrics import Specs

_FAST_SAMPLES = 32
# A model that computes few values per sample gets few patches from each, and can afford more.
_SMALL_MODEL_VALUES, _SMALL_MODEL_SAMPLES = 2**19, 1024


@dataclass(frozen=True)
class Conversion:
    job: Job
    options: ConversionOptions
    choices: Choices  # the user's plan and options, completed by the default rules
    reference: Subject
    seen: Dataset  # all that may be calibrated or trained on
    held_out: Dataset | None
    guard: OutputCheck

    @property
    def pinned(self) -> bool:
        """Whether random draws or discrete choices keep two whole models from being compared."""
        return bool(pinned_tensors(self.job.graph))

    @property
    def has_float_output(self) -> bool:
        return any(getattr(t.dtype, "kind", "") == "f" for t in self.job.graph.outputs)

    @cached_property
    def specs(self) -> Specs:
        """Of the model's own outputs, which the guard may watch under other names."""
        known = self.guard.samples.specs
        if all(tensor.name in known for tensor in self.job.graph.outputs):
            return known
        return {**reference_specs(self.reference, self.seen, self.options.output_kind), **known}

    @property
    def judging(self) -> Dataset:
        """The held-back samples, or where there are too few for that, the seen ones."""
        return self.held_out or self.seen

    @cached_property
    def evaluation(self) -> Evaluation:
        return Evaluation(self.reference, self.judging, self.specs)

    @contextmanager
    def trial(self, quantization: QuantizedModel) -> Iterator[Subject]:
        """The model as a temporary file, to be measured."""
        with throwaway(self.options.output) as path:
            write(self.job, quantization, path)
            yield Subject.of(path)


def layers_to_quantize(graph: gs.Graph) -> dict[str, Layer]:
    if layers := find_layers(graph):
        return layers
    raise InputError(
        "The model has nothing to quantize: no Conv, ConvTranspose, Gemm, MatMul, embedding "
        "or recurrent layer with constant float weights."
    )


def check_paths(
    model: ModelSource,
    options: ConversionOptions,
    other_outputs: Sequence[Output] = (),
    other_inputs: tuple[object, ...] = (),
) -> None:
    inputs = [*model_files(model), options.data, options.config, options.plan, *other_inputs]
    inputs += [masks_path(options.plan)] if options.plan else []
    own = model_outputs(options.output) + plan_outputs(options.save_plan)
    outputs = [*own, *report_outputs(options.report), *other_outputs]
    check_outputs(outputs, inputs, options.overwrite)


def prepare_model(shipped: Program, options: ConversionOptions) -> tuple[Program, gs.Graph]:
    """The model with the shapes that the options pin, and its prepared graph."""
    original = pin_inputs(shipped, dict(options.input_shape))
    graph = prepare(original)
    original = pin_outputs(original, graph) if options.input_shape else original
    return original, graph


def start_conversion(
    model: ModelSource,
    options: ConversionOptions,
    other_outputs: Sequence[Output] = (),
    other_inputs: tuple[object, ...] = (),
    training: bool = False,
    all_integer: bool = False,
) -> Conversion:
    """Training keeps all of the data, and calibrates on a draw from it."""
    source = options.require("data")
    check_paths(model, options, other_outputs, other_inputs)

    announce("Preparing the model")
    shipped = read_model(model)
    original, graph = prepare_model(shipped, options)
    layers_to_quantize(graph)
    check_kinds(options.output_kind, original.proto)

    announce("Reading the data")
    limit = None if training else options.max_samples or _SMALL_MODEL_SAMPLES
    data = open_samples(source, options, [original.proto], limit, options.seed, training, original)
    data = data.shuffled(options.seed) if training else data
    reference = Reference(original, data)
    graph, _ = faithful_graph(original, graph, reference)
    scheme = scheme_for(options, original, graph, all_integer or training)
    given = load_plan(options.plan, layers_to_quantize(graph)) if options.plan else None
    example = example_feed(data)
    shapes = float_shapes(graph, example)
    small = not training and computed_values(graph, shapes) <= _SMALL_MODEL_VALUES
    most = options.max_samples or (_SMALL_MODEL_SAMPLES if small else SAMPLES)
    data = data if training else data.take(most)
    data.check_varies()
    seen, held_out = data.hold_out(options.seed)
    thorough = options.effort != "fast"
    calibration = seen.take(most if thorough else min(most, _FAST_SAMPLES))
    batch_size = choose_batch_size(graph, shapes, calibration)
    samples = Samples.read(
        graph, shapes, calibration, batch_size, options.seed, options.output_kind
    )
    metadata = data.preprocess.to_metadata() if data.preprocess else {}
    job = Job(
        original,
        graph,
        example,
        shapes,
        samples,
        collect_statistics(graph, samples),
        scheme,
        thorough,
        metadata,
        reference,
    )

    choices = complete_plan(
        graph, shapes, scheme, job.statistics, given, options.weight_bits, options.activation_bits
    )
    if given:
        check_room_for_widths(options, graph, given, choices.plan)
    if options.all_integer:
        check_all_integer(graph, scheme)
    if held_out:
        samples = Samples.read(
            graph, shapes, held_out.take(most), batch_size, options.seed, specs=samples.specs
        )
    return Conversion(
        job, options, choices, Subject.of(model, shipped), seen, held_out, OutputCheck(job, samples)
    )
