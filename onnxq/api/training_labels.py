"""Whether labels can be trained on."""

from collections.abc import Iterator

from onnxq.data import Dataset
from onnxq.data.labels import IGNORED, LabelTally
from onnxq.errors import InputError, LabelError
from onnxq.graph.interface import Array
from onnxq.train.objective import Objective
from onnxq.verify.fidelity import real_rows

_TALLIED = 4096  # samples: a few for each of a thousand classes


def check_task(objective: Objective, data: Dataset, piece: int, new_task: bool) -> None:
    """Refuse labels that would teach nothing, or undo what the model knows."""
    if all((labels == IGNORED).all() for labels in _labels(data)):
        raise LabelError(
            f"Every label in {data.origin} is {IGNORED}, which marks one to ignore. Give real "
            "labels, or use --loss kl or mse."
        )
    if new_task:
        return
    tally, name = LabelTally(), objective.outputs[0]
    for lesson in objective.teacher.lessons(data.take(_TALLIED), piece, (name,)):
        assert objective.classes and lesson.batch.labels is not None
        scores = real_rows(lesson.expected[name], lesson.batch)
        if (top := objective.classes.top(scores)).size == lesson.batch.labels.size:
            tally.add(top, lesson.batch.labels)  # the loss names labels that do not fit
    if fault := tally.fault():
        raise LabelError(f"{fault} If the model is to learn other classes, give --new-task.")


def refuse_ignored(data: Dataset) -> None:
    if any((labels == IGNORED).any() for labels in _labels(data)):
        raise InputError(
            f"{data.origin} marks labels to ignore with {IGNORED}, and the integer step counts "
            "every one. Give each position its class, or use finetune without --integer."
        )


def _labels(data: Dataset) -> Iterator[Array]:
    return (part.labels for part in data.parts if part.labels is not None)
