"""What `onnxq export` prints."""

from typing import Any

from rich.console import Console

from onnxq.commands.export import Exported
from onnxq.report.terminal import say, table

_HEADERS = ("Layer", "Op", "Output", "Codes off onnxruntime")


def show(out: Console, result: Exported) -> None:
    manifest = result.manifest
    table(out, _HEADERS, map(_row, manifest["layers"]), numeric=(3,))
    say(out)
    say(
        out,
        f"Wrote manifest.json, {manifest['header']} and the .npy files to {result.output}.",
        "bold",
    )
    if not manifest["samples"]:
        say(out, "Give --data to add each layer's expected outputs.")
    elif result.difference is not None:
        match = f"within {result.difference} code of" if result.difference else "bit for bit with"
        vectors = f"{manifest['samples']} test vector{'s' * (manifest['samples'] > 1)}"
        say(out, f"On {vectors}, each layer is {match} onnxruntime.")
    for side in ("before", "after"):
        if ops := manifest[f"float_{side}"]:
            say(out, f"Left to your code, in float, {side} the integer layers: {', '.join(ops)}.")


def _row(layer: dict[str, Any]) -> tuple[str, ...]:
    output = f"{layer['dtype']} {layer['shape']}"
    return layer["name"], layer["op"], output, str(layer.get("difference", ""))
