"""--train and --train-biases, and the step's memory."""

import numpy as np
import onnx
import pytest

import onnxq
from onnxq.cli import main
from onnxq.publish import publish
from onnxq.runtime.session import Session, peak_bytes
from tests.support import normal, text_model
from tests.train.integer.harness import samples_for
from tests.train.integer.test_step import LARGE
from tests.train.tasks import classifier, labelled
from tests.train.test_targets import of_each_kind

QUICK = {"epochs": 1, "effort": "fast", "new_task": True, "lr": 0.02}


def changed_layers(monkeypatch, train, options):
    """The layers whose quantized weights differ from the fit's, and those whose biases do."""
    models = []

    def spy(job, selection, *others):
        models.append(selection.model.encodings.layers)
        return publish(job, selection, *others)

    monkeypatch.setattr("onnxq.pipeline.publish", spy)
    data = labelled() | {"labels": (np.arange(128) % 4 == 3) * 3}  # which biases can help with
    result = train(classifier(), data, **QUICK, **options)
    assert result.score.loss < result.first_score.loss
    train(classifier(), data, **QUICK | {"lr": 1e-12}, **options)
    after, before = models
    return [
        {n for n in after if not np.array_equal(getattr(after[n], part), getattr(before[n], part))}
        for part in ("quantized", "bias")
    ]


@of_each_kind
@pytest.mark.parametrize(
    ("chosen", "weights", "biases"),
    [
        ({"train": ["sec*", "Gemm"]}, {"second", "last"}, {"second", "last"}),
        ({"train_biases": True}, set(), {"first", "second", "last"}),
    ],
)
def test_only_the_chosen_parts_learn(monkeypatch, train, options, chosen, weights, biases):
    assert changed_layers(monkeypatch, train, options | chosen) == [weights, biases]


@pytest.mark.parametrize(
    ("pattern", "message"), [("lost", "Did you mean 'last'"), ("Relu", "no layer that has weights")]
)
def test_a_pattern_must_match_a_layer(pattern, message):
    with pytest.raises(onnxq.InputError, match=message):
        onnxq.finetune(classifier(), labelled(), train=pattern, **QUICK)


def test_a_pattern_of_only_float_layers_is_refused():
    with pytest.raises(onnxq.InputError, match="only layers with float weights"):
        onnxq.finetune(classifier(), labelled(), train="last", keep_float="last", **QUICK)


@pytest.mark.parametrize("integer", [False, True])
def test_a_step_that_trains_less_needs_less_memory(integer):
    whole, part = (
        onnxq.finetune(classifier(), labelled(), integer=integer, batch_size=64, **QUICK, **given)
        for given in ({}, {"train": "Gemm"})
    )
    assert labelled(64)["x"].nbytes < part.step_memory.peak_bytes < whole.step_memory.peak_bytes
    assert part.step_memory.samples == 64


def test_training_some_layers_on_classes_takes_a_lean_state(tmp_path):
    model = LARGE["dense"]
    given = QUICK | {"integer": True, "train": "Gemm", "export_step": tmp_path, "overwrite": True}
    full, lean = (
        onnxq.finetune(model, samples_for(model), **given | {"epochs": 0}, state_size=size)
        for size in ("full", "auto")
    )
    assert lean.step_memory.peak_bytes < 0.6 * full.step_memory.peak_bytes
    assert np.load(tmp_path / "state.npz")["state.layer1.weight"].dtype == np.int8
    assert onnxq.finetune(model, from_state=tmp_path / "state.npz").model
    with pytest.raises(onnxq.InputError, match="Add --integer"):
        onnxq.finetune(model, samples_for(model), state_size="lean")


def test_the_exported_step_shrinks_and_the_command_prints_its_memory(tmp_path, capsys):
    onnx.save(classifier(), tmp_path / "model.onnx")
    np.savez(tmp_path / "data.npz", **labelled())
    line = f"finetune {tmp_path}/model.onnx --data {tmp_path}/data.npz --integer --new-task"
    for name, flags in {"whole": "", "part": "--train last"}.items():
        assert main(f"{line} --epochs 0 --export-step {tmp_path}/{name} {flags}".split()) == 0
        assert "A step's peak memory is" in capsys.readouterr().out
    whole, part = (onnx.load(tmp_path / name / "step.onnx") for name in ("whole", "part"))
    assert len(part.graph.node) < 0.6 * len(whole.graph.node)
    state = np.load(tmp_path / "part/state.npz")
    assert state["state.layer0.weight"].dtype == np.int8
    assert [name for name in state if name.endswith("weight_velocity")] == [
        "state.layer2.weight_velocity"
    ]
    assert onnxq.finetune(tmp_path / "model.onnx", from_state=tmp_path / "part/state.npz").model


def test_peak_memory_is_what_the_tensors_ask_for_whatever_a_node_is_named(tmp_path):
    model = text_model("g (float[N] x) => (float y) { a = Neg(x) y = ReduceSum<keepdims=0>(a) }")
    model.graph.node[0].name = 'a "quoted" \\ name'
    onnx.save(model, tmp_path / "m.onnx")
    x = normal(550_000)  # a little over 2 MiB, for which the arena sets 4 aside
    peak = peak_bytes(lambda: Session(tmp_path / "m.onnx", arena=True).run({"x": x}))
    assert peak == pytest.approx(x.nbytes, rel=0.01)
