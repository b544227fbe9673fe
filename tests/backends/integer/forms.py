"""Small float models that, between them, hold every form that the emitter writes in integers."""

from functools import cache
from pathlib import Path

import numpy as np

import onnxq
from tests.support import normal, text_model

MODELS = Path(__file__).parents[3] / "models"


def weights(**shapes):
    """Of a size that keeps activations near 1. Names that start with b are biases."""
    return {
        name: normal(*shape, seed=seed, std=0.3 if name[0] == "b" else np.prod(shape[1:]) ** -0.5)
        for seed, (name, shape) in enumerate(shapes.items())
    }


def form(shape, body, outputs="float[N, ?] y", **constants):
    return text_model(f"form (float[N, {shape}] x) => ({outputs}) {{ {body} }}", **constants)


IMAGE = "float[N, ?, ?, ?] y"
FORMS = {
    "residual": form(
        "3, 12, 12",
        """a = Conv <pads = [1, 1, 1, 1]> (x, w1, b1)  r = Clip(a, zero, six)
        d = Conv <group = 24, strides = [2, 2], auto_pad = "SAME_UPPER"> (r, w2)  e = Relu(d)
        p = Conv(e, w3, b3)  t = Conv <dilations = [2, 1], pads = [2, 0, 2, 2], group = 2> (p, w4)
        s = Add(p, t)  u = Relu(s)  g = Conv <pads = [0, 0, 1, 1]> (u, w5)
        h = MaxPool <kernel_shape = [2, 2]> (g)
        m = GlobalAveragePool(h)  f = Flatten(m)  y = Gemm <transB = 1> (f, w6, b6)""",
        **weights(w1=(24, 3, 3, 3), b1=(24,), w2=(24, 1, 3, 3), w3=(32, 24, 1, 1), b3=(32,)),
        **weights(w4=(32, 16, 3, 3), w5=(8, 32, 2, 2), w6=(5, 8), b6=(5,)),
        zero=0.0,
        six=6.0,
    ),
    "functions": form(
        "4, 5, 5",
        """a = Conv(x, w1, b1)  m = GlobalAveragePool(a)  e = Conv(m, w2)  g = Sigmoid(e)
        s = Mul(a, g)  c = Conv(s, w3)  h = HardSwish(c)  k = Conv(h, w4)
        l = LeakyRelu <alpha = 0.1> (k)  n = Conv(l, w5)  t = Tanh(n)  o = Conv(t, w6)
        p = PRelu(o, slopes)  y = Conv(p, w7)""",
        IMAGE,
        **weights(w1=(8, 4, 1, 1), b1=(8,), **{f"w{i}": (8, 8, 1, 1) for i in range(2, 8)}),
        slopes=normal(8, 1, 1),
    ),
    "joins": form(
        "4, 9, 9",
        """a = Conv(x, w1, b1)  p, q = Split <axis = 1> (a, halves)  c = Conv(q, w2)  r = Relu(c)
        j = Concat <axis = -3> (p, q, r)  k = Conv(j, w3)  l = Add(k, a)  o = Add(l, offsets)
        m = MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 0, 0],
                     ceil_mode = 1> (o)
        v = AveragePool <kernel_shape = [3, 3], pads = [1, 1, 1, 1], count_include_pad = 1> (m)
        y = Conv(v, w4)  z = Concat <axis = 1> (l, c)""",
        IMAGE + ", float[N, ?, ?, ?] z",
        **weights(w1=(8, 4, 1, 1), b1=(8,), w2=(4, 4, 1, 1), w3=(8, 12, 1, 1), w4=(3, 8, 1, 1)),
        halves=[4, 4],
        offsets=normal(8, 9, 9),
    ),
    "moves": form(
        "4, 4, 4",
        """a = Conv(x, w1, b1)  d = DepthToSpace <blocksize = 2> (a)  u = Resize(d, , twice)
        s = Slice(u, starts, ends, axes, steps)  p = Pad <mode = "reflect"> (s, pads)
        c = Conv(p, w2)  e = Pad(c, uneven)  t = Transpose <perm = [0, 3, 1, 2]> (e)
        f = Flatten(t)  y = Gemm(f, w3)""",
        **weights(w1=(8, 4, 1, 1), b1=(8,), w2=(3, 2, 3, 3)),
        w3=normal(4 * 4 * 8, 4, std=0.1),
        twice=[1.0, 1, 2, 2],
        starts=[-2, 1],
        ends=[-99, 13],
        axes=[2, -1],
        steps=[-3, 2],
        pads=[0, 0, 1, 0, 0, 0, 0, 2],
        uneven=[0, 1, 0, 2, 0, 0, 0, 0],
    ),
    "transposed": form(
        "4, 5, 5",
        """a = ConvTranspose <strides = [2, 2], pads = [1, 1, 1, 1],
                              output_padding = [1, 0]> (x, w1, b1)
        r = Relu(a)  y = ConvTranspose <strides = [1, 3]> (r, w2)""",
        IMAGE,
        **weights(w1=(4, 6, 3, 3), b1=(6,), w2=(6, 2, 2, 3)),
    ),
    "sequence": form(
        "4, 16",
        """c = Conv <pads = [1, 1], strides = [2]> (x, w1, b1)  a = MatMul(c, w2)  b = Add(a, b2)
        r = Relu(b)  k = MatMul(r, w3)  t = Transpose <perm = [0, 2, 1]> (k)  s = MatMul(r, t)
        y = MatMul(s, w4)""",
        "float[N, ?, ?] y",
        **weights(w1=(6, 4, 3), b1=(6,), w2=(8, 8), b2=(8,), w3=(8, 8), w4=(6, 3)),
    ),
}
# Integer only where scales are fine enough for the gates' own qparams.
GATES = form(
    "4, 5, 5",
    """a = Conv(x, w1, b1)  h = HardSwish(a)  m = GlobalAveragePool(h)  e = Conv(m, w2)
    g = HardSigmoid(e)  s = Mul(h, g)  c = Conv(s, w3)  i = Sigmoid(c)  j = Mul(c, i)
    y = Conv(j, w4)""",
    IMAGE,
    **weights(w1=(8, 4, 1, 1), b1=(8,), **{f"w{i}": (8, 8, 1, 1) for i in range(2, 5)}),
)
# Their weights are no powers of two, so they round within one unit and not exactly.
INEXACT = form(
    "4, 6, 6",
    """a = Conv(x, w1, b1)  u = Resize <mode = "linear"> (a, , thrice)  c = Conv(u, w2)
    v = AveragePool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (c)
    y = Conv(v, w2)""",
    IMAGE,
    **weights(w1=(4, 4, 1, 1), b1=(4,), w2=(4, 4, 1, 1)),
    thrice=[1.0, 1, 3, 1.5],
)


