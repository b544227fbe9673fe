"""Runs a graph's backward pass, building it anew for each shape of feed."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from onnxq.autodiff.reverse import NO_OVERRIDES, Gradients, Overrides, backward
from onnxq.autodiff.tracing import Example, Tracer, duplicate, sizing_tensors
from onnxq.errors import InputError
from onnxq.graph.builder import Builder, attributes, tensor_info
from onnxq.graph.inference import sizes_are_doubtful
from onnxq.graph.interface import Array, Feed
from onnxq.runtime.session import Session

# Each session holds its own copies of the weights.
_SESSIONS_KEPT = 3


@dataclass(frozen=True)
class _Built:
    session: Session | None  # None where there is nothing to compute
    gradients: Gradients
    seed_shapes: dict[str, tuple[int, ...]]


class Backprop:
    """Gradients of `seeds` with respect to `wrt`, and the forward tensors in `also`.

    `blocked` names the op in the way of each tensor that got no gradient. `run` fills it in.
    """

    def __init__(
        self,
        builder: Builder,
        inputs: Sequence[onnx.ValueInfoProto],
        seeds: Sequence[str],
        wrt: Sequence[str],
        also: Sequence[str] = (),
        threads: int = 0,
        overrides: Overrides = NO_OVERRIDES,
        arena: bool = False,
    ) -> None:
        self.blocked: dict[str, str] = {}
        self._builder, self._inputs = duplicate(builder), list(inputs)
        self._seeds = {name: self._builder.names.fresh("seed") for name in seeds}
        self._wrt, self._also, self._threads = list(wrt), list(also), threads
        self._overrides, self._arena = dict(overrides), arena
        self._sizing = sizing_tensors(builder, inputs)
        self._tracer: Tracer | None = None
        self._built: dict[Hashable, _Built] = {}

    def run(
        self, feed: Feed, seed_values: Mapping[str, Array]
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        """The gradients and the forward values, by tensor. Tensors may share one array."""
        built = self._for(feed)
        self.blocked |= built.gradients.blocked
        seeded = dict(feed)
        for name, shape in built.seed_shapes.items():
            if name not in seed_values or np.shape(seed_values[name]) != shape:
                raise InputError(f"The gradient at {name!r} must be given, with shape {shape}.")
            seeded[self._seeds[name]] = np.asarray(seed_values[name], np.float32)
        results = built.session.run(seeded) if built.session else {}
        gradients = {name: results[held] for name, held in built.gradients.of.items()}
        return gradients, {name: results[name] for name in self._also}

    def _for(self, feed: Feed) -> _Built:
        # Where shapes follow from the feed's values, only a run tells whether they are new.
        examples = self._trace(feed) if self._sizing else None
        key = self._key(examples) if examples else self._feed_key(feed)
        built = self._built.pop(key, None) or self._build(examples or self._trace(feed))
        self._built[key] = built
        if len(self._built) > _SESSIONS_KEPT:
            del self._built[next(iter(self._built))]
        return built

    def _feed_key(self, feed: Feed) -> Hashable:
        given = [feed.get(value.name, ()) for value in self._inputs]
        return tuple(tuple(map(np.shape, v)) if isinstance(v, list) else np.shape(v) for v in given)

    def _key(self, examples: Mapping[str, Example]) -> Hashable:
        held = [examples[name].values for name in self._sizing if name in examples]
        bounds = tuple(v.tobytes() for v in held if v is not None and v.dtype.kind == "i")
        return tuple(example.shape for example in examples.values()), bounds

    def _trace(self, feed: Feed) -> dict[str, Example]:
        tracer = self._tracer or Tracer(self._builder, self._inputs, self._threads)
        self._tracer = tracer if self._sizing else None
        return tracer.run(feed)

    def _build(self, examples: Mapping[str, Example]) -> _Built:
        builder = duplicate(self._builder)
        gradients = backward(builder, self._seeds, self._wrt, examples, self._overrides)
        shapes = {name: examples[name].shape for name in self._seeds}
        values = {name: example.values for name, example in examples.items()}
        fixed = not any(
            sizes_are_doubtful(node.op_type, attributes(node), list(map(values.get, node.input)))
            for node in self._builder.nodes
        )
        inputs = [_declared(value, examples[value.name], fixed) for value in self._inputs]
        inputs += [tensor_info(self._seeds[n], np.float32, shape) for n, shape in shapes.items()]
        outputs = list(dict.fromkeys([*gradients.of.values(), *self._also]))
        program = builder.finish(inputs, outputs)
        session = Session(program, self._threads, arena=self._arena) if outputs else None
        return _Built(session, gradients, shapes)


def _declared(value: onnx.ValueInfoProto, example: Example, fixed: bool) -> onnx.ValueInfoProto:
    """Fixed sizes let onnxruntime fold the arithmetic on shapes and choose faster kernels."""
    if value.type.HasField("tensor_type"):
        return tensor_info(value.name, example.dtype, [n if fixed else None for n in example.shape])
    return value
