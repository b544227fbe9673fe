"""One file's or one feed's arrays, checked against the model and cut into samples."""

import math
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from onnxq.data.labels import bad_labels, class_labels, label_rows, target_reader
from onnxq.data.stored import GIB, Pieces, Stored, lost_in_cast
from onnxq.errors import InputError
from onnxq.graph.interface import Array, Feed, InputSpec
from onnxq.graph.program import Shape

MAX_SAMPLES = 20_000_000
MAX_SAMPLE_BYTES = 2 * GIB

_BATCH = re.compile(r"n|b|bs|bsz|.*batch.*", re.IGNORECASE)
_NOT_BATCH = re.compile(
    r"[thwl]|.*(seq|time|len|frame|step|token|height|width|node|edge|point).*", re.IGNORECASE
)
# Names that converters make up, a new one for each axis.
_MADE_UP = re.compile(r"unk__\d+|.*DynamicDimension.*|.*_dynamic_axes_\d+|None|\?|-1")

Values = dict[str, Stored | list[Stored]]  # by input name. A list is a sequence
Reader = Callable[[int], Any]  # one input's value in the sample with that number


@dataclass(frozen=True, slots=True)
class FeedReader:
    readers: dict[str, Reader]  # by input name

    def __call__(self, index: int) -> Feed:
        return {name: read(index) for name, read in self.readers.items()}


@dataclass(frozen=True, slots=True)
class Part:
    """The samples of one file, or of one item of an iterable. Every source yields these."""

    origin: str
    count: int
    read: Callable[[int], Feed]  # the sample with that number
    labels: Array | None = None  # a row for each sample
    joined: tuple[str, ...] = ()  # inputs whose samples are single rows, which batches join
    batch_size: int | None = None  # how many such rows the model demands
    transient: bool = False  # held in memory that its owner may reuse
    label_fault: str = ""  # why the labels that came with it were left out
    targets: Reader | None = None  # each sample's labels as they came, if they are finite floats
    label_column: bool = False  # the labels are a table's cells, which have no shape of their own
    label_names: int = 0  # how many different names that column holds, where it is not numbers
    spare: tuple[str, ...] = ()  # the names of the arrays or columns that nothing read

    def read_run(self, start: int, most: int) -> tuple[Feed, int]:
        """Samples from `start` as one feed, and their count: one, unless they lie in arrays."""
        readers = self.read.readers if isinstance(self.read, FeedReader) and most > 1 else {}
        arrays = {n: r for n, r in readers.items() if isinstance(r, Pieces) and n in self.joined}
        if not arrays or len(arrays) < len(readers):
            return self.read(start), 1
        return {name: pieces.run(start, most)[:, 0] for name, pieces in arrays.items()}, most


def arrange(
    values: Values, labels: Stored | None, inputs: list[InputSpec], origin: str, stacked: bool
) -> Part:
    """Cut arrays into samples. If `stacked`, they are said to have samples along the first axis."""
    specs = [spec for spec in inputs if spec.name in values]
    tensors = {
        spec: _with_batch_axis(value, spec)
        for spec in specs
        if isinstance(value := values[spec.name], Stored)
    }
    joined = _joined(tensors, labels, stacked) if len(tensors) == len(specs) else []
    cuts = {spec: _cut(value, spec, spec in joined, origin) for spec, value in tensors.items()}
    counts = {spec.name: count for spec, (count, _) in cuts.items() if count is not None}
    count = _common_count(counts, origin)
    readers = {
        spec.name: _tensor_reader(value, spec, *cuts[spec], origin)
        if isinstance(value := values[spec.name], Stored)
        else _sequence_reader(value, spec, origin)
        for spec in specs
    }
    rows = _labels(labels, count, bool(joined)) if labels and count else None
    return Part(
        origin,
        count,
        FeedReader(readers),
        rows,
        tuple(spec.name for spec in joined),
        _fixed_batch_size(joined),
        label_fault=bad_labels(labels, count, origin) if labels and rows is None else "",
        targets=target_reader(labels, count) if labels else None,
    )


def _fixed_batch_size(specs: Collection[InputSpec]) -> int | None:
    sizes = [size for size in map(_first_size, specs) if isinstance(size, int) and size]
    return min(sizes, default=None)


def rows_part(
    origin: str, count: int, read: Callable[[int], Feed], batched: list[InputSpec]
) -> Part:
    """Samples that a reader makes one by one. The `batched` inputs get single rows."""
    joined = tuple(spec.name for spec in batched)
    return Part(origin, count, read, None, joined, _fixed_batch_size(batched))


