"""From a conversion and the options of a budget to the best widths within it."""

import math
from dataclasses import dataclass, replace
from decimal import ROUND_CEILING, Context

from onnxq.calibrate.samples import Samples
from onnxq.commands.conversion import Conversion
from onnxq.data import Dataset
from onnxq.errors import InputError
from onnxq.graph.layers import find_layers
from onnxq.job import build, lower_and_place
from onnxq.options.base import flag_name
from onnxq.options.groups import BudgetOptions
from onnxq.place.arithmetic import macs
from onnxq.plan.allocator import Losses, allocate, extreme_plan
from onnxq.plan.budget import Budget, stored_weights
from onnxq.plan.defaults import Choices, check_widths
from onnxq.plan.losses import estimate_losses
from onnxq.spec import WIDTHS
from onnxq.spec.model import QuantizedModel
from onnxq.spec.plan import FLOAT, Plan, widths_used

# Files of one plan differ by a few bytes with the numbers in them: equal constants are stored once.
_SIZE_MARGIN = 0.002
_JUDGING_SHARE = 4  # one sample in four is kept from the trial roundings


@dataclass(frozen=True)
class Allocation:
    choices: Choices
    budget: Budget
    losses: Losses


def allocate_bits(
    conversion: Conversion, options: BudgetOptions, mixed: bool = False, weight_share: float = 1.0
) -> Allocation:
    """The best widths for the budget in `options`. Refuses one that no widths can meet.

    With `mixed`, the channels of a large layer may have two neighbouring widths. Where inputs
    compete with the weights for the budget, `weight_share` of the weights' losses counts.
    """
    budget = budget_for(conversion, options)
    losses = losses_for(conversion, budget, mixed)
    if losses.inputs:
        losses = losses.discounted(weight_share)
    if budget.kind == "size":
        return fit_size(conversion, budget, losses)
    layers = find_layers(conversion.job.graph)
    return Allocation(allocate(layers, conversion.choices, budget, losses), budget, losses)


def budget_for(conversion: Conversion, options: BudgetOptions) -> Budget:
    """With no budget among the options, one of size that all of the widest weights just meet."""
    job, choices = conversion.job, conversion.choices
    layers, target = find_layers(job.graph), job.scheme.target
    widths = _widths(conversion, options, target.weight_widths, "weight_bits")
    if options.bitops is not None:
        counts = {name: macs(layer, job.shapes) for name, layer in layers.items()}
        inputs = _widths(conversion, options, target.input_widths, "input_bits")
        budget = Budget("bitops", 0, counts, widths, inputs)
        limit = options.bitops
        if isinstance(limit, tuple):
            uniform = replace(budget, widths=limit[:1], input_widths=limit[1:])
            limit = budget.spent(extreme_plan(choices, uniform, widest=True))
    elif options.average_bits is not None:
        budget = Budget("average_bits", 0, stored_weights(layers, choices.plan), widths)
        limit = math.floor(round(options.average_bits * sum(budget.counts.values()), 4))
    else:
        budget = size_budget(conversion, widths)
        limit = int(options.size or budget.limit)
    budget = replace(budget, limit=limit)
    _check_reachable(conversion, options, budget)
    return budget


def size_budget(conversion: Conversion, widths: tuple[int, ...]) -> Budget:
    job, choices = conversion.job, conversion.choices
    lowered = find_layers(lower_and_place(job, choices.plan)[0].graph)
    budget = Budget("size", 0, stored_weights(lowered, choices.plan), widths)
    widest = extreme_plan(choices, budget, widest=True)
    size = _sketched_size(conversion, widest)
    return replace(budget, limit=size, overhead=size - budget.spent(widest))


