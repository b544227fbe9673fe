"""Made-up models and data for the scaling benchmark: python -m benchmarks.synthetic KIND ARGS."""

import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from PIL import Image

RNG = np.random.default_rng(0)


def normal(*shape, std=1.0):
    return RNG.standard_normal(shape, np.float32) * np.float32(std)


def save(folder, nodes, tensors, shape):
    """The model leads from `x0` to its last node, and keeps its input's shape."""
    ends = (
        [helper.make_tensor_value_info(n, 1, ["N", *shape])] for n in ("x0", nodes[-1].output[0])
    )
    graph = helper.make_graph(nodes, "made up", *ends, tensors)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, Path(folder) / "model.onnx")
    np.savez(Path(folder) / "calib.npz", x0=normal(64, *shape))


def deep(folder, depth):
    """Residual blocks of ten layers, each of which adds a little to its input."""
    nodes, arrays, block = [], {}, "x0"
    for i in range(int(depth)):
        last = i % 10 == 9
        arrays[f"w{i}"] = normal(32, 32, 3, 3, std=(0.03 if last else 1) * (2 / 288) ** 0.5)
        norm = {f"gain{i}": 1 + normal(32, std=0.05), f"shift{i}": normal(32, std=0.01)}
        norm |= {f"mean{i}": normal(32, std=0.01), f"variance{i}": np.ones(32, np.float32)}
        arrays |= norm
        nodes += [
            helper.make_node("Conv", [f"x{i}", f"w{i}"], [f"c{i}"], pads=[1] * 4),
            helper.make_node("BatchNormalization", [f"c{i}", *norm], [f"n{i}"]),
            helper.make_node(
                "Add" if last else "Relu", [f"n{i}", block][: 1 + last], [f"x{i + 1}"]
            ),
        ]
        block = f"x{i + 1}" if last else block
    save(
        folder, nodes, [numpy_helper.from_array(a, name) for name, a in arrays.items()], (32, 8, 8)
    )


def external(file, name, values):
    """Append the values to the file, and return the tensor that refers to them."""
    tensor = onnx.TensorProto(name=name, data_type=1, dims=values.shape, data_location=1)
    where = {"location": Path(file.name).name, "offset": file.tell(), "length": values.nbytes}
    for key, value in where.items():
        tensor.external_data.add(key=key, value=str(value))
    values.tofile(file)
    return tensor


def large(folder, depth, width=4096):
    nodes, tensors = [], []
    with (Path(folder) / "weights").open("wb") as file:
        for i in range(int(depth)):
            tensors.append(external(file, f"w{i}", normal(width, width, std=(2 / width) ** 0.5)))
            nodes.append(helper.make_node("MatMul", [f"x{i}", f"w{i}"], [f"m{i}"]))
            nodes.append(helper.make_node("Relu", [f"m{i}"], [f"x{i + 1}"]))
    save(folder, nodes, tensors, (width,))


def decoder(folder, depth, width=2048, words=16384):
    """A language model with a cache, a tied table, and 12 × width² weights in each layer."""
    width, body, caches = int(width), "h0 = Gather(table, input_ids)", {"past": "", "present": ""}
    shapes = dict.fromkeys(["query", "key", "value", "out"], (width, width))
    shapes |= {"up": (width, 4 * width), "down": (4 * width, width)}
    with (Path(folder) / "weights").open("wb") as file:
        tensors = [external(file, "table", normal(words, width, std=0.02))]
        for n in range(int(depth)):
            for name, shape in shapes.items():
                tensors.append(
                    external(file, f"{name}{n}", normal(*shape, std=shape[0] ** -0.5 / 2))
                )
            tensors.append(numpy_helper.from_array(1 + normal(width, std=0.3), f"gain{n}"))
            for part in ("key", "value"):
                shape = f"float[N, {width // 64}, P, 64]"
                caches["past"] += f', {shape} "past_key_values.{n}.{part}"'
                caches["present"] += f', {shape.replace("P", "S")} "present.{n}.{part}"'
            body += f"""
                x{n} = RMSNormalization(h{n}, gain{n})
                q{n} = MatMul(x{n}, query{n}) k{n} = MatMul(x{n}, key{n})
                v{n} = MatMul(x{n}, value{n})
                a{n}, "present.{n}.key", "present.{n}.value" =
                    Attention<is_causal=1, q_num_heads={width // 64}, kv_num_heads={width // 64}>
                    (q{n}, k{n}, v{n}, "", "past_key_values.{n}.key", "past_key_values.{n}.value")
                o{n} = MatMul(a{n}, out{n}) m{n} = Add(h{n}, o{n})
                y{n} = RMSNormalization(m{n}, gain{n})
                u{n} = MatMul(y{n}, up{n}) g{n} = Gelu(u{n}) d{n} = MatMul(g{n}, down{n})
                h{n + 1} = Add(m{n}, d{n})"""
    model = onnx.parser.parse_model(f"""<ir_version: 11, opset_import: ["": 23]>
        decoder (int64[N, T] input_ids{caches["past"]})
            => (float[N, T, {words}] logits{caches["present"]})
        {{ {body} last = RMSNormalization(h{depth}, gain0)
           head = Transpose(table) logits = MatMul(last, head) }}""")
    model.graph.initializer.extend(tensors)
    onnx.save(model, Path(folder) / "model.onnx")
    np.savez(Path(folder) / "calib.npz", input_ids=RNG.integers(0, words, (16, 16)))


def images(folder, count):
    Path(folder).mkdir(exist_ok=True)
    for index in range(int(count)):
        pixels = RNG.integers(0, 256, (12, 16, 3), np.uint8)
        Image.fromarray(pixels).resize((320, 240), Image.BILINEAR).save(
            Path(folder) / f"{index}.jpg"
        )


def repeated(out, source, times):
    np.savez(out, **{n: np.concatenate([a] * int(times)) for n, a in np.load(source).items()})


if __name__ == "__main__":
    {maker.__name__: maker for maker in (deep, large, decoder, images, repeated)}[sys.argv[1]](
        *sys.argv[2:]
    )
