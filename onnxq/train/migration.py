"""Opening what 0.1.0 and 0.2.0 stored: checkpoints of version 1 and 2, and states of version 1.

Those hold no model. Their numbers count from a fit and a lowering, which must be made again.
"""

import filecmp
import hashlib
import itertools
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.calibrate.samples import float_shapes
from onnxq.errors import InputError
from onnxq.files import staged
from onnxq.graph.edit import tidy
from onnxq.graph.interface import Array, Feed, input_specs
from onnxq.graph.layers import find_layers
from onnxq.graph.program import Program
from onnxq.job import Job
from onnxq.lower.equalize import equalize
from onnxq.lower.lowering import Lowering
from onnxq.lower.padding import pad_before_pools, pad_depthwise, pad_inputs
from onnxq.lower.transposed import transposed_as_conv
from onnxq.options.commands import FinetuneOptions, TrainingOptions
from onnxq.place import place
from onnxq.plan.scheme import scheme_for
from onnxq.prepare import prepare_model
from onnxq.progress import announce
from onnxq.spec.model import Lowered
from onnxq.spec.targets import Scheme
from onnxq.train.checkpoint import (
    LAST_PHASE,
    VERSION,
    Checkpoint,
    PhaseProgress,
    Score,
    State,
    Validator,
    check_identity,
    is_like,
    model_digest,
    plan_digest,
    reading,
)
from onnxq.train.integer.state import (
    NOTHING_SEEN,
    Structure,
    blank_state,
    model_of_state,
    with_operands,
)
from onnxq.train.integer.state_file import HEADER, Recipe, checksum
from onnxq.train.loop import FittedStart
from onnxq.train.objective import LossSpec
from onnxq.train.qat import StartingPoint
from onnxq.train.stored import Kind, typed

STATE_NOTE = (
    "The state has version 1, which holds no graph, so the model was lowered again. Export the "
    "step anew for a state that later releases read as it is."
)
_PROMISED = "promised_score"  # the best that the run had before it was migrated
_MUCH_WORSE, _NEGLIGIBLE_ENTROPY = 1.1, 0.01  # a ratio of losses, and a rise that never counts


class FirstRecipe(Recipe):
    structure: str

    def today(self) -> Recipe:
        return Recipe(**self.model_dump(exclude={"structure"}))


def migrate_state(path: Path, state: State, recipe: FirstRecipe, shipped: Program) -> State:
    """A state of version 1, as one of today."""
    options = FinetuneOptions.checked(recipe.options)
    original, graph = prepare_model(shipped, dict(options.input_shape))
    specs = input_specs(original.proto)
    example = {spec.name: np.zeros(recipe.shapes.get(spec.name, ()), spec.dtype) for spec in specs}
    scheme = scheme_for(options, original, graph)
    if not (structure := _first_structure(graph, example, scheme, recipe, state)):
        raise InputError(
            f"The state {path} has version 1, which holds no graph, and this onnxq lays the model "
            "out otherwise. Convert it with the onnxq that exported it."
        )
    return recipe.today().with_header(state, structure)


def _first_structure(
    graph: gs.Graph, example: Feed, scheme: Scheme, recipe: FirstRecipe, state: State
) -> Structure | None:
    """Such a state was lowered without data, and lists its quantizers by number."""
    plan = with_operands(graph, recipe.plan)
    if find_layers(graph).keys() != plan.keys():
        return None
    lowered = Lowered.of(graph, plan, scheme.target)
    work = Lowering(lowered, float_shapes(graph, example), NOTHING_SEEN, scheme)
    reshaping = [pad_depthwise, transposed_as_conv, pad_inputs] * scheme.target.reshape_layers
    for lower in [equalize, *reshaping, pad_before_pools]:
        if lower(work):
            tidy(lowered.graph)
    shapes = float_shapes(lowered.graph, example)
    placement = place(lowered.graph, lowered.input_specs, shapes, scheme)
    numbers = {each: (number, each.spec.bits) for number, each in enumerate(placement.quantizers)}
    nodes = [
        (node.op, [numbers[each] for each in placement.reads.get(node.name, {}).values()])
        for node in lowered.graph.nodes
    ]
    if hashlib.sha256(repr(nodes).encode()).hexdigest() != recipe.structure:
        return None
    structure = Structure(lowered, placement, scheme)  # the same nodes may be padded otherwise
    fits = all(state.get(n, like).shape == like.shape for n, like in blank_state(structure).items())
    return structure if fits else None


