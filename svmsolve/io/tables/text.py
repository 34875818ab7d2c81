"""Text columns: normalization, approximate matching and dictionary encoding."""

import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from svmsolve.compute.arrays import Array, Floats

MISSING_MARKERS = frozenset({"", "?", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "\\N"})
PADDING = " \t\r\n\0\xa0\u200b\u3000\ufeff"
REMOVE_QUOTES = str.maketrans("", "", "'\"\\")


def normalize_text(text: str) -> str:
    return unicodedata.normalize("NFC", text).strip(PADDING)


def normalize_cell(text: str) -> str:
    """Like `normalize_text`, but return "" for a missing-value marker."""
    text = normalize_text(text)
    return "" if text in MISSING_MARKERS else text


def fold_value(text: str) -> str:
    """Return a key that is equal for `Yes`, `yes` and `yes.`, and for `3` and `3.0`."""
    return re.sub(r"(?<=[^.])\.0*$", "", unicodedata.normalize("NFKC", text).casefold())


def _fold_name(text: str) -> str:
    """Return a key that is equal for `Body Mass` and `body_mass`."""
    return re.sub(r"[\s_]+", "", unicodedata.normalize("NFKC", text).casefold())


def _find_matches(
    texts: Iterable[str], candidates: Iterable[str], fold: Callable[[str], str]
) -> list[str | None]:
    """Match each text to an equal candidate, or else to the only one with the same `fold` key, or to None.

    Quotes and backslashes are ignored, since models from 0.2.0 retain some from ARFF files.
    """
    exact = set(candidates)
    by_key: dict[str, str | None] = {}
    for candidate in exact:
        key = fold(candidate.translate(REMOVE_QUOTES))
        by_key[key] = None if key in by_key else candidate
    return [text if text in exact else by_key.get(fold(text.translate(REMOVE_QUOTES))) for text in texts]


def match_categories(texts: Iterable[str], categories: Collection[str]) -> list[str | None]:
    """Return each text's category, or None. A marker such as NA is missing, unless it is a category."""
    cells = (text if text in categories else normalize_cell(text) for text in texts)
    return _find_matches(cells, categories, fold_value)


def match_columns(expected_names: Sequence[str], table_names: Iterable[str]) -> dict[str, str]:
    """Map each expected name that the table has to the table's own name for that column."""
    reserved = set(expected_names)
    matches = zip(expected_names, _find_matches(expected_names, table_names, _fold_name), strict=True)
    return {name: match for name, match in matches if match and (match == name or match not in reserved)}


def get_default_name(column_index: int) -> str:
    return f"column {column_index + 1}"


@dataclass(frozen=True)
class EncodedText:
    """A dictionary-encoded column, so that a rule runs once per distinct value.

    Row i is `values[codes[i]]`. Every value is normalized and occurs in some row; "" is missing.
    """

    values: list[str]
    codes: Array

    @classmethod
    def from_codes(cls, dictionary: Sequence[object], codes: Array) -> Self:
        """Drop unused entries of `dictionary`, and merge those that are equal after normalization."""
        code_by_text: dict[str, int] = {}
        new_codes = np.zeros(len(dictionary), np.int32)
        for code in np.flatnonzero(np.bincount(codes)).tolist():
            text = "" if dictionary[code] is None else normalize_text(str(dictionary[code]))
            new_codes[code] = code_by_text.setdefault(text, len(code_by_text))
        return cls(list(code_by_text), new_codes[codes])

    @classmethod
    def from_column(cls, column: Any) -> Self:
        """`column` is a sequence, a pandas series or an Arrow array."""
        if isinstance(column, cls):
            return column
        if hasattr(column, "notna"):  # pandas has several kinds of missing value
            column = column.astype(object).where(column.notna(), None)
        column = column.to_pylist() if hasattr(column, "to_pylist") else column  # unwraps Arrow scalars
        code_by_cell: dict[object, int] = {}
        codes = np.array([code_by_cell.setdefault(cell, len(code_by_cell)) for cell in column], np.int32)
        return cls.from_codes(list(code_by_cell), codes)

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: Array) -> Self:
        return self.from_codes(self.values, self.codes[rows])

    def mask_missing_markers(self) -> Self:
        """Replace each marker such as NA with ""."""
        return self.from_codes(list(map(normalize_cell, self.values)), self.codes)

    def count_values(self) -> dict[str, int]:
        return dict(zip(self.values, np.bincount(self.codes).tolist(), strict=True))

    def find_first_row(self, text: str) -> int:
        return int(np.argmax(self.codes == self.values.index(text)))


type ColumnValues = Floats | EncodedText


def to_array(values: ColumnValues) -> Array:
    return (
        np.asarray(np.array(values.values, str)[values.codes]) if isinstance(values, EncodedText) else values
    )


def mask_present(values: ColumnValues) -> Array:
    """True for each row whose value is not missing."""
    if isinstance(values, EncodedText):
        return np.asarray(np.array([text != "" for text in values.values])[values.codes])
    return ~np.isnan(values)
