"""The loop that every trainer runs in: epochs, the schedule, held-back checks and checkpoints."""

import itertools
import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Protocol

from onnxq.data import Dataset
from onnxq.data.dataset import generator
from onnxq.progress import announce
from onnxq.train.checkpoint import Checkpoint, PhaseProgress, State, Validator
from onnxq.train.objective import Objective, TrainingBatch

_WARM_UP = 0.05  # of the steps
_SECONDS_BETWEEN_SAVES = 10.0
_MOST_CHECKS = 10


class Trainer(Protocol):
    """All that changes from step to step is in the state, whose shapes and types stay the same."""

    @property
    def piece(self) -> int:
        """The most samples in one batch."""

    def start(self) -> State: ...

    def step(
        self, state: State, batches: Iterable[TrainingBatch], lr_factor: float
    ) -> tuple[State, float]:
        """Learn from one batch, at `lr_factor` times the full learning rate. Returns its mean loss.

        A batch is several batches where its samples cannot run together. `state` stays as it is.
        """


@dataclass(frozen=True)
class TrainingRun:
    data: Dataset
    objective: Objective
    batch_size: int
    seed: int
    checkpoint: Checkpoint

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.data) / self.batch_size)

    def batches(self, first: int) -> Iterator[Dataset]:
        """From the run's step `first` on. Phases share the epochs, so no sample is seen more."""
        begun, skipped = divmod(first, self.steps_per_epoch)
        for epoch in itertools.count(begun):
            seed = int(generator(self.seed, f"Training {epoch}").integers(2**62))
            data = self.data.shuffled(seed)
            for start in range(skipped * self.batch_size, len(data), self.batch_size):
                yield replace(data, order=data.order[start : start + self.batch_size])
            skipped = 0


def lr_factor_at(step: int, steps: int, earlier: int = 0, later: int = 0) -> float:
    """Half a cosine down towards zero over all phases, and a short rise at the start of each."""
    total = earlier + steps + later
    rise = min(1.0, (step + 1) / (_WARM_UP * total))
    return rise * (1 + math.cos(math.pi * (earlier + step) / total)) / 2


def train(
    trainer: Trainer,
    course: TrainingRun,
    steps: int,
    phase: str,
    watch: Validator | None = None,
    earlier: int = 0,
    later: int = 0,
) -> PhaseProgress:
    """Take `steps` steps, or those that the checkpoint lacks. `phase` names them to the user.

    `earlier` and `later` count the steps of other phases, which share the schedule and the data.
    """
    start, per_epoch = trainer.start(), course.steps_per_epoch
    at = course.checkpoint.position(phase, start, steps, watch) or PhaseProgress(0, start)
    between_checks = per_epoch * math.ceil(steps / per_epoch / _MOST_CHECKS)
    saved, batches = time.monotonic(), course.batches(earlier + at.step)
    while at.step < steps:
        epoch, index = divmod(at.step, per_epoch)
        pieces = course.objective.batches(next(batches), trainer.piece)
        state, loss = trainer.step(at.state, pieces, lr_factor_at(at.step, steps, earlier, later))
        mean = at.losses[epoch] + (loss - at.losses[epoch]) / (index + 1) if index else loss
        at = replace(at, step=at.step + 1, state=state, losses=(*at.losses[:epoch], mean))
        due = at.step == steps or at.step % between_checks == 0
        if watch and due:
            at = watch.judged(at)
        if due or time.monotonic() > saved + _SECONDS_BETWEEN_SAVES:
            course.checkpoint.save(phase, at)
            saved = time.monotonic()
        held = f", held-back {at.scores[-1].loss:.4g}" if at.scores else ""
        announce(f"{phase}, epoch {epoch + 1}: loss {mean:.4g}{held}", at.step, steps)
    return at
