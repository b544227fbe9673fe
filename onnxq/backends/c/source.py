"""The network as C99: PREFIX.c, its header, and a program that tests it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import jinja2
import numpy as np

from onnxq.backends.c.memory import ALIGNMENT, View
from onnxq.backends.c.steps import Footprint, schedule
from onnxq.backends.integer.extract import Network
from onnxq.backends.integer.network import Operation
from onnxq.graph.interface import Array

_OPENING = "/* Written by onnxq export"  # of each file
_PER_LINE = 16


def source_files(prefix: str, tested: bool = True) -> dict[str, str]:
    """Each file's name, with its template."""
    files = {f"{prefix}.c": "network.c.jinja", f"{prefix}_run.h": "run.h.jinja"}
    return files | ({f"{prefix}_test.c": "test.c.jinja"} if tested else {})


def is_generated(file: Path) -> bool:
    """The manifest does not list these files, and a user's own may have the same name."""
    with suppress(OSError), file.open("rb") as opened:
        return opened.read(len(_OPENING)) == _OPENING.encode()
    return False


def write_source(
    folder: Path,
    network: Network,
    names: Mapping[Operation, str],
    expected: Mapping[Operation, Sequence[Array]],
    prefix: str,
) -> Footprint:
    """The test program is written if there are expected outputs. `names` must be safe in C."""
    plan = schedule(network)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        extensions=["jinja2.ext.do"],
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals.update(
        opening=_OPENING,
        prefix=prefix,
        PREFIX=prefix.upper(),
        alignment=ALIGNMENT,
        plan=plan,
        names=names,
        results=network.results,
        negated="Neg" in network.after,
        expected=lambda operation: np.stack(expected[operation]),
        c_array=c_array,
        view_of=lambda values: View.of(values.dtype, values.shape),
        numbered=lambda letter, index: [f"{letter}{axis}" for axis in range(len(index))],
        widths=lambda steps: np.unique(np.concatenate([s.constants["bits"] for s in steps])),
        zip=zip,
    )
    for name, template in source_files(prefix, bool(expected)).items():
        with (folder / name).open("w", encoding="ascii", newline="\n") as file:
            file.writelines(environment.get_template(template).generate())
    return plan.footprint


def c_array(name: str, values: Array) -> Iterator[str]:
    if not values.size:  # C has no empty arrays
        return
    kind = "double" if values.dtype.kind == "f" else f"{values.dtype.name}_t"
    shape = f" /* {' x '.join(map(str, values.shape))} */" if values.ndim > 1 else ""
    yield f"static const {kind} {name}[{values.size}] = {{{shape}\n"
    flat = values.reshape(-1)
    for start in range(0, flat.size, _PER_LINE):
        yield f"    {str(flat[start : start + _PER_LINE].tolist())[1:-1]},\n"
    yield "};\n"
