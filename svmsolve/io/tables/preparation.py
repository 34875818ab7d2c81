"""Converts a table to features and labels, for training or for prediction."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from svmsolve.compute.arrays import Array, Floats
from svmsolve.errors import FileFormatError, InputError
from svmsolve.io.input_file import InputFile
from svmsolve.io.messages import quote_text
from svmsolve.io.preprocessing import PreparedFile, Preprocessing, drop_if_unlabeled
from svmsolve.io.tables.columns import (
    IDENTIFIER_REASON,
    ColumnOptions,
    find_column,
    is_identifier,
    is_row_counter,
    parse_column,
    resolve_columns,
)
from svmsolve.io.tables.dates import infer_date_order, is_date_column
from svmsolve.io.tables.delimited import TableOptions
from svmsolve.io.tables.features import CategoricalColumn, NamedFeatures
from svmsolve.io.tables.label_column import read_label
from svmsolve.io.tables.reader import read_table
from svmsolve.io.tables.table import SUMMARY_WORD, Table
from svmsolve.io.tables.text import (
    ColumnValues,
    EncodedText,
    match_categories,
    match_columns,
    normalize_cell,
    to_array,
)

FOOTER_ROWS = 5  # a total, an average and a few more
MIN_SUM_TERMS = 5  # with fewer, one value is often the sum of the others by chance
SUM_TOLERANCE = 1e-4  # relative; a spreadsheet saves values at display precision


def read_training_table(
    source: InputFile,
    options: ColumnOptions,
    header: bool | None,
    decimal: str | None,
    date_order: str | None,
    scale: str,
    keep_raw: bool,
) -> PreparedFile:
    table = read_table(source, TableOptions(options.select_text_columns, header, decimal))
    if len(table.columns) == 1 and not (options.task == "one_class" and table.is_numeric(*table.columns)):
        raise FileFormatError(
            f"{table.name} has one column; separate columns with commas, semicolons, tabs, | or spaces"
        )
    categorical = {find_column(table, name) for name in options.categorical}
    notes = list(table.notes)
    if not table.has_header:
        notes.append("The file has no header, so its columns are named 'column 1', 'column 2' and so on.")
    label = read_label(table, options, categorical)
    table = label.table
    y = None if label.values is None else to_array(label.values)
    if y is not None and options.task == "classification" and label.name not in categorical:
        _reject_summary_class(table, str(label.name), y)

    excluded = {
        name: reason for name, reason in options.find_excluded_columns(table).items() if name != label.name
    }
    names = [name for name in table.columns if name != label.name and name not in excluded]
    categorical |= table.categorical_columns
    columns = {name: parse_column(table, name, name in categorical) for name in names}
    # In regression, a named first column may be a time step, which is a feature.
    allows_counter = len(names) > 1 and (options.task != "regression" or not table.has_header)
    for name in names:
        is_counter = allows_counter and name == next(iter(table.columns)) and is_row_counter(columns[name])
        if is_counter or is_identifier(table, name, columns[name]):
            excluded[name] = IDENTIFIER_REASON
            del columns[name]
    dates = tuple(
        (name, date_order or infer_date_order(values.values))
        for name, values in columns.items()
        if isinstance(values, EncodedText) and name not in categorical and is_date_column(values)
    )
    _reject_totals_row(table, columns | ({} if label.values is None else {str(label.name): label.values}))
    try:
        features = NamedFeatures.fit(columns, scale, excluded.items(), dates)
        X = features.transform(columns, date_order)[0]
    except InputError as error:
        raise type(error)(f"{table.name}: {error}") from None
    classes = tuple(sorted(label.class_names))
    class_names = tuple(label.class_names[value] for value in classes)
    positional_names = () if table.has_header else tuple(table.columns)
    preprocessing = Preprocessing(features, classes, class_names, label.name, positional_names, options.task)
    notes += label.notes + preprocessing.describe_steps()
    prepared = PreparedFile(X, drop_if_unlabeled(y), table.line_numbers, preprocessing, notes)
    return replace(prepared, raw_features=columns) if keep_raw else prepared


def _reject_summary_class(table: Table, label: str, y: Array) -> None:
    """Reject a class such as Total or Average whose only row is in the footer."""
    for row in range(max(len(y) - FOOTER_ROWS, FOOTER_ROWS), len(y)):
        if SUMMARY_WORD.fullmatch(str(y[row])) and np.sum(y == y[row]) == 1:
            raise FileFormatError(
                f"{table.describe_cell(label, row)} marks a summary row; delete the row, "
                f"or pass --categorical {quote_text(label)} if it is a class"
            )


def _reject_totals_row(table: Table, columns: Mapping[str, ColumnValues]) -> None:
    """Reject a row that sums the others: in one column if a cell says Total, and otherwise in most."""
    names_by_row: dict[int, list[str]] = {}
    numeric = {name: values for name, values in columns.items() if not isinstance(values, EncodedText)}
    for name, values in numeric.items():
        if (row := _find_sum_row(values)) is not None:
            names_by_row.setdefault(row, []).append(name)
    for row, names in names_by_row.items():
        has_summary_word = any(SUMMARY_WORD.fullmatch(table.get_cell(name, row)) for name in table.columns)
        present_count = sum(not np.isnan(values[row]) for values in numeric.values())
        is_first_or_footer = row == 0 or row >= len(table.line_numbers) - FOOTER_ROWS
        if has_summary_word or (is_first_or_footer and len(names) >= 2 and 2 * len(names) >= present_count):
            raise FileFormatError(
                f"{table.name}, {table.describe_row(row)} is a totals row: "
                f"its {quote_text(names[0])} is the sum of the other rows; delete the row"
            )


def _find_sum_row(values: Floats) -> int | None:
    """Return the row whose value is the sum of the others, and larger in magnitude than each."""
    magnitudes = np.fmax(np.abs(values), 0)  # a missing value counts as 0
    if np.count_nonzero(magnitudes) <= MIN_SUM_TERMS:
        return None
    row = int(magnitudes.argmax())
    ratio = np.nansum(values / values[row]) - 1  # of the other rows' sum to this row's value
    return row if abs(ratio - 1) <= SUM_TOLERANCE and np.sum(magnitudes == magnitudes[row]) == 1 else None


def read_prediction_table(
    source: InputFile,
    preprocessing: Preprocessing,
    header: bool | None,
    decimal: str | None,
    date_order: str | None,
    label: str | None,
    keep: Sequence[str],
) -> PreparedFile:
    features = preprocessing.features
    assert isinstance(features, NamedFeatures)

    def select_text_columns(names: Sequence[str]) -> list[str]:
        text_names = [column.name for column in features.columns if isinstance(column, CategoricalColumn)]
        if preprocessing.label is not None and preprocessing.has_text_labels:
            text_names.append(preprocessing.label)
        if preprocessing.positional_names and text_names:  # positions depend on whether the label is present
            return list(names)
        keys = [label, *keep] if label is not None and preprocessing.has_text_labels else keep
        return [*match_columns(text_names, names).values(), *resolve_columns(keys, names)]

    min_columns = len(preprocessing.positional_names)
    header = min_columns == 0 if header is None else header
    options = TableOptions(
        select_text_columns, header, decimal, min_columns, features.splits_mixed_whitespace
    )
    table = read_table(source, options)
    kept_columns = {name: table.get_verbatim(name) for name in (find_column(table, key) for key in keep)}
    if not table.has_header:
        table = _assign_positional_names(table, preprocessing)
    label_name = (preprocessing.label or "") if label is None else find_column(table, label)
    matches = match_columns([label_name, *(column.name for column in features.columns)], table.columns)
    columns = {
        column.name: table.get_text(matches[column.name], keep_markers=True)
        if isinstance(column, CategoricalColumn) or column.name in dict(features.dates)
        else table.parse_numbers(matches[column.name])
        for column in features.columns
        if column.name in matches
    }
    try:
        X, notes = features.transform(columns, date_order)
    except InputError as error:
        raise type(error)(f"{table.name}: {error}") from None
    y = _parse_labels(table, matches[label_name], preprocessing) if label_name in matches else None
    return PreparedFile(
        X, drop_if_unlabeled(y), table.line_numbers, preprocessing, table.notes + notes, kept_columns
    )


def _assign_positional_names(table: Table, preprocessing: Preprocessing) -> Table:
    names = list(preprocessing.positional_names)
    if not names:
        raise FileFormatError(f"{table.name} needs a header, because the model matches columns by name")
    expected = str(len(names))
    if preprocessing.label is not None:
        expected += f" with the label or {len(names) - 1} without"
        if len(table.columns) == len(names) - 1:
            names.remove(preprocessing.label)
    if len(table.columns) != len(names):
        raise FileFormatError(
            f"{table.name} has {len(table.columns)} columns and no header; the model expects {expected}"
        )
    return replace(table, columns=dict(zip(names, table.columns.values(), strict=True)))


def _parse_labels(table: Table, column: str, preprocessing: Preprocessing) -> Array:
    """Return the labels in the same representation as `preprocessing.classes`."""
    if not preprocessing.has_text_labels:
        return table.parse_numbers(column)
    text = table.get_text(column, keep_markers=True)
    matches = match_categories(text.values, set(map(str, preprocessing.classes)))
    labels = [match or normalize_cell(value) for match, value in zip(matches, text.values, strict=True)]
    return np.asarray(np.array(labels, str)[text.codes])
