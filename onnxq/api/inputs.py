"""From options to the samples that they describe."""

import os
from collections.abc import Sequence
from pathlib import Path

import onnx

from onnxq.data import Dataset, DataSource, Preprocess, open_data
from onnxq.data.folders import IMAGES, find_files
from onnxq.fit.samples import in_runnable_batches
from onnxq.graph.interface import input_specs
from onnxq.graph.pinning import narrowed
from onnxq.graph.program import Program
from onnxq.options.groups import IMAGE_OPTIONS, DataOptions


def open_samples(
    source: DataSource,
    options: DataOptions,
    models: Sequence[onnx.ModelProto],
    limit: int | None = None,
    seed: int = 0,
    needs_labels: bool = True,
    runnable: Program | Path | None = None,
) -> Dataset:
    """Data for the first model. Without image options, those recorded in any of the models hold."""
    preprocess = Preprocess.from_options(
        options.preprocess, **{name: getattr(options, name) for name in IMAGE_OPTIONS}
    )
    if preprocess and not any(map(_is_images, options.sources)):
        flags = ", ".join(options.image_flags)
        raise options.refusal(
            "Image options act on image files only, and the data is arrays. Store the arrays as "
            f"the model takes them and leave out {flags}, or give a folder of images."
        )
    for model in reversed(models):
        preprocess = preprocess or Preprocess.from_metadata(
            {p.key: p.value for p in model.metadata_props}
        )
    specs = [narrowed(spec, models[-1]) for spec in input_specs(models[0])]
    data = open_data(source, specs, preprocess, limit=limit, seed=seed, needs_labels=needs_labels)
    return in_runnable_batches(data, runnable) if runnable else data


def _is_images(source: object) -> bool:
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        return False
    return find_files(Path(source))[0] == IMAGES
