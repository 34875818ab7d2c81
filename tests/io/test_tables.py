"""Reading CSV, TSV and Parquet in common variants, and writing CSV."""

import csv
import gzip
import io
import os
import tracemalloc
import uuid
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from svmsolve.errors import FileFormatError, InputError, TooLargeError
from svmsolve.io.data_file import read_prediction_data, read_training_data
from svmsolve.io.input_file import open_input
from svmsolve.io.output import write_csv
from svmsolve.io.tables import delimited
from svmsolve.io.tables import reader as table_reader
from svmsolve.io.tables import table as table_module

ROWS = [f"{k + 0.25},{'red' if k % 3 else 'blue'},{k % 7},{'yes' if k % 2 else 'no'}" for k in range(30)]
HEADER = "length,color,legs,sick"
BODY = "\n".join(ROWS) + "\n"
CLEAN = f"{HEADER}\n{BODY}"


def to_stream(text):
    return io.BytesIO(text if isinstance(text, bytes) else text.encode())


def read_content(text, **options):
    return read_training_data(to_stream(text), **options)


def prepend_column(name, values):
    return "\n".join(f"{value},{row}" for value, row in zip([name, *values], [HEADER, *ROWS], strict=True))


def make_parquet(table):
    buffer = io.BytesIO()
    pq.write_table(table, buffer)
    return buffer.getvalue()


FRAME = pd.read_csv(to_stream(CLEAN))
ARFF_HEADER = """% A herd
@RELATION herd

@attribute length real
@attribute 'color' {red, blue}
@attribute legs numeric
@attribute sick {no,yes}
@data
% by length
"""
UUIDS = pa.array([uuid.UUID(int=2**128 - 1 - k).bytes for k in range(30)], pa.binary(16))
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
VARIANTS = {
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": EUROPEAN,
    "decimal commas under a title": "Herd, final count\n\n" + EUROPEAN,
    "decimal commas without a header": EUROPEAN.partition("\n")[2],
    "quoted decimal commas": '"' + EUROPEAN.strip().replace(";", '","').replace("\n", '"\n"') + '"',
    "byte-order mark": "\ufeff" + CLEAN,
    "title": "Herd,,,\nExported,2024,,\n,,,\n" + CLEAN,
    "sep line": "sep=,\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n\n,,,\n  \n", 4),
    "padding": CLEAN.replace(",", " ,\xa0 "),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "separator at line ends": CLEAN.replace("\n", ",\n"),
    "no header": BODY,
    "numbered header": "0,1,2,target\n" + BODY,
    "index column": prepend_column("", range(30)),
    "numeric identifier": prepend_column("AnimalId", range(500, 530)),
    "text identifier": prepend_column("name", [f"cow{k}" for k in range(30)]),
    "gzip": gzip.compress(CLEAN.encode()),
    "identifier with repeats": prepend_column("ID", [500, 500, 501, 501, "", *range(505, 530)]),
    "a space before quotes": CLEAN.replace(",red", ', "red"'),
    "spaces": CLEAN.replace(",", " "),
    "aligned with spaces": "".join(
        "".join(cell.rjust(8) for cell in row.split(",")) + " " * (k % 2) + "\n" for k, row in enumerate(ROWS)
    ),
    "spaces and decimal commas": EUROPEAN.replace(";", " "),
    "arff": ARFF_HEADER + BODY,
    "arff with quotes and crlf": (ARFF_HEADER + BODY.replace("blue", "'blue'")).replace("\n", "\r\n"),
    "parquet": FRAME.to_parquet(),
    "parquet with an index": FRAME.set_axis([k % 2 for k in range(30)]).to_parquet(),
    "parquet with a named index": FRAME.assign(a=1, b=["p", "q"] * 15).set_index(["a", "b"]).to_parquet(),
    "parquet with uuids": make_parquet(pa.table(FRAME).append_column("key", UUIDS)),
    "parquet with decimals": FRAME.assign(length=FRAME.length.map(Decimal)).to_parquet(),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_format_variants_match_clean_csv(variant):
    clean, data = read_content(CLEAN), read_content(VARIANTS[variant])
    assert_array_equal(data.X, clean.X)
    assert_array_equal(data.y, clean.y)
    prediction_data = read_prediction_data(to_stream(VARIANTS[variant]), data.preprocessing)
    assert_array_equal(prediction_data.X, clean.X)
    assert_array_equal(prediction_data.y, clean.y)


