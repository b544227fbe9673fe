"""Running two models side by side."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx.helper import tensor_dtype_to_np_dtype

from onnxq.autodiff.tracing import sizing_tensors
from onnxq.backends import ONNX, Backend, backend_of
from onnxq.backends.onnx import load_onnx, timed_onnx
from onnxq.calibrate.samples import Column, MemoryLimit, example_feed, takes_batches, values_in
from onnxq.calibrate.specs import Kinds, check_kinds, output_specs
from onnxq.data import Batch, Dataset
from onnxq.data.parts import arrays_in
from onnxq.errors import InputError, LabelError, first_few
from onnxq.graph.builder import Builder
from onnxq.graph.edit import bodies
from onnxq.graph.interface import Array, Feed, fed_inputs, input_specs
from onnxq.graph.load import load_graph
from onnxq.graph.outputs import MOST_PARTS, TOKEN_LOGITS, OutputSpec
from onnxq.graph.program import Program, model_nodes
from onnxq.graph.read import ModelSource, has_quantizers
from onnxq.progress import announce
from onnxq.runtime.session import RuntimeFailure, count_kernels, has_random_ops, latencies
from onnxq.verify import TUNING
from onnxq.verify.decoding import SPEEDUPS, Run, speeds_and_memory, token_scores, with_own_cache
from onnxq.verify.fidelity import Fidelity, as_array, fidelity_of, real_rows, with_classes
from onnxq.verify.figures import Measurement
from onnxq.verify.metrics import Compared, Outputs, Specs
from onnxq.verify.scorer import Scorer

_DYNAMIC = "DynamicQuantizeLinear"


@dataclass(frozen=True)
class Subject:
    """A model to measure. A file is run as it is on disk."""

    runnable: Program | Path
    interface: onnx.ModelProto  # without the weights
    bytes: int
    path: Path | None = None
    backend: Backend = ONNX

    @classmethod
    def of(
        cls,
        source: ModelSource,
        program: Program | None = None,
        original: onnx.ModelProto | None = None,
    ) -> "Subject":
        backend = backend_of(source, original)
        program = program or backend.read(source)
        if isinstance(source, onnx.ModelProto):
            return cls(program, program.proto, source.ByteSize())
        # Random ops get seeds, so that both models draw the same numbers.
        runnable = program if has_random_ops(program.proto) else Path(source)
        return cls(runnable, program.proto, backend.size(Path(source)), Path(source), backend)

    def runner(self) -> Callable[[Feed], dict[str, Any]]:
        """Loads the model. Feeds and outputs are in float, also where its own are integers."""
        model = self.runnable
        return self.backend.load(model) if isinstance(model, Path) else load_onnx(model)

    def timed(self, feed: Feed) -> Callable[[], object]:
        model = self.runnable
        return (
            self.backend.timed(model, feed) if isinstance(model, Path) else timed_onnx(model, feed)
        )

    def kernels(self) -> tuple[int, int]:
        model = self.runnable
        return self.backend.kernels(model) if isinstance(model, Path) else count_kernels(model)

    def reference_runner(self) -> Callable[[Feed], dict[str, Any]]:
        """Another tool's Q and DQ nodes run as they are written. Fused, they may saturate."""
        foreign = has_quantizers(self.interface) and self.interface.producer_name != "onnxq"
        return load_onnx(self.runnable, plain=True) if foreign else self.runner()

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
    """A quantized model's accuracy, size and speed, and the verdict on them."""

    bytes: int
    float_bytes: int
    seconds: float  # per run of one sample, or per token of a decoder, on one thread
    float_seconds: float
    integer_kernels: int
    float_kernels: int
    runtime: str = ONNX.runtime  # of the quantized model
    running: tuple[Measurement, ...] = ()  # a decoder's tokens per second, and its memory
    notes: tuple[str, ...] = ()
    failures: tuple[str, ...] = ()  # a sentence for each limit that was missed
    has_limits: bool = False  # the user set one, or gave a baseline

    @property
    def passed(self) -> bool:
        return not self.failures

    @property
    def megabytes(self) -> float:
        return self.bytes / 1e6

    @property
    def speedup(self) -> float:
        return self.float_seconds / self.seconds

    @property
    def speedups(self) -> list[Measurement]:
        """A decoder's, for its prompt and for decoding."""
        speeds = (m for m in self.running if m.figure in SPEEDUPS)
        return [Measurement(SPEEDUPS[m.figure], m.value / (m.float_value or 1)) for m in speeds]

    def measured(self, name: str) -> Measurement | None:
        own = (m for m in [*self.running, *self.speedups] if m.figure.name == name)
        return super().measured(name) or next(own, None)


