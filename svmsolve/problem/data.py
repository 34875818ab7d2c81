"""Quantities that solvers derive from the rows and the kernel, computed once for all problems on them."""

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np

from svmsolve.compute.arrays import EPSILON, Floats, Indices
from svmsolve.compute.kernel.gram import Gram, PrecomputedGram
from svmsolve.compute.kernel.low_rank import compute_low_rank_features
from svmsolve.compute.matrix.rows import Rows
from svmsolve.problem.kernels import Kernel

MAX_SEMIDEFINITE_CHECK_ROWS = 2500  # a Cholesky factorization, about 0.2 s at this size
DIAGONAL_BLOCK_ROWS = 64  # call overhead makes a smaller block no faster
SMALL_GRAM_ROWS = 2000  # up to this size, solvers request most kernel values several times
SCALE_SAMPLE_ROWS = 64  # only the order of magnitude of the kernel values is needed


class PreparedData(ABC):
    """Shared by problems that differ only in labels, weights or C."""

    n: int
    kernel: Kernel

    @property
    @abstractmethod
    def gram(self) -> Gram:
        """The kernel matrix, in float64."""

    @property
    @abstractmethod
    def kernel_scale(self) -> float:
        """The magnitude of a large kernel value, estimated from a sample."""

    @property
    def typical_squared_norm(self) -> float:
        """An estimate of ‖φ(x)‖² that is robust to a few columns of large scale."""
        return self.kernel_scale

    @property
    def doubt(self) -> str | None:
        """Why the dual objective may not be a lower bound, or None when it is one."""
        return None

    def compute_diagonal(self, indices: Indices) -> Floats:
        """K_ii for each i in `indices`."""
        if self.kernel.is_distance_based:
            return np.ones(len(indices))
        blocks = np.array_split(indices, 1 + len(indices) // DIAGONAL_BLOCK_ROWS)
        return np.concatenate(
            [self.gram.compute_square_block(block).diagonal() for block in blocks], dtype=np.float64
        )

    @abstractmethod
    def take(self, indices: Indices) -> "PreparedData":
        """The data of the rows `indices`."""


class LinearData(PreparedData):
    """Rows for the linear kernel, both original and centered.

    If b is free and Σβ = 0, translating all rows changes only b. Solvers then use the centered rows, which
    preserves precision in columns with a large offset.
    """

    kernel = Kernel()

    def __init__(self, rows: Rows, centered: Rows, column_scales: Floats | None = None) -> None:
        self.n = rows.n
        self.rows = rows
        self.centered = centered
        self._column_scales = column_scales

    @classmethod
    def from_rows(cls, rows: Rows, *, center: bool) -> "LinearData":
        return cls(rows, rows.to_centered() if center else rows)

    @property
    def column_scales(self) -> Floats:
        """The root mean square of each centered column, estimated from a sample."""
        if self._column_scales is None:
            sample = self.centered.take_sample()
            self._column_scales = np.sqrt(sample.sum_column_squares(np.full(sample.n, 1 / sample.n))[:-1])
        return self._column_scales

    @cached_property
    def kernel_scale(self) -> float:
        return float(self.column_scales @ self.column_scales) or 1.0

    @cached_property
    def typical_squared_norm(self) -> float:
        """Estimated from the median column scale."""
        nonzero_scales = np.sort(self.column_scales[self.column_scales > 0])
        return (
            len(nonzero_scales) * float(nonzero_scales[len(nonzero_scales) // 2]) ** 2
            if len(nonzero_scales)
            else 1.0
        )

    @property
    def has_few_rows(self) -> bool:
        """Whether the kernel matrix is small, and smaller than the rows would be in dense storage."""
        return self.n <= min(self.rows.d, SMALL_GRAM_ROWS)

    @cached_property
    def gram(self) -> Gram:
        """The kernel matrix of the centered rows."""
        if self.has_few_rows:
            return PrecomputedGram(compute_linear_gram(self.centered))
        return precompute_if_small(self.kernel.create_cpu_gram(self.centered), self.n)

    def take(self, indices: Indices) -> "LinearData":
        """The rows `indices`, with the same center."""
        rows = self.rows.take(indices)
        if not rows.is_sparse:
            centered = rows.subtract_center(self.centered.center)
        else:
            centered = rows if self.centered is self.rows else self.centered.take(indices)
        return LinearData(rows, centered, self.column_scales)

    def take_columns(self, indices: Indices) -> "LinearData":
        """The columns `indices`, with the same center."""
        return LinearData(
            self.rows.take_columns(indices), self.centered.take_columns(indices), self.column_scales[indices]
        )

    def estimate_score_effects(self, w: Floats) -> Floats:
        """Each weight's typical effect on a score. A column that is zero in the sample has scale 1."""
        return abs(w) * np.where(self.column_scales > 0, self.column_scales, 1.0)

    def compute_dual_weights(self, beta: Floats) -> Floats:
        """Σ β_i x_i over the centered rows."""
        return self.centered.combine_rows(beta)[:-1]

    def to_original_intercept(self, w: Floats, b: float) -> float:
        """Convert `b` from the centered rows to the original rows."""
        return float(b - self.centered.center @ w)

    def to_centered_intercept(self, w: Floats, b: float) -> float:
        """Convert `b` from the original rows to the centered rows."""
        return float(b + self.centered.center @ w)


class KernelData(PreparedData):
    """Rows that are accessed only through their kernel matrix."""

    def __init__(self, kernel: Kernel, gram: Gram, n: int) -> None:
        self.n = n
        self.kernel = kernel
        self._gram = gram
        self._features: dict[int, Floats | None] = {}

    @property
    def gram(self) -> Gram:
        return self._gram

    @cached_property
    def kernel_scale(self) -> float:
        if self.kernel.is_distance_based:
            return 1.0
        sample = np.arange(0, self.n, 1 + self.n // SCALE_SAMPLE_ROWS)
        return float(abs(self.gram.compute_block(sample, sample)).max()) or 1.0

    @cached_property
    def doubt(self) -> str | None:
        kernel = self.kernel
        if kernel.has_formula or kernel.doubt:
            return kernel.doubt
        if self.n > MAX_SEMIDEFINITE_CHECK_ROWS:
            return f"a {kernel.name} kernel is not checked above {MAX_SEMIDEFINITE_CHECK_ROWS:,} rows"
        all_rows = np.arange(self.n)
        matrix = self.gram.compute_block(all_rows, all_rows)
        if is_semidefinite(matrix, estimate_eigenvalue_error(matrix)):
            return None
        return f"the {kernel.name} kernel is not positive semidefinite"

    def get_low_rank_features(self, max_rank: int) -> Floats | None:
        """Φ with ΦΦᵀ = K, or None if the rank of K exceeds `max_rank`."""
        if max_rank not in self._features:
            diagonal = self.compute_diagonal(np.arange(self.n))
            self._features[max_rank] = compute_low_rank_features(self.gram, diagonal, max_rank)
        return self._features[max_rank]

    def take(self, indices: Indices) -> "KernelData":
        return KernelData(self.kernel, self.gram.take_subset(indices), len(indices))


def prepare_data(rows: Rows, kernel: Kernel, *, center: bool) -> PreparedData:
    """`center` is whether the problems allow linear rows to be centered."""
    if kernel.name == "linear":
        return LinearData.from_rows(rows, center=center)
    return KernelData(kernel, precompute_if_small(kernel.create_gram(rows, rows.n), rows.n), rows.n)


def compute_linear_gram(rows: Rows) -> Floats:
    """x_i·x_j for all pairs of a small set of rows."""
    return (
        Kernel().create_cpu_gram(rows).compute_square_block(np.arange(rows.n))
        if rows.is_sparse
        else rows.compute_row_products()
    )


def precompute_if_small(gram: Gram, n: int) -> Gram:
    return gram.precompute_values(n) if gram.should_precompute(n, repeated=n <= SMALL_GRAM_ROWS) else gram


def estimate_eigenvalue_error(matrix: Floats) -> float:
    """How far below zero rounding can put an eigenvalue of a positive semidefinite kernel matrix.

    A matrix whose entries are all exact in float32 is assumed to have been computed in it. Those errors have
    random signs, so their effect grows as √n. The check's own float64 errors are allowed to grow as n.
    """
    diagonal = abs(matrix.diagonal())
    with np.errstate(over="ignore"):
        is_float32 = np.array_equal(matrix.astype(np.float32), matrix)
    float32_error = float(np.finfo(np.float32).eps) * float(np.linalg.norm(diagonal)) if is_float32 else 0.0
    return max(16 * (float32_error + EPSILON * float(diagonal.sum())), float(np.finfo(np.float64).tiny))


def is_semidefinite(matrix: Floats, tolerance: float) -> bool:
    """Whether no eigenvalue is below −tolerance."""
    try:
        np.linalg.cholesky(matrix + tolerance * np.eye(len(matrix)))
    except np.linalg.LinAlgError:
        return False
    return True
