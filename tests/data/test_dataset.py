import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxq.data import open_data
from onnxq.errors import InputError
from tests.data.forms import contents, npz, spec
from tests.support import normal

ROWS = [spec("N", 1)]


def numbered(count):
    return np.arange(count)[:, None], np.arange(count)


@given(
    count=st.integers(1, 60),
    limit=st.integers(0, 70),
    chunk=st.integers(1, 9),
    fixed=st.sampled_from(["N", 1, 4]),
    seed=st.integers(-5, 2**70),
)
def test_no_step_loses_repeats_or_mislabels_a_sample(count, limit, chunk, fixed, seed):
    x, labels = numbered(count)
    feeds = ((x[i : i + chunk], labels[i : i + chunk]) for i in range(0, count, chunk))
    data = open_data(feeds, [spec(fixed, 1)], limit=limit, seed=seed)
    drawn = contents(open_data((x, labels), ROWS, limit=limit, seed=seed))[1].tolist()
    assert len(data) == len(set(drawn)) == min(count, max(limit, 1))
    assert contents(data.take(3))[1].tolist() == drawn[:3]
    kept, held = data.shuffled(seed).hold_out(seed)
    assert (len(held) if held else 0) == (len(data) // 8 if len(data) >= 16 else 0)
    seen = []
    for values, found in (contents(part, chunk) for part in (kept, held) if part):
        np.testing.assert_array_equal(values[:, 0], found)
        seen += found.tolist()
    assert sorted(seen) == sorted(drawn)


def test_sorted_classes_do_not_skew_what_is_drawn_or_held_back():
    source = numbered(2000)[0], np.arange(2000) // 500
    for data in (
        open_data(source, ROWS, limit=250),
        open_data(source, ROWS, limit=5000).take(250),
        open_data(source, ROWS).hold_out()[1],
        open_data(source, ROWS, limit=2000).hold_out()[1],
    ):
        assert np.abs(np.bincount(contents(data)[1], minlength=4) - 62.5).max() < 25


def test_the_fingerprint_follows_values_labels_and_order():
    x, labels = numbered(20)
    data = open_data((x, labels), ROWS)
    others = [open_data(source, ROWS) for source in ((x + 1, labels), (x, labels + 1), x)]
    others += [data.shuffled(0), data.shuffled(1), data.take(19)]
    assert len({found.fingerprint() for found in (data, *others)}) == 7
    assert data.shuffled(1).fingerprint() == others[4].fingerprint()


@pytest.mark.parametrize("label", [-1, 10])
def test_a_label_outside_the_classes_names_its_file(label, tmp_path):
    npz(tmp_path / "good", x=normal(10, 1), labels=np.arange(10))
    open_data(tmp_path, ROWS).check_labels(10)
    npz(tmp_path / "odd", x=normal(1, 1), labels=[label])
    with pytest.raises(InputError, match=rf"odd.data.npz has the label {label}, outside"):
        open_data(tmp_path, ROWS, limit=1).check_labels(10)


@pytest.mark.parametrize(
    ("feeds", "varies"),
    [
        ([np.zeros((4, 3))], False),
        ([np.ones((1, 3))], False),
        ([np.zeros((1, 3)), np.zeros((1, 5))], False),
        ([normal(1, 3)] * 4, False),
        ([normal(1, 3)], True),
        ([np.zeros((4, 3)), normal(1, 3)], True),
        ([np.zeros((1, 3)), np.ones((1, 3))], True),
    ],
)
def test_only_wholly_constant_data_is_refused(feeds, varies):
    inputs = [spec("N", "T"), spec("N", 2, name="state")]
    data = open_data([{"x": x, "state": np.zeros((len(x), 2))} for x in feeds], inputs)
    if varies:
        data.check_varies()
    else:
        with pytest.raises(InputError, match="constant"):
            data.check_varies()


@given(
    sizes=st.lists(st.integers(1, 12), min_size=1, max_size=3),
    size=st.integers(1, 9),
    fixed=st.sampled_from(["N", 4]),
)
def test_rows_that_are_read_together_fill_each_batch_in_order(sizes, size, fixed, tmp_path_factory):
    folder, x = tmp_path_factory.mktemp("rows"), np.arange(sum(sizes), dtype=np.float32)[:, None]
    for index, rows in enumerate(np.split(x, np.cumsum(sizes)[:-1])):
        np.savez(folder / f"{index}.npz", x=rows, labels=rows[:, 0] + 0.5)
    data = open_data(folder, [spec("N", 1)], None, or_targets=True)
    data, size = (data, size) if fixed == "N" else (data.in_batches_of(fixed), fixed)
    wanted = [x[start : start + size, 0] for start in range(0, len(x), size)]
    for batch, rows in zip(data.batches(size), wanted, strict=True):
        padded = np.resize(rows, len(rows) if fixed == "N" else fixed)
        assert batch.feed["x"][:, 0].tolist() == padded.tolist()
        assert batch.targets.tolist() == (rows + 0.5).tolist()


@pytest.mark.parametrize(
    ("count", "first", "held"),
    [(1600, 256, 200), (10_000, 256, 500), (10_000, 8000, 1000), (40, 5, 5)],
)
def test_the_first_samples_are_split_as_if_they_were_alone(count, first, held):
    data = open_data(numbered(count), ROWS).drawn(1)
    kept, judging = data.hold_out(1, first)
    assert (len(kept), len(judging)) == (count - held, held)
    alone = open_data(numbered(count), ROWS, limit=first, seed=1).hold_out(1)[0]
    np.testing.assert_array_equal(kept.take(len(alone)).order, alone.order)
    assert data.undrawn(1).order[:, 1].tolist() == list(range(count))
