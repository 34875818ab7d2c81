"""Hashes of rows, by which a warm start recognizes them."""

import numpy as np

from svmsolve.compute.arrays import Array, Indices
from svmsolve.compute.jit import compiled, inlined
from svmsolve.compute.matrix.row_loops import RowData, get_entry, get_row_range

# The constants of SplitMix64 (Steele, Lea and Flood, 2014).
INCREMENT = np.uint64(0x9E3779B97F4A7C15)
FIRST_MULTIPLIER = np.uint64(0xBF58476D1CE4E5B9)
SECOND_MULTIPLIER = np.uint64(0x94D049BB133111EB)


@compiled
def fill_row_hashes(data: RowData, indices: Indices, hashes: Array) -> None:
    """Write a 64-bit hash for each row in `indices`. It depends on the values, and not on their storage."""
    for i in indices:
        total = INCREMENT
        start, stop = get_row_range(data, i)
        for k in range(start, stop):
            column, value = get_entry(data, i, k)
            if value != 0:
                total += _mix_bits(
                    _mix_bits(np.float64(value).view(np.uint64)) + np.uint64(column) * INCREMENT
                )
        hashes[i] = total


@inlined
def _mix_bits(bits: np.uint64) -> np.uint64:
    bits = (bits ^ (bits >> np.uint64(30))) * FIRST_MULTIPLIER
    bits = (bits ^ (bits >> np.uint64(27))) * SECOND_MULTIPLIER
    return bits ^ (bits >> np.uint64(31))
