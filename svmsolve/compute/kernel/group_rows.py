"""A kernel row cache for a small group of points, filled on demand by compiled code.

Rows have one of two sources. A precomputed matrix is shared by many groups, and is used for wide data, whose
kernel values are expensive. For narrow data, rows are computed from the points, so the row of a point that
never becomes a support vector is never computed.
"""

from typing import Any, NamedTuple

import numpy as np

from svmsolve.compute.arrays import Array, Floats, Indices
from svmsolve.compute.jit import compiled, inlined, numba_inlined
from svmsolve.compute.kernel.tile_loops import (
    LAPLACIAN,
    LINEAR,
    LOG2_E,
    RBF,
    KernelFormula,
    apply_product_kernel,
)
from svmsolve.compute.kernel.tiles import allocate_aligned
from svmsolve.compute.linalg import add_scaled, factorize_cholesky, fill_vector
from svmsolve.compute.llvm.simd import (
    FLOAT64_LANES,
    add,
    broadcast,
    exp2,
    load,
    maximum,
    multiply,
    round_up_to_lanes,
    store,
    subtract,
)
from svmsolve.compute.matrix.row_loops import unsigned
from svmsolve.compute.matrix.rows import to_read_only

NOT_CACHED = -1
_EMPTY = to_read_only(np.empty((0, 0)))
_EMPTY_FLOAT32 = to_read_only(np.empty((0, 0), np.float32))


class KernelSource(NamedTuple):
    """Exactly one of the three arrays is nonempty. A single type for all cases needs one compilation."""

    points: Floats  # dense, one row per point
    formula: KernelFormula  # for `points`
    matrix: Floats
    float32_matrix: Array  # a user's precomputed kernel may be float32

    @classmethod
    def from_points(cls, points: Floats, formula: KernelFormula) -> "KernelSource":
        return cls(to_read_only(np.ascontiguousarray(points, np.float64)), formula, _EMPTY, _EMPTY_FLOAT32)

    @classmethod
    def from_matrix(cls, matrix: Array) -> "KernelSource":
        unused = KernelFormula(LINEAR, 1.0, 0.0, 1)
        if matrix.dtype == np.float32:
            return cls(_EMPTY, unused, _EMPTY, to_read_only(np.ascontiguousarray(matrix)))
        return cls(_EMPTY, unused, to_read_only(np.ascontiguousarray(matrix, np.float64)), _EMPTY_FLOAT32)


