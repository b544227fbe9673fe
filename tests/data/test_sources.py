import itertools
import os
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from onnxq.data import Preprocess, open_data
from onnxq.errors import InputError
from tests.data import forms
from tests.data.forms import IMAGE, LABELS, SAMPLES, at, contents, npz, spec

RAW = Preprocess(pixel_scale=1)


class Tensor:
    """Behaves as a torch tensor that tracks gradients."""

    def __init__(self, array, tracked=True):
        self.array, self.tracked = array, tracked

    def detach(self):
        return Tensor(self.array, tracked=False)

    def cpu(self):
        return self

    def __array__(self, dtype=None, copy=None):
        if self.tracked:
            raise RuntimeError("requires grad")
        return self.array


def reused_buffer():
    buffer = np.empty_like(SAMPLES[0])
    for sample, label in zip(SAMPLES, LABELS, strict=True):
        buffer[:] = sample
        yield buffer, int(label)


def chunks():
    return zip(np.split(SAMPLES, [8, 16]), np.split(LABELS, [8, 16]), strict=True)


OBJECTS = {
    "mapping": lambda: {"x": SAMPLES, "labels": LABELS},
    "transposed": lambda: {"x": np.asfortranarray(SAMPLES), "labels": LABELS.tolist()},
    "pair": lambda: (SAMPLES, LABELS),
    "loader": lambda: [[Tensor(x), Tensor(y)] for x, y in chunks()],
    "dicts": lambda: ({"x": x, "labels": y, "path": None} for x, y in chunks()),
    "dict and label": lambda: (({"x": x}, y) for x, y in chunks()),
    "reused buffer": reused_buffer,
}


@pytest.mark.parametrize("form", [*forms.FILES, *OBJECTS])
def test_every_form_gives_the_same_samples_and_the_same_draw(form, tmp_path):
    folder = tmp_path / "données 1"
    for stray in (".DS_Store", "notes.txt", "a.txt", "b.csv", "._0.npy", "__MACOSX/0/a.png"):
        at(folder, stray).write_text("stray")
    path = forms.FILES[form](folder) if form in forms.FILES else None
    source = OBJECTS.get(form, lambda: path)

    data = open_data(source(), IMAGE, RAW)
    for _ in range(2):
        values, labels = contents(data)
        np.testing.assert_array_equal(values, SAMPLES, strict=True)
    drawn, drawn_labels = contents(open_data(source(), IMAGE, RAW, limit=9, seed=3))
    expected = contents(open_data((SAMPLES, LABELS), IMAGE, limit=9, seed=3))
    np.testing.assert_array_equal(drawn, expected[0])
    if form in OBJECTS or form in forms.LABELLED_FILES:
        np.testing.assert_array_equal(labels, LABELS, strict=True)
        np.testing.assert_array_equal(drawn_labels, expected[1])
        assert data.fingerprint() == open_data((SAMPLES, LABELS), IMAGE).fingerprint()
    else:
        assert labels is None


def test_a_long_fortran_array_is_read_by_rows(tmp_path):
    table = np.random.default_rng(0).normal(size=(20_000, 3)).astype(np.float32)
    data = open_data(forms.npy(tmp_path, np.asfortranarray(table)), [spec("N", 3)])
    np.testing.assert_array_equal(contents(data.take(50))[0], table[:50])


def test_a_file_named_after_the_input_does_not_hide_its_neighbours(tmp_path):
    for name, sample in zip(("x", "x1", "x2"), SAMPLES, strict=False):
        np.save(tmp_path / name, sample)
    assert len(open_data(tmp_path, IMAGE)) == 3


def test_pb_files_go_by_name_then_by_number(tmp_path):
    inputs = [spec(2, name="a"), spec(2, name="b"), spec(None, name="list", sequence=True)]
    a, b = np.float32([1, 2]), np.float32([3, 4])
    for folder, tensors in (("0", [(a, ""), (b, "")]), ("1", [(b, "b"), (a, "a")])):
        protos = [numpy_helper.from_array(*tensor) for tensor in tensors]
        for index, proto in enumerate([*protos, numpy_helper.from_list([a, b[:1]])]):
            path = at(tmp_path, f"test_data_set_{folder}/input_{index}.pb")
            path.write_bytes(proto.SerializeToString())
    feeds = [batch.feed for batch in open_data(tmp_path, inputs).batches(8)]
    np.testing.assert_equal(feeds, [{"a": a, "b": b, "list": [a, b[:1]]}] * 2)


