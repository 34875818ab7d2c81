"""Deterministic row subsampling, shared by all solvers."""

import numpy as np

from svmsolve.compute.arrays import Indices

GOLDEN_RATIO = np.uint32(0x9E3779B9)  # its fractional part, times 2³²


def sample_rows(rows: Indices, fraction: float) -> Indices:
    """Return about `fraction` of `rows`, in order. A larger fraction gives a superset.

    Row k is selected if the fractional part of k times the golden ratio is below `fraction`. This
    low-discrepancy sequence covers sorted data evenly and does not alias with periodic data.
    """
    if fraction >= 1:
        return rows
    hashes = np.arange(len(rows), dtype=np.uint32) * GOLDEN_RATIO
    return rows[hashes <= np.uint32(fraction * 2**32)]
