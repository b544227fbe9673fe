"""The rows, columns and numbers of CSV and TSV files, as spreadsheets and scripts save them."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np

from onnxq.data.text import decoded, open_text
from onnxq.errors import InputError, brief, nearest
from onnxq.graph.interface import Array

_DELIMITERS = "\t;,|"  # where two fit equally, a comma is the likelier to be a decimal mark
_HEAD = 100  # lines that show the delimiter, the header and the columns
_CELLS_AT_ONCE = 1 << 16
_TITLE_ROWS = 8  # among which a header is looked for by its names
_NUMBER_SIGNS = str.maketrans({"−": "-"} | dict.fromkeys(" \xa0\u202f\u2009'\u2019", " "))
_TRUTH = {"true": "1", "false": "0"}
_NUMBER = r"[-+]?([1-9]\d{{0,2}}([{group} ]\d{{3}})+|\d*)([{mark}]\d*)?(e[-+]?\d+)?"
_GROUPS = {".": ",", ",": "."}  # with each decimal mark, what groups thousands. A space does too
_NUMBERS = {m: re.compile(_NUMBER.format(mark=m, group=group)) for m, group in _GROUPS.items()}


class Row(NamedTuple):
    line: int
    cells: list[str]


@dataclass(frozen=True)
class _PlainLines(Sequence[Row]):
    """Lines that hold only plain numbers, which numpy reads ten times as fast as csv does."""

    first: int
    lines: list[str]
    delimiter: str
    values: Array

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, at: Any) -> Any:
        return Row(self.first + at, self.lines[at].rstrip("\r\n").split(self.delimiter))


@dataclass
class Sheet:
    path: Path
    header: list[str] | None
    columns: list[int]  # those that hold data: no index, and no empty margin
    blocks: Iterator[Sequence[Row]]  # the rows after the header. They can be read once
    delimiter: str
    mark: str | None = None  # the decimal mark, once a number has shown it

    def find(self, name: str) -> int | None:
        """The column of that name, or failing that of that name in another case."""
        for form in (str, str.casefold):
            names = [form(cell) for cell in self.header or ()]
            if names.count(form(name)) > 1:
                raise InputError(f"{self.path} has two columns {name!r}. Rename one.")
            if form(name) in names:
                return names.index(form(name))
        return None

    def column(self, wanted: str, flag: str) -> int:
        """By its name, or by its number from 1."""
        if (found := self.find(wanted)) is not None:
            return found
        if wanted.isdecimal() and int(wanted[:9]) - 1 in self.columns:
            return int(wanted) - 1
        for name in self.header or ():
            decoded(name, self.path, 1)
        hint = "" if wanted.isdecimal() else nearest(wanted, self.header or ())
        raise InputError(
            f"{self.path} has no column {wanted!r} for {flag}. {self.listing()} Give a column's "
            f"name, or its number from 1.{hint}"
        )

    def name(self, column: int) -> str:
        return repr(self.header[column]) if self.header and self.header[column] else str(column + 1)

    def listing(self) -> str:
        names = [self.name(column) for column in self.columns]
        shown = names if len(names) <= 12 else [*names[:8], "...", *names[-3:]]
        return f"Its columns are {brief(', '.join(shown))}."

    def numbers(self, rows: Sequence[Row], columns: Sequence[int]) -> Array:
        """[rows, columns] of finite numbers."""
        if isinstance(rows, _PlainLines) and self.mark != ",":
            self.mark = self.mark or ("." if any("." in line for line in rows.lines) else None)
            values = rows.values[:, columns]
        else:
            cells = [row.cells[column] for row in rows for column in columns]
            values = self.parse(cells).reshape(len(rows), len(columns))
        if len(faults := np.argwhere(~np.isfinite(values))):
            at, place = faults[0]
            (line, found), column = rows[at], columns[place]
            held = f"holds {brief(found[column], 40)!r}" if found[column].strip() else "is empty"
            raise InputError(
                f"In line {line} of {self.path}, the column {self.name(column)} {held}, and the "
                f"model takes a finite number, such as 1234{self.mark or '.'}5. Correct or remove "
                "the line. If that column holds the labels, name it with --label-column."
            )
        return values

    def parse(self, cells: Sequence[str]) -> Array:
        """NaN for a cell that holds no number."""
        with suppress(ValueError):
            return self._plain(cells)
        texts = {cell: _tidy(cell) for cell in dict.fromkeys(cells)}
        self.mark = self.mark or self._decimal_mark(map(texts.__getitem__, cells))
        values = {cell: _number(text, self.mark or ".") for cell, text in texts.items()}
        return np.array([values[cell] for cell in cells])

    def _plain(self, cells: Sequence[str]) -> Array:
        """Fast, for numbers that are not grouped in thousands."""
        text = "\0".join(cells)
        if "_" in text or (self.mark == "," and "." in text):
            raise ValueError
        values = np.array(text.replace(",", ".").split("\0") if self.mark == "," else cells, float)
        self.mark = self.mark or ("." if "." in text else None)
        return values.reshape(len(cells))

    def _decimal_mark(self, texts: Iterable[str]) -> str | None:
        votes, doubtful = Counter[str](), ""
        for text in (text for text in texts if "," in text or "." in text):
            fitting = [mark for mark, number in _NUMBERS.items() if number.fullmatch(text)]
            votes.update(fitting if len(fitting) == 1 else ())
            doubtful = text if len(fitting) == 2 and "," not in doubtful else doubtful
        if votes or not doubtful:
            return max(votes, key=votes.__getitem__, default=None)
        if "," not in doubtful or self.delimiter == ";":
            return "," if "," in doubtful else "."
        raise InputError(
            f"The comma in {doubtful!r} in {self.path} may mark decimals or thousands. Save the "
            "numbers with a decimal point, and with no separator of thousands."
        )


@contextmanager
def open_sheet(
    path: Path, encoding: str | None, names: Sequence[str], likely: Sequence[str]
) -> Iterator[Sheet]:
    """The header is a row with one of the `names`, or a first row that has one of the `likely`
    names or looks like a header."""
    with open_text(path, encoding) as file:
        dialect = _dialect(file, path)
        line_numbers = itertools.count(1)
        counted = (line for line, _ in zip(file, line_numbers, strict=False))
        rows = _rows(counted, 1, dialect, path)
        head = list(islice(rows, _HEAD))
        if not head:
            raise InputError(f"There are no samples in {path}. Give at least one.")
        # Titles and remarks above the table fill fewer cells than its rows do.
        usual = _usual([_filled(row) for row in head])
        head = head[next(at for at, row in enumerate(head) if _filled(row) > usual / 2) :]
        wanted = {name.casefold() for name in names}
        tops = [{cell.strip().casefold() for cell in row.cells} for row in head[:_TITLE_ROWS]]
        named = (at for at, cells in enumerate(tops) if wanted & cells)
        at = next(named, 0 if tops[0] & set(map(str.casefold, likely)) or _is_header(head) else -1)
        header = [cell.strip() for cell in head[at].cells] if at >= 0 else None
        width, columns = _columns(head[max(at, 0) :], header)
        size = _CELLS_AT_ONCE // width + 1
        first = [_of_width(row, width, path) for row in [*head[at + 1 :], *islice(rows, size)]]
        rest = _blocks(file, next(line_numbers), size, width, dialect, path)
        header = header and (header + [""] * width)[:width]
        yield Sheet(path, header, columns, filter(None, chain([first], rest)), dialect["delimiter"])


def _dialect(file: TextIO, path: Path) -> dict[str, Any]:
    """The csv module's Sniffer is misled by prose, by decimal commas and by a title."""
    lines = [line for line in islice(file, _HEAD) if not line.startswith("#")]

    def fit(delimiter: str) -> int:
        """How many rows have one and the same number of cells, which is more than one."""
        widths = Counter[int]()
        with suppress(csv.Error):
            widths.update(len(cells) for cells in csv.reader(lines, delimiter=delimiter))
        ((width, count),) = (widths - Counter({0: len(lines)})).most_common(1) or [(1, 0)]
        return count if width > 1 and 2 * count > widths.total() - widths[0] else 0

    own = "," if path.suffix.lower() == ".csv" else "\t"
    # In a .tsv of sentences, most may hold one comma. So another delimiter must fit them all.
    least = 1 if own == "," else max(sum(bool(line.strip()) for line in lines), fit(own) + 1)
    delimiter = best if fit(best := max(_DELIMITERS, key=fit)) >= least else own
    file.seek(0)
    quoted = delimiter != "\t" or _is_quoted(file)
    file.seek(0)
    quoting = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    return {"delimiter": delimiter, "quoting": quoting, "skipinitialspace": True}


