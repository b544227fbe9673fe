"""What training minimizes: the loss on the labels, or the distance to the float model's outputs."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import logsumexp, softmax

from onnxq.autodiff.tensor import Tensor, concat
from onnxq.data import Batch, Dataset
from onnxq.data.labels import IGNORED
from onnxq.errors import InputError, LabelError
from onnxq.graph.builder import Builder, as_program
from onnxq.graph.interface import Array
from onnxq.graph.ops import op_of
from onnxq.graph.outputs import (
    LEAST_PROBABILITY,
    OutputSpec,
    are_logits,
    are_probabilities,
    pinned_tensors,
)
from onnxq.job import Job
from onnxq.numerics.channels import ChannelMoments
from onnxq.runtime.session import Session
from onnxq.train import TUNING
from onnxq.train.checkpoint import Score
from onnxq.train.ending import head_of, tied_to
from onnxq.train.labels import (
    are_binary,
    are_class_rows,
    are_targets,
    binary_classes,
    check_any_counts,
    check_known,
    check_targets_vary,
    target_variances,
    truth_of,
)
from onnxq.verify.fidelity import Classes, real_rows

_FIRST_LOOK = 32  # the samples that the loss is chosen on
_TALLIED = 4096  # those whose labels are checked: a few for each of a thousand classes
# Half the mean squared error is what KL comes to where all classes are equally likely.
_LOGIT_POWER = 2.0
# The targets' variances come from this many samples, since a few may miss every spike. A model that
# would compute more values than these on them gets fewer.
_FEWEST_TARGETS, _TARGET_LOOK, _TARGET_VALUES = 256, 2**14, 2**27
_LEAST_SCORE_POWER = 0.25  # scores count by their range, or a rare event's would stop all learning
_HOLD = 10.0  # the weight of an output that has no labels, beside one that has


@dataclass(frozen=True, kw_only=True)
class TrainingBatch(Batch):
    """Its feed also holds the float model's random draws and discrete choices."""

    expected: Mapping[str, Array]  # the float model's outputs, or the targets; empty for classes


class Teacher:
    """The float model, which gives the targets of distillation."""

    def __init__(self, job: Job) -> None:
        if not job.samples.watched:
            raise InputError("No output depends on the model's layers, so nothing can be learned.")
        self._pinned = [tensor.name for tensor in pinned_tensors(job.graph)]
        self._program = as_program(job.graph, [*dict.fromkeys(job.samples.watched + self._pinned)])
        self._session, self._size = Session(self._program, arena=True), max(job.samples.counts)

    def batches(self, data: Dataset, outputs: Sequence[str]) -> Iterator[TrainingBatch]:
        """The samples in batches that are small enough to run at once."""
        if self._session.random:  # the draws must not depend on how many went before
            self._session = Session(self._program, arena=True)
        wanted = list(dict.fromkeys([*outputs, *self._pinned]))
        for batch in data.batches(self._size):
            got = self._session.run(batch.feed, wanted) if wanted else {}
            feed = batch.feed | {name: got[name] for name in self._pinned}
            expected = {name: got[name] for name in outputs}
            yield TrainingBatch(**vars(replace(batch, feed=feed)), expected=expected)


