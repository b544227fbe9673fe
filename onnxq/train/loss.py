"""The objective as nodes of the training graph, so that one run gives outputs and gradients."""

from dataclasses import dataclass

import numpy as np
import onnx
from scipy.special import softmax

from onnxq.gradient import Value
from onnxq.graph.builder import Builder, tensor_info
from onnxq.graph.interface import Array
from onnxq.graph.output_kinds import LEAST_PROBABILITY
from onnxq.train.objective import Lesson, Objective


@dataclass(frozen=True)
class LossNodes:
    """`total` has the gradient of `Objective.measure`.

    Rows that fill a fixed batch size repeat real samples, and share the weight with them.
    """

    objective: Objective
    total: str
    chances: str | None  # the input that holds what the classes' probabilities should be
    targets: dict[str, str]  # by output: the input that holds what its values should be
    shares: dict[str, str]  # and the one that holds what each squared error counts for

    @classmethod
    def write(cls, builder: Builder, objective: Objective) -> "LossNodes":
        chances = builder.names.fresh("chances") if objective.classes else None
        targets = {name: builder.names.fresh("target") for name in objective.powers}
        shares = {name: builder.names.fresh("share") for name in objective.powers}
        terms = []
        if chances:
            scores = Value(builder, objective.outputs[0])
            terms.append(-_log_probabilities(scores, objective) * Value(builder, chances))
        for name in objective.powers:
            output, target, share = (Value(builder, n) for n in (name, targets[name], shares[name]))
            errors = (share > 0).op("Where", output, 0) - target
            terms.append(errors * errors * share)
        sums = [term.op("ReduceSum", keepdims=0).name for term in terms]
        return cls(objective, builder.op("Sum", *sums), chances, targets, shares)

    @property
    def inputs(self) -> list[onnx.ValueInfoProto]:
        names = [self.chances, *self.targets.values(), *self.shares.values()]
        return [tensor_info(name, np.float32) for name in names if name]

    def feed(self, lesson: Lesson) -> dict[str, Array]:
        feed, count = {}, lesson.batch.count
        if self.chances:
            rows = _target_probabilities(self.objective, lesson)
            feed[self.chances] = rows * (count / max(len(rows), 1))
        for name, power in self.objective.powers.items():
            expected = lesson.expected[name]
            finite = np.isfinite(expected)
            feed[self.targets[name]] = np.where(finite, expected, 0)
            share = self.objective.emphasis.get(name, 1) * count / max(expected.size, 1) / power
            feed[self.shares[name]] = finite * share
        return {name: np.asarray(values, np.float32) for name, values in feed.items()}


def _log_probabilities(output: Value, objective: Objective) -> Value:
    """[rows, classes]."""
    assert objective.classes is not None and objective.classes.axis is not None
    axis = objective.classes.axis
    if axis < (rank := len(objective.shape)) - 1:
        output = output.transpose([*(a for a in range(rank) if a != axis), axis])
    rows = output.reshape([-1, objective.shape[axis]])
    if objective.classes.probabilities:
        return rows.op("Max", LEAST_PROBABILITY).op("Log")
    return rows.op("LogSoftmax")


def _target_probabilities(objective: Objective, lesson: Lesson) -> Array:
    assert objective.classes is not None and objective.classes.axis is not None
    axis, batch = objective.classes.axis, lesson.batch
    if objective.labelled:
        assert batch.labels is not None
        labels = np.resize(
            batch.labels, batch.labels.size * (batch.count + batch.padding) // batch.count
        )
        return labels[:, None] == np.arange(objective.shape[axis])
    rows = objective.classes.last(lesson.expected[objective.outputs[0]])
    rows = rows.reshape(-1, objective.shape[axis])
    return rows if objective.classes.probabilities else softmax(rows, axis=1)
