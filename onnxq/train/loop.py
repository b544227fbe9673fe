"""The loop that every trainer runs in: epochs, the schedule, validation and checkpoints."""

import itertools
import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Protocol

from onnxq.data import Dataset
from onnxq.data.dataset import generator
from onnxq.job import Job
from onnxq.options.commands import TrainingOptions
from onnxq.progress import announce
from onnxq.train import TUNING
from onnxq.train.checkpoint import Checkpoint, PhaseProgress, State, Validator
from onnxq.train.objective import Objective, TrainingBatch

_SECONDS_BETWEEN_SAVES = 10.0


class Trainer(Protocol):
    """All that changes from step to step is in the state, whose shapes and types stay the same."""

    def start(self) -> State: ...

    def step(
        self, state: State, batches: Iterable[TrainingBatch], lr_factor: float
    ) -> tuple[State, float]:
        """The next state, and the mean loss. `state` stays as it is.

        Samples that cannot run together come as several batches, whose gradients add up.
        """


@dataclass(frozen=True)
class TrainingRun:
    """What stays the same through all phases of a run."""

    job: Job
    options: TrainingOptions
    data: Dataset
    objective: Objective
    batch_size: int
    checkpoint: Checkpoint

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.data) / self.batch_size)

    def samples_by_step(self, first: int) -> Iterator[Dataset]:
        """From the run's step `first` on. Phases share the epochs, so no sample is seen more."""
        begun, skipped = divmod(first, self.steps_per_epoch)
        for epoch in itertools.count(begun):
            seed = int(generator(self.options.seed, f"Training {epoch}").integers(2**62))
            data = self.data.shuffled(seed)
            for start in range(skipped * self.batch_size, len(data), self.batch_size):
                yield replace(data, order=data.order[start : start + self.batch_size])
            skipped = 0


def lr_factor_at(step: int, steps: int, earlier: int = 0, later: int = 0) -> float:
    """Half a cosine down towards zero over all phases, and a warm-up at the start of each."""
    total = earlier + steps + later
    rise = min(1.0, (step + 1) / (TUNING.warm_up * total))
    return rise * (1 + math.cos(math.pi * (earlier + step) / total)) / 2


def run_phase(
    trainer: Trainer,
    run: TrainingRun,
    steps: int,
    phase: str,
    validator: Validator | None = None,
    earlier: int = 0,
    later: int = 0,
) -> PhaseProgress:
    """Take `steps` steps, or those that the checkpoint lacks. `phase` names them to the user.

    `earlier` and `later` count the steps of other phases, which share the schedule and the data.
    """
    start, per_epoch = trainer.start(), run.steps_per_epoch
    at = run.checkpoint.progress(phase, start, steps, validator) or PhaseProgress(0, start)
    between_validations = per_epoch * math.ceil(steps / per_epoch / TUNING.most_validations)
    saved, samples = time.monotonic(), run.samples_by_step(earlier + at.step)
    while at.step < steps:
        epoch, index = divmod(at.step, per_epoch)
        batches = run.objective.batches(next(samples))
        state, loss = trainer.step(at.state, batches, lr_factor_at(at.step, steps, earlier, later))
        mean = at.losses[epoch] + (loss - at.losses[epoch]) / (index + 1) if index else loss
        at = replace(at, step=at.step + 1, state=state, losses=(*at.losses[:epoch], mean))
        due = at.step == steps or at.step % between_validations == 0
        if validator and due:
            at = validator.validated(at)
        if due or time.monotonic() > saved + _SECONDS_BETWEEN_SAVES:
            run.checkpoint.save(phase, at)
            saved = time.monotonic()
        held_out = f", held-out {at.scores[-1].loss:.4g}" if at.scores else ""
        announce(f"{phase}, epoch {epoch + 1}: loss {mean:.4g}{held_out}", at.step, steps)
    return at
