"""Judging a trained model by its labels, above all where a device trained it, unwatched."""

from onnxq.spec.plan import Plan, is_narrow
from onnxq.verify.fidelity import Fidelity
from onnxq.verify.limits import drop_of
from onnxq.verify.output_error import AIM_DB, PartError

_RUINOUS_POINTS = 10.0  # of top-1, at 8 bits
_RUINOUS_SHARE = 0.5  # of the float model's top-1, at narrower widths
_NOTABLE_POINTS = 2.0
_REMEDY = "Train again from an earlier state, with a lower state.learning_rate or more samples."


def judge_state(
    plan: Plan, health: PartError, found: Fidelity, trained: bool = True
) -> tuple[list[str], list[str]]:
    """Notes and failures. Only labels can tell ruin from learning: both move away from float."""
    if found.top1 is None or found.float_top1 is None:
        return _distance_notes(health), []
    if ruin := ruin_of(plan, found):
        return [], [ruin, _REMEDY]
    if found.label_doubt and found.learned_labels:
        return ["The state has learned labels that the float model does not know."], []
    if found.label_doubt and trained:
        return [], [
            "Neither the float model nor the state knows these labels. Check them and the "
            "pre-processing. If they are right, train further."
        ]
    if found.label_doubt:
        return _distance_notes(health), []
    points, low, figures = _drop(found)
    if points > (_NOTABLE_POINTS if low > 0 else _RUINOUS_POINTS):
        advice = "Its narrow widths may cost that: compare with the state as it was exported."
        advice = advice if is_narrow(plan) else _REMEDY
        return [f"The model is worse than float: {figures} {advice}"], []
    return [], []


def ruin_of(plan: Plan, found: Fidelity) -> str:
    """Empty unless top-1 has surely fallen far below the float model's."""
    if found.top1 is None or found.float_top1 is None:
        return ""
    _, low, figures = _drop(found)
    ruinous = max(_RUINOUS_POINTS, _RUINOUS_SHARE * found.float_top1 if is_narrow(plan) else 0)
    return f"The model is ruined: {figures}" if low > ruinous else ""


def _drop(found: Fidelity) -> tuple[float, float, str]:
    """In points: as measured, at the least, and in words."""
    drop = drop_of(found)
    assert drop.interval is not None
    low, high = drop.interval
    figures = (
        f"top-1 is {found.top1:.1f}%, and the float model's {found.float_top1:.1f}% (95% interval "
        f"of the drop: {low:.1f} to {high:.1f} points)."
    )
    return drop.points, low, figures


def _distance_notes(health: PartError) -> list[str]:
    if health.error_db >= AIM_DB:
        return []
    return [
        f"The model is far from float: {health.part} has an SQNR of {health.sqnr_db:.1f} dB. "
        "Learning and narrow widths do that, and so does a run that diverged. Check it against "
        "your labels before you use it."
    ]
