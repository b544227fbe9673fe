"""Samples that the model cannot have been trained on are refused, and unusual ones are not."""

import numpy as np
import onnx
import pytest
from scipy.ndimage import gaussian_filter

import onnxq
from onnxq.cli import main
from tests.support import normal, run, text_model

MEAN = np.float32([0.485, 0.456, 0.406]).reshape(3, 1, 1)
STD = np.float32([0.229, 0.224, 0.225]).reshape(3, 1, 1)
FORMS = {
    "0..255": lambda pixels: pixels,
    "0..1": lambda pixels: pixels / 255,
    "-1..1": lambda pixels: pixels / 127.5 - 1,
    "imagenet": lambda pixels: (pixels / 255 - MEAN) / STD,
}
BODY = """r = Relu(n)  d = Conv<strides = [2, 2]>(r, v)  s = Relu(d)  p = GlobalAveragePool(s)
    f = Flatten(p)  logits = Gemm(f, head, offset) }"""
START = "g (float[N, 3, 24, 24] x) => (float[N, 6] logits) {"


def scenes(count=32, seed=0):
    """Blobs of several sizes, from 0 to 255."""
    layers = [
        gaussian_filter(normal(count, channels, 24, 24, seed=seed + size), (0, 0, size, size))
        * (size if channels == 1 else size / 3)
        for size in (1, 2, 4)
        for channels in (1, 3)
    ]
    return np.clip(115 + 64 * sum(layers) / sum(layers).std(), 0, 255).astype(np.float32)


def values_of(model, name, x):
    probe = onnx.ModelProto.FromString(model.SerializeToString())
    probe.graph.output.insert(0, onnx.helper.make_empty_tensor_value_info(name))
    return run(probe, {"x": x})[0]


def classifier(form, folded=False, trained=True, pixels=None):
    """Its filters resemble one another, and its statistics and its head come from `scenes`."""
    x = FORMS[form](scenes(256, seed=10) if pixels is None else pixels)
    mixing = np.linspace(0, 1, 32).reshape(-1, 1, 1, 1)
    w = normal(32, 3, 3, 3)
    v = normal(24, 32, 3, 3, std=0.05)
    if trained:  # from blurs to edges
        w = (w - w.mean((2, 3), keepdims=True)) * 0.3 + mixing**3 * normal(32, 3, 1, 1)
        v = v + (normal(24, 2) @ normal(2, 288, std=0.05)).reshape(v.shape)
    c = run(
        text_model("g (float[N, 3, 24, 24] x) => (float[N, 32, 22, 22] c) {c = Conv(x, w)}", w=w),
        {"x": x},
    )[0]
    mean, var = c.mean((0, 2, 3)), c.var((0, 2, 3))
    if not trained:
        mean, var = normal(32, std=0.1), np.exp(normal(32, seed=1, std=0.3))
    if folded:
        first = "n = Conv(x, w, b)"
        constants = {"w": w / np.sqrt(var).reshape(-1, 1, 1, 1), "b": -mean / np.sqrt(var)}
    else:
        first = "c = Conv(x, w)  n = BatchNormalization(c, one, zero, mean, var)"
        constants = {"w": w, "one": np.ones(32), "zero": np.zeros(32), "mean": mean, "var": var}

    def model(head, offset):
        return text_model(f"{START} {first} {BODY}", v=v, head=head, offset=offset, **constants)

    head = normal(24, 6)
    if not trained:
        return model(head, np.zeros(6))
    features = values_of(model(head, np.zeros(6)), "f", x)
    head *= 3 / (features @ head).std(0)
    return model(head, -features.mean(0) @ head)


def convert(model, x, **options):
    return onnxq.quantize(model, x, effort="fast", min_sqnr=-200, **options)


@pytest.mark.parametrize(
    ("taken", "given", "option"),
    [
        ("imagenet", "0..255", "--preprocess imagenet"),
        ("imagenet", "0..1", "--preprocess imagenet"),
        ("0..1", "0..255", "--pixel-scale 1/255 with"),
        ("-1..1", "0..255", "--mean 0.5 --std 0.5"),
        ("0..255", "0..1", "--pixel-scale 1 with"),
        ("0..255", "imagenet", "--pixel-scale 1 with"),
    ],
)
def test_the_option_that_fits_batch_norm_is_named(taken, given, option):
    with pytest.raises(onnxq.InputError, match=f"BatchNorm.*{option}.*--force"):
        convert(classifier(taken), FORMS[given](scenes()))


@pytest.mark.parametrize("folded", [False, True])
@pytest.mark.parametrize("form", ["0..255", "imagenet"])
def test_noise_is_refused(form, folded):
    with pytest.raises(onnxq.InputError, match="noise"):
        convert(classifier(form, folded), normal(32, 3, 24, 24))


def test_a_folded_classifier_that_gives_one_class_is_refused_unless_the_labels_agree():
    model, x = classifier("0..255", folded=True), scenes() / 255
    with pytest.raises(onnxq.InputError, match=r"nearly every sample one class.*--pixel-scale 1 "):
        convert(model, x)
    convert(model, (x, np.zeros(32, int)))


