"""Preprocessing for a table's named columns: imputation, scaling and one-hot encoding.

The field names of the two column classes are keys in model files.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np

from svmsolve.compute.arrays import Floats
from svmsolve.compute.threads import map_in_threads
from svmsolve.errors import InputError
from svmsolve.io.class_labels import is_mostly_unique
from svmsolve.io.messages import MAX_LISTED_NAMES, format_names
from svmsolve.io.scaling import SCALES, check_dense_size, check_scale, fit_dense_scaling
from svmsolve.io.tables.dates import infer_date_order, parse_dates
from svmsolve.io.tables.text import (
    ColumnValues,
    EncodedText,
    get_default_name,
    match_categories,
    match_columns,
    normalize_cell,
)
from svmsolve.problem.validation import get_column_names

MAX_CATEGORIES = 250  # enough for all countries
UNKNOWN_CATEGORY = -1
EMPTY_REASON = "it is empty"


@dataclass(frozen=True)
class NumericColumn:
    """One feature: (value − shift) / divisor, where a missing value is imputed as `fill`."""

    name: str
    fill: float
    filled_in_training: int
    shift: float
    divisor: float

    @classmethod
    def fit(cls, name: str, values: Floats, scale: str) -> Self:
        is_missing = np.isnan(values)
        median = float(np.median(values[~is_missing], overwrite_input=True))
        shift, divisor = fit_dense_scaling(np.where(is_missing, median, values)[:, None], scale)
        return cls(name, median, int(is_missing.sum()), float(shift[0]), float(divisor[0]))

    @property
    def names(self) -> list[str]:
        return [self.name]

    def encode_values(self, values: Any, out: Floats) -> str | None:
        """Write the feature to `out`. Return a note if values were imputed."""
        try:
            numbers = np.asarray(values)
            if numbers.dtype.kind not in "biuf":
                text = EncodedText.from_column(values).mask_missing_markers()
                numbers = np.array([float(value or "nan") for value in text.values])[text.codes]
        except ValueError as error:
            raise InputError(f"column {self.name!r} was numeric in training: {error}") from None
        if np.isinf(numbers).any():
            raise InputError(f"column {self.name!r} has an infinite value")
        is_missing = np.isnan(numbers)
        numbers = np.where(is_missing, np.float64(self.fill), numbers)
        numbers -= self.shift
        np.divide(numbers, self.divisor, out=out[:, 0])
        if not is_missing.any():
            return None
        return f"Imputed missing values in {self.name!r} with the training median: {is_missing.sum():,}."


@dataclass(frozen=True)
class CategoricalColumn:
    """One-hot features, where the category "" is the missing value. An unknown value is all zeros."""

    name: str
    categories: tuple[str, ...]
    rare_in_training: int

    @property
    def names(self) -> list[str]:
        return [f"{self.name}={category or '(missing)'}" for category in self.categories]

    def encode_values(self, values: Any, out: Floats) -> str | None:
        """Write the features to `out`, which is zeroed. Return a note if any value is unknown."""
        text = EncodedText.from_column(values)
        indices: dict[str | None, int] = {category: k for k, category in enumerate(self.categories)}
        matches = match_categories(text.values, set(self.categories))
        codes = np.array([indices.get(match, UNKNOWN_CATEGORY) for match in matches], np.intp)[text.codes]
        known_rows = np.flatnonzero(codes != UNKNOWN_CATEGORY)
        out[known_rows, codes[known_rows]] = 1.0
        if len(known_rows) == len(codes):
            return None
        unmatched = (value for value, match in zip(text.values, matches, strict=True) if match is None)
        unknown = format_names(sorted({normalize_cell(value) or "(missing)" for value in unmatched}))
        return f"In {self.name!r}, {len(codes) - len(known_rows):,} of the rows match no category: {unknown}."


@dataclass(frozen=True)
class NamedFeatures:
    columns: tuple[NumericColumn | CategoricalColumn, ...]
    scale: str
    excluded: tuple[tuple[str, str], ...] = ()  # each excluded column and the reason
    dates: tuple[tuple[str, str | None], ...] = ()  # each date column and its order in the training file
    splits_mixed_whitespace: bool = True  # False for a model from 0.2.0, which split such lines at tabs only

    @classmethod
    def fit(
        cls,
        table: Mapping[str, ColumnValues],
        scale: str,
        excluded: Iterable[tuple[str, str]] = (),
        dates: tuple[tuple[str, str | None], ...] = (),
    ) -> Self:
        """In a float column, NaN is a missing value."""
        check_scale(scale)
        days = {name: parse_dates(name, EncodedText.from_column(table[name]), order) for name, order in dates}
        table = {**table, **days}
        results = map_in_threads(lambda name: _fit_column(name, table[name], scale), list(table))
        columns = [result for result in results if not isinstance(result, str)]
        reasons = list(excluded)
        reasons += [
            (name, result) for name, result in zip(table, results, strict=True) if isinstance(result, str)
        ]
        if not columns:
            details = "".join(f"; excluded {name!r}: {reason}" for name, reason in reasons[:MAX_LISTED_NAMES])
            raise InputError(f"no column is usable as a feature{details}")
        return cls(tuple(columns), scale, tuple(reasons), dates)

    @property
    def names(self) -> list[str]:
        return [name for column in self.columns for name in column.names]

    def transform(self, table: Any, date_order: str | None = None) -> tuple[Floats, list[str]]:
        """Return X and notes for a data frame or a mapping of names to columns. Extra columns are ignored."""
        table_keys = list(table) if hasattr(table, "keys") else get_column_names(table)
        if table_keys is None:
            raise InputError("this model matches columns by name; pass a data frame as X")
        # pandas numbers the columns of a file without a header from 0.
        keys = {get_default_name(key) if isinstance(key, int) else str(key): key for key in table_keys}
        if len(keys) < len(table_keys):
            raise InputError("two columns have the same name")
        matches = match_columns([column.name for column in self.columns], keys)
        if missing_names := [column.name for column in self.columns if column.name not in matches]:
            raise InputError(f"columns that the model requires are missing: {format_names(missing_names)}")
        inputs = [table[keys[matches[column.name]]] for column in self.columns]
        shape = len(inputs[0]), len(self.names)
        if any(len(values) != shape[0] for values in inputs):
            raise InputError("the columns differ in length")
        check_dense_size(*shape, "encoding")
        X = np.zeros(shape)
        notes = []
        dates = dict(self.dates)
        start = 0
        for column, values in zip(self.columns, inputs, strict=True):
            stop = start + len(column.names)
            if column.name in dates:
                text = EncodedText.from_column(values).mask_missing_markers()
                order = date_order or infer_date_order(text.values) or dates[column.name]
                values = parse_dates(column.name, text, order)
            notes.append(column.encode_values(values, X[:, start:stop]))
            start = stop
        return X, [note for note in notes if note]

    def describe_steps(self) -> list[str]:
        numeric = [column for column in self.columns if isinstance(column, NumericColumn)]
        categorical = [column for column in self.columns if isinstance(column, CategoricalColumn)]
        steps = [f"Excluded {name!r}: {reason}." for name, reason in self.excluded]
        if self.dates:
            steps.append(f"Converted dates to days since 1970: {format_names(list(dict(self.dates)))}.")
        if names := [column.name for column in categorical]:
            count = sum(len(column.categories) for column in categorical)
            steps.append(f"One-hot encoded {format_names(names)}: {count:,} features.")
        for column in (column for column in categorical if column.rare_in_training):
            kept = f"Kept the {len(column.categories)} most frequent values of {column.name!r}"
            steps.append(f"{kept}; the other {column.rare_in_training:,} have no feature.")
        if names := [column.name for column in numeric if column.filled_in_training]:
            count = sum(column.filled_in_training for column in numeric)
            steps.append(f"Imputed missing values with the median, {count:,} in all: {format_names(names)}.")
        if numeric and self.scale != "none":
            steps.append(f"Scaled each numeric column {SCALES[self.scale]}.")
        return steps

    def to_dict(self) -> dict[str, Any]:
        return {
            "kind": "named",
            "columns": [_encode_column(column) for column in self.columns],
            "scale": self.scale,
            "left_out": dict(self.excluded),
            "dates": dict(self.dates),
            "splits_mixed_whitespace": self.splits_mixed_whitespace,
        }

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        check_scale(fields["scale"])
        if not fields["columns"]:
            raise InputError("columns is empty")
        columns = tuple(map(_decode_column, fields["columns"]))
        excluded, dates = tuple(fields["left_out"].items()), tuple(fields.get("dates", {}).items())
        return cls(columns, fields["scale"], excluded, dates, bool(fields.get("splits_mixed_whitespace")))


def _fit_column(name: str, values: ColumnValues, scale: str) -> NumericColumn | CategoricalColumn | str:
    """Return the column's encoder, or the reason to exclude it."""
    if not isinstance(values, EncodedText):
        return EMPTY_REASON if np.isnan(values).all() else NumericColumn.fit(name, values, scale)
    counts = values.count_values()
    present_count = len(values) - counts.get("", 0)
    if present_count == 0:
        return EMPTY_REASON
    if is_mostly_unique(len(counts) - ("" in counts), present_count):
        return "most of its values are distinct, like identifiers"
    frequent = sorted(counts, key=lambda text: (-counts[text], text))[:MAX_CATEGORIES]
    return CategoricalColumn(name, tuple(sorted(frequent)), len(counts) - len(frequent))


def _encode_column(column: NumericColumn | CategoricalColumn) -> dict[str, Any]:
    return {key: list(value) if isinstance(value, tuple) else value for key, value in asdict(column).items()}


def _decode_column(fields: dict[str, Any]) -> NumericColumn | CategoricalColumn:
    name = str(fields["name"])
    if "categories" in fields:
        return CategoricalColumn(name, tuple(map(str, fields["categories"])), int(fields["rare_in_training"]))
    fill, shift, divisor = (float(fields[key]) for key in ("fill", "shift", "divisor"))
    if not all(map(math.isfinite, (fill, shift, divisor))) or divisor == 0:
        raise InputError(f"the scaling of {name!r} is not finite")
    return NumericColumn(name, fill, int(fields["filled_in_training"]), shift, divisor)
