import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onnxq
from onnxq.calibrate import open_samples, read_data
from onnxq.errors import InputError
from onnxq.graph.decoder import Role, decoder_of
from onnxq.graph.interface import input_specs
from onnxq.graph.read import read_model
from onnxq.options.commands import QuantizeOptions
from tests import decoders
from tests.data.forms import WORDS, tokenizer
from tests.decoders import DECODERS, HEADS, first_feed, token_logs, token_rows
from tests.support import normal, text_model


def samples(model, source, **options):
    chosen = QuantizeOptions(data=source, **options)
    return open_samples(source, chosen, [model], runnable=read_model(model))


def ids_of(data):
    return [batch.feed["input_ids"][0].tolist() for batch in data.batches(1)]


def text_file(folder, words):
    (folder / "a.txt").write_text(" ".join(WORDS[word] for word in words))
    return {"source": folder / "a.txt", "tokenizer": tokenizer(folder)}


def roles_of(inputs, outputs):
    model = text_model(f"g ({inputs}) => ({outputs}) {{}}")
    return decoder_of(model, input_specs(model))


@pytest.mark.parametrize("make", DECODERS)
def test_token_ids_alone_become_the_whole_feed(make):
    model, ids = make(), token_rows(3, 7)
    (batch,) = samples(model, ids).batches(3)
    wanted = first_feed(ids, 2 if make is decoders.genai_decoder else HEADS)
    assert batch.feed.keys() == {value.name for value in model.graph.input}
    for name, values in batch.feed.items():
        np.testing.assert_array_equal(values, wanted[name], strict=True)


@given(words=st.lists(st.integers(4, 9), min_size=1, max_size=60), length=st.integers(2, 20))
def test_text_runs_on_from_row_to_row_after_the_start_token(words, length, tmp_path_factory):
    files = text_file(tmp_path_factory.mktemp("text"), words)
    rows = ids_of(samples(decoders.torch_decoder(1), **files, max_tokens=length))
    room = min(length - 1, len(words))
    assert rows == [[1, *words[at : at + room]] for at in range(0, len(words) - room + 1, room)]


def test_a_whole_text_of_ids_is_cut_into_rows(tmp_path):
    np.save(tmp_path / "ids.npy", ids := token_rows(1, 1100)[0])
    model = decoders.torch_decoder(1)
    assert ids_of(samples(model, tmp_path / "ids.npy")) == ids[:1024].reshape(4, 256).tolist()
    assert len(samples(model, tmp_path / "ids.npy", max_tokens=100)) == 11


def test_positions_follow_a_given_mask():
    given = {"input_ids": token_rows(1, 4), "attention_mask": np.int64([[0, 0, 1, 1]])}
    (batch,) = samples(decoders.torch_decoder(1), given).batches(1)
    assert batch.feed["position_ids"].tolist() == [[0, 0, 0, 1]]


def test_whole_feeds_stay_as_they_are():
    model = decoders.torch_decoder()
    feed = first_feed(token_rows(1, 4))
    data = samples(model, [tuple(feed[value.name] for value in model.graph.input)])
    assert data.decoder
    assert not data.token_rows


def test_a_masked_language_model_is_no_decoder():
    ids = token_rows(2, 4)
    assert not samples(decoders.cacheless_model(causal=False), [first_feed(ids)]).decoder


def test_both_branches_of_a_merged_decoder_are_calibrated():
    data = read_data(read_model(decoders.merged_decoder()), QuantizeOptions(data=token_rows(4)))
    assert [batch.feed["use_cache_branch"].item() for batch in data.batches(1)] == [0, 1, 0, 0]


@pytest.mark.parametrize(
    ("past", "present"),
    [
        ("past_key_values.0.decoder.key", "present.0.decoder.key"),
        ("past_key_self_0", "present_key_self_0"),
        ("past_key_values.0.key", "present_key_values.0.key"),
        ("key_cache_in_0", "key_cache_out_0"),
        ("past_0", "351"),
    ],
)
def test_a_cache_finds_its_output(past, present):
    decoder = roles_of(
        f'int32[N, T] ids, int64[T] cache_position, float16[N, 2, P, 8] "{past}"',
        f'float[N, T, V] logits, float16[N, 2, S, 8] "{present}"',
    )
    cache = decoder.left_by({present: np.zeros((1, 2, 3, 8))})
    feed = decoder.completed({"ids": np.int32([[5, 6]])} | cache)
    assert feed["cache_position"].tolist() == [3, 4]
    assert decoder.completed({"ids": feed["ids"]})[past].dtype == np.float16
    assert (decoder.logits, decoder.cache_outputs) == ("logits", (present,))


