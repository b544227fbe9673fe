import csv
import tracemalloc
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxq.data import FileOptions, open_data, sheets
from onnxq.errors import InputError
from tests.data.forms import at, contents, spec

PAIRS, STRINGS = [spec("N", 2)], [spec("N", dtype=object)]
PLAIN = "größe,mass,kind\n1.5,1200.25,dog\n-2,3,cat\n"


def opened(folder, text, inputs=PAIRS, name="a.csv", **options):
    at(folder, name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return open_data(folder / name, inputs, None, FileOptions(**options), or_targets=True)


def read(*given, **options):
    values, labels = contents(opened(*given, **options))
    return values.tolist(), None if labels is None else labels.tolist()


SAVED = {
    "plain": PLAIN,
    "Excel's UTF-8": PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
    "Excel's CSV": PLAIN.encode("cp1252"),
    "Excel's Unicode text": PLAIN.replace(",", "\t").encode("utf-16"),
    "old Mac": PLAIN.replace("\n", "\r"),
    "German": "größe;mass;kind\n1,5;1.200,25;dog\n-2;3;cat\n",
    "French": "sep=;\ngröße;mass;kind\n1,5;1\u202f200,25;dog\n−2;3;cat",
    "Swiss": "größe;mass;kind\n1.5;1'200.25;dog\n-2;3;cat\n",
    "quoted": '"größe","mass","kind"\n"1.5","1,200.25","dog"\n"-2","3","cat"\n',
    "quoted commas": 'größe,mass,kind\n"1,5","1200,25",dog\n-2,3,cat\n',
    "typed": "größe, mass, Kind \n1.5, 1.20025E+03, dog\n\n-2, +3., cat \n\n",
    "title and margins": ",Pets,,,\n,,,,\n,größe,mass,kind,\n,1.5,1200.25,dog,\n,-2,3,cat,\n,,,,\n",
    "pandas": ",0,1,kind\n0,1.5,1200.25,dog\n1,-2,3,cat\n",
    "R": '"","größe","mass","kind"\n"1",1.5,1200.25,"dog"\n"2",-2,3,"cat"\n',
    "labels first": "kind|größe|mass\ndog|1.5|1200.25\ncat|-2|3\n",
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_is_the_same_however_it_was_saved(form, tmp_path):
    assert read(tmp_path, SAVED[form], label_column="kind") == ([[1.5, 1200.25], [-2, 3]], [1, 0])


@pytest.mark.parametrize("header", ["", "a,b,c\n", "0,1,2\n", "# saved by numpy\n"])
def test_a_column_may_be_given_by_its_number(header, tmp_path):
    found = read(tmp_path, header + "5,1,TRUE\n6,0,false\n", label_column="2")
    assert found == ([[5, 1], [6, 0]], [1, 0])


@given(
    rows=st.lists(st.tuples(*[st.floats(-1e9, 1e9)] * 2, st.integers(0, 9)), min_size=1),
    form=st.sampled_from([",.", ";,", ";.", "\t."]),
)
def test_numbers_come_back_exactly(rows, form, tmp_path_factory):
    lines = [("a", "b", "label"), *((f"{a:.17e}", b, label) for a, b, label in rows)]
    text = "\n".join(form[0].join(map(str, line)).replace(".", form[1]) for line in lines)
    values, labels = read(tmp_path_factory.mktemp("table"), text, [spec("N", 2, dtype=float)])
    assert [(*pair, label) for pair, label in zip(values, labels, strict=True)] == rows


@given(
    texts=st.lists(st.text('ab é,;|"\n', min_size=1).map(lambda t: f"a{t}b"), min_size=1),
    dialect=st.sampled_from(["excel", "excel-tab", "unix"]),
)
def test_any_text_that_a_spreadsheet_quotes_comes_back(texts, dialect, tmp_path_factory):
    path = tmp_path_factory.mktemp("table") / ("a.tsv" if dialect == "excel-tab" else "a.csv")
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, dialect).writerows([("text", "label"), *((text, 1) for text in texts)])
    assert contents(open_data(path, STRINGS))[0].tolist() == texts


@pytest.mark.parametrize("texts", [['"so" good', "a , b"], ['"opens', "between", 'closes"']])
def test_the_quotes_in_a_scripts_tsv_are_text(texts, tmp_path):
    table = "".join(f"{text}\t1\n" for text in texts)
    assert read(tmp_path, table, STRINGS, "a.tsv", text_columns=("1",)) == (texts, None)


@given(st.binary(max_size=40) | st.text('01.,;\t"\n a-#').map(str.encode))
def test_any_bytes_give_samples_or_a_message(tmp_path_factory, content):
    for inputs in (PAIRS, STRINGS):
        with suppress(InputError):
            read(tmp_path_factory.mktemp("table"), content, inputs)


@pytest.mark.parametrize(
    ("shape", "batch"),
    [
        (("N", 1, 2, 2), (2, 1, 2, 2)),
        ((1, 4), (1, 4)),
        ((4,), (4,)),
        ((2, 2), (2, 2)),
        (("N", "T", 2), (2, 2, 2)),
    ],
)
def test_a_row_takes_the_shape_of_the_input(shape, batch, tmp_path):
    batches = list(opened(tmp_path, "1,2,3,4\n5,6,7,8\n", [spec(*shape)]).batches(8))
    assert batches[0].feed["x"].shape == batch
    assert np.ravel([b.feed["x"] for b in batches]).tolist() == [1, 2, 3, 4, 5, 6, 7, 8]


def test_several_inputs_take_the_columns_of_their_names(tmp_path):
    inputs = [spec(None, 1, name="age", dtype=np.int64), spec(None, name="city", dtype=object)]
    (batch,) = opened(tmp_path, "id,City,age\nx,Rome,30\ny,Oslo,41\n", inputs).batches(8)
    assert {name: value.tolist() for name, value in batch.feed.items()} == {
        "age": [[30], [41]],
        "city": ["Rome", "Oslo"],
    }


def test_a_regressors_values_are_targets(tmp_path):
    data = opened(tmp_path, "a;b;price\n1;2;0,5\n3;4;7\n", label_column="price")
    (batch,) = data.batches(8)
    assert (batch.labels, batch.targets.tolist()) == (None, [0.5, 7])
    with pytest.raises(InputError, match=r"label 0\.5 .* is not a class"):
        open_data(tmp_path, PAIRS, None, FileOptions(label_column="price"))


def test_the_files_of_a_folder_share_their_classes_and_their_columns(tmp_path):
    at(tmp_path, "1.csv").write_text("a,b,label\n1,2,dog\n")
    at(tmp_path, "2.csv").write_text("a,b,label\n3,4,cat\n")
    assert contents(open_data(tmp_path, PAIRS))[1].tolist() == [1, 0]
    at(tmp_path, "3.csv").write_text("b,a,label\n5,6,cat\n")
    with pytest.raises(InputError, match=r"3\.csv has other columns"):
        open_data(tmp_path, PAIRS)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (PLAIN, {}, r"3 columns, but .* \[N, 2\].*--label-column"),
        (PLAIN, {"label_column": "knd"}, "Did you mean 'kind'"),
        (PLAIN, {"label_column": "4"}, "no column '4'"),
        ("a,b\n1,2\n\n3,n/a\n", {}, "line 4 .* 'b' holds 'n/a'"),
        ("1,NaN\n3,4\n", {}, "line 1 .* holds 'NaN'"),
        ("a,b\n1,2\n3\n", {}, "line 3 .* 'b' is empty"),
        ("a,b\n1,2\n3,4,5\n", {}, "Line 3 .* has 3 cells"),
        ('a,b\n1,2\n"3,4\n', {}, "line 3"),
        ('a,b\n"1,234",2\n', {}, "'1,234' .* decimals or thousands"),
        ("a;b\n1,5;2,5\n1.5;2\n", {}, "line 3 .* holds '1.5'"),
        ("a,b\n1,1e300\n", {}, "float32 cannot hold"),
        ("a,b,label\n1,2,0\n3,4,\n", {}, "Line 3 .* has no label"),
        ("a,b,label\n1,2,0\n1,2,1\n3,4,?\n", {}, r"Line 4 .* '\?' among labels"),
        ("a,b,label\n1,2,cat\n3,4,Cat\n", {}, "'cat' and 'Cat'"),
        ("label,a,label\n1,2,3\n", {}, "two columns 'label'"),
        ("a,b,label\n", {}, "no samples"),
        ("", {}, "no samples"),
    ],
)
def test_a_fault_is_named_with_its_place(text, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        opened(tmp_path, text, **options)


def test_a_table_of_text_must_say_which_column_is_which(tmp_path):
    table = "review,mood\ngood,up\nfine,up\n"
    with pytest.raises(InputError, match="Give --text-column"):
        opened(tmp_path, table, STRINGS)
    with pytest.raises(InputError, match=r"Only the first row .* 'mood'"):
        opened(tmp_path, table, STRINGS, text_columns=("1",), label_column="2")
    assert read(tmp_path, table, STRINGS, label_column="mood") == (["good", "fine"], [0, 0])


def test_a_long_table_is_read_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(sheets, "_CELLS_AT_ONCE", 5000)
    table = np.random.default_rng(0).integers(10, 99, (1500, 101))
    np.savetxt(tmp_path / "a.csv", table, "%d", ",")
    tracemalloc.start()
    try:
        data = open_data(tmp_path, [spec("N", 100)], None, FileOptions(label_column="1"))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3e6  # all of its cells at once would take 9 MB
    np.testing.assert_array_equal(np.column_stack(contents(data, 4096)[::-1]), table)


@pytest.mark.parametrize("odd_line", ["", "7,8,1", '"7",8,1', "7, 8,1,,"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_a_long_table_reads_alike_before_and_after_an_odd_line(
    tmp_path, monkeypatch, odd_line, ending
):
    monkeypatch.setattr(sheets, "_CELLS_AT_ONCE", 30)
    rows = [[at + 0.5, -at, at % 3] for at in range(200)]
    lines = ["a,b,label", *(",".join(map(str, row)) for row in rows)]
    lines.insert(151, odd_line)
    rows[150:150] = [[7, 8, 1]] * bool(odd_line)
    assert read(tmp_path, ending.join(lines)) == ([r[:2] for r in rows], [r[2] for r in rows])
    for faulty in (130, 180):
        with pytest.raises(InputError, match=f"line {faulty} .* 'b' holds 'nan'"):
            read(tmp_path, ending.join([*lines[: faulty - 1], "1,nan,0", *lines[faulty:]]))
