from pathlib import Path

import pytest

from onnxq import InputError
from onnxq.testing import assert_accuracy
from tests.verify.models import write_files


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    write_files(tmp_path)
    monkeypatch.chdir(tmp_path)


def accuracy(outputs, labels):
    return (outputs["y"].argmax(1) == labels).mean()


def test_a_good_model_passes_and_gives_its_figures():
    assert assert_accuracy("float.onnx", "good.onnx", "eval.npz", min_sqnr=20).sqnr_db > 20


def test_a_failure_says_what_fell_where_and_what_to_do():
    options = {"data": "eval.npz", "baseline": "b.json", "metric": accuracy}
    with pytest.raises(AssertionError, match="nothing was compared"):
        assert_accuracy("float.onnx", "good.onnx", update_baseline=True, **options)
    written = Path("b.json").read_bytes()
    assert_accuracy("float.onnx", "good.onnx", update_baseline=True, **options)
    with pytest.raises(AssertionError) as failure:
        assert_accuracy("float.onnx", "bad.onnx", max_drop=0.1, update_baseline=True, **options)
    assert Path("b.json").read_bytes() == written
    message = str(failure.value)
    assert message.startswith("Your metric fell by 0.")
    for part in (
        "Your metric is 0.",
        "enters at 'project'",
        "--keep-float",
        "--update-baseline",
    ):
        assert part in message


def test_an_assertion_that_could_not_fail_is_refused():
    with pytest.raises(InputError, match="nothing to assert"):
        assert_accuracy("float.onnx", "bad.onnx", "eval.npz", metric=accuracy)


def test_a_mistyped_limit_is_refused():
    with pytest.raises(InputError, match="Did you mean 'max_drop'"):
        assert_accuracy("float.onnx", "bad.onnx", "eval.npz", max_dorp=1)