@dataclass(frozen=True)
class LossSpec:
    """Where an output is a discrete choice, the loss reads the last float tensor before it."""

    loss: str  # "cross-entropy" on labels, "mse", or "kl" or "kl+mse" against the float model
    outputs: tuple[str, ...]  # the tensors that the loss reads
    classes: Classes | None  # of the first of them, unless the loss is "mse"
    class_count: int
    powers: Mapping[str, float]  # what each squared error counts as a share of
    logit_scale: float  # the least for a quantizer on that first one, which labels will make grow
    emphasis: Mapping[str, Array]  # on each channel of an output whose channels differ widely
    on_targets: bool = False  # "mse" is against the data's targets, and not the float model

    @classmethod
    def of(cls, loss: str, job: Job, teacher: Teacher) -> "LossSpec":
        """The one that `--loss` names."""
        outputs, data = tuple(job.samples.watched), job.seen
        seen = list(teacher.batches(data.take(_FIRST_LOOK), outputs))
        firsts = [real_rows(batch.expected[outputs[0]], batch) for batch in seen]
        (lone,), labels = teacher.batches(data.take(1), outputs), seen[0].labels
        batches = {name: [batch.expected[name] for batch in seen] for name in outputs}
        found = {name: _emphasis(job.samples.specs[name], batches[name]) for name in outputs}
        uneven = {n: f for n, f in found.items() if f is not None and _suits(f, lone.expected[n])}
        # Beside labels, the other outputs are held to the float model's.
        tied = tied_to(job.graph, outputs[0], outputs)
        least = {name: _LEAST_SCORE_POWER * job.samples.specs[name].scores for name in outputs}
        held = {n: max(_power(batches[n]), least[n]) / _HOLD for n in outputs if n not in tied}
        stressed = {name: factors for name, factors in uneven.items() if name in held}
        if (
            loss in ("auto", "mse")
            and are_targets(data, firsts[0], seen[0])
            and not are_class_rows(seen, firsts, may_be_soft=loss == "auto")
        ):
            power, factors = _target_weights(job, teacher, outputs[0])
            powers, emphasis = {outputs[0]: power} | held, factors | stressed
            return cls("mse", tuple(powers), None, 0, powers, 0.0, emphasis, on_targets=True)
        if loss == "auto" and data.label_fault:
            raise LabelError(
                f"{data.label_fault} Float targets need the shape of the model's first output, "
                f"{list(firsts[0].shape[1:])} for each sample. --loss distill does without them."
            )
        if loss != "distill" and are_binary(data, firsts[0], seen[0]):
            classes: Classes | None = binary_classes(job.graph.tensors()[outputs[0]], firsts)
        else:
            classes = _steady_classes([*firsts, real_rows(lone.expected[outputs[0]], lone)], labels)
        if loss == "auto":
            loss = "cross-entropy" if data.labelled else "distill"
        if loss == "distill" and outputs[0] in uneven:
            loss = "mse"
        loss = _resolved(loss, classes, firsts, data)
        classes = None if loss == "mse" else classes
        count = classes.last(firsts[0]).shape[-1] if classes else 0
        if classes and loss == "cross-entropy":
            data.check_labels(count)
            finest = 0.0 if classes.probabilities else TUNING.finest_logit_scale
            return cls(loss, (outputs[0], *held), classes, count, held, finest, stressed)
        squared = outputs if loss == "mse" else outputs[1:]
        powers = {name: _power(batches[name]) for name in squared}
        powers |= {outputs[0]: _LOGIT_POWER} if loss == "kl+mse" else {}
        emphasis = {name: factors for name, factors in uneven.items() if name in squared}
        return cls(loss, outputs, classes, count, powers, 0.0, emphasis)

    @property
    def labelled(self) -> bool:
        return self.loss == "cross-entropy" or self.on_targets

    @property
    def held(self) -> tuple[str, ...]:
        """The outputs that follow the float model's, while the first one learns labels."""
        return self.outputs[1:] if self.labelled else ()