@pytest.mark.parametrize("folded", [False, True])
def test_a_model_that_was_trained_on_noise_takes_it_and_may_give_it_one_class(folded):
    model = classifier("0..255", folded, pixels=normal(256, 3, 24, 24))
    (offset,) = (tensor for tensor in model.graph.initializer if tensor.name == "offset")
    negative = onnx.numpy_helper.to_array(offset) + np.float32([20, 0, 0, 0, 0, 0])
    offset.CopyFrom(onnx.numpy_helper.from_array(negative, "offset"))
    x = normal(32, 3, 24, 24, seed=1)
    assert not run(model, {"x": x})[0].argmax(1).any()
    assert convert(model, x).passed


def stripes():
    page = np.full((32, 3, 24, 24), 255, np.float32)
    page[:, :, 4::5] = 255 * (normal(32, 1, 4, 24) > 0)
    return page


@pytest.mark.parametrize("folded", [False, True])
@pytest.mark.parametrize("form", ["0..255", "0..1", "imagenet"])
def test_other_domains_pass(form, folded):
    model, x, many = classifier(form, folded), scenes(), scenes(256)
    tops = run(model, {"x": FORMS[form](many)})[0].argmax(1)
    one_class = many[tops == np.bincount(tops).argmax()]
    grey, noisy = x.mean(1, keepdims=True).repeat(3, 1), x + normal(*x.shape, std=40)
    for pixels in (x[:2], x / 10, x / 4 + 150, grey, noisy.clip(0, 255), stripes(), one_class):
        assert convert(model, FORMS[form](pixels)).passed


@pytest.mark.parametrize("folded", [False, True])
def test_an_untrained_model_takes_anything(folded):
    for x in (scenes(), scenes() / 255, normal(32, 3, 24, 24)):
        assert convert(classifier("0..1", folded, trained=False), x).passed


def test_a_table_that_was_not_standardized_is_refused_and_drift_or_an_outlier_is_not():
    w, rows = normal(12, 32) * np.geomspace(0.3, 3, 32), normal(64, 12)
    model = text_model(
        """g (float[N, 12] x) => (float[N, 4] y) {
            h = MatMul(x, w)  n = BatchNormalization(h, one, zero, zero, var)  r = Relu(n)
            y = MatMul(r, v) }""",
        w=w, one=np.ones(32), zero=np.zeros(32), var=(w**2).sum(0), v=normal(32, 4),
    )  # fmt: skip
    with pytest.raises(onnxq.InputError, match="normalization seems to be missing"):
        convert(model, (rows + 3) * np.geomspace(1, 100, 12))
    outlier = np.concatenate([rows[:1] * 1e4, rows[1:]])
    for x in (rows * 3 + 2, rows / 50, outlier):
        assert convert(model, x).passed


@pytest.mark.parametrize(
    "command",
    ["quantize", "finetune --epochs 1", "search --epochs 1 --average-bits 7", "sensitivity"],
)
def test_every_command_exits_with_2_and_writes_only_with_force(command, tmp_path, capsys):
    model, data, out = tmp_path / "m.onnx", tmp_path / "x.npy", tmp_path / "out.onnx"
    onnx.save(classifier("imagenet"), model)
    np.save(data, scenes(16))
    name, *words = command.split()
    out = out.with_suffix(".npz") if name == "sensitivity" else out
    words += ["--save" if name == "sensitivity" else "-o", str(out), "--data", str(data)]
    assert main([name, str(model), *words]) == 2
    assert "--preprocess" in capsys.readouterr().err
    assert not out.exists()
    assert main([name, str(model), *words, "--force"]) == 0
    assert out.exists()
    assert ("--preprocess" in capsys.readouterr().out) == (name != "sensitivity")


def test_data_that_decides_a_check_is_refused_unless_forced_or_that_of_the_baseline(tmp_path):
    model, wrong, baseline = classifier("imagenet"), scenes(16), tmp_path / "baseline.json"
    for deciding in ({"min_sqnr": 20}, {"baseline": baseline, "update_baseline": True}):
        with pytest.raises(onnxq.InputError, match=r"--preprocess.*--force"):
            onnxq.check(model, model, wrong, **deciding)
        assert not baseline.exists()
        assert "--preprocess" in onnxq.check(model, model, wrong, force=True, **deciding).notes[0]
    assert onnxq.check(model, model, wrong).passed
    assert onnxq.check(model, model, wrong, baseline=baseline).passed


def test_the_data_of_max_drop_is_refused_unless_forced():
    model, right = classifier("imagenet"), FORMS["imagenet"](scenes(16))
    options = {"eval": scenes(16, 9), "max_drop": 1, "metric": lambda *_: 1.0, "effort": "fast"}
    with pytest.raises(onnxq.InputError, match=r"--preprocess.*--force"):
        onnxq.quantize(model, right, **options)
    assert "--preprocess" in " ".join(onnxq.quantize(model, right, force=True, **options).notes)


def test_an_input_that_hardly_varies_gets_no_endless_ratio():
    with pytest.raises(onnxq.InputError, match="input is all but constant"):
        convert(classifier("0..255"), scenes() * 1e-9)
