"""Validation of X, and its conversion to `Rows` without copying large arrays."""

import sys
from collections.abc import Sequence
from itertools import chain
from numbers import Number
from typing import Any

import numpy as np
import scipy

from svmsolve.compute.arrays import Array, Features, Indices, Matrix, is_sparse_matrix
from svmsolve.compute.matrix.row_loops import scan_indices
from svmsolve.compute.matrix.rows import Rows
from svmsolve.errors import InputError, TooLargeError

# Each dtype and layout is compiled separately, so a small array is copied to a standard one.
MAX_COPY_BYTES = 16 * 2**20
MAX_SQUARED_NORM = 1e200  # of a row; leaves headroom to multiply by C and n
MAX_AXIS_LENGTH = 2**31 - 1  # a float64 vector of this length takes 16 GiB


class NonNumericError(InputError, TypeError):
    """X contains values that are not real numbers."""


def is_lazy(X: Any) -> bool:
    return hasattr(X, "__dask_graph__")


def get_column_names(X: Matrix) -> tuple[str, ...] | None:
    """The names of a pandas, polars, Dask or Arrow table. In Arrow, `columns` is the data."""
    names = X.column_names if hasattr(type(X), "column_names") else getattr(X, "columns", None)
    return None if names is None else tuple(map(str, names))


def validate_rows(X: Matrix) -> Rows:
    if isinstance(X, ItemRows):
        return X
    if is_lazy(X):
        raise InputError("X is a Dask collection, which this call does not support; use solve or X.compute()")
    X = copy_to_host(X)
    rows = Rows.from_matrix(_validate_sparse(X) if is_sparse_matrix(X) else _validate_dense(X))
    if rows.d == 0:
        raise InputError("X has no columns")
    if rows.n and not rows.squared_norms.max() < MAX_SQUARED_NORM:
        raise _make_invalid_value_error(rows, get_column_names(X))
    return rows


def _make_invalid_value_error(rows: Rows, names: tuple[str, ...] | None) -> InputError:
    """The error for the first row that contains NaN, infinity or a value that would overflow."""
    row = int(np.argmin(rows.squared_norms < MAX_SQUARED_NORM))
    values = rows.take(np.array([row])).to_dense()[0]
    column = int(np.argmax(abs(values)))  # argmax returns the first NaN, if any
    location = f"row {row}, column {repr(names[column]) if names else column}"
    if np.isnan(values[column]):
        return InputError(f"X holds NaN at {location}")
    if np.isinf(values[column]):
        return InputError(f"X holds infinity (inf) at {location}")
    return InputError(f"X holds {values[column]:g} at {location}, which would overflow; rescale it")


def _validate_dense(X: Matrix) -> Array:
    if isinstance(X, np.ma.MaskedArray):
        X = np.ma.filled(X.astype(np.float64), np.nan)
    try:
        array = np.asarray(X)
    except ValueError as error:
        raise InputError(f"the rows of X differ in length: {error}") from None
    if array.ndim != 2:
        message = f"X must have two dimensions, rows by features, not shape {array.shape}"
        if array.ndim == 1:
            message += "; use X.reshape(-1, 1) for one feature, or X.reshape(1, -1) for one row"
        raise InputError(message)
    if array.dtype.kind in "OUS":
        return _convert_to_float(X, array)
    if array.dtype.kind not in "biuf":
        raise NonNumericError(f"X must hold real numbers, not {array.dtype}")
    is_supported_dtype = array.dtype.isnative and array.dtype.type not in (np.float16, np.longdouble)
    if array.nbytes > MAX_COPY_BYTES:
        if is_supported_dtype:
            return array
        if isinstance(X, np.memmap):
            raise InputError(f"a memmap of {array.dtype} cannot be read in place; store it as float32")
    return np.ascontiguousarray(array, np.float32 if array.dtype == np.float32 else np.float64)


def _convert_to_float(X: Matrix, array: Array) -> Array:
    entries = X.to_numpy(object, na_value=np.nan) if hasattr(X, "iloc") else array
    numbers = np.empty(array.shape)
    for column, name in enumerate(get_column_names(X) or range(array.shape[1])):
        try:
            numbers[:, column] = entries[:, column]
        except (TypeError, ValueError) as error:
            raise NonNumericError(f"column {name!r} of X is not numeric ({error}); encode it first") from None
    return numbers


