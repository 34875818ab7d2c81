"""The Gram (kernel) matrix of a data set, accessed through blocks and matrix-vector products.

Solvers, polishing and the certificate use only this interface, so another device can supply its own `Gram`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from svmsolve.compute.arrays import Array, Floats, Indices
from svmsolve.compute.kernel.tile_loops import LAPLACIAN, convert_products_to_kernel
from svmsolve.compute.kernel.tiles import VALUE_OVERHEAD, TileSources, TileTargets, estimate_value_cost
from svmsolve.compute.llvm.simd import check_exp2, round_up_to_lanes
from svmsolve.compute.parallel import Part, parallel_loop
from svmsolve.compute.threads import choose_part_count, split_range

MAX_SOURCE_ENTRIES = 2_000_000  # per chunk of a product, which bounds the copy of the sources
CALLABLE_BLOCK_SIZE = 1024  # maximum rows and columns per call of a user's kernel function
ALWAYS_PRECOMPUTE_ROWS = 500  # up to this, one full block costs less than separate calls for its parts
MIN_PRECOMPUTE_COST = 200  # multiply-adds; a cheaper value is recomputed about as fast as it is gathered
# Rows per band of a symmetric matrix. Each band repacks all earlier rows, and computes both triangles of its
# diagonal block.
MIN_BAND_ROWS, MAX_BAND_ROWS = 192, 768
MIRROR_COLUMNS = 16  # transposed at a time: one cache line of float32
MIN_MIRROR_COST = 50  # multiply-adds; a cheaper value is recomputed as fast as it is transposed
MAX_BANDS = 12  # per symmetric product; the diagonal blocks then add 1/12 to the cost of one triangle
MIN_DIAGONAL_COST = 4e7  # multiply-adds per diagonal block; below this, call overhead exceeds the saving
MIN_MIRROR_WORK = 1e7  # multiply-adds in the whole matrix; below this, call overhead exceeds the saving
MIN_WIDE_RATIO = 2  # columns per row, for the threads to divide the columns
VALUES_PER_PART = 200_000  # precomputed values read per parallel part
MIN_PART_COLUMNS = 1024  # per part of `combine_rows`


class Gram(ABC):
    dtype: np.dtype[Any] = np.dtype(np.float64)
    cost: float  # multiply-adds per kernel value
    has_cheap_products = False  # whether a product costs far less than evaluating its kernel values

    @abstractmethod
    def compute_block(self, sources: Indices, targets: Indices, out: Array | None = None) -> Array:
        """K[sources][:, targets]. If `out` has more columns, the leading ones are written."""

    @abstractmethod
    def compute_product(self, sources: Indices, coef: Floats, targets: Indices) -> Floats:
        """coef @ K[sources][:, targets], in float64."""

    def multiply_symmetric(self, coef: Floats, index: Indices) -> Floats:
        """K[index][:, index] @ coef, skipping the zeros of `coef`."""
        nonzero = np.flatnonzero(coef)
        return self.compute_product(index[nonzero], coef[nonzero], index)

    def compute_similarity(self, source: int, targets: Indices) -> Floats:
        """Return scores that rank the targets by their similarity to `source`."""
        return self.compute_product(np.array([source]), np.ones(1), targets)

    def to_float32(self) -> "Gram":
        """Return the same matrix in float32, if that is faster."""
        return self

    def should_precompute(self, n: int, *, repeated: bool) -> bool:
        """Whether to precompute all n² values. `repeated` means that most will be read several times."""
        return n <= ALWAYS_PRECOMPUTE_ROWS or (repeated and self.cost >= MIN_PRECOMPUTE_COST)

    def compute_square_block(self, index: Indices) -> Floats:
        """K[index][:, index]."""
        return self.compute_block(index, index)

    def extend_square_block(self, index: Indices, known_count: int, matrix: Array) -> None:
        """Extend the leading `known_count` rows and columns of `matrix` to K[index][:, index].

        The lower triangle is computed in bands of rows, and mirrored to the upper triangle.
        """
        size = len(index)
        if size == known_count:
            return
        height = min(max(MIN_BAND_ROWS, size // MAX_BANDS), MAX_BAND_ROWS)
        for start, stop in split_range(size - known_count, math.ceil((size - known_count) / height)):
            band = slice(known_count + start, known_count + stop)
            self.compute_block(index[band], index[: band.stop], matrix[band])
            part_count = choose_part_count(band.start * (stop - start), VALUES_PER_PART / 2)
            _mirror_band(band.start, part_count, matrix, band.start, band.stop)

    def precompute_values(self, n: int) -> "Gram":
        """Return the same n by n matrix, with all values in memory."""
        return PrecomputedGram(self.compute_square_block(np.arange(n)))

    def cache_submatrix(self, rows: Indices) -> "Gram":
        """Return the same matrix, optimized for repeated access to K[rows][:, rows] only."""
        return self

    def take_subset(self, index: Indices) -> "Gram":
        """Return the Gram matrix of the rows in `index`."""
        return _SubsetGram(self, index)


class _SubsetGram(Gram):
    def __init__(self, parent: Gram, index: Indices) -> None:
        self._parent, self._index, self.dtype, self.cost = parent, index, parent.dtype, parent.cost
        self.has_cheap_products = parent.has_cheap_products

    def compute_block(self, sources: Indices, targets: Indices, out: Array | None = None) -> Array:
        return self._parent.compute_block(self._index[sources], self._index[targets], out)

    def compute_product(self, sources: Indices, coef: Floats, targets: Indices) -> Floats:
        return self._parent.compute_product(self._index[sources], coef, self._index[targets])

    def multiply_symmetric(self, coef: Floats, index: Indices) -> Floats:
        return self._parent.multiply_symmetric(coef, self._index[index])

    def compute_similarity(self, source: int, targets: Indices) -> Floats:
        return self._parent.compute_similarity(self._index[source], self._index[targets])

    def to_float32(self) -> Gram:
        return _SubsetGram(self._parent.to_float32(), self._index)


class TiledGram(Gram):
    """Computes values on demand from a kernel formula."""

    def __init__(self, targets: TileTargets, dtype: Any = np.float64) -> None:
        self._targets, self.dtype = targets, np.dtype(dtype)
        self.cost = estimate_value_cost(targets.rows) * self.dtype.itemsize / 4

    def compute_block(self, sources: Indices, targets: Indices, out: Array | None = None) -> Array:
        return TileSources(self._targets, sources, self.dtype).compute_block(self._targets, targets, out)

    def compute_product(self, sources: Indices, coef: Floats, targets: Indices) -> Floats:
        total, rows = np.zeros(len(targets)), self._targets.rows
        chunk_count = 1 + len(sources) * rows.entry_count // rows.n // MAX_SOURCE_ENTRIES
        for start, stop in split_range(len(sources), chunk_count):
            prepared = TileSources(self._targets, sources[start:stop], self.dtype)
            total += prepared.compute_product(coef[start:stop], self._targets, targets)
        return total

    def multiply_symmetric(self, coef: Floats, index: Indices) -> Floats:
        """Use symmetry among the rows with nonzero `coef`: each computed value contributes to two rows."""
        nonzero = np.flatnonzero(coef)
        band_count = min(MAX_BANDS, int(len(nonzero) * math.sqrt(self.cost / MIN_DIAGONAL_COST)))
        if band_count < 2:
            return super().multiply_symmetric(coef, index)
        rows = self._targets.rows
        total = np.zeros(len(coef))
        zero = np.flatnonzero(coef == 0)
        band_count = max(band_count, len(nonzero) * rows.entry_count // rows.n // MAX_SOURCE_ENTRIES)
        for start, stop in split_range(len(nonzero), band_count):
            band = nonzero[start:stop]
            later = nonzero[stop:]
            prepared = TileSources(self._targets, index[band], self.dtype)
            one_sided = np.concatenate([band, zero])
            total[one_sided] += prepared.compute_product(coef[band], self._targets, index[one_sided])
            later_product, band_product = prepared.compute_both_products(
                coef[band], self._targets, index[later], coef[later]
            )
            total[later] += later_product
            total[band] += band_product
        return total

    def compute_square_block(self, index: Indices) -> Floats:
        n = len(index)
        rows = self._targets.rows
        if 0 < n * MIN_WIDE_RATIO <= rows.d and not rows.is_sparse and self._targets.has_accurate_products:
            return self._compute_wide_block(index)
        if n <= MIN_BAND_ROWS or self.cost < MIN_MIRROR_COST or n * n * self.cost < MIN_MIRROR_WORK:
            return self.compute_block(index, index)
        matrix = np.empty((n, n), self.dtype)
        self.extend_square_block(index, 0, matrix)
        return matrix

    def _compute_wide_block(self, index: Indices) -> Floats:
        """A symmetric product whose columns the threads divide, since few rows make too few tiles."""
        n = len(index)
        rows = self._targets.rows
        values, norms = np.zeros((n, round_up_to_lanes(n))), np.zeros(round_up_to_lanes(n))
        if n == rows.n:  # reordering the result is faster than copying the rows
            values[:, :n] = rows.compute_row_products()[np.ix_(index, index)]
        else:
            values[:, :n] = rows.take(index).compute_row_products()
        norms[:n] = values.diagonal()
        check_exp2(values.dtype)
        convert_products_to_kernel(self._targets.formula, norms, norms[:n], values)
        return np.ascontiguousarray(values[:, :n], self.dtype)

    def compute_similarity(self, source: int, targets: Indices) -> Floats:
        """Use x·z directly. For a single source, packing the panels would dominate a sweep."""
        rows = self._targets.rows
        if self._targets.formula.kind == LAPLACIAN:
            return super().compute_similarity(source, targets)
        x = rows.take(np.array([source])).combine_rows(np.ones(1))
        return 2 * rows.compute_selected_dots(targets, x) - self._targets.norms[targets]

    def to_float32(self) -> Gram:
        return type(self)(self._targets, np.float32)


class LinearGram(TiledGram):
    """The linear kernel. A product is computed through w = Σ coef·x, without kernel values."""

    has_cheap_products = True

    def compute_product(self, sources: Indices, coef: Floats, targets: Indices) -> Floats:
        rows = self._targets.rows
        w = rows.combine_rows(np.bincount(sources, coef, rows.n).astype(np.float64))
        return rows.compute_selected_dots(targets, w)

    multiply_symmetric = Gram.multiply_symmetric


@parallel_loop
def _mirror_band(columns: Part, matrix: Array, start: int, stop: int) -> None:
    """Transpose `columns` of the rows from `start` to `stop` into the upper triangle, by cache lines."""
    for left in range(columns.start, columns.stop, MIRROR_COLUMNS):
        for i in range(start, stop):
            for j in range(left, min(left + MIRROR_COLUMNS, columns.stop)):
                matrix[np.uint64(j), np.uint64(i)] = matrix[np.uint64(i), np.uint64(j)]


@parallel_loop
def _gather_block(part: Part, matrix: Array, sources: Indices, targets: Indices, out: Array) -> None:
    for i in range(part.start, part.stop):
        row = matrix[sources[i]]
        for j in range(len(targets)):
            out[i, j] = row[np.uint64(targets[j])]


@parallel_loop
def _add_rows(columns: Part, matrix: Array, sources: Indices, coef: Floats, out: Floats) -> None:
    start, stop = columns.start, columns.stop
    total, last = out[start:stop], len(sources) - 1
    for i in range(0, len(sources), 2):  # two rows per iteration keep more loads in flight
        second = min(i + 1, last)
        a, b = coef[i], coef[second] if second > i else 0.0
        first_row, second_row = matrix[sources[i]][start:stop], matrix[sources[second]][start:stop]
        for j in range(len(total)):
            total[j] += a * first_row[j] + b * second_row[j]


def combine_rows(matrix: Array, sources: Indices, coef: Floats, width: int | None = None) -> Floats:
    """coef @ matrix[sources, :width], in float64 and without a copy."""
    total = np.zeros(width or matrix.shape[1])
    part_count = choose_part_count(len(sources) * len(total), VALUES_PER_PART)
    part_count = min(part_count, len(total) // MIN_PART_COLUMNS)
    _add_rows(len(total), max(1, part_count), matrix, sources, coef, total)
    return total


class PrecomputedGram(Gram):
    """Values in memory: a user's precomputed kernel, or a matrix shared by several solves."""

    cost = VALUE_OVERHEAD

    def __init__(self, matrix: Array, dtype: Any = np.float64, width: int | None = None) -> None:
        """Only the first `width` columns of `matrix` need to be initialized."""
        self._matrix, self.dtype, self._width = matrix, np.dtype(dtype), width

    def compute_block(self, sources: Indices, targets: Indices, out: Array | None = None) -> Array:
        block = np.empty((len(sources), len(targets)), self.dtype) if out is None else out
        part_count = choose_part_count(block.size, VALUES_PER_PART)
        _gather_block(len(sources), part_count, self._matrix, sources, targets, block)
        return block

    def compute_product(self, sources: Indices, coef: Floats, targets: Indices) -> Floats:
        return combine_rows(self._matrix, sources, coef, self._width)[targets]

    def to_float32(self) -> Gram:
        return PrecomputedGram(self._matrix, np.float32)

    def precompute_values(self, n: int) -> Gram:
        return self


