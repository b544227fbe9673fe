import json
import sys

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax

import onnxq
from onnxq.report.document import Table
from onnxq.testing import assert_accuracy
from onnxq.verify.tokens import score_tokens
from tests import decoders
from tests.decoders import DECODERS, HEADS, first_feed, token_logs, token_rows
from tests.support import normal, run

IDS = token_rows(3, 20, seed=2)


def noisy(model, size=0.05):
    other = onnx.ModelProto.FromString(model.SerializeToString())
    for tensor in (t for t in other.graph.initializer if t.name[:2] in ("up", "ke", "qk")):
        values = onnx.numpy_helper.to_array(tensor)
        tensor.raw_data = (values * (1 + normal(*values.shape, std=size))).tobytes()
    return other


def rows_of(result):
    tables = (block for block in result.document().text_blocks() if isinstance(block, Table))
    return [row for table in tables for row in table.rows]


@given(st.integers(1, 5), st.integers(2, 60_000), st.floats(-120, 120), st.booleans())
def test_token_scores_match_float64(tokens, vocabulary, offset, masked):
    expected = normal(tokens, vocabulary, std=3) + np.float32(offset)
    got = expected + normal(tokens, vocabulary, seed=1, std=0.1)
    expected[:, 0] = got[:, 0] = -np.inf if masked else offset
    p, q = (log_softmax(values.astype(np.float64), -1)[:, masked:] for values in (expected, got))
    found = score_tokens(expected, got, np.full(tokens, vocabulary - 1))
    np.testing.assert_allclose(found.divergence, (np.exp(p) * (p - q)).sum(1), atol=2e-6)
    np.testing.assert_allclose(found.losses, [-p[:, -1], -q[:, -1]], atol=1e-4)
    np.testing.assert_array_equal(found.tops, [expected.argmax(1), got.argmax(1)])


@pytest.mark.parametrize("make", DECODERS)
def test_the_figures_are_those_of_plain_onnxruntime(make):
    model, heads = make(), 2 if make is decoders.genai_decoder else HEADS
    found = onnxq.check(model, other := noisy(model), IDS).to_json()
    p, q = (token_logs(one, IDS, heads) for one in (model, other))
    losses = (-np.take_along_axis(logs[:, :-1], IDS[:, 1:, None], -1).mean() for logs in (p, q))
    assert found["kl"] == pytest.approx((np.exp(p) * (p - q)).sum(-1).mean(), rel=0.01)
    assert found["agreement"] == round(100 * np.mean(p.argmax(-1) == q.argmax(-1)), 2)
    perplexities = [found["float_perplexity"], found["perplexity"]]
    assert perplexities == pytest.approx(np.exp(list(losses)), rel=1e-4)
    assert list(found["outputs"]) == ["logits"]
    assert found["prompt_tokens_per_second"] > 0
    cached = make is not decoders.cacheless_model
    assert ("decode_speedup" in found) == ("cache_sqnr_db" in found) == cached


def test_a_wrong_cache_shows_in_the_logits():
    model, other = decoders.torch_decoder(1), decoders.torch_decoder(1)
    (maker,) = (node for node in other.graph.node if node.output[0] == "present.0.value")
    (reader,) = (node for node in other.graph.node if "present.0.value" in node.input)
    maker.output[0] = reader.input[0] = "right"
    other.graph.node.append(onnx.helper.make_node("Neg", ["right"], ["present.0.value"]))
    np.testing.assert_array_equal(run(model, first_feed(IDS))[0], run(other, first_feed(IDS))[0])
    assert onnxq.check(model, other, IDS).kl > 0.01


def test_a_decoder_that_takes_one_token_at_a_time_is_stepped():
    model = decoders.merged_decoder()
    (cached,) = (a.g for a in model.graph.node[0].attribute if a.name == "then_branch")
    cached.node[0].input[1] = "single"
    cached.node.insert(0, onnx.helper.make_node("Reshape", ["input_ids", "lone"], ["single"]))
    cached.initializer.append(onnx.numpy_helper.from_array(np.int64([0, 1]), "lone"))
    found = onnxq.check(model, noisy(model), IDS)
    whole = onnxq.check(decoders.merged_decoder(), noisy(decoders.merged_decoder()), IDS)
    assert found.kl == pytest.approx(whole.kl, rel=0.01)
    assert found.perplexity == pytest.approx(whole.perplexity, rel=1e-4)


