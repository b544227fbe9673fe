"""The strategy for a budget of bits, bytes or bit operations: the best widths within it."""

import math
from collections.abc import Callable
from dataclasses import replace
from decimal import ROUND_CEILING, Context
from functools import partial
from typing import Any, TypeVar

from onnxq.calibrate.samples import Samples
from onnxq.data import Dataset
from onnxq.errors import InputError
from onnxq.fit import fit
from onnxq.graph.layers import find_layers
from onnxq.job import Job
from onnxq.lower import lower_and_place
from onnxq.options.base import flag_name
from onnxq.options.groups import BudgetOptions
from onnxq.place.arithmetic import macs
from onnxq.plan.allocator import Allocation, Losses, allocate, extreme_plan
from onnxq.plan.budget import Budget, stored_weights
from onnxq.plan.fallback import with_fallback
from onnxq.plan.judge import Build, Selection, attempt, select
from onnxq.plan.losses import estimate_losses
from onnxq.plan.outcome import outcome_of
from onnxq.plan.scheme import check_widths
from onnxq.spec import WIDTHS
from onnxq.spec.model import QuantizedModel
from onnxq.spec.plan import FLOAT, Choices, Plan, widths_used

# Files of one plan differ by a few bytes with the numbers in them: equal constants are stored once.
_SIZE_MARGIN = 0.002
_JUDGING_SHARE = 4  # one sample in four is kept from the trial roundings


Made = TypeVar("Made")


def best_within(job: Job, build: Build, options: BudgetOptions) -> Selection:
    # The widths are closed, so a fallback changes only arithmetic, and that only moves the size.
    first = allocate_bits(job, options, mixed=options.bit_choices is None)
    make = partial(with_fallback, job, try_plan=partial(attempt, job, build))
    allocation, final = shrink_to_fit(job, first, make, lambda tried: tried.model)
    settled, size = replace(allocation, choices=final.choices), written_size(job, final.model)
    return select(job, final, outcome_of(job, settled, final.model, size))


def allocate_bits(
    job: Job, options: BudgetOptions, mixed: bool = False, weight_share: float = 1.0
) -> Allocation:
    """The best widths for the budget in `options`. Refuses one that no widths can meet.

    With `mixed`, the channels of a large layer may have two neighbouring widths. Where inputs
    compete with the weights for the budget, `weight_share` of the weights' losses counts.
    """
    budget = budget_for(job, options)
    losses = losses_for(job, budget, mixed)
    if losses.inputs:
        losses = losses.discounted(weight_share)
    sketch = partial(_sketch, job)
    return shrink_to_fit(job, _allocated(job, budget, losses), sketch, limit=_aim(job, budget))[0]


def budget_for(job: Job, options: BudgetOptions) -> Budget:
    """With no budget among the options, one of size that all of the widest weights just meet."""
    choices = job.choices
    layers, target = find_layers(job.graph), job.scheme.target
    widths = _widths(job, options, target.weight_widths, "weight_bits")
    if options.bitops is not None:
        counts = {name: macs(layer, job.shapes) for name, layer in layers.items()}
        inputs = _widths(job, options, target.input_widths, "input_bits")
        budget = Budget("bitops", 0, counts, widths, inputs)
        limit = options.bitops
        if isinstance(limit, tuple):
            uniform = replace(budget, widths=limit[:1], input_widths=limit[1:])
            limit = budget.spent(extreme_plan(choices, uniform, widest=True))
    elif options.average_bits is not None:
        budget = Budget("average_bits", 0, stored_weights(layers, choices.plan), widths)
        limit = math.floor(round(options.average_bits * sum(budget.counts.values()), 4))
    else:
        budget = size_budget(job, widths)
        limit = int(options.size or budget.limit)
    budget = replace(budget, limit=limit)
    _check_reachable(job, options, budget)
    return budget


def size_budget(job: Job, widths: tuple[int, ...]) -> Budget:
    choices = job.choices
    lowered = find_layers(lower_and_place(job, choices.plan)[0].graph)
    budget = Budget("size", 0, stored_weights(lowered, choices.plan), widths)
    widest = extreme_plan(choices, budget, widest=True)
    size = _sketched_size(job, widest)
    return replace(budget, limit=size, overhead=size - budget.spent(widest))


