"""Formats values for error messages and notes."""

from collections.abc import Sequence

from svmsolve.compute.arrays import Matrix, is_sparse_matrix

MAX_QUOTED_LENGTH = 40  # keeps an error on one line
MAX_LISTED_NAMES = 8  # keeps a message on one or two lines


def quote_text(text: str) -> str:
    """Truncate and escape text from a file, so that it is safe to print."""
    return repr(text if len(text) <= MAX_QUOTED_LENGTH else text[:MAX_QUOTED_LENGTH] + "...")


def format_names(names: Sequence[str]) -> str:
    text = ", ".join(map(repr, names[:MAX_LISTED_NAMES]))
    omitted_count = len(names) - MAX_LISTED_NAMES
    return f"{text} and {omitted_count:,} more" if omitted_count > 0 else text


def describe_size(X: Matrix) -> str:
    """For out-of-memory errors. Even with sparse rows, memory use grows with the feature count."""
    row_count, feature_count = X.shape
    size = f"{row_count:,} rows of {feature_count:,} features"
    if is_sparse_matrix(X) and feature_count > X.nnz:
        return f"{size}; every index up to the highest uses memory, so number the features without gaps"
    return size
