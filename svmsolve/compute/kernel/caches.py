"""Caches of kernel values: a growing symmetric submatrix, and the rows of one active set."""

import math
from typing import Any

import numpy as np

from svmsolve.compute.arrays import Array, Floats, Indices
from svmsolve.compute.kernel.gram import Gram, PrecomputedGram, combine_rows

MIN_GRAM_CACHE_COST = 500  # multiply-adds; a cheaper value is recomputed as fast as it is stored and gathered
GROWTH_FACTOR = 1.5  # capacity per cached row, so that the matrix is rarely reallocated

MIN_ROW_CACHE_COST = 80  # likewise, for a value that is stored and read back in a contiguous row
NOT_CACHED = -1


class CachedGram(Gram):
    """Caches K among all rows of a solver's overlapping active sets. Each symmetric pair is computed once."""

    def __init__(self, parent: Gram, n: int, max_bytes: float) -> None:
        self.dtype = parent.dtype
        self.cost = parent.cost
        self.has_cheap_products = parent.has_cheap_products
        self._parent = parent
        # During reallocation, the old and the new matrix must both fit in `max_bytes`.
        self._max_rows = min(n, math.isqrt(int(max_bytes / self.dtype.itemsize / (1 + GROWTH_FACTOR**-2))))
        self._slots = np.full(n, NOT_CACHED)
        self._clear_cache()

    def _clear_cache(self) -> None:
        self._slots[:] = NOT_CACHED
        self._rows = np.empty(0, np.intp)  # in slot order
        self._matrix = np.empty((0, 0), self.dtype)

    def cache_submatrix(self, rows: Indices) -> Gram:
        new_rows = rows[self._slots[rows] == NOT_CACHED]
        if len(self._rows) + len(new_rows) > self._max_rows:
            self._clear_cache()  # also frees the memory for a RowCache
            new_rows = rows
        if len(new_rows) > self._max_rows:
            return self._parent
        known_count = len(self._rows)
        self._rows = np.concatenate([self._rows, new_rows])
        self._slots[new_rows] = np.arange(known_count, len(self._rows))
        if len(self._rows) > len(self._matrix):
            self._resize_matrix(known_count)
        self._parent.extend_square_block(self._rows, known_count, self._matrix)
        return self._get_cached_gram()

    def _resize_matrix(self, known_count: int) -> None:
        size = int(GROWTH_FACTOR * len(self._rows))
        size = self._max_rows if GROWTH_FACTOR * size > self._max_rows else size
        old_matrix = self._matrix
        self._matrix = np.empty((size, size), self.dtype)
        self._matrix[:known_count, :known_count] = old_matrix[:known_count, :known_count]

    def _get_cached_gram(self) -> Gram:
        return PrecomputedGram(self._matrix, self.dtype, len(self._rows)).take_subset(self._slots)

    def compute_block(self, sources: Indices, targets: Indices, out: Array | None = None) -> Array:
        return self._parent.compute_block(sources, targets, out)

    def compute_product(self, sources: Indices, coef: Floats, targets: Indices) -> Floats:
        if self.has_cheap_products or (self._slots[sources] == NOT_CACHED).any():
            return self._parent.compute_product(sources, coef, targets)
        is_cached = self._slots[targets] != NOT_CACHED
        total = np.empty(len(targets))
        total[~is_cached] = self._parent.compute_product(sources, coef, targets[~is_cached])
        if is_cached.any():
            total[is_cached] = self._get_cached_gram().compute_product(sources, coef, targets[is_cached])
        return total


class CacheBuffer:
    """A buffer of at most `max_bytes` that successive row caches reuse, to avoid page faults."""

    def __init__(self, max_bytes: float) -> None:
        self._max_bytes = int(max_bytes)
        self._bytes = np.empty(0, np.uint8)
        self._cache: RowCache | None = None

    def get_cache(self, gram: Gram, points: Indices) -> "RowCache":
        """Return the previous cache if it has the same `gram` and `points`, or else replace it."""
        if self._cache is None or not self._cache.matches_points(gram, points):
            self._cache = None  # releases its view, in case the buffer is reallocated
            self._cache = RowCache(gram, points, self)
        return self._cache

    def allocate_matrix(self, row_count: int, column_count: int, dtype: np.dtype[Any]) -> Array:
        """Return a matrix with as many rows as fit, up to `row_count`."""
        row_bytes = column_count * dtype.itemsize
        row_count = min(row_count, self._max_bytes // row_bytes)
        if row_count * row_bytes > len(self._bytes):
            del self._bytes  # free it before allocating the larger one
            self._bytes = np.empty(row_count * row_bytes, np.uint8)
        return self._bytes[: row_count * row_bytes].view(dtype).reshape(row_count, column_count)


class RowCache:
    """K[points][:, points], indexed by position in `points`. Rows are cached until `buffer` is full."""

    def __init__(self, gram: Gram, points: Indices, buffer: CacheBuffer) -> None:
        self._gram = gram
        self._points = points
        row_count = len(points) if gram.cost > MIN_ROW_CACHE_COST and not gram.has_cheap_products else 0
        self._matrix = buffer.allocate_matrix(row_count, len(points), gram.dtype)
        self._slots = np.full(len(points), NOT_CACHED)  # each row's index in `_matrix`
        self._used_count = 0
        self.cost = min(gram.cost, MIN_ROW_CACHE_COST)  # per cached value

    def matches_points(self, gram: Gram, points: Indices) -> bool:
        return gram is self._gram and np.array_equal(points, self._points)

    def compute_block(self, index: Indices) -> tuple[Indices, Array]:
        """Return a permutation of `index`, and the square block of K in that order."""
        is_cached = self._slots[index] != NOT_CACHED
        cached = index[is_cached]
        missing = index[~is_cached]
        index = np.concatenate([cached, missing])
        missing_block = self._gram.compute_square_block(self._points[missing])
        count = len(cached)
        if not count:
            return index, missing_block
        block = np.empty((len(index), len(index)), self._gram.dtype)
        PrecomputedGram(self._matrix, block.dtype).compute_block(self._slots[cached], index, block[:count])
        block[count:, :count] = block[:count, count:].T
        block[count:, count:] = missing_block
        return index, block

    def compute_product(self, sources: Indices, coef: Floats, should_cache: Array) -> Floats:
        """coef @ K[sources]. `should_cache` marks the sources whose rows will be needed again."""
        free_count = len(self._matrix) - self._used_count
        new_rows = sources[should_cache & (self._slots[sources] == NOT_CACHED)][:free_count]
        if len(new_rows):
            out = self._matrix[self._used_count :][: len(new_rows)]
            self._gram.compute_block(self._points[new_rows], self._points, out)
            self._slots[new_rows] = self._used_count + np.arange(len(new_rows))
            self._used_count += len(new_rows)
        is_cached = self._slots[sources] != NOT_CACHED
        total = combine_rows(self._matrix, self._slots[sources[is_cached]], coef[is_cached])
        if not is_cached.all():
            uncached_points = self._points[sources[~is_cached]]
            total += self._gram.compute_product(uncached_points, coef[~is_cached], self._points)
        return total
