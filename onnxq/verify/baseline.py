"""Holding a model to the figures of an earlier one, which a JSON file keeps."""

import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import ConfigDict, Field, ValidationError, create_model

from onnxq.data import Dataset
from onnxq.errors import InputError, nearest
from onnxq.files import check_version, read_json, write_text
from onnxq.verify.compare import Comparison, Subject
from onnxq.verify.decoding import MEMORY, SPEEDUPS
from onnxq.verify.fidelity import CHANNEL_SQNR, EQUAL, RESHAPED
from onnxq.verify.figures import Figure, Measurement
from onnxq.verify.limits import SLACK, check_labels_judge
from onnxq.verify.metrics import METRICS, Agreement, TokenDivergence, UserMetric
from onnxq.verify.scorer import Scorer

_SIZE = Figure("bytes", "Size", " bytes", higher_is_better=False, tolerance=("size_percent", 1.0))
_OF_RUNNING = (*SPEEDUPS.values(), MEMORY)  # which not every check can measure
_FIGURES = (_SIZE, *(m.figure for m in METRICS), CHANNEL_SQNR, EQUAL, RESHAPED, *_OF_RUNNING)
_KEPT = {figure: figure.tolerance for figure in _FIGURES if figure.tolerance}
VERSION = max(figure.since for figure in _KEPT)
_DIGITS = 4
_LEAST_KL = 1e-6  # as float rounding makes
_TARGETS = "targets_sha256"
_REWRITE = "or rewrite the baseline with --update-baseline."

_Count = Annotated[int, Field(gt=0, lt=2**53, strict=False)]  # some tools write 1000.0


def _section(name: str, fields: dict[str, Any]) -> Any:
    strict = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, frozen=True)
    return create_model(name, __config__=strict, **fields)


def _field(figure: Figure) -> tuple[Any, Any]:
    """The type and the default of a figure in the file."""
    number: Any = Annotated[float, Field(ge=0, le=100)] if figure.unit == "%" else float
    return (dict[str, number], {}) if "{}" in figure.title else (number | None, None)


# The file's form follows from the figures, so that a new metric needs no change here.
_Tolerances = _section("Tolerances", {k: (float, Field(v, ge=0)) for k, v in _KEPT.values()})
_Figures = _section("Figures", {f.name: _field(f) for f in _KEPT} | {"bytes": (_Count, ...)})
_Data = _section(
    "Data", {"samples": (_Count, ...), "sha256": (str, ...), _TARGETS: (str | None, None)}
)
_REQUIRED = {"version": (int, ...), "data": (_Data, ...), "figures": (_Figures, ...)}
_OPTIONAL = {
    "tolerances": (_Tolerances, _Tolerances()),
    "lower_is_better": (bool, False),
    "float_metric": (float | None, None),
}
_Record = _section("Record", _REQUIRED | _OPTIONAL)


@dataclass(frozen=True)
class BaselineChange:
    """One figure, then and now."""

    figure: str
    unit: str
    baseline: float
    now: float
    limit: float  # the worst value that passes
    regressed: bool

    def texts(self) -> tuple[str, ...]:
        """The baseline, the present value and the limit."""
        form = {_SIZE.unit: ",.0f", "": ".6g"}.get(self.unit, ".2f")
        return tuple(f"{v:{form}}{self.unit}" for v in (self.baseline, self.now, self.limit))

    @property
    def message(self) -> str:
        baseline, now, limit = self.texts()
        return f"{self.figure} is {now}: the baseline has {baseline}, and allows {limit}."


