"""A budget's outcome, as sentences."""

from collections import Counter
from collections.abc import Mapping

from onnxq.plan.outcome import Outcome
from onnxq.verify.limits import Drop


def outcome_lines(outcome: Outcome) -> list[str]:
    asked, reached = outcome.asked, outcome.reached
    if outcome.drop:
        lines = _drop_lines(outcome.drop, asked)
    elif outcome.kind == "average_bits":
        lines = [f"Budget: {asked:.4g} bits per weight. Reached: {reached:.4g}."]
    else:
        unit = "bytes" if outcome.kind == "size" else "bit operations"
        lines = [f"Budget: {asked:,} {unit}. Reached: {reached:,} ({reached / max(asked, 1):.1%})."]
    return [*blocked_lines(outcome.blocked), *lines]


def blocked_lines(blocked: Mapping[str, str]) -> list[str]:
    return [
        f"There is no gradient rule for {op}, so {count} layer{' was' if count == 1 else 's were'} "
        "judged by measured forward error."
        for op, count in Counter(blocked.values()).items()
    ]


def _drop_lines(drop: Drop, limit: float) -> list[str]:
    head = f"Budget: a drop of {limit:g} in {drop.measure}. Reached on {drop.samples} samples:"
    if drop.interval is None:
        return [
            f"{head} {drop.points:.4g}. Your metric was measured on those samples alone, and has "
            "no confidence interval."
        ]
    low, high = drop.interval
    lines = [f"{head} {drop.points:.2f} points (95% interval: {low:.2f} to {high:.2f})."]
    if drop.too_few_for(limit):
        lines.append(
            f"The evaluation data is too small to tell a drop of {limit:g} from none. "
            "Four times the samples would halve the interval."
        )
    return lines
