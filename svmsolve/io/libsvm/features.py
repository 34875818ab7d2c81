"""Preprocessing for LIBSVM text: numbered features, or a precomputed kernel.

A parameter named `matrix` is a file's CSR matrix, in which column k is feature k.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import scipy

from svmsolve.compute.arrays import Array, Floats, Matrix, is_sparse_matrix
from svmsolve.errors import FileFormatError, InputError
from svmsolve.io.scaling import (
    MAX_DENSE_VALUES,
    SCALES,
    check_dense_size,
    check_scale,
    fit_dense_scaling,
    fit_sparse_scaling,
)

# Shifting densifies X, which is acceptable up to this width or from this density.
MAX_DENSIFY_WIDTH = 500
MIN_DENSIFY_DENSITY = 0.25
MAX_SCALED_VALUE = 10  # scaled data rarely has a larger value, and unscaled data nearly always does
SYMMETRY_TOLERANCE = 1e-3  # relative to the largest value; allows for values written with few digits


def _needs_sparse_storage(X: Matrix) -> bool:
    row_count, width = X.shape
    size = row_count * width
    return bool(size > MAX_DENSE_VALUES or (width > MAX_DENSIFY_WIDTH and X.nnz < MIN_DENSIFY_DENSITY * size))


def is_unscaled(matrix: Matrix) -> bool:
    """False for wide sparse data, such as word counts, whose features already share one unit."""
    return not _needs_sparse_storage(matrix) and bool(np.abs(matrix.data).max(initial=0) > MAX_SCALED_VALUE)


@dataclass(frozen=True)
class FeatureLayout:
    """The column order of X: features 1 to `max_index`, then feature 0 if `has_zero`."""

    max_index: int
    has_zero: bool

    @classmethod
    def from_matrix(cls, matrix: Matrix) -> Self:
        return cls(matrix.shape[1] - 1, bool(matrix.indices.min(initial=1) == 0))

    @property
    def width(self) -> int:
        return self.max_index + self.has_zero

    @property
    def feature_indices(self) -> Array:
        return np.arange(1, self.width + 1) % (self.max_index + 1)

    def reorder_columns(self, matrix: Matrix) -> Matrix:
        """Return X in this layout. Features that the layout lacks are appended."""
        file_layout = self.from_matrix(matrix)
        max_index = max(self.max_index, file_layout.max_index)
        columns = matrix.indices - 1
        if self.has_zero:
            columns[columns >= self.max_index] += 1
        if file_layout.has_zero:
            columns[columns < 0] = self.max_index if self.has_zero else max_index
        shape = matrix.shape[0], max_index + (self.has_zero or file_layout.has_zero)
        values = matrix.data.copy() if file_layout.has_zero else matrix.data  # the sort is in place
        X = scipy.sparse.csr_matrix((values, columns, matrix.indptr), shape=shape)
        if file_layout.has_zero:
            X.sort_indices()
        return X


@dataclass(frozen=True)
class NumberedFeatures:
    layout: FeatureLayout
    scale: str = "none"
    shifts: tuple[float, ...] = ()  # empty if the scaling preserves sparsity
    divisors: tuple[float, ...] = ()  # empty if `scale` is "none"

    @classmethod
    def fit(cls, X: Matrix, layout: FeatureLayout, scale: str) -> Self:
        """Fit the scaling of X, a CSR matrix in `layout`."""
        check_scale(scale)
        if scale == "none":
            return cls(layout)
        if scale == "maxabs" or _needs_sparse_storage(X):
            return cls(layout, scale, (), tuple(fit_sparse_scaling(X, scale).tolist()))
        shifts, divisors = fit_dense_scaling(X.toarray(), scale)
        return cls(layout, scale, tuple(shifts.tolist()), tuple(divisors.tolist()))

    @property
    def names(self) -> list[str]:
        return self.get_names(slice(None))

    def get_names(self, columns: Array | slice) -> list[str]:
        return [f"feature {index}" for index in self.layout.feature_indices[columns]]

    def transform(self, X: Matrix) -> tuple[Matrix, list[str]]:
        """Return scaled X, and notes. In sparse X, absent columns are zeros and extra ones stay unscaled."""
        width = self.layout.width
        if not is_sparse_matrix(X) and np.shape(X)[1:] != (width,):
            raise InputError(f"X has shape {np.shape(X)}, but the model expects {width} columns")
        X = scipy.sparse.csr_matrix(X, dtype=np.float64)
        row_count = X.shape[0]
        extra_count = max(0, X.shape[1] - width)
        notes = ["Features absent from the training file count as zero in training."] if extra_count else []
        if self.shifts:
            check_dense_size(row_count, width, "scaling")
            scaled = np.zeros((row_count, width))
            scaled[:, : X.shape[1]] = (X[:, :width] if extra_count else X).toarray()
            scaled -= self.shifts
            scaled /= self.divisors
            return scipy.sparse.hstack([scaled, X[:, width:]], format="csr") if extra_count else scaled, notes
        values = X.data
        if self.divisors:
            values = values / np.append(self.divisors, 1.0)[np.minimum(X.indices, width)]
        return scipy.sparse.csr_matrix(
            (values, X.indices, X.indptr), shape=(row_count, width + extra_count)
        ), notes

    def describe_steps(self) -> list[str]:
        if self.scale == "none":
            return []
        if self.shifts or self.scale == "maxabs":
            return [f"Scaled each feature {SCALES[self.scale]}."]
        divisor = "standard deviation" if self.scale == "standard" else "maximum absolute value"
        return [f"Divided each feature by its {divisor}, with no shift, to preserve sparsity."]

    def to_dict(self) -> dict[str, Any]:
        return {
            "kind": "numbered",
            "highest": self.layout.max_index,
            "has_zero": self.layout.has_zero,
            "scale": self.scale,
            "shifts": list(self.shifts),
            "divisors": list(self.divisors),
        }

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        layout = FeatureLayout(int(fields["highest"]), bool(fields["has_zero"]))
        shifts, divisors = (tuple(map(float, fields[key])) for key in ("shifts", "divisors"))
        check_scale(fields["scale"])
        expected_length = 0 if fields["scale"] == "none" else layout.width
        if (
            layout.max_index < 0
            or len(divisors) != expected_length
            or len(shifts) not in (0, expected_length)
        ):
            raise InputError("shifts and divisors do not match the feature count")
        if not (np.isfinite(shifts + divisors).all() and all(divisors)):
            raise InputError("shifts and divisors must be finite, and divisors nonzero")
        return cls(layout, fields["scale"], shifts, divisors)


@dataclass(frozen=True)
class KernelColumns:
    """The columns of a precomputed kernel file: `label 0:serial 1:K(x, x₁) 2:K(x, x₂) ...`.

    A training row's serial number is the index of the column with the kernel values against that row. So the
    training rows may be any subset of the `max_index` columns, in any order.
    """

    max_index: int
    serials: tuple[int, ...]

    @classmethod
    def from_matrix(cls, matrix: Matrix, line_numbers: Array, file_name: str) -> Self:
        max_index = matrix.shape[1] - 1
        serials = matrix[:, 0].toarray().ravel()
        if (row := _find_invalid_serial(serials, max_index)) is not None:
            raise FileFormatError(
                f"{file_name}, line {line_numbers[row]}: a row of a precomputed kernel must start with 0:N, "
                f"where N is a unique integer from 1 to {max_index:,}"
            )
        return cls(max_index, tuple(serials.astype(int).tolist()))

    @property
    def names(self) -> list[str]:
        return [f"kernel value {serial}" for serial in self.serials]

    def extract_kernel(self, matrix: Matrix, file_name: str) -> Floats:
        """Return the kernel between a file's rows and the training rows."""
        max_index = matrix.shape[1] - 1
        if max_index != self.max_index:
            raise FileFormatError(
                f"{file_name} has kernel values up to index {max_index:,}, but the model's precomputed "
                f"kernel has {self.max_index:,}; write every value of a row, including zeros"
            )
        return self.transform(matrix[:, 1:])[0]

    def transform(self, X: Matrix) -> tuple[Floats, list[str]]:
        """X has the kernel values, optionally followed by the serial numbers, as from `read_libsvm`."""
        if np.ndim(X) != 2 or np.shape(X)[1] not in (self.max_index, self.max_index + 1):
            raise InputError(
                f"X has shape {np.shape(X)}, but the model expects {self.max_index} kernel values"
            )
        check_dense_size(np.shape(X)[0], len(self.serials), "the precomputed kernel")
        columns = np.array(self.serials) - 1
        if is_sparse_matrix(X):
            return np.asarray(X.tocsr()[:, columns].toarray()), []
        return np.asarray(X, np.float64)[:, columns], []

    def describe_steps(self) -> list[str]:
        return []

    def to_dict(self) -> dict[str, Any]:
        return {"kind": "kernel", "highest": self.max_index, "serials": list(self.serials)}

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        max_index = int(fields["highest"])
        serials = tuple(map(int, fields["serials"]))
        if _find_invalid_serial(np.array(serials, np.float64), max_index) is not None:
            raise InputError(f"serials must be unique integers from 1 to {max_index}")
        return cls(max_index, serials)


def is_kernel_matrix(matrix: Matrix) -> bool:
    """Whether feature 0 holds serial numbers, and the other features form a square or symmetric matrix."""
    row_count, width = matrix.shape
    if not 1 < row_count < width:
        return False
    serials = matrix[:, 0].toarray().ravel()
    if _find_invalid_serial(serials, width - 1) is not None:
        return False
    if row_count == width - 1:
        return True
    K = matrix[:, serials.astype(int)]
    return bool(abs(K - K.T).max() < SYMMETRY_TOLERANCE * abs(K).max())


def _find_invalid_serial(serials: Floats, max_index: int) -> int | None:
    is_first = np.zeros(len(serials), bool)
    is_first[np.unique(serials, return_index=True)[1]] = True
    is_valid = is_first & (serials == np.round(serials)) & (serials >= 1) & (serials <= max_index)
    return None if is_valid.all() else int(np.argmin(is_valid))
