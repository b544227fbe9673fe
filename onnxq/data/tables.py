"""Tables, in which each row is a sample: numbers or text, and perhaps a label."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from unicodedata import normalize

import numpy as np

from onnxq.data.feeds import LABEL_KEYS, Files, required
from onnxq.data.parts import (
    FeedReader,
    Part,
    Reader,
    batch_first,
    cast,
    check_values,
    row_shape,
    rows_part,
)
from onnxq.data.sheets import Row, Sheet, open_sheet
from onnxq.data.stored import Pieces, in_memory, lost_in_cast
from onnxq.data.text import TextInput, decoded, takes_tokens, text_input
from onnxq.errors import InputError, LabelError, brief
from onnxq.graph.interface import Array, InputSpec

_TEXT_NAMES = ("text", "sentence")


@dataclass
class _Labels:
    """The label column of all the files. Only all of it shows which classes there are."""

    names: list[str] = field(default_factory=list)
    numbers: list[Array] = field(default_factory=list)  # NaN for a name
    unnamed: str = ""  # where the first empty cell is
    named: str = ""  # where the first cell that is no number is
    may_be_header: bool = False  # the first row was not known for one

    def add(self, sheet: Sheet, rows: Sequence[Row], column: int) -> None:
        names = [normalize("NFC", row.cells[column].strip()) for row in rows]
        self.may_be_header = self.may_be_header if self.names else sheet.header is None
        numbers = sheet.parse(names)
        for at in np.flatnonzero(~np.isfinite(numbers))[:1]:
            self.named = self.named or f"{_place(sheet, rows[at])} has {brief(names[at], 40)!r}"
        if "" in names:
            self.unnamed = self.unnamed or _place(sheet, rows[names.index("")])
        self.names += names
        self.numbers.append(numbers)

    def values(self) -> Array | None:
        """For a regressor."""
        numbers = np.concatenate(self.numbers)
        return numbers if np.isfinite(numbers).all() else None

    def classes(self, origin: str) -> Array:
        if self.unnamed:
            raise LabelError(f"{self.unnamed} has no label. Label all the rows, or none.")
        if (numbers := self.values()) is not None:
            if (lost := lost_in_cast(numbers, np.dtype(np.int64))).any():
                raise LabelError(f"The label {numbers[lost][0]} in {origin} is not a class.")
            return numbers.astype(np.int64)
        if np.isfinite(np.concatenate(self.numbers)).mean() > 0.5:
            raise LabelError(f"{self.named} among labels that are numbers. Correct or remove it.")
        counts = Counter(self.names)
        spellings = {name.casefold(): name for name in counts}
        if odd := next((name for name in counts if spellings[name.casefold()] != name), None):
            other = spellings[odd.casefold()]
            raise LabelError(f"{origin} has the labels {odd!r} and {other!r}. Spell them alike.")
        if self.may_be_header and [name for name in counts if counts[name] == 1] == self.names[:1]:
            raise LabelError(
                f"Only the first row of {origin} has the label {self.names[0]!r}. If that row is "
                "the header, give --label-column with that name."
            )
        classes = {name: index for index, name in enumerate(sorted(counts))}
        return np.array([classes[name] for name in self.names], np.int64)

    def attached(self, parts: list[Part], origin: str) -> Iterator[Part]:
        classes, values, fault, start = None, self.values(), "", 0
        try:
            classes = self.classes(origin)
        except LabelError as error:
            fault = str(error)
        names = len(set(self.names)) if values is None and not fault else 0
        for part in parts:
            own = slice(start, start + part.count)
            yield replace(
                part,
                labels=None if classes is None else classes[own, None],
                targets=None if values is None else Pieces(in_memory(values[own]), ()),
                label_fault=fault,
                label_column=True,
                label_names=names,
            )
            start = own.stop


def table_parts(files: Files) -> Iterable[Part]:
    options, specs = files.options, required(files.inputs)
    given = [*options.text_columns, options.label_column or ""]
    names = [name for name in given if name and not name.isdecimal()]
    is_text = bool(options.text_columns or options.tokenizer) or takes_tokens(specs)
    is_text |= len(specs) == 1 and np.dtype(specs[0].dtype).kind == "O"
    to_feed = text_input(files) if is_text else None
    likely = [*LABEL_KEYS, *_TEXT_NAMES, *(spec.name for spec in specs)]
    parts, labels, headers = [], _Labels(), []
    for path in files.paths:
        with open_sheet(path, options.encoding, names, likely) as sheet:
            headers.append(sheet.header)
            if sheet.header != headers[0]:
                raise InputError(
                    f"{path} has other columns than {files.paths[0]}. Give one of them, or tables "
                    "with the same header."
                )
            label = _label_column(sheet, files)
            if to_feed:
                read = _text_columns(sheet, label, files)
                part_of = partial(_text_part, to_feed, read)
            else:
                by_input = _input_columns(sheet, label, files)
                part_of = partial(_number_part, files, by_input)
                read = [column for own in by_input.values() for column in own]
            others = sorted(c for c in {*sheet.columns} - {*read} if c != label)
            spare = tuple(sheet.header[c] if sheet.header else f"column {c + 1}" for c in others)
            for rows in sheet.blocks:
                parts.append(replace(part_of(sheet, rows), spare=spare))
                if label is not None:
                    labels.add(sheet, rows, label)
    return labels.attached(parts, str(files.root)) if labels.names else parts


def _label_column(sheet: Sheet, files: Files) -> int | None:
    if wanted := files.options.label_column:
        return sheet.column(wanted, "--label-column")
    inputs = {spec.name for spec in files.inputs}
    found = (sheet.find(name) for name in LABEL_KEYS if name not in inputs)
    return next((column for column in found if column is not None), None)


def _text_columns(sheet: Sheet, label: int | None, files: Files) -> list[int]:
    if wanted := files.options.text_columns:
        columns = [sheet.column(name, "--text-column") for name in wanted]
        if label in columns:
            raise InputError("--text-column names the column of the labels. Give that of the text.")
        return columns
    others = [column for column in sheet.columns if column != label]
    found = [column for name in _TEXT_NAMES if (column := sheet.find(name)) is not None]
    if found or len(others) == 1:
        return found[:1] or others
    raise InputError(
        f"The model takes text, and nothing says where {sheet.path} holds it. {sheet.listing()} "
        "Give --text-column with a column's name, or its number from 1."
    )


def _input_columns(sheet: Sheet, label: int | None, files: Files) -> dict[InputSpec, list[int]]:
    """The only input takes every column but the labels. Several take the columns of their names."""
    specs, others = required(files.inputs), [c for c in sheet.columns if c != label]
    named = {spec: [c] for spec in specs if (c := sheet.find(spec.name)) is not None}
    is_single = specs[0].shape is not None and all(size == 1 for size in specs[0].shape[1:])
    if len(named) == len(specs) and (len(specs) > 1 or (is_single and sheet.header)):
        return named
    if len(specs) > 1:
        missing = next(spec.name for spec in specs if spec not in named)
        raise InputError(
            f"{sheet.path} has no column for the model's input {missing!r}. {sheet.listing()} "
            "Name each column after its input."
        )
    try:
        row_shape(specs[0], len(others), "column")
    except InputError as error:
        remedy = (
            "Remove" if label is not None else "Name the labels with --label-column, and remove"
        )
        raise InputError(
            f"{error} That is in {sheet.path}. {sheet.listing()} "
            f"{remedy} any that are not features."
        ) from error
    return {specs[0]: others}


def _text_part(to_feed: TextInput, columns: list[int], sheet: Sheet, rows: Sequence[Row]) -> Part:
    texts = list(zip(*(_texts(sheet, rows, column) for column in columns), strict=True))
    if empty := [row for row, own in zip(rows, texts, strict=True) if not any(own)]:
        raise InputError(f"{_place(sheet, empty[0])} has no text. Correct or remove it.")
    return rows_part(str(sheet.path), len(rows), lambda row: to_feed(texts[row]), to_feed.batched)


def _number_part(
    files: Files, columns: dict[InputSpec, list[int]], sheet: Sheet, rows: Sequence[Row]
) -> Part:
    origin, readers = str(sheet.path), dict[str, Reader]()
    for spec, own in columns.items():
        shape = row_shape(spec, len(own), "column")
        if np.dtype(spec.dtype).kind == "O":
            texts = np.array(_texts(sheet, rows, own[0]), object)
            readers[spec.name] = Pieces(in_memory(texts), shape)
            continue
        values = sheet.numbers(rows, own)
        check_values(in_memory(values), spec, origin)
        values = cast(values, spec)
        files.spool.check_room(values.nbytes, origin)
        stored = files.spool.add([values.tobytes()], values.shape, values.dtype)
        readers[spec.name] = Pieces(stored, shape)
    in_rows = all(batch_first(spec) and readers[spec.name](0).shape[:1] == (1,) for spec in columns)
    return rows_part(origin, len(rows), FeedReader(readers), list(columns) * in_rows)


def _texts(sheet: Sheet, rows: Sequence[Row], column: int) -> list[str]:
    return [decoded(row.cells[column], sheet.path, row.line).strip() for row in rows]


def _place(sheet: Sheet, row: Row) -> str:
    return f"Line {row.line} of {sheet.path}"
