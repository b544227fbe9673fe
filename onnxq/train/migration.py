"""Opening what 0.1.0 and 0.2.0 stored: checkpoints of version 1 and 2, and states of version 1.

Those hold no model. Their numbers count from a fit and a lowering, which must be made again.
"""

import filecmp
import hashlib
import itertools
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.calibrate import Calibration, calibrate
from onnxq.calibrate.samples import float_shapes
from onnxq.calibrate.tuning import TUNING as CALIBRATION
from onnxq.data import Dataset
from onnxq.errors import InputError
from onnxq.files import staged
from onnxq.graph.edit import tidy
from onnxq.graph.interface import Feed, input_specs
from onnxq.graph.layers import find_layers
from onnxq.graph.program import Program
from onnxq.job import Job
from onnxq.lower.equalize import equalize
from onnxq.lower.lowering import Lowering
from onnxq.lower.reshaping import pad_before_pools, pad_depthwise, pad_inputs, transposed_as_conv
from onnxq.options.commands import FinetuneOptions, TrainingOptions
from onnxq.options.groups import SAMPLES
from onnxq.place import place
from onnxq.plan.defaults import scheme_for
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
    data_identity,
    is_like,
    model_digest,
    plan_digest,
    reading,
)
from onnxq.train.integer.state import (
    NOTHING_SEEN,
    OLD_FRACTION,
    WEIGHT_FRACTION,
    Structure,
    blank_state,
    model_of_state,
    with_operands,
)
from onnxq.train.integer.state_file import HEADER, Recipe, checksum
from onnxq.train.objective import LossSpec
from onnxq.train.qat import StartingPoint
from onnxq.train.stored import Kind, typed

STATE_NOTE = (
    "The state has version 1, which holds no graph, so the model was lowered again. Export the "
    "step anew for a state that later releases read as it is."
)
_PROMISED = "promised_score"  # the best that the run had before it was migrated
_MUCH_WORSE, _NEGLIGIBLE_ENTROPY = 1.1, 0.01  # a ratio of losses, and a rise that never counts


def migrate_state(path: Path, state: State, recipe: Recipe, shipped: Program) -> State:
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
    return recipe.with_header(state, structure)


