"""The exported folder: arrays, test vectors, their C header, the manifest and the network in C."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.backends.c.source import c_array, is_generated, source_files, write_source
from onnxq.backends.c.steps import Footprint
from onnxq.backends.integer.extract import Network
from onnxq.backends.integer.network import Operation
from onnxq.backends.integer.reference import evaluate
from onnxq.backends.onnx import ShortBiases
from onnxq.errors import InputError
from onnxq.files import read_json
from onnxq.graph.builder import as_program
from onnxq.graph.interface import Array, Feed
from onnxq.progress import track
from onnxq.runtime.session import Session

# For each operation: its output for each sample, and the most that it differs from onnxruntime's
# when both are given the same inputs. That is in quantized values, and only where the model has it.
Vectors = tuple[dict[Operation, list[Array]], dict[Operation, int]]

FORMAT, VERSION = "onnxq-export", 1
MANIFEST = "manifest.json"
_LONGEST_NAME = 32
_OPENING = """\
/* Written by onnxq export, format version {version}. manifest.json describes the same layers.
 * Arrays are flat and row-major. Define {macro}_TEST_VECTORS to get each layer's expected output.
 */
#ifndef {macro}_H
#define {macro}_H

#include <stdint.h>

#define {macro}_FORMAT_VERSION {version}
#define {macro}_SAMPLES {samples}

