"""Two models' logits for each token, as the few numbers that every figure needs.

A row has a score for the whole vocabulary, so the work is done in float32, a few rows at a time.
"""

from dataclasses import dataclass

import numpy as np

from onnxq.data.labels import IGNORED
from onnxq.graph.interface import Array

VALUES_AT_ONCE = 2**17  # which stay in the processor's cache
_RULED_OUT = -1e4  # stands for the logit of a masked token, and keeps differences finite


@dataclass(frozen=True)
class TokenScores:
    """One entry for each token. Where there are two rows, the float model's is first."""

    divergence: Array  # KL, from the float model's probabilities
    entropy: Array  # of those
    tops: Array
    losses: Array  # −log of the next token's probability, for only the tokens that have one
    vocabulary: int


def score_tokens(
    expected: Array, got: Array, following: Array | None = None, counted: Array | None = None
) -> TokenScores:
    """From [tokens, vocabulary]. `following` has each token's next one, or IGNORED."""
    count = len(expected)
    following = np.full(count, IGNORED) if following is None else following
    divergence, entropy = np.zeros((2, count))
    tops, losses = np.zeros((2, count), np.int64), np.zeros((2, count))
    step = max(VALUES_AT_ONCE // expected.shape[1], 1)
    for start in range(0, count, step):
        own = slice(start, start + step)
        logits = np.stack([expected[own], got[own]], dtype=np.float32)
        tops[:, own] = logits.argmax(-1)
        with np.errstate(invalid="ignore"):
            logits -= np.take_along_axis(logits, tops[:, own, None], -1)
        weights = np.exp(np.maximum(logits, _RULED_OUT, out=logits))
        totals = weights.sum(-1).astype(np.float64)
        logs = np.log(totals)
        apart = (weights[0] * (logits[0] - logits[1])).sum(-1) / totals[0]
        divergence[own] = np.maximum(apart - logs[0] + logs[1], 0)
        entropy[own] = logs[0] - np.vecdot(weights[0], logits[0]) / totals[0]
        wanted = np.maximum(following[own], 0)
        losses[:, own] = logs - logits[:, np.arange(len(wanted)), wanted]
    kept = np.ones(count, bool) if counted is None else counted
    known = kept & (following != IGNORED)
    return TokenScores(
        divergence[kept], entropy[kept], tops[:, kept], losses[:, known], expected.shape[1]
    )
