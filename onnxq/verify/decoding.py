"""Running a decoder as its users do: a prompt, and then more tokens against the cache."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from onnxq.data.labels import IGNORED
from onnxq.data.tokens import row_length
from onnxq.graph.decoder import Decoder, Role
from onnxq.graph.interface import Array, Feed
from onnxq.graph.program import Program
from onnxq.runtime.resident import resident_bytes
from onnxq.runtime.session import RuntimeFailure, Session, latencies
from onnxq.verify import TUNING
from onnxq.verify.figures import Figure, Measurement
from onnxq.verify.metrics import Outputs
from onnxq.verify.tokens import TokenScores, score_tokens

Run = Callable[[Feed], dict[str, Any]]

PROMPT = Figure("prompt_tokens_per_second", "Prompt, one thread", " tokens/s", ",.0f")
DECODING = Figure("decode_tokens_per_second", "Decoding, one thread", " tokens/s", ",.1f")
MEMORY = Figure(
    "resident_megabytes",
    "Resident memory",
    " MB",
    ",.0f",
    higher_is_better=False,
    tolerance=("memory_percent", 20.0),
    since=3,
)
# A baseline keeps speeds as ratios to float. Even those move with the machine, so by default only
# a lost kernel fails.
SPEEDUPS = {
    speed: Figure(f"{name}_speedup", title, "×", tolerance=("speedup_percent", 50.0), since=3)
    for speed, name, title in [
        (PROMPT, "prompt", "Speed-up of the prompt"),
        (DECODING, "decode", "Speed-up of decoding"),
    ]
}


def with_own_cache(run: Run, decoder: Decoder, feed: Feed) -> dict[str, Any]:
    """The outputs for the start of a text, of which the second half is run against the cache."""
    ids = feed[decoder.tokens.name]
    count, plain = ids.shape[-1], decoder.completed({decoder.tokens.name: ids})
    placing = (name for name, role in decoder.roles.items() if role is not Role.USE_CACHE)
    padded = not all(np.array_equal(feed[name], plain[name]) for name in placing)
    if padded or count < 2 or decoder.fixed_length or not decoder.caches:
        return run(feed)
    with suppress(RuntimeFailure):  # some take only one token at a time after the first run
        return _in_steps(run, decoder, ids, [0, count // 2, count])
    return _in_steps(run, decoder, ids, [0, *range(max(count - TUNING.single_steps, 1), count + 1)])


def _in_steps(run: Run, decoder: Decoder, ids: Array, cuts: Sequence[int]) -> dict[str, Any]:
    """An output with a row for each token is joined. Any other is the last step's."""
    cache, outputs, by_token = Feed(), dict[str, Any](), dict[str, list[Array]]()
    for start, stop in pairwise(cuts):
        own = ids[..., start:stop]
        outputs = run(decoder.completed({decoder.tokens.name: own} | cache))
        cache = decoder.left_by(outputs)
        for name, values in outputs.items():
            if name not in decoder.cache_outputs and np.shape(values)[:-1] == own.shape:
                by_token.setdefault(name, []).append(values)
    whole = {name: parts for name, parts in by_token.items() if len(parts) == len(cuts) - 1}
    return outputs | {name: np.concatenate(parts, -2) for name, parts in whole.items()}


def token_scores(
    decoder: Decoder, feed: Feed, expected: Outputs, got: Outputs, is_text: bool
) -> TokenScores | None:
    """Where the feed `is_text` from its start, padding is left out and next tokens are known."""
    before, after = expected[decoder.logits], got[decoder.logits]
    if before.shape != after.shape or not before.size or after.dtype.kind != "f":
        return None
    rows = before.reshape(-1, before.shape[-1]), after.reshape(-1, before.shape[-1])
    if not is_text or (ids := feed[decoder.tokens.name][: len(before)]).shape != before.shape[:-1]:
        return score_tokens(*rows)
    mask = decoder.input(Role.MASK)
    counted, following = np.ones(ids.shape, bool), np.full(ids.shape, IGNORED)
    if mask and feed[mask.name].shape[1:] == ids.shape[1:]:
        counted = feed[mask.name][: len(ids)] != 0
    known = counted[..., 1:] & (ids[..., 1:] < before.shape[-1])
    following[..., :-1] = np.where(known, ids[..., 1:], IGNORED)
    return score_tokens(*rows, following.ravel(), counted.ravel())


def speeds_and_memory(
    decoder: Decoder, text: Array, models: Sequence[Program | Path], apart: bool = False
) -> list[Measurement]:
    """Of the float model and the quantized one, on a prompt that is made of these tokens.

    With `apart`, only one of them is loaded at a time.
    """
    name, length = decoder.tokens.name, row_length(decoder, TUNING.prompt_tokens)
    ids = np.resize(text, (*text.shape[:-1], length))
    groups = [[model] for model in models] if apart else [models]
    speeds = [_speeds(decoder, ids, group) for group in groups]
    found = [
        Measurement(figure, speeds[-1][figure][-1], own[0]) for figure, own in speeds[0].items()
    ]
    first = decoder.completed({name: ids[..., : row_length(decoder, 1)]})
    held, now = (resident_bytes(m, first) if isinstance(m, Path) else None for m in models)
    return found + ([Measurement(MEMORY, now / 1e6, held and held / 1e6)] if now else [])


def _speeds(
    decoder: Decoder, ids: Array, models: Sequence[Program | Path]
) -> dict[Figure, list[float]]:
    """Each model's tokens per second. They take turns."""
    name, sessions = (
        decoder.tokens.name,
        [Session(model, threads=1, arena=True) for model in models],
    )
    feeds = {PROMPT: decoder.completed({name: ids})}
    if decoder.caches and not decoder.fixed_length:
        cache = decoder.left_by(sessions[0].run(decoder.completed({name: ids[..., :-1]})))
        feeds[DECODING] = decoder.completed({name: ids[..., -1:]} | cache)
    return {
        figure: [feed[name].size / t for t in latencies(*(partial(s.run, feed) for s in sessions))]
        for figure, feed in feeds.items()
    }
