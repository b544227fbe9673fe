"""The strategy for a budget of bits, bytes or bit operations: the best widths within it."""

import math
from collections.abc import Callable
from dataclasses import replace
from decimal import ROUND_CEILING, Context
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np

from onnxq.backends.onnx.blocks import PACKED_WIDTHS, pads_rows
from onnxq.errors import InputError
from onnxq.fit import fit
from onnxq.fit.blocks import scores_a_vocabulary
from onnxq.graph.builder import as_program
from onnxq.graph.layers import find_layers
from onnxq.graph.ops import op_of
from onnxq.job import Job
from onnxq.lower import lower, lower_and_place
from onnxq.options.base import flag_name
from onnxq.options.groups import BudgetOptions
from onnxq.place.arithmetic import macs
from onnxq.plan.budget import (
    Allocation,
    Budget,
    Outcome,
    allocate,
    extreme_plan,
    plans_within,
    stored_weights,
)
from onnxq.plan.fallback import with_fallback
from onnxq.plan.judge import Build, Selection, attempt, select
from onnxq.plan.losses import estimate_losses
from onnxq.spec import WIDTHS
from onnxq.spec.model import QuantizedModel
from onnxq.spec.plan import FLOAT, Choices, Plan, check_widths, widths_used

# Files of one plan differ by a few bytes with the numbers in them: equal constants are stored once.
_SIZE_MARGIN = 0.002
_CURVE_POINTS = 12
_LARGE_MODEL = 2**27  # bytes, from which a guess at the nodes' bytes errs by less than that margin
_BLOCK_NODE_BYTES = 600  # for each layer

Made = TypeVar("Made")


def best_within(job: Job, build: Build, options: BudgetOptions) -> Selection:
    # The widths are closed, so a fallback changes only arithmetic, and that only moves the size.
    make = partial(with_fallback, job, try_plan=partial(attempt, job, build))
    allocation, final = shrink_to_fit(job, allocate_bits(job, options), make, attrgetter("model"))
    settled = replace(allocation, choices=final.choices)
    return select(job, final, outcome_of(job, settled, final.model))


def allocate_bits(job: Job, options: BudgetOptions, weight_share: float = 1.0) -> Allocation:
    """The best widths for the budget in `options`. Refuses one that no widths can meet.

    Where inputs compete with the weights for it, `weight_share` of the weights' losses counts.
    """
    budget = budget_for(job, options)
    losses = estimate_losses(job, budget, mixed=may_mix_widths(job, options))
    if losses.inputs:
        own = {n: {b: weight_share * x for b, x in by.items()} for n, by in losses.weights.items()}
        losses = replace(losses, weights=own)
    first = Allocation(allocate(job, budget, losses, aim := _aim(job, budget)), budget, losses)
    if budget.kind != "size" or _is_calculated(job):
        return first
    # One trial file leaves the estimate within the margin, so that one real build is enough.
    size = written_size(job, _sketch(job, first.choices.plan))
    return first if size <= aim else _narrowed(job, first, size)


def may_mix_widths(job: Job, options: BudgetOptions) -> bool:
    """Within a layer. Where it is stored at its widest channel's width, that would save nothing."""
    return options.bit_choices is None and not job.scheme.target.stored_widths


def budget_for(job: Job, options: BudgetOptions) -> Budget:
    """With no budget among the options, one of size that all of the widest weights just meet."""
    choices, widths = job.choices, _widths(job, options, "weight_bits")
    # Other widths are unpacked as the model loads, and then save no memory and no time.
    packed = widths if options.bit_choices else tuple(b for b in widths if b in PACKED_WIDTHS)
    open_to = partial(Budget, widths=widths, block_widths=packed, block_size=job.options.block_size)
    if (limit := options.bitops) is not None:
        counts = {name: macs(layer, job.shapes) for name, layer in job.layers.items()}
        inputs = _widths(job, options, "input_bits")
        if isinstance(limit, tuple):
            uniform = Budget("bitops", 0, counts, limit[:1], limit[1:])
            limit = uniform.spent(extreme_plan(choices, uniform, widest=True))
        budget = Budget("bitops", limit, counts, widths, inputs)
    elif options.average_bits is not None:
        counts = stored_weights(job.layers, choices.plan)
        limit = math.floor(round(options.average_bits * sum(counts.values()), 4))
        budget = open_to("average_bits", limit, counts)
    else:
        lowered = find_layers(lower(job, choices.plan)[0].graph)
        rows = {name: n.columns for name, n in lowered.items() if pads_rows(n, job.scheme)}
        bare = open_to("size", 0, stored_weights(lowered, choices.plan), padded_rows=rows)
        widest = extreme_plan(choices, bare, widest=True)
        if _is_calculated(job):
            size = bare.spent(widest) + _calculated_overhead(job)
        else:
            size = written_size(job, _sketch(job, widest))
        budget = replace(bare, limit=int(options.size or size), overhead=size - bare.spent(widest))
    _check_reachable(job, options, budget)
    return budget


