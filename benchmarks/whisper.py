"""Records whisper-tiny in a transcription loop, quantizes it, and compares the transcripts.

    python -m benchmarks.whisper FOLDER

FOLDER holds optimum's export, with its merged decoder:

    optimum-cli export onnx --model openai/whisper-tiny \\
        --task automatic-speech-recognition-with-past FOLDER

Needs espeak-ng. Calibration and evaluation have other sentences and other voices.
"""

import argparse
import io
import json
import re
import subprocess
import sys
import time
import wave
from itertools import chain, islice, takewhile

import numpy as np
import onnxruntime as ort
from onnxruntime.quantization import quantize_dynamic
from scipy.signal import ShortTimeFFT, get_window, resample_poly

from benchmarks.process import absolute, markdown, measured, onnxq, publish

PARTS = ("encoder_model", "decoder_model_merged")
VOICES = {
    "calib": ["en-us", "en-gb+f3", "en-gb-x-rp+m2"],
    "eval": ["en-gb", "en-us+f4", "en-us+m3"],
}
SPEECH = {
    "calib": [
        "The old ferry carried seven green boxes across the river before dawn. Nobody on the shore "
        "knew what was in them, and the captain would not say.",
        "Please send me the yearly budget by half past nine on Tuesday.",
        "Nobody knew why the northern bridge was painted yellow last winter. Some thought that it "
        "was a mistake, and others rather liked the new color.",
        "A quiet student asked twice for a jar of honey and some bread. The baker looked up from "
        "his newspaper and pointed at the shelf behind the door.",
        "When the rain stops, we can walk to the station together.",
        "The doctor said that she should drink more water and sleep longer. She followed his "
        "advice for three weeks, and then she felt much better.",
        "Each spring the farmers bring their horses to the market square. Buyers come from far "
        "away, and the hotels are full for a whole month. In the evening there is music.",
        "Turn left at the second traffic light, and drive on until you see a church. Our house is "
        "the one with the red roof and the tall white fence.",
    ],
    "eval": [
        "My brother works in a small office near the center of the city. He takes the bus every "
        "morning, and he usually comes home before the children go to bed.",
        "Scientists have found a new kind of fish at the bottom of the ocean. It has no eyes, and "
        "it lives in water that is almost as cold as ice.",
        "If you want to make a good soup, start with fresh vegetables. Cut them into small pieces, "
        "add a little salt, and let them cook for about an hour.",
        "The government announced that the price of electricity will rise next year. Many people "
        "are worried that they will not be able to pay for it.",
        "She opened the window and looked at the garden. The trees were full of birds, and the sun "
        "was already high above the mountains.",
        "Our team played very well in the first half of the game. After the break they were tired, "
        "and the other side was simply too strong for them.",
        "This computer is much faster than the one I bought five years ago. I use it to write "
        "letters, to watch movies, and to talk with my family.",
        "The museum is closed on Monday, but you can visit it on any other day of the week. "
        "Tickets are free for students and for young children.",
        "He forgot his keys at the restaurant and had to wait outside for two hours. In the end, a "
        "friendly neighbor invited him in for a cup of coffee.",
        "Learning a foreign language takes time and patience. The best way is to speak a little "
        "every day, even if you make a lot of mistakes.",
    ],
}
RATE, SECONDS, WINDOW, HOP, BANDS = 16000, 30, 400, 160, 80
PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
MOST_TOKENS = 96


def features(text, voice):
    """Whisper's log-mel spectrogram of the spoken text."""
    command = ["espeak-ng", "-v", voice, "-s", "140", "--stdout", text]
    with wave.open(io.BytesIO(subprocess.check_output(command))) as file:
        rate, sound = file.getframerate(), np.frombuffer(file.readframes(file.getnframes()), "<i2")
    sound = resample_poly(sound / 2**15, RATE, rate)
    sound = np.pad(sound, (0, RATE * SECONDS - len(sound)))
    transform = ShortTimeFFT(get_window("hann", WINDOW), HOP, RATE)
    power = transform.spectrogram(sound, p0=0, p1=len(sound) // HOP, padding="even")
    # Slaney's scale is linear up to 1 kHz, which is 15 mel, and logarithmic above.
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2000) / step, BANDS + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * step))
    triangles = zip(edges, edges[1:], edges[2:], strict=False)
    bank = [np.interp(transform.f, (a, b, c), (0, 2 / (c - a), 0)) for a, b, c in triangles]
    levels = np.log10(np.maximum(bank @ power, 1e-10))
    return ((np.maximum(levels, levels.max() - 8) + 4) / 4)[None].astype(np.float32)


def spoken(split):
    voices = VOICES[split]
    return [features(text, voices[n % len(voices)]) for n, text in enumerate(SPEECH[split])]


