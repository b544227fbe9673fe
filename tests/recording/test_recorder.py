"""`with onnxq.record(...)`: what is kept of each way to run a model."""

import errno
import os
import shlex
import shutil
import threading
import tracemalloc
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from scipy import stats

import onnxq
from onnxq.cli import main
from onnxq.data import open_data
from onnxq.graph.interface import InputSpec
from onnxq.recording import recorder
from tests.support import text_model
from tests.written import DIGITS, digits

pytestmark = pytest.mark.filterwarnings("error")
NEGATE = "negate (float[N, W] x) => (float[N, W] y) { y = Neg(x) }"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(text_model(NEGATE), "model.onnx")


def opened(source="model.onnx", kind=ort.InferenceSession):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 2, 4  # run_async needs two
    return kind(source, options, providers=["CPUExecutionProvider"])


def from_text(text):
    return opened(text_model(text).SerializeToString())


def row(number, width=2):
    return np.full((1, width), number, np.float32)


def feeds(folder):
    return [dict(np.load(file)) for file in sorted(Path(folder).iterdir())]


def numbers(folder="out/model"):
    return sorted(int(feed["x"].flat[0]) for feed in feeds(folder))


def record_numbers(count, output="out", **options):
    with onnxq.record(output, **options) as recording:
        session = opened()
        for number in range(count):
            session.run(None, {"x": row(number)})
    return recording


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def by_name(session, x):
    return session.run(input_feed={"x": x}, output_names=["y"])[0]


def as_ort_value(session, x):
    return session.run(None, {"x": ort.OrtValue.ortvalue_from_numpy(x)})[0]


def with_ort_values(session, x):
    values = {"x": ort.OrtValue.ortvalue_from_numpy(x)}
    return session.run_with_ort_values(None, input_dict_ort_values=values)[0].numpy()


def asynchronously(session, x):
    done, outputs = threading.Event(), []
    session.run_async(None, {"x": x}, lambda got, *_: (outputs.extend(got), done.set()), None)
    assert done.wait(60)
    return outputs[0]


def bound(bind):
    def run(session, x):
        binding, buffer = session.io_binding(), np.zeros_like(x)
        bind(binding, buffer)
        buffer[:] = x  # after the binding, as programs that reuse a buffer do
        binding.bind_output("y")
        session.run_with_iobinding(binding)
        return binding.copy_outputs_to_cpu()[0]

    return run


