"""A checkpoint and a state stand alone: nothing that a release decides is decided twice."""

import io
import json
import zipfile

import numpy as np
import pytest

import onnxq
from onnxq.plan import within_budget
from onnxq.progress import listening
from onnxq.train import loop
from tests.support import normal, op_types, run, sqnr, text_model
from tests.train.tasks import (
    classifier,
    forbid_deciding,
    labelled,
    lower_otherwise,
    shrink_channels,
)

RUNS = {
    "finetune": (
        onnxq.finetune,
        {"weight_bits": 3, "activation_bits": 4, "input_shape": "1x3x4x4"},
    ),
    "integer": (onnxq.finetune, {"integer": True, "weight_bits": 5}),
    "bitops": (onnxq.search, {"bitops": "3x3"}),
    "size": (onnxq.search, {"size": 2600}),
}


def trained(name, **more):
    function, options = RUNS[name]
    return function(classifier(), labelled(64), new_task=True, effort="fast", **options | more)


@pytest.fixture(scope="module")
def whole():
    return {name: trained(name) for name in RUNS}


def assert_same(result, other):
    assert result.model.SerializeToString() == other.model.SerializeToString()
    for figure in ("first_score", "score", "scores", "score_epochs", "lr", "plan", "budget"):
        assert getattr(result, figure) == getattr(other, figure)


@pytest.mark.parametrize("name", RUNS)
def test_a_finished_checkpoint_gives_its_model(name, whole, tmp_path, monkeypatch):
    path = tmp_path / "run"
    first = trained(name, checkpoint=path)
    assert first.score != first.first_score
    written = path.stat().st_mtime_ns
    forbid_deciding(monkeypatch)
    assert_same(trained(name, checkpoint=path, force=True, overwrite=True), whole[name])
    assert path.stat().st_mtime_ns == written


@pytest.mark.parametrize(
    ("name", "phase"),
    [*((name, "Training") for name in RUNS), ("bitops", "Searching"), ("bitops", "Rounding")],
)
def test_an_interrupted_phase_goes_on_as_it_began(name, phase, whole, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "_SECONDS_BETWEEN_SAVES", -1)

    def interrupt(stage, done, total):
        if stage.startswith(phase) and ", epoch" in stage and done == 2:
            raise KeyboardInterrupt

    def allow_what_comes_after(stage, done, total):
        if stage.startswith(phase) and ", epoch" in stage and done == total and phase != "Training":
            patch.undo()

    with listening(interrupt), pytest.raises(KeyboardInterrupt):
        trained(name, checkpoint=tmp_path / "run")
    with monkeypatch.context() as patch, listening(allow_what_comes_after):
        allocate = within_budget.allocate
        forbid_deciding(patch)
        patch.setattr(within_budget, "allocate", allocate)  # which draws the curve of other budgets
        assert_same(trained(name, checkpoint=tmp_path / "run"), whole[name])


def test_an_option_that_came_later_counts_as_its_default(tmp_path):
    trained("finetune", checkpoint=tmp_path / "run", epochs=1)
    with zipfile.ZipFile(tmp_path / "run") as old, zipfile.ZipFile(tmp_path / "older", "w") as new:
        record = json.loads(old.read("run.json"))
        del record["identity"]["--momentum"]
        for name in old.namelist():
            new.writestr(name, json.dumps(record) if name == "run.json" else old.read(name))
    given = {"checkpoint": tmp_path / "older", "epochs": 1}
    assert f"Resumed from {tmp_path / 'older'}." in trained("finetune", **given).notes
    with pytest.raises(onnxq.InputError, match=r"different --momentum\."):
        trained("finetune", momentum=0.5, **given)
    (tmp_path / "plan.json").write_text('{"version": 1, "layers": {"last": {"weight_bits": 8}}}')
    with pytest.raises(onnxq.InputError, match=r"different plan\."):
        trained("finetune", plan=tmp_path / "plan.json", **given)
    with pytest.raises(onnxq.InputError, match=r"different .*--bitops.*--integer"):
        trained("bitops", **given)


def test_only_overwrite_lets_a_checkpoint_replace_another_file(tmp_path):
    np.savez(path := tmp_path / "data.npz", **labelled(8))
    with pytest.raises(onnxq.InputError, match="not a whole checkpoint, and would be lost"):
        trained("finetune", checkpoint=path, epochs=0)
    assert "labels" in np.load(path)
    trained("finetune", checkpoint=path, epochs=0, overwrite=True)
    assert "run.json" in zipfile.ZipFile(path).namelist()


def test_a_state_gives_its_model_and_holds_no_second_copy_of_the_weights(tmp_path, monkeypatch):
    lower_otherwise(monkeypatch, shrink_channels)
    model = trained("integer", export_step=tmp_path).model
    monkeypatch.undo()
    forbid_deciding(monkeypatch)
    assert onnxq.finetune(classifier(), from_state=tmp_path / "state.npz").model == model
    packed = zipfile.ZipFile(io.BytesIO(np.load(tmp_path / "state.npz")["state.model"].tobytes()))
    floats = sum(len(tensor.raw_data) for tensor in classifier().graph.initializer)
    assert sum(m.file_size for m in packed.infolist() if m.filename != "run.json") < floats / 2


def test_integer_training_keeps_small_output_channels_beside_large_ones(tmp_path):
    text = (
        "g (float[N,4,6,6] x) => (float[N,2,6,6] y) { a = Conv(x, w) r = Relu(a) y = Conv(r, v) }"
    )
    sizes = np.float32([100, 0.01]).reshape(2, 1, 1, 1)
    model = text_model(text, w=normal(16, 4, 1, 1), v=normal(2, 16, 1, 1) * sizes)
    data = {"x": normal(64, 4, 6, 6)}
    result = onnxq.finetune(model, data, integer=True, epochs=1, export_step=tmp_path)
    assert sqnr(run(model, data)[0][:, 1], run(result.model, data)[0][:, 1]) > 25
    assert onnxq.finetune(model, from_state=tmp_path / "state.npz").model == result.model


def test_integer_training_keeps_a_factor_that_equalization_puts_on_the_input(tmp_path):
    sizes = np.geomspace(1, 1e-3, 16, dtype=np.float32)
    text = "g (float[N,16] x) => (float[N,8] y) { a = Gemm(x, w, b) r = Relu(a) y = Gemm(r, v) }"
    model = text_model(text, w=normal(16, 16) / sizes[:, None], b=normal(16), v=normal(16, 8))
    data = {"x": normal(256, 16) * sizes}
    result = onnxq.finetune(model, data, integer=True, epochs=1, export_step=tmp_path)
    assert sqnr(run(model, data)[0], run(result.model, data)[0]) > 30
    assert onnxq.finetune(model, from_state=tmp_path / "state.npz").model == result.model


def test_integer_training_goes_without_a_lowering_that_it_cannot_train(monkeypatch):
    def add_a_node(work):
        if work.statistics.samples:
            node = work.layers["second"].node
            node.inputs[0] = work.add("Max", node.inputs[0], node.inputs[0])
        return bool(work.statistics.samples)

    lower_otherwise(monkeypatch, add_a_node)
    assert "Max" in op_types(trained("finetune", epochs=0).model)
    assert "Max" not in op_types(trained("integer", epochs=0).model)