def test_a_pb_file_cannot_point_at_another_file(tmp_path):
    tensor = numpy_helper.from_array(SAMPLES)
    onnx.external_data_helper.set_external_data(tensor, "weights.bin")
    (tmp_path / "input_0.pb").write_bytes(tensor.SerializeToString())
    with pytest.raises(InputError, match="another file"):
        open_data(tmp_path, IMAGE)


@pytest.mark.parametrize("as_loader", [False, True])
def test_labels_per_pixel_keep_their_shape_and_their_samples(as_loader):
    masks = np.arange(22 * 30).reshape(22, 6, 5).astype(np.int16)
    source = [(SAMPLES[:8], masks[:8]), (SAMPLES[8:], masks[8:])]
    data = open_data(source if as_loader else (SAMPLES, masks), IMAGE)
    np.testing.assert_array_equal(contents(data)[1], masks)


def test_targets_that_are_not_classes_are_left_out():
    for target in ([{"boxes": 1}] * 2, np.full((2, 6, 5), 3.0), [0.5, 0.25], ["cat", "dog"]):
        data = open_data([(SAMPLES[:2], target)], IMAGE)
        assert (len(data), data.labelled) == (2, False)


def poisoned(value):
    samples = SAMPLES.astype(np.float64)
    samples[-1, 0, 0, 0] = value
    return samples


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"input": SAMPLES}, "no array for the model's input 'x'. It holds 'input'"),
        ({"x": SAMPLES[:, :, :4]}, r"\[22, 3, 4, 5\], but the model takes \[N, 3, 6, 5\]"),
        ({"x": SAMPLES[0, 0]}, r"shape \[6, 5\]"),
        ({"x": SAMPLES.transpose(0, 2, 3, 1)}, r"channels last \(NHWC\)"),
        ({"x": SAMPLES.astype(str)}, "has the type <U"),
        ({"x": SAMPLES.astype(np.complex64)}, "has the type complex64"),
        ({"x": SAMPLES.astype(object)}, "pickled"),
        ({"x": poisoned(np.nan)}, "NaN"),
        ({"x": poisoned(-np.inf)}, "infinity"),
        ({"x": poisoned(1e300)}, "float32 cannot hold"),
        ({"x": SAMPLES[:0]}, "no samples"),
        ({"x": SAMPLES, "labels": LABELS[:5]}, "each of its 22 samples"),
        ({"x": SAMPLES, "labels": LABELS + 0.5}, "whole numbers"),
        ({"x": SAMPLES, "labels": np.full((22, 4), np.nan)}, "hold NaN"),
    ],
)
def test_bad_arrays_are_refused_even_where_they_are_not_drawn(arrays, message, tmp_path):
    with pytest.raises(InputError, match=message) as caught:
        open_data(npz(tmp_path, **arrays), IMAGE, limit=1)
    assert "data.npz" in str(caught.value)


def test_bad_sources_are_refused(tmp_path):
    at(tmp_path, "text/notes.md").write_text("x")
    np.savez(at(tmp_path, "mixed/a.npz"), x=SAMPLES, labels=LABELS)
    np.savez(at(tmp_path, "mixed/b.npz"), x=SAMPLES)
    for source, message in [
        (tmp_path / "absent.npz", "Cannot read the data"),
        (tmp_path / "text", "no data in a known form"),
        (tmp_path / "text/notes.md", "no data in a known form"),
        (tmp_path / "mixed", "b.npz has none"),
        ("", "empty"),
        (None, "NoneType"),
        ([], "no samples"),
        ([None], "not an array"),
        ([[[1, 2], [3]]], "not an array"),
    ]:
        with pytest.raises(InputError, match=message):
            open_data(source, IMAGE)
    with pytest.raises(InputError, match="the model has 2"):
        open_data(SAMPLES, [*IMAGE, spec("N", name="y")])


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs pipes and links in the file system")
def test_pipes_and_loops_of_links_in_a_folder_are_passed_over(tmp_path):
    forms.npy(tmp_path)
    os.mkfifo(tmp_path / "pipe.npy")
    (tmp_path / "loop").symlink_to(tmp_path)
    assert len(open_data(tmp_path, IMAGE)) == 22


