"""The share of a detector's boxes that survive, in each layout, and in no other outputs."""

import numpy as np
import pytest
from scipy.special import softmax

import onnxq
from onnxq.verify.fidelity import fidelity_of
from onnxq.verify.limits import Limits
from onnxq.verify.metrics import Compared
from tests.support import normal, text_model

# Centre, size, score and class. The last is a weaker copy of the first, which NMS takes out.
FOUND = np.float32([
    [100, 100, 40, 40, 0.9, 0], [300, 100, 40, 80, 0.8, 1], [100, 400, 60, 40, 0.7, 2],
    [500, 500, 80, 80, 0.6, 0], [400, 300, 50, 50, 0.5, 1], [102, 100, 40, 40, 0.4, 0],
])  # fmt: skip
# Of the five, one is nudged, one moved away, one given another class, and one too faint.
CHANGED = FOUND + np.float32([
    [2, 0, 0, 0, 0, 0], [30, 0, 0, 0, 0, 0], [0, 0, 0, 0, 0, -1],
    [0, 0, 0, 0, -0.5, 0], [0] * 6, [0] * 6,
])  # fmt: skip


def dense(found, anchors=64):
    boxes = np.random.default_rng(0).uniform(20, 600, (anchors, 4))
    scores = np.full((anchors, 3), 1e-3)
    boxes[: len(found)] = found[:, :4]
    scores[np.arange(len(found)), found[:, 5].astype(int)] = found[:, 4]
    return boxes[None], scores[None]


def corners(boxes):
    return np.concatenate([boxes[..., :2] + s * boxes[..., 2:4] / 2 for s in (-1, 1)], -1)


def v5(found):
    boxes, scores = dense(found)
    objectness = scores.max(2, keepdims=True)
    return {"y": np.concatenate([boxes, objectness, scores / objectness], 2)}


def detr(found):
    boxes, scores = dense(found)
    chances = np.concatenate([scores, 1 - scores.sum(2, keepdims=True)], 2)
    return {"a": np.log(chances) + 3, "b": boxes / 640}


def kept_by_nms(found):
    return found[:5][found[:5, 4] > 0.25]


def torchvision(found):
    found = kept_by_nms(found)
    return {"a": corners(found), "b": found[:, 5].astype(int), "c": found[:, 4]}


LAYOUTS = {
    "v8": lambda f: {"y": np.concatenate(dense(f), 2).swapaxes(1, 2)},
    "v8 from 0 to 1": lambda f: {"y": np.concatenate([dense(f)[0] / 640, dense(f)[1]], 2)},
    "v8 with masks": lambda f: {
        "y": np.concatenate([*dense(f), normal(1, 64, 8)], 2).swapaxes(1, 2)
    },
    "v5": v5,
    "detr": detr,
    "sigmoid detr": lambda f: {
        "a": np.log(dense(f)[1] / (1 - dense(f)[1])),
        "b": dense(f)[0] / 640,
    },
    "before nms": lambda f: {"a": corners(dense(f)[0]), "b": dense(f)[1].swapaxes(1, 2)},
    "rows": lambda f: {"y": np.c_[corners(kept_by_nms(f)), kept_by_nms(f)[:, 4:]][None]},
    "v7 rows": lambda f: {"y": np.c_[0 * f[:, 0], corners(f), f[:, 5], f[:, 4]]},
    "torchvision": torchvision,
}


def boxes_kept(expected, got, **facts):
    return fidelity_of([Compared(1, expected, got, **{"images": True} | facts)], {}).boxes_kept


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_two_of_five_boxes_survive(layout):
    assert boxes_kept(layout(FOUND), layout(FOUND)) == 100
    assert boxes_kept(layout(FOUND), layout(CHANGED)) == 40
    assert boxes_kept(layout(FOUND), layout(FOUND), images=False) is None


def test_a_model_that_finds_nothing_keeps_nothing():
    assert boxes_kept(torchvision(FOUND), torchvision(FOUND[:0]), ragged=True) == 0


def chances(*shape):
    return 1 / (1 + np.exp(normal(*shape)))


@pytest.mark.parametrize(
    "outputs",
    [
        {"y": normal(1, 84, 100)},
        {"y": chances(1, 100, 12)},
        {"y": softmax(normal(1, 40, 600, std=5), 2)},
        {"y": np.abs(normal(1, 49, 6)) * 50},
        {"y": chances(1, 17, 3)},
        {"y": chances(1, 6, 16, 16)},
        {"a": chances(1, 4), "b": chances(1)},
        {"a": softmax(normal(1, 50, 4), 2), "b": chances(1, 50)},
        {"a": chances(1, 50, 4), "b": normal(1, 50, 10)},
        {"offsets": normal(1, 50, 4), "scores": softmax(normal(1, 50, 3), 2)},
    ],
)
def test_other_outputs_are_not_taken_for_boxes(outputs):
    assert boxes_kept(outputs, outputs) is None


def test_limits_and_baselines_hold_a_detector_to_its_boxes(tmp_path):
    def detector(noise):
        return text_model(
            """g (float[N, 3, 8, 8] x) => (float[N, 7, 64] y) {
                c = Conv(x, w)  s = Sigmoid(c)  m = Mul(s, units)  y = Reshape(m, shape) }""",
            w=normal(7, 3, 1, 1) + normal(7, 3, 1, 1, seed=1, std=noise),
            units=np.reshape([640.0, 640, 90, 90, 1, 1, 1], (7, 1, 1)),
            shape=[0, 7, 64],
        )

    x, baseline = normal(8, 3, 8, 8), tmp_path / "baseline.json"
    same = onnxq.check(
        detector(0), detector(0), x, max_drop=1, baseline=baseline, update_baseline=True
    )
    assert same.passed
    assert same.entries()["boxes_kept"] == 100
    worse = onnxq.check(
        detector(0), detector(0.1), x, max_drop=1, min_agreement=99, baseline=baseline
    )
    assert sum("oxes kept" in failure for failure in worse.failures) == 3
    small = onnxq.quantize(detector(0), x, max_drop=20, eval=normal(8, 3, 8, 8, seed=1))
    assert small.budget.drop.measure == "boxes kept"


@pytest.mark.parametrize("limits", [Limits(max_drop=1), Limits(min_agreement=99)])
def test_a_limit_says_that_the_float_model_finds_nothing(limits):
    faint = torchvision(FOUND * np.float32([1, 1, 1, 1, 0.1, 1]))
    found = fidelity_of([Compared(1, faint, faint, images=True, ragged=True)], {})
    with pytest.raises(onnxq.InputError, match="finds no box"):
        limits.missed_by(found)
