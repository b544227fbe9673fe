"""Rows of tokens for a decoder, with the mask, the positions and the empty cache that it takes."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from onnxq.data.dataset import Dataset
from onnxq.data.parts import Part, cast, is_batched, rows_part
from onnxq.errors import InputError
from onnxq.graph.decoder import Decoder, Role
from onnxq.graph.interface import Array, Feed

ROW_TOKENS = 256
# Each token has logits for the whole vocabulary, so longer rows of ids are cut.
LONGEST_ROW = 512
_ROWS_PER_CACHED = 8


def row_length(decoder: Decoder, wanted: int | None) -> int:
    """The model's own where it has one, and no more than it has positions for."""
    length = decoder.fixed_length or wanted or ROW_TOKENS
    return min(length, decoder.longest or length)


def packed(
    runs: Iterable[Array], start: list[int], length: int, decoder: Decoder, origin: str
) -> Iterator[Part]:
    """The runs of ids as one text in full rows, each after the special tokens in `start`.

    What is left over is dropped, unless it is all that there is.
    """
    room, rest, filled = max(length - len(start), 1), np.zeros(0, np.int64), False
    for run in runs:
        rest = np.concatenate([rest, run])
        if count := len(rest) // room:
            rows, rest, filled = rest[: count * room], rest[count * room :], True
            yield _part(rows.reshape(count, room), start, decoder, origin)
    if len(rest) and not filled:
        if decoder.fixed_length:
            raise InputError(
                f"{origin} has {len(rest)} tokens, and the model takes {length}. Give more text."
            )
        yield _part(rest[None], start, decoder, origin)


def _part(rows: Array, start: list[int], decoder: Decoder, origin: str) -> Part:
    spec = decoder.tokens
    shape, batched = ((1, -1), [spec]) if is_batched(spec) else ((-1,), [])

    def read(row: int) -> Feed:
        return {spec.name: cast(np.array([*start, *rows[row]]), spec).reshape(shape)}

    return rows_part(origin, len(rows), read, batched)


def in_short_rows(parts: Iterable[Part], decoder: Decoder, wanted: int | None) -> Iterator[Part]:
    """Ids that come alone, such as a whole text's in one array, are cut where they are too long."""
    name, longest = decoder.tokens.name, row_length(decoder, wanted or LONGEST_ROW)
    for part in parts:
        first = part.read(0) if part.count else {}
        if list(first) != [name] or first[name].shape[-1] <= longest or part.labels is not None:
            yield part
            continue
        for index in range(part.count):
            for row in np.atleast_2d(part.read(index)[name]):
                yield from packed([row], [], row_length(decoder, wanted), decoder, part.origin)


def completed(data: Dataset, decoder: Decoder) -> Dataset:
    """With the inputs that the samples lack. Feeds that have them all stay as they are."""
    parts = [_completed(part, decoder) for part in data.parts]
    first = data.parts[0].read(0)
    starts = decoder.takes_text and not any(cache.spec.name in first for cache in decoder.caches)
    return replace(data, parts=parts, decoder=decoder, token_rows=starts)


def _completed(part: Part, decoder: Decoder) -> Part:
    given = part.read(0)
    if not (lacking := [s for s in decoder.inputs if s.filled and s.name not in given]):
        return part
    caches = {cache.spec.name: cache for cache in decoder.caches}
    shared = (Role.USE_CACHE, Role.PAST_LENGTH, Role.KEPT_LOGITS)
    ranks = {
        spec.name: len(spec.shape or "NT")
        for spec in lacking
        if decoder.roles[spec.name] not in shared
    }
    by_row = [name for name, rank in ranks.items() if rank > 1]
    joins = all(caches[n].batch_axis == 0 if n in caches else ranks[n] == 2 for n in by_row)
    joined = (*part.joined, *by_row) if part.joined and joins else ()
    return replace(part, read=partial(_read, part.read, decoder), joined=joined)


def _read(read: Callable[[int], Feed], decoder: Decoder, row: int) -> Feed:
    return decoder.completed(read(row))


def in_both_branches(data: Dataset) -> Dataset:
    """A few rows take the branch of a merged decoder that reads the cache. The other is fitted."""
    if not (data.decoder and data.token_rows and (flag := data.decoder.input(Role.USE_CACHE))):
        return data

    def switched(read: Callable[[int], Feed], row: int) -> Feed:
        feed = read(row)
        return feed | {flag.name: np.ones_like(feed[flag.name])}

    cached = [replace(part, read=partial(switched, part.read)) for part in data.parts]
    order = data.order.copy()
    order[1::_ROWS_PER_CACHED, 0] += len(cached)
    return replace(data, parts=data.parts + cached, order=order)