@dataclass
class Evaluation:
    """The float model on some data, which any number of quantized models are measured against."""

    reference: Subject
    data: Dataset
    specs: Specs
    metric: Scorer | None = None  # the user's own, which decides what the labels mean
    keeps_outputs: bool = True  # of the float model, so that it runs only once
    made_up: bool = False  # the data then serves for timing, and says nothing of the accuracy
    _kept: dict[int, dict[str, Column]] = field(default_factory=dict, init=False)  # by batch size

    def fidelity(self, candidate: Subject) -> Fidelity:
        check_same_interface(self.reference.interface, candidate.interface)
        labelled = None if self.metric else self.data
        batches = with_classes(self._side_by_side(candidate), self.specs, labelled)
        try:
            found = fidelity_of(
                batches, self.specs, self.metric, (self.reference.path, candidate.path)
            )
        except LabelError as error:
            if self.data.needs_labels or not self.data.labelled:
                raise
            self.data = self.data.without_labels(str(error))
            return self.fidelity(candidate)
        return replace(found, label_note=self._label_note(found), ragged=self.reference.ragged)

    def _label_note(self, found: Fidelity) -> str:
        data = self.data
        if not data.label_fault or (data.has_targets and (self.metric or found.rmse is not None)):
            return ""
        targets = " A regressor's targets need the first output's shape, and must follow it."
        return f"Top-1 was not measured. {data.label_fault}{targets if data.has_targets else ''}"

    def compare(self, candidate: Subject) -> Comparison:
        """The fidelity, with both models' sizes and times."""
        fidelity = Fidelity(0, ()) if self.made_up else self.fidelity(candidate)
        feed = example_feed(self.data)
        announce("Timing both models")
        running = self._running(candidate, feed)
        if speeds := [m for m in running if m.figure in SPEEDUPS]:
            float_seconds, seconds = 1 / (speeds[-1].float_value or 1), 1 / speeds[-1].value
        else:
            float_seconds, seconds = latencies(self.reference.timed(feed), candidate.timed(feed))
        integer_kernels, float_kernels = candidate.kernels()
        return Comparison(
            **vars(fidelity),
            bytes=candidate.bytes,
            float_bytes=self.reference.bytes,
            seconds=seconds,
            float_seconds=float_seconds,
            integer_kernels=integer_kernels,
            float_kernels=float_kernels,
            runtime=candidate.backend.runtime,
            running=tuple(running),
        )

    def _running(self, candidate: Subject, feed: Feed) -> list[Measurement]:
        """A decoder that takes no prompt of its own is timed as any model is."""
        if (decoder := self.data.decoder) and decoder.takes_text and candidate.backend is ONNX:
            models = self.reference.runnable, candidate.runnable
            with suppress(RuntimeFailure):
                return speeds_and_memory(decoder, feed[decoder.tokens.name], models, self._is_huge)
        return []

    @cached_property
    def _is_huge(self) -> bool:
        return self.reference.bytes > TUNING.side_by_side_bytes

    def _as_used(self, run: Run) -> Run:
        decoder = self.data.decoder
        return partial(with_own_cache, run, decoder) if decoder and self.data.token_rows else run

    @cached_property
    def _batch_size(self) -> int:
        if self.data.decoder:  # a row's logits are far larger than its tokens
            return 1
        fitting = TUNING.batch_values // max(values_in(example_feed(self.data)), 1)
        size = min(fitting, TUNING.largest_batch)
        return size if size > 1 and takes_batches(self.reference.runnable, self.data) else 1

    @cached_property
    def _large_batch_size(self) -> int:
        """Where Python would take longer over each batch than the models do."""
        most = len(self.data) // TUNING.fewest_batches
        if most <= self._batch_size or self._batch_size < TUNING.largest_batch:
            return self._batch_size
        feed = example_feed(self.data)
        values = values_in(feed) + values_in(self.reference.reference_runner()(feed))
        integers = sum(array.size for _, array in arrays_in(feed) if array.dtype.kind != "f")
        fitting = TUNING.small_batch_values // (values + integers * TUNING.values_per_integer + 1)
        return max(min(most, fitting), self._batch_size)

    def _side_by_side(self, candidate: Subject) -> Iterator[Compared]:
        from_table = all(part.label_column for part in self.data.parts)
        # A dynamic scale is shared by its batch, so a large one would cost accuracy.
        dynamic = any(node.op_type == _DYNAMIC for node in model_nodes(candidate.interface))
        known = next(iter(self._kept), 0)  # the size in which the float model has run already
        size = self._batch_size if dynamic else known or self._large_batch_size
        if candidate.backend is not ONNX:  # its shapes are fixed
            size = 1
        if self._is_huge and self.keeps_outputs and size not in self._kept:
            deque(self.float_outputs(size), maxlen=0)
        run, done = self._as_used(candidate.runner()), 0
        for batch, expected in self.float_outputs(size):
            announce("Comparing with float", done, len(self.data))
            outputs = run(batch.feed)
            got = {name: real_rows(values, batch) for name, values in outputs.items()}
            before, after = (
                {name: side.pop(name) for name in self.data.cache_outputs}
                for side in (expected, got)
            )
            decoder, tokens = self.data.decoder, None
            if decoder and self.specs.get(decoder.logits, OutputSpec()).tokens:
                tokens = token_scores(decoder, batch.feed, expected, got, self.data.token_rows)
            images = not decoder and any(map(_is_image, batch.feed.values()))
            if from_table:
                name, first = next(iter(expected.items()))
                if not (self.metric and self.metric.runs_model):
                    self.data.check_names(_fewest_classes(first, self.specs.get(name), batch))
                batch = _shaped_like(first, batch)
            yield Compared(
                batch.count,
                expected,
                got,
                labels=batch.labels,
                targets=batch.targets,
                elements=_elements(outputs),
                images=images,
                ragged=self.reference.ragged,
                tokens=tokens,
                caches=(before, after),
            )
            done += batch.count

    def float_outputs(self, size: int) -> Iterator[tuple[Batch, Outputs]]:
        """All batches are kept or none, since a model's random draws follow from earlier runs."""
        batches = enumerate(self.data.batches(size))
        if size in self._kept:
            for index, batch in batches:
                yield batch, {name: column[index] for name, column in self._kept[size].items()}
            return
        run, room = (
            self._as_used(self.reference.reference_runner()),
            TUNING.kept_in_all if self.keeps_outputs else 0,
        )
        kept = defaultdict[str, Column](partial(Column, MemoryLimit(TUNING.kept_in_memory)))
        for index, batch in batches:
            outputs = {name: real_rows(values, batch) for name, values in run(batch.feed).items()}
            room -= sum(values.nbytes for values in outputs.values())
            if room > 0:
                for name, values in outputs.items():
                    kept[name][index] = values.copy()  # the original holds the session's arena
            yield batch, outputs
        self._kept = {size: kept} if room > 0 else {}


