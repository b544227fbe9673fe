"""`finetune --integer` as a user runs it: export, a device's loop, and the way back."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxq
from onnxq.cli import main
from onnxq.runtime.session import RuntimeFailure, count_kernels
from tests.support import run
from tests.train.integer.harness import model_of, samples_for

DOC = Path(__file__).parents[3] / "docs" / "integer-training.md"
WEIGHTS = {"w0": (8, 3, 3, 3), "b0": (8,), "w1": (8, 8, 3, 3), "w2": (3, 8)}
BODY = (
    "a = Conv(x, w0, b0) b = Relu(a) c = Conv(b, w1) d = Relu(c) "
    "p = GlobalAveragePool(d) f = Flatten(p) y = Gemm<transB=1>(f, w2)"
)
MODEL = model_of(BODY, "N, 3, 6, 6", **WEIGHTS)
QUICK = {"integer": True, "effort": "fast", "new_task": True}


def shifted_samples(count):
    """The class is the channel that is brighter."""
    data = samples_for(MODEL, count)
    data["x"][np.arange(count), data["labels"]] += 1
    return data


def accuracy(model, data):
    return (run(model, data)[0].argmax(1) == data["labels"]).mean()


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    onnx.save(MODEL, folder / "model.onnx")
    np.savez(folder / "train.npz", **shifted_samples(1000))
    arguments = f"--data {folder}/train.npz --epochs 0 --weight-bits 6 --export-step {folder}/step"
    assert (
        main(["finetune", f"{folder}/model.onnx", "--integer", "--new-task", *arguments.split()])
        == 0
    )
    return folder


def test_the_step_has_the_documented_interface(exported):
    onnx.checker.check_model(exported / "step/step.onnx", full_check=True)
    graph, state = (
        onnx.load(exported / "step/step.onnx").graph,
        np.load(exported / "step/state.npz"),
    )
    assert [value.name for value in graph.input] == ["x", "labels", *state]
    assert [value.name for value in graph.output] == ["loss", *(f"next.{n[6:]}" for n in state)]
    assert all(name.startswith("state.") and state[name].dtype.kind in "iu" for name in state)
    integer, floating = count_kernels(exported / "step/step.onnx")
    assert floating == 0 < integer


@pytest.mark.parametrize("batch", [1, 4096])
def test_the_step_runs_at_both_ends_of_its_batch_sizes(exported, batch):
    state = dict(np.load(exported / "step/state.npz"))
    one = run(exported / "step/step.onnx", state | shifted_samples(1))
    data = {name: np.repeat(values, batch, 0) for name, values in shifted_samples(1).items()}
    many = run(exported / "step/step.onnx", state | data)
    assert many[0] == pytest.approx(one[0])
    velocity = 1 + list(state).index("state.layer0.weight_velocity")
    assert np.corrcoef(many[velocity].ravel(), one[velocity].ravel())[0, 1] > 0.99


def test_the_documented_loop_learns_without_onnxq_and_its_state_comes_back(exported, capsys):
    (loop,) = re.findall(r"```python\n(.*?)```", DOC.read_text("utf-8"), re.DOTALL)
    assert len(loop.splitlines()) <= 16
    script = f"import sys\nsys.modules['onnxq'] = sys.modules['onnx'] = None\n{loop}"
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=exported, text=True)
    first, second = map(float, printed.split())
    assert second < 0.95 * first

    before, after = np.load(exported / "step/state.npz"), np.load(exported / "trained.npz")
    learners = [name.removesuffix("_velocity") for name in before if name.endswith("_velocity")]
    assert len(learners) == 7 and all((before[name] != after[name]).any() for name in learners)

    back = (
        f"{exported}/model.onnx --integer --from-state {exported}/trained.npz -o {exported}/o.onnx"
    )
    assert main(["finetune", *back.split(), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["measured"] is False
    fresh = shifted_samples(300)
    assert accuracy(exported / "o.onnx", fresh) > accuracy(MODEL, fresh) + 0.2
    assert count_kernels(exported / "o.onnx")[1] == 0


def test_a_trained_state_gives_the_same_model_with_other_data_or_none(tmp_path):
    # Channels of very different sizes get balanced, by factors that depend on the data.
    uneven = onnx.numpy_helper.to_array(MODEL.graph.initializer[0]) * np.geomspace(
        1, 0.02, 8
    ).reshape(8, 1, 1, 1)
    model = model_of(BODY, "N, 3, 6, 6", **WEIGHTS | {"w0": uneven})
    plan = {"version": 1, "layers": {"c": {"weight_bits": [8, 4] * 4}}}
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    options = QUICK | {"activation_bits": 6, "bias_bits": 12, "epochs": 1}
    options |= {"plan": tmp_path / "plan.json", "input_shape": "1x3x6x6"}
    trained = onnxq.finetune(model, shifted_samples(128), export_step=tmp_path, **options)
    assert trained.score.loss < trained.first_score.loss
    for data in (None, {"x": shifted_samples(20)["x"]}):
        back = onnxq.finetune(model, data, from_state=tmp_path / "state.npz", bias_bits=12)
        assert back.model == trained.model


def test_a_seed_decides_the_result_and_a_checkpoint_keeps_it(tmp_path):
    def trained(**options):
        return onnxq.finetune(
            MODEL, shifted_samples(64), epochs=1, lr=0.05, **QUICK, **options
        ).model

    first = trained(checkpoint=tmp_path / "run")
    assert first == trained() == trained(checkpoint=tmp_path / "run")
    assert first != trained(seed=1)


def changed(name, change):
    return lambda state: state | {f"state.{name}": change(state[f"state.{name}"])}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (changed("version", lambda v: v + 1), "has version 4"),
        (changed("model", lambda v: v[:-1]), "were changed"),
        (changed("recipe", lambda v: v[:-1]), "were changed"),
        (changed("layer1.weight_step", lambda v: v + 1), "were changed"),
        (changed("layer1.weight", lambda v: v * 2), "layer1.weight' holds values out of its range"),
        (changed("layer1.weight", lambda v: v.astype(np.int32)), "is not int16"),
        (changed("grids.step", lambda v: v * 0), "grids.step' holds values out of its range"),
        (changed("layer0.bias", lambda v: v[1:]), r"not int32 of shape \(8,\)"),
        (changed("layer0.bias", lambda v: v / 2), "does not hold integers"),
        (changed("layer0.bias", lambda v: v.astype(object)), "Object arrays cannot be loaded"),
        (lambda state: {n: v for n, v in state.items() if n != "state.layer2.bias"}, "lacks"),
        (lambda state: {n.replace("state.", "next."): v for n, v in state.items()}, "lacks"),
        (lambda state: state | {"filler": np.zeros(2**26 + 2**20, np.uint8)}, "too large"),
    ],
)
def test_a_changed_state_is_refused(exported, tmp_path, damage, message):
    np.savez(tmp_path / "state.npz", **damage(dict(np.load(exported / "step/state.npz"))))
    with pytest.raises(onnxq.InputError, match=message):
        onnxq.finetune(MODEL, output=tmp_path / "out.onnx", from_state=tmp_path / "state.npz")
    assert not (tmp_path / "out.onnx").exists()


def test_a_state_is_refused_when_cut_short_or_for_another_model_or_options(exported, tmp_path):
    state, other = (
        exported / "step/state.npz",
        model_of(BODY, "N, 3, 6, 6", **WEIGHTS | {"b0": np.ones(8)}),
    )
    (tmp_path / "short.npz").write_bytes(state.read_bytes()[:5000])
    (tmp_path / "plan.json").write_text('{"version": 1, "layers": {"c": {"weight_bits": 4}}}')
    for model, options, message in [
        (MODEL, {"from_state": tmp_path / "short.npz"}, "is damaged"),
        (MODEL, {"from_state": tmp_path / "none.npz"}, "Cannot read the state"),
        (other, {}, "another model"),
        (MODEL, {"weight_bits": 4}, "not exported with this --weight-bits"),
        (MODEL, {"plan": tmp_path / "plan.json"}, "not exported with this --plan"),
        (MODEL, {"output": state}, "is an input"),
        (MODEL, {"integer": True, "export_step": tmp_path}, "does not train"),
    ]:
        with pytest.raises(onnxq.InputError, match=message):
            onnxq.finetune(model, **{"from_state": state} | options)


@pytest.mark.parametrize(
    ("middle", "options", "message"),
    [
        ("b = LRN<size=3>(a)", {}, "The LRN 'b' cannot be trained"),
        ("b = Exp(a)", {}, "The Exp 'b' cannot be trained"),
        ("b = Softmax<axis=1>(a)", {}, "The Softmax 'b' cannot be trained"),
        ("b = ConvTranspose(a, w1)", {}, "The ConvTranspose 'b' cannot be trained"),
        ("b = Relu(a)", {"keep_float": "c"}, "The Conv 'c' .* matches --keep-float"),
        ("b = Relu(a)", {"batch_size": 4097}, "at most 4096"),
        ("b = Relu(a)", {"integer": False}, "Add --integer"),
    ],
)
def test_what_cannot_be_trained_is_named(tmp_path, middle, options, message):
    model = model_of(BODY.replace("b = Relu(a)", middle), "N, 3, 6, 6", **WEIGHTS)
    with pytest.raises(onnxq.InputError, match=message):
        onnxq.finetune(model, shifted_samples(20), export_step=tmp_path / "step", **QUICK | options)
    assert not list(tmp_path.iterdir())


def test_a_state_is_measured_on_all_of_the_data(exported, tmp_path, capsys):
    line = f"finetune {exported}/model.onnx --from-state {exported}/step/state.npz"
    line += f" --data {exported}/train.npz -o {tmp_path}/o.onnx --report {tmp_path}/page.html"
    assert main(line.split()) == 0
    for text in (capsys.readouterr().out, (tmp_path / "page.html").read_text("utf-8")):
        assert "on 1000 held-out samples" in text
        assert "Calibrated" not in text and "nothing used" not in text
    assert main([*line.split(), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["samples"], found["calibration_samples"]) == (1000, 0)
    data = dict(np.load(exported / "train.npz"))
    assert found["top1"] == pytest.approx(100 * accuracy(tmp_path / "o.onnx", data))


def test_a_wrecked_state_is_refused_with_labels_and_flagged_without(exported, tmp_path):
    state, path = dict(np.load(exported / "step/state.npz")), tmp_path / "o.onnx"
    np.savez(tmp_path / "wreck.npz", **changed("layer2.weight", lambda v: -v // 2)(state))
    data = shifted_samples(200)
    data["labels"] = run(MODEL, data)[0].argmax(1)
    assert onnxq.finetune(MODEL, data, from_state=exported / "step/state.npz").passed
    given = {"output": path, "from_state": tmp_path / "wreck.npz"}
    with pytest.raises(onnxq.AccuracyError, match="collapsed: top-1"):
        onnxq.finetune(MODEL, data, **given)
    assert not path.exists()
    assert not onnxq.finetune(MODEL, data, force=True, **given).passed and path.exists()
    unlabelled = onnxq.finetune(MODEL, {"x": data["x"]}, **given)
    assert unlabelled.passed and "far from float" in " ".join(unlabelled.notes)


@pytest.mark.parametrize("with_data", [False, True])
def test_training_options_beside_a_state_are_noted(exported, tmp_path, capsys, with_data):
    line = f"finetune {exported}/model.onnx --from-state {exported}/step/state.npz --epochs 3"
    line += f" --lr 0.1 -o {tmp_path}/o.onnx" + f" --data {exported}/train.npz" * with_data
    assert main(line.split()) == 0
    assert "nothing used --epochs, --lr." in capsys.readouterr().out


def test_labels_that_the_float_model_does_not_know_still_judge_a_trained_state(tmp_path):
    onnxq.finetune(MODEL, shifted_samples(256), export_step=tmp_path, lr=0.1, **QUICK)
    data, state = shifted_samples(150), tmp_path / "state.npz"
    result = onnxq.finetune(MODEL, data, from_state=state)
    assert accuracy(result.model, data) > 0.8 and "has learned labels" in " ".join(result.notes)
    with pytest.raises(onnxq.AccuracyError, match="Neither the float model nor the state"):
        onnxq.finetune(MODEL, samples_for(MODEL, 150), from_state=state)


@pytest.mark.parametrize("name", ["step.onnx", "state.npz", "trained"])
def test_an_export_replaces_only_an_untrained_one(exported, tmp_path, name):
    folder = shutil.copytree(exported / "step", tmp_path / "step")
    given = {"data": shifted_samples(20), "epochs": 0, "export_step": folder, **QUICK}
    onnxq.finetune(MODEL, **given)
    path = folder / name.replace("trained", "state.npz")
    if name == "trained":
        np.savez(path, **changed("step", lambda step: step + 1)(dict(np.load(path))))
    else:
        shutil.copy(exported / ("model.onnx" if name == "step.onnx" else "train.npz"), path)
    before = path.read_bytes()
    with pytest.raises(onnxq.InputError, match="would be lost"):
        onnxq.finetune(MODEL, **given)
    assert path.read_bytes() == before
    onnxq.finetune(MODEL, overwrite=True, **given)
    assert path.read_bytes() != before


def test_the_model_may_go_in_the_folder_of_a_new_step(tmp_path):
    given = QUICK | {"epochs": 0, "export_step": tmp_path / "new"}
    with pytest.raises(onnxq.InputError, match="two outputs"):
        onnxq.finetune(MODEL, shifted_samples(20), tmp_path / "new/step.onnx", **given)
    assert not list(tmp_path.iterdir())
    onnxq.finetune(MODEL, shifted_samples(20), tmp_path / "new/m.onnx", **given)
    assert {f.name for f in (tmp_path / "new").iterdir()} == {"m.onnx", "state.npz", "step.onnx"}


def test_a_state_whose_model_cannot_run_is_named_as_the_cause(exported, tmp_path, monkeypatch):
    def fail(check, model):
        raise RuntimeFailure("onnxruntime cannot run the model")

    monkeypatch.setattr("onnxq.verify.equivalence.OutputCheck.parts", fail)
    state = exported / "step/state.npz"
    with pytest.raises(onnxq.InputError, match="holds a model that cannot run"):
        onnxq.finetune(MODEL, shifted_samples(8), tmp_path / "o.onnx", from_state=state)
    assert not list(tmp_path.iterdir())