def _is_quoted(file: TextIO) -> bool:
    """Spreadsheets quote the cells of a TSV file. Scripts do not, and their quotes are text."""
    try:
        cells = chain.from_iterable(csv.reader(file, delimiter="\t", strict=True))
        return not any("\n" in cell and "\t" in cell for cell in cells)
    except csv.Error:
        return False


def _blocks(
    file: TextIO, line: int, size: int, width: int, dialect: dict[str, Any], path: Path
) -> Iterator[Sequence[Row]]:
    """The rest of the file, `size` rows at a time. Its next line has the number `line`."""
    delimiter = dialect["delimiter"]
    while (lines := list(islice(file, size))) and all(map(str.strip, lines)):
        try:
            values = np.loadtxt(lines, delimiter=delimiter, comments=None).reshape(
                len(lines), width
            )
        except ValueError:
            break
        yield _PlainLines(line, lines, delimiter, values)
        line += len(lines)
    rows = (_of_width(row, width, path) for row in _rows(chain(lines, file), line, dialect, path))
    while block := list(islice(rows, size)):
        yield block


def _rows(lines: Iterable[str], first: int, dialect: dict[str, Any], path: Path) -> Iterator[Row]:
    """Without the blank ones, and without Excel's first line that names the delimiter."""
    reader, line = csv.reader(lines, strict=True, **dialect), first
    try:
        for cells in reader:
            if any(map(str.strip, cells)) and not (line == 1 and cells[0].startswith("sep=")):
                yield Row(line, cells)
            line = first + reader.line_num
    except csv.Error as error:
        raise InputError(
            f"Cannot read line {line} of {path}: {error}. Check its quotes, or save the file again "
            "from a spreadsheet."
        ) from error


