"""What only a run can tell about a decoder."""

from pathlib import Path

import numpy as np
import onnx

from onnxq.calibrate.samples import example_feed
from onnxq.data import Dataset
from onnxq.data.tokens import in_both_branches, row_length
from onnxq.graph.decoder import Decoder, decoder_of
from onnxq.graph.interface import InputSpec
from onnxq.graph.program import Program
from onnxq.runtime.session import RuntimeFailure, Session

_TRIED_TOKENS = 4


def find_decoder(
    model: onnx.ModelProto, inputs: list[InputSpec], runnable: Program | Path | None
) -> Decoder | None:
    decoder = decoder_of(model, inputs)
    if decoder is None or decoder.caches or decoder.cache_outputs:
        return decoder
    return decoder if runnable and decoder.takes_text and _is_causal(decoder, runnable) else None


def _is_causal(decoder: Decoder, model: Program | Path) -> bool:
    """Whether the last token changes its own logits alone."""
    spec = decoder.tokens
    rows = [size if isinstance(size, int) else 1 for size in (spec.shape or (1, 1))[:-1]]
    ids = np.ones([*rows, row_length(decoder, _TRIED_TOKENS)], spec.dtype)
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
