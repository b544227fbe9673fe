"""What only a run can tell about a decoder."""

import math
from bisect import bisect_left
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from onnxq.calibrate.samples import example_feed
from onnxq.data import Dataset
from onnxq.data.tokens import LONGEST_ROW, in_both_branches, row_length
from onnxq.graph.decoder import Decoder, decoder_of
from onnxq.graph.interface import Array, InputSpec
from onnxq.graph.program import Program
from onnxq.runtime.session import RuntimeFailure, Session

_TRIED_TOKENS = 4
_FEW_WEIGHTS = 2**24  # a larger model has positions for long rows, and takes long to try


def find_decoder(
    model: onnx.ModelProto, inputs: list[InputSpec], runnable: Program | Path | None
) -> Decoder | None:
    decoder = decoder_of(model, inputs)
    if decoder is None:
        return None
    cached = bool(decoder.caches or decoder.cache_outputs)
    if not (runnable and decoder.takes_text):
        return decoder if cached else None
    if not (cached or _is_causal(decoder, runnable)):
        return None
    return with_longest_row(decoder, model, runnable)


def with_longest_row(decoder: Decoder, model: onnx.ModelProto, runnable: Program | Path) -> Decoder:
    """Where the model shifts its positions, or counts them itself, only a run shows their end."""
    large = sum(math.prod(tensor.dims) for tensor in model.graph.initializer) > _FEW_WEIGHTS
    if large or decoder.fixed_length or not decoder.takes_text:
        return decoder
    session, most = Session(runnable, plain=True), row_length(decoder, LONGEST_ROW)

    def fails(count: int) -> bool:
        return not session.takes(decoder.completed({decoder.tokens.name: _ones(decoder, count)}))

    if not fails(most) or fails(_TRIED_TOKENS):
        return decoder
    return replace(decoder, longest=bisect_left(range(most), True, _TRIED_TOKENS, key=fails) - 1)


def _ones(decoder: Decoder, count: int) -> Array:
    spec = decoder.tokens
    rows = [size if isinstance(size, int) else 1 for size in (spec.shape or (1, 1))[:-1]]
    return np.ones([*rows, row_length(decoder, count)], spec.dtype)


def _is_causal(decoder: Decoder, model: Program | Path) -> bool:
    """Whether the last token changes its own logits alone."""
    spec, ids = decoder.tokens, _ones(decoder, _TRIED_TOKENS)
    other = ids.copy()
    other[..., -1] = 0
    try:
        session = Session(model, plain=True)
        runs = [session.run(decoder.completed({spec.name: tokens})) for tokens in (ids, other)]
    except RuntimeFailure:
        return False
    before, after = (run[decoder.logits] for run in runs)
    if before.shape[:-1] != ids.shape or ids.shape[-1] < 2:
        return False
    moved = np.abs(after - before)
    return bool(moved[..., :-1, :].max() < 1e-4 * moved.max())


def enough_rows(data: Dataset, tokens: int, fewest: int) -> int:
    """How many of a decoder's rows hold that many tokens. Other samples all count."""
    if not (data.decoder and data.token_rows):
        return len(data)
    return max(tokens // example_feed(data)[data.decoder.tokens.name].size, fewest)


def for_calibration(data: Dataset, model: Program) -> Dataset:
    """A merged decoder's second branch gets samples too, unless it takes only one token a run."""
    both = in_both_branches(data)
    if both is data or len(data) < 2:
        return data
    *_, second = both.take(2).batches(1)
    return both if Session(model, plain=True).takes(second.feed) else data
