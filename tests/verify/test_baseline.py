import json

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from onnxq.data import open_data
from onnxq.errors import InputError
from onnxq.graph.interface import InputSpec
from onnxq.verify.baseline import Baseline, write_baseline
from onnxq.verify.compare import Comparison
from onnxq.verify.fidelity import OutputScore
from tests.support import normal
from tests.verify.figures import measurements


def outputs(sqnr=30.0, equal=90.0):
    return OutputScore("é", sqnr, None), OutputScore("ids", None, equal)


def found(outputs=outputs(), bytes=1000, **values):  # noqa: B008
    measured = measurements(**{"agreement": 99.0, "top1": 200 / 3} | values)
    return Comparison(
        6, outputs, measured, bytes=bytes, float_bytes=4000,
        seconds=1, float_seconds=2, integer_kernels=1, float_kernels=0,
    )  # fmt: skip


def dataset(x=None, labels=(0, 1, 2, 0, 1, 2)):
    data = {"x": normal(6, 4) if x is None else x, "labels": np.array(labels)}
    return open_data(data, [InputSpec("x", np.dtype(np.float32), ("N", 4))], None)


def read(path, data=None):
    baseline = Baseline.read(path)
    baseline.check_data(data or dataset())
    return baseline


def write(path, **figures):
    write_baseline(path, dataset(), found(**figures), read(path) if path.exists() else None)
    return path


def regressed(path, **figures):
    changes = read(path).changes(found(**figures))
    return [change.figure for change in changes if change.regressed]


def edit(path, change):
    content = json.loads(path.read_text(encoding="utf-8"))
    change(content)
    path.write_text(json.dumps(content))


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "baseline.json")


@pytest.mark.parametrize(
    ("figure", "field", "at_the_limit", "past_it", "better"),
    [
        ("Size", "bytes", 1010, 1011, 10),
        ("Top-1", "top1", 200 / 3 - 0.5, 66.16, 100.0),
        ("Top-1 agreement", "agreement", 98.0, 97.99, 100.0),
        ("SQNR of é", "outputs", outputs(29.0), outputs(28.99), outputs(60.0)),
        ("Equal values of ids", "outputs", outputs(30.0, 89.0), outputs(30.0, 88.9), outputs()),
    ],
)
def test_each_figure_fails_just_past_its_tolerance(
    path, figure, field, at_the_limit, past_it, better
):
    assert regressed(path, **{field: at_the_limit}) == regressed(path, **{field: better}) == []
    assert regressed(path, **{field: past_it}) == [figure]


@pytest.mark.parametrize("metric", [0.8, -0.8, 3e-12, 5000.0])
def test_a_metric_of_any_size_or_sign_has_a_relative_tolerance(path, metric):
    write(path, metric=metric)
    assert regressed(path, metric=metric - 0.004 * abs(metric)) == []
    assert regressed(path, metric=metric - 0.006 * abs(metric)) == ["Your metric"]


def test_edited_tolerances_hold_and_survive_an_update(path):
    edit(path, lambda content: content.update(tolerances={"top1_points": 0, "size_percent": 50}))
    write(path, top1=50.0)
    assert regressed(path, top1=50.0, bytes=1500) == []
    assert regressed(path, top1=49.9) == ["Top-1"]


def test_a_file_saved_on_windows_reads_the_same(path):
    before = read(path)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert read(path) == before


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"x": normal(3, 4), "labels": [0, 1, 2]}, "3 samples, not 6"),
        ({"x": normal(6, 4, seed=1)}, "values, labels or order"),
        ({"labels": [0, 1, 2, 0, 1, 1]}, "values, labels or order"),
    ],
)
def test_other_data_is_an_error(path, other, cause):
    with pytest.raises(InputError, match=f"not that of the baseline.*{cause}"):
        read(path, dataset(**other))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c.update(version=4), "has version 4.*Upgrade"),
        (lambda c: c.update(version="1"), "should be the plain number 3"),
        (lambda c: c.pop("version"), "is not a baseline"),
        (lambda c: c.pop("data"), "lacks 'data'"),
        (lambda c: c["tolerances"].update(top1_point=1), "Did you mean 'top1_points'"),
        (lambda c: c["tolerances"].update(sqnr_db=-1), "wrong 'tolerances.sqnr_db'"),
        (lambda c: c["tolerances"].update(sqnr_db=float("nan")), "finite"),
        (lambda c: c["figures"].update(top1="66,7"), "wrong 'figures.top1'"),
        (lambda c: c["figures"].pop("top1"), "Top-1 is missing from the baseline"),
        (lambda c: c["figures"].update(metric=1), "Your metric is in the baseline"),
        (lambda c: c["figures"]["sqnr_db"].update(z=3), "SQNR of z .* cannot be measured"),
    ],
)
def test_a_check_that_cannot_be_made_is_an_error(path, change, message):
    edit(path, change)
    with pytest.raises(InputError, match=message):
        regressed(path)


def test_a_baseline_with_no_accuracy_in_it_is_refused(tmp_path):
    reshaped = (OutputScore("boxes", None, None, 100.0),)
    with pytest.raises(InputError, match="no accuracy to keep"):
        write(tmp_path / "b.json", outputs=reshaped, top1=None, agreement=None)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, 400), st.binary(max_size=2), st.integers(0, 400))
def test_a_corrupted_file_gives_a_result_or_a_message(path, start, junk, length):
    text, copy = path.read_bytes(), path.with_name("copy.json")
    copy.write_bytes(text[:start] + junk + text[start + length :])
    try:
        assert len(read(copy).changes(found())) == 5
    except InputError as error:
        assert "copy.json" in str(error)
