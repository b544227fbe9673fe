"""The same samples, saved in each form that onnxq reads."""

import json
import wave

import numpy as np
from onnx import numpy_helper
from PIL import Image

from onnxq.graph.interface import InputSpec

PIXELS = np.random.default_rng(0).integers(0, 256, (22, 3, 6, 5), dtype=np.uint8)
SAMPLES = PIXELS.astype(np.float32)
LABELS = np.arange(22) // 2  # sorted by class, with a class 10 to sort after 2


def spec(*shape, name="x", dtype=np.float32, **options):
    return InputSpec(name, np.dtype(dtype), shape, **options)


IMAGE = [spec("N", 3, 6, 5)]


def contents(data, size=7, name="x"):
    """All the real samples of one input, and their labels."""
    batches = list(data.batches(size))
    values = np.concatenate([b.feed[name][: len(b.feed[name]) - b.padding] for b in batches])
    return values, np.concatenate([b.labels for b in batches]) if data.labelled else None


def at(folder, name):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def npz(folder, save=np.savez, **arrays):
    save(at(folder, "data.npz"), **arrays)
    return folder / "data.npz"


def npy(folder, array=SAMPLES):
    np.save(at(folder, "data.npy"), array)
    return folder / "data.npy"


def unnamed_npz(folder):
    np.savez(at(folder, "data.npz"), SAMPLES, LABELS)
    return folder / "data.npz"


def npz_folder(folder):
    for start in range(0, 22, 4):
        rows = slice(start, start + 4)
        np.savez(at(folder, f"feed {start}.npz"), x=SAMPLES[rows], labels=LABELS[rows])
    return folder


def npy_folder(folder, pattern="{label}/{index}.npy"):
    for index, (sample, label) in enumerate(zip(SAMPLES, LABELS, strict=True)):
        np.save(at(folder, pattern.format(index=index, label=label)), sample)
    return folder


def npy_folder_with_labels(folder):
    np.save(at(folder, "labels.npy"), LABELS)
    return npy_folder(folder, "{index}.npy")


def npy_by_input(folder):
    np.save(at(folder, "x.npy"), SAMPLES)
    np.save(at(folder, "labels.npy"), LABELS)
    return folder


def npy_folder_by_input(folder):
    for index, label in enumerate(LABELS):
        np.save(at(folder, f"labels/{index}.npy"), label)
    return npy_folder(folder, "x/{index}.npy")


def pb_folder(folder):
    for index, sample in enumerate(SAMPLES):
        tensor = numpy_helper.from_array(sample[None]).SerializeToString()
        at(folder, f"test_data_set_{index}/input_0.pb").write_bytes(tensor)
        at(folder, f"test_data_set_{index}/output_0.pb").write_bytes(b"")
    return folder


def image_folder(folder, suffix):
    for index, (pixels, label) in enumerate(zip(PIXELS, LABELS, strict=True)):
        path = at(folder, f"{label}/é {index}{suffix}")
        Image.fromarray(pixels.transpose(1, 2, 0)).save(path, lossless=True)
    return folder


LABELLED_FILES = {
    "npz": lambda folder: npz(folder, x=SAMPLES, labels=LABELS, unused=np.array([None])),
    "compressed": lambda folder: npz(folder, np.savez_compressed, x=SAMPLES, labels=LABELS),
    "unnamed": unnamed_npz,
    "uint8, column": lambda folder: npz(folder, x=PIXELS, labels=LABELS[:, None]),
    "int64, one-hot": lambda folder: npz(folder, x=np.int64(PIXELS), labels=np.eye(11)[LABELS]),
    "big-endian float64": lambda folder: npz(folder, x=PIXELS.astype(">f8"), labels=LABELS * 1.0),
    "fortran": lambda folder: npz(folder, x=np.asfortranarray(SAMPLES), labels=LABELS),
    "stack of feeds": lambda folder: npz(
        folder, x=SAMPLES.reshape(11, 2, 3, 6, 5), labels=LABELS.reshape(11, 2)
    ),
    "npz folder": npz_folder,
    "npy classes": npy_folder,
    "npy folder": npy_folder_with_labels,
    "npy by input": npy_by_input,
    "npy folder by input": npy_folder_by_input,
    "png": lambda folder: image_folder(folder, ".PNG"),
    "webp": lambda folder: image_folder(folder, ".webp"),
}
FILES = LABELLED_FILES | {
    "npy": npy,
    "fortran npy": lambda folder: npy(folder, np.asfortranarray(SAMPLES)),
    "pb": pb_folder,
}

WORDS = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "good", "bad", "film", "very", "café", ","]


def tokenizer(folder, **settings):
    """A tokenizer.json in which a word's id is its place in WORDS, as [CLS] A [SEP] B [SEP]."""
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    content = {
        "version": "1.0",
        "added_tokens": [
            {"id": index, "content": word, "special": True, **flags}
            for index, word in enumerate(WORDS[:4])
        ],
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 1], "sep": ["[SEP]", 2]},
        "model": {
            "type": "WordLevel",
            "vocab": {word: index for index, word in enumerate(WORDS)},
            "unk_token": "[UNK]",
        },
    }
    at(folder, "tokenizer.json").write_text(json.dumps(content | settings))
    return folder / "tokenizer.json"


def wav(path, frames, rate):
    """16-bit sound, [time] or [time, channels], through the standard library's own writer."""
    frames = np.asarray(frames, "<i2")
    with wave.open(str(path), "wb") as file:
        file.setparams((frames.shape[1] if frames.ndim > 1 else 1, 2, rate, 0, "NONE", ""))
        file.writeframes(frames.tobytes())
    return path
