"""Running pieces of the step, and whole steps, on plain onnxruntime."""

from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper

from onnxq.autodiff import Tensor
from onnxq.graph.builder import Builder, tensor_info
from onnxq.options.commands import FinetuneOptions
from onnxq.pipeline import build
from onnxq.train.checkpoint import Checkpoint
from onnxq.train.integer.step import IntegerTrainer, check_layers, integer_start
from onnxq.train.loop import start_run
from tests.support import normal, run, text_model
from tests.written import job_of


def computed(function, *arrays):
    """What `function` makes of the arrays, which it gets as tensors."""
    feed = {f"in{number}": np.asarray(array) for number, array in enumerate(arrays)}
    builder = Builder([helper.make_opsetid("", 18)])
    made = function(*(Tensor(builder, name, array.dtype) for name, array in feed.items()))
    names = [tensor.name for tensor in (made if isinstance(made, tuple) else [made])]
    inputs = [tensor_info(name, a.dtype, [None] * a.ndim) for name, a in feed.items()]
    results = run(builder.finish(inputs, names).embedded(), feed)
    return results if isinstance(made, tuple) else results[0]


def model_of(body, shape="N, 4, 6, 6", **constants):
    """From `x` to `y`. A tuple stands for random weights of that shape."""
    arrays = {
        name: normal(
            *value, seed=seed, std=(2 * max(value[0], value[-1]) / np.prod(value)) ** 0.5 / 2
        )
        if isinstance(value, tuple)
        else value
        for seed, (name, value) in enumerate(constants.items())
    }
    model = text_model(f"g (float[{shape}] x) => (float y) {{ {body} }}", **arrays)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    for node in model.graph.node:
        node.name = node.output[0]
    return onnx.shape_inference.infer_shapes(model)


def samples_for(model, count=48, classes=3):
    shape = [dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim[1:]]
    labels = {"labels": np.random.default_rng(0).integers(0, classes, count)} if classes else {}
    return {"x": normal(count, *shape), **labels}


@dataclass
class Run:
    job: object
    training: object
    start: object
    trainer: IntegerTrainer

    @classmethod
    def of(cls, model, data, **given):
        options = FinetuneOptions.checked(
            {"data": data, "effort": "fast", "lr": 0.01, "new_task": True} | given
        )
        job = job_of(model, options)
        check_layers(job)
        training, start = (
            start_run(job, options, Checkpoint()),
            build(job, job.choices.plan),
        )
        return cls(job, training, start, IntegerTrainer(training, integer_start(training, start)))

    def batches(self):
        return list(self.training.objective.batches(self.training.data))

    def step(self, state=None):
        return self.trainer.step(state or self.trainer.start(), self.batches(), 1.0)

    def trained(self, steps, state=None):
        state, batches = state or self.trainer.start(), self.batches()
        for done in range(steps):
            state, _ = self.trainer.step(state, batches, 1 - done / steps)
        return state
