"""Drawing samples from parts in one pass, and keeping those that would not last."""

import heapq
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import numpy as np

from onnxq.data.dataset import Dataset, generator
from onnxq.data.labels import IGNORED
from onnxq.data.parts import Column, Part, check_count
from onnxq.data.stored import Spool
from onnxq.errors import InputError
from onnxq.graph.interface import Array


def gather(
    parts: Iterable[Part], origin: str, spool: Spool, limit: int | None, seed: int
) -> Dataset:
    """All the samples in their order, or up to `limit` of them in a random order.

    Each sample gets a random key from its position alone, and the lowest keys win. So the draw
    needs no count beforehand, and does not depend on how the samples are spread over files.
    """
    random = generator(seed, "draw")
    lowest: list[float] = []
    kept: list[Part] = []
    rows: list[Array] = []
    keys: list[Array] = []
    bounds: list[tuple[int, str]] = []
    total, unlabelled, fault = 0, None, ""
    for part in (part for part in parts if part.count):
        total += part.count
        check_count(total, part.origin)
        if part.labels is None:
            unlabelled, fault = unlabelled or part, fault or part.label_fault
        else:
            counted = part.labels[part.labels != IGNORED]
            ends = (counted.min(), counted.max()) if counted.size else (0,)
            bounds += [(int(label), part.origin) for label in ends]
            bounds = [min(bounds), max(bounds)]
        chosen = np.arange(part.count)
        if limit is not None:
            part_keys = random.random(part.count)
            chosen = _contenders(part_keys, lowest, limit)
            if not len(chosen):
                continue
            keys.append(part_keys[chosen])
        kept.append(_spooled(part, chosen, spool) if part.transient else part)
        rows.append(np.arange(len(chosen)) if part.transient else chosen)
    if not kept:
        raise InputError(f"There are no samples in {origin}. Give at least one.")
    if bounds and unlabelled and not unlabelled.transient:
        fault = fault or (
            f"{bounds[0][1]} has labels, but {unlabelled.origin} has none. "
            "Label all the samples, or none."
        )
    owners = np.repeat(np.arange(len(kept)), [len(chosen) for chosen in rows])
    order = np.stack([owners, np.concatenate(rows)], axis=1)
    if limit is not None:
        order = order[np.argsort(np.concatenate(keys), kind="stable")[:limit]]
    return Dataset(origin, kept, order, () if unlabelled else tuple(bounds), label_fault=fault)


def _contenders(keys: Array, lowest: list[float], limit: int) -> Array:
    """The rows whose keys are among the lowest so far. `lowest` is a heap of those, negated."""
    rows = []
    for row in np.argsort(keys)[:limit]:
        if len(lowest) < limit:
            heapq.heappush(lowest, -keys[row])
        elif keys[row] < -lowest[0]:
            heapq.heapreplace(lowest, -keys[row])
        else:
            break
        rows.append(row)
    return np.array(rows, np.int64)


def _spooled(part: Part, rows: Array, spool: Spool) -> Part:
    columns = {
        name: _spooled_column(column, rows.tolist(), spool, part.origin)
        for name, column in part.columns.items()
    }
    labels = None if part.labels is None else part.labels[rows]
    return replace(part, count=len(rows), columns=columns, labels=labels)


def _spooled_column(column: Column, rows: list[int], spool: Spool, origin: str) -> Column:
    first = column(rows[0])
    if isinstance(first, list):
        elements = [
            _spooled_column(partial(_element, column, position), rows, spool, origin)
            for position in range(len(first))
        ]
        return lambda index: [element(index) for element in elements]
    if first.dtype.hasobject:  # text has no fixed size, and is small
        return [column(row) for row in rows].__getitem__
    chunks = (column(row).tobytes() for row in rows)
    stored = spool.add(chunks, (len(rows), *first.shape), first.dtype, origin)
    return partial(stored.piece, first.shape)


def _element(column: Column, position: int, index: int) -> Array:
    return column(index)[position]
