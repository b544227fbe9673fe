"""What stays the same while a conversion tries its plans."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx

from onnxq.backends import backend_for, files_of
from onnxq.calibrate import Calibration
from onnxq.calibrate.specs import Kinds
from onnxq.errors import InputError
from onnxq.files import check_writable, staged
from onnxq.graph.layers import Layer, find_layers
from onnxq.graph.outputs import pinned_tensors
from onnxq.graph.program import Program
from onnxq.options.commands import FinetuneOptions
from onnxq.options.groups import ConversionOptions
from onnxq.place.joins import with_float_joins
from onnxq.progress import announce
from onnxq.spec.model import QuantizedModel
from onnxq.spec.plan import Choices
from onnxq.spec.targets import Scheme
from onnxq.verify.compare import Evaluation, Subject, reference_specs
from onnxq.verify.equivalence import OutputCheck, Reference


@dataclass(frozen=True)
class Job(Calibration):
    options: ConversionOptions
    scheme: Scheme
    choices: Choices  # the user's plan and options, completed by the default rules
    source: Subject  # the user's own model, which every verdict compares with
    original: Program  # the same, with the shapes that the options pin
    reference: Reference  # what each rewritten float graph must still compute
    output_check: OutputCheck
    evaluation: Evaluation

    @classmethod
    def of(
        cls,
        calibration: Calibration,
        options: ConversionOptions,
        scheme: Scheme,
        choices: Choices,
        source: Subject,
        reference: Reference,
    ) -> "Job":
        scheme = with_float_joins(scheme, calibration.graph, calibration.seen)
        evaluation = _evaluation(calibration, source, options.output_kind)
        _share_outputs(evaluation, calibration)
        return cls(
            **vars(calibration),
            options=options,
            scheme=scheme,
            choices=choices,
            source=source,
            original=reference.original,
            reference=reference,
            output_check=OutputCheck(calibration.graph, calibration.judging_samples, scheme),
            evaluation=evaluation,
        )

    @property
    def thorough(self) -> bool:
        return self.options.effort != "fast"

    @property
    def fits_sparingly(self) -> bool:
        """Whether the user has limited the fit's effort or its samples."""
        return bool(self.options.max_samples) or not self.thorough

    @property
    def trains_in_integers(self) -> bool:
        return isinstance(self.options, FinetuneOptions) and self.options.integer

    @cached_property
    def layers(self) -> dict[str, Layer]:
        return find_layers(self.graph)

    @contextmanager
    def draft(self, model: QuantizedModel) -> Iterator[Subject]:
        """The model as a file that becomes the output, unless the block raises."""
        announce("Writing the model")
        output, inputs = self.options.output, files_of(self.source.path) if self.source.path else []
        earlier = _own_weights(output) if output else []
        with drafted(output) as path:
            written = self.written(model, path)
            names = [file.name for file in files_of(path)[1:]]
            weights = [Path(os.path.realpath(output)).with_name(n) for n in names] if output else []
            check_writable(weights, inputs)
            yield written
        for file in earlier:
            with suppress(OSError):
                if not any(map(file.samefile, [*weights, *inputs])):
                    file.unlink()

    @contextmanager
    def trial(self, model: QuantizedModel) -> Iterator[Subject]:
        """The model as a temporary file, to be measured."""
        with _throwaway(self.options.output) as path:
            yield self.written(model, path)

    def written(self, model: QuantizedModel, path: Path) -> Subject:
        backend = backend_for(self.scheme.target)
        backend.write(model, self.scheme, self.original, self.metadata, path)
        return Subject.of(path)


def _evaluation(calibration: Calibration, source: Subject, kinds: Kinds) -> Evaluation:
    seen, specs = calibration.seen, calibration.judging_samples.specs
    if not calibration.samples.count:
        return Evaluation(source, seen, {}, made_up=True)
    # The output check may watch the model's own outputs under other names.
    if not {tensor.name for tensor in calibration.graph.outputs} <= {*specs, *seen.cache_outputs}:
        specs = {**reference_specs(source, seen, kinds), **specs}
    return Evaluation(source, calibration.judging, specs)


def _share_outputs(evaluation: Evaluation, calibration: Calibration) -> None:
    """Where the output check watches only outputs, one float pass serves it and the evaluation."""
    graph, samples, data = calibration.graph, calibration.judging_samples, evaluation.data
    plain = {*samples.watched} <= {t.name for t in graph.outputs} and not pinned_tensors(graph)
    if not plain or data.decoder or samples.outputs or samples.count != len(data):
        return
    if samples.keeps_outputs(graph, calibration.shapes):
        for index, (batch, outputs) in enumerate(evaluation.float_outputs(max(samples.counts))):
            if not batch.padding:
                samples.outputs[index] = {name: outputs[name].copy() for name in samples.watched}


def _own_weights(model: Path) -> list[Path]:
    """The external data that onnxq wrote with an earlier model of this name."""
    with suppress(InputError):  # it may be any file, or none
        own = [file for file in files_of(model)[1:] if file.name == f"{model.name}.data"]
        if own and onnx.load(model, "protobuf", load_external_data=False).producer_name == "onnxq":
            return own
    return []


def drafted(output: Path | None) -> AbstractContextManager[Path]:
    """A path to write the model to. It becomes `output`, or without one is thrown away."""
    return staged(output) if output else _throwaway(None)


@contextmanager
def _throwaway(output: Path | None) -> Iterator[Path]:
    """A temporary path with the name of `output`, which a model with external data records."""
    with TemporaryDirectory(prefix="onnxq-") as folder:
        yield Path(folder) / (output.name if output else "model.onnx")