class Transcriber:
    """Greedy decoding with a cache, on one thread."""

    def __init__(self, folder, suffix=""):
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        self.files = [folder / f"{part}{suffix}.onnx" for part in PARTS]
        self.encoder, self.decoder = (ort.InferenceSession(file, options) for file in self.files)
        names = ("vocab.json", "added_tokens.json", "generation_config.json")
        plain, added, self.config = (json.loads((folder / name).read_bytes()) for name in names)
        self.prompt = [added[token] for token in PROMPT]
        self.texts = {number: token.replace("Ġ", " ") for token, number in plain.items()}

    def tokens(self, spectrogram):
        """It goes on past the end of the text."""
        (states,) = self.encoder.run(None, {"input_features": spectrogram})
        ports = [port for port in self.decoder.get_inputs() if port.name.startswith("past")]
        cache = {p.name: np.zeros((1, p.shape[1], 0, p.shape[3]), np.float32) for p in ports}
        ids = self.prompt
        for step in range(MOST_TOKENS):
            feed = {"input_ids": np.array([ids]), "use_cache_branch": np.array([step > 0])}
            logits, *made = self.decoder.run(None, feed | cache | {"encoder_hidden_states": states})
            pairs = zip(cache, made, strict=True)
            cache |= {name: new for name, new in pairs if not step or ".decoder." in name}
            logits[0, -1, self.config["suppress_tokens"]] = -np.inf
            yield from (ids := [int(logits[0, -1].argmax())])

    def until_end(self, tokens):
        return list(takewhile(lambda token: token != self.config["eos_token_id"], tokens))

    def words(self, tokens):
        return re.findall(r"[\w']+", "".join(self.texts.get(n, " ") for n in tokens).lower())


def word_errors(expected, got):
    """The Levenshtein distance."""
    row = list(range(len(got) + 1))
    for count, word in enumerate(expected, 1):
        above, row = row, [count]
        for index, other in enumerate(got):
            row.append(min(above[index] + (word != other), above[index + 1] + 1, row[-1] + 1))
    return row[-1]


def quantize(folder, feeds):
    recorded, program = folder / "recorded", ["-m", "benchmarks.whisper", folder, "--transcribe"]
    record = ["record", "-o", recorded, "--overwrite", "--max-samples", feeds]
    measured(sys.executable, "-m", "onnxq", *record, "--", sys.executable, *program)
    for part in PARTS:
        model = folder / f"{part}.onnx"
        onnxq("quantize", model, "--data", recorded / part, "-o", folder / f"{part}.onnxq.onnx")
        # Its integer Conv is slower than a float one, so it is left out, as is usual for whisper.
        peer = {"op_types_to_quantize": ["MatMul", "Gather"], "per_channel": True}
        out = folder / f"{part}.ort-dynamic.onnx"
        quantize_dynamic(model, out, extra_options={"EnableSubgraph": True}, **peer)


def compare(folder):
    """The models take turns. Each is timed on as many steps as the float one needs."""
    models = {"float": Transcriber(folder)}
    models |= {name: Transcriber(folder, f".{name}") for name in ("onnxq", "ort-dynamic")}
    words, seconds = {name: [] for name in models}, dict.fromkeys(models, 0.0)
    for spectrogram in spoken("calib")[:3]:  # a session's first runs still allocate its memory
        for model in models.values():
            list(islice(model.tokens(spectrogram), 8))
    for spectrogram in spoken("eval"):
        steps = None
        for name, model in models.items():
            start, tokens = time.process_time(), model.tokens(spectrogram)
            first = list(islice(tokens, steps)) if steps else model.until_end(tokens)
            seconds[name] += time.process_time() - start
            words[name].append(
                model.words(model.until_end(chain(first, tokens)) if steps else first)
            )
            steps = steps or len(first) + 1
    rows, total = [], sum(map(len, words["float"]))
    for name, model in models.items():
        errors = sum(map(word_errors, words["float"], words[name]))
        megabytes = sum(file.stat().st_size for file in model.files) / 1e6
        rate = f"{errors / total:.1%} ({errors} of {total})"
        rows.append([name, rate, f"{megabytes:.1f}", f"{seconds['float'] / seconds[name]:.2f}"])
    publish("whisper", markdown(["Files", "Word error rate", "MB", "Speed-up"], rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=absolute)
    parser.add_argument("--feeds", type=int, default=48, help="to record; a decoder's has 21 MB")
    parser.add_argument("--transcribe", action="store_true", help="be the program that is recorded")
    args = parser.parse_args()
    if args.transcribe:
        transcriber = Transcriber(args.folder)
        for spectrogram in spoken("calib"):
            print(*transcriber.words(transcriber.until_end(transcriber.tokens(spectrogram))))
    else:
        quantize(args.folder, args.feeds)
        compare(args.folder)
