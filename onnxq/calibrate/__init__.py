"""The calibrate stage: the float model's statistics on the user's samples."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import onnx
import onnx_graphsurgeon as gs

from onnxq.backends.onnx import write_onnx as write_onnx
from onnxq.calibrate.samples import (
    Samples,
    choose_batch_size,
    computed_values,
    example_feed,
    float_shapes,
    in_runnable_batches,
)
from onnxq.calibrate.sensitivity import Fisher as Fisher
from onnxq.calibrate.specs import check_kinds
from onnxq.calibrate.statistics import collect_statistics
from onnxq.data import Dataset, DataSource, Preprocess, is_preprocessed, open_data
from onnxq.errors import InputError as InputError
from onnxq.errors import nearest as nearest
from onnxq.graph.edit import all_nodes as all_nodes
from onnxq.graph.interface import Feed, Shapes, input_specs
from onnxq.graph.layers import Layer as Layer
from onnxq.graph.layers import all_layers_of as all_layers_of
from onnxq.graph.layers import find_layers as find_layers
from onnxq.graph.outputs import pinned_tensors as pinned_tensors
from onnxq.graph.pinning import narrowed
from onnxq.graph.pinning import pin_inputs as pin_inputs
from onnxq.graph.pinning import pin_outputs as pin_outputs
from onnxq.graph.program import Program
from onnxq.graph.program import model_nodes as model_nodes
from onnxq.graph.read import ModelSource as ModelSource
from onnxq.graph.read import model_files as model_files
from onnxq.graph.read import read_model as read_model
from onnxq.numerics.qparams import ScaleForm as ScaleForm
from onnxq.options.base import flag_name as flag_name
from onnxq.options.commands import TrainingOptions
from onnxq.options.groups import (
    IMAGE_OPTIONS,
    SAMPLES,
    ConversionOptions,
    DataOptions,
)
from onnxq.options.groups import SchemeOptions as SchemeOptions
from onnxq.prepare import load_standard as load_standard
from onnxq.prepare import prepare as prepare
from onnxq.prepare import run_passes as run_passes
from onnxq.progress import announce
from onnxq.spec.model import Lowered as Lowered
from onnxq.spec.model import Placement as Placement
from onnxq.spec.model import QuantizedModel as QuantizedModel
from onnxq.spec.model import Quantizer as Quantizer
from onnxq.spec.plan import FLOAT as FLOAT
from onnxq.spec.plan import LayerPlan as LayerPlan
from onnxq.spec.plan import Plan as Plan
from onnxq.spec.plan import widths_used as widths_used
from onnxq.spec.plan_file import load_plan as load_plan
from onnxq.spec.plan_file import masks_path as masks_path
from onnxq.spec.statistics import Statistics
from onnxq.spec.targets import Scheme as Scheme
from onnxq.spec.targets import find_target as find_target


@dataclass(frozen=True)
class SamplingTuning:
    fast: int = 32  # samples under --effort fast
    # A model that computes few values per sample gets few patches from each, and can afford more.
    small_model_values: int = 2**19
    small_model_samples: int = 1024


TUNING = SamplingTuning()


@dataclass(frozen=True)
class Calibration:
    graph: gs.Graph  # prepared
    example: Feed
    shapes: Shapes  # on the example
    seen: Dataset  # all that may be calibrated or trained on
    held_out: Dataset | None  # None where there are too few samples to hold any out
    samples: Samples  # drawn from the seen data
    judging_samples: Samples  # drawn from the held-out data, or failing that the same
    statistics: Statistics
    metadata: Mapping[str, str]  # how the samples were pre-processed

    @property
    def judging(self) -> Dataset:
        return self.held_out or self.seen


def read_data(original: Program, options: ConversionOptions) -> Dataset:
    """Training keeps all of the data, and calibrates on a draw from it."""
    check_kinds(options.output_kind, original.proto)
    announce("Reading the data")
    training = isinstance(options, TrainingOptions)
    limit = None if training else options.max_samples or TUNING.small_model_samples
    models, seed = [original.proto], options.seed
    data = open_samples(options.data, options, models, limit, seed, training, original)
    return data.shuffled(seed) if training else data


def calibrate(
    graph: gs.Graph,
    data: Dataset,
    options: ConversionOptions,
    count: int | None = None,
    batch_size: int | None = None,
) -> Calibration:
    """A resumed run gives the `count` of samples and the `batch_size` that it began with."""
    example, training = example_feed(data), isinstance(options, TrainingOptions)
    shapes = float_shapes(graph, example)
    small = not training and computed_values(graph, shapes) <= TUNING.small_model_values
    most = options.max_samples or (TUNING.small_model_samples if small else SAMPLES)
    data = data if training else data.take(most)
    data.check_varies()
    seen, held_out = data.hold_out(options.seed)
    drawn = seen.take(count or (min(most, TUNING.fast) if options.effort == "fast" else most))
    batch_size = batch_size or choose_batch_size(graph, shapes, drawn)
    read = partial(Samples.read, graph, shapes, batch_size=batch_size, seed=options.seed)
    samples = read(drawn, kinds=options.output_kind)
    judging = read(held_out.take(most), specs=samples.specs) if held_out else samples
    statistics = collect_statistics(graph, samples)
    metadata = data.preprocess.to_metadata() if data.preprocess else {}
    return Calibration(
        graph, example, shapes, seen, held_out, samples, judging, statistics, metadata
    )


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
    if preprocess and not any(map(is_preprocessed, options.sources)):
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
