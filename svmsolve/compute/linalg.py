"""Vector operations that do not allocate, and Cholesky solvers for numerically singular symmetric systems."""

import math
from functools import partial

import numpy as np

from svmsolve.compute.arrays import Array, Floats
from svmsolve.compute.jit import compiled, inlined
from svmsolve.compute.llvm.intrinsics import (
    LOWER,
    NO_TRANSPOSE,
    NON_UNIT,
    RIGHT,
    TRANSPOSE,
    gemm,
    potrf,
    trsm,
    trsv,
)
from svmsolve.compute.threads import choose_part_count, map_in_threads, split_range

JITTERS = (1e-14, 1e-11, 1e-8)  # relative to the diagonal; tried in order until the factorization succeeds
MIN_PIVOT_RATIO = 1e-10  # of a squared pivot to its previous value; below this, rounding error dominates
MIN_PARALLEL_ROWS = 1000  # a smaller factorization takes under 5 ms, so call overhead would dominate

BAND_ROWS = 128  # enough for peak BLAS speed, while the serial diagonal factorization stays small
BAND_PART_COST = 2e7  # multiply-adds per part; BLAS repacks the band for each part


@inlined
def compute_dot(left: Floats, right: Floats) -> float:
    """`right` may be longer than `left`."""
    total = 0.0
    for i in range(len(left)):
        total += left[i] * right[i]
    return total


@inlined
def compute_l1_norm(values: Floats) -> float:
    total = 0.0
    for i in range(len(values)):
        total += abs(values[i])
    return total


@inlined
def fill_vector(values: Floats, value: float) -> None:
    for i in range(len(values)):
        values[i] = value


@inlined
def scale_vector(values: Floats, factor: float) -> None:
    for i in range(len(values)):
        values[i] *= factor


@inlined
def add_scaled(total: Floats, factor: float, values: Floats) -> None:
    for i in range(len(total)):
        total[i] += factor * values[i]


@compiled
def copy_vector(source: Floats, target: Floats) -> None:
    for i in range(len(source)):
        target[i] = source[i]


@compiled
def factorize_cholesky(matrix: Floats, ridge: Floats, factor: Floats, status: Array) -> bool:
    """Write the Cholesky factor of matrix + diag(ridge) to `factor`. Only upper triangles are accessed.

    `status` is one int64 for LAPACK's `info`. Return False if the matrix is not positive semidefinite.
    """
    size = len(matrix)
    for jitter in JITTERS:
        for i in range(size):
            source = matrix[i][i:]
            target = factor[i][i:]
            for j in range(len(target)):
                target[j] = source[j]
            target[0] += jitter * target[0] + ridge[i]
        status[0] = 0
        potrf((LOWER, size, factor, size, status))  # LAPACK is column-major: its lower is our upper
        if status[0] == 0:
            return True
    return False


def factorize_in_parallel(matrix: Floats, ridge: Floats, factor: Floats, status: Array) -> bool:
    """`factorize_cholesky` for Python callers, multithreaded for a large matrix."""
    if len(matrix) < MIN_PARALLEL_ROWS:
        return factorize_cholesky(matrix, ridge, factor, status)
    return any(_factorize_blocked(matrix, jitter * matrix.diagonal() + ridge, factor) for jitter in JITTERS)


@compiled
def solve_in_place(factor: Floats, rhs: Floats) -> None:
    """Two triangular solves, which are faster than LAPACK's potrs for a single right-hand side."""
    size = len(rhs)
    trsv((LOWER, NO_TRANSPOSE, NON_UNIT, size, factor, size, rhs, 1))
    trsv((LOWER, TRANSPOSE, NON_UNIT, size, factor, size, rhs, 1))


@compiled
def solve_bordered(factor: Floats, rhs: Floats, total: float, b_ridge: float, scratch: Floats) -> float:
    """Solve A x + b = rhs and Σx = total + b_ridge·b. Return b, and overwrite `rhs` with x."""
    for i in range(len(scratch)):
        scratch[i] = 1.0
    solve_in_place(factor, rhs)
    solve_in_place(factor, scratch)
    numerator = -total
    denominator = b_ridge
    for i in range(len(rhs)):
        numerator += rhs[i]
        denominator += scratch[i]
    b = numerator / denominator
    for i in range(len(rhs)):
        rhs[i] -= b * scratch[i]
    return b


