"""Whether labels can be trained on, and whether a model already knows them."""

from collections.abc import Iterator

from onnxq.data import Dataset
from onnxq.data.labels import IGNORED, LabelTally
from onnxq.errors import InputError, LabelError
from onnxq.fit.samples import choose_batch_size
from onnxq.graph.builder import Builder, value_info
from onnxq.graph.interface import Array
from onnxq.pipeline import Job
from onnxq.runtime.session import Session
from onnxq.train.objective import Objective
from onnxq.verify.classes import Classes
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
        _add(
            tally,
            objective.classes,
            real_rows(lesson.expected[name], lesson.batch),
            lesson.batch.labels,
        )
    if fault := tally.fault():
        raise LabelError(f"{fault} If the model is to learn other classes, give --new-task.")


def refuse_ignored(data: Dataset) -> None:
    if any((labels == IGNORED).any() for labels in _labels(data)):
        raise InputError(
            f"{data.origin} marks labels to ignore with {IGNORED}, and the integer step counts "
            "every one. Give each position its class, or use finetune without --integer."
        )


def knows_labels(model: Builder, job: Job, data: Dataset) -> bool:
    """Also where there are none, or none that its first output can be judged by."""
    if not data.labelled:
        return True
    tally, name = LabelTally(), job.graph.outputs[0].name
    session = Session(model.finish([value_info(tensor) for tensor in job.graph.inputs], [name]))
    data = data.shuffled(0).take(_TALLIED)
    for batch in data.batches(choose_batch_size(job.graph, job.shapes, data)):
        output = real_rows(session.run(batch.feed)[name], batch)
        classes = Classes.of(output, batch.labels)
        if classes and batch.labels is not None:
            _add(tally, classes, output, batch.labels)
    return not tally.fault()


def _add(tally: LabelTally, classes: Classes, output: Array, labels: Array) -> None:
    if (top := classes.top(output)).size == labels.size:  # another check names a misfit
        tally.add(top, labels)


def _labels(data: Dataset) -> Iterator[Array]:
    return (part.labels for part in data.parts if part.labels is not None)
