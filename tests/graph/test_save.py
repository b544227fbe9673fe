import numpy as np
import onnx
from onnx import helper

from onnxq.backends import ONNX
from onnxq.graph import limits
from onnxq.graph.builder import Builder
from onnxq.graph.load import load_graph
from onnxq.graph.read import read_model
from onnxq.graph.save import save_model
from tests.support import normal, run, text_model

FEED = {"a": normal(3, 30), "go": np.array(True)}


def described_model():
    model = text_model(
        """<ir_version: 10, opset_import: ["": 17, "unused": 1], domain: "org.x", model_version: 7>
        net (float[N,30] a, bool go, float[30,30] a_weight) => (float[N,30] b, seq(float[N,30]) s) {
            [dense] a_product = MatMul(a, a_weight)
            [choice] b = If <
                then_branch = t () => (float[N,30] same) { same = MatMul(a_product, another) },
                else_branch = e () => (float[N,30] same) { same = Neg(a_product) }> (go)
            s = SequenceConstruct(b)
        }""",
        a_weight=normal(30, 30),
        another=normal(30, 30, seed=1),
    )
    model.doc_string, model.graph.doc_string = "Model.", "Graph."
    helper.set_model_props(model, {"names": "猫", "empty": "", "note": "old"})
    return model


def round_trip(model, path, **metadata):
    program = read_model(model)
    save_model(Builder.holding(load_graph(program)), program, path, metadata)
    onnx.checker.check_model(path, full_check=True)
    np.testing.assert_array_equal(run(path, FEED)[0], run(model, FEED)[0])
    return onnx.load(path)


def test_the_interface_and_the_description_are_kept(tmp_path):
    model = described_model()
    saved = round_trip(model, tmp_path / "m.onnx", note="new")
    assert list(saved.graph.input) == model.graph.input[:2]
    assert saved.graph.output == model.graph.output
    assert (saved.doc_string, saved.graph.doc_string) == ("Model.", "Graph.")
    assert (saved.domain, saved.model_version, saved.producer_name) == ("org.x", 7, "onnxq")
    entries = {entry.key: entry.value for entry in saved.metadata_props}
    assert entries == {"names": "猫", "empty": "", "note": "new"}


def test_the_file_is_compact_and_always_the_same(tmp_path):
    saved = round_trip(described_model(), tmp_path / "1.onnx")
    round_trip(described_model(), tmp_path / "2.onnx")
    assert (tmp_path / "1.onnx").read_bytes() == (tmp_path / "2.onnx").read_bytes()
    assert (saved.ir_version, [entry.domain for entry in saved.opset_import]) == (8, [""])
    assert [node.name for node in saved.graph.node] == ["dense", "", ""]
    assert b"a_product" not in saved.SerializeToString()
    assert len(list(tmp_path.iterdir())) == 2


def test_weights_past_the_protobuf_limit_go_to_one_file(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PROTO_BYTES", 5000)
    round_trip(described_model(), tmp_path / "m.onnx")
    sizes = {file.name: file.stat().st_size for file in tmp_path.iterdir()}
    assert sizes["m.onnx"] < 1000
    assert sizes["m.onnx.data"] == 3648 + 3600  # each tensor starts on a cache line
    assert ONNX.size(tmp_path / "m.onnx") == sum(sizes.values())
