"""Kernel values between two sets of rows, computed in tiles on all threads, in bounded memory.

tile_loops.py describes the algorithm. This module selects the storage, tile sizes and partition.
"""

import math
from functools import cached_property

import numpy as np
from numpy.typing import DTypeLike

from svmsolve.compute.arrays import Array, Floats, Indices
from svmsolve.compute.instruction_sets import has_avx512
from svmsolve.compute.kernel import tile_loops as loops
from svmsolve.compute.kernel.dense_products import GROUP_SIZE
from svmsolve.compute.kernel.tile_loops import KernelFormula, ScratchPool, SourceRows, SweepOutput, TargetRows
from svmsolve.compute.llvm.simd import CACHE_LINE_BYTES, VECTOR_BYTES, check_exp2
from svmsolve.compute.matrix.rows import BLAS_ROWS, ENTRIES_PER_PART, SAMPLE_ROWS, Rows
from svmsolve.compute.threads import check_cancelled, choose_part_count, count_threads, split_range

# Costs are in float32 multiply-adds at BLAS speed.
VALUE_OVERHEAD = 14  # per kernel value, for the exponential and other fixed work
SPARSE_ENTRY_COST = 1.4  # per sparse entry, if the panel fits in cache
WIDE_ENTRY_COST = 3.0  # per sparse entry, if it does not
MIN_PART_COST = 8e6  # the minimum that amortizes waking a thread
MAX_PART_COST = 1e9  # Ctrl-C is handled between parts
SWEEP_PART_COST = 2e6  # parts of a parallel loop have little overhead, and small ones balance the load
MAX_SWEEP_PARTS = 128
MAX_SWEEP_COST = 2e10  # of one parallel loop, since Ctrl-C is handled between loops

# Each method applies above this number of columns.
SPARSE_COLUMN_THRESHOLD = 16  # below it, variable row lengths cost more than the zeros
BLAS_COLUMN_THRESHOLD = 40  # below it, the panel fits in L1 and summing slots is faster
AVX512_COLUMN_THRESHOLD = 6  # below it, the products cost less than storing and reloading the tile
WIDE_COLUMN_THRESHOLD = 300  # above it, the panel no longer fits in cache

MEDIAN_ROWS = 64  # enough to find a value that most rows share
SLOT_BATCH_SIZE = 16 * GROUP_SIZE  # sources summed in the working precision before accumulating in float64


def _get_entry_cost(rows: Rows) -> float:
    return SPARSE_ENTRY_COST if rows.d <= WIDE_COLUMN_THRESHOLD else WIDE_ENTRY_COST