def shrink_to_fit(
    job: Job,
    allocation: Allocation,
    make: Callable[[Choices], Made],
    model_of: Callable[[Any], QuantizedModel] = lambda made: made,
) -> tuple[Allocation, Made]:
    """What `make` gives for the allocation, or for a narrower one if that file is too large."""
    while True:
        made, budget = make(allocation.choices), allocation.budget
        if budget.kind != "size" or (size := written_size(job, model_of(made))) <= budget.limit:
            return allocation, made
        if (narrower := _narrowed(job, allocation, size)).choices.plan == allocation.choices.plan:
            raise _out_of_reach(job, narrower.budget, size)
        allocation = narrower


def _narrowed(job: Job, allocation: Allocation, size: int) -> Allocation:
    """From now on, the allocation's plan costs the `size` that its file really had."""
    budget, losses = allocation.budget, allocation.losses
    budget = replace(
        budget, overhead=budget.overhead + size - budget.spent(allocation.choices.plan)
    )
    return Allocation(allocate(job, budget, losses, _aim(job, budget)), budget, losses)


def outcome_of(job: Job, allocation: Allocation, final: QuantizedModel) -> Outcome:
    """For a model that was built on the allocation's choices."""
    budget, losses, plan = allocation.budget, allocation.losses, allocation.choices.plan
    counts = stored_weights(find_layers(final.lowered.graph), job.choices.plan)
    sizes, size = Budget("size", 0, counts, ()), written_size(job, final)
    ends = [budget.spent(extreme_plan(job.choices, budget, widest)) for widest in (False, True)]
    limits = np.geomspace(max(ends[0], 1), max(ends[1], 1), _CURVE_POINTS)
    plans = plans_within(job, budget, losses, list(map(round, limits)), exact=False)
    rest = size - sizes.spent(plan)
    others = {allocation.point(job, other, rest + sizes.spent(other)) for other in plans}
    chosen = allocation.point(job, plan, size)
    curve = (others - {replace(chosen, chosen=False)}) | {chosen}
    unit = sum(budget.counts.values()) if budget.kind == "average_bits" else 0
    spent = size if budget.kind == "size" else budget.spent(plan)
    asked, reached = (round(n / unit, 4) if unit else n for n in (budget.limit, spent))
    rising = tuple(sorted(curve, key=attrgetter("megabytes", "error")))
    return Outcome(budget.kind, asked, reached, losses.blocked, rising)


def _aim(job: Job, budget: Budget) -> int:
    """A little under a limit on the size, unless the widest plan comes that near to it."""
    widest = budget.spent(extreme_plan(job.choices, budget, widest=True))
    tight = budget.kind == "size" and widest > budget.limit * (1 + _SIZE_MARGIN)
    return int(budget.limit * (1 - _SIZE_MARGIN)) if tight else budget.limit


def written_size(job: Job, model: QuantizedModel) -> int:
    with job.trial(model) as written:
        return written.bytes


def _out_of_reach(job: Job, budget: Budget, least: int) -> InputError:
    """The nearest budget is rounded up, so that it can be typed as it stands."""
    target, plan = job.scheme.target, job.choices.plan
    if (kept := sum(entry.weight_bits == FLOAT for entry in plan.values())) == len(plan):
        return InputError(
            "The budget cannot be met, since every layer keeps float weights. Leave fewer layers "
            "to --keep-float or the plan."
        )
    text = f"The budget cannot be met, even with {budget.widths[0]} bits wherever onnxq may choose."
    if (narrowest := min(target.stored_widths or target.weight_widths)) > min(WIDTHS):
        text += f" The target {target.name} has no weights under {narrowest} bits; others do."
    elif budget.widths[0] > narrowest:
        text += " --bit-choices allows no fewer."
    if kept:
        text += f" --keep-float or the plan leaves {kept} of {len(plan)} layers with float weights."
    if budget.kind == "average_bits":
        nearest = rounded_up(least / sum(budget.counts.values()))
    elif budget.kind == "bitops":
        nearest = _with_prefix(least)
    else:
        nearest = f"{_with_prefix(least * (1 + _SIZE_MARGIN))}B"
    return InputError(f"{text} The nearest that can is {flag_name(budget.kind)} {nearest}.")


