"""Where a run stands, and the file that lets it go on from there."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.archive import RECORD, member_names, read_archive, write_archive
from onnxq.errors import InputError, brief
from onnxq.files import check_version, staged
from onnxq.graph.interface import Array
from onnxq.graph.layers import find_layers
from onnxq.graph.program import Program
from onnxq.job import Job
from onnxq.options.base import flag_name
from onnxq.options.commands import TrainingOptions
from onnxq.spec.plan import LayerPlan, Plan, bits_per_weight, load_plan
from onnxq.train.stored import Kind, plain, typed

State = dict[str, Array]

VERSION = 3
LAST_PHASE = "Training"  # of every run
_PERMISSIONS = ("force", "overwrite", "new_task")  # they allow a result, and do not change it
_AFRESH = "Delete it, or give --checkpoint another file, to start afresh."


@dataclass(frozen=True)
class Score:
    """A written model on the held-out samples."""

    loss: float
    top1: float | None = None  # percent, where labels are learned
    agreement: float | None = None  # percent with the float model's class, where that is learned
    agreement_error: float | None = None  # its standard error

    def beats(self, best: "Score", first: "Score") -> bool:
        return self.loss < best.loss and self.is_as_right_as(first)

    def is_as_right_as(self, first: "Score") -> bool:
        """A loss also falls where a model only grows surer, or less sure, of worse answers."""
        least = (first.agreement or 0) - (first.agreement_error or 0)
        return (self.agreement or 0) >= least and (self.top1 or 0) >= (first.top1 or 0)


@dataclass(frozen=True)
class PhaseProgress:
    step: int
    state: State
    losses: tuple[float, ...] = ()  # the mean of each epoch so far
    scores: tuple[Score, ...] = ()
    best: State | None = None  # None until a state beats the model that training began with
    best_score: Score | None = None
    checks: tuple[int, ...] = ()  # the step at each of the scores


@dataclass(frozen=True)
class Validator:
    """Scores a state as the model that it becomes, and keeps the best."""

    score: Callable[[State], Score]
    first: Score  # of the model that training began with
    checks_start: bool = False  # the phase begins from another model than that

    def validated(self, at: PhaseProgress) -> PhaseProgress:
        score = self.score(at.state)
        at = replace(at, scores=(*at.scores, score), checks=(*at.checks, at.step))
        if score.beats(at.best_score or self.first, self.first):
            return replace(at, best=at.state, best_score=score)
        return at


@dataclass
class Checkpoint:
    """Without a path, nothing is kept."""

    path: Path | None = None
    identity: dict[str, str] = field(default_factory=dict)  # what must not change, by name
    # Each phase's progress, and all that gives its states their meaning.
    entries: dict[str, Any] = field(default_factory=dict)
    resumed: bool = False
    unsaved: bool = False

    @classmethod
    def holding(cls, path: Path, stored: Any) -> Self:
        """`stored` comes from `read_checkpoint`, and has this version."""
        with reading(path):
            return cls(path, typed(dict[str, str], stored["identity"]), {**stored["entries"]}, True)

    def keep(self, name: str, value: object) -> None:
        """The next flush writes it."""
        if self.path:
            self.entries[name], self.unsaved = plain(value), True

    def stored(self, name: str, kind: type[Kind]) -> Kind:
        with reading(self.path):
            return typed(kind, self.entries[name])

    def kept(self, name: str, kind: type[Kind], make: Callable[[], Kind]) -> Kind:
        """What `make` gave when the run first came here."""
        if name in self.entries:
            return self.stored(name, kind)
        self.keep(name, value := make())
        return value

    def progress(
        self, phase: str, start: State, steps: int, validator: Validator | None
    ) -> PhaseProgress:
        """Where the phase stood. Its arrays must have the names, types and shapes of `start`."""
        if phase not in self.entries:
            return PhaseProgress(0, start)
        at = self.stored(phase, PhaseProgress)
        with reading(self.path):
            if not 0 < at.step <= steps or not at.losses or len(at.scores) != len(at.checks):
                raise ValueError(f"{phase} stands at step {at.step} of {steps}")
            if not (is_like(at.state, start) and is_like(at.best or start, start)):
                raise ValueError(f"an array of {phase} has the wrong shape or type")
        return at

    def rank(self, start: State, score: Callable[[State], Score]) -> tuple[float, ...]:
        """Of the states that the last phase may begin with, that of the lowest rank is taken."""
        return (score(start).loss,)

    def flush(self) -> None:
        if self.path and self.unsaved:
            record = {"version": VERSION, "identity": self.identity, "entries": self.entries}
            with staged(self.path) as draft:
                write_archive(draft, record)
            self.unsaved = False


def is_like(state: State, like: State) -> bool:
    found, wanted = ({n: (a.shape, a.dtype) for n, a in each.items()} for each in (state, like))
    return found == wanted


def is_checkpoint(path: Path) -> bool:
    return RECORD in member_names(path)


def read_checkpoint(path: Path) -> tuple[Any, dict[str, Array]]:
    """The plain record of any version up to this one, or None, and the arrays by name."""
    if not is_checkpoint(path):
        return None, {}
    with reading(path):
        stored, arrays = read_archive(path, path.stat().st_size)
        version = stored["version"]
    check_version(f"The checkpoint {path}", version, VERSION, oldest=1)
    return stored, arrays


def identity_of(
    options: TrainingOptions, shipped: Program, job: Job | None = None
) -> dict[str, str]:
    """What the user gave, by the names that they know. Only a job has the data and the plan."""
    identity = {
        flag_name(name): repr(value)
        for name, value in options
        if options.metavar(name) not in ("FILE", "DIR", "DATA") and name not in _PERMISSIONS
    } | {"model": model_digest(shipped)}
    if job:
        given = options.plan and load_plan(options.plan, find_layers(job.graph))
        identity["plan"] = plan_digest(job.graph, given) if given else "none"
        identity |= data_identity(job)
    return identity


def data_identity(job: Job) -> dict[str, str]:
    identity = {"data": job.seen.fingerprint() + job.judging.fingerprint()}
    if job.seen.has_targets and not job.seen.labelled:
        identity["targets"] = job.seen.targets_fingerprint() + job.judging.targets_fingerprint()
    return identity


def check_identity(
    stored: Mapping[str, str], identity: Mapping[str, str], options: TrainingOptions
) -> None:
    """An option that is newer than the checkpoint counts as having had its default."""
    fields = type(options).model_fields.items()
    then = {flag_name(name): repr(field.default) for name, field in fields} | dict(stored)
    names = dict.fromkeys([*identity, *(name for name in stored if name.startswith("--"))])
    if changed := [name for name in names if identity.get(name) != then.get(name)]:
        raise InputError(
            f"The checkpoint {options.checkpoint} is from a run with different "
            f"{', '.join(changed)}. Repeat that run's command to resume it. {_AFRESH}"
        )


def model_digest(model: Program) -> str:
    digest = hashlib.sha256(model.proto.SerializeToString(deterministic=True))
    for values in model.weights.values():
        digest.update(np.ascontiguousarray(values).data)
    return digest.hexdigest()


def plan_digest(graph: gs.Graph, plan: Plan) -> str:
    digest = hashlib.sha256()
    for name, layer in find_layers(graph).items():
        entry = plan.get(name, LayerPlan())
        bits = bits_per_weight(layer, entry.weight_bits)
        digest.update(repr(entry.input_bits).encode() + (b"" if bits is None else bits.tobytes()))
        digest.update((entry.rounding or "").encode())
    return digest.hexdigest()


@contextmanager
def reading(path: Path | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a wrong record's errors share no base class
        cause = f"it lacks {error}" if isinstance(error, KeyError) else brief(error, 120)
        raise InputError(f"{path} is damaged, or is no checkpoint ({cause}). {_AFRESH}") from error