@dataclass(frozen=True)
class _Phase:
    step: int
    losses: tuple[float, ...]
    scores: tuple[Score, ...]
    best_score: Score | None


@dataclass(frozen=True)
class _Method:
    """Version 1 had one method, and did not record it."""

    lasting_share: float = 1.0
    finest_logit_step: float = 0.0
    logits_as_values: bool = False


@dataclass(frozen=True)
class _Record:
    version: int
    identity: dict[str, str]
    phases: dict[str, _Phase]
    method: _Method = _Method()


def migrate(
    stored: Any,
    arrays: Mapping[str, Array],
    job: Job,
    options: TrainingOptions,
    identity: dict[str, str],
) -> tuple[Job, Checkpoint]:
    """The job at the bit widths that the run had, and its checkpoint."""
    path, choices = options.require("checkpoint"), job.choices
    with reading(path):
        old = typed(_Record, stored)
    plan = {  # what the user left open had 8 bits
        name: replace(
            entry,
            weight_bits=8 if name in choices.open_weights else entry.weight_bits,
            input_bits=8 if name in choices.open_inputs else entry.input_bits,
        )
        for name, entry in choices.plan.items()
    }
    as_then = {"model": model_digest(job.original), "plan": plan_digest(job.graph, plan)}
    check_identity(old.identity, identity | as_then, options)
    job = replace(job, choices=replace(choices, plan=plan))
    return job, _Migrated(path, identity, old, arrays, job)


def migration_notes(checkpoint: Checkpoint, score: Score) -> list[str]:
    """For a run that ends with this score."""
    notes = [checkpoint.note()] if isinstance(checkpoint, _Migrated) else []
    if _falls_short(checkpoint, score):
        notes.append(
            f"This model's held-out loss is {score.loss:.4g}, where the onnxq that began the run "
            f"reached {checkpoint.stored(_PROMISED, Score).loss:.4g}. Check it before you use it."
        )
    return notes


def _falls_short(checkpoint: Checkpoint, score: Score) -> bool:
    if not checkpoint.holds(_PROMISED):
        return False
    slack = 0.0 if score.top1 is None else _NEGLIGIBLE_ENTROPY
    return score.loss > _MUCH_WORSE * checkpoint.stored(_PROMISED, Score).loss + slack


