"""Fast paths around scikit-learn's input validation, which takes longer than a small fit or prediction."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike

from svmsolve.compute.arrays import Array, Matrix

NUMERIC_KINDS = "fiu"  # the dtype kinds that scikit-learn accepts without conversion
# For `validate_data`. svmsolve's own NaN check reports the row and the column, and needs no extra pass.
VALIDATION_OPTIONS: dict[str, Any] = {"accept_sparse": "csr", "ensure_all_finite": False}


class UnwrappedInput(NamedTuple):
    X: Matrix
    y: ArrayLike | None
    feature_names: Array | None


def unwrap_pandas(X: Matrix, y: Any) -> UnwrappedInput:
    """Convert a numeric frame and a simple series to arrays, as scikit-learn would. Leave other inputs."""
    feature_names = None
    if _is_numeric_frame(X) and X.columns.is_unique and is_all_strings(X.columns.tolist()):
        feature_names = np.asarray(X.columns, object)
        X = X.to_numpy()
    if hasattr(y, "iloc") and (isinstance(y.dtypes, np.dtype) or is_all_strings(np.asarray(y).ravel())):
        y = np.asarray(y)
    return UnwrappedInput(X, y, feature_names)


def try_convert_queries(X: Matrix, feature_count: int, feature_names: Array | None) -> Matrix | None:
    """Return X as an array or a CSR matrix if it is numeric and has the training columns, or else None."""
    if feature_names is not None:
        if not _is_numeric_frame(X) or X.columns.tolist() != feature_names.tolist():
            return None
        X = X.to_numpy()
    elif type(X) is list:
        X = np.asarray(X)
    return X if is_canonical_matrix(X) and X.shape[1] == feature_count else None


def is_all_strings(values: Iterable[object]) -> bool:
    return set(map(type, values)) == {str}


def is_canonical_matrix(X: Matrix) -> bool:
    """Whether scikit-learn's validation would return X unchanged."""
    is_matrix = type(X) in (np.ndarray, sp.csr_matrix, sp.csr_array) and X.ndim == 2
    return is_matrix and X.dtype.kind in NUMERIC_KINDS and 0 not in X.shape


def _is_numeric_frame(X: Matrix) -> bool:
    """Whether X is a pandas frame whose columns all have numeric NumPy dtypes."""
    if not hasattr(X, "iloc") or X.ndim != 2:
        return False
    return all(isinstance(dtype, np.dtype) and dtype.kind in NUMERIC_KINDS for dtype in X.dtypes.tolist())
