"""Appending a graph's backward pass to it, and running that."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from onnxq.autodiff.rules import RULES, is_constant
from onnxq.autodiff.tensor import Call, NoRule, Rule, Tensor
from onnxq.autodiff.tracing import Example, Tracer, duplicate, sizing_tensors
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


def backward(
    builder: Builder,
    seeds: Mapping[str, str],
    wrt: Sequence[str],
    examples: Mapping[str, Example],
    overrides: Mapping[str, CustomGradient] | None = None,
) -> tuple[dict[str, str], dict[str, str]]:
    """Append the gradient of Σ (tensor × its seed) with respect to each tensor in `wrt`.

    Returns the name of each tensor's gradient, and the op in the way of each that is blocked.
    A seed is float32 and has its tensor's shape. The new nodes hold for the examples' shapes only.
    """
    for name in seeds:
        if name not in examples:
            raise InputError(f"The graph computes no tensor {name!r}.{nearest(name, examples)}")
    wanted = [name for name in wrt if name in examples and _is_real(examples[name])]
    path, varying = _downstream(builder.nodes, wanted, examples, overrides or {})
    totals = {name: Tensor(builder, seed) for name, seed in seeds.items() if name in varying}
    blocked: dict[str, str] = {}

    def tensor(name: str) -> Tensor:
        """Rules see quantized values, and real numbers of any width, as float32."""
        example = examples.get(name)
        if example is None or example.dtype is None:
            return Tensor(builder, name, example=example)
        dtype = np.float32 if _is_real(example) or name in varying else example.dtype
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
    nodes: Sequence[onnx.NodeProto],
    wanted: Sequence[str],
    examples: Mapping[str, Example],
    overrides: Mapping[str, CustomGradient],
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
            if _is_real(examples[name]) or op == "QuantizeLinear" or examples[name].dtype in types:
                varying.add(name)
        path.append((node, how))
    return path, varying


def _is_real(example: Example) -> bool:
    """Sequences count, since they may hold real numbers."""
    return example.dtype is None or "float" in example.dtype.name


@dataclass(frozen=True)
class _Built:
    session: Session | None  # None where there is nothing to compute
    gradients: dict[str, str]
    seed_shapes: dict[str, tuple[int, ...]]


class Backprop:
    """Gradients of `seeds` with respect to `wrt`, and the forward tensors in `also`.

    The backward pass is built anew for each shape of feed. `blocked` names the op in the way of
    each tensor that got no gradient. `run` fills it in.
    """

    def __init__(
        self,
        builder: Builder,
        inputs: Sequence[onnx.ValueInfoProto],
        seeds: Sequence[str],
        wrt: Sequence[str],
        also: Sequence[str] = (),
        threads: int = 0,
        overrides: Mapping[str, CustomGradient] | None = None,
        arena: bool = False,
    ) -> None:
        self.blocked: dict[str, str] = {}
        self._builder, self._inputs = duplicate(builder), list(inputs)
        self._seeds = {name: self._builder.names.fresh("seed") for name in seeds}
        self._wrt, self._also, self._threads = list(wrt), list(also), threads
        self._overrides, self._arena = dict(overrides or {}), arena
        self._sizing = sizing_tensors(builder, inputs)
        self._tracer: Tracer | None = None
        self._built: dict[Hashable, _Built] = {}

    def run(
        self, feed: Feed, seed_values: Mapping[str, Array]
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        """The gradients and the forward values, by tensor. Tensors may share one array."""
        built, seeded = self._for(feed), dict(feed)
        for name, shape in built.seed_shapes.items():
            if name not in seed_values or np.shape(seed_values[name]) != shape:
                raise InputError(f"The gradient at {name!r} must be given, with shape {shape}.")
            seeded[self._seeds[name]] = np.asarray(seed_values[name], np.float32)
        results = built.session.run(seeded) if built.session else {}
        gradients = {name: results[held] for name, held in built.gradients.items()}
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
        gradients, blocked = backward(builder, self._seeds, self._wrt, examples, self._overrides)
        self.blocked |= blocked
        shapes = {name: examples[name].shape for name in self._seeds}
        values = {name: example.values for name, example in examples.items()}
        fixed = not any(
            sizes_are_doubtful(node.op_type, attributes(node), list(map(values.get, node.input)))
            for node in self._builder.nodes
        )
        inputs = [_declared(value, examples[value.name], fixed) for value in self._inputs]
        inputs += [tensor_info(self._seeds[n], np.float32, shape) for n, shape in shapes.items()]
        outputs = list(dict.fromkeys([*gradients.values(), *self._also]))
        program = builder.finish(inputs, outputs)
        session = Session(program, self._threads, arena=self._arena) if outputs else None
        return _Built(session, gradients, shapes)


def _declared(value: onnx.ValueInfoProto, example: Example, fixed: bool) -> onnx.ValueInfoProto:
    """Fixed sizes let onnxruntime fold the arithmetic on shapes and choose faster kernels."""
    if value.type.HasField("tensor_type"):
        return tensor_info(value.name, example.dtype, [n if fixed else None for n in example.shape])
    return value
