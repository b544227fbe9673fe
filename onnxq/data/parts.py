"""One file's or one feed's arrays, checked against the model and cut into samples."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from onnxq.data import limits
from onnxq.data.stored import Stored
from onnxq.data.values import (
    bad_labels,
    batch_first,
    cast,
    check_values,
    class_labels,
    first_size,
    fits,
    is_free,
    label_rows,
    share_batch_axis,
    show,
)
from onnxq.errors import InputError
from onnxq.graph.interface import Array, InputSpec, Shape

Column = Callable[[int], Any]  # one input's value for a sample: an array or a list of arrays


@dataclass(frozen=True)
class Arrays:
    """What a file or an item of an iterable holds, by input name."""

    origin: str
    values: dict[str, Stored | list[Stored]]
    labels: Stored | None = None
    stacked: bool = False  # said to have samples along the first axis, not to be one feed
    transient: bool = False  # held in memory that its owner may reuse


@dataclass(frozen=True, slots=True)
class Part:
    """Samples from one origin."""

    origin: str
    count: int
    columns: dict[str, Column]
    labels: Array | None = None  # a row for each sample
    joined: tuple[str, ...] = ()  # inputs whose samples are single rows, which batches join
    batch_size: int | None = None  # how many such rows the model demands
    transient: bool = False
    label_fault: str = ""  # why the labels that came with it were left out


def arrange(arrays: Arrays, inputs: list[InputSpec], strict_labels: bool = True) -> Part:
    """Cut the arrays into samples. Without `strict_labels`, targets of other kinds are no fault."""
    origin = arrays.origin
    specs = [spec for spec in inputs if spec.name in arrays.values]
    tensors = {
        spec: _with_batch_axis(value, spec)
        for spec in specs
        if isinstance(value := arrays.values[spec.name], Stored)
    }
    joined = _joined(tensors, arrays, specs)
    cuts = {spec: _cut(value, spec, spec in joined, origin) for spec, value in tensors.items()}
    counts = {spec.name: count for spec, (count, _) in cuts.items() if count is not None}
    count = _common_count(counts, origin)
    columns: dict[str, Column] = {}
    for spec in specs:
        value = arrays.values[spec.name]
        if isinstance(value, Stored):
            columns[spec.name] = _column(value, spec, *cuts[spec], origin)
        else:
            columns[spec.name] = _sequence_column(value, spec, origin)
    sizes = [size for spec in joined if isinstance(size := first_size(spec), int)]
    labels = _labels(arrays, count, bool(joined))
    fault = ""
    if strict_labels and labels is None and arrays.labels is not None:
        fault = bad_labels(arrays.labels, count, origin)
    names = tuple(spec.name for spec in joined)
    size = min(sizes, default=None)
    return Part(origin, count, columns, labels, names, size, arrays.transient, fault)


def _declared(spec: InputSpec) -> Shape | None:
    """The shape of an input as one array. A sequence's elements lie along a first axis."""
    return (None, *spec.shape) if spec.sequence and spec.shape is not None else spec.shape


def _with_batch_axis(stored: Stored, spec: InputSpec) -> Stored:
    if spec.shape and batch_first(spec) and fits(stored.shape, spec.shape[1:]):
        return replace(stored, shape=(1, *stored.shape))
    return stored


def _is_stack(stored: Stored, spec: InputSpec) -> bool:
    declared = _declared(spec)
    return declared is not None and len(stored.shape) == len(declared) + 1


def _rows(stored: Stored, spec: InputSpec) -> int:
    return math.prod(stored.shape[: 1 + _is_stack(stored, spec)])


def _misses_batch_size(stored: Stored, spec: InputSpec) -> bool:
    size, axis = first_size(spec), int(_is_stack(stored, spec))
    return not is_free(size) and stored.shape[axis : axis + 1] != (size,)


def _joined(
    tensors: dict[InputSpec, Stored], arrays: Arrays, specs: list[InputSpec]
) -> Collection[InputSpec]:
    """The inputs whose rows are samples. None of them, where feeds must stay as they are."""
    if len(tensors) < len(specs) or not specs or 0 in map(first_size, specs):
        return []
    if not share_batch_axis(specs):
        return _joined_among_others(tensors) if arrays.stacked else []
    rows = {_rows(stored, spec) for spec, stored in tensors.items()}
    sizes = set(map(first_size, specs))
    if all(map(is_free, sizes)):
        # Unnamed axes that differ in the data were never the same axis.
        return specs if len(rows) == 1 or None not in sizes or arrays.stacked else []
    feeds = max(
        stored.shape[0] if _is_stack(stored, spec) else 1 for spec, stored in tensors.items()
    )
    # A label for each row, and not one for each feed, shows that the rows are samples.
    labelled = (
        arrays.labels is not None
        and class_labels(arrays.labels, feeds) is None
        and class_labels(arrays.labels, max(rows)) is not None
    )
    missed = any(_misses_batch_size(stored, spec) for spec, stored in tensors.items())
    return specs if labelled or missed else []


