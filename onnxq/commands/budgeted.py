"""Building the best model within a budget of bits, bytes or bit operations."""

from dataclasses import replace

from onnxq.commands.attempts import rescued
from onnxq.commands.budgets import allocate_bits, corrected, fit_size, out_of_reach, written_size
from onnxq.commands.conversion import Conversion
from onnxq.commands.outcome import Outcome, outcome_of
from onnxq.options.groups import BudgetOptions
from onnxq.plan.allocator import extreme_plan
from onnxq.plan.fallback import Attempt, Tryer


def best_within(
    conversion: Conversion, options: BudgetOptions, try_plan: Tryer
) -> tuple[Attempt, Outcome]:
    allocation = allocate_bits(conversion, options, mixed=options.bit_choices is None)
    while True:
        # The widths are closed, so a rescue changes only arithmetic, and that only moves the size.
        final = rescued(conversion, allocation.choices, try_plan)
        budget, plan = allocation.budget, allocation.choices.plan
        size = written_size(conversion, final.built)
        if budget.kind != "size" or size <= budget.limit:
            settled = replace(allocation, choices=final.choices)
            return final, outcome_of(conversion, settled, final.built, size)
        if budget.spent(plan) <= budget.spent(extreme_plan(conversion.choices, budget, False)):
            raise out_of_reach(conversion, budget, size)
        allocation = fit_size(conversion, corrected(budget, plan, size), allocation.losses)
