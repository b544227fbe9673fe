"""What a run's held-back scores say of it, and what to try next."""

import math
from collections.abc import Sequence

from onnxq.train.checkpoint import Position, Score

# The last fall is steep if it is this share both of the loss before it and of the whole fall.
_STEEP = 0.1
_FITTED_KEPT = "so the fitted model that it began with was kept."


def progress_notes(first: Score, end: Position, can_learn: bool, size_limited: bool) -> list[str]:
    """`can_learn` says whether a gradient reaches any quantized weight."""
    if not end.scores:
        return []
    if end.best is None and not can_learn:
        return [
            "Nothing could be trained: every layer has float weights, or no gradient reaches it."
        ]
    if not math.isfinite(end.scores[-1].loss):
        kept = _FITTED_KEPT if end.best is None else "so the best earlier one was kept."
        if size_limited:
            return [f"The last trained model was over --size or had diverged, {kept}"]
        return [
            "Training diverged: its last model could not run or had no finite loss, "
            f"{kept} Try a lower --lr."
        ]
    if end.best is None:
        return [_why_none_was_kept(first, end.scores)]
    before, last = (first, *end.scores)[-2:]
    fall = before.loss - last.loss
    if last == end.best_score and fall > _STEEP * max(before.loss, first.loss - last.loss):
        return [
            f"The loss was still falling at the end, from {before.loss:.4g} to {last.loss:.4g}. "
            "More --epochs may give a better model."
        ]
    return []


def _why_none_was_kept(first: Score, scores: Sequence[Score]) -> str:
    lowest = min(scores, key=lambda score: score.loss)
    if lowest.loss < first.loss and lowest.top1 is not None and first.top1 is not None:
        return (
            f"Training lowered the loss from {first.loss:.4g} to {lowest.loss:.4g}, but also top-1 "
            f"from {first.top1:.1f}% to {lowest.top1:.1f}%, {_FITTED_KEPT} Give more samples or "
            "more --epochs."
        )
    if all(score == first for score in scores):
        return (
            f"Training left the loss exactly as it was, {_FITTED_KEPT} Try a higher --lr or more "
            "--epochs."
        )
    return (
        f"Training did not improve the loss, {_FITTED_KEPT} Give more samples, or try a lower --lr."
    )