def _is_header(head: list[Row]) -> bool:
    """Whether the first row names the columns of numbers. Years, or pandas's 0, 1, 2, do so too."""
    columns = zip(*(row.cells for row in head[:4]), strict=False)
    tops = [top.strip() for top, *cells in columns if cells and all(map(_is_number, cells))]
    numbers = [top for top in tops if _is_number(top)]
    names = [top for top in tops if top and top not in numbers]
    start = int(numbers[0]) if names and numbers and re.fullmatch(r"\d{1,4}", numbers[0]) else 0
    counting = numbers == [str(start + at) for at in range(len(numbers))]
    return len(names) > len(numbers) or (counting and len(numbers) > 2)


def _columns(head: list[Row], header: list[str] | None) -> tuple[int, list[int]]:
    """How many cells a row may fill, and which of those are data."""
    width = len(header) if header else _usual([len(row.cells) for row in head])
    used = {at for row in head for at, cell in enumerate(row.cells[:width]) if cell.strip()}
    columns = sorted(used) or [0]
    # pandas and R write the rows' numbers first, under no name.
    indexed = header and len(columns) > 1 and header[columns[0]] in ("", "Unnamed: 0")
    return columns[-1] + 1, columns[bool(indexed) :]


def _of_width(row: Row, width: int, path: Path) -> Row:
    """Some programs leave out a row's last empty cells, and some add more."""
    if len(row.cells) == width:
        return row
    if any(map(str.strip, row.cells[width:])):
        raise InputError(
            f"Line {row.line} of {path} has {len(row.cells)} cells, and the table has {width} "
            "columns. Put quotes around a cell that holds the delimiter."
        )
    row.cells.extend([""] * (width - len(row.cells)))
    return row


def _filled(row: Row) -> int:
    return sum(bool(cell.strip()) for cell in row.cells)


def _usual(counts: list[int]) -> int:
    tally = Counter(counts)
    return max(tally, key=lambda count: (tally[count], count))


def _tidy(cell: str) -> str:
    text = cell.strip().lower()
    return _TRUTH.get(text) or text.translate(_NUMBER_SIGNS)


def _number(text: str, mark: str) -> float:
    if _NUMBERS[mark].fullmatch(text):
        with suppress(ValueError):
            return float(re.sub(f"[{_GROUPS[mark]} ]", "", text).replace(mark, "."))
    return np.nan


def _is_number(cell: str) -> bool:
    return any(not np.isnan(_number(_tidy(cell), mark)) for mark in _NUMBERS)
