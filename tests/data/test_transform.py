import numpy as np
import pytest

from onnxq.data import FileOptions, open_data
from onnxq.errors import InputError
from onnxq.external import load_function
from tests.data.forms import at, contents, spec

ROWS = [spec("N", 1)]


def number(path):
    return np.array([int(path.read_text())])


def opened(folder, transform, **options):
    return open_data(folder, ROWS, None, FileOptions(transform), **options)


@pytest.fixture
def folder(tmp_path):
    for index in range(20):
        at(tmp_path, f"{index // 10}/{index}.{index}").write_text(str(index))
        at(tmp_path, f"notes/{index}.json").write_text("{}")
    at(tmp_path, "notes/all.json").write_text("{}")
    at(tmp_path, "prepare.py").write_text("")
    return tmp_path


@pytest.mark.parametrize(
    ("transform", "labels"),
    [
        (number, [0] * 10 + [1] * 10),
        (lambda path: {"x": number(path)[None]}, [0] * 10 + [1] * 10),
        (lambda path: (number(path), 7), [7] * 20),
        (lambda path: ({"x": number(path)}, number(path)[0]), list(range(20))),
    ],
)
def test_an_array_a_feed_or_either_with_a_label(transform, labels, folder):
    values, found = contents(opened(folder, transform))
    assert (values[:, 0].tolist(), found.tolist()) == (list(range(20)), labels)


def test_only_the_drawn_files_are_transformed_and_each_once(folder):
    seen = []
    data = opened(folder, lambda path: seen.append(path) or number(path), limit=6, seed=3)
    expected = contents(open_data(np.arange(20)[:, None], ROWS, limit=6, seed=3))[0]
    for _ in range(2):
        np.testing.assert_array_equal(contents(data)[0], expected)
    assert len(seen) == 6


def test_a_file_may_give_several_samples_or_none(folder):
    def odd_thrice(path):
        return np.tile(number(path), (3, 1)) if number(path) % 2 else None

    assert len(opened(folder, odd_thrice)) == 30
    values, _ = contents(opened(folder, odd_thrice, limit=8))
    assert len(values) == 8 and (values % 2).all()


def test_float_labels_are_targets(folder):
    data = opened(folder, lambda path: (number(path), number(path)[0] / 4), or_targets=True)
    (batch,) = data.batches(20)
    assert (batch.labels, batch.targets.tolist()) == (None, [index / 4 for index in range(20)])


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda path: 1 / 0, r"failed on .*0\.0: ZeroDivisionError.*line \d+ of .*test_transform"),
        (lambda path: None, "None for every file"),
        (lambda path: np.ones((2, 2)), r"made of .*0\.0 has the shape \[2, 2\]"),
        (lambda path: (number(path), "cat"), "do not give classes"),
        (lambda path: path, "not an array"),
    ],
)
def test_a_failure_names_the_file(transform, message, folder):
    with pytest.raises(InputError, match=message):
        opened(folder, transform)


def test_a_file_of_functions_runs_once_and_may_import_its_neighbours(tmp_path, capsys):
    at(tmp_path, "a:b/neighbour_of_mine.py").write_text("FACTOR = 3")
    at(tmp_path, "a:b/mine.py").write_text(
        "from __future__ import annotations\n"
        "import dataclasses, neighbour_of_mine\n"
        "print('loaded')\n"
        "@dataclasses.dataclass\n"
        "class Box: value: int\n"
        "def scale(x): return x * neighbour_of_mine.FACTOR\n"
        "if __name__ == '__main__': raise SystemExit\n"
    )
    assert load_function(f"{tmp_path}/a:b/mine.py:scale", "--metric")(2) == 6
    assert load_function(f"{tmp_path}/a:b/mine.py:Box", "--transform")(2).value == 2
    assert capsys.readouterr() == ("", "loaded\n")


@pytest.mark.parametrize(
    ("source", "name", "message"),
    [
        ("", "mine.py", "Give FILE.py:FUNCTION"),
        ("", "absent.py:f", "Cannot read absent.py, which --metric names"),
        ("def load(): ...", "mine.py:lode", "Did you mean 'load'"),
        ("f = 3", "mine.py:f", "no function 'f'"),
        ("def f(:", "mine.py:f", "SyntaxError.*line 1"),
        ("\nimport absent_package", "mine.py:f", r"absent_package.*line 2 of mine\.py"),
        ("raise SystemExit(0)", "mine.py:f", "SystemExit"),
    ],
)
def test_a_function_that_cannot_be_loaded_is_named(source, name, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(source)
    for _ in range(2):
        with pytest.raises(InputError, match=message):
            load_function(name, "--metric")
