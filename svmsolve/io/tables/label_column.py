"""Selects, parses and validates a table's label or target column."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from svmsolve.compute.arrays import Array, Floats
from svmsolve.errors import FileFormatError, InputError
from svmsolve.io.class_labels import find_label_error, get_regression_hint
from svmsolve.io.messages import format_names, quote_text
from svmsolve.io.tables.columns import (
    IDENTIFIER_REASON,
    ColumnOptions,
    find_column,
    is_identifier,
    parse_column,
)
from svmsolve.io.tables.table import Table
from svmsolve.io.tables.text import ColumnValues, EncodedText, mask_present, to_array

YEAR_NAME = re.compile(r"(?i:(.*[\W_])?(year|yr))|.*[a-z]Year")
YEAR = re.compile(r"(1[89]|20)\d\d(\.0)?")
LABEL_NAME = re.compile(r"y|(.*[\W_]|is)?(label|class|target|outcome|outlier|anomaly|fraud)", re.IGNORECASE)


@dataclass(frozen=True)
class LabelColumn:
    """`name` and `values` are None if the table has no label."""

    table: Table  # without the unlabeled rows, unless the task is one_class
    name: str | None
    values: ColumnValues | None
    notes: list[str]
    class_names: dict[Any, str] = field(default_factory=dict)  # each class as it first appears in the file


def read_label(table: Table, options: ColumnOptions, categorical: Collection[str]) -> LabelColumn:
    excluded = options.find_excluded_columns(table)
    candidates = [name for name in table.columns if name not in excluded]
    if options.task == "one_class":
        return _read_one_class_label(table, options, candidates, categorical)
    name, notes = choose_label(table, candidates, options)
    values: ColumnValues
    if options.task == "regression":
        values = _parse_targets(table, name, name in categorical)
    else:
        values = parse_column(table, name, name in categorical, is_label=True)
    _validate_label(table, name, values, options)
    is_present = mask_present(values)
    if not is_present.all():
        first = table.describe_row(int(np.argmin(is_present)))
        notes.append(
            f"Dropped rows with no {_get_noun(options)}: {np.sum(~is_present):,}, the first at {first}."
        )
        table = table.take_rows(is_present)
        values = values[is_present]
    class_names = {} if options.task == "regression" else _find_class_names(table, name, values)
    return LabelColumn(table, name, values, notes, class_names)


def _get_noun(options: ColumnOptions) -> str:
    return "target" if options.task == "regression" else "label"


def _read_one_class_label(
    table: Table, options: ColumnOptions, candidates: list[str], categorical: Collection[str]
) -> LabelColumn:
    """Ambiguity is an error, since a wrong guess would train on a label or drop a feature."""
    if options.label is not None:
        name = find_column(table, options.label)
        note = f"Excluded the label {name!r}: one-class training uses every row."
        return LabelColumn(table, name, table.get_text(name), [note])
    if options.no_label:
        return LabelColumn(table, None, None, [])
    likely_names = dict.fromkeys(
        [*filter(LABEL_NAME.fullmatch, candidates), *candidates[:1], *candidates[-1:]]
    )
    if names := [
        name for name in likely_names if _is_label_like(parse_column(table, name, name in categorical))
    ]:
        raise InputError(
            f"{table.name}: one-class training uses no labels, and {format_names(names)} could be a label; "
            "pass --label COLUMN to exclude it, or --no-label if every column is a feature"
        )
    return LabelColumn(table, None, None, ["Used no column as a label; pass --label to exclude one."])


def _is_label_like(values: ColumnValues) -> bool:
    distinct = _find_distinct_values(values)
    present_count = int(np.count_nonzero(mask_present(values)))
    return len(distinct) > 0 and find_label_error(distinct, present_count, is_explicit=False) is None


def _find_distinct_values(values: ColumnValues) -> Array:
    if isinstance(values, EncodedText):
        return np.array([text for text in values.values if text], object)
    return np.unique(values[~np.isnan(values)])


def _parse_targets(table: Table, name: str, is_categorical: bool) -> Floats:
    if is_categorical:
        raise InputError(f"--categorical lists {quote_text(name)}, but a regression target must be numeric")
    if not table.is_numeric(name):
        row = int(mask_present(table.get_text(name)).argmax())
        raise FileFormatError(
            f"{table.describe_cell(name, row)} is in a text column, but a regression target must be numeric; "
            "choose another column with --label, or omit --task to classify"
        )
    return table.parse_numbers(name)


def _find_class_names(table: Table, name: str, labels: ColumnValues) -> dict[Any, str]:
    if isinstance(labels, EncodedText):
        return {text: text for text in labels.values}
    classes, first_rows = np.unique(labels, return_index=True)
    texts = to_array(table.take_rows(first_rows).get_text(name))
    return dict(zip(classes.tolist(), texts.tolist(), strict=True))


def choose_label(table: Table, names: list[str], options: ColumnOptions) -> tuple[str, list[str]]:
    """Return the label column and notes. The default is the last column, or the first if that has years."""
    if options.label is not None:
        return find_column(table, options.label), []
    noun = _get_noun(options)
    if not names:
        raise InputError(f"{table.name}: every column is excluded, so none can be the {noun}")
    first, last = names[0], names[-1]
    has_year_name = len(table.line_numbers) and YEAR_NAME.fullmatch(last)  # a directory's table has no rows
    if not has_year_name or not all(map(YEAR.fullmatch, filter(None, table.get_text(last).values))):
        return last, [f"Used the last column, {last!r}, as the {noun}; pass --label to choose another."]
    if options.task == "regression" or not _has_text_class_in_every_row(table, first):
        raise InputError(f"{table.name}: the last column, {quote_text(last)}, contains years; pass --label")
    note = f"The last column, {last!r}, contains years, so the first, {first!r}, is the label"
    return first, [f"{note}; pass --label to choose another."]


def _has_text_class_in_every_row(table: Table, name: str) -> bool:
    classes = table.get_text(name).values
    if table.is_numeric(name) or "" in classes or len(classes) < 2:
        return False
    return find_label_error(np.array(classes, object), len(table.line_numbers)) is None


def _validate_label(table: Table, name: str, values: ColumnValues, options: ColumnOptions) -> None:
    """The checks are stricter for a default column than for `options.label`."""
    is_explicit = options.label is not None
    subject = f"column {quote_text(name)}" if is_explicit else f"the last column, {quote_text(name)},"
    noun = "target" if options.task == "regression" else "class label"

    def make_error(reason: str, hint: str = "") -> InputError:
        return InputError(f"{table.name}: {subject} is not a {noun}: {reason}; choose one with --label{hint}")

    row_count = len(table.line_numbers)
    present_count = int(np.count_nonzero(mask_present(values)))
    if present_count == 0 or (not is_explicit and 2 * present_count < row_count):
        raise make_error(f"it is empty in {row_count - present_count:,} of {row_count:,} rows")
    if options.task == "regression":
        if not is_explicit and is_identifier(table, name, values):
            raise make_error(IDENTIFIER_REASON)
        return
    classes = _find_distinct_values(values)
    if len(classes) == 1:
        raise make_error("it is constant")
    if reason := find_label_error(classes, present_count, is_explicit=is_explicit):
        raise make_error(reason, get_regression_hint(classes))
