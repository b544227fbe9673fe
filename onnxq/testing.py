"""An assertion for users' own test suites. It needs no test framework."""

import io
from typing import Any

from onnxq.commands.check import limits_of, run_check
from onnxq.data import DataSource
from onnxq.errors import InputError, printable
from onnxq.graph.read import ModelSource
from onnxq.options.commands import CheckOptions
from onnxq.options.config import resolve
from onnxq.report.comparison import ALL_FIGURES, Checked
from onnxq.report.document import Document, Section
from onnxq.report.terminal import console, show
from onnxq.verify.layers import Attribution

__all__ = ["assert_accuracy"]


def assert_accuracy(
    float_model: ModelSource, quantized: ModelSource, data: DataSource | None = None, **options: Any
) -> Checked:
    """Raise AssertionError if the quantized model misses a limit, or is worse than the baseline.

    The options are those of `onnxq.check`. At least one of `baseline`, `max_drop`, `max_kl`,
    `min_sqnr` and `min_agreement` is needed. A check that cannot be made raises InputError.
    `update_baseline` only writes a baseline that is missing, and then fails.
    """
    __tracebackhide__ = True  # pytest then points at the caller's line
    chosen = resolve(CheckOptions, {"data": data, **options})
    if not (chosen.baseline or limits_of(chosen)):
        raise InputError(
            "assert_accuracy has nothing to assert. Give baseline, max_drop, max_kl, min_sqnr or "
            "min_agreement."
        )
    # Left in a test, update_baseline would let any model pass, and then be the model to match.
    if chosen.update_baseline and chosen.require("baseline").exists():
        chosen = chosen.model_copy(update={"update_baseline": False})
    result = run_check(float_model, quantized, chosen, explain=True)
    if not result.passed:
        raise AssertionError(_explanation(result, chosen))
    if result.baseline_written:
        raise AssertionError(
            f"The baseline {printable(str(chosen.baseline))} was written, so nothing was compared. "
            "Commit it, and remove update_baseline."
        )
    return result


def _explanation(result: Checked, chosen: CheckOptions) -> str:
    lines = []
    if Attribution(result.layers).noisiest:
        lines.append("Give such layers more bits in a plan, or leave them out with --keep-float.")
    if any(change.regressed for change in result.changes):
        lines.append(
            f"To accept the change, rewrite {chosen.baseline} with `onnxq check --update-baseline`."
        )
    if chosen.report:
        lines.append(f"The report is in {chosen.report}.")
    # The layers' table would bury the rest, so only the sentence on them stays.
    document = result.document()
    figures = [section for section in document.sections if section.title == ALL_FIGURES]
    text = io.StringIO()
    show(console(text), Document([Section(result.failures), *figures], [*document.notes, *lines]))
    return text.getvalue().rstrip()
