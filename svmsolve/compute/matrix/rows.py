"""A dense or CSR data matrix, read in place and accumulated in float64."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import scipy

from svmsolve.compute.arrays import Array, Floats, Indices, Matrix
from svmsolve.compute.matrix import row_loops as loops
from svmsolve.compute.threads import choose_part_count, count_threads, map_in_threads, split_range

ENTRIES_PER_PART = 300_000  # about 0.1 ms of work, the minimum that amortizes waking a thread
RESULT_ENTRY_COST = 4  # of zeroing and reducing one entry of a partial result, in entries read
DATA_TO_RESULT_RATIO = 16  # limits the partial results to about 1/8 of the size of the data

SAMPLE_ROWS = 512  # enough to estimate a center or a density
PROBE_ROWS = 16  # enough to test whether a center is skewed, or whether a column is always stored
MIN_OFFSET_RATIO = 2.0  # |median| / range above which centering a sparse column justifies a copy

SPARSE_OUTER_DENSITY = 0.15  # below this, entrywise outer products are faster than BLAS on dense rows
BLAS_ROWS = 256  # per BLAS call: enough for peak speed, few enough to stay in cache
BLAS_SPEEDUP = 24  # BLAS multiply-adds in the time that a loop reads one entry
PRODUCT_COLUMNS = 1024  # centered at a time, which bounds the temporary copy


def to_read_only(array: Array) -> Array:
    """A read-only view protects the caller's data, and gives all inputs one numba signature."""
    view = array.view()
    view.flags.writeable = False
    return view


