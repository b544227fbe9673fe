"""One `finetune` step, beside the same model with the same quantizers in torch."""

import statistics
import time

import numpy as np
import torch
from torch.nn import functional

from onnxq.graph.builder import attributes
from onnxq.options.commands import FinetuneOptions
from onnxq.pipeline import build, convert
from onnxq.plan.fallback import default_strategy
from onnxq.train.checkpoint import Checkpoint
from onnxq.train.fake_quantization import FakeQuantGraph
from onnxq.train.loop import start_run
from onnxq.train.objective import TrainingBatch
from onnxq.train.qat import QatTrainer, starting_point

REPEATS = 9
RATE = 1e-5


def conv(a, x, w, b=None):
    top, left, bottom, right = a.get("pads", [0] * 4)
    if (top, left) != (bottom, right):
        x, top, left = functional.pad(x, (left, right, top, bottom)), 0, 0
    if a.get("auto_pad") == "SAME_UPPER":
        strides = a.get("strides", [1, 1])
        rows, columns = (
            max((-(-n // s) - 1) * s + k - n, 0)
            for n, s, k in zip(x.shape[2:], strides, w.shape[2:], strict=True)
        )
        x = functional.pad(x, (columns // 2, -(-columns // 2), rows // 2, -(-rows // 2)))
    shape = a.get("strides", 1), (top, left), a.get("dilations", 1), a.get("group", 1)
    return functional.conv2d(x, w, b, *shape)


OPS = {
    "Add": lambda a, x, y: x + y,
    "AveragePool": lambda a, x: functional.avg_pool2d(x, a["kernel_shape"], a.get("strides", 1)),
    "Clip": lambda a, x, low, high: functional.hardtanh(x, float(low), float(high)),
    "Conv": conv,
    "Flatten": lambda a, x: x.flatten(1),
    "Gemm": lambda a, x, w, b: functional.linear(x, w if a.get("transB") else w.T, b),
    "GlobalAveragePool": lambda a, x: x.mean((2, 3), keepdim=True),
    "Pad": lambda a, x, pads: functional.pad(x, pads.reshape(2, -1).T.flip(0).flatten().tolist()),
    "Relu": lambda a, x: x.relu(),
    "Reshape": lambda a, x, shape: x.reshape(len(x), -1),
}


class TorchTwin:
    """onnxq's fake-quantized graph, with torch's fused learnable quantizers in place of its own."""

    def __init__(self, trainer):
        values = trainer.values(trainer.start())
        self.model = model = FakeQuantGraph(
            trainer.origin.model.lowered.graph, trainer.origin.model.placement, values
        )
        self.output, self.parameters = trainer.run.objective.outputs[0], []
        self.known = {name: torch.tensor(v) for name, v in model.builder.constants.items()}
        self.known |= {model.biases[name]: self.learned(v) for name, v in values.biases.items()}
        self.activations = {
            model.activations[quantizer][0][0]: (self.learned([qparams.scale]), qparams)
            for quantizer, (qparams,) in values.quantizers.items()
        }
        self.weights = {}
        for name, weight in values.weights.items():
            qparams, layer = trainer.layers[name].qparams, trainer.layers[name].layer
            low, high = (int(bound.flat[0]) for bound in qparams.bounds())
            scales, axis = self.learned(qparams.scales.reshape(-1)), layer.view_order[1] - 1
            zeros = torch.zeros(len(scales))
            self.weights[model.weights[name]] = self.learned(weight), scales, zeros, axis, low, high
        self.makers = {node.output[0]: node for node in model.builder.nodes}
        self.optimizer = torch.optim.Adam(self.parameters, RATE)

    def learned(self, values):
        self.parameters.append(torch.tensor(values, requires_grad=True))
        return self.parameters[-1]

    def value(self, name, known):
        if name in known:
            return known[name]
        if name in self.weights:
            known[name] = torch._fake_quantize_learnable_per_channel_affine(*self.weights[name])
        elif fused := self.model.overrides.get(name):
            source, (scale, qparams) = (
                self.value(fused.inputs[0], known),
                self.activations[fused.inputs[1]],
            )
            zero = torch.tensor([float(qparams.zero_point)])
            known[name] = torch._fake_quantize_learnable_per_tensor_affine(
                source, scale, zero, qparams.spec.lowest, qparams.spec.highest
            )
        else:
            node = self.makers[name]
            known[name] = OPS[node.op_type](
                attributes(node), *(self.value(n, known) for n in node.input)
            )
        return known[name]

    def step(self, feed, targets):
        known = self.known | {name: torch.from_numpy(values) for name, values in feed.items()}
        logits = self.value(self.output, known)
        self.optimizer.zero_grad()
        functional.cross_entropy(logits, targets).backward()
        self.optimizer.step()
        return logits.detach().numpy()


def joined(batches):
    """One batch of all the samples, which torch takes at once."""

    def rows(tables):
        return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}

    feed, expected = rows([b.feed for b in batches]), rows([b.expected for b in batches])
    labels = None if batches[0].labels is None else np.concatenate([b.labels for b in batches])
    return TrainingBatch(feed, labels, sum(b.count for b in batches), expected=expected)


def job_of(model, options):
    jobs = []

    def strategy(job, build):
        jobs.append(job)
        return default_strategy(job, build)

    convert(model, options, strategy)
    return jobs[0]


def step_seconds(folder, data, batch_size):
    """The median CPU times of onnxq and torch, taken in turns, on samples that are already read."""
    torch.set_num_threads(1)  # its idle threads spin, which would count against it
    given = {"weight_bits": 4, "activation_bits": 4, "effort": "fast", "max_samples": 32}
    options = FinetuneOptions.checked({"data": folder / data, **given})
    job = job_of(folder / "model.onnx", options)
    run, samples = start_run(job, options, Checkpoint()), job.seen.take(batch_size)
    objective, fitted = run.objective, build(job, job.choices.plan)
    trainer = QatTrainer(run, starting_point(run, fitted), RATE)
    batches = list(objective.batches(samples))
    whole = joined(batches)
    if objective.labelled:
        targets = torch.tensor(whole.labels.reshape(-1)).long()
    else:
        targets = torch.tensor(whole.expected[objective.outputs[0]]).softmax(1)

    twin = TorchTwin(trainer)
    state, loss = trainer.step(trainer.start(), batches, 1.0)
    logits = twin.step(whole.feed, targets)
    twin_loss = objective.measure({twin.output: logits}, whole) / batch_size
    # Sums in another order round a few values the other way, which later layers magnify.
    if abs(twin_loss - loss) > 0.25 * loss:
        raise SystemExit(f"The two models differ: their losses are {loss} and {twin_loss}.")
    ours, theirs = [], []
    for _ in range(REPEATS):
        began = time.process_time()
        state, _ = trainer.step(state, batches, 1.0)
        between = time.process_time()
        twin.step(whole.feed, targets)
        ours.append(between - began)
        theirs.append(time.process_time() - between)
    return statistics.median(ours), statistics.median(theirs)