/* value x 2^-shift, rounded half to even. A sum is rescaled as (int64_t)sum * multiplier. */
static inline int64_t {prefix}_rounding_shift(int64_t value, int32_t shift) {{
    uint64_t size = value < 0 ? 0 - (uint64_t)value : (uint64_t)value;
    if (shift > 0)
        size = (size + (UINT64_C(1) << (shift - 1)) - 1 + ((size >> shift) & 1)) >> shift;
    return value < 0 ? -(int64_t)size : (int64_t)size;
}}
"""


def make_vectors(network: Network, graph: gs.Graph, feeds: Sequence[Feed]) -> Vectors:
    named = [operation for operation in network.operations if operation.tensor]
    fed = {tensor.name for tensor in graph.inputs}
    returned = [operation.tensor for operation in named if operation.tensor not in fed]
    returned += [tensor.name for tensor in graph.outputs]
    session = Session(as_program(graph, list(dict.fromkeys(returned))))
    expected, differences = defaultdict(list), dict[Operation, int]()
    for feed in track(feeds, "Running the integer reference"):
        tensors = feed | session.run(feed)
        theirs = {operation: tensors[operation.tensor] for operation in named}
        if any(values.shape != operation.shape for operation, values in theirs.items()):
            raise InputError(
                "The samples differ in shape, and an export has fixed shapes. "
                "Give samples of one shape."
            )
        for operation, alone, restarted in _run_beside(network, theirs):
            if operation.op != "Constant":
                expected[operation].append(alone)
            if operation in theirs and operation.op != "Input":
                gap = np.abs(restarted.astype(np.int32) - theirs[operation])
                differences[operation] = int(gap.max(initial=differences.get(operation, 0)))
    return expected, differences


def _run_beside(
    network: Network, theirs: Mapping[Operation, Array]
) -> Iterator[tuple[Operation, Array, Array]]:
    """Each output in the reference's own run, and where it restarts from onnxruntime's values."""
    ours, known = dict(theirs), dict(theirs)
    for o in network.operations:
        if o.op != "Input":
            ours[o] = evaluate(o, [ours[given] for given in o.inputs])
        agree = all(np.array_equal(ours[given], known[given]) for given in o.inputs)
        restarted = ours[o] if agree else evaluate(o, [known[given] for given in o.inputs])
        known.setdefault(o, restarted)
        yield o, ours[o], restarted


def write_folder(
    folder: Path, network: Network, vectors: Vectors, short: ShortBiases | None, prefix: str
) -> tuple[dict[str, Any], Footprint]:
    """Returns the manifest, and what the network in C needs."""
    (expected, differences), width = vectors, len(str(len(network.operations)))
    numbered = enumerate(network.operations)
    names = {o: f"l{index:0{width}}_{_safe(o.node or o.op)}" for index, o in numbered}
    layers = []
    for operation, name in names.items():
        arrays, qparams = dict(operation.arrays), operation.qparams
        if operation in expected:
            arrays["expected"] = np.stack(expected[operation])
        layer = {
            "name": name,
            "node": operation.node,
            "op": operation.op,
            "inputs": [names[given] for given in operation.inputs],
            "shape": list(operation.shape),
            "dtype": operation.dtype.name,
            **({"scale": qparams.scale, "zero_point": qparams.zero_point} if qparams else {}),
            "attributes": dict(operation.attributes),
            "arrays": {key: _saved(folder / f"{name}.{key}.npy", arrays[key]) for key in arrays},
        }
        if short and "short_bias" in arrays:
            layer["short_bias"] = {"bits": short.bits, "step": short.steps[operation.node]}
        if operation in differences:
            layer["difference"] = differences[operation]
        layers.append(layer)
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "header": f"{prefix}.h",
        "rounding": "half to even",
        "samples": max(map(len, expected.values()), default=0),
        "float_before": list(network.before),
        "float_after": list(network.after),
        "inputs": [name for operation, name in names.items() if operation.op == "Input"],
        "outputs": [
            {"name": name, "layer": names[operation], "scale": scale.tolist(), "zero_point": zero}
            for name, (operation, scale, zero) in network.results.items()
        ],
        "layers": layers,
    }
    with (folder / f"{prefix}.h").open("w", encoding="ascii", newline="\n") as header:
        header.writelines(_header(folder, prefix, manifest))
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n", "ascii", newline="\n")
    return manifest, write_source(folder, network, names, expected, prefix)


def _saved(path: Path, values: Array) -> dict[str, Any]:
    np.save(path, np.asarray(values, order="C"))
    return {"file": path.name, "dtype": values.dtype.name, "shape": list(values.shape)}


def _header(folder: Path, prefix: str, manifest: Mapping[str, Any]) -> Iterator[str]:
    """The same as the manifest and its arrays, in C."""
    yield _OPENING.format(prefix=prefix, macro=prefix.upper(), **manifest)
    for layer in manifest["layers"]:
        yield from _layer(folder, prefix, layer)
    for index, output in enumerate(manifest["outputs"]):
        name = f"{prefix}_output{index}"
        yield f"\n/* Output {index} is {output['layer']}: (value - zero point) x scale. */\n"
        yield f"#define {name.upper()}_ZERO_POINT ({output['zero_point']})\n"
        yield from c_array(f"{name}_scale", np.array(output["scale"]))
    yield "\n#endif\n"


def _layer(folder: Path, prefix: str, layer: Mapping[str, Any]) -> Iterator[str]:
    name = f"{prefix}_{layer['name']}"
    yield f"\n/* {layer['op']}({', '.join(layer['inputs'])}), which writes {layer['dtype']}_t. */\n"
    facts = {key: layer[key] for key in ("shape", "scale", "zero_point") if key in layer}
    for key, value in {"size": math.prod(layer["shape"]), **facts, **layer["attributes"]}.items():
        if isinstance(value, list):
            yield from c_array(f"{name}_{key}", np.array(value, np.int32))
        else:
            yield f"#define {name.upper()}_{key.upper()} ({value!r})\n"
    for key, entry in layer["arrays"].items():
        yield f"#ifdef {prefix.upper()}_TEST_VECTORS\n" * (key == "expected")
        yield from c_array(f"{name}_{key}", np.load(folder / entry["file"]))
        yield "#endif\n" * (key == "expected")


def exported_files(folder: Path) -> set[str]:
    """The names that an earlier export wrote there, which the next one may replace."""
    with suppress(InputError, KeyError, TypeError, AttributeError):
        manifest: Any = read_json(folder / MANIFEST, "manifest")
        if manifest["format"] == FORMAT:
            arrays = (entry for layer in manifest["layers"] for entry in layer["arrays"].values())
            files = source_files(manifest["header"].removesuffix(".h"))
            sources = (name for name in files if is_generated(folder / name))
            return {MANIFEST, manifest["header"], *sources, *(entry["file"] for entry in arrays)}
    return set()


def _safe(name: str) -> str:
    """Part of a C name and of a file name. The number before it keeps equal ones apart."""
    words = "_".join(re.findall("[a-z0-9]+", name.lower()))
    # A path's end says the most. The word that the cut falls in goes too.
    ending = words if len(words) <= _LONGEST_NAME else words[-_LONGEST_NAME:].split("_", 1)[-1]
    return ending or "layer"
