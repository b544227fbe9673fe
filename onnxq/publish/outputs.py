"""Where outputs go: what they may replace, and where a model waits until it has been judged."""

import json
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx

from onnxq.archive import member_names
from onnxq.errors import InputError
from onnxq.files import check_writable, is_read_only, read_text
from onnxq.graph.ops import op_named
from onnxq.graph.program import model_graphs, model_nodes, op_name
from onnxq.graph.read import ModelSource, model_files
from onnxq.options.commands import TrainingOptions
from onnxq.options.groups import ConversionOptions
from onnxq.spec.plan import masks_path
from onnxq.train.checkpoint import is_checkpoint
from onnxq.train.fractional import FRACTIONAL_KEY

_LARGEST_TEXT = 2**26


@dataclass(frozen=True)
class Output:
    path: Path
    kind: str  # with its article, for a message
    is_own: Callable[[Path], bool]  # whether the file there is of this kind; it may also raise

    @property
    def is_there(self) -> bool:
        try:
            return self.is_own(self.path)
        except Exception:  # the readers' errors share no base class, and each means another kind
            return False


def check_outputs(outputs: Iterable[Output], inputs: Iterable[object], overwrite: bool) -> None:
    """`overwrite` lets any file be replaced, but for an input."""
    outputs = list(outputs)
    check_writable([output.path for output in outputs], inputs)
    for output in outputs:
        if overwrite or not output.path.is_file():
            continue
        if is_read_only(output.path):
            raise _would_be_lost(output.path, "is read-only")
        if output.path.stat().st_size and not output.is_there:
            raise _would_be_lost(output.path, f"is not {output.kind}")


def check_paths(
    model: ModelSource,
    options: ConversionOptions,
    other_outputs: Sequence[Output] = (),
    other_inputs: tuple[object, ...] = (),
) -> None:
    """Of a command that writes a model, before any work is done."""
    inputs = [*model_files(model), options.data, options.config, options.plan, *other_inputs]
    inputs += [masks_path(options.plan)] if options.plan else []
    own = model_outputs(options.output) + plan_outputs(options.save_plan)
    outputs = [*own, *report_outputs(options.report), *other_outputs]
    if isinstance(options, TrainingOptions) and options.checkpoint:
        outputs.append(Output(options.checkpoint, "a whole checkpoint", is_checkpoint))
    check_outputs(outputs, inputs, options.overwrite)


def model_outputs(path: Path | None) -> list[Output]:
    return [Output(path, "a quantized model", _is_quantized_model)] if path else []


def weights_outputs(model: Path | None, draft: Path) -> list[Output]:
    """The external data that was written with the draft, if there is any."""
    if model is None:
        return []

    def is_own(file: Path) -> bool:
        return any(map(file.samefile, model_files(model)))

    beside = (Path(os.path.realpath(model)).with_name(f.name) for f in model_files(draft)[1:])
    return [Output(file, f"the weights of {model}", is_own) for file in beside]


def plan_outputs(path: Path | None) -> list[Output]:
    if path is None:
        return []
    return [
        Output(path, "a plan", lambda file: _keys(file) - {"masks"} == {"version", "layers"}),
        Output(masks_path(path), "a plan's masks", _holds_masks),
    ]


def baseline_outputs(path: Path | None) -> list[Output]:
    keys = {"version", "data", "figures"}
    return [Output(path, "a baseline", lambda file: _keys(file) >= keys)] if path else []


def report_outputs(path: Path | None) -> list[Output]:
    return [Output(path, "a report of onnxq's", _is_report)] if path else []


def sensitivity_outputs(path: Path | None) -> list[Output]:
    def is_own(file: Path) -> bool:
        return "onnxq.version.npy" in member_names(file)

    return [Output(path, "a file of sensitivity values", is_own)] if path else []


def _is_quantized_model(file: Path) -> bool:
    """Only one whose weights are stored as integers: float weights may exist nowhere else."""
    model = onnx.load(file, "protobuf", load_external_data=False)
    if model.producer_name == "onnxq":
        trains = "state.recipe" in (value.name for value in model.graph.input)
        return not trains and all(entry.key != FRACTIONAL_KEY for entry in model.metadata_props)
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


def _is_report(file: Path) -> bool:
    return '<meta name="generator" content="onnxq ' in _text(file)


def _would_be_lost(path: Path, why: str) -> InputError:
    return InputError(f"{path} {why}, and would be lost. Choose another name, or give --overwrite.")
