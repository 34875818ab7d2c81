"""Distinguishes class labels from regression targets and identifiers."""

import numpy as np

from svmsolve.compute.arrays import Array

MAX_EXACT_INTEGER = 2**53  # in float64
MAX_CLASSES = 1_000  # each class costs at least one solve
MAX_DEFAULT_INTEGER_CLASSES = 30  # above this, a default label column is more likely a count
LOW_CARDINALITY = 10  # fewer distinct values are categories, whatever the row count


def is_mostly_unique(distinct_count: int, row_count: int) -> bool:
    return distinct_count >= LOW_CARDINALITY and 2 * distinct_count > row_count


def get_regression_hint(distinct_values: Array) -> str:
    """The suffix of an error that rejects these values as classes."""
    return "; for a numeric target, pass --task regression" if distinct_values.dtype.kind == "f" else ""


def find_label_error(distinct_values: Array, row_count: int, *, is_explicit: bool = True) -> str | None:
    """Why these values are not classes, or None. The limits are stricter if `is_explicit` is False."""
    count = len(distinct_values)
    if count > MAX_CLASSES or is_mostly_unique(count, row_count):
        return f"it has {count:,} distinct values in {row_count:,} rows"
    if distinct_values.dtype.kind != "f":
        return None
    if (distinct_values != np.round(distinct_values)).any():
        max_count = LOW_CARDINALITY if is_explicit else 2
    else:
        max_count = MAX_CLASSES if is_explicit else MAX_DEFAULT_INTEGER_CLASSES
    return f"it is continuous ({count:,} distinct values)" if count > max_count else None
