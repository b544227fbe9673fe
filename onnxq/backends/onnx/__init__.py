"""The ONNX backend: standard QuantizeLinear and DequantizeLinear nodes. It makes no decisions.

What the graph does not say stands in the model's metadata.
"""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
import onnx
from pydantic import BaseModel, Field, ValidationError

from onnxq.backends.onnx.packing import spread_over_passes
from onnxq.backends.onnx.writer import emit
from onnxq.errors import InputError
from onnxq.files import check_version
from onnxq.graph.builder import Builder, rename
from onnxq.graph.interface import Array, Feed
from onnxq.graph.program import Program
from onnxq.graph.save import save_model
from onnxq.numerics.qparams import QParams, QuantSpec
from onnxq.runtime.session import Session
from onnxq.spec.model import QuantizedModel
from onnxq.spec.targets import Scheme

_Scale = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class MetadataEntry(BaseModel):
    KEY: ClassVar[str]
    version: Literal[1] = 1

    @classmethod
    def read(cls, metadata: Mapping[str, str]) -> Self | None:
        try:
            return cls.model_validate_json(metadata[cls.KEY]) if cls.KEY in metadata else None
        except ValidationError as error:
            subject, fault = f"The model's metadata entry {cls.KEY!r}", error.errors()[0]
            if fault["loc"] == ("version",):
                check_version(subject, fault["input"], cls.model_fields["version"].default)
            raise InputError(f"{subject} is damaged. Quantize again.") from error

    @classmethod
    def of(cls, model: onnx.ModelProto) -> Self | None:
        return cls.read({entry.key: entry.value for entry in model.metadata_props})

    def to_metadata(self) -> dict[str, str]:
        return {self.KEY: self.model_dump_json()}


class Port(BaseModel):
    """An integer input or output, whose value q stands for (q − zero_point) × scale."""

    dtype: Literal["uint8", "int8", "uint16"]
    scale: _Scale
    zero_point: int = Field(ge=-128, le=2**16 - 1)

    @property
    def qparams(self) -> QParams:
        spec = QuantSpec.stored_as(self.dtype, self.zero_point)
        return QParams(self.scale, self.zero_point, spec)


class IntegerIO(MetadataEntry):
    """The qparams of the inputs and outputs that stand for floats. Most models have none."""

    KEY = "onnxq.io"
    inputs: dict[str, Port] = {}
    outputs: dict[str, Port] = {}

    @classmethod
    def of(cls, model: onnx.ModelProto) -> Self:
        return super().of(model) or cls()

    def encode(self, feed: Feed) -> Feed:
        """A feed for the float model, as one for this model."""
        given = {name: port.qparams for name, port in self.inputs.items() if name in feed}
        return feed | {name: np.asarray(q.quantize(feed[name])) for name, q in given.items()}

    def decode(self, outputs: Mapping[str, Array]) -> dict[str, Any]:
        given = {name: port.qparams for name, port in self.outputs.items() if name in outputs}
        return {**outputs, **{name: q.dequantize(outputs[name]) for name, q in given.items()}}


class ShortBiases(MetadataEntry):
    """The one scale that each layer's biases were rounded to, for `--bias-bits`."""

    KEY = "onnxq.bias"
    bits: int = Field(ge=2, le=32)
    steps: dict[str, _Scale]  # by layer


class ForDevice(MetadataEntry):
    """Marks a file whose target has `as_written`, so that `check` measures it in the same way."""

    KEY = "onnxq.target"
    name: str


def write_onnx(
    model: QuantizedModel,
    scheme: Scheme,
    original: Program,
    metadata: Mapping[str, str],
    path: Path,
) -> None:
    layers = model.encodings.layers
    scales = {name: e.short_bias_scale for name, e in layers.items() if e.short_bias_scale}
    builder, metadata = emit(model, scheme), dict(metadata)
    spread_over_passes(builder)
    if scheme.bias_bits and scales:
        metadata |= ShortBiases(bits=scheme.bias_bits, steps=scales).to_metadata()
    if scheme.target.as_written:
        metadata |= ForDevice(name=scheme.target.name).to_metadata()
    if scheme.target.compiled:
        _separate_readings(builder)
    if scheme.integer_io:
        original, ports = _expose_quantized(builder, original)
        metadata |= ports.to_metadata()
    # The runtime maps external data, and so keeps no second copy of the blocks that it packs.
    blocked = any(weights.blocks for weights in model.encodings.layers.values())
    save_model(builder, original, path, metadata, blocked and original.external)


def load_onnx(model: Program | Path, plain: bool = False) -> Callable[[Feed], dict[str, Any]]:
    """The model as a function of float feeds, even if its inputs and outputs are integers."""
    session = Session(model, plain=plain, arena=True)
    if ForDevice.KEY in session.metadata:
        session = Session(model, plain=plain, arena=True, as_written=True)
    ports = IntegerIO.read(session.metadata) or IntegerIO()
    return lambda feed: ports.decode(session.run(ports.encode(feed)))


def timed_onnx(model: Program | Path, feed: Feed) -> Callable[[], object]:
    session = Session(model, threads=1, arena=True)
    return partial(session.run, (IntegerIO.read(session.metadata) or IntegerIO()).encode(feed))


def _separate_readings(builder: Builder) -> None:
    """QNN gives a stored tensor one scale, so equal integers that differ in theirs get a copy."""
    readings: dict[str, dict[tuple[str, ...], str]] = {}
    for node in builder.nodes:
        if node.op_type == "DequantizeLinear" and (stored := node.input[0]) in builder.constants:
            names, key = readings.setdefault(stored, {}), tuple(node.input[1:])
            if key not in names:
                names[key] = builder.names.fresh("k") if names else stored
                builder.constants[names[key]] = builder.constants[stored]
            node.input[0] = names[key]


def _expose_quantized(builder: Builder, original: Program) -> tuple[Program, IntegerIO]:
    """Rewrite an emitted model in place. Returns the original with the new interface.

    Each float input must have one Q, and each computed float output must come from a DQ.
    """
    interface = copy.deepcopy(original.proto)
    inputs = {value.name for value in interface.graph.input}
    outputs = {value.name for value in interface.graph.output}
    entries, exits = {}, {}
    for node in builder.nodes:
        if node.op_type == "QuantizeLinear" and node.input[0] in inputs:
            entries[node.input[0]] = node
        elif node.op_type == "DequantizeLinear" and node.output[0] in outputs:
            exits[node.output[0]] = node
    ports = {}
    for name, node in (entries | exits).items():
        scale, zero = (builder.constants[operand] for operand in node.input[1:])
        dtype: Any = zero.dtype.name
        ports[name] = Port(dtype=dtype, scale=float(scale), zero_point=int(zero))

    # The integers take each port's name. Its float value gets another, and goes if unread.
    names = {name: builder.names.fresh("f") for name in ports}
    names |= {node.output[0]: name for name, node in entries.items()}
    twins = {}
    for name, node in exits.items():
        if names.setdefault(node.input[0], name) != name:
            twins[name] = names[node.input[0]]
    rename(builder.nodes, names)
    for node in entries.values():
        node.op_type = "DequantizeLinear"
        node.input[0], node.output[0] = node.output[0], node.input[0]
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
    return replace(original, proto=interface), record
