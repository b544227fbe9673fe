"""`onnxq record -- PROGRAM`: however the program starts and ends, it runs as it would alone."""

import json
import os
import pty
import signal
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import onnxq
from onnxq.cli import main
from tests.support import text_model

PYTHON, ROOT = sys.executable, str(Path(onnxq.__file__).parents[1])
# The path is set inside, so that the program does not inherit it.
LAUNCH = f"import sys; sys.path.insert(0, {ROOT!r}); from onnxq.cli import main; sys.exit(main())"
RECORD = [PYTHON, "-c", LAUNCH, "record", "-o", "out"]
APP = """
import os, signal, sys, time
import numpy as np
import onnxruntime as ort

options = ort.SessionOptions()
options.intra_op_num_threads = 1
session = ort.InferenceSession("model.onnx", options)

def run(*numbers):
    for number in numbers:
        session.run(None, {"x": np.full((1, 2), number, np.float32)})

"""
WAITS = """
run(1)
try:
    print("ready", flush=True)
    time.sleep(60)
except KeyboardInterrupt:
    time.sleep(0.5)  # a second interrupt would arrive here
    run(2)
    sys.exit(7)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    onnx.save(text_model("g (float[N, 2] x) => (float[N, 2] y) { y = Neg(x) }"), "model.onnx")
    write_app("run(1, 2)")


def write_app(code):
    Path("app.py").write_text(APP + code)


def write_script(name, text):
    Path(name).write_text(text)
    Path(name).chmod(0o755)


def record(*program, options=(), **run):
    return subprocess.run([*RECORD, *options, "--", *program], capture_output=True, **run)


def numbers():
    return sorted(int(np.load(file)["x"][0, 0]) for file in Path("out/model").iterdir())


def test_streams_arguments_and_status_are_the_programs():
    write_app("run(1); sys.stdout.buffer.write(sys.stdin.buffer.read()); sys.exit(sys.argv[1:])")
    arguments = ["--seed", "-1", "--", "--help", "a b"]
    done = record(PYTHON, "app.py", *arguments, input=b"\xff\r\n")
    assert (done.returncode, done.stdout) == (1, b"\xff\r\n")
    first, *summary = done.stderr.decode().splitlines()
    assert first == str(arguments)
    assert summary[-1] == "onnxq quantize model.onnx --data out/model -o model.int8.onnx"


@pytest.mark.parametrize("program", [[PYTHON, "-m", "app"], ["./console"], ["./wrapper"]])
def test_ways_to_start(program):
    write_script("console", f"#!{PYTHON}\nimport app")
    write_script("wrapper", f'#!/bin/sh\nPYTHONPATH=src:$PYTHONPATH "{PYTHON}" app.py')
    assert record(*program).returncode == 0
    assert numbers() == [1, 2]


def test_another_environment_keeps_its_own_path_and_sitecustomize(monkeypatch):
    venv.create("other", symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": "other"}))
    for module in (np, onnxruntime):
        for path in Path(module.__file__).parents[1].glob(f"{module.__name__}*"):
            (packages / path.name).symlink_to(path)
    Path("own").mkdir()
    Path("own/sitecustomize.py").write_text("import onnxruntime, sys\nsys.path.append('mine')")
    monkeypatch.setenv("PYTHONPATH", "own")
    write_app("run(1); print(sys.path, sys.modules['sitecustomize'], 'onnxq' in sys.modules)")
    alone = subprocess.run(["other/bin/python", "app.py"], capture_output=True, check=True)
    assert record("other/bin/python", "app.py").stdout == alone.stdout
    assert numbers() == [1]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_child_processes_share_one_sample(method):
    write_app(f"""
if __name__ == "__main__":
    import multiprocessing
    run(0)
    start = multiprocessing.get_context("{method}").Process
    children = [start(target=run, args=range(first, first + 100)) for first in (100, 200, 300)]
    for child in children:
        child.start()
    for child in children:
        child.join()
""")
    done = record(PYTHON, "app.py", options=["--json", "--max-samples", "40"])
    (model,) = json.loads(done.stderr.splitlines()[-1])["models"]
    assert (model["runs"], model["feeds"], len(set(numbers()))) == (301, 40, 40)
    assert {number // 100 for number in numbers()} >= {1, 2, 3}


def test_a_forked_child_that_leaves_the_block_does_not_end_the_recording():
    write_app(f"""
