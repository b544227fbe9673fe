import itertools

import numpy as np
import pytest

from onnxq.options.commands import QuantizeOptions
from onnxq.pipeline import build
from onnxq.plan.budget import allocate
from onnxq.plan.losses import estimate_losses
from onnxq.plan.within_budget import budget_for
from onnxq.spec.plan import LayerPlan
from tests.support import normal, run, text_model
from tests.written import job_of


def branches(last="Identity", width=24, gains=1.0):
    """Two layers side by side, so that neither corrects the other. The second counts for less."""
    return text_model(
        f"""g (float[N, {width}] x) => (float[N, 4, {width // 4}] y) {{
            [loud] a = MatMul(x, v)
            [quiet] b = MatMul(x, w)
            s = Tanh(b)
            t = Mul(s, faint)
            u = Tanh(a)
            r = Mul(u, gains)
            m = Add(r, t)
            z = {last}(m)
            y = Reshape(z, shape)
        }}""",
        v=normal(width, width, std=0.05),
        w=normal(width, width, seed=1, std=0.05),
        faint=np.float32(0.1),
        gains=np.float32(gains),
        shape=np.array([-1, 4, width // 4]),
    )


def estimated(model, samples, **options):
    chosen = QuantizeOptions.checked({"data": samples, **options})
    job = job_of(model, chosen)
    budget = budget_for(job, chosen)
    return job, budget, estimate_losses(job, budget, mixed=True)


def real_loss(model, job, plan, folder):
    job.written(build(job, plan), folder / "q.onnx")
    feed = {"x": normal(500, 24, seed=9)}
    (expected,), (got,) = run(model, feed), run(folder / "q.onnx", feed)
    return np.sum((expected - got) ** 2) / np.sum(expected**2)


@pytest.mark.parametrize(("last", "blocked"), [("Identity", False), ("Asinh", True)])
def test_a_loss_is_the_noise_that_the_written_file_has(last, blocked, tmp_path):
    model = branches(last)
    job, _, losses = estimated(model, normal(200, 24), average_bits=4)
    assert losses.blocked == (dict.fromkeys(["loud", "quiet"], last) if blocked else {})
    for name, width in [("loud", 3), ("loud", 6), ("quiet", 2)]:
        plan = dict.fromkeys(["loud", "quiet"], LayerPlan("float", "float"))
        plan[name] = LayerPlan(width, "float")
        real = real_loss(model, job, plan, tmp_path)
        assert losses.weights[name][width] == pytest.approx(real, rel=0.35)


@pytest.mark.parametrize("last", ["Identity", "Asinh"])
def test_an_inputs_loss_is_its_own_readers(last, tmp_path):
    model = branches(last)
    first = text_model(
        "g (float[N, 24] x) => (float[N, 24] h) { [first] p = MatMul(x, k) h = Tanh(p) }",
        k=normal(24, 24, seed=5, std=0.1),
    )
    for node in model.graph.node[:2]:
        node.input[0] = "h"
    nodes = [*first.graph.node, *model.graph.node]
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    model.graph.initializer.extend(first.graph.initializer)
    job, _, losses = estimated(model, normal(200, 24), bitops="4x4")
    assert set(losses.inputs) == {"loud", "quiet"}
    plan = {**job.choices.plan, "loud": LayerPlan(8, 3)}
    real = real_loss(model, job, plan, tmp_path)
    assert losses.inputs["loud"][3] == pytest.approx(real, rel=0.4)
    assert losses.inputs["quiet"][3] < real / 20


def test_a_bit_more_leaves_about_a_quarter_of_the_loss():
    loud = estimated(branches(), normal(64, 24), average_bits=7, bit_choices="6,7,8")[2].weights[
        "loud"
    ]
    assert 3 < loud[6] / loud[7] < 5.5


def test_the_loss_is_not_flattered_by_samples_that_the_rounding_saw():
    """Ten samples span 10 of 24 directions, and the rounding hides its error in the others."""
    few, many = (estimated(branches(), normal(n, 24), average_bits=4)[2] for n in (10, 200))
    assert few.weights["loud"][4] > 0.75 * many.weights["loud"][4]


@pytest.mark.parametrize("options", [{"average_bits": 3.6}, {"bitops": "3x5"}])
def test_the_plan_is_the_best_of_all_that_fit(options):
    job, budget, losses = estimated(branches(), normal(40, 24), **options)
    plan = allocate(job, budget, losses).plan
    every = (
        {n: LayerPlan(w, plan[n].input_bits) for n, w in zip(plan, widths, strict=True)}
        for widths in itertools.product(range(2, 9), repeat=2)
    )
    best = min(losses.total(other) for other in every if budget.spent(other) <= budget.limit)
    assert budget.spent(plan) <= budget.limit
    assert losses.total(plan) == best
    assert plan["loud"].weight_bits > plan["quiet"].weight_bits


def test_a_large_layer_gives_its_extra_bits_to_the_channels_that_matter():
    gains = np.where(np.arange(192) % 4 == 1, 10.0, 1.0)
    job, budget, losses = estimated(
        branches(width=192, gains=gains), normal(64, 192), average_bits=2.125
    )
    plan = allocate(job, budget, losses).plan
    assert plan["loud"].weight_bits == tuple(np.where(gains > 1, 3, 2))
    assert plan["quiet"].weight_bits == 2
