"""The fused ops of transformers, in each of their forms."""

import numpy as np

from tests.autodiff.checks import case
from tests.support import normal

ANGLES = np.outer(np.arange(9), 0.7 ** np.arange(8))
COS, SIN = np.cos(ANGLES), np.sin(ANGLES)
POSITIONS = [[4, 5, 6], [0, 2, 3]]


def values(*shape, seed=0):
    return normal(*shape, seed=seed, std=0.7)


def grouped(seen=0, packed=False, rows=2, rest=(), short=0, size=16, **attrs):
    """Three tokens, and two heads to each key. The last row is `short` by some tokens."""
    new = [values(rows, 3, heads * size, seed=n) for n, heads in enumerate((4, 2, 2))]
    new = [np.concatenate(new, -1), None, None] if packed else new
    past = [values(rows, 2, seen, size, seed=seed) for seed in (3, 4)]
    lengths = np.int32([seen + 2] * (rows - 1) + [seen + 2 - short]), np.array(seen + 3, np.int32)
    return case(
        "com.microsoft.GroupQueryAttention", *new, *past, *lengths, *rest,
        num_heads=4, kv_num_heads=2, outputs=3, **attrs,
    )  # fmt: skip


def multi_head(*rest, **attrs):
    new = [values(2, 3, 8, seed=seed) for seed in range(3)]
    return case("com.microsoft.MultiHeadAttention", *new, *rest, num_heads=2, **attrs)


PAST = [values(2, 2, 2, 4, seed=seed) for seed in (5, 6)]
FUSED = [
    grouped(),
    grouped(packed=True, rest=(COS, SIN), do_rotary=1),
    grouped(2, rows=1, rest=(COS, SIN), do_rotary=1, rotary_interleaved=1, scale=0.4),
    grouped(2, rows=1, size=32, rest=(COS, SIN, POSITIONS[:1]), do_rotary=1),
    grouped(3, rows=1, local_window_size=2, softcap=0.5),
    grouped(smooth_softmax=1, rest=(None, None, None, values(2, 1, 3, 3))),
    grouped(rest=(None, None, None, None, [0.5, -1.0, 2.0, 0.0])),
    grouped(short=1),
    multi_head(),
    multi_head(values(24).tolist(), np.int32([[1, 1, 0], [1, 1, 1]]), values(1, 2, 3, 3)),
    multi_head(None, None, None, *PAST, unidirectional=1, scale=0.3, outputs=3),
    case("com.microsoft.MultiHeadAttention", values(2, 3, 8), *PAST, num_heads=2),
    case("Attention", values(2, 4, 3, 4), *PAST, values(3, 2), opset=23),
    case("Attention", values(2, 4, 3, 4), *PAST, [[True, False]] * 3, opset=23, softcap=0.5),
    case(
        "Attention", values(2, 3, 16), values(2, 3, 8), values(2, 3, 8, seed=1), None, *PAST,
        q_num_heads=4, kv_num_heads=2, is_causal=1, opset=23, outputs=3,
    ),
    case("RotaryEmbedding", values(2, 2, 3, 16), COS, SIN, POSITIONS, opset=23),
    case("com.microsoft.RotaryEmbedding", values(2, 3, 32), POSITIONS, COS, SIN, interleaved=1),
    case("com.microsoft.QuickGelu", (4, 5)),
    case("SimplifiedLayerNormalization", (2, 3, 4), (4,)),
    case("com.microsoft.SkipLayerNormalization", (2, 3, 4), (3, 4), (4,), (4,), (4,)),
    case("com.microsoft.SkipSimplifiedLayerNormalization", (2, 3, 4), (2, 3, 4), (4,), (4,)),
]  # fmt: skip
