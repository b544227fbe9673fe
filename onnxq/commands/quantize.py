"""`onnxq quantize`."""

from functools import partial
from typing import Any

from onnxq.data import DataSource
from onnxq.files import PathLike
from onnxq.graph.read import ModelSource
from onnxq.options.commands import QuantizeOptions
from onnxq.options.config import resolve
from onnxq.pipeline import convert
from onnxq.plan.fallback import default_strategy
from onnxq.plan.judge import Strategy
from onnxq.plan.max_drop import smallest_within
from onnxq.plan.within_budget import best_within
from onnxq.plan.without_data import without_data
from onnxq.publish.outputs import check_paths
from onnxq.report.quantize import Quantized
from onnxq.verify.scorer import Scorer


def strategy_for(options: QuantizeOptions) -> Strategy:
    if options.data is None:
        return without_data
    if options.budget is None:
        return default_strategy
    return partial(
        smallest_within if options.budget == "max_drop" else best_within, options=options
    )


def quantize(
    model: ModelSource,
    data: DataSource | None = None,
    output: PathLike | None = None,
    **options: Any,
) -> Quantized:
    """Quantize `model`, calibrating on `data`, and measure the written file on onnxruntime.

    Without `data`, the weights become small, matrix products get dynamic scales where that is
    faster, and the accuracy is not measured.

    The options are those of the command, with underscores. Without `output`, the result holds the
    model. Raises InputError for bad input, and AccuracyError where no file was written because a
    limit was missed.
    """
    chosen = resolve(QuantizeOptions, {"data": data, "output": output, **options})
    chosen.check_need_of_data()
    check_paths(model, chosen)
    Scorer.of(chosen)  # a fault in it shows before the work starts
    return convert(model, chosen, strategy_for(chosen))