def test_padding_is_left_out():
    model = decoders.torch_decoder(1)
    mask = np.tile(np.arange(20) < 12, (3, 1)).astype(np.int64)
    padded = onnxq.check(model, noisy(model), {"input_ids": IDS, "attention_mask": mask})
    short = onnxq.check(model, noisy(model), IDS[:, :12])
    assert (padded.kl, padded.perplexity) == pytest.approx((short.kl, short.perplexity), rel=0.01)


def test_recorded_steps_have_a_kl_and_no_perplexity():
    model = decoders.torch_decoder()
    found = onnxq.check(model, noisy(model), [first_feed(IDS)])
    assert found.kl == pytest.approx(onnxq.check(model, noisy(model), IDS).kl, rel=0.01)
    assert found.perplexity is None


def test_limits_take_the_kl_and_the_perplexity():
    model = decoders.torch_decoder(1)
    other = noisy(model, 1)
    found = onnxq.check(model, other, IDS)
    assert assert_accuracy(model, other, IDS, max_kl=1.01 * found.kl).has_limits
    with pytest.raises(AssertionError, match=r"KL per token is .* over the limit"):
        assert_accuracy(model, other, IDS, max_kl=0.99 * found.kl)
    text = IDS[:, :1]
    for _ in range(15):
        text = np.hstack([text, token_logs(model, text)[:, -1:].argmax(-1)])
    assert "Perplexity rose by" in onnxq.check(model, other, text, max_drop=0).failures[0]
    assert "own tokenizer" in found.notes[0]
    with pytest.raises(onnxq.InputError, match="Perplexity cannot judge"):
        onnxq.check(model, other, IDS, max_drop=100)


def test_files_get_their_memory_and_a_baseline_keeps_every_figure(tmp_path):
    model, baseline = decoders.genai_decoder(), tmp_path / "baseline.json"
    onnx.save(model, first := tmp_path / "float.onnx")
    onnx.save(noisy(model), second := tmp_path / "other.onnx")
    found = onnxq.check(first, second, IDS, baseline=baseline, update_baseline=True)
    kept = json.loads(baseline.read_text())["figures"]
    assert {"kl", "perplexity", "cache_sqnr_db", "prompt_speedup", "decode_speedup"} <= set(kept)
    if sys.platform == "linux":
        assert 20 < kept["resident_megabytes"] < 500
    titles = [row[0] for row in rows_of(found)]
    assert {"KL per token", "Perplexity", "Decoding, one thread"} <= set(titles)
    assert not any("present" in title for title in titles)
    worse = onnxq.check(model, noisy(model, 0.06), IDS, baseline=baseline)
    assert any(failure.startswith("KL per token is") for failure in worse.failures)


def test_a_baseline_with_a_figure_for_each_cache_still_holds(tmp_path):
    model, baseline = decoders.torch_decoder(), tmp_path / "baseline.json"
    data = [first_feed(IDS)]
    onnxq.check(model, noisy(model), data, baseline=baseline, update_baseline=True)
    record = json.loads(baseline.read_text())
    figures = {name: record["figures"][name] for name in ("bytes", "agreement", "sqnr_db")}
    figures["sqnr_db"] |= {value.name: 30.0 for value in model.graph.output[1:]}
    baseline.write_text(json.dumps({"version": 2, "data": record["data"], "figures": figures}))
    assert onnxq.check(model, noisy(model), data, baseline=baseline).passed
    assert not onnxq.check(model, noisy(model, 0.2), data, baseline=baseline).passed


def test_many_layers_with_one_reason_are_one_line():
    model = decoders.torch_decoder()
    reasons = [row for row in rows_of(onnxq.check(model, model, IDS, layers=True)) if len(row) == 2]
    assert len(reasons) == 1
    assert reasons[0][0].endswith("and 14 more")
