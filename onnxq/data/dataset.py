"""Samples in an order: drawn at random, and read in batches."""

import hashlib
import heapq
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple, Self

import numpy as np

from onnxq.data.labels import IGNORED, is_binary
from onnxq.data.parts import FeedReader, Part, Reader, arrays_in, check_count
from onnxq.data.preprocess import Preprocess
from onnxq.data.stored import BLOCK_BYTES, Pieces, Spool
from onnxq.errors import InputError, LabelError, first_few
from onnxq.graph.decoder import Decoder
from onnxq.graph.interface import Array, Feed

_HELD_OUT_SHARE = 8
_HELD_OUT_PER_ROOT = 5  # times the square root of the samples, which is less from 1,600 on
_MOST_NAMED = 5
FEWEST_TO_HOLD_OUT = 16


@dataclass(frozen=True)
class Batch:
    feed: Feed
    labels: Array | None  # of the real samples only; an undivided feed keeps all that it came with
    count: int
    padding: int = 0  # rows repeated at the end to fill a fixed batch size
    targets: Array | None = None  # [count, ...]: the labels as floats, to judge a regressor on


class _Run(NamedTuple):
    """Samples that follow each other in one part."""

    part: Part
    start: int
    feed: Feed
    size: int

    def labels(self) -> Array:
        assert self.part.labels is not None
        rows = self.part.labels[self.start : self.start + self.size]
        return rows.reshape(-1, *rows.shape[2:])

    def targets(self) -> Array:
        read = self.part.targets
        if isinstance(read, Pieces):
            return read.run(self.start, self.size)
        assert read is not None
        return np.stack([read(self.start + at) for at in range(self.size)])


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Samples that are read when they are asked for, so that only a batch is in memory."""

    origin: str
    parts: list[Part]
    order: Array  # for each sample, its part and its row there
    # The lowest and the highest label in the source, drawn or not, each with its origin.
    label_bounds: tuple[tuple[int, str], ...] = ()
    preprocess: Preprocess | None = None  # what was applied, so None unless the data is images
    label_fault: str = ""  # why the source's labels were left out
    needs_labels: bool = True  # if not, labels that do not fit the model are left out too
    # Whether every sample has float labels. Whole numbers and one-hot rows are classes as well.
    has_targets: bool = False
    doubt: str = ""  # why the samples cannot be right, where the user insisted on them
    decoder: Decoder | None = None  # the model's roles, if it is one
    token_rows: bool = False  # each sample is then the start of a text, with an empty cache

    def __len__(self) -> int:
        return len(self.order)

    @property
    def labelled(self) -> bool:
        return bool(self.label_bounds)

    @property
    def cache_outputs(self) -> tuple[str, ...]:
        """They matter only through the logits of later tokens."""
        return self.decoder.cache_outputs if self.decoder else ()

    def unused(self, labels_used: bool) -> list[str]:
        """Notes on all that may be targets, and that a loss did not read."""
        given = any(part.labels is not None or part.targets for part in self.parts)
        kind, notes = "labels" if self.labelled else "targets", []
        if given and not labels_used:
            partly = "" if self.labelled or self.has_targets else " Some samples have none."
            notes.append(f"The {kind} in {self.origin} were not used in the loss.{partly}")
        if spare := [*dict.fromkeys(repr(name) for part in self.parts for name in part.spare)]:
            remedy = (
                " Targets must be named labels, or by --label-column, and fit the first output."
            )
            listed = first_few(spare, _MOST_NAMED)
            notes.append(f"Nothing read {listed} in {self.origin}.{'' if labels_used else remedy}")
        return notes

    def batches(self, size: int) -> Iterator[Batch]:
        """The samples in order, up to `size` at a time where the model and their shapes allow."""
        group: list[_Run] = []
        done = count = 0
        while done < len(self):
            wanted = self.parts[self.order[done, 0]].batch_size or size
            run = self._run(done, wanted - count)
            if group and not _can_join(group[0], run):
                yield self._join(group)
                count = 0
            group.append(run)
            done, count = done + run.size, count + run.size
            if not run.part.joined or count >= wanted:
                yield self._join(group)
                count = 0
        if group:
            yield self._join(group)

    def shuffled(self, seed: int) -> Self:
        return replace(self, order=self.order[generator(seed, "shuffle").permutation(len(self))])

    def drawn(self, seed: int) -> Self:
        """In the order in which `gather` would draw them."""
        return replace(self, order=self.order[draw_order(len(self), seed)])

    def undrawn(self, seed: int) -> Self:
        """In the order that they had before they were `drawn`."""
        return replace(self, order=self.order[np.argsort(draw_order(len(self), seed))])

    def take(self, count: int) -> Self:
        """The first `count` samples, and at least one."""
        return replace(self, order=self.order[: max(1, count)])

    def hold_out(self, seed: int = 0, first: int | None = None) -> tuple[Self, Self | None]:
        """The samples to fit on, and up to one in eight to judge on. Both keep their order.

        The `first` samples are split as they would be alone. The others must be in a random order,
        and the more there are, the smaller the share of them that is needed to judge.
        """
        if (count := len(self)) < FEWEST_TO_HOLD_OUT:
            return self, None
        first, held = min(first or count, count), np.zeros(count, bool)
        if first >= FEWEST_TO_HOLD_OUT:
            places = generator(seed, "hold back").permutation(first)
            held[:first] = places < first // _HELD_OUT_SHARE
        wanted = min(count // _HELD_OUT_SHARE, math.isqrt(count) * _HELD_OUT_PER_ROOT)
        held[count - max(wanted - held.sum(), 0) :] = True
        return replace(self, order=self.order[~held]), replace(self, order=self.order[held])

    def in_batches_of(self, size: int) -> Self:
        """As for a model whose batch size is fixed."""
        parts = [replace(part, batch_size=size) if part.joined else part for part in self.parts]
        return replace(self, parts=parts)

    def without_labels(self, fault: str) -> Self:
        return replace(self, label_bounds=(), label_fault=fault)

    def fingerprint(self) -> str:
        """A hash of the samples as the model gets them, their labels and their order."""
        digest = hashlib.sha256()
        for part, row, feed in self._samples():
            labels = part.labels[row].tolist() if self.labelled and part.labels is not None else []
            digest.update(repr(labels).encode())
            for name, array in arrays_in(feed):
                digest.update(repr((name, array.dtype.name, array.shape)).encode())
                text = array.dtype.hasobject
                digest.update(repr(array.tolist()).encode() if text else array.tobytes())
        return digest.hexdigest()

    def targets_fingerprint(self) -> str:
        digest = hashlib.sha256()
        for index, row in self.order:
            if read := self.parts[index].targets:
                digest.update(read(int(row)).astype(np.float32).tobytes())
        return digest.hexdigest()

    def check_names(self, classes: int) -> None:
        """Names count in sorted order, so one that is missing would shift those after it."""
        if self.labelled and 0 < (names := self.parts[0].label_names) < classes:
            raise LabelError(
                f"The labels in {self.origin} name only {names} of the model's {classes} classes, "
                "so their numbers are not known. Give class numbers as labels, or rows of every "
                "class."
            )

    def check_labels(self, classes: int) -> None:
        self.check_names(classes)
        for label, origin in self.label_bounds:
            if not 0 <= label < classes:
                marks = f", and {IGNORED} marks one to ignore" if label < 0 else ""
                raise LabelError(
                    f"{origin} has the label {label}, outside the model's {classes} classes. "
                    f"Labels run from 0 to {classes - 1}{marks}."
                )

    def check_varies(self) -> None:
        """Refuse data from which no range can be learned."""
        samples = (arrays_in(feed) for _, _, feed in self._samples())
        first = next(samples)
        values = {name: array.flat[0] for name, array in first if array.size}
        alike, flat = len(self) > 1, len(self) > 1 or any(array.size > 1 for _, array in first)
        for arrays in chain([first], samples):
            alike = alike and _same(first, arrays)
            flat = flat and all((array == values.get(name)).all() for name, array in arrays)
            if not alike and not flat:
                return
        cause = "each input holds one value" if flat else "every sample is the same"
        raise InputError(
            f"The samples in {self.origin} are constant: {cause}. "
            "Give real samples, like those that the model will see."
        )

    def _run(self, position: int, most: int) -> _Run:
        """The sample at that place in the order, and those after it that one read can give."""
        index, row = self.order[position].tolist()
        ahead = self.order[position : position + most]
        most = 1
        if len(ahead) > 1 and ahead[1].tolist() == [index, row + 1]:
            follows = (ahead[:, 0] == index) & (ahead[:, 1] == row + np.arange(len(ahead)))
            most = int(follows.cumprod().sum())
        return _Run(self.parts[index], row, *self.parts[index].read_run(row, most))

    def _samples(self) -> Iterator[tuple[Part, int, Feed]]:
        done, most = 0, 1
        while done < len(self):
            part, row, feed, count = self._run(done, most)
            for at in range(count):
                own = feed if count == 1 else {n: rows[at : at + 1] for n, rows in feed.items()}
                yield part, row + at, own
            size = sum(array.nbytes for _, array in arrays_in(feed))
            done, most = done + count, min(2 * most, BLOCK_BYTES * count // (size + 1) + 1)

    def _join(self, group: list[_Run]) -> Batch:
        """Empty the group into a batch, so that its rows are not held twice."""
        first, feed = group[0].part, group[0].feed
        count = sum(run.size for run in group)
        padding = (first.batch_size or count) - count
        for name in first.joined:
            rows = np.concatenate([run.feed[name] for run in group])
            feed[name] = rows[np.arange(count + padding) % count] if padding else rows
        labels = targets = None
        if self.labelled:
            labels = np.concatenate([run.labels() for run in group]).astype(np.int64)
        if self.has_targets:
            targets = np.concatenate([run.targets() for run in group])
        group.clear()
        return Batch(feed, labels, count, padding, targets)


def generator(seed: int, purpose: str) -> np.random.Generator:
    """Random numbers that are independent between purposes, even for one seed."""
    return np.random.default_rng([seed % 2**64, *purpose.encode()])


def _can_join(first: _Run, second: _Run) -> bool:
    part, feed, other, other_feed = first.part, first.feed, second.part, second.feed
    return (
        part.joined == other.joined
        and (part is other or _label_shapes(part) == _label_shapes(other))
        and feed.keys() == other_feed.keys()
        and all(
            value.shape[1:] == other_feed[name].shape[1:]
            if name in part.joined
            else np.array_equal(value, other_feed[name])
            for name, value in feed.items()
        )
    )


def _label_shapes(part: Part) -> tuple[tuple[int, ...], ...]:
    targets = part.targets(0).shape if part.targets else ()
    return () if part.labels is None else part.labels.shape[2:], targets


def _same(first: list[tuple[str, Array]], second: list[tuple[str, Array]]) -> bool:
    return len(first) == len(second) and all(
        np.array_equal(one, other) for (_, one), (_, other) in zip(first, second, strict=True)
    )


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
    total, unlabelled, fault, has_targets = 0, None, "", True
    for part in (part for part in parts if part.count):
        total += part.count
        check_count(total, part.origin)
        has_targets &= part.targets is not None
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
    label_bounds = () if unlabelled else tuple(bounds)
    return Dataset(
        origin,
        _with_like_labels(kept),
        order,
        label_bounds,
        label_fault=fault,
        has_targets=has_targets,
    )


def _with_like_labels(parts: list[Part]) -> list[Part]:
    """Where some samples have several classes, a part with one-hot rows only goes back to rows."""
    labels = [part.labels for part in parts if part.labels is not None and part.joined]
    shapes = {each.shape[2:] for each in labels}
    if sorted(map(len, shapes)) != [0, 1] or not all(is_binary(x) for x in labels if x.ndim > 2):
        return parts
    classes = np.arange(max(shapes)[0])
    return [
        part
        if part.labels is None or part.labels.ndim > 2
        else replace(part, labels=part.labels[..., None] == classes)
        for part in parts
    ]


def draw_order(count: int, seed: int) -> Array:
    """The order in which `gather` draws from that many samples."""
    return np.argsort(generator(seed, "draw").random(count), kind="stable")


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
    """A copy of those rows that no longer depends on the part's memory."""
    feeds = [part.read(row) for row in rows.tolist()]
    readers = {name: _kept([feed[name] for feed in feeds], spool, part.origin) for name in feeds[0]}
    labels = None if part.labels is None else part.labels[rows]
    targets = part.targets and _kept(list(map(part.targets, rows.tolist())), spool, part.origin)
    read = FeedReader(readers)
    return replace(part, count=len(rows), read=read, labels=labels, targets=targets)


def _kept(values: Sequence[Any], spool: Spool, origin: str) -> Reader:
    first = values[0]
    if isinstance(first, list):
        elements = [_kept(element, spool, origin) for element in zip(*values, strict=True)]
        return lambda index: [element(index) for element in elements]
    if first.dtype.hasobject:  # text has no fixed size, and is small
        return values.__getitem__
    spool.check_room(len(values) * first.nbytes, origin)
    stored = spool.add((v.tobytes() for v in values), (len(values), *first.shape), first.dtype)
    return Pieces(stored, first.shape)
