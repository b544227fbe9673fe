"""Building one-node models, and comparing their gradients with finite differences."""

from dataclasses import dataclass, field

import numpy as np
from onnx import helper

from onnxq.autodiff import Backprop
from onnxq.graph.builder import Builder, tensor_info
from onnxq.runtime.session import Session
from tests.support import normal

DELTA = 2e-3


@dataclass(frozen=True)
class Case:
    op: str
    inputs: (
        tuple  # a shape or a float32 array gets a gradient; a list is a constant; None is omitted
    )
    attrs: dict = field(default_factory=dict)
    opset: int = 17
    outputs: int = 1


def case(op, *inputs, opset=17, outputs=1, **attrs):
    return Case(op, inputs, attrs, opset, outputs)


def spaced(*shape, seed=0):
    """Distinct values in (-4, 4), further from each other and from round numbers than DELTA."""
    count = int(np.prod(shape))
    gap = max(8 / (count + 1) // 0.05 * 0.05, 0.05)
    ranks = np.random.default_rng([seed, *shape]).permutation(count) - count // 2
    return (ranks * gap + 0.011 + 0.007 * seed).reshape(shape).astype(np.float32)


def positive(*shape):
    return np.abs(spaced(*shape)) + np.float32(0.5)


def new_builder(opset=17):
    return Builder([helper.make_opsetid("", opset)])


def infos(feed):
    return [tensor_info(name, v.dtype, [None] * v.ndim) for name, v in feed.items()]


def build(case):
    builder, feed, operands = new_builder(case.opset), {}, []
    for at, given in enumerate(case.inputs):
        if isinstance(given, tuple):
            given = spaced(*given, seed=at)
        if isinstance(given, np.ndarray) and given.dtype == np.float32:
            feed[f"x{at}"] = given
            operands.append(f"x{at}")
        elif given is None:
            operands.append("")
        else:
            values = np.asarray(given)
            operands.append(values.astype(np.float32) if values.dtype == np.float64 else values)
    outputs = [f"y{at}" for at in range(case.outputs)]
    domain, _, op = case.op.rpartition(".")
    builder.node(op, operands, outputs, domain=domain or None, **case.attrs)
    return builder, feed, outputs


def check_case(case):
    check_gradients(*build(case))


def check_gradients(builder, feed, outputs, entries=24):
    """Compares up to `entries` entries of each input's gradient with central differences."""
    forward = Session(builder.finish(infos(feed), outputs), threads=1, plain=True)
    results = {n: v for n, v in forward.run(feed).items() if v.dtype.kind == "f"}
    seeds = {name: normal(*values.shape, seed=7) for name, values in results.items()}
    backprop = Backprop(builder, infos(feed), list(seeds), list(feed))
    gradients, _ = backprop.run(feed, seeds)
    assert not backprop.blocked
    # float32 rounds each output by about 1e-7 of its size.
    noise = 4e-7 * max(np.abs(v).max(initial=0) for v in results.values()) / DELTA

    def moved(name, index, delta):
        values = feed[name].copy()
        values.flat[index] += delta
        found = forward.run(feed | {name: values})
        return sum(np.sum(found[n].astype(np.float64) * seed) for n, seed in seeds.items())

    for name, values in feed.items():
        assert gradients[name].shape == values.shape
        picked = np.random.default_rng(0).permutation(values.size)[:entries]
        differences = [
            (moved(name, i, DELTA) - moved(name, i, -DELTA)) / (2 * DELTA) for i in picked
        ]
        got = gradients[name].ravel()[picked]
        np.testing.assert_allclose(got, differences, rtol=5e-3, atol=5 * noise + 1e-4, err_msg=name)
