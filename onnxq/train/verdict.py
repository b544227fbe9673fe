"""What a run came to, and what to tell the user of it and of a model trained on labels."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from onnxq.fit import FittedModel
from onnxq.plan.budget import Outcome
from onnxq.plan.judge import Attempt, Selection, select
from onnxq.spec.plan import Choices, Plan, is_narrow
from onnxq.train.checkpoint import PhaseProgress, Score
from onnxq.train.loop import StepMemory, TrainingRun
from onnxq.train.migration import migration_notes
from onnxq.train.stored import StoredModel
from onnxq.verify.fidelity import Fidelity
from onnxq.verify.limits import drop_of
from onnxq.verify.output_error import AIM_DB, PartError

WidthsByLayer = Mapping[str, Mapping[str, float]]  # and then by weight_bits and input_bits

# The last fall is steep if it is this share both of the loss before it and of the whole fall.
_STEEP = 0.1
_COLLAPSED_POINTS = 10.0  # of top-1, at 8 bits
_COLLAPSED_SHARE = 0.5  # of the float model's top-1, at fewer bits
_NOTABLE_POINTS = 2.0
_FITTED_KEPT = "so the fitted model that it began with was kept."
_REMEDY = "Train again from an earlier state, with a lower state.learning_rate or more samples."


@dataclass(frozen=True)
class Ending:
    """A finished checkpoint holds it, and needs no trainer to make it again."""

    model: StoredModel
    choices: Choices
    lr: float
    blocked: Mapping[str, str]  # the layers that no gradient reached, each with the op in the way
    budget: Outcome | None = None
    search_lost: bool = False  # the starting bit widths scored better than the searched ones
    fractional_widths: WidthsByLayer | None = None
    step_memory: StepMemory | None = None


@dataclass(frozen=True, kw_only=True)
class TrainingHistory:
    loss: str
    on_labels: bool  # and not on the float model's outputs
    training_samples: int
    steps: int
    lr: float  # given or measured
    step_memory: StepMemory | None  # None where no step was built
    epoch_losses: tuple[float, ...]  # on the training samples
    scores: tuple[Score, ...]  # of each check on the held-out samples
    first_score: Score  # of the model that training began with
    score: Score  # of the model that was kept
    loss_epochs: tuple[float, ...]  # how far the run was at each of `epoch_losses`
    score_epochs: tuple[float, ...]  # and at each of `scores`
    fractional_widths: WidthsByLayer | None  # of a search, before they were rounded
    fractional_output: Path | None


@dataclass(frozen=True, kw_only=True)
class TrainedSelection(Selection):
    history: TrainingHistory
    export: Callable[[], list[str]] = list  # writes an accepted model's other files; gives notes


def conclude(
    run: TrainingRun, fitted: FittedModel, first: Score, phases: list[PhaseProgress], ending: Ending
) -> TrainedSelection:
    """If the best model has collapsed, the fitted one shows where the error comes from."""
    run.checkpoint.flush()
    history = _history(run, first, phases, ending)
    parts = run.job.output_check.parts(ending.model)
    selection = select(run.job, Attempt(ending.choices, fitted, parts), ending.budget)

    far_from_float = list(selection.failures)

    def judge(found: Fidelity) -> tuple[list[str], list[str]]:
        if run.objective.on_targets:
            return [], far_from_float if _nears_targets(found) is False else []
        collapse = _collapse(ending.choices.plan, found)
        return [], [collapse, "Give more bits, more --epochs or more samples."] if collapse else []

    if run.objective.labelled:  # then the model is meant to move away from the float one
        selection = replace(selection, failures=[], judge_file=judge)
    notes = [f"Resumed from {run.checkpoint.path}."] if run.checkpoint.resumed else []
    notes += run.job.seen.unused(run.objective.labelled)
    notes += migration_notes(run.checkpoint, history.score) + _notes(run, ending, first, phases[-1])
    selection = replace(selection, model=ending.model, notes=notes)
    return TrainedSelection(**vars(selection), history=history)


def _history(
    run: TrainingRun, first: Score, phases: list[PhaseProgress], ending: Ending
) -> TrainingHistory:
    last, per_epoch, steps, loss_epochs = phases[-1], run.steps_per_epoch, 0, list[float]()
    for phase in phases:  # which may end within an epoch
        ends = (min((epoch + 1) * per_epoch, phase.step) for epoch in range(len(phase.losses)))
        loss_epochs += [(steps + end) / per_epoch for end in ends]
        steps += phase.step
    return TrainingHistory(
        loss=run.objective.loss,
        on_labels=run.objective.labelled,
        training_samples=len(run.data),
        steps=steps,
        lr=ending.lr,
        step_memory=ending.step_memory,
        epoch_losses=tuple(loss for phase in phases for loss in phase.losses),
        scores=last.scores,
        first_score=first,
        score=last.best_score or first,
        loss_epochs=tuple(loss_epochs),
        score_epochs=tuple((steps - last.step + step) / per_epoch for step in last.checks),
        fractional_widths=ending.fractional_widths,
        fractional_output=getattr(run.options, "save_fractional", None),
    )


def _notes(run: TrainingRun, ending: Ending, first: Score, end: PhaseProgress) -> list[str]:
    notes, blocked = [], ending.blocked
    layers = sum(map(run.trains.bias, ending.model.encodings.layers))
    if blocked:
        notes.append(
            f"{len(blocked)} of {layers} layers keep their fitted weights, since no gradient "
            f"passes {', '.join(sorted(set(blocked.values())))}."
        )
    if ending.search_lost:
        notes.append("The starting widths scored better than the searched ones, and were kept.")
    size_limited = ending.budget is not None and ending.budget.kind == "size"
    advice = end.scores and progress_note(first, end, layers > len(blocked), size_limited)
    return [*notes, advice] if advice else notes


def progress_note(first: Score, end: PhaseProgress, can_learn: bool, size_limited: bool) -> str:
    """Empty if all went well. `can_learn` says whether a gradient reaches any quantized weight."""
    if end.best is None and not can_learn:
        return "Nothing could be trained: every layer has float weights, or no gradient reaches it."
    if not math.isfinite(end.scores[-1].loss):
        kept = _FITTED_KEPT if end.best is None else "so the best earlier one was kept."
        if size_limited:
            return f"The last trained model was over --size or had diverged, {kept}"
        return (
            "Training diverged: its last model could not run or had no finite loss, "
            f"{kept} Try a lower --lr."
        )
    if end.best is None:
        return _why_none_was_kept(first, end.scores)
    before, last = (first, *end.scores)[-2:]
    fall = before.loss - last.loss
    if (
        end.step
        and last == end.best_score
        and fall > _STEEP * max(before.loss, first.loss - last.loss)
    ):
        return (
            f"The loss was still falling at the end, from {before.loss:.4g} to {last.loss:.4g}. "
            "More --epochs may give a better model."
        )
    return ""


def _why_none_was_kept(first: Score, scores: Sequence[Score]) -> str:
    lowest = min(scores, key=lambda score: score.loss)
    if lowest.loss < first.loss:
        name, figure = ("agreement", "agreement") if first.top1 is None else ("top-1", "top1")
        before, after = getattr(first, figure), getattr(lowest, figure)
        return (
            f"Training lowered the loss from {first.loss:.4g} to {lowest.loss:.4g}, but also "
            f"{name} from {before:.1f}% to {after:.1f}%, {_FITTED_KEPT} Give more samples or more "
            "--epochs."
        )
    if all(score == first for score in scores):
        return (
            f"Training left the loss exactly as it was, {_FITTED_KEPT} Try a higher --lr or more "
            "--epochs."
        )
    return (
        f"Training did not improve the loss, {_FITTED_KEPT} Give more samples, or try a lower --lr."
    )


def judge_state(
    plan: Plan, weakest: PartError, found: Fidelity, trained: bool = True
) -> tuple[list[str], list[str]]:
    """For a model that a device trained. Only labels can tell a collapse from learning."""
    if found.top1 is None or found.float_top1 is None:
        return [] if _nears_targets(found) else _distance_notes(weakest), []
    if collapse := _collapse(plan, found):
        return [], [collapse, _REMEDY]
    if found.label_doubt and found.learned_labels:
        return ["The state has learned labels that the float model does not know."], []
    if found.label_doubt and trained:
        return [], [
            "Neither the float model nor the state knows these labels. Check them and the "
            "pre-processing. If they are right, train further."
        ]
    if found.label_doubt:
        return _distance_notes(weakest), []
    points, low, figures = _drop(found)
    if points > (_NOTABLE_POINTS if low > 0 else _COLLAPSED_POINTS):
        advice = "Its narrow widths may cost that: compare with the state as it was exported."
        advice = advice if is_narrow(plan) else _REMEDY
        return [f"The model is worse than float: {figures} {advice}"], []
    return [], []


def _nears_targets(found: Fidelity) -> bool | None:
    """Whether a regressor errs no more than the float model. None where that was not measured."""
    return (
        None if found.rmse is None or found.float_rmse is None else found.rmse <= found.float_rmse
    )


def _collapse(plan: Plan, found: Fidelity) -> str:
    """Empty unless top-1 has surely fallen far below the float model's."""
    if found.top1 is None or found.float_top1 is None:
        return ""
    _, low, figures = _drop(found)
    limit = max(_COLLAPSED_POINTS, _COLLAPSED_SHARE * found.float_top1 if is_narrow(plan) else 0)
    return f"The accuracy has collapsed: {figures}" if low > limit else ""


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


def _distance_notes(weakest: PartError) -> list[str]:
    if weakest.error_db >= AIM_DB:
        return []
    return [
        f"The model is far from float: {weakest.part} has an SQNR of {weakest.sqnr_db:.1f} dB. "
        "Learning and narrow widths do that, and so does a run that diverged. Check it against "
        "your labels before you use it."
    ]
