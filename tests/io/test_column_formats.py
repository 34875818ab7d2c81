"""Dates, formatted numbers, row numbers and missing-value markers, each compared with a plain file."""

import io
from datetime import date, datetime, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from command_line import run_cli
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import svmsolve
from svmsolve import FileFormatError
from svmsolve.io.data_file import read_prediction_data, read_training_data
from svmsolve.io.preprocessing import Preprocessing

DAYS = [date(2023, 12, 1) + timedelta(days=4 * index) for index in range(20)]
DAY_NUMBERS = [(day - date(1970, 1, 1)).days for day in DAYS]
WEKA_SAMPLES = Path("/usr/share/doc/weka/examples")  # from Debian's package weka


def create_csv(cells, delimiter=",", name="value"):
    rows = [f'"{cell}"{delimiter}{"ab"[index % 2]}' for index, cell in enumerate(cells)]
    return "\n".join([f"{name}{delimiter}kind", *rows])


def open_text(text):
    return io.BytesIO(text if isinstance(text, bytes) else text.encode())


def read_unscaled(text, **options):
    return read_training_data(open_text(text), scale="none", **options)


@pytest.mark.parametrize(
    "pattern",
    [
        *("%Y-%m-%d", "%Y/%m/%d", "%Y-%m-%dT00:00:00Z", "%Y-%m-%d 02:00+02:00", "%d/%m/%Y", "%m/%d/%Y"),
        *("%d.%m.%Y", "%d-%m-%Y", "%m/%d/%y", "%d.%m.%y", "%d/%m/%Y 00:00", "%m/%d/%Y 12:00 AM"),
        *("%d %b %Y", "%d-%b-%y", "%B %d, %Y", "%A, %d %B %Y"),
    ],
)
def test_date_is_one_numeric_feature(pattern):
    text = create_csv(day.strftime(pattern) for day in DAYS)
    data = read_unscaled(text)
    assert_array_equal(data.X[:, 0], DAY_NUMBERS)
    saved = Preprocessing.from_dict(data.preprocessing.to_dict())
    first_row = "\n".join(text.splitlines()[:2])  # 1 December is ambiguous, so the training order applies
    assert_array_equal(read_prediction_data(open_text(first_row), saved).X, [DAY_NUMBERS[:1]])


def test_ambiguous_dates_require_date_order():
    text = create_csv(f"{day:02}/03/2024" for day in range(1, 13))
    with pytest.raises(FileFormatError, match=r"'01/03/2024' has an ambiguous .*--date-order"):
        read_unscaled(text)
    assert_array_equal(np.diff(read_unscaled(text, date_order="dmy").X[:3, 0]), [1, 1])
    assert_array_equal(np.diff(read_unscaled(text, date_order="mdy").X[:3, 0]), [31, 29])
    year_first = create_csv(day.strftime("%y-%m-%d") for day in DAYS)
    with pytest.raises(FileFormatError, match="--date-order"):
        read_unscaled(year_first)
    assert_array_equal(read_unscaled(year_first, date_order="ymd").X[:, 0], DAY_NUMBERS)


@pytest.mark.parametrize(
    ("cell", "reason"),
    [("12/25/2023", "not in the order dmy"), ("soon", "not a date"), ("31/02/2024", "not a date")],
)
def test_invalid_date_error_quotes_cell(cell, reason):
    with pytest.raises(FileFormatError, match=f"'{cell}' is {reason}"):
        read_unscaled(create_csv([*(day.strftime("%d/%m/%Y") for day in DAYS), cell]))


def test_date_types_of_frames_and_parquet():
    frame = pd.DataFrame({"value": DAYS, "kind": ["a", "b"] * 10})
    noon = frame.assign(value=[datetime(day.year, day.month, day.day, 12) for day in DAYS])
    data = read_unscaled(frame.to_parquet())
    assert_array_equal(data.X[:, 0], DAY_NUMBERS)
    for table in noon, pa.table(noon), noon.astype(str):
        assert_array_equal(data.preprocessing.transform(table)[:, 0], np.add(DAY_NUMBERS, 0.5))