@compiled
def _update_factor(factor: Floats, vectors: Floats, signs: Floats) -> bool:
    """Update `factor` for the addition of Σ sign·v vᵀ (Gill, Golub, Murray and Saunders, 1974).

    All rotations are applied to a row while it is in cache. Return False if the result is not definite.
    """
    for i in range(len(factor)):
        row = factor[i][i:]
        for k in range(len(vectors)):
            vector = vectors[k][i:]
            if vector[0] == 0:
                continue
            ratio = vector[0] / row[0]
            pivot_ratio = 1 + signs[k] * ratio * ratio
            if not pivot_ratio > MIN_PIVOT_RATIO:
                return False
            pivot_scale = math.sqrt(pivot_ratio)
            row_scale = 1 / pivot_scale
            vector_scale = signs[k] * ratio / pivot_scale
            for j in range(len(row)):
                row[j] = row_scale * row[j] + vector_scale * vector[j]
                vector[j] = pivot_scale * vector[j] - ratio * row[j]
    return True


class Cholesky:
    """A factor of matrix + diag(ridge), from the upper triangle of a positive semidefinite matrix."""

    def __init__(self, matrix: Floats, ridge: Floats) -> None:
        self._factor = np.empty(matrix.shape)
        if not factorize_in_parallel(matrix, ridge, self._factor, np.zeros(1, np.int64)):
            raise np.linalg.LinAlgError("the matrix is not positive semidefinite")

    def add_outer_products(self, vectors: Floats, weights: Floats) -> bool:
        """Update the factor for the addition of Σ weight·v vᵀ. After a False result the factor is invalid."""
        order = np.argsort(-weights)  # updates before downdates, so that the matrix stays definite
        scaled = vectors[order] * np.sqrt(abs(weights[order]))[:, None]
        return _update_factor(self._factor, scaled, np.sign(weights[order]))

    def solve(self, rhs: Floats) -> Floats:
        solution = rhs.copy()
        solve_in_place(self._factor, solution)
        return solution

    def solve_bordered(self, rhs: Floats, total: float, b_ridge: float) -> tuple[Floats, float]:
        """Return x and b such that A x + b = rhs and Σx = total + b_ridge·b."""
        solution = rhs.copy()
        b = solve_bordered(self._factor, solution, total, b_ridge, np.empty(len(rhs)))
        return solution, b


def _factorize_blocked(matrix: Floats, ridge: Floats, factor: Floats) -> bool:
    """`factorize_cholesky` without jitter, on all threads, one band of rows at a time.

    The partition depends only on the size, whereas BLAS threading would round differently for each thread
    count. With A = UᵀU (U is L to the column-major BLAS), the steps for band k are:

        A_kj ← A_kj − Σ_{i<k} U_ikᵀ U_ij,        U_kk = chol(A_kk),        U_kj = U_kk⁻ᵀ A_kj.
    """
    size = len(matrix)
    status = np.zeros(1, np.int64)
    for top in range(0, size, BAND_ROWS):
        band = top, min(top + BAND_ROWS, size)
        trailing_rows = size - band[1]
        part_count = choose_part_count(trailing_rows * BAND_ROWS * (top + BAND_ROWS), BAND_PART_COST)
        ranges = split_range(trailing_rows, part_count) if trailing_rows else []
        parts = [(band[1] + start, band[1] + stop) for start, stop in ranges]
        map_in_threads(partial(_update_band, matrix, ridge, factor, status, band), [band, *parts])
        if status[0]:
            return False
        map_in_threads(partial(_solve_band, factor, band), parts)
    return True


@compiled
def _update_band(
    matrix: Floats,
    ridge: Floats,
    factor: Floats,
    status: Array,
    band: tuple[int, int],
    columns: tuple[int, int],
) -> None:
    """Apply the Schur complement update to `columns` of `band`, and factorize a diagonal block."""
    top, bottom = band
    left, right = columns
    size = len(matrix)
    for i in range(top, bottom):
        source = matrix[i][left:right]
        target = factor[i][left:right]
        for j in range(len(target)):
            target[j] = source[j]
    height = bottom - top
    width = right - left
    block = factor[top][left:]
    U_ij = factor[0][left:]
    U_ik = factor[0][top:]
    gemm((NO_TRANSPOSE, TRANSPOSE, width, height, top, -1.0, U_ij, size, U_ik, size, 1.0, block, size))
    if left == top:
        for i in range(top, bottom):
            factor[i, i] += ridge[i]
        potrf((LOWER, height, block, size, status))


@compiled
def _solve_band(factor: Floats, band: tuple[int, int], columns: tuple[int, int]) -> None:
    top, bottom = band
    left, right = columns
    size = len(factor)
    diagonal = factor[top][top:]
    block = factor[top][left:]
    trsm((RIGHT, LOWER, TRANSPOSE, NON_UNIT, right - left, bottom - top, 1.0, diagonal, size, block, size))
