from dataclasses import replace

import numpy as np
import pytest

from onnxq.lower import lower_and_place
from onnxq.train.integer.state import Structure
from onnxq.train.integer.step import run_state
from onnxq.train.integer.update import layer_paces
from tests.support import normal, text_model
from tests.train.tasks import started


def paces(samples, lr=0.001, labelled=True, method=3):
    """Of 24 layers that end in two classes."""
    body = " ".join(f"a{n} = Gemm(r{n}, w{n}) r{n + 1} = Relu(a{n})" for n in range(23))
    weights = {f"w{n}": np.eye(4, dtype="f") + normal(4, 4, seed=n, std=0.05) for n in range(23)}
    text = f"g (float[N,4] r0) => (float[N,2] y) {{ {body} y = Gemm(r23, w) }}"
    data = {"r0": normal(samples, 4)} | ({"labels": np.arange(samples) % 2} if labelled else {})
    job, training, options = started(
        text_model(text, w=normal(4, 2), **weights), data, integer=True
    )
    structure = Structure(*lower_and_place(job, job.choices.plan), job.scheme)
    found = layer_paces(replace(training, method=method), structure, run_state(options, lr))
    return list(found.values())


@pytest.mark.parametrize(("samples", "factor"), [(64, 1), (640, 2.8), (1600, 4)])
def test_a_head_takes_longer_steps_in_a_deep_model_with_common_classes(samples, factor):
    found = paces(samples)
    assert found[-1] / found[-2] == pytest.approx(factor * found[1] / found[0])
    assert found[-1] / factor / found[0] == pytest.approx(1.04**24)


def test_no_pace_raises_a_high_rate():
    assert max(paces(1600, lr=0.1)) == 1


def test_distillation_and_an_older_run_have_one_rate():
    assert paces(64, labelled=False) == paces(64, method=1) == []
