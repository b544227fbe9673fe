import threading

import pytest

from onnxq.calibrate import stream
from onnxq.runtime import session


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 64),
        ({"cpu.max": "max 100000\n"}, 64),
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
    ],
)
def test_threads_keep_to_a_containers_quota(files, cores, tmp_path, monkeypatch):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(session, "_CGROUP", tmp_path)
    monkeypatch.setattr(session.os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert session.usable_cores() == cores


def test_results_keep_their_order_and_another_threads_error_is_raised(monkeypatch):
    monkeypatch.setattr(stream, "usable_cores", lambda: 2)
    assert stream.in_parallel(str, range(100)) == list(map(str, range(100)))
    caller, failed = threading.current_thread(), threading.Event()

    def work(item):
        if threading.current_thread() is caller:
            return failed.wait()
        failed.set()
        raise KeyError(item)

    with pytest.raises(KeyError):
        stream.in_parallel(work, range(100))
