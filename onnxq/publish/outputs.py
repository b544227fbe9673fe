"""Where outputs go: what they may replace, and where a model waits until it has been judged."""

import json
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx

from onnxq.archive import member_names
from onnxq.backends import BACKENDS, ONNX, backend_for, backend_of, files_of
from onnxq.errors import InputError
from onnxq.files import check_writable, is_read_only, read_text
from onnxq.graph.ops import op_named
from onnxq.graph.program import model_graphs, model_nodes, op_name
from onnxq.graph.read import ModelSource, model_files
from onnxq.options.commands import TrainingOptions
from onnxq.options.groups import ConversionOptions
from onnxq.spec.plan import masks_path
from onnxq.spec.targets import find_target
from onnxq.train.checkpoint import is_checkpoint
from onnxq.train.fractional import FRACTIONAL_KEY

_LARGEST_TEXT = 2**26
_GENERATOR = '<meta name="generator" content="onnxq '


@dataclass(frozen=True)
class Kind:
    """A kind of file. An output replaces only a file of its own kind."""

    name: str  # with its article, for a message
    recognizes: Callable[[Path], bool]  # it may also raise

    def is_in(self, path: Path) -> bool:
        try:
            return self.recognizes(path)
        except Exception:  # the readers' errors share no base class, and each means another kind
            return False


Output = tuple[Path | None, Kind]  # the path is None where the user did not ask for it

BASELINE = Kind("a baseline", lambda file: _keys(file) >= {"version", "data", "figures"})
REPORT = Kind("a report of onnxq's", lambda file: _GENERATOR in _text(file))
VALUES = Kind("a file of sensitivity values", lambda f: "onnxq.version.npy" in member_names(f))
FRACTIONAL = Kind("a model at fractional widths", lambda file: _is_fractional(_model(file)))
_MODEL = Kind("a quantized model", lambda file: _is_quantized_file(file))
_PLAN = Kind("a plan", lambda file: _keys(file) - {"masks"} == {"version", "layers"})


def check_outputs(outputs: Iterable[Output], inputs: Iterable[object], overwrite: bool) -> None:
    """`overwrite` lets any file be replaced, but for an input."""
    named = [(path, kind) for path, kind in outputs if path]
    check_writable([path for path, _ in named], inputs)
    remedy = "and would be lost. Choose another name, or give --overwrite."
    for path, kind in named:
        if overwrite or not path.is_file():
            continue
        if is_read_only(path):
            raise InputError(f"{path} is read-only, {remedy}")
        if path.stat().st_size and not kind.is_in(path):
            raise InputError(f"{path} is not {kind.name}, {remedy}")


def check_paths(
    model: ModelSource,
    options: ConversionOptions,
    other_outputs: Sequence[Output] = (),
    other_inputs: tuple[object, ...] = (),
) -> None:
    """Of a command that writes a model, before any work is done."""
    check_format(options)
    inputs = [*model_files(model), *options.inputs, options.plan, *other_inputs]
    inputs += [masks_path(options.plan)] if options.plan else []
    outputs = [(options.output, _MODEL), *plan_outputs(options.save_plan), (options.report, REPORT)]
    if isinstance(options, TrainingOptions):
        outputs.append((options.checkpoint, Kind("a whole checkpoint", is_checkpoint)))
    check_outputs([*outputs, *other_outputs], inputs, options.overwrite)


def check_format(options: ConversionOptions) -> None:
    """The target's packages must be there, and the output's name must not say another format."""
    target, output = find_target(options.target), options.output
    if output and (named := output.suffix.lower()[1:]) in BACKENDS.keys() - {target.backend}:
        own = f".{target.backend}"
        raise InputError(
            f"The target {target.name} writes a {own} file, and the output is {output}. Name it "
            f"{output.with_suffix(own)}, or for a .{named} file leave out --target."
        )
    backend_for(target).require()


def weights_outputs(model: Path, draft: Path) -> list[Output]:
    """The external data that was written with the draft, if there is any."""
    kind = Kind(f"the weights of {model}", lambda file: any(map(file.samefile, model_files(model))))
    return [(Path(os.path.realpath(model)).with_name(f.name), kind) for f in files_of(draft)[1:]]


def plan_outputs(path: Path | None) -> list[Output]:
    return [(path, _PLAN), (masks_path(path), Kind("a plan's masks", _holds_masks))] if path else []


def _model(file: Path) -> onnx.ModelProto:
    return onnx.load(file, "protobuf", load_external_data=False)


def _is_fractional(model: onnx.ModelProto) -> bool:
    return any(entry.key == FRACTIONAL_KEY for entry in model.metadata_props)


def _is_quantized_file(file: Path) -> bool:
    if (backend := backend_of(file)) is ONNX:
        return _is_quantized(_model(file))
    return backend.kernels(file)[0] > 0


def _is_quantized(model: onnx.ModelProto) -> bool:
    """Only one whose weights are stored as integers: float weights may exist nowhere else."""
    if model.producer_name == "onnxq":
        trains = "state.recipe" in (value.name for value in model.graph.input)
        return not (trains or _is_fractional(model))
    nodes = list(model_nodes(model))
    stored = {tensor.name for graph in model_graphs(model) for tensor in graph.initializer}
    stored |= {node.output[0] for node in nodes if node.op_type == "Constant"}
    quantized = [node for node in nodes if op_named(op_name(node)).quantized]
    fused = any(not node.op_type.endswith("uantizeLinear") for node in quantized)
    read = {node.op_type for node in quantized if node.input[0] in stored}
    return "QuantizeLinear" not in read and (fused or "DequantizeLinear" in read)


def _keys(file: Path) -> set[str]:
    return set(json.loads(_text(file)).keys())


def _text(file: Path) -> str:
    return read_text(file, "file") if file.stat().st_size <= _LARGEST_TEXT else ""


def _holds_masks(file: Path) -> bool:
    names = member_names(file)
    return bool(names) and names == [f"mask{number}.npy" for number in range(len(names))]
