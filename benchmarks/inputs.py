"""Small models with every kind of data: python -m benchmarks.inputs FOLDER CASE COUNT.

Each case writes FOLDER/model.onnx and COUNT samples, under a name that starts with `data`.
"""

import io
import shutil
import sys
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from PIL import Image

from benchmarks.process import ROOT
from benchmarks.synthetic import RNG, normal

FEATURES, WORDS, RATE = 20, 5000, 16_000
HEAD = "h = Gemm(f, w1, b1) r = Relu(h) logits = Gemm(r, w2, b2)"


def save(folder, inputs, nodes, **arrays):
    """A classifier whose `nodes` make the features `f`."""
    text = f"g ({inputs}) => (float[N, 5] logits) {{ {nodes} {HEAD} }}"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}')
    arrays |= {"w1": normal(FEATURES, 64, std=0.3), "b1": normal(64, std=0.1)}
    arrays |= {"w2": normal(64, 5, std=0.2), "b2": normal(5, std=0.1)}
    model.graph.initializer.extend(numpy_helper.from_array(a, name) for name, a in arrays.items())
    onnx.save(model, folder / "model.onnx")


def rows(folder, count):
    save(folder, f"float[N, {FEATURES}] f", "")
    return normal(count, FEATURES)


def npz(folder, count, write=np.savez):
    write(folder / "data.npz", f=rows(folder, count))


def files(folder, count):
    (folder / "data").mkdir()
    for index, row in enumerate(rows(folder, count)):
        np.savez(folder / "data" / f"{index}.npz", f=row[None])


def table(folder, count):
    header = ",".join(f"feature{column}" for column in range(FEATURES))
    np.savetxt(folder / "data.csv", rows(folder, count), "%.4f", ",", header=header, comments="")


def text(folder, count):
    from tokenizers import Tokenizer, models, pre_tokenizers

    nodes = "e = Gather(table, input_ids) f = ReduceMax<axes=[1], keepdims=0>(e)"
    save(folder, "int64[N, 32] input_ids", nodes, table=normal(WORDS, FEATURES))
    tokenizer = Tokenizer(models.WordLevel({f"w{word}": word for word in range(WORDS)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    np.savetxt(folder / "data.txt", RNG.integers(WORDS, size=(count, 20)), "w%d")


def sound(folder, count):
    import soundfile

    nodes = "c = Conv<strides=[160]>(x, w) f = ReduceMax<axes=[2], keepdims=0>(c)"
    save(folder, f"float[N, 1, {RATE}] x", nodes, w=normal(FEATURES, 1, 400, std=0.3))
    (folder / "data").mkdir()
    for index in range(count):
        clip = np.sin(np.arange(44_100) * RNG.uniform(0.01, 0.3)) * RNG.uniform(0.1, 0.9)
        soundfile.write(folder / "data" / f"{index}.wav", clip, 44_100)


def digits(folder, count):
    shutil.copy(ROOT / "models" / "digits.onnx", folder / "model.onnx")
    drawn = {name: a[np.arange(count) % len(a)] for name, a in demo_data().items()}
    np.savez(folder / "data.npz", **drawn)


def photos(folder, count):
    shutil.copy(ROOT / "models" / "digits.onnx", folder / "model.onnx")
    (folder / "data").mkdir()
    encoded = []
    for pixels in demo_data()["image"][: min(count, 100), 0]:
        encoded.append(io.BytesIO())
        photo = Image.fromarray(np.uint8(pixels)).resize((640, 480)).convert("RGB")
        photo.save(encoded[-1], "jpeg")
    for index in range(count):
        (folder / "data" / f"{index}.jpg").write_bytes(encoded[index % len(encoded)].getvalue())


def nodes(folder, count):
    """`count` is of the nodes: residual blocks of four."""
    blocks, body, arrays = count // 4, [], {}
    for i in range(blocks):
        arrays |= {f"W{i}": normal(FEATURES, FEATURES, std=(FEATURES * blocks) ** -0.5)}
        arrays |= {f"B{i}": normal(FEATURES, std=0.001)}
        body.append(f"m{i} = MatMul(x{i}, W{i}) a{i} = Add(m{i}, B{i}) t{i} = Tanh(a{i})")
        body.append(f"{'f' if i == blocks - 1 else f'x{i + 1}'} = Add(t{i}, x{i})")
    save(folder, f"float[N, {FEATURES}] x0", " ".join(body), **arrays)
    np.savez(folder / "data.npz", x0=normal(256, FEATURES))


def demo_data():
    return dict(np.load(ROOT / "models" / "eval.npz"))


CASES = {case.__name__: case for case in (npz, files, table, text, sound, digits, photos, nodes)}
CASES["compressed"] = partial(npz, write=np.savez_compressed)

if __name__ == "__main__":
    CASES[sys.argv[2]](Path(sys.argv[1]), int(sys.argv[3]))
