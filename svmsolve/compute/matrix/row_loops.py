"""Compiled loops over rows, each written once for dense and CSR storage.

`data` is (matrix, center) for dense rows and (indptr, indices, values) for CSR. A loop reads row i as:

    first, last = get_row_range(data, i)
    for k in range(first, last):
        column, value = get_entry(data, i, k)

The center is subtracted from dense rows on access, so centering needs no copy.

x̃ is a row augmented with the feature `constant`, whose weight is the intercept. `constant` is 1 for a model
with an intercept and 0 otherwise. Vectors that multiply x̃ have d + 1 entries. A parallel reduction adds to
`sums[part.number]`.
"""

from typing import Any

import numpy as np

from svmsolve.compute.arrays import Array, Floats, Indices
from svmsolve.compute.jit import compiled, compiled_strict, inlined, overloaded
from svmsolve.compute.llvm.intrinsics import LOWER, NO_TRANSPOSE, prefetch, syrk
from svmsolve.compute.parallel import Part, parallel_loop

type RowData = tuple[Array, ...]
unsigned: Any = np.uint64  # an unsigned index skips numba's check for negative indices

PREFETCHED_ENTRIES = 48  # of a sparse row: three cache lines of its indices


def _is_dense(data: Any) -> bool:
    """Called at compile time, on the numba type of `data`."""
    return len(data) == 2


@overloaded
def get_row_range(data: Any, i: Any) -> Any:
    """Return the half-open range of the positions k of row i's entries."""

    def run_dense(data: RowData, i: int) -> Any:
        matrix = data[0]
        return unsigned(0), unsigned(matrix.shape[1])

    def run_sparse(data: RowData, i: int) -> Any:
        indptr = data[0]
        return unsigned(indptr[unsigned(i)]), unsigned(indptr[unsigned(i + 1)])

    return run_dense if _is_dense(data) else run_sparse


@overloaded
def get_entry(data: Any, i: Any, k: Any) -> Any:
    """The column and value at position k of row i."""

    def run_dense(data: RowData, i: int, k: int) -> Any:
        matrix, center = data
        return k, matrix[unsigned(i), k] - center[k]

    def run_sparse(data: RowData, i: int, k: int) -> Any:
        _, indices, values = data
        return unsigned(indices[k]), np.float64(values[k])

    return run_dense if _is_dense(data) else run_sparse


@overloaded
def get_stored_entry(data: Any, i: Any, k: Any) -> Any:
    """`get_entry` without subtracting the center, so that the difference of two rows loses no precision."""

    def run_dense(data: RowData, i: int, k: int) -> Any:
        matrix = data[0]
        return k, np.float64(matrix[unsigned(i), k])

    def run_sparse(data: RowData, i: int, k: int) -> Any:
        return get_entry(data, i, k)

    return run_dense if _is_dense(data) else run_sparse


@overloaded
def prefetch_row(data: Any, i: Any) -> Any:
    """Prefetch the first cache lines of row i. The hardware prefetcher loads the rest."""

    def run_dense(data: RowData, i: int) -> None:
        matrix = data[0]
        prefetch(matrix, i * matrix.shape[1])

    def run_sparse(data: RowData, i: int) -> None:
        indptr, indices, values = data
        first = np.int64(indptr[i])
        for k in range(0, PREFETCHED_ENTRIES, 16):  # a cache line holds 16 indices, or 8 values
            prefetch(indices, first + k)
            prefetch(values, first + k)
            prefetch(values, first + k + 8)

    return run_dense if _is_dense(data) else run_sparse