@pytest.mark.parametrize(
    ("limit", "value"),
    [
        ("parts.MAX_SAMPLES", 21),
        ("parts.MAX_SAMPLE_BYTES", 100),
        ("stored.MAX_UNPACKED_BYTES", 1000),
        ("arrays.FREELY_UNPACKED_BYTES", 1000),
    ],
)
def test_data_past_a_limit_is_refused(limit, value, tmp_path, monkeypatch):
    path = npz(tmp_path, np.savez_compressed, x=np.zeros((22, 10_000), np.float32))
    assert len(open_data(path, [spec("N", 10_000)])) == 22
    monkeypatch.setattr(f"onnxq.data.{limit}", value)
    with pytest.raises(InputError, match="past the limit"):
        open_data(path, [spec("N", 10_000)])


def test_an_endless_generator_is_refused(monkeypatch):
    monkeypatch.setattr("onnxq.data.feeds.MAX_UNSIZED_FEEDS", 10)
    assert len(open_data(list(SAMPLES), IMAGE)) == 22
    with pytest.raises(InputError, match="islice"):
        open_data(itertools.cycle(SAMPLES), IMAGE, limit=4)


def test_a_temporary_folder_that_cannot_be_used_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    with pytest.raises(InputError, match="TMPDIR"):
        open_data(forms.FILES["compressed"](tmp_path), IMAGE)


@pytest.mark.parametrize("form", ["npz", "compressed", "npy", "generator"])
def test_data_is_never_held_whole(form, tmp_path):
    big = np.broadcast_to(np.float32(1), (256, 2**16))
    source = {
        "npz": lambda: npz(tmp_path, x=big),
        "compressed": lambda: npz(tmp_path, np.savez_compressed, x=big),
        "npy": lambda: forms.npy(tmp_path, big),
        "generator": lambda: (row.copy() for row in big),
    }[form]()
    tracemalloc.start()
    try:
        data = open_data(source, [spec("N", 2**16)])
        total = sum(batch.count for batch in data.shuffled(0).batches(4))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert total == 256
    assert peak < big.nbytes / 3


@pytest.mark.parametrize("shape", [(), (1,), (2, 3)])
@pytest.mark.parametrize("form", ["npz", "npy folder", "loader"])
def test_float_targets_follow_their_samples(form, shape, tmp_path):
    targets = np.add.outer(SAMPLES[:, 0, 0, 0] + 0.25, np.zeros(shape))
    source = [(SAMPLES[:8], targets[:8]), (SAMPLES[8:], targets[8:])]
    if form == "npz":
        source = npz(tmp_path, x=SAMPLES, labels=targets)
    elif form == "npy folder":
        np.save(tmp_path / "labels.npy", targets)
        source = forms.npy_folder(tmp_path, "{index}.npy")
    data = open_data(source, [spec(4, 3, 6, 5)], limit=9, or_targets=True)
    assert (data.has_targets, data.labelled) == (True, False)
    for batch in data.batches(4):
        firsts = batch.feed["x"][: batch.count, 0, 0, 0]
        np.testing.assert_array_equal(batch.targets, np.add.outer(firsts + 0.25, np.zeros(shape)))


def test_whole_floats_are_classes_and_targets_and_nan_is_neither():
    (batch,) = open_data((SAMPLES, LABELS * 1.0), IMAGE).batches(22)
    assert batch.labels.tolist() == batch.targets.tolist() == LABELS.tolist()
    assert not open_data((SAMPLES, LABELS), IMAGE).has_targets
    with pytest.raises(InputError, match="hold NaN"):
        open_data((SAMPLES, LABELS * np.nan), IMAGE, or_targets=True)