def _validate_sparse(X: Matrix) -> Matrix:
    """Convert X to a float CSR matrix with sorted, unique column indices."""
    if X.format == "csr":
        _check_layout(X)  # the index range is checked below, in the same pass as the order
    else:
        check_sparse(X)
    if X.dtype.kind not in "biuf":
        raise NonNumericError(f"X must hold real numbers, not {X.dtype}")
    matrix = X.tocsr()
    indptr, indices, values = matrix.indptr, matrix.indices, matrix.data
    is_sorted = True
    if indptr[-1]:
        min_index, max_index, is_sorted = scan_indices(*Rows.from_matrix(matrix).data[:2])
        _check_index_range(X, "column", min_index, max_index, X.shape[1])
    is_small = values.nbytes <= MAX_COPY_BYTES
    if is_small:
        indptr, indices = (np.ascontiguousarray(array, np.int32) for array in (indptr, indices))
    if is_small or values.dtype not in (np.float32, np.float64):
        values = np.ascontiguousarray(values, np.float64)
    if is_sorted and indices is matrix.indices and indptr is matrix.indptr and values is matrix.data:
        return matrix
    matrix = scipy.sparse.csr_matrix((values, indices, indptr), shape=matrix.shape, copy=not is_sorted)
    if not is_sorted:
        matrix.sum_duplicates()
    return matrix


class ItemRows(Rows):
    """A list, array or pandas object of items that only a callable kernel can read, such as strings.

    Code that is unaware of items sees a single column of row indices.
    """

    def __init__(self, items: Any) -> None:
        if not _is_sequence(items):
            raise InputError(f"X must be a sequence with an item for each row, not {type(items).__name__}")
        self.items = items if hasattr(items, "ndim") else list(items)
        origin = np.zeros(1)
        super().__init__((np.arange(float(len(items)))[:, None], origin), 1, origin)

    def __reduce__(self) -> tuple[Any, ...]:
        return ItemRows, (self.items,)

    def take(self, indices: Indices) -> "ItemRows":
        if isinstance(self.items, list):
            return ItemRows([self.items[row] for row in indices.tolist()])
        return ItemRows(getattr(self.items, "iloc", self.items)[indices])


def wrap_items(X: Features, kernel: object) -> Matrix:
    """Wrap X in `ItemRows` if `kernel` is callable and X is a sequence but not a numeric matrix."""
    X = copy_to_host(X)
    if callable(kernel) and _is_sequence(X) and not _is_numeric_matrix(X):
        return ItemRows(X)
    return X


def _is_sequence(X: Any) -> bool:
    if hasattr(X, "ndim"):
        return X.ndim > 0 and not is_sparse_matrix(X)
    return isinstance(X, Sequence) and not isinstance(X, str | bytes)


def _is_numeric_matrix(X: Any) -> bool:
    """A list is not passed to NumPy, which would convert a graph to a row of its nodes."""
    if hasattr(X, "ndim"):
        return X.ndim == 2 and _is_numeric(np.asarray(X))
    if not all(isinstance(row, list | tuple) or getattr(row, "ndim", 0) == 1 for row in X):
        return False
    return len({len(row) for row in X}) == 1 and all(map(_is_numeric, X))


def _is_numeric(values: Any) -> bool:
    if isinstance(values, np.ndarray):
        if values.dtype.kind != "O":
            return values.dtype.kind in "biuf"
        values = values.flat
    return all(isinstance(value, Number | np.bool_) for value in values)


def copy_to_host(value: Any) -> Any:
    """Copy a CuPy array or PyTorch tensor to NumPy or SciPy. Any other value is returned unchanged."""
    torch = sys.modules.get("torch")  # if it is not imported, there are no tensors
    if torch is not None and isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    if type(value).__module__.partition(".")[0] in ("cupy", "cupyx"):
        return value.get()
    return value


class MalformedMatrixError(InputError):
    """A sparse matrix's internal arrays are inconsistent with each other or with its shape."""


def check_sparse(X: Matrix) -> None:
    """Reject a sparse matrix whose internal arrays are invalid. Dense input is ignored.

    SciPy's format conversions trust those arrays, and write out of bounds if they are wrong. Its
    `check_format` exists for only three formats, and mutates the matrix.
    """
    if not is_sparse_matrix(X):
        return
    _check_layout(X)
    if X.format in ("csr", "csc", "bsr"):
        _check_compressed_indices(X)


def _check_layout(X: Matrix) -> None:
    """`check_sparse` without the range check of `X.indices`, for a caller that scans them anyway."""
    if X.ndim != 2:
        raise InputError(f"X must have two dimensions, rows by features, not shape {X.shape}")
    for length, name in zip(X.shape, ("rows", "columns"), strict=True):
        if length > MAX_AXIS_LENGTH:
            raise TooLargeError(
                f"X has {length:,} {name}, above the limit of {MAX_AXIS_LENGTH:,}; drop the empty {name}"
            )
    if X.format != "dok" and not X.data.dtype.isnative:
        raise _make_malformed_error(X, "its values are not in native byte order")
    _LAYOUT_CHECKS[X.format](X)


def _check_index_range(X: Matrix, axis: str, min_index: int, max_index: int, length: int) -> None:
    if min_index >= 0 and max_index < length:
        return
    index = min_index if min_index < 0 else max_index
    cause = f"{axis} index {index} is outside its {length} {axis}s"
    if min_index > 0 and max_index == length:
        cause += "; indices must be zero-based"
    raise _make_malformed_error(X, cause)


