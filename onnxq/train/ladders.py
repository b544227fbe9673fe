"""Each layer's lattice and input grid at every width that the search may give it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from onnxq.calibrate.sensitivity import Fisher
from onnxq.calibrate.statistics import observe
from onnxq.fit.layers import LayerForm
from onnxq.graph.interface import Array
from onnxq.graph.layers import find_layers
from onnxq.numerics.qparams import QParams
from onnxq.numerics.ranges import search_qparams
from onnxq.numerics.weights import WeightQParams, choose_weight_qparams
from onnxq.spec.model import Placement, Quantizer
from onnxq.spec.plan import WeightBits, bits_per_weight
from onnxq.train.qat import QatTrainer
from onnxq.train.widths import SearchSpace


@dataclass(frozen=True)
class Rungs:
    """By layer, and then by width."""

    steps: Mapping[str, Mapping[int, Array]]  # of the weights
    activations: Mapping[str, Mapping[int, QParams]]  # of the input

    @classmethod
    def of(cls, base: QatTrainer, dials: SearchSpace, gains: Fisher) -> "Rungs":
        job, graph = base.job, base.lowered.graph
        layers, scheme = find_layers(graph), job.scheme
        tensors = [layers[name].input for name, side in dials.dials if side == "input_bits"]
        histograms = observe(graph, job.samples, tensors, gains.of, [], False).histograms
        steps, activations = dict[str, dict[int, Array]](), dict[str, dict[int, QParams]]()
        for dial in dials.dials:
            name, widths = dial.layer, dials.allowed(dial)
            if dial.side == "input_bits":
                spread, spec = histograms[layers[name].input.name], scheme.target.activations
                activations[name] = {
                    b: search_qparams(spread, spec.with_bits(b), scheme.scale_form) for b in widths
                }
            else:
                learner = base.learners[name]
                rows, rules = learner.numbers(base.first).latent, learner.form.rules
                steps[name] = {
                    bits: choose_weight_qparams(
                        rows, np.full((1, 1, 1), bits, np.uint8), rules
                    ).scales
                    for bits in widths
                }
        return cls(steps, activations)


@dataclass(frozen=True)
class Ladders:
    """At a layer's fitted width they are the fitted ones."""

    base: QatTrainer
    placement: Placement  # in which each of `inputs` is a grid that one layer alone reads
    inputs: Mapping[str, Quantizer]
    rungs: Rungs

    @classmethod
    def of(cls, base: QatTrainer, rungs: Rungs) -> "Ladders":
        layers = find_layers(base.lowered.graph)
        inputs = {
            name: Quantizer((layers[name].input,), spec)
            for name, spec in base.lowered.input_specs.items()
            if name in rungs.activations or spec.narrow
        }
        return cls(base, _with_own_inputs(base.placement, inputs), inputs, rungs)

    def weights(self, name: str, bits: WeightBits | None) -> tuple[LayerForm, WeightQParams]:
        """None stands for the fitted widths. The bias stays real: the input has no one step."""
        form, fitted = (
            replace(self.base.learners[name].form, input_scale=None),
            self.base.lattices[name],
        )
        if (by_weight := bits_per_weight(form.layer, bits)) is None:
            return form, fitted
        widths, steps = form.layer.rows(by_weight)[..., :1], fitted.scales
        for width in np.unique(widths[widths != fitted.bits]).tolist():
            steps = np.where(
                (widths == width) & (fitted.bits != width), self.rungs.steps[name][width], steps
            )
        lattice = form.rules.qparams(steps, widths, fitted.strides)
        return replace(form, bits=by_weight), lattice

    def qparams(self, name: str, bits: int) -> QParams:
        if bits == self.inputs[name].spec.bits:
            return self.base.activations[self.base.placement.reads[name][0]]
        return self.rungs.activations[name][bits]


def _with_own_inputs(placement: Placement, inputs: Mapping[str, Quantizer]) -> Placement:
    """Only layers read a narrow grid, so their own ones stand in for all of those."""
    reads = {
        name: {
            index: quantizer for index, quantizer in operands.items() if not quantizer.spec.narrow
        }
        for name, operands in placement.reads.items()
    }
    quantized = {
        name: quantizer
        for name, quantizer in placement.quantized.items()
        if not quantizer.spec.narrow
    }
    return Placement(
        reads | {name: {0: quantizer} for name, quantizer in inputs.items()}, quantized
    )
