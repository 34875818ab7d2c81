"""Kernel values and decision values for prediction. The compiled loops here do not call BLAS.

A row's scores are weighted sums of its *values*: its kernel values, or its products with a set of vectors. A
few rows are scored one at a time, with each row's values contiguous. More rows are scored in panels, with one
row per SIMD lane.
"""

from typing import NamedTuple

import numba
import numpy as np

from svmsolve.compute.arrays import Array, Floats, Indices, Matrix, is_sparse_matrix
from svmsolve.compute.jit import compiled
from svmsolve.compute.kernel import tile_loops
from svmsolve.compute.kernel.tiles import BLAS_COLUMN_THRESHOLD, TileSources, TileTargets
from svmsolve.compute.llvm.simd import (
    EXP2_PRECISIONS,
    add,
    broadcast,
    check_exp2,
    count_lanes,
    load,
    multiply,
    round_up_to_lanes,
    store,
)
from svmsolve.compute.matrix.row_loops import RowData, add_row, get_entry, get_row_range, unsigned
from svmsolve.compute.matrix.rows import BLAS_ROWS, Rows

# Block sizes of the transposing loops, which write whole cache lines from a block that stays in L1.
OUTPUT_BLOCK_SIZE = 64
ROW_BLOCK_SIZE = 8

FLOAT64 = np.dtype(np.float64)

UNIT_ROUNDOFF = 2.0**-24  # u, the maximum relative error of one float32 operation
OTHER_ROUNDINGS = 8  # a bound on the roundings of an exponent or a term outside its sums
MAX_EXPONENT_ERROR = 0.01  # below this, SAFETY_FACTOR amply covers second-order errors
SAFETY_FACTOR = 1.1
GAMMA_RANGE = 1e12  # for gamma within this factor of 1, no relevant x·z overflows or underflows
MAX_COEF = 1e30  # a sum of such coefficients does not overflow float32
MIN_TERM = 1e-37  # a smaller term may underflow


@compiled
def add_products(rows: RowData, table: RowData, out: Floats) -> None:
    """out += rows @ table. Only the table rows for nonzero entries are read."""
    for i in range(len(out)):
        total = out[i]
        first, last = get_row_range(rows, i)
        for k in range(first, last):
            column, value = get_entry(rows, i, k)
            if value != 0:
                add_row(table, column, value, total)


@compiled
def add_group_scores(
    values: Floats, coef: Floats, starts: Indices, outputs: Indices, sums: Floats, scores: Floats
) -> None:
    """Add each group's values @ coef to its outputs, in the layout of `KernelScorer`.

    `values` is rows by vectors, and `scores` is rows by outputs. `sums` is scratch space for one group.
    """
    for i in range(len(values)):
        for group in range(len(outputs)):
            for column in range(len(sums)):
                sums[column] = 0
            for j in range(unsigned(starts[group]), unsigned(starts[group + 1])):
                value = values[i, j]
                for column in range(len(sums)):
                    sums[column] += value * coef[j, column]
            for column in range(len(sums)):
                scores[i, unsigned(outputs[group, column])] += sums[column]


@compiled
def compute_panel_scores(coef: RowData, b: Floats, values: Floats, scratch: Floats, scores: Floats) -> None:
    """scores = (coef @ values).T + b, where `values` is vectors by rows, padded to whole panels.

    `scratch` holds one SIMD vector for each of OUTPUT_BLOCK_SIZE outputs.
    """
    width = values.shape[1]
    lane_count = count_lanes(values)
    for first_row in range(0, len(scores), lane_count):
        for first_output in range(0, len(b), OUTPUT_BLOCK_SIZE):
            count = min(OUTPUT_BLOCK_SIZE, len(b) - first_output)
            for j in range(count):
                output = first_output + j
                total = broadcast(values, b[output])
                first, last = get_row_range(coef, output)
                for k in range(first, last):
                    vector, factor = get_entry(coef, output, k)
                    panel = load(values, numba.intp(vector) * width + first_row)
                    total = add(total, multiply(factor, panel))
                store(scratch, j * lane_count, total)
            for lane in range(min(lane_count, len(scores) - first_row)):
                for j in range(count):
                    scores[unsigned(first_row + lane), unsigned(first_output + j)] = scratch[j, lane]


