"""The loss of a setting on one batch, and its gradient."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.fit.samples import Samples
from onnxq.gradient import Backprop
from onnxq.graph.builder import tensor_info
from onnxq.graph.interface import Array
from onnxq.scheme.placement import Placement, Site
from onnxq.train.loss import LossNodes
from onnxq.train.objective import Lesson, Objective
from onnxq.train.simulate import Setting, Simulation


@dataclass(frozen=True)
class Slopes:
    """Gradients summed over the samples. What no gradient reaches is left out."""

    loss: float  # the mean
    weights: dict[str, Array]
    biases: dict[str, Array]
    log_steps: dict[Site, float]
    shares: dict[Site, float]


class SlopeFinder:
    def __init__(
        self,
        graph: gs.Graph,
        placement: Placement,
        like: Setting,
        objective: Objective,
        samples: Samples,
    ) -> None:
        given = {value.name for value in samples.declared}
        self._model = model = Simulation(graph, placement, like, given)
        self._loss = LossNodes.write(model.builder, objective)
        numbers = [tensor_info(name, np.float32, v.shape) for name, v in model.feed(like).items()]
        steps = [
            grid.step for site, grids in model.grids.items() if not site.gate for grid in grids
        ]
        self._backprop = Backprop(
            model.builder,
            [*samples.declared, *numbers, *self._loss.inputs],
            [self._loss.total],
            [*model.weights.values(), *model.biases.values(), *steps, *model.shares.values()],
            objective.outputs,
            overrides=model.overrides,
            arena=True,
        )

    @property
    def blocked(self) -> dict[str, str]:
        """The layers that no gradient reached, each with the op in the way."""
        ops = self._backprop.blocked
        return {layer: ops[name] for layer, name in self._model.weights.items() if name in ops}

    def find(self, setting: Setting, lessons: Iterable[Lesson]) -> Slopes:
        model, numbers = self._model, self._model.feed(setting)
        totals: dict[str, Array] = {}
        loss, count = 0.0, 0.0
        for lesson in lessons:
            feed = lesson.batch.feed | numbers | self._loss.feed(lesson)
            gradients, outputs = self._backprop.run(feed, {self._loss.total: np.ones(())})
            totals |= {n: totals[n] + g if n in totals else g for n, g in gradients.items()}
            loss += self._loss.objective.measure(outputs, lesson)
            count += self._loss.objective.weight(lesson)
        totals = {name: total for name, total in totals.items() if np.isfinite(total).all()}
        return Slopes(
            loss / (count or 1),
            {layer: totals[name] for layer, name in model.weights.items() if name in totals},
            {layer: totals[name] for layer, name in model.biases.items() if name in totals},
            {
                site: sum(float(totals[grid.step]) for grid in grids)
                for site, grids in model.grids.items()
                if all(grid.step in totals for grid in grids)
            },
            {site: float(totals[name]) for site, name in model.shares.items() if name in totals},
        )