WAYS = {
    "run": lambda session, x: session.run(None, {"x": x})[0],
    "keywords": by_name,
    "list": lambda session, x: session.run(None, {"x": x.tolist()})[0],
    "columns": lambda session, x: session.run(None, {"x": np.asfortranarray(x)})[0],
    "OrtValue": as_ort_value,
    "run_with_ort_values": with_ort_values,
    "run_async": asynchronously,
    "bind_cpu_input": bound(lambda binding, x: binding.bind_cpu_input("x", x)),
    "bind_cpu_input of a view": bound(lambda binding, x: binding.bind_cpu_input("x", x[:, ::2])),
    "bind_ortvalue_input": bound(
        lambda binding, x: binding.bind_ortvalue_input("x", ort.OrtValue.ortvalue_from_numpy(x))
    ),
    "bind_input": bound(
        lambda binding, x: binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    ),
    "bind_input with ONNX's type": bound(
        lambda binding, x: binding.bind_input(
            name="x",
            device_type="cpu",
            device_id=0,
            element_type=onnx.TensorProto.FLOAT,
            shape=x.shape,
            buffer_ptr=x.ctypes.data,
        )
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_what_the_model_saw_is_kept_though_the_program_changes_it_afterwards(way):
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    with onnxq.record("out"):
        seen = -WAYS[way](opened(), x)
        x[:] = -1
    (feed,) = feeds("out/model")
    np.testing.assert_array_equal(feed["x"], seen)


def test_an_input_that_the_run_overwrites_is_kept_as_it_went_in():
    with onnxq.record("out"):
        session, state = opened(), ort.OrtValue.ortvalue_from_numpy(row(7))
        binding = session.io_binding()
        binding.bind_ortvalue_input("x", state)
        binding.bind_ortvalue_output("y", state)
        session.run_with_iobinding(binding)
    assert (numbers(), state.numpy()[0, 0]) == ([7], -7)


def test_a_subclass_is_recorded_once_with_what_it_passes_on():
    class Doubling(ort.InferenceSession):
        __hash__ = None

        def run(self, x):
            return super().run(None, {"x": 2 * x})

    with onnxq.record("out"):
        opened(kind=Doubling).run(row(2))
    assert numbers() == [4]


def test_only_the_block_is_recorded_and_everything_is_put_back():
    session, environment, run = opened(), dict(os.environ), ort.InferenceSession.run
    session.run(None, {"x": row(1)})
    with pytest.raises(KeyError), onnxq.record("out") as recording:
        kept_method = session.run
        kept_method(None, {"x": row(2)})
        raise KeyError
    kept_method(None, {"x": row(3)})
    assert numbers() == [2]
    assert recording.models[0].runs == 1
    assert (dict(os.environ), ort.InferenceSession.run) == (environment, run)


def test_blocks_nest():
    with onnxq.record("outer"):
        record_numbers(2)
        opened().run(None, {"x": row(5)})
    assert (numbers(), numbers("outer/model")) == ([0, 1], [0, 1, 5])


def test_a_run_that_fails_raises_its_own_error_and_is_left_out():
    with onnxq.record("out") as recording:
        session = opened()
        with pytest.raises(Exception, match="Invalid rank"):
            session.run(None, {"x": np.zeros(3, np.float32)})
        with pytest.raises(ValueError, match="missing"):
            session.run(None, {})
        session.run(None, {"x": row(1)})
    assert (numbers(), recording.models[0].runs) == ([1], 1)


def test_text_sequences_scalars_and_odd_names_are_read_back_as_data():
    graph = """g (string[N] file, seq(float[2]) "a/b:0", int64 n, optional(float[1]) extra)
        => (string[N] y) { y = Identity(file) }"""
    text, parts = np.array(["naïve", ""], object), [row(1)[0], row(2)[0]]
    with onnxq.record("out") as recording:
        from_text(graph).run(None, {"file": text, "a/b:0": parts, "n": np.array(3), "extra": None})
    inputs = [
        InputSpec("file", np.dtype(object), ("N",)),
        InputSpec("a/b:0", np.dtype(np.float32), (2,), sequence=True),
        InputSpec("n", np.dtype(np.int64), ()),
        InputSpec("extra", np.dtype(np.float32), (1,), optional=True),
    ]
    (batch,) = open_data(recording.models[0].data, inputs).batches(1)
    np.testing.assert_equal(batch.feed, {"file": text, "a/b:0": parts, "n": 3})


def test_feeds_of_varying_shape_are_read_back_as_data():
    with onnxq.record("out"):
        for width in (2, 5, 3):
            opened().run(None, {"x": np.ones((width, width), np.float32)})
    data = open_data("out/model", [InputSpec("x", np.dtype(np.float32), ("N", "W"))])
    assert sorted(batch.feed["x"].shape for batch in data.batches(8)) == [(2, 2), (3, 3), (5, 5)]


def test_a_feed_that_data_would_refuse_is_left_out_with_a_note():
    with pytest.warns(match="'x' held NaN or infinity"), onnxq.record("out"):
        for number in (1, np.nan, np.inf, 2):
            opened().run(None, {"x": row(number)})
    assert numbers() == [1, 2]


def test_a_ragged_sequence_is_not_pickled():
    graph = "g (seq(float[N]) x) => (int64 y) { y = SequenceLength(x) }"
    with pytest.warns(match="no one shape"), onnxq.record("out") as recording:
        assert from_text(graph).run(None, {"x": [row(1)[0], row(1, 3)[0]]}) == [2]
    assert (recording.models[0].feeds, recording.models[0].command) == (0, None)


def test_each_model_has_one_folder_whatever_its_name_and_however_it_is_reached(monkeypatch):
    for folder, name in (("a", "model.onnx"), ("b", "Model.onnx")):
        Path(folder).mkdir()
        shutil.copy("model.onnx", Path(folder, name))
    Path("link.onnx").symlink_to("model.onnx")
    content = Path("model.onnx").read_bytes()
    sources = ["model.onnx", "a/model.onnx", "b/Model.onnx", Path("link.onnx"), content, content]
    with onnxq.record("out") as recording, monkeypatch.context() as moved:
        sessions = [opened(source) for source in sources]
        moved.chdir("a")
        for number, session in enumerate(sessions):
            session.run(None, {"x": row(number)})
    assert [numbers(model.data) for model in recording.models] == [[0, 3], [1], [2], [4, 5]]
    assert [model.data.name for model in recording.models[:3]] == ["model", "model-2", "Model-3"]
    assert recording.models[3].model.read_bytes() == content


@pytest.mark.parametrize("name", [None, "-it's a $model.onnx"])
def test_the_command_works_as_it_is_given(name):
    source = shutil.copy(DIGITS, name) if name else Path(DIGITS).read_bytes()
    with onnxq.record("my [feeds]") as recording:
        session = opened(source)
        for images in np.split(digits()["image"][:32], 8):
            session.run(None, {"image": images})
    _, *words = shlex.split(recording.models[0].command)
    assert main([*words, "--effort", "fast"]) == 0


def test_a_model_that_is_gone_gets_no_command():
    with pytest.warns(match="removed or changed"), onnxq.record("out") as recording:
        opened().run(None, {"x": row(1)})
        Path("model.onnx").unlink()
    assert (numbers(), recording.models[0].command) == ([1], None)


def test_the_seed_alone_decides_the_draw():
    for output, seed in (("a", 1), ("b", 1), ("c", 2)):
        (model,) = record_numbers(200, output, max_samples=8, seed=seed).models
        assert (model.runs, model.feeds) == (200, 8)
    assert numbers("a/model") == numbers("b/model") != numbers("c/model")


def test_every_feed_is_equally_likely_in_a_busy_thread_and_in_a_quiet_one():
    session, counts = opened(), Counter()
    with ThreadPoolExecutor(1) as other:
        for seed in range(150):
            with onnxq.record("out", max_samples=5, seed=seed, overwrite=True):
                for number in range(16):
                    session.run(None, {"x": row(number)})
                for number in range(16, 20):
                    other.submit(session.run, None, {"x": row(number)}).result()
            counts.update(numbers())
    assert counts.total() == 150 * 5
    assert stats.chisquare([counts[number] for number in range(20)]).pvalue > 0.01


def test_threads_share_one_sample():
    with onnxq.record("out", max_samples=10) as recording, ThreadPoolExecutor(8) as pool:
        session = opened()
        list(pool.map(lambda number: session.run(None, {"x": row(number)}), range(500)))
    assert (recording.models[0].runs, len(set(numbers()))) == (500, 10)


def test_memory_and_disk_stay_bounded_while_the_program_runs():
    x = row(1, 250_000)
    with onnxq.record("out", max_samples=8):
        session = opened()
        tracemalloc.start()
        for _ in range(100):
            session.run(None, {"x": x})
            assert len(list(Path("out/model").iterdir())) <= 8
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak < 5 * x.nbytes


def test_a_full_disk_does_not_disturb_the_program(monkeypatch):
    def fail(path, _):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.warns(match="No space left"), onnxq.record("out"):
        session = opened()
        session.run(None, {"x": row(1)})
        monkeypatch.setattr(recorder, "_save", fail)
        assert session.run(None, {"x": row(2)})[0][0, 0] == -2
    assert numbers() == [1]


def test_the_last_of_the_disk_is_left_to_the_program(monkeypatch):
    monkeypatch.setattr(recorder, "SPARE_BYTES", 2**62)
    with pytest.warns(match="nearly full"):
        record_numbers(1)
    assert not numbers()


def test_an_earlier_recording_is_replaced_only_on_request_and_wholly():
    with onnxq.record("out"):
        from_text(NEGATE).run(None, {"x": row(8)})
        opened().run(None, {"x": row(9)})
    before = files()
    with pytest.raises(onnxq.InputError, match="--overwrite"):
        record_numbers(2)
    assert files() == before
    record_numbers(2, overwrite=True)
    assert (numbers(), [path.name for path in Path("out").glob("[!.]*")]) == ([0, 1], ["model"])


@pytest.mark.parametrize("own", ["notes.txt", "model.onnx", "model/mine.npz", "other/0.npz"])
@pytest.mark.parametrize("after_a_recording", [False, True])
def test_a_folder_with_the_users_own_files_is_refused(own, after_a_recording):
    if after_a_recording:
        record_numbers(1)
    Path("out", own).parent.mkdir(parents=True, exist_ok=True)
    Path("out", own).write_text("mine")
    before = files()
    with pytest.raises(onnxq.InputError, match="Choose a new folder"):
        record_numbers(1, overwrite=True)
    assert files() == before


def test_an_empty_recording_warns_and_needs_no_overwrite():
    with pytest.warns(match="Nothing was recorded"), onnxq.record("out"):
        pass
    with pytest.warns(match="opened, but never run"):
        record_numbers(0)
    assert record_numbers(1).models[0].feeds == 1