sys.path.insert(0, {ROOT!r})
import onnxq
with onnxq.record("out"):
    if not os.fork():
        run(1)
        sys.exit()
    os.wait()
    run(2)
""")
    subprocess.run([PYTHON, "app.py"], check=True)
    assert numbers() == [1, 2]


def test_the_block_records_child_processes():
    with onnxq.record("out"):
        subprocess.run([PYTHON, "app.py"], check=True)
    assert numbers() == [1, 2]


@pytest.mark.parametrize(
    ("end", "status"),
    [("os._exit(3)", 3), ("1 / 0", 1), ("os.kill(os.getpid(), signal.SIGKILL)", 137)],
)
def test_a_sudden_end_keeps_what_was_recorded(end, status):
    write_app(f"run(1, 2); {end}")
    done = record(PYTHON, "app.py", options=["--json"])
    assert (done.returncode, numbers()) == (status, [1, 2])
    assert json.loads(done.stderr.splitlines()[-1])["models"][0]["runs"] == 2


@pytest.mark.parametrize(
    ("number", "status", "kept"), [(signal.SIGTERM, 143, [1]), (signal.SIGINT, 7, [1, 2])]
)
def test_a_signal_is_passed_on(number, status, kept):
    write_app(WAITS)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        [*RECORD, "--", PYTHON, "app.py"], start_new_session=True, **pipes
    ) as run:
        run.stdout.readline()
        run.send_signal(number)
        assert b"onnxq quantize" in run.communicate()[1]
    assert (run.returncode, numbers()) == (status, kept)


def test_ctrl_c_in_a_terminal_reaches_the_program_once():
    write_app(WAITS)
    keyboard, terminal = pty.openpty()
    login = f"import os, sys; os.login_tty({terminal}); os.execv(sys.argv[1], sys.argv[1:])"
    command = [PYTHON, "-c", login, *RECORD, "--", PYTHON, "app.py"]
    with (
        subprocess.Popen(command, pass_fds=[terminal]) as run,
        os.fdopen(keyboard, "r+b", 0) as user,
    ):
        os.close(terminal)
        assert b"ready" in user.readline()
        user.write(b"\x03")
        assert (run.wait(), numbers()) == (7, [1, 2])


def test_writes_that_fail_do_not_disturb_the_program():
    write_app("""
import resource
run(1)
resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
run(2, 3)
print("done")
""")
    done = record(PYTHON, "app.py")
    assert (done.returncode, done.stdout, numbers()) == (0, b"done\n", [1])
    assert done.stderr.count(b"Some feeds are not recorded") == 1


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        ([PYTHON, "-I", "app.py"], "No Python loaded the recorder"),
        ([PYTHON, "-S", "-c", "pass"], "-I, -E or -S"),
        ([PYTHON, "-c", "pass"], "No Python that loaded the recorder imported onnxruntime"),
        ([PYTHON, "-c", "import onnxruntime"], "no model was seen"),
    ],
)
def test_an_empty_recording_is_explained(program, cause, capfd):
    assert main(["record", "-o", "out", "--", *program]) == 0
    assert cause in capfd.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["-o", "out"], "The program is missing"),
        (["-o", "out", "python", "app.py"], "Put `--` before the program"),
        (["-o", "out", "--", "app.py"], "Put `python` before a script"),
        (["--", PYTHON, "app.py"], "--output is missing"),
        (["-o", "app.py", "--", PYTHON, "app.py"], "not a folder"),
        (["-o", "app.py/out", "--", PYTHON, "app.py"], "Cannot write"),
        (["-o", ".", "--overwrite", "--", PYTHON, "app.py"], "Choose a new folder"),
        (["-o", "out", "--max-samples", "0", "--", PYTHON, "app.py"], "--max-samples"),
    ],
)
def test_bad_input_is_refused_before_the_program_runs(words, message, capfd):
    assert main(["record", *words]) == 2
    assert message in capfd.readouterr().err
    assert sorted(path.name for path in Path().iterdir()) == ["app.py", "model.onnx"]