@dataclass(frozen=True, kw_only=True)
class Objective(LossSpec):
    teacher: Teacher

    def batches(self, data: Dataset) -> Iterator[TrainingBatch]:
        batches = self.teacher.batches(data, self.held if self.labelled else self.outputs)
        return map(self._expecting_targets, batches) if self.on_targets else batches

    def answers(self, data: Dataset) -> Iterator[tuple[Array, Array]]:
        """The float model's first output, and the labels for it."""
        for batch in self.teacher.batches(data, self.outputs[:1]):
            labels = truth_of(batch) if self.on_targets else batch.labels
            yield real_rows(batch.expected[self.outputs[0]], batch), np.asarray(labels)

    def check_labels(self, data: Dataset, new_task: bool) -> None:
        """Refuse labels that would teach nothing, or undo what the model knows."""
        check_any_counts(data)
        if self.on_targets or (data.has_targets and self.classes and self.classes.binary):
            check_targets_vary(data)
        if self.classes and not new_task:
            check_known(self.classes, self.answers(data.take(_TALLIED)))

    def score(self, model: Session, data: Dataset) -> Score:
        total, weight, hits, decisions = 0.0, 0.0, 0, 0
        for batch in self.batches(data):
            got = model.run(batch.feed)
            total += self.measure(got, batch)
            weight += self.weight(batch)
            if self.classes:
                first, truth = real_rows(got[self.outputs[0]], batch), batch.labels
                if truth is None or not self.labelled:
                    truth = self.classes.top(real_rows(batch.expected[self.outputs[0]], batch))
                hits += int(self.classes.hits(first, truth).sum())
                decisions += int((truth != IGNORED).sum())
        if math.isnan(total):  # which would be neither better nor worse than another
            return Score(math.inf)
        loss, share = total / (weight or 1), 100 * hits / decisions if decisions else None
        if self.labelled or share is None:
            return Score(loss, share)
        return Score(loss, None, share, math.sqrt(share * (100 - share) / decisions))

    def weight(self, batch: TrainingBatch) -> float:
        """The samples that `measure` sums over, less the share of their labels that is ignored."""
        labels = truth_of(batch) if self.labelled else None
        return batch.count * (1.0 if labels is None else float(np.mean(labels != IGNORED)))

    def measure(self, got: Mapping[str, Array], batch: TrainingBatch) -> float:
        """The loss, summed over the samples."""
        terms = [self._errors(name, got[name], batch) for name in self.powers]
        if self.classes:
            terms.append(self._divergences(self.classes, got[self.outputs[0]], batch))
        return batch.count * sum(float(t.mean(dtype=np.float64)) for t in terms if t.size)

    def add_nodes(self, builder: Builder) -> tuple[list[str], str]:
        """Gives the inputs that take `targets`, and a sum that has the gradient of `measure`."""
        inputs, terms, fresh = [], [], builder.names.fresh
        if self.classes:
            scores, rank = Tensor(builder, self.outputs[0]), self.classes.rank
            if self.classes.binary:
                ones = scores.reshape(-1, 1)
                scores = concat([1 - ones if self.classes.probabilities else ones - ones, ones], 1)
            elif (axis := self.classes.axis) and axis < rank - 1:
                scores = scores.transpose(*(a for a in range(rank) if a != axis), axis)
            rows = scores.reshape(-1, self.class_count)
            if self.classes.probabilities:
                logs = rows.op("Max", rows.like(LEAST_PROBABILITY)).op("Log")
            else:
                logs = rows.op("LogSoftmax")
            inputs.append(chances := Tensor(builder, fresh("chances")))
            terms.append(-logs * chances)
        for name in self.powers:
            target, share = Tensor(builder, fresh("target")), Tensor(builder, fresh("share"))
            errors = Tensor(builder, name).reshape(-1).where(share > 0, 0) - target
            inputs += [target, share]
            terms.append(errors * errors * share)
        return [each.name for each in inputs], builder.op("Sum", *(t.sum().name for t in terms))

    def targets(self, batch: TrainingBatch) -> Iterator[Array]:
        """The classes' probabilities, and each output's values with what each error counts for.

        Rows that fill a fixed batch size repeat real samples, and share the weight with them.
        """
        if self.classes:
            rows = self._target_probabilities(self.classes, batch)
            yield rows * (batch.count / max(len(rows), 1))
        for name in self.powers:
            counted = self._counted(name, expected := batch.expected[name])
            share = self._factors(name, batch) * batch.count / max(expected.size, 1)
            yield from (np.where(counted, expected, 0).ravel(), (counted * share).ravel())

    def _expecting_targets(self, batch: TrainingBatch) -> TrainingBatch:
        """With the rows that fill a fixed batch size."""
        name, targets = self.outputs[0], np.asarray(truth_of(batch), np.float32)
        factors = self.emphasis.get(name, np.ones(0))
        shape = factors.shape if factors.size else (-1,)
        if targets.size > factors.size * batch.count > 0:  # a map, shaped like the output
            shape = targets.shape[1:]
        rows = targets.reshape(batch.count, *shape)
        padded = np.resize(rows, (batch.count + batch.padding, *rows.shape[1:]))
        return replace(batch, expected={**batch.expected, name: padded})

    def _counted(self, name: str, expected: Array) -> Array:
        """A mask's -inf is no error."""
        given = self.on_targets and name == self.outputs[0]
        return expected != IGNORED if given else np.isfinite(expected)

    def _factors(self, name: str, batch: TrainingBatch) -> Array | float:
        """Of the squared errors. Where labels are ignored, a held output counts as much less."""
        share = self.weight(batch) / batch.count if name in self.held else 1
        return self.emphasis.get(name, 1) * share / self.powers[name]

    def _target_probabilities(self, classes: Classes, batch: TrainingBatch) -> Array:
        if self.labelled and batch.labels is not None:
            padded = batch.labels.size * (batch.count + batch.padding) // batch.count
            return np.resize(batch.labels, padded)[:, None] == np.arange(self.class_count)
        rows = classes.last(batch.expected[self.outputs[0]]).reshape(-1, self.class_count)
        return rows if classes.probabilities else softmax(rows, axis=1)

    def _divergences(self, classes: Classes, output: Array, batch: TrainingBatch) -> Array:
        """Of each row, from its label or from the float model's."""
        values = real_rows(output, batch)
        if not self.labelled:
            return classes.divergence(real_rows(batch.expected[self.outputs[0]], batch), values)
        assert batch.labels is not None
        classes.hits(values, batch.labels)  # refuses labels that do not fit
        logs, labels = classes.log_probabilities(values), batch.labels.reshape(-1)
        counted = labels != IGNORED
        return np.where(counted, -logs[np.arange(labels.size), labels * counted], 0)

    def _errors(self, name: str, output: Array, batch: TrainingBatch) -> Array:
        values, expected = (real_rows(a, batch) for a in (output, batch.expected[name]))
        if values.size != expected.size and self.on_targets:
            raise LabelError(
                f"{expected.size} targets do not fit an output of shape {values.shape}. "
                "Give one for each of its values."
            )
        values = values.reshape(expected.shape) if self.on_targets else values
        with np.errstate(invalid="ignore", over="ignore"):
            errors = np.where(self._counted(name, expected), values - expected, 0)
            return np.square(errors) * self._factors(name, batch)


