"""Small decoders in each kind of export, and plain onnxruntime as their reference."""

import numpy as np
from scipy.special import log_softmax

from tests.support import normal, run, text_model

VOCABULARY, WIDTH, HEADS, HEAD = 48, 64, 4, 16
_SHAPES = {"heads": np.int64([0, 0, HEADS, HEAD]), "flat": np.int64([0, 0, WIDTH])}
_NUMBERS = {"zero": np.int64(0), "one": np.int64(1), "axis1": np.int64([1]), "hide": -1e4}


def _weights(layers, **shapes):
    shapes |= {"out": (WIDTH, WIDTH), "up": (WIDTH, 2 * WIDTH), "down": (2 * WIDTH, WIDTH)}
    return {
        f"{name}{layer}": normal(*shape, seed=8 * layer + index, std=shape[0] ** -0.5)
        for layer in range(layers)
        for index, (name, shape) in enumerate(shapes.items())
    } | {"table": normal(VOCABULARY, WIDTH, std=0.3), "gain": 1 + normal(WIDTH, std=0.1)}


def _caches(layers, name, shape):
    parts = [(layer, part) for layer in range(layers) for part in ("key", "value")]
    return "".join(f', float[{shape}] "{name.format(*pair)}"' for pair in parts)


def _plain_body(layers, past, present, tag="", causal=True):
    """Attention spelled out. `past` is None where no cache is read."""
    text = """
        words@ = Gather(table, input_ids)
        placed@ = Gather(places, position_ids)
        h0@ = Add(words@, placed@)
        size@ = Shape(attention_mask)
        total@ = Gather(size@, one)
        new@ = Shape(input_ids)
        count@ = Gather(new@, one)
        seen@ = Sub(total@, count@)
        keys@ = Range(zero, total@, one)
        own@ = Range(seen@, total@, one)
        queries@ = Unsqueeze(own@, axis1)
    """
    text += f"later@ = Greater(keys@, {'queries@' if causal else 'total@'})"
    text += """
        future@ = Cast<to=1>(later@)
        hidden@ = Mul(future@, hide)
    """
    for n in range(layers):
        text += f"x{n}@ = LayerNormalization(h{n}@, gain)\n"
        for part in ("query", "key", "value"):
            kept = present.format(n, part) + "@" if present and part != "query" else f"{part}_{n}@"
            earlier = f'"{past.format(n, part)}", ' if past and part != "query" else ""
            text += f"""
                {part}_a{n}@ = MatMul(x{n}@, {part}{n})
                {part}_b{n}@ = Reshape({part}_a{n}@, heads)
                {part}_c{n}@ = Transpose<perm=[0, 2, 1, 3]>({part}_b{n}@)
                "{kept}" = Concat<axis=2>({earlier}{part}_c{n}@)
                {part}_d{n}@ = Identity("{kept}")
            """
        text += f"""
            turned{n}@ = Transpose<perm=[0, 1, 3, 2]>(key_d{n}@)
            raw{n}@ = MatMul(query_d{n}@, turned{n}@)
            scaled{n}@ = Mul(raw{n}@, quarter)
            scores{n}@ = Add(scaled{n}@, hidden@)
            shares{n}@ = Softmax(scores{n}@)
            mixed{n}@ = MatMul(shares{n}@, value_d{n}@)
            back{n}@ = Transpose<perm=[0, 2, 1, 3]>(mixed{n}@)
            joined{n}@ = Reshape(back{n}@, flat)
            attended{n}@ = MatMul(joined{n}@, out{n})
            middle{n}@ = Add(h{n}@, attended{n}@)
            wide{n}@ = MatMul(middle{n}@, up{n})
            bent{n}@ = Tanh(wide{n}@)
            narrow{n}@ = MatMul(bent{n}@, down{n})
            h{n + 1}@ = Add(middle{n}@, narrow{n}@)
        """
    text += f"""
        last@ = LayerNormalization(h{layers}@, gain)
        head@ = Transpose(table)
        logits@ = MatMul(last@, head@)
    """
    return text.replace("@", tag)


def _plain(layers, inputs, outputs, body):
    square = dict.fromkeys(("query", "key", "value"), (WIDTH, WIDTH))
    return text_model(
        f"""decoder (int64[N, T] input_ids, int64[N, S] attention_mask,
                     int64[N, T] position_ids{inputs})
            => (float[N, T, {VOCABULARY}] logits{outputs}) {{ {body} }}""",
        places=normal(300, WIDTH, std=0.1),
        quarter=0.25,
        **_weights(layers, **square) | _SHAPES | _NUMBERS,
    )


