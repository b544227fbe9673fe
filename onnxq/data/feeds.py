"""Matching named or unnamed values to a model's inputs, from files and from Python."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, replace
from numbers import Number
from pathlib import Path
from typing import Any

import numpy as np

from onnxq.data.parts import Part, Values, arrange, arrays_in, rows_part
from onnxq.data.preprocess import Preprocess
from onnxq.data.stored import GIB, MAX_UNPACKED_BYTES, Spool, Stored, in_memory
from onnxq.errors import InputError, brief, nearest
from onnxq.graph.decoder import Decoder
from onnxq.graph.interface import Feed, InputSpec

LABEL_KEYS = ("labels", "label")
MAX_UNSIZED_FEEDS = 200_000  # from an iterable that has no length
# Up to this many files, all are tried at once. Beyond it, a broken one is found when it is drawn.
_TRIED_AT_ONCE = 2048


@dataclass(frozen=True)
class FileOptions:
    """The options that belong to these files or this machine, which no model records."""

    transform: Callable[[Path], Any] | None = None
    tokenizer: Path | None = None
    model_files: tuple[Path, ...] = ()  # beside which a tokenizer may lie
    text_columns: tuple[str, ...] = ()
    label_column: str | None = None
    encoding: str | None = None


@dataclass(frozen=True)
class Files:
    """What a reader gets: files of its kind, and the inputs that they are to feed."""

    root: Path  # the file or the folder that the user named
    paths: list[Path]
    classes: list[int] | None  # of each path, where subfolders give them
    inputs: list[InputSpec]
    preprocess: Preprocess
    options: FileOptions
    spool: Spool
    decoder: Decoder | None = None

    def try_each(self, attempt: Callable[[Path], object]) -> None:
        if len(self.paths) <= _TRIED_AT_ONCE:
            for path in self.paths:
                attempt(path)

    def one_sample_each(
        self, to_feed: Callable[[Path], Feed], batched: list[InputSpec]
    ) -> Iterable[Part]:
        """Files that are pre-processed only when read. The `batched` inputs get single rows."""

        def part(path: str) -> Part:  # as text, a million paths take far less memory
            return rows_part(path, 1, lambda _: to_feed(Path(path)), batched)

        return self.labelled(part(str(path)) for path in self.paths)

    def labelled(self, parts: Iterable[Part]) -> Iterable[Part]:
        """A part for each path, with its subfolder's class for all of its samples."""
        if not self.classes:
            return parts
        return (
            replace(part, labels=np.full((part.count, 1), label, np.int64))
            for part, label in zip(parts, self.classes, strict=True)
        )


def required(inputs: list[InputSpec]) -> list[InputSpec]:
    return [spec for spec in inputs if spec.needed] or inputs[:1]


def only_input(inputs: list[InputSpec], origin: str) -> InputSpec:
    needed = required(inputs)
    if len(needed) > 1:
        raise InputError(
            f"{origin} feeds one input, but the model has {len(needed)}: "
            f"{_listed(spec.name for spec in needed)}. Give an .npz keyed by those names."
        )
    return needed[0]


def match_keys(
    keys: Collection[str], inputs: list[InputSpec], origin: str
) -> tuple[dict[str, str], str | None]:
    """The key that holds each input, and the key of the labels. Other keys are ignored."""
    found = {spec.name: spec.name for spec in inputs if spec.name in keys}
    label_keys = [key for key in LABEL_KEYS if key in keys and key not in found]
    missing = [spec.name for spec in inputs if spec.name not in found and spec.needed]
    spare = set(keys) - set(found) - set(label_keys)
    if len(required(inputs)) == len(missing) == 1 and spare in ({"arr_0"}, {"arr_0", "arr_1"}):
        # numpy.savez gives these names to unnamed arrays.
        found[missing.pop()] = "arr_0"
        label_keys += spare - {"arr_0"}
    if missing:
        raise InputError(
            f"{origin} has no array for the model's input {missing[0]!r}. It holds "
            f"{_listed(keys) or 'nothing'}. Name each array after its input."
            + (nearest(missing[0], sorted(spare)) if len(spare) > 1 else "")
        )
    return found, next(iter(label_keys), None)


def spare_keys(
    every: Iterable[str], used: Mapping[str, str], labels: str | None
) -> tuple[str, ...]:
    return tuple(key for key in every if key != labels and key not in used.values())


def python_parts(source: Any, inputs: list[InputSpec], origin: str) -> Iterable[Part]:
    """From arrays of samples, or from an iterable of feeds."""
    if isinstance(source, Mapping) or hasattr(source, "__array__") or _is_pair(source, inputs):
        values, labels, spare = _from_python(source, inputs, origin)
        stored = None if labels is None else _stored(labels, f"'labels' in {origin}")
        return [replace(arrange(values, stored, inputs, origin, stacked=True), spare=spare)]
    if isinstance(source, bytes) or not any(
        hasattr(source, method) for method in ("__iter__", "__getitem__")
    ):
        raise InputError(
            f"The data is of the type {type(source).__name__}. "
            "Give a path, an array, a dict of arrays or an iterable of feeds."
        )
    return _iterable_parts(source, inputs)


