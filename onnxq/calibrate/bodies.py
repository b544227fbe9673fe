"""Samples for the body of an If, Loop or Scan: what it is given each time that it runs."""

import heapq
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.calibrate.samples import Column, MemoryLimit, Samples, declare, float_shapes
from onnxq.calibrate.stream import Stream
from onnxq.calibrate.tuning import TUNING
from onnxq.graph.bodies import as_graph, has_layers
from onnxq.graph.builder import Builder, value_info
from onnxq.graph.edit import bodies, constant, rank, value_readers
from onnxq.graph.interface import Feed, Shapes
from onnxq.graph.outputs import OutputSpec
from onnxq.runtime.session import RuntimeFailure, Session

Scope = tuple[gs.Graph, Samples]
_Step = Callable[[list[Any]], list[Any]]  # runs a body: from its own inputs to its outputs

_STATE_BYTES = 64 * 2**20  # in memory; the rest goes to disk


def sampled_scopes(graph: gs.Graph, samples: Samples) -> Iterator[Scope]:
    """Each body with layers that the samples run, before the graph that holds it.

    Of an If's branches, the one that they run more often comes first.
    """
    holders = [n for n in graph.nodes if n.op in _RUNS and any(map(has_layers, bodies(n)))]
    stream = Stream.of_floats(graph, samples) if holders and samples.count else None
    for node in holders if stream else ():
        assert stream
        given, found = stream.inputs_of(node), list[Scope]()
        for body in filter(has_layers, bodies(node)):
            scope = as_graph(body, graph)
            with suppress(RuntimeFailure):  # as where a carried value changes its rank
                if runs := _runs(node, body, scope, given, samples):
                    found.append((scope, _samples(node, scope, given, runs, samples)))
        for scope, own in sorted(found, key=lambda one: -one[1].count):
            yield from sampled_scopes(scope, own)
    yield graph, samples


def example_shapes(graph: gs.Graph, feed: Feed) -> Shapes:
    """Of the float tensors, those in the bodies that the feed runs too."""
    return with_body_shapes(float_shapes(graph, feed), graph, Samples.of_feed(graph, feed))


def with_body_shapes(shapes: Shapes, graph: gs.Graph, samples: Samples) -> Shapes:
    """The bodies that `shapes` lacks are added, at the first batch that runs each."""
    for scope, own in sampled_scopes(graph, samples):
        known = any(tensor.name in shapes for node in scope.nodes for tensor in node.outputs)
        if scope is not graph and not known:
            shapes = {**float_shapes(scope, own.feed(0), own.declared), **shapes}
    return shapes


def _runs(
    node: gs.Node, body: gs.Graph, scope: gs.Graph, given: dict[str, Column], samples: Samples
) -> list[tuple[int, Feed]]:
    """Some of the body's runs: the batch that each belongs to, and its own inputs."""
    own, results = ([tensor.name for tensor in side] for side in (body.inputs, body.outputs))
    quota, sessions, found = -(-TUNING.body_runs // samples.batches), list[Session](), []
    for batch in range(samples.batches):

        def value(tensor: gs.Tensor, batch: int = batch) -> Any:
            return given[tensor.name][batch] if tensor.name in given else constant(tensor)

        outer = {t.name: value(t) for t in scope.inputs[len(own) :]} if own else {}

        def step(values: list[Any], outer: Feed = outer) -> list[Any]:
            feed = outer | dict(zip(own, values, strict=True))
            if not sessions:
                inputs = [_declared(tensor, feed[tensor.name]) for tensor in scope.inputs]
                sessions.append(Session(Builder.holding(scope).finish(inputs, sorted({*results}))))
            made = sessions[0].run(feed)
            return [made[name] for name in results]

        runs, rng = (
            _RUNS[node.op](node, body, list(map(value, node.inputs)), step),
            samples.rng(batch),
        )
        kept = heapq.nsmallest(quota, islice(runs, TUNING.loop_steps), key=lambda _: rng.random())
        found += [(batch, dict(zip(own, values, strict=True))) for values in kept]
    return found


def _branch(node: gs.Node, body: gs.Graph, operands: list[Any], _: _Step) -> Iterator[list[Any]]:
    if body is node.attrs["then_branch" if operands[0].item() else "else_branch"]:
        yield []


def _loop(_: gs.Node, body: gs.Graph, operands: list[Any], step: _Step) -> Iterator[list[Any]]:
    steps, going, *carried = operands
    going = np.True_ if going is None else going
    for number in range(TUNING.loop_steps if steps is None else steps.item()):
        if not going.item():
            return
        # Each is a scalar or a vector of one, as the body declares it.
        ends = zip(body.inputs, (np.int64(number), going.item()), strict=False)
        values = [*(np.full([1] * (rank(tensor) or 0), value) for tensor, value in ends), *carried]
        yield values
        going, *carried = step(values)[: 1 + len(carried)]


def _scan(node: gs.Node, _: gs.Graph, operands: list[Any], step: _Step) -> Iterator[list[Any]]:
    count = node.attrs["num_scan_inputs"]
    axes, backwards = (
        node.attrs.get(f"scan_input_{k}", [0] * count) for k in ("axes", "directions")
    )
    carried, scanned = operands[:-count], zip(operands[-count:], axes, backwards, strict=True)
    sequences = [np.moveaxis(whole, axis, 0)[:: -1 if back else 1] for whole, axis, back in scanned]
    for slices in zip(*sequences, strict=True):
        yield (values := [*carried, *map(np.array, slices)])
        carried = step(values)[: len(carried)]


_RUNS = {"If": _branch, "Loop": _loop, "Scan": _scan}


def _samples(
    node: gs.Node,
    scope: gs.Graph,
    given: dict[str, Column],
    runs: list[tuple[int, Feed]],
    outer: Samples,
) -> Samples:
    """Each run is a batch. The body is judged by what it returns, as if that were the model's."""
    batches, memory = [batch for batch, _ in runs], MemoryLimit(_STATE_BYTES)
    inputs = {t.name: given[t.name].picked(batches) for t in scope.inputs if t.name in given}
    for index, (_, feed) in enumerate(runs):
        for name, value in feed.items():
            inputs.setdefault(name, Column(memory))[index] = value
    declared = [_declared(tensor, inputs[tensor.name][0]) for tensor in scope.inputs]
    specs = {t.name: OutputSpec() for t in scope.outputs if t.dtype == np.float32}
    for inner, result in zip(scope.outputs, node.outputs, strict=False) if node.op == "If" else ():
        if result.name in outer.specs:
            specs[inner.name] = outer.specs[result.name]
        elif not value_readers(result):
            specs.pop(inner.name, None)
    counts = tuple(outer.counts[batch] for batch in batches)
    return Samples(inputs, declared, counts, list(specs), outer.seed, outer.values, specs)


def _declared(tensor: gs.Tensor, value: Any) -> Any:
    """Inference may have left a body's tensor untyped. A sequence or an optional keeps its type."""
    plain = tensor.dtype is None or isinstance(tensor.dtype, np.dtype)
    return declare(tensor.name, value) if plain else value_info(tensor)
