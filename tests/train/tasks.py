"""A small classifier, labels that it gets partly wrong, and its trainers."""

import sys
from dataclasses import replace

import numpy as np
import pytest

from onnxq import lower
from onnxq.options.commands import FinetuneOptions
from onnxq.pipeline import build
from onnxq.train.checkpoint import Checkpoint
from onnxq.train.loop import start_run
from onnxq.train.qat import QatTrainer, starting_point
from tests.support import normal, run, text_model
from tests.written import job_of

CLASSES = 4


def classifier(batch="N", activation="Relu", head="y = Identity(z)", result="float[{0},4] y"):
    return text_model(
        f"""net (float[{batch},3,4,4] x) => ({result.format(batch)}) {{
            [first] a = Conv<pads=[1,1,1,1]>(x, w1, b1)
            r = {activation}(a)
            [second] c = Conv<pads=[1,1,1,1]>(r, w2, b2)
            s = Add(c, r)
            t = Relu(s)
            p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(t)
            f = Flatten(p)
            [last] z = Gemm<transB=1>(f, w3, b3)
            {head}
        }}""",
        w1=normal(8, 3, 3, 3, std=0.25),
        b1=normal(8, std=0.1),
        w2=normal(8, 8, 3, 3, std=0.1),
        b2=normal(8, seed=1, std=0.1),
        w3=normal(CLASSES, 32, std=0.2),
        b3=normal(CLASSES, std=0.1),
    )


def labelled(count=128, seed=0):
    """Each class is a pattern under noise. The classifier has not learned them."""
    labels = np.arange(count) % CLASSES
    return {
        "x": normal(CLASSES, 3, 4, 4)[labels] + normal(count, 3, 4, 4, seed=seed),
        "labels": labels,
    }


def unlabelled(count=128, seed=0):
    return {"x": labelled(count, seed)["x"]}


def top1(model, data):
    return 100 * np.mean(run(model, data)[0].argmax(1) == data["labels"])


def started(model, data, kind=FinetuneOptions, **options):
    """The job, its training run, and the options."""
    chosen = kind.checked({"data": data, "new_task": True, **options})
    job = job_of(model, chosen)
    return job, start_run(job, chosen, Checkpoint()), chosen


def qat_trainer(model, data, lr=0.01, **options):
    job, training, _ = started(model, data, **options)
    fitted = build(job, job.choices.plan)
    return QatTrainer(training, starting_point(training, fitted), lr), training, fitted


def in_pieces(training, data, size):
    parts = (replace(data, order=data.order[at : at + size]) for at in range(0, len(data), size))
    return [batch for part in parts for batch in training.objective.batches(part)]


DECIDERS = {
    "onnxq.fit": "fit",
    "onnxq.numerics.weights": "choose_weight_qparams",
    "onnxq.numerics.ranges": "search_qparams",
    "onnxq.prepare": "prepare",
    "onnxq.lower": "lower",
    "onnxq.place": "place",
    "onnxq.plan.budget": "allocate",
    "onnxq.plan.defaults": "complete_plan",
    "onnxq.plan.losses": "estimate_losses",
    "onnxq.train.qat": "starting_point measure_lr",
    "onnxq.train.fractional": "qparams_by_width",
}


def forbid_deciding(monkeypatch):
    """Fail on any use of what a later release may decide otherwise, wherever it was imported."""
    ours = [module for name, module in sys.modules.items() if name.startswith("onnxq.")]
    for source, name in ((s, n) for s, names in DECIDERS.items() for n in names.split()):
        function = getattr(sys.modules[source], name)
        for module in (module for module in ours if vars(module).get(name) is function):
            monkeypatch.setattr(module, name, lambda *_, n=name, **__: pytest.fail(f"{n} ran"))


def lower_otherwise(monkeypatch, rewrite):
    """Run one more lowering pass, as another release might."""
    monkeypatch.setattr(lower, "PASSES", [*lower.PASSES, (rewrite, lambda job: True)])


def shrink_channels(work):
    """The same function, on maps a fifth as large."""
    layers = work.layers
    work.set_operand(layers["first"].node, 1, layers["first"].weight / 5)
    work.set_operand(layers["last"].node, 1, layers["last"].weight * 5)
    for name in ("first", "second"):
        work.set_operand(layers[name].node, 2, layers[name].bias / 5)
    return True


def after_steps(trainer, training, steps=4):
    state = trainer.start()
    for step in range(steps):
        batches = training.objective.batches(training.data.shuffled(step).take(16))
        state, _ = trainer.step(state, batches, 1.0)
    return state