def arrange_rows(rows: Rows, is_shift_invariant: bool) -> Rows:
    """Convert uncentered rows to the faster storage, and center them for a shift-invariant kernel.

    Scaled one-hot columns and image backgrounds are mostly one nonzero value, so subtracting each column's
    median can make the rows sparse.
    """
    max_density = 1 / _get_entry_cost(rows) if rows.d > SPARSE_COLUMN_THRESHOLD else 0.0
    if not rows.is_sparse or rows.density >= max_density:
        rows = convert_storage(rows, sparse=False)
        sample = rows.values[:: 1 + rows.n // SAMPLE_ROWS]
        if max_density and np.count_nonzero(sample != 0) < max_density * sample.size:
            rows = rows.to_sparse()
        elif max_density and is_shift_invariant and np.mean(sample[:1] != sample[-1:]) < 2 * max_density:
            probe = sample[:: 1 + len(sample) // MEDIAN_ROWS]
            medians = np.sort(probe, axis=0)[len(probe) // 2].astype(np.float64)
            if np.count_nonzero(sample != medians) < max_density * sample.size:
                return rows.subtract_center(medians).to_sparse()
    return rows.to_centered() if is_shift_invariant else rows


def convert_storage(rows: Rows, sparse: bool) -> Rows:
    if sparse:
        return rows.to_sparse()
    return Rows.from_matrix(rows.to_dense()) if rows.is_sparse else rows


def estimate_value_cost(rows: Rows) -> float:
    """Return the cost of one kernel value of `rows`, in multiply-adds at BLAS speed."""
    if not rows.is_sparse:
        return VALUE_OVERHEAD + rows.d
    return VALUE_OVERHEAD + rows.entry_count / max(1, rows.n) * _get_entry_cost(rows)


def count_parts_for_cost(cost: float) -> int:
    """`cost` is in multiply-adds."""
    return max(int(cost / MAX_PART_COST), choose_part_count(cost, MIN_PART_COST))


class TileTargets:
    """Rows with the norms that the kernel needs: ‖x‖² for RBF, ‖x‖₁ for Laplacian, and otherwise 0."""

    def __init__(self, formula: KernelFormula, rows: Rows) -> None:
        self.formula = formula
        self.rows = rows
        self.norms = np.zeros(rows.n)
        if formula.kind in (loops.RBF, loops.LAPLACIAN):
            loops.compute_norms(rows.data, formula.kind, self.norms)

    @cached_property
    def has_accurate_products(self) -> bool:
        """Whether float64 kernel values from x·z need no check for cancellation."""
        max_exponent = self.formula.gamma * loops.LOG2_E * self.norms.max()
        return bool(max_exponent <= loops.TRUSTED_EXPONENT_64) and self.formula.kind != loops.LAPLACIAN


class TileSources:
    """The rows in `index`, prepared for evaluation against targets with the same storage and center."""

    def __init__(self, parent: TileTargets, index: Indices, dtype: DTypeLike) -> None:
        self.formula = parent.formula
        self.dtype = np.dtype(dtype)
        self.count = len(index)
        self._empty = np.empty((0, 0), self.dtype)
        self._empty_output = SweepOutput(
            self._empty, self._empty, np.empty((0, 0)), self._empty.ravel(), np.empty((0, 0))
        )
        rows = parent.rows
        norms = parent.norms[index]
        uses_avx512 = has_avx512()
        column_threshold = AVX512_COLUMN_THRESHOLD if uses_avx512 else BLAS_COLUMN_THRESHOLD
        is_wide = not rows.is_sparse and rows.d > column_threshold
        self._is_packed = is_wide and self.formula.kind != loops.LAPLACIAN
        self._uses_blas = self._is_packed and not uses_avx512
        if self._is_packed:
            packed = np.empty((self.count, rows.d), self.dtype)
            part_count = choose_part_count(packed.size, ENTRIES_PER_PART)
            loops.pack_rows(self.count, part_count, rows.data, index, packed)
            self.rows = rows
            self._sources = SourceRows(rows.data, index, norms, packed, self._uses_blas)
        else:
            self.rows = rows.take(index)
            self._sources = SourceRows(self.rows.data, np.arange(self.count), norms, self._empty, False)

    def compute_block(self, targets: TileTargets, index: Indices, out: Array | None = None) -> Array:
        """K(source, target), sources by targets. `out` must be C-contiguous."""
        block = np.empty((self.count, len(index)), self.dtype) if out is None else out
        self._sweep_tiles(targets, index, self._empty_output._replace(block=block))
        return block

    def compute_product(self, coef: Floats, targets: TileTargets, index: Indices) -> Floats:
        """Σ coef[source] K(source, target). For a 2-D `coef`, the result has one row per column of `coef`."""
        columns = np.array(coef[:, None] if coef.ndim == 1 else coef, self.dtype, order="C")
        product = np.zeros((columns.shape[1], len(index)))
        self._sweep_tiles(targets, index, self._empty_output._replace(coef=columns, product=product))
        return product[0] if coef.ndim == 1 else product

    def compute_both_products(
        self, coef: Floats, targets: TileTargets, index: Indices, target_coef: Floats
    ) -> tuple[Floats, Floats]:
        """coef @ K and K @ target_coef, from one pass over K(source, target)."""
        padding = -len(index) % (VECTOR_BYTES // self.dtype.itemsize)
        output = self._empty_output._replace(
            coef=np.array(coef[:, None], self.dtype, order="C"),
            product=np.zeros((1, len(index) + padding)),
            target_coef=np.append(target_coef, np.zeros(padding)).astype(self.dtype),
            source_product=np.zeros((self._count_parts(len(index) + padding), self.count)),
        )
        self._sweep_tiles(targets, np.append(index, index[-1:].repeat(padding)), output)
        return output.product[0, : len(index)], output.source_product.sum(axis=0)

    def _sweep_tiles(self, targets: TileTargets, index: Indices, output: SweepOutput) -> None:
        if not self.count or not len(index):
            return
        if self.formula.kind not in (loops.LINEAR, loops.POLYNOMIAL):
            check_exp2(self.dtype)
        lane_count = VECTOR_BYTES // self.dtype.itemsize
        if self._uses_blas:
            batch_size = BLAS_ROWS
            width = min(batch_size, math.ceil(len(index) / lane_count) * lane_count)
        else:
            batch_size = SLOT_BATCH_SIZE
            width = lane_count
        target_rows = TargetRows(targets.rows.data, index, targets.norms)
        panel_count = math.ceil(len(index) / width)
        part_count = min(self._count_parts(len(index)), panel_count)
        thread_count = count_threads(part_count)
        pool = self._allocate_scratch(targets.rows, batch_size, width, len(output.product), thread_count)
        cost = self._estimate_cost(len(index))
        loop_count = math.ceil(min(cost / MAX_SWEEP_COST, panel_count / part_count))
        for start, stop in split_range(panel_count, loop_count):
            check_cancelled()
            arguments = self.formula, self._sources, target_rows, start, batch_size, pool, output
            loops.sweep_panels(stop - start, part_count, *arguments)

    def _estimate_cost(self, target_count: int) -> float:
        return self.count * target_count * estimate_value_cost(self.rows) * self.dtype.itemsize / 4

    def _count_parts(self, target_count: int) -> int:
        cost = self._estimate_cost(target_count)
        return 1 if cost < 2 * MIN_PART_COST else int(min(cost / SWEEP_PART_COST, MAX_SWEEP_PARTS))

    def _allocate_scratch(
        self, targets: Rows, batch_size: int, width: int, output_count: int, thread_count: int
    ) -> ScratchPool:
        d = self.rows.d
        slot_count = 1 + min(d, targets.entry_count)  # unused slots commit no memory
        tile_rows = min(batch_size, self.count + GROUP_SIZE) if self._is_packed else 0
        panel_shape = (width, d) if self._uses_blas else (d if self._is_packed else slot_count, width)
        return ScratchPool(
            panels=allocate_aligned((thread_count, *panel_shape), self.dtype),
            column_slots=np.zeros((thread_count, d + CACHE_LINE_BYTES), np.int32),  # avoids false sharing
            slot_columns=np.empty((thread_count, slot_count + CACHE_LINE_BYTES), np.int32),
            vectors=allocate_aligned((thread_count, 2 + output_count + tile_rows, width), self.dtype),
            is_initialized=np.zeros(thread_count, bool),
        )


def allocate_aligned(shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> Array:
    """Return an uninitialized array aligned to a cache line. A vector load across two lines costs double."""
    size = math.prod(shape)
    buffer = np.empty(size + CACHE_LINE_BYTES, dtype)
    offset = -buffer.__array_interface__["data"][0] % CACHE_LINE_BYTES // dtype.itemsize
    return buffer[offset : offset + size].reshape(shape)
