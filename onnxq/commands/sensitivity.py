"""`onnxq sensitivity`."""

from typing import Any

from onnxq.calibrate import open_samples
from onnxq.calibrate.decoders import enough_rows
from onnxq.calibrate.plausibility import plausible
from onnxq.calibrate.specs import check_kinds
from onnxq.data import DataSource
from onnxq.files import PathLike
from onnxq.graph.layers import find_layers
from onnxq.graph.read import ModelSource, model_files, read_model
from onnxq.options.commands import SensitivityOptions
from onnxq.options.config import resolve
from onnxq.options.groups import SAMPLES
from onnxq.plan.sensitivity import rank_layers, save_values, with_plan
from onnxq.prepare import prepare_model
from onnxq.publish.outputs import REPORT, VALUES, check_outputs, plan_outputs
from onnxq.report.html import write_page
from onnxq.report.listings import Sensitivity
from onnxq.spec.plan import load_plan, masks_path, save_plan
from onnxq.verify.equivalence import Reference

_DECODER_TOKENS = 2048


def sensitivity(
    model: ModelSource,
    data: DataSource | None = None,
    output: PathLike | None = None,
    **options: Any,
) -> Sensitivity:
    """Rank the layers by the loss's derivative at their weights, and with a threshold make a plan.

    The options are those of the command, with underscores; `--from` is `from_`.
    """
    chosen = resolve(SensitivityOptions, {"data": data, "output": output, **options})
    source = chosen.require("data")
    read = [chosen.from_, masks_path(chosen.from_)] if chosen.from_ else []
    written = [(chosen.save, VALUES), (chosen.report, REPORT)]
    files = model_files(model)
    inputs = [*files, *chosen.inputs, *read]
    check_outputs(written + plan_outputs(chosen.output), inputs, chosen.overwrite)
    original, graph = prepare_model(read_model(model), {})
    check_kinds(chosen.output_kind, original.proto)
    start = load_plan(chosen.from_, find_layers(graph)) if chosen.from_ else None
    drawn = open_samples(
        source,
        chosen,
        [original.proto],
        limit=chosen.max_samples or SAMPLES,
        seed=chosen.seed,
        runnable=original,
        near=[original.path],
    )
    drawn = drawn.take(chosen.max_samples or enough_rows(drawn, _DECODER_TOKENS, 1))
    graph = Reference(original, drawn).faithful_graph(graph)
    ranking = rank_layers(graph, plausible(drawn, original, graph, chosen), chosen)
    if chosen.threshold:
        ranking = with_plan(ranking, find_layers(graph), chosen, start)
    if chosen.save:
        save_values(ranking.values, chosen.save)
    if chosen.output and ranking.plan is not None:
        save_plan(ranking.plan, chosen.output)
    result = Sensitivity(**vars(ranking), saved=chosen.save, output=chosen.output)
    if chosen.report:
        write_page(chosen.report, result.document(), chosen, [files[0] if files else None])
    return result
