"""The result of `finetune` and `search`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar, cast

from onnxq.commands.migration import migration_notes
from onnxq.commands.state_verdict import ruin_of
from onnxq.fit import FittedModel
from onnxq.job import Job
from onnxq.pipeline import deliver
from onnxq.plan.judge import Attempt, select
from onnxq.plan.outcome import Outcome
from onnxq.report.training import Trained
from onnxq.spec.plan import Choices
from onnxq.train.checkpoint import PhaseProgress, Score
from onnxq.train.loop import TrainingRun
from onnxq.train.stored import StoredModel
from onnxq.verify.fidelity import Fidelity

# The last fall is steep if it is this share both of the loss before it and of the whole fall.
_STEEP = 0.1
_FITTED_KEPT = "so the fitted model that it began with was kept."


def progress_notes(
    first: Score, end: PhaseProgress, can_learn: bool, size_limited: bool
) -> list[str]:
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


Result = TypeVar("Result", bound=Trained)


@dataclass(frozen=True)
class Ending:
    """What a run came to. A finished checkpoint holds it, and needs no trainer to make it again."""

    model: StoredModel
    choices: Choices
    notes: Sequence[str] = ()
    can_learn: bool = True
    budget: Outcome | None = None


def deliver_trained(
    kind: Callable[..., Result],
    job: Job,
    course: TrainingRun,
    start: FittedModel,
    first: Score,
    phases: Sequence[PhaseProgress],
    end: Callable[[], Ending],
) -> Result:
    """If the kept model is ruined, the fitted `start` shows where the error comes from."""
    checkpoint, last = course.checkpoint, phases[-1]
    ending, score = checkpoint.kept("ending", Ending, end), last.best_score or first
    checkpoint.flush()
    quantization, choices, budget = ending.model, ending.choices, ending.budget
    size_limited = budget is not None and budget.kind == "size"
    notes = [
        *([f"Resumed from {checkpoint.path}."] if checkpoint.resumed else []),
        *migration_notes(checkpoint, score),
        *ending.notes,
        *progress_notes(first, last, ending.can_learn, size_limited),
    ]
    parts = job.output_check.parts(quantization)
    selection = select(job, Attempt(choices, start, parts), budget)

    def judge(found: Fidelity) -> tuple[list[str], list[str]]:
        ruin = ruin_of(choices.plan, found)
        return [], [ruin, "Give more bits, more --epochs or more samples."] if ruin else []

    if course.objective.labelled:  # then moving away from the float model is the aim
        selection = replace(selection, failures=[], judge_file=judge)
    loss_epochs, score_epochs = _timeline(phases, course.steps_per_epoch)
    trained = partial(
        kind,
        loss=course.objective.loss,
        training_samples=len(course.data),
        steps=sum(phase.step for phase in phases),
        epoch_losses=tuple(loss for phase in phases for loss in phase.losses),
        scores=last.scores,
        first_score=first,
        score=score,
        loss_epochs=loss_epochs,
        score_epochs=score_epochs,
    )
    selection = replace(selection, model=quantization, notes=notes, result_type=trained)
    return cast(Result, deliver(job, selection))


def _timeline(
    phases: Sequence[PhaseProgress], per_epoch: int
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The epochs done at each mean loss, and at each check. A phase may end within an epoch."""
    losses: list[float] = []
    checks: list[float] = []
    done = 0.0
    for phase in phases:
        length = phase.step / per_epoch
        losses += [done + min(n + 1, length) for n in range(len(phase.losses))]
        checks = [done + step / per_epoch for step in phase.checks]
        done += length
    return tuple(losses), tuple(checks)
