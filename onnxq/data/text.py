"""Text, as the token ids, masks, token types and positions that a model takes."""

import codecs
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from onnxq.data.feeds import Files, required
from onnxq.data.parts import Part, batch_first, cast, is_batched, row_shape, rows_part, show
from onnxq.data.stored import reading
from onnxq.data.tokens import packed, row_length
from onnxq.errors import InputError, brief
from onnxq.external import import_extra
from onnxq.files import read_json
from onnxq.graph.decoder import MASK, Decoder, Role, named_role
from onnxq.graph.interface import Array, Feed, InputSpec

Texts = Sequence[str]  # one text, or a pair

_PAD_TOKEN = re.compile(r"\W+pad\W+", re.IGNORECASE)
_UNDECODED = re.compile("[\udc80-\udcff\0]")
_MAX_TOKENS = 512  # what BERT and most of its kin have positions for
# Some padding lets calibration see a mask at work, and lets texts share a batch.
_MULTIPLE = 32
_CHARACTERS_AT_ONCE = 2**20


def text_parts(files: Files) -> Iterable[Part]:
    """Each line that is not blank is a sample. A decoder gets the text as it runs, in rows."""
    if files.decoder:
        return _packed_parts(files, files.decoder)
    to_feed = text_input(files)

    def part(path: Path) -> Part:
        with open_text(path, files.options.encoding) as file:
            lines = [decoded(line, path, number).strip() for number, line in enumerate(file, 1)]
        texts = [line for line in lines if line]
        return rows_part(str(path), len(texts), lambda row: to_feed([texts[row]]), to_feed.batched)

    return files.labelled(map(part, files.paths))


def _packed_parts(files: Files, decoder: Decoder) -> Iterable[Part]:
    if not decoder.takes_text:
        other = next(s for s in required(files.inputs) if s != decoder.input(Role.TOKENS))
        raise InputError(
            f"The text in {files.root} cannot fill the decoder's input {other.name!r}. Record your "
            "program's feeds with `onnxq record`, and give those as the data."
        )
    with _tokenizer(files) as (settings, path):
        encode = _encoder(settings, None, path, decoder.tokens)
    # Models that were trained with a token before every text need it before every row.
    special = list(encode([""]).ids)
    start = [one for one, other in zip(special, encode(["a"]).ids, strict=False) if one == other]

    def runs() -> Iterator[Array]:
        for path in files.paths:
            with open_text(path, files.options.encoding) as file:
                done = 0
                while lines := file.readlines(_CHARACTERS_AT_ONCE):
                    text = "".join(decoded(line, path, n) for n, line in enumerate(lines, done + 1))
                    done += len(lines)
                    ids = encode([text.removesuffix("\n") + "\n"]).ids if text.strip() else special
                    yield np.array(ids, np.int64)[len(start) :][: len(ids) - len(special)]

    length = row_length(decoder, files.preprocess.max_tokens)
    return packed(runs(), start, length, decoder, str(files.root))


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[TextIO]:
    """Bytes that do not fit the encoding are let through, and `decoded` refuses them if used."""
    with reading(path):
        with path.open("rb") as raw:
            start = raw.read(3)
        if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            encoding = "utf-16"
        elif start == codecs.BOM_UTF8 or not encoding:
            encoding = "utf-8-sig"
        try:
            with path.open(encoding=encoding, errors="surrogateescape") as file:
                yield file
        except UnicodeError as error:
            raise InputError(f"{path} is not {encoding} text. Save it as UTF-8.") from error


def decoded(text: str, path: Path, line: int) -> str:
    if _UNDECODED.search(text):
        raise InputError(
            f"Line {line} of {path} cannot be decoded. Save the file as UTF-8, or name its "
            "encoding: --encoding cp1252 reads Excel's plain CSV in western languages."
        )
    return text


@dataclass(frozen=True)
class _Strings:
    """For a model that has its tokenizer inside."""

    spec: InputSpec

    @property
    def batched(self) -> list[InputSpec]:
        return [self.spec] if batch_first(self.spec) else []

    def __call__(self, texts: Texts) -> Feed:
        shape = row_shape(self.spec, len(texts), "text")
        return {self.spec.name: np.array(texts, object).reshape(shape)}


@dataclass(frozen=True)
class _Tokens:
    specs: list[InputSpec]
    roles: list[Role]  # of each of those inputs
    encode: Callable[[Texts], Any]
    longest: int
    multiple: int  # each text is padded to a multiple of this, and at most to `longest`
    pad_id: int
    pad_left: bool

    @property
    def batched(self) -> list[InputSpec]:
        return self.specs if all(map(is_batched, self.specs)) else []

    def __call__(self, texts: Texts) -> Feed:
        encoded = self.encode(texts)
        count = len(encoded.ids)
        length = min(max(count, 1) + -max(count, 1) % self.multiple, self.longest)
        start = length - count if self.pad_left else 0
        ids, types, mask = np.zeros((3, length), np.int64)
        ids[:] = self.pad_id
        tokens = slice(start, start + count)
        ids[tokens], types[tokens], mask[tokens] = encoded.ids, encoded.type_ids, 1
        positions = np.maximum(np.arange(length) - start, 0)
        values = {Role.TOKENS: ids, Role.TYPES: types, Role.MASK: mask, Role.POSITIONS: positions}
        return {
            spec.name: cast(values[role], spec).reshape(row_shape(spec, length, "token"))
            for spec, role in zip(self.specs, self.roles, strict=True)
        }


TextInput = _Strings | _Tokens