@overloaded
def compute_row_dot(data: Any, i: Any, w: Any) -> Any:
    """x_i·w."""

    def run_dense(data: RowData, i: int, w: Floats) -> float:
        total = 0.0
        _, d = get_row_range(data, i)
        for k in range(d):
            _, value = get_entry(data, i, k)
            total += value * w[k]
        return total

    def run_sparse(data: RowData, i: int, w: Floats) -> float:
        # Unrolled by four, or LLVM would emit slower vector gathers. Two accumulators allow parallel
        # additions. The increments are unsigned so that k stays unsigned.
        _, columns, values = data
        k, last = get_row_range(data, i)
        one, two, three = unsigned(1), unsigned(2), unsigned(3)
        even = 0.0
        odd = 0.0
        while k + three < last:
            even += values[k] * w[unsigned(columns[k])]
            odd += values[k + one] * w[unsigned(columns[k + one])]
            even += values[k + two] * w[unsigned(columns[k + two])]
            odd += values[k + three] * w[unsigned(columns[k + three])]
            k += unsigned(4)
        for tail in (k, k + one, k + two):
            if tail < last:
                even += values[tail] * w[unsigned(columns[tail])]
        return even + odd

    return run_dense if _is_dense(data) else run_sparse


@inlined
def add_row(data: RowData, i: int, factor: float, out: Floats) -> None:
    """out += factor · x_i."""
    first, last = get_row_range(data, i)
    for k in range(first, last):
        column, value = get_entry(data, i, k)
        out[column] += factor * value


@compiled
def compute_dots(data: RowData, start: int, stop: int, w: Floats, b: float, out: Floats) -> None:
    """out_i = x_i·w + b."""
    for i in range(start, stop):
        out[i] = compute_row_dot(data, i, w) + b


@parallel_loop
def compute_dots_in_parallel(part: Part, data: RowData, w: Floats, b: float, out: Floats) -> None:
    compute_dots(data, part.start, part.stop, w, b, out)


@parallel_loop
def compute_selected_dots(part: Part, data: RowData, index: Indices, w: Floats, out: Floats) -> None:
    """out_k = x_i·w, for i = index[k]."""
    for k in range(part.start, part.stop):
        out[k] = compute_row_dot(data, index[k], w)


@compiled
def add_rows(data: RowData, start: int, stop: int, factors: Floats, constant: float, out: Floats) -> None:
    """out += Σ factor_i x̃_i."""
    total = 0.0
    for i in range(start, stop):
        if factors[i] != 0:
            add_row(data, i, factors[i], out)
            total += factors[i]
    out[-1] += constant * total


@parallel_loop
def add_rows_in_parallel(part: Part, data: RowData, factors: Floats, constant: float, sums: Floats) -> None:
    add_rows(data, part.start, part.stop, factors, constant, sums[part.number])


@compiled
def gather_rows(data: RowData, index: Indices, out: Floats) -> None:
    """out_k += x_i, for i = index[k]."""
    for k in range(len(index)):
        add_row(data, index[k], 1.0, out[k])


@parallel_loop
def compute_squared_norms(part: Part, data: RowData, out: Floats) -> None:
    for i in range(part.start, part.stop):
        total = 0.0
        first, last = get_row_range(data, i)
        for k in range(first, last):
            _, value = get_entry(data, i, k)
            total += value * value
        out[i] = total


@parallel_loop
def add_column_squares(part: Part, data: RowData, weights: Floats, constant: float, sums: Floats) -> None:
    """Add the diagonal of Σ weight_i x̃_i x̃_iᵀ."""
    out = sums[part.number]
    for i in range(part.start, part.stop):
        if weights[i] != 0:
            first, last = get_row_range(data, i)
            for k in range(first, last):
                column, value = get_entry(data, i, k)
                out[column] += weights[i] * value * value
            out[-1] += weights[i] * constant * constant


@parallel_loop
def apply_outer_products(
    part: Part, data: RowData, weights: Floats, constant: float, z: Floats, sums: Floats
) -> None:
    """Add (Σ weight_i x̃_i x̃_iᵀ) z."""
    out = sums[part.number]
    for i in range(part.start, part.stop):
        if weights[i] != 0:
            factor = weights[i] * (compute_row_dot(data, i, z) + constant * z[-1])
            add_row(data, i, factor, out)
            out[-1] += factor * constant