def _fewest_classes(output: Array, spec: OutputSpec | None, batch: Batch) -> int:
    """How many classes the output shows at least, also to a metric that reads it by itself."""
    if output.size == batch.count:  # class numbers, or the score of one class against another
        return int(output.max()) + 1 if output.dtype.kind in "iu" else 2
    return output.size // batch.count if spec and spec.may_be_classes else 0


def _shaped_like(output: Array, batch: Batch) -> Batch:
    """A column of labels takes the shape of a column of results, so that neither broadcasts."""
    if output.size != batch.count:
        return batch
    given = batch.labels, batch.targets
    labels, targets = (None if each is None else each.reshape(output.shape) for each in given)
    return replace(batch, labels=labels, targets=targets)


def _is_image(values: Any) -> bool:
    """A batch of them, or one in colour, as torchvision's detectors take it."""
    shape = getattr(values, "shape", ())
    return len(shape) == 4 or (len(shape) == 3 and 3 in shape[::2])


def _elements(outputs: dict[str, Any]) -> Outputs:
    """For each output that is a short sequence of tensors, the element that each value is of."""
    return {
        name: np.repeat(np.arange(len(values)), [element.size for element in values])
        for name, values in outputs.items()
        if isinstance(values, list)
        and 1 < len(values) <= MOST_PARTS
        and isinstance(values[0], np.ndarray)
    }


def reference_specs(reference: Subject, data: Dataset, kinds: Kinds = ()) -> dict[str, OutputSpec]:
    """What each output holds, from a random few of the samples."""
    check_kinds(kinds, reference.interface)
    decoder, names = data.decoder, {value.name for value in reference.interface.graph.output}
    if decoder and not kinds and names == {decoder.logits, *decoder.cache_outputs}:
        return {decoder.logits: TOKEN_LOGITS}  # which spares loading a large model once more
    run = reference.reference_runner()
    runs = (
        (batch, {name: as_array(values) for name, values in run(batch.feed).items()})
        for batch in data.shuffled(0).batches(1)
    )
    first = next(runs)  # the runtime refuses a malformed model before its graph is read
    outputs = [t for t in reference.outline.outputs if t.name not in data.cache_outputs]
    return output_specs(outputs, chain([first], runs), kinds, decoder)


def check_same_interface(reference: onnx.ModelProto, candidate: onnx.ModelProto) -> None:
    inputs = [{spec.name for spec in input_specs(model)} for model in (reference, candidate)]
    outputs = [{v.name for v in model.graph.output} for model in (reference, candidate)]
    for side, (wanted, found) in {"inputs": inputs, "outputs": outputs}.items():
        if wanted != found:
            own = (sorted(map(repr, names)) for names in (wanted - found, found - wanted))
            missing, extra = (first_few(names, 4) or "none" for names in own)
            raise InputError(
                f"The models have different {side}. Only in the float one: {missing}. Only in the "
                f"quantized one: {extra}. Give the float model that it was made from."
            )
