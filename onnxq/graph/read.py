"""Reading a model file, or a protobuf, into a Program."""

import math
import mmap
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message
from onnx import helper, numpy_helper

from onnxq.errors import InputError, brief
from onnxq.files import PathLike
from onnxq.graph import limits, paging
from onnxq.graph.interface import Array
from onnxq.graph.ops import op_named
from onnxq.graph.program import (
    INLINE_BYTES,
    Program,
    initializer,
    is_large,
    messages,
    model_nodes,
    op_name,
)
from onnxq.graph.validate import check_and_sort

_DECODING_ERRORS = (ValueError, TypeError, KeyError, IndexError, OverflowError)
_WORTH_A_SEARCH = 2**24
ModelSource = PathLike | onnx.ModelProto
_Proto = TypeVar("_Proto", onnx.ModelProto, onnx.GraphProto)
_OPSET_IF_UNUSED = 14


def is_external(tensor: onnx.TensorProto) -> bool:
    return tensor.data_location == onnx.TensorProto.EXTERNAL


def external_file(tensor: onnx.TensorProto, model: Path | None) -> Path:
    """The file that holds the tensor's bytes. It must be in the model's folder."""
    location = next((e.value for e in tensor.external_data if e.key == "location"), "")
    if model is None:
        raise InputError(
            f"The tensor {tensor.name!r} is stored in the file {location!r}. "
            "Give the model's path, or load it with its external data."
        )
    try:
        file = (model.parent / location).resolve()
        # A download cache links both the model and its data to files in one other folder.
        inside = any(map(file.is_relative_to, (model.parent.resolve(), model.resolve().parent)))
        found = file.is_file()
    except (OSError, RuntimeError, TypeError, ValueError):  # a loop of links, or not a path at all
        inside, found = True, False
    if Path(str(location)).is_absolute() or not inside:
        raise InputError(
            f"The model's external data {location!r} is outside its folder. "
            "Save the model with its data beside it."
        )
    if not found:
        raise InputError(
            f"The model's external data {location!r} is missing. Put it beside {model}."
        )
    return file


class TensorReader:
    """Decodes the tensors of one model, and keeps count of the memory that they ask for."""

    def __init__(self, model: Path | None) -> None:
        self._model = model
        self._pieces: dict[tuple[Path, int, int], memoryview] = {}
        self._files: dict[Path, memoryview] = {}
        self._unread: dict[Path, int] = {}
        self._sparse_values = 0

    def dense(self, tensor: onnx.TensorProto) -> Array:
        limits.check_tensor_size(tensor.name, tensor.dims)
        try:
            if min(tensor.dims, default=0) < 0:
                raise ValueError("it has a negative size")
            return self._external(tensor) if is_external(tensor) else numpy_helper.to_array(tensor)
        except _DECODING_ERRORS as error:
            raise _damaged(tensor.name, error) from error

    def sparse(self, tensor: onnx.SparseTensorProto) -> Array:
        name, shape = tensor.values.name, tuple(tensor.dims)
        self._sparse_values += abs(math.prod(shape))
        limits.check_tensor_size(name, [self._sparse_values], limits.MAX_GROWN_VALUES)
        values, indices = self.dense(tensor.values), self.dense(tensor.indices)
        try:
            whole = np.full(shape, "" if values.dtype == object else 0, values.dtype)
            flat = indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), shape)
            whole.reshape(-1)[flat] = values
        except _DECODING_ERRORS as error:
            raise _damaged(name, error) from error
        return whole

    def _external(self, tensor: onnx.TensorProto) -> Array:
        file = external_file(tensor, self._model)
        where = {entry.key: entry.value for entry in tensor.external_data}
        dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
        offset, count = int(where.get("offset", 0)), math.prod(tensor.dims)
        if dtype.isbuiltin == 1:
            piece = self._piece(file, offset, count * dtype.itemsize)
            return np.require(np.frombuffer(piece, dtype), requirements="A").reshape(tensor.dims)
        # Types that numpy lacks may be packed, several to a byte.
        piece = self._piece(file, offset, int(where.get("length", file.stat().st_size - offset)))
        own = onnx.TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=bytes(piece))
        return numpy_helper.to_array(own)

    def _piece(self, file: Path, offset: int, length: int) -> memoryview:
        """Tensors may share a piece of a file, but together take no more than the file has."""
        if (key := (file, offset, length)) not in self._pieces:
            size = file.stat().st_size
            self._unread[file] = self._unread.get(file, size) - length
            if not 0 <= offset <= offset + length <= size or self._unread[file] < 0:
                raise ValueError(f"{file.name} is too short to hold it")
            if file not in self._files:
                large = size >= paging.LARGE_FILE
                self._files[file] = paging.mapped(file) if large else memoryview(file.read_bytes())
            self._pieces[key] = self._files[file][offset : offset + length]
        return self._pieces[key]


def _damaged(name: str, error: Exception) -> InputError:
    return InputError(
        f"The model's tensor {name!r} is damaged ({brief(error, 120)}). "
        "Copy or export the model again."
    )