def test_missing_date_is_the_median_and_categorical_keeps_text():
    assert read_unscaled(create_csv([*DAYS[:5], "NA"])).X[5, 0] == DAY_NUMBERS[2]
    assert read_unscaled(create_csv(DAYS[:3] * 4), categorical=["value"]).X.shape == (12, 3)
    assert read_unscaled(create_csv(["1.2.10", "1.3.11", "2.0.12"] * 4)).X.shape == (12, 3)


def test_model_extrapolates_to_later_dates(tmp_path):
    lines = ["day,load,sales", *(f"{day},{index % 3},{7 * index}" for index, day in enumerate(DAYS))]
    (tmp_path / "early.csv").write_text("\n".join(lines[:16]))
    model = tmp_path / "sales.model"
    run_cli(f"train {tmp_path / 'early.csv'} --task regression --epsilon 0 --folds 3 -o {model}")
    later = pd.DataFrame({"day": DAYS[15:], "load": 1})
    assert_allclose(svmsolve.load(model).predict(later), 7 * np.arange(15, 20), atol=1e-6)


NUMBER_FORMATS = {
    "dollars": (",", lambda text: f"${text}"),
    "accounting": (",", lambda text: f"(${text[1:]})" if text[0] == "-" else f"${text}"),
    "euros": (";", lambda text: text.translate(str.maketrans(",.", ".,")) + " €"),
    "narrow spaces": (";", lambda text: text.translate(str.maketrans(",.", "\u202f,"))),
    "spaces between tabs": ("\t", lambda text: text.replace(",", " ")),
    "apostrophes": (",", lambda text: text.replace(",", "'")),
}


@pytest.mark.parametrize("style", NUMBER_FORMATS)
@given(st.lists(st.integers(-(10**11), 10**11), min_size=4, max_size=5))
@pytest.mark.sampled(1)
def test_formatted_numbers_equal_plain_numbers(style, cents):
    delimiter, format_number = NUMBER_FORMATS[style]
    text = create_csv((format_number(f"{value / 100:,.2f}") for value in cents), delimiter)
    assert_array_equal(read_unscaled(text, header=True).X[:, 0], np.divide(cents, 100))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["7,380,500", "1,200", "12", "5"], [7_380_500, 1200, 12, 5]),
        (["1,23,456", "1,200", "12", "5"], [123_456, 1200, 12, 5]),
        (["12%", "0.5%", "100%", "-3%"], [0.12, 0.005, 1, -0.03]),
        (["$5", "6", "7", "8"], [5, 6, 7, 8]),
    ],
)
def test_thousands_percentages_and_a_single_currency_sign(cells, expected):
    assert_allclose(read_unscaled(create_csv(cells)).X[:, 0], expected, rtol=1e-15)


@pytest.mark.parametrize("header", ["", "No.,size,kind\n"])
@pytest.mark.parametrize(
    "numbers", [range(30), range(1, 31), [*range(1, 20), *range(25, 36)], range(30, 0, -1)]
)
def test_first_column_of_row_numbers_is_excluded(header, numbers):
    rows = (f"{number},{index % 7}.5,{'ab'[index > 14]}" for index, number in enumerate(numbers))
    data = read_unscaled(header + "\n".join(rows))
    assert_array_equal(data.X[:, 0], np.arange(30) % 7 + 0.5)
    assert any("it is a row identifier" in note for note in data.notes)


def test_time_step_of_a_regression_is_a_feature():
    text = "step,load,sales\n" + "\n".join(f"{step},{step % 4},{2 * step}.5" for step in range(30))
    assert read_unscaled(text, task="regression").X.shape == (30, 2)