@compiled
def copy_columns(matrix: Array, columns: Indices, out: Floats) -> None:
    """out[j, i] = matrix[i, columns[j]]."""
    for top in range(0, len(matrix), ROW_BLOCK_SIZE):
        bottom = min(top + ROW_BLOCK_SIZE, len(matrix))
        for j in range(len(columns)):
            column = unsigned(columns[j])
            for i in range(unsigned(top), unsigned(bottom)):
                out[j, i] = matrix[i, column]


def transpose_vectors(vectors: Matrix) -> Rows:
    """Return the float64 transpose, so that a sparse row reads only the entries of its own features."""
    if is_sparse_matrix(vectors):
        return Rows.from_matrix(vectors.T.tocsr().astype(np.float64, copy=False))
    return Rows.from_matrix(np.ascontiguousarray(vectors.T, np.float64))


def multiply_rows(rows: Rows, table: Rows) -> Floats:
    """rows @ table, without BLAS."""
    out = np.zeros((rows.n, table.d))
    add_products(rows.data, table.data, out)
    return out


class RowwiseSources:
    """Sources for a few targets with the same center, which would leave most lanes of a tile unused.

    They must have `has_accurate_products`.
    """

    def __init__(self, sources: TileTargets) -> None:
        self._formula = sources.formula
        self._table = transpose_vectors(sources.rows.to_matrix())
        self._norms = np.zeros(round_up_to_lanes(sources.rows.n))
        self._norms[: sources.rows.n] = sources.norms

    def compute_values(self, targets: TileTargets) -> Floats:
        """K(source, target), targets by sources. Columns after the last source are padding."""
        check_exp2(FLOAT64)
        values = np.zeros((targets.rows.n, len(self._norms)))
        add_products(targets.rows.data, self._table.data, values)
        tile_loops.convert_products_to_kernel(self._formula, self._norms, targets.norms, values)
        return values


class BoundedSums(NamedTuple):
    sums: Floats  # targets by outputs
    errors: Floats  # a bound on the error of all of a target's sums; infinite if there is no valid bound


class Float32Sums:
    """Σ coef[source, output] K(source, target) for RBF in float32, twice as fast, with an error bound.

    Targets must have the same storage and center as the sources.
    """

    def __init__(self, sources: TileTargets, coef: Floats) -> None:
        self._sources = TileSources(sources, np.arange(sources.rows.n), np.float32)
        self._max_norm = float(np.sqrt(sources.norms.max()))
        max_coef = abs(coef).max(axis=1)
        self._coef = np.column_stack([coef, max_coef])
        min_value = 2.0 ** EXP2_PRECISIONS[32].min_exponent  # exp2 clamps its result to this
        self._absolute_error = min_value * max_coef.sum() + MIN_TERM * len(coef)

    @staticmethod
    def supports_sources(sources: TileTargets, coef: Floats) -> bool:
        """Whether matrix products dominate the cost, and the error bound is valid."""
        formula = sources.formula
        is_wide = not sources.rows.is_sparse and sources.rows.d > BLAS_COLUMN_THRESHOLD
        in_range = 1 / GAMMA_RANGE < formula.gamma < GAMMA_RANGE and abs(coef).max() < MAX_COEF
        return formula.kind == tile_loops.RBF and is_wide and bool(in_range)

    def estimate_sums(self, targets: TileTargets) -> BoundedSums:
        product = self._sources.compute_product(self._coef, targets, np.arange(targets.rows.n))
        sums = product[:-1]
        magnitudes = product[-1]  # bounds the sum of any output's absolute terms
        # The exponent is −γ(‖x‖² + ‖z‖² − 2x·z). In any order, the error of x·z is at most d·u·‖x‖‖z‖.
        norms = np.sqrt(targets.norms)
        product_errors = 2 * targets.rows.d * norms * self._max_norm
        other_errors = OTHER_ROUNDINGS * (norms + self._max_norm) ** 2
        exponent_errors = UNIT_ROUNDOFF * targets.formula.gamma * (product_errors + other_errors)
        # That is also each value's relative error. Up to BLAS_ROWS terms are then added in float32.
        sum_error = UNIT_ROUNDOFF * (BLAS_ROWS + OTHER_ROUNDINGS)
        relative = exponent_errors + EXP2_PRECISIONS[32].tolerance + sum_error
        is_valid = exponent_errors < MAX_EXPONENT_ERROR
        errors = np.full(len(magnitudes), np.inf)
        errors[is_valid] = SAFETY_FACTOR * (relative[is_valid] * magnitudes[is_valid] + self._absolute_error)
        return BoundedSums(np.where(is_valid, sums, 0).T, errors)