def _first_structure(
    graph: gs.Graph, example: Feed, scheme: Scheme, recipe: Recipe, state: State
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
class _Method:
    """Version 1 had one method, and did not record it."""

    lasting_share: float = 1.0
    finest_logit_step: float = 0.0
    logits_as_values: bool = False


def calibrate_as_before(
    graph: gs.Graph,
    data: Dataset,
    options: TrainingOptions,
    count: int | None = None,
    batch_size: int | None = None,
) -> Calibration:
    """Up to method 2, all samples were shuffled, and one in eight of them was held out."""
    most = options.max_samples or SAMPLES
    count = count or (min(most, CALIBRATION.fast_samples) if options.effort == "fast" else most)
    data = data.undrawn(options.seed).shuffled(options.seed)
    return calibrate(graph, data, options, count, batch_size, first=len(data))


def migrate(
    new: Checkpoint, stored: Any, arrays: State, job: Job, options: TrainingOptions
) -> tuple[Job, Checkpoint]:
    """The job at the bit widths that the run had, and its checkpoint in place of the `new` one."""
    with reading(new.path):
        identity = typed(dict[str, str], stored["identity"])
        method = typed(_Method, stored.get("method", {}))
        phases = {name: _old_phase(name, at, arrays) for name, at in stored["phases"].items()}
    plan = {  # what the user left open had 8 bits
        name: replace(
            entry,
            weight_bits=8 if name in job.choices.open_weights else entry.weight_bits,
            input_bits=8 if name in job.choices.open_inputs else entry.input_bits,
        )
        for name, entry in job.choices.plan.items()
    }
    as_then = {"model": model_digest(job.original), "plan": plan_digest(job.graph, plan)}
    calibration = calibrate_as_before(job.graph, job.data, options)
    choices = replace(job.choices, plan=plan)
    job = Job.of(calibration, options, job.scheme, choices, job.source, job.reference)
    new.identity |= data_identity(job)
    check_identity(identity, new.identity | as_then, options)
    new.keep("lasting_share", method.lasting_share)
    if (last := phases.get(LAST_PHASE)) and last.best_score:
        new.keep(_PROMISED, last.best_score)
    new.resumed, version = True, stored["version"]
    return job, _Migrated(**vars(new), version=version, method=method, old=phases, job=job)


def _old_phase(name: str, record: Any, arrays: State) -> PhaseProgress:
    """Its arrays go by number. Where none was the best, `best` is the last state."""

    def numbered(folder: str) -> State:
        start = f"{name}/{folder}/"
        return {n.removeprefix(start): array for n, array in arrays.items() if n.startswith(start)}

    best = numbered("best" if record["best_score"] else "state")
    return typed(PhaseProgress, record | {"state": numbered("state"), "best": best})


def migration_notes(checkpoint: Checkpoint, score: Score) -> list[str]:
    """For a run that ends with this score."""
    notes = []
    if isinstance(checkpoint, _Migrated):
        notes.append(
            f"That checkpoint had version {checkpoint.version}, which holds no model. So the model "
            "was fitted again and scored again, and may differ from the one that the run gave. "
            f"{checkpoint.remark}The checkpoint now has version {VERSION}."
        )
    if _falls_short(checkpoint, score):
        notes.append(
            f"This model's held-out loss is {score.loss:.4g}, where the onnxq that began the run "
            f"reached {checkpoint.stored(_PROMISED, Score).loss:.4g}. Check it before you use it."
        )
    return notes


def _falls_short(checkpoint: Checkpoint, score: Score) -> bool:
    if _PROMISED not in checkpoint.entries:
        return False
    slack = 0.0 if score.top1 is None else _NEGLIGIBLE_ENTROPY
    return score.loss > _MUCH_WORSE * checkpoint.stored(_PROMISED, Score).loss + slack


@dataclass(kw_only=True)
class _Migrated(Checkpoint):
    """The old states are read on what is made anew, and where they lose much, are dropped.

    Trained weights lie at the edges of their rounding intervals, so even slightly other scales
    round them otherwise.
    """

    version: int
    method: _Method
    old: dict[str, PhaseProgress]
    job: Job
    remark: str = ""

    def kept(self, name: str, kind: type[Kind], make: Callable[[], Kind]) -> Kind:
        return super().kept(name, kind, lambda: self._as_then(make()))

    def rank(self, start: State, score: Callable[[State], Score]) -> tuple[float, ...]:
        """The run took the starting point on which its state scores as it did."""
        old = self.old.get(LAST_PHASE)
        state = old and _fitting(old.best, start)
        if old and old.scores and state and not _falls_short(self, found := score(state)):
            return -np.inf, abs(found.loss - (old.best_score or old.scores[-1]).loss)
        return super().rank(start, score)

    def progress(
        self, phase: str, start: State, steps: int, validator: Validator | None
    ) -> PhaseProgress:
        if (old := self.old.get(phase)) is None:
            return PhaseProgress(0, start)
        with reading(self.path):
            if not 0 < old.step <= steps or not old.losses:
                raise ValueError(f"{phase} stands at step {old.step} of {steps}")
            check = old.scores.index(old.best_score) + 1 if old.best_score else 0
        state, best = _fitting(old.state, start), _fitting(old.best, start)
        if not (state and best):
            return self._begin_again(start, "do not fit the model as this onnxq makes it")
        at = PhaseProgress(old.step, state, old.losses)
        if validator and check:
            then = replace(at, step=round(check * old.step / len(old.scores)), state=best)
            at = replace(validator.validated(then), step=old.step, state=state)
            if _falls_short(self, score := at.scores[0]):
                return self._begin_again(start, f"had a loss of {score.loss:.4g} on the new fit")
        if validator and old.step == steps and steps not in at.checks:
            at = validator.validated(at)
        self.keep(phase, at)
        return at

    def _begin_again(self, start: State, cause: str) -> PhaseProgress:
        """A copy of the old file stays, since its own release can still make its model."""
        path: Path = self.job.options.require("checkpoint")
        names = (Path(f"{path}.v{self.version}" + f".{n}" * bool(n)) for n in itertools.count())
        copy = next(name for name in names if not name.exists() or filecmp.cmp(name, path, False))
        with staged(copy) as draft:
            shutil.copyfile(path, draft)
        self.remark = f"Its weights {cause}, so training ran again. The old file is now {copy}. "
        self.old.clear()
        announce(f"Training again, since the checkpoint's weights {cause}")
        return PhaseProgress(0, start)

    def _as_then(self, value: Any) -> Any:
        if isinstance(value, StartingPoint) and "state.checksum" in value.state:
            return self._integer_origin(replace(value, state=_in_32_bits(value.state)))
        if not isinstance(value, LossSpec):
            return value
        if value.loss == "kl+mse" and not self.method.logits_as_values:
            powers = {name: p for name, p in value.powers.items() if name != value.outputs[0]}
            value = replace(value, loss="kl", powers=powers)
        finest = min(value.logit_scale, self.method.finest_logit_step)
        return replace(value, logit_scale=finest, emphasis={})

    def _integer_origin(self, today: StartingPoint) -> StartingPoint:
        """An integer state holds all of its numbers, so the best one can take the fit's place."""
        old, first = self.old.get(LAST_PHASE), self.stored("first_score", Score)
        if not (old and old.best_score and old.best_score.beats(first, first)):
            return today
        if _fitting(old.best, today.state) or not (state := _named(old.best, today.state)):
            return today
        with reading(self.path):
            job, recipe = self.job, Recipe.model_validate_json(state["state.recipe"].tobytes())
            structure = _first_structure(job.graph, job.example, job.scheme, recipe, state)
            if not structure:
                return today
            model = model_of_state(structure, state)
        return StartingPoint(model, today.stats, recipe.with_header(state, structure))


def _in_32_bits(state: State) -> State:
    """An integer state with the types and entries that it had up to version 2."""
    found = {name: values for name, values in state.items() if not name.endswith("_fraction")}
    for name in (name for name in found if name.endswith((".weight", ".weight_velocity"))):
        found[name] = found[name].astype(np.int32) << (OLD_FRACTION - WEIGHT_FRACTION)
    return found | {"state.checksum": checksum(found)}


def _named(numbered: State | None, like: State) -> State | None:
    """Arrays were numbered in the order of their names."""
    names = {str(n): name for n, name in enumerate(sorted(like.keys() - {"state.model"}))}
    if numbered is None or numbered.keys() != names.keys():
        return None
    return {name: numbered[number] for number, name in names.items()}


def _fitting(numbered: State | None, like: State) -> State | None:
    """None unless it has the shapes of `like`, and the numbers that its integer step holds."""
    if (found := _named(numbered, like)) is None:
        return None
    state = like | {name: values for name, values in found.items() if name not in HEADER}
    fits = is_like(state, like)
    if fits and "state.checksum" in like:
        fits = bool((checksum(state) == checksum(like)).all())
    return state if fits else None
