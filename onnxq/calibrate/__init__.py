"""The calibrate stage: the float model's statistics on the user's samples.

`calibrate` draws the samples, and collects what no plan changes. What depends on the lowered graph
is collected on demand by `statistics.observe`, and kept between plans.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import onnx
import onnx_graphsurgeon as gs

from onnxq.calibrate.bodies import example_shapes, with_body_shapes
from onnxq.calibrate.decoders import enough_rows, find_decoder, for_calibration, with_longest_row
from onnxq.calibrate.estimates import estimate_statistics
from onnxq.calibrate.samples import (
    Samples,
    choose_batch_size,
    computed_values,
    example_feed,
    in_runnable_batches,
)
from onnxq.calibrate.specs import check_kinds
from onnxq.calibrate.statistics import collect_statistics
from onnxq.calibrate.tuning import TUNING
from onnxq.data import Dataset, DataSource, FileOptions, Preprocess, heeded_options, open_data
from onnxq.data.dataset import FEWEST_TO_HOLD_OUT
from onnxq.data.made_up import made_up_feeds, with_known_channels
from onnxq.errors import InputError
from onnxq.external import load_function
from onnxq.graph.interface import Feed, Shapes, input_specs, narrowed
from onnxq.graph.layers import find_layers
from onnxq.graph.load import load_graph
from onnxq.graph.program import Program
from onnxq.graph.tables import with_table_rows
from onnxq.numerics.channels import Statistics
from onnxq.options.base import flag_name
from onnxq.options.commands import TrainingOptions
from onnxq.options.groups import SAMPLES, ConversionOptions, DataOptions
from onnxq.progress import announce
from onnxq.runtime.session import RuntimeFailure, Session


@dataclass(frozen=True)
class Calibration:
    graph: gs.Graph  # prepared
    example: Feed
    shapes: Shapes  # on the example
    data: Dataset  # before it was split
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
    if options.data is None:
        return _made_up_data(original)
    announce("Reading the data")
    training = isinstance(options, TrainingOptions)
    limit = None if training else options.max_samples or TUNING.small_model_samples
    data = open_samples(
        options.data,
        options,
        [original.proto],
        limit=limit,
        seed=options.seed,
        needs_labels=training,
        runnable=original,
        near=[original.path],
    )
    if not isinstance(options, TrainingOptions):
        return for_calibration(data, original)
    return data.drawn(options.seed)


def calibrate(
    graph: gs.Graph,
    data: Dataset,
    options: ConversionOptions,
    count: int | None = None,
    batch_size: int | None = None,
    first: int | None = None,
) -> Calibration:
    """Training fits on the same samples as `quantize`, and keeps the rest too.

    A resumed run gives the `count` of samples and the `batch_size` that it began with, and how many
    samples were split `first`.
    """
    example = example_feed(data)
    shapes = example_shapes(graph, example)
    small = computed_values(graph, shapes) <= TUNING.small_model_values
    most = options.max_samples or (TUNING.small_model_samples if small else SAMPLES)
    if data.token_rows and not (options.max_samples or small):
        most = min(enough_rows(data, TUNING.decoder_tokens, FEWEST_TO_HOLD_OUT), most)
    data = data if isinstance(options, TrainingOptions) else data.take(most)
    data.check_varies()
    seen, held_out = data.hold_out(options.seed, first or most)
    usual = len(data.take(most).hold_out(options.seed)[0])
    drawn = seen.take(
        count or (min(usual, TUNING.fast_samples) if options.effort == "fast" else usual)
    )
    batch_size = batch_size or choose_batch_size(graph, shapes, drawn)
    read = partial(Samples.read, graph, shapes, batch_size=batch_size, seed=options.seed)
    samples = read(drawn)
    few = TUNING.channel_rows if data.token_rows and not small else TUNING.channel_samples
    statistics = collect_statistics(
        graph, samples, few, samples.first(few).keeps_outputs(graph, shapes)
    )
    samples = samples.described(graph, drawn, options.output_kind)
    judging = read(held_out.take(most), specs=samples.specs) if held_out else samples
    shapes = with_body_shapes(shapes, graph, samples)
    metadata = data.preprocess.to_metadata() if data.preprocess else {}
    return Calibration(
        graph, example, shapes, data, seen, held_out, samples, judging, statistics, metadata
    )


def estimate(graph: gs.Graph, original: Program, made_up: Dataset) -> Calibration:
    """In place of `calibrate`, where there is no data. Made-up inputs give only the shapes."""
    example, none = example_feed(made_up), Samples({}, [], (), [], 0)
    shapes = example_shapes(graph, example)
    statistics = estimate_statistics(graph, shapes, load_graph(original))
    return Calibration(graph, example, shapes, made_up, made_up, None, none, none, statistics, {})


def _made_up_data(original: Program) -> Dataset:
    session, specs = Session(original, plain=True), input_specs(original.proto)
    layers, failures = find_layers(load_graph(original)).values(), []
    if decoder := find_decoder(original.proto, specs, None):
        decoder = with_longest_row(decoder, original.proto, original)
    specs = list(decoder.inputs) if decoder else specs
    for feeds in made_up_feeds([with_known_channels(spec, layers) for spec in specs]):
        data = open_data(feeds, specs, decoder=decoder)
        for trial in (data, data.in_batches_of(len(feeds))):  # a batch of 1 may be squeezed away
            try:
                session.run(next(trial.batches(1)).feed)
            except RuntimeFailure as error:
                failures.append(str(error))
            else:
                return trial
    raise InputError(
        "Without data, the model must run on made-up inputs, and it does not. Give the sizes of "
        f"its inputs with --input-shape, or samples with --data. {' '.join(failures[:1])}"
    )


def open_samples(
    source: DataSource,
    options: DataOptions,
    models: Sequence[onnx.ModelProto],
    *,
    limit: int | None = None,
    seed: int = 0,
    needs_labels: bool = True,
    runnable: Program | Path | None = None,
    near: Sequence[Path | None] = (),
) -> Dataset:
    """Data for the first model. Without pre-processing options, those that a model records hold.

    `near` are the models' files, beside which a tokenizer may lie. A regressor's float
    targets meet `needs_labels`.
    """
    specs = [narrowed(spec, models[-1]) for spec in input_specs(models[0])]
    specs = with_table_rows(specs, models[0])
    decoder = find_decoder(models[0], specs, runnable)
    _check_heeded(options, ["max_tokens"] if decoder else [])
    recorded = [name for name in options.reading if name in Preprocess.model_fields]
    preprocess = Preprocess.from_options(
        options.preprocess, **{name: getattr(options, name) for name in recorded}
    )
    for model in reversed(models):
        preprocess = preprocess or Preprocess.from_metadata(
            {p.key: p.value for p in model.metadata_props}
        )
    files = FileOptions(
        None if options.transform is None else load_function(options.transform, "--transform"),
        options.tokenizer,
        tuple(path for path in near if path),
        options.text_column,
        options.label_column,
        options.encoding,
    )
    read = partial(
        open_data,
        source,
        specs,
        preprocess,
        limit=limit,
        seed=seed,
        or_targets=True,
        decoder=decoder,
    )
    try:
        data = read(files, needs_labels=needs_labels)
    except InputError as error:
        if needs_labels or not _labels_are_elsewhere(options):
            raise
        try:
            data = read(replace(files, label_column=None), needs_labels=False)
        except InputError as other:
            if str(other) == str(error):
                raise
            raise InputError(f"{error} Without that column: {other}") from other
    return in_runnable_batches(data, runnable) if runnable and not data.token_rows else data


def _labels_are_elsewhere(options: DataOptions) -> bool:
    """Whether --label-column is for a table in --eval, so that one in --data may lack it."""
    others = [s for s in options.sources[1:] if s is not None and options.label_column]
    transforms = options.transform is not None
    return any("label_column" in heeded_options(source, transforms)[1] for source in others)


def _check_heeded(options: DataOptions, always: list[str]) -> None:
    """Refuse an option that acts on none of the command's data."""
    sources = [source for source in options.sources if source is not None and options.reading]
    found = [heeded_options(source, options.transform is not None) for source in sources]
    heeded = {*always, *(name for _, names in found for name in names)}
    unused = [name for name in options.reading if name not in heeded]
    if found and unused:
        raise options.refusal(
            f"Nothing would use {', '.join(map(flag_name, unused))}, since the data is "
            f"{found[0][0]}. Leave that out, with the data as the model takes it, or give the "
            "kind of file that it is meant for."
        )
