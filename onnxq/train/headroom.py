"""Room on an output's grid for the logits that labels will teach."""

from dataclasses import replace

from onnxq.numerics.grid import Grid
from onnxq.numerics.steps import StepForm
from onnxq.pipeline import Quantization
from onnxq.scheme.placement import Site
from onnxq.train.objective import Objective


def roomy_grids(start: Quantization, objective: Objective, form: StepForm) -> dict[Site, Grid]:
    """The fitted grids, with that of the logits wide enough for a confident answer.

    A head that knows little of the labels has small logits. They outgrow their grid faster than it
    can learn, and then tie at its ends.
    """
    grids, placement = dict(start.encodings.grids), start.placement
    site, finest = placement.coded.get(objective.outputs[0]), objective.finest_logit_step
    # A layer's bias counts in steps of its input, so that grid must stay.
    read = {placement.reads[name][0] for name in start.lowered.input_bits}
    if site and site not in read and grids[site].step < finest:
        grids[site] = replace(grids[site], step=float(form.snap(finest)))
    return grids