def perceptron(activation, outputs="float[N, ?] y", **constants):
    """`activation` makes h from the first layer's a."""
    body = f"a = Gemm <transB = 1> (x, w1, b1)  {activation}  y = Gemm <transB = 1> (h, w2)"
    return form("12", body, outputs, **weights(w1=(16, 12), b1=(16,), w2=(4, 16)), **constants)


def convolutions(between):
    """`between` makes h from the first layer's a."""
    body = f"a = Conv(x, w1, b1)  {between}  y = Conv(h, w2)"
    shapes = {"w1": (8, 4, 1, 1), "b1": (8,), "w2": (4, 8, 1, 1), "w3": (8, 8, 1, 1)}
    return form("4, 6, 6", body, IMAGE, **weights(**shapes))


# In each, a function reads a sum that the model does not round.
FUNCTIONS_OF_SUMS = {
    **{op: perceptron(f"h = {op}(a)") for op in ("Tanh", "Elu", "HardSwish", "Softplus")},
    "slopes": perceptron("h = PRelu(a, slopes)", slopes=normal(16)),
    "gelu": perceptron(
        "s = Div(a, root)  e = Erf(s)  p = Add(e, one)  m = Mul(a, p)  h = Mul(m, half)",
        root=2**0.5,
        one=1.0,
        half=0.5,
    ),
    "shuffled": perceptron(
        "r = Reshape(a, square)  t = Transpose <perm = [0, 2, 1]> (r)  e = Elu(t)  h = Flatten(e)",
        square=[-1, 4, 4],
    ),
    "silu": form(
        "3, 12",
        "m = MatMul(x, w1)  a = Add(m, b1)  s = Sigmoid(a)  h = Mul(a, s)  y = MatMul(h, w2)",
        "float[N, ?, ?] y",
        **weights(w1=(12, 16), b1=(16,), w2=(16, 4)),
    ),
    "residual": convolutions("r = Relu(a)  c = Conv(r, w3)  s = Add(c, r)  h = Elu(s)"),
    "pooled": convolutions("p = MaxPool <kernel_shape = [2, 2]> (a)  h = Tanh(p)"),
}
MOBILE = form(
    "3, 8, 8",
    """a = Conv(x, w1, b1)  h = HardSwish(a)  d = Conv <group = 16, pads = [1, 1, 1, 1]> (h, w2)
    i = HardSwish(d)  m = GlobalAveragePool(i)  e = Conv(m, w3)  r = Relu(e)  f = Conv(r, w4)
    g = HardSigmoid <alpha = 0.16666667> (f)  s = Mul(i, g)  p = Conv(s, w5)  t = Add(p, h)
    c = Conv(t, w6)  j = HardSwish(c)  n = GlobalAveragePool(j)  l = Flatten(n)
    k = Gemm <transB = 1> (l, w7)  o = HardSwish(k)  y = Gemm <transB = 1> (o, w8)""",
    **weights(w1=(16, 3, 1, 1), b1=(16,), w2=(16, 1, 3, 3), w3=(8, 16, 1, 1), w4=(16, 8, 1, 1)),
    **weights(w5=(16, 16, 1, 1), w6=(24, 16, 1, 1), w7=(16, 24), w8=(4, 16)),
)


def samples_for(model, count=8):
    sizes = (dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim[1:])
    return {"x": normal(count, *sizes)}


def quantized(model, **options):
    chosen = {"effort": "fast", "all_integer": True, "force": True, **options}
    return onnxq.quantize(model, samples_for(model), **chosen).model


@cache
def quantized_demo(**options):
    return onnxq.quantize(
        MODELS / "digits.onnx",
        MODELS / "calib.npz",
        **{"effort": "fast", "max_samples": 32, **options},
    ).model


def digits(count):
    with np.load(MODELS / "eval.npz") as data:
        return {"image": data["image"][:count].astype(np.float32), "labels": data["labels"][:count]}