def read_model(source: ModelSource) -> Program:
    """The model as it was shipped, checked, with its nodes sorted. The source is left untouched."""
    shipped, path = (source, None) if isinstance(source, onnx.ModelProto) else _parse(source)
    limits.check_extent(shipped)
    model = _copy(shipped, "graph", "training_info")
    model.graph.CopyFrom(_copy(shipped.graph, "initializer", "sparse_initializer", "node"))
    model.graph.node.extend(node for node in shipped.graph.node if not _holds_weight(node))
    reader = TensorReader(path)
    try:
        _normalize(model, reader)
        stored = _stored(shipped.graph, reader)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
    weights = {name: values for name, values in stored if is_large(values)}
    _check_inline_bytes(sum(values.nbytes for _, values in stored if not is_large(values)))
    model.graph.initializer.extend(initializer(n, values, n in weights) for n, values in stored)
    if all(entry.domain for entry in model.opset_import):
        model.opset_import.append(helper.make_opsetid("", _OPSET_IF_UNUSED))
    check_and_sort(model)
    return Program(model, weights, path, any(map(is_external, shipped.graph.initializer)))


def model_files(source: ModelSource) -> list[Path]:
    """The model's file and its external data files."""
    if isinstance(source, onnx.ModelProto):
        return []
    if _names_no_file(source):
        return [Path(source)]
    model, path = _parse(source)
    limits.check_extent(model)
    tensors = (part for part in messages(model) if isinstance(part, onnx.TensorProto))
    return [path, *sorted({external_file(t, path) for t in tensors if is_external(t)})]


def _names_no_file(source: PathLike) -> bool:
    """Whether it is large and lacks the key of external data, which is quicker than parsing it."""
    with suppress(OSError, TypeError, ValueError):
        if Path(source).stat().st_size > _WORTH_A_SEARCH:
            with Path(source).open("rb") as file:
                pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            with pages:
                return pages.find(b"location") < 0
    return False


def is_quantized(model: onnx.ModelProto) -> bool:
    """By onnxq or by any other tool."""
    return model.producer_name == "onnxq" or has_quantizers(model)


def has_quantizers(model: onnx.ModelProto) -> bool:
    return any(op_named(op_name(node)).quantized for node in model_nodes(model))


def _parse(source: object) -> tuple[onnx.ModelProto, Path]:
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"The model is of the type {type(source).__name__}. Give a path or an onnx.ModelProto, "
            "such as onnx.load_from_string(bytes), or a result's .output or .model."
        )
    path = Path(source)
    not_onnx = InputError(f"{path} is not an ONNX model, or is cut short. Give a whole .onnx file.")
    try:
        size = path.stat().st_size
        if not path.is_file() or size >= 2**31:
            raise not_onnx
        if size == 0:
            raise InputError(f"The model {path} is empty. Copy or export it again.")
        model = onnx.ModelProto.FromString(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read the model {path}: {error.strerror}.") from error
    except DecodeError as error:
        raise not_onnx from error
    if not (model.HasField("graph") and model.opset_import):
        raise not_onnx
    return model, path


def _copy(proto: _Proto, *left_out: str) -> _Proto:
    """A protobuf frees nothing until all of it goes, so the weights must stay out of the copy."""
    fields = {field.name: value for field, value in proto.ListFields()}
    return type(proto)(**{k: _text(v) for k, v in fields.items() if k not in left_out})


def _holds_weight(node: onnx.NodeProto) -> bool:
    if op_name(node) != "Constant" or len(node.attribute) != 1 or len(node.output) != 1:
        return False
    return math.prod(node.attribute[0].t.dims) > INLINE_BYTES


def _stored(graph: onnx.GraphProto, reader: TensorReader) -> list[tuple[str, Array]]:
    """The main graph's initializers, and its large Constant nodes, by name."""
    tensors = [(tensor.name, tensor) for tensor in graph.initializer]
    tensors += [(node.output[0], node.attribute[0].t) for node in graph.node if _holds_weight(node)]
    stored = [(name, reader.dense(tensor)) for name, tensor in tensors]
    stored += [(tensor.values.name, reader.sparse(tensor)) for tensor in graph.sparse_initializer]
    return [(_text(name), values) for name, values in stored]


def _normalize(model: onnx.ModelProto, reader: TensorReader) -> None:
    """Leave one spelling of the standard domain, valid text, and only dense inline tensors."""
    inline = 0
    for part in messages(model):
        _repair_text(part)
        if isinstance(part, onnx.NodeProto | onnx.OperatorSetIdProto) and part.domain == "ai.onnx":
            part.domain = ""
        if isinstance(part, onnx.GraphProto):
            for sparse in part.sparse_initializer:
                values = reader.sparse(sparse)
                part.initializer.append(numpy_helper.from_array(values, _text(sparse.values.name)))
            del part.sparse_initializer[:]
        elif isinstance(part, onnx.AttributeProto) and part.name == "sparse_value":
            dense = numpy_helper.from_array(reader.sparse(part.sparse_tensor))
            part.CopyFrom(helper.make_attribute("value", dense))
        elif isinstance(part, onnx.TensorProto):
            values = reader.dense(part)
            _check_inline_bytes(inline := inline + values.nbytes)
            if is_external(part):
                part.CopyFrom(numpy_helper.from_array(values, part.name))


def _check_inline_bytes(count: int) -> None:
    if count > limits.MAX_PROTO_BYTES // 2:
        raise InputError(
            "The model has more than the limit of 1 GB of tensors inside bodies and attributes, or "
            "of types that numpy lacks. Store its weights as float initializers of the main graph."
        )


def _repair_text(part: Message) -> None:
    for field, value in part.ListFields():
        if field.type != field.TYPE_STRING or isinstance(value, str):
            continue
        if isinstance(value, bytes):
            setattr(part, field.name, _text(value))
        elif any(isinstance(item, bytes) for item in value):
            value[:] = [_text(item) for item in value]


def _text(value: Any) -> Any:
    """protobuf hands over a string that is not UTF-8 as bytes."""
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else value
