"""The user's own metric: loading it, calling it, and checking what it returns."""

import inspect
import math
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from onnxq.errors import InputError, brief
from onnxq.external import Function, load_function, users_code
from onnxq.options.groups import LimitOptions
from onnxq.progress import announce


@dataclass(frozen=True)
class Scorer:
    """`function(outputs, labels)`, or `function(model)`, which runs a model's file by itself."""

    function: Function
    lower_is_better: bool = False
    typed: bool = False  # on the command line. In Python, its own exceptions pass through.
    _scores: dict[Path, float] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, options: LimitOptions) -> Self | None:
        if options.metric is None:
            return None
        function = load_function(options.metric, "--metric")
        scorer = cls(function, options.lower_is_better, isinstance(options.metric, str))
        try:
            with suppress(ValueError):  # a built-in function may have no signature
                inspect.signature(function).bind(*[None] * (1 if scorer.runs_model else 2))
        except TypeError as error:
            raise InputError(
                "The metric must take (outputs, labels), or one parameter that is named model."
            ) from error
        return scorer

    @property
    def runs_model(self) -> bool:
        with suppress(ValueError):
            parameters = inspect.signature(self.function).parameters.values()
            return [p.name for p in parameters if p.default is p.empty] == ["model"]
        return False

    def of_file(self, path: Path | None) -> float:
        """Each file is scored once, since a search sets many models against one float model."""
        if path is None:
            raise InputError("A metric that takes a model needs files. Give the models as paths.")
        if path not in self._scores:
            self._scores[path] = self.score(path)
        return self._scores[path]

    def score(self, *arguments: Any) -> float:
        announce("Running your metric")
        with users_code("--metric failed") if self.typed else nullcontext():
            answer = self.function(*arguments)
        with suppress(TypeError, ValueError, OverflowError):
            if math.isfinite(score := float(answer)):
                return score
        raise InputError(
            f"The metric returned {brief(repr(answer), 60)}. Return one finite number, "
            f"{'lower' if self.lower_is_better else 'higher'} for a better model."
        )