def test_stacked_keys_and_values_have_the_batch_second():
    decoder = roles_of(
        "int64[N, T] input_ids, float[2, N, 4, P, 8] past_0",
        "float[N, T, V] logits, float[2, N, 4, S, 8] present_0",
    )
    assert decoder.completed({"input_ids": token_rows(3, 5)})["past_0"].shape == (2, 3, 4, 0, 8)


def test_a_speech_decoder_is_known_but_takes_no_text(tmp_path):
    inputs = """int64[N, T] input_ids, float[N, 2, P, 8] "past_key_values.0.decoder.key",
        float[N, 2, E, 8] "past_key_values.0.encoder.key" """
    outputs = 'float[N, T, 9] logits, float[N, 2, S, 8] "present.0.decoder.key"'
    assert roles_of(inputs, outputs).roles["past_key_values.0.encoder.key"] is Role.CACHE
    files = text_file(tmp_path, [4, 5])
    options = QuantizeOptions(data=files["source"], tokenizer=files["tokenizer"])
    with pytest.raises(InputError, match=r"cannot fill the decoder's input .* `onnxq record`"):
        open_samples(files["source"], options, [text_model(f"g ({inputs}) => ({outputs}) {{}}")])


def test_a_streaming_models_state_is_no_decoders_cache():
    inputs, outputs = "float[N, T, 8] x, float[N, P, 8] cache", "float[N, T, 8] y, float[N, P, 8] z"
    assert roles_of(inputs, outputs) is None


def test_tokens_beyond_the_models_table_are_refused_with_a_remedy(tmp_path):
    model = text_model(
        "g (int64[N, T] input_ids) => (float[N, T, 4] y) { y = Gather(table, input_ids) }",
        table=normal(6, 4),
    )
    with pytest.raises(InputError, match=r"gives the token 9, .* only 6 tokens.* --tokenizer"):
        ids_of(samples(model, **text_file(tmp_path, [4, 9])))
    with pytest.raises(InputError, match=r"holds the id 6, .* only 6 rows"):
        samples(model, np.int64([[1, 6]]))


@pytest.mark.parametrize("make", DECODERS)
def test_a_decoder_is_quantized_from_ids_and_keeps_its_ports(make, tmp_path):
    model, output = make(), tmp_path / "q.onnx"
    result = onnxq.quantize(model, token_rows(), output)
    written = onnx.load(output).graph
    assert (written.input, written.output) == (model.graph.input, model.graph.output)
    assert result.passed
    ids, heads = token_rows(seed=1), 2 if make is decoders.genai_decoder else HEADS
    p, q = token_logs(model, ids, heads), token_logs(output, ids, heads)
    assert (np.exp(p) * (p - q)).sum(-1).mean() < 0.02


def with_shifted_positions(shift):
    """As in OPT. Of its table's 300 rows, the first `shift` are for no position."""
    model = decoders.torch_decoder(1)
    (reader,) = (node for node in model.graph.node if "position_ids" in node.input)
    reader.input[1] = "shifted"
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(shift), "shift"))
    model.graph.node.insert(0, onnx.helper.make_node("Add", ["position_ids", "shift"], ["shifted"]))
    return model


def test_rows_end_where_the_positions_do():
    model, ids = with_shifted_positions(230), token_rows(1, 600)
    assert ids_of(samples(model, ids)) == ids[0, :560].reshape(8, 70).tolist()
    for data in (ids, None):
        assert onnxq.quantize(model, data, weight_bits=6).measured("prompt_speedup")


def test_the_head_size_is_found_where_the_cache_is_joined_before_the_attention():
    model = text_model(
        """<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
        g (int64[N, T] input_ids, float[N, 2, past_length, size] past_key)
            => (float[N, T, 48] logits, float[N, 2, S, size] present_key) {
            x = Gather(table, input_ids)
            shape = Shape(past_key)
            other = com.microsoft.RotaryEmbedding<num_heads=8>(x, shape, table, table)
            present_key = Concat<axis=2>(past_key, other)
            keys = Reshape(present_key, shape)
            mixed = com.microsoft.MultiHeadAttention<num_heads=4>(x, keys, keys)
            logits = MatMul(mixed, head)
        }""",
        table=normal(48, 64),
        head=normal(64, 48),
    )
    (cache,) = decoder_of(model, input_specs(model)).caches
    assert cache.empty(3).shape == (3, 2, 0, 16)
