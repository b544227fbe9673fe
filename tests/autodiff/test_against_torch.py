import numpy as np
import pytest

from onnxq.autodiff import Backprop
from onnxq.graph.builder import Builder
from onnxq.graph.load import load_graph
from onnxq.graph.read import read_model
from tests.autodiff.checks import infos
from tests.support import normal, text_model

torch = pytest.importorskip("torch")
F = torch.nn.functional

NETWORK = """
g (float[n, 3, 17, 17] x) => (float[n, 5] y) {
    a = Conv <strides = [2, 2], pads = [1, 1, 1, 1]> (x, stem)
    b = BatchNormalization(a, gain, shift, mean, variance)
    c = Relu(b)
    d = MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (c)
    e = Conv <group = 16, pads = [1, 1, 1, 1]> (d, depthwise, bias)
    f = HardSwish(e)
    pooled = GlobalAveragePool(f)
    excited = Conv(pooled, excite)
    gate = Sigmoid(excited)
    gated = Mul(f, gate)
    h = Add(gated, d)
    i = ConvTranspose <strides = [2, 2]> (h, up)
    j = Resize <mode = "linear"> (i, , half)
    k = Reshape(j, tokens)
    l = LayerNormalization(k, token_gain)
    m = Transpose <perm = [0, 2, 1]> (l)
    scores = MatMul(l, m)
    small = Div(scores, width)
    attention = Softmax(small)
    mixed = MatMul(attention, k)
    features = ReduceMean <axes = [1], keepdims = 0> (mixed)
    y = Gemm <transB = 1> (features, head)
}"""
SHAPES = {
    "stem": (16, 3, 3, 3),
    "gain": (16,),
    "shift": (16,),
    "depthwise": (16, 1, 3, 3),
    "bias": (16,),
    "excite": (16, 16, 1, 1),
    "up": (16, 4, 2, 2),
    "token_gain": (25,),
    "head": (5, 25),
}
FIXED = {"mean": normal(16), "variance": 1 + normal(16) ** 2}


def network(t):
    a = F.conv2d(t["x"], t["stem"], stride=2, padding=1)
    b = F.batch_norm(a, *map(torch.tensor, FIXED.values()), t["gain"], t["shift"])
    d = F.max_pool2d(F.relu(b), 3, 2, 1)
    f = F.hardswish(F.conv2d(d, t["depthwise"], t["bias"], padding=1, groups=16))
    h = f * F.conv2d(f.mean((2, 3), keepdim=True), t["excite"]).sigmoid() + d
    i = F.conv_transpose2d(h, t["up"], stride=2)
    k = F.interpolate(i, scale_factor=0.5, mode="bilinear").flatten(2)
    normed = F.layer_norm(k, (25,), t["token_gain"])
    mixed = (normed @ normed.mT / 5).softmax(-1) @ k
    return F.linear(mixed.mean(1), t["head"])


def test_network_matches_torch():
    weights = {n: normal(*shape, seed=i, std=0.5) for i, (n, shape) in enumerate(SHAPES.items())}
    feed, labels = {"x": normal(3, 3, 17, 17)}, np.array([4, 0, 2])
    tensors = {n: torch.tensor(v, requires_grad=True) for n, v in (weights | feed).items()}
    logits = network(tensors)
    logits.retain_grad()
    F.cross_entropy(logits, torch.tensor(labels), reduction="sum").backward()

    sizes = {"half": [1, 1, 0.5, 0.5], "tokens": [0, 4, 25], "width": 5.0}
    builder = Builder.holding(
        load_graph(read_model(text_model(NETWORK, **weights, **FIXED, **sizes)))
    )
    seed = logits.grad.numpy()
    found, _ = Backprop(builder, infos(feed), ["y"], list(tensors)).run(feed, {"y": seed})
    for name, tensor in tensors.items():
        expected = tensor.grad.numpy()
        np.testing.assert_allclose(found[name], expected, atol=1e-4 * np.abs(expected).max())