def _target_weights(job: Job, teacher: Teacher, output: str) -> tuple[float, dict[str, Array]]:
    """The power and emphasis under which a channel's errors count as a share of its variance."""
    count = max(min(_TARGET_LOOK, _TARGET_VALUES // max(job.samples.values, 1)), _FEWEST_TARGETS)
    batches = teacher.batches(job.seen.take(count), [output])
    answers = [(real_rows(b.expected[output], b), np.asarray(truth_of(b))) for b in batches]
    spec, head, (first, targets) = job.samples.specs[output], head_of(job.graph, output), answers[0]
    in_float = head and head.direct and not op_of(head.layer.node).convolves
    variances = target_variances(answers, spec, job.scheme.quantize_outputs or not in_float)
    power = float(variances.mean())
    alike = targets.shape == first.shape or targets.size == variances.size * len(targets)
    uneven = alike and variances.size > 1
    return power, {output: _along_channels(power / variances, spec, first)} if uneven else {}


def _steady_classes(firsts: list[Array], labels: Array | None) -> Classes | None:
    """The first batch's classes, if they are still there in all the others."""
    classes, shape = Classes.of(firsts[0], labels), firsts[0].shape
    if classes is None or classes.axis is None:
        return classes
    axis = classes.axis - len(shape)  # from the end, where a Squeeze of the batch axis leaves it
    steady = all(
        (values.ndim == len(shape) or axis == -1) and values.shape[axis:][:1] == (shape[axis],)
        for values in firsts
    )
    return classes if steady else None


def _resolved(loss: str, classes: Classes | None, firsts: list[Array], data: Dataset) -> str:
    if loss == "distill":
        return _distillation_loss(classes, firsts)
    if loss == "cross-entropy" and not data.labelled:
        found = "float targets, and no classes" if data.has_targets else "no labels"
        raise InputError(f"{data.origin} has {found}. Add them, or leave out --loss.")
    if loss != "mse" and classes is None:
        raise InputError(
            f"The loss {loss} needs an axis of classes, and the model's first output, of shape "
            f"{list(firsts[0].shape)}, has none. Use --loss distill, to learn the float outputs."
        )
    return loss


def _distillation_loss(classes: Classes | None, firsts: list[Array]) -> str:
    """Logits cannot be told from a row of measurements, which KL alone would let drift."""
    if classes is None or classes.axis is None:
        return "mse"
    batches = [classes.last(values) for values in firsts]
    if all(map(are_probabilities, batches)):
        return "kl"
    # Only one row for each sample counts as logits: token features and images have more.
    flat = all(0 < batch.size == len(batch) * batch.shape[-1] for batch in batches)
    if not (flat and are_logits(rows := np.vstack([b.reshape(len(b), -1) for b in batches]))):
        return "mse"
    return "kl" if np.allclose(logsumexp(rows, -1), 0, atol=1e-3) else "kl+mse"


def _emphasis(spec: OutputSpec, batches: list[Array]) -> Array | None:
    """Factors under which small channels count too, if some vary far less than the output does."""
    if spec.is_classes or not all(batch.size and np.isfinite(batch).all() for batch in batches):
        return None
    moments = ChannelMoments()
    for batch in batches:
        moments.add(spec.rows(batch))
    factors = _power(batches) / np.multiply(*moments.signal(spec.scores))
    uneven = factors.max() > TUNING.uneven_channels
    return _along_channels((1 + factors) / 2, spec, batches[0]) if uneven else None


def _suits(factors: Array, output: Array) -> bool:
    """Not if what looked like channels changes with the size of the batch."""
    sizes = zip(factors.shape[::-1], output.shape[::-1], strict=False)
    return all(own in (1, size) for own, size in sizes)


def _along_channels(factors: Array, spec: OutputSpec, output: Array) -> Array:
    axes = range(min(spec.axes, default=0), 0)
    return factors.reshape([output.shape[axis] if axis in spec.axes else 1 for axis in axes])


def _power(batches: list[Array]) -> float:
    finite = [values[np.isfinite(values)].astype(np.float64) for values in batches]
    total = math.fsum(float(values @ values) for values in finite)
    return total / sum(values.size for values in finite) if total else 1.0
