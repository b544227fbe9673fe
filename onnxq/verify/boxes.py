"""Reading a detector's outputs as boxes, and matching one model's boxes with another's.

No output says that it holds boxes. So each layout is taken only if the float model's values have
its shape and obey its geometry.
"""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
from scipy.special import expit, softmax

from onnxq.graph.interface import Array
from onnxq.graph.outputs import are_probabilities

Outputs = Mapping[str, Array]
# Gives [images, boxes, 6]: two corners, a score and a class. Outputs without a batch are one image.
Reader = Callable[[Outputs], Array]

LEAST_SCORE, SAME_BOX = 0.25, 0.5  # the usual thresholds, of confidence and of overlap
_MOST_CANDIDATES, _MOST_BOXES = 3000, 300
_FEWEST_ANCHORS = 16
_BACKGROUND = 0.01  # most of a trained head's scores lie under it
_SLACK = 1e-3


def box_reader(outputs: Outputs, samples: int, ragged: bool) -> Reader | None:
    """How to read this batch, and the other model's, if the outputs are boxes and scores."""
    for name, values in outputs.items():
        # One row for each sample may as well be four classes, or any four values.
        listed = values.ndim == 2 and (ragged or len(values) != samples)
        if values.dtype.kind == "f" and (listed or values.ndim == 3):
            finds = (_apart,) if values.shape[-1] == 4 else (_suppressed, _head)
            if reader := next(filter(None, (find(name, outputs) for find in finds)), None):
                return reader
    return None


def count_kept(expected: Array, got: Array) -> tuple[int, int]:
    """How many boxes the float model finds in an image, and how many of them the other finds."""
    wanted, found = _detections(expected), _detections(got)
    kept = 0
    for box in wanted:
        overlaps = _overlaps(box, found)
        if overlaps.max(initial=0) >= SAME_BOX:
            found, kept = np.delete(found, overlaps.argmax(), axis=0), kept + 1
    return len(wanted), kept


def _detections(boxes: Array) -> Array:
    """The confident boxes, after non-maximum suppression within each class."""
    boxes = boxes[(boxes[:, 4] >= LEAST_SCORE) & (boxes[:, 2:4] > boxes[:, :2]).all(1)]
    left, chosen = boxes[np.argsort(-boxes[:, 4], kind="stable")[:_MOST_CANDIDATES]], list[Array]()
    while len(left) and len(chosen) < _MOST_BOXES:
        chosen.append(left[0])
        left = left[1:][_overlaps(left[0], left[1:]) < SAME_BOX]
    return np.reshape(chosen, (-1, 6))


def _overlaps(box: Array, others: Array) -> Array:
    """Intersection over union, which is 0 for a box of another class."""
    sides = np.minimum(box[2:4], others[:, 2:4]) - np.maximum(box[:2], others[:, :2])
    shared = sides.clip(0).prod(1) * (others[:, 5] == box[5])
    areas = (box[2:4] - box[:2]).prod() + (others[:, 2:4] - others[:, :2]).prod(1)
    return np.nan_to_num(shared / (areas - shared))


def _head(name: str, outputs: Outputs) -> Reader | None:
    """YOLOv8's [N, 4 + classes, anchors], or v5's [N, anchors, 5 + classes] with objectness."""
    values = outputs[name]
    if values.ndim != 3 or max(values.shape[1:]) < _FEWEST_ANCHORS or min(values.shape[1:]) < 5:
        return None
    for axis in sorted((1, 2), key=lambda axis: values.shape[axis]):
        rows = np.moveaxis(values, axis, 2)
        # Mask coefficients or key points may follow the scores.
        inside = ((rows[..., 4:] >= 0) & (rows[..., 4:] <= 1)).all((0, 1))
        end = 4 + int(np.cumprod(inside).sum())
        boxes, scores = rows[..., :4], rows[..., 4:end]
        if end == 4 or not _are_centred(boxes) or are_probabilities(rows):
            continue
        # Boxes from 0 to 1 could be four more scores, unless they stand apart from those.
        apart = np.median(boxes, (0, 1)).min() > _BACKGROUND > np.median(scores, (0, 1)).max()
        if apart or boxes.max((0, 1)).min() > 2:
            # Only beside an objectness are the classes' scores high on the background.
            objectness = axis == 2 and end > 5 and np.median(scores[..., 1:].max(2)) > _BACKGROUND
            return partial(_read_head, name, axis, end, objectness, _are_corners(boxes))
    return None


def _read_head(
    name: str, axis: int, end: int, objectness: bool, corners: bool, outputs: Outputs
) -> Array:
    rows = np.moveaxis(outputs[name], axis, 2)
    scores = rows[..., 4:5] * rows[..., 5:end] if objectness else rows[..., 4:end]
    return _joined(rows[..., :4], corners, scores.max(-1), scores.argmax(-1))