def row_shape(spec: InputSpec, count: int, unit: str) -> tuple[int, ...]:
    """The shape in which the input takes the `count` values of one sample."""
    declared = (None, None) if spec.shape is None else spec.shape
    for batch in (1, 0) if declared and batch_first(spec) else (0,):
        axes = declared[batch:]
        free = sum(map(is_free, axes))
        fixed = math.prod(size for size in axes if isinstance(size, int))
        fits = (fixed == count and free <= 1) or (free == 1 and fixed and count % fixed == 0)
        if fits and count and not spec.sequence:
            return (1,) * batch + tuple(s if isinstance(s, int) else count // fixed for s in axes)
        if batch and len(declared) > 1 and is_free(declared[0]):
            break  # a free batch axis does not take up what the others cannot
    raise InputError(
        f"A sample has {count} {unit}{'s' * (count != 1)}, but the model's input {spec.name!r} has "
        f"the shape {show(declared)}."
    )


def is_batched(spec: InputSpec) -> bool:
    """Whether an input for a run of values, such as tokens, has a batch axis before them."""
    return spec.shape is None or (len(spec.shape) > 1 and batch_first(spec))


def arrays_in(feed: Feed) -> list[tuple[str, Array]]:
    return [
        (name, array)
        for name, value in feed.items()
        for array in (value if isinstance(value, list) else [value])
    ]


def check_values(stored: Stored, spec: InputSpec, origin: str) -> None:
    """Refuse values that are not finite, or that the input's type cannot hold."""
    wanted = np.dtype(spec.dtype)
    where = f"{spec.name!r} in {origin}"
    if _family(stored.dtype) != _family(wanted):
        raise InputError(
            f"{where} has the type {stored.dtype}, but the model takes "
            f"{'text' if wanted.kind == 'O' else wanted}. Save it in that type."
        )
    if _family(wanted) == "text":
        return
    for block in stored.blocks():
        if block.dtype.kind not in "biu" and not np.isfinite(block).all():
            fault = "NaN" if np.isnan(block).any() else "infinity"
            raise InputError(f"{where} holds {fault}. Repair or remove those samples.")
        rows = spec.table_rows
        if rows and (outside := (block >= rows) | (block < -rows)).any():
            raise InputError(
                f"{where} holds the id {block[outside][0]}, and the model's table has only "
                f"{rows:,} rows. Make the ids with the model's own tokenizer."
            )
        if block.dtype != wanted and (lost := lost_in_cast(block, wanted)).any():
            raise InputError(
                f"{where} holds the {stored.dtype} value {block[lost][0]}, which the model's type "
                f"{wanted} cannot hold. Prepare the data as the model takes it."
            )


def cast(values: Array, spec: InputSpec) -> Array:
    if np.dtype(spec.dtype).kind == "O":
        return values.astype(str).astype(object)
    return np.asarray(values, spec.dtype, order="C")


def _family(dtype: np.dtype) -> str:
    if dtype.kind in "OU":
        return "text"
    if dtype.kind == "c":
        return "complex"
    return "real" if dtype.kind != "S" and np.can_cast(dtype, np.float64, "same_kind") else "other"


def is_free(size: int | str | None) -> bool:
    return not isinstance(size, int)


def _fits(shape: tuple[int, ...], declared: Shape | None) -> bool:
    return declared is None or (
        len(shape) == len(declared)
        and all(is_free(want) or want == size for size, want in zip(shape, declared, strict=True))
    )


def show(shape: Shape) -> str:
    return "[" + ", ".join("?" if size is None else str(size) for size in shape) + "]"


def _named(size: int | str | None, pattern: re.Pattern[str]) -> bool:
    return isinstance(size, str) and pattern.fullmatch(size) is not None


def batch_first(spec: InputSpec) -> bool:
    """Whether the input's first axis, fixed or not, may count samples."""
    if spec.sequence or spec.shape == ():
        return False
    if spec.shape is None:
        return True
    first, *rest = spec.shape
    if isinstance(first, str) and first in rest:
        return False
    if _named(first, _BATCH):
        return not any(_named(size, _BATCH) and len(str(size)) > len(str(first)) for size in rest)
    bare_image = len(rest) == 2 and rest[1] == 3 and is_free(first) and is_free(rest[0])
    # A first axis of 1 is a batch even before an axis called N, as in a cloud of N points.
    later_batch = first != 1 and any(_named(size, _BATCH) for size in rest)
    return not (_named(first, _NOT_BATCH) or later_batch or bare_image)


def _share_batch_axis(specs: list[InputSpec]) -> bool:
    """Whether all the inputs declare one and the same first axis, which may count samples."""
    if not all(spec.shape and batch_first(spec) for spec in specs):
        return False
    firsts = {_first_size(spec) for spec in specs}
    if all(len(spec.shape or ()) == 1 for spec in specs):
        # A lone axis is as likely to be a waveform or a vector of features.
        return len(firsts) == 1 and all(size == 1 or _named(size, _BATCH) for size in firsts)
    return len(firsts) == 1 or (len(firsts - {None}) == 1 and all(map(is_free, firsts)))


def _first_size(spec: InputSpec) -> int | str | None:
    size = spec.shape[0] if spec.shape else None
    return None if _named(size, _MADE_UP) else size


def _declared(spec: InputSpec) -> Shape | None:
    """The shape of an input as one array. A sequence's elements lie along a first axis."""
    return (None, *spec.shape) if spec.sequence and spec.shape is not None else spec.shape


def _with_batch_axis(stored: Stored, spec: InputSpec) -> Stored:
    if spec.shape and batch_first(spec) and _fits(stored.shape, spec.shape[1:]):
        return replace(stored, shape=(1, *stored.shape))
    return stored


def _is_stack(stored: Stored, spec: InputSpec) -> bool:
    declared = _declared(spec)
    return declared is not None and len(stored.shape) == len(declared) + 1


def _rows(stored: Stored, spec: InputSpec) -> int:
    return math.prod(stored.shape[: 1 + _is_stack(stored, spec)])


def _misses_batch_size(stored: Stored, spec: InputSpec) -> bool:
    size, axis = _first_size(spec), int(_is_stack(stored, spec))
    return not is_free(size) and stored.shape[axis : axis + 1] != (size,)


def _joined(
    tensors: dict[InputSpec, Stored], labels: Stored | None, stacked: bool
) -> Collection[InputSpec]:
    """The inputs whose rows are samples. None of them, where feeds must stay as they are."""
    specs = list(tensors)
    if not specs or 0 in map(_first_size, specs):
        return []
    if not _share_batch_axis(specs):
        return _joined_among_others(tensors) if stacked else []
    rows = {_rows(stored, spec) for spec, stored in tensors.items()}
    sizes = set(map(_first_size, specs))
    if all(map(is_free, sizes)):
        # Unnamed axes that differ in the data were never the same axis.
        return specs if len(rows) == 1 or None not in sizes or stacked else []
    feeds = max(
        stored.shape[0] if _is_stack(stored, spec) else 1 for spec, stored in tensors.items()
    )
    # A label for each row, and not one for each feed, shows that the rows are samples.
    labelled = (
        labels is not None
        and class_labels(labels, feeds) is None
        and class_labels(labels, max(rows)) is not None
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
        and (is_free(_first_size(spec)) or _misses_batch_size(stored, spec))
    ]
    others = [spec for spec in plain if spec not in joined]
    static = all(
        spec.shape is not None and not spec.sequence and not any(map(is_free, spec.shape))
        for spec in others
    )
    sizes = {size for spec in joined if not is_free(size := _first_size(spec))}
    counts = {tensors[spec].shape[0] for spec in joined}
    vectors = all(len(tensors[spec].shape) == 1 for spec in joined)
    divisible = static and len(sizes) <= 1 and len(counts) == 1
    return joined if divisible and (not vectors or _share_batch_axis(joined)) else []


def _cut(
    stored: Stored, spec: InputSpec, joined: bool, origin: str
) -> tuple[int | None, tuple[int, ...]]:
    """How many samples an array holds, and the shape of each. None for a value that all share."""
    declared, stack = _declared(spec), _is_stack(stored, spec)
    shape = stored.shape[stack:]
    if not _fits(shape, (None, *declared[1:]) if joined and declared else declared):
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
    if count > MAX_SAMPLES:
        raise InputError(
            f"{origin} takes the data past the limit of {MAX_SAMPLES:,} samples. Give fewer."
        )


def _tensor_reader(
    stored: Stored, spec: InputSpec, count: int | None, shape: tuple[int, ...], origin: str
) -> Reader:
    itemsize = max(stored.dtype.itemsize, np.dtype(spec.dtype).itemsize)
    if math.prod(size or 1 for size in shape) * itemsize > MAX_SAMPLE_BYTES:
        raise InputError(
            f"One sample of {spec.name!r} in {origin} has the shape {show(shape)}, past the limit "
            f"of {MAX_SAMPLE_BYTES // GIB} GiB. Give smaller samples."
        )
    check_values(stored, spec, origin)
    pieces = Pieces(stored, shape, partial(cast, spec=spec))

    def read(index: int) -> Array | list[Array]:
        values = pieces(0 if count is None else index)
        return [np.asarray(row) for row in np.atleast_1d(values)] if spec.sequence else values

    return read if count is None or spec.sequence else pieces


def _sequence_reader(elements: list[Stored], spec: InputSpec, origin: str) -> Reader:
    element = replace(spec, sequence=False)
    for stored in elements:
        if not _fits(stored.shape, spec.shape):
            raise _wrong_shape(stored.shape, element, origin)
    readers = [_tensor_reader(stored, element, None, stored.shape, origin) for stored in elements]
    return lambda index: [read(index) for read in readers]


def _labels(stored: Stored, count: int, joined: bool) -> Array | None:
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
        if _fits((last, height, width), declared[-3:]):
            remedy = "The data has channels last (NHWC), and the model first (NCHW). Transpose it."
        elif _fits((width, last, height), declared[-3:]):
            remedy = "The data has channels first (NCHW), and the model last (NHWC). Transpose it."
    return InputError(
        f"{spec.name!r} in {origin} has the shape {show(shape)}, but the model takes "
        f"{show(declared)}. {remedy}"
    )
