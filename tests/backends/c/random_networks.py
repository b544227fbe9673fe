"""Seeded networks of integer operations, with the reference's values, and no ONNX behind them."""

import math
from dataclasses import replace
from itertools import cycle

import numpy as np

from onnxq.backends.c.source import write_source
from onnxq.backends.integer.extract import IntegerOutput, Network
from onnxq.backends.integer.network import Operation
from onnxq.backends.integer.reference import as_multipliers, evaluate
from onnxq.numerics.qparams import QParams, QuantSpec

SAMPLES = 2


class RandomNetwork:
    """Each method adds an operation on x. Multipliers suit its sums, so that values stay spread."""

    def __init__(self, seed):
        self.rng, self.values = np.random.default_rng(seed), {}
        self.widths = cycle(self.rng.permutation([2, 3, 4, 5, 6, 7, 8, 0, 0, 9, 16]))  # 0: mixed

    def write(self, folder, results):
        outputs = {str(n): IntegerOutput(o, np.ones(1), 0) for n, o in enumerate(results)}
        network = Network(tuple(self.values), outputs, (), ())
        names = {operation: f"l{index}" for index, operation in enumerate(self.values)}
        return write_source(folder, network, names, self.values, "model")

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def some(self, low, high, count):
        return self.rng.integers(low, high + 1, count).tolist()

    def qparams(self):
        spec = QuantSpec(signed=self.pick(False, True))
        return QParams(1.0, spec.lowest + self.pick(0, 128, *self.some(64, 192, 2)), spec)

    def codes(self, shape, qparams):
        spec = qparams.spec
        return self.rng.integers(spec.lowest, spec.highest + 1, shape).astype(spec.dtype)

    def clamp(self, qparams):
        low, high = self.pick((0, 0), (0, 0), self.some(0, 60, 2))
        return np.int32([qparams.spec.lowest + low, qparams.spec.highest - high])

    def run(self, operation):
        given = [self.values[x] for x in operation.inputs]
        return [evaluate(operation, [x[sample] for x in given]) for sample in range(SAMPLES)]

    def added(self, op, inputs, shape, qparams, attributes=None, **arrays):
        return self.kept(Operation(op, inputs, tuple(shape), qparams, attributes or {}, arrays))

    def kept(self, operation):
        self.values[operation] = self.run(operation)
        return operation

    def summed(self, op, inputs, shape, attributes=None, each=(1,), rounds=True, **arrays):
        """`each` is the shape of the multipliers."""
        arrays["input_zero_points"] = np.int32(
            [x.qparams.zero_point if x.qparams else 0 for x in inputs]
        )
        operation = Operation(op, inputs, tuple(shape), None, attributes or {}, arrays)
        if not rounds:
            return self.kept(operation)
        size = max(np.abs(np.float64(self.run(operation))).mean(), 1)
        ratios = self.rng.uniform(30, 60, each) / size
        if op == "Add":
            ratios = ratios * arrays["multipliers"]
        if self.pick(True, False, False):  # many results then lie halfway
            ratios = 2.0 ** np.rint(np.log2(ratios))
        multipliers, shifts = as_multipliers(ratios, op == "Add")
        qparams = self.qparams()
        arrays |= {"multipliers": multipliers, "shifts": shifts, "clamp": self.clamp(qparams)}
        arrays["output_zero_point"] = np.int32([qparams.zero_point])
        return self.kept(replace(operation, qparams=qparams, arrays=arrays))

    def input(self, *shape):
        operation = Operation("Input", (), shape, self.qparams())
        self.values[operation] = list(self.codes((SAMPLES, *shape), operation.qparams))
        return operation

    def constant(self, *shape):
        qparams = self.qparams()
        return self.added("Constant", (), shape, qparams, values=self.codes(shape, qparams))

    def parameters(self, shape, channels):
        bits = next(self.widths) or self.rng.integers(2, 9, (shape[0],) + (1,) * (len(shape) - 1))
        weights = self.rng.integers(-(2 ** (bits - 1)), 2 ** (bits - 1), shape)
        weights = weights.astype(np.int8 if np.max(bits) <= 8 else np.int16)
        return {"weights": weights, "bias": np.int32(self.some(-999, 999, channels))}

    def window(self, sizes, **fixed):
        """The attributes, and the output's sizes."""
        rank = len(sizes)
        given = {"kernel": self.some(1, 3, rank), "strides": self.some(1, 2, rank)}
        given |= {"dilations": self.some(1, 2, rank), "pads": self.some(0, 2, 2 * rank)} | fixed
        spans = (np.array(given["kernel"]) - 1) * given["dilations"] + 1
        pads = np.reshape(given["pads"], (2, -1)).clip(0, spans - 1)
        pads[1] += (spans - sizes - pads.sum(0)).clip(0)
        counts = (sizes + pads.sum(0) - spans) // given["strides"] + 1
        return given | {"pads": pads.ravel().tolist()}, counts.tolist()

    def conv(self, x, channels=None, groups=1, rounds=True, **fixed):
        channels = channels or groups * self.pick(1, 2, 3, 4, 7, 8, 12)
        given, sizes = self.window(x.shape[2:], **fixed)
        arrays = self.parameters((channels, x.shape[1] // groups, *given["kernel"]), channels)
        shape, given = (x.shape[0], channels, *sizes), given | {"groups": groups}
        return self.summed("Conv", (x,), shape, given, (channels,), rounds, **arrays)

    def same(self, x, size=3, groups=1):
        """A Conv that keeps the shape."""
        ones = [1] * (len(x.shape) - 2)
        window = {"kernel": [size] * len(ones), "pads": [size // 2] * 2 * len(ones)}
        return self.conv(x, x.shape[1], groups, strides=ones, dilations=ones, **window)

    def depthwise(self, x):
        return self.conv(x, x.shape[1], x.shape[1])

    def grouped(self, x):
        return self.conv(x, groups=self.pick(*(n for n in range(1, 9) if x.shape[1] % n == 0)))

    def residual(self, x, rounds=True):
        made = self.same(self.pick(x, self.same(x, 1)), self.pick(1, 3), self.pick(1, x.shape[1]))
        return self.add(*self.pick((x, made), (made, x)), rounds)

    def transposed(self, x):
        groups = self.pick(1, 2 - x.shape[1] % 2)
        given, _ = self.window(x.shape[2:])
        spans = (np.array(given["kernel"]) - 1) * given["dilations"] + 1
        whole = (np.array(x.shape[2:]) - 1) * given["strides"] + spans
        pads = np.reshape(given["pads"], (2, -1)).clip(0, (whole - 1) // 2)
        given |= {"pads": pads.ravel().tolist(), "groups": groups}
        arrays = self.parameters((x.shape[1], 3, *given["kernel"]), 3 * groups)
        shape = (x.shape[0], 3 * groups, *(whole - pads.sum(0)).tolist())
        return self.summed("ConvTranspose", (x,), shape, given, (3 * groups,), **arrays)

    def gemm(self, x, rounds=True):
        channels = self.pick(1, 5, 8)
        arrays = self.parameters((channels, x.shape[-1]), channels)
        return self.summed(
            "Gemm", (x,), (*x.shape[:-1], channels), {}, (channels,), rounds, **arrays
        )

    def other(self, x):
        """Of a shape that broadcasts to that of x."""
        shape = [self.pick(1, size, size) for size in x.shape][self.pick(0, 0, 1) :]
        return self.pick(self.input, self.constant)(*shape)

    def add(self, x, other=None, rounds=True):
        multipliers = np.int32(self.some(2**20, 2**22, 2))
        inputs = (x, other or self.other(x))
        return self.summed("Add", inputs, x.shape, rounds=rounds, multipliers=multipliers)

    def mul(self, x):
        return self.summed("Mul", (self.pick(x, self.other(x), self.other(x)), x), x.shape)

    def matmul(self, x):
        batch = [self.pick(1, size) for size in x.shape[:-2]]
        other = self.input(*self.pick(batch, []), x.shape[-1], 3)
        return self.summed("MatMul", (x, other), (*x.shape[:-1], 3), each=self.pick((1,), (3,)))

    def average_pool(self, x):
        given, sizes = self.window(x.shape[2:])
        return self.summed(
            "AveragePool", (x,), (*x.shape[:2], *sizes), given, self.pick((1,), sizes)
        )

    def global_pool(self, x):
        return self.summed("GlobalAveragePool", (x,), (*x.shape[:2], *[1] * (len(x.shape) - 2)))

    def max_pool(self, x):
        given, sizes = self.window(x.shape[2:])
        return self.added("MaxPool", (x,), (*x.shape[:2], *sizes), x.qparams, given)

    def picked(self, x, *taps):
        """Indices along one or two axes, and the shape that they give."""
        axes, shape = sorted(set(self.some(0, len(x.shape) - 1, 2))), list(x.shape)
        for axis in axes:
            shape[axis] = self.pick(1, shape[axis], shape[axis] + 1)
        indices = {a: self.rng.integers(x.shape[a], size=(shape[a], *taps)) for a in axes}
        return {f"indices_{a}": np.int32(indices[a]) for a in axes}, {"axes": axes}, shape

    def resize(self, x):
        arrays, given, shape = self.picked(x, self.pick(1, 2, 4))
        for axis in given["axes"]:
            taps = arrays[f"indices_{axis}"].shape
            arrays[f"weights_{axis}"] = self.rng.integers(-99, 600, taps, np.int32)
        return self.summed("Resize", (x,), shape, given, **arrays)

    def take(self, x):
        arrays, given, shape = self.picked(x)
        return self.added("Take", (x,), shape, x.qparams, given, **arrays)

    def pad(self, x, pads=None, fill=77):
        pads = pads or self.some(0, 1, 2 * len(x.shape))
        shape = (x.shape + np.reshape(pads, (2, -1)).sum(0)).tolist()
        return self.added("Pad", (x,), shape, x.qparams, {"pads": pads, "fill": fill})

    def padded_conv(self, x):
        pads = [int(at == len(x.shape) + 1) for at in range(2 * len(x.shape))]
        return self.conv(self.pad(x, pads, self.pick(77, *[x.qparams.zero_point] * 2)))

    def concat(self, x):
        axis, shape = self.pick(*range(len(x.shape))), list(x.shape)
        shape[axis] *= 2
        return self.added("Concat", (self.clip(x), x), shape, x.qparams, {"axis": axis})

    def transpose(self, x):
        perm = self.rng.permutation(len(x.shape)).tolist()
        return self.added("Transpose", (x,), [x.shape[a] for a in perm], x.qparams, {"perm": perm})

    def reshape(self, x):
        batch, channels, *sizes = x.shape
        shapes = (batch, channels, math.prod(sizes)), (batch, *sizes, channels), (*x.shape, 1)[:5]
        shape = self.pick(*(s for s in shapes if math.prod(s) == math.prod(x.shape)))
        return self.added("Reshape", (x,), shape, x.qparams)

    def clip(self, x):
        low = x.qparams.spec.lowest
        return self.added("Clip", (x,), x.shape, x.qparams, clamp=np.int32([low + 9, low + 200]))

    def table(self, x, rounds=True):
        axis, qparams = self.pick(None, *range(len(x.shape))), self.qparams()
        given, rows = ({}, ()) if axis is None else ({"axis": axis}, (x.shape[axis],))
        table = self.codes((*rows, 256), qparams)
        if rounds:
            return self.added("Table", (x,), x.shape, qparams, given, table=table)
        return self.added("Table", (x,), x.shape, None, given, table=table * np.int32(-99))

    def sums(self, x):
        """A tensor of int32, which may have been moved."""
        made = self.pick(self.conv, self.gemm, self.add, self.table, self.residual)(x, rounds=False)
        return self.pick(self.max_pool, self.transpose, self.take, lambda same: same)(made)

    def rescale(self, x):
        sums = self.pick(self.sums, self.sums, lambda same: same)(x)
        return self.summed("Rescale", (sums,), sums.shape, each=self.other(sums).shape or (1,))

    def thresholds(self, x):
        sums, qparams, count = self.sums(x), self.qparams(), self.pick(1, 40, 255)
        arrays = {"thresholds": np.sort(self.rng.choice(np.ravel(self.values[sums]), (3, count)))}
        arrays["rows"] = self.rng.integers(0, 3, self.other(sums).shape, np.int32)
        arrays["codes"] = self.codes((3, count + 1), qparams)
        return self.added("Thresholds", (sums,), sums.shape, qparams, **arrays)

    def chains(self, methods, length=4):
        """The ends of chains that use each method once, and a few tensors on the way."""
        results = []
        for index, name in enumerate(self.rng.permutation(methods)):
            if index % length == 0:
                sizes = self.pick(
                    *[self.some(3, 9, 2)] * 3, self.some(5, 30, 1), self.some(2, 4, 3)
                )
                results.append(self.input(self.pick(1, 1, 2), self.pick(1, 3, 6, 8, 16), *sizes))
            elif self.pick(*[False] * 7, True):
                results.append(results[-1])
            results[-1] = getattr(self, name)(results[-1])
        return results


LAYERS = ["conv", "depthwise", "grouped", "residual", "transposed", "gemm", "padded_conv"]
OTHERS = [
    *("add", "mul", "matmul", "average_pool", "global_pool", "max_pool", "resize", "take", "pad"),
    *("concat", "transpose", "reshape", "clip", "table", "rescale", "thresholds"),
]
