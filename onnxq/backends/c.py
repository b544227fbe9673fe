"""The exported folder: arrays, test vectors, a C header and the manifest."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.backends.integer.network import Network, NetworkOutput, Operation
from onnxq.backends.integer.reference import evaluate
from onnxq.backends.onnx.records import ShortBiases
from onnxq.errors import InputError
from onnxq.files import read_json
from onnxq.graph.builder import as_program
from onnxq.graph.interface import Array, Feed
from onnxq.progress import track
from onnxq.runtime.session import Session

Tensors = Mapping[Operation, Array]

FORMAT, VERSION = "onnxq-export", 1
MANIFEST = "manifest.json"
_LONGEST_NAME = 32
_PER_LINE = 16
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


@dataclass(frozen=True)
class Vectors:
    expected: Tensors  # of every operation but the constants, with a first axis for the samples
    # In quantized values, given onnxruntime's own inputs. Only for those that the model has too.
    differences: Mapping[Operation, int]


def make_vectors(network: Network, graph: gs.Graph, feeds: Sequence[Feed]) -> Vectors:
    named = [operation for operation in network.operations if operation.tensor]
    fed = {tensor.name for tensor in graph.inputs}
    returned = [operation.tensor for operation in named if operation.tensor not in fed]
    returned += [tensor.name for tensor in graph.outputs]
    session = Session(as_program(graph, list(dict.fromkeys(returned))))
    runs, differences = [], dict[Operation, int]()
    for feed in track(feeds, "Running the integer reference"):
        tensors = feed | session.run(feed)
        theirs = {operation: tensors[operation.tensor] for operation in named}
        if any(values.shape != operation.shape for operation, values in theirs.items()):
            raise InputError(
                "The samples differ in shape, and an export has fixed shapes. "
                "Give samples of one shape."
            )
        ours, gaps = _run_beside(network, theirs)
        runs.append(ours)
        differences = {o: max(gap, differences.get(o, 0)) for o, gap in gaps.items()}
    varying = (operation for operation in network.operations if operation.op != "Constant")
    return Vectors({o: np.stack([run[o] for run in runs]) for o in varying}, differences)


def _run_beside(network: Network, theirs: Tensors) -> tuple[Tensors, dict[Operation, int]]:
    """The reference's own run, and its gap to onnxruntime where it restarts from those values."""
    ours, restarted, gaps = dict[Operation, Array](), dict[Operation, Array](), {}
    for operation in network.operations:
        if operation.op == "Input":
            ours[operation] = restarted[operation] = theirs[operation]
            continue
        ours[operation] = values = evaluate(operation, [ours[given] for given in operation.inputs])
        if not all(np.array_equal(ours[given], restarted[given]) for given in operation.inputs):
            values = evaluate(operation, [restarted[given] for given in operation.inputs])
        restarted[operation] = theirs.get(operation, values)
        if operation in theirs:
            gaps[operation] = int(
                np.abs(values.astype(np.int32) - theirs[operation]).max(initial=0)
            )
    return ours, gaps


def write_header(
    path: Path, prefix: str, manifest: Mapping[str, Any], files: Mapping[str, Array]
) -> None:
    with path.open("w", encoding="ascii", newline="\n") as header:
        header.write(_OPENING.format(prefix=prefix, macro=prefix.upper(), **manifest))
        for layer in manifest["layers"]:
            header.writelines(_layer(prefix, layer, files))
        for index, output in enumerate(manifest["outputs"]):
            name, layer = f"{prefix}_output{index}", output["layer"]
            header.write(f"\n/* Output {index} is {layer}: (code - zero point) x scale. */\n")
            header.write(f"#define {name.upper()}_ZERO_POINT ({output['zero_point']})\n")
            header.writelines(_array(f"{name}_scale", np.array(output["scale"])))
        header.write("\n#endif\n")


def _layer(prefix: str, layer: Mapping[str, Any], files: Mapping[str, Array]) -> Iterator[str]:
    name = f"{prefix}_{layer['name']}"
    yield f"\n/* {layer['op']}({', '.join(layer['inputs'])}), which writes {layer['dtype']}_t. */\n"
    facts = {key: layer[key] for key in ("shape", "scale", "zero_point") if key in layer}
    for key, value in {"size": math.prod(layer["shape"]), **facts, **layer["attributes"]}.items():
        if isinstance(value, list):
            yield from _array(f"{name}_{key}", np.array(value, np.int32))
        else:
            yield f"#define {name.upper()}_{key.upper()} ({value!r})\n"
    for key, entry in layer["arrays"].items():
        lines = _array(f"{name}_{key}", files[entry["file"]])
        yield f"#ifdef {prefix.upper()}_TEST_VECTORS\n" * (key == "expected")
        yield from lines
        yield "#endif\n" * (key == "expected")


