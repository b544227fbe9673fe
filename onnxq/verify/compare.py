"""Running two models side by side."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx.helper import tensor_dtype_to_np_dtype

from onnxq.autodiff.tracing import sizing_tensors
from onnxq.backends.onnx.records import IntegerIO
from onnxq.calibrate.samples import example_feed, takes_batches, values_in
from onnxq.calibrate.specs import Kinds, check_kinds, output_specs
from onnxq.data import Batch, Dataset
from onnxq.errors import InputError, LabelError, brief
from onnxq.graph.builder import Builder
from onnxq.graph.edit import bodies
from onnxq.graph.interface import Array, fed_inputs, input_specs
from onnxq.graph.load import load_graph
from onnxq.graph.output_kinds import OutputSpec
from onnxq.graph.program import Program
from onnxq.graph.read import ModelSource, read_model
from onnxq.graph.save import model_bytes
from onnxq.progress import announce
from onnxq.runtime.measure import count_kernels, latencies
from onnxq.runtime.session import Session, has_random_ops
from onnxq.verify.fidelity import Fidelity, Tally, as_array, real_rows

# (every output by name, the labels or None) -> a score that is higher for a better model.
# It is called once per model with all samples, since few metrics are a mean over batches.
Metric = Callable[[dict[str, Array | list[Array]], Array | list[Array] | None], float]


def apply_metric(
    metric: Metric, outputs: Sequence[dict[str, Array]], labels: Sequence[Array]
) -> float:
    """From each batch's outputs and labels. The metric's own exceptions pass through."""
    joined = {name: _joined([batch[name] for batch in outputs]) for name in outputs[0]}
    answer = metric(joined, _joined(labels) if labels else None)
    try:
        score = float(answer)
    except (TypeError, ValueError):
        score = math.nan
    if not math.isfinite(score):
        raise InputError(
            f"The metric returned {brief(repr(answer), 60)}. "
            "Return one finite number, higher for a better model."
        )
    return score


def _joined(batches: Sequence[Array]) -> Array | list[Array]:
    """One array along the first axis, or a list where the batches' other sizes differ."""
    alike = len({batch.shape[1:] for batch in batches}) == 1
    return np.concatenate([np.atleast_1d(b) for b in batches]) if alike else list(batches)


Outputs = dict[str, Array]
Specs = Mapping[str, OutputSpec]

_VALUES_PER_BATCH = 2**20  # of the inputs
_LARGEST_BATCH = 16


@dataclass(frozen=True)
class Subject:
    """A model to measure. A file is run as it is on disk."""

    runnable: Program | Path
    interface: onnx.ModelProto  # without the weights
    bytes: int
    path: Path | None = None

    @classmethod
    def of(cls, source: ModelSource, program: Program | None = None) -> "Subject":
        program = program or read_model(source)
        if isinstance(source, onnx.ModelProto):
            return cls(program, program.proto, source.ByteSize())
        # Random ops get seeds, so that both models draw the same numbers.
        runnable = program if has_random_ops(program.proto) else Path(source)
        return cls(runnable, program.proto, model_bytes(Path(source)), Path(source))

    @cached_property
    def outline(self) -> gs.Graph:
        """The graph, with zeros that take no memory in place of its weights."""
        zeros = {
            t.name: np.broadcast_to(np.zeros((), tensor_dtype_to_np_dtype(t.data_type)), t.dims[:])
            for t in self.interface.graph.initializer
        }
        return load_graph(Program(self.interface, zeros))

    @cached_property
    def ragged(self) -> bool:
        """Whether a size may follow from values, as a detector's count of boxes does."""
        hidden = self.interface.functions or any(map(bodies, self.outline.nodes))
        inputs = fed_inputs(self.interface.graph)
        return bool(hidden or sizing_tensors(Builder.holding(self.outline), inputs))


@dataclass(frozen=True, kw_only=True)
class Comparison(Fidelity):
    bytes: int
    float_bytes: int
    seconds: float  # per run of one sample, on one thread
    float_seconds: float
    integer_kernels: int
    float_kernels: int

    @property
    def megabytes(self) -> float:
        return self.bytes / 1e6

    @property
    def speedup(self) -> float:
        return self.float_seconds / self.seconds

    def to_json(self) -> dict[str, object]:
        figures = {
            "sqnr_db": _rounded(self.sqnr_db),
            "kl": _rounded(self.kl, 6),
            "agreement": _rounded(self.agreement),
            "float_top1": _rounded(self.float_top1),
            "top1": _rounded(self.top1),
            "float_metric": self.float_metric,
            "metric": self.metric,
        }
        return {key: value for key, value in figures.items() if value is not None} | {
            "megabytes": self.megabytes,
            "float_megabytes": self.float_bytes / 1e6,
            "speedup": round(self.speedup, 2),
            "integer_kernels": self.integer_kernels,
            "float_kernels": self.float_kernels,
            "samples": self.samples,
            "outputs": {
                o.name: {
                    "sqnr_db": _rounded(o.sqnr_db),
                    "channel_sqnr_db": _rounded(o.channel.sqnr_db if o.channel else None),
                    "equal": _rounded(o.equal),
                    "reshaped": _rounded(o.reshaped),
                }
                for o in self.outputs
            },
        }


