"""The checks during a conversion: of each rewritten float graph, and of each built model."""

from collections.abc import Callable, Iterator, Set
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.backends.onnx.writer import emit
from onnxq.calibrate.outputs import float_outputs
from onnxq.calibrate.samples import Samples
from onnxq.data import Dataset
from onnxq.errors import InputError
from onnxq.graph.builder import as_program
from onnxq.graph.interface import Array, Feed
from onnxq.graph.outputs import OutputSpec, pinned_tensors
from onnxq.graph.program import Program
from onnxq.graph.read import has_quantizers
from onnxq.graph.trained import without_rounding
from onnxq.prepare import load_standard, run_passes
from onnxq.progress import announce
from onnxq.runtime.session import RuntimeFailure, Session
from onnxq.spec.model import QuantizedModel
from onnxq.spec.targets import Scheme
from onnxq.verify import TUNING
from onnxq.verify.fidelity import as_array
from onnxq.verify.output_error import AIM_DB, OutputError, PartError, decibels

Rewritten = TypeVar("Rewritten")

_LOOKED_AT, _MOST_SHAPES, _BATCH = 16, 3, 4
_FIRST_TOKENS, _NEXT_TOKENS = 13, 3


class Reference:
    """The user's model's outputs on a batch, and on a sample of each other shape."""

    def __init__(self, original: Program, data: Dataset) -> None:
        singles: dict[object, Feed] = {}
        for batch in data.take(_LOOKED_AT).batches(1):
            shapes = tuple(getattr(value, "shape", ()) for value in batch.feed.values())
            singles.setdefault(shapes, batch.feed)
        if has_quantizers(original.proto):
            session = Session(as_program(without_rounding(load_standard(original))))
        else:
            session = Session(original)
        feeds = list(singles.values())[:_MOST_SHAPES]
        self._runs = [run for feed in feeds for run in _runs(session, feed, data)]
        with suppress(RuntimeFailure):  # a batch of 1 may be built into a Reshape
            feed = [batch.feed for batch in data.take(_BATCH).batches(_BATCH)][-1]
            self._runs += _runs(session, feed, data)
        self.original = original

    def likeness_db(self, model: gs.Graph | Program) -> float:
        """The SQNR of the output that differs most. A model that fails to run has none."""
        try:
            model = model if isinstance(model, Program) else as_program(without_rounding(model))
            session = Session(model)
            results = [(expected, session.run(feed)) for feed, expected in self._runs]
        except RuntimeFailure:
            return -np.inf
        return min(
            _likeness_db([(as_array(one[name]), as_array(other[name])) for one, other in results])
            for name in results[0][0]
        )

    def faithful_graph(self, prepared: gs.Graph) -> gs.Graph:
        """The prepared graph, made again without any pass that changed its results."""
        start = partial(load_standard, self.original)
        return self.rewritten(start, run_passes, lambda graph: graph, prepared)

    def rewritten(
        self,
        start: Callable[[], Rewritten],
        run_passes: Callable[[Rewritten, Set[str]], Iterator[str]],
        graph_of: Callable[[Rewritten], gs.Graph],
        done: Rewritten,
    ) -> Rewritten:
        """`done` if it keeps the function. Otherwise it is made again without the passes that
        change it. `run_passes` yields after each pass that did something.
        """
        without = frozenset[str]()
        if (reached := self.likeness_db(graph_of(done))) >= TUNING.same_db:
            return done
        least = min(self._starting_db(graph_of(start())) - TUNING.tolerance_db, TUNING.same_db)
        while reached < least:
            done = start()
            passes = run_passes(done, without)
            culprit = next((p for p in passes if self.likeness_db(graph_of(done)) < least), None)
            if culprit is None:
                break
            without |= {culprit}
        return done

    def _starting_db(self, graph: gs.Graph) -> float:
        if (reached := self.likeness_db(graph)) >= AIM_DB:
            return reached
        half = any(getattr(t.dtype, "itemsize", 0) == 2 for t in [*graph.inputs, *graph.outputs])
        if half or self.likeness_db(self.original) < TUNING.same_db:  # the model's own noise
            return reached
        raise InputError(
            "The model gives other results once it is in float32 and at an opset that can be "
            "quantized. Export it again in float32, with opset 17 or later."
        )


def _runs(session: Session, feed: Feed, data: Dataset) -> list[tuple[Feed, dict[str, Any]]]:
    """A decoder gets a few tokens, since its logits are large, and then more against its cache."""
    decoder = data.decoder
    if not (decoder and data.token_rows) or decoder.fixed_length:
        return [(feed, session.run(feed))]
    name = decoder.tokens.name
    first = decoder.completed({name: feed[name][..., :_FIRST_TOKENS]})
    runs = [(first, outputs := session.run(first))]
    for count in (_NEXT_TOKENS, 1) if decoder.caches else ():
        later = decoder.completed({name: feed[name][..., -count:]} | decoder.left_by(outputs))
        with suppress(RuntimeFailure):  # some take only one token at a time after the first run
            return [*runs, (later, session.run(later))]
    return runs


def _likeness_db(pairs: list[tuple[Array, Array]]) -> float:
    if any(expected.shape != got.shape for expected, got in pairs):
        return -np.inf
    if pairs[0][0].dtype.kind != "f":
        differing = sum(int(np.sum(expected != got)) for expected, got in pairs)
        # A near tie may fall either way.
        return decibels(1, (differing / max(sum(e.size for e, _ in pairs), 1)) ** 2)
    likeness = np.inf
    for axis in {-1, min(1 - pairs[0][0].ndim, -1)}:  # whichever of them has the channels
        error = OutputError("", OutputSpec(axes=(axis,)))
        for pair in pairs:
            error.add(*pair)
        whole, *channel = error.parts()
        leeway = [part.error_db + TUNING.channel_leeway_db for part in channel]
        likeness = min(likeness, whole.sqnr_db, *leeway)
    return likeness


class OutputCheck:
    """Runs a built model on onnxruntime, against the float one, on every watched part."""

    def __init__(self, graph: gs.Graph, samples: Samples, scheme: Scheme) -> None:
        self.samples, self._scheme = samples, scheme
        self._returned = {tensor.name for tensor in graph.outputs}
        self._pinned = bool(pinned_tensors(graph))
        self._reference = float_outputs(graph, samples)
        for name, (values, _) in self._reference.items():
            if any(v.size for v in values) and all(np.isnan(v).all() for v in values):
                raise InputError(
                    f"The float model gives only NaN in {name!r} on these samples. Check that they "
                    "are prepared as the model takes them."
                )

    def parts(self, model: QuantizedModel) -> list[PartError]:
        if not self._reference:
            return []
        announce("Checking the outputs")
        program = emit(model, self._scheme).finish(self.samples.declared, list(self._reference))
        session = Session(program, as_written=self._scheme.target.as_written)
        errors = {
            name: OutputError(name, spec, "output" if name in self._returned else "tensor")
            for name, spec in self.samples.specs.items()
        }
        for batch in range(self.samples.batches):
            for name, got in session.run(self.samples.feed(batch)).items():
                expected, numbers = (side[batch] for side in self._reference[name])
                if got.shape != expected.shape:  # as of a Loop that ends by its values
                    continue
                if self._pinned:  # the float model's choices may not suit this one's values
                    got = np.where(got == expected, got, np.nan_to_num(got, posinf=0, neginf=0))
                errors[name].add(expected, got, numbers)
        return [part for error in errors.values() for part in error.parts()]
