"""Where the compiled executor gets kernel values: computed on demand, from one matrix, or from tiles."""

import math
from enum import Enum, auto
from typing import NamedTuple, Protocol

import numpy as np

from svmsolve.compute.arrays import Array, Indices
from svmsolve.compute.kernel.gram import Gram, PrecomputedGram
from svmsolve.compute.kernel.group_rows import KernelSource
from svmsolve.compute.kernel.tiles import estimate_value_cost
from svmsolve.compute.llvm.simd import check_exp2
from svmsolve.compute.matrix.rows import Rows
from svmsolve.compute.threads import map_in_threads, split_range
from svmsolve.problem.kernels import Kernel

# Costs, in multiply-adds at the speed of BLAS in float32.
FETCH_COST = 50  # of a value that is gathered from a stored matrix, or exponentiated and cached
COLUMN_COST = 5  # for each column of a value that is computed on demand
STORE_COST = 150  # of writing a value and its transpose to newly allocated memory

BAND_ROWS = 600  # enough to compute values at full speed, while a tile stays in the last-level cache


class StorageKind(Enum):
    ON_DEMAND = auto()
    PRECOMPUTED = auto()
    STORED = auto()
    TILED = auto()


class ClassPairs(NamedTuple):
    """The problems of one-vs-one."""

    class_sizes: Indices
    first: Indices  # each problem's lower class index
    second: Indices

    @property
    def tile_bytes(self) -> int:
        """The memory of `TiledStorage` on two threads."""
        band_rows = max(BAND_ROWS, int(self.class_sizes.max()))
        return 8 * (int(self.class_sizes.sum()) * band_rows + 2 * (2 * band_rows) ** 2)


def choose_storage(
    rows: Rows, kernel: Kernel, value_count: float, pairs: ClassPairs | None, cache_bytes: float
) -> tuple[StorageKind, float]:
    """The cheapest source of `value_count` values, and its work, which is infinite if none fits the cache."""
    n = rows.n
    matrix_fits = 8 * n * n <= cache_bytes
    fetch_work = value_count * FETCH_COST
    if kernel.name == "precomputed":
        is_contiguous = not rows.is_sparse and rows.values.flags.forc
        return StorageKind.PRECOMPUTED, fetch_work if matrix_fits or is_contiguous else math.inf
    tiles_fit = pairs is not None and kernel.has_formula and pairs.tile_bytes <= cache_bytes
    store_work = (
        n * n * (estimate_value_cost(rows) + STORE_COST / 2) if matrix_fits or tiles_fit else math.inf
    )
    compute_work = value_count * COLUMN_COST * rows.d
    if kernel.has_formula and 8 * n * rows.d <= cache_bytes and compute_work <= store_work:
        return StorageKind.ON_DEMAND, compute_work + fetch_work
    return StorageKind.STORED if matrix_fits else StorageKind.TILED, store_work + fetch_work


class KernelStorage(Protocol):
    def partition_problems(self, problem_count: int, part_count: int) -> list[Indices]:
        """The problems, in about `part_count` lists. Those of one list have the same source."""

    def get_source(self, problem: int) -> tuple[KernelSource, Indices]:
        """The problem's source, and each data row's index in it."""

    def get_stored_gram(self) -> Gram | None:
        """The kernel matrix in the data's row order, if all of it is stored."""


def create_storage(
    kind: StorageKind, rows: Rows, kernel: Kernel, order: Indices, pairs: ClassPairs | None
) -> KernelStorage:
    """`order` sorts the rows by class."""
    source_index = np.arange(rows.n)
    match kind:
        case StorageKind.ON_DEMAND:
            if kernel.name != "linear":
                check_exp2(np.dtype(np.float64))
            return SharedStorage(KernelSource.from_points(rows.to_dense(), kernel.formula), source_index)
        case StorageKind.PRECOMPUTED:
            return SharedStorage(KernelSource.from_matrix(_get_row_major(rows)), source_index)
        case StorageKind.STORED:
            source_index[order] = np.arange(rows.n)
            return SharedStorage(
                KernelSource.from_matrix(kernel.create_cpu_gram(rows).compute_square_block(order)),
                source_index,
            )
        case StorageKind.TILED:
            assert pairs is not None
            return TiledStorage(kernel.create_cpu_gram(rows), order, pairs)


def _get_row_major(matrix: Rows) -> Array:
    """A precomputed matrix is symmetric, so a column-major one needs no copy."""
    if matrix.is_sparse:
        return matrix.to_dense()
    return matrix.values.T if matrix.values.flags.f_contiguous else matrix.values


def partition_evenly(problem_count: int, part_count: int) -> list[Indices]:
    return [np.arange(*span) for span in split_range(problem_count, part_count)]


class SharedStorage(NamedTuple):
    """One source for all the problems."""

    source: KernelSource
    source_index: Indices

    def partition_problems(self, problem_count: int, part_count: int) -> list[Indices]:
        return partition_evenly(problem_count, part_count)

    def get_source(self, problem: int) -> tuple[KernelSource, Indices]:
        return self.source, self.source_index

    def get_stored_gram(self) -> Gram | None:
        return (
            PrecomputedGram(self.source.matrix).take_subset(self.source_index)
            if len(self.source.matrix)
            else None
        )


class TiledStorage:
    """For one-vs-one on wide rows, where the whole matrix is too large to store.

    Consecutive classes form a *band*. The matrix of two bands' rows is a *tile*, which serves every pair with
    a class in each. Each band's diagonal block is stored, so no value is computed twice.
    """

    def __init__(self, gram: Gram, order: Indices, pairs: ClassPairs) -> None:
        self._gram = gram
        self._row_count = len(order)
        class_bands = _assign_bands(pairs.class_sizes)
        band_stops = np.cumsum(np.bincount(class_bands, pairs.class_sizes)).astype(np.intp)
        self._band_rows = np.split(order, band_stops[:-1])
        self._diagonal_blocks = map_in_threads(gram.compute_square_block, self._band_rows)
        self._problem_bands = np.column_stack([class_bands[pairs.first], class_bands[pairs.second]])

    def partition_problems(self, problem_count: int, part_count: int) -> list[Indices]:
        """One list for each tile, whatever `part_count` is."""
        tiles = self._problem_bands @ np.array([len(self._band_rows), 1])
        order = np.argsort(tiles, kind="stable")
        return np.split(order, 1 + np.flatnonzero(np.diff(tiles[order])))

    def get_source(self, problem: int) -> tuple[KernelSource, Indices]:
        first, second = self._problem_bands[problem]
        rows = self._band_rows[first]
        matrix = self._diagonal_blocks[first]
        if second != first:
            off_diagonal = self._gram.compute_block(rows, self._band_rows[second])
            matrix = np.block([[matrix, off_diagonal], [off_diagonal.T, self._diagonal_blocks[second]]])
            rows = np.concatenate([rows, self._band_rows[second]])
        source_index = np.empty(self._row_count, np.intp)
        source_index[rows] = np.arange(len(rows))
        return KernelSource.from_matrix(matrix), source_index

    def get_stored_gram(self) -> None:
        return None


def _assign_bands(class_sizes: Indices) -> Indices:
    """Each class's band. A band has one class, or as many consecutive ones as fit in BAND_ROWS."""
    bands = np.zeros(len(class_sizes), np.intp)
    band_size = class_sizes[0]
    for code in range(1, len(class_sizes)):
        fits = band_size + class_sizes[code] <= BAND_ROWS
        bands[code] = bands[code - 1] + (not fits)
        band_size = band_size + class_sizes[code] if fits else class_sizes[code]
    return bands