def _take_strided(array: Array, count: int) -> Array:
    """Return a view of evenly spaced rows: between `count` and 2·`count`, or all if there are fewer."""
    return array[:: max(1, len(array) // count)]


class Rows:
    """An n by d matrix, with `center` subtracted from each row.

    row_loops.py defines `data`, x̃ and `constant`. Dense values are stored unchanged, and sparse values with
    the center already subtracted.
    """

    def __init__(self, data: loops.RowData, d: int, center: Floats) -> None:
        self.data = tuple(map(to_read_only, data))
        self.is_sparse = len(data) == 3
        self.d = d
        self.center = center
        if self.is_sparse:
            indptr, _, self.values = self.data
            self.n = len(indptr) - 1
        else:
            self.values, _ = self.data
            self.n = len(self.values)
        self.entry_count = self.values.size

    @classmethod
    def from_matrix(cls, matrix: Matrix) -> "Rows":
        """Wrap a 2-D array, or a CSR matrix with sorted indices and no duplicates."""
        d = matrix.shape[1]
        zero_center = np.zeros(d)
        if isinstance(matrix, np.ndarray):
            return cls((matrix, zero_center), d, zero_center)
        entry_count = matrix.indptr[-1]
        return cls((matrix.indptr, matrix.indices[:entry_count], matrix.data[:entry_count]), d, zero_center)

    def __reduce__(self) -> tuple[Any, ...]:
        return Rows, (self.data, self.d, self.center)

    def to_matrix(self) -> Matrix:
        """Return the centered rows as an array or a CSR matrix."""
        if self.is_sparse:
            indptr, indices, values = self.data
            return scipy.sparse.csr_matrix((values, indices, indptr), shape=(self.n, self.d))
        return self.values - self.center if self.center.any() else self.values

    def to_dense(self) -> Floats:
        return np.asarray(self.to_matrix().toarray() if self.is_sparse else self.to_matrix(), np.float64)

    @property
    def density(self) -> float:
        return self.entry_count / max(1, self.n * self.d)

    def take_sample(self) -> "Rows":
        """Return a few hundred evenly spaced rows."""
        step = self.n // SAMPLE_ROWS
        return self.take(np.arange(0, self.n, step)) if step > 1 else self

    def to_centered(self) -> "Rows":
        """Subtract a robust estimate of the center. Sparse rows keep their sparsity."""
        center = self._estimate_sparse_center() if self.is_sparse else self._estimate_dense_center()
        return self.subtract_center(center)

    def _estimate_dense_center(self) -> Floats:
        """Use each column's mean, or its median if outliers put nearly all rows on one side of the mean."""
        sample = _take_strided(self.values, SAMPLE_ROWS)
        center: Floats = sample.sum(axis=0, dtype=np.float64) / len(sample)
        probe = _take_strided(sample, PROBE_ROWS)
        above_count = (probe > center).sum(axis=0, dtype=np.uint8)
        minority_count = np.minimum(above_count, len(probe) - above_count)
        skewed = np.flatnonzero(minority_count <= len(probe) // 8)
        if len(skewed):
            center[skewed] = np.sort(probe[:, skewed], axis=0)[len(probe) // 2]
        return center

    def _estimate_sparse_center(self) -> Floats:
        """Return the median of each column that is always stored and far from 0, and 0 for the others."""
        center = np.zeros(self.d)
        indptr, indices, _ = self.data
        columns = set(indices[: indptr[1]].tolist())
        for i in range(0, self.n, max(1, self.n // PROBE_ROWS)):
            columns = columns.intersection(indices[indptr[i] : indptr[i + 1]].tolist())
            if not columns:
                return center
        common = np.array(sorted(columns))
        sample = self.take_sample().to_matrix()[:, common].toarray()
        low, median, high = np.quantile(sample.astype(np.float64), [0.05, 0.5, 0.95], axis=0)
        is_offset = (abs(median) > MIN_OFFSET_RATIO * (high - low)) & sample.all(axis=0)
        center[common[is_offset]] = median[is_offset]
        return center

    def subtract_center(self, center: Floats) -> "Rows":
        """These rows must be uncentered."""
        if not self.is_sparse:
            return Rows((self.values, center), self.d, center)
        if not center.any():
            return self
        shifted = self.to_matrix() - scipy.sparse.csr_matrix(np.ones((self.n, 1))) @ scipy.sparse.csr_matrix(
            center
        )
        shifted.sort_indices()
        return Rows(Rows.from_matrix(shifted).data, self.d, center)

    def take(self, index: Indices) -> "Rows":
        """Return a contiguous copy of the rows in `index`, with the same center."""
        if not self.is_sparse:
            return Rows((self._take_dense(index), self.center), self.d, self.center)
        indptr, indices, values = self.data
        starts = np.zeros(len(index) + 1, indptr.dtype)
        np.cumsum(indptr[index + 1] - indptr[index], out=starts[1:])
        copy = (starts, np.empty(starts[-1], indices.dtype), np.empty(starts[-1], values.dtype))
        loops.copy_sparse_rows(self.data, index, *copy)
        return Rows(copy, self.d, self.center)

    def _take_dense(self, index: Indices) -> Array:
        if not self.values.flags.c_contiguous:  # ndarray.take would first copy the whole array
            return np.ascontiguousarray(self.values[index])
        part_count = choose_part_count(len(index) * self.d, ENTRIES_PER_PART)
        if part_count == 1:
            return self.values.take(index, axis=0)
        index = np.arange(self.n)[index]  # checks the bounds, which mode="wrap" does not
        selected = np.empty((len(index), self.d), self.values.dtype)

        def copy_part(bounds: tuple[int, int]) -> None:
            part = slice(*bounds)
            self.values.take(index[part], axis=0, out=selected[part], mode="wrap")  # "raise" copies twice

        map_in_threads(copy_part, split_range(len(index), part_count))
        return selected

    def take_augmented(self, index: Indices, constant: float) -> Floats:
        """Return x̃ for the rows in `index`, as a dense array."""
        out = np.zeros((len(index), self.d + 1))
        loops.gather_rows(self.data, index, out)
        out[:, -1] = constant
        return out

    def take_columns(self, index: Indices) -> "Rows":
        """`index` must be strictly increasing. The columns keep their center."""
        if len(index) == self.d:
            return self
        center = self.center[index]
        if self.is_sparse:
            return Rows(Rows.from_matrix(self.to_matrix()[:, index]).data, len(index), center)
        return Rows((self.values.take(index, axis=1), center), len(index), center)

    def with_values(self, values: Array) -> "Rows":
        """Return sparse rows with the same sparsity pattern and the given values."""
        indptr, indices, _ = self.data
        return Rows((indptr, indices, values), self.d, self.center)

    def to_transposed(self) -> "Rows":
        """Return a copy of the transpose of the centered matrix."""
        matrix = self.to_matrix().T
        matrix = matrix.tocsr() if self.is_sparse else np.ascontiguousarray(matrix, np.float64)
        return Rows.from_matrix(matrix)

    def to_sparse(self) -> "Rows":
        """Convert to CSR storage, with the same center."""
        if self.is_sparse:
            return self
        count = int(np.count_nonzero(self.values != self.center))
        index_type = np.int32 if max(count, self.d) < np.iinfo(np.int32).max else np.int64
        indptr = np.zeros(self.n + 1, index_type)
        indices = np.empty(count + 1, index_type)
        values = np.empty(count + 1)
        loops.copy_nonzeros(self.values, self.data[1], indptr, indices, values)
        return Rows((indptr, indices[:count], values[:count]), self.d, self.center)

    def dot(self, w: Floats, b: float = 0.0) -> Floats:
        """x_i·w + b for every row. Entries of w past the last column are ignored."""
        return self._map_rows(loops.compute_dots_in_parallel, w, b)

    def compute_selected_dots(self, index: Indices, w: Floats) -> Floats:
        """x_i·w for the rows in `index`."""
        out = np.empty(len(index))
        part_count = choose_part_count(len(index) * self.entry_count / self.n, ENTRIES_PER_PART)
        loops.compute_selected_dots(len(index), part_count, self.data, index, w, out)
        return out

    @cached_property
    def squared_norms(self) -> Floats:
        return self._map_rows(loops.compute_squared_norms)

    def combine_rows(self, factors: Floats, constant: float = 1.0, out: Floats | None = None) -> Floats:
        """Σ factor_i x̃_i, added to `out`."""
        return self._reduce_rows(loops.add_rows_in_parallel, factors, out, constant)

    def combine_compensated(self, factors: Floats) -> Floats:
        """Σ factor_i x_i by compensated summation: only the individual terms are rounded."""
        total, errors = np.zeros((2, self.d))
        loops.add_rows_compensated(self.data, factors, total, errors)
        return np.asarray(total + errors)

    def sum_column_squares(self, weights: Floats, constant: float = 1.0) -> Floats:
        """The diagonal of Σ weight_i x̃_i x̃_iᵀ."""
        return self._reduce_rows(loops.add_column_squares, weights, None, constant)

    def apply_outer_products(self, weights: Floats, constant: float, z: Floats) -> Floats:
        """(Σ weight_i x̃_i x̃_iᵀ) z."""
        return self._reduce_rows(loops.apply_outer_products, weights, None, constant, z)

    def add_outer_products(self, weights: Floats, constant: float, out: Floats) -> None:
        """Add Σ weight_i x̃_i x̃_iᵀ to the upper triangle of `out`."""
        row_entries = self.entry_count / self.n
        if self.density < SPARSE_OUTER_DENSITY:
            self._reduce_rows(loops.add_outer_products, weights, out, constant, row_cost=row_entries**2 / 2)
        else:
            row_cost = row_entries + out.size / BLAS_SPEEDUP
            self._reduce_rows(_add_outer_blocks, weights, out, constant, row_cost=row_cost)

    def compute_row_products(self) -> Floats:
        """x_i·x_j for all pairs of a few wide dense rows, parallelized over the columns."""
        values, center = self.data

        def add_columns(part: tuple[int, int]) -> Floats:
            start, stop = part
            total = np.zeros((self.n, self.n))
            for left in range(start, stop, PRODUCT_COLUMNS):
                columns = slice(left, min(left + PRODUCT_COLUMNS, stop))
                block = values[:, columns] - center[columns]
                total += block @ block.T
            return total

        # Each part has an n by n result, so at most d / n parts use no more memory than the rows.
        part_count = min(choose_part_count(self.entry_count, ENTRIES_PER_PART), self.d // self.n)
        return np.asarray(np.sum(map_in_threads(add_columns, split_range(self.d, part_count)), axis=0))

    def _map_rows(self, loop: Callable[..., None], *arguments: Any) -> Floats:
        """Run a loop that writes one value per row."""
        out = np.empty(self.n)
        loop(self.n, choose_part_count(self.entry_count, ENTRIES_PER_PART), self.data, *arguments, out)
        return out

    def _reduce_rows(
        self,
        loop: Callable[..., None],
        weights: Floats,
        out: Floats | None,
        *arguments: Any,
        row_cost: float | None = None,
    ) -> Floats:
        """Run a loop that sums over the rows with nonzero weight. `row_cost` is in entries read."""
        total = np.zeros(self.d + 1) if out is None else out
        if row_cost is None:
            row_cost = self.entry_count / max(1, self.n)
        part_cost = ENTRIES_PER_PART + RESULT_ENTRY_COST * total.size
        part_count = 1
        if self.n * row_cost >= 2 * part_cost:  # otherwise skip counting the nonzero weights
            part_count = choose_part_count(np.count_nonzero(weights != 0) * row_cost, part_cost)
            # The partial results must stay small relative to the data.
            part_count = min(part_count, 2 + 2 * (self.entry_count // (DATA_TO_RESULT_RATIO * total.size)))
        if part_count < 2:
            loop(self.n, 1, self.data, weights, *arguments, total[None])
        else:
            sums = np.zeros((part_count, *total.shape))
            loop(self.n, part_count, self.data, weights, *arguments, sums)
            total += sums.sum(axis=0)
        return total


def _add_outer_blocks(
    length: int, part_count: int, data: loops.RowData, weights: Floats, constant: float, sums: Floats
) -> None:
    blocks = np.empty((count_threads(part_count), BLAS_ROWS, sums.shape[1]))  # compiled code cannot allocate
    loops.add_outer_blocks_in_parallel(length, part_count, data, weights, constant, blocks, sums)