def torch_decoder(layers=2, past="past_key_values.{}.{}", present="present.{}.{}"):
    inputs = _caches(layers, past, f"N, {HEADS}, P, {HEAD}")
    outputs = _caches(layers, present, f"N, {HEADS}, S, {HEAD}")
    return _plain(layers, inputs, outputs, _plain_body(layers, past, present))


def cacheless_model(causal=True):
    return _plain(1, "", "", _plain_body(1, None, None, causal=causal))


def merged_decoder():
    past, present = "past_key_values.{}.{}", "present.{}.{}"
    shape = f"N, {HEADS}, S, {HEAD}"
    branches = [
        f"""{tag}_branch = {tag} () =>
            (float[N, T, {VOCABULARY}] logits{tag}{_caches(1, present + tag, shape)})
            {{ {_plain_body(1, read, present, tag)} }}"""
        for tag, read in (("then", past), ("else", None))
    ]
    body = f"""logits, "present.0.key", "present.0.value" =
        If<{", ".join(branches)}>(use_cache_branch)"""
    inputs = _caches(1, past, f"N, {HEADS}, P, {HEAD}") + ", bool[1] use_cache_branch"
    return _plain(1, inputs, _caches(1, present, shape), body)


def genai_decoder(layers=2):
    """With onnxruntime-genai's fused ops, its free head size, and two heads to each key."""
    body = """
        ones = ReduceSum<keepdims=0>(attention_mask, axis1)
        before = Sub(ones, one)
        lengths = Cast<to=6>(before)
        size = Shape(attention_mask)
        longest = Gather(size, one)
        total = Cast<to=6>(longest)
        rows = Transpose(head)
        h0 = Gather(rows, input_ids)
        x0 = SimplifiedLayerNormalization<epsilon=1e-5>(h0, gain)
    """
    for n in range(layers):
        body += f"""
            packed{n} = MatMul(x{n}, qkv{n})
            mixed{n}, "present.{n}.key", "present.{n}.value" =
                com.microsoft.GroupQueryAttention<num_heads={HEADS}, kv_num_heads=2, do_rotary=1>
                (packed{n}, "", "", "past_key_values.{n}.key", "past_key_values.{n}.value",
                 lengths, total, cos, sin)
            attended{n} = MatMul(mixed{n}, out{n})
            y{n}, "", "", middle{n} =
                com.microsoft.SkipSimplifiedLayerNormalization(h{n}, attended{n}, gain)
            wide{n} = MatMul(y{n}, up{n})
            gate{n} = Sigmoid(wide{n})
            bent{n} = Mul(wide{n}, gate{n})
            narrow{n} = MatMul(bent{n}, down{n})
            x{n + 1}, "", "", h{n + 1} =
                com.microsoft.SkipSimplifiedLayerNormalization(middle{n}, narrow{n}, gain)
        """
    inputs = _caches(layers, "past_key_values.{}.{}", "N, 2, past_length, kv_cache_dim")
    outputs = _caches(layers, "present.{}.{}", "N, 2, S, kv_cache_dim")
    angles = np.outer(np.arange(300), 100.0 ** -np.linspace(0, 1, HEAD // 2))
    weights = _weights(layers, qkv=(WIDTH, (HEADS + 4) * HEAD))
    return text_model(
        f"""<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
        decoder (int64[N, T] input_ids, int64[N, S] attention_mask{inputs})
            => (float[N, T, {VOCABULARY}] logits{outputs})
        {{ {body} logits = MatMul(x{layers}, head) }}""",
        head=weights.pop("table").T.copy(),
        cos=np.cos(angles),
        sin=np.sin(angles),
        one=_NUMBERS["one"],
        axis1=_NUMBERS["axis1"],
        **weights,
    )


DECODERS = [torch_decoder, genai_decoder, merged_decoder, cacheless_model]


def token_rows(rows=16, length=24, seed=0):
    return np.random.default_rng(seed).integers(0, VOCABULARY, (rows, length))


def first_feed(ids, heads=HEADS, layers=2):
    """All that any of these models takes for the start of a text."""
    empty = np.zeros((len(ids), heads, 0, HEAD), np.float32)
    names = (f"past_key_values.{n}.{part}" for n in range(layers) for part in ("key", "value"))
    return dict.fromkeys(names, empty) | {
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
        "position_ids": np.tile(np.arange(ids.shape[1]), (len(ids), 1)),
        "use_cache_branch": np.array([False]),
    }


def token_logs(model, ids, heads=HEADS):
    """Log-probabilities, from one run of the whole rows."""
    return log_softmax(run(model, first_feed(ids, heads))[0].astype(np.float64), -1)
