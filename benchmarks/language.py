"""Decoders beside their peers: python -m benchmarks.language MODELS

MODELS/NAME holds model.onnx, tokenizer.json, calib.txt, eval.npy and, for each peer,
PEER/model.onnx. It writes the table in docs/benchmarks.md.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.process import absolute, markdown, onnxq, publish

CASES = [
    ("smollm2", "--weight-bits 4", "genai-int4"),
    ("smollm2", "--size 113MB", "genai-k-quant-mixed"),
    ("smollm2", "", "genai-int8"),
    ("distilgpt2", "--weight-bits 4", "ort-dynamic"),
    ("distilgpt2", "", "ort-dynamic"),
]
FIGURES = {"kl": ".4f", "megabytes": ".1f", "resident_megabytes": ".0f"}
SPEEDS = ("prompt_speedup", "decode_speedup")
HEADERS = ["Model", "Options", "Peer", "KL", "MB", "Resident MB", "Prompt", "Decoding"]


def row(folder, options, peer):
    model = folder / "model.onnx"
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch) / "q.onnx"
        onnxq("quantize", model, "--data", folder / "calib.txt", "-o", out, *options.split())
        own, other = (
            onnxq("check", model, file, "--data", folder / "eval.npy")[1]
            for file in (out, folder / peer / "model.onnx")
        )
    cells = [f"{own[key]:{form}} ({other[key]:{form}})" for key, form in FIGURES.items()]
    ratios = [f"{own[key] / other[key]:.2f}" for key in SPEEDS]
    return [folder.name, options and f"`{options}`", peer, *cells, *ratios]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", type=absolute)
    models = parser.parse_args().models
    publish("language", markdown(HEADERS, [row(models / name, *rest) for name, *rest in CASES]))
