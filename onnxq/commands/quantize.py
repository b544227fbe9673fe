"""`onnxq quantize`."""

import os
from functools import partial
from pathlib import Path
from typing import Any

from onnxq.commands.attempts import attempt, failures_of, rescued, warnings_of, written_failures
from onnxq.commands.budgeted import best_within
from onnxq.commands.conversion import start_conversion
from onnxq.commands.delivery import Quantized, deliver
from onnxq.commands.smallest import smallest_within
from onnxq.data import DataSource
from onnxq.files import PathLike
from onnxq.graph.read import ModelSource
from onnxq.options.commands import QuantizeOptions
from onnxq.options.config import resolve
from onnxq.verify.compare import Comparison
from onnxq.verify.limits import Limits

_SAME_DATA = "--eval is the calibration data, which flatters the model. Give other samples."


def quantize(
    model: ModelSource,
    data: DataSource | None = None,
    output: PathLike | None = None,
    **options: Any,
) -> Quantized:
    """Quantize `model`, calibrating on `data`, and measure the written file on onnxruntime.

    The options are those of the command, with underscores. Without `output`, the result holds the
    model. Raises InputError for bad input, and AccuracyError where no file was written because a
    limit was missed.
    """
    chosen = resolve(QuantizeOptions, {"data": data, "output": output, **options})
    conversion = start_conversion(
        model, chosen, other_inputs=(chosen.eval,), all_integer=chosen.bitops is not None
    )
    try_plan = partial(attempt, conversion, Limits(None, chosen.min_sqnr, chosen.min_agreement))
    if chosen.budget is None:
        final, outcome = rescued(conversion, conversion.choices, try_plan), None
    elif chosen.budget == "max_drop":
        final, outcome = smallest_within(conversion, chosen, try_plan)
    else:
        final, outcome = best_within(conversion, chosen, try_plan)
    failures = failures_of(conversion, final)
    notes = [_SAME_DATA] if _same(chosen.data, chosen.eval) else []
    notes += [] if failures else warnings_of(final)

    def judge(found: Comparison) -> tuple[list[str], list[str]]:
        return [], [] if failures else written_failures(conversion, final.choices.plan, found)

    built, choices = final.built, final.choices
    return deliver(
        Quantized, conversion, built, choices, final.health, notes, failures, outcome, judge
    )


def _same(one: object, other: object) -> bool:
    if isinstance(one, str | os.PathLike) and isinstance(other, str | os.PathLike):
        return Path(one).samefile(other)
    return one is other
