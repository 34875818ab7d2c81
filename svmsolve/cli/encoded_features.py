"""Applies a pipeline's column encoding to the columns of a table."""

import math
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from svmsolve.compute.arrays import Array, Matrix
from svmsolve.errors import InputError
from svmsolve.io.column_encoding import Category, ColumnEncoding, OneHotInput
from svmsolve.io.messages import format_names
from svmsolve.io.tables.features import CategoricalColumn, NamedFeatures, NumericColumn
from svmsolve.io.tables.text import EncodedText, normalize_cell, normalize_text

PANDAS_MISSING_MARKERS = ("None", "<NA>", "#NA", "-NaN", "-nan")  # `read_csv` has these beside ours


@dataclass(frozen=True)
class EncodedFeatures(NamedFeatures):
    """`columns` only tells the table reader which columns to read as text."""

    encoding: ColumnEncoding = field(kw_only=True)
    categories: dict[str, list[Category]] = field(kw_only=True)  # of each column that `encoding` reads

    @classmethod
    def from_encoding(cls, encoding: ColumnEncoding) -> Self:
        categories: dict[str, list[Category]] = {}
        for column in encoding.columns:
            values = categories.setdefault(encoding.get_input_name(column.source), [])
            values += column.categories if isinstance(column, OneHotInput) else ()
        columns = tuple(
            CategoricalColumn(name, (), 0)
            if any(isinstance(value, str | bool) for value in values)
            else NumericColumn(name, math.nan, 0, 0.0, 1.0)
            for name, values in categories.items()
        )
        return cls(columns, "none", encoding=encoding, categories=categories)

    @property
    def names(self) -> list[str]:
        return self.encoding.feature_names

    def transform(self, table: Any, date_order: str | None = None) -> tuple[Matrix, list[str]]:
        if missing_names := [name for name in self.categories if name not in table]:
            raise InputError(f"columns that the model requires are missing: {format_names(missing_names)}")
        X = np.empty((len(table[self.columns[0].name]), self.encoding.input_count), object)
        for source in {column.source for column in self.encoding.columns}:
            name = self.encoding.get_input_name(source)
            values = table[name]
            X[:, source] = (
                _decode_text(name, values, self.categories[name])
                if isinstance(values, EncodedText)
                else values
            )
        return self.encoding.transform(X), []

    def describe_steps(self) -> list[str]:
        return []


def _decode_text(name: str, text: EncodedText, categories: list[Category]) -> Array:
    """Map each cell to the category that it spells. A missing-value marker becomes NaN, or else None."""
    by_text: dict[str, Category] = {}
    for value in categories:
        if value not in (None, math.nan) and by_text.setdefault(normalize_text(str(value)), value) != value:
            raise InputError(
                f"column {name!r} has two categories that a file spells as {normalize_text(str(value))!r}; "
                "strip its values before fitting, or predict from Python"
            )
    booleans = {str(value).lower(): value for value in categories if isinstance(value, bool)}
    missing = None if None in categories and math.nan not in categories else math.nan

    def decode_cell(cell: str) -> Category:
        if cell in by_text:
            return by_text[cell]
        is_missing = not normalize_cell(cell) or cell in PANDAS_MISSING_MARKERS
        return missing if is_missing else booleans.get(cell.lower(), cell)

    return np.asarray(np.array(list(map(decode_cell, text.values)), object)[text.codes])
