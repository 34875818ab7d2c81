"""Resolves column options, and infers whether a column is numeric, categorical or an identifier."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from svmsolve.compute.arrays import Floats
from svmsolve.errors import FileFormatError, InputError
from svmsolve.io.class_labels import LOW_CARDINALITY, is_mostly_unique
from svmsolve.io.messages import format_names, quote_text
from svmsolve.io.tables.table import Table, TextCells
from svmsolve.io.tables.text import (
    MISSING_MARKERS,
    ColumnValues,
    EncodedText,
    fold_value,
    get_default_name,
    mask_present,
    match_columns,
)
from svmsolve.problem.spec import TaskName

IDENTIFIER_NAME = re.compile(r"(?i:(.*[\W_])?id|index|unnamed: 0|__index_level_\d+__)|.*[a-z](Id|ID)")
MAX_COUNTER_RATIO = 1.5  # of the largest row number to the row count; deleted rows leave gaps
IDENTIFIER_REASON = "it is a row identifier"


@dataclass(frozen=True)
class ColumnOptions:
    """The user's options, which identify each column by name or by 1-based position."""

    label: str | None = None
    categorical: Sequence[str] = ()
    ignore: Sequence[str] = ()
    task: TaskName = "classification"
    no_label: bool = False  # for one-class training: a column that resembles a label is a feature

    def select_text_columns(self, names: Sequence[str]) -> list[str]:
        """Return the columns to read as text even if numeric: the categorical ones, and any class label."""
        ignored = set(resolve_columns(self.ignore, names))
        last = [name for name in names if name not in ignored][-1:]
        label = [self.label] if self.label is not None else last if self.task == "classification" else []
        return resolve_columns([*([] if self.task == "regression" else label), *self.categorical], names)

    def find_excluded_columns(self, table: Table) -> dict[str, str]:
        """Map each column that is excluded regardless of its values to the reason."""
        reasons = dict.fromkeys(table.index_columns, "it is the index of a data frame")
        reasons |= {find_column(table, name): "it is listed in --ignore" for name in self.ignore}
        return {name: reasons[name] for name in table.columns if name in reasons}


def find_column(table: Table, key: str) -> str:
    if names := resolve_columns([key], table.columns):
        return names[0]
    raise InputError(f"{table.name} has no column {key!r}; it has {format_names(list(table.columns))}")


def resolve_columns(keys: Sequence[str], names: Collection[str]) -> list[str]:
    """Match each key as a name, or else as a 1-based position. Unmatched keys are skipped."""
    resolved = []
    for key in keys:
        if matches := match_columns([key], names):
            resolved.append(matches[key])
        elif key.isdecimal() and 1 <= int(key) <= len(names):
            resolved.append(list(names)[int(key) - 1])
    return resolved


def parse_column(table: Table, name: str, is_categorical: bool, is_label: bool = False) -> ColumnValues:
    option = f"--categorical {quote_text(name)}"
    if is_label and _has_marker_class(table, name):
        text = table.get_text(name, keep_markers=True)
        if is_categorical or table.is_typed:
            return text
        raise FileFormatError(
            f"{table.name}, {table.describe_row(text.find_first_row('NA'))}, column {quote_text(name)}: "
            f"'NA' may be a class or a missing label; pass {option} for a class, or clear those cells"
        )
    if is_categorical:
        return table.get_text(name)
    if table.is_numeric(name):
        hint = f", or pass {option} to read the column as text"
        return table.parse_numbers(name, hint if is_label else f"{hint} or --ignore to exclude it")
    text = table.get_text(name)
    if not is_mostly_unique(len(text.values), len(text)):
        _reject_near_duplicates(table, name, text)
    return text


def _has_marker_class(table: Table, name: str) -> bool:
    """Whether a marker such as NA may be a class: in a typed format, or among two-letter codes such as EU."""
    if not isinstance(table.columns[name], TextCells):
        return False
    values = set(table.get_text(name, keep_markers=True).values) - {""}
    if table.is_typed:
        return not values.isdisjoint(MISSING_MARKERS)
    return "NA" in values and all(len(text) == 2 and text.isalpha() and text.isupper() for text in values)


def _reject_near_duplicates(table: Table, name: str, text: EncodedText) -> None:
    first_by_key: dict[str, str] = {}
    for value in text.values:
        first = first_by_key.setdefault(fold_value(value), value)
        if first != value:
            rare, frequent = sorted((value, first), key=text.count_values().__getitem__)
            cell = table.describe_cell(name, text.find_first_row(rare))
            raise FileFormatError(
                f"{cell} also appears as {quote_text(frequent)}; "
                f"use one form, or pass --categorical {quote_text(name)} to treat them as distinct"
            )


def count_distinct_integers(values: Floats) -> int:
    """Return 0 if any value is not an integer."""
    distinct = np.unique(values[~np.isnan(values)])
    return len(distinct) if (distinct == np.round(distinct)).all() else 0


def has_identifier_cardinality(distinct_count: int, row_count: int) -> bool:
    return distinct_count == row_count or is_mostly_unique(distinct_count, row_count)


def is_identifier(table: Table, name: str, values: ColumnValues) -> bool:
    """Whether a column has the name of an identifier, and mostly distinct integers."""
    is_index = table.has_header and name == get_default_name(0)
    if isinstance(values, EncodedText) or not (is_index or IDENTIFIER_NAME.fullmatch(name)):
        return False
    present_count = int(np.count_nonzero(mask_present(values)))
    return present_count > 0 and has_identifier_cardinality(count_distinct_integers(values), present_count)


def is_row_counter(values: ColumnValues) -> bool:
    """Whether a column numbers the rows from 0 or 1, in any order and with few gaps, whatever its name."""
    if isinstance(values, EncodedText) or len(values) < LOW_CARDINALITY:
        return False
    is_dense = 0 <= values.min() <= 1 and values.max() <= MAX_COUNTER_RATIO * len(values)
    return bool(is_dense) and count_distinct_integers(values) == len(values)
