import html
import re
import shlex
from pathlib import Path

import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onnxq
from onnxq.cli import main, parse
from onnxq.options.commands import CheckOptions, QuantizeOptions
from onnxq.report.charts import Point, curve_chart, decade_chart, layer_chart
from onnxq.report.comparison import Checked
from onnxq.report.html import command_line, write_page
from onnxq.verify.fidelity import OutputScore
from onnxq.verify.figures import Measurement
from onnxq.verify.layers import LayerError
from onnxq.verify.metrics import Sqnr
from tests.report.browser import ask
from tests.train.tasks import classifier, labelled
from tests.verify.models import LAYERS, network, samples, write_files

MARKUP = "</title></svg><img src=x><script>alert(1)</script> {{ 7 * 7 }} \"q\" &amp; 'ü'"


@pytest.fixture
def files(tmp_path, monkeypatch):
    write_files(tmp_path)
    monkeypatch.chdir(tmp_path)


def texts(tag, page="page.html"):
    found = re.findall(f"<{tag}(?: [^>]*)?>(.*?)</{tag}>", Path(page).read_text("utf-8"), re.DOTALL)
    return [html.unescape(re.sub("<[^>]*>", "", part)).strip() for part in found]


def section(title):
    page = Path("page.html").read_text("utf-8")
    return re.search(f"<h2>{title}</h2>(.*?)</section>", page, re.DOTALL)[1]


def test_quantize_tells_what_stayed_float_and_how_to_make_the_same_file(files):
    Path("float.onnx").rename("it's a $model.onnx")
    Path("q.toml").write_text('effort = "fast"\nkeep-float = ["proj*", "head"]')
    options = ["--data", "eval.npz", "-o", "out file.onnx", "--config", "q.toml"]
    assert main(["quantize", "it's a $model.onnx", *options, "--report", "page.html"]) == 0
    assert texts("header")[0].startswith("Measured")
    assert texts("h2") == [
        "Size", "Speed, on one thread", "Top-1", "Error by layer", "Bits by layer",
        "What stayed float", "All figures", "Layers", "To reproduce",
    ]  # fmt: skip
    assert re.search("project.*keep-float", texts("section")[2])

    first, words = Path("out file.onnx").read_bytes(), shlex.split(texts("pre")[0])
    for name in ("out file.onnx", "q.toml"):
        Path(name).unlink()
    assert main(words[1:]) == 0
    assert Path("out file.onnx").read_bytes() == first


def test_options_given_in_python_are_spelled_as_the_command_reads_them():
    given = {
        "data": Path("-a b"), "output": "it's.onnx", "mean": (-1, 0.5, 2), "resize": (8, 16),
        "keep_float": ["a*", "-b"], "input_shape": {"x": (1, 3)}, "bitops": "4x4",
        "bit_choices": [4, 8], "force": True, "bgr": False, "min_sqnr": -3.5,
    }  # fmt: skip
    words, _ = command_line(QuantizeOptions.checked(given), [Path("-m.onnx")])
    assert vars(parse(shlex.split(" ".join(words))[1:])) == {
        "command": "quantize", "models": ["./-m.onnx"], "json": False,
        "data": "-a b", "output": "it's.onnx", "mean": "-1,0.5,2", "resize": "8x16",
        "keep_float": ["a*", "-b"], "input_shape": ["x=1x3"], "bitops": "4x4",
        "bit_choices": "4,8", "force": True, "min_sqnr": "-3.5",
    }  # fmt: skip


def test_a_missed_limit_writes_the_page_and_no_model(files):
    with pytest.raises(onnxq.AccuracyError):
        onnxq.quantize(
            network(), samples(16), "out.onnx", weight_bits=2, min_sqnr=60, report="page.html"
        )
    assert not Path("out.onnx").exists()
    assert re.match("Failed.*limit of 60 dB.*No model was written", texts("header")[0], re.DOTALL)
    assert texts("pre")[0].startswith("onnxq quantize MODEL --data DATA --output out.onnx")


@pytest.mark.parametrize(
    ("command", "options"),
    [("quantize", {}), ("search", {"epochs": 1, "lr": 0.01})],
)
def test_a_budget_adds_its_curve(files, command, options):
    result = getattr(onnxq, command)(
        "float.onnx", samples(16), average_bits=4, effort="fast", report="page.html", **options
    )
    assert "Size against error" in texts("h2")
    assert section("Size against error").count("<circle") == len(result.curve) > 3
    assert section("Size against error").count('<circle class="alert"') == 1


def test_a_trained_model_shows_its_training(files):
    options = {"epochs": 11, "effort": "fast", "report": "page.html"}
    result = onnxq.finetune(classifier(), labelled(64), new_task=True, **options)
    training, page = section("Training"), Path("page.html").read_text("utf-8")
    assert f"{result.steps} steps on 56 samples, at --lr {result.lr:.2g}" in training
    assert all(f">{score.loss:.4g}<" in training for score in (result.first_score, result.score))
    assert training.count('<circle class="muted"') == 11
    assert re.findall(r"After epoch (\d+)", training) == ["2", "4", "6", "8", "10", "11"]
    assert f"{result.score.loss:.4g}" in re.search('<circle class="alert".*', training)[0]
    assert "Trained on 56 samples" in page and "Distance from float by layer" in texts("h2")
    assert not re.search('Calibrated|Error by layer|Most error|class="marked"', page)


def test_a_model_that_was_only_fitted_shows_no_training(files):
    onnxq.finetune(
        classifier(), labelled(16), new_task=True, epochs=0, effort="fast", report="page.html"
    )
    assert "Error by layer" in texts("h2") and "Training" not in texts("h2")