def compare(
    reference: Subject,
    candidate: Subject,
    data: Dataset,
    metric: Metric | None = None,
    specs: Specs | None = None,
) -> Comparison:
    fidelity = measure_fidelity(reference, candidate, data, metric, specs)
    announce("Timing both models")
    float_seconds, seconds = latencies(
        *(
            (s.runnable, IntegerIO.of(s.interface).encode(example_feed(data)))
            for s in (reference, candidate)
        )
    )
    kernels = count_kernels(candidate.runnable)
    return Comparison(
        **vars(fidelity),
        bytes=candidate.bytes,
        float_bytes=reference.bytes,
        seconds=seconds,
        float_seconds=float_seconds,
        integer_kernels=kernels.integer,
        float_kernels=kernels.floating,
    )


def measure_fidelity(
    reference: Subject,
    candidate: Subject,
    data: Dataset,
    metric: Metric | None = None,
    specs: Specs | None = None,
) -> Fidelity:
    """Only a metric makes this keep the outputs. It also takes over the meaning of the labels."""
    specs = reference_specs(reference, data) if specs is None else specs
    try:
        found = _fidelity(reference, candidate, data, metric, specs)
    except LabelError as error:
        if data.needs_labels:
            raise
        data = data.without_labels(str(error))
        found = _fidelity(reference, candidate, data, metric, specs)
    return replace(found, label_fault=data.label_fault, ragged=reference.ragged)


def reference_specs(reference: Subject, data: Dataset, kinds: Kinds = ()) -> Specs:
    """What each output holds, from a random few of the samples."""
    model, session = reference.interface, Session(reference.runnable)
    check_kinds(kinds, model)
    ports = IntegerIO.of(model)
    runs = (
        (b, {n: as_array(v) for n, v in ports.decode(session.run(ports.encode(b.feed))).items()})
        for b in data.shuffled(0).batches(1)
    )
    first = next(runs)  # the runtime refuses a malformed model before its graph is read
    return output_specs(reference.outline.outputs, chain([first], runs), kinds)


def _fidelity(
    reference: Subject, candidate: Subject, data: Dataset, metric: Metric | None, specs: Specs
) -> Fidelity:
    tally = Tally(specs)
    kept: tuple[list[Outputs], list[Outputs]] = [], []
    labels: list[Array] = []
    for batch, expected, got in side_by_side(reference, candidate, data):
        started = tally.samples > 0
        tally.add(expected, got, replace(batch, labels=None) if metric else batch)
        if metric:
            kept[0].append(expected)
            kept[1].append(got)
            labels += [] if batch.labels is None else [batch.labels]
        elif not started and tally.classes and tally.classes.axis is not None:
            data.check_labels(next(iter(expected.values())).shape[tally.classes.axis])
    if metric is None:
        return tally.total()
    before, after = (apply_metric(metric, outputs, labels) for outputs in kept)
    return replace(tally.total(), float_metric=before, metric=after)


def side_by_side(
    reference: Subject, candidate: Subject, data: Dataset
) -> Iterator[tuple[Batch, Outputs, Outputs]]:
    check_same_interface(reference.interface, candidate.interface)
    size = _batch_size(reference, data)
    sessions = [Session(subject.runnable, arena=True) for subject in (reference, candidate)]
    ports = [IntegerIO.of(subject.interface) for subject in (reference, candidate)]
    names, done = sessions[0].outputs, 0
    for batch in data.batches(size):
        announce("Comparing with float", done, len(data))
        expected, got = (
            {
                name: real_rows(value, batch)
                for name, value in io.decode(session.run(io.encode(batch.feed), names)).items()
            }
            for session, io in zip(sessions, ports, strict=True)
        )
        yield batch, expected, got
        done += batch.count


def check_same_interface(reference: onnx.ModelProto, candidate: onnx.ModelProto) -> None:
    inputs = [sorted(spec.name for spec in input_specs(model)) for model in (reference, candidate)]
    outputs = [
        sorted(value.name for value in model.graph.output) for model in (reference, candidate)
    ]
    for side, (wanted, found) in {"inputs": inputs, "outputs": outputs}.items():
        if wanted != found:
            raise InputError(
                f"The float model has the {side} {wanted}, and the quantized one {found}. "
                "Give the float model that it was made from."
            )


def _batch_size(reference: Subject, data: Dataset) -> int:
    size = min(_VALUES_PER_BATCH // max(values_in(example_feed(data)), 1), _LARGEST_BATCH)
    return size if size > 1 and takes_batches(reference.runnable, data) else 1


def _rounded(value: float | None, digits: int = 2) -> float | None:
    return None if value is None else round(value, digits)