@parallel_loop
def add_outer_products(part: Part, data: RowData, weights: Floats, constant: float, sums: Floats) -> None:
    """Add the upper triangle of Σ weight_i x̃_i x̃_iᵀ, entry by entry. For very sparse rows."""
    out = sums[part.number]
    d = len(out) - 1
    for i in range(part.start, part.stop):
        if weights[i] != 0:
            first, last = get_row_range(data, i)
            for k in range(first, last):
                column, value = get_entry(data, i, k)
                out_row = out[column]
                factor = weights[i] * value
                for m in range(k, last):
                    other_column, other_value = get_entry(data, i, m)
                    out_row[other_column] += factor * other_value
                out_row[d] += factor * constant
            out[d, d] += weights[i] * constant * constant


@compiled
def add_outer_blocks(
    data: RowData, start: int, stop: int, weights: Floats, constant: float, block: Floats, out: Floats
) -> None:
    """`add_outer_products` with syrk, which adds ±BᵀB for a block B whose rows are √|weight_i| x̃_i."""
    size = len(out)
    for sign in (1.0, -1.0):
        count = 0
        for i in range(start, stop):
            if sign * weights[i] > 0:
                root = np.sqrt(sign * weights[i])
                block_row = block[count]
                for column in range(size):
                    block_row[column] = 0.0
                add_row(data, i, root, block_row)
                block_row[size - 1] = root * constant
                count += 1
            if count == len(block) or (count and i == stop - 1):
                # BLAS is column-major, so its lower triangle is our upper one.
                syrk((LOWER, NO_TRANSPOSE, size, count, sign, block, size, 1.0, out, size))
                count = 0


@parallel_loop
def add_outer_blocks_in_parallel(
    part: Part, data: RowData, weights: Floats, constant: float, blocks: Floats, sums: Floats
) -> None:
    add_outer_blocks(data, part.start, part.stop, weights, constant, blocks[part.thread], sums[part.number])


@compiled
def copy_sparse_rows(data: RowData, index: Indices, indptr: Array, indices: Array, values: Array) -> None:
    """Copy the rows in `index` to `indices` and `values`, at the offsets in `indptr`."""
    for row in range(len(index)):
        position = unsigned(indptr[row])
        first, last = get_row_range(data, index[row])
        for k in range(first, last):
            indices[position], values[position] = get_entry(data, index[row], k)
            position += unsigned(1)


@compiled
def copy_nonzeros(matrix: Array, center: Floats, indptr: Array, indices: Array, values: Array) -> None:
    """Dense to CSR. To avoid a branch, zeros are written and overwritten, so outputs need nnz + 1 slots."""
    position = unsigned(0)
    for i in range(len(matrix)):
        for column in range(matrix.shape[1]):
            indices[position] = column
            values[position] = matrix[i, column] - center[column]
            position += unsigned(matrix[i, column] != center[column])
        indptr[i + 1] = position


@compiled
def scan_indices(indptr: Array, indices: Array) -> tuple[int, int, bool]:
    """Return a CSR matrix's minimum and maximum column index, and whether it is in canonical format."""
    min_column = indices[0]
    max_column = indices[0]
    descent_count = 0
    # A single loop over all entries vectorizes; a loop per short row does not.
    for k in range(len(indices) - 1):
        column = indices[k + 1]
        min_column = min(min_column, column)
        max_column = max(max_column, column)
        descent_count += column <= indices[k]
    # Exclude the descents at row boundaries, which are valid.
    for i in range(1, len(indptr) - 1):
        if 0 < indptr[i] < indptr[i + 1]:
            descent_count -= indices[indptr[i]] <= indices[indptr[i] - 1]
    return min_column, max_column, descent_count == 0


@compiled_strict
def add_rows_compensated(data: RowData, factors: Floats, out: Floats, errors: Floats) -> None:
    """out += Σ factor_i x_i, accumulating the rounding errors in `errors` (Knuth's two-sum)."""
    for i in range(len(factors)):
        first, last = get_row_range(data, i)
        for k in range(first, last if factors[i] != 0 else first):
            column, value = get_entry(data, i, k)
            term = factors[i] * value
            total = out[column] + term
            rounded_term = total - out[column]
            errors[column] += (out[column] - (total - rounded_term)) + (term - rounded_term)
            out[column] = total