def test_a_search_shows_its_widths_and_names_layers_as_text(files):
    model = classifier()
    model.graph.node[0].name = MARKUP
    result = onnxq.search(
        model, labelled(64), new_task=True, average_bits=4, effort="fast", report="page.html"
    )
    widths = section("Searched widths")
    assert "<script>" not in widths and MARKUP in html.unescape(widths)
    assert all(f">{w['weight_bits']:.2f}<" in widths for w in result.fractional_widths.values())
    assert result.loss_epochs[-1] == result.score_epochs[-1] == pytest.approx(3)


def test_the_ranking_gives_each_layer_its_number_in_the_chart(files):
    onnxq.sensitivity("float.onnx", samples(4), report="page.html")
    rows = re.findall(r"<tr[^>]*>" + r"<td[^>]*>(\w+)</td>" * 3, section("Ranking"))
    drawn = re.findall(r"<rect.*<title>(\w+)", section("Sensitivity by layer"))
    assert [int(rank) for rank, _, _ in rows] == list(range(1, len(LAYERS) + 1))
    assert all(drawn[int(number) - 1] == name for _, number, name in rows)


def test_check_marks_the_damaged_layer(files):
    onnxq.check("float.onnx", "bad.onnx", "eval.npz", max_drop=1, report="page.html")
    assert texts("h1")[0].startswith("Top-1 fell by")
    marked = re.findall('<rect class="alert".*<title>(\\w+)', Path("page.html").read_text("utf-8"))
    assert marked == ["project"]


def test_sensitivity_names_its_first_layer_as_text(files):
    model = network()
    for node in (node for node in model.graph.node if node.name):
        node.name += MARKUP + "\x1b[2J"
    onnx.save(model, "float.onnx")
    options = {"threshold": "50%", "high": 8, "low": 4, "report": "page.html"}
    first = onnxq.sensitivity("float.onnx", samples(4), **options).layers[0].name
    assert texts("h1") == [f"The most sensitive layer is {first}".replace("\x1b", "\\x1b")]
    assert len(texts("rect")) == 2 * len(LAYERS)
    assert "--threshold 50% --high 8 --low 4" in texts("pre")[0]


@pytest.mark.parametrize("command", ["quantize -o out.onnx", "finetune -o out.onnx", "sensitivity"])
@pytest.mark.parametrize("page", ["float.onnx", "nowhere/page.html"])
def test_the_path_is_checked_before_any_work(files, capsys, command, page):
    assert main([*command.split(), "float.onnx", "--data", "eval.npz", "--report", page]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert page in line


@given(st.lists(st.none() | st.just(0.0) | st.floats(1e-30, 1e30), min_size=1, max_size=20))
def test_every_mark_lies_in_its_chart(values):
    points = [Point(value, "", x=index // 2) for index, value in enumerate(values)]
    charts = layer_chart("", points), decade_chart("", points, ()), curve_chart("", "", points, ())
    for chart in charts:
        places = [place for mark in [*chart.columns, *chart.dots] for place in (mark.x, mark.y)]
        places += [place for place, _ in [*chart.x_ticks, *chart.y_ticks]]
        assert all(-1e-6 <= place <= 100 + 1e-6 for place in places)
        assert 1 <= len(chart.y_ticks) <= 7


def test_marks_stand_at_their_ticks():
    for chart in (
        layer_chart("", [Point(1, ""), Point(4, "")]),
        decade_chart("", [Point(1, "")], ()),
    ):
        assert (chart.columns[0].y, "1") in chart.y_ticks


def test_three_hundred_layers_in_a_browser(tmp_path):
    names = [MARKUP, *(f"/{'encoder/' * 12}layer.{n}/MatMul" for n in range(299))]
    layers = [
        LayerError(name, "MatMul", 4096, True, 2 + n % 7, 8, n > 0, 10.0 if n == 0 else 35.0, 9.0)
        for n, name in enumerate(names)
    ]
    found = Checked(
        8, (OutputScore(MARKUP, 9.0, None),), (Measurement(Sqnr.figure, 9.0, output=MARKUP),),
        bytes=10, float_bytes=40, seconds=1, float_seconds=2,
        integer_kernels=300, float_kernels=0, failures=(MARKUP,), layers=layers,
    )  # fmt: skip
    options = CheckOptions.checked({"data": MARKUP})
    write_page(tmp_path / "page.html", found.document(), options, [None, Path("m.onnx")])
    question = """page => {
      const all = selector => [...page.querySelectorAll(selector)], root = page.documentElement;
      const bars = all("svg:first-of-type rect").map(bar => bar.getBoundingClientRect());
      const folded = root.scrollHeight;
      all("details").forEach(details => details.open = true);
      return {
        foreign: all("script, img, link, [src], [href]").length,
        verdict: [page.querySelector("h1").textContent, page.querySelector("header").offsetTop],
        cells: all("details td:nth-child(2)").map(cell => cell.textContent),
        bars: bars.map(bar => [bar.width, bar.height]),
        overflow: root.scrollWidth - root.clientWidth,
        folded,
      };
    }"""
    wide, narrow = ask(tmp_path / "page.html", question, widths=(1100, 380))
    for seen in (wide, narrow):
        assert (seen["foreign"], seen["overflow"], seen["cells"]) == (0, 0, names)
        assert seen["verdict"][0] == MARKUP
        assert seen["verdict"][1] < 50
    assert wide["folded"] < 2000
    assert len(wide["bars"]) == 600
    assert min(width for width, _ in wide["bars"]) > 2
    assert wide["bars"][0][1] / wide["bars"][1][1] == pytest.approx(10 ** (25 / 20), rel=0.02)
