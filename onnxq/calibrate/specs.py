"""Deciding once what each output holds, from the model, the labels and the user's word."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from onnxq.data import Batch
from onnxq.data.labels import LabelTally
from onnxq.errors import InputError, nearest
from onnxq.graph.decoder import Decoder
from onnxq.graph.interface import Array
from onnxq.graph.outputs import (
    TOKEN_LOGITS,
    OutputEnding,
    OutputSpec,
    ending_of,
    output_spec,
)

Kinds = Sequence[tuple[str, str]]  # an output's name, or "" for the first, and what it holds
Runs = Iterable[tuple[Batch, Mapping[str, Array]]]

_ENOUGH_SAMPLES, _ENOUGH_VALUES = 32, 2**23
_FEWEST_LABELS = 8


def output_specs(
    tensors: Sequence[gs.Tensor], runs: Runs, kinds: Kinds, decoder: Decoder | None = None
) -> dict[str, OutputSpec]:
    """`runs` gives the float model's values of the tensors, and is read only as far as needed."""
    endings = {tensor.name: ending_of(tensor) for tensor in tensors}
    batches, values = list[Batch](), {name: list[Array]() for name in endings}
    for batch, results in runs:
        batches.append(batch)
        for name, seen in values.items():
            seen.append(results[name])
        held = sum(array.size for seen in values.values() for array in seen)
        if sum(batch.count for batch in batches) >= _ENOUGH_SAMPLES or held >= _ENOUGH_VALUES:
            break
    specs: dict[str, OutputSpec] = {}
    for name, ending in endings.items():
        named = {*ending.names, *([] if specs else [""])}
        told = next((kind for output, kind in kinds if output in named), "auto")
        if decoder and decoder.logits in ending.names and told != "values":
            specs[name] = TOKEN_LOGITS
            continue
        if told == "auto" and not specs and _labels_fit(ending, values[name], batches):
            told = "classes"
        specs[name] = output_spec(ending, values[name], told)
        if told == "classes" and values[name][0].dtype.kind == "f" and not specs[name].is_classes:
            raise InputError(
                f"--output-kind says that {name!r} holds classes, but its shape "
                f"{list(values[name][0].shape)} has no axis of them. Leave the option out."
            )
    return specs


def check_kinds(kinds: Kinds, model: onnx.ModelProto) -> None:
    outputs = [value.name for value in model.graph.output]
    for name, _ in kinds:
        if name and name not in outputs:
            raise InputError(
                f"--output-kind names {name!r}, which is not an output.{nearest(name, outputs)}"
            )


def _labels_fit(ending: OutputEnding, values: Sequence[Array], batches: Sequence[Batch]) -> bool:
    """Whether the output's top choices are the labels more often than chance explains."""
    if batches[0].labels is None or not (spec := output_spec(ending, values, "classes")).is_classes:
        return False
    tally = LabelTally()
    for array, batch in zip(values, batches, strict=True):
        top = spec.rows(array).argmax(1) if array.size else np.zeros(0, int)
        top = top[: len(top) * batch.count // (batch.count + batch.padding)]
        if batch.labels is None or batch.labels.size != top.size:
            return False
        tally.add(top, batch.labels)
    return len(tally) >= _FEWEST_LABELS and not tally.fault()