def _joined_among_others(tensors: dict[InputSpec, Stored]) -> Collection[InputSpec]:
    """In a stacked file, the inputs with a batch axis, where the others do not depend on it."""
    plain = {spec: stored for spec, stored in tensors.items() if not _is_stack(stored, spec)}
    joined = [
        spec
        for spec, stored in plain.items()
        if batch_first(spec)
        and stored.shape
        and (is_free(first_size(spec)) or _misses_batch_size(stored, spec))
    ]
    others = [spec for spec in plain if spec not in joined]
    static = all(
        spec.shape is not None and not spec.sequence and not any(map(is_free, spec.shape))
        for spec in others
    )
    sizes = {size for spec in joined if not is_free(size := first_size(spec))}
    counts = {tensors[spec].shape[0] for spec in joined}
    vectors = all(len(tensors[spec].shape) == 1 for spec in joined)
    divisible = static and len(sizes) <= 1 and len(counts) == 1
    return joined if divisible and (not vectors or share_batch_axis(joined)) else []


def _cut(
    stored: Stored, spec: InputSpec, joined: bool, origin: str
) -> tuple[int | None, tuple[int, ...]]:
    """How many samples an array holds, and the shape of each. None for a value that all share."""
    declared, stack = _declared(spec), _is_stack(stored, spec)
    shape = stored.shape[stack:]
    if not fits(shape, (None, *declared[1:]) if joined and declared else declared):
        raise _wrong_shape(stored.shape, spec, origin)
    if joined:
        return _rows(stored, spec), (1, *shape[1:])
    return stored.shape[0] if stack else None, shape


def _common_count(counts: dict[str, int], origin: str) -> int:
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"{name!r} has {count}" for name, count in counts.items())
        raise InputError(
            f"The arrays in {origin} differ in their number of samples: {listed}. "
            "Give every input the same samples along its first axis."
        )
    count = max(counts.values(), default=1)
    check_count(count, origin)
    return count


def check_count(count: int, origin: str) -> None:
    if count > limits.MAX_SAMPLES:
        raise InputError(
            f"{origin} takes the data past the limit of {limits.MAX_SAMPLES:,} samples. Give fewer."
        )


def _column(
    stored: Stored, spec: InputSpec, count: int | None, shape: tuple[int, ...], origin: str
) -> Column:
    itemsize = max(stored.dtype.itemsize, np.dtype(spec.dtype).itemsize)
    if math.prod(size or 1 for size in shape) * itemsize > limits.MAX_SAMPLE_BYTES:
        raise InputError(
            f"One sample of {spec.name!r} in {origin} has the shape {show(shape)}, past the limit "
            f"of {limits.MAX_SAMPLE_BYTES // limits.GIB} GiB. Give smaller samples."
        )
    check_values(stored, spec, origin)
    return partial(_read, stored, spec, shape, count is None)


def _read(stored: Stored, spec: InputSpec, shape: tuple[int, ...], shared: bool, index: int) -> Any:
    values = cast(stored.piece(shape, 0 if shared else index), spec)
    if spec.sequence:
        return [np.asarray(element) for element in np.atleast_1d(values)]
    return values


def _sequence_column(elements: list[Stored], spec: InputSpec, origin: str) -> Column:
    element = replace(spec, sequence=False)
    for stored in elements:
        if not fits(stored.shape, spec.shape):
            raise _wrong_shape(stored.shape, element, origin)
    columns = [_column(stored, element, None, stored.shape, origin) for stored in elements]
    return lambda index: [column(index) for column in columns]


def _labels(arrays: Arrays, count: int, joined: bool) -> Array | None:
    stored = arrays.labels
    if stored is None or not count:
        return None
    if joined:
        return label_rows(stored, count)
    labels = class_labels(stored, count)
    if labels is None and stored.size % count == 0:
        # A feed that cannot be divided may still hold several labelled rows.
        labels = class_labels(stored, stored.size)
    return None if labels is None else labels.reshape(count, -1)


def _wrong_shape(shape: tuple[int, ...], spec: InputSpec, origin: str) -> InputError:
    declared = _declared(spec) or ()
    remedy = "Give samples of that shape."
    if len(shape) >= 3 and len(declared) >= 3:
        height, width, last = shape[-3:]
        if fits((last, height, width), declared[-3:]):
            remedy = "The data has channels last (NHWC), and the model first (NCHW). Transpose it."
        elif fits((width, last, height), declared[-3:]):
            remedy = "The data has channels first (NCHW), and the model last (NHWC). Transpose it."
    return InputError(
        f"{spec.name!r} in {origin} has the shape {show(shape)}, but the model takes "
        f"{show(declared)}. {remedy}"
    )