def _make_malformed_error(X: Matrix, cause: str) -> MalformedMatrixError:
    return MalformedMatrixError(f"X is a malformed {X.format.upper()} matrix: {cause}")


def _check_integers(X: Matrix, array: Array, name: str) -> None:
    if not array.dtype.isnative:
        raise _make_malformed_error(X, f"its {name} are not in native byte order")
    if array.ndim != 1 or array.dtype.kind not in "iu" or array.dtype == np.uint64:
        raise _make_malformed_error(
            X, f"its {name} must be a vector of int32 or int64, not {array.dtype} {array.shape}"
        )


def _check_indices(X: Matrix, axis: str, indices: Array, length: int) -> None:
    if len(indices):
        _check_index_range(X, axis, int(indices.min()), int(indices.max()), length)


def _check_value_dimensions(X: Matrix, expected: int) -> None:
    if X.data.ndim != expected:
        raise _make_malformed_error(X, f"its values have {X.data.ndim} dimensions, not {expected}")


def _get_compressed_shape(X: Matrix) -> tuple[int, int]:
    """The lengths of the compressed axis and of the axis that `indices` refers to."""
    rows, columns = X.shape
    if X.format == "csc":
        return columns, rows
    if X.format == "bsr":
        return rows // X.blocksize[0], columns // X.blocksize[1]
    return rows, columns


def _check_compressed(X: Matrix) -> None:
    _check_value_dimensions(X, 3 if X.format == "bsr" else 1)
    if X.format == "bsr" and (0 in X.blocksize or np.remainder(X.shape, X.blocksize).any()):
        raise _make_malformed_error(X, f"blocks of shape {X.blocksize} do not tile its shape {X.shape}")
    indptr = X.indptr
    _check_integers(X, indptr, "index pointers")
    _check_integers(X, X.indices, "indices")
    expected = _get_compressed_shape(X)[0] + 1
    if len(indptr) != expected:
        raise _make_malformed_error(X, f"indptr has {len(indptr)} entries, and its shape needs {expected}")
    if indptr[0] != 0:
        raise _make_malformed_error(X, f"indptr starts at {indptr[0]}, not at 0")
    if (indptr[1:] < indptr[:-1]).any():
        raise _make_malformed_error(X, "indptr is not sorted")
    if len(X.indices) != len(X.data):
        raise _make_malformed_error(X, f"it has {len(X.indices)} indices and {len(X.data)} values")
    if indptr[-1] > len(X.data):
        raise _make_malformed_error(X, f"indptr ends at {indptr[-1]}, beyond its {len(X.data)} values")


def _check_compressed_indices(X: Matrix) -> None:
    axis = {"csr": "column", "csc": "row", "bsr": "block column"}[X.format]
    _check_indices(X, axis, X.indices[: X.indptr[-1]], _get_compressed_shape(X)[1])


def _check_coo(X: Matrix) -> None:
    _check_value_dimensions(X, 1)
    for axis, indices, length in zip(("row", "column"), X.coords, X.shape, strict=True):
        _check_integers(X, indices, f"{axis} indices")
        if len(indices) != len(X.data):
            raise _make_malformed_error(X, f"it has {len(indices)} {axis} indices and {len(X.data)} values")
        _check_indices(X, axis, indices, length)


def _check_dia(X: Matrix) -> None:
    _check_value_dimensions(X, 2)
    _check_integers(X, X.offsets, "offsets")
    if len(X.offsets) != len(X.data):
        raise _make_malformed_error(X, f"it has {len(X.offsets)} offsets and {len(X.data)} diagonals")
    if len(np.unique(X.offsets)) != len(X.offsets):
        raise _make_malformed_error(X, "an offset is repeated")


def _check_lil(X: Matrix) -> None:
    if not len(X.rows) == len(X.data) == X.shape[0]:
        raise _make_malformed_error(
            X, f"it needs a list of indices and one of values for each of its {X.shape[0]} rows"
        )
    for row, (columns, values) in enumerate(zip(X.rows, X.data, strict=True)):
        if len(columns) != len(values):
            raise _make_malformed_error(X, f"row {row} has {len(columns)} indices and {len(values)} values")
    _check_indices(X, "column", np.fromiter(chain.from_iterable(X.rows), np.int64), X.shape[1])


def _check_dok(X: Matrix) -> None:
    rows, columns = np.array(list(X.keys()), np.int64).reshape(-1, 2).T
    _check_indices(X, "row", rows, X.shape[0])
    _check_indices(X, "column", columns, X.shape[1])


_LAYOUT_CHECKS = {
    "csr": _check_compressed,
    "csc": _check_compressed,
    "bsr": _check_compressed,
    "coo": _check_coo,
    "dia": _check_dia,
    "lil": _check_lil,
    "dok": _check_dok,
}