@pytest.mark.parametrize("header", ["", "a   b  c\tkind\n"])
def test_mixed_whitespace_is_one_delimiter(header):
    data = read_unscaled(header + "1.5   8   30.0\tp\n2.5   4   9.0\tq\n" * 2)
    assert_array_equal(data.X, [[1.5, 8, 30], [2.5, 4, 9]] * 2)


def test_tab_separated_text_keeps_its_spaces():
    data = read_unscaled("town\tsize\tkind\n" + "New York\t1\tp\nLe Mans\t2\tq\n" * 2)
    assert data.preprocessing.feature_names == ["town=Le Mans", "town=New York", "size"]


def test_totals_row_error_replaces_cell_error():
    rows = [f"{index},{DAYS[index]},{index + 0.5}" for index in range(12)]
    with pytest.raises(FileFormatError, match=r"line 14.*totals row") as error:
        read_unscaled("\n".join(["id,sold,price", *rows, "Total,,72"]), task="regression")
    assert "--ignore" not in str(error.value)


REGIONS = ["EU", "NA", "AS"] * 4
REGION_ROWS = "".join(f"{index}.5,{region}\n" for index, region in enumerate(REGIONS))
REGION_ARFF = f"@relation r\n@attribute size real\n@attribute region {{EU,NA,AS}}\n@data\n{REGION_ROWS}"
REGION_PARQUET = pd.DataFrame({"size": np.arange(12) + 0.5, "region": REGIONS}).to_parquet()


@pytest.mark.parametrize("content", [REGION_ARFF, REGION_PARQUET], ids=["arff", "parquet"])
def test_na_is_a_class_in_a_typed_format(content):
    data = read_unscaled(content)
    assert data.y.tolist() == REGIONS
    for test_file in content, f"size,region\n{REGION_ROWS}":
        assert read_prediction_data(open_text(test_file), data.preprocessing).y.tolist() == REGIONS


def test_na_among_two_letter_codes_in_csv_requires_categorical():
    text = f"size,region\n{REGION_ROWS}"
    with pytest.raises(FileFormatError, match="line 3, column 'region': 'NA' may be a class"):
        read_unscaled(text)
    assert read_unscaled(text, categorical=["region"]).y.tolist() == REGIONS
    assert read_unscaled(text.replace("EU", "Europe")).y.tolist() == ["Europe", "AS"] * 4


def test_arff_syntax_that_weka_accepts():
    data = read_unscaled(
        "@relation 'a herd' % of cows\n"
        '@attribute "net mass"\tinteger % in kg\n'
        "@attribute 'coat' {'it\\'s red', bléu,  '5% grey'}\n"
        '@attribute born date "dd/MM/yyyy"\n'
        "@attribute kind {a, b}\n"
        "@data\n"
        "1.5, 'it\\'s red', 01/02/1970, a % the first\n"
        "2\tbléu\t'02/02/1970'\tb\n"
        "{0 ?, 1 '5% grey', 2 03/02/1970}\n"
    )
    names = ["net mass", "coat=5% grey", "coat=bléu", "coat=it's red", "born"]
    assert data.preprocessing.feature_names == names
    assert_array_equal(data.X, [[1.5, 0, 0, 1, 31], [2, 0, 1, 0, 32], [1.75, 1, 0, 0, 33]])
    assert (data.y.tolist(), data.line_numbers.tolist()) == (["a", "b", "a"], [7, 8, 9])


@pytest.mark.skipif(not WEKA_SAMPLES.is_dir(), reason="Weka's sample files are not installed")
@pytest.mark.parametrize(
    ("name", "row_count", "class_count"),
    [
        ("soybean", 683, 19),
        ("credit-g", 1000, 2),
        ("labor", 57, 2),
        ("vote", 435, 2),
        ("supermarket", 4627, 2),
    ],
)
@pytest.mark.sampled(2)
def test_weka_sample_is_read(name, row_count, class_count):
    data = read_training_data(WEKA_SAMPLES / f"{name}.arff")
    assert (len(data.X), len(data.preprocessing.classes)) == (row_count, class_count)