@dataclass(frozen=True)
class Baseline:
    path: Path
    version: int
    data: dict[str, Any]  # the number of samples, and their hash
    figures: dict[str, Any]  # a number or None, or numbers by output
    tolerances: dict[str, float]
    lower_is_better: bool  # in the user's metric
    float_metric: float | None  # the float model's score in it, by which it is recognized

    @classmethod
    def read(cls, path: Path) -> "Baseline":
        if not path.exists():
            raise InputError(f"There is no baseline {path}. Write it with --update-baseline.")
        content = read_json(path, "baseline")
        if not isinstance(content, dict) or "version" not in content:
            raise InputError(f"{path} is not a baseline. Give a file that --update-baseline wrote.")
        check_version(f"The baseline {path}", content["version"], VERSION, oldest=1)
        try:
            return cls(path, **_Record.model_validate(content).model_dump())
        except ValidationError as error:
            raise InputError(f"The baseline {path} {_fault(error)}") from error

    def check_data(self, data: Dataset) -> None:
        """Figures from other data say nothing of a regression, so that is an error."""
        now = _identity(data)
        if any(value is not None and value != now.get(key) for key, value in self.data.items()):
            how = "its values, labels or order differ"
            if len(data) != self.data["samples"]:
                how = f"it has {len(data)} samples, not {self.data['samples']}"
            fault = f"The evaluation data is not that of the baseline {self.path}: {how}."
            raise InputError(f"{fault} Give the same data, {_REWRITE}")

    def without(self, caches: Collection[str]) -> "Baseline":
        """Before version 3, each of a decoder's caches had figures of its own."""
        figures = {
            name: {o: v for o, v in kept.items() if o not in caches} if type(kept) is dict else kept
            for name, kept in self.figures.items()
        }
        return replace(self, figures=figures)

    def check_fits(self, model: Subject, scorer: Scorer | None, caches: Collection[str]) -> None:
        """What can be told before anything is measured."""
        has_metric = scorer is not None
        if (self.figures["metric"] is not None) != has_metric:
            raise InputError(
                f"The baseline {self.path} was made {'without' if has_metric else 'with'} a "
                f"metric of your own. Check it in the same way, {_REWRITE}"
            )
        if scorer and scorer.lower_is_better != self.lower_is_better:
            made = "with" if self.lower_is_better else "without"
            raise InputError(
                f"The baseline {self.path} was made {made} --lower-is-better. "
                f"Check it in the same way, {_REWRITE}"
            )
        kept = {m.output for m in self._measurements() if m.output}
        outputs = {value.name for value in model.interface.graph.output} - set(caches)
        if kept - outputs or (outputs - kept and not model.ragged):
            raise InputError(
                f"The baseline {self.path} is of the outputs {sorted(kept)}, and these models have "
                f"{sorted(outputs)}. Give the baseline's own models, {_REWRITE}"
            )

    def changes(self, found: Comparison) -> tuple[BaselineChange, ...]:
        """A figure that only one side has cannot be checked, and that is an error."""
        then = {m.title: m for m in self._measurements()}
        now = {m.title: m.value for m in _kept(found) if m.figure.since <= self.version}
        if self.version == 1 and Agreement.figure.title not in then:
            now.pop(Agreement.figure.title, None)  # it knew no classes per token or pixel
        for title in {figure.title for figure in _OF_RUNNING} - (then.keys() & now.keys()):
            then.pop(title, None)
            now.pop(title, None)
        where = f"the baseline {self.path}"
        if lost := [name for name in then if name not in now]:
            fault = f"{lost[0]} is in {where}, but cannot be measured on these models."
            raise InputError(f"{fault} Give models with the same outputs, {_REWRITE}")
        if new := [name for name in now if name not in then]:
            raise InputError(f"{new[0]} is missing from {where}. Put it back, {_REWRITE}")
        self._check_same_metric(found.float_metric)
        return tuple(self._change(kept, now[name]) for name, kept in then.items())

    def _check_same_metric(self, now: float | None) -> None:
        if now is None or (then := self.float_metric) is None:
            return
        size = max(abs(then), abs(self.figures["metric"]))  # the float model's error may be 0
        if abs(now - then) > size * (self.tolerances["metric_percent"] / 100 + SLACK):
            raise InputError(
                f"The baseline {self.path} was made with another metric or another float model: "
                f"the float model scored {then:.6g}, and now {now:.6g}. Give the same, {_REWRITE}"
            )

    def _measurements(self) -> Iterator[Measurement]:
        for figure in _KEPT:
            kept = self.figures[figure.name]
            for output, value in kept.items() if isinstance(kept, dict) else [("", kept)]:
                if value is not None:
                    yield Measurement(figure, value, output=output)

    def _change(self, then: Measurement, now: float) -> BaselineChange:
        key, _ = _KEPT[then.figure]
        margin = self.tolerances[key]
        if key.endswith("_percent"):
            margin = abs(then.value) * margin / 100
        turned = then.figure == UserMetric.figure and self.lower_is_better
        worse = -1 if then.figure.higher_is_better and not turned else 1
        limit = then.value + worse * (margin // 1 if then.figure == _SIZE else margin)
        slack = min(abs(then.value), 1) * SLACK + _LEAST_KL * (
            then.figure == TokenDivergence.figure
        )
        regressed = worse * (now - limit) > slack
        return BaselineChange(then.title, then.figure.unit, then.value, now, limit, regressed)


def write_baseline(
    path: Path, data: Dataset, found: Comparison, earlier: Baseline | None = None
) -> None:
    """The tolerances of the `earlier` baseline stay, since users edit them."""
    if not found.learned_labels:
        check_labels_judge(found)
    figures: dict[str, Any] = {}
    for kept in _kept(found):
        if kept.output:
            figures.setdefault(kept.figure.name, {})[kept.output] = kept.value
        else:
            figures[kept.figure.name] = kept.value
    if figures.keys() <= {_SIZE.name, RESHAPED.name}:
        raise InputError(
            "No output has the same shape in both models, so there is no accuracy to keep in a "
            "baseline. Give a --metric of your own."
        )
    record = {
        "version": VERSION,
        "data": _identity(data),
        "figures": figures,
        "tolerances": earlier.tolerances if earlier else dict(_KEPT.values()),
    }
    if (own := found.measured("metric")) and not own.figure.higher_is_better:
        record["lower_is_better"] = True
    if own:
        record["float_metric"] = own.float_value
    write_text(path, json.dumps(record, indent=2, ensure_ascii=False) + "\n")


def _identity(data: Dataset) -> dict[str, Any]:
    identity = {"samples": len(data), "sha256": data.fingerprint()}
    regression = data.has_targets and not data.labelled
    return identity | ({_TARGETS: data.targets_fingerprint()} if regression else {})


def _kept(found: Comparison) -> list[Measurement]:
    """As the file has them. A figure with no unit may be of any magnitude, and is not rounded."""
    return [
        replace(m, value=round(m.value, _DIGITS)) if m.figure.unit else m
        for m in [Measurement(_SIZE, found.bytes), *found.figures, *found.running, *found.speedups]
        if m.figure.tolerance
    ]


def _fault(error: ValidationError) -> str:
    faults = error.errors()
    fault = next((f for f in faults if f["type"] == "extra_forbidden"), faults[0])
    *outer, key = map(str, fault["loc"])
    where, remedy = ".".join([*outer, key]), "Correct it, or delete it and write a new one."
    if fault["type"] == "extra_forbidden":
        owner = _Record.model_fields[outer[0]].annotation if outer else _Record
        return f"has the unknown key {where!r}.{nearest(key, owner.model_fields)}"
    if fault["type"] == "missing":
        return f"lacks {where!r}. {remedy}"
    cause = fault["msg"].replace("Input should", "it should").partition(" or instance of")[0]
    return f"has a wrong {where!r}: {cause}. {remedy}"
