"""Checking shapes and values against an input, and reading class labels."""

import re

import numpy as np

from onnxq.data.stored import Stored
from onnxq.errors import InputError
from onnxq.graph.interface import Array, InputSpec, Shape

_BATCH = re.compile(r"n|b|bs|bsz|.*batch.*", re.IGNORECASE)
_NOT_BATCH = re.compile(
    r"[thwl]|.*(seq|time|len|frame|step|token|height|width|node|edge|point).*", re.IGNORECASE
)
# Names that converters make up, a new one for each axis.
_MADE_UP = re.compile(r"unk__\d+|.*DynamicDimension.*|.*_dynamic_axes_\d+|None|\?|-1")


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


def share_batch_axis(specs: list[InputSpec]) -> bool:
    """Whether all the inputs declare one and the same first axis, which may count samples."""
    if not all(spec.shape and batch_first(spec) for spec in specs):
        return False
    firsts = {first_size(spec) for spec in specs}
    if all(len(spec.shape or ()) == 1 for spec in specs):
        # A lone axis is as likely to be a waveform or a vector of features.
        return len(firsts) == 1 and all(size == 1 or _named(size, _BATCH) for size in firsts)
    return len(firsts) == 1 or (len(firsts - {None}) == 1 and all(map(is_free, firsts)))


def first_size(spec: InputSpec) -> int | str | None:
    size = spec.shape[0] if spec.shape else None
    return None if _named(size, _MADE_UP) else size


def is_free(size: int | str | None) -> bool:
    return not isinstance(size, int)


def fits(shape: tuple[int, ...], declared: Shape | None) -> bool:
    return declared is None or (
        len(shape) == len(declared)
        and all(is_free(want) or want == size for size, want in zip(shape, declared, strict=True))
    )


def show(shape: Shape) -> str:
    return "[" + ", ".join("?" if size is None else str(size) for size in shape) + "]"


def _named(size: int | str | None, pattern: re.Pattern[str]) -> bool:
    return isinstance(size, str) and pattern.fullmatch(size) is not None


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
        if block.dtype != wanted and (lost := _lost(block, wanted)).any():
            raise InputError(
                f"{where} holds the {stored.dtype} value {block[lost][0]}, which the model's type "
                f"{wanted} cannot hold. Prepare the data as the model takes it."
            )


def cast(values: Array, spec: InputSpec) -> Array:
    if np.dtype(spec.dtype).kind == "O":
        return values.astype(str).astype(object)
    return np.asarray(values, spec.dtype, order="C")


def class_labels(stored: Stored, count: int) -> Array | None:
    """One class number for each of `count` samples, from a row, a column or one-hot rows.

    None where the array is none of those.
    """
    one_hot = len(stored.shape) > 1 and stored.size == count * stored.shape[-1] > count
    if not count or stored.dtype.kind not in "biuf" or not (one_hot or stored.size == count):
        return None
    found = []
    for block in stored.blocks(stored.size // count):
        if not np.isfinite(block).all():
            return None
        if one_hot:
            total = block.sum(axis=1, dtype=np.float64)
            if block.min() < 0 or not np.allclose(total, 1, atol=0.01):
                return None
        elif _lost(block, np.dtype(np.int64)).any():
            return None
        found.append(block.argmax(axis=1) if one_hot else block[:, 0])
    return np.concatenate(found).astype(np.int64)


def _dense_labels(stored: Stored, count: int) -> Array | None:
    """A class for each token or pixel, as [count, 1, ...]. The stored type keeps masks small."""
    stacked = len(stored.shape) > 2 and stored.shape[0] * stored.shape[1] == count
    if stored.dtype.kind not in "biu" or len(stored.shape) < 2 or not stored.size:
        return None
    if stored.shape[0] != count and not stacked:
        return None
    sample = stored.shape[1 if stored.shape[0] == count else 2 :]
    return np.array(stored.piece((count, 1, *sample), 0))


def label_rows(stored: Stored, count: int) -> Array | None:
    """The labels of samples that are single rows, as [count, 1, ...]."""
    labels = class_labels(stored, count)
    return _dense_labels(stored, count) if labels is None else labels[:, None]


def bad_labels(stored: Stored, count: int, origin: str) -> str:
    return (
        f"The labels in {origin} ({stored.dtype}, shape {show(stored.shape)}) do not give classes "
        f"for each of its {count} samples. Give whole numbers, one-hot rows or an integer for each "
        "token or pixel, or leave the labels out."
    )


def _family(dtype: np.dtype) -> str:
    if dtype.kind in "OU":
        return "text"
    if dtype.kind == "c":
        return "complex"
    return "real" if dtype.kind != "S" and np.can_cast(dtype, np.float64, "same_kind") else "other"


def _lost(values: Array, dtype: np.dtype) -> Array:
    """Where a cast changes a value by more than a float's rounding."""
    with np.errstate(all="ignore"):
        converted = values.astype(dtype)
        return converted != values if dtype.kind in "biu" else ~np.isfinite(converted)
