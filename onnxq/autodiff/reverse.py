"""The reverse sweep: appends a graph's backward pass to it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType

import numpy as np
import onnx

from onnxq.autodiff.rules import CONSTANT_OPS, RULES
from onnxq.autodiff.tracing import Example
from onnxq.autodiff.value import NoRule, Rule, Step, Value, unchanged
from onnxq.errors import InputError, nearest
from onnxq.graph.builder import Builder, attributes, names_read
from onnxq.graph.ops import op_named
from onnxq.graph.program import op_name


@dataclass(frozen=True)
class Gradients:
    of: dict[str, str]  # tensor -> its gradient, which tensors may share with each other or a seed
    blocked: dict[str, str]  # tensor -> the op without a rule that lies between it and a seed


@dataclass(frozen=True)
class Fused:
    """Treats a tensor as one op on `inputs`, whatever nodes lie between them."""

    inputs: Sequence[str]
    rule: Rule


Overrides = Mapping[str, Rule | Fused]
NO_OVERRIDES: Overrides = MappingProxyType({})


def straight_through(source: str) -> Fused:
    """The override that hands a tensor's gradient to `source` as it is."""
    return Fused([source], unchanged)


@dataclass(frozen=True)
class _Link:
    node: onnx.NodeProto
    op: str
    inputs: Sequence[str]
    rule: Rule | None


def backward(
    builder: Builder,
    seeds: Mapping[str, str],
    wrt: Sequence[str],
    examples: Mapping[str, Example],
    overrides: Overrides = NO_OVERRIDES,
) -> Gradients:
    """Append the gradient of Σ (tensor × its seed) with respect to each tensor in `wrt`.

    A seed is float32 and has its tensor's shape. The new nodes hold for the examples' shapes only.
    """
    for name in seeds:
        if name not in examples:
            raise InputError(f"The graph computes no tensor {name!r}.{nearest(name, examples)}")
    wanted = [name for name in wrt if name in examples and _is_real(examples[name])]
    links, varying = _links(builder.nodes, wanted, examples, overrides)
    sweep = _Sweep(builder, examples, varying)
    sweep.totals |= {name: Value(builder, seed) for name, seed in seeds.items() if name in varying}
    for link in reversed(links):
        sweep.cross(link)
    reached = [name for name in wanted if name in sweep.totals and name not in sweep.blocked]
    return Gradients(
        {name: sweep.totals[name].name for name in reached},
        {name: sweep.blocked[name] for name in wanted if name in sweep.blocked},
    )


def _links(
    nodes: Sequence[onnx.NodeProto],
    wanted: Sequence[str],
    examples: Mapping[str, Example],
    overrides: Overrides,
) -> tuple[list[_Link], set[str]]:
    """The nodes and the tensors that vary with `wanted`."""
    links, varying = [], set(wanted)
    for node in nodes:
        link = _link(node, overrides.get(node.output[0]))
        sources = [name for name in link.inputs if name in varying]
        if not sources or (link.rule is None and _is_constant(link.op)):
            continue
        # Codes stand for real numbers, so gradients cross them on the way to QuantizeLinear.
        codes = {examples[name].dtype for name in sources}
        made = [name for name in node.output if name in examples]
        varying.update(
            name
            for name in made
            if _is_real(examples[name])
            or link.op == "QuantizeLinear"
            or examples[name].dtype in codes
        )
        links.append(link)
    return links, varying


def _link(node: onnx.NodeProto, override: Rule | Fused | None) -> _Link:
    op = op_name(node)
    if isinstance(override, Fused):
        return _Link(node, op, override.inputs, override.rule)
    return _Link(node, op, names_read(node), override or RULES.get(op))


def _is_constant(op: str) -> bool:
    return op in CONSTANT_OPS or op_named(op).random


def _is_real(example: Example) -> bool:
    """Sequences count, since they may hold real numbers."""
    return example.dtype is None or "float" in example.dtype.name


class _Sweep:
    def __init__(self, builder: Builder, examples: Mapping[str, Example], varying: set[str]):
        self.builder, self.examples, self.varying = builder, examples, varying
        self.totals: dict[str, Value] = {}
        self.blocked: dict[str, str] = {}

    def cross(self, link: _Link) -> None:
        """Carry the gradients at a node's outputs to its inputs."""
        outputs = link.node.output
        gradients = [self.totals.get(name) for name in outputs]
        cause = next((self.blocked[name] for name in outputs if name in self.blocked), None)
        if not cause and not any(gradients):
            return
        asked = {at: name for at, name in enumerate(link.inputs) if name in self.varying}
        if cause or link.rule is None:
            self.blocked |= dict.fromkeys(asked.values(), cause or link.op)
            return
        operands, results = ([self._value(n) for n in side] for side in (link.inputs, outputs))
        for at, name in asked.items():
            try:
                part = link.rule(Step(operands, results, gradients, attributes(link.node), at))
            except NoRule:
                self.blocked[name] = link.op
                continue
            if part:
                self.totals[name] = self.totals[name] + part if name in self.totals else part

    def _value(self, name: str) -> Value:
        """Rules see codes, and real numbers of any width, as float32."""
        value = Value(self.builder, name, example := self.examples.get(name))
        if example is None or example.dtype is None or example.dtype == np.float32:
            return value
        if _is_real(example) or name in self.varying:
            return Value(self.builder, value.to_float().name, example)
        return value