def text_input(files: Files) -> TextInput:
    """What turns a text, or a pair of texts, into a feed."""
    specs = required(files.inputs)
    if len(specs) == 1 and np.dtype(specs[0].dtype).kind == "O":
        return _Strings(specs[0])
    ids = _ids_input(specs, files)
    fixed = _fixed_length(ids)
    # A decoder's other inputs are made later, and its texts are padded only if they must be.
    specs = [
        spec
        for spec in files.inputs
        if spec is ids or (_role(spec) is not Role.TOKENS and (fixed or not spec.filled))
    ]
    roles = list(map(_role, specs))
    with _tokenizer(files) as (settings, path):
        padding, truncation = settings.get("padding") or {}, settings.get("truncation") or {}
        named = [t["id"] for t in settings["added_tokens"] if _PAD_TOKEN.fullmatch(t["content"])]
        pad_id = int(padding.get("pad_id", named[0] if named else 0))
        most = files.preprocess.max_tokens or fixed or truncation.get("max_length", _MAX_TOKENS)
        cut = {"direction": "Right", "strategy": "LongestFirst"} | truncation
        cut |= {"max_length": min(most, fixed or most), "stride": 0}
        encode = _encoder(settings, cut, path, ids)
    # Without a mask, padding would change the model's outputs.
    multiple = fixed or files.preprocess.multiple_of or (_MULTIPLE if Role.MASK in roles else 1)
    pad_left = padding.get("direction") == "Left"
    return _Tokens(specs, roles, encode, fixed or most, multiple, pad_id, pad_left)


@contextmanager
def _tokenizer(files: Files) -> Iterator[tuple[dict[str, Any], Path]]:
    """The tokenizer's settings and its file. Whatever fails in the block is taken for damage."""
    path = _tokenizer_file(files)
    settings = read_json(path, "tokenizer")
    try:
        assert isinstance(settings, dict), "it is not a JSON object"
        yield settings, path
    except InputError:
        raise
    except Exception as error:  # tokenizers raises plain exceptions
        raise InputError(
            f"{path} is not a tokenizer.json ({brief(error, 120)}). Hugging Face's "
            "tokenizer.save_pretrained() writes one."
        ) from error


def takes_tokens(inputs: list[InputSpec]) -> bool:
    return any("input_ids" in spec.name or MASK.search(spec.name) for spec in inputs)


def _role(spec: InputSpec) -> Role:
    """By its name. The one input that is left takes the token ids."""
    role = named_role(spec)
    return role if role in (Role.MASK, Role.TYPES, Role.POSITIONS) else Role.TOKENS


def _ids_input(specs: list[InputSpec], files: Files) -> InputSpec:
    unknown = [spec for spec in specs if _role(spec) is Role.TOKENS]
    unknown.sort(key=lambda spec: "input_ids" not in spec.name)
    if len(unknown) != 1:
        cause = f"cannot fill the input {unknown[1].name!r}" if unknown else "has no input to go to"
    elif np.dtype(unknown[0].dtype).kind not in "iu" and not files.options.tokenizer:
        cause = f"does not suit the input {unknown[0].name!r}, which takes no token ids"
    else:
        return unknown[0]
    raise InputError(f"The text in {files.root} {cause}. Give arrays, or use --transform.")


def _fixed_length(spec: InputSpec) -> int | None:
    axes = (None,) if spec.shape is None else spec.shape[is_batched(spec) :]
    if len(axes) != 1 or spec.sequence:
        raise InputError(
            f"The model's input {spec.name!r} has the shape {show(spec.shape or ())}, and text "
            "needs [batch, tokens] or [tokens]. Give arrays, or use --transform."
        )
    return axes[0] if isinstance(axes[0], int) else None


def _tokenizer_file(files: Files) -> Path:
    if given := files.options.tokenizer:
        return given / "tokenizer.json" if given.is_dir() else given
    folders = [model.absolute().parent for model in files.options.model_files]
    # Hugging Face's repositories keep their models one folder down.
    folders += [folder.parent for folder in folders if folder.name == "onnx"]
    for folder in folders:
        if (folder / "tokenizer.json").is_file():
            return folder / "tokenizer.json"
    raise InputError(
        f"{files.root} holds text, and there is no tokenizer.json beside the model. "
        "Put the model's own there, or give --tokenizer FILE."
    )


def _encoder(
    settings: dict[str, Any], truncation: dict[str, Any] | None, path: Path, spec: InputSpec
) -> Callable[[Texts], Any]:
    settings = settings | {"padding": None, "truncation": truncation}
    tokenizer = import_extra("tokenizers").Tokenizer.from_str(json.dumps(settings))
    # transformers pins the version of tokenizers, and those before 1.0 have no step that compiles.
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    longest = truncation["max_length"] if truncation else np.inf

    def encode(texts: Texts) -> Any:
        try:
            (encoded,) = tokenizer.encode_batch([texts[0] if len(texts) == 1 else tuple(texts)])
            if len(encoded.ids) > longest:
                raise ValueError(f"its special tokens alone are more than {longest}")
        except Exception as error:
            raise InputError(
                f"The tokenizer {path} cannot encode {brief(texts[0], 40)!r}: {brief(error, 120)}."
            ) from error
        if 0 < spec.table_rows <= (largest := max(encoded.ids, default=0)):
            raise InputError(
                f"The tokenizer {path} gives the token {largest}, and the model knows only "
                f"{spec.table_rows:,} tokens. Give the model's own tokenizer.json with --tokenizer."
            )
        return encoded

    return encode
