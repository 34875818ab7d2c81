"""An AVX-512 GEMM microkernel: x·z for dense sources and one panel of targets, accumulated in registers.

BLAS repacks both matrices on every call, which costs 1/6 to 1/3 of its speed on tiles. Here the panel is
packed once, and the sources are read in place. This needs the 32 registers of AVX-512, so tiles.py calls BLAS
on other processors.
"""

from typing import Any

from svmsolve.compute.arrays import Array, Indices
from svmsolve.compute.jit import compiled, inlined
from svmsolve.compute.llvm.simd import add, broadcast, count_lanes, load, multiply, store
from svmsolve.compute.matrix.row_loops import RowData, get_entry, unsigned

GROUP_SIZE = 6  # sources per iteration: 24 registers for their sums, and 4 for the panel's column
COLUMN_BLOCK = 1024  # panel columns per pass, so that they stay in the L2 cache
COPY_LANES = 8  # rows copied together, so that their cache misses overlap


@compiled
def load_columns(data: RowData, rows: Indices, panel: Array) -> None:
    """panel[column, lane] = that column of the centered row rows[lane]. Unused lanes repeat the last row."""
    d, lane_count = panel.shape
    last = len(rows) - 1
    for first in range(0, lane_count, COPY_LANES):
        for k in range(unsigned(d)):
            for offset in range(COPY_LANES):
                lane = first + offset
                column, value = get_entry(data, rows[unsigned(min(lane, last))], k)
                panel[column, unsigned(lane)] = value


@compiled
def multiply_panel(sources: Array, panel: Array, tile: Array) -> None:
    """tile = sources @ panel. The tile's row count must be rounded up to a multiple of GROUP_SIZE."""
    lane_count = count_lanes(panel)
    last = len(sources) - 1
    for left in range(0, len(panel), COLUMN_BLOCK):
        for i in range(0, len(sources), GROUP_SIZE):
            x0 = sources[i]
            x1 = sources[min(i + 1, last)]
            x2 = sources[min(i + 2, last)]
            x3 = sources[min(i + 3, last)]
            x4 = sources[min(i + 4, last)]
            x5 = sources[min(i + 5, last)]
            sum0 = sum1 = sum2 = sum3 = sum4 = sum5 = broadcast(panel, 0)
            for k in range(left, min(left + COLUMN_BLOCK, len(panel))):
                z = load(panel, k * lane_count)
                sum0 = add(sum0, multiply(x0[unsigned(k)], z))
                sum1 = add(sum1, multiply(x1[unsigned(k)], z))
                sum2 = add(sum2, multiply(x2[unsigned(k)], z))
                sum3 = add(sum3, multiply(x3[unsigned(k)], z))
                sum4 = add(sum4, multiply(x4[unsigned(k)], z))
                sum5 = add(sum5, multiply(x5[unsigned(k)], z))
            _accumulate_row(sum0, tile, i, left)
            _accumulate_row(sum1, tile, i + 1, left)
            _accumulate_row(sum2, tile, i + 2, left)
            _accumulate_row(sum3, tile, i + 3, left)
            _accumulate_row(sum4, tile, i + 4, left)
            _accumulate_row(sum5, tile, i + 5, left)


@inlined
def _accumulate_row(sums: Any, tile: Array, row: int, left: int) -> None:
    """Store `sums` in a row of the tile for the first column block, and add them for later blocks."""
    offset = row * count_lanes(tile)
    store(tile, offset, add(sums, load(tile, offset)) if left else sums)
