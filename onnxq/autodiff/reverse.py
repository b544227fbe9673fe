"""Appending a graph's backward pass to it, and running that."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx

from onnxq.autodiff.rules import RULES, is_constant
from onnxq.autodiff.tensor import Call, NoRule, Rule, Tensor
from onnxq.autodiff.tracing import Examples, Inputs, duplicate, sizing_tensors, trace, tracer
from onnxq.errors import InputError, nearest
from onnxq.graph.builder import Builder, attributes, names_read, tensor_info
from onnxq.graph.interface import Array, Feed
from onnxq.graph.program import op_name
from onnxq.prepare.shapes import sizes_are_doubtful
from onnxq.runtime.session import Session

# Each session holds its own copies of the weights.
_SESSIONS_KEPT = 3


@dataclass(frozen=True)
class CustomGradient:
    """Treats a tensor as one op on `inputs`, whatever nodes lie between them."""

    inputs: Sequence[str]
    rule: Rule | None  # None blocks the gradient


Overrides = Mapping[str, CustomGradient]
Arrays = dict[str, Array]
_Run = Callable[[Feed, Mapping[str, Array]], tuple[Arrays, Arrays]]


def backward(
    builder: Builder,
    seeds: Mapping[str, str],
    wrt: Sequence[str],
    examples: Examples,
    overrides: Overrides | None = None,
    blocked: Mapping[str, str] | None = None,
) -> tuple[dict[str, str], dict[str, str]]:
    """Append the gradient of Σ (tensor × its seed) with respect to each tensor in `wrt`.

    Returns the name of each tensor's gradient, and the op in the way of each that is blocked.
    `blocked` has those that are blocked already, by nodes after these.
    A seed is float32 and has its tensor's shape. The new nodes hold for the examples' shapes only.
    """
    for name in seeds:
        if name not in examples:
            raise InputError(f"The graph computes no tensor {name!r}.{nearest(name, examples)}")
    wanted = [name for name in wrt if name in examples and examples[name].real]
    path, varying = _downstream(builder.nodes, wanted, examples, overrides or {})
    totals = {name: Tensor(builder, seed) for name, seed in seeds.items() if name in varying}
    blocked = dict(blocked or {})

    def tensor(name: str) -> Tensor:
        """Rules see quantized values, and real numbers of any width, as float32."""
        example = examples.get(name)
        if example is None or example.dtype is None:
            return Tensor(builder, name, example=example)
        dtype = np.float32 if example.real or name in varying else example.dtype
        return Tensor(builder, Tensor(builder, name, example.dtype).to(dtype).name, dtype, example)

    for node, how in reversed(path):
        gradients = [totals.get(name) for name in node.output]
        cause = next((blocked[name] for name in node.output if name in blocked), None)
        if not cause and not any(gradients):
            continue
        asked = {at: name for at, name in enumerate(how.inputs) if name in varying}
        if cause or how.rule is None:
            blocked |= dict.fromkeys(asked.values(), cause or op_name(node))
            continue
        inputs, outputs = list(map(tensor, how.inputs)), list(map(tensor, node.output))
        for at, name in asked.items():
            try:
                if part := how.rule(Call(inputs, outputs, gradients, attributes(node), at)):
                    totals[name] = totals[name] + part if name in totals else part
            except NoRule:
                blocked[name] = op_name(node)
    found = {name: totals[name].name for name in wanted if name in totals and name not in blocked}
    return found, {name: blocked[name] for name in wanted if name in blocked}


def _downstream(
    nodes: Sequence[onnx.NodeProto], wanted: Sequence[str], examples: Examples, overrides: Overrides
) -> tuple[list[tuple[onnx.NodeProto, CustomGradient]], set[str]]:
    """The nodes, each with its rule, and the tensors that vary with `wanted`."""
    path, varying = [], set(wanted)
    for node in nodes:
        op = op_name(node)
        how = overrides.get(node.output[0]) or CustomGradient(names_read(node), RULES.get(op))
        types = {examples[name].dtype for name in how.inputs if name in varying}
        if not types or (how.rule is None and is_constant(op)):
            continue
        # Quantized values stand for real numbers, so gradients cross them back to QuantizeLinear.
        for name in (name for name in node.output if name in examples):
            if examples[name].real or op == "QuantizeLinear" or examples[name].dtype in types:
                varying.add(name)
        path.append((node, how))
    return path, varying


class Backprop:
    """Gradients of `seeds` with respect to `wrt`, and the forward tensors in `also`.

    The backward pass is built anew for each shape of feed. `blocked` names the op in the way of
    each tensor that got no gradient. `run` fills it in.
    """

    def __init__(
        self,
        builder: Builder,
        inputs: Inputs,
        seeds: Sequence[str],
        wrt: Sequence[str],
        also: Sequence[str] = (),
        overrides: Overrides | None = None,
        arena: bool = False,
        blocked: Mapping[str, str] | None = None,
    ) -> None:
        self.blocked: dict[str, str] = {}
        self._blocked_later = dict(blocked or {})
        self._builder, self._inputs = duplicate(builder), list(inputs)
        self._seeds = {name: self._builder.names.fresh("seed") for name in seeds}
        self._wrt, self._also = list(wrt), list(also)
        self._overrides, self._arena = dict(overrides or {}), arena
        self._sizing = sizing_tensors(builder, inputs)
        self._built: dict[Hashable, _Run] = {}

    def run(self, feed: Feed, seed_values: Mapping[str, Array]) -> tuple[Arrays, Arrays]:
        """The gradients and the forward values, by tensor. Tensors may share one array."""
        # Where shapes follow from the feed's values, only a run tells whether they are new.
        examples = self._trace(feed) if self._sizing else {}
        key = self._key(feed, examples)
        built = self._built.pop(key, None)
        built = built or self._build(examples or trace(self._builder, self._inputs, feed))
        self._built[key] = built
        if len(self._built) > _SESSIONS_KEPT:
            del self._built[next(iter(self._built))]
        return built(feed, seed_values)

    @cached_property
    def _trace(self) -> Callable[[Feed], Examples]:
        return tracer(self._builder, self._inputs)

    def _key(self, feed: Feed, examples: Examples) -> Hashable:
        given = [feed.get(value.name, ()) for value in self._inputs]
        fed = tuple(tuple(map(np.shape, v)) if isinstance(v, list) else np.shape(v) for v in given)
        held = [examples[name].values for name in self._sizing if name in examples]
        bounds = tuple(v.tobytes() for v in held if v is not None and v.dtype.kind == "i")
        return fed, tuple(example.shape for example in examples.values()), bounds

    def _build(self, examples: Examples) -> _Run:
        builder, seeds, also = duplicate(self._builder), self._seeds, self._also
        gradients, blocked = backward(
            builder, seeds, self._wrt, examples, self._overrides, self._blocked_later
        )
        self.blocked |= blocked
        shapes = {name: examples[name].shape for name in seeds}
        inputs = [tensor_info(seeds[name], np.float32, shape) for name, shape in shapes.items()]
        outputs = list(dict.fromkeys([*gradients.values(), *also]))
        program = builder.finish([*self._declared(examples), *inputs], outputs)
        session = Session(program, arena=self._arena) if outputs else None

        def run(feed: Feed, seed_values: Mapping[str, Array]) -> tuple[Arrays, Arrays]:
            for name, shape in shapes.items():
                if name not in seed_values or np.shape(seed_values[name]) != shape:
                    raise InputError(f"The gradient at {name!r} must be given, with shape {shape}.")
            seeded = {seeds[name]: np.asarray(seed_values[name], np.float32) for name in seeds}
            results = session.run(feed | seeded) if session else {}
            found = {name: results[held] for name, held in gradients.items()}
            return found, {name: results[name] for name in also}

        return run

    def _declared(self, examples: Examples) -> Iterator[onnx.ValueInfoProto]:
        """Fixed sizes let onnxruntime fold the arithmetic on shapes and choose faster kernels."""
        values = {name: example.values for name, example in examples.items()}
        doubtful = any(
            sizes_are_doubtful(node.op_type, attributes(node), list(map(values.get, node.input)))
            for node in self._builder.nodes
        )
        for value in self._inputs:
            example, is_tensor = examples[value.name], value.type.HasField("tensor_type")
            sizes = [None if doubtful else size for size in example.shape]
            yield tensor_info(value.name, example.dtype, sizes) if is_tensor else value
