"""What `onnxq demo` prints."""

from rich.console import Console

from onnxq.commands.demo import Demo
from onnxq.report import check, quantize
from onnxq.report.terminal import say


def show(out: Console, result: Demo) -> None:
    say(out, "onnxq quantize digits.onnx --data calib.npz -o digits.int8.onnx", "bold")
    quantize.show(out, result.quantized)
    say(out)
    say(out, "onnxq check digits.onnx digits.int8.onnx --data eval.npz --max-drop 1", "bold")
    check.show(out, result)