class CallableGram(Gram):
    """Gets values from a function of two index arrays, which is called from one thread only."""

    def __init__(self, compute_values: Callable[[Indices, Indices], Array], cost: float) -> None:
        self._compute_values, self.cost = compute_values, cost

    def _split_tiles(self, sources: Indices, targets: Indices) -> list[tuple[slice, slice]]:
        return [
            (slice(top, top + CALLABLE_BLOCK_SIZE), slice(left, left + CALLABLE_BLOCK_SIZE))
            for top in range(0, len(sources), CALLABLE_BLOCK_SIZE)
            for left in range(0, len(targets), CALLABLE_BLOCK_SIZE)
        ]

    def compute_block(self, sources: Indices, targets: Indices, out: Array | None = None) -> Array:
        block = np.empty((len(sources), len(targets))) if out is None else out
        leading = block[:, : len(targets)]
        for rows, columns in self._split_tiles(sources, targets):
            leading[rows, columns] = self._compute_values(sources[rows], targets[columns])
        return block

    def compute_product(self, sources: Indices, coef: Floats, targets: Indices) -> Floats:
        total = np.zeros((*coef.shape[1:], len(targets)))
        for rows, columns in self._split_tiles(sources, targets):
            total[..., columns] += coef[rows].T @ self._compute_values(sources[rows], targets[columns])
        return total
