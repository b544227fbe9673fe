import pytest

from onnxq.spec.plan import LayerPlan
from onnxq.train.verdict import judge_state
from onnxq.verify.fidelity import Fidelity
from onnxq.verify.output_error import PartError
from tests.verify.figures import with_top1

FAR, NEAR = PartError("the output 'y'", 2.0, 2.0), PartError("the output 'y'", 1e-4, 1e-4)


@pytest.mark.parametrize(
    ("bits", "samples", "top1", "verdict"),
    [
        (8, 1000, 50, "refused"),
        (8, 1000, 85, "noted"),
        (8, 10, 70, "noted"),  # too few to be sure
        (8, 1000, 89, "silent"),
        (8, 1000, 99, "silent"),
        (3, 1000, 60, "noted"),
        (3, 1000, 20, "refused"),
    ],
)
def test_labels_decide_however_far_the_outputs_moved(bits, samples, top1, verdict):
    found = with_top1(90, top1, samples)
    notes, failures = judge_state({"layer": LayerPlan(bits, 8)}, FAR, found)
    assert (bool(notes), bool(failures)) == (verdict == "noted", verdict == "refused")


def test_without_labels_a_distance_is_only_noted():
    plan, found = {"layer": LayerPlan(8, 8)}, Fidelity(100, ())
    (note,), failures = judge_state(plan, FAR, found)
    assert "far from float" in note and not failures
    assert judge_state(plan, NEAR, found) == ([], [])
