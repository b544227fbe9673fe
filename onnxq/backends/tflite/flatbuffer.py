"""TFLite's tensors and operators, and the flatbuffer that holds them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnxq.errors import InputError
from onnxq.external import import_extra
from onnxq.graph.edit import Names
from onnxq.graph.interface import Array
from onnxq.graph.limits import MAX_PROTO_BYTES
from onnxq.numerics.qparams import QParams

IDENTIFIER = b"TFL3"  # after a file's first four bytes
_SCHEMA_VERSION = 3
_ALIGNMENT = 16  # of weights, which kernels read where they lie

# For each operator: its table of options, and the version that has all that is written here.
_OPERATORS = {
    "ADD": ("Add", 2), "ARG_MAX": ("ArgMax", 2), "AVERAGE_POOL_2D": ("Pool2D", 2),
    "BATCH_MATMUL": ("BatchMatMul", 2), "CONCATENATION": ("Concatenation", 2),
    "CONV_2D": ("Conv2D", 3), "DEPTHWISE_CONV_2D": ("DepthwiseConv2D", 3), "DIV": ("Div", 1),
    "FULLY_CONNECTED": ("FullyConnected", 4), "GATHER": ("Gather", 2), "GELU": ("Gelu", 2),
    "LEAKY_RELU": ("LeakyRelu", 1), "MAX_POOL_2D": ("Pool2D", 2), "MEAN": ("Reducer", 2),
    "MUL": ("Mul", 3), "REDUCE_MAX": ("Reducer", 2), "RESHAPE": ("Reshape", 1),
    "RESIZE_BILINEAR": ("ResizeBilinear", 3), "SOFTMAX": ("Softmax", 2),
    "RESIZE_NEAREST_NEIGHBOR": ("ResizeNearestNeighbor", 3), "SUB": ("Sub", 2),
    "SPACE_TO_DEPTH": ("SpaceToDepth", 2), "STRIDED_SLICE": ("StridedSlice", 2),
    "SUM": ("Reducer", 2), "TRANSPOSE_CONV": ("TransposeConv", 3),
    **dict.fromkeys(["ELU", "HARD_SWISH", "LOG", "POW", "PRELU", "QUANTIZE", "SQRT"], ("", 1)),
}  # fmt: skip
_OTHER_OPERATOR = ("", 2)
_FIVE_AXES_VERSIONS = {"PAD": 4, "PADV2": 4, "STRIDED_SLICE": 4, "SUB": 3, "TRANSPOSE": 4}
_GROUPED_VERSION, _INT4_VERSION = 6, 7  # of convolutions
_PER_CHANNEL_VERSION = 5  # of DEQUANTIZE
_ENUMS = {
    "padding": "Padding",
    "fusedActivationFunction": "ActivationFunctionType",
    "outputType": "TensorType",
}


@dataclass(eq=False)
class Tensor:
    shape: tuple[int, ...]
    dtype: str = "float32"  # numpy's name, or int4
    qparams: QParams | None = None
    values: Array | None = None  # of a constant
    scales: Array | None = None  # of weights and biases, in place of qparams
    axis: int = 0  # that `scales` lie along
    name: str = ""
    maker: "Operator | None" = None

    @classmethod
    def holding(cls, values: Array, **fields: Any) -> "Tensor":
        return cls(values.shape, **{"dtype": values.dtype.name, **fields}, values=values)


@dataclass(eq=False)
class Operator:
    code: str
    inputs: Sequence[Tensor]
    options: dict[str, Any] = field(default_factory=dict)  # an enum's value is given by name

    @property
    def version(self) -> int:
        first, least = self.inputs[0], _OPERATORS.get(self.code, _OTHER_OPERATOR)[1]
        if any(tensor.dtype == "int4" for tensor in self.inputs):
            return _INT4_VERSION
        if self.code == "CONV_2D" and first.shape[-1] != self.inputs[1].shape[-1]:
            return _GROUPED_VERSION
        if first.scales is not None:
            return _PER_CHANNEL_VERSION
        return _FIVE_AXES_VERSIONS.get(self.code, least) if len(first.shape) > 4 else least


def schema() -> Any:
    return import_extra("ai_edge_litert.schema_py_generated")


def pack(
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    made: Sequence[Tensor],
    metadata: Mapping[str, str],
) -> bytes:
    """The file. Of the tensors that are `made`, in that order, it has those that outputs need."""
    fb, needed = schema(), set(outputs)
    steps: list[tuple[Operator, Tensor]] = []
    for tensor in reversed(made):
        if tensor in needed and tensor.maker:
            needed.update(tensor.maker.inputs)
            steps.insert(0, (tensor.maker, tensor))
    used = [*inputs, *(t for operator, result in steps for t in (*operator.inputs, result))]
    index = {tensor: number for number, tensor in enumerate(dict.fromkeys(used))}
    codes = list(dict.fromkeys((operator.code, operator.version) for operator, _ in steps))
    buffers, ports = [fb.BufferT()], {*inputs, *outputs}
    names = Names(tensor.name for tensor in ports)

    def stored(content: Array | None) -> int:
        if content is None:
            return 0
        buffers.append(fb.BufferT(np.frombuffer(content.tobytes(), np.uint8)))
        return len(buffers) - 1

    def described(tensor: Tensor) -> Any:
        name = tensor.name if tensor in ports else names.claim(tensor.name or str(index[tensor]))
        kind, buffer = getattr(fb.TensorType, tensor.dtype.upper()), stored(_content(tensor))
        return fb.TensorT(_int32(tensor.shape), kind, buffer, name, _quantization(fb, tensor))

    def numbers(tensors: Sequence[Tensor]) -> Array:
        return _int32([index[tensor] for tensor in tensors])

    operators = [
        fb.OperatorT(
            codes.index((operator.code, operator.version)),
            numbers(operator.inputs),
            numbers([result]),
            *_options(fb, operator),
        )
        for operator, result in steps
    ]
    tensors = [described(tensor) for tensor in index]
    signature = ([fb.TensorMapT(t.name, index[t]) for t in side] for side in (inputs, outputs))
    model = fb.ModelT(
        _SCHEMA_VERSION,
        [_operator_code(fb, *code) for code in codes],
        [fb.SubGraphT(tensors, numbers(inputs), numbers(outputs), operators, "main")],
        "onnxq",
        buffers,
        metadata=[fb.MetadataT(k, stored(np.array(v.encode()))) for k, v in metadata.items() if v],
        signatureDefs=[fb.SignatureDefT(*signature, "serving_default")],
    )
    if sum(len(buffer.data) for buffer in buffers[1:]) >= MAX_PROTO_BYTES:
        raise InputError("A TFLite file holds at most 2 GB. Give fewer bits, or another target.")
    builder = _builder()
    builder.Finish(model.Pack(builder), IDENTIFIER)
    return bytes(builder.Output())


def _int32(values: Sequence[int]) -> Array:
    return np.array(values, np.int32)


def _content(tensor: Tensor) -> Array | None:
    """An int4 tensor has two values in each byte, with the first in the low half."""
    if tensor.values is None or tensor.dtype != "int4":
        return tensor.values
    halves = np.pad(tensor.values.reshape(-1), (0, tensor.values.size % 2)).view(np.uint8) & 15
    return halves[::2] | halves[1::2] << 4


def _quantization(fb: Any, tensor: Tensor) -> Any:
    scales, zero_point = tensor.scales, 0
    if tensor.qparams:
        scales, zero_point = np.array([tensor.qparams.scale]), tensor.qparams.zero_point
    if scales is None:
        return None
    return fb.QuantizationParametersT(
        scale=scales.astype(np.float32),
        zeroPoint=np.full(len(scales), zero_point, np.int64),
        quantizedDimension=tensor.axis,
    )


def _options(fb: Any, operator: Operator) -> tuple[int, Any]:
    if not (table := _OPERATORS.get(operator.code, _OTHER_OPERATOR)[0]):
        return fb.BuiltinOptions.NONE, None
    values = {
        key: getattr(getattr(fb, _ENUMS[key]), value) if key in _ENUMS else value
        for key, value in operator.options.items()
    }
    return getattr(fb.BuiltinOptions, f"{table}Options"), getattr(fb, f"{table}OptionsT")(**values)


def _operator_code(fb: Any, code: str, version: int) -> Any:
    """Older runtimes read a field of one byte."""
    number = getattr(fb.BuiltinOperator, code)
    short = min(number, fb.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)
    return fb.OperatorCodeT(deprecatedBuiltinCode=short, version=version, builtinCode=number)


def _builder() -> Any:
    """One that aligns weights, and stores equal vectors once: zero points take 8 bytes each."""
    offsets: dict[tuple[str, bytes], int] = {}

    class Builder(import_extra("flatbuffers").Builder):  # type: ignore[misc]
        def CreateNumpyVector(self, values: Array) -> int:
            if (key := (values.dtype.name, values.tobytes())) not in offsets:
                if values.dtype == np.uint8:
                    self.Prep(_ALIGNMENT, len(values))
                offsets[key] = super().CreateNumpyVector(values)
            return offsets[key]

    return Builder()
