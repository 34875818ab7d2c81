"""Parses a column of dates or timestamps with pandas, once the order of day and month is known."""

import re
from collections.abc import Sequence

import numpy as np

from svmsolve.compute.arrays import Floats
from svmsolve.errors import FileFormatError
from svmsolve.io.messages import quote_text
from svmsolve.io.tables.text import EncodedText

# Day and month in either order, and then a year. 1.2.10 is a version number.
NUMERIC_DATE = re.compile(r"(?!\d\.\d+\.\d\d\b|\d+\.\d\.\d\d\b)(\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{4}|\d\d)\b")
MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
ANY_DATE = re.compile(
    rf"(?i){NUMERIC_DATE.pattern}|[12]\d{{3}}([-/.]\d\d?[-/.]\d\d?(?!\d)|-[01]\d$)"
    rf"|([a-z]+,? )?(\d\d?[a-z.]*[- ]{MONTH},?[- ]\d\d|{MONTH}[- ](\d\d?[a-z]*,? )?\d{{4}})"
)
SAMPLE_VALUES = 100


def is_date_column(column: EncodedText) -> bool:
    sample = list(filter(None, column.values[:SAMPLE_VALUES]))
    return 2 * sum(ANY_DATE.match(text) is not None for text in sample) > len(sample)


def infer_date_order(values: Sequence[str]) -> str | None:
    """Return the order that a field above 12 implies. 24-01-31 implies none: its year may be first."""
    for match in filter(None, map(NUMERIC_DATE.match, values)):
        first, separator, second, year = match.groups()
        if max(int(first), int(second)) > 12 and (separator != "-" or len(year) == 4):
            return "dmy" if int(first) > 12 else "mdy"
    return None


def parse_dates(name: str, column: EncodedText, order: str | None) -> Floats:
    """Return each row's time in days since 1970 (UTC), or NaN if it is missing."""
    import pandas as pd

    values = np.array(column.values, object)
    needs_order = np.array([bool(NUMERIC_DATE.match(text)) for text in values], bool)
    is_date = np.array([bool(ANY_DATE.match(text)) for text in values], bool)
    days = np.full(len(values), np.nan)
    # pandas would apply `dayfirst` to dates that start with the year too.
    for subset, subset_order in (needs_order, order), (is_date & ~needs_order, None):
        options = {"dayfirst": subset_order == "dmy", "yearfirst": subset_order == "ymd"}
        times = pd.to_datetime(values[subset], format="mixed", errors="coerce", utc=True, **options)
        days[subset] = (times.tz_localize(None).to_numpy() - np.datetime64(0, "s")) / np.timedelta64(1, "D")
    is_swapped = np.array([infer_date_order([text]) not in (None, order) for text in values], bool)
    for is_invalid, reason in (
        (np.isnan(days) & (values != ""), "is not a date; fix or clear the cell, or pass --categorical"),
        (needs_order & (order is None), "has an ambiguous day and month; pass --date-order dmy, mdy or ymd"),
        (is_swapped & (order != "ymd"), f"is not in the order {order}; check the cell, or pass --date-order"),
    ):
        if is_invalid.any():
            raise FileFormatError(
                f"in column {quote_text(name)}, {quote_text(values[is_invalid][0])} {reason}"
            )
    return np.asarray(days[column.codes])
