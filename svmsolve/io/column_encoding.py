"""Column selection, imputation and one-hot encoding, as plain data. A pipeline's scaling follows it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import scipy

from svmsolve.compute.arrays import Array, Floats, Matrix, is_sparse_matrix
from svmsolve.errors import InputError
from svmsolve.io.messages import format_names
from svmsolve.problem.validation import check_sparse, get_column_names

type Category = str | int | float | None  # None and NaN are distinct categories, as in scikit-learn

NO_FEATURE = -1  # the code of a category whose features are all 0
MAX_DENSE_EXPANSION = 8  # features per input column; a wider encoding is returned as a CSR matrix


class NumericInput(NamedTuple):
    """One feature: an input column, in which `fill` replaces `missing_value` unless `fill` is None."""

    source: int  # the index of the input column
    fill: float | None = None
    missing_value: float = math.nan

    @property
    def width(self) -> int:
        return 1


class OneHotInput(NamedTuple):
    """`width` features, of which the one at the index `codes[i]` is 1 if the input equals `categories[i]`.

    An imputed missing value is a category with the code of its replacement. A missing-value indicator has
    one category.
    """

    source: int
    categories: tuple[Category, ...]
    codes: tuple[int, ...]  # NO_FEATURE for a dropped category; infrequent categories share a code
    width: int
    unknown_code: int | None  # of any other value, which is an error if this is None


@dataclass(frozen=True, eq=False)
class ColumnEncoding:
    """The features are those of `columns`, concatenated in order."""

    input_count: int
    input_names: tuple[str, ...] | None  # of the data frame that the pipeline was fitted on
    columns: tuple[NumericInput | OneHotInput, ...]

    @cached_property
    def width(self) -> int:
        return sum(column.width for column in self.columns)

    def get_input_name(self, source: int) -> str:
        return f"x{source}" if self.input_names is None else self.input_names[source]

    @property
    def feature_names(self) -> list[str]:
        names = []
        for column in self.columns:
            name = self.get_input_name(column.source)
            if isinstance(column, NumericInput):
                names.append(name)
                continue
            members: dict[int, list[str]] = {}
            for category, code in zip(column.categories, column.codes, strict=True):
                members.setdefault(code, []).append(str(category))
            names += [f"{name}={'|'.join(members.get(code, []))}" for code in range(column.width)]
        return names

    def transform(self, X: Matrix) -> Matrix:
        """A frame's columns are selected by name if training had names, and otherwise by index."""
        read_columns = self._create_reader(X)
        is_sparse = is_sparse_matrix(X) or self.width > MAX_DENSE_EXPANSION * len(self.columns)
        blocks: list[Matrix] = []
        for _, group in groupby(self.columns, type):
            columns: list[Any] = list(group)
            if isinstance(columns[0], NumericInput):
                blocks.append(self._impute(read_columns([column.source for column in columns]), columns))
            else:
                blocks += [
                    self._encode(read_columns([column.source]), column, is_sparse) for column in columns
                ]
        if is_sparse:
            return scipy.sparse.hstack([scipy.sparse.csr_matrix(block) for block in blocks], "csr")
        return np.hstack(blocks)

    def _create_reader(self, X: Matrix) -> Callable[[list[int]], Matrix]:
        """Validate the columns of X, and return a function that reads those with the given indices."""
        names = get_column_names(X)
        if names is not None and self.input_names is not None:
            used = dict.fromkeys(self.input_names[column.source] for column in self.columns)
            indices = {name: index for index, name in enumerate(names)}
            if missing := [name for name in used if name not in indices]:
                raise InputError(f"X lacks the columns {format_names(missing)}, which the model needs")
            if len(indices) < len(names):
                raise InputError("X has a repeated column name; give each column a unique name")
            return lambda sources: _read_frame(X, [indices[self.get_input_name(i)] for i in sources])
        check_sparse(X)
        if not hasattr(X, "shape"):
            X = np.array(X, object)  # keeps numbers beside text
        if len(X.shape) != 2 or X.shape[1] != self.input_count:
            raise InputError(f"X has shape {X.shape}, expected rows with {self.input_count} columns")
        if names is not None:
            return lambda sources: _read_frame(X, sources)
        matrix = X.tocsc() if is_sparse_matrix(X) else np.asarray(X)
        return lambda sources: matrix[:, sources]

    def _impute(self, values: Matrix, columns: list[NumericInput]) -> Matrix:
        fills = np.array([column.fill for column in columns], np.float64)  # None becomes NaN
        missing_values = np.array([column.missing_value for column in columns])
        if values.dtype == np.float32:  # scikit-learn compares in the dtype of X
            missing_values = missing_values.astype(np.float32).astype(np.float64)
        if is_sparse_matrix(values) and not (missing_values == 0).any():
            values = values.tocsr().astype(np.float64)
            _fill_missing(values.data, missing_values[values.indices], fills[values.indices])
            return values
        values = values.toarray() if is_sparse_matrix(values) else values
        numbers = np.empty(values.shape)
        for index, column in enumerate(columns):
            try:
                numbers[:, index] = values[:, index]
            except (TypeError, ValueError) as error:
                name = self.get_input_name(column.source)
                raise InputError(f"column {name!r} of X is not numeric ({error})") from None
        _fill_missing(numbers, missing_values, fills)
        if np.isnan(numbers).any():
            row, index = np.argwhere(np.isnan(numbers))[0]
            name = self.get_input_name(columns[index].source)
            raise InputError(f"X holds NaN at row {row}, column {name!r}, which the model does not impute")
        return numbers

    def _encode(self, values: Matrix, column: OneHotInput, is_sparse: bool) -> Matrix:
        entries = (values.toarray() if is_sparse_matrix(values) else values)[:, 0].tolist()
        lookup = dict(zip(map(to_category_key, column.categories), column.codes, strict=True))
        found = [lookup.get(to_category_key(entry), column.unknown_code) for entry in entries]
        if None in found:
            row = found.index(None)
            raise InputError(
                f"X holds the unknown category {entries[row]!r} at row {row}, column "
                f"{self.get_input_name(column.source)!r}, and the encoder has handle_unknown='error'"
            )
        codes = np.array(found, np.intp)
        if not is_sparse:
            return (codes[:, None] == np.arange(column.width)).astype(np.float64)
        rows = np.flatnonzero(codes != NO_FEATURE)
        return scipy.sparse.csr_matrix((np.ones(len(rows)), (rows, codes[rows])), (len(codes), column.width))


def to_category_key(value: Any) -> Any:
    """Map every NaN to one object, which a dictionary finds by identity."""
    return math.nan if isinstance(value, float | np.floating) and math.isnan(value) else value


def _fill_missing(values: Floats, missing_values: Floats, fills: Floats) -> None:
    is_missing = (values == missing_values) | (np.isnan(values) & np.isnan(missing_values))
    np.copyto(values, fills, where=is_missing)


def _read_frame(frame: Any, indices: list[int]) -> Array:
    """Read columns of a pandas, polars or Arrow table. pandas.NA becomes NaN."""
    if not hasattr(frame, "iloc"):
        names = get_column_names(frame) or ()
        return np.column_stack([np.asarray(frame[names[index]]) for index in indices])
    values: Array = frame.iloc[:, indices].to_numpy()
    if values.dtype.kind != "O":
        return values
    import pandas as pd  # already loaded, since `frame` is its object

    is_na = np.frompyfunc(lambda value: value is pd.NA, 1, 1)(values).astype(bool)
    return np.where(is_na, math.nan, values)
