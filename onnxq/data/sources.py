"""Opening whatever the user points at."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from onnxq.data.dataset import Dataset, gather
from onnxq.data.feeds import from_python, iterable_parts, only_input, required
from onnxq.data.folders import IMAGES, array_parts, find_files, folder_labels
from onnxq.data.parts import Part, arrange
from onnxq.data.preprocess import Preprocess
from onnxq.data.stored import Spool
from onnxq.errors import InputError, LabelError
from onnxq.files import PathLike
from onnxq.graph.interface import Array, InputSpec

DataSource = PathLike | Array | Mapping[str, Any] | Iterable[Any]

_IN_MEMORY = "the data"


def open_data(
    source: DataSource,
    inputs: list[InputSpec],
    preprocess: Preprocess | None = None,
    *,
    limit: int | None = None,
    seed: int = 0,
    needs_labels: bool = True,
) -> Dataset:
    """The source's samples in their order, or with `limit` a random draw in a random order.

    All the arrays are checked here, drawn or not. `preprocess` applies to image files only.
    Labels that cannot be read are refused, or without `needs_labels` left out.
    """
    _check_inputs(inputs)
    data = _gathered(source, inputs, preprocess, None if limit is None else max(1, limit), seed)
    if data.label_fault and needs_labels:
        raise LabelError(data.label_fault)
    return replace(data, needs_labels=needs_labels)


def _gathered(
    source: DataSource,
    inputs: list[InputSpec],
    preprocess: Preprocess | None,
    limit: int | None,
    seed: int,
) -> Dataset:
    spool = Spool()
    if not isinstance(source, str | os.PathLike):
        return gather(_python_parts(source, inputs), _IN_MEMORY, spool, limit, seed)
    if not os.fspath(source):
        raise InputError("The path of the data is empty. Give a file or a folder.")
    path = Path(source)
    kind, files = find_files(path)
    if kind != IMAGES:
        return gather(array_parts(path, kind, files, inputs, spool), str(path), spool, limit, seed)
    from onnxq.data.images import image_parts

    preprocess = preprocess or Preprocess()
    spec = only_input(inputs, str(path))
    parts = image_parts(files, folder_labels(path, files), spec, preprocess)
    return replace(gather(parts, str(path), spool, limit, seed), preprocess=preprocess)


def _check_inputs(inputs: list[InputSpec]) -> None:
    if not inputs:
        raise InputError("The model has no inputs, so there is nothing to feed the data to.")
    for spec in inputs:
        if spec.dtype is None and not spec.optional:
            raise InputError(
                f"The model's input {spec.name!r} is neither a tensor nor a sequence of tensors. "
                "Export the model with tensor inputs."
            )


def _python_parts(source: Any, inputs: list[InputSpec]) -> Iterable[Part]:
    if isinstance(source, Mapping) or hasattr(source, "__array__") or _is_pair(source, inputs):
        return [arrange(replace(from_python(source, inputs, _IN_MEMORY), stacked=True), inputs)]
    if isinstance(source, bytes) or not any(
        hasattr(source, m) for m in ("__iter__", "__getitem__")
    ):
        raise InputError(
            f"The data is of the type {type(source).__name__}. "
            "Give a path, an array, a dict of arrays or an iterable of feeds."
        )
    return iterable_parts(source, inputs)


def _is_pair(source: Any, inputs: list[InputSpec]) -> bool:
    """Whether the source is (samples, labels), and not two feeds."""
    return (
        isinstance(source, tuple)
        and len(source) == 2
        and len(required(inputs)) == 1
        and all(hasattr(value, "__array__") for value in source)
        and len(np.shape(source[1])) < len(np.shape(source[0])) > 1
    )
