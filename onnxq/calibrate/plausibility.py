"""Refusing samples that the model cannot have been trained on.

Being unlike the training data is no fault: dark images, text and drifted data are all far from it.
So a refusal also needs proof that the model is trained, and that other values suit it far better.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import onnx_graphsurgeon as gs
from scipy.special import entr, softmax

from onnxq.calibrate.pixels import PixelForm, channel_axis, form_of, forms_for, is_noise, pictures
from onnxq.data import Dataset
from onnxq.errors import InputError
from onnxq.graph.bodies import own_layers
from onnxq.graph.builder import as_program
from onnxq.graph.edit import constant
from onnxq.graph.interface import Array, Feed
from onnxq.graph.layers import Layer
from onnxq.graph.outputs import OutputKind, ending_of, output_spec
from onnxq.graph.program import Program, model_nodes
from onnxq.options.commands import CheckOptions, SensitivityOptions
from onnxq.options.groups import ConversionOptions
from onnxq.prepare import load_standard, prepare
from onnxq.runtime.session import Session

_MOST_SAMPLES, _MOST_VALUES = 64, 2**21
_LARGEST_CLASSIFIED = 3 * 512**2  # values in an image
_FEWEST_CHANNELS, _FEWEST_VALUES, _FEWEST_TO_CLASSIFY = 8, 16, 8
_SMOOTHNESS = (1.3, 1.8)  # the spectra of sharp photographs, and of enlarged ones
_PROOF = 4.0  # standard errors
# Distances from BatchNorm's statistics. Values that are k times too large are about log(k) away.
_FITS, _FAR, _TOO_LARGE, _TOO_SMALL = 0.6, 1.0, 3.0, 5.0
_CONSTANT = 1e-6  # a smaller share of the trained deviation is only rounding
_TOO_QUIET = 7.0  # other signals than light can be weak and right
# Applications swap forms that lie closer together than this factor, and their models still work.
_LEAST_FACTOR = 3.0
# A layer with a BatchNorm folded into it has that one's gains as its deviations, which are near 1.
_FOLDED = (0.05, 15.0)
_ONE_CLASS, _NO_INFORMATION = 0.85, 0.05  # a share of the samples, and nats
_NO_DOUBT = 0.01  # nats

_NOISE = "Give real samples, like those that the model will see"


@dataclass(frozen=True)
class _Trial:
    """The samples, or other values in the place of their largest input."""

    feeds: list[Feed]
    name: str
    remedy: str = ""  # if these values are the ones that suit the model
    form: PixelForm | None = None

    @property
    def values(self) -> list[Array]:
        return [feed[self.name] for feed in self.feeds]

    def changed(self, change: Callable[[Array], Array], remedy: str = "") -> Self:
        pairs = zip(self.feeds, self.values, strict=True)
        feeds = [feed | {self.name: change(old).astype(old.dtype)} for feed, old in pairs]
        return replace(self, feeds=feeds, remedy=remedy)

    def in_forms(self, as_pixels: Callable[[Array], Array]) -> Iterator[Self]:
        pixels = self.changed(as_pixels)
        for form in forms_for(self.values[0]):
            remedy = (
                f"It seems to take {form.name}. Give {form.options} with a folder of images, or "
                "store the arrays in that form"
            )
            if self.values[0].dtype.kind == "f" or form.std + form.mean == (1, 0):
                yield replace(pixels.changed(form.encode, remedy), form=form)

    def corrected(self) -> Iterator[Self]:
        """The same images in each usual form, if they are in one now."""
        return self.in_forms(self.form.decode) if self.form else iter(())

    def pictured(self) -> Iterator[Self]:
        """Pictures in each usual form, which show what the model takes whatever the samples are."""
        for smoothness in _SMOOTHNESS if forms_for(self.values[0]) else ():
            seeds = iter(range(len(self.feeds)))
            yield from self.in_forms(lambda like: pictures(like, smoothness, next(seeds)))  # noqa: B023

    def rescaled(self) -> Iterator[Self]:
        if self.values[0].dtype.kind != "f":
            return
        for number in (255, 32768):
            for verb, factor in (("Divide", 1 / number), ("Multiply", number)):
                remedy = f"{verb} the values by {number}, as its training seems to have"
                yield self.changed(lambda values: values * factor, remedy)  # noqa: B023
        width = self.values[0].shape[-1]
        columns = width if all(v.ndim == 2 and v.shape[1] == width for v in self.values) else 1
        rows = np.concatenate([v.reshape(-1, columns) for v in self.values], dtype=np.float64)
        mean, std = rows.mean(0), np.where(np.ptp(rows, axis=0) > 0, rows.std(0), 1)
        remedy = "A normalization seems to be missing. Apply the mean and deviation of its training"
        yield self.changed(lambda values: (values - mean) / std, remedy)

    def moments(self, session: Session, axis: int = 1) -> tuple[Array, Array]:
        """The mean and deviation of each channel of the session's first output."""
        count, sums, squares = 0, np.zeros(()), np.zeros(())
        for feed in self.feeds:
            values = np.moveaxis(session.run(feed)[session.outputs[0]], axis, 0)
            rows = values.reshape(len(values), values.size // len(values)).astype(np.float64)
            count += rows.shape[1]
            sums, squares = sums + rows.sum(1), squares + np.einsum("ij,ij->i", rows, rows)
        mean = sums / (count if count >= _FEWEST_VALUES else np.nan)
        return mean, np.sqrt(np.maximum(squares / count - mean**2, 1e-30))


def plausible(
    data: Dataset,
    original: Program,
    graph: gs.Graph | None,
    options: ConversionOptions | SensitivityOptions | CheckOptions,
) -> Dataset:
    """The data, unless it is refused. `original` has the BatchNorms that `graph` has folded.

    Without a `graph`, one is prepared if it is needed.
    """
    if options.data is None or (given := _drawn(data)) is None:
        return data
    one_class = len({label for label, _ in data.label_bounds}) == 1
    fault = None
    # A model may fail or overflow on trial values. Its own samples get their message later.
    # `check` also takes models that cannot be prepared.
    with suppress(InputError), np.errstate(all="ignore"):
        fault = _against_batch_norm(original, given)
        classifies = not one_class and ("", "values") not in options.output_kind
        if fault is None and classifies and forms_for(given.values[0]):
            fault = _against_classes(prepare(original) if graph is None else graph, given)
    if not fault:
        return data
    low, high = min(map(np.min, given.values)), max(map(np.max, given.values))
    doubt = (
        f"The samples in {data.origin} are not what the model was trained on: {given.name!r} runs "
        f"from {low:.3g} to {high:.3g}, and {fault}."
    )
    if not options.force:
        raise InputError(f"{doubt} No file was written; --force takes the samples as they are.")
    return replace(data, doubt=doubt)


def _drawn(data: Dataset) -> _Trial | None:
    """A few samples, less the largest, so that an outlier does not speak for all."""
    feeds, name = list[Feed](), ""
    for batch in data.take(_MOST_SAMPLES).batches(1):
        arrays = {n: v for n, v in batch.feed.items() if isinstance(v, np.ndarray) and v.ndim > 1}
        sizes = {n: v.size for n, v in arrays.items() if v.dtype.kind == "f" or v.dtype == np.uint8}
        name = name or max(sizes, key=sizes.__getitem__, default="")
        if not sizes.get(name):
            return None
        feeds.append(batch.feed)
        enough = len(feeds) > _FEWEST_TO_CLASSIFY or sizes[name] > _LARGEST_CLASSIFIED
        if enough and len(feeds) * sizes[name] >= _MOST_VALUES:
            break
    feeds = [feed for feed in feeds if channel_axis(feed[name]) == channel_axis(feeds[0][name])]
    feeds.sort(key=lambda feed: np.abs(feed[name]).max())
    given = _Trial(feeds[: len(feeds) - (len(feeds) + 4) // 8], name)
    if not any(map(np.ptp, given.values)):
        return None
    return replace(given, form=form_of(given.values))


@dataclass(frozen=True)
class _Fit:
    """How the values at a BatchNorm compare with those that it stores."""

    form: PixelForm | None
    remedy: str
    distance: float
    ratio: float  # of the deviations, in the median channel
    scatter: float  # of that ratio's logarithm over the channels, which no pixel scale changes
    # In standard errors, that the same channels are large in both. Untrained statistics have none.
    agreement: float


def _first_batch_norm(original: Program) -> Callable[[_Trial], _Fit] | None:
    """The first one is the nearest to the input, and running up to it takes little time."""
    if all(node.op_type != "BatchNormalization" for node in model_nodes(original.proto)):
        return None
    graph = load_standard(original)
    for node in (node for node in graph.nodes if node.op == "BatchNormalization"):
        means, variances = (_stored(tensor) for tensor in node.inputs[3:5])
        if means is None or variances is None or means.ndim != 1 or node.attrs.get("training_mode"):
            continue
        if (live := variances > 1e-6 * variances.max()).sum() >= _FEWEST_CHANNELS:
            break
    else:
        return None
    session = Session(as_program(graph, [node.inputs[0].name]))
    stored_mean, stored = means[live], np.sqrt(variances[live], dtype=np.float64)

    def fit(trial: _Trial) -> _Fit:
        mean, deviation = (moment[live] for moment in trial.moments(session))
        ratios, shifts = np.log(deviation / stored), np.log1p(np.abs(mean - stored_mean) / stored)
        # By rank, lest a few dead channels decide it.
        ranks = [values.argsort().argsort() for values in (deviation, stored)]
        varies = np.log(stored).std() > 1e-3 and np.isfinite(ratios).all()
        correlation = min(np.corrcoef(*ranks)[0, 1], 0.999) if varies else 0
        agreement = np.arctanh(correlation) * math.sqrt(len(stored) - 3)
        distance = np.hypot(ratios, shifts).mean()
        ratio = np.exp(np.median(ratios))
        return _Fit(trial.form, trial.remedy, distance, ratio, ratios.std(), agreement)

    return fit


def _stored(tensor: gs.Tensor) -> Array | None:
    """Exporters share equal constants through an Identity, and widen halves with a Cast."""
    while len(tensor.inputs) == 1 and tensor.inputs[0].op in ("Identity", "Cast"):
        tensor = tensor.inputs[0].inputs[0]
    return constant(tensor)


def _against_batch_norm(original: Program, given: _Trial) -> str | None:
    """What is wrong, or "" if nothing is, or None where no trained statistics can tell."""
    if (fit := _first_batch_norm(original)) is None or not np.isfinite(
        (own := fit(given)).distance
    ):
        return None
    noise = is_noise(given.values)
    if own.distance < _FAR and not noise:
        return ""
    pictured, corrected = list(map(fit, given.pictured())), list(map(fit, given.corrected()))
    limit = _TOO_LARGE if own.ratio > 1 else _TOO_SMALL if pictured else _TOO_QUIET
    rescaled = list(map(fit, given.rescaled())) if own.distance >= limit else []
    if all(other.agreement < _PROOF for other in [own, *pictured, *corrected, *rescaled]):
        return None
    if noise and any(picture.scatter < 0.75 * own.scatter for picture in pictured):
        return f"it is noise, while BatchNorm's statistics are those of real images. {_NOISE}"

    times = f"{max(own.ratio, 1 / own.ratio):.0f} times {'more' if own.ratio > 1 else 'less'}"
    fault = f"the first BatchNorm's input varies {times} than its statistics say"
    if own.ratio < _CONSTANT:
        fault = "the first BatchNorm's input is all but constant, which it was not in training"
    if own.distance >= limit:
        best = _nearest([*pictured, *corrected])
        best = best if best and best.distance < _FITS else _nearest([own, *corrected, *rescaled])
        fits = best and best.distance < own.distance / 3
        return f"{fault}. {best.remedy if best and fits else 'Check its scale and normalization'}"
    # Dark or pale images are as far off, so pictures must show that it is the form that is wrong.
    taken, used = _nearest(pictured), _nearest([p for p in pictured if p.form == given.form])
    if taken and used and taken.form and used.form and taken.distance < used.distance / 2:
        factor = taken.form.std[0] / used.form.std[0]
        better = [c for c in corrected if c.form == taken.form and c.distance < 0.7 * own.distance]
        if better and max(factor, 1 / factor) >= _LEAST_FACTOR:
            return f"{fault}. {taken.remedy}"
    return ""


def _nearest(fits: Sequence[_Fit]) -> _Fit | None:
    return min(fits, key=lambda fit: np.nan_to_num(fit.distance, nan=np.inf), default=None)


def _against_classes(graph: gs.Graph, given: _Trial) -> str | None:
    """Without statistics, the sign is an image classifier that cannot tell the samples apart."""
    trials = _rivals(graph, given, noise := is_noise(given.values))
    if not trials or not (chances := _class_chances(graph, [given, *trials])):
        return None
    # The mutual information of sample and class: high where choices are both sure and varied.
    told, *could = (entr(rows.mean(0)).sum() - entr(rows).sum(1).mean() for rows in chances)
    share = np.bincount(chances[0].argmax(1)).max() / len(chances[0])
    fault = "the model gives nearly every sample one class"
    if share < _ONE_CLASS:
        fault = "the model can hardly tell the samples apart"
    if noise:
        blind = told < _NO_INFORMATION or share >= _ONE_CLASS
        return f"it is noise: {fault}. {_NOISE}" if blind and max(could) > told else None
    # Values that are too large make any model sure, so only a blind one is told to enlarge them.
    best = trials[int(np.argmax(could))]
    shrinks = np.ptp(best.values[0]) < np.ptp(given.values[0])
    if max(could) > 1.25 * told + 0.2 and (shrinks or told < _NO_INFORMATION):
        return f"{fault}. {best.remedy}"
    if shrinks and np.median(entr(chances[0]).sum(1)) < _NO_DOUBT and max(could) > told / 2 + 0.2:
        return f"the model's scores saturate. {best.remedy}"
    return None


def _rivals(graph: gs.Graph, given: _Trial, noise: bool) -> list[_Trial]:
    """Other values that suit a trained first layer better. Most samples have none."""
    layers = [layer for layer in own_layers(graph).values() if not layer.weight_only]
    few = sum(map(len, given.values)) < _FEWEST_TO_CLASSIFY
    if few or not layers:
        return []
    first = Session(as_program(graph, [layers[0].output.name]))

    def measure(trial: _Trial) -> tuple[bool, float]:
        """Whether the channels' deviations are of the usual size, and how much they differ."""
        deviations = trial.moments(first, layers[0].channel_axis)[1]
        live = np.log(deviations[deviations > 1e-3 * deviations.max()])
        if not live.size:
            return False, np.inf
        return _FOLDED[0] < np.exp(np.median(live)) < _FOLDED[1], live.std()

    usual, scatter = measure(given)
    if (usual and not noise) or not _are_trained(layers):
        return []
    trials = ((t, *measure(t)) for t in (given.pictured() if noise else given.corrected()))
    # Noise is what a wake-word or anomaly model mostly meets, and then its channels are even on it.
    return [trial for trial, fits, uneven in trials if fits and (not usual or uneven < scatter)]


def _class_chances(graph: gs.Graph, trials: Sequence[_Trial]) -> list[Array]:
    """For each trial [samples, classes], if the first output scores one class for each sample."""
    output = graph.outputs[0]
    session = Session(as_program(graph, [output.name]))
    results = [[session.run(feed)[output.name] for feed in trial.feeds] for trial in trials]
    scores = [array for arrays in results[1:] for array in arrays]  # wrong ones look like no logits
    if not all(isinstance(array, np.ndarray) and np.isfinite(array).all() for array in scores):
        return []
    spec, count = output_spec(ending_of(output), scores), len(trials[0].values[0])
    if not spec.may_be_classes or len(spec.rows(scores[0])) != count:
        return []
    rows = [np.concatenate([spec.rows(a) for a in arrays], dtype=np.float64) for arrays in results]
    rows[0] = np.nan_to_num(rows[0], posinf=1e30, neginf=-1e30)
    return rows if spec.kind is OutputKind.PROBABILITIES else [softmax(row, 1) for row in rows]


def _are_trained(layers: Sequence[Layer]) -> bool:
    """Random filters are nearly orthogonal, and learned ones resemble one another.

    An untrained classifier gives nearly every sample one class, whatever it is fed.
    """
    proofs = []
    for layer in [layer for layer in layers if layer.groups == 1 and layer.channels > 1][:8]:
        rows = layer.rows()[0, :128].astype(np.float64)
        for axis in (1, 0, 1):  # take out each channel's own scale, and any common offset
            rows = rows / (np.linalg.norm(rows, axis=axis, keepdims=True) + 1e-30)
            rows -= rows.mean()
        cosines = (rows @ rows.T)[np.triu_indices(len(rows), 1)]
        proofs.append((np.mean(cosines**2) * layer.columns - 1) * math.sqrt(len(cosines) / 2))
    # A small layer has too few filters to show it.
    return 3 * sum(proof > _PROOF for proof in proofs) >= max(len(proofs), 1)
