"""Samples in an order, read in batches."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Self

import numpy as np

from onnxq.data.labels import IGNORED
from onnxq.data.parts import Part
from onnxq.data.preprocess import Preprocess
from onnxq.errors import InputError, LabelError
from onnxq.graph.interface import Array, Feed

_HELD_BACK_SHARE = 8
_FEWEST_TO_HOLD_BACK = 16


@dataclass(frozen=True)
class Batch:
    feed: Feed
    labels: Array | None  # of the real samples only; an undivided feed keeps all that it came with
    count: int
    padding: int = 0  # rows repeated at the end to fill a fixed batch size


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    origin: str
    parts: list[Part]
    order: Array  # for each sample, its part and its row there
    # The lowest and the highest label in the source, drawn or not, each with its origin.
    label_bounds: tuple[tuple[int, str], ...] = ()
    preprocess: Preprocess | None = None  # what was applied, so None unless the data is images
    label_fault: str = ""  # why the source's labels were left out
    needs_labels: bool = True  # if not, labels that do not fit the model are left out too

    def __len__(self) -> int:
        return len(self.order)

    @property
    def labelled(self) -> bool:
        return bool(self.label_bounds)

    def batches(self, size: int) -> Iterator[Batch]:
        """The samples in order, up to `size` at a time where the model and their shapes allow."""
        group: list[tuple[Part, int, Feed]] = []
        for part, row, feed in self._samples():
            if group and not _can_join(group[0][0], group[0][2], part, feed):
                yield self._join(group)
            group.append((part, row, feed))
            if not part.joined or len(group) >= (part.batch_size or size):
                yield self._join(group)
        if group:
            yield self._join(group)

    def shuffled(self, seed: int) -> Self:
        return replace(self, order=self.order[generator(seed, "shuffle").permutation(len(self))])

    def take(self, count: int) -> Self:
        """The first `count` samples, and at least one."""
        return replace(self, order=self.order[: max(1, count)])

    def hold_back(self, seed: int = 0) -> tuple[Self, Self | None]:
        """The samples to fit on, and a random one in eight to judge on. Both keep their order."""
        if len(self) < _FEWEST_TO_HOLD_BACK:
            return self, None
        held = generator(seed, "hold back").permutation(len(self)) < len(self) // _HELD_BACK_SHARE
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
            for name, array in _arrays(feed):
                digest.update(repr((name, array.dtype.name, array.shape)).encode())
                text = array.dtype.hasobject
                digest.update(repr(array.tolist()).encode() if text else array.tobytes())
        return digest.hexdigest()

    def check_labels(self, classes: int) -> None:
        for label, origin in self.label_bounds:
            if not 0 <= label < classes:
                marks = f", and {IGNORED} marks one to ignore" if label < 0 else ""
                raise LabelError(
                    f"{origin} has the label {label}, outside the model's {classes} classes. "
                    f"Labels run from 0 to {classes - 1}{marks}."
                )

    def check_varies(self) -> None:
        """Refuse data from which no range can be learned."""
        samples = (_arrays(feed) for _, _, feed in self._samples())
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

    def _samples(self) -> Iterator[tuple[Part, int, Feed]]:
        for index, row in self.order:
            part = self.parts[index]
            yield part, row, {name: read(int(row)) for name, read in part.columns.items()}

    def _join(self, group: list[tuple[Part, int, Feed]]) -> Batch:
        """Empty the group into a batch, so that its rows are not held twice."""
        first, _, feed = group[0]
        count = len(group)
        padding = (first.batch_size or count) - count
        for name in first.joined:
            feed[name] = np.concatenate([group[i % count][2][name] for i in range(count + padding)])
        labels = [part.labels[row] for part, row, _ in group if part.labels is not None]
        group.clear()
        joined = np.concatenate(labels).astype(np.int64) if self.labelled else None
        return Batch(feed, joined, count, padding)


def generator(seed: int, purpose: str) -> np.random.Generator:
    """Random numbers that are independent between purposes, even for one seed."""
    return np.random.default_rng([seed % 2**64, *purpose.encode()])


def _can_join(part: Part, feed: Feed, other: Part, other_feed: Feed) -> bool:
    return (
        part.joined == other.joined
        and _label_shape(part) == _label_shape(other)
        and feed.keys() == other_feed.keys()
        and all(
            value.shape == other_feed[name].shape
            if name in part.joined
            else np.array_equal(value, other_feed[name])
            for name, value in feed.items()
        )
    )


def _label_shape(part: Part) -> tuple[int, ...]:
    return () if part.labels is None else part.labels.shape[2:]


def _arrays(feed: Feed) -> list[tuple[str, Array]]:
    return [
        (name, array)
        for name, value in feed.items()
        for array in (value if isinstance(value, list) else [value])
    ]


def _same(first: list[tuple[str, Any]], second: list[tuple[str, Any]]) -> bool:
    return len(first) == len(second) and all(
        np.array_equal(one, other) for (_, one), (_, other) in zip(first, second, strict=True)
    )
