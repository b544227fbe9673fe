"""The manual's examples run, its links lead somewhere, and it names every option."""

import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import onnxq
from onnxq.cli import main
from onnxq.options.base import flag_name
from onnxq.options.commands import COMMANDS, QuantizeOptions
from onnxq.options.config import resolve
from tests.data.forms import WORDS, tokenizer
from tests.decoders import torch_decoder
from tests.written import DIGITS, DIGITS_CALIB, DIGITS_EVAL, MODELS

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
# Its commands need a device in between. tests/train/integer/ runs that page.
EXAMPLES = [name for name in PAGES if name != "integer-training.md"]
APP = """
import numpy, onnxruntime
session = onnxruntime.InferenceSession("model.onnx")
for image in numpy.load("calib.npz")["image"]:
    session.run(None, {"image": image[None].astype("float32")})
"""


def text_of(name):
    return PAGES[name].read_text(encoding="utf-8")


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def commands(text):
    lines = re.findall(r"^(?:    )?onnxq ([a-z]+\b.*)$", text.replace("\\\n", ""), re.MULTILINE)
    found = [shlex.split(line, comments=True) for line in lines if line.split()[0] in COMMANDS]
    return [words for words in found if not words[-1].endswith(".")]  # those are sentences


@pytest.fixture(scope="module")
def users_files(tmp_path_factory):
    """The files that the examples take a user to have."""
    folder = tmp_path_factory.mktemp("user")
    shutil.copytree(MODELS, folder / "models")
    shutil.copy(DIGITS, folder / "model.onnx")
    for name, source in {"calib": DIGITS_CALIB, "train": DIGITS_CALIB, "eval": DIGITS_EVAL}.items():
        np.savez(folder / name, **{key: array[:64] for key, array in np.load(source).items()})
    onnxq.quantize(DIGITS, folder / "calib.npz", folder / "int8.onnx", effort="fast")
    qdq = onnx.load(folder / "int8.onnx")
    qdq.producer_name = "another tool"
    onnx.save(qdq, folder / "qat.onnx")
    onnx.save(torch_decoder(), folder / "decoder.onnx")
    tokenizer(folder)
    for name in ("calib.txt", "eval.txt"):
        (folder / name).write_text(" ".join(np.random.default_rng(0).choice(WORDS[4:8], 5000)))
    (folder / "app.py").write_text(APP)
    (folder / "digits").mkdir()
    for index, pixels in enumerate(np.load(folder / "calib.npz")["image"]):
        Image.fromarray(pixels[0].astype(np.uint8)).save(folder / "digits" / f"{index}.png")
    return folder


@pytest.mark.parametrize(
    "page", [p for p in EXAMPLES if commands(text_of(p)) or blocks(text_of(p), "python")]
)
def test_examples_run(page, users_files, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(users_files, tmp_path / "work"))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    for block in blocks(text_of(page), "py"):
        if named := re.match(r"# (\w+\.py)\n", block):
            Path(named[1]).write_text(block)
    for words in commands(text_of(page)):
        assert main(words) == 0, (words, capsys.readouterr().err)
    scope = {"onnxq": onnxq}
    for block in blocks(text_of(page), "python"):
        exec(block, scope)
    for test in [value for name, value in scope.items() if name.startswith("test_")]:
        test()


def test_the_config_example_is_valid(tmp_path):
    (example,) = blocks(text_of("commands.md"), "toml")
    (config := tmp_path / "onnxq.toml").write_text(example)
    assert resolve(QuantizeOptions, {"config": config}).average_bits == 6


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_a_page_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text_of(page)):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings}


def test_every_option_is_in_the_manual():
    manual = " ".join(map(text_of, PAGES)).replace("-o ", "--output ")
    fields = {
        n for c in COMMANDS.values() for n, f in c.options.model_fields.items() if f.description
    }
    assert not [name for name in fields if flag_name(name).rstrip("-") not in manual]


def test_the_architecture_page_shows_the_real_pipeline():
    (shown,) = blocks(text_of("architecture.md"), "py")
    assert shown in (ROOT / "onnxq" / "pipeline.py").read_text(encoding="utf-8")