class GroupRows(NamedTuple):
    """One thread's cache, for one group at a time. Row and column indices are relative to the group.

    `load_block`, `factorize_block` and `add_product` implement the `KernelMatrix` protocol of polishing.
    """

    source: KernelSource
    members: Indices  # each member's row in `source`
    panel: Floats  # the members' points in blocks of 32, with one SIMD vector per column
    diagonal: Floats
    weights: Floats  # scratch space for a linear model's w
    scores: Floats  # and for its x·w
    cache: Floats  # when it is full, its last row is overwritten by each further miss
    square_blocks: Floats  # flat scratch space for two square blocks
    slot: Indices  # each row's index in `cache`
    counts: Indices  # members, cached rows, and 1 if the members are all rows of `source.matrix` in order

    @classmethod
    def allocate(
        cls, source: KernelSource, max_members: int, max_block_size: int, max_bytes: float
    ) -> "GroupRows":
        """Allocate for any group of up to `max_members`. Pages for unused cache rows are never touched."""
        width = round_up_to_lanes(max_members)
        cache_rows = max(1, min(max_members + 1, int(max_bytes) // (8 * width)))
        d = source.points.shape[1]
        floats = allocate_aligned((d + 2 + cache_rows, width), np.dtype(np.float64))
        integers = np.empty(2 * max_members + 3, np.intp)
        return cls(
            source=source,
            members=integers[:max_members],
            panel=floats[:d].ravel(),
            diagonal=floats[d],
            weights=np.empty(d),
            scores=floats[d + 1],
            cache=floats[d + 2 :],
            square_blocks=np.empty((2, max_block_size**2)),
            slot=integers[max_members:-3],
            counts=integers[-3:],
        )

    def load_block(self, rows: Indices) -> tuple[Floats, Floats]:
        count = len(rows)
        K = self.square_blocks[0, : count * count].reshape(count, count)
        for k in range(count):
            row = get_kernel_row(self, rows[k])
            for j in range(count):
                K[k, j] = row[unsigned(rows[j])]
        return K, self.square_blocks[1, : count * count].reshape(count, count)

    def factorize_block(self, K: Floats, ridge: Floats, factor: Floats, status: Array) -> bool:
        return factorize_cholesky(K, ridge, factor, status)

    def add_product(self, sources: Indices, coef: Floats, out: Floats) -> None:
        if len(self.weights) and self.source.formula.kind == LINEAR and len(sources) > 2 * len(self.weights):
            _add_linear_product(self, sources, coef, out)
            return
        for k in range(len(sources)):
            add_scaled(out, coef[k], get_kernel_row(self, sources[k]))


MEMBER_COUNT, CACHED_COUNT, IS_FULL_MATRIX = range(3)


@compiled
def load_group(group: GroupRows, members: Indices) -> None:
    """Clear the cache and select a new group."""
    source = group.source
    d = source.points.shape[1]
    is_full_matrix = len(members) == len(source.matrix)
    for i in range(len(members)):
        row = members[i]
        group.members[i] = row
        group.slot[i] = NOT_CACHED
        is_full_matrix &= row == i
        if len(source.matrix):
            group.diagonal[i] = source.matrix[row, row]
        elif len(source.float32_matrix):
            group.diagonal[i] = source.float32_matrix[row, row]
    group.counts[MEMBER_COUNT] = len(members)
    group.counts[CACHED_COUNT] = 0
    group.counts[IS_FULL_MATRIX] = is_full_matrix
    if d == 0:
        return
    for first in range(0, len(members), FLOAT64_LANES):
        for lane in range(FLOAT64_LANES):
            point = source.points[members[min(first + lane, len(members) - 1)]]
            for column in range(d):
                group.panel[unsigned(first * d + column * FLOAT64_LANES + lane)] = point[column]
        total = broadcast(group.panel, 0)
        if source.formula.kind < RBF:
            for column in range(d):
                values = load(group.panel, first * d + column * FLOAT64_LANES)
                total = add(total, multiply(values, values))
        store(group.diagonal, first, _apply_kernel(source.formula, total, group.panel))


@inlined
def _apply_kernel(formula: KernelFormula, total: Any, prototype: Floats) -> Any:
    """`total` holds distances for the RBF and Laplacian kernels, and dot products for the others."""
    if formula.kind < RBF:
        return apply_product_kernel(formula, total, prototype)
    return exp2(multiply(-formula.gamma * LOG2_E, total))


@compiled
def _fill_row(source: KernelSource, members: Indices, panel: Floats, i: int, out: Floats) -> None:
    row = members[i]
    if len(source.matrix):
        for j in range(len(members)):
            out[j] = source.matrix[unsigned(row), unsigned(members[j])]
        return
    if len(source.float32_matrix):
        for j in range(len(members)):
            out[j] = source.float32_matrix[unsigned(row), unsigned(members[j])]
        return
    _compute_values(source.formula, source.points[row], len(members), panel, out)


@compiled
def _compute_values(formula: KernelFormula, point: Floats, count: int, panel: Floats, out: Floats) -> None:
    """Compute the kernel value between `point` and each of the `count` members."""
    kind = formula.kind
    for first in range(0, count, FLOAT64_LANES):
        total = broadcast(panel, 0)
        start = first * len(point)
        if kind < RBF:
            for column in range(len(point)):
                total = add(total, multiply(point[column], load(panel, start + column * FLOAT64_LANES)))
        else:
            for column in range(len(point)):
                difference = subtract(point[column], load(panel, start + column * FLOAT64_LANES))
                if kind == LAPLACIAN:
                    total = add(total, maximum(difference, subtract(0, difference)))
                else:
                    total = add(total, multiply(difference, difference))
        store(out, first, _apply_kernel(formula, total, panel))


@compiled
def _add_linear_product(group: GroupRows, sources: Indices, coef: Floats, out: Floats) -> None:
    """`add_product` for the linear kernel, which needs no kernel rows."""
    w = group.weights
    fill_vector(w, 0.0)
    for k in range(len(sources)):
        add_scaled(w, coef[k], group.source.points[group.members[sources[k]]])
    _compute_values(group.source.formula, w, len(out), group.panel, group.scores)
    add_scaled(out, 1.0, group.scores)


@compiled
def _load_row(group: GroupRows, i: int) -> int:
    """Handle a cache miss for row i, and return its slot."""
    slot: int = group.counts[CACHED_COUNT]
    _fill_row(group.source, group.members[: group.counts[MEMBER_COUNT]], group.panel, i, group.cache[slot])
    if slot + 1 < len(group.cache):
        group.slot[i] = slot
        group.counts[CACHED_COUNT] += 1
    return slot


@numba_inlined
def get_kernel_row(group: GroupRows, i: int) -> Floats:
    """Return row i, which is valid until the next call and may be longer than the group."""
    if group.counts[IS_FULL_MATRIX]:
        return group.source.matrix[i, :]
    return group.cache[_load_row(group, i) if group.slot[i] == NOT_CACHED else group.slot[i], :]