def losses_for(conversion: Conversion, budget: Budget, mixed: bool) -> Losses:
    job, options = conversion.job, conversion.options
    data = conversion.seen.take(job.samples.count)
    cut = len(data) - max(len(data) // _JUDGING_SHARE, 1)

    def read(part: Dataset) -> Samples:
        size, specs = max(job.samples.counts), job.samples.specs
        return Samples.read(job.graph, job.shapes, part, size, options.seed, specs=specs)

    rounding = read(data.take(cut)) if cut else None
    judging = read(replace(data, order=data.order[cut:]))
    losses = estimate_losses(job, conversion.choices, budget, rounding, judging)
    return losses if mixed else replace(losses, bands={})


def fit_size(conversion: Conversion, budget: Budget, losses: Losses) -> Allocation:
    """Allocate, and correct the estimate of the size, until a sketch of the file fits."""
    layers, choices = find_layers(conversion.job.graph), conversion.choices
    narrowest, widest = (extreme_plan(choices, budget, widest) for widest in (False, True))
    aim = budget.limit
    if budget.spent(widest) > aim * (1 + _SIZE_MARGIN):
        aim = int(aim * (1 - _SIZE_MARGIN))
    while True:
        chosen = allocate(layers, choices, replace(budget, limit=aim), losses)
        size = _sketched_size(conversion, chosen.plan)
        if size <= aim or budget.spent(chosen.plan) <= budget.spent(narrowest):
            return Allocation(chosen, budget, losses)
        budget = corrected(budget, chosen.plan, size)


def corrected(budget: Budget, plan: Plan, size: int) -> Budget:
    """The budget under which the plan costs what its file really did."""
    return replace(budget, overhead=budget.overhead + size - budget.spent(plan))


def written_size(conversion: Conversion, quantization: QuantizedModel) -> int:
    with conversion.trial(quantization) as written:
        return written.bytes


def out_of_reach(conversion: Conversion, budget: Budget, least: int) -> InputError:
    """The nearest budget is rounded up, so that it can be typed as it stands."""
    if all(entry.weight_bits == FLOAT for entry in conversion.choices.plan.values()):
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
        f"{_obstacles(conversion, budget)}The nearest that can is {nearest}."
    )


def _obstacles(conversion: Conversion, budget: Budget) -> str:
    """The options that hold the cost up, in sentences that each end with a space."""
    target, plan, text = conversion.job.scheme.target, conversion.choices.plan, ""
    if (narrowest := min(target.weight_widths)) > min(WIDTHS):
        text += f"The target {target.name} has no weights under {narrowest} bits; others do. "
    elif budget.widths[0] > narrowest:
        text += "--bit-choices allows no fewer. "
    if kept := sum(entry.weight_bits == FLOAT for entry in plan.values()):
        text += f"--keep-float or the plan leaves {kept} of {len(plan)} layers with float weights. "
    return text


def _check_reachable(conversion: Conversion, options: BudgetOptions, budget: Budget) -> None:
    narrowest = extreme_plan(conversion.choices, budget, widest=False)
    least = budget.spent(narrowest)
    if budget.kind == "size" and least > 0.9 * budget.limit:  # too near to trust an estimate
        least = _sketched_size(conversion, narrowest)
    choices, field = conversion.choices, options.budget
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
        raise out_of_reach(conversion, budget, least)


def _sketched_size(conversion: Conversion, plan: Plan) -> int:
    """A rough fit on one batch gives a file of the same layout."""
    job = conversion.job

    sketch = build(replace(job, thorough=False, samples=job.samples.first(1)), plan)
    return written_size(conversion, sketch)


def _widths(
    conversion: Conversion, options: BudgetOptions, allowed: tuple[int, ...], side: str
) -> tuple[int, ...]:
    if options.bit_choices is None:
        return allowed
    wanted, choices = set(options.bit_choices), conversion.choices
    check_widths("--bit-choices asks for", wanted, allowed, conversion.job.scheme)
    free = choices.open_weights if side == "weight_bits" else choices.open_inputs
    for name, entry in choices.plan.items():
        given = widths_used(getattr(entry, side)) - {8}  # the model's own inputs stay at 8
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
