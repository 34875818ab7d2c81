"""Feature scaling: each column becomes (value − shift) / divisor."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy

from svmsolve.compute.arrays import Array, Floats, Matrix, is_sparse_matrix
from svmsolve.errors import InputError, TooLargeError

SCALES = {
    "standard": "to mean 0 and variance 1",
    "range": "to [-1, 1]",
    "maxabs": "to a maximum absolute value of 1, with no shift",
    "none": "",
}
MAX_DENSE_VALUES = 250_000_000  # 2 GB of float64
MAX_SPARSE_SHIFTED_FRACTION = 0.25  # of the columns; with more, a dense result is faster


def check_scale(scale: str) -> None:
    if scale not in SCALES:
        raise InputError(f"scale must be one of {', '.join(SCALES)}, not {scale!r}")


def check_dense_size(row_count: int, feature_count: int, operation: str) -> None:
    if row_count * feature_count > MAX_DENSE_VALUES:
        raise TooLargeError(
            f"{operation} needs a dense matrix of {row_count:,} rows and {feature_count:,} columns, which "
            f"exceeds the limit of {MAX_DENSE_VALUES:,} values; use fewer rows at a time"
        )


def fit_dense_scaling(X: Floats, scale: str) -> tuple[Floats, Floats]:
    """Return each column's shift and divisor. A scale that shifts maps a constant column to 0."""
    if scale == "none":
        return np.zeros(X.shape[1]), np.ones(X.shape[1])
    minimum = X.min(axis=0)
    maximum = X.max(axis=0)
    if scale == "maxabs":
        max_abs = np.maximum(-minimum, maximum)
        return np.zeros(X.shape[1]), np.where(max_abs > 0, max_abs, 1.0)
    is_constant = minimum == maximum
    midpoint = minimum / 2 + maximum / 2
    half_range = np.where(is_constant, 1.0, maximum / 2 - minimum / 2)
    if scale == "range":
        return midpoint, half_range
    normalized = (X - midpoint) / half_range  # so that no square overflows
    deviation = np.where(is_constant, 1.0, normalized.std(axis=0))
    return midpoint + half_range * normalized.mean(axis=0), half_range * deviation


def fit_sparse_scaling(X: Matrix, scale: str) -> Floats:
    """Return the divisor of each column of a CSR matrix. There is no shift, which preserves sparsity."""
    row_count, width = X.shape
    max_abs = np.zeros(width)
    np.maximum.at(max_abs, X.indices, np.abs(X.data))
    max_abs[max_abs == 0] = 1.0
    if scale in ("range", "maxabs"):
        return max_abs
    normalized = X.data / max_abs[X.indices]
    means = np.bincount(X.indices, normalized, width) / row_count
    squares = np.bincount(X.indices, (normalized - means[X.indices]) ** 2, width)
    squares += (row_count - np.bincount(X.indices, minlength=width)) * means**2
    return np.asarray(np.where(squares > 0, max_abs * np.sqrt(squares / row_count), 1.0))


class ClipLimits(NamedTuple):
    lows: Floats
    highs: Floats


@dataclass(frozen=True, eq=False)
class ColumnScaling:
    """Each column becomes (value − shift) / divisor, and is then clipped to `limits`, if any."""

    shifts: Floats
    divisors: Floats  # positive
    limits: ClipLimits | None = None

    @property
    def kind(self) -> str:
        return "plain" if self.limits is None else "clipped"

    @property
    def is_changed(self) -> Array:
        """A mask of the columns that are shifted, divided or clipped."""
        lows, highs = self._get_limits()
        return np.asarray((self.shifts != 0) | (self.divisors != 1) | np.isfinite(lows) | np.isfinite(highs))

    def _get_limits(self) -> ClipLimits:
        return self.limits or ClipLimits(
            np.full(len(self.shifts), -np.inf), np.full(len(self.shifts), np.inf)
        )

    @classmethod
    def concatenate(cls, parts: list["ColumnScaling"]) -> "ColumnScaling":
        """The scaling of the parts' columns, side by side. An unclipped column gets infinite limits."""
        arrays = [(part.shifts, part.divisors, *part._get_limits()) for part in parts]
        shifts, divisors, lows, highs = map(np.concatenate, zip(*arrays, strict=True))
        return cls(shifts, divisors, ClipLimits(lows, highs) if np.isfinite(lows).any() else None)

    def select_columns(self, indices: list[int] | Array) -> "ColumnScaling":
        limits = self.limits and ClipLimits(self.limits.lows[indices], self.limits.highs[indices])
        return ColumnScaling(self.shifts[indices], self.divisors[indices], limits)

    def combine_with(self, following: "ColumnScaling") -> "ColumnScaling":
        """Compose this scaling with one that is applied after it."""
        limits = (
            following.limits
            if self.limits is None
            else ClipLimits(*map(following._scale_values, self.limits))
        )
        shifts = self.shifts + following.shifts * self.divisors
        return ColumnScaling(shifts, self.divisors * following.divisors, limits)

    def transform(self, X: Matrix) -> Matrix:
        """Scale an array or a CSR matrix, which stays sparse if most columns map 0 to 0."""
        if not is_sparse_matrix(X):
            return self._scale_values(X)
        is_shifted = self._scale_values(np.zeros(X.shape[1])) != 0
        if not is_shifted.any():
            return scipy.sparse.csr_matrix(
                (self._scale_values(X.data, X.indices), X.indices, X.indptr), X.shape
            )
        if is_shifted.mean() < MAX_SPARSE_SHIFTED_FRACTION:  # such as numeric columns beside one-hot ones
            groups = np.flatnonzero(is_shifted), np.flatnonzero(~is_shifted)
            blocks = [self.select_columns(group).transform(X[:, group]) for group in groups]
            return scipy.sparse.hstack(blocks, "csr")[:, np.argsort(np.concatenate(groups))]
        check_dense_size(X.shape[0], X.shape[1], "the model's scaling")
        return self._scale_values(X.toarray())

    def _scale_values(self, values: Array, columns: Array | slice = slice(None)) -> Floats:
        scaled: Floats = values - self.shifts[columns]
        scaled /= self.divisors[columns]
        if self.limits is not None:
            np.clip(scaled, self.limits.lows[columns], self.limits.highs[columns], out=scaled)
        return scaled

    def to_arrays(self) -> dict[str, Array]:
        limits = {} if self.limits is None else self.limits._asdict()
        return {"shifts": self.shifts, "divisors": self.divisors, **limits}