def losses_for(job: Job, budget: Budget, mixed: bool) -> Losses:
    options = job.options
    data = job.seen.take(job.samples.count)
    cut = len(data) - max(len(data) // _JUDGING_SHARE, 1)

    def read(part: Dataset) -> Samples:
        size, specs = max(job.samples.counts), job.samples.specs
        return Samples.read(job.graph, job.shapes, part, size, options.seed, specs=specs)

    rounding = read(data.take(cut)) if cut else None
    judging = read(replace(data, order=data.order[cut:]))
    losses = estimate_losses(job, job.choices, budget, rounding, judging)
    return losses if mixed else replace(losses, bands={})


def shrink_to_fit(
    job: Job,
    allocation: Allocation,
    make: Callable[[Choices], Made],
    model_of: Callable[[Any], QuantizedModel] = lambda made: made,
    limit: int | None = None,
) -> tuple[Allocation, Made]:
    """What `make` gives for the allocation, or for a narrower one if that file is too large.

    The narrowest file may pass a `limit` under the budget's own, but never the budget.
    """
    while True:
        made, budget, plan = make(allocation.choices), allocation.budget, allocation.choices.plan
        if budget.kind != "size":
            return allocation, made
        if (size := written_size(job, model_of(made))) <= (limit or budget.limit):
            return allocation, made
        # From now on, the plan costs what its file really did.
        corrected = replace(budget, overhead=budget.overhead + size - budget.spent(plan))
        narrower = _allocated(job, corrected, allocation.losses)
        if narrower.choices.plan != plan:
            allocation = narrower
        elif size > budget.limit:
            raise out_of_reach(job, budget, size)
        else:
            return allocation, made


def _allocated(job: Job, budget: Budget, losses: Losses) -> Allocation:
    aimed = replace(budget, limit=_aim(job, budget))
    return Allocation(allocate(find_layers(job.graph), job.choices, aimed, losses), budget, losses)


def _aim(job: Job, budget: Budget) -> int:
    """A little under a limit on the size, unless the widest plan comes that near to it."""
    widest = budget.spent(extreme_plan(job.choices, budget, widest=True))
    tight = budget.kind == "size" and widest > budget.limit * (1 + _SIZE_MARGIN)
    return int(budget.limit * (1 - _SIZE_MARGIN)) if tight else budget.limit


def written_size(job: Job, model: QuantizedModel) -> int:
    with job.trial(model) as written:
        return written.bytes


def out_of_reach(job: Job, budget: Budget, least: int) -> InputError:
    """The nearest budget is rounded up, so that it can be typed as it stands."""
    if all(entry.weight_bits == FLOAT for entry in job.choices.plan.values()):
        return InputError(
            "The budget cannot be met, since every layer keeps float weights. Leave fewer layers "
            "to --keep-float or the plan."
        )
    if budget.kind == "average_bits":
        nearest = f"--average-bits {rounded_up(least / sum(budget.counts.values()))}"
    elif budget.kind == "bitops":
        nearest = f"--bitops {_with_prefix(least)}"
    else:
        nearest = f"--size {_with_prefix(least * (1 + _SIZE_MARGIN))}B"
    return InputError(
        f"The budget cannot be met, even with {budget.widths[0]} bits wherever onnxq may choose. "
        f"{_obstacles(job, budget)}The nearest that can is {nearest}."
    )


def _obstacles(job: Job, budget: Budget) -> str:
    """The options that hold the cost up, in sentences that each end with a space."""
    target, plan, text = job.scheme.target, job.choices.plan, ""
    if (narrowest := min(target.weight_widths)) > min(WIDTHS):
        text += f"The target {target.name} has no weights under {narrowest} bits; others do. "
    elif budget.widths[0] > narrowest:
        text += "--bit-choices allows no fewer. "
    if kept := sum(entry.weight_bits == FLOAT for entry in plan.values()):
        text += f"--keep-float or the plan leaves {kept} of {len(plan)} layers with float weights. "
    return text


def _check_reachable(job: Job, options: BudgetOptions, budget: Budget) -> None:
    narrowest = extreme_plan(job.choices, budget, widest=False)
    least = budget.spent(narrowest)
    if budget.kind == "size" and least > 0.9 * budget.limit:  # too near to trust an estimate
        least = _sketched_size(job, narrowest)
    choices, field = job.choices, options.budget
    free = choices.open_weights or (budget.kind == "bitops" and choices.open_inputs)
    if (
        options.plan
        and field
        and not free
        and (least > budget.limit or not options.overrules("plan", field))
    ):
        raise options.refusal(
            f"--plan fixes every layer, so {flag_name(field)} has nothing to choose. Leave one of "
            "them out, or remove weight_bits from the entries that the budget may set."
        )
    if least > budget.limit:
        raise out_of_reach(job, budget, least)


def _sketch(job: Job, choices: Choices) -> QuantizedModel:
    """A rough fit on one batch gives a file of the same layout."""
    lowered, placement = lower_and_place(job, choices.plan)
    return fit(lowered, placement, job.samples.first(1), job.scheme, thorough=False)


def _sketched_size(job: Job, plan: Plan) -> int:
    return written_size(job, _sketch(job, replace(job.choices, plan=plan)))


def _widths(
    job: Job, options: BudgetOptions, allowed: tuple[int, ...], side: str
) -> tuple[int, ...]:
    if options.bit_choices is None:
        return allowed
    wanted, choices = set(options.bit_choices), job.choices
    check_widths("--bit-choices asks for", wanted, allowed, job.scheme)
    free = choices.open_weights if side == "weight_bits" else choices.open_inputs
    for name, entry in choices.plan.items():
        given = widths_used(getattr(entry, side)) - {max(allowed)}  # as the model's inputs have
        if name not in free and (extra := sorted(given - wanted)):
            raise InputError(
                f"The plan gives {name!r} {extra[0]} bits, which --bit-choices leaves out. "
                "Change one of the two."
            )
    return tuple(sorted(wanted))


def _with_prefix(count: float) -> str:
    power = min(int(math.log10(max(count, 1))) // 3, 4)
    return rounded_up(count / 1000**power) + ("", "k", "M", "G", "T")[power]


def rounded_up(value: float) -> str:
    return f"{float(Context(3, ROUND_CEILING).create_decimal(repr(value))):g}"
