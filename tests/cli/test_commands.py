import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from onnxq.calibrate import open_samples
from onnxq.cli import main
from onnxq.options.commands import QuantizeOptions
from tests.written import DIGITS, digits

QUANTIZE = ["quantize", "model.onnx", "--data", "calib.npz", "-o", "out.onnx", "--effort", "fast"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(DIGITS, "model.onnx")
    np.savez("calib.npz", **digits())
    return tmp_path


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_json_is_one_object_on_stdout_with_progress_on_stderr(capsys):
    assert main([*QUANTIZE, "--json"]) == 0
    printed = capsys.readouterr()
    figures = json.loads(printed.out)
    assert figures["megabytes"] == Path("out.onnx").stat().st_size / 1e6
    assert figures.keys() >= {
        "sqnr_db",
        "kl",
        "agreement",
        "speedup",
        "integer_kernels",
        "float_kernels",
    }
    assert "Fitting layers" in printed.err


def test_the_demo_checks_its_model_on_labelled_digits(capsys):
    assert main(["demo", "--json"]) == 0
    figures = json.loads(capsys.readouterr().out)
    assert figures["top1"] >= figures["float_top1"] - 0.5 > 95
    assert figures["float_kernels"] == 0


def test_a_missed_limit_exits_with_one_and_writes_nothing(capsys):
    before = files()
    assert main([*QUANTIZE, "--weight-bits", "2", "--min-sqnr", "50"]) == 1
    assert "under the limit of 50 dB" in capsys.readouterr().err
    assert files() == before


IMAGE = digits()["image"]


@pytest.mark.parametrize(
    ("data", "changes", "message"),
    [
        (None, {"model.onnx": "absent.onnx"}, "absent.onnx"),
        (None, {"model.onnx": "calib.npz"}, "not an ONNX model"),
        (None, {"calib.npz": "absent.npz"}, "absent.npz"),
        (None, {"out.onnx": "absent/out.onnx"}, "Cannot write"),
        (None, {"out.onnx": "."}, "not a regular file"),
        (None, {"out.onnx": "./model.onnx"}, "is an input"),
        (None, {"out.onnx": "calib.npz"}, "is an input"),
        (None, {"-o": "--save-plan", "out.onnx": "plan.json"}, "--output is missing"),
        (None, {"fast": "quick"}, "--effort cannot be 'quick'"),
        (None, {"--effort": "--efort"}, "Did you mean '--effort'"),
        (None, {"--effort": "--weight-bits", "fast": "9"}, "--weight-bits cannot be"),
        (None, {"out.onnx": "new/"}, "names a folder"),
        (None, {"--data": "--force"}, "Did you mean `--data calib.npz`"),
        (None, {"--effort": "--pixel-scale", "fast": "1/255"}, "Nothing would use --pixel-scale,"),
        (None, {"--effort": "--mean", "fast": "-1,-1,-1"}, "Nothing would use --mean,"),
        ({"pixels": IMAGE, "other": IMAGE}, {}, "'image'"),
        ({"image": IMAGE[..., :20]}, {}, "shape"),
        ({"image": IMAGE.astype(str)}, {}, "float32"),
        ({"image": IMAGE * np.nan}, {}, "NaN"),
        ({"image": IMAGE * 0}, {}, "constant"),
    ],
)
def test_bad_input_gets_one_message_and_changes_no_file(capsys, data, changes, message):
    if data:
        np.savez("calib.npz", **data)
    before = files()
    assert main([changes.get(word, word) for word in QUANTIZE]) == 2
    printed = capsys.readouterr()
    (line,) = [line for line in printed.err.splitlines() if line.startswith("onnxq: ")]
    assert message in line
    assert not printed.out
    assert files() == before


def test_image_options_need_images_among_the_commands_data(capsys):
    Path("images").mkdir()
    for index, pixels in enumerate(IMAGE[:4]):
        Image.fromarray(pixels[0].astype(np.uint8)).save(f"images/{index}.png")
    Path("q.toml").write_text("pixel-scale = 1")
    on_images = [word.replace("calib.npz", "images") for word in QUANTIZE]
    assert main([*on_images, "--config", "q.toml"]) == 0
    check = ["check", "model.onnx", "out.onnx", "--data", "calib.npz"]
    assert main(check) == 0  # the model's own record is no error
    assert main([*check, "--config", "q.toml"]) == 2
    assert "move it under a line [COMMAND]" in capsys.readouterr().err
    options = QuantizeOptions.checked(
        {"data": "calib.npz", "eval": "images", "max_drop": 1, "pixel_scale": 1}
    )
    assert len(open_samples(options.data, options, [onnx.load(DIGITS)])) == len(IMAGE)


def test_image_options_without_data_are_pointed_out(capsys):
    assert main([*QUANTIZE, "--all-integer"]) == 0
    assert main(["export", "out.onnx", "-o", "firmware", "--no-bgr"]) == 0
    assert "Without --data" not in capsys.readouterr().err
    assert main(["export", "out.onnx", "-o", "firmware", "--mean", "0", "--bgr"]) == 0
    assert "Without --data, nothing used --mean, --bgr." in capsys.readouterr().err


def test_letters_that_the_output_cannot_encode_are_spelled_out():
    command = [sys.executable, "-m", "onnxq", "quantize", "--help"]
    done = subprocess.run(
        command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"}
    )
    assert done.returncode == 0 and rb"M \xd7 2^-n" in b" ".join(done.stdout.split())


def test_json_into_a_closed_pipe_is_no_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as pipe:
        command = [sys.executable, "-m", "onnxq", "targets", "--json"]
        assert b"Error" not in subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE).stderr


