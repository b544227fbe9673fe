"""Files of any kind, which the user's own function turns into feeds."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from onnxq.data.dataset import Dataset, draw_order, gather
from onnxq.data.feeds import Files, feed_part
from onnxq.data.parts import Part
from onnxq.errors import InputError
from onnxq.external import users_code
from onnxq.progress import announce


def transformed(
    files: Files, transform: Callable[[Path], Any], limit: int | None, seed: int
) -> Dataset:
    """The function may be slow or random, so it sees only the drawn files, and each once."""
    count = len(files.paths)
    order = np.arange(count) if limit is None else draw_order(count, seed)

    def parts() -> Iterator[Part]:
        used, wanted = 0, min(limit or count, count)
        for index in order.tolist():
            announce("Transforming the files", used, wanted)
            path = files.paths[index]
            with users_code(f"--transform failed on {path}"):
                item = transform(path)
            if item is None:
                continue
            part = feed_part(item, files.inputs, f"what --transform made of {path}")
            if files.classes and part.labels is None and not part.label_fault:
                part = replace(part, labels=np.full((part.count, 1), files.classes[index]))
            yield part
            if (used := used + 1) == wanted:
                return
        if not used:
            raise InputError(
                f"--transform returned None for every file in {files.root}. "
                "Return an array, a dict of arrays, or either of those and a label."
            )

    data = gather(parts(), str(files.root), files.spool, None, seed)
    # Where a file gives several samples, those are drawn from in turn.
    several = limit is not None and len(data) > len(data.parts)
    return data.shuffled(seed).take(limit or count) if several else data