def _array(name: str, values: Array) -> Iterator[str]:
    if not values.size:  # C has no empty arrays
        return
    kind = "double" if values.dtype.kind == "f" else f"{values.dtype.name}_t"
    shape = f" /* {' x '.join(map(str, values.shape))} */" if values.ndim > 1 else ""
    yield f"static const {kind} {name}[{values.size}] = {{{shape}\n"
    flat = values.reshape(-1)
    for start in range(0, flat.size, _PER_LINE):
        yield f"    {str(flat[start : start + _PER_LINE].tolist())[1:-1]},\n"
    yield "};\n"


def write_folder(
    folder: Path, network: Network, vectors: Vectors | None, short: ShortBiases | None, prefix: str
) -> dict[str, Any]:
    """Returns the manifest."""
    width = len(str(len(network.operations)))
    names = {
        o: f"l{index:0{width}}_{_safe(o.node or o.op)}"
        for index, o in enumerate(network.operations)
    }
    layers, files = [], dict[str, Array]()
    for operation, name in names.items():
        arrays = dict(operation.arrays)
        if vectors and operation in vectors.expected:
            arrays["expected"] = vectors.expected[operation]
        files |= {f"{name}.{key}.npy": values for key, values in arrays.items()}
        layers.append(_layer_entry(operation, names, arrays))
        if short and "short_bias" in arrays:
            layers[-1]["short_bias"] = {"bits": short.bits, "step": short.steps[operation.node]}
        if vectors and operation in vectors.differences:
            layers[-1]["difference"] = vectors.differences[operation]
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "header": f"{prefix}.h",
        "rounding": "half to even",
        "samples": len(next(iter(vectors.expected.values()))) if vectors else 0,
        "float_before": list(network.before),
        "float_after": list(network.after),
        "inputs": [name for operation, name in names.items() if operation.op == "Input"],
        "outputs": [_output(result, names) for result in network.results.values()],
        "layers": layers,
    }
    for file, values in files.items():
        np.save(folder / file, np.asarray(values, order="C"))
    write_header(folder / f"{prefix}.h", prefix, manifest, files)
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n", "ascii", newline="\n")
    return manifest


def exported_files(folder: Path) -> set[str]:
    """The names that an earlier export wrote there, which the next one may replace."""
    with suppress(InputError, KeyError, TypeError, AttributeError):
        manifest: Any = read_json(folder / MANIFEST, "manifest")
        if manifest["format"] == FORMAT:
            arrays = (entry for layer in manifest["layers"] for entry in layer["arrays"].values())
            return {MANIFEST, manifest["header"], *(entry["file"] for entry in arrays)}
    return set()


def _safe(name: str) -> str:
    """Part of a C name and of a file name. The number before it keeps equal ones apart."""
    words = "_".join(re.findall("[a-z0-9]+", name.lower()))
    # A path's end says the most. The word that the cut falls in goes too.
    ending = words if len(words) <= _LONGEST_NAME else words[-_LONGEST_NAME:].split("_", 1)[-1]
    return ending or "layer"


def _layer_entry(
    operation: Operation, names: Mapping[Operation, str], arrays: Mapping[str, Array]
) -> dict[str, Any]:
    name, qparams = names[operation], operation.qparams
    return {
        "name": name,
        "node": operation.node,
        "op": operation.op,
        "inputs": [names[given] for given in operation.inputs],
        "shape": list(operation.shape),
        "dtype": operation.dtype.name,
        **({"scale": qparams.scale, "zero_point": qparams.zero_point} if qparams else {}),
        "attributes": dict(operation.attributes),
        "arrays": {
            key: {
                "file": f"{name}.{key}.npy",
                "dtype": values.dtype.name,
                "shape": list(values.shape),
            }
            for key, values in arrays.items()
        },
    }


def _output(result: NetworkOutput, names: Mapping[Operation, str]) -> dict[str, Any]:
    return {
        "name": result.tensor,
        "layer": names[result.operation],
        "scale": result.scale.tolist(),
        "zero_point": result.zero_point,
    }