@pytest.mark.parametrize(
    "command",
    [
        [*QUANTIZE, "--report", "loop/page.html"],
        ["export", "model.onnx", "-o", "loop/firmware"],
        ["export", "model.onnx", "-o", "firmware", "--data", "loop"],
    ],
)
def test_a_loop_of_links_is_bad_input(command):
    Path("loop").symlink_to("loop")
    assert main(command) == 2


def test_a_replaced_file_keeps_its_permissions():
    Path("out.onnx").touch(0o600)
    assert main(QUANTIZE) == 0
    assert Path("out.onnx").stat().st_mode & 0o777 == 0o600


def test_check_refuses_swapped_models(capsys):
    assert main(QUANTIZE) == 0
    assert main(["check", "out.onnx", "model.onnx", "--data", "calib.npz"]) == 2
    assert "Give the float model first" in capsys.readouterr().err


def test_names_from_a_model_stay_text(capsys):
    model = onnx.load(DIGITS)
    model.graph.node[0].name = "[bold red]\x1b[2J:smile:[/x]"
    onnx.save(model, "model.onnx")
    assert main(["inspect", "model.onnx"]) == 0
    assert r"[bold red]\x1b[2J:smile:[/x]" in capsys.readouterr().out


def test_a_full_disk_leaves_the_earlier_output_whole(capsys, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    Path("out.onnx").write_bytes(b"earlier")
    before = files()
    monkeypatch.setattr(os, "fsync", full)
    assert main([*QUANTIZE, "--overwrite"]) == 2
    assert "No space left" in capsys.readouterr().err
    assert files() == before


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interruption_leaves_the_earlier_output_and_no_draft(folder, stop):
    Path("out.onnx").write_bytes(b"earlier")
    before = sorted(folder.rglob("*"))
    with subprocess.Popen(
        [sys.executable, "-m", "onnxq", *QUANTIZE, "--overwrite"],
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"TMPDIR": str(folder)},
        preexec_fn=lambda: signal.signal(stop, signal.SIG_DFL),
    ) as process:
        next(line for line in process.stderr if line.startswith("Comparing"))
        process.send_signal(stop)
        rest = process.stderr.read()
    assert (process.returncode, "Traceback" in rest) == (130, False)
    assert Path("out.onnx").read_bytes() == b"earlier"
    assert sorted(folder.rglob("*")) == before


@pytest.mark.parametrize(("limit", "status"), [("20", 0), ("500", 1)])
def test_a_reader_that_has_gone_leaves_the_verdict(limit, status):
    reader, writer = os.pipe()
    os.close(reader)
    check = ["check", "model.onnx", "model.onnx", "--data", "calib.npz", "--min-sqnr", limit]
    done = subprocess.run([sys.executable, "-m", "onnxq", *check], stdout=writer, stderr=writer)
    os.close(writer)
    assert done.returncode == status


def test_a_full_standard_output_is_one_message():
    with Path("/dev/full").open("w") as full:
        command = [sys.executable, "-m", "onnxq", "targets"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)


def test_help_imports_no_numerical_library():
    command = [sys.executable, "-X", "importtime", "-m", "onnxq", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "quantize" in done.stdout
    assert "numpy" not in done.stderr


def test_inspect_does_not_import_the_optimizers():
    command = [sys.executable, "-X", "importtime", "-m", "onnxq", "inspect", DIGITS]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "onnxruntime" in done.stderr
    assert "scipy.optimize" not in done.stderr


def test_damaged_models_give_a_result_or_a_message(capsys):
    rng, whole = np.random.default_rng(0), DIGITS.read_bytes()
    np.savez("calib.npz", **digits(count=4))
    statuses = set()
    for trial in range(24):
        at = rng.integers(2000 if trial % 2 else len(whole))
        Path("model.onnx").write_bytes(whole[:at] + (rng.bytes(2) + whole[at + 2 :]) * (trial > 3))
        statuses.add(status := main(QUANTIZE))
        assert (status != 0) == ("onnxq: " in capsys.readouterr().err)
    assert {0, 2} <= statuses <= {0, 1, 2}