def _suppressed(name: str, outputs: Outputs) -> Reader | None:
    """Rows of corners, score and class, or YOLOv7's of image, corners, class and score."""
    rows = outputs[name]
    layouts = {5: (0, 4, []), 6: (0, 4, [5]), 7: (1, 6, [0, 5])}
    if rows.shape[-1] not in layouts:
        return None
    start, score, numbers = layouts[rows.shape[-1]]
    labels = None if numbers else _labels_beside(outputs, rows.shape[:-1], name)
    valid = _are_corners(rows[..., start : start + 4]) and _are_scores(rows[..., score])
    if not (valid and (_are_whole(rows[..., numbers]) if numbers else labels)):
        return None

    def read(outputs: Outputs) -> Array:
        rows = outputs[name]
        # A class in another image counts as another class.
        classes = outputs[labels] if labels else rows[..., numbers] @ [2**20, 1][-len(numbers) :]
        return _joined(rows[..., start : start + 4], True, rows[..., score], classes)

    return read


def _apart(name: str, outputs: Outputs) -> Reader | None:
    """Boxes in one output and their scores in another, as DETR and most NMS exports give them."""
    boxes, named = outputs[name], "box" in name.lower()
    corners, lead = _are_corners(boxes), boxes.shape[:-1]
    if not (corners or _are_centred(boxes)) or are_probabilities(boxes):
        return None
    labels = _labels_beside(outputs, lead, name)
    for other, values in outputs.items():
        if other in (name, labels) or values.dtype.kind != "f":
            continue
        if (scores := _by_box(values, lead)) is None:
            continue
        chances, mostly_background = _chances(scores)
        if chances and (corners or named or mostly_background):
            return partial(_read_apart, name, other, labels, corners, chances)
    return None


def _read_apart(
    name: str,
    scored: str,
    labels: str | None,
    corners: bool,
    chances: Callable[[Array], Array],
    outputs: Outputs,
) -> Array:
    boxes = outputs[name]
    if (values := _by_box(outputs[scored], boxes.shape[:-1])) is None:
        return np.zeros((len(boxes), 0, 6))
    scores = chances(values)
    classes = outputs[labels] if labels else scores.argmax(-1)
    return _joined(boxes, corners, scores.max(-1), classes)


def _by_box(scores: Array, lead: tuple[int, ...]) -> Array | None:
    """As [..., boxes, classes]. NonMaxSuppression takes them the other way round."""
    forms = [scores[..., None], *([scores, scores.swapaxes(1, 2)] if scores.ndim == 3 else [])]
    return next((form for form in forms if form.shape[:-1] == lead), None)


def _chances(scores: Array) -> tuple[Callable[[Array], Array] | None, bool]:
    """What makes [..., classes] into chances, and whether most boxes then hold nothing."""
    winners = np.bincount(scores.argmax(-1).ravel(), minlength=scores.shape[-1])
    if are_probabilities(scores):  # SSD's first class is the background, or else the last is
        kept = slice(1, None) if winners[0] >= winners[-1] else slice(-1)
        return lambda values: values[..., kept], 2 * winners.max() > winners.sum()
    if _are_scores(scores):
        return np.asarray, np.median(scores.max(-1)) < LEAST_SCORE
    if np.median(scores.max(-1)) < 0:  # the logits of sigmoids, as in DETR's successors
        return expit, True
    if scores.shape[-1] == 1:
        return None, False
    return lambda values: softmax(values, -1)[..., :-1], 2 * winners[-1] > winners.sum()


def _labels_beside(outputs: Outputs, shape: tuple[int, ...], boxes: str) -> str | None:
    fitting = (n for n, v in outputs.items() if n != boxes and v.shape == shape and _are_whole(v))
    # Scores of nothing but 0 or 1 are whole numbers too.
    return next((name for name in fitting if "score" not in name.lower()), None)


def _joined(boxes: Array, corners: bool, scores: Array, classes: Array) -> Array:
    if not corners:
        centres, halves = boxes[..., :2], boxes[..., 2:] / 2
        boxes = np.concatenate([centres - halves, centres + halves], -1)
    rows = np.concatenate([boxes, scores[..., None], classes[..., None]], -1, dtype=np.float64)
    return rows if rows.ndim == 3 else rows[None]


def _are_corners(boxes: Array) -> bool:
    return bool((boxes[..., 2:] >= boxes[..., :2] - _SLACK).all())


def _are_centred(boxes: Array) -> bool:
    """A centre may lie a little outside the image, but no size is negative."""
    return bool((boxes[..., 2:] >= 0).all() and (boxes[..., :2] >= 0).mean() > 0.75)


def _are_scores(values: Array) -> bool:
    return bool(((values >= 0) & (values <= 1)).all())


def _are_whole(values: Array) -> bool:
    return values.dtype.kind in "iuf" and bool((values == np.round(values)).all())
