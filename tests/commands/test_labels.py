import numpy as np
import pytest

import onnxq
from tests.support import normal, run, text_model

FAST = {"effort": "fast"}


def network(head="y = Identity(z)", result="N,4", given="N,8", width=4):
    return text_model(
        f"""net (float[{given}] x) => (float[{result}] y) {{
            a = MatMul(x, w)
            r = Relu(a)
            z = MatMul(r, v)
            {head}
        }}""",
        w=normal(8, 8, std=0.4),
        v=normal(8, width, seed=1, std=0.4),
    )


@pytest.mark.parametrize(
    ("tokens", "head", "result", "axis"),
    [
        (6, "y = Identity(z)", "N,6,4", 2),
        (4, "y = Identity(z)", "N,4,4", 2),
        (6, "y = Transpose<perm=[0,2,1]>(z)", "N,4,6", 1),
    ],
)
def test_labels_per_token_are_measured_and_learned(tokens, head, result, axis):
    model, x = network(head, result, f"N,{tokens},8"), normal(33, tokens, 8)
    labels = run(model, {"x": x})[0].argmax(axis).astype(np.uint8)
    labels[:, 0] = (labels[:, 0] + 1) % 4
    data = {"x": x, "labels": labels}
    assert onnxq.check(model, model, data).top1 == pytest.approx(100 - 100 / tokens)
    trained = onnxq.finetune(model, data, epochs=1, **FAST)
    assert trained.loss == "cross-entropy" and trained.score.top1 > 60
    padded = labels.astype(int)
    padded[:, 0] = -100
    assert onnxq.check(model, model, {"x": x, "labels": padded}).top1 == 100
    with pytest.raises(onnxq.InputError, match="-100 marks one to ignore"):
        onnxq.check(model, model, {"x": x, "labels": np.maximum(padded, -1)}, max_drop=1)


@pytest.mark.parametrize(
    "labels", [normal(32, 4), np.arange(5), np.arange(32), np.ones((32, 3), int)]
)
def test_labels_that_cannot_be_used_stop_only_what_needs_them(labels):
    data = {"x": normal(32, 8), "labels": labels}
    result = onnxq.quantize(network(), data, **FAST)
    assert result.top1 is None and "Top-1 was not measured" in " ".join(result.notes)
    with pytest.raises(onnxq.InputError, match="label"):
        onnxq.check(network(), result.model, data, max_drop=1)


@pytest.mark.parametrize(("head", "edge"), [("y = Sigmoid(z)", 0.5), ("y = Identity(z)", 0)])
def test_one_column_with_binary_labels_is_two_classes(head, edge):
    model, x = network(head, "N,1", width=1), normal(49, 8)
    labels = (run(model, {"x": x})[0][:, 0] > edge) ^ (np.arange(49) % 7 == 0)
    data = {"x": x, "labels": labels}
    small = onnxq.quantize(model, data, weight_bits=2, force=True, **FAST).model
    before, after = (run(m, {"x": x})[0][:, 0] > edge for m in (model, small))
    found = onnxq.check(model, small, data, max_drop=100)
    assert 0 < before.mean() < 1
    assert (found.float_top1, found.top1, found.agreement) == pytest.approx(
        [100 * np.mean(a == b) for a, b in ((before, labels), (after, labels), (before, after))]
    )
    assert onnxq.check(model, small, {"x": x, "labels": np.arange(49) // 20}).top1 is None


@pytest.mark.parametrize("labelled", [False, True])
def test_a_squeezed_batch_of_one_keeps_its_classes(labelled):
    model, x = network("y = Squeeze(z)", ""), normal(37, 8, seed=5)
    data = {"x": x, "labels": run(model, {"x": x})[0].argmax(1)} if labelled else {"x": x}
    found = onnxq.check(model, model, {name: values[:33] for name, values in data.items()})
    assert (found.samples, found.agreement, found.top1) == (33, 100, 100 if labelled else None)
    trained = onnxq.finetune(model, data, epochs=1, batch_size=8, **FAST)
    assert (trained.training_samples, trained.loss) == (
        33,
        "cross-entropy" if labelled else "kl+mse",
    )
    assert trained.score.top1 == 100 if labelled else trained.sqnr_db > 20


def test_an_output_as_wide_as_the_batch_holds_no_classes():
    model, data = network("t = Transpose(z)\n y = MatMul(z, t)", "N,N"), normal(37, 8, seed=5)
    trained = onnxq.finetune(model, data, epochs=1, batch_size=8, **FAST)
    assert trained.loss == "mse" and trained.sqnr_db > 20
    with pytest.raises(onnxq.InputError, match="axis of classes"):
        onnxq.finetune(model, data, loss="kl", **FAST)
