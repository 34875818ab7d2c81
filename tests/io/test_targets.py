"""Reading regression targets, and files for one-class training."""

import io

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from svmsolve.errors import InputError
from svmsolve.io.data_file import read_prediction_data, read_training_data

SIZES = [1.5 * row + 0.25 for row in range(12)]
PRICES = [1000.5 + 37 * row**2 for row in range(12)]
ARFF = "@relation r\n@attribute size real\n@attribute price real\n@data\n"


def to_stream(content):
    return io.BytesIO(content if isinstance(content, bytes) else content.encode())


def read_regression(content, **options):
    return read_training_data(to_stream(content), task="regression", **options)


def read_one_class(content, **options):
    return read_training_data(to_stream(content), task="one_class", **options)


def format_rows(prices=PRICES, pattern="{},{}\n"):
    return "".join(pattern.format(size, price) for size, price in zip(SIZES, prices, strict=True))


def make_parquet(prices):
    return pd.DataFrame({"size": SIZES, "price": prices}).to_parquet()


def replace_fifth_price(value):
    return [*PRICES[:4], value, *PRICES[5:]]


@pytest.mark.parametrize(
    "content",
    [
        "size,price\n" + format_rows(),
        format_rows(),
        "size;price\n" + format_rows(pattern="{};{}\n").replace(".", ","),
        "size,price\n" + format_rows(pattern='{}," {:e} "\n'),
        ARFF + format_rows(),
        make_parquet(PRICES),
        make_parquet(list(map(str, PRICES))),
        format_rows(pattern="{1} 1:{0}\n"),
    ],
    ids=["csv", "no header", "commas", "quoted", "arff", "parquet", "parquet text", "libsvm"],
)
def test_targets_are_parsed_as_numbers(content):
    data = read_regression(content)
    assert data.y.tolist() == PRICES
    assert read_prediction_data(to_stream(content), data.preprocessing).y.tolist() == PRICES


@pytest.mark.parametrize(
    ("content", "location"),
    [
        ("size,price\n" + format_rows(replace_fifth_price("")), "line 6"),
        ("size,price\n" + format_rows(replace_fifth_price("-")), "line 6"),
        (ARFF + format_rows(replace_fifth_price("?")), "line 9"),
        (make_parquet(replace_fifth_price(None)), "row 5"),
    ],
    ids=["empty", "dash", "arff", "parquet"],
)
def test_row_without_target_is_dropped_and_reported(content, location):
    data = read_regression(content)
    assert data.y.tolist() == PRICES[:4] + PRICES[5:]
    assert f"Dropped rows with no target: 1, the first at {location}." in data.notes


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "size,price\n" + format_rows(replace_fifth_price("ask")),
            "line 6, column 'price': 'ask' is not a finite number",
        ),
        (
            "size,price\n" + format_rows(replace_fifth_price("12 kg")),
            "line 6, column 'price': '12 kg' .*not a finite",
        ),
        ("size,price\n" + format_rows(replace_fifth_price("inf")), "line 6, column 'price': 'inf'"),
        (
            "size,price\n" + format_rows(["low", "high"] * 6),
            "line 2, column 'price': 'low' is in a text column",
        ),
        ("size,price\n" + format_rows() + f"{sum(SIZES)},{sum(PRICES)}\n", "line 14 is a totals row"),
        ("size,id\n" + format_rows(range(12)), "is a row identifier"),
        ("size,year\n" + format_rows([2020, 2021] * 6), "contains years"),
        (ARFF + format_rows(replace_fifth_price("ask")), "line 9"),
        (make_parquet(replace_fifth_price(np.inf)), "row 5, column 'price'"),
        (format_rows(replace_fifth_price("nan"), "{1} 1:{0}\n"), "line 5: 'nan'"),
        (format_rows(replace_fifth_price("?"), "{1} 1:{0}\n"), r"line 5: '\?'"),
    ],
    ids=range(11),
)
def test_invalid_target_error_has_location(content, message):
    with pytest.raises(InputError, match=message):
        read_regression(content)


def test_only_unscaled_libsvm_text_is_scaled_by_default():
    unscaled = format_rows(pattern="{1} 1:{0}\n")
    assert_allclose(read_regression(unscaled).X.ravel(), (SIZES - np.mean(SIZES)) / np.std(SIZES))
    assert_allclose(
        read_one_class(unscaled, keep_origin=True).X.toarray().ravel(), np.divide(SIZES, max(SIZES))
    )
    assert read_regression(unscaled, scale="none").X.data.tolist() == SIZES
    assert read_regression("3.5 1:0.5\n70 1:-2\n").X.data.tolist() == [0.5, -2]
    assert read_regression("3.5 1:40\n70 9000:2\n").X.data.tolist() == [40, 2]


@pytest.mark.parametrize("header", ["size,price\n", ""])
def test_one_class_keeps_every_continuous_column(header):
    data = read_one_class(header + format_rows(), scale="none")
    assert data.y is None
    assert_array_equal(data.X, np.column_stack([SIZES, PRICES]))
    assert_array_equal(read_prediction_data(to_stream(header + format_rows()), data.preprocessing).X, data.X)


def test_one_class_accepts_single_column_and_unlabeled_rows():
    assert read_one_class("size\n" + format_rows(pattern="{}\n"), scale="none").X.ravel().tolist() == SIZES
    assert read_one_class(format_rows(pattern="1:{}\n"), scale="none").X.data.tolist() == SIZES


@pytest.mark.parametrize("labels", [[0, 1] * 6, ["ok", "bad"] * 6, [1] * 12, ["ok", ""] * 6])
@pytest.mark.parametrize(("name", "index"), [("state", 0), ("state", 2), ("is_outlier", 1)])
def test_one_class_rejects_label_like_column(labels, name, index):
    frame = pd.DataFrame({"size": SIZES, "price": PRICES})
    frame.insert(index, name, labels)
    content = frame.to_csv(index=False)
    with pytest.raises(InputError, match=f"'{name}' could be a label"):
        read_one_class(content)
    assert_array_equal(read_one_class(content, label=name, scale="none").X, np.column_stack([SIZES, PRICES]))
    columns = read_one_class(content, no_label=True).preprocessing.features.columns
    assert [column.name for column in columns] == list(frame)
