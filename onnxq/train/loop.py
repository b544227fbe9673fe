"""A training run, and the loop that every trainer runs in: epochs, schedule and validation."""

import itertools
import math
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import numpy as np

from onnxq.backends.onnx.writer import emit
from onnxq.data import Dataset
from onnxq.data.dataset import generator
from onnxq.data.parts import arrays_in
from onnxq.job import Job
from onnxq.options.commands import SearchOptions, TrainingOptions
from onnxq.progress import announce
from onnxq.runtime.session import RuntimeFailure, Session, peak_bytes
from onnxq.spec.model import QuantizedModel
from onnxq.spec.plan import is_narrow
from onnxq.train import TUNING
from onnxq.train.augment import Views, are_photographs
from onnxq.train.checkpoint import LAST_PHASE, Checkpoint, PhaseProgress, Score, State, Validator
from onnxq.train.objective import LossSpec, Objective, Teacher, TrainingBatch
from onnxq.train.trainable import Trainable

Phases = Mapping[str, int]  # the steps of each, in order, by the name that the user sees

# A resumed run keeps its method. Method 1 had plain Adam for all layers. Up to method 2, the
# samples were split otherwise, and a search kept no curvature.
METHOD = 3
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
    objective: Objective
    batch_size: int
    checkpoint: Checkpoint
    trains: Trainable
    method: int = METHOD

    @property
    def data(self) -> Dataset:
        return self.job.seen

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.data) / self.batch_size)

    @cached_property
    def augments(self) -> bool:
        """Never with labels, which a crop or a mirror image may not have."""
        few = len(self.data) < TUNING.enough_images and not self.objective.labelled
        return few and are_photographs(self.job.example)

    @property
    def takes_long_steps(self) -> bool:
        """Without labels the weights are nearly right, and an integer step has its own update."""
        integer = self.job.trains_in_integers
        checked = self.job.held_out is not None  # or nothing would catch a step too long
        return self.method >= 2 and self.objective.labelled and checked and not integer

    @property
    def relies_on_refit(self) -> bool:
        """Whether a search leaves the rounding to its fit, and little to the steps after that."""
        searches = isinstance(self.options, SearchOptions)
        return searches and self.takes_long_steps and not self.job.fits_sparingly

    @cached_property
    def decays_linearly(self) -> bool:
        """Narrow weights and a regressor's errors need the many short steps that end a cosine."""
        wide = not isinstance(self.options, SearchOptions) and not is_narrow(self.job.choices.plan)
        return self.method >= 3 and self.objective.loss == "cross-entropy" and wide

    @cached_property
    def keeps_rounding(self) -> bool:
        """Whether a classifier's answers on these samples say too little to round weights anew."""
        objective, weights = self.objective, sum(n.weight.size for n in self.job.layers.values())
        scant = weights > TUNING.most_weights_per_sample * len(self.data)
        answers = objective.classes is not None and not objective.labelled
        # An integer step has no gains to train in the weights' place.
        free = self.trains.layers is None and not self.job.trains_in_integers
        return scant and answers and free

    def viewed(self, data: Dataset, seed: int = 0) -> Dataset:
        """As training sees them."""
        return Views.of(data, self.options.seed + seed) if self.augments else data

    def samples_by_step(self, first: int) -> Iterator[Dataset]:
        """From the run's step `first` on. Phases share the epochs, so no sample is seen more."""
        begun, skipped = divmod(first, self.steps_per_epoch)
        for epoch in itertools.count(begun):
            seed = int(generator(self.options.seed, f"Training {epoch}").integers(2**62))
            data = self.data.shuffled(seed)
            for start in range(skipped * self.batch_size, len(data), self.batch_size):
                samples = replace(data, order=data.order[start : start + self.batch_size])
                yield self.viewed(samples, seed)
            skipped = 0

    def session(self, model: QuantizedModel) -> Session:
        """As it would be written, up to the tensors that the loss reads."""
        builder = emit(model, self.job.scheme)
        program = builder.finish(self.job.samples.declared, self.objective.outputs)
        return Session(program, arena=True)

    @property
    def judging(self) -> Dataset:
        """The held-out samples, and views of them if they are few."""
        data = self.job.judging
        views = min(TUNING.judging_images // len(data), TUNING.most_judging_views)
        return Views.of(data, self.options.seed, views, True, False) if self.augments else data

    def score(self, model: QuantizedModel) -> Score:
        """A model that cannot run is the worst."""
        try:
            return self.objective.score(self.session(model), self.judging)
        except RuntimeFailure:  # a diverged run's scales can be past a kernel's range
            return Score(math.inf)


def start_run(job: Job, options: TrainingOptions, checkpoint: Checkpoint) -> TrainingRun:
    usual = _usual_batch_size(len(job.seen), options.epochs)
    batch_size = checkpoint.kept("batch_size", int, lambda: options.batch_size or usual)
    trains, teacher = Trainable.of(job, options), Teacher(job)
    loss = checkpoint.kept("loss", LossSpec, lambda: LossSpec.of(options.loss, job, teacher))
    objective = Objective(**vars(loss), teacher=teacher)
    if objective.labelled and not checkpoint.resumed:
        objective.check_labels(job.seen, options.new_task)
    method = method_of(checkpoint)
    return TrainingRun(job, options, objective, batch_size, checkpoint, trains, method)


def method_of(checkpoint: Checkpoint) -> int:
    older = checkpoint.resumed and "method" not in checkpoint.entries
    return 1 if older else checkpoint.kept("method", int, lambda: METHOD)


def _usual_batch_size(samples: int, epochs: int) -> int:
    size = int(np.clip(samples // TUNING.steps_per_epoch, *TUNING.batch_sizes))
    shorter = max(samples * epochs // TUNING.steps_per_run, TUNING.short_run_batch)
    return min(size, shorter) if epochs else size


@dataclass(frozen=True)
class StepMemory:
    """Of the state, the batch, and the tensors that the runtime holds at once."""

    peak_bytes: int
    samples: int


def step_memory(run: TrainingRun, trainer: Trainer) -> StepMemory | None:
    """From one step, which must be the trainer's first. A finished run has it in its ending."""
    if "ending" in run.checkpoint.entries:
        return None
    state, samples = trainer.start(), next(run.samples_by_step(0))
    batches = list(run.objective.batches(samples))
    held = [*state.values(), *(array for batch in batches for _, array in arrays_in(batch.feed))]
    computed = peak_bytes(lambda: trainer.step(state, batches, 0.0))
    return StepMemory(computed + sum(array.nbytes for array in held), len(samples))


def lr_factor_at(step: int, total: int, linear: bool = False) -> float:
    """A warm-up, and then a line or half a cosine down towards zero."""
    rise = min(1.0, (step + 1) / (TUNING.warm_up * total))
    return rise * (1 - step / total if linear else (1 + math.cos(math.pi * step / total)) / 2)


def run_phase(
    run: TrainingRun, trainer: Trainer, phases: Phases, name: str, validator: Validator | None
) -> PhaseProgress:
    """Take the named phase's steps, or those that the checkpoint lacks."""
    steps, per_epoch = phases[name], run.steps_per_epoch
    earlier = sum(list(phases.values())[: list(phases).index(name)])
    # The last phase begins from a fit, for which the weights before it must have settled.
    others = sum(phases.values()) - phases.get(LAST_PHASE, 0)
    begun, total = (0, steps) if name == LAST_PHASE else (earlier, others)
    at = run.checkpoint.progress(name, trainer.start(), steps, validator)
    if validator and validator.checks_start and not at.step:
        at = validator.validated(at)
    between_validations = per_epoch * math.ceil(steps / per_epoch / TUNING.most_validations)
    saved, samples = time.monotonic(), run.samples_by_step(earlier + at.step)
    while at.step < steps:
        epoch, index = divmod(at.step, per_epoch)
        batches = run.objective.batches(next(samples))
        lr_factor = lr_factor_at(begun + at.step, total, run.decays_linearly)
        state, loss = trainer.step(at.state, batches, lr_factor)
        mean = at.losses[epoch] + (loss - at.losses[epoch]) / (index + 1) if index else loss
        at = replace(at, step=at.step + 1, state=state, losses=(*at.losses[:epoch], mean))
        due = at.step == steps or at.step % between_validations == 0
        if validator and due:
            at = validator.validated(at)
        if due or time.monotonic() > saved + _SECONDS_BETWEEN_SAVES:
            run.checkpoint.keep(name, at)
            run.checkpoint.flush()
            saved = time.monotonic()
        held_out = f", held-out {at.scores[-1].loss:.4g}" if at.scores else ""
        announce(f"{name}, epoch {epoch + 1}: loss {mean:.4g}{held_out}", at.step, steps)
    return at