def fixes_all(job: Job, options: BudgetOptions) -> bool:
    """Whether --plan leaves the budget no width to choose."""
    free = job.choices.open_weights or (options.bitops is not None and job.choices.open_inputs)
    return bool(options.plan) and not free


def _check_reachable(job: Job, options: BudgetOptions, budget: Budget) -> None:
    narrowest = extreme_plan(job.choices, budget, widest=False)
    least = budget.spent(narrowest)
    if budget.kind == "size" and least > 0.9 * budget.limit:  # too near to trust an estimate
        least = written_size(job, _sketch(job, narrowest))
    field, fixed = options.budget, fixes_all(job, options)
    if field and fixed and (least > budget.limit or not options.overrules("plan", field)):
        raise options.refusal(
            f"--plan fixes every layer, so {flag_name(field)} has nothing to choose. Leave one of "
            "them out, or remove weight_bits from the entries that the budget may set."
        )
    if least > budget.limit:
        raise _out_of_reach(job, budget, least)


def _is_calculated(job: Job) -> bool:
    """Whether the file's size follows from the plan so closely that no trial file is needed."""
    plan, large = job.choices.plan, job.source.bytes >= _LARGE_MODEL
    plain = all(entry.block_size or entry.weight_bits == FLOAT for entry in plan.values())
    return large and plain and job.scheme.scale_form.scales == "fixed"


def _calculated_overhead(job: Job) -> int:
    """All but the blocks: the graph, its constants, the channels' exponents, and any basis."""
    floats = {layer.weight_tensor.name: layer.weight.nbytes for layer in job.layers.values()}
    counts = stored_weights(job.layers, job.choices.plan)
    exponents = sum(job.layers[name].channels for name, count in counts.items() if count)
    graph = as_program(job.graph).nbytes - sum(floats.values())
    return graph + exponents + _basis_bytes(job) + _BLOCK_NODE_BYTES * len(job.layers)


def _basis_bytes(job: Job) -> int:
    """A vocabulary's product gets a float16 matrix and a bias, and a tied table another matrix."""
    layers, plan = job.layers.values(), job.choices.plan
    heads = [n for n in layers if plan[n.name].block_size and op_of(n.node).product]
    heads = [layer for layer in heads if job.thorough and scores_a_vocabulary(layer)]
    return sum(2 * n.columns**2 * len(n.sharers) + 4 * (n.channels + n.columns) for n in heads)


def _sketch(job: Job, plan: Plan) -> QuantizedModel:
    """A rough fit on one batch gives a file of the same layout."""
    lowered, placement = lower_and_place(job, plan)
    return fit(lowered, placement, job.samples.first(1), job.scheme, thorough=False)


def _widths(job: Job, options: BudgetOptions, side: str) -> tuple[int, ...]:
    """Those that the target and --bit-choices leave for one side of a plan's entries."""
    choices, target = job.choices, job.scheme.target
    allowed = target.weight_widths if side == "weight_bits" else target.input_widths
    free = choices.open_weights if side == "weight_bits" else choices.open_inputs
    if (wanted := options.bit_choices) is None:
        return target.stored_widths if side == "weight_bits" and target.stored_widths else allowed
    check_widths("--bit-choices asks for", wanted, allowed, target)
    for name, entry in choices.plan.items():
        given = widths_used(getattr(entry, side)) - {max(allowed)}  # as the model's inputs have
        if name not in free and (extra := sorted(given - set(wanted))):
            raise InputError(
                f"The plan gives {name!r} {extra[0]} bits, which --bit-choices leaves out. "
                "Change one of the two."
            )
    return tuple(sorted(set(wanted)))


def _with_prefix(count: float) -> str:
    power = min(int(math.log10(max(count, 1))) // 3, 4)
    return rounded_up(count / 1000**power) + ("", "k", "M", "G", "T")[power]


def rounded_up(value: float) -> str:
    return f"{float(Context(3, ROUND_CEILING).create_decimal(repr(value))):g}"