class _Migrated(Checkpoint):
    """The old states are read on what is made anew, and where they lose much, are dropped.

    Trained weights lie at the edges of their rounding intervals, so even slightly other scales
    round them otherwise.
    """

    def __init__(
        self,
        path: Path,
        identity: Mapping[str, str],
        old: _Record,
        arrays: Mapping[str, Array],
        job: Job,
    ) -> None:
        super().__init__(path, identity)
        self._file, self._old, self._arrays, self._job = path, old, arrays, job
        self.resumed, self._remark = True, ""
        self.keep("lasting_share", old.method.lasting_share)
        if (last := old.phases.get(LAST_PHASE)) and last.best_score:
            self.keep(_PROMISED, last.best_score)

    def kept(self, name: str, kind: type[Kind], make: Callable[[], Kind]) -> Kind:
        return super().kept(name, kind, lambda: self._as_then(make()))

    def rank(self, start: State, score: Callable[[State], Score]) -> tuple[float, ...]:
        """The run took the starting point on which its state scores as it did."""
        old, state = self._old.phases.get(LAST_PHASE), self._state(LAST_PHASE, start, best=True)
        if old and old.scores and state and not _falls_short(self, found := score(state)):
            return -np.inf, abs(found.loss - (old.best_score or old.scores[-1]).loss)
        return super().rank(start, score)

    def progress(
        self, phase: str, like: State, steps: int, validator: Validator | None
    ) -> PhaseProgress | None:
        if (old := self._old.phases.get(phase)) is None:
            return None
        with reading(self._file):
            if not 0 < old.step <= steps or not old.losses:
                raise ValueError(f"{phase} stands at step {old.step} of {steps}")
            check = old.scores.index(old.best_score) + 1 if old.best_score else 0
        state, best = (self._state(phase, like, best) for best in (False, True))
        if not (state and best):
            self._begin_again("do not fit the model as this onnxq makes it")
            return None
        at = PhaseProgress(old.step, state, old.losses)
        if validator and check:
            then = round(check * old.step / len(old.scores))
            at = replace(
                validator.validated(replace(at, step=then, state=best)), step=old.step, state=state
            )
            if _falls_short(self, at.scores[0]):
                self._begin_again(f"had a loss of {at.scores[0].loss:.4g} on the new fit")
                return None
        if validator and old.step == steps and steps not in at.checks:
            at = validator.validated(at)
        self.put(phase, at)
        return at

    def note(self) -> str:
        return (
            f"That checkpoint had version {self._old.version}, which holds no model. So the model "
            "was fitted again and scored again, and may differ from the one that the run gave. "
            f"{self._remark}The checkpoint now has version {VERSION}."
        )

    def _begin_again(self, cause: str) -> None:
        """A copy of the old file stays, since its own release can still make its model."""
        stem = f"{self._file.name}.v{self._old.version}"
        names = (self._file.with_name(stem + f".{n}" * bool(n)) for n in itertools.count())
        copy = next(n for n in names if not n.exists() or filecmp.cmp(n, self._file, False))
        with staged(copy) as draft:
            shutil.copyfile(self._file, draft)
        self._remark = f"Its weights {cause}, so training ran again. The old file is now {copy}. "
        self._old = replace(self._old, phases={})
        announce(f"Training again, since the checkpoint's weights {cause}")

    def _as_then(self, value: Any) -> Any:
        method = self._old.method
        if isinstance(value, StartingPoint) and "state.checksum" in value.state:
            return self._integer_origin(value)
        if not isinstance(value, LossSpec):
            return value
        if value.loss == "kl+mse" and not method.logits_as_values:
            powers = {name: p for name, p in value.powers.items() if name != value.outputs[0]}
            value = replace(value, loss="kl", powers=powers)
        finest = min(value.logit_scale, method.finest_logit_step)
        return replace(value, logit_scale=finest, emphasis={})

    def _integer_origin(self, today: StartingPoint) -> StartingPoint:
        """An integer state holds all of its numbers, so the best one can take the fit's place."""
        old, first = self._old.phases.get(LAST_PHASE), self.stored("start", FittedStart).score
        worth_it = old and old.best_score and old.best_score.beats(first, first)
        state = self._named(LAST_PHASE, today.state, best=True)
        if not (worth_it and state) or self._state(LAST_PHASE, today.state, best=True):
            return today
        job = self._job
        with reading(self._file):
            recipe = FirstRecipe.model_validate_json(state["state.recipe"].tobytes())
            structure = _first_structure(job.graph, job.example, job.scheme, recipe, state)
            if not structure:
                return today
            model = model_of_state(structure, state)
        return StartingPoint(model, today.stats, recipe.today().with_header(state, structure))

    def _state(self, phase: str, like: State, best: bool) -> State | None:
        """None unless it has the shapes of `like`, and the numbers that its integer step holds."""
        if (found := self._named(phase, like, best)) is None:
            return None
        state = like | {name: values for name, values in found.items() if name not in HEADER}
        fits = is_like(state, like)
        if fits and "state.checksum" in like:
            fits = bool((checksum(state) == checksum(like)).all())
        return state if fits else None

    def _named(self, phase: str, like: State, best: bool) -> State | None:
        """The last state, or the best if there is one. Arrays went by the order of their names."""
        old, names = self._old.phases.get(phase), sorted(like.keys() - {"state.model"})
        folder = f"{phase}/{'best' if best and old and old.best_score else 'state'}/"
        if sum(member.startswith(folder) for member in self._arrays) != len(names):
            return None
        with reading(self._file):
            return {name: self._arrays[f"{folder}{number}"] for number, name in enumerate(names)}