def test_columns_become_features():
    data = read_content("size,kind,y\n1,a,+1\n?,b,-1\n4,,1.0\n9,a,10\n", scale="none")
    assert data.preprocessing.feature_names == ["size", "kind=(missing)", "kind=a", "kind=b"]
    assert_array_equal(data.X, [[1, 0, 1, 0], [4, 0, 0, 1], [4, 1, 0, 0], [9, 0, 1, 0]])
    assert_array_equal(data.y, [1, -1, 1, 10])
    assert data.preprocessing.class_names == ("-1", "+1", "10")
    assert all(fragment in " ".join(data.notes) for fragment in ["last column, 'y'", "One-hot", "median"])


def test_line_numbers_count_titles_blank_lines_and_multiline_cells():
    data = read_content('Title\n\nx,note,y\n1,"two\nlines",a\n\n2,one,b\n3,one,\n4,one,a\n')
    assert_array_equal(data.line_numbers, [4, 7, 9])
    assert any("no label: 1, the first at line 8" in note for note in data.notes)


@pytest.mark.parametrize("row", [0, 1, 20])
@pytest.mark.parametrize("cell", ["oops", "inf", "1e999", "12%", "$$5", '"1,20.5"', '"3,5"', "5 kg"])
def test_invalid_cell_error_has_location(cell, row):
    with pytest.raises(FileFormatError, match=f"line {row + 2}, column 'length'"):
        read_content(CLEAN.replace(f"\n{row}.25,", f"\n{cell},"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no rows"),
        (HEADER, "no rows"),
        ("town\nNew York\nLe Mans\n", "one column"),
        ("".join(f'"{line}"\n' for line in CLEAN.splitlines()), "entire line is quoted"),
        (ARFF_HEADER + BODY + "1,green,2,no\n", "as ARFF: .*green.*line 40"),
        (ARFF_HEADER + BODY + "1,red,2,no,3\n", "as ARFF: .*line 40: 1,red,2,no,3"),
        (ARFF_HEADER.replace("real", "relational") + BODY, "as ARFF: .*type, at line 4"),
        (ARFF_HEADER.replace("@data", ""), "as ARFF: Invalid layout"),
        (ARFF_HEADER, "no rows"),
        (HEADER + "".join(f'\n"{row}"' for row in ROWS), "entire line is quoted"),
        (CLEAN + '"1,red,2,no"\n', "line 32: .*entire line is quoted"),
        (FRAME.replace(3.25, np.inf).to_parquet(), "row 4, column 'length': 'inf'"),
        (CLEAN + "1,red\n", "line 32: expected 4 cells"),
        (CLEAN + '1,red,2,"yes\n2,red,2,no\n', "line 32: .*unbalanced quote"),
        (CLEAN.encode() + b"1,caf\xe9,2,no\n", "line 32: .*UTF-8"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        (CLEAN.replace("legs", "length"), "two columns are named 'length'"),
        (CLEAN.replace("length,", ""), "header is one cell shorter"),
        (CLEAN + "1,red,2,Yes\n", "line 32, column 'sick': 'Yes' also appears as 'yes'"),
        (prepend_column("price", [f"{'$€'[k == 3]}{k}.50" for k in range(30)]), "line 5, .* different unit"),
        (prepend_column("price", [f'"1,{k:03}"' for k in range(30)]).replace(".25", ""), "--decimal"),
        ("400,410,class\n" + "1,2,a\n3,4,b\n" * 9, "--header or --no-header"),
        ("x;y\n950;a\n1.250;b\n", "line 3, column 'x': .*--decimal"),
        ("a,shape,class\n" + "a,round,p\nb,flat,q\n" * 9, "--header or --no-header"),
        (b"PK\x03\x04", "save the table as CSV"),
        (VARIANTS["parquet"][:-20], "as Parquet"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_malformed_file_error_names_cause(text, message):
    with pytest.raises(FileFormatError, match=message):
        read_content(text)


def test_options_resolve_ambiguity():
    assert read_content("400,410,class\n" + "1,2,a\n3,4,b\n" * 9, header=True).preprocessing.label == "class"
    assert_array_equal(read_content("x;y\n1,250;a\n2,500;b\n", decimal=",", scale="none").X, [[1.25], [2.5]])
    doors = prepend_column("doors", ["2", "4", "5more"] * 10)
    names = read_content(doors, categorical=["doors"], ignore=["2", "Color"]).preprocessing.feature_names
    assert names == ["doors=2", "doors=4", "doors=5more", "legs"]


@pytest.mark.parametrize(
    "last",
    [
        [k / 7 for k in range(200)],
        [k % 5 / 4 for k in range(200)],
        [f"n{k}" for k in range(200)],
        ["ok"] * 200,
    ],
)
def test_non_class_last_column_is_rejected(last):
    text = "kind,last\n" + "".join(f"{k % 2},{value}\n" for k, value in enumerate(last))
    with pytest.raises(InputError, match=r"'last', is not a class label.*--label"):
        read_content(text)


def test_rare_categories_are_not_encoded():
    data = read_content("town,y\n" + "".join(f"t{k % 400},{k % 2}\n" for k in range(2000)))
    assert data.X.shape == (2000, 250)
    assert any("250 most frequent" in note for note in data.notes)


def test_prediction_matches_columns_by_name():
    preprocessing = read_content(CLEAN, scale="none").preprocessing
    data = read_prediction_data(
        to_stream("Legs,extra,color,length\n4,x,Red,\n2,y,green,1.5\n"), preprocessing
    )
    assert_array_equal(data.X, [[14.75, 0, 1, 4], [1.5, 0, 0, 2]])
    assert data.y is None
    assert any("'green'" in note for note in data.notes)
    with pytest.raises(InputError, match="missing: 'legs'"):
        read_prediction_data(to_stream("color,length\nred,1\n"), preprocessing)
    with pytest.raises(InputError, match="trained on a table"):
        read_prediction_data(to_stream("1 1:2\n"), preprocessing)


def test_prediction_keeps_rows_without_a_label():
    data = read_prediction_data(
        to_stream(f"{HEADER}\n1,red,2,yes.\n1,red,2,?\n"), read_content(CLEAN).preprocessing
    )
    assert_array_equal(data.y, ["yes", ""])
    assert_array_equal(data.has_label, [True, False])


def test_prediction_without_header_matches_by_position():
    preprocessing = read_content(BODY, label="2", scale="none").preprocessing
    assert_array_equal(read_prediction_data(to_stream("1.5,4,yes\n"), preprocessing).X, [[1.5, 4, 0, 1]])
    assert_array_equal(read_prediction_data(to_stream("1.5,red,4,\n"), preprocessing).X, [[1.5, 4, 0, 0]])
    sparse_data = read_prediction_data(to_stream("2,,,\n" + BODY), preprocessing)
    assert_array_equal(sparse_data.line_numbers, range(1, 32))
    with pytest.raises(InputError, match="4 with the label or 3 without"):
        read_prediction_data(to_stream("1.5,4\n"), preprocessing)


def test_parquet_values_are_exact():
    x = np.random.default_rng(0).normal(size=50) * 10.0 ** np.arange(-25, 25)
    frame = pd.DataFrame({"x": x, "tags": [[1]] * 50, "y": pd.Categorical(["a", "b"] * 25)})
    assert_array_equal(read_content(frame.to_parquet(), scale="none").X[:, 0], x)


@pytest.mark.parametrize("variant", ["gzip", "parquet"])
@pytest.mark.parametrize(
    ("module", "limit", "value"),
    [
        (table_module, "MAX_CELLS", 100),
        (table_module, "MAX_COLUMNS", 3),
        (table_reader, "MAX_TABLE_BYTES", 100),
    ],
)
def test_size_limits(variant, module, limit, value, monkeypatch):
    monkeypatch.setattr(module, limit, value)
    with pytest.raises(TooLargeError, match="limit"):
        read_content(VARIANTS[variant])


def test_write_csv_escapes_formulas():
    out = io.StringIO(newline="")
    write_csv(out, ["=h"], [["=1+1", "@a", "-2+3", " +x", "\ty", "a;=1", "+1", -0.1, "a,b"]])
    assert list(csv.reader(io.StringIO(out.getvalue()))) == [
        ["'=h"],
        ["'=1+1", "'@a", "'-2+3", "' +x", "'\ty", "a;'=1", "+1", "-0.1", "a,b"],
    ]


@pytest.mark.skipif("SVMSOLVE_DATA" not in os.environ, reason="SVMSOLVE_DATA is not set")
@pytest.mark.parametrize(
    ("name", "label", "shape", "classes"),
    [
        ("bank.csv", None, (4521, 51), 2),
        ("winequality-red.csv", None, (1599, 11), 6),
        ("penguins.csv", "species", (344, 11), 3),
        ("adult.data", None, (32561, 108), 2),
    ],
)
def test_public_tables_are_read_unmodified(name, label, shape, classes):
    data = read_training_data(Path(os.environ["SVMSOLVE_DATA"], "csv", name), label=label)
    assert (data.X.shape, len(data.preprocessing.classes)) == (shape, classes)
    assert np.isfinite(data.X).all()


def make_csv_with_footer(footer, labels=("no", "yes")):
    """Rows whose numeric columns sum to 435 and 85."""
    rows = [f"cow{k},{k},{k % 7},{labels[k % 2]}" for k in range(30)]
    return "\n".join(["name,length,legs,sick", *rows, footer])


@pytest.mark.parametrize(
    "text",
    [
        make_csv_with_footer(",435,85,Total"),
        make_csv_with_footer(",14.5,2.8,Average"),
        make_csv_with_footer(",435,85,Gesamt"),
        make_csv_with_footer("Total,435,,15", labels=(0, 1)),
        make_csv_with_footer(",435,85,15", labels=(0, 1)),
    ],
    ids=["total", "average", "another language", "named in another column", "unnamed"],
)
def test_totals_row_is_rejected(text):
    with pytest.raises(FileFormatError, match=r"line 32.*(totals|summary).*delete"):
        read_content(text)


def test_rows_that_only_resemble_totals_are_kept():
    assert len(read_content(make_csv_with_footer("moon,3,4,total", labels=("partial", "total"))).y) == 31
    assert len(read_content(make_csv_with_footer("whale,435,4,yes")).y) == 31
    assert len(read_content(make_csv_with_footer("moon,3,4,total"), categorical=["sick"]).y) == 31
    assert len(read_content(make_csv_with_footer("Total,435,85,")).y) == 30


def test_year_column_is_not_default_label():
    def make_csv_with_years(first):
        return "\n".join(["kind,legs,year", *(f"{first(k)},{k % 7},{2007 + k % 3}" for k in range(30))])

    data = read_content(make_csv_with_years(lambda k: "ab"[k % 2]))
    assert data.preprocessing.label == "kind"
    assert "'year', contains years" in data.notes[0]
    for first in (lambda k: k / 4, lambda k: f"cow{k}"):
        with pytest.raises(InputError, match=r"contains years.*--label"):
            read_content(make_csv_with_years(first))
        assert read_content(make_csv_with_years(first), label="year").preprocessing.classes == (
            2007,
            2008,
            2009,
        )


# Longer than the sample that determines the layout, and than one pyarrow block.
LONG = HEADER + "\n" + BODY * 10


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 1000)
    monkeypatch.setattr(delimited, "MIN_BLOCK_LINES", 2)


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("oops,red,2,no", "line 304, column 'length': 'oops'"),
        ("inf,red,2,no", "line 304, column 'length': 'inf'"),
        ("1,red,2", "line 304: expected 4 cells"),
        ('1,red,2,"no\n2,red,2,no', "line 304: .*unbalanced quote"),
        ('1,red,2,"no\n2,red,2,"no', "line 304: .*unbalanced quote"),
        ('1,"dark\nred",2,no\n1,red,x,no', "line 306, column 'legs': 'x'"),
        ("1,red,2,No", "line 304, column 'sick': 'No' also appears as"),
        ("1,caf\udce9,2,no", "line 304: .*UTF-8"),
        (f"1,{'x' * 140_000},2,no", "line 304: a cell exceeds the limit of 131,072"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_error_after_sample_has_line_number(rows, message, line_end, small_blocks):
    text = f"{LONG}\n,,,\n{rows}\n{BODY}".replace("\n", line_end)
    with pytest.raises(InputError, match=message):
        read_content(text.encode(errors="surrogateescape"))


def test_file_truncated_inside_quotes_is_rejected():
    with pytest.raises(FileFormatError, match=r"line 302: .*unbalanced quote"):
        read_content(LONG + '1,red,2,"ye')


def test_ambiguous_separator_after_sample_is_rejected():
    with pytest.raises(FileFormatError, match=r"line 302, column 'x': '1.250' .*--decimal"):
        read_content("x;y\n" + "950;a\n20;b\n" * 150 + "1.250;b\n")


IRREGULAR_ROWS = [
    "",
    " ",
    ",,,",
    "?,?,?,?",
    "-, red ,None,no",
    '1, "red",2,no',
    '"1","a,b", ?,',
    '1,"a\nb",2,no',
]


@settings(max_examples=60)
@given(st.lists(st.sampled_from([*IRREGULAR_ROWS, ROWS[1]]), max_size=4))
@pytest.mark.extended
def test_rows_after_sample_match_csv_module(rows):
    preprocessing = read_content(CLEAN).preprocessing
    irregular_text = "\n".join([ROWS[0], *rows, ROWS[0]])
    data = read_prediction_data(to_stream(LONG + irregular_text), preprocessing)
    expected_lines, expected_X = [], []
    reader = csv.reader(io.StringIO(irregular_text), skipinitialspace=True)
    line = 302
    for row in reader:
        if "".join(row):
            length, color, legs = (cell.strip() for cell in row[:3])
            length, legs = (np.nan if cell in ("?", "-", "None") else float(cell) for cell in (length, legs))
            expected_lines.append(line)
            expected_X += [*preprocessing.transform({"length": [length], "color": [color], "legs": [legs]})]
        line = 302 + reader.line_num
    assert_array_equal(data.line_numbers[300:], expected_lines)
    assert_array_equal(data.X[300:], expected_X)


@pytest.mark.parametrize(
    "text", [LONG, f"Herd\n\n{LONG}\n,,,\n?,red,NA,no\n", EUROPEAN, LONG + '1,"a\nb",2,no'], ids=range(4)
)
def test_pyarrow_parses_regular_files_without_fallback(text, tmp_path, monkeypatch):
    monkeypatch.delattr(delimited, "_collect_text_columns")
    (tmp_path / "herd.csv").write_text(text)
    with open_input(tmp_path / "herd.csv") as source:
        table = table_reader.read_table(source, delimited.TableOptions(lambda names: ["legs"]))
    assert_array_equal(table.columns["length"][:30], FRAME.length)
    assert table.get_text("legs").values[:7] == list("0123456")


def test_numeric_labels_and_categories_keep_their_text():
    text = "zip,x,y,extra\n" + "01,1,+1,5\n1,2,-1,6\n" * 150
    data = read_content(text, categorical=["zip"], ignore=["extra"])
    assert data.preprocessing.feature_names == ["zip=01", "zip=1", "x"]
    assert data.preprocessing.class_names == ("-1", "+1")
    assert_array_equal(read_prediction_data(to_stream(text), data.preprocessing).X, data.X)


def test_identifier_is_excluded_and_group_id_is_kept():
    assert "Excluded 'ID': it is a row identifier." in read_content(VARIANTS["identifier with repeats"]).notes
    assert (
        "farm_id"
        in read_content(prepend_column("farm_id", [k % 3 for k in range(30)])).preprocessing.feature_names
    )


def test_stored_index_is_excluded_unless_it_is_label():
    indexed = FRAME.set_index("color").to_parquet()
    assert "Excluded 'color': it is the index of a data frame." in read_content(indexed).notes
    assert read_content(indexed, label="color").preprocessing.classes == ("blue", "red")


def test_arff_nominal_numbers_are_categories():
    limit = csv.field_size_limit()
    header = "@relation r\n@attribute a {1,2}\n@attribute b real\n@attribute c {-1,+1}\n@data\n"
    data = read_content(header + "1,?,+1\n\n2,3,-1\n?,5,-1\n", scale="none")
    assert_array_equal(data.X, [[0, 1, 0, 4], [0, 0, 1, 3], [1, 0, 0, 5]])
    assert_array_equal(data.y, [1, -1, -1])
    assert_array_equal(data.line_numbers, [6, 8, 9])
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize(
    ("module", "limit", "value"),
    [(table_module, "MAX_CELLS", 4_000_000), (table_reader, "MAX_TABLE_BYTES", 1 << 24)],
)
@pytest.mark.extended
def test_oversized_compressed_file_is_not_loaded_into_memory(module, limit, value, monkeypatch):
    compressed = gzip.compress((BODY * 50_000).encode(), 1)
    monkeypatch.setattr(module, limit, value)
    monkeypatch.setattr(table_reader, "SPOOL_BYTES", 1 << 20)
    tracemalloc.start()
    try:
        with pytest.raises(TooLargeError, match="limit"):
            read_content(compressed)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < len(BODY) * 50_000 / 2


def test_model_file_passed_as_data_is_detected():
    with pytest.raises(FileFormatError, match="is a model file"):
        read_training_data(Path(__file__).parents[1] / "fixtures" / "version1_table.model")
