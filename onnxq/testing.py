"""An assertion for users' own test suites. It needs no test framework."""

from collections.abc import Sequence
from typing import Any

from onnxq.commands.check import Checked, limits_of, run_check
from onnxq.data import DataSource
from onnxq.errors import InputError, printable
from onnxq.graph.read import ModelSource
from onnxq.options.commands import CheckOptions
from onnxq.options.config import resolve
from onnxq.verify import figures
from onnxq.verify.layers import noisiest

__all__ = ["assert_accuracy"]


def assert_accuracy(
    float_model: ModelSource, quantized: ModelSource, data: DataSource | None = None, **options: Any
) -> Checked:
    """Raise AssertionError if the quantized model misses a limit, or is worse than the baseline.

    The options are those of `onnxq.check`. At least one of `baseline`, `max_drop`, `min_sqnr` and
    `min_agreement` is needed. A check that cannot be made raises InputError.
    `update_baseline` only writes a baseline that is missing, and then fails.
    """
    __tracebackhide__ = True  # pytest then points at the caller's line
    chosen = resolve(CheckOptions, {"data": data, **options})
    if not (chosen.baseline or limits_of(chosen)):
        raise InputError(
            "assert_accuracy has nothing to assert. Give baseline, max_drop, min_sqnr or "
            "min_agreement."
        )
    # Left in a test, update_baseline would let any model pass, and then be the model to match.
    if chosen.update_baseline and chosen.require("baseline").exists():
        chosen = chosen.model_copy(update={"update_baseline": False})
    result = run_check(float_model, quantized, chosen, explain=True)
    if not result.passed:
        raise AssertionError("\n".join(map(printable, _explanation(result, chosen))))
    if result.baseline_written:
        raise AssertionError(
            f"The baseline {printable(str(chosen.baseline))} was written, so nothing was compared. "
            "Commit it, and remove update_baseline."
        )
    return result


def _explanation(result: Checked, chosen: CheckOptions) -> list[str]:
    lines = [*result.failures, "", f"{figures.samples_text(result)}:"]
    lines += _aligned([figures.HEADERS, *figures.comparison_rows(result)])
    if noisiest(result.layers):
        lines += ["", figures.entry_text(result.layers)]
        lines.append("Give such layers more bits in a plan, or leave them out with --keep-float.")
    if any(change.regressed for change in result.changes):
        lines.append(
            f"To accept the change, rewrite {chosen.baseline} with `onnxq check --update-baseline`."
        )
    if chosen.report:
        lines.append(f"The report is in {chosen.report}.")
    return lines


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [("  " + "  ".join(map(str.ljust, row, widths))).rstrip() for row in rows]