def feed_part(item: Any, inputs: list[InputSpec], origin: str) -> Part:
    """One feed in memory."""
    values, labels, spare = _from_python(item, inputs, origin)
    stored, fault = None, ""
    try:
        stored = None if labels is None else _stored(labels, f"The label in {origin}")
    except InputError as error:
        fault = str(error)
    part = arrange(values, stored, inputs, origin, stacked=False)
    return replace(part, transient=True, label_fault=part.label_fault or fault, spare=spare)


def _from_python(
    item: Any, inputs: list[InputSpec], origin: str
) -> tuple[Values, Any, tuple[str, ...]]:
    """The values, labels and spare keys of a mapping, an array, or a tuple of inputs and labels."""
    feed, labels = _named(item, inputs, origin)
    keys, label_key = match_keys([str(key) for key in feed], inputs, origin)
    values: Values = {}
    for spec in inputs:
        value = feed[keys[spec.name]] if spec.name in keys else None
        where = f"{spec.name!r} in {origin}"
        if spec.sequence and isinstance(value, list | tuple):
            values[spec.name] = [_stored(element, where) for element in value]
        elif value is not None or spec.needed:
            values[spec.name] = _stored(value, where)
    spare = spare_keys(map(str, feed), keys, label_key)
    return values, labels if label_key is None else feed[label_key], spare


def _iterable_parts(source: Iterable[Any], inputs: list[InputSpec]) -> Iterator[Part]:
    size = 0
    for index, item in enumerate(source):
        part = feed_part(item, inputs, f"item {index} of the data")
        if part.count:
            size += part.count * sum(array.nbytes for _, array in arrays_in(part.read(0)))
        endless = index >= MAX_UNSIZED_FEEDS or size > MAX_UNPACKED_BYTES
        if endless and not isinstance(source, Sized):
            raise InputError(
                f"The data has not ended within the limit of {MAX_UNSIZED_FEEDS:,} feeds or "
                f"{MAX_UNPACKED_BYTES // GIB} GiB. Cut it with itertools.islice."
            )
        unread = LABEL_KEYS[:1] if part.label_fault and not part.targets else ()
        # A loader's labels may be anything, such as boxes.
        yield replace(part, label_fault="", spare=part.spare + unread)


def _is_pair(source: Any, inputs: list[InputSpec]) -> bool:
    """Whether the source is (samples, labels), and not two feeds."""
    if not (isinstance(source, tuple) and len(source) == 2 and len(required(inputs)) == 1):
        return False
    if not all(hasattr(value, "__array__") for value in source):
        return False
    first, second = map(np.shape, source)
    # A regressor's targets may have as many axes as the samples, but not the input's fixed sizes.
    sizes = zip((required(inputs)[0].shape or ())[1:], first[1:], second[1:], strict=False)
    unfit = first[:1] == second[:1] and any(fixed == one != other for fixed, one, other in sizes)
    return len(first) > 1 and (len(second) < len(first) or unfit)


def _named(item: Any, inputs: list[InputSpec], origin: str) -> tuple[Mapping[str, Any], Any]:
    if isinstance(item, Mapping):
        return item, None
    needed = required(inputs)
    one_value = len(needed) == 1 and isinstance(item, list) and _is_one_value(item, needed[0])
    if one_value or not isinstance(item, list | tuple):
        return {only_input(inputs, origin).name: item}, None
    if len(item) in {1, 2} and isinstance(item[0], Mapping):
        return item[0], item[1] if len(item) == 2 else None
    if len(item) >= len(every := [spec for spec in inputs if not spec.optional]):
        needed = every or needed
    if len(item) < len(needed):
        raise InputError(
            f"{origin} has {len(item)} values, but the model's inputs are "
            f"{_listed(spec.name for spec in needed)}. Give a dict keyed by those names."
        )
    feed = {spec.name: value for spec, value in zip(needed, item, strict=False)}
    return feed, item[len(needed)] if len(item) > len(needed) else None


def _is_one_value(item: list[Any], spec: InputSpec) -> bool:
    """Whether a list is the input's own value, and not the pair of that value and a label."""
    if spec.sequence:
        return not item or not isinstance(item[0], list | tuple | Mapping)
    return all(isinstance(value, Number) for value in item) or (
        len(item) > 1 and all(isinstance(value, list) for value in item)
    )


def _stored(value: Any, where: str) -> Stored:
    try:
        # A torch tensor may be on another device, or track gradients.
        array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{where} is not an array: {brief(error, 120)}") from error
    if array.dtype.hasobject and not all(isinstance(text, str) for text in array.flat):
        raise InputError(f"{where} is {type(value).__name__}, not an array of numbers or text.")
    return in_memory(array)


def _listed(names: Iterable[str]) -> str:
    listed = [repr(name) for name in names]
    return ", ".join(listed[:8] + ["..."] * (len(listed) > 8))
