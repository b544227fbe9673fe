"""Integer inputs and outputs, and what else a model's metadata says that its graph does not."""

import copy
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

import numpy as np
import onnx
from pydantic import BaseModel, Field, ValidationError

from onnxq.errors import InputError
from onnxq.files import check_version
from onnxq.graph.builder import Builder, rename
from onnxq.graph.interface import Array, Feed
from onnxq.graph.program import Program
from onnxq.numerics.qparams import QParams, QuantSpec

_Step = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_IO_KEY, _BIAS_KEY = "onnxq.io", "onnxq.bias"
Record = TypeVar("Record", bound=BaseModel)


class Port(BaseModel):
    """An integer input or output, whose value is (code − zero_point) × scale."""

    dtype: Literal["uint8", "int8"]
    scale: _Step
    zero_point: int = Field(ge=-128, le=255)

    @property
    def qparams(self) -> QParams:
        return QParams(
            self.scale, self.zero_point, QuantSpec.stored_as(self.dtype, self.zero_point)
        )


class IntegerIO(BaseModel):
    """The grids of the inputs and outputs that stand for floats. Most models have none."""

    version: Literal[1] = 1
    inputs: dict[str, Port] = {}
    outputs: dict[str, Port] = {}

    @classmethod
    def of(cls, model: onnx.ModelProto) -> Self:
        return _read(cls, model, _IO_KEY) or cls()

    def to_metadata(self) -> dict[str, str]:
        return {_IO_KEY: self.model_dump_json()}

    def encode(self, feed: Feed) -> Feed:
        """A feed for the float model, as one for this model."""
        ports = {name: port for name, port in self.inputs.items() if name in feed}
        return feed | {
            name: np.asarray(p.qparams.quantize(feed[name])) for name, p in ports.items()
        }

    def decode(self, outputs: Mapping[str, Array]) -> dict[str, Any]:
        ports = {name: port for name, port in self.outputs.items() if name in outputs}
        return {
            **outputs,
            **{name: p.qparams.dequantize(outputs[name]) for name, p in ports.items()},
        }


class ShortBiases(BaseModel):
    """The one grid that each layer's biases were put on."""

    version: Literal[1] = 1
    bits: int = Field(ge=2, le=32)
    steps: dict[str, _Step]

    @classmethod
    def of(cls, model: onnx.ModelProto) -> Self | None:
        return _read(cls, model, _BIAS_KEY)

    def to_metadata(self) -> dict[str, str]:
        return {_BIAS_KEY: self.model_dump_json()}


def _read(kind: type[Record], model: onnx.ModelProto, key: str) -> Record | None:
    text = next((entry.value for entry in model.metadata_props if entry.key == key), None)
    try:
        return None if text is None else kind.model_validate_json(text)
    except ValidationError as error:
        subject, fault = f"The model's metadata entry {key!r}", error.errors()[0]
        if fault["loc"] == ("version",):
            check_version(subject, fault["input"], kind.model_fields["version"].default)
        raise InputError(f"{subject} is damaged. Quantize again.") from error


def expose_quantized(builder: Builder, original: Program) -> tuple[Program, IntegerIO]:
    """Rewrite an emitted model in place. Returns the original with the new interface.

    Each float input must have one Q, and each computed float output must come from a DQ.
    """
    interface = copy.deepcopy(original.proto)
    inputs, outputs = (
        {v.name for v in side} for side in (interface.graph.input, interface.graph.output)
    )
    entries = {
        n.input[0]: n
        for n in builder.nodes
        if n.op_type == "QuantizeLinear" and n.input[0] in inputs
    }
    exits = {
        n.output[0]: n
        for n in builder.nodes
        if n.op_type == "DequantizeLinear" and n.output[0] in outputs
    }
    ports = {name: _port(builder, node) for name, node in (entries | exits).items()}

    # The codes take each port's name. Its float value gets another, and goes if nothing reads it.
    names = {name: builder.names.fresh("f") for name in ports}
    names |= {node.output[0]: name for name, node in entries.items()}
    twins = {}
    for name, node in exits.items():
        if names.setdefault(node.input[0], name) != name:
            twins[name] = names[node.input[0]]
    rename(builder.nodes, names)
    for node in entries.values():
        node.op_type, node.input[0], node.output[0] = (
            "DequantizeLinear",
            node.output[0],
            node.input[0],
        )
    for name, source in twins.items():
        builder.op("Identity", source, out=name)

    for value in [*interface.graph.input, *interface.graph.output]:
        if value.name in ports:
            kind = ports[value.name].dtype.upper()
            value.type.tensor_type.elem_type = onnx.TensorProto.DataType.Value(kind)
    record = IntegerIO(
        inputs={name: ports[name] for name in entries},
        outputs={v.name: ports[v.name] for v in interface.graph.output if v.name in ports},
    )
    return Program(interface, original.weights), record


def _port(builder: Builder, node: onnx.NodeProto) -> Port:
    scale, zero = (builder.constants[name] for name in node.input[1:])
    signed = zero.dtype.kind == "i"
    return Port(dtype="int8" if signed else "uint8", scale=float(scale), zero_point=int(zero))
